//! AMQP on several nodes.

use std::collections::BTreeSet;

use mq_harness::Cluster;

use super::*;

#[test]
fn all_nodes_share_bindings_consumers_dead_letters_and_replies_and_clear_up_after_one_that_dies() {
    let mut cluster = Cluster::with_amqp(3);
    cluster.settle();
    let [mut first, mut second, mut third] = [0, 1, 2].map(|it| cluster[it].amqp());
    first.queue(
        "q",
        json!({"x-single-active-consumer": true, "x-dead-letter-exchange": "amq.fanout"}),
    );
    let own = third.queue("", json!({"exclusive": true}));
    third.bind("amq.fanout", &own, "", NONE).unwrap();
    assert_has(&refused(&mut second, |it| it.get(&own, true)), &["405"]);
    third.consume("q", "c", NONE).unwrap();
    second.consume("q", "c", NONE).unwrap();
    first.consume("amq.rabbitmq.reply-to", "r", json!({"no_ack": true})).unwrap();
    first.publish(("", "q"), "question", json!({"reply_to": "amq.rabbitmq.reply-to"})).unwrap();
    first.fill("q", ["held"]);
    let got = third.deliveries(2);
    third
        .publish(("", got[0]["properties"]["reply_to"].as_str().unwrap()), "answer", NONE)
        .unwrap();
    assert_eq!((bodies(&first.deliveries(1)), first.counts("q")), (json!(["answer"]), Ok((0, 2))));
    third.nack(&got[0]["tag"], false, false);
    third.await_ready(&own, 1);

    cluster[2].kill();
    let again = second.deliveries(1)[0].take();
    assert_eq!([&again["body"], &again["redelivered"]], [&json!("held"), &json!(true)]);
    await_gone(&mut first, &own);
    assert_eq!(first.counts("q"), Ok((0, 1)));
}

#[test]
fn no_confirmed_message_is_lost_with_its_queues_leader() {
    let mut cluster = Cluster::with_amqp(3);
    cluster.settle();
    cluster[0].amqp().queue("q", json!({"x-queue-type": "quorum"}));
    cluster.await_leaders();
    let leader = cluster.leader_of("q");
    let [mut publisher, mut worker] = [1, 2].map(|it| cluster[(leader + it) % 3].amqp());
    worker.qos(10, false);
    worker.consume("q", "c", NONE).unwrap();
    let mut confirmed = BTreeSet::new();
    for number in (0..200).map(|it| it.to_string()) {
        publisher.post(("", "q"), &number, NONE);
        if number == "100" {
            cluster[leader].kill();
        }
        match publisher.confirm() {
            Ok(true) => drop(confirmed.insert(number)),
            Ok(false) => {}
            Err(_) => publisher = cluster[(leader + 1) % 3].amqp(),
        }
    }
    assert!(confirmed.len() > 190, "{}", confirmed.len());
    while !confirmed.is_empty() {
        let got = worker.deliveries(1)[0].take();
        confirmed.remove(got["body"].as_str().unwrap());
        worker.ack(&got["tag"], false);
    }
}
