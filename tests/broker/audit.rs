//! The audit log.

use mq_harness::{Broker, assert_has, column, eventually, files_in, flip_bit};
use serde_json::{Value, json};

fn pick<const N: usize>(events: &[Value], fields: [&str; N]) -> Value {
    events.iter().map(|event| json!(fields.map(|field| &event[field]).as_slice())).collect()
}

fn sum(events: &[Value], action: &str, field: &str) -> u64 {
    events
        .iter()
        .filter(|event| event["action"] == action)
        .map(|event| event[field].as_u64().unwrap())
        .sum()
}

#[test]
fn every_change_is_stored_with_who_what_and_why_before_it_is_answered() {
    let mut broker = Broker::with_keys(&[]);
    let ops = broker.principal("a", "ops", &["admin:*"]).with_header("x-reason", "ticket \"7\"");
    let start = broker.audit("").len();
    ops.create("s", json!({"partitions": 2}));
    ops.call("PUT", "s", "").is(200);
    ops.call("PATCH", "s", json!({"retention": {"max_bytes": 9999}})).is(200);
    ops.post("s/groups/g/seek", json!({"to": "end"})).is(200);
    let queue = ops.subscribe("s", "q", json!({}));
    for (verb, body) in [
        ("seek", json!({"to": "end"})),
        ("dead-letters/redrive", json!({})),
        ("dead-letters/discard", json!({})),
    ] {
        queue.post(verb, body).is(200);
    }
    ops.call("PUT", "/v1/routers/r", json!({"source": "s", "unmatched": "t"})).is(201);
    for path in ["/v1/routers/r", "s/subscriptions/q", "s/groups/g", "s"] {
        ops.call("DELETE", path, "").is(204);
    }
    broker.crash_and_restart();
    let events = broker.audit("");
    assert_eq!(
        pick(&events[..start], ["action", "principal", "tenant"]),
        json!([
            ["tenant.put", "mq.admin", "a"],
            ["principal.put", "mq.admin", "a"],
            ["key.create", "mq.admin", "a"]
        ])
    );
    let expected = [
        "stream.create stream:s",
        "stream.update stream:s",
        "group.put group:s/g",
        "group.seek group:s/g",
        "subscription.put subscription:s/q",
        "subscription.seek subscription:s/q",
        "dead_letter.redrive subscription:s/q",
        "dead_letter.discard subscription:s/q",
        "router.put router:r",
        "router.delete router:r",
        "subscription.delete subscription:s/q",
        "group.delete group:s/g",
        "stream.delete stream:s",
    ];
    assert_eq!(
        pick(&events[start..], ["action", "target"]),
        expected.iter().map(|it| it.split(' ').collect::<Value>()).collect::<Value>()
    );
    assert_eq!(
        pick(
            &events[start + 1..][..1],
            ["principal", "tenant", "route", "outcome", "reason", "detail"]
        )[0],
        json!(["ops", "a", "PATCH /v1/streams/{stream}", "ok", "ticket \"7\"", {"retention": {"max_bytes": 9999}}])
    );
}

#[test]
fn a_change_that_a_crash_leaves_unanswered_still_has_its_event() {
    let mut broker = Broker::start();
    broker.inject("crash-after-catalog-commit", "");
    assert!(broker.try_send(broker.request("PUT", "s")).is_err());
    broker.wait();
    broker.launch();
    assert_eq!(
        pick(&broker.audit(""), ["action", "principal"]),
        json!([["stream.create", "mq.local"]])
    );
}

#[test]
fn traffic_and_refusals_are_counted_and_empty_reads_are_not() {
    let mut broker = Broker::with_keys(&[]);
    broker.create("s", json!({}));
    let (app, queue) =
        (broker.principal("default", "app", &["publish:s"]), broker.subscribe("s", "q", json!({})));
    queue.receive(1);
    broker.get("s/records").is(200);
    assert!(broker.audit("log=traffic").is_empty());
    for _ in 0..50 {
        app.publish("s", json!({"payload": "12345"})).is(201);
        app.get("s/records").fails(403, "forbidden");
    }
    queue.settle("ack", &queue.receive(20));
    broker.anonymous().get("s").fails(401, "unauthenticated");
    broker.set_quotas("principals/app", json!({"stored_bytes": 1}));
    app.publish("s", json!({"payload": 1})).fails(429, "quota_exceeded");
    broker.stop();
    broker.launch();
    let (traffic, refusals) = (broker.audit("log=traffic"), broker.audit("log=refusals"));
    assert!(traffic.len() + refusals.len() < 50);
    assert_eq!(
        ["requests", "records", "bytes"].map(|field| sum(&traffic, "records.publish", field)),
        [50, 50, 250]
    );
    assert_eq!(
        ["delivery.receive", "delivery.ack"].map(|action| sum(&traffic, action, "records")),
        [20, 20]
    );
    assert_eq!(sum(&refusals, "records.read", "requests"), 50);
    let kinds = pick(&refusals, ["principal", "outcome", "code"]);
    for kind in [
        json!(["app", "denied", "forbidden"]),
        json!([null, "denied", "unauthenticated"]),
        json!(["app", "quota_exceeded", "stored_bytes"]),
    ] {
        assert!(kinds.as_array().unwrap().contains(&kind), "{kind} is not in {kinds}");
    }
}

