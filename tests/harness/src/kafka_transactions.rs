//! The requests of a transactional producer.

use kafka_protocol::{
    messages::{add_partitions_to_txn_request::*, txn_offset_commit_request::*, *},
    records::Record,
};
use mq_api::build;

use crate::kafka::{batch, produce_request, record, text};

#[derive(Clone, Debug)]
pub struct Producer {
    pub name: String,
    pub id: i64,
    pub epoch: i16,
}

impl Producer {
    pub fn init_request(name: &str, transaction_timeout_ms: i32) -> InitProducerIdRequest {
        build!(InitProducerIdRequest { transactional_id: Some(text(name)), transaction_timeout_ms })
    }

    pub fn of(name: &str, answer: &InitProducerIdResponse) -> Self {
        Self { name: name.to_owned(), id: answer.producer_id.0, epoch: answer.producer_epoch }
    }

    pub fn add_request(&self, topic: &str, partition: i32) -> AddPartitionsToTxnRequest {
        build!(AddPartitionsToTxnRequest {
            v3_and_below_transactional_id: text(&self.name),
            v3_and_below_producer_id: self.id.into(),
            v3_and_below_producer_epoch: self.epoch,
            v3_and_below_topics: vec![build!(AddPartitionsToTxnTopic {
                name: text(topic),
                partitions: vec![partition]
            })],
        })
    }

    /// The value is the record's key and message id too.
    pub fn produce_request(
        &self,
        (topic, partition): (&str, i32),
        sequence: i32,
        value: &str,
    ) -> ProduceRequest {
        let label = Some(bytes::Bytes::from(value.to_owned()));
        let records = batch([Record {
            transactional: true,
            producer_id: self.id,
            producer_epoch: self.epoch,
            sequence,
            key: label.clone(),
            headers: [(text("mq-message-id"), label)].into_iter().collect(),
            ..record(value)
        }]);
        produce_request(topic, partition, records).with_transactional_id(Some(text(&self.name)))
    }

    pub fn add_offsets_request(&self, group: &str) -> AddOffsetsToTxnRequest {
        build!(AddOffsetsToTxnRequest {
            transactional_id: text(&self.name),
            producer_id: self.id.into(),
            producer_epoch: self.epoch,
            group_id: text(group),
        })
    }

    pub fn commit_request(
        &self,
        group: &str,
        topic: &str,
        committed_offset: i64,
    ) -> TxnOffsetCommitRequest {
        let partitions = vec![build!(TxnOffsetCommitRequestPartition { committed_offset })];
        build!(TxnOffsetCommitRequest {
            transactional_id: text(&self.name),
            producer_id: self.id.into(),
            producer_epoch: self.epoch,
            group_id: text(group),
            topics: vec![build!(TxnOffsetCommitRequestTopic { name: text(topic), partitions })],
        })
    }

    pub fn end_request(&self, committed: bool) -> EndTxnRequest {
        build!(EndTxnRequest {
            transactional_id: text(&self.name),
            producer_id: self.id.into(),
            producer_epoch: self.epoch,
            committed,
        })
    }
}
