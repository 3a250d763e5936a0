//! Deliveries, their settlement, and prefetch.

use mq_harness::amqp::method_frame;

use super::*;

fn marked(deliveries: &Value) -> Value {
    let mark = |it: &Value| {
        format!(
            "{}{}",
            it["body"].as_str().unwrap(),
            if it["redelivered"] == true { "!" } else { "" }
        )
    };
    deliveries.as_array().unwrap().iter().map(mark).collect::<Vec<_>>().join(" ").into()
}

/// Waits for `more` deliveries, and checks that no others follow.
#[track_caller]
fn gets_just(broker: &Broker, amqp: &mut Amqp, more: usize, in_flight: u32) -> Value {
    let deliveries = amqp.deliveries(more);
    broker.until("queues/q", "in_flight", in_flight);
    amqp.counts("q").unwrap();
    assert_eq!(amqp.events, [NONE; 0]);
    deliveries
}

#[test]
fn acks_nacks_and_recover_work_singly_and_on_several() {
    let (broker, mut amqp) = with_queue(NONE);
    amqp.fill("q", 1..=7);
    (0..6).for_each(|_| _ = amqp.get("q", false));
    amqp.ack(&json!(2), true);
    amqp.send(method!(Basic, basic, Reject { delivery_tag: 4 }));
    amqp.nack(&json!(5), true, true);
    assert_eq!(marked(&json!([amqp.get("q", false).unwrap()])), "3!");
    amqp.call(method!(Basic, basic, Recover { requeue: true })).unwrap();
    assert_eq!(marked(&amqp.drain("q")), "3! 5! 6! 7");
    eventually("what was rejected is kept", || {
        broker.queue("q", "amqp").counts(["dead_letters"]) == [1]
    });
    amqp.ack(&json!(2), false);
    assert_has(&refused(&mut amqp, Amqp::sync), &["406", "unknown delivery tag 2"]);
}

#[test]
fn what_is_unacked_returns_at_once_and_in_order_however_its_channel_ends() {
    let (mut broker, mut amqp) = with_queue(NONE);
    amqp.fill("q", 0..5);
    let work = |broker: &Broker, expected: &str| {
        let mut worker = broker.amqp();
        worker.qos(3, false);
        worker.consume("q", "c", NONE).unwrap();
        assert_eq!(marked(&worker.deliveries(3)), expected);
        worker
    };
    work(&broker, "0 1 2").close_channel().unwrap();
    work(&broker, "0! 1! 2!").close();
    drop(work(&broker, "0! 1! 2!"));
    amqp.await_ready("q", 5);
    let _crashed = work(&broker, "0! 1! 2!");
    broker.crash_and_restart();
    assert_eq!(marked(&broker.amqp().drain("q")), "0! 1! 2! 3 4");
}

#[test]
fn a_prefetch_can_change_while_consuming_for_a_consumer_or_a_channel() {
    for is_global in [false, true] {
        let (broker, mut amqp) = with_queue(NONE);
        amqp.fill("q", 0..20);
        amqp.qos(2, is_global);
        amqp.consume("q", "c", NONE).unwrap();
        gets_just(&broker, &mut amqp, 2, 2);
        amqp.qos(5, is_global);
        gets_just(&broker, &mut amqp, 3, 5);
        amqp.qos(3, is_global);
        amqp.ack(&json!(3), true);
        gets_just(&broker, &mut amqp, 1, 3);
    }
}

#[test]
fn a_fast_consumer_that_stops_keeps_only_its_prefetch_and_the_rest_stays_in_order() {
    let (broker, mut amqp) = with_queue(NONE);
    broker.publish_all("q", (0..9000).map(|it| json!({"payload": it.to_string()})));
    amqp.qos(1000, false);
    amqp.consume("q", "c", NONE).unwrap();
    let bodies =
        |range: std::ops::Range<u32>| Vec::from_iter(range.map(|it| it.to_string())).join(" ");
    for round in 0..5 {
        assert_eq!(marked(&amqp.deliveries(1000)), bodies(1000 * round..1000 * (round + 1)));
        amqp.ack(&json!(1000 * (round + 1)), true);
    }
    broker.until("streams/q/subscriptions/amqp", "acked", 5000);
    assert_eq!(marked(&gets_just(&broker, &mut amqp, 1000, 1000)), bodies(5000..6000));
    let mut other = broker.amqp();
    other.await_ready("q", 3000);
    other.consume("q", "other", NONE).unwrap();
    assert_eq!(marked(&other.deliveries(3000)), bodies(6000..9000));
}

#[test]
fn a_channels_prefetch_is_shared_and_a_consumers_is_its_own() {
    let (broker, mut amqp) = with_queue(NONE);
    amqp.fill("q", 0..20);
    for (tag, prefetch, in_flight) in [("a", 1, 1), ("b", 3, 4)] {
        amqp.qos(prefetch, false);
        amqp.consume("q", tag, NONE).unwrap();
        let deliveries = gets_just(&broker, &mut amqp, prefetch.into(), in_flight);
        assert_eq!(column(&deliveries, "consumer"), json!(vec![tag; prefetch.into()]));
    }
    amqp.open_channel(true).unwrap();
    amqp.qos(3, true);
    ["c", "d"].iter().for_each(|tag| amqp.consume("q", tag, NONE).unwrap());
    gets_just(&broker, &mut amqp, 3, 7);
}

