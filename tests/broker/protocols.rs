//! One table of the broker's rules, run against every protocol. A new protocol joins [`Protocol`].

use std::sync::mpsc;

use kafka_protocol::{
    ResponseError as Code,
    messages::{
        CreatePartitionsRequest, CreateTopicsRequest, InitProducerIdRequest, OffsetCommitRequest,
        create_partitions_request::CreatePartitionsTopic,
        create_topics_request::CreatableTopic,
        offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic},
    },
    records::Record,
};
use mq_api::build;
use mq_harness::{Api, Broker, Session, eventually, kafka};
use serde_json::{Value, json};

use crate::tracing::{collector, spans_until};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Protocol {
    Http,
    WebSocket,
    Kafka,
}

/// What a refusal tells a client to do, since each protocol has its own codes.
#[derive(Debug, PartialEq, Eq)]
enum Refused {
    Denied,
    OverQuota,
    Invalid,
    RetryLater,
}

/// One principal's connections, which stay open from one call to the next.
struct Client {
    protocol: Protocol,
    api: Api,
    publishing: Option<Session>,
    consuming: Option<Session>,
    kafka: Option<(kafka::Kafka, i64)>,
}

fn by_code(error: &Value) -> Refused {
    match error["error"]["code"].as_str().unwrap() {
        "unauthenticated" | "forbidden" => Refused::Denied,
        "quota_exceeded" => Refused::OverQuota,
        "detour_rejected" | "invalid_request" | "offset_out_of_range" => Refused::Invalid,
        "paused" | "throttled" => Refused::RetryLater,
        _ => panic!("{error}"),
    }
}

fn by_kafka_code(code: i16) -> Refused {
    match Code::try_from_code(code).unwrap() {
        Code::TopicAuthorizationFailed => Refused::Denied,
        Code::PolicyViolation => Refused::OverQuota,
        Code::InvalidRecord | Code::InvalidPartitions | Code::OffsetOutOfRange => Refused::Invalid,
        Code::NotEnoughReplicas => Refused::RetryLater,
        other => panic!("{other:?}"),
    }
}

fn http_outcome(text: &str) -> Result<(), Refused> {
    let answer: Value = serde_json::from_str(text).unwrap();
    if answer["error"].is_null() { Ok(()) } else { Err(by_code(&answer)) }
}

fn kafka_outcome(code: i16) -> Result<(), Refused> {
    if code == 0 { Ok(()) } else { Err(by_kafka_code(code)) }
}

fn in_session(api: &Api, session: &mut Option<Session>, path: &str, message: Value) -> Value {
    let mut open = match session.take().map_or_else(|| api.try_session(path), Ok) {
        Ok(open) => open,
        Err(refusal) => return refusal.is(refusal.status),
    };
    let answer = open.call(message);
    *session = answer["error"].is_null().then_some(open);
    answer
}

impl Client {
    fn connect(broker: &Broker, protocol: Protocol, key: &str) -> Self {
        let kafka = (protocol == Protocol::Kafka).then(|| {
            let mut kafka = broker.kafka();
            assert_eq!(kafka.sign_in(key).error_code, 0);
            let producer = kafka
                .call(4, &build!(InitProducerIdRequest { transactional_id: None }))
                .producer_id
                .0;
            (kafka, producer)
        });
        Self { protocol, api: broker.with_key(key), publishing: None, consuming: None, kafka }
    }

    /// Gives the offset. The same `sequence` makes it a retry.
    fn publish(&mut self, sequence: i32, payload: &Value) -> Result<u64, Refused> {
        let batch = json!({"records": [{"payload": payload}], "producer": {"id": "p", "sequence": sequence}});
        let answer = match (self.protocol, &mut self.kafka) {
            (Protocol::WebSocket, _) => {
                in_session(&self.api, &mut self.publishing, "s/publish", batch)
            }
            (_, None) => {
                serde_json::from_str(&self.api.post("s/records/batch", batch).text).unwrap()
            }
            (_, Some((kafka, producer))) => {
                let record = Record {
                    producer_id: *producer,
                    producer_epoch: 0,
                    sequence,
                    ..kafka::record(&payload.to_string())
                };
                let mut request = kafka::produce_request("s", 0, kafka::batch([record]));
                request.timeout_ms = 0;
                kafka.send(11, &request);
                // Whoever has no principal any more is hung up on.
                let frame = kafka.receive_frame().ok_or(Refused::Denied)?;
                let (_, answer) =
                    kafka::decode::<kafka_protocol::messages::ProduceRequest>(11, frame);
                let part = &answer.responses[0].partition_responses[0];
                return if part.error_code == 0 {
                    Ok(part.base_offset as u64)
                } else {
                    Err(by_kafka_code(part.error_code))
                };
            }
        };
        answer["records"][0]["offset"].as_u64().ok_or_else(|| by_code(&answer))
    }

