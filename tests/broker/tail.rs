//! The live tail.

use mq_harness::{Broker, eventually};
use serde_json::json;

#[test]
fn a_tail_gives_new_records_and_resumes_after_the_last_event() {
    let broker = Broker::with_stream(json!({}));
    broker.fill("s", 0, ["before"]);
    let mut events = broker.events(broker.request("GET", "s/tail"));
    broker.publish("s", "{\"payload\": {\"lines\":\r\n\r\n[1,\n2]}}").is(201);
    broker.fill("s", 0, ["\n\nevent: forged\n\n"]);
    let first = events.next().unwrap();
    assert_eq!((&first["id"], &first["data"]["payload"]), (&json!("1"), &json!({"lines": [1, 2]})));

    let mut resumed =
        broker.events(broker.request("GET", "s/tail?start_offset=0").header("last-event-id", "1"));
    assert_eq!(resumed.next().unwrap()["data"]["payload"], "\n\nevent: forged\n\n");
    broker
        .send(broker.request("GET", "s/tail").header("last-event-id", "x"))
        .fails(400, "invalid_request");
}

#[test]
fn a_tail_follows_every_partition_including_new_ones() {
    let broker = Broker::with_stream(json!({"partitions": 2}));
    let mut events = broker.events(broker.request("GET", "s/tail"));
    broker.call("PATCH", "s", json!({"partitions": 3})).is(200);
    (0..3).for_each(|partition| broker.fill("s", partition, [partition * 2, partition * 2 + 1]));
    let mut seen: Vec<_> = events.by_ref().take(3).collect();
    let last_id = seen[2]["id"].as_str().unwrap().to_owned();
    seen.extend(
        broker.events(broker.request("GET", "s/tail").header("last-event-id", last_id)).take(3),
    );
    let mut payloads: Vec<_> =
        seen.iter().map(|event| event["data"]["payload"].as_u64().unwrap()).collect();
    payloads.sort();
    assert_eq!(payloads, [0, 1, 2, 3, 4, 5]);
}

#[test]
fn a_tail_reports_a_gap_and_ends_with_its_stream() {
    let broker = Broker::with_stream(json!({"retention": {"max_bytes": 1}}));
    broker.fill("s", 0, [0, 1, 2]);
    eventually("only the newest record is left", || broker.get("s").is(200)["records"] == 1);
    let mut events = broker.events(broker.request("GET", "s/tail?start_offset=0"));
    assert_eq!(
        events.next().unwrap(),
        json!({"event": "gap", "data": {"partition": 0, "skipped_records": 2}})
    );
    assert_eq!(events.next().unwrap()["data"]["offset"], 2);
    broker.call("DELETE", "s", "").is(204);
    assert_eq!(events.next().unwrap()["data"]["error"]["code"], "stream_not_found");
    assert_eq!(events.next(), None);
}
