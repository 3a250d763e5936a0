//! Test messages.

use mq_harness::{Api, Broker, Hook, assert_has, column, eventually};
use serde_json::{Value, json};

fn routed(api: &Api) {
    api.create_all(&["in", "out"]);
    api.define("routers/r", json!({"source": "in", "unmatched": "out"}));
}

fn test(api: &Api, mut more: Value) -> Value {
    (more["stream"], more["expect_stream"]) = ("in".into(), "out".into());
    api.post("/v1/test-messages", more).is(200)
}

#[test]
fn a_test_message_takes_the_real_path_unseen_by_those_who_do_not_ask() {
    let broker = Broker::start();
    routed(&broker);
    let (plain, curious) = (
        broker.subscribe("out", "plain", json!({})),
        broker.subscribe("out", "curious", json!({"include_test": true})),
    );
    broker.call("PUT", "out/groups/g", "").is(201);
    let result = test(&broker, json!({"deadline_ms": 25_000}));
    assert!(result["status"] == "ok" && result["latency_ms"].is_f64(), "{result}");
    assert_eq!(broker.steps(result["message_id"].as_str().unwrap()), "published routed");

    assert_eq!(
        [broker.payloads("out"), plain.receive(9), broker.show("messages")["records"].take()],
        [json!([]), json!([]), json!([])]
    );
    broker.publish("out", json!({"payload": "real", "expected_offset": 0})).is(201);
    assert_eq!(
        [
            broker.show("streams/out/groups/g")["partitions"][0]["lag"].as_u64().unwrap(),
            plain.counts(["ready"])[0]
        ],
        [1, 1]
    );
    assert_eq!(
        column(&broker.show("streams/out/records?include_test=true")["records"], "test"),
        json!([true, null])
    );
    assert_eq!(curious.receive(9)[0]["record"]["test"], true);
}

#[test]
fn a_test_message_can_pass_through_the_users_own_service() {
    let broker = Broker::with_streams(&["in", "out"]);
    let service = broker.subscribe("in", "q", json!({"include_test": true}));
    for (answer, status) in [("priced", "ok"), ("garbled", "corrupt")] {
        std::thread::scope(|scope| {
            scope.spawn(|| broker.publish("out", json!({"payload": answer, "test": true, "correlation_id": service.wait()[0]["record"]["correlation_id"]})).is(201));
            assert_eq!(
                test(&broker, json!({"deadline_ms": 25_000, "expect_payload": "priced"}))["status"],
                status
            );
        });
    }
    assert_eq!(broker.payloads("out"), json!([]));
}

#[test]
fn a_failing_probe_shows_in_health_metrics_audit_and_its_webhook_with_its_last_step() {
    let hook = Hook::start(|_| Some(("200 OK".into(), json!({}))));
    let mut broker = Broker::with(&["--webhook-allow", "127.0.0.1"]);
    routed(&broker);
    broker.steer("pause", "router:r");
    let define = |api: &Api, deadline_ms: u32| {
        api.define("probes/p", json!({"stream": "in", "expect_stream": "out", "deadline_ms": deadline_ms, "interval_ms": 100, "webhook": {"url": hook.url()}}))
    };
    define(&broker, 500);
    eventually("the webhook is told", || hook.calls() != json!([]));
    broker.crash_and_restart();
    let health = broker.health();
    assert_eq!([&health["status"], &hook.calls()[0]["status"]], ["degraded", "missing"]);
    assert_has(
        health["probes"]["failing"][0].as_str().unwrap(),
        &["default/p", "published", "router:r is waiting: paused"],
    );
    assert_eq!(broker.metric("mq_probe_ok"), 0);
    assert_has(
        &broker.cli(&["probe", "once", "in", "--expect", "out", "--deadline", "50ms"]).failure(1),
        &["missing"],
    );

    define(&broker, 25_000);
    broker.steer("resume", "router:r");
    eventually("it has recovered", || {
        broker.health()["status"] == "ok"
            && hook.calls().as_array().unwrap().last().unwrap()["status"] == "ok"
    });
    let actions = column(&broker.audit("").into(), "action").to_string();
    assert_has(&actions, &["probe.fail", "test.fail", "probe.recover"]);
}

#[test]
fn the_built_in_probe_notices_a_broker_that_cannot_commit() {
    let broker = Broker::with(&["--self-probe-interval", "20ms"]);
    eventually("it has passed", || broker.health()["probes"]["built_in"] == "ok");
    let stall = broker.inject("stall-log-sync", "");
    eventually("it has failed", || broker.health()["status"] == "degraded");
    std::fs::remove_file(stall).unwrap();
    eventually("it has passed again", || broker.health()["status"] == "ok");
    assert_eq!(
        (broker.metric("mq_self_probe_ok"), broker.show("streams")["streams"].take()),
        (1, json!([]))
    );
}
