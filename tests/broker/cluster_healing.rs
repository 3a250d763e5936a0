//! A cluster looks after itself, and refuses what would leave it short.

use std::{fs, io::Read};

use mq_harness::{Broker, Cluster, assert_has, column, eventually, mq, run, tree_bytes};
use serde_json::{Value, json};

use crate::cluster_members::{assert_whole, fill, node_of};

#[test]
fn the_replicas_of_a_node_that_stays_down_are_rebuilt_in_its_rack_and_it_rejoins() {
    let mut cluster = Cluster::stopped(4, &["--heal-after=1s", "--data-shards=4"]);
    cluster.iter_mut().zip(["a", "b", "c", "c"]).for_each(|(it, rack)| it.set_flag("rack", rack));
    cluster.launch();
    let (before, payloads) = (cluster.settle(), fill(&cluster[0]));
    cluster[3].kill();
    eventually("it has healed", || {
        let status = cluster[0].show("cluster");
        status["settled"] == true && node_of(&status, "n3")["replicas"] == 0
    });
    let status = cluster[0].show("cluster");
    assert_eq!(
        [&node_of(&status, "n2")["replicas"], &status["under_replicated_partitions"]],
        [5, 0]
    );
    assert_has(&node_of(&status, "n3")["problem"].to_string(), &["go to other nodes"]);
    // Without the new replicas, some shards would now have one of three.
    cluster[1].kill();
    eventually("the other two serve", || {
        cluster[2].post("s/groups/g/poll", json!({"consumer_id": "c"})).status == 200
    });
    assert_whole(&cluster[2], &payloads);

    cluster.launch();
    let data_replicas = |status: &Value| {
        let shards = &status["shards"].as_array().unwrap()[1..];
        shards.iter().filter(|it| it["replicas"].to_string().contains("n3")).count()
    };
    eventually("it has its share again", || {
        data_replicas(&cluster.settle()) == data_replicas(&before)
    });
    assert_has(&json!(cluster[3].audit("")).to_string(), &["cluster.heal", "cluster.rejoin"]);
}

#[test]
fn with_the_link_between_two_nodes_cut_every_node_serves_every_shard() {
    let cluster = Cluster::start(3, &["--data-shards=3"]);
    cluster[0].create("s", json!({"partitions": 3}));
    cluster.await_leaders();
    let problem = |of: usize, seen_by: usize| {
        node_of(&cluster[seen_by].show("cluster"), cluster[of].name())["problem"].to_string()
    };
    cluster.cut(0, 1);
    cluster.cut(1, 0);
    eventually("the third relays", || {
        [problem(0, 1), problem(1, 0)].iter().all(|it| it.contains("through n2"))
    });
    cluster.settle();
    cluster.await_leaders();
    for (number, node) in cluster.iter().enumerate() {
        (0..3).for_each(|partition| node.fill("s", partition, [number]));
    }
    for node in cluster.iter() {
        (0..3).for_each(|it| {
            assert_eq!(column(&node.read_all("s", it).0, "payload"), json!([0, 1, 2]))
        });
    }
    cluster.heal();
    eventually("they talk directly again", || [problem(0, 1), problem(1, 0)] == ["null", "null"]);
}

#[test]
fn a_removal_that_leaves_too_few_nodes_needs_force_shows_as_short_and_can_be_called_off() {
    let mut cluster = Cluster::start(4, &["--data-shards=4"]);
    cluster[0].create("s", json!({}));
    cluster[0].fill("s", 0, 0..3);
    cluster.settle();
    let remove = |node: &Broker, name: &str, more: &[&str]| {
        node.cli(&[&["cluster", "remove", name, "--yes"], more].concat())
    };
    cluster[3].kill();
    eventually("it is missed", || node_of(&cluster[0].show("cluster"), "n3")["state"] == "down");
    assert_has(
        &remove(&cluster[0], "n2", &[]).failure(1),
        &["2 of the nodes would be up", "3 replicas", "force"],
    );

    // It can't finish, since the node that would take its replicas is down.
    remove(&cluster[0], "n2", &["--force"]).text();
    assert_eq!(node_of(&cluster[0].show("cluster"), "n2")["state"], "leaving");
    cluster[0].cli(&["cluster", "cancel-removal", "n2"]).text();
    assert_has(
        &cluster[0].cli(&["cluster", "cancel-removal", "n9"]).failure(1),
        &["node_not_found"],
    );
    remove(&cluster[0], "n3", &["--wait"]).text();
    cluster.pop();
    assert_eq!(column(&cluster.settle()["nodes"], "state"), json!(["up", "up", "up"]));

    assert_has(&remove(&cluster[0], "n2", &[]).failure(1), &["add a node first"]);
    assert_has(
        &remove(&cluster[0], "n2", &["--force", "--wait"]).text(),
        &["1 shard under-replicated"],
    );
    assert!(cluster[2].wait().success());
    assert_eq!(cluster[0].metric("mq_cluster_under_replicated_partitions"), 1);
    assert_eq!(cluster[0].health()["status"], "degraded");
    cluster[0].call("PATCH", "s", json!({"replicas": 2})).is(200);
    assert_eq!(cluster[0].metric("mq_cluster_under_replicated_partitions"), 0);
    assert_eq!(cluster[1].payloads("s"), json!([0, 1, 2]));
}

