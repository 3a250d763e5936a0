//! The retention dry run, the catalog of segments, and tiering to a directory.

use std::{fs, path::Path};

use mq_harness::{Broker, assert_has, column, eventually, files_in, payloads_of};
use serde_json::{Value, json};

fn payload(offset: u64) -> String {
    format!("{offset:04}{}", "x".repeat(996))
}

/// A hundred records of 1,000 bytes, in ten segments.
fn fill(broker: &Broker, settings: Value) {
    broker.create("s", json!({"segment_bytes": 11_000}));
    for batch in 0..10 {
        broker.publish_all(
            "s",
            (10 * batch..10 * batch + 10)
                .map(|it| json!({"payload": payload(it), "message_id": format!("m{it}")})),
        );
    }
    broker.call("PATCH", "s", settings).is(200);
}

fn with_archive(archive: &Path) -> Broker {
    Broker::with(&["--archive", archive.to_str().unwrap()])
}

fn await_archived(broker: &Broker) {
    eventually("all is archived", || {
        !broker.has_local_records()
            && broker.get("s/tiering/readiness").is(200)["segments"] == json!([])
    });
}

#[test]
fn a_dry_run_changes_nothing_and_names_what_real_retention_then_does() {
    let broker = Broker::start();
    fill(&broker, json!({}));
    broker.post("s/groups/slow/commit", json!({"next_offset": 10})).is(200);
    broker.post("s/groups/fast/commit", json!({"next_offset": 90})).is(200);
    let queue = broker.subscribe("s", "q", json!({"holds_records": false}));
    queue.settle("ack", &queue.receive(25));

    let plan = broker.get("/streams/s/retention/dry-run?max_bytes=35000").is(200);
    let removed = plan["removed_records"].as_u64().unwrap();
    assert!((60..70).contains(&removed), "{plan}");
    assert_eq!(
        plan["consumers"],
        json!([{"component": "group:s/slow", "unread_records": removed - 10}, {"component": "subscription:s/q", "unread_records": removed - 25}])
    );
    assert_has(
        &broker.cli(&["storage", "dry-run", "s", "--max-age", "1ms"]).text(),
        &["100 records", "group:s/fast would lose 10"],
    );
    assert_eq!(broker.get("s/retention/dry-run").is(200)["removed_records"], 0);
    let before = broker.get("s").is(200);
    assert_eq!(before["records"], 100);

    broker.call("PATCH", "s", json!({"retention": {"max_bytes": 35_000}})).is(200);
    broker.until("streams/s", "records", 100 - removed);
    assert_eq!(
        broker.get("s").is(200)["stored_bytes"],
        before["stored_bytes"].as_u64().unwrap() - plan["removed_bytes"].as_u64().unwrap()
    );
    assert_has(
        &broker.get("s/retention/dry-run?max_bytes=0").fails(400, "invalid_request"),
        &["max_bytes"],
    );
    broker.get("s/retention/dry-run?max_age_ms=-1").fails(400, "invalid_request");
    broker.get("/streams/absent/retention/dry-run").fails(404, "stream_not_found");
    broker.get("/streams/s/records").fails(404, "route_not_found");
}

#[test]
fn the_catalog_and_readiness_describe_segments_without_payloads_or_an_archive() {
    let broker = Broker::start();
    fill(&broker, json!({}));
    let (first, report) = (
        broker.get("/streams/s/catalog?max_records=6").is(200),
        broker.get("/streams/s/tiering/readiness").is(200),
    );
    let rest =
        broker.get(&format!("s/catalog?page={}", first["next_page"].as_str().unwrap())).is(200);
    assert_eq!(column(&rest["segments"], "first_offset"), json!([60, 70, 80, 90]));
    assert_eq!(column(&rest["segments"], "closed"), json!([true, true, true, false]));
    assert_eq!(
        (&report["blockers"][0], &report["segments"][0]["blocker"], &report["eligible_segments"]),
        (&json!("archive_not_configured"), &json!("too_young"), &json!(0))
    );
    assert!(
        broker.get("s/tiering/readiness?max_age_ms=0").is(200)["eligible_segments"].as_u64()
            >= Some(9)
    );
    assert!(!format!("{first}{report}").contains("xxx"));
    assert_has(&broker.cli(&["storage", "catalog", "s"]).text(), &["90-99", "local"]);
    assert_has(&broker.cli(&["storage", "tiering", "s"]).text(), &["archive_not_configured"]);
}

