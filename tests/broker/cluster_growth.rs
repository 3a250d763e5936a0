//! More nodes take more writes: each has only its own shards, and still serves them all.

use std::collections::BTreeSet;

use mq_client::{Client, NewRecord, ProducerOptions};
use mq_harness::{
    Broker, Cluster, assert_has, column, eventually, files_with, mq, payloads_of, run, tree_bytes,
};
use serde_json::{Value, json};

use crate::cluster_members::{assert_whole, fill};

fn has_shard(node: &Broker, shard: u64) -> bool {
    node.data_dir.join(format!("shards/{shard}")).exists()
}

fn shards_of(node: &Broker, stream: &str) -> Vec<u64> {
    serde_json::from_value(column(&node.get(stream).is(200)["offsets"], "shard")).unwrap()
}

/// The first three nodes have shard 1, and the others shard 2.
fn two_halves() -> Cluster {
    let mut cluster = Cluster::start(6, &["--data-shards=2"]);
    cluster.settle();
    cluster.await_leaders();
    eventually("each node has one data shard", || {
        cluster.iter().all(|node| has_shard(node, 1) != has_shard(node, 2))
    });
    cluster.sort_by_key(|node| has_shard(node, 2));
    cluster
}

#[test]
fn routers_traces_quotas_erasures_and_backups_work_across_nodes_that_share_no_shard() {
    let cluster = two_halves();
    let (near, far) = (&cluster[0], &cluster[5]);
    far.create_all(&["s", "copies"]);
    assert_eq!([shards_of(far, "s"), shards_of(near, "copies")], [[1], [2]]);
    let queue = near.subscribe("copies", "q", json!({}));
    far.define("routers/r", json!({"source": "s", "unmatched": "copies"}));
    far.publish("s", json!({"payload": "a-secret", "key": "k", "message_id": "m"})).is(201);
    far.publish("s", json!({"payload": "only-in-s", "key": "other"})).is(201);
    assert_eq!(far.payloads("s"), json!(["a-secret", "only-in-s"]));
    assert_eq!(queue.settle("ack", &queue.wait()[0]), 1);
    for node in [near, far] {
        eventually("the trace has both halves", || {
            ["published", "routed", "acked"].iter().all(|it| node.steps("m").contains(it))
        });
        node.until("routers/r", "lag", 0);
    }

    near.call("DELETE", "copies/subscriptions/q", "").is(204);
    let stored = |stream| far.get(stream).is(200)["stored_bytes"].as_u64().unwrap();
    let both = stored("s") + stored("copies");
    near.set_quotas("tenants/default", json!({"stored_bytes": both + 10}));
    for node in [near, far] {
        eventually("it counts both halves", || {
            node.show("tenants/default")["usage"]["stored_bytes"] == both
        });
        node.publish("s", json!({"payload": "x".repeat(50)})).fails(429, "quota_exceeded");
    }

    let erasure = far.post("s/erasures", json!({"key": "k"})).is(202);
    near.until(&format!("streams/s/erasures/{}", erasure["id"]), "state", "finished");
    assert!(cluster.iter().all(|node| files_with(&node.data_dir, "a-secret").is_empty()));

    let (backup, mut restored) = (near.scratch.path().join("backup.tar"), Broker::stopped(&[]));
    near.cli(&["backup", "create", backup.to_str().unwrap()]).text();
    run(mq(&["storage", "restore", "--data-dir"]).args([&restored.data_dir, &backup]), b"").text();
    restored.launch();
    assert_eq!(
        ["s", "copies"].map(|it| restored.payloads(it)),
        [0, 1].map(|_| json!(["only-in-s"]))
    );
}

