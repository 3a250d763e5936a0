//! Subscriptions that post their records. `interop` checks the signatures with the Standard Webhooks library.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use mq_harness::{
    Api, Broker, Cluster, Hook, Queue, assert_has, column, eventually, mq, private_address, run,
};
use serde_json::{Value, json};

const PATH: &str = "streams/s/subscriptions/q";
const SECRET: &str = "whsec_MDEyMzQ1Njc4OTAxMjM0NTY3ODkwMTIz";

fn answer(status: &str) -> Option<(String, Value)> {
    Some((status.into(), json!("as it says")))
}

fn pushing(url: &str, mut settings: Value) -> (Broker, Queue) {
    let broker = Broker::with(&["--webhook-allow", url.split('/').nth(2).unwrap()]);
    broker.create("s", json!({}));
    settings["push"]["url"] = url.into();
    let queue = broker.subscribe("s", "q", settings);
    (broker, queue)
}

fn obstacle(api: &Api) -> String {
    api.show(PATH)["push"]["obstacle"].as_str().unwrap_or_default().to_owned()
}

#[test]
fn a_failure_is_retried_as_asked_and_ends_as_a_dead_letter_with_the_answer() {
    let elsewhere = Hook::start(|_| answer("200 OK"));
    let moved = format!("307 Moved\r\nLocation: {}", elsewhere.url());
    let hook =
        Hook::start(move |call| match (call["payload"].as_str()?, call["attempt"].as_u64()?) {
            ("busy", 1) => answer("429 Busy\r\nRetry-After: 1"),
            ("broken", _) => answer("500 Oops"),
            ("moved", _) => answer(&moved),
            ("slow", _) => None,
            _ => answer("202 Accepted"),
        });
    let (broker, queue) = pushing(
        &hook.url(),
        json!({"max_deliveries": 2, "backoff_ms": [10], "push": {"timeout_ms": 1500}}),
    );
    let record = |it| json!({"payload": it, "message_id": it, "type": "t", "headers": {"traceparent": "00-ab-cd-01"}});
    broker.publish_all("s", ["fine", "busy", "broken", "moved", "slow"].map(record));
    eventually("all have ended", || queue.counts(["acked", "dead_letters"]) == [2, 3]);
    let reasons = column(&queue.dead_letters(), "reason").to_string();
    assert_has(
        &reasons,
        &["500 Internal Server Error", "no redirect is followed", "within 1500 ms"],
    );
    assert_has(&broker.show("messages/broken/history").to_string(), &["as it says"]);
    assert_eq!(elsewhere.calls(), json!([]));

    let busy =
        Vec::from_iter(hook.requests().into_iter().filter(|it| it.body["payload"] == "busy"));
    assert!(busy[1].at - busy[0].at >= Duration::from_secs(1));
    assert_eq!(busy[0].headers["webhook-id"], busy[1].headers["webhook-id"]);
    assert_eq!(
        json!([busy[0].body["type"], busy[0].body["stream"], busy[0].headers["traceparent"]]),
        json!(["t", "s", "00-ab-cd-01"])
    );
    queue.post("dead-letters/redrive", json!({"message_ids": ["broken"]})).is(200);
    broker.until(PATH, "dead_lettered", 4);
    assert_eq!(
        BTreeSet::from_iter(hook.requests().into_iter().map(|it| it.headers["webhook-id"].clone()))
            .len(),
        5
    );
}

#[test]
fn an_endpoint_that_is_down_uses_up_none_of_the_backlog() {
    let address = private_address();
    let (broker, queue) =
        pushing(&format!("http://{address}/"), json!({"max_deliveries": 2, "backoff_ms": [100]}));
    broker.fill("s", 0, 0..200);
    eventually("it is held", || obstacle(&broker).contains("refused"));
    assert_eq!((&broker.show(PATH)["state"], broker.metric("mq_push_held")), (&json!("held"), 1));
    assert_has(&broker.show("attention").to_string(), &["endpoint is down"]);
    broker.publish("s", json!({"payload": 1, "message_id": "last"})).is(201);
    assert_has(&broker.show("trace?id=last").to_string(), &["It is held", "endpoint is down"]);

    let is_up = Arc::new(AtomicBool::new(false));
    let works = Arc::clone(&is_up);
    let hook =
        Hook::at(address, move |_| answer(if works.load(Relaxed) { "200 OK" } else { "500 Oops" }));
    eventually("it is held again", || obstacle(&broker).contains("500"));
    let before = hook.requests().len();
    eventually("it has tried again", || hook.requests().len() >= before + 2);
    assert!(hook.requests().len() < 40);
    is_up.store(true, Relaxed);
    eventually("all have arrived", || queue.counts(["acked", "dead_lettered"]) == [201, 0]);
    assert_eq!(obstacle(&broker), "");
}