#[test]
fn readers_reach_archived_records_and_retention_purge_and_delete_reach_the_archive() {
    let archive = tempfile::tempdir().unwrap();
    let (mut broker, objects) =
        (with_archive(archive.path()), || files_in(archive.path(), ".seg").len());
    fill(&broker, json!({"tiering": {"max_age_ms": 0}}));
    await_archived(&broker);
    broker.crash_and_restart();
    assert_eq!((objects(), broker.payloads("s")), (10, (0..100).map(payload).collect()));
    assert_eq!(broker.show("messages?message_id=m42")["records"][0]["payload"], payload(42));
    assert_eq!(
        payloads_of(&broker.subscribe("s", "q", json!({"holds_records": false})).receive(2)),
        json!([payload(0), payload(1)])
    );
    assert_eq!(broker.metric("mq_archived_bytes"), broker.metric("mq_stored_bytes"));

    broker.call("PATCH", "s", json!({"retention": {"max_bytes": 75_000}})).is(200);
    eventually("retention has reached the archive", || objects() == 8);
    broker
        .command_with(
            "purge",
            "stream:s",
            json!({"confirm": "stream:s", "reason": "r", "before_offset": 55}),
        )
        .is(200);
    eventually("the purge has", || objects() == 5);
    assert_eq!(broker.read_all("s", 0).0[0]["offset"], 55);
    broker.call("DELETE", "s", "").is(204);
    eventually("the delete has", || objects() == 0);
}

#[test]
fn an_archive_that_is_away_stops_no_publish_and_no_consumer_passes_what_it_holds() {
    let home = tempfile::tempdir().unwrap();
    let [archive, away] = ["archive", "away"].map(|name| home.path().join(name));
    let broker = with_archive(&archive);
    fill(&broker, json!({"tiering": {"max_age_ms": 0}}));
    await_archived(&broker);
    fs::rename(&archive, &away).unwrap();
    (100..130).for_each(|offset| broker.fill("s", 0, [payload(offset)]));
    eventually("it is noticed", || {
        broker.health()["storage"]["problems"][0]["kind"] == "archive_unavailable"
    });
    assert_has(&broker.get("s/records").fails(503, "unavailable"), &["archive"]);
    let queue = broker.subscribe("s", "q", json!({}));
    assert_eq!(queue.post("receive", json!({"consumer_id": "c"})).status, 503);
    assert_eq!(broker.get("s/records?start_offset=100").is(200)["next_offset"], 130);

    fs::rename(&away, &archive).unwrap();
    await_archived(&broker);
    assert_eq!(
        (broker.payloads("s"), &broker.health()["status"]),
        ((0..130).map(payload).collect(), &json!("ok"))
    );
    assert_eq!(queue.counts(["ready", "lost"]), [130, 0]);
}

#[test]
fn a_crash_at_each_step_of_an_upload_or_its_deletion_loses_nothing_and_leaves_nothing() {
    for step in ["before-upload", "after-upload", "between-removals"] {
        let archive = tempfile::tempdir().unwrap();
        let mut broker = with_archive(archive.path());
        fill(&broker, json!({}));
        broker.crash_at(step, ("PATCH", "s", json!({"tiering": {"max_age_ms": 0}})));
        await_archived(&broker);
        assert_eq!(
            (files_in(archive.path(), "").len(), broker.payloads("s")),
            (10, (0..100).map(payload).collect()),
            "{step}"
        );
        broker.crash_at("after-object-deleted", ("DELETE", "s", json!({})));
        eventually("the archive is empty", || files_in(archive.path(), "").is_empty());
        assert_eq!(broker.health()["storage"]["problems"], json!([]), "{step}");
    }
}

#[test]
fn an_s3_archive_without_credentials_or_a_stray_setting_refuses_the_start() {
    for (args, part) in [
        (["--archive", "s3://bucket"], "needs credentials"),
        (["--archive-region", "eu"], "need --archive"),
        (["--archive", "ftp://x"], "or a directory"),
    ] {
        let broker = Broker::stopped(&args);
        assert_has(
            &mq_harness::run(broker.command().env_remove("AWS_ACCESS_KEY_ID"), b"").failure(1),
            &[part],
        );
    }
}
