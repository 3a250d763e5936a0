//! Delayed records whose due times have nothing to do with their offsets.

use mq_harness::{Broker, Queue, column, eventually, payloads_of};
use serde_json::{Value, json};

/// Each payload starts with its turn.
fn scrambled(count: u64, padding: usize) -> impl Iterator<Item = Value> {
    (0..count).map(move |it| it * 7919 % count).map(move |turn| {
        json!({"payload": format!("{turn} {}", "x".repeat(padding)), "delay_ms": 3_600_000 + turn})
    })
}

fn all_due(stream: Value, count: u64, padding: usize) -> (Broker, Queue) {
    let broker = Broker::with(&["--scrub-interval", "0s"]);
    broker.create("s", stream);
    let queue = broker.subscribe("s", "q", json!({"journal_retention": {"max_bytes": 0}}));
    broker.publish_all("s", scrambled(count, padding));
    broker.set_clock_minutes(61);
    (broker, queue)
}

fn drain(queue: &Queue, turns: std::ops::Range<u64>, at_once: usize) {
    for first in turns.step_by(at_once) {
        let got = queue.receive(at_once);
        let payloads: Vec<String> = serde_json::from_value(payloads_of(&got)).unwrap();
        let turn = |it: &String| it.split(' ').next().unwrap().parse::<u64>().unwrap();
        assert!(payloads.iter().map(turn).eq(first..first + at_once as u64), "from {first}");
        queue.post("ack", json!({"delivery_ids": column(&got, "delivery_id")})).is(200);
    }
}

#[test]
fn draining_them_reads_each_record_a_few_times_and_not_once_for_each_receive() {
    let (broker, queue) = all_due(json!({}), 10_000, 200);
    let (stored, before) = (10_000 * 200, broker.bytes_read());
    drain(&queue, 0..10_000, 100);
    let read = broker.bytes_read() - before;
    assert!(read < 15 * stored, "it read {read} bytes to deliver {stored}");
}

#[test]
fn they_are_found_again_after_their_segments_have_been_written_anew() {
    let stream = json!({"cleanup": "acked"});
    let (broker, queue) = all_due(stream, 10_000, 400);
    drain(&queue, 0..7_000, 1000);
    eventually("the acked records have gone", || {
        broker.get("s").is(200)["records"].as_u64().unwrap() < 5000
    });
    let (stored, before) = (3_000 * 400, broker.bytes_read());
    drain(&queue, 7_000..10_000, 30);
    let read = broker.bytes_read() - before;
    assert!(read < 15 * stored, "it read {read} bytes to deliver {stored}");
}

#[test]
fn one_that_is_erased_after_its_place_was_noted_is_not_delivered() {
    let broker = Broker::with_stream(json!({}));
    let queue = broker.subscribe("s", "q", json!({}));
    let record = |key| json!({"key": key, "payload": key, "delay_ms": 60_000});
    broker.publish_all("s", ["first", "erased", "last"].map(record));
    broker.set_clock_minutes(2);
    assert_eq!(payloads_of(&queue.receive(1)), json!(["first"]));
    broker.post("s/erasures", json!({"key": "erased"})).is(202);
    eventually("it is hidden", || broker.payloads("s") == json!(["first", "last"]));
    assert_eq!(payloads_of(&queue.receive(9)), json!(["last"]));
}
