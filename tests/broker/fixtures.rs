//! Data that a release has stored opens whole in every later one.
//!
//! A fixture has a broker's directory as `kill -9` left it, the same grown into a cluster's node, their archive, and what each answered.
//! `MQ_KEEP_FIXTURE=tests/fixtures/NAME.tar.gz` keeps a new one. An old one is never made again.

use std::{fs, path::Path, time::UNIX_EPOCH};

use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use mq_harness::{Broker, copy_tree, eventually};
use serde_json::{Map, Value, json};

use crate::everything::{copy_rewritten, numbered_batch, stopped_broker, use_everything};

/// These depend on the moment, or on what runs.
const PASSING: [&str; 14] = [
    "results",
    "status",
    "age_ms",
    "oldest_age_ms",
    "oldest_ready_age_ms",
    "members",
    "consumers",
    "usage",
    "state",
    "restarts",
    "lag_ms",
    "last_success_at",
    "last_contact_at",
    "records_per_second",
];

fn now_ms() -> i64 {
    UNIX_EPOCH.elapsed().unwrap().as_millis() as i64
}

/// A broker on a copy of `part` of the directory `name`, with its clock where it was.
fn open(fixture: &Path, (name, part): (&str, &str), made_ms: i64) -> Broker {
    let mut broker = stopped_broker();
    copy_tree(&fixture.join(name), &broker.data_dir, part);
    copy_rewritten(&fixture.join(name), &broker.data_dir);
    copy_tree(&fixture.join("archive"), &broker.scratch.path().join("archive"), "");
    broker.set_flag("archive", broker.scratch.path().join("archive").display());
    (name == "node").then(|| broker.join(&[broker.cluster_address()]));
    broker.inject("clock-step-ms", made_ms - now_ms());
    broker.with_kafka()
}

fn paths(broker: &Broker) -> Vec<String> {
    let lists = [
        "streams",
        "routers",
        "taps",
        "detours",
        "proxies",
        "probes",
        "replays",
        "replication/bindings",
        "tenants",
        "principals",
        "principals/app/keys",
        "messages/q4/history",
        "streams/private/erasures",
        "streams/work/jobs",
        "streams/work/jobs/moved",
        "schedules",
        "bridges",
        "exchanges",
        "exchanges/events",
        "queues",
        "transactions",
    ];
    let mut paths = Vec::from(lists.map(|it| format!("/v1/{it}")));
    paths.extend(["plain", "ordered"].into_iter().flat_map(|queue| {
        ["dead-letters", "deliveries", "journal"]
            .map(|it| format!("jobs/subscriptions/{queue}/{it}"))
    }));
    for stream in broker.get("/v1/streams").is(200)["streams"].as_array().unwrap() {
        let name = stream["name"].as_str().unwrap();
        paths.extend(
            ["groups", "subscriptions", "quarantine", "catalog"].map(|it| format!("{name}/{it}")),
        );
        paths.extend(
            (0..stream["partitions"].as_u64().unwrap())
                .map(|it| format!("{name}/records?partition={it}&max_records=10000")),
        );
    }
    paths
}

fn make(fixture: &Path) {
    let mut broker = stopped_broker();
    broker.set_flag("archive", fixture.join("archive").display());
    let mut broker = broker.with_kafka();
    use_everything(&mut broker);
    broker.create("keyed", json!({"cleanup": "compact"}));
    broker.publish_all(
        "keyed",
        (0..9).map(|it| json!({"payload": it, "key": (it % 3).to_string(), "delay_ms": 9_000_000})),
    );
    broker.post("keyed/compact", "").is(200);
    broker.create("cold", json!({"segment_bytes": 1024, "tiering": {"max_age_ms": 1}}));
    (0..3).for_each(|_| _ = broker.publish("cold", json!({"payload": "x".repeat(900)})).is(201));
    broker
        .post("/v1/replays", json!({"stream": "keyed", "to_stream": "kafka", "id": "again"}))
        .is(201);
    broker.define("probes/p", json!({"stream": "acked", "interval_ms": 86_400_000}));
    broker.steer("pause", "probe:p");
    eventually("all is at rest", || {
        Some(broker.get("cold").is(200))
            .is_some_and(|it| it["archived_bytes"] == it["stored_bytes"])
            && broker.show("replays/again")["state"] == "done"
            && broker.show("taps/t")["lag"] == 0
    });
    let mut made = json!({"made_ms": now_ms()});
    for name in ["data", "node"] {
        if name == "node" {
            broker.join(&[broker.cluster_address()]);
            broker.launch();
        }
        broker.create(name, json!({}));
        broker.fill(name, 0, 0..3);
        made[name] = Map::from_iter(
            paths(&broker).into_iter().map(|path| (path.clone(), broker.get(&path).is(200))),
        )
        .into();
        broker.kill();
        copy_tree(&broker.data_dir, &fixture.join(name), "");
        fs::remove_file(fixture.join(name).join("RESERVE")).unwrap();
    }
    fs::write(fixture.join("answers.json"), made.to_string()).unwrap();
}