    /// Gives the offset of the one record that it takes, which is at `next`.
    fn consume(&mut self, next: i64) -> Result<u64, Refused> {
        let request = json!({"consumer_id": "c", "max_records": 1, "wait_ms": 60_000});
        let answer = match (self.protocol, &mut self.kafka) {
            (Protocol::WebSocket, _) => {
                let path = "s/subscriptions/q/consume?consumer_id=c";
                in_session(&self.api, &mut self.consuming, path, json!({"credit": 1}))
            }
            (_, None) => {
                serde_json::from_str(&self.api.post("s/subscriptions/q/receive", request).text)
                    .unwrap()
            }
            (_, Some((kafka, _))) => {
                let part = kafka.fetch("s", next);
                return if part.error_code == 0 {
                    Ok(kafka::records_in(&part)[0].offset as u64)
                } else {
                    Err(by_kafka_code(part.error_code))
                };
            }
        };
        answer["deliveries"][0]["record"]["offset"].as_u64().ok_or_else(|| by_code(&answer))
    }

    /// Commits for the group `g`, without being a member.
    fn commit(&mut self, offset: i64) -> Result<(), Refused> {
        let Some((kafka, _)) = &mut self.kafka else {
            return http_outcome(
                &self.api.post("s/groups/g/commit", json!({"next_offset": offset})).text,
            );
        };
        let partitions = vec![build!(OffsetCommitRequestPartition { committed_offset: offset })];
        let topics = vec![build!(OffsetCommitRequestTopic { name: kafka::text("s"), partitions })];
        let request = build!(OffsetCommitRequest {
            group_id: kafka::text("g"),
            generation_id_or_member_epoch: -1,
            topics
        });
        kafka_outcome(kafka.call(8, &request).topics[0].partitions[0].error_code)
    }

    /// Creates the stream `t`.
    fn create(&mut self, partitions: i32) -> Result<(), Refused> {
        let Some((kafka, _)) = &mut self.kafka else {
            return http_outcome(
                &self.api.call("PUT", "/v1/streams/t", json!({"partitions": partitions})).text,
            );
        };
        let topics = vec![build!(CreatableTopic {
            name: kafka::text("t"),
            num_partitions: partitions,
            replication_factor: -1
        })];
        kafka_outcome(kafka.call(7, &build!(CreateTopicsRequest { topics })).topics[0].error_code)
    }

    /// Sets the number of partitions of the stream `t`.
    fn grow(&mut self, count: i32) -> Result<(), Refused> {
        let Some((kafka, _)) = &mut self.kafka else {
            return http_outcome(
                &self.api.call("PATCH", "/v1/streams/t", json!({"partitions": count})).text,
            );
        };
        let topics = vec![build!(CreatePartitionsTopic {
            name: kafka::text("t"),
            count,
            assignments: None
        })];
        kafka_outcome(
            kafka.call(3, &build!(CreatePartitionsRequest { topics })).results[0].error_code,
        )
    }
}

struct Case {
    broker: Broker,
    client: Client,
    key_id: String,
    exports: mpsc::Receiver<Vec<u8>>,
}

fn order() -> Value {
    json!({"total": 1})
}

/// Runs `rule` on a broker of its own for each protocol, as the principal `p`.
fn in_every_protocol(rule: impl Fn(Case) + Sync) {
    std::thread::scope(|scope| {
        for protocol in [Protocol::Http, Protocol::WebSocket, Protocol::Kafka] {
            let run = || {
                let (url, exports) = collector();
                let mut broker = Broker::guarded("api-key", &["--otlp-endpoint", &url]);
                broker.speak_kafka();
                let mut command = broker.command();
                command.env("OTEL_BSP_SCHEDULE_DELAY", "20");
                broker.launch_as(command);
                broker.create("s", json!({}));
                broker.subscribe("s", "q", json!({}));
                broker.grant("default", "p", &["publish:s", "consume:s"]);
                (broker, exports)
            };
            let rule = &rule;
            let thread = std::thread::Builder::new().name(format!("{protocol:?}"));
            let spawned = thread.spawn_scoped(scope, move || {
                let (broker, exports) = run();
                let [key, key_id] = broker.new_key("p", json!({}));
                rule(Case {
                    client: Client::connect(&broker, protocol, &key),
                    broker,
                    key_id,
                    exports,
                });
            });
            spawned.unwrap();
        }
    });
}

#[test]
fn grants_hold_and_their_loss_takes_effect_on_an_open_connection() {
    in_every_protocol(|Case { broker, mut client, key_id, .. }| {
        assert_eq!([client.publish(0, &order()), client.consume(0)], [Ok(0), Ok(0)]);
        broker.grant("default", "p", &["publish:s", "consume:other"]);
        assert_eq!([client.publish(1, &order()), client.consume(1)], [Ok(1), Err(Refused::Denied)]);
        broker.grant("default", "p", &["publish:other", "consume:s"]);
        assert_eq!(client.publish(2, &order()), Err(Refused::Denied));
        broker.grant("default", "p", &["publish:s"]);
        assert_eq!(client.publish(2, &order()), Ok(2));
        broker.call("DELETE", &format!("/v1/principals/p/keys/{key_id}"), "").is(204);
        assert_eq!(client.publish(3, &order()), Err(Refused::Denied));
        assert_eq!(broker.show("streams/s")["records"], 3);
    });
}

