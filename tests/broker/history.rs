//! A message's history.

use mq_harness::{Api, Broker, assert_has, column, eventually};
use serde_json::{Value, json};

/// Why each component is waiting.
fn waiting(api: &Api, id: &str) -> Value {
    let all = api.show(&format!("messages/{id}/history"))["waiting"].take();
    all.as_array()
        .unwrap()
        .iter()
        .map(|it| (it["component"].as_str().unwrap(), it["reason"].clone()))
        .collect()
}

#[test]
fn a_journey_is_told_in_order_after_a_crash_with_nothing_arranged() {
    let mut broker = Broker::with_keys(&[]);
    broker.create_all(&["in", "out", "seen"]);
    broker.define("routers/r", json!({"source": "in", "unmatched": "out"}));
    broker.define("taps/t", json!({"stream": "in", "to_stream": "seen"}));
    broker.steer("pause", "tap:t");
    let queue = broker.subscribe("out", "q", json!({"max_deliveries": 2, "backoff_ms": [1]}));
    let shop = broker.principal("default", "shop", &["publish:in"]);
    let id = shop.publish("in", json!({"payload": "secret"})).is(201)["message_id"]
        .as_str()
        .unwrap()
        .to_owned();
    for reason in ["no stock", "still none"] {
        queue
            .post(
                "nack",
                json!({"delivery_ids": column(&queue.wait(), "delivery_id"), "reason": reason}),
            )
            .is(200);
    }
    queue.post("dead-letters/redrive", json!({})).is(200);
    let last = queue.wait();
    broker.cli(&["message", "note", &id, "charged", "--reason", "card 2"]).text();
    queue.settle("ack", &last);
    broker.steer("resume", "tap:t");
    broker.until("taps/t", "lag", 0);
    broker.post("in/groups/ahead/commit", json!({"next_offset": 1})).is(200);
    broker.call("PUT", "in/groups/behind", "").is(201);
    broker.crash_and_restart();

    assert_eq!(
        broker.steps(&id),
        "published routed delivered nacked delivered nacked dead_lettered redriven delivered charged acked tapped"
    );
    let history = broker.show(&format!("messages/{id}/history"));
    let steps = &history["steps"];
    assert_eq!(
        json!([
            steps[0]["principal"],
            steps[1]["stream"],
            steps[3]["reason"],
            steps[4]["attempt"],
            steps[4]["consumer_id"]
        ]),
        json!(["shop", "out", "no stock", 2, "c"])
    );
    assert_eq!(
        [column(&history["groups"], "group"), column(&history["groups"], "passed")],
        [json!(["ahead", "behind"]), json!([true, false])]
    );
    let printed = broker.cli(&["trace", &id]).text();
    assert_has(&printed, &["by shop", "router:r", "still none", "card 2", "group:in/behind"]);
    assert!(!printed.contains("secret"));

    let narrow = broker.principal("default", "narrow", &["observe:seen"]);
    assert_eq!(narrow.steps(&id), "tapped");
    assert_eq!(
        column(&broker.show(&format!("messages/{id}/history?stream=in"))["steps"], "step"),
        json!(["published"])
    );
    broker
        .principal("other", "stranger", &["admin:*"])
        .get(&format!("/v1/messages/{id}/history"))
        .fails(404, "message_not_found");
    broker
        .post(&format!("/v1/messages/{id}/history"), json!({"step": "acked"}))
        .fails(400, "invalid_request");
}

#[test]
fn it_says_why_a_record_has_not_been_delivered() {
    let broker = Broker::with_stream(json!({}));
    broker.publish_all(
        "s",
        [
            json!({"payload": 0, "key": "k", "message_id": "first"}),
            json!({"payload": 1, "key": "k", "message_id": "second"}),
            json!({"payload": 2, "delay_ms": 600_000, "message_id": "later"}),
        ],
    );
    assert_eq!(waiting(&broker, "first"), json!({"stream:s": "no_consumer"}));
    for (name, settings) in
        [("idle", json!({})), ("paused", json!({})), ("picky", json!({"filter": {"key": "other"}}))]
    {
        broker.subscribe("s", name, settings);
    }
    broker.steer("pause", "subscription:s/paused");
    broker.subscribe("s", "ordered", json!({"ordered_by_key": true})).receive(9);
    assert_eq!(
        waiting(&broker, "second"),
        json!({"subscription:s/idle": "no_consumer", "subscription:s/paused": "paused", "subscription:s/picky": "filtered_out", "subscription:s/ordered": "behind_key"})
    );
    assert_eq!(
        [
            &waiting(&broker, "first")["subscription:s/ordered"],
            &waiting(&broker, "later")["subscription:s/idle"]
        ],
        ["in_flight", "delayed"]
    );
}

#[test]
fn a_record_that_was_consumed_and_removed_still_has_its_deliveries() {
    let broker = Broker::with_stream(json!({"cleanup": "acked"}));
    let queue = broker.subscribe("s", "q", json!({}));
    let ids = [json!({"payload": 1}), json!({"payload": 1, "message_id": "m"})]
        .map(|it| broker.publish("s", it).is(201)["message_id"].take());
    queue.settle("ack", &queue.receive(2));
    eventually("they are gone", || broker.show("streams/s")["records"] == 0);
    let steps = ids.map(|id| broker.steps(id.as_str().unwrap()));
    // Of a record without any id, the history has no time of publishing.
    assert_eq!(steps, ["delivered acked", "published delivered acked"]);
}
