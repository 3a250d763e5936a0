//! The message store: searching and replaying.

use mq_harness::{Api, Broker, assert_has, column, eventually, flip_bit};
use serde_json::{Value, json};

/// The payloads of all pages.
fn search(api: &Api, query: &str) -> Value {
    let (mut found, mut page) = (Vec::new(), json!(""));
    while let Some(token) = page.as_str() {
        let mut answer = api.show(&format!("messages?{query}&page={token}"));
        found.extend(answer["records"].as_array().unwrap().iter().map(|it| it["payload"].clone()));
        page = answer["next_page"].take();
    }
    found.into()
}

#[test]
fn every_label_finds_the_same_with_an_index_without_one_and_with_a_damaged_one() {
    let mut broker = Broker::with_stream(json!({"segment_bytes": 100_000}));
    let label = |it: u32| json!({"payload": it, "message_id": format!("m{it}"), "correlation_id": format!("c{}", it % 1000), "key": format!("k{}", it / 2), "type": format!("t.{}", it % 2500)});
    (0..50).for_each(|round| broker.publish_all("s", (round * 100..round * 100 + 100).map(label)));
    let check = |api: &Api| {
        for (query, expected) in [
            ("message_id=m4321", json!([4321])),
            ("correlation_id=c7&max_records=2", json!([7, 1007, 2007, 3007, 4007])),
            ("key=k9", json!([18, 19])),
            ("type=t.3", json!([3, 2503])),
            ("type=*.3&key=k1", json!([3])),
            ("message_id=m", json!([])),
        ] {
            assert_eq!(search(api, query), expected, "{query}");
        }
    };
    check(&broker);
    eventually("the closed segments are indexed", || broker.stream_files(".terms").len() >= 2);
    broker.crash_and_restart();
    check(&broker);
    broker
        .stream_files(".terms")
        .iter()
        .filter(|path| !path.to_string_lossy().contains(".new."))
        .for_each(|path| flip_bit(path, |_| 20));
    check(&broker);
    assert_eq!(broker.health()["status"], "ok");
}

#[test]
fn a_conversation_comes_in_order_across_the_streams_that_the_caller_may_read() {
    let broker = Broker::with_keys(&[]);
    broker.create("a", json!({"partitions": 3}));
    broker.create("b", json!({}));
    for turn in 0..12 {
        broker.set_clock_minutes(turn / 6);
        broker
            .publish(
                ["b", "a", "a"][turn as usize % 3],
                json!({"payload": turn, "correlation_id": "c"}),
            )
            .is(201);
    }
    assert_eq!(search(&broker, "correlation_id=c&max_records=5"), json!(Vec::from_iter(0..12)));
    let records = broker.show("messages?correlation_id=c")["records"].take();
    let middle = records[6]["timestamp"].as_str().unwrap();
    assert_eq!(
        [
            search(&broker, &format!("stream=b&from={middle}")),
            search(&broker, &format!("stream=b&to={middle}"))
        ],
        [json!([6, 9]), json!([0, 3])]
    );
    assert_eq!(
        search(&broker, &format!("message_id={}", records[4]["message_id"].as_str().unwrap())),
        json!([4])
    );
    let reader = broker.principal("default", "reader", &["consume:b", "observe:a"]);
    assert_eq!(column(&reader.show("messages")["records"], "stream"), json!(["b", "b", "b", "b"]));
    reader.get("/v1/messages?stream=a").fails(403, "forbidden");
    assert_eq!(
        broker.cli(&["message", "search", "--correlation-id", "c"]).text().lines().count(),
        12
    );
}

#[test]
fn a_replay_copies_its_range_once_through_a_crash_and_past_dedup() {
    let mut broker = Broker::with_stream(json!({}));
    broker.publish_all(
        "s",
        (0..3000).map(
            |it| json!({"payload": it, "message_id": it.to_string(), "type": (it % 2).to_string()}),
        ),
    );
    let replay = json!({"id": "again", "stream": "s", "to_stream": "s", "start_offset": 100, "end_offset": 2900, "filter": {"type": "0"}});
    broker.crash_at("after-copy", ("POST", "/v1/replays", replay.clone()));
    broker.post("/v1/replays", replay).is(200);
    broker.until("replays/again", "state", "done");
    assert_eq!(
        broker.payloads("s"),
        json!(Vec::from_iter((0..3000).chain((100..2900).step_by(2))))
    );
    assert_eq!(broker.steps("100"), "published replayed");
    assert_has(&broker.cli(&["replay", "show", "again"]).text(), &["done", "1400"]);
}

#[test]
fn a_throttled_replay_shows_its_progress_and_stops_when_it_is_cancelled() {
    let broker = Broker::with_streams(&["s", "copy"]);
    broker.fill("s", 0, 0..10_000);
    let id = broker.cli(&["replay", "start", "s", "--to", "copy", "--rate", "10", "--json"]).json()
        ["id"]
        .take();
    eventually("it has begun", || broker.show("streams/copy")["records"] != 0);
    let info = broker.cli(&["replay", "cancel", id.as_str().unwrap(), "--json"]).json();
    assert!(
        info["state"] == "cancelled"
            && info["total_records"] == 10_000
            && info["remaining_records"].as_u64() > Some(9000),
        "{info}"
    );
    let copied = broker.payloads("copy");
    broker.command_with("throttle", &format!("replay:{}", id.as_str().unwrap()), json!({})).is(200);
    assert_eq!(broker.payloads("copy"), copied);
    broker
        .post("/v1/replays", json!({"stream": "s", "to_stream": "absent"}))
        .fails(404, "stream_not_found");
}
