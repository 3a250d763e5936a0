//! Bridges, against a stand-in that shows what has been acknowledged. `interop` has those with Mosquitto.

use mq_harness::{Api, Broker, Cluster, Mqtt, assert_has, column, eventually, private_address};
use serde_json::{Value, json};

const ALLOW: [&str; 2] = ["--mqtt-allow", "127.0.0.1"];

fn obstacle(api: &Api, bridge: &str) -> String {
    api.show(&format!("bridges/{bridge}"))["obstacle"].as_str().unwrap_or_default().to_owned()
}

fn texts(numbers: std::ops::Range<u32>) -> Value {
    numbers.map(|it| it.to_string()).collect()
}

#[test]
fn a_message_is_acknowledged_only_once_it_is_stored_and_waits_while_it_cannot_be() {
    let (mqtt, mut broker) = (Mqtt::start(), Broker::with(&ALLOW));
    broker.create("s", json!({"max_record_bytes": 100}));
    broker.define("bridges/in", mqtt.bridge(json!({"topics": "t", "to_stream": "s"})));
    broker.until("bridges/in", "connected", true);
    broker.steer("pause", "stream:s");
    mqtt.send("t", 0..5);
    eventually("it is held", || obstacle(&broker, "in").contains("paused"));
    assert_eq!((mqtt.unacked("t"), broker.metric("mq_bridge_held")), (5, 1));
    assert_has(&broker.show("attention").to_string(), &["bridge:in"]);
    broker.crash_and_restart();
    broker.steer("resume", "stream:s");
    eventually("they are acknowledged", || mqtt.unacked("t") == 0);
    assert_eq!(broker.payloads("s"), texts(0..5));

    mqtt.send("t", ["x".repeat(101), "behind".into()]);
    eventually("it is held", || obstacle(&broker, "in").contains("max_record_bytes"));
    broker.call("PATCH", "s", json!({"max_record_bytes": 1000})).is(200);
    broker.until("bridges/in", "messages", 7);
    let record = broker.read_all("s", 0).0[6].take();
    assert_eq!(json!([record["key"], record["payload"]]), json!(["t", "behind"]));
    assert_eq!(broker.steps(record["message_id"].as_str().unwrap()), "published bridged");
    broker.steer("pause", "bridge:in");
    assert_eq!(broker.show("bridges/in")["connected"], false);
}

#[test]
fn commands_wait_for_the_mqtt_broker_keep_their_order_and_make_no_loop() {
    let address = private_address();
    let broker = Broker::with(&["--mqtt-allow", &address.to_string()]);
    broker.create("s", json!({}));
    let create = format!(
        "bridge create out --mqtt mqtt://{address} --mqtt-version 3.1.1 --from s --topic devices/{{key}}"
    );
    broker.cli_line(&create).text();
    let command = |(key, payload): (&str, u32)| json!({"key": key, "payload": payload, "message_id": payload.to_string()});
    broker.publish_all("s", (0..20).map(|it| ("a", it)).chain([("#", 20)]).map(command));
    broker.post("s/jobs/19/cancel", "").is(200);
    eventually("it is held", || obstacle(&broker, "out").contains("refused"));
    assert_eq!(broker.show("bridges/out")["lag"], 20);

    let (mqtt, queue) = (Mqtt::at(address), broker.queue("s", "bridge.out"));
    eventually("all have ended", || queue.counts(["acked", "dead_letters"]) == [19, 1]);
    assert_eq!(json!(mqtt.received("devices/a")), texts(0..19));
    assert_has(&column(&queue.dead_letters(), "reason").to_string(), &["without +, #"]);

    broker.cli_line(&create.replace("create", "update").replace("devices/", "")).text();
    broker.define("bridges/in", mqtt.bridge(json!({"topics": ["both"], "to_stream": "s"})));
    broker.until("bridges/in", "connected", true);
    mqtt.send("both", ["from a device"]);
    broker.publish("s", json!({"key": "both", "payload": "command"})).is(201);
    broker.until("bridges/in", "messages", 2);
    broker.publish("s", json!({"key": "last", "payload": "last"})).is(201);
    eventually("it has passed them", || !mqtt.received("last").is_empty());
    assert_eq!(mqtt.received("both"), ["command"]);

    assert_has(
        &broker.call("DELETE", "s/subscriptions/bridge.out", "").fails(400, "invalid_request"),
        &["bridge delete out"],
    );
    broker.cli_line("bridge delete out -y").text();
    broker.get("s/subscriptions/bridge.out").fails(404, "subscription_not_found");
}

