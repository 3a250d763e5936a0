//! Detours.

use mq_harness::{Api, Broker, Hook, Workload, assert_has, column, payloads_of};
use serde_json::{Value, json};

fn enable(api: &Api, on_failure: &str, step: Value) {
    api.define("detours/d", json!({"stream": "s", "steps": [step], "on_failure": on_failure}));
    assert_eq!(api.steer("enable", "detour:d"), "enabled");
}

fn positive_total() -> Value {
    json!({"validate": {"schema": {"type": "object", "required": ["total"], "properties": {"total": {"minimum": 0}}}}})
}

#[test]
fn a_detour_is_off_until_enabled_and_then_names_the_failing_field() {
    let mut broker = Broker::with_stream(json!({}));
    let bad = json!({"payload": {"total": -4711}, "type": "order"});
    broker.define("detours/d", json!({"stream": "s", "filter": {"type": "order"}, "steps": [{"log": {}}, positive_total()]}));
    broker.publish("s", &bad).is(201);
    broker.steer("enable", "detour:d");
    broker.crash_and_restart();

    let message = broker.publish("s", &bad).fails(422, "detour_rejected");
    assert!(
        message.contains("payload/total")
            && !message.contains("4711")
            && !broker.log().contains("4711"),
        "{message}"
    );
    broker
        .post("s/records/batch", json!({"records": [{"payload": 1}, bad]}))
        .fails(422, "detour_rejected");
    broker.publish("s", json!({"payload": "of another type"})).is(201);
    broker
        .publish("s", json!({"payload": {"total": 1}, "type": "order", "message_id": "good"}))
        .is(201);
    assert_eq!(
        [broker.steps("good"), broker.show("streams/s")["records"].to_string()],
        ["published detoured", "3"]
    );
    assert_has(&broker.log(), &["passed a detour", "good"]);
    broker.steer("disable", "detour:d");
    broker.publish("s", &bad).is(201);
}

#[test]
fn what_fails_is_let_through_or_quarantined_until_it_is_released() {
    let mut broker = Broker::with_stream(json!({}));
    let mut queue = broker.subscribe("s", "q", json!({}));
    broker.call("PUT", "s/groups/g", "").is(201);
    enable(&broker, "pass", positive_total());
    broker.publish("s", json!({"payload": "passed"})).is(201);
    enable(&broker, "quarantine", positive_total());
    broker.publish_all(
        "s",
        [
            json!({"payload": "held", "message_id": "m"}),
            json!({"payload": {"total": 1}}),
            json!({"payload": "dropped"}),
        ],
    );
    broker.crash_and_restart();
    queue.reconnect();

    assert_eq!(payloads_of(&queue.receive(9)), json!(["passed", {"total": 1}]));
    assert_eq!(broker.show("streams/s/groups/g")["partitions"][0]["lag"], 2);
    assert_eq!(
        column(&broker.show("streams/s/quarantine")["quarantined"], "id"),
        json!(["0:1", "0:3"])
    );
    assert_eq!(broker.show("messages/m/history")["waiting"][0]["reason"], "quarantined");
    broker.cli(&["quarantine", "release", "s", "0:1"]).text();
    broker.cli(&["quarantine", "discard", "s", "0:3", "--yes"]).text();
    broker.call("DELETE", "s/quarantine/0:1", "").fails(404, "not_quarantined");
    assert_eq!(payloads_of(&queue.receive(9)), json!(["held"]));
    assert_eq!(broker.steps("m"), "published quarantined released delivered");
}

#[test]
fn a_copy_that_is_rejected_is_quarantined_once_through_a_crash() {
    let mut broker = Broker::with_streams(&["in", "s"]);
    enable(&broker, "reject", positive_total());
    broker.fill("in", 0, [json!("bad"), json!({"total": 1})]);
    broker.crash_at(
        "after-copy",
        ("PUT", "/v1/routers/r", json!({"source": "in", "unmatched": "s"})),
    );
    broker.until("routers/r", "lag", 0);
    assert_eq!(broker.payloads("s"), json!([{"total": 1}]));
    assert_eq!(
        column(&broker.show("streams/s/quarantine")["quarantined"], "component"),
        json!(["detour:d"])
    );
}

