//! What needs attention follows from what happens to records.

use mq_harness::{Api, Broker, Cluster, assert_has, column, eventually};
use serde_json::{Value, json};

/// Each as its severity, kind and target. The machine's own disk is left out.
fn concerns(api: &Api) -> Vec<String> {
    let all = api.show("attention?search=:")["concerns"].take();
    let line = |it: &Value| {
        ["severity", "kind", "target"].map(|field| it[field].as_str().unwrap()).join(" ")
    };
    all.as_array().unwrap().iter().map(line).collect()
}

fn records(count: usize) -> impl Iterator<Item = Value> {
    (0..count).map(|it| json!({"payload": it}))
}

#[test]
fn a_worker_that_nacks_everything_is_failing_until_it_acks_and_after_a_crash() {
    let mut broker = Broker::with(&["--metrics-exposure", "http"]);
    broker.create("s", json!({}));
    let mut queue = broker.subscribe("s", "q", json!({"backoff_ms": [1], "max_deliveries": 99}));
    broker.publish_all("s", records(5));
    assert_eq!(concerns(&broker), [""; 0]);
    queue.settle("nack", &queue.receive(5));
    broker.crash_and_restart();
    queue.reconnect();
    assert_eq!(concerns(&broker), ["critical failing subscription:s/q"]);
    assert_eq!(
        [
            &broker.show("streams/s/subscriptions/q")["state"],
            &broker.show("overview")["links"][0]["state"]
        ],
        ["failing"; 2]
    );
    assert_has(&broker.cli(&["overview"]).text(), &["critical", "failing", "subscription:s/q"]);
    assert_has(
        &broker.get("/metrics").text,
        &[r#"target="subscription:s/q",kind="failing",severity="critical"} 1"#],
    );
    queue.settle("ack", &queue.wait());
    assert_eq!(concerns(&broker), [""; 0]);
}

#[test]
fn a_long_job_has_not_stalled_but_an_idle_consumer_has_and_a_seek_consumes_nothing() {
    let broker = Broker::with_stream(json!({}));
    broker.publish_all("s", records(5));
    broker.subscribe("s", "busy", json!({"lease_ms": 3_600_000})).receive(1);
    let idle = broker.subscribe("s", "idle", json!({}));
    broker.subscribe("s", "picky", json!({"filter": {"key": "none"}}));
    broker.call("PUT", "s/groups/working", json!({"lease_ms": 3_600_000})).is(201);
    broker.post("s/groups/working/poll", json!({"consumer_id": "c"})).is(200);
    broker.post("s/groups/gone/commit", json!({"next_offset": 1})).is(200);
    broker.post("s/groups/gone/seek", json!({"offset": 3})).is(200);
    broker.set_clock_minutes(1);
    let stalled = ["critical stalled subscription:s/idle", "critical stalled group:s/gone"];
    eventually("the idle ones have stalled", || concerns(&broker) == stalled);
    assert_eq!(broker.show("streams/s/groups/gone")["state"], "stalled");
    assert_eq!(broker.show("overview")["links"][1]["passed"], 1);

    broker.post("s/groups/gone/seek", json!({"offset": 3})).is(200);
    idle.post("seek", json!({"to": "start"})).is(200);
    idle.settle("release", &idle.receive(1));
    assert_eq!(concerns(&broker), stalled, "neither a seek nor a release is work");
}

#[test]
fn losses_refusals_and_a_detour_that_lets_nothing_through_are_critical() {
    let broker = Broker::with_streams(&["checked", "purged"]);
    broker.create("short", json!({"retention": {"max_age_ms": 1}}));
    broker.create("full", json!({"retention": {"max_bytes": 2000}, "when_full": "reject"}));
    ["short", "purged"]
        .iter()
        .for_each(|it| _ = broker.call("PUT", &format!("{it}/groups/g"), "").is(201));
    broker.subscribe("short", "q", json!({"holds_records": false}));
    let steps = json!([{"validate": {"schema": {"type": "string"}}}]);
    broker.define(
        "detours/d",
        json!({"stream": "checked", "steps": steps, "on_failure": "quarantine"}),
    );
    broker.steer("enable", "detour:d");
    ["short", "purged", "checked"].iter().for_each(|it| broker.publish_all(it, records(3)));
    broker
        .command_with("purge", "stream:purged", json!({"confirm": "stream:purged", "reason": "r"}))
        .is(200);
    let publish = || broker.publish("full", json!({"payload": "x".repeat(1100)}));
    publish().is(201);
    publish().fails(507, "stream_full");
    let expected = [
        "critical records_lost group:short/g",
        "critical records_lost subscription:short/q",
        "critical quarantined quarantine:checked",
        "critical publishes_refused stream:full",
    ];
    eventually("retention has acted", || concerns(&broker) == expected);
    for line in expected {
        let [_, kind, target] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        let own = broker.show(&format!("attention?target={target}"));
        assert_eq!(column(&own["concerns"], "kind"), json!([kind]), "{target}");
    }
    broker.publish("checked", json!({"payload": "fine"})).is(201);
    assert_eq!(concerns(&broker)[3], "warning quarantined quarantine:checked");
}

#[test]
fn trouble_beyond_the_listed_consumers_comes_first_and_the_list_is_paged() {
    let broker = Broker::with_streams(&["a", "b", "z"]);
    std::thread::scope(|scope| {
        for part in 0..8 {
            let api = broker.afresh();
            scope.spawn(move || {
                (0..130).for_each(|it| {
                    _ = api
                        .call("PUT", &format!("{}/groups/g{part}-{it}", ["a", "b"][part % 2]), "")
                        .is(201)
                })
            });
        }
    });
    let queue = broker.subscribe("z", "last", json!({}));
    broker.publish_all("z", records(3));
    queue.settle("nack", &queue.receive(3));
    (0..25).for_each(|it| _ = broker.steer("pause", &format!("group:a/g0-{it}")));
    let overview = broker.show("overview");
    assert_eq!(
        json!([overview["unlisted_links"], overview["links"][0]["target"]]),
        json!([41, "subscription:z/last"])
    );
    let page = broker.show("attention?search=:&max_records=20&page=20");
    assert_eq!(json!([page["total"], page["next_page"]]), json!([26, null]));
    assert_eq!(column(&page["concerns"], "kind"), json!(vec!["paused"; 6]));
    assert_eq!(column(&broker.show("overview?search=LAS")["links"], "stream"), json!(["z"]));
}

#[test]
fn a_caller_is_told_only_of_its_own_streams() {
    let broker = Broker::with_keys(&[]);
    broker.create_all(&["mine", "secret"]);
    ["stream:mine", "stream:secret"].iter().for_each(|it| _ = broker.steer("pause", it));
    assert_eq!(
        concerns(&broker.principal("default", "p", &["observe:mine"])),
        ["warning paused stream:mine"]
    );
}

#[test]
fn a_write_that_hangs_shows_within_seconds() {
    let broker = Broker::with_stream(json!({}));
    let fault = broker.inject("stall-log-sync", "");
    std::thread::scope(|scope| {
        scope.spawn(|| broker.afresh().publish("s", json!({"payload": 1})).is(201));
        eventually("it is named", || broker.get("/v1/attention").text.contains("disk_stuck"));
        assert_eq!(broker.health()["status"], "degraded");
        std::fs::remove_file(&fault).unwrap();
    });
}

#[test]
fn every_node_knows_what_another_has_refused() {
    let cluster = Cluster::start(3, &[]);
    cluster[0].create("s", json!({}));
    cluster[0].steer("pause", "stream:s");
    cluster[1].publish("s", json!({"payload": 1})).fails(503, "paused");
    assert_eq!(
        concerns(&cluster[2]),
        ["critical publishes_refused stream:s", "warning paused stream:s"]
    );
}
