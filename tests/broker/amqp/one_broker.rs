//! AMQP beside the other protocols, and beside the features of streams.

use mq_harness::{kafka, payloads_of};

use super::*;
use crate::tracing::{collector, spans_until};

#[test]
fn a_record_crosses_between_amqp_http_and_kafka_with_its_labels() {
    let mut broker = Broker::stopped(&[]);
    broker.speak_kafka();
    let broker = broker.with_amqp();
    broker.create("s", json!({}));
    let labels = json!({"message_id": "m", "type": "t", "correlation_id": "c", "reply_to": "r"});
    let mut record = labels.clone();
    (record["payload"], record["key"], record["headers"]) =
        (json!({"a": 1}), json!("k"), json!({"h": "v"}));
    broker.publish("s", record).is(201);
    broker.kafka().produce("s", 0, kafka::batch([kafka::record("from Kafka")])).unwrap();

    let mut amqp = broker.amqp();
    let got = amqp.drain("s");
    assert_eq!((bodies(&got), &got[0]["key"]), (json!([r#"{"a":1}"#, "from Kafka"]), &json!("k")));
    let mut sent = json!({"message_id": "m", "kind": "t", "correlation_id": "c", "reply_to": "r", "headers": {"h": "v"}, "content_type": "application/json"});
    sent.as_object()
        .unwrap()
        .iter()
        .for_each(|(name, it)| assert_eq!(&got[0]["properties"][name], it));

    amqp.bind("amq.topic", "s", "#", NONE).unwrap();
    sent["headers"]["n"] = 7.into();
    amqp.publish(("amq.topic", "eu"), "from AMQP", sent).unwrap();
    let record = broker.read_all("s", 0).0[2].take();
    labels.as_object().unwrap().iter().for_each(|(name, it)| assert_eq!(&record[name], it));
    assert_eq!(
        json!([record["payload"], record["key"], record["headers"]]),
        json!(["from AMQP", "eu", {"h": "v", "n": "7"}])
    );
    let fetched = kafka::records_in(&broker.kafka().fetch("s", 2)).pop().unwrap();
    assert_eq!([fetched.key.unwrap(), fetched.value.unwrap()], ["eu", "from AMQP"]);

    assert_has(
        &broker.call("DELETE", "s/subscriptions/amqp", "").fails(400, "invalid_request"),
        &["queue delete"],
    );
    amqp.delete("s", false, false).unwrap();
    amqp.queue("s", json!({"x-message-ttl": 600_000}));
    amqp.delete("s", false, false).unwrap();
    broker.subscribe("s", "billing", json!({}));
    assert_eq!(broker.show("streams/s")["records"], 3, "a stream that was there before stays");
    for harmful in
        [json!({"exclusive": true}), json!({"x-message-ttl": 1}), json!({"x-expires": 1})]
    {
        assert_has(
            &refused(&mut amqp, |it| it.declare("s", harmful)),
            &["406", "can't be stream 's'"],
        );
    }
}

#[test]
fn http_and_amqp_workers_share_a_queue_which_gives_its_disk_back() {
    let (broker, mut amqp) = with_queue(NONE);
    amqp.fill("q", ["a", "b"]);
    let queue = broker.queue("q", "amqp");
    let leased = queue.receive(1);
    assert_eq!([payloads_of(&leased), amqp.bodies("q")], [json!(["a"]), json!(["b"])]);
    queue.settle("ack", &leased);
    broker.until("streams/q", "records", 0);
}

#[test]
fn a_queue_keeps_what_is_unacked_however_old_and_takes_all_of_a_stream_that_grows() {
    let (broker, mut amqp) = with_queue(NONE);
    amqp.fill("q", ["old"]);
    broker.set_clock_minutes(60 * 24 * 400);
    broker.await_retention();
    amqp.consume("q", "c", NONE).unwrap();
    assert_eq!(bodies(&amqp.deliveries(1)), json!(["old"]));
    broker.call("PATCH", "q", json!({"partitions": 3})).is(200);
    (0..3).for_each(|partition| broker.fill("q", partition, ["new"]));
    amqp.fill("q", ["new"]);
    assert_eq!(bodies(&amqp.deliveries(4)), json!(vec!["new"; 4]));
    amqp.ack(&json!(5), true);
    broker.until("queues/q", "in_flight", 0);
}

#[test]
fn a_detour_nacks_only_what_it_rejects_and_what_it_quarantines_comes_on_release() {
    let (broker, mut amqp) = with_queue(NONE);
    let enable = |on_failure: &str| {
        let step = json!({"validate": {"schema": {"required": ["total"], "type": "object"}}});
        broker
            .define("detours/d", json!({"stream": "q", "steps": [step], "on_failure": on_failure}));
        broker.steer("enable", "detour:d");
    };
    let (good, mut all) = (r#"{"total": 1}"#, Vec::new());
    enable("reject");
    [good, "{}", good]
        .iter()
        .for_each(|it| all.extend(amqp.message(("", "q"), it.as_bytes(), &[0, 0], false)));
    amqp.write(&all);
    assert_eq!([(); 3].map(|()| amqp.confirm().unwrap()), [true, false, true]);
    enable("quarantine");
    amqp.publish(("", "q"), "{}", json!({"message_id": "m", "headers": {"n": 1}})).unwrap();
    assert_eq!(amqp.bodies("q"), json!([good, good]));
    broker.cli(&["quarantine", "release", "q", "0:2"]).text();
    assert_eq!(
        amqp.get("q", true).unwrap()["properties"],
        json!({"message_id": "m", "headers": {"n": 1}})
    );
    eventually("all is in its trace", || {
        broker.steps("m") == "published quarantined released delivered acked"
    });
}

#[test]
fn a_paused_subscription_delivers_nothing_until_it_is_resumed() {
    let (broker, mut amqp) = with_queue(NONE);
    amqp.consume("q", "c", NONE).unwrap();
    broker.steer("pause", "subscription:q/amqp");
    amqp.fill("q", ["a"]);
    assert_eq!(
        (amqp.get("q", true), amqp.counts("q"), amqp.events.len()),
        (Ok(NONE), Ok((1, 1)), 0)
    );
    broker.steer("resume", "subscription:q/amqp");
    assert_eq!(bodies(&amqp.deliveries(1)), json!(["a"]));
}

#[test]
fn a_routers_copy_keeps_its_properties_and_an_erasure_reaches_a_dead_letter_exchanges() {
    let (broker, mut amqp) =
        with_queue(json!({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}));
    ["copy", "dead"].iter().for_each(|name| _ = amqp.queue(name, NONE));
    amqp.bind("amq.fanout", "q", "", NONE).unwrap();
    broker.define("routers/r", json!({"source": "q", "unmatched": "copy"}));
    let properties = json!({"message_id": "m", "app_id": "shop", "headers": {"n": [1, true]}});
    amqp.publish(("amq.fanout", "customer-7"), "the-secret-payload", properties.clone()).unwrap();
    amqp.await_ready("copy", 1);
    assert_eq!(amqp.get("copy", false).unwrap()["properties"], properties);
    let message = amqp.get("q", false).unwrap();
    amqp.nack(&message["tag"], false, false);
    amqp.await_ready("dead", 1);
    let erasure = broker.post("q/erasures", json!({"key": "customer-7"})).is(202);
    broker.until(&format!("streams/q/erasures/{}", erasure["id"]), "state", "finished");
    assert_eq!(amqp.bodies("dead"), json!([]));
    broker.await_wiped("the-secret-payload");
}

#[test]
fn a_queues_ttl_and_limit_hold_for_routers_and_producers_and_stop_neither() {
    let (broker, mut amqp) = with_queue(json!({"x-message-ttl": 50}));
    amqp.queue("short", json!({"x-max-length": 2, "x-overflow": "reject-publish"}));
    broker.create("s", json!({}));
    broker.fill("s", 0, 0..5);
    broker.define(
        "routers/r",
        json!({"source": "s", "rules": [{"filter": {}, "to": ["q", "short"]}]}),
    );
    amqp.await_ready("short", 5);
    broker.until("streams/q/subscriptions/amqp", "expired", 5);

    let record = json!({"payload": 1, "deliver_at": broker.read_all("s", 0).0[0]["timestamp"].as_str().map(|it| format!("{}{}", it[..4].parse::<u32>().unwrap() + 1, "-01-01T00:00:00Z"))});
    let batch = json!({"records": [record], "producer": {"id": "p", "sequence": 0}});
    broker.post("q/records/batch", &batch).is(201);
    broker.set_clock_minutes(1);
    assert_eq!(broker.post("q/records/batch", &batch).is(201)["records"][0]["duplicate"], true);
}

#[test]
fn a_queue_does_not_expire_under_consumers_of_other_protocols() {
    let (broker, mut amqp) = with_queue(json!({"x-expires": 2000}));
    broker.queue("q", "amqp").receive(1);
    amqp.queue("read", json!({"x-expires": 2000}));
    broker.call("PUT", "read/groups/g", "").is(201);
    amqp.queue("idle", json!({"x-expires": 2500}));
    eventually("the unused one expires", || broker.get("idle").status == 404);
    assert_eq!(["q", "read"].map(|it| broker.get(it).status), [200; 2]);
}

#[test]
fn a_publish_has_a_span_and_a_delivery_joins_its_publishers_trace() {
    let (url, exports) = collector();
    let mut broker = Broker::stopped(&["--otlp-endpoint", &url]);
    broker.speak_amqp();
    let mut command = broker.command();
    command.env("OTEL_BSP_SCHEDULE_DELAY", "20");
    broker.launch_as(command);
    let mut amqp = broker.amqp();
    amqp.queue("q", NONE);
    let trace = format!("00-{}-{}-01", "11".repeat(16), "22".repeat(8));
    amqp.publish(("", "q"), "m", json!({"headers": {"traceparent": trace}})).unwrap();
    spans_until(&exports, "basic.publish");
    amqp.consume("q", "c", NONE).unwrap();
    let delivery = spans_until(&exports, "deliver").into_iter().find(|it| it.name == "deliver");
    assert_eq!(delivery.unwrap().trace_id, [0x11; 16]);
}
