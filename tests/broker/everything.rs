//! Every durable feature, used once. A new one belongs here.

use std::path::Path;

use kafka_protocol::records::Record;
use mq_harness::{Broker, Hook, Mqtt, Workload, copy_tree, eventually, kafka};
use serde_json::{Value, json};

use crate::{jobs::later, kafka::form_group, transactions::Client};

/// A broker that keeps its logs, and has the flags that every feature needs. `with_kafka` launches it.
pub fn stopped_broker() -> Broker {
    let mut broker = Broker::stopped(&["--keep-command-log"]);
    broker.set_flag("webhook-allow", "127.0.0.1");
    broker.set_flag("mqtt-allow", "127.0.0.1");
    broker.speak_amqp();
    broker
}

/// An idempotent producer's first batch.
pub fn numbered_batch() -> bytes::Bytes {
    kafka::batch([Record {
        producer_id: 1,
        producer_epoch: 0,
        sequence: 0,
        key: Some(vec![0xff].into()),
        ..kafka::record("a")
    }])
}

/// A segment that was written anew, to leave records out, is in no log.
pub fn copy_rewritten(from: &Path, to: &Path) {
    (1..10).for_each(|generation| copy_tree(from, to, &format!("-{generation}.seg")));
}

pub fn use_everything(broker: &mut Broker) {
    let other_site = Broker::start();
    Workload::new(broker, &["quorum", "local-append"]).run_until(broker, 1000, || ());

    broker.create("sized", json!({"partitions": 2, "retention": {"max_bytes": 50_000}}));
    for sequence in 0..30 {
        let records: Vec<_> = (0..8).map(|it| json!({"payload": "x".repeat(900), "message_id": (sequence * 5 + it).to_string()})).collect();
        let batch = json!({"records": records, "producer": {"id": "p", "sequence": sequence}});
        broker.post("sized/records/batch", &batch).is(201);
        broker.post("sized/records/batch", &batch).is(201);
    }
    broker.call("PATCH", "sized", json!({"partitions": 3, "protected": true})).is(200);
    broker.call("PUT", "sized/groups/g", json!({"lease_ms": 60_000})).is(201);
    broker.post("sized/groups/g/poll", json!({"consumer_id": "a"})).is(200);
    broker.post("sized/groups/g/poll", json!({"consumer_id": "b"})).is(200);
    broker.post("sized/groups/g/seek", json!({"to": "end"})).is(200);
    broker.post("sized/groups/gone/commit", json!({"next_offset": 1})).is(200);
    broker.call("DELETE", "sized/groups/gone", "").is(204);
    broker.create("jobs", json!({}));
    broker.publish_all(
        "jobs",
        (0..9).map(|it| json!({"payload": it, "priority": it, "key": (it % 5).to_string()})),
    );
    for (name, is_ordered) in [("plain", false), ("ordered", true)] {
        let queue = broker.subscribe(
            "jobs",
            name,
            json!({"ordered_by_key": is_ordered, "lease_ms": 600_000}),
        );
        for verb in ["ack", "nack", "extend", "release", "reject", "reject"] {
            queue.settle(verb, &queue.receive(1));
        }
        queue.post("dead-letters/redrive", json!({"ids": ["0:1"]})).is(200);
    }
    broker.call("PUT", "/v1/routers/r", json!({"source": "jobs", "unmatched": "sized"})).is(201);
    eventually("it is routed", || broker.get("/v1/routers/r").is(200)["lag"] == 0);
    broker.create_all(&["asked", "served"]);
    broker.define(
        "proxies/p",
        json!({"request_stream": "asked", "service_stream": "served", "timeout_ms": 600_000}),
    );
    broker.define(
        "detours/d",
        json!({"stream": "served", "steps": [{"validate": {"schema": {"maximum": 2}}}]}),
    );
    broker.steer("enable", "detour:d");
    broker.publish_all(
        "asked",
        (0..5).map(|it| json!({"payload": it, "message_id": format!("q{it}")})),
    );
    broker.until("proxies/p", "forwarded", 5);
    broker.call("DELETE", "served/quarantine/0:3", "").is(200);
    broker.post("/v1/messages/q4/history", json!({"step": "seen"})).is(201);
    for target in ["stream:asked", "subscription:jobs/plain"] {
        broker
            .command_with(
                "purge",
                target,
                json!({"confirm": target, "reason": "r", "before_offset": 2}),
            )
            .is(200);
    }
    broker.post("jobs/quarantine", json!({"offset": 8})).is(201);
    broker.define(
        "replication/bindings/b",
        json!({"stream": "jobs", "target_site": "b", "target_url": other_site.url}),
    );
    other_site.create("theirs", json!({}));
    other_site.fill("theirs", 0, 0..3);
    other_site.subscribe("theirs", "q", json!({}));
    other_site.define(
        "replication/bindings/b",
        json!({"stream": "theirs", "target_site": "a", "target_url": broker.url}),
    );
    [&*broker, &other_site]
        .iter()
        .for_each(|site| site.until("replication/bindings/b", "lag_records", 0));
    broker.steer("pause", "replication:b");
    broker.create("private", json!({}));
    broker.publish_all(
        "private",
        (0..6).map(|it| json!({"payload": it, "key": (it % 2).to_string()})),
    );
    broker.post("private/quarantine", json!({"offset": 2})).is(201);
    broker.post("private/groups/g/poll", json!({"consumer_id": "a"})).is(200);
    broker
        .post(
            "private/groups/g/commit",
            json!({"consumer_id": "a", "generation": 1, "next_offset": 6}),
        )
        .is(200);
    broker.call("DELETE", "private/quarantine/0:2", "").is(200);
    let erasure = broker.post("private/erasures", json!({"key": "1"})).is(202);
    broker.until(&format!("streams/private/erasures/{}", erasure["id"]), "state", "finished");
    broker.create("kafka", json!({}));
    broker.kafka().produce("kafka", 0, numbered_batch()).unwrap();
    broker.define("taps/t", json!({"stream": "kafka", "to_stream": "sized"}));
    broker.grant("team", "app", &["publish:jobs*"]);
    broker.new_key("app", json!({"expires_in_ms": 600_000}));
    broker.set_quotas("tenants/team", json!({"streams": 3}));
    use_jobs(broker);
    use_push_and_bridges(broker);
    use_amqp(broker);
    use_transactions(broker);
    broker.crash_and_restart();

    for (stream, settings) in [
        ("aged", json!({"retention": {"max_age_ms": 1}})),
        ("acked", json!({"cleanup": "acked"})),
        ("deleted", json!({})),
    ] {
        broker.create(stream, settings);
        broker.fill(stream, 0, 0..5);
        broker.post(&format!("{stream}/groups/g/commit"), json!({"next_offset": 5})).is(200);
    }
    broker.call("DELETE", "deleted", "").is(204);
    eventually("retention has acted", || {
        ["aged", "acked"].iter().all(|stream| broker.get(stream).is(200)["records"] == 0)
    });
}

