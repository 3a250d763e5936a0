//! Creating, changing, listing and deleting streams.

use std::sync::Arc;

use mq_harness::{Broker, assert_has, column, eventually, files_in};
use serde_json::json;

#[test]
fn put_creates_or_confirms_and_only_patch_changes() {
    let mut broker = Broker::start();
    let created = broker.create("s", json!({"partitions": 2}));
    assert_eq!(created["retention"], json!({"max_age_ms": 604_800_000, "max_bytes": 10_u64 << 30}));
    assert_eq!(broker.call("PUT", "s", "{}").is(200), created);
    let conflict = broker.call("PUT", "s", json!({"retention": {"max_bytes": 5}}));
    assert_has(&conflict.fails(409, "stream_config_conflict"), &["retention.max_bytes", "PATCH"]);

    let changed = broker
        .call("PATCH", "s", json!({"partitions": 3, "retention": {"max_bytes": 5000}}))
        .is(200);
    assert_eq!(changed["retention"], json!({"max_age_ms": 604_800_000, "max_bytes": 5000}));
    assert_has(
        &broker.call("PATCH", "s", json!({"partitions": 2})).fails(400, "invalid_request"),
        &["only grow"],
    );
    broker.crash_and_restart();
    assert_eq!(broker.get("s").is(200), changed);
    assert_eq!(broker.publish("s", json!({"payload": 1, "partition": 2})).is(201)["offset"], 0);
}

#[test]
fn a_change_of_cleanup_brings_its_defaults_and_keeps_an_age_that_was_chosen() {
    let broker = Broker::start();
    let fresh = broker.create("fresh", json!({"cleanup": "compact"}));
    let century = &fresh["retention"]["max_age_ms"];
    for (name, age, expected) in
        [("plain", json!({}), century), ("aged", json!({"max_age_ms": 5000}), &json!(5000))]
    {
        broker.create(name, json!({"retention": age}));
        let changed = broker.call("PATCH", name, json!({"cleanup": "compact"})).is(200);
        assert_eq!(
            (&changed["when_full"], &changed["retention"]["max_age_ms"]),
            (&json!("reject"), expected)
        );
    }
}

#[test]
fn lists_are_paged_by_name_and_names_are_case_sensitive() {
    let broker = Broker::start();
    let longest = "z".repeat(249);
    for name in ["b", "a", "A", "...", &longest] {
        broker.create(name, json!({}));
    }
    broker.publish(&longest, json!({"payload": 1})).is(201);
    broker.call("PUT", &format!("{longest}z"), "").fails(400, "invalid_request");
    let first = broker.get("/v1/streams?max_records=3").is(200);
    assert_eq!(column(&first["streams"], "name"), json!(["...", "A", "a"]));
    let second = broker
        .get(&format!("/v1/streams?max_records=2&page={}", first["next_page"].as_str().unwrap()))
        .is(200);
    assert_eq!(
        (column(&second["streams"], "name"), &second["next_page"]),
        (json!(["b", longest]), &json!(null))
    );
}

#[test]
fn a_deleted_stream_frees_its_disk_and_leaves_nothing_to_its_successor() {
    let broker = Broker::with_stream(json!({"protected": true}));
    let first_id = broker.get("s").is(200)["id"].clone();
    broker.publish("s", json!({"payload": "x".repeat(300_000), "message_id": "m"})).is(201);
    broker.post("s/groups/g/commit", json!({"next_offset": 1})).is(200);
    eventually("the record is in a segment", || !broker.stream_files(".seg").is_empty());

    broker.call("DELETE", "s", "").fails(409, "stream_protected");
    broker.call("PATCH", "s", json!({"protected": false})).is(200);
    broker.call("DELETE", "s", "").is(204);
    broker.call("DELETE", "s", "").fails(404, "stream_not_found");
    eventually("the files are gone", || broker.stream_files("segments").is_empty());

    assert_ne!(broker.create("s", json!({}))["id"], first_id);
    broker.get("s/groups/g").fails(404, "group_not_found");
    let receipt = broker.publish("s", json!({"payload": "new", "message_id": "m"})).is(201);
    assert_eq!((&receipt["offset"], &receipt["duplicate"]), (&json!(0), &json!(false)));
}

#[test]
fn shards_can_be_added_to_existing_data() {
    let mut first = Broker::with(&["--data-shards", "1"]);
    first.create("old", json!({}));
    first.fill("old", 0, ["kept"]);
    first.stop();
    let second = Broker::at(&first.data_dir, &["--data-shards", "3"]);
    second.create("new", json!({"partitions": 3}));
    (0..3).for_each(|partition| second.fill("new", partition, [1]));
    assert_eq!(second.payloads("old"), json!(["kept"]));
    eventually("the newest shard has records", || {
        !files_in(&second.data_dir, "shards/3/segments").is_empty()
    });
}

#[test]
fn nobody_is_told_that_a_stream_is_gone_while_it_gains_partitions() {
    let broker = Broker::with_stream(json!({}));
    broker.subscribe("s", "q", json!({}));
    let mut events = broker.events(broker.request("GET", "s/tail"));
    let batch = json!({"records": Vec::from_iter((0..16).map(|key| json!({"key": key.to_string(), "payload": 0})))});
    let worker = json!({"consumer_id": "a", "wait_ms": 20});
    let calls = [
        ("s/records/batch", &batch),
        ("s/groups/g/poll", &worker),
        ("s/subscriptions/q/receive", &worker),
    ];
    let api: &mq_harness::Api = &broker;
    std::thread::scope(|scope| {
        let growing = Arc::new(scope.spawn(|| {
            for partitions in 2..=16 {
                api.call("PATCH", "s", json!({"partitions": partitions})).is(200);
            }
        }));
        for (path, body) in calls {
            let growing = Arc::clone(&growing);
            scope.spawn(move || {
                while !growing.is_finished() {
                    let answer = api.post(path, body);
                    assert!(matches!(answer.status, 200 | 201), "{path}: {}", answer.text);
                }
            });
        }
    });
    broker.fill("s", 15, ["last"]);
    assert!(events.any(|event| event["data"]["payload"] == "last"));
}
