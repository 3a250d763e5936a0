//! Schedules.

use mq_harness::{Api, Broker, Cluster, assert_has, column, eventually};
use serde_json::{Value, json};

/// The seconds from the first record's time to each one's, over all partitions.
fn fired(api: &Api, stream: &str) -> Vec<u64> {
    let partitions = api.show(&format!("streams/{stream}"))["partitions"].as_u64().unwrap();
    let records = (0..partitions as u32)
        .flat_map(|it| api.read_all(stream, it).0.as_array().unwrap().clone());
    let time = |it: Value| {
        humantime::parse_rfc3339(it["headers"]["mq-scheduled-for"].as_str().unwrap()).unwrap()
    };
    let mut times = Vec::from_iter(records.map(time));
    times.sort();
    times.iter().map(|it| it.duration_since(times[0]).unwrap().as_secs()).collect()
}

#[track_caller]
fn assert_fires_more_and_each_second_once(api: &Api) {
    let before = fired(api, "s").len();
    eventually("it fires again", || fired(api, "s").len() >= before + 2);
    let seconds = fired(api, "s");
    assert_eq!(seconds, Vec::from_iter(0..seconds.len() as u64));
}

fn cli(broker: &Broker, line: &str, more: &[&str]) -> mq_harness::Finished {
    broker.cli(&[&Vec::from_iter(line.split(' ')), more].concat())
}