#[test]
fn consumers_take_turns_and_are_told_when_their_queue_goes() {
    let (broker, mut amqp) = with_queue(NONE);
    let mut workers = broker.amqp();
    ["a", "b"].iter().for_each(|tag| workers.consume("q", tag, NONE).unwrap());
    amqp.fill("q", 0..40);
    let tags = column(&workers.deliveries(40), "consumer");
    assert!((10..=30).contains(&tags.to_string().matches('a').count()), "{tags}");
    assert_has(
        &refused(&mut amqp, |it| it.consume("q", "c", json!({"exclusive": true}))),
        &["403"],
    );
    amqp.delete("q", false, false).unwrap();
    (0..2).for_each(|_| _ = workers.event(&["cancel"]).unwrap());
    workers.ack(&json!(40), true);
    workers.sync().unwrap();
}

#[test]
fn a_single_active_consumer_gets_all_and_the_next_goes_on_where_it_stopped() {
    let (broker, mut amqp) = with_queue(json!({"x-single-active-consumer": true}));
    let [mut first, mut second] = [(); 2].map(|()| {
        let mut worker = broker.amqp();
        worker.qos(3, false);
        worker.consume("q", "c", NONE).unwrap();
        worker
    });
    amqp.fill("q", 0..6);
    assert_eq!(marked(&first.deliveries(3)), "0 1 2");
    first.ack(&json!(1), false);
    first.deliveries(1);
    gets_just(&broker, &mut second, 0, 3);
    drop(first);
    assert_eq!(marked(&second.deliveries(3)), "1! 2! 3!");
}

#[test]
fn a_delivery_outlasts_its_lease_but_not_the_consumer_timeout() {
    let (broker, mut amqp) = with_queue(json!({"x-consumer-timeout": 7000}));
    broker.call("PUT", "q/subscriptions/amqp", json!({"lease_ms": 3000})).is(200);
    amqp.publish(("", "q"), "slow", json!({"message_id": "m"})).unwrap();
    amqp.consume("q", "c", NONE).unwrap();
    assert_has(&refused(&mut amqp, Amqp::answer), &["406", "timed out"]);
    assert_eq!(marked(&Value::from_iter(amqp.events.drain(..))), "slow");
    assert_eq!(marked(&amqp.drain("q")), "slow!");
    assert!(!broker.steps("m").contains("lease_expired"));
}

#[test]
fn an_ack_does_not_wait_for_a_publish_behind_it_nor_fail_with_it() {
    let (broker, mut amqp) = with_queue(NONE);
    amqp.queue("out", NONE);
    amqp.fill("q", 0..2);
    amqp.consume("q", "c", NONE).unwrap();
    amqp.deliveries(2);
    let ack = |delivery_tag| method_frame(1, &method!(Basic, basic, Ack { delivery_tag }));
    broker.steer("pause", "stream:out");
    amqp.write(&[ack(1), amqp.message(("", "out"), b"", &[0, 0], false)].concat());
    broker.until("queues/q", "in_flight", 1);
    broker.steer("resume", "stream:out");
    assert_eq!(amqp.confirm(), Ok(true));

    broker.call("PATCH", "out", json!({"max_record_bytes": 10})).is(200);
    let close = method_frame(1, &method!(Channel, channel, Close { reply_code: 200 }));
    amqp.write(&[ack(2), amqp.message(("", "out"), &[0; 11], &[0, 0], false), close].concat());
    assert_eq!(code(amqp.answer()), 406);
    assert_eq!(amqp.answer().unwrap().0, method!(Channel, channel, CloseOk {}));
    assert_eq!(broker.queue("q", "amqp").counts(["ready", "in_flight"]), [0, 0]);
}

#[test]
fn an_ack_that_cannot_be_stored_at_first_is_tried_again() {
    let (broker, mut amqp) = with_queue(NONE);
    amqp.fill("q", ["a"]);
    amqp.consume("q", "c", NONE).unwrap();
    broker.call("PUT", "q/subscriptions/amqp", json!({"lease_ms": 600_000})).is(200);
    let tag = amqp.deliveries(1)[0]["tag"].take();
    broker.fail_next_sync();
    amqp.ack(&tag, false);
    eventually("it is stored", || broker.get("q/subscriptions/amqp").text.contains(r#""acked":1"#));
    assert_eq!((amqp.sync(), amqp.events.len()), (Ok(()), 0));
}

#[test]
fn a_consumer_that_reads_more_slowly_than_a_lease_lasts_gets_each_message_once() {
    let (broker, mut amqp) = with_queue(NONE);
    broker.call("PUT", "q/subscriptions/amqp", json!({"lease_ms": 4000})).is(200);
    amqp.queue("clock", json!({"x-message-ttl": 6000}));
    let mut slow = broker.amqp();
    slow.consume("q", "c", NONE).unwrap();
    amqp.fill("q", vec!["x".repeat(1 << 20); 40]);
    amqp.fill("clock", ["a lease and a half"]);
    amqp.await_ready("clock", 0);
    for _ in 0..40 {
        let delivery = slow.deliveries(1)[0].take();
        assert_eq!(delivery["redelivered"], false);
        slow.ack(&delivery["tag"], false);
    }
    broker.until("streams/q/subscriptions/amqp", "acked", 40);
    assert_eq!((slow.sync(), slow.events.len()), (Ok(()), 0));
}