#[test]
fn both_directions_go_on_under_a_new_leader_and_when_their_stream_is_made_again() {
    let (mqtt, mut cluster) = (Mqtt::start(), Cluster::start(3, &ALLOW));
    cluster[0].create("s", json!({}));
    cluster[1].define("bridges/in", mqtt.bridge(json!({"topics": "up", "to_stream": "s"})));
    cluster[1].define("bridges/out", mqtt.bridge(json!({"topics": "down", "from_stream": "s"})));
    let leader = cluster.leader_of("s");
    let other = Api::clone(&cluster[(leader + 1) % 3]);
    other.until("bridges/in", "connected", true);
    cluster[leader].kill();
    mqtt.send("up", 0..50);
    eventually("they are acknowledged", || mqtt.unacked("up") == 0);
    assert_eq!(other.payloads("s"), texts(0..50));
    cluster[leader].launch();
    cluster.settle();
    other.call("DELETE", "s", "").is(204);
    other.create("s", json!({}));
    other.fill("s", 0, ["command"]);
    eventually("it is sent", || mqtt.received("down") == ["command"]);
}

#[test]
fn it_needs_an_allowed_host_and_its_makers_grants_hides_its_secrets_and_is_in_definitions() {
    let (mqtt, broker) = (Mqtt::start(), Broker::with_keys(&ALLOW));
    broker.create("s", json!({}));
    for (settings, cause) in [
        (json!({"url": "mqtt://127.0.0.2"}), "--mqtt-allow 127.0.0.2:1883"),
        (json!({"url": "mqtt://me:hunter2@127.0.0.1"}), "apart from it"),
        (json!({"topics": ["a/#/b"]}), "no topic filter"),
        (json!({"topics": []}), "number of topics"),
        (json!({"from_stream": "s"}), "exactly one"),
        (json!({"ca_cert": "text"}), "mqtts://"),
        (json!({"url": "mqtts://127.0.0.1", "ca_cert": "text"}), "PEM"),
        (json!({"password": "p"}), "username"),
        (json!({"to_stream": null, "from_stream": "s", "topics": "to/{id}"}), "placeholder"),
    ] {
        let mut all = mqtt.bridge(json!({"topics": "t", "to_stream": "s"}));
        all.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
        assert_has(
            &broker.call("PUT", "/v1/bridges/b", all).fails(400, "invalid_request"),
            &[cause],
        );
    }
    let settings =
        mqtt.bridge(json!({"from_stream": "s", "username": "me", "password": "hunter2"}));
    let maker = broker.principal("default", "maker", &["manage:s", "publish:s"]);
    maker.call("PUT", "/v1/bridges/b", &settings).fails(403, "forbidden");
    broker.grant("default", "maker", &["manage:s", "consume:s"]);
    let session = maker.define("bridges/b", settings.clone())["session"].take();
    assert_eq!(maker.call("PUT", "/v1/bridges/b", settings).is(200)["session"], session);
    let turned =
        maker.call("PUT", "/v1/bridges/b", mqtt.bridge(json!({"topics": "t", "to_stream": "s"})));
    turned.fails(403, "forbidden");

    let shown =
        ["definitions export", "bridge show b", "bridge list"].map(|it| broker.cli_line(it).text());
    let audit = json!(broker.audit("log=changes")).to_string();
    assert!(
        audit.contains("bridge.put")
            && shown.iter().chain([&audit]).all(|it| !it.contains("hunter2"))
    );
    let (other, apply) = (
        Broker::with(&ALLOW),
        format!("definitions apply --prune {}", broker.write("all.toml", &shown[0])),
    );
    other.cli_line(&apply).text();
    assert_eq!(other.cli_line(&apply).text(), "No changes.\n");
    assert_ne!(other.show("bridges/b")["session"], session);
    broker.grant("default", "maker", &["manage:s"]);
    assert_has(&obstacle(&broker, "b"), &["no longer has consume"]);
}

#[test]
fn a_backlog_that_is_larger_than_its_stream_comes_in_parts() {
    let (mqtt, broker) = (Mqtt::start(), Broker::with(&ALLOW));
    broker.create("s", json!({"cleanup": "acked", "retention": {"max_bytes": 20_000}}));
    let queue = broker.subscribe("s", "q", json!({}));
    mqtt.send("t", vec!["x".repeat(4000); 8]);
    broker.define("bridges/in", mqtt.bridge(json!({"topics": "t", "to_stream": "s"})));
    eventually("all are done", || {
        queue.settle("ack", &queue.receive(10));
        queue.counts(["acked"]) == [8]
    });
}

#[test]
fn an_update_keeps_what_it_does_not_name_and_an_apply_asks_for_the_password() {
    let (mqtt, broker) = (Mqtt::start(), Broker::with(&ALLOW));
    broker.create("s", json!({}));
    let settings = json!({"name": "b", "topics": ["t"], "to_stream": "s", "username": "me"});
    let file = broker.write("all.json", json!({"bridges": [mqtt.bridge(settings)]}).to_string());
    assert_has(&broker.cli(&["definitions", "apply", &file]).stderr, &["--password-file"]);
    let password = broker.write("password", "hunter2\n");
    broker.cli(&["bridge", "update", "b", "--password-file", &password]).text();
    broker.cli_line("bridge update b --topic other").text();
    let it = broker.show("bridges/b");
    assert_eq!(
        json!([it["topics"], it["to_stream"], it["username"], it["version"]]),
        json!([["other"], "s", "me", "3.1.1"])
    );
    broker.cli_line("bridge create c --to s --topic t").failure(2);
}
