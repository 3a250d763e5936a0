//! Each consumer has exactly one fate for a message, also once its record or its journal is gone.

use mq_harness::{Api, Broker, Cluster, assert_has, column, eventually};
use serde_json::{Value, json};

fn history(api: &Api, id: &str) -> Value {
    api.show(&format!("messages/{id}/history"))
}

/// The one fate of a consumer of the stream `s`.
#[track_caller]
fn fate_of(api: &Api, id: &str, consumer: &str) -> Value {
    let all = history(api, id)["fates"].take();
    let is_its =
        |it: &&Value| it["component"].as_str().unwrap().ends_with(&format!("s/{consumer}"));
    let found = Vec::from_iter(all.as_array().unwrap().iter().filter(is_its));
    assert_eq!(found.len(), 1, "{all}");
    found[0].clone()
}

#[track_caller]
fn assert_fates(api: &Api, consumer: &str, expected: &[(&str, &str)]) {
    for (id, fate) in expected {
        let found = fate_of(api, id, consumer);
        assert_eq!(found["fate"], *fate, "{id}: {found}");
    }
}

fn publish(api: &Api, ids: &[&str]) {
    api.publish_all(
        "s",
        ids.iter().map(|id| json!({"payload": 1, "message_id": id, "correlation_id": "talk"})),
    );
}

fn await_empty(api: &Api) {
    eventually("the stream is empty", || api.show("streams/s")["records"] == 0);
}

#[test]
fn every_end_in_a_subscription_is_told_with_and_without_a_journal_and_after_a_crash() {
    for journal_bytes in [0, 1 << 20] {
        let mut broker = Broker::with_stream(json!({"dedup_window_ms": 0}));
        publish(&broker, &["early"]);
        let settings = json!({"start": "latest", "dead_letter_expired": false, "journal_retention": {"max_bytes": journal_bytes}});
        let queue = broker.subscribe("s", "q", settings);
        publish(&broker, &["acked"]);
        queue.settle("ack", &queue.receive(1));
        publish(&broker, &["purged-letter", "dead", "discarded", "redriven", "redone"]);
        queue.settle("reject", &queue.receive(5));
        eventually("all are dead letters", || queue.counts(["dead_letters"]) == [5]);
        broker.purge("dead-letters:s/q", json!({"before_offset": 1}));
        queue.post("dead-letters/discard", json!({"message_ids": ["discarded"]})).is(200);
        queue.post("dead-letters/redrive", json!({"message_ids": ["redone"]})).is(200);
        queue.settle("ack", &queue.wait());
        publish(&broker, &["skipped", "purged"]);
        queue.post("seek", json!({"offset": 8})).is(200);
        broker
            .command_with(
                "purge",
                "subscription:s/q",
                json!({"confirm": "subscription:s/q", "reason": "r"}),
            )
            .is(200);
        broker.publish("s", json!({"payload": 1, "message_id": "expired", "ttl_ms": 1})).is(201);
        eventually("it has expired", || queue.counts(["expired"]) == [1]);
        publish(&broker, &["flying", "erased", "waiting"]);
        assert_eq!(column(&queue.receive(1), "attempt"), json!([1]));
        broker.post("s/erasures", json!({"message_id": "erased", "reason": "r"}));
        queue.post("dead-letters/redrive", json!({"message_ids": ["redriven"]})).is(200);
        broker
            .command_with("pause", "subscription:s/q", json!({"reason": "the database is down"}))
            .is(200);
        broker.crash_and_restart();

        let expected = [
            ("early", "before_start"),
            ("acked", "acked"),
            ("purged-letter", "purged"),
            ("dead", "dead"),
            ("discarded", "discarded"),
            ("redriven", "redriven"),
            ("redone", "acked"),
            ("skipped", "before_start"),
            ("purged", "purged"),
            ("expired", "expired"),
            ("flying", "in_flight"),
            ("erased", "erased"),
            ("waiting", "waiting"),
        ];
        assert_fates(&broker, "q", &expected);
        for (id, _) in expected.iter().filter(|it| journal_bytes > 0 || it.1 != "acked") {
            assert!(fate_of(&broker, id, "q")["at"].is_string(), "{id}");
        }
        assert_has(
            fate_of(&broker, "waiting", "q")["reason"].as_str().unwrap(),
            &["the database is down"],
        );
        assert_has(&broker.cli(&["trace", "dead"]).text(), &["waits to be redriven"]);
    }
}