#[test]
fn a_shard_that_commits_nothing_is_unhealthy_and_its_leader_gives_it_up() {
    let cluster = Cluster::start(3, &["--data-shards=1"]);
    cluster[0].create("s", json!({}));
    cluster.await_leaders();
    let old = cluster.leader_of("s");
    let (stuck, other) = (&cluster[old], &cluster[(old + 1) % 3]);
    let mut switches = Vec::from_iter(cluster.iter().map(|it| it.inject("stall-apply/1", "")));
    std::thread::scope(|scope| {
        scope.spawn(|| other.publish("s", json!({"payload": 0})));
        eventually("it shows", || other.show("cluster")["shards"][1]["state"] == "stalled");
        let health = other.health();
        assert_eq!(
            [&health["status"], &health["cluster"]["stalled_shards"]],
            [&json!("degraded"), &json!(1)]
        );

        let last = switches.remove(old);
        switches.into_iter().for_each(|it| fs::remove_file(it).unwrap());
        eventually("another node leads", || {
            let shard = other.show("cluster")["shards"][1].take();
            shard["state"] == "ok" && shard["leader"] != stuck.name()
        });
        other.fill("s", 0, [1]);
        assert_has(&stuck.get("/ready").fails(503, "unavailable"), &["stuck on shard 1"]);
        // Its own count of records is out of date.
        assert_has(&stuck.get("s").fails(503, "unavailable"), &["catching up with shard 1"]);
        fs::remove_file(last).unwrap();
    });
    cluster.settle();
    assert_eq!(stuck.payloads("s"), json!([0, 1]));
}

#[test]
fn a_backup_is_whole_although_other_nodes_archive_and_remove_its_segments_meanwhile() {
    let archive = tempfile::tempdir().unwrap();
    let flag = format!("--archive={}", archive.path().display());
    let cluster = Cluster::start(4, &["--data-shards=1", &flag]);
    let node = &cluster[3];
    node.cli(&["cluster", "drain", "n3", "--wait"]).text();
    // It comes first, and is more than a connection holds, so the backup waits in it.
    node.create("large", json!({}));
    (0..3).for_each(|_| node.fill("large", 0, vec!["x".repeat(900_000); 8]));
    let (tiered, payloads) = (json!({"max_age_ms": 0}), vec!["y".repeat(2000); 3]);
    let streams = ["archived", "to-archive", "local"];
    for stream in streams {
        node.create(stream, json!({"segment_bytes": 1024}));
        payloads.iter().for_each(|it| node.fill(stream, 0, [&**it]));
    }
    let archive_all = |stream| {
        node.call("PATCH", stream, json!({"tiering": tiered})).is(200);
        eventually("it is archived", || {
            Some(node.get(stream).is(200))
                .is_some_and(|it| it["archived_bytes"] == it["stored_bytes"])
        });
    };
    archive_all("archived");

    let (mut response, mut backup) =
        (node.request("GET", "/v1/backup").send().unwrap(), vec![0; 1]);
    response.read_exact(&mut backup).unwrap();
    ["archived", "local"].iter().for_each(|it| _ = node.call("DELETE", it, "").is(204));
    archive_all("to-archive");
    let erasure = node.post("large/erasures", json!({"key": "k"})).is(202);
    let erasure = format!("streams/large/erasures/{}", erasure["id"]);
    eventually("an erasure waits for the backup", || {
        node.show(&erasure).to_string().contains("backup")
    });
    response.read_to_end(&mut backup).unwrap();

    let mut restored = Broker::stopped(&[]);
    let path = restored.write("backup.tar", backup);
    run(mq(&["storage", "restore", &path, "--data-dir"]).arg(&restored.data_dir), b"").text();
    restored.launch();
    streams.iter().for_each(|it| assert_eq!(restored.payloads(it), json!(payloads)));
    node.until(&erasure, "state", "finished");
    cluster.iter().for_each(|it| assert_eq!(tree_bytes(&it.data_dir, "backup-held"), 0));
}

#[test]
fn a_shard_is_not_called_leaderless_while_its_leader_hands_it_over() {
    let cluster = Cluster::start(3, &[]);
    cluster.settle();
    cluster.await_leaders();
    let voting = cluster[0].inject("reach-vote", "");
    for node in [0, 2] {
        cluster[node].inject("stall-vote", "");
    }
    cluster[0].post("/v1/cluster/nodes/n0/drain", "").is(200);

    eventually("the election has begun", || !voting.exists());
    assert_eq!(cluster[1].get("/health").is(200)["cluster"]["leaderless_shards"], 0);
}

#[test]
fn a_leader_that_was_cut_off_until_its_followers_had_been_replaced_serves_again() {
    let cluster = Cluster::start(6, &["--heal-after=1s", "--data-shards=1"]);
    cluster[0].create("s", json!({}));
    cluster[0].fill("s", 0, [0]);
    cluster.await_leaders();
    let (old, replicas) = (cluster.leader_of("s"), cluster.shard_of("s")["replicas"].to_string());
    let (before, others): (Vec<_>, Vec<_>) =
        cluster.iter().partition(|node| replicas.contains(node.name()));
    cluster.isolate(old);
    for node in before.iter().filter(|node| node.name() != cluster[old].name()) {
        let drain = format!("/v1/cluster/nodes/{}/drain", node.name());
        eventually("it is drained", || others[0].post(&drain, "").status == 200);
        eventually("it has given up its replica", || !node.data_dir.join("shards/1").exists());
    }
    others[0].fill("s", 0, [1]);
    cluster.heal();
    eventually("it serves", || cluster[old].get("s/records").status == 200);
    assert_eq!(cluster[old].payloads("s"), json!([0, 1]));
}
