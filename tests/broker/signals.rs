//! Signals.

use mq_harness::{Broker, Events, assert_has, eventually};
use serde_json::{Value, json};

fn listen(broker: &Broker, pattern: &str) -> Events {
    broker.events(broker.request("GET", &format!("/v1/signals/{pattern}")))
}

fn send(broker: &Broker, subject: &str, signal: &Value) -> Value {
    broker.post(&format!("/v1/signals/{subject}"), signal).is(200)["listeners"].take()
}

#[test]
fn a_signal_reaches_those_who_listen_now_and_is_not_stored() {
    let broker = Broker::start();
    // The audit's counts and a new cluster's own commands may fall into a round, but not into all.
    eventually("a round of signals commits nothing", || {
        let commands = broker.metric("mq_commands_total");
        assert_eq!(send(&broker, "a.b.c", &json!({"payload": "unheard"})), 0);
        let mut listeners =
            ["a.b.c", "a.*.c", "a.%3E", "a.*"].map(|pattern| listen(&broker, pattern));
        assert_eq!(send(&broker, "a.b.c", &json!({"payload": {"n": 1}, "reply_to": "inbox.1"})), 3);
        assert_eq!(send(&broker, "a.b", &json!({})), 2);
        let heard = listeners.each_mut().map(|it| it.next().unwrap()["data"].take());
        assert_eq!(
            heard.each_ref().map(|it| it["subject"].as_str().unwrap()),
            ["a.b.c", "a.b.c", "a.b.c", "a.b"]
        );
        assert_eq!(
            [&heard[1]["payload"], &heard[1]["reply_to"]],
            [&json!({"n": 1}), &json!("inbox.1")]
        );
        drop(listeners);
        eventually("they are known to be gone", || send(&broker, "a.b.c", &json!({})) == 0);
        broker.metric("mq_commands_total") == commands
    });
    for (subject, body, part) in [
        ("a.*", "{}", "for listening"),
        ("a..b", "{}", "not a subject"),
        ("a", r#"{"ttl_ms": 1}"#, "ttl_ms"),
    ] {
        assert_has(
            &broker.post(&format!("/v1/signals/{subject}"), body).fails(400, "invalid_request"),
            &[part],
        );
    }
}

#[test]
fn a_slow_listener_is_dropped_and_told_so_while_another_misses_nothing() {
    let broker = Broker::start();
    let (slow, mut quick) = (listen(&broker, "a"), listen(&broker, "a"));
    let signal = json!({"payload": "x".repeat(500_000)});
    eventually("the slow one is dropped", || {
        let listeners = send(&broker, "a", &signal);
        assert_eq!(quick.next().unwrap()["data"]["subject"], "a");
        listeners == 1
    });
    let last = slow.last().unwrap();
    assert_eq!([&last["event"], &last["data"]["error"]["code"]], ["error", "slow_listener"]);
}
