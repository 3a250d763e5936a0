//! The channel purger.

use mq_harness::{Broker, assert_has, eventually, payloads_of};
use serde_json::{Value, json};

#[test]
fn a_stream_is_purged_up_to_an_offset_or_a_time_and_its_offsets_go_on() {
    let broker = Broker::with_stream(json!({}));
    broker.fill("s", 0, 0..10);
    broker.set_clock_minutes(1);
    broker.publish("s", json!({"payload": 10, "message_id": "m"})).is(201);
    assert_eq!(broker.purge("stream:s", json!({"dry_run": true})), 11);
    assert_eq!(broker.purge("stream:s", json!({"before_offset": 4})), 4);
    let (records, skipped) = broker.read_all("s", 0);
    assert_eq!((&records[0]["payload"], skipped), (&json!(4), 4));
    assert_eq!(broker.purge("stream:s", json!({"before_time": records[6]["timestamp"]})), 6);
    assert_eq!(broker.purge("stream:s", json!({})), 1);
    assert_eq!(
        broker.publish("s", json!({"payload": 10, "message_id": "m"})).is(201)["duplicate"],
        true
    );
    assert_eq!(broker.publish("s", json!({"payload": 11})).is(201)["offset"], 11);

    let events =
        broker.audit("log=changes").into_iter().filter(|it| it["action"] == "control.purge");
    assert_eq!(
        events.map(|it| json!([it["reason"], it["detail"]["records"]])).collect::<Value>(),
        json!([["bad data", 4], ["bad data", 6], ["bad data", 1]])
    );
}

#[test]
fn a_purge_needs_its_confirmation_its_reason_and_an_unprotected_stream() {
    let broker = Broker::with_stream(json!({"protected": true}));
    broker.subscribe("s", "q", json!({}));
    broker.fill("s", 0, [1]);
    for (more, part) in [
        (json!({"reason": "r"}), "confirm"),
        (json!({"reason": "r", "confirm": "s"}), "\"stream:s\""),
        (json!({"confirm": "stream:s"}), "reason"),
    ] {
        assert_has(
            &broker.command_with("purge", "stream:s", more).fails(400, "invalid_request"),
            &[part],
        );
    }
    for target in ["stream:s", "subscription:s/q", "dead-letters:s/q"] {
        broker
            .command_with("purge", target, json!({"confirm": target, "reason": "r"}))
            .fails(409, "stream_protected");
    }
    assert_has(
        &broker.cli(&["control", "purge", "stream:s", "--reason", "r"]).failure(1),
        &["protected"],
    );
    assert_eq!(broker.payloads("s"), json!([1]));
}

#[test]
fn a_backlog_and_dead_letters_are_purged_without_touching_other_consumers() {
    let broker = Broker::with_stream(json!({}));
    let (queue, other) =
        (broker.subscribe("s", "q", json!({})), broker.subscribe("s", "other", json!({})));
    broker.fill("s", 0, 0..8);
    broker.publish("s", json!({"payload": 8, "delay_ms": 600_000})).is(201);
    queue.settle("reject", &queue.receive(2));
    let held = queue.receive(2);
    assert_eq!(broker.purge("subscription:s/q", json!({"before_offset": 6})), 4);
    assert_eq!(queue.counts(["ready", "in_flight", "delayed", "dead_letters"]), [2, 0, 1, 2]);
    assert_eq!(queue.settle("ack", &held), 0);
    assert_eq!(payloads_of(&queue.receive(9)), json!([6, 7]));
    assert_eq!(
        [broker.purge("dead-letters:s/q", json!({})), broker.purge("subscription:s/q", json!({}))],
        [2, 3]
    );
    assert_eq!(queue.counts(["ready", "in_flight", "delayed", "dead_letters"]), [0; 4]);
    broker.fill("s", 0, [9]);
    assert_eq!(payloads_of(&queue.receive(9)), json!([9]));
    assert_eq!(other.counts(["ready", "delayed"]), [9, 1]);
}

#[test]
fn purged_records_free_their_leases() {
    let broker = Broker::with_stream(json!({}));
    let queue = broker.subscribe("s", "q", json!({"max_in_flight": 2}));
    broker.fill("s", 0, 0..2);
    let held = queue.receive(2);
    broker.purge("stream:s", json!({}));
    broker.fill("s", 0, 2..4);
    assert_eq!(payloads_of(&queue.receive(2)), json!([2, 3]));
    assert_eq!((queue.settle("ack", &held), queue.counts(["in_flight"])), (0, [2]));
}

#[test]
fn a_purge_that_a_crash_interrupts_is_finished() {
    for (step, target) in [
        ("after-catalog-commit", "stream:s"),
        ("between-removals", "stream:s"),
        ("after-catalog-commit", "subscription:s/q"),
    ] {
        let mut broker = Broker::with_stream(json!({"partitions": 2, "segment_bytes": 1024}));
        broker.subscribe("s", "q", json!({}));
        (0..10).for_each(|round| broker.fill("s", round % 2, ["x".repeat(900)]));
        broker.crash_at(
            step,
            (
                "POST",
                "/v1/control/commands",
                json!({"command": "purge", "target": target, "confirm": target, "reason": "r"}),
            ),
        );
        assert_eq!(broker.show("streams/s/subscriptions/q")["ready"], 0, "{step} {target}");
        if target == "stream:s" {
            eventually("its files are gone", || {
                broker.show("streams/s")["records"] == 0
                    && broker.stream_files("segments/0000000001-").is_empty()
            });
        }
        broker.fill("s", 0, ["new"]);
        broker.crash_and_restart();
        assert_eq!(broker.show("streams/s/subscriptions/q")["ready"], 1);
    }
}
