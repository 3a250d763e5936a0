//! A push, as the Standard Webhooks library sees it.

use mq_harness::{Broker, Hook, assert_has, eventually, run};
use serde_json::json;

use crate::scripts::script;

#[test]
fn the_reference_library_accepts_a_post_and_refuses_one_that_is_changed() {
    let (hook, broker) = (
        Hook::start(|_| Some(("200 OK".into(), json!({})))),
        Broker::with(&["--webhook-allow", "127.0.0.1"]),
    );
    broker.create("s", json!({}));
    let info = broker.define("streams/s/subscriptions/q", json!({"push": {"url": hook.url()}}));
    broker.publish("s", json!({"payload": "caf\u{e9}", "message_id": "a.b\n"})).is(201);
    eventually("it is posted", || !hook.requests().is_empty());
    let call = hook.requests().remove(0);
    let verify = |text: &str| {
        let input = json!({"headers": call.headers, "text": text}).to_string();
        run(
            &mut script("verify_webhook.py", info["push"]["secret"].as_str().unwrap()),
            input.as_bytes(),
        )
    };
    assert_eq!(verify(&call.text).text(), "caf\u{e9}\n");
    assert_has(&verify(&call.text.replace("caf", "bar")).failure(1), &["No matching signature"]);
}
