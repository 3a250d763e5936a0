//! Where transactions meet the other features.

use mq_harness::{mq, run};

use super::*;

fn fates(api: &Api, id: &str) -> Value {
    api.show(&format!("messages/{id}/history"))["fates"].take()
}

#[test]
fn open_and_aborted_records_reach_no_reader_and_the_trace_says_why() {
    let (broker, mut client) = start(json!({}));
    let site = Broker::with(&["--site", "b"]);
    broker.create_all(&["routed", "tapped"]);
    broker.define("routers/r", json!({"source": "s", "unmatched": "routed"}));
    broker.define("taps/t", json!({"stream": "s", "to_stream": "tapped"}));
    broker.define(
        "replication/bindings/b",
        json!({"stream": "s", "target_site": "b", "target_url": site.url}),
    );
    let queue = broker.subscribe("s", "q", json!({}));
    broker.call("PUT", "s/groups/g", "").is(201);
    let poll =
        || broker.post("s/groups/g/poll", json!({"consumer_id": "c"})).is(200)["records"].take();
    let await_copies = |expected: Value| {
        for (api, stream) in [(&broker, "routed"), (&broker, "tapped"), (&site, "s")] {
            eventually(&format!("{stream} has {expected}"), || {
                broker.post("/v1/replication/workers/poll", "").is(200);
                api.get(stream).status == 200 && read(api, stream) == expected
            });
        }
        assert_eq!(read(&broker, "s"), expected);
    };

    broker.fill("s", 0, ["before"]);
    client.write("s", "undone");
    await_copies(json!(["before"]));
    assert_eq!(payloads_of(&queue.receive(9)), json!(["before"]));
    assert_eq!(column(&poll(), "payload"), json!(["before"]));
    assert_eq!(queue.counts(["ready"]), [0]);
    let waiting = fates(&broker, "undone");
    assert!(waiting.as_array().unwrap().len() >= 2);
    for fate in waiting.as_array().unwrap() {
        assert_has(&fate.to_string(), &["transaction 't', which is still open"]);
    }

    assert_eq!(client.end(false), 0);
    client.transact("s", "done", true);
    await_copies(json!(["before", "done"]));
    assert_eq!(payloads_of(&queue.wait()), json!(["done"]));
    assert_eq!(column(&poll(), "payload"), json!(["before", "done"]));
    for fate in fates(&broker, "undone").as_array().unwrap() {
        assert_eq!(fate["fate"], "aborted", "{fate}");
    }
    client.transact("s", "last", false);
    assert_eq!(queue.counts(["ready", "in_flight", "lost"]), [0, 2, 0]);
    broker.until("routers/r", "lag", 0);
}

#[test]
fn a_commit_wakes_those_who_wait() {
    let (broker, mut client) = start(json!({}));
    let (queue, mut reader) = (broker.subscribe("s", "q", json!({})), broker.kafka());
    client.write("s", "a");
    reader.send(12, &fetch_request("s", &[0]).with_isolation_level(1).with_max_wait_ms(50_000));
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| queue.wait());
        assert_eq!(client.end(true), 0);
        assert_eq!(payloads_of(&waiting.join().unwrap()), json!(["a"]));
    });
    assert_eq!(records_in(&reader.receive::<FetchRequest>(12).responses[0].partitions[0]).len(), 1);
}

#[test]
fn an_open_or_aborted_record_does_not_replace_its_keys_last_value() {
    let (broker, mut client) = start(json!({"cleanup": "compact"}));
    broker.publish("s", json!({"key": "k", "payload": "kept"})).is(201);
    client.write("s", "k");
    broker.post("s/compact", "").is(200);
    assert_eq!(client.end(false), 0);
    broker.post("s/compact", "").is(200);
    assert_eq!(committed(&broker, "s"), ["kept"]);

    client.write("s", "k");
    broker.post("s/compact", "").is(200);
    assert_eq!(client.end(true), 0);
    eventually("the committed one has replaced it", || {
        broker.post("s/compact", "").is(200);
        committed(&broker, "s") == ["k"]
    });
}

#[test]
fn retention_and_a_streams_size_leave_an_open_transaction_whole() {
    for settings in [json!({"retention": {"max_age_ms": 1}}), json!({"cleanup": "acked"})] {
        let (broker, mut client) = start(settings);
        let queue = broker.subscribe("s", "q", json!({}));
        client.write("s", "a");
        broker.await_retention();
        assert_eq!(fetched(&broker, "s", 0), ["a"]);
        broker.call("PATCH", "s", json!({"retention": {"max_age_ms": 3_600_000}})).is(200);
        assert_eq!(client.end(true), 0);
        assert_eq!(payloads_of(&queue.wait()), json!(["a"]));
    }
}

#[test]
fn an_erasure_reaches_open_and_aborted_records() {
    let (broker, mut client) = start(json!({}));
    client.transact("s", "a-secret", false);
    client.write("s", "a-secret");
    client.write("s", "other");
    let id = broker.post("s/erasures", json!({"key": "a-secret"})).is(202)["id"].take();
    assert_eq!(client.end(true), 0);
    broker.until(&format!("streams/s/erasures/{id}"), "state", "finished");
    assert_eq!(committed(&broker, "s"), ["other"]);
    broker.await_wiped("a-secret");
}

