//! A bare Kafka client. Its records are encoded and decoded by `kafka-protocol`, and not by the broker's code.

use std::{
    io::{ErrorKind, Read, Write},
    net::{SocketAddr, TcpStream},
};

use bytes::Bytes;
use kafka_protocol::{
    messages::{
        fetch_request::*, fetch_response::PartitionData, offset_commit_request::*,
        offset_fetch_request::*, produce_request::*, *,
    },
    protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes},
    records::{
        Compression, Record, RecordBatchDecoder, RecordBatchEncoder, RecordEncodeOptions,
        TimestampType,
    },
};
use mq_api::build;

use crate::{Broker, Cluster, PATIENCE};

#[derive(Debug)]
pub struct Kafka {
    pub socket: TcpStream,
    sent: i32,
    received: i32,
}

impl Broker {
    pub fn kafka_address(&self) -> SocketAddr {
        SocketAddr::new(self.address.ip(), 9092)
    }

    pub fn speak_kafka(&mut self) {
        self.set_flag("kafka-listen", self.kafka_address());
        self.set_flag("kafka-group-delay", "0s");
    }

    /// Launches it with a Kafka listener.
    pub fn with_kafka(mut self) -> Self {
        self.speak_kafka();
        self.launch();
        self
    }

    pub fn kafka(&self) -> Kafka {
        let socket = TcpStream::connect(self.kafka_address()).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).and(socket.set_nodelay(true)).unwrap();
        Kafka { socket, sent: 0, received: 0 }
    }
}

impl Cluster {
    /// Three nodes that speak Kafka, with a stream `s` whose leader will stay.
    pub fn with_kafka() -> Self {
        let mut cluster = Self::stopped(3, &[]);
        cluster.iter_mut().for_each(Broker::speak_kafka);
        cluster.launch();
        cluster[0].create("s", serde_json::json!({}));
        cluster.settle();
        cluster.await_leaders();
        cluster
    }
}

/// A topic's or a group's name, or plain text.
pub fn text<T: From<StrBytes>>(text: &str) -> T {
    StrBytes::from(text.to_owned()).into()
}

pub fn record(value: &str) -> Record {
    Record {
        transactional: false,
        control: false,
        delete_horizon: false,
        partition_leader_epoch: -1,
        producer_id: -1,
        producer_epoch: -1,
        timestamp_type: TimestampType::Creation,
        offset: 0,
        sequence: -1,
        timestamp: 1000,
        key: None,
        value: Some(value.to_owned().into()),
        headers: Default::default(),
    }
}

/// They are numbered on from the first.
pub fn batch(records: impl IntoIterator<Item = Record>) -> Bytes {
    let mut records = Vec::from_iter(records);
    let first = records[0].sequence;
    (0..).zip(&mut records).for_each(|(index, it)| {
        (it.offset, it.sequence) = (index.into(), first.wrapping_add(index))
    });
    let mut buffer = bytes::BytesMut::new();
    RecordBatchEncoder::encode(
        &mut buffer,
        &records,
        &RecordEncodeOptions { version: 2, compression: Compression::None },
    )
    .unwrap();
    buffer.freeze()
}

pub fn produce_request(topic: &str, index: i32, records: Bytes) -> ProduceRequest {
    let partition_data = vec![build!(PartitionProduceData { index, records: Some(records) })];
    build!(ProduceRequest {
        acks: -1,
        timeout_ms: 30_000,
        topic_data: vec![build!(TopicProduceData { name: text(topic), partition_data })]
    })
}

/// From each partition in turn, at its offset.
pub fn fetch_request(topic: &str, offsets: &[i64]) -> FetchRequest {
    let partitions = (0..).zip(offsets).map(|(partition, offset)| {
        build!(FetchPartition { partition, fetch_offset: *offset, partition_max_bytes: 1 << 20 })
    });
    build!(FetchRequest {
        min_bytes: 1,
        topics: vec![build!(FetchTopic { topic: text(topic), partitions: partitions.collect() })]
    })
}

