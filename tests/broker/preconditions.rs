//! No write overwrites what its author has not seen, and none removes more than was previewed.

use mq_harness::{Api, Broker, Cluster, assert_has, column, eventually};
use serde_json::{Value, json};

const FAILED: &str = "precondition_failed";

fn etag(api: &Api, path: &str) -> String {
    let answer = api.get(path);
    let header = answer.headers["etag"].to_str().unwrap().to_owned();
    assert_eq!(answer.is(200)["etag"], header, "{path}");
    header
}

fn fill(api: &Api, count: usize) {
    api.publish_all("s", (0..count).map(|it| json!({"payload": it})));
}

#[test]
fn every_definition_honours_both_headers_across_a_crash() {
    let (mut broker, mqtt) =
        (Broker::with(&["--mqtt-allow", "127.0.0.1"]), mq_harness::Mqtt::start());
    broker.create_all(&["s", "t", "u"]);
    let binding = json!({"stream": "s", "target_site": "b", "target_url": broker.url});
    for (path, settings) in [
        ("streams/new", json!({})),
        ("streams/s/groups/g", json!({})),
        ("streams/s/subscriptions/q", json!({})),
        ("routers/r", json!({"source": "s", "unmatched": "t"})),
        ("taps/t", json!({"stream": "s", "to_stream": "t"})),
        ("detours/d", json!({"stream": "s", "steps": [{"log": {}}]})),
        ("proxies/p", json!({"request_stream": "t", "service_stream": "u"})),
        ("probes/p", json!({"stream": "u"})),
        ("schedules/t", json!({"stream": "u", "cron": "@yearly"})),
        ("bridges/b", mqtt.bridge(json!({"from_stream": "u"}))),
        ("replication/bindings/b", binding),
        ("tenants/acme", json!({})),
        ("principals/p", json!({})),
    ] {
        let (path, update) =
            (format!("/v1/{path}"), if path == "streams/new" { "PATCH" } else { "PUT" });
        let call = |api: &Api, method, name, value: &str| {
            api.with_header(name, value).call(method, &path, &settings)
        };
        let names = |api: &Api| column(&api.show("streams")["streams"], "name");
        let streams = names(&broker);
        assert_has(&call(&broker, "PUT", "if-match", "*").fails(412, FAILED), &["does not exist"]);
        assert_eq!(names(&broker), streams, "a refusal leaves no stream behind");
        call(&broker, "PUT", "if-none-match", "*").is(201);
        let first = etag(&broker, &path);
        assert_has(
            &call(&broker, "PUT", "if-none-match", "*").fails(412, FAILED),
            &["exists already"],
        );
        broker.crash_and_restart();
        let second =
            call(&broker, update, "if-match", &format!("\"0\", {first}")).is(200)["etag"].take();
        assert_eq!(second, etag(&broker, &path));
        for (method, stale) in [(update, &*first), (update, "nonsense")] {
            assert_has(
                &call(&broker, method, "if-match", stale).fails(412, FAILED),
                &["has been changed"],
            );
        }
        broker.with_header("if-match", &first).call("DELETE", &path, "").fails(412, FAILED);
        broker.with_header("if-match", second.as_str().unwrap()).call("DELETE", &path, "").is(204);
    }
}

#[test]
fn of_writers_on_three_nodes_with_one_etag_exactly_one_wins() {
    let cluster = Cluster::start(3, &[]);
    cluster[0].create("s", json!({}));
    let seen = etag(&cluster[0], "/v1/streams/s");
    let mut statuses = std::thread::scope(|scope| {
        let write = |number: usize| {
            let api = cluster[number % 3].with_header("if-match", &seen);
            scope.spawn(move || api.call("PATCH", "s", json!({"dedup_window_ms": number})).status)
        };
        Vec::from_iter((0..6).map(write))
            .into_iter()
            .map(|it| it.join().unwrap())
            .collect::<Vec<_>>()
    });
    statuses.sort_unstable();
    assert_eq!(statuses, [200, 412, 412, 412, 412, 412]);
}