#[test]
fn a_subscription_and_a_group_span_nodes_that_share_no_shard_and_outlive_a_node_of_each() {
    let mut cluster = two_halves();
    cluster[0].create("s", json!({"partitions": 2}));
    cluster[0].subscribe("s", "q", json!({"lease_ms": 600_000}));
    let ranked = (0..8).map(|it| json!({"payload": it, "priority": it, "partition": it % 2}));
    cluster[4].publish_all("s", ranked);
    let queue = |cluster: &Cluster, node: usize| cluster[node].queue("s", "q");
    let held = queue(&cluster, 1).receive(4);
    assert_eq!(payloads_of(&held), json!([7, 6, 5, 4]));
    assert_eq!(queue(&cluster, 5).counts(["ready", "in_flight"]), [4, 4]);

    let status = cluster.settle();
    cluster.retain(|node| (1..3).all(|shard| status["shards"][shard]["leader"] != node.name()));
    eventually("others lead", || cluster[0].get("s").status == 200);
    assert_eq!(queue(&cluster, 0).settle("ack", &held), 4);
    assert_eq!(payloads_of(&queue(&cluster, 3).receive(9)), json!([3, 2, 1, 0]));

    let poll = |node: usize, after: &Value| {
        let poll = json!({"consumer_id": "c", "after_poll": after, "wait_ms": 20_000});
        cluster[node].post("s/groups/g/poll", poll).is(200)
    };
    let all = poll(0, &Value::Null);
    assert_eq!(all["records"].as_array().unwrap().len(), 8);
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| poll(3, &all["poll_id"]));
        cluster[1].fill("s", 1, [8]);
        assert_eq!(column(&waiting.join().unwrap()["records"], "payload"), json!([8]));
    });
}

#[test]
fn shards_are_added_while_it_runs_and_get_the_new_partitions() {
    let mut cluster = Cluster::start(3, &[]);
    assert_eq!(cluster.settle()["shards"].as_array().unwrap().len(), 1 + 6);
    let payloads = fill(&cluster[0]);
    cluster[2].kill();
    cluster[1].cli(&["cluster", "shards", "8"]).text();
    eventually("two of three nodes start them", || {
        !column(&cluster[0].show("cluster")["shards"], "state").to_string().contains("starting")
    });
    assert_eq!(cluster[0].metric("mq_cluster_shards"), 9);
    cluster[0].create("new", json!({"partitions": 2}));
    assert_eq!(BTreeSet::from_iter(shards_of(&cluster[1], "new")), [7, 8].into());
    (0..2).for_each(|partition| cluster[1].fill("new", partition, [partition]));
    for (count, cause) in [("7", "8"), ("256", "255")] {
        assert_has(&cluster[0].cli(&["cluster", "shards", count]).failure(1), &[cause]);
    }

    cluster[..2].iter_mut().for_each(Broker::kill);
    cluster.launch();
    cluster.settle();
    assert_whole(&cluster[2], &payloads);
    assert_eq!(column(&cluster[2].read_all("new", 1).0, "payload"), json!([1]));
    assert_has(&json!(cluster[2].audit("")).to_string(), &["cluster.shards"]);
}

#[test]
fn a_new_partition_avoids_a_busy_shard_although_that_has_the_fewest() {
    let cluster = Cluster::start(3, &["--data-shards=2"]);
    cluster.settle();
    cluster[0].create_all(&["idle", "busy", "idle-too"]);
    assert_eq!(shards_of(&cluster[0], "busy"), [2]);
    eventually("a stream goes beside the idle ones", || {
        cluster[0].fill("busy", 0, ["x".repeat(900_000)]);
        cluster[1].create("new", json!({}));
        let shards = shards_of(&cluster[1], "new");
        cluster[1].call("DELETE", "new", "").is(204);
        shards == [1]
    });
}

#[test]
fn a_node_gives_up_a_shards_files_when_it_is_drained_and_gets_them_again() {
    let mut cluster = Cluster::start(4, &["--data-shards=4"]);
    let payloads = fill(&cluster[0]);
    let count = |node: &Broker| (1..=4).filter(|it| has_shard(node, *it)).count();
    eventually("each has three of the four", || cluster.iter().all(|node| count(node) == 3));
    cluster[0].cli(&["cluster", "drain", "n3", "--wait"]).text();
    eventually("it has none", || count(&cluster[3]) == 0);
    cluster[3].crash_and_restart();
    assert_whole(&cluster[3], &payloads);

    let address = cluster[3].cluster_address().to_string();
    cluster[0].cli(&["cluster", "add", &address, "--wait"]).text();
    assert_eq!(count(&cluster[3]), 3);
    assert!(tree_bytes(&cluster[3].data_dir, ".seg") > 9 * 100_000);
    cluster[0].kill();
    eventually("the others serve", || cluster[3].get("s").status == 200);
    assert_whole(&cluster[3], &payloads);
}

