//! The streaming sessions, as `docs/sessions.md` describes them.

mod consuming;
mod publishing;
mod replication;
mod sdk;
mod waiting;

use mq_harness::{Broker, Session, assert_has, column, eventually};
use serde_json::{Value, json};

#[test]
fn a_handshake_that_is_wrong_or_names_nothing_is_refused_in_plain_http() {
    let broker = Broker::with_stream(json!({}));
    assert_has(&broker.get("s/publish").fails(426, "upgrade_required"), &["WebSocket", "proxy"]);
    let refusal = |path| broker.try_session(path).unwrap_err();
    refusal("none/publish").fails(404, "stream_not_found");
    refusal("s/subscriptions/q/consume?consumer_id=c").fails(404, "subscription_not_found");
    assert_has(&refusal("s/publish?strict=true").fails(400, "invalid_request"), &["strict_order"]);
    let page = broker.with_header("origin", "https://example.com");
    page.try_session("s/publish").unwrap_err().fails(403, "forbidden");
}

#[test]
fn a_message_that_is_announced_as_too_large_ends_the_session_before_it_is_sent() {
    use std::io::Write;
    let broker = Broker::with_stream(json!({}));
    let mut session = broker.session("s/publish");
    let header = [[0x81, 0xff].as_slice(), &(1_u64 << 40).to_be_bytes(), &[0; 4]].concat();
    session.0.get_mut().write_all(&header).unwrap();
    assert_eq!(session.hear()["error"]["code"], "payload_too_large");
    assert_eq!(session.try_hear(), Err(1008));
}

#[test]
fn bench_publishes_drains_replays_and_times_deliveries_in_sessions() {
    let broker = Broker::start();
    let bench = |more: &[&str]| {
        let args = [&["bench", "--target", &broker.url, "--sessions", "--json"], more].concat();
        mq_harness::run(&mut mq_harness::mq(&args), b"").json()["records"].as_u64().unwrap()
    };
    assert!(bench(&["--duration", "100ms"]) >= 400);
    assert_eq!(bench(&["--drain", "2000"]), 2000);
    assert_eq!(bench(&["--replay", "2000"]), 2000);
    assert_eq!(bench(&["--rate", "1000", "--duration", "200ms"]), 220);
}