#[test]
fn a_flood_of_refusals_pushes_out_no_change_and_pages_join_up() {
    let broker = Broker::with_keys(&["--audit-max-bytes", "64KiB"]);
    let stranger = broker.anonymous();
    for round in 0..3 {
        broker.create(&format!("s{round}"), json!({}));
        broker.fill(&format!("s{round}"), 0, [1]);
        (0..400).for_each(|number| {
            drop(stranger.get(&format!("s{round}-{number}")).fails(401, "unauthenticated"))
        });
    }
    let chains =
        || broker.get("/v1/audit/events?max_records=1&log=refusals").is(200)["chains"][0].take();
    eventually("the oldest refusals are gone", || {
        chains()["next_sequence"].as_u64().unwrap() - chains()["first_sequence"].as_u64().unwrap()
            < 200
    });
    assert_eq!(
        pick(&broker.audit("log=changes"), ["target"]),
        json!([["stream:s0"], ["stream:s1"], ["stream:s2"]])
    );
    let (mut paged, mut next) = (Vec::new(), broker.audit("")[0]["offset"].take());
    loop {
        let mut page =
            broker.get(&format!("/v1/audit/events?max_records=7&start_offset={next}")).is(200);
        paged.append(page["events"].as_array_mut().unwrap());
        next = page["next_offset"].take();
        if page["end_of_log"] == true {
            break;
        }
    }
    // Retention may have gone on meanwhile.
    let whole = broker.audit("");
    let oldest = whole.iter().find(|event| event["log"] == "refusals").unwrap()["offset"].as_u64();
    paged.retain(|event| event["log"] != "refusals" || event["offset"].as_u64() >= oldest);
    assert_eq!(paged, whole);
    assert!(paged.is_sorted_by_key(|event| event["offset"].as_u64()));
    let second = &whole[1]["offset"];
    assert_eq!(broker.audit(&format!("max_records=2&start_offset={second}")).len(), 2);
    assert_has(&broker.cli(&["audit", "verify"]).text(), &["intact"]);
}

#[test]
fn verify_finds_an_event_that_was_changed_removed_moved_or_cut_off() {
    let broker = Broker::start();
    (0..5).for_each(|number| broker.grant(["a", "b"][number % 2], &format!("p{number}"), &[]));
    let head =
        broker.cli(&["audit", "verify", "--json"]).json()["chains"]["changes"]["last_hash"].take();
    assert_has(&broker.cli(&["audit", "verify", "--tenant", "a"]).text(), &["one tenant's"]);
    assert_has(
        &broker.cli(&["audit", "events", "--tenant", "b"]).text(),
        &["principal:p1", "mq.local in b"],
    );
    let export = broker.cli(&["audit", "export"]).text();
    let lines: Vec<_> = export.lines().collect();
    let verify = |text: String| {
        broker.cli(&[
            "audit",
            "verify",
            "--file",
            &broker.write("export", text),
            "--expect",
            head.as_str().unwrap(),
        ])
    };
    verify(lines.join("\r\n")).text();
    let elsewhere = Broker::start();
    elsewhere.create("forged", json!({}));
    let forged = elsewhere.get("/v1/audit/export").text;
    for (text, part) in [
        (export.replace("p2", "p9"), "does not match its hash"),
        ([&lines[..3], &lines[4..]].concat().join("\n"), "missing"),
        ([&lines[1..], &lines[..1]].concat().join("\n"), "out of order"),
        (forged + &lines[1..].join("\n"), "does not follow"),
        (lines[..9].join("\n"), "cut or rewritten"),
    ] {
        assert_has(&verify(text).failure(1), &[part]);
    }
}

#[test]
fn damage_is_an_error_that_says_where_to_go_on() {
    let mut broker = Broker::start();
    ["before", "damaged", "after"].iter().for_each(|name| drop(broker.create(name, json!({}))));
    broker.stop();
    let segment = files_in(&broker.data_dir.join("shards/0"), ".seg").remove(0);
    flip_bit(&segment, |bytes| bytes.windows(7).position(|it| it == b"damaged").unwrap());
    broker.launch();
    let page = broker.get("/v1/audit/events").is(200);
    assert_eq!(
        (column(&page["events"], "target"), &page["end_of_log"]),
        (json!(["stream:before"]), &json!(false))
    );
    for route in ["events", "export"] {
        assert_has(
            &broker
                .get(&format!("/v1/audit/{route}?start_offset=1"))
                .fails(500, "audit_storage_error"),
            &["start_offset=2"],
        );
    }
    assert_eq!(pick(&broker.audit("start_offset=2"), ["target"]), json!([["stream:after"]]));
    assert_has(&broker.cli(&["audit", "verify"]).failure(1), &["damaged"]);
}

#[test]
fn the_sink_and_the_ledger_lose_no_count_when_they_crash() {
    let broker = Broker::with_stream(json!({}));
    broker.set_quotas("tenants/default", json!({"stored_bytes": 100}));
    broker.publish("s", json!({"payload": 1})).is(201);
    ["panic/audit", "panic/ledger"].iter().for_each(|fault| drop(broker.inject(fault, "")));
    eventually("both are back", || broker.actor_restarts() == 2);
    broker.publish("s", json!({"payload": 1})).fails(429, "quota_exceeded");
    eventually("it is stored", || {
        sum(&broker.audit("log=traffic"), "records.publish", "records") == 1
    });
}
