//! Routing.

use super::*;

fn with_queues(names: &[&str]) -> (Broker, Amqp) {
    let (broker, mut amqp) = with_queue(NONE);
    names.iter().for_each(|name| _ = amqp.queue(name, NONE));
    (broker, amqp)
}

#[test]
fn each_type_routes_by_its_rule_also_after_a_crash_and_a_queue_gets_one_copy() {
    let names = ["direct", "fanout", "topic", "all", "any"];
    let (mut broker, mut amqp) = with_queues(&names);
    amqp.exchange("front", "fanout", NONE).unwrap();
    for (exchange, queue, key, arguments) in [
        ("amq.direct", "direct", "order.eu", NONE),
        ("amq.fanout", "fanout", "ignored", NONE),
        ("amq.topic", "topic", "order.*", NONE),
        ("amq.topic", "topic", "#.eu", NONE),
        ("amq.headers", "all", "", json!({"a": 1, "b": "x"})),
        ("amq.headers", "any", "", json!({"x-match": "any", "a": 1, "b": "x"})),
    ] {
        amqp.bind(exchange, queue, key, arguments).unwrap();
        amqp.bind_exchange("front", exchange, "", NONE).unwrap();
    }
    amqp.bind_exchange("amq.fanout", "front", "", NONE).unwrap();
    broker.crash_and_restart();

    let mut amqp = broker.amqp();
    for (key, headers) in [
        ("order.eu", json!({"a": 1, "b": "x"})),
        ("order.us", json!({"a": 1})),
        ("other", json!({"a": "1"})),
    ] {
        assert_eq!(amqp.publish(("front", key), key, json!({"headers": headers})), Ok(true));
    }
    let (eu, us) = ("order.eu", "order.us");
    assert_eq!(
        names.map(|it| amqp.bodies(it)),
        [json!([eu]), json!([eu, us, "other"]), json!([eu, us]), json!([eu]), json!([eu, us])]
    );
}

#[test]
fn what_no_binding_takes_goes_to_the_alternate_or_is_returned_before_its_confirm() {
    let (broker, mut amqp) = with_queue(NONE);
    amqp.exchange("x", "direct", json!({"alternate-exchange": "rest"})).unwrap();
    amqp.post(("x", "k"), "returned", json!({"mandatory": true, "message_id": "m"}));
    let returned = amqp.event(&["return", "ack"]).unwrap();
    assert_eq!(
        [&returned["code"], &returned["properties"]["message_id"]],
        [&json!(312), &json!("m")]
    );
    assert_eq!(
        [amqp.confirm(), amqp.publish(("", "absent"), "dropped", NONE)],
        [Ok(true), Ok(true)]
    );
    assert_eq!(broker.metric("mq_amqp_unroutable_messages_total"), 2);

    amqp.exchange("rest", "fanout", json!({"internal": true})).unwrap();
    amqp.bind("rest", "q", "", NONE).unwrap();
    amqp.publish(("x", "k"), "kept", json!({"mandatory": true})).unwrap();
    assert_eq!((amqp.bodies("q"), amqp.events.len()), (json!(["kept"]), 0));
    assert_has(&refused(&mut amqp, |it| it.publish(("rest", ""), "", NONE)), &["403", "internal"]);
    assert_has(&refused(&mut amqp, |it| it.publish(("absent", ""), "", NONE)), &["404", "absent"]);
}

#[test]
fn cc_and_bcc_add_keys_and_no_consumer_sees_bcc() {
    let (_broker, mut amqp) = with_queues(&["seen", "unseen"]);
    amqp.publish(("", "q"), "m", json!({"headers": {"CC": ["seen"], "BCC": ["unseen"]}})).unwrap();
    for queue in ["q", "seen", "unseen"] {
        assert_eq!(
            amqp.get(queue, true).unwrap()["properties"]["headers"],
            json!({"CC": ["seen"]})
        );
    }
}

#[test]
fn a_delayed_message_waits_through_a_crash_and_its_ttl_starts_when_it_is_due() {
    let (mut broker, mut amqp) = with_queue(json!({"x-message-ttl": 600_000}));
    amqp.exchange("later", "x-delayed-message", json!({"x-delayed-type": "direct"})).unwrap();
    amqp.bind("later", "q", "k", NONE).unwrap();
    amqp.publish(("later", "k"), "in an hour", json!({"headers": {"x-delay": 3_600_000}})).unwrap();
    amqp.publish(("later", "k"), "now", NONE).unwrap();
    amqp.publish(("", "q"), "direct", json!({"headers": {"x-delay": 3_600_000}})).unwrap();
    broker.crash_and_restart();
    let mut amqp = broker.amqp();
    assert_eq!(
        (amqp.bodies("q"), broker.show("queues/q")["delayed"].take()),
        (json!(["now", "direct"]), json!(1))
    );
    broker.set_clock_minutes(61);
    amqp.consume("q", "c", NONE).unwrap();
    assert_eq!(amqp.deliveries(1)[0]["properties"]["headers"]["x-delay"], -3_600_000);
}

#[test]
fn a_declaration_that_differs_or_cannot_be_honoured_is_refused_and_an_auto_delete_one_goes_with_its_queue()
 {
    let (_broker, mut amqp) = with_queue(NONE);
    amqp.exchange("x", "topic", json!({"auto_delete": true})).unwrap();
    for (name, kind, settings, expected) in [
        ("x", "direct", NONE, "406 PRECONDITION_FAILED - inequivalent arg 'type'"),
        (
            "y",
            "direct",
            json!({"x-hash-header": "h"}),
            "406 PRECONDITION_FAILED - invalid arg 'x-hash-header'",
        ),
        ("y", "x-delayed-message", NONE, "x-delayed-type"),
        ("y", "direct", json!({"passive": true}), "404"),
        ("amq.mine", "direct", NONE, "403"),
    ] {
        assert_has(&refused(&mut amqp, |it| it.exchange(name, kind, settings)), &[expected]);
    }
    amqp.bind("x", "q", "#", NONE).unwrap();
    amqp.delete("q", false, false).unwrap();
    assert_eq!(code(amqp.exchange("x", "", json!({"passive": true}))), 404);
}
