//! Exchanges and queues in the API, the CLI and definitions.

use super::*;

#[test]
fn what_the_cli_makes_is_what_clients_declare_and_it_is_in_the_flow_map_and_the_metrics() {
    let broker = Broker::stopped(&[]).with_amqp();
    for line in [
        "exchange create a/ü --type topic",
        "queue create jobs@eu --arg x-max-length=5 --arg x-dead-letter-exchange=amq.fanout",
        "exchange bind a/ü --queue jobs@eu --key order.#",
    ] {
        broker.cli_line(line).text();
    }
    let mut amqp = broker.amqp();
    amqp.exchange("a/ü", "topic", NONE).unwrap();
    amqp.queue("jobs@eu", json!({"x-max-length": 5, "x-dead-letter-exchange": "amq.fanout"}));
    amqp.publish(("a/ü", "order.new"), "m", NONE).unwrap();
    let queue = broker.cli_line("--json queue show jobs@eu").json();
    assert_eq!(queue["ready"], 1);
    assert_has(
        &broker.cli_line("exchange show a/ü").text(),
        &["topic", "order.#", "queue jobs@eu"],
    );
    assert_has(
        &(broker.cli_line("exchange list").text() + &broker.cli_line("queue list").text()),
        &["amq.topic", "a/ü", "jobs@eu"],
    );
    let stream = format!("stream:{}", queue["stream"].as_str().unwrap());
    let routes = broker.show("overview")["exchange_routes"].take();
    for route in [
        json!({"from": "exchange:a/ü", "to": stream}),
        json!({"from": stream, "to": "exchange:amq.fanout"}),
    ] {
        assert!(routes.as_array().unwrap().contains(&route), "{routes}");
    }
    assert_eq!(
        ["mq_exchanges", "mq_exchange_bindings", "mq_amqp_connections"].map(|it| broker.metric(it)),
        [1; 3]
    );

    assert_has(&broker.cli_line("exchange create a/ü").failure(1), &["inequivalent arg 'type'"]);
    assert_has(
        &broker.cli_line("exchange unbind a/ü --queue jobs@eu").failure(1),
        &["no such binding"],
    );
    for line in [
        "exchange unbind a/ü --queue jobs@eu --key order.#",
        "exchange delete a/ü --yes",
        "queue delete jobs@eu --yes",
    ] {
        broker.cli_line(line).text();
    }
    broker.get("/v1/exchanges/a%2F%C3%BC").fails(404, "exchange_not_found");
    assert_eq!(broker.show("queues")["queues"], json!([]));
}

#[test]
fn an_export_rebuilds_the_lasting_exchanges_queues_and_bindings_and_pruning_spares_temporary_ones()
{
    let (broker, mut amqp) = with_queue(json!({"x-queue-type": "quorum", "x-delivery-limit": 3}));
    amqp.queue("a b", json!({"x-max-priority": 5}));
    amqp.exchange("x", "headers", json!({"alternate-exchange": "amq.fanout"})).unwrap();
    let own = amqp.queue("", json!({"exclusive": true}));
    ["q", "a b", &own]
        .iter()
        .for_each(|it| amqp.bind("x", it, "", json!({"n": 1, "any": "thing"})).unwrap());
    amqp.bind_exchange("amq.topic", "x", "#", NONE).unwrap();
    broker.create("s", json!({}));
    amqp.get("s", true).unwrap();
    let export = |broker: &Broker| broker.cli_line("definitions export").text();
    let (text, other) = (export(&broker), Broker::stopped(&[]).with_amqp());
    let file = broker.write("definitions.toml", &text);
    assert!(!text.contains("amq.gen"), "{text}");
    assert_eq!(
        broker.cli_line(&format!("definitions apply --prune {file}")).text(),
        "No changes.\n"
    );
    other.cli_line(&format!("definitions apply {file}")).text();
    assert_eq!(export(&other), text);
    let mut amqp = other.amqp();
    amqp.queue("a b", json!({"x-max-priority": 5}));
    amqp.publish(("amq.topic", "k"), "m", json!({"headers": {"n": 1, "any": "thing"}})).unwrap();
    amqp.publish(("amq.topic", "k"), "without", json!({"headers": {"n": 1}})).unwrap();
    assert_eq!([amqp.bodies("q"), amqp.bodies("a b")], [json!(["m"]), json!(["m"])]);
    assert_eq!(other.show("queues/s")["adopted"], true);
    let only_the_stream = other.write("less.toml", "[[streams]]\nname = 's'");
    other.cli_line(&format!("definitions apply --prune --yes {only_the_stream}")).text();
    assert_eq!(column(&other.show("queues")["queues"], "name"), json!(["s"]));
    other.get("s/subscriptions/amqp").is(200);
}

#[test]
fn an_import_names_what_it_cannot_carry_over_and_can_be_repeated() {
    let broker = Broker::stopped(&[]).with_amqp();
    let queue = |name: &str, arguments: Value| json!({"name": name, "vhost": "/", "durable": true, "auto_delete": false, "arguments": arguments});
    let binding = |to: &str| json!({"source": "x", "vhost": "/", "destination": to, "destination_type": "queue", "routing_key": "k", "arguments": {}});
    let export = json!({
        "rabbit_version": "4.2.5",
        "vhosts": [{"name": "/"}, {"name": "no such tenant"}],
        "queues": [queue("q", json!({"x-queue-type": "classic"})), queue("odd", json!({"x-message-deduplication": true})), {"name": "by-default", "vhost": "/", "type": "quorum"}],
    "users": [{"name": "app"}], "permissions": [{"user": "app", "vhost": "/", "write": "^amq\\.default$"}],
        "exchanges": [{"name": "x", "vhost": "/", "type": "direct"}, {"name": "ring", "vhost": "/", "type": "x-consistent-hash"}],
        "bindings": [binding("q"), binding("odd")],
        "policies": [{"name": "short", "vhost": "/", "pattern": ".*", "definition": {"max-length": 5}}],
    });
    let file = broker.write("export.json", format!("\u{feff}{export:#}").replace('\n', "\r\n"));
    broker.cli_line(&format!("definitions import --dry-run {file}")).text();
    assert_eq!(broker.show("queues")["queues"], json!([]));
    let import = || broker.cli_line(&format!("definitions import {file}")).text();
    assert_has(
        &import(),
        &[
            "no such tenant",
            "x-message-deduplication",
            "x-consistent-hash",
            "to \"odd\"",
            "policy \"short\"",
            "grant publish on its queues",
            "Made 5 changes",
        ],
    );
    assert_has(&import(), &["No changes"]);
    assert_eq!(broker.show("queues/by-default")["type"], "quorum");
    let mut amqp = broker.amqp();
    amqp.queue("q", NONE);
    amqp.publish(("x", "k"), "m", NONE).unwrap();
    assert_eq!(amqp.bodies("q"), json!(["m"]));
    let twins = json!({"vhosts": [{"name": "/prod"}, {"name": "prod"}]});
    for (export, cause) in
        [(json!({}), "export_definitions"), (twins, "would both be the tenant prod")]
    {
        let file = broker.write("other.json", export.to_string());
        assert_has(&broker.cli_line(&format!("definitions import {file}")).failure(1), &[cause]);
    }
}
