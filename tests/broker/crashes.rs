//! `kill -9`, crashes at chosen steps, and syncs that fail.

use mq_harness::{Api, Broker, Workload, assert_has, eventually};
use serde_json::json;

const ALL_MODES: &[&str] = &["quorum", "local-fsync", "local-append"];

#[test]
fn kill_9_under_load_again_and_again_loses_and_invents_nothing() {
    let mut broker = Broker::start();
    let workload = Workload::new(&broker, ALL_MODES);
    for round in 0..12 {
        workload.run_until(&broker.clone(), 1 + 120 * round, || broker.kill());
        broker.launch();
        workload.check(&broker);
    }
    assert_eq!(broker.health()["storage"]["problems"], json!([]));
}

#[test]
fn a_crash_at_each_step_of_a_checkpoint_loses_nothing() {
    let mut broker = Broker::start();
    let workload = Workload::new(&broker, ALL_MODES);
    for step in ["before-mirror", "before-sled", "after-sled"] {
        workload.run_until(&broker, 300, || ());
        broker.inject(&format!("crash-{step}"), "");
        let _ = broker.try_send(
            broker.request("POST", "load/groups/other/commit").body(r#"{"next_offset": 0}"#),
        );
        assert_eq!(broker.wait().code(), None);
        broker.launch();
        workload.check(&broker);
        assert_eq!(broker.health()["storage"]["problems"], json!([]), "{step}");
    }
}

#[test]
fn a_delete_that_a_crash_interrupts_is_finished_on_start() {
    for step in ["after-catalog-commit", "between-removals", "before-mirror", "before-sled"] {
        let mut broker = Broker::with_stream(json!({"partitions": 2, "segment_bytes": 50_000}));
        (0..6).for_each(|batch| broker.fill("s", batch % 2, ["x".repeat(40_000)]));
        broker.stop();
        broker.launch();
        broker.inject(&format!("crash-{step}"), "");
        let _ = broker.try_send(broker.request("DELETE", "s"));
        broker.wait();

        broker.launch();
        broker.get("s").fails(404, "stream_not_found");
        eventually("no file is left", || broker.stream_files("segments").is_empty());
        assert_eq!(broker.health()["storage"]["problems"], json!([]), "{step}");
        assert_eq!(broker.create("s", json!({}))["records"], 0);
    }
}

#[test]
fn a_create_that_a_crash_interrupts_is_finished_on_start() {
    let mut broker = Broker::start();
    broker.inject("crash-after-catalog-commit", "");
    assert!(broker.try_send(broker.request("PUT", "s").body(r#"{"partitions": 2}"#)).is_err());
    broker.wait();
    broker.launch();
    (0..2).for_each(|partition| broker.fill("s", partition, [1]));
}

#[test]
fn a_failed_log_sync_acknowledges_nothing_and_a_later_one_does_not_vouch_for_it() {
    let mut broker = Broker::with_stream(json!({}));
    broker.fill("s", 0, ["before"]);
    broker.fail_next_sync();
    let failed = json!({"payload": "failed", "message_id": "m"});
    broker.publish("s", &failed).fails(503, "outcome_unknown");
    broker.fill("s", 0, ["after"]);
    assert_eq!(broker.payloads("s"), json!(["before", "after"]));
    broker.crash_and_restart();
    assert_eq!(broker.payloads("s"), json!(["before", "after"]));
    assert_eq!(broker.publish("s", &failed).is(201)["duplicate"], false);
}

#[test]
fn log_syncs_that_keep_failing_under_load_lose_nothing() {
    let mut broker = Broker::start();
    let workload = Workload::new(&broker, ALL_MODES);
    for _ in 0..10 {
        workload.run_until(&broker, 50, || {
            let fault = broker.fail_next_sync();
            eventually("a sync has failed", || !fault.exists());
        });
    }
    workload.run_until(&Api::clone(&broker), 50, || broker.kill());
    broker.launch();
    workload.check(&broker);
}

#[test]
fn a_failed_segment_sync_stops_the_shard_until_a_restart_replays_its_log() {
    // The fault is not to strike a segment of the audit log.
    let mut broker = Broker::with(&["--audit-traffic=false"]);
    broker.create("s", json!({}));
    broker.stop();
    broker.launch();
    broker.inject("fail-segment-sync", "");
    broker.fill("s", 0, ["kept"]);
    eventually("the shard has stopped", || broker.health()["status"] == "failed");
    assert_has(&broker.publish("s", json!({"payload": 1})).fails(503, "unavailable"), &["restart"]);
    broker.get("/ready").fails(503, "unavailable");
    broker.stop();

    // The kernel may have dropped what it could not write.
    std::fs::write(&broker.stream_files(".seg")[0], b"").unwrap();
    broker.launch();
    assert_eq!(broker.payloads("s"), json!(["kept"]));
}
