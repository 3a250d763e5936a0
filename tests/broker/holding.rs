//! Work that is owed is held, against both limits.

use mq_harness::{Api, Broker, Queue, assert_has, column, eventually, payloads_of};
use serde_json::{Value, json};

pub const MIB: u64 = 1 << 20;
const DAY_MINUTES: i64 = 24 * 60;

pub fn large(number: usize) -> Value {
    json!({"payload": format!("{number:05}{}", "x".repeat(50_000))})
}

/// Publishes 60 records of 50 KB, and gives how many were accepted. The rest must be refused as full.
fn overfill(api: &Api, holder: &str) -> usize {
    let answers = Vec::from_iter((0..60).map(|it| api.publish("s", large(it))));
    let accepted = answers.iter().take_while(|it| it.status == 201).count();
    answers[accepted..].iter().for_each(|it| assert_has(&it.fails(507, "stream_full"), &[holder]));
    assert!((15..=21).contains(&accepted), "{accepted}");
    accepted
}

pub fn drain(queue: &Queue) -> usize {
    std::iter::repeat_with(|| queue.settle("ack", &queue.receive(1000)) as usize)
        .take_while(|it| *it > 0)
        .sum()
}

fn records(api: &Api) -> Value {
    api.get("s").is(200)["records"].take()
}

#[test]
fn age_takes_no_record_that_is_waiting_delayed_or_to_be_retried() {
    let mut broker = Broker::with_stream(json!({}));
    let mut queue = broker.subscribe("s", "q", json!({}));
    broker.fill("s", 0, ["done", "nacked"]);
    let given = queue.receive(2);
    queue.settle("ack", &given[0]);
    queue
        .post("nack", json!({"delivery_ids": [given[1]["delivery_id"]], "delay_ms": 3_600_000}))
        .is(200);
    broker.publish_all(
        "s",
        [json!({"payload": "waiting"}), json!({"payload": "delayed", "delay_ms": 60_000})],
    );
    broker.call("PATCH", "s", json!({"retention": {"max_age_ms": 1000}})).is(200);
    broker.stop();
    broker.set_clock_minutes(DAY_MINUTES);
    broker.launch();
    queue.reconnect();
    broker.await_retention();
    assert_eq!(records(&broker), 3);
    assert_eq!(broker.get("s").is(200)["holders"][0]["component"], "subscription:s/q");
    let given = queue.receive(9);
    assert_eq!(
        (payloads_of(&given), queue.counts(["lost"])),
        (json!(["nacked", "delayed", "waiting"]), [0])
    );
    queue.settle("ack", &given);
    eventually("they have gone by their age", || records(&broker) == 0);
}

#[test]
fn size_refuses_publishers_rather_than_drop_work_and_health_warns_before() {
    let broker = Broker::with_stream(json!({"retention": {"max_bytes": MIB}}));
    let queue = broker.subscribe("s", "q", json!({}));
    (0..12).for_each(|it| drop(broker.publish("s", large(it)).is(201)));
    eventually("health warns", || broker.health()["status"] == "degraded");
    assert_has(&broker.problems(), &["records_held", "subscription:s/q holds 57%"]);
    assert_has(&broker.get("/metrics").text, &["holder=\"subscription:s/q\"} 0.57"]);
    assert_eq!(drain(&queue), 12);

    let accepted = overfill(&broker, "subscription:s/q");
    broker.await_retention();
    assert_eq!((drain(&queue), queue.counts(["lost"])), (accepted, [0]));
    broker.publish("s", large(0)).is(201);
    eventually("health is ok", || broker.health()["status"] == "ok");
}

#[test]
fn routers_proxies_and_bindings_hold_their_records_too() {
    let target = Broker::with(&["--site", "b"]);
    for (path, holder, settings, counted) in [
        ("routers/f", "router:f", json!({"source": "s", "unmatched": "to"}), "routed_records"),
        (
            "proxies/f",
            "proxy:f",
            json!({"request_stream": "s", "service_stream": "to", "reply_stream": "replies"}),
            "forwarded",
        ),
        (
            "replication/bindings/f",
            "replication:f",
            json!({"stream": "s", "target_site": "b", "target_url": target.url}),
            "shipped_records",
        ),
    ] {
        let broker = Broker::with_streams(&["to", "replies"]);
        broker.create("s", json!({"retention": {"max_bytes": MIB, "max_age_ms": 1}}));
        broker.define(path, settings);
        broker.steer("pause", holder);
        let accepted = overfill(&broker, holder);
        broker.await_retention();
        broker.steer("resume", holder);
        broker.until(path, counted, accepted);
    }
}

#[test]
fn a_subscription_can_opt_out_and_a_group_on_a_log_is_told_of_the_gap() {
    let broker = Broker::with_stream(json!({"retention": {"max_bytes": MIB}}));
    let queue = broker.subscribe("s", "q", json!({"holds_records": false}));
    broker.call("PUT", "s/groups/g", "").is(201);
    (0..60).for_each(|it| drop(broker.publish("s", large(it)).is(201)));
    eventually("the oldest are gone", || records(&broker) == 20);
    let polled = broker.post("s/groups/g/poll", json!({"consumer_id": "c"})).is(200);
    assert_eq!(
        [&polled["partitions"][0]["skipped_records"], &broker.get("s/groups/g").is(200)["lost"]],
        [40, 40]
    );
    assert_eq!((drain(&queue), queue.counts(["lost"])), (20, [40]));
}