#[test]
fn quotas_pauses_throttles_and_detours_hold_and_a_retry_is_stored_once() {
    in_every_protocol(|Case { mut broker, mut client, .. }| {
        assert_eq!([client.publish(0, &order()), client.publish(0, &order())], [Ok(0), Ok(0)]);

        broker.set_quotas("tenants/default", json!({"stored_bytes": 10_000}));
        assert_eq!(client.publish(1, &json!("x".repeat(20_000))), Err(Refused::OverQuota));
        broker.set_quotas("tenants/default", json!({}));

        broker.steer("pause", "stream:s");
        assert_eq!(client.publish(1, &order()), Err(Refused::RetryLater));
        broker.steer("resume", "stream:s");

        let step = json!({"validate": {"schema": {"type": "object"}}});
        broker.define("detours/d", json!({"stream": "s", "steps": [step]}));
        broker.steer("enable", "detour:d");
        assert_eq!(
            [client.publish(1, &json!(7)), client.publish(1, &order())],
            [Err(Refused::Invalid), Ok(1)]
        );

        broker.command_with("throttle", "stream:s", json!({"records_per_second": 1})).is(200);
        let mut next = 2;
        eventually("it is throttled", || match client.publish(next, &order()) {
            Ok(offset) => offset != std::mem::replace(&mut next, offset as i32 + 1) as u64,
            Err(refused) => refused == Refused::RetryLater,
        });
        broker.crash_and_restart();
        assert_eq!(broker.show("streams/s")["records"], next);
    });
}

#[test]
fn a_commit_creates_its_group() {
    in_every_protocol(|Case { broker, mut client, .. }| {
        assert_eq!(client.publish(0, &order()), Ok(0));
        broker.get("s/groups/g").fails(404, "group_not_found");
        assert_eq!(client.commit(1), Ok(()));
        assert_eq!(broker.get("s/groups/g").is(200)["partitions"][0]["next_offset"], 1);
    });
}

#[test]
fn a_commit_over_http_that_is_out_of_range_creates_no_group() {
    let broker = Broker::with_stream(json!({}));
    broker.post("s/groups/g/commit", json!({"next_offset": 2})).fails(400, "offset_out_of_range");
    broker.get("s/groups/g").fails(404, "group_not_found");
}

#[test]
fn changes_to_streams_need_the_grant_and_are_audited_whether_they_fail_or_not() {
    in_every_protocol(|Case { broker, mut client, .. }| {
        assert_eq!(client.create(2), Err(Refused::Denied));
        broker.grant("default", "p", &["manage:t"]);
        assert_eq!([client.create(0), client.create(2)], [Err(Refused::Invalid), Ok(())]);
        assert_eq!([client.grow(1), client.grow(3)], [Err(Refused::Invalid), Ok(())]);
        eventually("all is in the audit log", || {
            let own = broker.audit("").into_iter().filter(|it| it["principal"] == "p");
            let seen = Vec::from_iter(own.map(|it| json!([it["action"], it["outcome"]])));
            [
                ["stream.create", "denied"],
                ["stream.create", "failed"],
                ["stream.create", "ok"],
                ["stream.update", "failed"],
                ["stream.update", "ok"],
            ]
            .iter()
            .all(|it| seen.contains(&json!(it)))
        });
    });
}

#[test]
fn traffic_and_refusals_are_audited_and_requests_have_spans() {
    in_every_protocol(|Case { broker, mut client, exports, .. }| {
        assert_eq!([client.publish(0, &order()), client.consume(0)], [Ok(0), Ok(0)]);
        broker.grant("default", "p", &["consume:s"]);
        assert_eq!(client.publish(1, &order()), Err(Refused::Denied));
        eventually("all is in the audit log", || {
            let own = broker.audit("").into_iter().filter(|it| it["principal"] == "p");
            let seen = Vec::from_iter(own.map(|it| {
                let is_publish = it["action"].as_str().unwrap().starts_with("records.publish");
                json!([is_publish, it["outcome"], it["records"].as_u64().unwrap_or(0)])
            }));
            [json!([true, "ok", 1]), json!([false, "ok", 1]), json!([true, "denied", 0])]
                .iter()
                .all(|it| seen.contains(it))
        });
        let name = match client.protocol {
            Protocol::Http => "POST /v1/streams/{stream}/records/batch",
            Protocol::WebSocket => "GET /v1/streams/{stream}/publish",
            Protocol::Kafka => "KAFKA Produce",
        };
        let span = spans_until(&exports, name).into_iter().find(|it| it.name == name).unwrap();
        let principal = span.attributes.iter().find(|it| it.key == "mq.principal").unwrap();
        assert!(format!("{:?}", principal.value).contains("\"p\""));
    });
}