#[test]
fn a_record_behind_its_key_names_the_message_that_holds_it() {
    let broker = Broker::with_stream(json!({}));
    broker.publish_all(
        "s",
        ["first", "second"].map(|id| json!({"payload": 1, "key": "k", "message_id": id})),
    );
    broker.subscribe("s", "q", json!({"ordered_by_key": true})).receive(9);
    assert_has(fate_of(&broker, "second", "q")["reason"].as_str().unwrap(), &["Message first"]);
}

#[test]
fn a_group_that_committed_a_record_differs_from_one_that_lost_or_skipped_it() {
    let broker = Broker::with_stream(json!({"dedup_window_ms": 0}));
    publish(&broker, &["a", "b"]);
    broker.post("s/groups/reader/commit", json!({"next_offset": 1})).is(200);
    broker.post("s/groups/jumper/seek", json!({"to": "end"})).is(200);
    broker.purge("stream:s", json!({}));
    broker.call("PUT", "s/groups/late", "").is(201);
    assert_fates(&broker, "reader", &[("a", "passed"), ("b", "purged")]);
    broker.post("s/groups/reader/commit", json!({"next_offset": 2})).is(200);
    assert_fates(&broker, "reader", &[("a", "passed"), ("b", "purged")]);
    assert_fates(&broker, "jumper", &[("a", "before_start")]);
    assert_fates(&broker, "late", &[("a", "before_start")]);
    assert_eq!(column(&history(&broker, "b")["groups"], "passed"), json!([false, false, false]));
    assert_eq!(column(&history(&broker, "b")["records"], "fate"), json!(["purged"]));
}

#[test]
fn retention_and_compaction_are_named_as_what_took_an_unread_record() {
    let broker = Broker::with_stream(json!({"cleanup": "compact", "dedup_window_ms": 0}));
    broker.call("PUT", "s/groups/g", "").is(201);
    broker.subscribe("s", "q", json!({"holds_records": false}));
    broker.publish_all(
        "s",
        ["old", "new"].map(|id| json!({"payload": 1, "key": "k", "message_id": id})),
    );
    broker.post("s/compact", "").is(200);
    broker.call("PATCH", "s", json!({"cleanup": "delete", "retention": {"max_age_ms": 1}})).is(200);
    await_empty(&broker);
    ["g", "q"]
        .iter()
        .for_each(|it| assert_fates(&broker, it, &[("old", "compacted"), ("new", "expired")]));
}

#[test]
fn a_group_that_went_past_a_held_record_has_not_consumed_it() {
    let broker = Broker::with_stream(json!({}));
    publish(&broker, &["held", "next"]);
    broker.post("s/quarantine", json!({"offset": 0, "reason": "odd"}));
    broker.post("s/groups/g/commit", json!({"next_offset": 2})).is(200);
    assert_eq!(fate_of(&broker, "held", "g")["waiting_for"], "quarantined");
    broker.post("s/quarantine/0:0/discard", "");
    assert_fates(&broker, "g", &[("held", "discarded"), ("next", "passed")]);
}

#[test]
fn an_acked_stream_on_any_node_finds_what_it_let_go_by_either_id_for_an_observer() {
    let cluster = Cluster::start(3, &[]);
    let (first, last) = (&cluster[0], &cluster[2]);
    first.create("s", json!({"cleanup": "acked", "dedup_window_ms": 0}));
    let queue = first.subscribe("s", "q", json!({}));
    publish(first, &["done", "dead"]);
    first.publish("s", json!({"payload": 1, "correlation_id": "talk"})).is(201);
    for verb in ["ack", "reject", "ack"] {
        queue.settle(verb, &queue.receive(1));
    }
    await_empty(last);
    assert_eq!(last.steps("done"), "published delivered acked");
    let messages = last.show("trace?id=talk")["messages"].take();
    let fates = messages.as_array().unwrap().iter().map(|it| it["fates"][0]["fate"].clone());
    assert_eq!(Value::from_iter(fates), json!(["acked", "dead", "acked"]));
}

#[test]
fn a_long_conversation_is_counted_and_paged_without_payloads() {
    let broker = Broker::with_keys(&[]);
    broker.create_all(&["s", "other"]);
    let ids = Vec::from_iter((0..30).map(|it| format!("m{it}")));
    publish(&broker, &Vec::from_iter(ids.iter().map(String::as_str)));
    let observer = broker.principal("default", "observer", &["observe:s"]);
    let pages = [observer.show("trace?id=talk"), observer.show("trace?id=talk&page=20")];
    assert_eq!(
        json!([pages[0]["total"], pages[0]["next_page"], pages[1]["next_page"]]),
        json!([30, "20", null])
    );
    assert_eq!(column(&pages[1]["messages"], "message_id"), json!(ids[20..]));
    assert_eq!(
        broker.principal("default", "stranger", &["observe:other"]).show("trace?id=talk")["total"],
        0
    );
    assert_has(&broker.cli(&["trace", "talk"]).text(), &["Message m0", "Message m29"]);
}