/// An answer may have gained fields since.
fn differences(then: &Value, now: &Value, place: &str, found: &mut Vec<String>) {
    match (then, now) {
        (Value::Object(fields), Value::Object(_)) => {
            fields.iter().filter(|(name, _)| !PASSING.contains(&name.as_str())).for_each(
                |(name, it)| differences(it, &now[name], &format!("{place}.{name}"), found),
            );
        }
        (Value::Array(then), Value::Array(now)) if then.len() == now.len() => {
            then.iter().zip(now).for_each(|(then, now)| differences(then, now, place, found))
        }
        _ => found.extend((then != now).then(|| {
            format!("{place}: {:.200} is now {:.200}", then.to_string(), now.to_string())
        })),
    }
}

/// What the changelog says of the defaults that format 1 has stored.
const UPGRADES: [&str; 2] =
    [".dedup_window_ms: 120000 is now 900000", r#".when_full: "drop_oldest" is now "reject""#];

fn assert_opens_whole(fixture: &Path) {
    let made: Value =
        serde_json::from_slice(&fs::read(fixture.join("answers.json")).unwrap()).unwrap();
    // From its checkpoints, from its logs alone, and as a node.
    for (name, part) in [("data", ""), ("data", ".log"), ("node", "")] {
        let (broker, mut found) =
            (open(fixture, (name, part), made["made_ms"].as_i64().unwrap()), Vec::new());
        for (path, then) in made[name].as_object().unwrap() {
            differences(then, &broker.get(path).is(200), path, &mut found);
        }
        found.retain(|it| !UPGRADES.iter().any(|upgrade| it.ends_with(upgrade)));
        assert!(found.is_empty(), "{name} {part}: {found:#?}");
        assert_eq!(broker.get("sized").is(200)["when_full"], "drop_oldest");
        assert_eq!(broker.get("jobs").is(200)["when_full"], "reject");
        assert_eq!(broker.kafka().produce("kafka", 0, numbered_batch()), Ok(0));
        assert_eq!(
            broker.publish("asked", json!({"payload": 4, "message_id": "q4"})).is(201)["duplicate"],
            true
        );
        broker.cli(&["audit", "verify"]).text();
        assert_eq!(broker.publish(name, json!({"payload": 3})).is(201)["offset"], 3);
    }
}

#[test]
fn each_kept_fixture_opens_whole() {
    let kept = mq_harness::files_in(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures"),
        ".tar.gz",
    );
    assert!(!kept.is_empty());
    for path in kept {
        let fixture = tempfile::tempdir().unwrap();
        tar::Archive::new(GzDecoder::new(fs::File::open(path).unwrap())).unpack(&fixture).unwrap();
        assert_opens_whole(fixture.path());
    }
}

#[test]
fn a_fixture_made_now_opens_whole() {
    let fixture = tempfile::tempdir().unwrap();
    make(fixture.path());
    assert_opens_whole(fixture.path());
    if let Some(path) = std::env::var_os("MQ_KEEP_FIXTURE") {
        let mut archive = tar::Builder::new(GzEncoder::new(
            fs::File::create_new(path).unwrap(),
            Compression::best(),
        ));
        archive.mode(tar::HeaderMode::Deterministic);
        archive.append_dir_all("", &fixture).and_then(|()| archive.into_inner()?.finish()).unwrap();
    }
}
