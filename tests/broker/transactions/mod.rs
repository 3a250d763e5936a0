//! Transactions, over Kafka's protocol and over ours.

mod faults;
mod features;
mod http;
mod kafka;

use std::collections::BTreeMap;

use kafka_protocol::{ResponseError as Code, messages::*};
use mq_api::build;
use mq_harness::{
    Api, Broker, Cluster, assert_has, column, eventually, kafka::*, kafka_transactions::Producer,
    payloads_of,
};
use serde_json::{Value, json};

/// A transactional producer with its connection.
pub struct Client {
    kafka: Kafka,
    producer: Producer,
    sequences: BTreeMap<(String, i32), i32>,
}

/// Calls until the answer is not one of those that clients retry.
fn persist(mut call: impl FnMut() -> i16) -> i16 {
    let retried = [
        Code::CoordinatorLoadInProgress,
        Code::CoordinatorNotAvailable,
        Code::ConcurrentTransactions,
        Code::NotLeaderOrFollower,
    ];
    let mut code = 0;
    eventually("the answer is final", || {
        code = call();
        retried.iter().all(|it| it.code() != code)
    });
    code
}

impl Client {
    fn new(broker: &Broker, name: &str) -> Self {
        Self::with_timeout(broker, name, 60_000)
    }

    pub fn with_timeout(broker: &Broker, name: &str, timeout_ms: i32) -> Self {
        let (mut kafka, mut answer) = (broker.kafka(), InitProducerIdResponse::default());
        let code = persist(|| {
            answer = kafka.call(4, &Producer::init_request(name, timeout_ms));
            answer.error_code
        });
        assert_eq!(code, 0);
        Self { kafka, producer: Producer::of(name, &answer), sequences: BTreeMap::new() }
    }

    fn add(&mut self, (topic, partition): (&str, i32)) -> i16 {
        persist(|| {
            let answer = self.kafka.call(3, &self.producer.add_request(topic, partition));
            answer.results_by_topic_v3_and_below[0].results_by_partition[0].partition_error_code
        })
    }

    fn produce(&mut self, place: (&str, i32), value: &str) -> i16 {
        let sequence = self.sequences.entry((place.0.to_owned(), place.1)).or_default();
        let request = self.producer.produce_request(place, *sequence, value);
        let code = persist(|| {
            self.kafka.call(11, &request).responses[0].partition_responses[0].error_code
        });
        *sequence += i32::from(code == 0);
        code
    }

    #[track_caller]
    pub fn write(&mut self, topic: &str, value: &str) {
        assert_eq!([self.add((topic, 0)), self.produce((topic, 0), value)], [0, 0]);
    }

    /// For the group `g`.
    #[track_caller]
    fn commit_offset(&mut self, topic: &str, offset: i64) {
        assert_eq!(
            persist(|| self.kafka.call(3, &self.producer.add_offsets_request("g")).error_code),
            0
        );
        let request = self.producer.commit_request("g", topic, offset);
        assert_eq!(persist(|| self.kafka.call(3, &request).topics[0].partitions[0].error_code), 0);
    }

    fn end(&mut self, commits: bool) -> i16 {
        persist(|| self.kafka.call(3, &self.producer.end_request(commits)).error_code)
    }

    #[track_caller]
    pub fn transact(&mut self, topic: &str, value: &str, commits: bool) {
        self.write(topic, value);
        assert_eq!(self.end(commits), 0);
    }
}

fn start(settings: Value) -> (Broker, Client) {
    let broker = Broker::stopped(&[]).with_kafka();
    broker.create("s", settings);
    let client = Client::new(&broker, "t");
    (broker, client)
}

/// What a `read_committed` consumer gets from partition 0.
fn committed(broker: &Broker, topic: &str) -> Vec<String> {
    fetched(broker, topic, 1)
}

fn fetched(broker: &Broker, topic: &str, isolation_level: i8) -> Vec<String> {
    let (mut kafka, mut values) = (broker.kafka(), Vec::new());
    let request = fetch_request(topic, &[0]).with_isolation_level(isolation_level);
    let code = persist(|| {
        let part = kafka.call(12, &request).responses.remove(0).partitions.remove(0);
        let records = if part.error_code == 0 { records_in(&part) } else { Vec::new() };
        values = records
            .into_iter()
            .map(|it| String::from_utf8(it.value.unwrap().into()).unwrap())
            .collect();
        part.error_code
    });
    assert_eq!(code, 0);
    values
}

/// The offset of the group `g`, once no transaction may change it.
fn stable_offset(broker: &Broker, topic: &str) -> Result<i64, i16> {
    let request = committed_request("g", topic).with_require_stable(true);
    let part = broker.kafka().call(7, &request).topics.remove(0).partitions.remove(0);
    if part.error_code == 0 { Ok(part.committed_offset) } else { Err(part.error_code) }
}

fn read(api: &Api, stream: &str) -> Value {
    column(&api.read_all(stream, 0).0, "payload")
}