#[test]
fn a_run_of_records_that_fail_does_not_keep_the_rest_back() {
    let hook = Hook::start(|call| {
        answer(["500 Oops", "422 Bad", "200 OK"][call["payload"].as_u64()? as usize])
    });
    let (broker, queue) =
        pushing(&hook.url(), json!({"max_deliveries": 1, "push": {"concurrency": 1}}));
    broker.fill("s", 0, [[0; 6], [2; 6], [1; 6], [1; 6]].concat());
    eventually("all have ended", || queue.counts(["acked", "dead_letters"]) == [6, 18]);
}

#[test]
fn it_keeps_to_its_concurrency_a_pause_and_a_cancel_and_goes_on_after_a_crash() {
    let is_open = Arc::new(AtomicBool::new(false));
    let answers = Arc::clone(&is_open);
    let hook = Hook::start(move |_| answer("200 OK").filter(|_| answers.load(Relaxed)));
    let (mut broker, mut queue) =
        pushing(&hook.url(), json!({"push": {"concurrency": 3, "timeout_ms": 600_000}}));
    broker.publish_all("s", (0..10).map(|it| json!({"payload": it, "message_id": it.to_string()})));
    eventually("three are under way", || hook.requests().len() == 3);
    assert_eq!(queue.counts(["in_flight", "ready"]), [3, 7]);
    broker.post("s/jobs/9/cancel", "").is(200);
    broker.steer("pause", "subscription:s/q");
    broker.crash_and_restart();
    queue.reconnect();
    is_open.store(true, Relaxed);
    broker.set_clock_minutes(11);
    eventually("the leases have run out", || queue.counts(["in_flight", "ready"]) == [0, 9]);
    assert_eq!(hook.requests().len(), 3);
    broker.steer("resume", "subscription:s/q");
    broker.until(PATH, "acked", 9);
    broker.cli_line("subscription update s q --no-push").text();
    assert!(broker.show(PATH)["push"].is_null());
    broker.fill("s", 0, [10]);
    assert_eq!(
        (queue.wait()[0]["record"]["payload"].take(), hook.requests().len()),
        (json!(10), 12)
    );
}

#[test]
fn the_secret_is_shown_once_and_a_push_needs_an_allowed_host_and_its_makers_grants() {
    let hook = Hook::start(|_| answer("200 OK"));
    let (broker, url) =
        (Broker::with_keys(&["--webhook-allow", &hook.address.to_string()]), hook.url());
    broker.create("s", json!({}));
    let (maker, path) =
        (broker.principal("default", "maker", &["manage:s"]), format!("/v1/{PATH}"));
    maker.call("PUT", &path, json!({"push": {"url": url}})).fails(403, "forbidden");
    broker.grant("default", "maker", &["manage:s", "consume:s"]);
    for (push, cause) in [
        (json!({"url": "http://127.0.0.1:1/"}), "--webhook-allow"),
        (json!({"concurrency": 2}), "needs a url"),
        (json!({"url": url, "secret": "plain"}), "whsec_"),
        (json!({"url": url, "concurrency": 0}), "concurrency"),
    ] {
        assert_has(
            &maker.call("PUT", &path, json!({"push": push})).fails(400, "invalid_request"),
            &[cause],
        );
    }
    assert_has(&maker.define(PATH, json!({"push": {"url": url}}))["push"].to_string(), &["whsec_"]);
    let file = broker.write("secret", format!("\u{feff}{SECRET}\r\n"));
    let mut shown =
        vec![broker.cli_line(&format!("subscription update s q --push-secret-file {file}")).text()];
    shown.push(maker.call("PUT", &path, json!({"push": {"url": url}})).is(200).to_string());
    shown.extend(
        ["subscription show s q", "definitions export"].map(|it| broker.cli_line(it).text()),
    );
    shown.extend([json!(broker.audit("")).to_string(), broker.log()]);
    assert!(shown.iter().all(|it| !it.contains("whsec_")), "{shown:?}");
    let export = broker.write("all.toml", &shown[3]);
    assert_eq!(
        (shown[3].contains(&url), broker.cli_line(&format!("definitions apply {export}")).text()),
        (true, "No changes.\n".into())
    );
    assert!(
        !broker
            .principal("default", "observer", &["observe:s"])
            .show(PATH)
            .to_string()
            .contains("/hook")
    );

    let (backup, mut restored) = (broker.scratch.path().join("backup"), Broker::stopped(&[]));
    broker.cli(&["backup", "create", backup.to_str().unwrap()]).text();
    run(mq(&["storage", "restore"]).arg(&backup).arg("--data-dir").arg(&restored.data_dir), b"")
        .text();
    restored.launch();
    assert_eq!(restored.show(PATH)["paused"], true, "the original may still be posting");

    broker.grant("default", "maker", &["manage:s"]);
    broker.fill("s", 0, [1]);
    assert_has(&obstacle(&broker), &["no longer has consume"]);
    eventually("it is not leased", || broker.queue("s", "q").counts(["ready"]) == [1]);
    assert_eq!(hook.calls(), json!([]));
    broker.grant("default", "maker", &["manage:s", "consume:s"]);
    broker.until(PATH, "acked", 1);
}

