//! The commands of the pages on coming from Kafka and from RabbitMQ.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use mq_harness::{Api, Broker, built, column, follow_manual, run};
use serde_json::json;

use crate::amqp::rabbit::{Rabbit, SCRIPT};

/// Each record's partition, key and payload.
fn contents(api: &Api) -> Vec<String> {
    let of_partition = |partition| {
        let records = api.read_all("orders", partition).0.as_array().unwrap().clone();
        records.into_iter().map(move |it| format!("{partition} {} {}", it["key"], it["payload"]))
    };
    (0..3).flat_map(of_partition).collect()
}

/// No Kafka installs here, so another mq stands in for it.
#[test]
fn a_groups_backlog_moves_from_kafka_and_back() {
    let [old, new] = [(); 2].map(|()| Broker::stopped(&[]).with_kafka());
    let [old_address, new_address] = [&old, &new].map(|it| it.kafka_address().to_string());
    let publish = |lines: &str| {
        let args = [
            "-b",
            &old_address,
            "-P",
            "-t",
            "orders",
            "-X",
            "partitioner=murmur2_random",
            "-K",
            ":",
        ];
        run(Command::new("kcat").args(args), lines.as_bytes()).text()
    };
    old.create("orders", json!({"partitions": 3}));
    publish("a:read\nb:read\n");
    old.cli_line("group consume orders billing").text();
    publish("a:first é\nb:second\nc:third\na:fourth\n");
    let backlog = Vec::from_iter(contents(&old).into_iter().filter(|it| !it.contains("read")));
    let variables = [("MQ_TARGET", &*new.url), ("KAFKA", &old_address), ("MQ_KAFKA", &new_address)];
    follow_manual(include_str!("../../docs/from-kafka.md"), &variables);
    assert_eq!(contents(&new), backlog);
    assert_eq!(old.get("orders/groups/billing").is(200)["lag"], 8);
}

#[test]
fn a_queue_moves_from_rabbitmq_and_back() {
    let (rabbit, broker) = (Rabbit::start("rabbitmq_shovel"), Broker::stopped(&[]).with_amqp());
    let mut old = rabbit.amqp();
    old.queue("jobs", json!({"x-queue-type": "quorum"}));
    old.fill("jobs", 0..20);
    let control = broker.write(
        "rabbitmqctl",
        format!("#!/bin/sh\nexec bash '{SCRIPT}' ctl {:?} \"$@\"\n", rabbit.home.path()),
    );
    fs::set_permissions(control, fs::Permissions::from_mode(0o755)).unwrap();
    let path = format!(
        "{}:{}:{}",
        broker.scratch.path().display(),
        built("").display(),
        std::env::var("PATH").unwrap()
    );
    let url = format!("amqp://guest:guest@{}", broker.amqp_address());
    let variables = [("MQ_TARGET", &*broker.url), ("MQ_AMQP", &url), ("PATH", &path)];
    let (there, back) =
        include_str!("../../docs/from-rabbitmq.md").split_once("## Going back").unwrap();
    follow_manual(there, &variables);
    broker.amqp().await_ready("jobs", 20);
    follow_manual(back, &variables);
    old.await_ready("jobs", 20);
    assert_eq!(
        column(&old.drain("jobs"), "body"),
        json!(Vec::from_iter((0..20).map(|it| it.to_string())))
    );
}
