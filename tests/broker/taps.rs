//! Wire taps.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
};

use mq_harness::{Broker, assert_has, column, eventually};
use serde_json::json;

#[test]
fn a_tap_copies_new_records_filtered_sampled_or_without_payloads() {
    let broker = Broker::with_streams(&["s", "eu", "some", "bare"]);
    broker.publish("s", json!({"payload": "before", "type": "eu"})).is(201);
    broker.define("taps/eu", json!({"stream": "s", "to_stream": "eu", "filter": {"type": "eu"}}));
    broker.define("taps/some", json!({"stream": "s", "to_stream": "some", "sample": 0.1}));
    broker
        .define("taps/bare", json!({"stream": "s", "to_stream": "bare", "include_payload": false}));
    broker.publish("s", json!({"payload": "secret", "type": "eu", "message_id": "m"})).is(201);
    broker.fill("s", 0, 0..5000);
    ["taps/eu", "taps/some", "taps/bare"].iter().for_each(|tap| broker.until(tap, "lag", 0));

    assert_eq!(broker.payloads("eu"), json!(["secret"]));
    assert!((400..600).contains(&broker.show("taps/some")["copied_records"].as_u64().unwrap()));
    let bare = &broker.read_all("bare", 0).0[0];
    assert_eq!(
        json!([bare["payload"], bare["message_id"], bare["headers"], bare["hops"][0]["step"]]),
        json!(["", "m", {"mq-payload-bytes": "6"}, "tapped"])
    );
}

#[test]
fn a_tap_that_cannot_deliver_holds_up_nothing_and_counts_what_it_missed() {
    let broker = Broker::with_streams(&["paused", "deleted"]);
    broker.create("s", json!({"cleanup": "acked"}));
    broker.create("full", json!({"when_full": "reject", "retention": {"max_bytes": 1}}));
    let (queue, names) = (broker.subscribe("s", "q", json!({})), ["paused", "deleted", "full"]);
    names.iter().for_each(|name| {
        drop(broker.define(&format!("taps/{name}"), json!({"stream": "s", "to_stream": name})))
    });
    broker.steer("pause", "stream:paused");
    broker.call("DELETE", "deleted", "").is(204);
    broker.fill("s", 0, 0..10);
    for name in names {
        broker.until(&format!("taps/{name}"), "state", "held");
        assert_eq!(broker.show(&format!("taps/{name}"))["lag"], 10);
    }
    assert_eq!(queue.settle("ack", &queue.receive(10)), 10);
    broker.until("streams/s", "records", 0);
    broker.steer("resume", "stream:paused");
    broker.fill("s", 0, [10]);
    broker.until("taps/paused", "copied_records", 1);
    names.iter().for_each(|name| broker.until(&format!("taps/{name}"), "missed", 10));
    assert_eq!(broker.payloads("paused"), json!([10]));
}

#[test]
fn a_tap_that_is_a_moment_behind_a_worker_misses_nothing() {
    let broker = Broker::with_streams(&["seen"]);
    broker.create("s", json!({"cleanup": "acked"}));
    let queue = broker.subscribe("s", "q", json!({}));
    broker.define("taps/t", json!({"stream": "s", "to_stream": "seen"}));
    for number in 1..=2 {
        broker.steer("pause", "tap:t");
        // The broker's clock stays within the tap's grace however long this takes.
        broker.set_clock_minutes(10 * number);
        broker.fill("s", 0, [number]);
        broker.set_clock_minutes(10 * number - 5);
        queue.settle("ack", &queue.wait());
        broker.await_retention();
        broker.steer("resume", "tap:t");
        broker.until("streams/s", "records", 0);
    }
    assert_eq!(broker.payloads("seen"), json!([1, 2]));
}

#[test]
fn a_tap_copies_exactly_once_through_crashes_and_then_expires() {
    let mut broker = Broker::with_streams(&["s", "copy"]);
    broker.define("taps/t", json!({"stream": "s", "to_stream": "copy", "expires_in_ms": 600_000}));
    for round in 0..3 {
        let records: Vec<_> =
            (round * 1500..(round + 1) * 1500).map(|it| json!({"payload": it})).collect();
        broker.crash_at("after-copy", ("POST", "s/records/batch", json!({"records": records})));
        broker.until("taps/t", "lag", 0);
    }
    assert_eq!(broker.payloads("copy"), json!(Vec::from_iter(0..4500)));
    broker.set_clock_minutes(11);
    eventually("it has expired", || broker.get("/v1/taps/t").status == 404);
    assert!(
        broker
            .audit("log=changes")
            .iter()
            .any(|it| it["action"] == "flow.expire" && it["target"] == "tap:t")
    );
}

#[test]
fn no_flow_lets_its_author_read_or_write_what_it_may_not() {
    let broker = Broker::with_keys(&[]);
    broker.create_all(&["mine", "secret"]);
    let app = broker.principal("default", "app", &["manage:*", "consume:mine*", "publish:mine*"]);
    for (from, to) in [("secret", "mine"), ("mine", "secret")] {
        for (method, path, body) in [
            ("PUT", "/v1/taps/mine", json!({"stream": from, "to_stream": to})),
            ("POST", "/v1/replays", json!({"stream": from, "to_stream": to})),
            ("PUT", "/v1/proxies/mine", json!({"request_stream": from, "service_stream": to})),
            ("PUT", "/v1/probes/mine", json!({"stream": to, "expect_stream": from})),
            ("POST", "/v1/test-messages", json!({"stream": to, "expect_stream": from})),
            ("PUT", "/v1/detours/mine", json!({"stream": "secret", "steps": [{"log": {}}]})),
        ] {
            assert_has(&app.call(method, path, body).fails(403, "forbidden"), &["secret"]);
        }
    }
}

#[test]
fn the_cli_taps_a_stream_live_and_stores_nothing() {
    let broker = Broker::with_stream(json!({}));
    let mut command = broker.cli_command(&["tap", "s", "--type", "b", "--count", "1", "--json"]);
    let mut tap = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    BufReader::new(tap.stderr.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    broker.publish_all("s", ["a", "b"].map(|it| json!({"payload": it, "type": it})));
    assert_has(
        &String::from_utf8(tap.wait_with_output().unwrap().stdout).unwrap(),
        &[r#""payload":"b""#],
    );
    assert_eq!(column(&broker.show("streams")["streams"], "name"), json!(["s"]));
}