#[test]
fn a_producer_sends_each_record_to_its_partitions_leader() {
    let cluster = Cluster::start(3, &["--data-shards=3"]);
    cluster[0].create("s", json!({"partitions": 3}));
    cluster.await_leaders();
    let leaders = column(&cluster[0].get("s").is(200)["offsets"], "leader");
    let taken_by = |node: &Broker| node.metric("mq_published_records_total");
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let client = Client::new(&cluster.target()).unwrap();
    let producer = runtime.block_on(async { client.producer("s", ProducerOptions::default()) });
    let send = |record: NewRecord| {
        let before = Vec::from_iter(cluster.iter().map(taken_by));
        let stored = runtime.block_on(async { producer.send(record).await.await.unwrap() });
        let taker = cluster.iter().zip(before).find(|(node, before)| taken_by(node) > *before);
        leaders[stored.partition as usize] == taker.unwrap().0.name()
    };
    eventually("it knows the leaders", || {
        (0..3).all(|it| send(NewRecord::text("x").partition(it)))
    });
    assert!((0..12).all(|it| send(NewRecord::text("x").key(format!("key-{it}")))));
    assert!((0..6).all(|_| send(NewRecord::text("x"))));
}

#[test]
fn what_is_in_a_shard_that_cannot_be_reached_is_never_shown_as_empty() {
    let mut cluster = two_halves();
    // The half that stays needs three of the catalog's five voters.
    let voters = cluster[0].show("cluster")["shards"][0]["replicas"].to_string();
    if cluster[..3].iter().all(|node| voters.contains(node.name())) {
        cluster[0].create("in-the-first", json!({}));
    } else {
        cluster.reverse();
    }
    let near = &cluster[0];
    near.create_all(&["s", "copies"]);
    let shard = format!("shard {}", shards_of(near, "s")[0]);
    near.fill("s", 0, 0..3);
    near.call("PUT", "s/groups/g", "").is(201);
    near.define("routers/r", json!({"source": "s", "unmatched": "copies"}));
    let site = json!({"stream": "s", "target_site": "b", "target_url": near.url});
    near.define("replication/bindings/b", site);
    near.steer("pause", "group:s/g");
    cluster.truncate(3);
    let near = &cluster[0];
    eventually("the catalog has a leader", || near.get("/v1/tenants").status == 200);

    std::thread::scope(|scope| {
        for path in ["s", "/v1/routers/r", "/v1/routers", "/v1/replication/status"] {
            scope.spawn(|| assert_has(&near.get(path).fails(503, "unavailable"), &[&shard]));
        }
        for target in ["stream:s", "group:s/g", "router:r"] {
            scope.spawn(move || {
                let listed = near.show(&format!("control/components?search={target}"));
                assert_eq!(column(&listed["components"], "state"), json!(["unavailable"]));
            });
        }
        scope.spawn(|| {
            let overview = near.show("overview?stream=s");
            let stream =
                overview["streams"].as_array().unwrap().iter().find(|it| it["name"] == "s");
            assert_eq!(stream.unwrap()["unavailable"], true);
            assert_ne!(overview["unavailable_streams"], 0);
            assert_eq!(column(&overview["links"], "state"), json!(vec!["unavailable"; 3]));
            assert_eq!(column(&overview["links"], "lag"), json!([null, null, null]));
            let concerns = overview["attention"].to_string();
            assert!(concerns.contains("can't all be counted") && !concerns.contains("0 records"));
        });
        let metrics = near.get("/metrics").text;
        assert_has(&metrics, &[r#"mq_router_held{tenant="default",router="r"} 1"#]);
        for count in ["mq_router_lag", "mq_routed_records_total", "mq_replicated_records_total"] {
            assert!(!metrics.contains(count), "{count}");
        }
    });
}

#[test]
fn a_backup_fails_if_writes_go_on_before_it_has_fixed_its_moment() {
    let cluster = Cluster::start(3, &["--data-shards=1"]);
    cluster[0].create("s", json!({}));
    cluster.settle();
    let (reached, switch) =
        (cluster[0].inject("reach-backup", ""), cluster[0].inject("stall-backup", ""));
    std::thread::scope(|scope| {
        let backup = scope.spawn(|| cluster[0].get("/v1/backup"));
        eventually("writes are paused", || !reached.exists());
        cluster[1].fill("s", 0, [0]);
        std::fs::remove_file(switch).unwrap();
        assert_has(&backup.join().unwrap().fails(503, "unavailable"), &["its moment"]);
    });
}
