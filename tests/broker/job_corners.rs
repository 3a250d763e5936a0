//! Jobs where they meet filters, dead letters, seeks and retention.

use mq_harness::{Broker, assert_has, eventually};
use serde_json::json;

use crate::jobs::{HOUR_MS, cancel, drain, job, later, reschedule};

#[test]
fn a_cancel_reaches_a_job_that_was_taken_under_an_earlier_filter() {
    let broker = Broker::with_stream(json!({}));
    let queue = broker.subscribe("s", "q", json!({"backoff_ms": [0]}));
    broker.publish("s", job("a", json!({}))).is(201);
    let held = queue.receive(1);
    broker.call("PUT", "s/subscriptions/q", json!({"filter": {"type": "other"}})).is(200);
    cancel(&broker, "a").fails(409, "too_late");
    queue.settle("nack", &held);
    cancel(&broker, "a").is(200);
    assert!(drain(&queue).is_empty());
}

#[test]
fn a_cancelled_dead_letter_is_not_redriven_once_its_record_has_gone() {
    let mut broker = Broker::with_stream(json!({"cleanup": "acked"}));
    let [mut first, _] = ["first", "second"].map(|it| broker.subscribe("s", it, json!({})));
    broker.publish("s", job("a", json!({}))).is(201);
    first.settle("reject", &first.receive(1));
    cancel(&broker, "a").is(200);
    eventually("it has gone", || broker.read_all("s", 0).0 == json!([]));
    broker.stop();
    broker.launch();
    first.reconnect();
    first.post("dead-letters/redrive", json!({})).is(200);
    assert!(drain(&first).is_empty());
}

#[test]
fn a_cancel_ends_both_a_redriven_job_and_its_repeat_after_a_seek() {
    let broker = Broker::with_stream(json!({}));
    let queue = broker.subscribe("s", "q", json!({"backoff_ms": [0]}));
    broker.publish("s", job("a", json!({}))).is(201);
    queue.settle("reject", &queue.receive(1));
    queue.post("seek", json!({"to": "start"})).is(200);
    queue.settle("nack", &queue.receive(1));
    queue.post("dead-letters/redrive", json!({})).is(200);
    cancel(&broker, "a").is(200);
    assert!(drain(&queue).is_empty());
}

#[test]
fn an_earlier_time_holds_after_a_seek_and_for_new_subscriptions_that_select_the_job() {
    let broker = Broker::with_stream(json!({}));
    broker.publish("s", later("a")).is(201);
    assert_has(
        &reschedule(&broker, "a", 200 * HOUR_MS).fails(400, "invalid_request"),
        &["age limit"],
    );
    reschedule(&broker, "a", 0).is(200);
    let queue = broker.subscribe("s", "q", json!({}));
    assert_eq!(drain(&queue), ["a"]);
    queue.post("seek", json!({"to": "start"})).is(200);
    assert_eq!(drain(&queue), ["a"]);
    assert!(
        drain(&broker.subscribe("s", "other", json!({"filter": {"type": "other"}}))).is_empty()
    );
    broker.set_clock_minutes(61);
    assert!(drain(&queue).is_empty());
}

#[test]
fn a_redriven_job_that_is_put_off_does_not_put_off_later_redrives() {
    let broker = Broker::with_stream(json!({}));
    let queue = broker.subscribe("s", "q", json!({}));
    broker.publish_all("s", ["a", "b"].map(|it| job(it, json!({}))));
    queue.settle("reject", &queue.receive(2));
    queue.post("dead-letters/redrive", json!({"message_ids": ["a"]})).is(200);
    reschedule(&broker, "a", HOUR_MS).is(200);
    queue.post("dead-letters/redrive", json!({"records_per_second": 10})).is(200);
    assert_eq!(drain(&queue), ["b"]);
}

#[test]
fn calls_on_a_stream_that_is_never_idle_stop_reading_its_newest_segment() {
    let broker = Broker::with_stream(json!({}));
    broker.subscribe("s", "q", json!({}));
    // A partition's time never goes back, so from here on it seems to have just been written.
    broker.set_clock_minutes(30);
    broker.publish("s", later("first")).is(201);
    broker.set_clock_minutes(0);
    for batch in 0..40 {
        broker.publish_all(
            "s",
            (0..100).map(
                |it| json!({"message_id": format!("{batch}-{it}"), "payload": "x".repeat(1000)}),
            ),
        );
    }
    eventually("a call reads little", || {
        let before = broker.bytes_read();
        broker.get("s/jobs/20-20").is(200);
        broker.bytes_read() - before < 1_000_000
    });
}