#[test]
fn quarantine_does_not_bring_an_open_or_aborted_record_out() {
    let (broker, mut client) = start(json!({}));
    client.transact("s", "aborted", false);
    client.write("s", "open");
    let queue = broker.subscribe("s", "q", json!({}));
    for offset in 0..2 {
        broker.post("s/quarantine", json!({"offset": offset})).is(201);
    }
    assert_eq!(client.end(true), 0);
    assert!(committed(&broker, "s").is_empty());
    assert_eq!(queue.receive(9), json!([]));
    for id in ["0:0", "0:1"] {
        broker.call("DELETE", &format!("s/quarantine/{id}"), "").is(200);
    }
    assert_eq!(committed(&broker, "s"), ["open"]);
    assert_eq!(payloads_of(&queue.wait()), json!(["open"]));
}

#[test]
fn a_transaction_ends_although_its_streams_are_paused_grown_or_deleted() {
    let (broker, mut client) = start(json!({}));
    broker.create_all(&["gone"]);
    client.write("s", "a");
    client.write("gone", "b");
    broker.call("PATCH", "s", json!({"partitions": 2})).is(200);
    broker.steer("pause", "stream:s");
    assert_eq!(client.produce(("s", 0), "refused"), Code::NotEnoughReplicas.code());
    assert_eq!(broker.call("DELETE", "gone", "").status / 100, 2);
    broker.create_all(&["gone"]);
    assert_eq!(client.end(true), 0);
    assert_eq!(committed(&broker, "s"), ["a"]);
    assert!(committed(&broker, "gone").is_empty());
    broker.until("transactions/t", "state", "committed");
}

#[test]
fn a_record_that_a_detour_sets_aside_goes_with_its_transaction() {
    let (broker, mut client) = start(json!({}));
    let steps = [json!({"validate": {"schema": {"type": "object"}}})];
    broker.define("detours/d", json!({"stream": "s", "steps": steps, "on_failure": "quarantine"}));
    broker.steer("enable", "detour:d");
    client.transact("s", "aborted", false);
    client.transact("s", "committed", true);
    assert!(committed(&broker, "s").is_empty());
    assert_ne!(broker.call("DELETE", "s/quarantine/0:0", "").status, 200);
    broker.call("DELETE", "s/quarantine/0:1", "").is(200);
    assert_eq!(committed(&broker, "s"), ["committed"]);
}

#[test]
fn a_backup_and_an_archive_keep_what_is_open_and_what_is_aborted_apart() {
    let archive = tempfile::tempdir().unwrap();
    let outside = tempfile::tempdir().unwrap();
    let args = ["--archive", archive.path().to_str().unwrap()];
    let broker = Broker::stopped(&args).with_kafka();
    broker
        .create("s", json!({"segment_bytes": 4096, "tiering": {"enabled": true, "max_age_ms": 1}}));
    let mut client = Client::new(&broker, "t");
    let long = |letter: &str| letter.repeat(1000);
    for commits in [false, true] {
        (0..4).for_each(|_| client.write("s", &long(if commits { "c" } else { "a" })));
        assert_eq!(client.end(commits), 0);
    }
    (0..4).for_each(|_| client.write("s", &long("o")));
    eventually("some are archived", || {
        broker.get("s").is(200)["archived_bytes"].as_u64().unwrap() > 0
    });
    assert_eq!(committed(&broker, "s"), vec![long("c"); 4]);

    let file = outside.path().join("backup.tar");
    broker.cli(&["backup", "create", file.to_str().unwrap()]).text();
    drop(broker);
    let restored = Broker::stopped(&args);
    run(
        mq(&["storage", "restore", file.to_str().unwrap(), "--data-dir"]).arg(&restored.data_dir),
        b"",
    )
    .text();
    let restored = restored.with_kafka();
    assert_eq!(committed(&restored, "s"), vec![long("c"); 4]);
    Client::new(&restored, "t").transact("s", "next", true);
    assert_eq!(committed(&restored, "s"), [vec![long("c"); 4], vec!["next".into()]].concat());
}

#[test]
fn an_aborted_record_with_a_delay_holds_back_no_removal() {
    let mut broker = Broker::with_stream(json!({"cleanup": "acked"}));
    broker.subscribe("s", "q", json!({}));
    let publish = [json!({"stream": "s", "records": [{"payload": "aborted", "delay_ms": 1}]})];
    broker
        .crash_at("transaction-written", ("POST", "/v1/transactions", json!({"publish": publish})));
    broker.fill("s", 0, ["job"]);
    broker.set_clock_minutes(1);
    let queue = broker.queue("s", "q");
    assert_eq!(queue.settle("ack", &queue.wait()), 1);
    broker.until("streams/s", "records", 0);
    assert_eq!(queue.counts(["ready", "delayed"]), [0, 0]);
}

#[test]
fn compaction_frees_the_room_of_aborted_records_and_no_lag_counts_them() {
    let (broker, mut client) = start(json!({"cleanup": "compact"}));
    broker.call("PUT", "s/groups/g", "").is(201);
    client.transact("s", "aborted", false);
    client.transact("s", "kept", true);
    assert_eq!(broker.get("s/groups/g").is(200)["lag"], 1);
    broker.post("s/compact", "").is(200);
    assert_eq!(broker.get("s").is(200)["records"], 1);
}
