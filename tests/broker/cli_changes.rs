//! The command line asks before a change removes records, and `update` creates nothing.

use mq_harness::{Broker, assert_has, eventually};
use serde_json::json;

/// `line` has no argument with a space in it.
#[track_caller]
fn assert_asks(broker: &Broker, line: &str, parts: &[&str]) {
    let before = broker.cli_line("definitions export").text();
    assert_has(&broker.cli_line(line).failure(1), &[parts, &["--yes"]].concat());
    assert_eq!(broker.cli_line("definitions export").text(), before);
}

#[test]
fn a_shorter_age_asks_even_for_records_that_have_not_quite_reached_it() {
    let broker = Broker::with_stream(json!({}));
    broker.cli_line("stream update s --max-age 1s").text();
    broker.cli_line("stream update s --max-age 7d").text();
    broker.fill("s", 0, 0..5);
    broker.post("s/groups/g/commit", json!({"next_offset": 2})).is(200);
    assert_asks(
        &broker,
        "stream update s --max-age 30s",
        &["5 records", "group:s/g has not read 3"],
    );
    broker.cli_line("stream update s --max-age 2d --partitions 2").text();

    // The records are now just too old, though within the slack that retention allows itself.
    broker.set_clock_minutes(24 * 60 + 1);
    assert_asks(&broker, "stream update s --max-age 1d", &["5 records"]);
    assert_has(&broker.cli_line("stream update s --max-age 0s").failure(1), &["max_age_ms"]);
    broker.cli_line("stream update s --max-age 1s --yes").text();
    broker.until("streams/s", "records", 0);
}

#[test]
fn a_size_limit_asks_only_if_it_drops_records() {
    let broker = Broker::with_stream(json!({"when_full": "drop_oldest"}));
    (0..10).for_each(|_| broker.fill("s", 0, ["x".repeat(1000)]));
    broker.cli_line("stream update s --max-bytes 1MiB").text();
    assert_asks(&broker, "stream update s --max-bytes 2500", &["8 records"]);
    broker.cli_line("stream update s --max-bytes 2500 --when-full reject").text();
    assert_asks(&broker, "stream update s --when-full drop_oldest", &["8 records"]);
    assert_eq!(broker.get("s").is(200)["records"], 10);
}

#[test]
fn another_cleanup_asks_if_it_may_remove_records() {
    let broker = Broker::with_stream(json!({}));
    broker.cli_line("stream update s --cleanup compact").text();
    broker.cli_line("stream update s --cleanup delete").text();
    broker.publish_all("s", (0..5).map(|it| json!({"payload": it, "key": "k"})));
    assert_asks(&broker, "stream update s --cleanup compact", &["5 records", "last of their key"]);
    let queue = broker.subscribe("s", "q", json!({}));
    broker.cli_line("stream update s --cleanup acked").text();
    broker.cli_line("stream update s --cleanup delete").text();
    queue.settle("ack", &queue.receive(3));
    assert_asks(&broker, "stream update s --cleanup acked", &["3 records"]);
}

#[test]
fn a_plan_names_the_records_that_would_go_and_apply_asks() {
    let broker = Broker::with_streams(&["s", "empty", "full", "jobs"]);
    broker.fill("s", 0, 0..5);
    broker.fill("full", 0, 0..2);
    broker.call("PATCH", "jobs", json!({"cleanup": "acked"})).is(200);
    broker.fill("jobs", 0, 0..4);
    let queue = broker.subscribe("jobs", "q", json!({}));
    queue.settle("reject", &queue.receive(1));
    eventually("it is a dead letter", || queue.counts(["dead_letters"]) == [1]);
    let file = |age: &str| {
        let streams = json!([{"name": "s", "retention": {"max_age_ms": age}}, {"name": "jobs"}]);
        broker.write("file", json!({"streams": streams}).to_string())
    };
    broker.cli_line(&format!("definitions apply {}", file("1d"))).text();
    assert_asks(
        &broker,
        &format!("definitions apply --prune {}", file("1d")),
        &[
            "stream full\n    ! removes 2 records\n- delete stream empty\nApplying",
            "jobs/q\n    ! removes 1 dead letter\n    ! removes up to 3 records",
        ],
    );

    let short = file("1s");
    assert_has(
        &broker.cli_line(&format!("definitions plan {short}")).text(),
        &["! removes 5 records"],
    );
    let plan = broker.cli_line(&format!("definitions plan --json {short}")).json();
    assert_eq!(plan["changes"][0]["removes"][0]["records"], 5);
    assert_asks(&broker, &format!("definitions apply {short}"), &["! removes 5 records"]);
    broker.cli_line(&format!("definitions apply --prune --yes {short}")).text();
    broker.until("streams/s", "records", 0);
    broker.get("full").fails(404, "stream_not_found");
}

#[test]
fn update_changes_what_exists_and_refuses_a_mistyped_name() {
    let broker = Broker::with_streams(&["s", "t", "u"]);
    let binding = format!("NAME --stream u --target-site b --target-url {}", broker.url);
    for (kind, rest, code) in [
        ("sub", "s NAME --lease 1m", "subscription"),
        ("group", "s NAME --lease 1m", "group"),
        ("tenant", "NAME --quota streams=5", "tenant"),
        ("principal", "NAME --grant publish:s", "principal"),
        ("router", "NAME --source s --rule all:t", "router"),
        ("tap", "NAME --stream s --to t", "tap"),
        ("detour", "NAME --stream s --log", "detour"),
        ("proxy", "NAME --requests s --service t", "proxy"),
        ("probe", "NAME --stream t", "probe"),
        ("replication", &binding, "binding"),
    ] {
        let run = |verb: &str, name: &str| {
            broker.cli_line(&format!("{kind} {verb} {}", rest.replace("NAME", name)))
        };
        run("create", "right").text();
        run("update", "right").text();
        assert_has(&run("update", "rihgt").failure(1), &["rihgt", &format!("{code}_not_found")]);
    }
    assert!(!broker.cli_line("definitions export").text().contains("rihgt"));
}