#[test]
fn a_new_leader_goes_on_posting_each_key_in_order() {
    let hook = Hook::start(|_| answer("200 OK"));
    let mut cluster = Cluster::start(3, &["--webhook-allow", "127.0.0.1"]);
    cluster[0].create("s", json!({}));
    cluster[0].subscribe("s", "q", json!({"ordered_by_key": true, "lease_ms": 1000, "push": {"url": hook.url(), "timeout_ms": 2000}}));
    let leader = cluster.leader_of("s");
    let other = Api::clone(&cluster[(leader + 1) % 3]);
    other.publish_all("s", (0..60).map(|it| json!({"payload": it, "key": "k"})));
    eventually("it has begun", || hook.requests().len() > 5);
    cluster[leader].kill();
    eventually("all have arrived", || {
        hook.calls().as_array().unwrap().last().unwrap()["payload"] == 59
    });
    let mut payloads = column(&hook.calls(), "payload").as_array().unwrap().clone();
    payloads.dedup();
    assert_eq!(json!(payloads), json!(Vec::from_iter(0..60)));
}

#[test]
fn records_that_always_fail_end_as_dead_letters_although_no_other_shows_that_the_endpoint_works() {
    let hook = Hook::start(|_| answer("500 Oops"));
    let (broker, queue) =
        pushing(&hook.url(), json!({"max_deliveries": 1, "push": {"concurrency": 1}}));
    broker.fill("s", 0, 0..5);
    eventually("all have ended", || queue.counts(["dead_letters"]) == [5]);
}

#[test]
fn records_that_were_refused_are_given_back_when_the_endpoint_then_takes_no_connection() {
    let hook = Hook::start(|_| answer("503 Busy"));
    let (broker, queue) = pushing(&hook.url(), json!({"backoff_ms": [600_000]}));
    broker.fill("s", 0, 0..30);
    eventually("it is held", || obstacle(&broker).contains("503"));
    drop(hook);
    eventually("none is leased", || {
        obstacle(&broker).contains("refused") && queue.counts(["in_flight"]) == [0]
    });
}

#[test]
fn a_new_url_is_used_while_a_post_to_the_old_one_hangs() {
    let [old, new] = [Hook::start(|_| None), Hook::start(|_| answer("200 OK"))];
    let broker = Broker::with(&["--webhook-allow", "127.0.0.1"]);
    broker.create("s", json!({}));
    broker.subscribe("s", "q", json!({"push": {"url": old.url(), "timeout_ms": 600_000}}));
    broker.fill("s", 0, [0]);
    eventually("it hangs", || old.requests().len() == 1);
    broker.call("PUT", &format!("/v1/{PATH}"), json!({"push": {"url": new.url()}})).is(200);
    broker.fill("s", 0, [1]);
    broker.until(PATH, "acked", 1);
}