#[test]
fn each_time_fires_once_through_crashes_growth_and_a_pause_of_its_stream() {
    let mut broker = Broker::with_stream(json!({"dedup_window_ms": 0}));
    let line = "schedule create tick --stream s --missed catch_up --key k --type t --header a=b --priority 3 --ttl 1h --reply-to r --delay 1s --payload";
    cli(&broker, line, &[r#"{"n": 1}"#, "--cron", "* * * * * *"]).text();
    assert_fires_more_and_each_second_once(&broker);
    let record = broker.read_all("s", 0).0[0].take();
    assert_eq!(
        json!([
            record["payload"],
            record["type"],
            record["headers"]["a"],
            record["priority"],
            record["ttl_ms"],
            record["reply_to"],
            record["delay_ms"]
        ]),
        json!([{"n": 1}, "t", "b", 3, 3_600_000, "r", 1000])
    );
    assert_eq!(broker.steps(record["message_id"].as_str().unwrap()), "published");
    broker.crash_and_restart();
    assert_fires_more_and_each_second_once(&broker);

    broker.steer("pause", "stream:s");
    broker.until("schedules/tick", "state", "held");
    assert_eq!(broker.metric("mq_schedule_held"), 1);
    assert_has(&broker.show("attention").to_string(), &["schedule:tick", "paused"]);
    broker.call("PATCH", "s", json!({"partitions": 5})).is(200);
    broker.crash_and_restart();
    broker.steer("resume", "stream:s");
    assert_fires_more_and_each_second_once(&broker);
}

#[test]
fn each_time_fires_once_through_its_leaders_death() {
    let mut cluster = Cluster::start(3, &[]);
    cluster[0].create("s", json!({}));
    cluster.await_leaders();
    cluster[0]
        .define("schedules/tick", json!({"stream": "s", "every_ms": 1000, "missed": "catch_up"}));
    let leader = cluster.leader_of("s");
    assert_fires_more_and_each_second_once(&cluster[leader]);
    cluster[leader].kill();
    let other = &cluster[(leader + 1) % 3];
    eventually("there is a new leader", || {
        other.publish("s", json!({"payload": 0, "test": true})).status == 201
    });
    assert_fires_more_and_each_second_once(other);
}

#[test]
fn after_downtime_it_fires_once_catches_up_or_skips_and_retention_makes_it_forget_nothing() {
    let names = ["once", "catch_up", "skip", "paused"];
    let mut broker = Broker::with_streams(&names);
    for name in names {
        let missed = ["catch_up", "skip"].contains(&name).then_some(name);
        broker.define(
            &format!("schedules/{name}"),
            json!({"stream": name, "every_ms": 3_600_000, "missed": missed}),
        );
    }
    broker.steer("pause", "schedule:paused");
    broker.kill();
    broker.set_clock_minutes(3 * 60 + 30);
    broker.launch();
    broker.until("streams/catch_up", "records", 3);
    broker.until("streams/once", "records", 1);
    let show = |broker: &Broker, name: &str| broker.show(&format!("schedules/{name}"));
    assert_eq!(fired(&broker, "catch_up"), [0, 3600, 7200]);
    assert_eq!(
        ["skip", "paused"].map(|it| show(&broker, it)["last_time"].take()),
        [Value::Null, Value::Null]
    );
    assert_eq!(show(&broker, "skip")["next_times"].as_array().unwrap().len(), 5);

    broker.call("PATCH", "catch_up", json!({"retention": {"max_age_ms": 1}})).is(200);
    broker.until("streams/catch_up", "records", 0);
    let before = show(&broker, "catch_up");
    broker.crash_and_restart();
    broker.steer("resume", "schedule:paused");
    broker.until("streams/paused", "records", 1);
    assert_eq!(show(&broker, "catch_up"), before);
    assert_eq!(["once", "skip"].map(|it| fired(&broker, it).len()), [1, 0]);
}

#[test]
fn a_detour_sets_its_record_aside_once_and_an_amqp_queue_gets_it() {
    let broker = Broker::stopped(&[]).with_amqp();
    let mut amqp = broker.amqp();
    amqp.queue("q", json!({}));
    broker.define("detours/d", json!({"stream": "q", "steps": [{"validate": {"schema": false}}]}));
    broker.steer("enable", "detour:d");
    broker.define("schedules/t", json!({"stream": "q", "every_ms": 3_600_000, "payload": "job"}));
    broker.set_clock_minutes(61);
    eventually("it has fired", || !broker.show("schedules/t")["last_time"].is_null());
    broker.steer("disable", "detour:d");
    broker.set_clock_minutes(121);
    amqp.await_ready("q", 1);
    assert_eq!(column(&broker.show("streams/q/quarantine")["quarantined"], "id"), json!(["0:0"]));
    assert_eq!(amqp.bodies("q"), json!(["job"]));
}

#[test]
fn a_mistake_is_named_when_it_is_defined() {
    let broker = Broker::with_stream(json!({"cleanup": "compact"}));
    for (mut settings, cause) in [
        (json!({}), "one of cron and every_ms"),
        (json!({"cron": "* * * * *", "every_ms": 1000}), "one of cron and every_ms"),
        (json!({"cron": "61 * * * *"}), "61 * * * *"),
        (json!({"cron": "*/90 * * * *"}), "step of 90"),
        (json!({"cron": "0 0 30 2 *"}), "never comes"),
        (json!({"cron": "@daily", "timezone": "Paris"}), "Europe/Paris"),
        (json!({"every_ms": 10}), "every_ms"),
        (json!({"every_ms": 1000, "timezone": "UTC"}), "only for cron"),
        (json!({"every_ms": 1000}), "key"),
        (json!({"every_ms": 1000, "key": "k", "priority": 10}), "priority"),
    ] {
        settings["stream"] = "s".into();
        assert_has(
            &broker.call("PUT", "/v1/schedules/t", settings).fails(400, "invalid_request"),
            &[cause],
        );
    }
    broker.get("/v1/schedules/t").fails(404, "schedule_not_found");
}

#[test]
fn it_needs_its_makers_grants_hides_its_payload_from_observers_and_is_in_definitions() {
    let broker = Broker::with_keys(&[]);
    broker.create("s", json!({}));
    let settings = json!({"stream": "s", "cron": "0 9 * * MON", "timezone": "Asia/Tokyo", "payload": "secret", "headers": {"h": "secret"}});
    let maker = broker.principal("default", "maker", &["manage:s"]);
    maker.call("PUT", "/v1/schedules/t", &settings).fails(403, "forbidden");
    broker.grant("default", "maker", &["manage:s", "publish:s"]);
    assert_has(&maker.define("schedules/t", settings)["next_times"][0].to_string(), &["T00:00:00"]);
    let observer = broker.principal("default", "observer", &["observe:s"]);
    assert!(
        ["schedules", "schedules/t"]
            .iter()
            .all(|it| !observer.show(it).to_string().contains("secret"))
    );
    assert_has(&json!(broker.audit("log=changes")).to_string(), &["schedule.put"]);
    assert_has(&cli(&broker, "schedule list", &[]).text(), &["0 9 * * MON"]);

    let (export, other) =
        (|broker: &Broker| cli(broker, "definitions export", &[]).text(), Broker::start());
    let file = broker.write("all.toml", export(&broker));
    cli(&other, "definitions apply", &[&file]).text();
    assert_eq!(
        [export(&other), cli(&other, "definitions apply", &[&file]).text()],
        [export(&broker), "No changes.\n".into()]
    );
    broker.grant("default", "maker", &["manage:s"]);
    assert_has(&broker.show("schedules/t")["obstacle"].to_string(), &["no longer has publish"]);
}

#[test]
fn an_update_keeps_what_it_does_not_name() {
    let broker = Broker::with_stream(json!({}));
    let line = "schedule create t --stream s --cron @yearly --timezone Europe/Paris --payload 7 --missed skip";
    broker.cli_line(line).text();
    let after = |change: &str| {
        broker.cli_line(&format!("schedule update t {change}")).text();
        let it = broker.show("schedules/t");
        json!(["cron", "timezone", "every_ms", "payload", "missed"].map(|field| &it[field]))
    };
    assert_eq!(after("--cron @monthly"), json!(["@monthly", "Europe/Paris", null, 7, "skip"]));
    assert_eq!(after("--every 1h"), json!([null, null, 3_600_000, 7, "skip"]));
    assert_eq!(after("--payload 8"), json!([null, null, 3_600_000, 8, "skip"]));
    broker.cli_line("schedule create u --stream s").failure(2);
}
