//! What every SDK has to do.

use std::collections::BTreeSet;

use mq_harness::{
    ADMIN_KEY, Authority, Broker, Cluster, assert_has, column, eventually, payloads_of,
};
use serde_json::{Value, json};

use crate::driver::{Driver, Sdk, TRACEPARENT};

/// Waits until it has printed each of the numbers before `end`.
#[track_caller]
fn assert_gets_all(driver: &Driver, end: u64) {
    let mut missing = BTreeSet::from_iter(0..end);
    while !missing.is_empty() {
        missing.remove(&driver.next()[0].as_u64().unwrap());
    }
}

pub fn a_producer_stores_each_record_once_and_in_order_through_a_crash(sdk: Sdk) {
    let mut broker = Broker::with_stream(json!({}));
    let mut producer = sdk.start(&broker.url, "publish");
    producer.give(0..1000);
    broker.until("streams/s", "records", 1000);
    // The next batches are written and never answered, so the producer can't know.
    let (before, stall) = (broker.stores("1999999"), broker.inject("stall-log-sync", ""));
    producer.give(1_999_999..2_002_000);
    eventually("a batch is written", || !before && broker.stores("1999999"));
    broker.kill();
    std::fs::remove_file(stall).unwrap();
    producer.give(1000..2000);
    broker.launch();

    let sent = Value::from_iter((0..1000).chain(1_999_999..2_002_000).chain(1000..2000));
    assert_eq!(producer.finish(), Value::from_iter(0..4001));
    let stored = broker.read_all("s", 0).0;
    assert_eq!(column(&stored, "payload"), sent);
    assert_eq!([&stored[0]["key"], &stored[0]["headers"]["traceparent"]], ["k", TRACEPARENT]);
}

pub fn a_record_that_is_refused_fails_alone_and_a_rate_only_slows_the_rest(sdk: Sdk) {
    let broker = Broker::with_stream(json!({"max_record_bytes": 100}));
    broker.set_quotas("tenants/default", json!({"publish_records_per_second": 100}));
    let (mut producer, text) =
        (sdk.start(&broker.url, "publish"), json!({"é \"\n": [0.5, null, "😀"]}));
    producer.give((0..150).map(Value::from).chain([json!("x".repeat(101)), text.clone()]));
    let expected = (0..150).map(Value::from).chain([json!("payload_too_large"), json!(150)]);
    assert_eq!(producer.finish(), Value::from_iter(expected));
    assert_eq!(broker.payloads("s"), Value::from_iter((0..150).map(Value::from).chain([text])));
}

pub fn a_worker_settles_by_outcome_keeps_its_leases_and_stops_gracefully(sdk: Sdk) {
    let broker = Broker::with_stream(json!({}));
    let queue = broker.subscribe("s", "q", json!({"lease_ms": 3000, "backoff_ms": [3_600_000]}));
    let record = |payload| json!({"payload": payload, "headers": {"traceparent": TRACEPARENT}});
    broker.publish_all("s", ["slow", "slow", "fail", "reject", "retry"].map(record));
    let worker = sdk.start(&broker.url, "work");
    let started = BTreeSet::from_iter((0..6).map(|_| worker.next().to_string()));
    let expected = [("slow", 1), ("fail", 1), ("reject", 1), ("retry", 1), ("retry", 2)];
    assert_eq!(
        started,
        expected.map(|(it, attempt)| json!([it, attempt, TRACEPARENT]).to_string()).into()
    );

    // The slow ones take 5 seconds. Any that it has not begun come again without using an attempt.
    assert_eq!(worker.stop(), json!([]));
    assert_eq!(queue.counts(["acked", "in_flight", "ready"]), [3, 0, 0]);
    eventually("one is a dead letter", || payloads_of(&queue.dead_letters()) == json!(["reject"]));
    assert_has(&queue.dead_letters().to_string(), &["no use"]);
    assert_has(&queue.get("deliveries?state=retrying").to_string(), &["it broke"]);
}

pub fn workers_and_consumers_miss_nothing_through_a_crash(sdk: Sdk) {
    let mut broker = Broker::with_stream(json!({"partitions": 2}));
    broker.subscribe("s", "q", json!({"lease_ms": 3000}));
    broker.call("PUT", "s/groups/g", "").is(201);
    (0..2).for_each(|it| broker.fill("s", it, 150 * it..150 * (it + 1)));
    let drivers = ["work", "consume"].map(|it| sdk.start(&broker.url, it));
    eventually("both are under way", || {
        broker.show("streams/s/subscriptions/q")["acked"] != 0
            && broker.show("streams/s/groups/g")["lag"] != 300
    });
    broker.crash_and_restart();
    broker.fill("s", 0, 300..310);
    drivers.iter().for_each(|it| assert_gets_all(it, 310));
    broker.until("streams/s/subscriptions/q", "acked", 310);
    broker.until("streams/s/groups/g", "lag", 0);
}

pub fn all_go_on_at_another_node_when_theirs_dies(sdk: Sdk) {
    let mut cluster = Cluster::start(3, &[]);
    cluster[0].create("s", json!({}));
    cluster[0].subscribe("s", "q", json!({"lease_ms": 3000}));
    cluster.await_leaders();
    let leader = cluster.leader_of("s");
    let target = [0, 1, 2].map(|it| cluster[(leader + it) % 3].url.clone()).join(",");
    let [mut producer, worker, consumer] =
        ["publish", "work", "consume"].map(|it| sdk.start(&target, it));
    producer.give(0..100);
    cluster[leader].until("streams/s/subscriptions/q", "acked", 100);
    producer.give(100..150);
    cluster[leader].kill();
    producer.give(150..200);
    assert_eq!(producer.finish(), Value::from_iter(0..200));
    [worker, consumer].iter().for_each(|it| assert_gets_all(it, 200));
    assert_eq!(cluster[(leader + 1) % 3].payloads("s"), Value::from_iter(0..200));
}

pub fn errors_have_the_brokers_codes_over_tls(sdk: Sdk) {
    let (mut broker, authority) = (Broker::guarded("api-key", &[]), Authority::new("ca"));
    broker.use_tls(&authority);
    broker.launch();
    let (file, stranger) =
        (broker.write("ca", authority.pem()), broker.write("other", Authority::new("other").pem()));
    for (key, ca_file, expected) in [
        (
            ADMIN_KEY,
            &file,
            ["stream_not_found", "none", "stream_config_conflict", "subscription_not_found"],
        ),
        ("wrong", &file, ["unauthenticated"; 4]),
        (ADMIN_KEY, &stranger, ["other"; 4]),
    ] {
        let mut command = sdk.command(&broker.url, "errors");
        command.env("KEY", key).env("CA_FILE", ca_file);
        assert_eq!(Driver::start(command).finish(), json!(expected));
    }
}
