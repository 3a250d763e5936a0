//! Keys that wait, however many of them a queue has room for, hold up no other key.

use mq_harness::{Broker, payloads_of};
use serde_json::json;

#[test]
fn other_keys_go_on_past_200_000_that_are_delayed_or_retrying() {
    let broker = Broker::with_stream(json!({}));
    let settings = json!({"ordered_by_key": true, "backoff_ms": [600_000], "lease_ms": 7_200_000});
    let queue = broker.subscribe("s", "q", settings);
    broker.publish_all("s", (0..1000).map(|it| json!({"payload": it, "key": format!("r{it}")})));
    assert_eq!(queue.settle("nack", &queue.receive(1000)), 1000);
    for batch in 0..20 {
        let record = |it| format!(r#"{{"payload":0,"key":"{batch}-{it}","delay_ms":86400000}}"#);
        let records = Vec::from_iter((0..10_000).map(record)).join(",");
        broker.post("s/records/batch", format!(r#"{{"records":[{records}]}}"#)).is(201);
    }
    broker.publish_all(
        "s",
        [
            json!({"payload": "soon", "key": "late", "delay_ms": 60_000}),
            json!({"payload": "behind soon", "key": "late"}),
            json!({"payload": "behind a delay", "key": "19-9999"}),
            json!({"payload": "behind a retry", "key": "r0"}),
            json!({"payload": "free", "key": "free"}),
        ],
    );
    assert_eq!(payloads_of(&queue.receive(9)), json!(["free"]));
    broker.set_clock_minutes(2);
    for expected in ["soon", "behind soon"] {
        let given = queue.receive(9);
        assert_eq!(payloads_of(&given), json!([expected]));
        queue.settle("ack", &given);
    }
    assert_eq!(queue.counts(["delayed", "retrying", "blocked"]), [201_000, 1000, 2]);
}
