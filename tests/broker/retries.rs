//! A retry is stored once, however many ids have come since and however the stream has grown.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use mq_harness::{Api, Broker, Cluster, column, eventually, mq, run};
use serde_json::{Value, json};

const SMALL_MEMORY: [&str; 2] = ["--dedup-entries", "1000"];

fn with_ids(numbers: std::ops::Range<u32>) -> impl Iterator<Item = Value> {
    numbers.map(|it| json!({"payload": it, "message_id": format!("m{it}")}))
}

fn send(api: &Api, batch: &Value) -> Value {
    api.post("s/records/batch", batch).is(201)["records"].take()
}

#[track_caller]
fn assert_is_retry(api: &Api, batch: &Value, first: &Value) {
    let again = send(api, batch);
    for field in ["partition", "offset"] {
        assert_eq!(column(&again, field), column(first, field));
    }
    assert!(again.as_array().unwrap().iter().all(|it| it["duplicate"] == true), "{again}");
}

fn first_tries(api: &Api) -> [(Value, Value); 3] {
    let keyed =
        || Vec::from_iter((0..20).map(|it| json!({"payload": it, "key": format!("k{it}")})));
    let batches = [
        json!({"records": Vec::from_iter(with_ids(0..20))}),
        json!({"records": keyed(), "producer": {"id": "p", "sequence": 1}}),
        json!({"records": [{"payload": 1}, {"payload": 2, "message_id": "m3"}, {"payload": 3, "message_id": "new"}], "producer": {"id": "p", "sequence": 2}}),
    ];
    batches.map(|mut batch| {
        if batch["producer"]["sequence"] == 2 {
            batch["records"][1]["payload"] = 3.into();
        }
        let first = send(api, &batch);
        (batch, first)
    })
}

#[test]
fn ids_that_memory_has_no_room_for_are_known_through_a_crash_and_a_backup_until_their_window_ends()
{
    let mut broker = Broker::with(&SMALL_MEMORY);
    assert_eq!(broker.create("s", json!({}))["dedup_window_ms"], 15 * 60_000);
    let tries = first_tries(&broker);
    for start in (100..60_000).step_by(5000) {
        broker.publish_all("s", with_ids(start..start + 5000));
    }
    assert!(broker.metric("mq_dedup_entries") <= 1000);
    let check = |api: &Api| {
        tries.iter().for_each(|(batch, first)| assert_is_retry(api, batch, first));
        api.publish("s", json!({"payload": "other", "message_id": "m7"}))
            .fails(409, "duplicate_conflict");
    };
    check(&broker);
    broker.crash_and_restart();
    check(&broker);

    let (file, mut restored) =
        (broker.scratch.path().join("backup.tar"), Broker::stopped(&SMALL_MEMORY));
    broker.cli(&["backup", "create", file.to_str().unwrap()]).text();
    run(
        mq(&["storage", "restore", file.to_str().unwrap(), "--data-dir"]).arg(&restored.data_dir),
        b"",
    )
    .text();
    restored.launch();
    check(&restored);

    broker.set_clock_minutes(14);
    check(&broker);
    broker.set_clock_minutes(16);
    assert_eq!(
        broker.publish("s", json!({"payload": 7, "message_id": "m7"})).is(201)["duplicate"],
        false
    );
    eventually("the files are gone", || broker.metric("mq_dedup_disk_bytes") == 0);
}

#[test]
fn publishers_that_race_while_ids_move_to_disk_store_each_once() {
    let broker = Broker::with(&["--dedup-entries", "200"]);
    broker.create("s", json!({}));
    std::thread::scope(|scope| {
        for _ in 0..4 {
            let api = broker.afresh();
            scope.spawn(move || {
                (0..100).for_each(|it| api.publish_all("s", with_ids(it * 20..it * 20 + 20)))
            });
        }
    });
    assert_eq!(broker.get("s").is(200)["records"], 2000);
}

#[test]
fn a_node_that_joins_late_knows_the_ids_on_the_others_disks() {
    let mut cluster = Cluster::start(3, &SMALL_MEMORY);
    cluster[0].create("s", json!({}));
    let tries = first_tries(&cluster[0]);
    for start in (100..20_000).step_by(2000) {
        cluster[0].publish_all("s", with_ids(start..start + 2000));
    }
    cluster[0].fill("s", 0, ["the last payload"]);
    // A purge has the logs given up, so the new node gets a snapshot.
    cluster[0]
        .command_with("purge", "stream:s", json!({"confirm": "stream:s", "reason": "r"}))
        .is(200);
    cluster.iter().for_each(|node| node.await_wiped("the last payload"));
    let peer = cluster[0].cluster_address();
    let late = cluster.add_stopped();
    late.join(&[peer]);
    late.launch();
    cluster.settle();
    for node in cluster.iter() {
        tries.iter().for_each(|(batch, first)| assert_is_retry(node, batch, first));
    }
}

#[test]
fn a_retry_finds_its_first_try_after_the_stream_has_grown_twice() {
    let broker = Broker::with_stream(json!({"partitions": 2}));
    let tries = first_tries(&broker);
    broker.call("PATCH", "s", json!({"partitions": 5})).is(200);
    let later = json!({"records": tries[1].0["records"], "producer": {"id": "p", "sequence": 3}});
    let first = send(&broker, &later);
    broker.call("PATCH", "s", json!({"partitions": 7})).is(200);
    for (batch, first) in tries.iter().chain([&(later, first)]) {
        assert_is_retry(&broker, batch, first);
    }
    assert_eq!(broker.get("s").is(200)["records"], 62);
}

#[test]
fn a_batch_that_was_stored_in_part_before_a_growth_is_completed_after_it() {
    let broker = Broker::with_stream(
        json!({"partitions": 2, "when_full": "reject", "retention": {"max_bytes": 5000}}),
    );
    broker.fill("s", 0, ["x".repeat(4900)]);
    let records = Vec::from_iter((0..20).map(|it| json!({"payload": it, "key": format!("k{it}")})));
    let batch = json!({"records": records, "producer": {"id": "p", "sequence": 1}});
    broker.post("s/records/batch", &batch).is(207);
    broker.call("PATCH", "s", json!({"partitions": 3, "retention": {"max_bytes": 50_000}})).is(200);
    let whole = send(&broker, &batch);
    assert_is_retry(&broker, &batch, &whole);
    assert_eq!(broker.get("s").is(200)["records"], 21);
}

#[test]
fn publishers_see_no_error_and_store_nothing_twice_while_the_stream_grows() {
    let (broker, is_over) = (Broker::with_stream(json!({})), AtomicBool::new(false));
    let sent: u32 = std::thread::scope(|scope| {
        let publish = |publisher: u32| {
            let (api, mut batches) = (broker.afresh(), 0);
            while !is_over.load(Relaxed) {
                let start = publisher * 1_000_000 + batches * 8;
                (0..2).for_each(|_| api.publish_all("s", with_ids(start..start + 8)));
                batches += 1;
            }
            batches * 8
        };
        let publishers = [0, 1, 2].map(|publisher| scope.spawn(move || publish(publisher)));
        (2..10).for_each(|partitions| {
            drop(broker.call("PATCH", "s", json!({"partitions": partitions})).is(200))
        });
        is_over.store(true, Relaxed);
        publishers.into_iter().map(|it| it.join().unwrap()).sum()
    });
    assert_eq!(broker.get("s").is(200)["records"], sent);
}
