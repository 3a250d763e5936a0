//! From a running RabbitMQ to mq: its definitions, and then a live queue.

use std::collections::BTreeMap;

use mq_harness::{Broker, assert_has, column};
use serde_json::json;

use super::rabbit::Rabbit;

#[test]
fn its_export_is_imported_and_its_shovel_moves_a_live_queue_through_a_crash() {
    let (rabbit, mut broker) = (Rabbit::start("rabbitmq_shovel"), Broker::stopped(&[]).with_amqp());
    let (mut old, arguments) =
        (rabbit.amqp(), json!({"x-queue-type": "quorum", "x-dead-letter-exchange": "events"}));
    old.queue("jobs", arguments.clone());
    old.queue("plain", json!({}));
    old.exchange("events", "topic", json!({})).unwrap();
    old.bind("events", "plain", "order.#", json!({})).unwrap();
    rabbit.control(&["set_policy", "short", "^none$", r#"{"max-length": 5}"#]);
    let export = rabbit.home.path().join("export.json").display().to_string();
    rabbit.control(&["export_definitions", &export]);
    let report = broker.cli(&["definitions", "import", &export]).text();
    assert_has(
        &report,
        &[
            "create queue jobs",
            "create exchange events",
            "policy \"short\"",
            "password of user \"guest\"",
        ],
    );
    let mut new = broker.amqp();
    new.queue("jobs", arguments);
    new.queue("plain", json!({}));
    new.publish(("events", "order.new"), "routed", json!({})).unwrap();
    assert_eq!(new.bodies("plain"), json!(["routed"]));

    let properties = |number: u32| json!({"delivery_mode": 2, "message_id": number.to_string(), "headers": {"n": number}});
    let mut publish = |numbers: std::ops::Range<u32>| {
        numbers
            .for_each(|it| assert_eq!(old.publish(("", "jobs"), "job", properties(it)), Ok(true)));
    };
    publish(0..100);
    let shovel = json!({
        "src-uri": "amqp://", "src-queue": "jobs", "reconnect-delay": 1,
        "dest-uri": format!("amqp://guest:guest@{}", broker.amqp_address()), "dest-queue": "jobs",
    });
    rabbit.control(&["set_parameter", "shovel", "move", &shovel.to_string()]);
    new.await_ready("jobs", 100);
    publish(100..200);
    broker.crash_and_restart();
    publish(200..300);
    let (mut new, mut moved) = (broker.amqp(), BTreeMap::new());
    new.consume("jobs", "c", json!({})).unwrap();
    // What was on its way at the crash may come twice.
    while moved.len() < 300 {
        let message = column(&new.deliveries(1), "properties")[0].take();
        moved.insert(message["headers"]["n"].as_u64().unwrap(), message["message_id"].clone());
    }
    assert!(moved.into_iter().eq((0..300).map(|it| (it, json!(it.to_string())))));
    old.await_ready("jobs", 0);
}
