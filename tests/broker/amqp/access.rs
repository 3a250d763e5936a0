//! Signing in, virtual hosts, grants, quotas and the audit log.

use mq_harness::{ADMIN_KEY, amqp::Login};

use super::*;

fn guarded() -> (Broker, Amqp) {
    let broker = Broker::guarded("api-key", &[]).with_amqp();
    let mut admin = broker.amqp_as(ADMIN_KEY).unwrap();
    ["q", "secret"].iter().for_each(|name| _ = admin.queue(name, NONE));
    (broker, admin)
}

fn client(broker: &Broker, name: &str, grants: &[&str]) -> Amqp {
    broker.grant("default", name, grants);
    broker.amqp_as(&broker.new_key(name, json!({}))[0]).unwrap()
}

#[test]
fn a_key_is_the_password_and_opens_only_its_tenants_virtual_host() {
    let (broker, mut admin) = guarded();
    assert_has(
        &broker.amqp_as("guest").err().unwrap().text,
        &["ACCESS_REFUSED", "Login was refused"],
    );
    broker.grant("shop", "app", &["manage:*", "publish:*", "consume:*"]);
    let [key, id] = broker.new_key("app", json!({}));
    let connect = |host| {
        Amqp::connect(broker.amqp_address(), Login { password: &key, host, ..Login::default() })
    };
    assert_eq!(connect("/").err().unwrap().code, 530);
    let mut app = connect("shop").unwrap();
    app.queue("q", NONE);
    app.bind("amq.fanout", "q", "", NONE).unwrap();
    admin.publish(("amq.fanout", ""), "the default tenant's", NONE).unwrap();
    app.publish(("", "q"), "the shop's", json!({"user_id": "app"})).unwrap();
    assert_eq!([app.bodies("q"), admin.bodies("q")], [json!(["the shop's"]), json!([])]);

    app.consume("q", "c", NONE).unwrap();
    broker.call("DELETE", &format!("/v1/principals/app/keys/{id}"), "").is(204);
    assert_eq!(code(app.answer()), 320);
    assert_has(&json!(broker.audit("log=refusals")).to_string(), &["connection.open"]);
}

#[test]
fn a_worker_needs_only_consume_and_stops_when_it_loses_that() {
    let (broker, mut admin) = guarded();
    let mut worker = client(&broker, "worker", &["consume:q"]);
    worker.queue("q", NONE);
    for refusal in [
        refused(&mut worker, |it| it.publish(("", "q"), "", NONE)),
        refused(&mut worker, |it| it.purge("q")),
        refused(&mut worker, |it| it.delete("q", false, false)),
        refused(&mut worker, |it| it.get("secret", true)),
        refused(&mut worker, |it| it.counts("secret")),
        refused(&mut worker, |it| it.counts("absent")),
        refused(&mut worker, |it| it.exchange("q", "direct", NONE)),
    ] {
        assert_has(&refusal, &["403 ACCESS_REFUSED"]);
    }
    assert_has(&refused(&mut worker, |it| it.declare("", NONE)), &["the grant manage on"]);
    worker.consume("q", "c", NONE).unwrap();
    admin.fill("q", ["held"]);
    worker.deliveries(1);
    broker.grant("default", "worker", &["consume:other"]);
    assert_eq!(code(worker.answer()), 403);
    admin.await_ready("q", 1);
}

#[test]
fn no_binding_dead_letter_exchange_or_header_gets_round_a_grant() {
    let (broker, mut admin) = guarded();
    admin.exchange("events", "fanout", NONE).unwrap();
    admin.bind("events", "secret", "", NONE).unwrap();
    let mut app = client(&broker, "app", &["manage:*", "publish:own*", "consume:own*"]);
    app.queue("own", NONE);
    app.exchange("own-x", "fanout", NONE).unwrap();
    for refusal in [
        refused(&mut app, |it| it.bind("events", "own", "", NONE)),
        refused(&mut app, |it| it.bind("own-x", "secret", "", NONE)),
        refused(&mut app, |it| it.bind_exchange("own-x", "events", "", NONE)),
        refused(&mut app, |it| {
            it.exchange("own-y", "direct", json!({"alternate-exchange": "events"}))
        }),
        refused(&mut app, |it| it.declare("own-2", json!({"x-dead-letter-exchange": "events"}))),
        refused(&mut app, |it| it.declare("own-2", json!({"x-dead-letter-exchange": ""}))),
        refused(&mut app, |it| {
            it.publish(("", "own"), "", json!({"headers": {"BCC": ["secret"]}}))
        }),
    ] {
        assert_has(&refusal, &["403 ACCESS_REFUSED"]);
    }
    let mut sender = client(&broker, "sender", &["publish:events"]);
    broker.steer("pause", "stream:secret");
    sender.post(("events", ""), "let in", NONE);
    let reason = sender.event(&["blocked"]).unwrap()["reason"].to_string();
    assert!(reason.contains("paused") && !reason.contains("secret"), "{reason}");
    broker.steer("resume", "stream:secret");
    assert_eq!((sender.confirm(), admin.bodies("secret")), (Ok(true), json!(["let in"])));
}

#[test]
fn quotas_refuse_queues_and_messages_and_a_publisher_waits_for_room() {
    let (broker, _) = guarded();
    let mut app = client(&broker, "app", &["manage:*", "publish:*", "consume:*"]);
    broker.set_quotas("tenants/default", json!({"streams": 2, "stored_bytes": 10_000}));
    assert_has(&refused(&mut app, |it| it.declare("third", NONE)), &["406", "quota"]);
    assert_eq!(app.publish(("", "q"), &"x".repeat(20_000), NONE), Ok(false));
    eventually("it is blocked", || {
        app.post(("", "q"), &"x".repeat(3000), NONE);
        app.event(&["ack", "blocked"]).unwrap()["kind"] == "blocked"
    });
    broker.set_quotas("tenants/default", json!({}));
    assert_eq!(app.confirm(), Ok(true));
}

#[test]
fn definitions_traffic_and_refusals_are_audited() {
    let (broker, _) = guarded();
    let mut app = client(&broker, "app", &["manage:a*", "publish:a*", "consume:a*", "purge:a*"]);
    app.queue("a", NONE);
    app.exchange("ax", "fanout", NONE).unwrap();
    app.bind("ax", "a", "", NONE).unwrap();
    app.publish(("ax", ""), "m", NONE).unwrap();
    app.drain("a");
    app.purge("a").and_then(|_| app.delete("a", false, false)).unwrap();
    refused(&mut app, |it| it.declare("b", NONE));
    eventually("all is in the audit log", || {
        let own = broker.audit("").into_iter().filter(|it| it["principal"] == "app");
        let seen = Vec::from_iter(own.map(|it| json!([it["action"], it["outcome"]])));
        let done = [
            "queue.declare",
            "exchange.declare",
            "exchange.bind",
            "records.publish_batch",
            "delivery.receive",
            "control.purge",
            "queue.delete",
        ];
        done.iter().all(|it| seen.contains(&json!([it, "ok"])))
            && seen.contains(&json!(["queue.declare", "denied"]))
    });
}
