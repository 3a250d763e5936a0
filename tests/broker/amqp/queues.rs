//! Declaring queues, their lifetimes, their arguments and their types.

use super::*;

#[test]
fn any_text_names_a_queue_and_counts_purge_and_delete_leave_out_what_is_in_flight() {
    let (mut broker, mut amqp) = with_queue(NONE);
    let names = ["a b/ü", "a_b__", "..", &"é".repeat(127)];
    for name in names {
        amqp.queue(name, NONE);
        amqp.fill(name, [name]);
    }
    broker.crash_and_restart();
    let mut amqp = broker.amqp();
    assert_eq!(names.map(|it| amqp.bodies(it)), names.map(|it| json!([it])));

    amqp.fill("q", 0..5);
    let mut worker = broker.amqp();
    worker.qos(2, false);
    worker.consume("q", "c", NONE).unwrap();
    worker.deliveries(2);
    assert_eq!(amqp.counts("q"), Ok((3, 1)));
    assert_has(&refused(&mut amqp, |it| it.delete("q", true, false)), &["406", "in use"]);
    assert_has(&refused(&mut amqp, |it| it.delete("q", false, true)), &["406", "not empty"]);
    assert_eq!(amqp.purge("q"), Ok(3));
    worker.close_channel().unwrap();
    assert_eq!([amqp.delete("q", true, false), amqp.delete("q", true, true)], [Ok(2), Ok(0)]);
    broker.get("q").fails(404, "stream_not_found");
}

#[test]
fn an_argument_that_differs_or_cannot_be_honoured_is_refused_by_name() {
    let (_broker, mut amqp) = with_queue(json!({"x-max-length": 5, "team": "a"}));
    amqp.queue("q", json!({"x-max-length": 5}));
    for (name, settings, expected) in [
        ("q", json!({"x-max-length": 6}), "inequivalent arg 'x-max-length'"),
        ("q", json!({"x-max-length": 5, "durable": false}), "inequivalent arg 'durable'"),
        ("new", json!({"x-message-deduplication": true}), "invalid arg 'x-message-deduplication'"),
        ("new", json!({"x-message-ttl": "soon"}), "give a whole number"),
        ("new", json!({"x-queue-type": "quorum", "exclusive": true}), "exclusive"),
        (
            "new",
            json!({"x-queue-type": "stream", "x-message-ttl": 1}),
            "a stream queue has no such argument",
        ),
    ] {
        assert_has(&refused(&mut amqp, |it| it.declare(name, settings)), &["406", expected]);
    }
    assert_has(
        &refused(&mut amqp, |it| it.consume("q", "c", json!({"x-priority": 5}))),
        &["406", "x-priority"],
    );
    assert_eq!(code(amqp.counts("new")), 404);
}

#[test]
fn an_exclusive_queue_is_its_connections_alone_and_ends_with_it_however_that_ends() {
    let (mut broker, mut amqp) = with_queue(NONE);
    let [(closed, first), (dropped, second), (_crashed, third)] = [(); 3].map(|()| {
        let mut owner = broker.amqp();
        let name = owner.queue("", json!({"exclusive": true}));
        (owner, name)
    });
    assert!(first.starts_with("amq.gen-") && first != second);
    amqp.fill(&first, ["anyone may send to it"]);
    assert_has(&refused(&mut amqp, |it| it.get(&first, true)), &["405"]);
    closed.close();
    assert_has(&refused(&mut amqp, |it| it.counts(&first)), &["404"]);
    drop(dropped);
    await_gone(&mut amqp, &second);
    broker.crash_and_restart();
    await_gone(&mut broker.amqp(), &third);
}

#[test]
fn an_auto_delete_queue_goes_with_its_last_consumer_and_an_unused_one_expires() {
    let (broker, mut amqp) = with_queue(json!({"auto_delete": true}));
    ["a", "b"].iter().for_each(|tag| amqp.consume("q", tag, NONE).unwrap());
    amqp.cancel("a").unwrap();
    assert_eq!(amqp.counts("q"), Ok((0, 1)));
    amqp.cancel("b").unwrap();
    assert_has(&refused(&mut amqp, |it| it.counts("q")), &["404"]);

    amqp.queue("used", json!({"x-expires": 1000}));
    amqp.consume("used", "c", NONE).unwrap();
    amqp.queue("idle", json!({"x-expires": 1000}));
    eventually("it expires", || broker.get("/v1/queues/idle").status == 404);
    assert_eq!(amqp.counts("used"), Ok((0, 1)));
    assert_has(&json!(broker.audit("")).to_string(), &["queue.expire"]);
}

#[test]
fn a_queue_at_its_limit_drops_its_head_or_refuses() {
    let (broker, mut amqp) = with_queue(json!({"x-max-length": 2}));
    for id in ["a", "b", "c"] {
        amqp.publish(("", "q"), id, json!({"message_id": id})).unwrap();
    }
    assert_eq!(
        (amqp.bodies("q"), broker.steps("a")),
        (json!(["b", "c"]), "published overflowed".into())
    );
    amqp.queue("bytes", json!({"x-max-length-bytes": 6}));
    amqp.fill("bytes", ["a", "bb", "ccc", "dd"]);
    assert_eq!(amqp.bodies("bytes"), json!(["ccc", "dd"]));

    amqp.queue("full", json!({"x-max-length": 2, "x-overflow": "reject-publish"}));
    (0..3).for_each(|it| amqp.post(("", "full"), &it.to_string(), NONE));
    assert_eq!(amqp.event(&["nack"]).unwrap()["tag"], 10);
    broker.publish("full", json!({"payload": "over HTTP"})).fails(507, "queue_full");
    assert_eq!(amqp.bodies("full"), json!(["0", "1"]));
}

#[test]
fn a_higher_priority_comes_first_up_to_the_queues_highest() {
    let (_broker, mut amqp) = with_queue(json!({"x-max-priority": 20}));
    amqp.queue("plain", NONE);
    for queue in ["q", "plain"] {
        for priority in [1, 20, 0, 200, 15] {
            amqp.publish(("", queue), &priority.to_string(), json!({"priority": priority}))
                .unwrap();
        }
    }
    assert_eq!(amqp.bodies("q"), json!(["20", "200", "15", "1", "0"]));
    assert_eq!(amqp.bodies("plain"), json!(["1", "20", "0", "200", "15"]));
}

#[test]
fn a_stream_queue_keeps_what_is_acked_and_each_consumer_starts_at_its_offset() {
    let (_broker, mut amqp) = with_queue(json!({"x-queue-type": "stream", "x-max-age": "7D"}));
    amqp.fill("q", 0..3);
    assert_has(&refused(&mut amqp, |it| it.consume("q", "c", NONE)), &["406", "prefetch"]);
    amqp.qos(2, false);
    let starts = [
        (json!("first"), 0),
        (json!(1), 1),
        (json!("1h"), 0),
        (json!("last"), 5),
        (json!("next"), 7),
    ];
    for (last, (offset, first)) in (3..).zip(starts) {
        amqp.consume("q", "c", json!({"x-stream-offset": offset})).unwrap();
        amqp.fill("q", [last]);
        for expected in first..=last {
            let got = amqp.deliveries(1)[0].take();
            assert_eq!(
                [&got["body"], &got["properties"]["headers"]["x-stream-offset"]],
                [&json!(expected.to_string()), &json!(expected)]
            );
            amqp.ack(&got["tag"], false);
        }
        amqp.cancel("c").unwrap();
    }
    assert_eq!(amqp.counts("q"), Ok((8, 0)));
}
