//! A worker that waits gets its lease in the commit that stores the record.

use std::collections::BTreeMap;

use mq_harness::{Queue, payloads_of};

use super::*;

const PATH: &str = "s/subscriptions/q/consume?consumer_id=c";

fn ack(deliveries: &Value) -> Value {
    json!({"ack": {"delivery_ids": column(deliveries, "delivery_id")}})
}

/// Works on records until one has been stored and leased with a single sync.
fn await_one_sync(broker: &Broker, worker: &mut Session) {
    eventually("a delivery takes one sync", || {
        let before = broker.metric("mq_log_syncs_total");
        broker.publish("s", json!({"payload": "first", "type": "wanted"})).is(201);
        let deliveries = worker.hear()["deliveries"].take();
        let syncs = broker.metric("mq_log_syncs_total") - before;
        worker.send_all([ack(&deliveries), json!({"credit": 1})]);
        assert_eq!(worker.hear()["settled"]["accepted"], 1);
        syncs == 1
    });
}

fn waiting_worker(stream: Value, subscription: Value, credit: u32) -> (Broker, Queue, Session) {
    let broker = Broker::with_stream(stream);
    let (queue, mut worker) = (broker.subscribe("s", "q", subscription), broker.session(PATH));
    worker.send(json!({"credit": credit}));
    await_one_sync(&broker, &mut worker);
    (broker, queue, worker)
}

fn hear_payloads(worker: &mut Session, count: usize) -> Value {
    let mut all = Vec::new();
    while all.len() < count {
        all.append(payloads_of(&worker.hear()["deliveries"]).as_array_mut().unwrap());
    }
    all.into()
}

#[test]
fn the_lease_outlasts_a_crash() {
    let (mut broker, mut queue, mut worker) = waiting_worker(json!({}), json!({}), 10);
    broker.publish("s", json!({"payload": 1})).is(201);
    let held = worker.hear()["deliveries"].take();
    broker.crash_and_restart();
    queue.reconnect();
    assert_eq!(queue.counts(["in_flight", "ready"]), [1, 0]);
    assert_eq!(queue.settle("ack", &held), 1);
}

#[test]
fn a_record_that_is_not_stored_is_not_delivered() {
    let (broker, queue, mut worker) = waiting_worker(json!({}), json!({}), 10);
    broker.publish("s", json!({"payload": "once", "message_id": "m"})).is(201);
    assert_eq!(hear_payloads(&mut worker, 1), json!(["once"]));
    assert_eq!(
        broker.publish("s", json!({"payload": "once", "message_id": "m"})).is(201)["duplicate"],
        true
    );
    broker
        .publish("s", json!({"payload": "refused", "expected_offset": 0}))
        .fails(409, "offset_conflict");
    broker.fail_next_sync();
    let last = json!({"payload": "last", "message_id": "last"});
    eventually("it is stored", || broker.publish("s", &last).status == 201);
    assert_eq!(hear_payloads(&mut worker, 1), json!(["last"]));
    assert_eq!(queue.counts(["in_flight", "ready"]), [2, 0]);
}

#[test]
fn a_commit_does_not_wait_while_a_large_record_is_dealt_to_each_of_many_subscriptions() {
    let broker = Broker::with_stream(json!({}));
    let mut workers = [0, 1, 2].map(|number| {
        broker.subscribe("s", &format!("q{number}"), json!({}));
        let mut worker =
            broker.session(&format!("s/subscriptions/q{number}/consume?consumer_id=c"));
        worker.send(json!({"credit": 1000}));
        worker
    });
    let mut syncs_for = |payload: String| {
        let before = broker.metric("mq_log_syncs_total");
        broker.publish("s", json!({"payload": payload})).is(201);
        workers.iter_mut().for_each(|it| assert_eq!(hear_payloads(it, 1), json!([payload])));
        broker.metric("mq_log_syncs_total") - before
    };
    eventually("a small record takes one sync", || syncs_for("small".into()) == 1);
    assert!(syncs_for("x".repeat(900_000)) > 1);
}

