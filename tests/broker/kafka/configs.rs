//! The topic configs that promise something, and what tools ask of a topic.

use kafka_protocol::records::{Record, TimestampType};
use mq_harness::Cluster;

use super::{admin::*, *};

fn start_with(configs: &[(&str, &str)]) -> (Broker, Kafka) {
    let broker = Broker::stopped(&[]).with_kafka();
    let mut kafka = broker.kafka();
    let created = kafka.call(7, &topic("s", (1, 1), configs)).topics.remove(0);
    assert_eq!(created.error_code, 0, "{:?}", created.error_message);
    (broker, kafka)
}

fn keyed(value: &str) -> bytes::Bytes {
    batch([Record { key: Some("k".into()), ..record(value) }])
}

#[test]
fn special_values_read_back_after_a_crash() {
    let given = [
        ("local.retention.ms", "-2"),
        ("local.retention.bytes", "-2"),
        ("retention.bytes", "-1"),
        ("retention.ms", "9223372036854775807"),
        ("segment.bytes", "100"),
        ("max.message.bytes", "2147483647"),
        ("cleanup.policy", "delete,compact"),
        ("min.cleanable.dirty.ratio", "0.01"),
    ];
    let (mut broker, _) = start_with(&given);
    broker.crash_and_restart();
    let all = broker.kafka().call(4, &describe_request("s")).results.remove(0).configs;
    for (name, value) in given {
        assert_eq!(all.iter().find(|it| *it.name == *name).unwrap().value.as_deref(), Some(value));
    }
}

#[test]
fn compaction_waits_for_the_least_lag_and_comes_by_the_most() {
    let lags = [
        ("cleanup.policy", "compact"),
        ("min.compaction.lag.ms", "60000"),
        ("max.compaction.lag.ms", "120000"),
    ];
    let (broker, mut kafka) = start_with(&lags);
    for value in ["old", "new"] {
        kafka.produce("s", 0, keyed(value)).unwrap();
    }
    broker.post("s/compact", "").is(200);
    assert_eq!(broker.get("s").is(200)["records"], 2);
    broker.set_clock_minutes(3);
    broker.until("streams/s", "records", 1);
}

#[test]
fn a_segment_is_closed_by_its_age() {
    let (broker, mut kafka) = start_with(&[("segment.ms", "60000")]);
    kafka.produce("s", 0, values(&["a"])).unwrap();
    broker.set_clock_minutes(2);
    eventually("there is a second", || {
        kafka.produce("s", 0, values(&["b"])).unwrap();
        broker.stream_files(".seg").len() > 1
    });
}

#[test]
fn a_timestamp_is_replaced_or_bounded_as_the_topic_says() {
    let (_broker, mut kafka) = start_with(&[("message.timestamp.type", "LogAppendTime")]);
    let stored = kafka.call(11, &produce_request("s", 0, values(&["a"]))).responses.remove(0);
    let (time, read) =
        (stored.partition_responses[0].log_append_time_ms, records_in(&kafka.fetch("s", 0)));
    assert!(time > 1000);
    assert_eq!((read[0].timestamp, read[0].timestamp_type), (time, TimestampType::LogAppend));

    let bounds = [
        (0, "message.timestamp.type", "CreateTime"),
        (0, "message.timestamp.before.max.ms", "3600000"),
    ];
    assert_eq!(kafka.call(1, &alter_request("s", &bounds)).responses[0].error_code, 0);
    let records = batch([
        Record { timestamp: time, ..record("now") },
        Record { timestamp: time - 7_200_000, ..record("old") },
    ]);
    let refused = kafka
        .call(11, &produce_request("s", 0, records))
        .responses
        .remove(0)
        .partition_responses
        .remove(0);
    assert_eq!(
        (refused.error_code, refused.record_errors[0].batch_index),
        (Code::InvalidTimestamp.code(), 1)
    );
}

#[test]
fn a_publish_needs_as_many_replicas_as_the_topic_asks_for() {
    let mut cluster = Cluster::with_kafka();
    let leader = cluster.leader_of("s");
    let mut kafka = cluster[leader].kafka();
    assert_eq!(
        kafka.call(1, &alter_request("s", &[(0, "min.insync.replicas", "3")])).responses[0]
            .error_code,
        0
    );
    assert_eq!(kafka.produce("s", 0, values(&["a"])), Ok(0));
    cluster[(leader + 1) % 3].kill();
    let request = produce_request("s", 0, values(&["b"])).with_timeout_ms(100);
    eventually("it is refused", || {
        let code = kafka.call(11, &request).responses[0].partition_responses[0].error_code;
        assert_ne!(code, 0);
        code == Code::NotEnoughReplicas.code()
    });
    assert_eq!(cluster[leader].publish("s", json!({"payload": 1})).status, 503);
    cluster[(leader + 1) % 3].launch();
    eventually("it is taken again", || kafka.produce("s", 0, values(&["c"])).is_ok());
}

