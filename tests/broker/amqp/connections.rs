//! The handshake, heartbeats, and frames that break the rules.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use mq_harness::amqp::{BODY, HEADER, HEARTBEAT, Login, METHOD, frame, method_frame};

use super::*;

#[test]
fn another_protocol_is_told_the_version_and_limits_out_of_range_are_refused() {
    let (broker, _) = with_queue(NONE);
    for greeting in [b"AMQP\0\x01\0\0", b"GET / HT"] {
        let (mut socket, mut answer) =
            (TcpStream::connect(broker.amqp_address()).unwrap(), Vec::new());
        socket.write_all(greeting).and_then(|()| socket.read_to_end(&mut answer)).unwrap();
        assert_eq!(answer, b"AMQP\0\0\x09\x01");
    }
    let connect = |login| Amqp::connect(broker.amqp_address(), login).err().unwrap();
    assert_has(
        &connect(Login { frame_max: 100, ..Login::default() }).text,
        &["NOT_ALLOWED", "frame_max"],
    );
    assert_has(
        &connect(Login { host: "no such", ..Login::default() }).text,
        &["NOT_ALLOWED", "no such"],
    );
}

#[test]
fn a_large_body_is_cut_to_each_connections_frames_and_one_over_the_limit_closes_only_its_channel() {
    let (broker, mut amqp) = with_queue(NONE);
    let body = Vec::from_iter((0..3_000_000).map(|_| fastrand::u8(..)));
    amqp.write(&amqp.message(("", "q"), &body, &[0, 0], false));
    assert_eq!(amqp.confirm(), Ok(true));
    let mut small =
        Amqp::connect(broker.amqp_address(), Login { frame_max: 4096, ..Login::default() })
            .unwrap();
    small.get("q", true).unwrap();
    assert!(small.body == body);

    amqp.write(&amqp.message(("", "q"), &vec![0; (16 << 20) + 1], &[0, 0], false));
    assert_has(&refused(&mut amqp, Amqp::confirm), &["406", "larger than"]);
    amqp.fill("q", ["next"]);
    assert_eq!(amqp.bodies("q"), json!(["next"]));
}

#[test]
fn a_frame_that_breaks_the_rules_closes_the_connection_and_what_came_before_it_is_kept() {
    let (broker, mut amqp) = with_queue(NONE);
    let publish = method_frame(1, &method!(Basic, basic, Publish { routing_key: "q".into() }));
    let header =
        |size: u64| frame(HEADER, 1, &[&[0, 60, 0, 0][..], &size.to_be_bytes(), &[0, 0]].concat());
    let cases = [
        (frame(9, 0, b""), 501),
        (b"\x01\0\x01\xff\xff\xff\xff".to_vec(), 501),
        (b"\x08\0\0\0\0\0\0\0".to_vec(), 501),
        (frame(METHOD, 1, &[0, 50, 0, 10]), 501),
        ([publish.clone(), header(1), frame(BODY, 1, b"ab")].concat(), 501),
        (frame(BODY, 1, b"a"), 505),
        ([publish.clone(), publish.clone()].concat(), 505),
        (frame(HEARTBEAT, 1, b""), 505),
        (method_frame(7, &method!(Tx, tx, Select {})), 504),
        (method_frame(1, &method!(Channel, channel, Open {})), 504),
        (method_frame(3000, &method!(Channel, channel, Open {})), 530),
        (method_frame(1, &method!(Basic, basic, Publish { immediate: true })), 540),
    ];
    for (bytes, expected) in &cases {
        let mut client = broker.amqp();
        client.write(&[&client.message(("", "q"), b"before", &[0, 0], false)[..], bytes].concat());
        let closed = client.answer().unwrap_err();
        assert_eq!((closed.code, closed.is_connection), (*expected, true), "{bytes:?}: {closed:?}");
    }
    amqp.await_ready("q", cases.len() as u32);
    assert_eq!(broker.metric("mq_amqp_errors_total"), cases.len() as u64);
}

#[test]
fn damaged_conversations_leave_the_broker_serving() {
    let (broker, mut amqp) = with_queue(NONE);
    let properties = mq_harness::amqp::encode_properties(
        &json!({"headers": {"a": [1, {"b": 2}]}, "priority": 1}),
    );
    let arguments =
        mq_harness::amqp::table(&json!({"x-max-length": 5, "x-dead-letter-exchange": ""}));
    let conversation = [
        method_frame(1, &method!(Queue, queue, Declare { queue: "f".into(), arguments })),
        method_frame(
            1,
            &method!(Queue, queue, Bind { exchange: "amq.topic".into(), routing_key: "#".into() }),
        ),
        amqp.message(("amq.topic", "k"), b"body", &properties, true),
        method_frame(1, &method!(Basic, basic, Get {})),
        method_frame(1, &method!(Basic, basic, Nack { delivery_tag: 1 })),
        method_frame(1, &method!(Basic, basic, Consume {})),
    ]
    .concat();
    for seed in 0..300 {
        let (mut rng, mut bytes, mut client) =
            (fastrand::Rng::with_seed(seed), conversation.clone(), broker.amqp());
        let at = rng.usize(..bytes.len());
        bytes[at] = if rng.bool() { rng.u8(..) } else { bytes[at] ^ 1 };
        client.write(&bytes);
        client.socket.get_ref().shutdown(std::net::Shutdown::Write).unwrap();
        while client.read_frame().is_ok() {}
    }
    amqp.fill("q", ["still"]);
    eventually("all have gone", || broker.metric("mq_amqp_connections") == 1);
    assert!(!broker.log().contains("panic"), "{}", broker.log());
}

#[test]
fn a_client_that_misses_its_heartbeats_is_dropped_and_its_deliveries_return() {
    let (broker, mut amqp) = with_queue(NONE);
    amqp.fill("q", ["a"]);
    let mut silent =
        Amqp::connect(broker.amqp_address(), Login { heartbeat: 1, ..Login::default() }).unwrap();
    silent.get("q", false).unwrap();
    for _ in 0..8 {
        assert_eq!(silent.read_frame().unwrap().0, HEARTBEAT);
        silent.write(&frame(HEARTBEAT, 0, b""));
    }
    assert_eq!(amqp.counts("q"), Ok((0, 0)));
    while silent.read_frame().is_ok() {}
    assert_eq!(amqp.get("q", true).unwrap()["redelivered"], true);
}

#[test]
fn a_broker_that_stops_says_so_and_keeps_a_durable_auto_delete_queue() {
    let (mut broker, mut amqp) = with_queue(json!({"auto_delete": true}));
    amqp.fill("q", ["a"]);
    amqp.consume("q", "c", NONE).unwrap();
    amqp.deliveries(1);
    broker.stop();
    assert_eq!(code(amqp.answer()), 320);
    broker.launch();
    let mut amqp = broker.amqp();
    eventually("it is back", || amqp.counts("q") == Ok((1, 0)));
}
