//! Power cuts, which unlike `kill -9` take whatever was not synced.

use std::{collections::BTreeMap, fs};

use mq_harness::{Api, Broker, Workload, eventually};
use serde_json::{Value, json};

use crate::volume::Volume;

/// Cuts the power of a broker that has been killed, and starts another on what is left.
fn restart_after_cut(volume: &Volume) -> (Broker, Volume) {
    fs::write(volume.path("unsynced"), "a control").unwrap();
    let survivor = volume.after_power_cut();
    assert!(
        fs::read(survivor.path("unsynced")).unwrap_or_default().is_empty(),
        "the cut must take unsynced data"
    );
    (Broker::at(&survivor.path("data"), &[]), survivor)
}

fn on_new_volume() -> (Broker, Volume) {
    let volume = Volume::new(256);
    (Broker::at(&volume.path("data"), &[]), volume)
}

#[test]
fn power_cuts_under_load_take_no_acknowledged_record_or_commit() {
    let mut site = on_new_volume();
    let workload = Workload::new(&site.0, &["quorum", "local-fsync"]);
    for round in 0..8 {
        // Odd rounds cut after a checkpoint has trimmed the log, so segments and sled must hold.
        if round % 2 == 1 {
            workload.run_until(&site.0, 1500, || ());
            site.0.stop();
            site.0.launch();
        }
        workload.run_until(&Api::clone(&site.0), 1 + 200 * round, || site.0.kill());
        site = restart_after_cut(&site.1);
        workload.check(&site.0);
        assert_eq!(site.0.health()["storage"]["problems"], json!([]), "round {round}");
    }
}

#[test]
fn each_kind_of_answered_change_outlasts_a_power_cut_that_follows_it() {
    let mut site = on_new_volume();
    let repeat = r#"{"payload": 1, "message_id": "m", "partition": 0}"#;
    let mut leased = String::new();
    for (method, path, body) in [
        ("PUT", "s", "{}"),
        ("POST", "s/records", repeat),
        ("PATCH", "s", r#"{"partitions": 2}"#),
        ("PUT", "s/groups/g", r#"{"lease_ms": 5000}"#),
        ("POST", "s/groups/g/commit", r#"{"next_offset": 1}"#),
        ("POST", "s/groups/g/seek", r#"{"to": "start"}"#),
        ("DELETE", "s/groups/g", ""),
        ("POST", "s/records", repeat),
        ("PUT", "s/subscriptions/q", r#"{"lease_ms": 600000}"#),
        ("POST", "s/subscriptions/q/receive", r#"{"consumer_id": "c"}"#),
        ("POST", "s/subscriptions/q/reject", r#"{"delivery_ids": [LEASED]}"#),
        ("POST", "s/subscriptions/q/dead-letters/redrive", ""),
        ("POST", "s/subscriptions/q/receive", r#"{"consumer_id": "c"}"#),
        ("POST", "s/subscriptions/q/ack", r#"{"delivery_ids": [LEASED]}"#),
        ("DELETE", "s", ""),
    ] {
        let answer = site.0.call(method, path, body.replace("LEASED", &leased));
        assert!(answer.status < 300 && !answer.text.contains("\"accepted\":0"), "{answer:?}");
        if path.ends_with("receive") {
            leased = answer.is(200)["deliveries"][0]["delivery_id"].to_string();
        }
        let look = |api: &Api| {
            [
                "/v1/streams",
                "s/groups",
                "s/records",
                "s/subscriptions/q/journal",
                "s/subscriptions/q/dead-letters",
            ]
            .map(|path| api.get(path).text)
        };
        let before = look(&site.0);
        site.0.kill();
        site = restart_after_cut(&site.1);
        assert_eq!(look(&site.0), before, "{method} {path}");
    }
}

#[test]
fn local_append_is_synced_soon_and_a_cut_before_that_leaves_a_clean_prefix() {
    let mut site = on_new_volume();
    site.0.create("s", json!({}));
    let lazy = |payload: String| json!({"payload": payload, "durability_mode": "local-append"});
    let syncs = site.0.metric("mq_log_syncs_total");
    site.0.publish("s", lazy("synced later".into())).is(201);
    eventually("it is synced", || site.0.metric("mq_log_syncs_total") > syncs);
    site.0.inject("stall-log-sync", "");
    let _ = site.0.try_send(
        site.0
            .request("POST", "s/records")
            .body(lazy("x".repeat(300_000)).to_string())
            .timeout(std::time::Duration::from_secs(2)),
    );
    site.0.kill();

    site = restart_after_cut(&site.1);
    site.0.fill("s", 0, ["next"]);
    assert_eq!(site.0.payloads("s"), json!(["synced later", "next"]));
}

#[test]
fn power_cuts_amid_compaction_leave_each_keys_last_record() {
    let mut site = on_new_volume();
    site.0.create("s", json!({"cleanup": "compact", "segment_bytes": 4096}));
    let (mut rng, mut last) = (fastrand::Rng::with_seed(1), BTreeMap::new());
    for round in 0..8 {
        // Most keys are new, so that some segments are rewritten and others between them are not.
        for number in 60 * round..60 * (round + 1) {
            let key = if rng.u8(..15) == 0 { rng.u32(..=number) } else { number }.to_string();
            let payload = json!(format!("{number:0400}"));
            site.0.publish("s", json!({"key": key, "payload": payload})).is(201);
            last.insert(key, payload);
        }
        site.0.post("s/compact", "").is(200);
        site.0.kill();
        site = restart_after_cut(&site.1);
        let (records, skipped) = site.0.read_all("s", 0);
        let pair = |it: &Value| (it["key"].as_str().unwrap().to_owned(), it["payload"].clone());
        let found: BTreeMap<_, _> = records.as_array().unwrap().iter().map(pair).collect();
        assert!(skipped == 0 && found == last, "round {round}: {skipped} are skipped");
        assert_eq!(site.0.health()["storage"]["problems"], json!([]), "round {round}");
    }
}

#[test]
fn power_cuts_take_no_confirmed_amqp_message_and_no_binding() {
    let start = |volume: &Volume| {
        let mut broker = Broker::stopped(&[]);
        broker.data_dir = volume.path("data");
        broker.with_amqp()
    };
    let mut volume = Volume::new(256);
    for round in 0..4 {
        let mut broker = start(&volume);
        let (mut amqp, queue) = (broker.amqp(), format!("q{round}"));
        amqp.queue(&queue, json!({"durable": round % 2 == 0}));
        amqp.bind("amq.fanout", &queue, "", json!({})).unwrap();
        (0..2000).for_each(|it| amqp.post(("amq.fanout", ""), &format!("{round}-{it}"), json!({})));
        let confirmed = amqp.event(&["ack"]).unwrap()["tag"].as_u64().unwrap();
        broker.kill();
        volume = volume.after_power_cut();
        let broker = start(&volume);
        let mut amqp = broker.amqp();
        for earlier in (0..=round).map(|it| format!("q{it}")) {
            let count = amqp.counts(&earlier).unwrap().0 as usize;
            amqp.consume(&earlier, &earlier, json!({})).unwrap();
            let bodies = mq_harness::column(&amqp.deliveries(count), "body");
            let has = |it| bodies.as_array().unwrap().contains(&json!(format!("{round}-{it}")));
            assert!((0..confirmed).all(has), "{earlier} in round {round}");
        }
    }
}