pub fn commit_request(
    group: &str,
    (member, generation): (&str, i32),
    topic: &str,
    committed_offset: i64,
) -> OffsetCommitRequest {
    let partitions = vec![build!(OffsetCommitRequestPartition {
        committed_offset,
        committed_metadata: Some("note".into())
    })];
    let topics = vec![build!(OffsetCommitRequestTopic { name: text(topic), partitions })];
    build!(OffsetCommitRequest {
        group_id: text(group),
        member_id: text(member),
        generation_id_or_member_epoch: generation,
        topics
    })
}

pub fn committed_request(group: &str, topic: &str) -> OffsetFetchRequest {
    let topics = Some(vec![build!(OffsetFetchRequestTopic {
        name: text(topic),
        partition_indexes: vec![0]
    })]);
    build!(OffsetFetchRequest { group_id: text(group), topics })
}

pub fn records_in(part: &PartitionData) -> Vec<Record> {
    RecordBatchDecoder::decode_all(&mut part.records.clone().unwrap())
        .unwrap()
        .into_iter()
        .flat_map(|it| it.records)
        .collect()
}

/// Without its length.
pub fn encode<R: Request>(version: i16, correlation_id: i32, request: &R) -> Vec<u8> {
    let header = build!(RequestHeader {
        request_api_key: R::KEY,
        request_api_version: version,
        correlation_id,
        client_id: Some("test".into())
    });
    let mut frame = Vec::new();
    header
        .encode(&mut frame, R::header_version(version))
        .and_then(|()| request.encode(&mut frame, version))
        .unwrap();
    frame
}

/// Gives the correlation id too.
pub fn decode<R: Request>(version: i16, mut frame: Bytes) -> (i32, R::Response) {
    let header = ResponseHeader::decode(&mut frame, R::Response::header_version(version)).unwrap();
    let response = R::Response::decode(&mut frame, version).unwrap();
    assert!(frame.is_empty());
    (header.correlation_id, response)
}

impl Kafka {
    /// A connection that the broker has closed shows at the next read.
    pub fn send_frame(&mut self, frame: &[u8]) {
        let _ = self.socket.write_all(&[&(frame.len() as u32).to_be_bytes(), frame].concat());
    }

    /// `None` if the broker has closed the connection.
    pub fn receive_frame(&mut self) -> Option<Bytes> {
        let mut length = [0; 4];
        if let Err(error) = self.socket.read_exact(&mut length) {
            assert_ne!(error.kind(), ErrorKind::WouldBlock, "no answer came");
            return None;
        }
        let mut frame = vec![0; u32::from_be_bytes(length) as usize];
        self.socket.read_exact(&mut frame).unwrap();
        Some(frame.into())
    }

    pub fn send<R: Request>(&mut self, version: i16, request: &R) {
        self.sent += 1;
        self.send_frame(&encode(version, self.sent, request));
    }

    #[track_caller]
    pub fn receive<R: Request>(&mut self, version: i16) -> R::Response {
        let (id, response) =
            decode::<R>(version, self.receive_frame().expect("the connection is closed"));
        assert!(std::mem::replace(&mut self.received, id) < id, "an answer came out of order");
        response
    }

    #[track_caller]
    pub fn call<R: Request>(&mut self, version: i16, request: &R) -> R::Response {
        self.send(version, request);
        self.receive::<R>(version)
    }

    /// Gives the first offset, or the error code.
    #[track_caller]
    pub fn produce(&mut self, topic: &str, partition: i32, records: Bytes) -> Result<i64, i16> {
        let part = self
            .call(11, &produce_request(topic, partition, records))
            .responses
            .remove(0)
            .partition_responses
            .remove(0);
        if part.error_code == 0 { Ok(part.base_offset) } else { Err(part.error_code) }
    }

    #[track_caller]
    pub fn fetch(&mut self, topic: &str, offset: i64) -> PartitionData {
        self.call(12, &fetch_request(topic, &[offset])).responses.remove(0).partitions.remove(0)
    }

    #[track_caller]
    pub fn sign_in(&mut self, key: &str) -> SaslAuthenticateResponse {
        assert_eq!(
            self.call(1, &build!(SaslHandshakeRequest { mechanism: "PLAIN".into() })).error_code,
            0
        );
        self.call(
            2,
            &build!(SaslAuthenticateRequest { auth_bytes: format!("\0anyone\0{key}").into() }),
        )
    }
}
