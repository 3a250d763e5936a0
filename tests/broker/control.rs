//! The control bus.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use mq_harness::{Api, Broker, assert_has, column, eventually, private_address};
use serde_json::{Value, json};

fn component(api: &Api, target: &str) -> Value {
    api.show("control/components")["components"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["target"] == target)
        .unwrap()
        .clone()
}

#[test]
fn a_pause_is_in_force_once_it_is_answered_and_outlasts_a_crash() {
    let mut broker = Broker::with_streams(&["s", "copy"]);
    let mut queue = broker.subscribe("s", "q", json!({}));
    broker.call("PUT", "s/groups/g", "").is(201);
    broker.define("routers/r", json!({"source": "s", "unmatched": "copy"}));
    let consumers = ["group:s/g", "subscription:s/q", "router:r"];
    consumers.iter().for_each(|target| assert_eq!(broker.steer("pause", target), "paused"));
    broker.fill("s", 0, 0..3);
    broker.command_with("pause", "stream:s", json!({"reason": "incident 7"})).is(200);
    broker.crash_and_restart();
    queue.reconnect();

    assert_has(
        &broker.publish("s", json!({"payload": 3})).fails(503, "paused"),
        &["resume stream:s"],
    );
    let ask = json!({"consumer_id": "c"});
    for (page, list) in [
        (broker.post("s/groups/g/poll", &ask), "records"),
        (broker.get("s/records?consumer_group=g"), "records"),
        (queue.post("receive", ask.clone()), "deliveries"),
    ] {
        assert_eq!([&page.is(200)["paused"], &page.is(200)[list]], [&json!(true), &json!([])]);
    }
    assert_eq!([broker.payloads("s"), broker.payloads("copy")], [json!([0, 1, 2]), json!([])]);
    consumers.iter().for_each(|target| assert_eq!(component(&broker, target)["depth"], 3));
    assert_eq!(component(&broker, "stream:s")["consumers"], 3);

    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| queue.wait());
        consumers
            .iter()
            .chain(&["stream:s"])
            .for_each(|target| assert_eq!(broker.steer("resume", target), "running"));
        assert_eq!(waiting.join().unwrap().as_array().unwrap().len(), 3);
    });
    broker.publish("s", json!({"payload": 3})).is(201);
    broker.until("streams/copy", "records", 4);
    let event = broker
        .audit("log=changes")
        .into_iter()
        .find(|it| it["target"] == "stream:s" && it["action"] == "control.pause")
        .unwrap();
    assert_eq!(event["reason"], "incident 7");
}

#[test]
fn a_throttle_gives_a_seconds_worth_at_a_time_until_it_is_lifted() {
    let broker = Broker::with_stream(json!({}));
    broker.fill("s", 0, 0..5000);
    let queue = broker.subscribe("s", "q", json!({}));
    broker.call("PUT", "s/groups/g", "").is(201);
    let throttle = |target, rate: u32| {
        broker.command_with("throttle", target, json!({"records_per_second": rate})).is(200)["state"].take()
    };
    let poll = || {
        broker.post("s/groups/g/poll", json!({"consumer_id": "c", "max_records": 50})).is(200)["records"].take()
    };
    ["stream:s", "group:s/g", "subscription:s/q"]
        .iter()
        .for_each(|target| assert_eq!(throttle(target, 5), "throttled"));
    assert_eq!([poll(), queue.receive(50)].map(|it| it.as_array().unwrap().len()), [5, 5]);
    broker.fill("s", 0, 0..5000);
    broker.publish("s", json!({"payload": 1})).fails(429, "throttled");
    assert!(queue.wait().as_array().unwrap().len() <= 5);

    ["stream:s", "group:s/g", "subscription:s/q"]
        .iter()
        .for_each(|target| assert_eq!(throttle(target, 0), "running"));
    assert_eq!([poll(), queue.receive(50)].map(|it| it.as_array().unwrap().len()), [50, 50]);
    broker.publish("s", json!({"payload": 1})).is(201);
}

#[test]
fn a_restart_revives_a_parked_actor_and_loses_nothing() {
    let broker = Broker::with_stream(json!({}));
    broker.fill("s", 0, [1]);
    eventually("it is parked", || {
        broker.inject("panic/stream:s/0", "");
        broker.publish("s", json!({"payload": "refused"}));
        component(&broker, "stream:s")["state"] == "parked"
    });
    let _ = std::fs::remove_file(broker.inject("panic/stream:s/0", ""));
    assert_eq!(broker.steer("restart", "stream:s"), "running");
    broker.fill("s", 0, [2]);
    assert_eq!(
        [broker.payloads("s"), broker.health()["status"].take()],
        [json!([1, 2]), json!("ok")]
    );
    for target in ["janitor", "control"] {
        broker.steer("restart", target);
        assert_eq!(component(&broker, target)["restarts"], 1);
    }
}

