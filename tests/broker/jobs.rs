//! Cancelling, rescheduling and listing jobs.

use std::collections::BTreeMap;

use mq_harness::{
    Answer, Api, Broker, Cluster, Queue, assert_has, column, eventually, payloads_of,
};
use serde_json::{Value, json};

pub const HOUR_MS: u64 = 3_600_000;

/// Its payload is its id.
pub fn job(id: &str, mut more: Value) -> Value {
    (more["message_id"], more["payload"]) = (id.into(), id.into());
    more
}

pub fn later(id: &str) -> Value {
    job(id, json!({"delay_ms": HOUR_MS}))
}

pub fn cancel(api: &Api, id: &str) -> Answer {
    api.post(&format!("s/jobs/{id}/cancel"), "")
}

pub fn reschedule(api: &Api, id: &str, delay_ms: u64) -> Answer {
    api.post(&format!("s/jobs/{id}/reschedule"), json!({"delay_ms": delay_ms}))
}

#[track_caller]
fn state(api: &Api, id: &str) -> Value {
    api.get(&format!("s/jobs/{id}")).is(200)["state"].take()
}

#[track_caller]
fn listed(api: &Api, query: &str) -> Vec<String> {
    let (mut ids, mut page) = (Vec::new(), Some(String::new()));
    while let Some(from) = page {
        let list = api.get(&format!("s/jobs?max_records=3&page={from}&{query}")).is(200);
        ids.extend(
            list["jobs"]
                .as_array()
                .unwrap()
                .iter()
                .map(|it| it["message_id"].as_str().unwrap().to_owned()),
        );
        page = list["next_page"].as_str().map(str::to_owned);
    }
    ids
}

/// Acks all that is due.
#[track_caller]
pub fn drain(queue: &Queue) -> Vec<String> {
    let mut done = Vec::new();
    loop {
        let deliveries = queue.receive(100);
        if queue.settle("ack", &deliveries) == 0 {
            return done;
        }
        done.extend(serde_json::from_value::<Vec<String>>(payloads_of(&deliveries)).unwrap());
    }
}

#[test]
fn a_cancelled_job_is_not_delivered_after_a_crash_a_seek_or_to_a_new_subscription() {
    let mut broker = Broker::with_stream(json!({}));
    let mut queue = broker.subscribe("s", "q", json!({"backoff_ms": [600_000]}));
    broker.publish_all(
        "s",
        [job("failed", json!({})), job("due", json!({})), later("late"), later("kept")],
    );
    queue.settle("nack", &queue.receive(1));
    assert_eq!(
        json!(["failed", "due", "late"].map(|it| state(&broker, it))),
        json!(["retrying", "waiting", "delayed"])
    );
    for id in ["failed", "due", "late", "late"] {
        assert_has(&broker.cli_line(&format!("job cancel s {id}")).text(), &["cancelled"]);
    }
    assert_eq!(queue.counts(["ready", "delayed", "cancelled"]), [0, 1, 3]);
    broker.crash_and_restart();
    queue.reconnect();
    broker.set_clock_minutes(61);
    assert_eq!(drain(&queue), ["kept"]);
    broker.stop();
    broker.launch();
    queue.reconnect();
    queue.post("seek", json!({"to": "start"})).is(200);
    assert_eq!(
        [drain(&queue), drain(&broker.subscribe("s", "new", json!({})))],
        [["kept"], ["kept"]]
    );
    assert_eq!(
        column(&broker.get("s/jobs/late").is(200)["subscriptions"], "state"),
        json!(["cancelled", "cancelled"])
    );
    assert_eq!(
        (broker.steps("late"), broker.metric("mq_cancelled_jobs_total")),
        ("published cancelled".into(), 3)
    );
    assert_eq!(
        broker.payloads("s"),
        json!(["failed", "due", "late", "kept"]),
        "the log is as it was"
    );
}

#[test]
fn the_answer_says_when_it_is_too_late_and_for_whom() {
    let broker = Broker::with_stream(json!({}));
    let [fast, slow] = ["fast", "slow"].map(|it| broker.subscribe("s", it, json!({})));
    broker.publish_all("s", ["a", "b"].map(|it| job(it, json!({}))));
    let held = fast.receive(2);
    assert_has(&cancel(&broker, "a").fails(409, "too_late"), &["a worker has it"]);
    assert_has(&broker.cli_line("job reschedule s a --delay 1h").failure(1), &["too late"]);
    fast.settle("ack", &held[0]);
    fast.settle("reject", &held[1]);
    slow.settle("ack", &slow.receive(1));
    assert_has(&cancel(&broker, "a").fails(409, "too_late"), &["done"]);
    assert_eq!(cancel(&broker, "b").is(200)["too_late_for"], json!(["fast"]));
    assert_has(&reschedule(&broker, "b", 0).fails(409, "too_late"), &["cancelled"]);
    fast.post("dead-letters/redrive", json!({})).is(200);
    assert!(drain(&fast).is_empty() && drain(&slow).is_empty());
    cancel(&broker, "absent").fails(404, "message_not_found");
    assert_has(&broker.get("s/jobs").fails(400, "invalid_request"), &["several"]);
}