#[test]
fn a_webhook_accepts_refuses_or_rewrites_and_is_given_up_on_in_time() {
    let elsewhere = Hook::start(|_| Some(("200 OK".into(), json!({}))));
    let redirect = format!("307 Moved\r\nLocation: {}", elsewhere.url());
    let hook = Hook::start(move |call| match call["record"]["payload"].as_str()? {
        "silent" => None,
        "moved" => Some((redirect.clone(), json!({}))),
        "broken" => Some(("500 Oops".into(), json!({}))),
        action => Some((
            "200 OK".into(),
            json!({"action": action, "reason": "too dear", "payload": {"call": fastrand::u64(..)}}),
        )),
    });
    let broker =
        Broker::with(&["--webhook-allow", &format!("{},{}", hook.address, elsewhere.address)]);
    broker.create("s", json!({}));
    enable(&broker, "reject", json!({"webhook": {"url": hook.url(), "timeout_ms": 30_000}}));
    let publish = |payload| broker.publish("s", json!({"payload": payload, "message_id": payload}));
    assert_eq!(
        ["accept", "rewrite", "rewrite"].map(|it| publish(it).is(201)["duplicate"].take()),
        [false, false, true]
    );
    for (payload, part) in [
        ("refuse", "too dear"),
        ("moved", "307"),
        ("broken", "500"),
        ("dunno", "accept, refuse or rewrite"),
    ] {
        assert_has(&publish(payload).fails(422, "detour_rejected"), &[part]);
    }
    enable(&broker, "reject", json!({"webhook": {"url": hook.url(), "timeout_ms": 50}}));
    assert_has(&publish("silent").fails(422, "detour_rejected"), &["50 ms"]);
    let stored = broker.payloads("s");
    assert!(stored[0] == "accept" && stored[1]["call"].is_u64() && stored[2].is_null(), "{stored}");
    assert_eq!(elsewhere.calls(), json!([]));
}

#[test]
fn a_detour_reaches_no_host_that_is_not_allowed_and_survives_any_schema() {
    let (hook, broker) = (Hook::start(|_| None), Broker::with_stream(json!({})));
    let put =
        |step: Value| broker.call("PUT", "/v1/detours/d", json!({"stream": "s", "steps": [step]}));
    let file = format!("file://{}", broker.write("schema.json", "{}"));
    for (step, part) in [
        (json!({"webhook": {"url": hook.url()}}), "--webhook-allow"),
        (json!({"webhook": {"url": file}}), "http://"),
        (json!({"validate": {"schema": {"$ref": hook.url()}}}), "stands by itself"),
        (json!({"validate": {"schema": {"$ref": file}}}), "stands by itself"),
        (json!({"validate": {"schema": {"type": "text"}}}), "JSON Schema"),
        (json!({}), "a step is one of"),
    ] {
        assert_has(&put(step).fails(400, "invalid_request"), &[part]);
    }
    assert_eq!(hook.calls(), json!([]));

    let deep = (0..120).fold(json!(1), |inner, _| json!([inner]));
    for schema in [
        json!({"$ref": "#"}),
        json!({"items": {"$ref": "#"}}),
        json!({"$defs": {"a": {"allOf": [{"$ref": "#/$defs/b"}]}, "b": {"not": {"$ref": "#/$defs/a"}}}, "$ref": "#/$defs/a"}),
        json!({"pattern": "^(a+)+$"}),
    ] {
        enable(&broker, "pass", json!({"validate": {"schema": schema}}));
        broker.fill("s", 0, [deep.clone(), format!("{}!", "a".repeat(5000)).into()]);
    }
    assert_eq!(broker.actor_restarts(), 0);
}

#[test]
fn switching_and_crashing_under_load_loses_doubles_and_reorders_nothing() {
    let mut broker = Broker::start();
    let workload = Workload::new(&broker, &["quorum"]);
    broker.define(
        "detours/d",
        json!({"stream": "load", "steps": [{"validate": {"schema": {"required": ["number"]}}}]}),
    );
    for _ in 0..3 {
        let api = broker.afresh();
        workload.run_until(&api, 100, || {
            for command in ["disable", "enable"].repeat(10) {
                api.steer(command, "detour:d");
            }
            mq_harness::eventually("some have taken it", || api.show("detours/d")["passed"] != 0);
            broker.kill();
        });
        broker.launch();
        workload.check(&broker);
    }
}
