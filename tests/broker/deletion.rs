//! What is discarded, purged or deleted can't be read, and its bytes leave the disk.

use mq_harness::{Broker, Cluster, column, files_with, payloads_of};
use serde_json::json;

const SECRET: &str = "the-secret-payload";

fn is_in_a_backup(broker: &Broker) -> bool {
    let directory = tempfile::tempdir().unwrap();
    broker.cli(&["backup", "create", directory.path().join("backup.tar").to_str().unwrap()]).text();
    !files_with(directory.path(), SECRET).is_empty()
}

#[test]
fn a_discarded_record_is_in_no_search_dead_letter_count_or_file() {
    let broker = Broker::with_stream(json!({}));
    let queue = broker.subscribe("s", "q", json!({}));
    broker.publish("s", json!({"payload": SECRET, "message_id": "dead"})).is(201);
    queue.settle("reject", &queue.receive(1));
    broker.publish_all(
        "s",
        [json!({"payload": SECRET, "delay_ms": 600_000}), json!({"payload": "kept"})],
    );
    // This group gets a copy, on a first release.
    broker.post("s/quarantine", json!({"offset": 0})).is(201);
    broker.post("s/groups/g/commit", json!({"next_offset": 2})).is(200);
    broker.call("DELETE", "s/quarantine/0:0", "").is(200);
    broker.post("s/quarantine", json!({"offset": 0, "end_offset": 2})).is(201);
    assert_eq!(queue.counts(["delayed", "dead_letters"]), [1, 1]);

    broker.cli(&["quarantine", "discard", "s", "0:0", "--yes"]).text();
    assert_eq!(column(&broker.show("messages?stream=s")["records"], "payload"), json!(["kept"]));
    assert_eq!(queue.post("dead-letters/redrive", json!({})).is(200)["redriven"], 0);
    assert_eq!(queue.counts(["delayed", "dead_letters", "ready", "lost"]), [0, 0, 1, 0]);
    assert_eq!(
        (broker.payloads("s"), &broker.get("s/groups/g").is(200)["lag"]),
        (json!(["kept"]), &json!(1))
    );
    assert!(!is_in_a_backup(&broker));
    broker.await_wiped(SECRET);
    assert_eq!(payloads_of(&queue.receive(9)), json!(["kept"]));
}

#[test]
fn a_purge_of_most_of_a_quarantined_range_leaves_the_rest_in_quarantine() {
    let broker = Broker::with_stream(json!({}));
    broker.fill("s", 0, 0..10);
    broker.post("s/quarantine", json!({"offset": 0, "end_offset": 8})).is(201);
    broker.purge("stream:s", json!({"before_offset": 5}));
    let held = broker.get("s/quarantine").is(200)["quarantined"][0]["id"].take();
    broker.call("DELETE", &format!("s/quarantine/{}", held.as_str().unwrap()), "").is(200);
    assert_eq!(column(&broker.read_all("s", 0).0, "payload"), json!([5, 6, 7, 8, 9]));
}

#[test]
fn what_a_detour_set_aside_is_gone_once_it_is_discarded() {
    let broker = Broker::with_stream(json!({}));
    let steps = json!([{"validate": {"schema": {"type": "object"}}}]);
    broker.define("detours/d", json!({"stream": "s", "steps": steps, "on_failure": "quarantine"}));
    broker.steer("enable", "detour:d");
    broker.publish("s", json!({"payload": SECRET, "message_id": "m"})).is(201);
    assert_eq!(
        column(&broker.show("messages?message_id=m")["records"], "payload"),
        json!([SECRET])
    );
    broker.post("s/quarantine/0:0/discard", "").is(204);
    assert_eq!(
        [
            &broker.show("messages?message_id=m")["records"],
            &broker.get("s/quarantine").is(200)["quarantined"]
        ],
        [&json!([]); 2]
    );
    broker.await_wiped(SECRET);
}

#[test]
fn each_way_to_delete_takes_the_bytes_from_logs_segments_and_new_backups() {
    let broker = Broker::start();
    let ways: [&dyn Fn(); 5] = [
        &|| _ = broker.purge("stream:s", json!({"before_offset": 1})),
        &|| drop(broker.call("DELETE", "s", "").is(204)),
        &|| _ = broker.purge("dead-letters:s/q", json!({"before_offset": 1})),
        &|| {
            drop(
                broker
                    .post("s/subscriptions/q/dead-letters/discard", json!({"ids": ["0:0"]}))
                    .is(200),
            )
        },
        &|| drop(broker.call("DELETE", "s/subscriptions/q", "").is(204)),
    ];
    for (number, delete) in ways.into_iter().enumerate() {
        let _ = broker.call("DELETE", "s", "");
        broker.create("s", json!({}));
        broker.fill("s", 0, [SECRET, "kept"]);
        if number >= 2 {
            let queue = broker.subscribe("s", "q", json!({}));
            queue.settle("reject", &queue.receive(2));
            broker.purge("stream:s", json!({}));
        }
        assert!(broker.stores(SECRET) && is_in_a_backup(&broker), "{number}");
        delete();
        assert!(!is_in_a_backup(&broker), "{number}");
        broker.await_wiped(SECRET);
        assert!(number % 3 == 1 || broker.stores("kept"), "{number}");
    }
}

#[test]
fn purged_bytes_leave_a_busy_broker_and_one_that_crashed_at_once() {
    let mut broker = Broker::with_streams(&["s"]);
    broker.fill("s", 0, [SECRET, "kept"]);
    broker.purge("stream:s", json!({"before_offset": 1}));
    mq_harness::eventually("no file has it", || {
        broker.fill("s", 0, ["x".repeat(1000)]);
        !broker.stores(SECRET)
    });
    broker.create("other", json!({}));
    broker.fill("other", 0, [SECRET, "kept"]);
    broker.purge("stream:other", json!({"before_offset": 1}));
    broker.crash_and_restart();
    broker.await_wiped(SECRET);
    assert_eq!(column(&broker.read_all("other", 0).0, "payload"), json!(["kept"]));
}

#[test]
fn purged_bytes_leave_every_node_even_one_that_was_down() {
    let mut cluster = Cluster::start(3, &[]);
    cluster[0].create("s", json!({}));
    cluster[0].fill("s", 0, [SECRET, "kept"]);
    mq_harness::eventually("all have it", || cluster.iter().all(|node| node.stores(SECRET)));
    cluster[2].stop();
    mq_harness::eventually("it is purged", || {
        let more = json!({"confirm": "stream:s", "reason": "r", "before_offset": 1});
        cluster[0].command_with("purge", "stream:s", more).status == 200
    });
    cluster[..2].iter().for_each(|node| node.await_wiped(SECRET));
    cluster[2].launch();
    cluster[2].await_wiped(SECRET);
    assert_eq!(column(&cluster[2].read_all("s", 0).0, "payload"), json!(["kept"]));
}