#[test]
fn an_erasure_by_key_takes_the_ids_of_records_that_were_gone_already() {
    let broker = Broker::with_stream(json!({"cleanup": "acked"}));
    let queue = broker.subscribe("s", "q", json!({}));
    let record = json!({"payload": 1, "key": "ann", "message_id": "order-of-ann", "correlation_id": "cart-of-ann"});
    broker.publish("s", record).is(201);
    queue.settle("ack", &queue.receive(1));
    await_empty(&broker);
    broker.cli(&["erase", "s", "--key", "ann", "--reason", "r", "--yes", "--wait"]).text();
    broker.await_wiped("-of-ann");
    assert_eq!(broker.show("trace?id=cart-of-ann")["total"], 0);
    assert_fates(&broker, "q", &[("order-of-ann", "acked")]);
}

#[test]
fn a_search_goes_backwards_over_all_partitions_and_marks_what_is_in_quarantine() {
    let broker = Broker::with_stream(json!({"partitions": 3}));
    for number in 0..9 {
        broker.publish("s", json!({"payload": number, "partition": number % 3})).is(201);
    }
    broker.post("s/quarantine", json!({"partition": 2, "offset": 2}));
    let (mut found, mut page) = (Vec::new(), Some(String::new()));
    while let Some(token) = page {
        let answer = broker.show(&format!("messages?newest_first=true&max_records=2&page={token}"));
        found.extend(answer["records"].as_array().unwrap().clone());
        page = answer["next_page"].as_str().map(str::to_owned);
    }
    assert!(found.is_sorted_by(|a, b| a["timestamp"].as_str() >= b["timestamp"].as_str()));
    found.sort_by_key(|it| it["payload"].as_u64());
    assert_eq!(column(&json!(found), "payload"), Value::from_iter(0..9));
    assert_eq!([&found[7]["quarantined"], &found[8]["quarantined"]], [&Value::Null, &json!(true)]);
    let older = broker.show("messages?newest_first=true&partition=1&before_offset=2");
    assert_eq!(column(&older["records"], "payload"), json!([4, 1]));
}

#[test]
fn a_new_filter_or_a_seek_does_not_rewrite_what_happened() {
    let broker = Broker::with_stream(json!({}));
    let settings = |kind| json!({"filter": {"type": kind}, "journal_retention": {"max_bytes": 0}});
    let queue = broker.subscribe("s", "q", settings("a"));
    broker
        .publish_all("s", ["b", "a"].map(|id| json!({"payload": 1, "message_id": id, "type": id})));
    queue.settle("ack", &queue.receive(1));
    assert_fates(&broker, "q", &[("a", "acked"), ("b", "filtered_out")]);
    broker.call("PUT", "s/subscriptions/q", settings("b")).is(200);
    assert_fates(&broker, "q", &[("a", "settled"), ("b", "settled")]);

    broker.post("s/groups/g/commit", json!({"next_offset": 2})).is(200);
    for to in ["start", "end"] {
        broker.post("s/groups/g/seek", json!({"to": to})).is(200);
    }
    assert_fates(&broker, "g", &[("a", "passed")]);
}

#[test]
fn a_router_is_not_judged_by_later_rules_and_tells_of_what_it_never_got() {
    let broker = Broker::with_streams(&["s", "t"]);
    let rules = |kind| json!({"source": "s", "rules": [{"filter": {"type": kind}, "to": ["t"]}]});
    let send =
        |id| broker.publish("s", json!({"payload": 1, "message_id": id, "type": id})).is(201);
    let fate = |id| {
        let all = history(&broker, id)["fates"].take();
        let own = all.as_array().unwrap().iter().find(|it| it["component"] == "router:r");
        own.map_or(Value::Null, |it| it["fate"].clone())
    };
    broker.define("routers/r", rules("copied"));
    send("copied");
    broker.until("routers/r", "lag", 0);
    broker.call("PUT", "/v1/routers/r", rules("missed")).is(200);
    assert_eq!(fate("copied"), "passed");

    broker.steer("pause", "router:r");
    send("missed");
    broker.purge("stream:s", json!({}));
    broker.steer("resume", "router:r");
    assert_eq!([fate("copied"), fate("missed")], [Value::Null, json!("purged")]);
}
