//! Smart proxies.

use mq_harness::{Api, Broker, Queue, assert_has, column};
use serde_json::{Value, json};

/// Gives the service's queue.
fn set_up(api: &Api) -> Queue {
    api.create_all(&["requests", "service", "anna", "ben"]);
    api.define(
        "proxies/p",
        json!({"request_stream": "requests", "service_stream": "service", "timeout_ms": 600_000}),
    );
    api.subscribe("service", "q", json!({}))
}

fn reply_to(request: &Value) -> Value {
    json!({"payload": format!("re: {}", request["payload"].as_str().unwrap()), "correlation_id": request["correlation_id"]})
}

#[test]
fn requesters_with_the_same_correlation_id_each_get_their_own_reply_once_through_crashes() {
    let mut broker = Broker::start();
    set_up(&broker);
    let requests =
        ["anna", "ben"].map(|it| json!({"payload": it, "reply_to": it, "correlation_id": "1"}));
    broker.crash_at("after-copy", ("POST", "requests/records/batch", json!({"records": requests})));
    broker.until("proxies/p", "forwarded", 2);
    let (forwarded, _) = broker.read_all("service", 0);
    assert_eq!(
        [column(&forwarded, "reply_to"), broker.show("proxies/p")["pending"].take()],
        [json!(["p.replies", "p.replies"]), json!(2)]
    );
    broker.crash_at(
        "after-copy",
        (
            "POST",
            "p.replies/records/batch",
            json!({"records": [reply_to(&forwarded[1]), reply_to(&forwarded[0])]}),
        ),
    );
    broker.until("proxies/p", "pending", 0);
    for name in ["anna", "ben"] {
        let (replies, _) = broker.read_all(name, 0);
        assert_eq!(
            [column(&replies, "payload"), column(&replies, "correlation_id")],
            [json!([format!("re: {name}")]), json!(["1"])]
        );
    }
    let info = broker.show("proxies/p");
    assert!(info["replied"] == 2 && info["mean_latency_ms"].is_f64(), "{info}");
}

#[test]
fn one_call_sends_a_request_and_gives_its_reply() {
    let broker = Broker::start();
    let queue = set_up(&broker);
    let answer = std::thread::scope(|scope| {
        scope.spawn(|| broker.publish("p.replies", reply_to(&queue.wait()[0]["record"])).is(201));
        broker
            .post(
                "/v1/proxies/p/request",
                json!({"payload": "price", "correlation_id": "mine", "message_id": "m"}),
            )
            .is(200)
    });
    assert_eq!(
        [&answer["reply"]["payload"], &answer["reply"]["correlation_id"]],
        ["re: price", "mine"]
    );
    assert_eq!(broker.steps("m"), "published proxied delivered");
    broker.define(
        "proxies/p",
        json!({"request_stream": "requests", "service_stream": "service", "timeout_ms": 100}),
    );
    assert_has(&broker.cli(&["proxy", "request", "p", "anyone?"]).stderr, &["proxy_timeout"]);
}

#[test]
fn timeouts_and_late_and_unknown_replies_are_counted_and_go_nowhere() {
    let broker = Broker::start();
    let queue = set_up(&broker);
    broker
        .publish("requests", json!({"payload": "slow", "reply_to": "anna", "message_id": "m"}))
        .is(201);
    let request = queue.wait()[0]["record"].take();
    broker.until("proxies/p", "forwarded", 1);
    assert!(
        column(&broker.show("messages/m/history")["waiting"], "reason")
            .as_array()
            .unwrap()
            .contains(&json!("awaiting_reply"))
    );
    broker.set_clock_minutes(11);
    broker.until("proxies/p", "timed_out", 1);
    broker.publish_all(
        "p.replies",
        [reply_to(&request), json!({"payload": "stray", "correlation_id": "1"})],
    );
    ["late_replies", "unknown_replies"]
        .iter()
        .for_each(|count| broker.until("proxies/p", count, 1));
    assert_eq!(broker.payloads("anna"), json!([]));
}

#[test]
fn a_reply_to_writes_nowhere_that_the_requester_may_not() {
    let broker = Broker::with_keys(&[]);
    let queue = set_up(&broker);
    broker.create_all(&["side"]);
    broker.define("routers/r", json!({"source": "side", "unmatched": "requests"}));
    let anna =
        broker.principal("default", "anna", &["publish:requests", "publish:side", "publish:anna"]);
    let forged = json!({"payload": "forged", "reply_to": "ben"});
    anna.publish("requests", &forged).fails(403, "forbidden");
    anna.publish("side", &forged).is(201);
    broker.until("proxies/p", "refused", 1);
    anna.publish("requests", json!({"payload": "honest", "reply_to": "anna"})).is(201);
    assert_eq!(mq_harness::payloads_of(&queue.wait()), json!(["honest"]));
}