#[test]
fn a_pause_holds_from_its_answer() {
    let (broker, queue, mut worker) = waiting_worker(json!({}), json!({}), 10);
    broker.steer("pause", "subscription:s/q");
    broker.publish("s", json!({"payload": 1})).is(201);
    assert_eq!(queue.counts(["in_flight", "ready"]), [0, 1]);
    broker.steer("resume", "subscription:s/q");
    assert_eq!(hear_payloads(&mut worker, 1), json!([1]));
}

#[test]
fn the_limits_hold_and_the_highest_priorities_go_first() {
    for (limit, credit) in
        [(json!({"prefetch": 3}), 10), (json!({"max_in_flight": 3}), 10), (json!({}), 3)]
    {
        let (broker, queue, mut worker) = waiting_worker(json!({}), limit, credit);
        broker
            .publish_all("s", [1, 9, 0, 7, 8, 2].map(|it| json!({"payload": it, "priority": it})));
        assert_eq!(hear_payloads(&mut worker, 3), json!([9, 8, 7]));
        broker.publish("s", json!({"payload": 9, "priority": 9})).is(201);
        assert_eq!(queue.counts(["in_flight", "ready"]), [3, 4]);
    }
}

#[test]
fn what_is_delayed_filtered_out_or_quarantined_is_passed() {
    let (broker, queue, mut worker) =
        waiting_worker(json!({}), json!({"filter": {"type": "wanted"}}), 10);
    let step = json!({"validate": {"schema": {"type": "string"}}});
    broker.define("detours/d", json!({"stream": "s", "steps": [step], "on_failure": "quarantine"}));
    broker.steer("enable", "detour:d");
    broker.publish_all(
        "s",
        [
            json!({"payload": "delayed", "type": "wanted", "delay_ms": 3_600_000}),
            json!({"payload": "other", "type": "other"}),
            json!({"payload": 0, "type": "wanted"}),
            json!({"payload": "plain", "type": "wanted"}),
        ],
    );
    assert_eq!(hear_payloads(&mut worker, 1), json!(["plain"]));
    assert_eq!(queue.counts(["in_flight", "ready", "delayed"]), [1, 0, 1]);
}

#[test]
fn under_load_and_repeats_each_record_comes_once_and_in_its_partitions_order() {
    const EACH: u64 = 400;
    let (broker, queue, mut worker) = waiting_worker(json!({"partitions": 3}), json!({}), 20);
    let publish = |seed: u64| {
        let (mut random, mut next) = (fastrand::Rng::with_seed(seed), 0_u64);
        while next < EACH {
            let from = next.saturating_sub(random.u64(0..2));
            next = EACH.min(next + random.u64(0..4)).max(from + 1);
            let ids = (from..next).map(|it| format!("{seed}-{it}"));
            broker.publish_all(
                "s",
                ids.map(|id| json!({"message_id": id, "key": id, "payload": id})),
            );
        }
    };
    let mut heard = BTreeMap::<_, Vec<_>>::new();
    std::thread::scope(|scope| {
        (0..3).for_each(|seed| drop(scope.spawn(move || publish(seed))));
        while heard.values().map(Vec::len).sum::<usize>() < 3 * EACH as usize {
            let Value::Array(deliveries) = worker.hear()["deliveries"].take() else { continue };
            for delivery in &deliveries {
                assert_eq!(delivery["attempt"], 1);
                let record = &delivery["record"];
                heard
                    .entry(record["partition"].as_u64().unwrap())
                    .or_default()
                    .push(record.clone());
            }
            worker.send_all([json!({"credit": deliveries.len()}), ack(&deliveries.into())]);
        }
    });
    for (partition, heard) in heard {
        let (Value::Array(mut stored), _) = broker.read_all("s", partition as u32) else {
            panic!()
        };
        stored.retain(|it| it["payload"] != "first");
        assert_eq!(heard, stored);
    }
    eventually("all are acked", || queue.counts(["in_flight", "ready"]) == [0, 0]);
}