#[test]
fn a_job_comes_once_at_its_new_time_whether_that_is_earlier_or_later() {
    let mut broker = Broker::with_stream(json!({}));
    let mut queue = broker.subscribe("s", "q", json!({}));
    let brief = job("brief", json!({"ttl_ms": HOUR_MS}));
    broker.publish_all(
        "s",
        [later("sooner"), later("later"), job("put-off", json!({})), brief, later("same")],
    );
    assert_has(&reschedule(&broker, "brief", 2 * HOUR_MS).fails(400, "invalid_request"), &["TTL"]);
    broker.cli_line("job reschedule s put-off --delay 2h").text();
    assert_eq!(drain(&queue), ["brief"]);
    let waiter = std::thread::scope(|scope| {
        let waiter = scope.spawn(|| queue.wait());
        reschedule(&broker, "sooner", 300).is(200);
        waiter.join().unwrap()
    });
    assert_eq!((payloads_of(&waiter), queue.settle("ack", &waiter)), (json!(["sooner"]), 1));
    let changed = broker
        .post("s/jobs/later/reschedule", json!({"deliver_at": "2100-01-01T00:00:00Z"}))
        .is(200);
    assert_eq!(changed["job"]["deliver_at"], "2100-01-01T00:00:00Z");
    assert_eq!(queue.counts(["ready", "delayed"]), [0, 3]);
    broker.crash_and_restart();
    queue.reconnect();
    broker.set_clock_minutes(61);
    assert_eq!(drain(&queue), ["same"]);
    assert_eq!(
        drain(&broker.subscribe("s", "new", json!({}))),
        ["sooner", "same"],
        "none is early here either"
    );
    broker.set_clock_minutes(121);
    assert_eq!(drain(&queue), ["put-off"]);
    assert_eq!(
        broker.steps("sooner").split(' ').take(4).collect::<Vec<_>>(),
        ["published", "rescheduled", "delivered", "acked"]
    );
}

/// Each kind of queue against a plain list of what should be due.
#[test]
fn random_changes_leave_the_counts_the_lists_and_the_deliveries_true() {
    let (mut broker, seed) = (Broker::start(), fastrand::u64(..));
    let mut rng = fastrand::Rng::with_seed(seed);
    for kind in ["include_test", "fair_by_key", "ordered_by_key"] {
        broker.create("s", json!({"partitions": 2, "cleanup": "acked", "segment_bytes": 1024}));
        let (mut queue, mut is_due) =
            (broker.subscribe("s", "q", json!({kind: true})), BTreeMap::new());
        for number in 0..150 {
            let chosen = rng.choice(is_due.keys().cloned().collect::<Vec<String>>());
            match (rng.u8(..20), chosen) {
                (0..4, Some(id)) => drop((cancel(&broker, &id).is(200), is_due.remove(&id))),
                (4..8, Some(id)) => {
                    is_due.insert(id.clone(), rng.bool());
                    reschedule(&broker, &id, if is_due[&id] { 0 } else { HOUR_MS }).is(200);
                }
                (8..10, _) => {
                    let deliveries = queue.receive(2);
                    for id in payloads_of(&deliveries).as_array().unwrap() {
                        assert_eq!(
                            is_due.remove(id.as_str().unwrap()),
                            Some(true),
                            "seed {seed}: {kind} {id}"
                        );
                    }
                    queue.settle("ack", &deliveries);
                }
                _ => {
                    let (id, delay_ms) = (format!("j{number:03}"), HOUR_MS * rng.u64(..2));
                    let more = json!({"delay_ms": delay_ms, "key": rng.u8(..6).to_string(), "priority": rng.u8(..2)});
                    broker.publish("s", job(&id, more)).is(201);
                    is_due.insert(id, delay_ms == 0);
                }
            }
        }
        broker.crash_and_restart();
        queue.reconnect();
        let sorted = |ids: Vec<String>| std::collections::BinaryHeap::from(ids).into_sorted_vec();
        for (query, wanted) in [("state=waiting", true), ("state=delayed", false)] {
            let expected =
                Vec::from_iter(is_due.iter().filter(|it| *it.1 == wanted).map(|it| it.0.clone()));
            assert_eq!(sorted(listed(&broker, query)), expected, "seed {seed}: {kind} {query}");
        }
        let [ready, delayed] = queue.counts(["ready", "delayed"]);
        assert_eq!(ready + delayed, is_due.len() as u64, "seed {seed}: {kind}");
        broker.set_clock_minutes(61);
        assert_eq!(
            sorted(drain(&queue)),
            Vec::from_iter(is_due.into_keys()),
            "seed {seed}: {kind}"
        );
        assert_eq!(queue.counts(["ready", "delayed", "lost"]), [0, 0, 0], "seed {seed}: {kind}");
        broker.call("DELETE", "s", "").is(204);
        broker.set_clock_minutes(0);
    }
}