#[test]
fn a_saturated_stream_stores_nothing_after_its_pause_is_answered() {
    let broker = Broker::with_stream(json!({}));
    broker.create_all(&["other"]);
    let batch = json!({"records": vec![json!({"payload": "x".repeat(1 << 20)}); 8]}).to_string();
    let is_over = AtomicBool::new(false);
    let records = std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    let _ = broker
                        .try_send(broker.request("POST", "s/records/batch").body(batch.clone()));
                }
            });
        }
        eventually("it is busy", || broker.show("streams/s")["records"] != 0);
        let states = [broker.steer("pause", "stream:other"), broker.steer("pause", "stream:s")];
        let records = broker.show("streams/s")["records"].take();
        is_over.store(true, Relaxed);
        assert_eq!(states, ["paused", "paused"]);
        records
    });
    assert_eq!(broker.show("streams/s")["records"], records);
}

#[test]
fn a_mistaken_command_says_what_would_work() {
    let broker = Broker::with_stream(json!({}));
    for (command, target, more, part) in [
        ("pause", "s", json!({}), "stream:NAME"),
        ("pause", "group:s", json!({}), "group:STREAM/NAME"),
        ("stop", "stream:s", json!({}), "pause, resume"),
        ("enable", "stream:s", json!({}), "pause or resume"),
        ("pause", "stream:s", json!({"records_per_second": 1}), "only for throttle"),
        ("resume", "stream:s", json!({"dry_run": true}), "only for purge"),
    ] {
        assert_has(
            &broker.command_with(command, target, more).fails(400, "invalid_request"),
            &[part],
        );
    }
    for (target, code) in [
        ("stream:x", "stream"),
        ("group:s/x", "group"),
        ("subscription:s/x", "subscription"),
        ("tap:x", "tap"),
        ("detour:x", "detour"),
    ] {
        ["pause", "restart"].iter().for_each(|command| {
            drop(
                broker
                    .command_with(command, target, json!({}))
                    .fails(404, &format!("{code}_not_found")),
            )
        });
    }
}

#[test]
fn a_principal_steers_and_lists_only_what_it_may_manage() {
    let broker = Broker::with_keys(&[]);
    broker.create_all(&["mine", "theirs"]);
    broker.define("taps/t", json!({"stream": "theirs", "to_stream": "mine"}));
    let app = broker.principal("default", "app", &["manage:mine"]);
    app.steer("pause", "stream:mine");
    for (command, target) in [
        ("pause", "stream:theirs"),
        ("pause", "tap:t"),
        ("restart", "janitor"),
        ("purge", "stream:mine"),
    ] {
        app.command_with(command, target, json!({})).fails(403, "forbidden");
    }
    assert_eq!(
        column(&app.show("control/components")["components"], "target"),
        json!(["stream:mine"])
    );
}

#[test]
fn the_administrative_routes_can_have_a_port_of_their_own() {
    let address = private_address();
    let (broker, admin) = (
        Broker::with(&["--admin-listen", &address.to_string()]),
        Api::new(format!("http://{address}")),
    );
    broker.create("s", json!({}));
    for (method, path) in [
        ("POST", "/v1/control/commands"),
        ("GET", "/v1/audit/events"),
        ("PUT", "/v1/taps/t"),
        ("GET", "/metrics"),
    ] {
        assert_has(&broker.call(method, path, "{}").fails(403, "forbidden"), &["admin"]);
    }
    admin.steer("pause", "stream:s");
    broker.publish("s", json!({"payload": 1})).fails(503, "paused");
}

#[test]
fn the_overview_gives_totals_and_what_is_connected_to_a_stream() {
    let broker = Broker::with_streams(&["in", "out", "apart"]);
    broker.define("routers/r", json!({"source": "in", "unmatched": "out"}));
    broker.fill("in", 0, 0..3);
    broker.until("routers/r", "lag", 0);
    ["out", "apart"].into_iter().for_each(|stream| drop(broker.subscribe(stream, "q", json!({}))));
    broker.steer("pause", "subscription:out/q");

    let around = broker.show("overview?stream=in");
    assert_eq!([&around["stream_count"], &around["published"]], [3, 6]);
    assert_eq!(around["links"][1]["to"], json!(["stream:out"]));
    assert_eq!(
        ["target", "state", "lag"].map(|field| column(&around["links"], field)),
        [json!(["subscription:out/q", "router:r"]), json!(["paused", "running"]), json!([3, 0])]
    );
    assert_has(&broker.cli(&["overview"]).text(), &["3 streams", "subscription:apart/q"]);
    assert_eq!(column(&broker.show("streams?search=PAR")["streams"], "name"), json!(["apart"]));
}
