//! Keeping the last record of each key.

use std::collections::BTreeMap;

use mq_harness::{Api, Broker, assert_has, column, copy_tree, eventually, payloads_of, tree_bytes};
use serde_json::{Value, json};

fn keyed(api: &Api, records: impl IntoIterator<Item = (u64, Value)>) {
    api.publish_all(
        "s",
        records
            .into_iter()
            .map(|(key, payload)| json!({"key": key.to_string(), "payload": payload})),
    );
}

fn offsets(api: &Api) -> Value {
    let (records, skipped) = api.read_all("s", 0);
    assert_eq!(skipped, 0, "what compaction removes is not a loss");
    column(&records, "offset")
}

#[test]
fn the_last_record_of_each_key_stays_at_its_offset_and_consumers_count_only_those() {
    let mut broker = Broker::with_stream(json!({"cleanup": "compact"}));
    assert_has(
        &broker.publish("s", json!({"payload": 1})).fails(400, "invalid_request"),
        &["no key", "compact"],
    );
    broker.post("s/groups/g/commit", json!({"next_offset": 0})).is(200);
    let mut queue = broker.subscribe("s", "q", json!({}));
    keyed(&broker, (0..3000).map(|it| (it % 3, json!(it))));
    eventually("it is compacted by itself", || broker.get("s").is(200)["records"] == 3);
    broker.crash_and_restart();
    queue.reconnect();

    assert_eq!(offsets(&broker), json!([2997, 2998, 2999]));
    let group = broker.get("s/groups/g").is(200);
    assert_eq!(
        (&group["lag"], &group["lost"], queue.counts(["ready", "lost"])),
        (&json!(3), &json!(0), [3, 0])
    );
    assert_eq!(payloads_of(&queue.receive(10)), json!([2997, 2998, 2999]));
    assert_eq!(broker.get("s/records?start_offset=10&max_records=1").is(200)["next_offset"], 2998);
    assert_eq!(column(&broker.show("messages?key=1")["records"], "offset"), json!([2998]));
    assert_eq!(broker.publish("s", json!({"key": "0", "payload": 0})).is(201)["offset"], 3000);
    assert!(tree_bytes(&broker.data_dir, ".seg") < 20_000);
}

#[test]
fn a_tombstone_stays_for_its_grace_and_what_it_deleted_does_not_come_back() {
    let broker = Broker::with_stream(json!({"cleanup": "compact", "tombstone_grace_ms": 600_000}));
    keyed(&broker, [(1, json!("a")), (2, json!("b")), (1, Value::Null)]);
    assert_has(&broker.cli(&["storage", "compact", "s"]).text(), &["Removed"]);
    assert_eq!(offsets(&broker), json!([1, 2]));
    broker.set_clock_minutes(11);
    eventually("the tombstone is gone", || offsets(&broker) == json!([1]));
    assert_eq!(broker.get("s/records?start_offset=2").is(200)["next_offset"], 3);
}

#[test]
fn a_record_that_is_being_delivered_is_not_compacted_away() {
    let broker = Broker::with_stream(json!({"cleanup": "compact"}));
    keyed(&broker, [(1, json!("old")), (1, json!("new"))]);
    let queue = broker.subscribe("s", "q", json!({"backoff_ms": [0]}));
    let first = queue.receive(1);
    broker.post("s/compact", "").is(200);
    queue.settle("nack", &first);
    let both = queue.receive(2);
    assert_eq!(payloads_of(&both), json!(["old", "new"]));
    queue.settle("ack", &both);
    broker.post("s/compact", "").is(200);
    assert_eq!(offsets(&broker), json!([1]));
}

#[test]
fn more_keys_than_a_pass_holds_and_a_crash_at_each_step_leave_each_keys_last_record() {
    let mut broker = Broker::with_stream(json!({"cleanup": "compact", "segment_bytes": 4096}));
    broker.inject("compaction-keys", 40);
    let (mut rng, mut last, mut next) = (fastrand::Rng::with_seed(1), BTreeMap::new(), 0);
    for step in
        ["compaction-drafted", "compaction-placed", "compaction-committed", "between-removals"]
    {
        // A lease on the first record keeps compaction from starting by itself.
        let queue = broker.subscribe("s", "brake", json!({"start": "latest", "lease_ms": 600_000}));
        for round in 0..20 {
            let records: Vec<_> =
                (next..next + 30).map(|offset| (rng.u64(..150), json!(offset))).collect();
            last.extend(records.clone());
            keyed(&broker, records);
            next += 30;
            if round == 0 {
                queue.receive(1);
            }
        }
        broker.inject(&format!("crash-{step}"), "");
        let _ = broker.try_send(broker.request("DELETE", "s/subscriptions/brake"));
        let _ = broker.try_send(broker.request("POST", "s/compact"));
        broker.wait();
        broker.launch();
        broker.post("s/compact", "").is(200);

        let mut expected: Vec<_> = last.values().cloned().collect();
        expected.sort_by_key(Value::as_u64);
        assert_eq!(
            (offsets(&broker), broker.payloads("s")),
            (json!(expected), json!(expected)),
            "{step}"
        );
        assert_eq!(broker.health()["storage"]["problems"], json!([]), "{step}");
    }
}

#[test]
fn the_log_gives_back_an_unsynced_segment_that_lies_before_a_compacted_one() {
    let mut broker = Broker::with(&["--keep-command-log"]);
    broker.create("s", json!({"cleanup": "compact", "segment_bytes": 4096}));
    for key in (0..20).chain([19, 19]) {
        keyed(&broker, [(key, json!("x".repeat(500)))]);
    }
    broker.post("s/compact", "").is(200);
    let before = offsets(&broker);
    assert_eq!(before, json!(Vec::from_iter((0..19).chain([21]))));
    broker.stop();

    // Only the logs and what compaction wrote are sure to outlast a power cut before a checkpoint.
    let left = broker.scratch.path().join("left");
    copy_tree(&broker.data_dir, &left, ".log");
    for path in broker.stream_files(".seg") {
        let name = path.file_name().unwrap().to_str().unwrap();
        let is_compacted = name.split('-').count() == 4;
        is_compacted.then(|| copy_tree(&broker.data_dir, &left, name));
    }
    copy_tree(&broker.data_dir, &left, "FORMAT");
    assert_eq!(offsets(&Broker::at(&left, &[])), before);
}
