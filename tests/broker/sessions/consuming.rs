use super::*;
use crate::subscriptions::queue_of;

const PATH: &str = "s/subscriptions/q/consume?consumer_id=c";

/// Gives credit for `count` deliveries, and waits for them.
fn take(session: &mut Session, count: usize) -> Value {
    session.send(json!({"credit": count}));
    let mut all = Vec::new();
    while all.len() < count {
        all.append(session.hear()["deliveries"].as_array_mut().unwrap());
    }
    all.into()
}

fn ids(deliveries: &Value, range: std::ops::Range<usize>) -> Value {
    json!({"delivery_ids": column(deliveries, "delivery_id").as_array().unwrap()[range]})
}

#[test]
fn deliveries_are_pushed_against_credit_and_settled_on_the_same_connection() {
    let (broker, queue) = queue_of(6, json!({"backoff_ms": [3_600_000]}));
    let mut session = broker.session(PATH);
    let held = take(&mut session, 5);
    assert_eq!(queue.counts(["in_flight", "ready"]), [5, 1]);
    let verbs = ["ack", "nack", "release", "reject", "extend"];
    session.send_all(
        verbs.iter().enumerate().map(|(at, verb)| json!({*verb: ids(&held, at..at + 1)})),
    );
    session.send(json!({"ack": ids(&held, 0..0)}));
    for accepted in [1, 1, 1, 1, 1, 0] {
        assert_eq!(session.hear(), json!({"settled": {"accepted": accepted, "stale": []}}));
    }
    assert_eq!(
        queue.counts(["acked", "retrying", "ready", "dead_letters", "in_flight"]),
        [1, 1, 2, 1, 1]
    );

    let again = session.call(json!({"ack": ids(&held, 0..1), "credit": 3}));
    assert_eq!(again["settled"]["stale"], ids(&held, 0..1)["delivery_ids"]);
    assert_eq!(session.hear()["deliveries"].as_array().unwrap().len(), 2);
    broker.publish("s", json!({"payload": "new"})).is(201);
    let pushed = session.hear();
    assert_eq!(
        (&pushed["deliveries"][0]["record"]["payload"], &pushed["lease_ms"]),
        (&json!("new"), &json!(30_000))
    );
}

#[test]
fn leases_come_back_at_once_and_use_an_attempt_unless_the_worker_said_goodbye() {
    let (broker, queue) = queue_of(
        2,
        json!({"lease_ms": 3_600_000, "max_processing_ms": 3_600_000, "max_deliveries": 2}),
    );
    let mut session = broker.session(PATH);
    take(&mut session, 2);
    session.close();
    for attempt in [1, 2] {
        let mut session = broker.session(PATH);
        assert_eq!(column(&take(&mut session, 2), "attempt"), json!([attempt, attempt]));
    }
    eventually("both are dead letters", || queue.counts(["dead_letters"]) == [2]);
    assert_eq!(queue.dead_letters()[0]["reason"], "the worker's connection was lost");
}

#[test]
fn a_worker_that_hangs_up_while_it_waits_uses_no_attempt() {
    let (broker, queue) = queue_of(1, json!({}));
    let mut session = broker.session(PATH);
    let held = take(&mut session, 1);
    session.call(json!({"ack": ids(&held, 0..1), "credit": 10}));
    drop(session);
    eventually("it has gone", || broker.metric("mq_consume_sessions") == 0);
    broker.publish("s", json!({"payload": 1})).is(201);
    assert_eq!(queue.wait()[0]["attempt"], 1);
}

#[test]
fn a_broker_that_stops_leaves_the_leases_for_the_next_session_to_settle() {
    let (mut broker, _queue) = queue_of(1, json!({}));
    let mut session = broker.session(PATH);
    let held = take(&mut session, 1);
    broker.stop();
    assert_eq!(session.try_hear(), Err(1001));
    broker.launch();
    assert_eq!(
        broker.session(PATH).call(json!({"ack": ids(&held, 0..1)}))["settled"]["accepted"],
        1
    );
}

#[test]
fn a_pause_and_a_quarantine_hold_back_a_session_and_a_deletion_ends_it() {
    let (broker, _queue) = queue_of(2, json!({}));
    broker.steer("pause", "subscription:s/q");
    let mut session = broker.session(PATH);
    assert_eq!(
        session.call(json!({"ack": {"delivery_ids": []}, "credit": 5}))["settled"]["accepted"],
        0
    );
    assert!(
        broker
            .post("s/quarantine", json!({"partition": 0, "start_offset": 0, "end_offset": 1}))
            .status
            < 300
    );
    broker.steer("resume", "subscription:s/q");
    assert_eq!(column(&column(&session.hear()["deliveries"], "record"), "offset"), json!([1]));
    broker.call("DELETE", "s/subscriptions/q", "").is(204);
    assert_eq!(session.hear()["error"]["code"], "subscription_not_found");
    assert_eq!(session.try_hear(), Err(1008));
}

#[test]
fn a_mistake_in_a_message_is_named_and_ends_the_session() {
    let (broker, _queue) = queue_of(1, json!({}));
    let none = json!({"delivery_ids": []});
    for (message, cause) in [
        (json!({"credits": 1}), "\"credit\""),
        (json!({"credit": -1}), "not negative"),
        (json!({"ack": ["1-0-0-1"]}), "object"),
        (json!({"ack": none, "nack": none}), "at most one"),
    ] {
        let mut session = broker.session(PATH);
        assert_has(session.call(message)["error"]["message"].as_str().unwrap(), &[cause]);
        assert_eq!(session.try_hear(), Err(1008));
    }
}
