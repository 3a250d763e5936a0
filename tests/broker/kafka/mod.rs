//! Kafka's protocol, by its specification. `tests/interop` has real clients.

mod access;
mod admin;
mod configs;
mod expectations;
mod fences;
mod groups;
mod heartbeats;
mod records;
mod samples;
mod wire;

use kafka_protocol::{
    ResponseError as Code,
    messages::{join_group_request::*, list_offsets_request::*, metadata_request::*, *},
};
use mq_api::build;
use mq_harness::{Broker, assert_has, column, eventually, kafka::*};
use serde_json::{Value, json};

/// A broker with the stream `s`, and a client of it.
fn start(settings: Value) -> (Broker, Kafka) {
    let broker = Broker::stopped(&[]).with_kafka();
    broker.create("s", settings);
    let kafka = broker.kafka();
    (broker, kafka)
}

fn values(all: &[&str]) -> bytes::Bytes {
    batch(all.iter().map(|it| record(it)))
}

fn metadata_request(names: &[&str]) -> MetadataRequest {
    build!(MetadataRequest {
        topics: Some(
            names.iter().map(|it| build!(MetadataRequestTopic { name: Some(text(it)) })).collect()
        )
    })
}

fn offsets_request(topic: &str, timestamp: i64) -> ListOffsetsRequest {
    let partitions = vec![build!(ListOffsetsPartition { timestamp })];
    build!(ListOffsetsRequest {
        topics: vec![build!(ListOffsetsTopic { name: text(topic), partitions })]
    })
}

/// A consumer's subscription to a topic, or with `partitions` its assignment.
fn consumer_bytes(topic: &str, partitions: Option<&[i32]>) -> bytes::Bytes {
    let numbers = partitions
        .into_iter()
        .flat_map(|all| [all.len() as i32].into_iter().chain(all.iter().copied()))
        .chain([-1]);
    [0, 0, 0, 0, 0, 1, 0, topic.len() as u8]
        .into_iter()
        .chain(topic.bytes())
        .chain(numbers.flat_map(i32::to_be_bytes))
        .collect()
}

fn join_request(group: &str, member: &str, topic: &str) -> JoinGroupRequest {
    let protocols = vec![build!(JoinGroupRequestProtocol {
        name: "range".into(),
        metadata: consumer_bytes(topic, None)
    })];
    build!(JoinGroupRequest {
        group_id: text(group),
        member_id: text(member),
        session_timeout_ms: 60_000,
        protocol_type: "consumer".into(),
        protocols
    })
}

/// Gives the group `g` one member, who has two partitions.
pub fn form_group(kafka: &mut Kafka, topic: &str) {
    groups::settle_alone(kafka, &join_request("g", "", topic), 3);
}

fn commit(kafka: &mut Kafka, who: (&str, i32), topic: &str, offset: i64) -> i16 {
    kafka.call(8, &commit_request("g", who, topic, offset)).topics[0].partitions[0].error_code
}
