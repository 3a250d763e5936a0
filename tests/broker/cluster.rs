//! Three nodes as one broker, while some of them fail.

use std::{
    collections::BTreeSet,
    fs,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use futures_util::future::try_join_all;
use mq_client::{Client, NewRecord, ProducerOptions, ReadQuery};
use mq_harness::{
    Broker, Cluster, assert_has, column, eventually, files_in, flip_bit, mq, payloads_of, run,
    tree_bytes,
};
use serde_json::{Value, json};

fn with_stream(settings: Value) -> Cluster {
    let cluster = Cluster::start(3, &["--data-shards=3"]);
    cluster[1].create("s", settings);
    cluster.await_leaders();
    cluster
}

fn numbers(count: u64) -> Value {
    (0..count).collect()
}

#[test]
fn any_node_takes_any_request_and_sees_what_another_has_acknowledged() {
    let cluster = with_stream(json!({}));
    let node = |number: u64| &cluster[number as usize % 3];
    let queues = [0, 1, 2].map(|it| node(it).subscribe("s", &format!("q{it}"), json!({})));
    let mut last_poll = json!(null);
    for number in 0..30 {
        let receipt = node(number)
            .publish("s", json!({"payload": number, "durability_mode": "local-append"}))
            .is(201);
        assert_eq!(
            [&receipt["offset"], &receipt["durability_mode"]],
            [&json!(number), &json!("quorum")]
        );
        assert_eq!(node(number + 1).payloads("s"), numbers(number + 1));
        let poll = json!({"consumer_id": "c", "after_poll": last_poll});
        let polled = node(number + 2).post("s/groups/g/poll", poll).is(200);
        last_poll = polled["poll_id"].clone();
        assert_eq!(column(&polled["records"], "payload"), json!([number]));
        let held = queues[0].receive(5);
        node(number)
            .post("s/subscriptions/q0/ack", json!({"delivery_ids": column(&held, "delivery_id")}))
            .is(200);
        assert_eq!(node(number + 1).get("s/subscriptions/q0").is(200)["acked"], number + 1);
    }
    assert_eq!(node(0).get("s").is(200)["replicas"], 3);
    assert_has(
        &node(0).call("PUT", "t", json!({"replicas": 4})).fails(400, "invalid_request"),
        &["has 3 nodes"],
    );
    node(0).steer("pause", "stream:s");
    node(1).publish("s", json!({"payload": 1})).fails(503, "paused");

    let mut listeners =
        [1, 2].map(|it| node(it).events(node(it).request("GET", "/v1/signals/a.*")));
    assert_eq!(node(0).post("/v1/signals/a.b", json!({"payload": 7})).is(200)["listeners"], 2);
    listeners.iter_mut().for_each(|it| assert_eq!(it.next().unwrap()["data"]["payload"], 7));
    assert!(
        cluster
            .iter()
            .all(|it| it.metric("mq_cluster_node_up") == 3
                && it.metric("mq_cluster_node_leads") == 4)
    );
    assert_has(
        &node(2).cli(&["cluster", "status"]).text(),
        &["as n2 sees it: 3 of 3 nodes up, settled", "n0, n1, n2"],
    );
    assert_has(&node(2).cli(&["audit", "verify"]).text(), &["intact"]);
}

#[test]
fn without_a_majority_nothing_is_acknowledged_and_the_operator_can_see_why() {
    let mut cluster = with_stream(json!({}));
    cluster[0].fill("s", 0, 0..3);
    let leader = cluster.leader_of("s");
    cluster.swap(0, leader);
    cluster[1].kill();
    cluster[0].fill("s", 0, 3..5);
    eventually("it shows", || cluster[0].metric("mq_cluster_under_replicated_partitions") == 1);
    assert_eq!(cluster[0].health()["status"], "degraded");
    cluster[2].kill();
    assert_eq!(cluster[0].publish("s", json!({"payload": 5, "message_id": "m"})).status, 503);
    eventually("it is not ready", || cluster[0].get("/ready").status == 503);
    assert_has(
        &cluster[0].publish("s", json!({"payload": "refused"})).fails(503, "unavailable"),
        &["no leader", "cluster status"],
    );
    cluster[0].get("s/records").fails(503, "unavailable");
    assert_eq!(cluster[0].metric("mq_cluster_leaderless_partitions"), 1);
    assert_has(
        &cluster[0].cli(&["cluster", "status"]).text(),
        &["1 of 3 nodes up", "without a leader", "cannot reach"],
    );
    cluster.launch();
    cluster.settle();
    cluster[2].publish("s", json!({"payload": 5, "message_id": "m"})).is(201);
    assert_eq!(cluster[1].payloads("s"), numbers(6));
}

#[test]
fn a_leader_that_is_cut_off_gives_no_stale_read_and_its_uncommitted_write_is_stored_at_most_once() {
    let cluster = with_stream(json!({}));
    let old = cluster.leader_of("s");
    let other = &cluster[(old + 1) % 3];
    cluster.isolate(old);
    std::thread::scope(|scope| {
        let stranded = scope
            .spawn(|| cluster[old].publish("s", json!({"payload": 1, "message_id": "m"})).status);
        eventually("the others take over", || {
            other.publish("s", json!({"payload": 0, "message_id": "first"})).status == 201
        });
        assert_eq!([cluster[old].get("s/records").status, stranded.join().unwrap()], [503, 503]);
    });
    cluster.heal();
    cluster.settle();
    cluster[old].publish("s", json!({"payload": 1, "message_id": "m"})).is(201);
    cluster.iter().for_each(|node| assert_eq!(node.payloads("s"), numbers(2)));
}

#[test]
fn a_producer_with_several_addresses_stores_each_record_once_through_its_leaders_death() {
    let mut cluster = with_stream(json!({}));
    let leader = cluster.leader_of("s");
    cluster.swap(0, leader);
    let (runtime, client) =
        (tokio::runtime::Runtime::new().unwrap(), Client::new(&cluster.target()).unwrap());
    let sending = runtime.spawn(async move {
        let (producer, mut pending) =
            (client.producer("s", ProducerOptions::default().batch_records(5)), Vec::new());
        for number in 0..3000 {
            pending.push(producer.send(NewRecord::json(&number).unwrap()).await);
        }
        try_join_all(pending).await
    });
    eventually("it is under way", || cluster[1].get("s").is(200)["records"].as_u64() > Some(100));
    cluster[0].kill();
    runtime.block_on(sending).unwrap().unwrap();
    assert_eq!(cluster[2].payloads("s"), numbers(3000));
    assert_has(
        &run(&mut mq(&["cli", "--target", &cluster.target(), "stream", "show", "s"]), b"").text(),
        &["3000"],
    );
}

#[test]
fn a_rolling_restart_fails_no_request_of_the_sdk() {
    let mut cluster = with_stream(json!({}));
    let (runtime, client, is_over) = (
        tokio::runtime::Runtime::new().unwrap(),
        Client::new(&cluster.target()).unwrap(),
        AtomicBool::new(false),
    );
    let published = std::thread::scope(|scope| {
        let calls = scope.spawn(|| {
            let call = async |number: &u64| {
                assert_eq!(
                    client.publish("s", NewRecord::json(number).unwrap()).await.unwrap().offset,
                    *number
                );
                assert_eq!(
                    client
                        .read("s", &ReadQuery::default().start_offset(*number))
                        .await
                        .unwrap()
                        .records
                        .len(),
                    1
                );
            };
            (0..)
                .take_while(|_| !is_over.load(Relaxed))
                .inspect(|number| runtime.block_on(call(number)))
                .count()
        });
        let rolled = scope.spawn(|| {
            for node in 0..3 {
                cluster[node].stop();
                cluster.launch();
                cluster.settle();
            }
        });
        let outcome = rolled.join();
        is_over.store(true, Relaxed);
        outcome.and(calls.join()).unwrap()
    });
    assert!(published > 3);
    assert_eq!(cluster[0].payloads("s"), numbers(published as u64));
}

#[test]
fn forty_leases_outlast_their_leader_and_the_disk_is_reclaimed_once_they_are_settled() {
    let mut cluster = with_stream(json!({"cleanup": "acked"}));
    let leader = cluster.leader_of("s");
    cluster.swap(0, leader);
    let queue = cluster[1].subscribe("s", "q", json!({"lease_ms": 600_000}));
    cluster[1].fill("s", 0, 0..40);
    let held = queue.receive(40);
    cluster[0].kill();
    let (acked, released) = held.as_array().unwrap().split_at(20);
    eventually("another leads", || cluster[1].get("s/records").status == 200);
    assert_eq!(
        [queue.settle("ack", &acked.into()), queue.settle("release", &released.into())],
        [20, 20]
    );
    let again = queue.receive(40);
    assert_eq!(payloads_of(&again), Value::from_iter(20..40));
    queue.settle("ack", &again);
    cluster.launch();
    let name = format!("segments/{:010}-", cluster[1].get("s").is(200)["id"].as_u64().unwrap());
    eventually("no node has the records", || {
        cluster[1].get("s").is(200)["records"] == 0
            && cluster.iter().all(|node| node.stream_files(&name).is_empty())
    });
}

#[test]
fn the_doctor_and_the_diagnostics_bundle_know_of_the_cluster() {
    let cluster = with_stream(json!({}));
    assert!(!cluster[0].cli(&["doctor", "--json"]).text().contains("one_node"));
    let described = &cluster[0].cli(&["diagnostics", "collect"]).json()["cluster"];
    assert_eq!(column(&described["nodes"], "state"), json!(["up", "up", "up"]));
    assert_eq!(column(&described["shards"], "shard"), numbers(4));
    let anonymous = cluster[0].cli(&["diagnostics", "collect", "--anonymize"]).text();
    assert!(!anonymous.contains("\"n1\"") && !anonymous.contains("127."), "{anonymous}");
}

#[test]
fn a_flow_and_a_probe_run_on_one_node_and_move_when_it_dies() {
    let mut cluster = with_stream(json!({}));
    cluster[0].create("copies", json!({}));
    cluster[0].define("routers/r", json!({"source": "s", "unmatched": "copies"}));
    cluster[0].define("probes/p", json!({"stream": "s", "expect_stream": "copies", "interval_ms": 3_600_000, "deadline_ms": 25_000}));
    cluster[0].until("probes/p", "status", "ok");
    let tests = |node: &Broker| {
        node.get("s/records?include_test=true&max_records=10000").is(200)["records"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|it| !it["payload"].is_u64())
            .count()
    };
    assert_eq!(tests(&cluster[0]), 1);
    let leader = cluster.leader_of("s");
    cluster.swap(0, leader);
    (0..20).for_each(|batch| cluster[1].fill("s", 0, 100 * batch..100 * (batch + 1)));
    cluster[0].kill();
    eventually("another leads", || {
        ["s", "copies"].iter().all(|it| cluster[1].get(&format!("{it}/records")).status == 200)
    });
    cluster[2].fill("s", 0, 2000..2100);
    eventually("all is routed", || {
        cluster[1].payloads("copies").as_array().unwrap().len() >= 2100 && tests(&cluster[1]) > 1
    });
    assert_eq!((cluster[2].payloads("copies"), tests(&cluster[2])), (numbers(2100), 2));
}

#[test]
fn a_quota_holds_for_the_nodes_together() {
    let cluster = with_stream(json!({}));
    cluster[0]
        .set_quotas("tenants/default", json!({"publish_records_per_second": 100, "streams": 1}));
    cluster[1].call("PUT", "t", "").fails(429, "quota_exceeded");
    let (started, batch) =
        (std::time::Instant::now(), json!({"records": vec![json!({"payload": 1}); 10]}));
    let mut admitted = 0.0;
    for node in cluster.iter().cycle().take_while(|_| started.elapsed().as_secs() < 4) {
        admitted += if node.post("s/records/batch", &batch).status == 201 { 10.0 } else { 0.0 };
    }
    // The rate, each node's first burst, and what the others have not heard of yet.
    assert!(
        (300.0..=100.0 * (started.elapsed().as_secs_f64() + 3.5)).contains(&admitted),
        "{admitted}"
    );
}

#[test]
fn damaged_and_missing_segments_are_read_from_another_replica_and_repaired() {
    let mut cluster = with_stream(json!({"segment_bytes": 20_000}));
    let payloads: Vec<_> = (0..1000).map(|it| format!("{it:0100}")).collect();
    payloads.chunks(50).for_each(|batch| cluster[0].fill("s", 0, batch.to_vec()));
    let contents = |node: &Broker| {
        Vec::from_iter(node.stream_files(".seg").iter().map(|path| fs::read(path).unwrap()))
    };
    cluster.iter_mut().for_each(|node| _ = node.payloads("s"));
    cluster.iter_mut().for_each(Broker::stop);
    let whole = contents(&cluster[0]);
    // Every copy of one segment is damaged, each in another batch.
    (0..3)
        .for_each(|node| flip_bit(&cluster[node].stream_files(".seg")[0], |_| 2000 + 6000 * node));
    fs::remove_file(&cluster[0].stream_files(".seg")[2]).unwrap();
    fs::write(&cluster[1].stream_files(".seg")[3], b"short").unwrap();
    cluster.launch();
    cluster.iter().for_each(|node| assert_eq!(node.payloads("s"), json!(payloads)));
    eventually("all are repaired", || cluster.iter().all(|node| contents(node) == whole));
    cluster.settle();
    assert_eq!(
        BTreeSet::from_iter(
            column(&cluster[0].health()["storage"]["problems"], "kind")
                .as_array()
                .unwrap()
                .iter()
                .map(Value::to_string)
        ),
        [r#""repaired""#.to_owned()].into()
    );
}

#[test]
fn a_node_that_was_away_for_longer_than_the_log_catches_up_from_a_snapshot() {
    let mut cluster = with_stream(json!({}));
    cluster[0].create("state", json!({"cleanup": "compact"}));
    cluster[0].create("doomed", json!({}));
    cluster[0].fill("doomed", 0, 0..10);
    cluster[0].publish_all("state", (0..100).map(|it| json!({"key": "k", "payload": it})));
    cluster[2].stop();
    let payload = "x".repeat(500_000);
    (0..60).for_each(|_| cluster[0].fill("s", 0, [payload.clone()]));
    let kept = json!({"payload": "kept", "message_id": "m"});
    cluster[0].publish("s", &kept).is(201);
    cluster[0].post("state/compact", "").is(200);
    cluster[0].call("DELETE", "doomed", "").is(204);
    eventually("the logs are trimmed", || {
        cluster[..2].iter().all(|node| tree_bytes(&node.data_dir, "/raft/") < 12 << 20)
    });
    cluster.launch();
    cluster.settle();
    let files = |node: &Broker| {
        Vec::from_iter(
            node.stream_files(".seg")
                .iter()
                .map(|path| (path.file_name().map(ToOwned::to_owned), fs::read(path).ok())),
        )
    };
    eventually("it has the same files", || files(&cluster[2]) == files(&cluster[0]));
    assert!(cluster[..2].iter().any(|node| node.log().contains("sent a snapshot")));
    assert_eq!(cluster[2].payloads("state"), json!([99]));
    assert_eq!(cluster[2].publish("s", &kept).is(201)["duplicate"], true);
}

#[test]
fn a_node_that_has_lost_its_disk_or_part_of_its_log_cannot_help_to_elect_one_that_is_behind() {
    type Harm = fn(&Broker);
    let harms: [Harm; 2] = [
        |node| fs::remove_dir_all(&node.data_dir).unwrap(),
        |node| {
            files_in(&node.data_dir, "/vote")
                .iter()
                .for_each(|path| flip_bit(path, |bytes| bytes.len() - 1))
        },
    ];
    for harm in harms {
        let mut cluster = with_stream(json!({}));
        cluster[2].stop();
        cluster[0].fill("s", 0, 0..10);
        cluster[..2].iter_mut().for_each(Broker::kill);
        harm(&cluster[1]);
        for node in &mut cluster[1..] {
            node.spawn(node.command());
        }
        let refusal = || {
            cluster[2]
                .try_send(cluster[2].request("GET", "/v1/cluster"))
                .ok()
                .filter(|it| it.status == 200)
        };
        eventually("they have met", || {
            refusal().is_some_and(|it| {
                it.text.contains("another node now") || it.text.contains("not running as a member")
            })
        });
        (0..3).for_each(|_| {
            assert_eq!(cluster[2].publish("s", json!({"payload": "refused"})).status, 503)
        });
        cluster.launch();
        cluster[1..].iter_mut().for_each(Broker::await_listening);
        cluster.settle();
        cluster[0].kill();
        eventually("the other two serve", || cluster[1].get("s/records").status == 200);
        assert_eq!(cluster[1].payloads("s"), numbers(10));
    }
}