#[test]
fn create_on_the_command_line_changes_nothing_that_exists() {
    let broker = Broker::with_streams(&["s"]);
    let create = |grant| broker.cli(&["principal", "create", "p", "--grant", grant]);
    create("publish:s").text();
    create("publish:s").text();
    assert_has(&create("admin").failure(1), &["exists already"]);
    assert_eq!(broker.show("principals/p")["grants"][0]["action"], "publish");
    broker
        .cli(&["detour", "create", "d", "--stream", "s", "--log", "--on-failure", "quarantine"])
        .text();
    broker
        .cli(&["detour", "create", "d", "--stream", "s", "--log", "--on-failure", "pass"])
        .failure(1);
    assert_eq!(broker.show("detours/d")["on_failure"], "quarantine");
}

#[test]
fn a_purge_of_any_kind_takes_only_what_its_dry_run_saw() {
    for (target, path, field) in [
        ("stream:s", "streams/s", "records"),
        ("subscription:s/q", "streams/s/subscriptions/q", "ready"),
        ("dead-letters:s/q", "streams/s/subscriptions/q", "dead_letters"),
    ] {
        let broker = Broker::with_stream(json!({"partitions": 2}));
        let queue = broker.subscribe("s", "q", json!({}));
        let add = |count: usize, total: usize| {
            fill(&broker, count);
            (field == "dead_letters").then(|| queue.settle("reject", &queue.receive(count)));
            broker.until(path, field, total);
        };
        add(5, 5);
        let plan = broker.command_with("purge", target, json!({"dry_run": true})).is(200);
        add(40, 45);
        let purge = |ends: &Value| {
            let request = json!({"confirm": target, "reason": "r", "max_records": plan["records"], "end_offsets": ends});
            broker.command_with("purge", target, request)
        };
        purge(&Value::Null).fails(412, FAILED);
        assert_eq!(purge(&plan["end_offsets"]).is(200)["records"], 5);
        assert_eq!(broker.show(path)[field], 40, "{target}");
    }
}

#[test]
fn a_redrive_and_a_smaller_limit_are_bounded_by_their_previews() {
    let broker = Broker::with_stream(json!({}));
    let queue = broker.subscribe("s", "q", json!({"holds_records": false}));
    let mut lists = Vec::new();
    for total in [2, 4] {
        fill(&broker, 2);
        queue.settle("reject", &queue.receive(2));
        eventually("they are dead letters", || queue.counts(["dead_letters"]) == [total]);
        lists.push(queue.get("dead-letters"));
    }
    let request = json!({"end_offsets": lists[0]["end_offsets"]});
    assert_eq!(queue.post("dead-letters/redrive", request).is(200)["redriven"], 2);
    broker.set_clock_minutes(10);
    let shorten = |most| {
        broker.call(
            "PATCH",
            &format!("s?max_removed_records={most}"),
            json!({"retention": {"max_age_ms": 60_000}}),
        )
    };
    eventually("the clock has moved", || {
        broker.show("streams/s/retention/dry-run?max_age_ms=60000")["removed_records"] == 4
    });
    shorten(3).fails(412, FAILED);
    assert_eq!(broker.show("streams/s")["records"], 4);
    shorten(4).is(200);
}

#[test]
fn create_does_not_take_another_step_rule_or_grant_for_the_one_that_exists() {
    let broker = Broker::with_streams(&["s", "t"]);
    let steps = json!([{"validate": {"schema": {}}}]);
    broker.define("detours/d", json!({"stream": "s", "steps": steps}));
    let run = |line: &str| broker.cli(&Vec::from_iter(line.split(' ')));
    for line in [
        "router create r --source s --rule type=a:t",
        "router create all --source s --rule all:t",
        "sub create s q --type a --key k",
        "principal create p --grant observe:*/*",
    ] {
        (0..2).for_each(|_| drop(run(line).text()));
    }
    for line in [
        "detour create d --stream s --log",
        "router create r --source s --rule all:t",
        "sub create s q --type a",
        "principal create p --grant observe:*",
    ] {
        assert_has(&run(line).failure(1), &["exists already"]);
    }
}

#[test]
fn the_purge_of_a_backlog_counts_what_waits_in_quarantine() {
    let broker = Broker::with_stream(json!({}));
    let queue = broker.subscribe("s", "q", json!({}));
    fill(&broker, 2);
    broker.post("s/quarantine", json!({"offset": 0, "reason": "odd"}));
    queue.receive(1);
    let request = json!({"confirm": "subscription:s/q", "reason": "r"});
    assert_eq!(broker.command_with("purge", "subscription:s/q", request).is(200)["records"], 2);
}
