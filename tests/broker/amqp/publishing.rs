//! Confirms, transactions, and what a message keeps.

use super::*;

fn select(amqp: &mut Amqp) {
    amqp.open_channel(false).unwrap();
    amqp.call(method!(Tx, tx, Select {})).unwrap();
}

fn commit(amqp: &mut Amqp) {
    amqp.call(method!(Tx, tx, Commit {})).unwrap();
}

#[test]
fn a_message_whose_sync_fails_is_not_acked() {
    let (broker, mut amqp) = with_queue(NONE);
    amqp.fill("q", ["first"]);
    broker.fail_next_sync();
    assert_ne!(amqp.publish(("", "q"), "unsynced", NONE), Ok(true));
}

#[test]
fn properties_come_back_exactly_after_a_crash_and_one_id_twice_is_two_messages() {
    let (mut broker, mut amqp) = with_queue(NONE);
    // A 16-bit number, a float, bytes and a timestamp, with their names out of order.
    let table = b"\x01zs\xff\xfe\x01af\x3f\x80\0\0\x01mx\0\0\0\x01\xff\x01tT\0\0\0\0\0\0\0\x07";
    let properties =
        [&b"\xa0\x80\x03a/b"[..], &(table.len() as u32).to_be_bytes(), table, b"\x01m"].concat();
    for _ in 0..2 {
        amqp.write(&amqp.message(("", "q"), b"\xff\0", &properties, false));
        assert_eq!(amqp.confirm(), Ok(true));
    }
    broker.crash_and_restart();
    let mut amqp = broker.amqp();
    for left in [1, 0] {
        assert_eq!(amqp.get("q", true).unwrap()["left"], left);
        assert_eq!((&amqp.properties, &amqp.body[..]), (&properties, &b"\xff\0"[..]));
    }
    for (properties, cause) in
        [(json!({"expiration": "soon"}), "expiration"), (json!({"user_id": "other"}), "user_id")]
    {
        assert_has(
            &refused(&mut amqp, |it| it.publish(("", "q"), "", properties)),
            &["406", cause],
        );
    }
}

#[test]
fn what_was_sent_without_confirms_is_stored_in_order_once_the_connection_has_closed() {
    let (mut broker, mut amqp) = with_queue(NONE);
    amqp.open_channel(false).unwrap();
    (0..3000).for_each(|it| amqp.post(("", "q"), &it.to_string(), NONE));
    amqp.close();
    broker.crash_and_restart();
    let mut amqp = broker.amqp();
    amqp.consume("q", "c", json!({"no_ack": true})).unwrap();
    assert_eq!(
        bodies(&amqp.deliveries(3000)),
        Value::from_iter((0..3000).map(|it| it.to_string()))
    );
    broker.until("queues/q", "in_flight", 0);
}

#[test]
fn a_transaction_publishes_and_acks_together_or_not_at_all() {
    let (mut broker, mut amqp) = with_queue(NONE);
    ["a", "b"].iter().for_each(|name| _ = amqp.queue(name, NONE));
    amqp.fill("q", ["job"]);
    select(&mut amqp);
    let job = amqp.get("q", false).unwrap();
    let work = |amqp: &mut Amqp, body: &str| {
        ["a", "b"].iter().for_each(|name| amqp.post(("", name), body, NONE));
        amqp.ack(&job["tag"], false);
    };
    work(&mut amqp, "rolled back");
    assert_eq!(amqp.counts("a"), Ok((0, 0)));
    amqp.call(method!(Tx, tx, Rollback {})).unwrap();
    work(&mut amqp, "committed");
    commit(&mut amqp);
    commit(&mut amqp);
    amqp.post(("", "a"), "left open", NONE);
    amqp.sync().unwrap();
    broker.crash_and_restart();
    let mut amqp = broker.amqp();
    assert_eq!(
        ["a", "b", "q"].map(|it| amqp.bodies(it)),
        [json!(["committed"]), json!(["committed"]), json!([])]
    );
    assert_eq!(broker.show("queues/q")["in_flight"], 0);
    assert_has(&refused(&mut amqp, |it| it.call(method!(Tx, tx, Select {}))), &["406", "confirm"]);
}

#[test]
fn a_paused_queue_blocks_its_publishers_and_gets_their_messages_once_it_is_resumed() {
    let (broker, mut amqp) = with_queue(NONE);
    let mut transacting = broker.amqp();
    select(&mut transacting);
    broker.steer("pause", "stream:q");
    amqp.post(("", "q"), "confirmed", NONE);
    transacting.post(("", "q"), "committed", NONE);
    transacting.send(method!(Tx, tx, Commit {}));
    for client in [&mut amqp, &mut transacting] {
        assert_has(
            &client.event(&["blocked", "ack", "nack"]).unwrap()["reason"].to_string(),
            &["paused"],
        );
    }
    assert_eq!(broker.metric("mq_amqp_blocked_connections"), 2);
    broker.steer("resume", "stream:q");
    assert!(
        amqp.event(&["unblocked"]).is_ok()
            && amqp.confirm().unwrap()
            && transacting.answer().is_ok()
    );
    assert_eq!((amqp.counts("q"), broker.metric("mq_amqp_blocked_connections")), (Ok((2, 0)), 0));
}

#[test]
fn a_direct_reply_reaches_only_the_channel_that_asked() {
    let (broker, mut server) = with_queue(NONE);
    let (mut client, asking) = (broker.amqp(), json!({"reply_to": "amq.rabbitmq.reply-to"}));
    assert_has(&refused(&mut client, |it| it.publish(("", "q"), "", asking.clone())), &["406"]);
    client.consume("amq.rabbitmq.reply-to", "r", json!({"no_ack": true})).unwrap();
    client.publish(("", "q"), "question", asking).unwrap();
    let request = server.get("q", true).unwrap();
    let address = request["properties"]["reply_to"].as_str().unwrap();
    server.publish(("", address), "answer", json!({"correlation_id": "1"})).unwrap();
    let reply = client.deliveries(1)[0].take();
    assert_eq!([&reply["body"], &reply["properties"]["correlation_id"]], ["answer", "1"]);
    client.close();
    server.publish(("", address), "late", json!({"mandatory": true})).unwrap();
    assert_eq!(server.events[0]["code"], 312);
}
