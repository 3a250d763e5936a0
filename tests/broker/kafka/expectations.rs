//! What Kafka's clients take for granted.

use kafka_protocol::records::Record;

use super::{
    admin::{alter_request, grow_request, purge_request, topic},
    records::{new_producer, numbered},
    *,
};

fn keyed(key: &str, value: Option<&str>) -> bytes::Bytes {
    batch([Record {
        key: Some(key.to_owned().into()),
        value: value.map(|it| it.to_owned().into()),
        ..record("")
    }])
}

/// The offset after the last batch of a fetch, from that batch's header.
fn reached(part: &fetch_response::PartitionData) -> Option<i64> {
    let (mut rest, mut next) = (&part.records.as_ref().unwrap()[..], None);
    while !rest.is_empty() {
        let int = |at: usize| i32::from_be_bytes(rest[at..at + 4].try_into().unwrap());
        next = Some(i64::from(int(4) + int(23) + 1));
        rest = &rest[12 + int(8) as usize..];
    }
    next
}

#[test]
fn a_batch_behind_one_that_was_refused_for_any_reason_is_not_stored_first() {
    let broker = Broker::stopped(&[]).with_kafka();
    let mut kafka = broker.kafka();
    let mut produce = |topic: &str, producer, sequence| {
        let request =
            produce_request(topic, 0, numbered((producer, 0), sequence)).with_timeout_ms(1);
        kafka.call(11, &request).responses[0].partition_responses[0].error_code
    };
    let producer = new_producer(&mut broker.kafka());
    broker.set_clock_minutes(1);
    broker.create_all(&["over-quota", "paused", "other"]);
    broker.steer("pause", "stream:paused");
    assert_eq!(produce("paused", producer, 0), Code::NotEnoughReplicas.code());
    assert_eq!(produce("missing", producer, 0), Code::UnknownTopicOrPartition.code());
    broker.set_quotas("tenants/default", json!({"publish_records_per_second": 1}));
    broker.kafka().produce("other", 0, values(&["x"; 500])).unwrap();
    assert_eq!(produce("over-quota", producer, 0), Code::NotEnoughReplicas.code());

    broker.set_quotas("tenants/default", json!({}));
    broker.steer("resume", "stream:paused");
    broker.create_all(&["missing"]);
    for topic in ["over-quota", "paused", "missing"] {
        let codes = [2, 0, 2].map(|sequence| produce(topic, producer, sequence));
        assert_eq!(
            (codes, &broker.get(topic).is(200)["records"]),
            ([Code::OutOfOrderSequenceNumber.code(), 0, 0], &json!(4)),
            "{topic}"
        );
    }
}

#[test]
fn a_reader_gets_to_the_end_offset_across_a_final_gap() {
    let (broker, mut kafka) = start(json!({"cleanup": "compact", "tombstone_grace_ms": 0}));
    for (key, value) in [("kept", Some("1")), ("gone", Some("2")), ("gone", None)] {
        kafka.produce("s", 0, keyed(key, value)).unwrap();
    }
    eventually("the tombstone is gone", || {
        broker.post("s/compact", "").is(200);
        broker.get("s").is(200)["records"] == 1
    });
    for (from, records, next) in [(0, 1, Some(3)), (1, 0, Some(3)), (3, 0, None)] {
        let part = kafka.fetch("s", from);
        assert_eq!(
            (records_in(&part).len(), reached(&part), part.high_watermark),
            (records, next, 3)
        );
    }
}

#[test]
fn test_messages_that_retention_has_removed_put_no_offset_out_of_range() {
    let (broker, mut kafka) = start(json!({"retention": {"max_age_ms": 60_000}}));
    kafka.produce("s", 0, values(&["a"])).unwrap();
    (0..2).for_each(|_| drop(broker.post("/v1/test-messages", json!({"stream": "s"})).is(200)));
    broker.set_clock_minutes(2);
    eventually("all are gone", || broker.get("s").is(200)["records"] == 0);
    assert_eq!(
        [kafka.fetch("s", 0).error_code, kafka.fetch("s", 1).error_code],
        [Code::OffsetOutOfRange.code(), 0]
    );
    kafka.produce("s", 0, values(&["b"])).unwrap();
    assert_eq!(records_in(&kafka.fetch("s", 1))[0].offset, 3);
}

