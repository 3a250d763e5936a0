//! Producing and fetching.

use kafka_protocol::records::Record;
use mq_harness::Cluster;

use super::*;

fn offsets_in(part: &fetch_response::PartitionData) -> Vec<i64> {
    records_in(part).iter().map(|it| it.offset).collect()
}

fn find(kafka: &mut Kafka, time: i64) -> (i64, i64) {
    let found = kafka.call(6, &offsets_request("s", time)).topics.remove(0).partitions.remove(0);
    (found.offset, found.timestamp)
}

#[test]
fn a_record_is_the_same_through_kafka_and_http_and_is_leased_and_traced() {
    let (mut broker, mut kafka) = start(json!({}));
    let queue = broker.subscribe("s", "q", json!({}));
    let headers = [("h", None), ("mq-message-id", Some("m")), ("mq-type", Some("a.b"))]
        .map(|(name, value)| (name.into(), value.map(Into::into)));
    let sent = [
        Record { key: Some(vec![0xff].into()), headers: headers.into(), ..record("text") },
        Record { value: None, key: Some("".into()), timestamp: 5, ..record("") },
        Record { value: Some(vec![0xff, 0].into()), ..record("") },
    ];
    assert_eq!(kafka.produce("s", 0, batch(sent.clone())), Ok(0));
    let leased = queue.receive(3);
    let first = ["message_id", "type", "payload", "key_base64", "producer_timestamp"]
        .map(|field| &leased[0]["record"][field]);
    assert_eq!(json!(first), json!(["m", "a.b", "text", "/w==", "1970-01-01T00:00:01.000Z"]));
    assert_eq!(leased[2]["record"]["payload_base64"], "/wA=");
    queue.settle("ack", &leased);
    assert_has(&broker.steps("m"), &["published", "acked"]);

    broker.publish("s", json!({"payload": {"a": 1}, "key": "k", "correlation_id": "c"})).is(201);
    broker.crash_and_restart();
    let read = records_in(&broker.kafka().fetch("s", 0));
    let content = |it: &Record| {
        (it.key.clone(), it.value.clone(), it.timestamp, Vec::from_iter(it.headers.clone()))
    };
    assert_eq!(Vec::from_iter(read[..3].iter().map(content)), sent.each_ref().map(content));
    assert_eq!(
        (&read[3].value, &read[3].headers[&b"mq-correlation-id"[..]]),
        (&Some(r#"{"a":1}"#.into()), &Some("c".into()))
    );
}

pub fn numbered((producer_id, producer_epoch): (i64, i16), sequence: i32) -> bytes::Bytes {
    batch(["a", "b"].map(|it| Record { producer_id, producer_epoch, sequence, ..record(it) }))
}

pub fn new_producer(kafka: &mut Kafka) -> i64 {
    kafka.call(4, &build!(InitProducerIdRequest { transactional_id: None })).producer_id.0
}

#[test]
fn an_idempotent_producer_is_held_to_its_sequence_and_epoch_through_a_crash() {
    let (mut broker, mut kafka) = start(json!({}));
    let id = new_producer(&mut kafka);
    assert_ne!(id, new_producer(&mut kafka));
    let out_of_order = Err(Code::OutOfOrderSequenceNumber.code());
    broker.steer("pause", "stream:s");
    assert_eq!(kafka.produce("s", 0, numbered((id, 0), 0)), Err(Code::NotEnoughReplicas.code()));
    broker.steer("resume", "stream:s");
    assert_eq!(kafka.produce("s", 0, numbered((id, 0), 2)), out_of_order);
    (0..6).for_each(|turn| {
        assert_eq!(kafka.produce("s", 0, numbered((id, 0), 2 * turn)), Ok(2 * i64::from(turn)))
    });
    broker.crash_and_restart();
    let mut kafka = broker.kafka();
    for (epoch, sequence, expected) in [
        (0, 2, Ok(2)),
        (0, 10, Ok(10)),
        (0, 0, out_of_order),
        (0, 14, out_of_order),
        (1, 12, out_of_order),
        (1, 0, Ok(12)),
        (0, 12, Err(Code::InvalidProducerEpoch.code())),
    ] {
        assert_eq!(
            kafka.produce("s", 0, numbered((id, epoch), sequence)),
            expected,
            "{epoch} {sequence}"
        );
    }
    // One from before the stream may start anywhere, but not behind a refused batch. Its numbers wrap.
    broker.steer("pause", "stream:s");
    kafka.produce("s", 0, numbered((7, 0), i32::MAX - 1)).unwrap_err();
    broker.steer("resume", "stream:s");
    assert_eq!(kafka.produce("s", 0, numbered((7, 0), 2)), out_of_order);
    assert_eq!(kafka.produce("s", 0, numbered((7, 0), i32::MAX - 1)), Ok(14));
    assert_eq!(kafka.produce("s", 0, numbered((7, 0), 0)), Ok(16));
    assert_eq!(broker.payloads("s").as_array().unwrap().len(), 18);
}

#[test]
fn each_refusal_has_the_code_that_makes_a_client_retry_or_stop() {
    let (broker, mut kafka) = start(json!({"max_record_bytes": 10}));
    broker.create("keyed", json!({"cleanup": "compact"}));
    broker.create("full", json!({"when_full": "reject", "retention": {"max_bytes": 120}}));
    broker.create("checked", json!({}));
    broker.define("detours/d", json!({"stream": "checked", "steps": [{"validate": {"schema": false}}], "on_failure": "reject"}));
    broker.steer("enable", "detour:d");
    let (good, mut flipped) = (values(&["a"]), values(&["a"]).to_vec());
    flipped[65] ^= 1;
    assert_eq!(kafka.produce("full", 0, good.clone()), Ok(0));
    for (topic, partition, records, code) in [
        ("absent", 0, good.clone(), Code::UnknownTopicOrPartition),
        ("s", 1, good.clone(), Code::UnknownTopicOrPartition),
        ("s", -1, good.clone(), Code::UnknownTopicOrPartition),
        ("a b", 0, good.clone(), Code::InvalidTopicException),
        ("s", 0, values(&["a", "eleven bytes"]), Code::MessageTooLarge),
        ("s", 0, flipped.into(), Code::CorruptMessage),
        ("s", 0, good.repeat(2).into(), Code::InvalidRecord),
        ("s", 0, Default::default(), Code::InvalidRecord),
        ("s", 0, batch([Record { transactional: true, ..record("a") }]), Code::InvalidRecord),
        ("keyed", 0, good.clone(), Code::InvalidRecord),
        ("checked", 0, good.clone(), Code::InvalidRecord),
        ("full", 0, good.clone(), Code::NotEnoughReplicas),
    ] {
        assert_eq!(kafka.produce(topic, partition, records), Err(code.code()), "{topic} {code:?}");
    }
    let request = produce_request("s", 0, good);
    let code = |it: ProduceResponse| it.responses[0].partition_responses[0].error_code;
    assert_eq!(code(kafka.call(3, &request.with_acks(2))), Code::InvalidRequiredAcks.code());
    assert_eq!(broker.payloads("s"), json!([]));
    assert_has(
        &broker.get("/metrics").text,
        &[r#"mq_kafka_errors_total{api="Produce",code="3"} 3"#],
    );
}

#[test]
fn without_acks_there_is_no_answer_and_a_failure_closes_the_connection() {
    let (broker, mut kafka) = start(json!({}));
    kafka.send(9, &produce_request("s", 0, values(&["a"])).with_acks(0));
    assert_eq!(kafka.produce("s", 0, values(&["b"])), Ok(1));
    kafka.send(9, &produce_request("absent", 0, values(&["c"])).with_acks(0));
    assert_eq!((kafka.receive_frame(), broker.payloads("s")), (None, json!(["a", "b"])));
}

#[test]
fn requests_behind_a_waiting_fetch_are_served_meanwhile_and_answered_in_order() {
    let (_broker, mut kafka) = start(json!({}));
    kafka.send(12, &fetch_request("s", &[0]).with_max_wait_ms(300_000).with_min_bytes(20_000));
    (0..20).for_each(|_| kafka.send(11, &produce_request("s", 0, values(&[&"x".repeat(1000)]))));
    assert_eq!(
        offsets_in(&kafka.receive::<FetchRequest>(12).responses[0].partitions[0]),
        Vec::from_iter(0..20)
    );
    (0..20).for_each(|offset| {
        assert_eq!(
            kafka.receive::<ProduceRequest>(11).responses[0].partition_responses[0].base_offset,
            offset
        )
    });
}

#[test]
fn a_fetch_keeps_to_its_byte_limits_but_always_gets_one_record() {
    let (mut broker, mut kafka) = start(json!({"partitions": 2}));
    (0..2).for_each(|partition| {
        assert_eq!(kafka.produce("s", partition, values(&[&*"x".repeat(1000); 5])), Ok(0))
    });
    for (max_bytes, each, expected) in
        [(1, 1, [1, 0]), (99_999, 2500, [2, 2]), (7000, 99_999, [5, 1])]
    {
        let mut request = fetch_request("s", &[0, 0]).with_max_bytes(max_bytes);
        request.topics[0].partitions.iter_mut().for_each(|it| it.partition_max_bytes = each);
        assert_eq!(
            Vec::from_iter(
                kafka.call(4, &request).responses[0]
                    .partitions
                    .iter()
                    .map(|it| records_in(it).len())
            ),
            expected
        );
    }
    broker
        .command_with(
            "purge",
            "stream:s",
            json!({"confirm": "stream:s", "reason": "r", "before_offset": 2}),
        )
        .is(200);
    [1, 6, -1].into_iter().for_each(|offset| {
        assert_eq!(kafka.fetch("s", offset).error_code, Code::OffsetOutOfRange.code())
    });
    let (part, incremental) =
        (kafka.fetch("s", 2), fetch_request("s", &[]).with_session_id(3).with_session_epoch(1));
    assert_eq!(
        (part.log_start_offset, part.high_watermark, offsets_in(&part)),
        (2, 5, vec![2, 3, 4])
    );
    assert_eq!(kafka.call(7, &incremental).error_code, Code::FetchSessionIdNotFound.code());

    kafka.send(12, &fetch_request("s", &[5]).with_max_wait_ms(300_000));
    eventually("it waits", || {
        broker.get("/metrics").text.contains(r#"mq_kafka_requests_total{api="Fetch"} 9"#)
    });
    broker.stop();
    assert_eq!(kafka.receive::<FetchRequest>(12).responses[0].partitions[0].error_code, 0);
}

#[test]
fn hidden_records_leave_gaps_and_no_lag_and_a_time_is_the_producers() {
    let (broker, mut kafka) = start(json!({"segment_bytes": 1024}));
    for timestamp in [300, 100, 500, 400] {
        kafka.produce("s", 0, batch([Record { timestamp, ..record(&"x".repeat(600)) }])).unwrap();
        broker.publish("s", json!({"payload": 1, "test": true})).is(201);
    }
    let part = kafka.fetch("s", 0);
    assert_eq!((offsets_in(&part), part.high_watermark), (vec![0, 2, 4, 6], 7));
    assert_eq!(
        [-2, -1, 0, 301, 500, 501].map(|time| find(&mut kafka, time)),
        [(0, -1), (7, -1), (0, 300), (4, 500), (4, 500), (-1, -1)]
    );
    broker.publish("s", json!({"payload": 1})).is(201);
    assert_eq!(find(&mut kafka, 501).0, 8);
}

#[test]
fn in_a_cluster_metadata_names_the_leader_and_a_retry_at_another_node_stores_nothing_twice() {
    let mut cluster = Cluster::with_kafka();

    let leader_by = |node: &Broker| {
        let metadata = node.kafka().call(12, &metadata_request(&["s"]));
        let partition = &metadata.topics[0].partitions[0];
        (
            metadata
                .brokers
                .iter()
                .find(|it| it.node_id == partition.leader_id)
                .map(|it| it.host.to_string()),
            partition.isr_nodes.len(),
        )
    };
    let leader = cluster.leader_of("s");
    let (other, id) = ((leader + 1) % 3, new_producer(&mut cluster[leader].kafka()));
    assert_eq!(leader_by(&cluster[other]), (Some(cluster[leader].address.ip().to_string()), 3));
    assert_eq!(cluster[leader].kafka().produce("s", 0, numbered((id, 0), 0)), Ok(0));
    assert_eq!(commit(&mut cluster[leader].kafka(), ("", -1), "s", 1), 0);
    let joined = cluster[0].kafka().call(3, &join_request("h", "", "s"));
    let heartbeat = build!(HeartbeatRequest {
        group_id: text("h"),
        member_id: joined.member_id,
        generation_id: 1
    });
    assert!(cluster.iter().all(|node| node.kafka().call(4, &heartbeat).error_code == 0));
    assert_eq!(
        cluster
            .iter()
            .map(|node| node.kafka().call(4, &ListGroupsRequest::default()).groups.len())
            .sum::<usize>(),
        2
    );

    cluster[leader].kill();
    eventually("another leads", || cluster[other].get("s/records").status == 200);
    let mut kafka = cluster[other].kafka();
    assert_eq!(
        [0, 2].map(|sequence| kafka.produce("s", 0, numbered((id, 0), sequence))),
        [Ok(0), Ok(2)]
    );
    assert_eq!(
        kafka.call(7, &committed_request("g", "s")).topics[0].partitions[0].committed_offset,
        1
    );
    eventually("metadata follows", || {
        leader_by(&cluster[other])
            == (Some(cluster[cluster.leader_of("s")].address.ip().to_string()), 2)
    });
}
