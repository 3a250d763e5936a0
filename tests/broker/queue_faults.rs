//! Subscriptions under faults and at their extremes.

use mq_harness::{Broker, assert_has, column, eventually, payloads_of, pipeline, tree_bytes};
use serde_json::json;

use crate::subscriptions::queue_of;

#[test]
fn leased_records_that_retention_removes_free_their_slots_and_a_late_ack_touches_nothing() {
    let broker = Broker::with_stream(json!({"retention": {"max_age_ms": 600_000}}));
    let queue = broker.subscribe(
        "s",
        "q",
        json!({"max_in_flight": 3, "lease_ms": 86_400_000, "holds_records": false}),
    );
    broker.fill("s", 0, 0..5);
    let old = queue.receive(9);
    broker.set_clock_minutes(11);
    eventually("they are counted as lost", || queue.counts(["lost", "in_flight"]) == [5, 0]);
    broker.fill("s", 0, 5..9);
    assert_eq!(payloads_of(&queue.receive(9)), json!([5, 6, 7]));
    assert_eq!(queue.settle("ack", &old), 0);
    assert_eq!(
        (queue.counts(["in_flight", "acked"]), broker.metric("mq_lost_records_total")),
        ([3, 0], 5)
    );
}

#[test]
fn one_record_stays_unacked_while_a_million_after_it_are_acked_and_state_stays_small() {
    let (mut broker, mut queue) =
        queue_of(1, json!({"lease_ms": 86_400_000, "max_in_flight": 20_000, "prefetch": 20_000}));
    let stuck = queue.receive(1);
    let batch = json!({"records": vec![json!({"payload": 1}); 10_000]}).to_string();
    let client = mq_client::Client::new(&broker.url).unwrap().subscription("s", "q");
    let (runtime, mut request) = (
        tokio::runtime::Runtime::new().unwrap(),
        mq_client::ReceiveRequest::new("c").max_records(10_000),
    );
    for round in 0..=100 {
        if round < 100 {
            assert_eq!(broker.post("s/records/batch", &batch).status, 201);
        }
        let received = runtime.block_on(client.receive(&request)).unwrap();
        request.ack = Some(received.deliveries.into_iter().map(|it| it.delivery_id).collect());
    }
    assert_eq!(queue.counts(["acked", "in_flight"]), [1_000_000, 1]);
    broker.stop();
    broker.launch();
    queue.reconnect();
    assert!(broker.memory_bytes("RssAnon") < 48 << 20);
    assert!(tree_bytes(&broker.data_dir, "mirror") < 4 << 20);
    assert_eq!(queue.settle("ack", &stuck), 1);
}

#[test]
fn a_hundred_thousand_empty_receives_write_nothing() {
    let (broker, queue) = queue_of(1, json!({"filter": {"key": "absent"}}));
    queue.receive(1);
    // This stores the audit counts of the publish.
    broker.audit("");
    let commands = broker.metric("mq_commands_total");
    let receive = "POST /v1/streams/s/subscriptions/q/receive";
    pipeline(broker.address, receive, r#"{"consumer_id": "c"}"#, 100_000);
    assert_eq!(
        (broker.metric("mq_commands_total"), &queue.get("journal")["events"]),
        (commands, &json!([]))
    );
}

#[test]
fn a_clock_that_steps_back_hides_nothing_and_lengthens_no_lease() {
    let (broker, queue) = queue_of(1, json!({"lease_ms": 600_000}));
    queue.receive(1);
    broker.set_clock_minutes(-30);
    broker.publish_all("s", [json!({"payload": 1}), json!({"payload": 2, "delay_ms": 0})]);
    assert_eq!(payloads_of(&queue.receive(9)), json!([1, 2]));
    broker.set_clock_minutes(-19);
    assert_eq!(column(&queue.receive(9), "attempt"), json!([2, 2, 2]));
}

#[test]
fn a_change_that_cannot_be_stored_is_named_and_leaves_the_state_as_it_was() {
    let (mut broker, mut queue) = queue_of(2, json!({"lease_ms": 600_000}));
    let held = queue.receive(1);
    let id = held[0]["delivery_id"].as_str().unwrap();
    for verb in ["ack", "nack", "extend", "release", "reject"] {
        broker.fail_next_sync();
        assert_has(
            &queue.post(verb, json!({"delivery_ids": [id]})).fails(503, "queue_persistence_error"),
            &["'q'", id, "may or may not"],
        );
    }
    broker.fail_next_sync();
    queue.post("receive", json!({"consumer_id": "c"})).fails(503, "queue_persistence_error");
    broker.crash_and_restart();
    queue.reconnect();
    assert_eq!(queue.counts(["in_flight", "ready", "acked", "dead_letters"]), [1, 1, 0, 0]);
    assert_eq!((queue.settle("ack", &held), &queue.receive(1)[0]["attempt"]), (1, &json!(1)));
}

#[test]
fn a_subscription_that_panics_is_restarted_with_its_leases() {
    let (broker, queue) = queue_of(2, json!({"lease_ms": 600_000}));
    let held = queue.receive(1);
    broker.inject("panic/subscription:s/q", "");
    assert_eq!(queue.post("receive", json!({"consumer_id": "c"})).status, 503);
    eventually("it serves again", || {
        queue.post("receive", json!({"consumer_id": "c"})).text.contains("\"payload\":1")
    });
    assert_eq!(queue.settle("ack", &held), 1);
}