#[test]
fn what_splitting_a_batch_would_not_help_is_not_called_too_large() {
    let (_broker, mut kafka) =
        start(json!({"when_full": "reject", "retention": {"max_bytes": 100_000}}));
    let headers = [(text("h"), Some("x".repeat(1 << 20).into()))].into_iter().collect();
    let refused = kafka.produce("s", 0, batch([record("a"), Record { headers, ..record("b") }]));
    assert_eq!(refused, Err(Code::InvalidRecord.code()));
    assert_eq!(
        kafka.produce("s", 0, values(&[&*"x".repeat(60_000); 2])),
        Err(Code::RecordListTooLarge.code())
    );
}

#[test]
fn a_topic_drops_records_for_room_only_if_it_is_given_a_size() {
    let (broker, mut kafka) = start(json!({}));
    let limit = |name: &str| {
        let info = broker.get(name).is(200);
        (
            info["retention"]["max_bytes"].as_u64().unwrap(),
            info["when_full"].as_str().unwrap().to_owned(),
        )
    };
    kafka.call(7, &topic("plain", (1, 1), &[]));
    kafka.call(7, &topic("sized", (1, 1), &[("retention.bytes", "5000")]));
    kafka.call(12, &metadata_request(&["automatic"]));
    assert_eq!(
        ["plain", "automatic", "sized"].map(limit),
        [(1 << 50, "reject".into()), (1 << 50, "reject".into()), (5000, "drop_oldest".into())]
    );
    for policy in ["compact", "delete"] {
        kafka.call(1, &alter_request("s", &[(0, "cleanup.policy", policy)]));
    }
    kafka.call(1, &alter_request("plain", &[(0, "retention.bytes", "5000")]));
    assert_eq!(
        ["s", "plain"].map(limit),
        [(10 << 30, "reject".into()), (5000, "drop_oldest".into())]
    );
}

#[test]
fn a_producer_keeps_its_own_rule_for_keys_unless_http_has_placed_them() {
    let (broker, mut kafka) = start(json!({"partitions": 2, "cleanup": "compact"}));
    broker.create("changelog", json!({"partitions": 2, "cleanup": "compact"}));
    let own = broker.publish("s", json!({"key": "k", "payload": 1})).is(201)["partition"]
        .as_i64()
        .unwrap() as i32;
    assert_eq!(kafka.produce("s", 1 - own, keyed("k", None)), Err(Code::PolicyViolation.code()));
    assert_eq!(kafka.produce("s", own, keyed("k", None)), Ok(1));
    for partition in [0, 1, 0] {
        kafka.produce("changelog", partition, keyed("k", Some("v"))).unwrap();
    }
    assert_eq!(
        kafka.call(3, &grow_request("changelog", 3)).results[0].error_code,
        Code::PolicyViolation.code()
    );
}

#[test]
fn a_guarded_broker_makes_no_topic_for_a_typo_and_deletes_nothing_past_its_admin_port() {
    let broker =
        Broker::guarded("api-key", &["--admin-listen", &mq_harness::private_address().to_string()])
            .with_kafka();
    broker.create_all(&["s"]);
    broker.fill("s", 0, [1]);
    let mut kafka = broker.kafka();
    kafka.sign_in(mq_harness::ADMIN_KEY);
    assert_eq!(
        kafka.call(12, &metadata_request(&["typo"])).topics[0].error_code,
        Code::UnknownTopicOrPartition.code()
    );
    let purged = kafka.call(2, &purge_request("s", 1)).topics[0].partitions[0].error_code;
    let deleted = kafka
        .call(5, &build!(DeleteTopicsRequest { topic_names: vec![text("s")] }))
        .responses
        .remove(0);
    assert_eq!([purged, deleted.error_code], [Code::TopicAuthorizationFailed.code(); 2]);
    assert_has(&deleted.error_message.unwrap(), &["--admin-listen"]);
    assert_eq!(broker.payloads("s"), json!([1]));
}
