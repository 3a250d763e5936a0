//! What decides which record comes next: priorities, delays, TTLs and keys.

use mq_harness::{Broker, column, payloads_of};
use serde_json::json;

use crate::subscriptions::queue_of;

#[test]
fn priorities_hold_across_the_whole_backlog_and_all_partitions() {
    let broker = Broker::with_stream(json!({"partitions": 2, "segment_bytes": 100_000}));
    let queue = broker.subscribe("s", "q", json!({}));
    broker.publish_all("s", (0..50_000).map(|it| json!({"payload": "bulk", "partition": it % 2})));
    assert_eq!(payloads_of(&queue.receive(1)), json!(["bulk"]));
    broker.publish_all(
        "s",
        (1..10).map(|it| json!({"payload": it, "priority": it, "partition": it % 2})),
    );
    assert_eq!(payloads_of(&queue.receive(10)), json!([9, 8, 7, 6, 5, 4, 3, 2, 1, "bulk"]));
}

#[test]
fn delayed_records_come_in_order_of_their_time_and_never_early() {
    let (mut broker, mut queue) = queue_of(0, json!({"lease_ms": 86_400_000}));
    broker.publish_all(
        "s",
        [30, 10, 0, 20].map(|it| json!({"payload": it, "delay_ms": it * 60_000})),
    );
    assert_eq!((payloads_of(&queue.receive(9)), queue.counts(["delayed"])), (json!([0]), [3]));
    broker.crash_and_restart();
    queue.reconnect();
    for (minutes, expected) in
        [(8, json!([])), (21, json!([10, 20])), (28, json!([])), (30, json!([30]))]
    {
        broker.set_clock_minutes(minutes);
        assert_eq!(payloads_of(&queue.receive(9)), expected);
    }
    broker.publish("s", json!({"payload": "soon", "delay_ms": 300})).is(201);
    let due = queue.wait()[0]["record"]["deliver_at"].take();
    let delivered =
        queue.get("journal")["events"].as_array().unwrap().last().unwrap()["at"].clone();
    let time = |text| serde_json::from_value::<mq_client::Time>(text).unwrap();
    assert!(time(delivered) >= time(due));
}

#[test]
fn more_delayed_records_than_fit_in_memory_all_come_once() {
    let (broker, queue) = queue_of(0, json!({"lease_ms": 86_400_000}));
    broker.publish_all(
        "s",
        (0..70_000).map(|it| json!({"payload": it, "delay_ms": 7_200_000 - it * 50})),
    );
    broker.set_clock_minutes(121);
    let (mut seen, mut acks) = (Vec::new(), json!([]));
    while seen.len() < 70_000 {
        let got =
            queue.receive_with(json!({"consumer_id": "c", "max_records": 10_000, "ack": acks}));
        acks = column(&got, "delivery_id");
        assert_ne!(acks, json!([]), "only {} came", seen.len());
        seen.extend(serde_json::from_value::<Vec<u32>>(payloads_of(&got)).unwrap());
    }
    assert_eq!(seen[0], 69_999);
    seen.sort_unstable();
    assert!(seen.into_iter().eq(0..70_000));
}

#[test]
fn a_record_past_its_ttl_is_counted_and_not_delivered() {
    let (broker, queue) = queue_of(0, json!({"lease_ms": 3_600_000}));
    broker.publish_all(
        "s",
        [Some(300_000), Some(300_000), Some(300_000), None]
            .map(|it| json!({"payload": it, "ttl_ms": it})),
    );
    let held = queue.receive(2);
    broker.set_clock_minutes(6);
    assert_eq!([queue.settle("ack", &held[0]), queue.settle("release", &held[1])], [1, 1]);
    assert_eq!(queue.counts(["ready", "expired", "acked"]), [1, 2, 1]);
    assert_eq!(payloads_of(&queue.receive(9)), json!([null]));
}

#[test]
fn a_key_keeps_its_order_through_retries_while_other_keys_go_on() {
    let (broker, queue) = queue_of(
        0,
        json!({"ordered_by_key": true, "max_deliveries": 2, "backoff_ms": [600_000], "lease_ms": 3_600_000}),
    );
    broker.publish_all(
        "s",
        (0..20_000).map(|it| json!({"payload": it, "key": "busy", "priority": it % 10})),
    );
    broker.publish_all("s", ["b0", "b1"].map(|it| json!({"payload": it, "key": "b"})));
    let heads = queue.receive(100);
    assert_eq!(payloads_of(&heads), json!([0, "b0"]));
    queue.settle("nack", &heads[0]);
    queue.settle("ack", &heads[1]);
    assert_eq!(payloads_of(&queue.receive(100)), json!(["b1"]));
    let blocking = &queue.get("deliveries?state=blocking")["deliveries"][0];
    assert_eq!(
        [&blocking["key"], &blocking["state"], &blocking["blocked_records"]],
        [&json!("busy"), &json!("retrying"), &json!(19_999)]
    );
    broker.set_clock_minutes(11);
    let retry = queue.receive(100);
    assert_eq!(payloads_of(&retry), json!([0]));
    queue.settle("nack", &retry);
    assert_eq!(
        (payloads_of(&queue.receive(100)), payloads_of(&queue.dead_letters())),
        (json!([1]), json!([0]))
    );
}