#[test]
fn a_size_limit_that_nobody_set_refuses() {
    let broker = Broker::start();
    assert_eq!(
        broker.create("s", json!({"retention": {"max_age_ms": 60_000}}))["when_full"],
        "reject"
    );
    broker.create_all(&["raised"]);
    let raised = broker.call("PATCH", "raised", json!({"retention": {"max_bytes": 20_000 * MIB}}));
    assert_eq!(raised.is(200)["when_full"], "reject");
    let given = broker.call("PATCH", "s", json!({"retention": {"max_bytes": MIB}})).is(200);
    assert_eq!(given["when_full"], "drop_oldest");
    broker.call("PATCH", "s", json!({"when_full": "reject"})).is(200);
    (0..18).for_each(|it| drop(broker.publish("s", large(it)).is(201)));
    eventually("health warns", || broker.problems().contains("stream_filling"));
}

#[test]
fn a_job_is_delayed_beyond_the_age_limit_even_if_its_subscription_comes_later() {
    let broker = Broker::with_stream(json!({}));
    broker.publish("s", json!({"payload": "later", "delay_ms": 30 * DAY_MINUTES * 60_000})).is(201);
    broker.fill("s", 0, ["stale"]);
    broker.set_clock_minutes(29 * DAY_MINUTES);
    eventually("the other is gone", || records(&broker) == 1);
    let queue = broker.subscribe("s", "q", json!({}));
    assert_eq!((queue.receive(9), queue.counts(["delayed"])), (json!([]), [1]));
    broker.set_clock_minutes(31 * DAY_MINUTES);
    assert_eq!(payloads_of(&queue.wait()), json!(["later"]));
}

#[test]
fn one_delayed_job_holds_only_itself() {
    for cleanup in ["acked", "delete"] {
        let mut broker =
            Broker::with_stream(json!({"cleanup": cleanup, "retention": {"max_bytes": 2 * MIB}}));
        let mut queue = broker.subscribe("s", "q", json!({}));
        broker
            .publish("s", json!({"payload": "tomorrow", "delay_ms": DAY_MINUTES * 60_000}))
            .is(201);
        for _ in 0..30 {
            broker.fill("s", 0, ["x".repeat(500_000)]);
            assert_eq!(drain(&queue), 1);
        }
        assert!(broker.get("s").is(200)["stored_bytes"].as_u64().unwrap() <= 2 * MIB + 600_000);
        broker.set_clock_minutes(DAY_MINUTES + 1);
        broker.crash_and_restart();
        queue.reconnect();
        assert_eq!(
            (payloads_of(&queue.wait()), queue.counts(["lost"])),
            (json!(["tomorrow"]), [0])
        );
    }
}

#[test]
fn a_replay_holds_only_its_range_and_empties_no_stream() {
    let broker =
        Broker::with_stream(json!({"cleanup": "acked", "retention": {"max_bytes": 2 * MIB}}));
    broker.create_all(&["copies"]);
    broker.fill("s", 0, ["a", "held", "c"]);
    broker.post("s/quarantine", json!({"offset": 1})).is(201);
    broker.post("/v1/replays", json!({"stream": "s", "to_stream": "copies", "id": "r"})).is(201);
    broker.until("streams/copies", "records", 2);
    broker.await_retention();
    let queue = broker.subscribe("s", "q", json!({}));
    assert_eq!(drain(&queue), 2);
    for _ in 0..8 {
        broker.fill("s", 0, ["x".repeat(500_000)]);
        assert_eq!(drain(&queue), 1);
    }
}

#[test]
fn an_archive_that_is_away_keeps_no_acked_record_behind_a_held_one() {
    let home = tempfile::tempdir().unwrap();
    let archive = home.path().join("archive");
    let broker = Broker::with(&["--archive", archive.to_str().unwrap()]);
    let tiering = json!({"max_age_ms": 0});
    broker.create(
        "s",
        json!({"cleanup": "acked", "retention": {"max_bytes": 2 * MIB}, "tiering": tiering}),
    );
    let queue = broker.subscribe("s", "q", json!({"lease_ms": 3_600_000}));
    broker.fill("s", 0, ["stuck".to_owned(), "x".repeat(300_000)]);
    let given = queue.receive(2);
    eventually("they are archived", || broker.metric("mq_archived_bytes") > 300_000);
    std::fs::rename(&archive, home.path().join("away")).unwrap();
    assert_eq!(queue.settle("ack", &json!([given[1]])), 1);
    for _ in 0..8 {
        broker.fill("s", 0, ["x".repeat(500_000)]);
        assert_eq!(drain(&queue), 1);
    }
}