#[test]
fn cancelled_jobs_leave_a_full_queue_and_the_rest_are_still_counted() {
    let broker = Broker::with_stream(
        json!({"cleanup": "acked", "segment_bytes": 65_536, "retention": {"max_bytes": 400_000}}),
    );
    let queue = broker.subscribe("s", "q", json!({}));
    let large = |id: usize| json!({"message_id": id.to_string(), "payload": "x".repeat(10_000), "delay_ms": HOUR_MS});
    let stored = (0..).take_while(|it| broker.publish("s", large(*it)).status == 201).count();
    (0..stored)
        .filter(|it| it % 8 != 0)
        .for_each(|it| drop(cancel(&broker, &it.to_string()).is(200)));
    eventually("there is room again", || broker.publish("s", large(stored)).status == 201);
    assert_eq!(queue.counts(["delayed", "lost"]), [stored.div_ceil(8) as u64 + 1, 0]);
    assert_eq!(cancel(&broker, "1").is(200)["job"]["state"], "cancelled");
}

#[test]
fn a_job_in_quarantine_in_a_paused_queue_or_for_amqp_can_be_changed() {
    let broker = Broker::stopped(&[]).with_amqp();
    let mut amqp = broker.amqp();
    amqp.queue("s", json!({}));
    broker.publish_all("s", ["held", "moved", "plain", "kept"].map(|it| job(it, json!({}))));
    (0..2).for_each(|offset| drop(broker.post("s/quarantine", json!({"offset": offset})).is(201)));
    broker.steer("pause", "subscription:s/amqp");
    ["held", "plain"].iter().for_each(|it| drop(cancel(&broker, it).is(200)));
    reschedule(&broker, "moved", HOUR_MS).is(200);
    (0..2).for_each(|offset| {
        assert!(broker.call("DELETE", &format!("s/quarantine/0:{offset}"), "").status < 300)
    });
    broker.steer("resume", "subscription:s/amqp");
    amqp.await_ready("s", 1);
    assert_eq!(amqp.bodies("s"), json!(["kept"]));
    broker.set_clock_minutes(61);
    amqp.await_ready("s", 1);
    assert_eq!(amqp.bodies("s"), json!(["moved"]));
}

#[test]
fn a_publisher_may_change_only_its_own_jobs_and_is_named_in_the_trace() {
    let broker = Broker::with_keys(&[]);
    broker.create("s", json!({}));
    broker.subscribe("s", "q", json!({}));
    let [ann, bob] = ["ann", "bob"].map(|it| broker.principal("default", it, &["publish:s"]));
    let given =
        ann.publish("s", json!({"payload": 1, "delay_ms": HOUR_MS})).is(201)["message_id"].take();
    let id = given.as_str().unwrap();
    cancel(&bob, id).fails(403, "forbidden");
    bob.get(&format!("s/jobs/{id}")).fails(403, "forbidden");
    assert_eq!(state(&ann, id), "delayed");
    assert_has(&broker.cli_line("job list s --state delayed").text(), &[id]);
    assert!(cancel(&ann, id).is(200)["job"]["subscriptions"][0]["reason"].is_null());
    assert_has(&broker.cli_line(&format!("job status s {id}")).text(), &["cancelled by ann"]);
    assert_has(&json!(broker.audit("log=traffic")).to_string(), &["job.cancel"]);
}

#[test]
fn changes_hold_under_a_new_leader_and_at_a_site_that_takes_over() {
    let (mut cluster, site) = (Cluster::start(3, &["--site", "a"]), Broker::with(&["--site", "b"]));
    cluster[0].create("s", json!({}));
    cluster[0].subscribe("s", "q", json!({}));
    cluster[0].publish_all("s", ["cancelled", "later", "kept", "sooner"].map(later));
    reschedule(&cluster[0], "sooner", HOUR_MS / 2).is(200);
    cluster[0].define(
        "replication/bindings/b",
        json!({"stream": "s", "target_site": "b", "target_url": site.url}),
    );
    let leader = cluster.leader_of("s");
    let other = Api::clone(&cluster[(leader + 1) % 3]);
    cancel(&other, "cancelled").is(200);
    reschedule(&other, "later", 2 * HOUR_MS).is(200);
    eventually("the site has heard", || {
        site.get("s/jobs?state=delayed").status == 200
            && listed(&site, "state=delayed") == ["later", "kept", "sooner"]
    });
    other.post("/v1/replication/workers/poll", "").is(200);
    cancel(&site, "kept").fails(409, "replica_read_only");
    cluster[leader].kill();
    eventually("another leads", || reschedule(&other, "kept", 0).status == 200);
    assert_eq!(drain(&other.queue("s", "q")), ["kept"]);
    assert_eq!(listed(&other, ""), ["later", "sooner"]);

    site.post("/v1/replication/promote", json!({"stream": "s"})).is(200);
    site.set_clock_minutes(31);
    assert!(drain(&site.queue("s", "q")).contains(&"sooner".into()));
    site.set_clock_minutes(61);
    assert!(drain(&site.queue("s", "q")).iter().all(|it| it == "kept"));
    site.set_clock_minutes(121);
    assert_eq!(drain(&site.queue("s", "q")), ["later"]);
}
