//! What removes records or moves them, and what else the catalog holds.

use std::{sync::atomic::Ordering::Relaxed, thread::sleep, time::Duration};

use mq_harness::column;
use serde_json::{Value, json};

use super::User;

impl User<'_> {
    /// Each record fills a segment of 1 KiB.
    fn fill_segments(&self, stream: &str) {
        for payload in 0..3 {
            self.publish(stream, [json!({"payload": payload, "headers": {"h": "x".repeat(1500)}})]);
        }
    }
}

pub fn retention(user: &User<'_>) -> Option<()> {
    let limit = |bytes: u64| json!({"segment_bytes": 1024, "retention": {"max_bytes": bytes}});
    let stream = user.stream("s", limit(2000));
    user.once("PATCH", &stream, limit(1 << 30))?;
    user.fill_segments(&stream);
    // A node that takes over meanwhile must not go by the old limit.
    (0..10).for_each(|_| user.expect(user.payloads(&stream), json!([0, 1, 2])));
    user.once("PATCH", &stream, limit(2000))?;
    user.until("retention has acted", || (user.payloads(&stream)[0] != 0).then_some(()));
    Some(())
}

pub fn stop_compacting(user: &User<'_>) -> Option<()> {
    let stream = user.stream("s", json!({"cleanup": "compact"}));
    user.publish(&stream, (0..3).map(|it| json!({"payload": it, "key": "k"})));
    // It may still be under way when the stream is changed.
    let node = user.of.clients.any_node();
    let compact = node.request("POST", &format!("{stream}/compact"));
    let _ = node.try_send(compact.timeout(Duration::from_millis(fastrand::u64(1..30))));
    user.once("PATCH", &stream, json!({"cleanup": "delete"}))?;
    let kept = user.payloads(&stream);
    (0..5).for_each(|_| user.expect(user.payloads(&stream), kept.clone()));
    Some(())
}

pub fn purge_and_grow(user: &User<'_>) -> Option<()> {
    let stream = user.stream("s", json!({}));
    user.fill(&stream, 0..5);
    let target = format!("stream:{stream}");
    let purge = json!({"command": "purge", "target": target, "confirm": target, "reason": "r"});
    user.expect(user.once("POST", "/v1/control/commands", purge)?["records"].take(), json!(5));
    user.once("PATCH", &stream, json!({"partitions": 2}))?;
    user.publish(&stream, [json!({"payload": 5, "partition": 1})]);
    user.expect(user.payloads(&stream), json!([]));
    let added = user.get(&format!("{stream}/records?partition=1"));
    user.expect(column(&added["records"], "payload"), json!([5]));
    Some(())
}

pub fn erase(user: &User<'_>) -> Option<()> {
    let stream = user.stream("s", json!({}));
    user.publish(&stream, (0..4).map(|it| json!({"payload": it, "key": (it % 2).to_string()})));
    let erasure = user.once("POST", &format!("{stream}/erasures"), json!({"key": "1"}))?;
    let erasure = format!("{stream}/erasures/{}", erasure["id"]);
    user.until("they are hidden", || (user.get(&erasure)["state"] != "hiding").then_some(()));
    (0..5).for_each(|_| user.expect(user.payloads(&stream), json!([0, 2])));
    // It takes as long as several other scenarios.
    if fastrand::u8(..4) == 0 {
        // Every node has to wipe its logs, and each restart puts that off.
        while !user.of.have_faults_ended.load(Relaxed) && user.get(&erasure)["state"] != "finished"
        {
            sleep(Duration::from_secs(2));
        }
        user.until_field(&erasure, "state", "finished");
    }
    Some(())
}

pub fn tier_and_back_up(user: &User<'_>) -> Option<()> {
    let stream = user.stream("s", json!({"segment_bytes": 1024, "tiering": {"max_age_ms": 0}}));
    user.fill_segments(&stream);
    let backup = user.repeat("GET", "/v1/backup", Value::Null);
    assert!(backup.status == 200 && backup.text.contains("SHA256SUMS"), "{:.300}", backup.text);
    user.until("a segment is archived", || {
        (user.get(&stream)["archived_bytes"].as_u64() > Some(0)).then_some(())
    });
    user.expect(user.payloads(&stream), json!([0, 1, 2]));
    Some(())
}

/// They fill the log's files, so that those are trimmed and used again.
pub fn large_records(user: &User<'_>) -> Option<()> {
    let stream = user.stream("s", json!({}));
    let records =
        json!(["a", "b"].map(|it| json!({"payload": it.repeat(500_000), "message_id": it})));
    user.post(&format!("{stream}/records/batch"), json!({"records": records}));
    assert!(user.payloads(&stream) == column(&records, "payload"), "{}: they differ", user.name);
    Some(())
}

pub fn access(user: &User<'_>) -> Option<()> {
    let tenant = format!("/v1/tenants/{}", user.name);
    user.define(&tenant, json!({"quotas": {"streams": 3}}))?;
    user.expect(user.get(&tenant)["quotas"]["streams"].take(), json!(3));
    let principal = format!("/v1/principals/{}", user.name);
    user.define(&principal, json!({"grants": [{"action": "publish", "streams": "*"}]}))?;
    let key = user.once("POST", &format!("{principal}/keys"), json!({}))?;
    user.once("DELETE", &format!("{principal}/keys/{}", key["key_id"].as_str()?), Value::Null)?;
    user.expect(user.get(&format!("{principal}/keys"))["keys"].take(), json!([]));
    Some(())
}

pub fn audit(user: &User<'_>) -> Option<()> {
    user.stream("s", json!({}));
    let page = user.get("/v1/audit/events?log=changes&newest_first=true&max_records=20");
    for pair in page["events"].as_array().expect("a list").windows(2) {
        user.expect(pair[0]["previous_hash"].clone(), pair[1]["hash"].clone());
    }
    Some(())
}