fn use_jobs(broker: &Broker) {
    broker.create("work", json!({}));
    let fair = broker.subscribe("work", "fair", json!({"fair_by_key": true, "lease_ms": 600_000}));
    broker.publish_all("work", "LLLLLa".chars().map(|it| json!({"payload": 1, "key": it})));
    broker.publish_all("work", ["cancelled", "moved", "delayed"].map(later));
    fair.receive(2);
    broker.post("work/jobs/cancelled/cancel", "").is(200);
    broker.post("work/jobs/moved/reschedule", json!({"delay_ms": 9_000_000})).is(200);
    let rate = json!({"rate": {"records": 30, "period_ms": 60_000}});
    broker.command_with("throttle", "subscription:work/fair", rate).is(200);
    broker.create("ticks", json!({}));
    broker.define("schedules/tick", json!({"stream": "ticks", "every_ms": 1000, "payload": 1}));
    eventually("it has fired", || broker.get("ticks").is(200)["records"] != 0);
    broker.steer("pause", "schedule:tick");
}

/// They end paused, since their other sides are gone when a fixture is opened.
fn use_push_and_bridges(broker: &Broker) {
    let (hook, mqtt) = (Hook::start(|_| Some(("200 OK".into(), Value::Null))), Mqtt::start());
    broker.create_all(&["readings", "commands"]);
    let pushed = broker.subscribe("readings", "push", json!({"push": {"url": hook.url()}}));
    broker.define("bridges/in", mqtt.bridge(json!({"topics": "t", "to_stream": "readings"})));
    broker.define("bridges/out", mqtt.bridge(json!({"topics": "c", "from_stream": "commands"})));
    broker.until("bridges/in", "connected", true);
    mqtt.send("t", 0..3);
    broker.fill("commands", 0, 0..3);
    for queue in [pushed, broker.queue("commands", "bridge.out")] {
        eventually("all are acked", || queue.counts(["acked"]) == [3]);
    }
    for target in ["bridge:in", "bridge:out", "subscription:readings/push"] {
        broker.steer("pause", target);
    }
}

fn use_amqp(broker: &Broker) {
    let mut amqp = broker.amqp();
    amqp.exchange("events", "topic", json!({"alternate-exchange": "amq.fanout"})).unwrap();
    amqp.queue("mail: eu", json!({"x-max-priority": 5, "x-dead-letter-exchange": "amq.fanout"}));
    amqp.queue("failed", json!({"x-queue-type": "quorum"}));
    amqp.bind("events", "mail: eu", "order.#", Value::Null).unwrap();
    amqp.bind("amq.fanout", "failed", "", Value::Null).unwrap();
    for body in ["rejected", "waiting"] {
        let properties = json!({"priority": 3, "headers": {"number": 7}});
        assert!(amqp.publish(("events", "order.new"), body, properties).unwrap());
    }
    let first = amqp.get("mail: eu", false).unwrap();
    amqp.nack(&first["tag"], false, false);
    amqp.await_ready("failed", 1);
    eventually("it has left", || broker.show("queues/mail:%20eu")["in_flight"] == 0);
    amqp.close();
}

fn use_transactions(broker: &Broker) {
    broker.create("ledger", json!({"partitions": 2}));
    form_group(&mut broker.kafka(), "ledger");
    let mut client = Client::with_timeout(broker, "t", 900_000);
    client.transact("ledger", "committed", true);
    client.transact("ledger", "aborted", false);
    client.write("ledger", "open");
}
