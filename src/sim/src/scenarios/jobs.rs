//! Cancelling and rescheduling, taking turns, pushing and bridging.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::User;

pub fn cancel_and_reschedule(user: &User<'_>) -> Option<()> {
    let stream = user.stream("s", json!({"partitions": 2}));
    let queue = user.subscribe(&stream, json!({}))?;
    user.publish(
        &stream,
        (0..4).map(|it| json!({"payload": it, "delay_ms": if it == 3 { 86_400_000 } else { 0 }})),
    );
    let job = |number: u8, verb: &str| format!("{stream}/jobs/{stream}-{number}/{verb}");
    user.of.hold_back();
    user.post(&job(0, "cancel"), json!({}));
    user.once("POST", &job(1, "reschedule"), json!({"delay_ms": 86_400_000}))?;
    user.once("POST", &job(3, "reschedule"), json!({"delay_ms": 0}))?;
    let done =
        [user.work(&queue, "ack")?, user.work(&queue, "ack")?].map(|it| it["payload"].as_u64());
    user.expect(json!(BTreeSet::from(done)), json!([2, 3]));
    let state = |number: u8| user.get(&format!("{stream}/jobs/{stream}-{number}"))["state"].take();
    user.expect(json!([state(0), state(1)]), json!(["cancelled", "delayed"]));
    user.expect(
        user.post(&format!("{queue}/receive"), json!({"consumer_id": "c"}))["deliveries"].take(),
        json!([]),
    );
    Some(())
}

pub fn take_turns(user: &User<'_>) -> Option<()> {
    let stream = user.stream("s", json!({"partitions": 3}));
    let queue = user.subscribe(&stream, json!({"fair_by_key": true}))?;
    user.publish(
        &stream,
        (0..60).map(|it| json!({"payload": it, "key": if it < 59 { "large" } else { "small" }})),
    );
    // A lost answer uses a turn and a new leader starts the round again, so a few may come first.
    for _ in 0..30 {
        if user.work(&queue, "ack")?["key"] == "small" {
            return Some(());
        }
    }
    panic!("{}: the small key never had its turn", user.name)
}

pub fn push(user: &User<'_>) -> Option<()> {
    let (stream, hook) = (user.stream("s", json!({"partitions": 2})), &user.of.hook);
    let queue = user.subscribe(
        &stream,
        json!({"backoff_ms": [100], "push": {"url": hook.url(), "timeout_ms": 1000}}),
    )?;
    user.fill(&stream, 0..3);
    user.of.hold_back();
    user.until_field(&queue, "acked", 3);
    // The endpoint fails each first attempt.
    let taken = hook
        .requests()
        .into_iter()
        .filter(|it| it.body["stream"] == *stream && it.body["attempt"] != 1);
    user.expect(
        json!(BTreeSet::from_iter(taken.map(|it| it.body["payload"].as_u64()))),
        json!([0, 1, 2]),
    );
    Some(())
}

pub fn bridge(user: &User<'_>) -> Option<()> {
    let (stream, mqtt, name) = (user.stream("s", json!({})), &user.of.mqtt, &user.name);
    let (up, down) = (format!("{name}-up"), format!("{name}-down"));
    user.define(
        &format!("/v1/bridges/{up}"),
        mqtt.bridge(json!({"topics": up, "to_stream": stream})),
    )?;
    user.define(
        &format!("/v1/bridges/{down}"),
        mqtt.bridge(json!({"topics": down, "from_stream": stream})),
    )?;
    user.once(
        "PUT",
        &format!("{stream}/subscriptions/bridge.{down}"),
        json!({"lease_ms": 3000, "max_deliveries": 1000}),
    )?;
    mqtt.send(&up, ["a", "b", "c"]);
    user.fill(&stream, 0..3);
    user.of.hold_back();
    let sent = || BTreeSet::from_iter(mqtt.received(&down));
    user.until("all have crossed", || (mqtt.unacked(&up) == 0 && sent().len() >= 3).then_some(()));
    user.expect(json!(sent()), json!(["0", "1", "2"]));
    let stored = user.payloads(&stream);
    let texts = stored.as_array().into_iter().flatten().filter_map(Value::as_str);
    user.expect(json!(BTreeSet::from_iter(texts)), json!(["a", "b", "c"]));
    Some(())
}