#[test]
fn a_group_holds_an_acked_streams_records_from_its_creation() {
    let broker = Broker::with_stream(json!({"cleanup": "acked", "partitions": 2}));
    broker.cli(&["group", "create", "s", "g"]).text();
    let queue = broker.subscribe("s", "q", json!({}));
    (0..2).for_each(|partition| broker.fill("s", partition, 0..5));
    assert_eq!(drain(&queue), 10);
    broker.await_retention();
    assert_eq!(broker.get("s/groups/g").is(200)["lag"], 10);
    assert_eq!(
        broker.post("s/groups/g/poll", json!({"consumer_id": "c"})).is(200)["records"]
            .as_array()
            .unwrap()
            .len(),
        10
    );
    broker.call("DELETE", "s/groups/g", "").is(204);
    eventually("they are gone", || records(&broker) == 0);
}

#[test]
fn a_record_whose_ttl_ends_is_a_dead_letter_unless_that_is_turned_off() {
    let broker = Broker::with_stream(json!({"cleanup": "acked"}));
    let [kept, ordered, counted] = [
        ("kept", json!({})),
        ("ordered", json!({"ordered_by_key": true})),
        ("counted", json!({"dead_letter_expired": false})),
    ]
    .map(|(name, settings)| broker.subscribe("s", name, settings));
    broker.publish_all(
        "s",
        [
            json!({"payload": "first"}),
            json!({"payload": "stale", "key": "k", "ttl_ms": 60_000}),
            json!({"payload": "last", "key": "k"}),
        ],
    );
    broker.set_clock_minutes(2);
    for queue in [&kept, &ordered] {
        let letters = queue.dead_letters();
        assert_eq!(
            (payloads_of(&letters), column(&letters, "reason")),
            (json!(["stale"]), json!(["expired"]))
        );
    }
    for queue in [&kept, &ordered, &counted] {
        let given = queue.receive(9);
        assert_eq!(
            (payloads_of(&given), queue.counts(["expired"])),
            (json!(["first", "last"]), [1])
        );
        queue.settle("ack", &given);
    }
    assert_eq!(counted.dead_letters(), json!([]));
    kept.post("dead-letters/redrive", json!({})).is(200);
    assert_eq!(payloads_of(&kept.wait()), json!(["stale"]));
}

#[test]
fn health_warns_of_dead_letters_before_their_age_drops_them() {
    let broker = Broker::with_stream(json!({}));
    let queue = broker.subscribe("s", "q", json!({}));
    broker.fill("s", 0, ["bad"]);
    queue.settle("reject", &queue.receive(1));
    assert_eq!(broker.problems(), "[]");
    broker.set_clock_minutes(8 * DAY_MINUTES);
    eventually("health warns", || broker.problems().contains("dead_letters_near_limit"));
    assert_has(&broker.problems(), &["'q'", "57% of dead_letter_retention.max_age_ms"]);
    assert_has(&broker.get("/metrics").text, &["limit=\"max_age_ms\"} 0.57"]);
    for (verb, cause) in [("update", "1 dead letter"), ("create", "exists already")] {
        let shorter = ["sub", verb, "s", "q", "--dead-letter-max-age", "1s"];
        assert_has(&broker.cli(&shorter).failure(1), &[cause]);
    }
    assert_eq!(payloads_of(&queue.dead_letters()), json!(["bad"]));
}

#[test]
fn a_plain_poll_gets_again_what_it_has_not_committed() {
    let broker = Broker::with_stream(json!({}));
    broker.fill("s", 0, 0..4);
    let poll = |mut more: Value| {
        (more["consumer_id"], more["max_records"]) = ("c".into(), 2.into());
        broker.post("s/groups/g/poll", more).is(200)
    };
    let (lost, again) = (poll(json!({})), poll(json!({})));
    assert_eq!(
        [lost, again.clone()].map(|it| column(&it["records"], "payload")),
        [json!([0, 1]), json!([0, 1])]
    );
    assert_eq!(
        column(&poll(json!({"after_poll": again["poll_id"]}))["records"], "payload"),
        json!([2, 3])
    );
    let commit = json!({"consumer_id": "c", "generation": again["generation"], "next_offset": 3});
    broker.post("s/groups/g/commit", commit).is(200);
    assert_eq!(column(&poll(json!({}))["records"], "payload"), json!([3]));
}

#[test]
fn a_protected_stream_that_has_records_refuses_to_keep_less() {
    let broker = Broker::with_stream(json!({"protected": true}));
    broker.call("PATCH", "s", json!({"retention": {"max_age_ms": 600_000}})).is(200);
    broker.fill("s", 0, [1]);
    for less in [
        json!({"retention": {"max_age_ms": 1}}),
        json!({"retention": {"max_bytes": 1}}),
        json!({"cleanup": "acked"}),
    ] {
        broker.call("PATCH", "s", less).fails(409, "stream_protected");
    }
    assert_has(
        &broker.cli(&["stream", "update", "s", "--max-age", "1s", "--yes"]).failure(1),
        &["protected"],
    );
    broker.call("PATCH", "s", json!({"retention": {"max_age_ms": 900_000}})).is(200);
    broker.post("s/quarantine", json!({"offset": 0})).is(201);
    broker.post("s/quarantine/0:0/discard", "").fails(409, "stream_protected");
}
