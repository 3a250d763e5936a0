//! Dead-letter exchanges.

use super::*;

/// Whatever dies in `q` goes to the queue `dead`.
fn with_dead_letters(mut settings: Value) -> (Broker, Amqp) {
    settings["x-dead-letter-exchange"] = "amq.fanout".into();
    let (broker, mut amqp) = with_queue(settings);
    amqp.queue("dead", NONE);
    amqp.bind("amq.fanout", "dead", "", NONE).unwrap();
    (broker, amqp)
}

fn reject_next(amqp: &mut Amqp, queue: &str, requeue: bool) -> Value {
    amqp.await_ready(queue, 1);
    let message = amqp.get(queue, false).unwrap();
    amqp.nack(&message["tag"], false, requeue);
    message
}

fn next_dead(amqp: &mut Amqp) -> Value {
    amqp.await_ready("dead", 1);
    amqp.get("dead", true).unwrap()
}

#[test]
fn a_message_that_expires_or_overflows_is_forwarded_with_its_reason() {
    for (settings, properties, reason) in [
        (json!({"x-message-ttl": 50}), json!({}), "expired"),
        (json!({}), json!({"expiration": "50"}), "expired"),
        (json!({"x-max-length": 0}), json!({}), "maxlen"),
        (json!({"x-max-length": 0, "x-overflow": "reject-publish-dlx"}), json!({}), "maxlen"),
    ] {
        let (_broker, mut amqp) = with_dead_letters(settings);
        amqp.publish(("", "q"), "m", properties.clone()).unwrap();
        let dead = next_dead(&mut amqp)["properties"].take();
        let death = &dead["headers"]["x-death"][0];
        assert_eq!(
            [&death["reason"], &death["original-expiration"], &dead["expiration"]],
            [&json!(reason), &properties["expiration"], &NONE]
        );
    }
}

#[test]
fn a_retry_loop_counts_its_rounds_and_the_trace_follows_it() {
    let back_to =
        |queue: &str| json!({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue});
    let ((broker, mut amqp), mut waiting) = (with_queue(back_to("wait")), back_to("q"));
    waiting["x-message-ttl"] = 10.into();
    amqp.queue("wait", waiting);
    amqp.publish(("", "q"), "m", json!({"message_id": "m", "headers": {"n": 1}})).unwrap();
    let [.., third] =
        [(); 3].map(|()| reject_next(&mut amqp, "q", false)["properties"]["headers"].take());
    let death = |queue: &str, reason: &str| json!({"count": 2, "exchange": "", "queue": queue, "reason": reason, "routing-keys": [queue], "time": "a time"});
    assert_eq!(third["x-death"], json!([death("wait", "expired"), death("q", "rejected")]));
    assert_eq!([&third["x-first-death-queue"], &third["n"]], [&json!("q"), &json!(1)]);
    assert_has(&broker.steps("m"), &["rejected", "dead_letter_forwarded", "routed", "expired"]);
}

#[test]
fn a_quorum_queue_gives_up_after_its_delivery_limit() {
    let (_broker, mut amqp) =
        with_dead_letters(json!({"x-queue-type": "quorum", "x-delivery-limit": 2}));
    amqp.fill("q", ["poison"]);
    let counts = [(); 3].map(|()| {
        reject_next(&mut amqp, "q", true)["properties"]["headers"]["x-delivery-count"].take()
    });
    assert_eq!(counts, [NONE, json!(1), json!(2)]);
    assert_eq!(
        next_dead(&mut amqp)["properties"]["headers"]["x-first-death-reason"],
        "delivery_limit"
    );
}

#[test]
fn a_dead_letter_waits_for_a_paused_queue_through_a_crash() {
    let (mut broker, mut amqp) = with_dead_letters(json!({}));
    broker.steer("pause", "stream:dead");
    amqp.fill("q", ["m"]);
    reject_next(&mut amqp, "q", false);
    amqp.sync().unwrap();
    broker.crash_and_restart();
    broker.steer("resume", "stream:dead");
    assert_eq!(next_dead(&mut broker.amqp())["body"], "m");
}

#[test]
fn one_that_no_queue_takes_or_that_would_circle_is_kept_and_can_be_redriven() {
    for settings in
        [json!({"x-dead-letter-exchange": "absent"}), json!({"x-dead-letter-exchange": ""})]
    {
        let (broker, mut amqp) = with_queue(settings);
        amqp.publish(("", "q"), "m", json!({"expiration": "1", "headers": {"n": 1}})).unwrap();
        let queue = broker.queue("q", "amqp");
        eventually("it is a dead letter", || queue.counts(["dead_letters"]) == [1]);
        queue.post("dead-letters/redrive", json!({})).is(200);
        amqp.await_ready("q", 1);
        assert_eq!(amqp.get("q", true).unwrap()["properties"]["headers"], json!({"n": 1}));
    }
}

#[test]
fn one_that_waits_is_held_by_quarantine_and_by_a_quota_and_is_not_lost_to_a_seek() {
    let (broker, mut amqp) = with_dead_letters(json!({}));
    let queue = broker.queue("q", "amqp");
    let reject = |amqp: &mut Amqp, body: &str| {
        amqp.fill("q", [body]);
        reject_next(amqp, "q", false);
        amqp.sync().unwrap();
    };
    broker.steer("pause", "stream:dead");
    ["held", "free"].iter().for_each(|body| reject(&mut amqp, body));
    broker.post("q/quarantine", json!({"offset": 0})).is(201);
    broker.steer("resume", "stream:dead");
    assert_eq!(next_dead(&mut amqp)["body"], "free");
    broker.cli(&["quarantine", "release", "q", "0:0"]).text();
    assert_eq!(next_dead(&mut amqp)["body"], "held");

    amqp.fill("q", ["x".repeat(6000)]);
    broker.set_quotas("tenants/default", json!({"stored_bytes": 10_000}));
    reject_next(&mut amqp, "q", false);
    amqp.sync().unwrap();
    // Describing it has its dead letters forwarded, if they can be.
    assert_eq!((queue.counts(["ready"]), amqp.counts("dead")), ([0], Ok((0, 0))));
    queue.post("seek", json!({"to": "end"})).is(200);
    assert_eq!(queue.dead_letters().as_array().unwrap().len(), 1);
}

#[test]
fn one_that_was_redriven_does_not_hold_up_a_new_one() {
    let (broker, mut amqp) = with_queue(json!({"x-dead-letter-exchange": "absent"}));
    let queue = broker.queue("q", "amqp");
    amqp.fill("q", ["old"]);
    reject_next(&mut amqp, "q", false);
    eventually("it is kept", || queue.dead_letters()[0].is_object());
    queue.post("dead-letters/redrive", json!({})).is(200);
    amqp.fill("q", ["new"]);
    amqp.consume("q", "c", NONE).unwrap();
    let tag = amqp.deliveries(2)[1]["tag"].take();
    amqp.nack(&tag, true, false);
    eventually("both are kept", || queue.dead_letters()[1].is_object());
}