#[test]
fn a_fetch_is_compressed_as_the_topic_says_and_large_keys_come_back() {
    let (_broker, mut kafka) = start_with(&[("compression.type", "gzip")]);
    let long = bytes::Bytes::from("x".repeat(300_000));
    let headers = [(text("h"), Some(long.clone()))].into_iter().collect();
    kafka
        .produce("s", 0, batch([Record { key: Some(long.clone()), headers, ..record("a") }]))
        .unwrap();
    let fetched = kafka.fetch("s", 0).records.unwrap();
    assert!(fetched[22] & 7 == 1 && fetched.len() < 10_000);
    let mut plain = Vec::new();
    std::io::Read::read_to_end(&mut flate2::read::GzDecoder::new(&fetched[61..]), &mut plain)
        .unwrap();
    assert!(plain.len() > 2 * long.len());
}

#[test]
fn a_fetch_session_answers_only_with_what_has_changed() {
    let (broker, mut kafka) = start(json!({"partitions": 2}));
    let first = kafka.call(12, &fetch_request("s", &[0, 0]).with_session_epoch(0));
    assert!(first.session_id != 0 && first.responses[0].partitions.len() == 2);
    broker.fill("s", 1, ["a"]);
    let next = build!(FetchRequest { session_id: first.session_id, session_epoch: 1 });
    let parts = kafka.call(12, &next).responses.remove(0).partitions;
    assert_eq!((parts.len(), parts[0].partition_index, records_in(&parts[0]).len()), (1, 1, 1));
    assert_eq!(kafka.call(12, &next).error_code, Code::InvalidFetchSessionEpoch.code());
}

#[test]
fn ids_tell_apart_clusters_and_topics_of_one_name() {
    let ((mut broker, _), (other, _)) = (start(json!({})), start(json!({})));
    let ids = |broker: &Broker| {
        let answer = broker.kafka().call(12, &metadata_request(&["s"]));
        (answer.cluster_id.unwrap(), answer.topics[0].topic_id)
    };
    let first = ids(&broker);
    assert_ne!(first.0, ids(&other).0);
    broker.crash_and_restart();
    assert_eq!(first, ids(&broker));
    broker.call("DELETE", "s", "").is(204);
    broker.create("s", json!({}));
    let mut by_id = fetch_request("", &[0]);
    by_id.topics[0].topic_id = first.1;
    assert_eq!(
        broker.kafka().call(16, &by_id).responses[0].partitions[0].error_code,
        Code::UnknownTopicId.code()
    );
}

#[test]
fn the_record_with_the_latest_timestamp_is_found() {
    let (_broker, mut kafka) = start(json!({}));
    kafka
        .produce("s", 0, batch([5, 9, 7].map(|timestamp| Record { timestamp, ..record("a") })))
        .unwrap();
    let found = kafka.call(7, &offsets_request("s", -3)).topics.remove(0).partitions.remove(0);
    assert_eq!((found.offset, found.timestamp), (1, 9));
}

#[test]
fn endless_retention_is_kept_through_a_change_of_policy() {
    for policy in ["compact", "compact,delete"] {
        let (broker, mut kafka) = start_with(&[("cleanup.policy", policy), ("retention.ms", "-1")]);
        let all = kafka.call(4, &describe_request("s")).results.remove(0).configs;
        let value = |name: &str| all.iter().find(|it| *it.name == *name).unwrap().value.as_deref();
        assert_eq!([value("cleanup.policy"), value("retention.ms")], [Some(policy), Some("-1")]);
        kafka.call(1, &alter_request("s", &[(0, "cleanup.policy", "delete")]));
        assert!(broker.get("s").is(200)["retention"]["max_age_ms"].as_u64().unwrap() > 1 << 40);
    }
}

#[test]
fn a_topic_without_a_number_gets_the_brokers_default_partitions() {
    let broker = Broker::stopped(&["--kafka-partitions", "3"]).with_kafka();
    let mut kafka = broker.kafka();
    assert_eq!(kafka.call(12, &metadata_request(&["asked-for"])).topics[0].partitions.len(), 3);
    assert_eq!(kafka.call(7, &topic("created", (-1, -1), &[])).topics[0].num_partitions, 3);
}

#[test]
fn a_new_leader_has_a_new_epoch_and_fences_fetches_with_the_old_one() {
    let mut cluster = Cluster::with_kafka();
    let leader = cluster.leader_of("s");
    let mut kafka = cluster[(leader + 1) % 3].kafka();
    let epoch = |kafka: &mut Kafka| {
        kafka.call(12, &metadata_request(&["s"])).topics[0].partitions[0].leader_epoch
    };
    let mut request = fetch_request("s", &[0]);
    let old = epoch(&mut kafka);
    request.topics[0].partitions[0].current_leader_epoch = old;
    assert_eq!(kafka.call(12, &request).responses[0].partitions[0].error_code, 0);
    cluster[leader].kill();
    eventually("it is fenced", || {
        kafka.call(12, &request).responses[0].partitions[0].error_code
            == Code::FencedLeaderEpoch.code()
    });
    assert!(epoch(&mut kafka) > old);
}
