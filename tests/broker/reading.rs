//! Reading pages by offset, time and filter, and waiting for records.

use mq_harness::{Broker, column};
use serde_json::{Value, json};

#[test]
fn any_offset_can_be_read_from_memory_or_across_segments() {
    let mut broker = Broker::with_stream(json!({"segment_bytes": 200_000}));
    let (mut rng, mut payloads) = (fastrand::Rng::with_seed(1), Vec::new());
    while payloads.len() < 4000 {
        let batch: Vec<_> = (0..rng.usize(1..200))
            .map(|it| format!("{}-{}", payloads.len() + it, "x".repeat(rng.usize(..500))))
            .collect();
        broker.fill("s", 0, batch.clone());
        payloads.extend(batch);
    }
    for _ in 0..2 {
        for _ in 0..60 {
            let (start, count) = (rng.usize(..=payloads.len()), rng.usize(1..400));
            let end = payloads.len().min(start + count);
            let page =
                broker.get(&format!("s/records?start_offset={start}&max_records={count}")).is(200);
            assert_eq!(column(&page["records"], "payload"), json!(payloads[start..end]));
            assert_eq!(
                (&page["next_offset"], &page["end_of_stream"]),
                (&json!(end), &json!(end == payloads.len()))
            );
        }
        broker.crash_and_restart();
    }
    assert_eq!(broker.get("s/records").is(200)["next_offset"], 100);
    broker
        .get(&format!("s/records?start_offset={}", payloads.len() + 1))
        .fails(400, "offset_out_of_range");
}

#[test]
fn a_page_ends_at_8_mib_but_always_holds_a_record() {
    let broker = Broker::with_stream(json!({"max_record_bytes": 16 << 20}));
    broker.fill("s", 0, [3, 3, 3, 9].map(|mib| "x".repeat(mib << 20)));
    let next_after = |offset: u64| {
        broker.get(&format!("s/records?start_offset={offset}")).is(200)["next_offset"].take()
    };
    assert_eq!([0, 2, 3].map(next_after), [2, 3, 4]);
}

#[test]
fn a_read_can_start_at_a_time() {
    let broker = Broker::with_stream(json!({"segment_bytes": 400_000}));
    for minute in 0..12 {
        broker.inject("clock-step-ms", minute * 60_000);
        broker.fill("s", 0, vec!["x".repeat(10_000); 5]);
    }
    let records = broker.read_all("s", 0).0;
    let start_of =
        |time: &str| broker.get(&format!("s/records?max_records=1&start_time={time}")).is(200);
    for first in (0..60).step_by(5) {
        let time = records[first + 3]["timestamp"].as_str().unwrap();
        assert_eq!(start_of(time)["records"][0]["offset"], first);
        assert_eq!(start_of(&time.replace('Z', "+00:00"))["records"][0]["offset"], first);
    }
    assert_eq!(start_of("1999-01-01T00:00:00Z")["records"][0]["offset"], 0);
    assert_eq!((&start_of("2999-01-01T00:00:00Z")["next_offset"]), 60);
}

#[test]
fn a_filter_selects_by_type_key_and_headers() {
    let broker = Broker::with_stream(json!({}));
    let records = json!([
        {"payload": 0, "type": "orders.new.eu", "key": "a"},
        {"payload": 1, "type": "orders.new.us", "headers": {"tier": "gold"}},
        {"payload": 2, "type": "orders.paid.eu", "key": "b", "headers": {"tier": "gold", "x": "y"}},
        {"payload": 3},
    ]);
    broker.post("s/records/batch", json!({"records": records})).is(201);
    let read = |filter: Value| broker.get(&format!("s/records?filter={filter}"));
    for (filter, expected) in [
        (json!({"type": "orders.*.eu"}), json!([0, 2])),
        (json!({"type": "orders.>", "headers": {"tier": "gold"}}), json!([1, 2])),
        (json!({"key": "b"}), json!([2])),
        (json!({"key": "none"}), json!([])),
    ] {
        let page = read(filter).is(200);
        assert_eq!(
            (column(&page["records"], "payload"), &page["next_offset"]),
            (expected, &json!(4))
        );
    }
    read(json!({"type": "orders*"})).fails(400, "invalid_request");
}

#[test]
fn a_long_poll_ends_with_a_matching_record_its_time_or_its_stream() {
    let broker = Broker::with_stream(json!({}));
    assert_eq!(broker.get("s/records?wait_ms=50").is(200)["records"], json!([]));
    std::thread::scope(|scope| {
        let waiting =
            scope.spawn(|| broker.get(r#"s/records?wait_ms=300000&filter={"key":"wanted"}"#));
        broker.publish("s", json!({"payload": "other"})).is(201);
        broker.publish("s", json!({"payload": "this", "key": "wanted"})).is(201);
        assert_eq!(column(&waiting.join().unwrap().is(200)["records"], "payload"), json!(["this"]));

        let waiting = scope
            .spawn(|| broker.get("s/records?wait_ms=300000&start_offset=2&consumer_group=waiting"));
        mq_harness::eventually("the read has begun", || {
            broker.get("s/groups/waiting").status == 200
        });
        broker.call("DELETE", "s", "").is(204);
        waiting.join().unwrap().fails(404, "stream_not_found");
    });
}
