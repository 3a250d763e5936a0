//! What copies records, or stands in their way.

use std::{thread::sleep, time::Duration};

use mq_harness::column;
use serde_json::{Value, json};

use super::User;

impl User<'_> {
    fn flow(&self, kind: &str, settings: Value) -> Option<String> {
        let path = format!("/v1/{kind}/{}", self.name);
        self.define(&path, settings).map(|_| path)
    }

    /// Waits until `stream` has as many records as `payloads`, which they must then be.
    #[track_caller]
    fn await_payloads(&self, stream: &str, payloads: Value) {
        let count = |it: &Value| it.as_array().map_or(0, Vec::len);
        let found = self.until(&format!("{stream} has {payloads}"), || {
            Some(self.payloads(stream)).filter(|it| count(it) >= count(&payloads))
        });
        self.expect(found, payloads);
    }
}

pub fn pause_router(user: &User<'_>) -> Option<()> {
    let (source, copies) = (user.stream("s", json!({})), user.stream("copies", json!({})));
    let router = user.flow("routers", json!({"source": source, "unmatched": copies}))?;
    user.command("pause", &format!("router:{}", user.name))?;
    user.fill(&source, 0..3);
    // A node that takes the router over meanwhile must not run it.
    (0..10).for_each(|_| user.expect(user.payloads(&copies), json!([])));
    user.command("resume", &format!("router:{}", user.name))?;
    user.until_field(&router, "lag", 0);
    user.expect(user.payloads(&copies), json!([0, 1, 2]));
    Some(())
}

pub fn reroute(user: &User<'_>) -> Option<()> {
    let [source, old, new] = ["s", "old", "new"].map(|it| user.stream(it, json!({})));
    let router = user.flow("routers", json!({"source": source, "unmatched": old}))?;
    user.record("PUT", &router, json!({"source": source, "unmatched": new}))?;
    user.fill(&source, 0..3);
    user.until_field(&router, "lag", 0);
    user.expect(json!([user.payloads(&old), user.payloads(&new)]), json!([[], [0, 1, 2]]));
    Some(())
}

pub fn renew(user: &User<'_>) -> Option<()> {
    let (source, copies) = (user.stream("s", json!({})), user.stream("copies", json!({})));
    let settings = |ms: u64| json!({"stream": source, "to_stream": copies, "expires_in_ms": ms});
    let tap = format!("/v1/taps/{}", user.name);
    // It may expire before it is answered.
    (!user.call(("PUT", &tap, &settings(1000)), |_| false).1).then_some(())?;
    sleep(Duration::from_millis(fastrand::u64(700..1400)));
    // This renews it, or makes it again if it has just expired.
    user.define(&tap, settings(36_000_000))?;
    (0..3).for_each(|_| drop(user.get(&tap)));
    Some(())
}

pub fn tap_and_replay(user: &User<'_>) -> Option<()> {
    let [source, tapped, replayed] =
        ["s", "tapped", "replayed"].map(|it| user.stream(it, json!({})));
    user.flow("taps", json!({"stream": source, "to_stream": tapped}))?;
    user.fill(&source, 0..3);
    let replay = format!("/v1/replays/{}", user.name);
    user.made.borrow_mut().push(replay.clone());
    user.post("/v1/replays", json!({"stream": source, "to_stream": replayed, "id": user.name}));
    user.until_field(&replay, "state", "done");
    user.expect(user.payloads(&replayed), json!([0, 1, 2]));
    user.await_payloads(&tapped, json!([0, 1, 2]));
    Some(())
}

pub fn proxy(user: &User<'_>) -> Option<()> {
    let (requests, service) = (user.stream("s", json!({})), user.stream("service", json!({})));
    let replies = format!("{}.replies", user.name);
    user.made.borrow_mut().push(replies.clone());
    user.flow(
        "proxies",
        json!({"request_stream": requests, "service_stream": service, "timeout_ms": 3_600_000}),
    )?;
    user.publish(&requests, [json!({"payload": 0, "reply_to": format!("{}-own", user.name)})]);
    user.await_payloads(&service, json!([0]));
    // The proxy's node may not have heard of this stream when the reply comes.
    let own = user.stream("own", json!({}));
    let id = user.records(&service)[0]["correlation_id"].take();
    user.publish(&replies, [json!({"payload": 1, "correlation_id": id})]);
    user.await_payloads(&own, json!([1]));
    Some(())
}

pub fn detour(user: &User<'_>) -> Option<()> {
    let stream = user.stream("s", json!({}));
    let steps = json!([{"validate": {"schema": {"maximum": 1}}}]);
    user.flow("detours", json!({"stream": stream, "steps": steps, "on_failure": "quarantine"}))?;
    user.command("enable", &format!("detour:{}", user.name))?;
    user.fill(&stream, 0..3);
    user.expect(user.payloads(&stream), json!([0, 1]));
    user.once("DELETE", &format!("{stream}/quarantine/0:2"), Value::Null)?;
    user.expect(user.payloads(&stream), json!([0, 1, 2]));
    Some(())
}

pub fn replicate(user: &User<'_>) -> Option<()> {
    let (stream, site) = (user.stream("s", json!({})), &user.of.other_site);
    user.fill(&stream, 0..2);
    let binding = user.flow(
        "replication/bindings",
        json!({"stream": stream, "target_site": "other", "target_url": site.url}),
    )?;
    user.fill(&stream, 2..4);
    let found = user.until("the other site has the records", || {
        let status = user.get(&binding);
        assert!(status["state"] != "conflict", "{status}");
        // The site may close an idle connection just as it is used again.
        let answer = site.try_send(site.request("GET", &format!("{stream}/records"))).ok();
        let answer = answer.filter(|it| it.status == 200)?;
        Some(column(&answer.is(200)["records"], "payload")).filter(|it| it.get(3).is_some())
    });
    user.expect(found, json!([0, 1, 2, 3]));
    Some(())
}

/// A node that has a read lease must still go by a change that another has just answered.
pub fn change_detour(user: &User<'_>) -> Option<()> {
    let stream = user.stream("s", json!({}));
    let steps = json!([{"validate": {"schema": {"maximum": 0}}}]);
    user.flow("detours", json!({"stream": stream, "steps": steps, "on_failure": "reject"}))?;
    for command in ["enable", "disable"] {
        user.command(command, &format!("detour:{}", user.name))?;
        let answer = user.repeat("POST", &format!("{stream}/records"), json!({"payload": 1}));
        user.expect(json!(answer.status < 300), json!(command == "disable"));
    }
    Some(())
}
