//! Taking turns between keys, and throttles with any period.

use std::time::{Duration, Instant};

use mq_harness::{Api, Broker, Cluster, Queue, assert_has, column, eventually};
use serde_json::{Value, json};

fn publish(api: &Api, key: &str, count: usize, mut more: Value) {
    (more["key"], more["payload"]) = (key.into(), key.into());
    api.publish_all("s", vec![more; count]);
}

/// Their keys are one letter each.
fn keys_of(deliveries: &Value) -> String {
    let keys = column(&column(deliveries, "record"), "key");
    keys.as_array().unwrap().iter().map(|it| it.as_str().unwrap()).collect()
}

/// Works `count` jobs, one at a time.
fn work(queue: &Queue, count: usize) -> String {
    let one = |_| {
        let delivery = queue.receive(1);
        queue.settle("ack", &delivery);
        keys_of(&delivery)
    };
    (0..count).map(one).collect()
}

fn sorted(keys: &str) -> String {
    std::collections::BinaryHeap::from_iter(keys.chars()).into_sorted_vec().into_iter().collect()
}

#[test]
fn one_job_of_a_small_customer_does_not_wait_behind_5000_of_a_large_one() {
    let mut broker = Broker::with_stream(json!({}));
    broker.cli_line("subscription create s q --fair-by-key").text();
    let mut queue = broker.queue("s", "q");
    publish(&broker, "L", 5000, json!({}));
    publish(&broker, "a", 1, json!({}));
    assert_eq!(sorted(&work(&queue, 2)), "La");
    publish(&broker, "b", 3, json!({}));
    publish(&broker, "c", 3, json!({"delay_ms": 60_000}));
    broker.crash_and_restart();
    queue.reconnect();
    broker.set_clock_minutes(2);
    assert_eq!(sorted(&work(&queue, 10)), "LLLLbbbccc");
    let many = queue.receive(500);
    assert_eq!(keys_of(&many).len(), 500, "one key may have many in flight");
    let offsets = column(&column(&many, "record"), "offset");
    assert!(offsets.as_array().unwrap().is_sorted_by_key(Value::as_u64));
    publish(&broker, "u", 2, json!({"priority": 9}));
    assert_eq!(work(&queue, 3), "uuL");
    assert_eq!(queue.counts(["ready", "in_flight"]), [5000 - 506, 500]);
}

#[test]
fn turns_and_the_limit_of_a_key_hold_across_partitions_and_nodes() {
    let cluster = Cluster::start(3, &[]);
    cluster[0].create("s", json!({"partitions": 4, "replicas": 1}));
    let queue =
        cluster[1].subscribe("s", "q", json!({"fair_by_key": true, "max_in_flight_per_key": 3}));
    (0..4).for_each(|partition| publish(&cluster[0], "L", 20, json!({"partition": partition})));
    ["a", "b", "c"].iter().for_each(|key| publish(&cluster[0], key, 5, json!({"partition": 0})));
    assert_eq!(sorted(&work(&queue, 8)), "LLaabbcc");
    let held = queue.receive(100);
    assert_eq!(sorted(&keys_of(&held)), "LLLaaabbbccc");
    assert_eq!(queue.receive(100), json!([]));
    queue.settle("ack", &held);
    assert_eq!(keys_of(&queue.receive(100)), "LLL");
}

#[test]
fn a_worker_that_waits_for_room_is_woken_also_without_a_journal() {
    let broker = Broker::with_stream(json!({}));
    let settings = json!({"fair_by_key": true, "max_in_flight_per_key": 1, "journal_retention": {"max_bytes": 0}});
    let queue = broker.subscribe("s", "q", settings);
    publish(&broker, "a", 2, json!({}));
    let held = queue.receive(9);
    // Without a wake-up it would look again only after five seconds.
    let request = json!({"consumer_id": "waiter", "wait_ms": 60_000});
    let waited = std::thread::scope(|scope| {
        let waiter = scope.spawn(|| queue.receive_with(request));
        eventually("it waits", || {
            broker.show("streams/s/subscriptions/q")["consumers"].to_string().contains("waiter")
        });
        queue.settle("ack", &held);
        let acked = Instant::now();
        assert_eq!(keys_of(&waiter.join().unwrap()), "a");
        acked.elapsed()
    });
    assert!(waited < Duration::from_secs(4));
}

