//! Transactions over two streams, checked for aborted reads, lost writes and torn commits.

use kafka_protocol::ResponseError as Code;
use mq_harness::{column, kafka::committed_request, kafka_transactions::Producer};
use serde_json::{Value, json};

use super::User;

/// What a producer gets once its transaction has timed out.
const ABORTED: [Code; 3] =
    [Code::ProducerFenced, Code::InvalidProducerEpoch, Code::InvalidTxnState];

impl User<'_> {
    /// `None` if it has timed out, which a long fault can cause.
    fn write_in(&self, producer: &Producer, topics: &[String; 2], turn: i32) -> Option<()> {
        for topic in topics {
            self.kafka_unless(&ABORTED, (3, &producer.add_request(topic, 0)), |it| {
                it.results_by_topic_v3_and_below[0].results_by_partition[0].partition_error_code
            })?;
            let request = producer.produce_request((topic, 0), turn, &format!("v{turn}"));
            self.kafka_unless(&ABORTED, (11, &request), |it| {
                it.responses[0].partition_responses[0].error_code
            })?;
        }
        self.kafka_unless(&ABORTED, (3, &producer.add_offsets_request(&self.name)), |it| {
            it.error_code
        })?;
        let commit = producer.commit_request(&self.name, &topics[0], turn.into());
        self.kafka_unless(&ABORTED, (3, &commit), |it| it.topics[0].partitions[0].error_code)
            .map(drop)
    }
}

pub fn over_kafka(user: &User<'_>) -> Option<()> {
    let topics = ["a", "b"].map(|role| user.stream(role, json!({})));
    let timeout_ms = [4000, 120_000][fastrand::usize(..2)];
    let start = Producer::init_request(&user.name, timeout_ms);
    let producer = Producer::of(&user.name, &user.kafka((4, &start), |it| it.error_code));
    let (mut expected, mut offset) = (Vec::new(), -1);
    for turn in 0..3 {
        let mut is_alive = user.write_in(&producer, &topics, turn).is_some();
        for topic in &topics {
            let seen = user.payloads(topic);
            assert!(
                expected.starts_with(seen.as_array()?),
                "{}: read {seen} in turn {turn}",
                user.name
            );
        }
        let commits = fastrand::u8(..3) > 0;
        user.of.hold_back();
        let end = producer.end_request(commits);
        is_alive = is_alive && user.kafka_unless(&ABORTED, (3, &end), |it| it.error_code).is_some();
        if !is_alive {
            break;
        }
        if commits {
            expected.push(json!(format!("v{turn}")));
            offset = turn;
        }
    }
    let look = committed_request(&user.name, &topics[0]).with_require_stable(true);
    let found = user.kafka((7, &look), |it| match it.error_code {
        0 => it.topics[0].partitions[0].error_code,
        code => code,
    });
    user.expect(json!(found.topics[0].partitions[0].committed_offset), json!(offset));
    for topic in &topics {
        user.expect(user.settled_payloads(topic), json!(expected));
    }
    Some(())
}

impl User<'_> {
    /// All that is committed. A record behind the transactions shows only once those have ended.
    fn settled_payloads(&self, stream: &str) -> Value {
        self.publish(stream, [json!({"payload": "end"})]);
        self.until("its transactions have ended", || {
            let mut all = self.payloads(stream).as_array()?.clone();
            all.remove(all.iter().position(|it| it == "end")?);
            Some(all.into())
        })
    }
}

/// The records have no ids, so only the delivery keeps a repeated call from storing them twice.
pub fn in_one_call(user: &User<'_>) -> Option<()> {
    let [source, a, b] = ["in", "a", "b"].map(|role| user.stream(role, json!({})));
    let queue = format!("{source}/subscriptions/q");
    user.define(&queue, json!({"lease_ms": 3000, "max_deliveries": 1000}))?;
    user.fill(&source, 0..2);
    user.until("all jobs are done", || {
        let asked = json!({"consumer_id": "c", "max_records": 1});
        let deliveries = user.post(&format!("{queue}/receive"), asked)["deliveries"].take();
        if let Some(payload) = deliveries.get(0).map(|it| &it["record"]["payload"]) {
            let publish =
                [&a, &b].map(|it| json!({"stream": it, "records": [{"payload": payload}]}));
            let ids = column(&deliveries, "delivery_id");
            let settle = [json!({"stream": source, "subscription": "q", "delivery_ids": ids})];
            let answer = user.repeat(
                "POST",
                "/v1/transactions",
                json!({"publish": publish, "settle": settle}),
            );
            assert!(matches!(answer.status, 201 | 409), "{}: {}", user.name, answer.text);
        }
        let counts = user.get(&queue);
        (counts["acked"] == 2).then_some(())
    });
    for stream in [a, b] {
        let mut results = user.settled_payloads(&stream);
        results.as_array_mut()?.sort_by_key(Value::as_u64);
        user.expect(results, json!([0, 1]));
    }
    Some(())
}