#[test]
fn it_can_be_switched_on_and_off_with_a_backlog_and_loses_nothing_to_a_purge_or_a_redrive() {
    let broker = Broker::with_stream(json!({}));
    let queue = broker.subscribe("s", "q", json!({}));
    publish(&broker, "L", 50, json!({}));
    publish(&broker, "a", 2, json!({}));
    queue.settle("reject", &queue.receive(1));
    broker.cli_line("subscription update s q --fair-by-key --max-in-flight-per-key 2").text();
    broker.post("s/quarantine", json!({"offset": 51})).is(201);
    queue.post("dead-letters/redrive", json!({})).is(200);
    broker.call("PATCH", "s", json!({"partitions": 2})).is(200);
    assert_eq!(sorted(&work(&queue, 4)), "LLLa");
    broker.cli_line("subscription update s q --fair-by-key=false").text();
    let rest = queue.receive(40);
    assert_eq!((keys_of(&rest).len(), queue.settle("ack", &rest)), (40, 40));
    let purge = json!({"confirm": "subscription:s/q", "reason": "r"});
    assert_eq!(broker.command_with("purge", "subscription:s/q", purge).is(200)["records"], 8);
    broker.call("PUT", "other", json!({})).is(201);
    for (settings, cause) in [
        (json!({"fair_by_key": true, "ordered_by_key": true}), "leave one out"),
        (json!({"max_in_flight_per_key": 1}), "needs fair_by_key"),
    ] {
        assert_has(
            &broker.call("PUT", "other/subscriptions/new", settings).fails(400, "invalid_request"),
            &[cause],
        );
    }
}

#[test]
fn a_throttle_takes_any_period_and_spreads_its_records_over_that() {
    let mut broker = Broker::with_stream(json!({}));
    let mut queue = broker.subscribe("s", "q", json!({}));
    publish(&broker, "a", 100, json!({}));
    broker.cli_line("control throttle subscription:s/q 30 --per 1m").text();
    broker.cli_line("control throttle stream:s 1 --per 1h").text();
    broker.crash_and_restart();
    queue.reconnect();
    assert_has(&broker.cli_line("control list").text(), &["throttled, 30/1m", "throttled, 1/1h"]);
    let started = Instant::now();
    assert_eq!([keys_of(&queue.wait()), keys_of(&queue.wait())], ["a", "a"]);
    assert!(started.elapsed() >= Duration::from_secs(2));
    broker.publish("s", json!({"payload": 1, "message_id": "m"})).is(201);
    assert_has(
        &broker.publish("s", json!({"payload": 1})).fails(429, "throttled"),
        &["1 record an hour"],
    );
    assert_has(&broker.show("messages/m/history").to_string(), &["30 records a minute"]);
    let both = json!({"records_per_second": 1, "rate": {"records": 1, "period_ms": 1000}});
    broker.command_with("throttle", "stream:s", both).fails(400, "invalid_request");
    broker
        .command_with("throttle", "stream:s", json!({"rate": {"records": 1, "period_ms": 0}}))
        .fails(400, "invalid_request");
}

#[test]
fn a_narrower_filter_applies_to_what_it_has_looked_ahead_at() {
    let broker = Broker::with_stream(json!({}));
    let queue = broker.subscribe("s", "q", json!({"fair_by_key": true}));
    publish(&broker, "L", 50, json!({}));
    work(&queue, 1);
    publish(&broker, "a", 2, json!({}));
    broker.call("PUT", "s/subscriptions/q", json!({"filter": {"key": "a"}})).is(200);
    assert_eq!(work(&queue, 4), "aa");
    assert_eq!(queue.counts(["ready", "lost"]), [0, 0]);
}

#[test]
fn urgent_jobs_in_between_do_not_upset_the_turns_of_the_others() {
    let broker = Broker::with_stream(json!({}));
    let queue = broker.subscribe("s", "q", json!({"fair_by_key": true}));
    ["a", "b"].iter().for_each(|key| publish(&broker, key, 10, json!({})));
    let round = |_| {
        publish(&broker, "u", 1, json!({"priority": 5}));
        work(&queue, 2)
    };
    assert_eq!(sorted(&String::from_iter((0..4).map(round))), "aabbuuuu");
}
