//! A shard's state as small keyed rows, which is how checkpoints store it.
//!
//! Rows are MessagePack, and may change only as commands may; see [`crate::Command`].

use serde::{Deserialize, Serialize};

use crate::{
    AuditEntry, AuditHead, Conversation, Cursor, Damage, Erasure, FlowCursor, FlowDef, FlowId,
    GroupDef, GroupId, Hold, LaneSpan, ObjectId, Offset, OffsetSet, OpenTransaction, Origin,
    PartitionKey, PrincipalDef, PrincipalId, RequestKey, SavedGroup, Segment, StreamDef, StreamId,
    SubscriptionDef, SubscriptionId, TenantDef, TenantId, TransactionTotals,
    catalog::amqp::{AmqpRow, RowId},
    format::Malformed,
    partition::PartitionHead,
    queue::{Entry, JobBlock, QueueHead, QueueKey, Slot},
    shard::ShardSettings,
    transaction::{CoordinatorKey, Transaction},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RowKey {
    Settings,
    CatalogCounter,
    Stream(StreamId),
    Group(StreamId, GroupId),
    Partition(PartitionKey),
    Segment(PartitionKey, Offset),
    Cursor(PartitionKey, GroupId),
    Subscription(StreamId, SubscriptionId),
    FlowDef(FlowId),
    Flow(PartitionKey, FlowId),
    Origin(PartitionKey, FlowId, PartitionKey),
    Queue(QueueKey),
    Entries(QueueKey, u64),
    Cleared(QueueKey, u64),
    Tenant(TenantId),
    Principal(PrincipalId),
    Audit,
    Quarantine(PartitionKey, u64),
    Conversation(PartitionKey, RequestKey),
    Hold(PartitionKey, Offset),
    Damage(PartitionKey, Offset),
    Garbage(ObjectId),
    Cluster,
    Consensus,
    Producer(PartitionKey, u64),
    Erased(PartitionKey),
    Redeliveries(PartitionKey),
    Erasure(StreamId, u64),
    Outbox(u64),
    OpenTransaction(PartitionKey, u64),
    Aborted(PartitionKey),
    Transaction(CoordinatorKey),
    TransactionTotals(TenantId),
    SavedGroup(CoordinatorKey),
    Amqp(RowId),
    JobMarks(PartitionKey, u64),
    TakenEarly(QueueKey, u64),
}

impl RowKey {
    /// A tag and big-endian numbers, so that keys sort with each row after the one that owns it.
    pub fn encode(self) -> Vec<u8> {
        let (tag, numbers): (u8, &[u64]) = match self {
            Self::Settings => (1, &[]),
            Self::CatalogCounter => (2, &[]),
            Self::Stream(stream) => (3, &[stream.0]),
            Self::Group(stream, group) => (4, &[stream.0, group.0]),
            Self::Partition(key) => (5, &[key.stream.0, key.partition.into()]),
            Self::Segment(key, base) => (6, &[key.stream.0, key.partition.into(), base.0]),
            Self::Cursor(key, group) => (7, &[key.stream.0, key.partition.into(), group.0]),
            Self::Subscription(stream, id) => (8, &[stream.0, id.0]),
            Self::Tenant(id) => (15, &[id.0]),
            Self::Principal(id) => (16, &[id.0]),
            Self::Audit => (17, &[]),
            Self::Cluster => (23, &[]),
            Self::Consensus => (24, &[]),
            Self::Erased(key) => (26, &[key.stream.0, key.partition.into()]),
            Self::Redeliveries(key) => (27, &[key.stream.0, key.partition.into()]),
            Self::Erasure(stream, id) => (28, &[stream.0, id]),
            Self::Outbox(number) => (29, &[number]),
            Self::OpenTransaction(key, id) => (30, &[key.stream.0, key.partition.into(), id]),
            Self::Aborted(key) => (31, &[key.stream.0, key.partition.into()]),
            Self::Transaction(key) => (32, &[key.tenant.0, key.hash]),
            Self::TransactionTotals(tenant) => (33, &[tenant.0]),
            Self::SavedGroup(key) => (34, &[key.tenant.0, key.hash]),
            Self::Amqp([high, low]) => (35, &[high, low]),
            Self::JobMarks(key, block) => (36, &[key.stream.0, key.partition.into(), block]),
            Self::TakenEarly(key, block) => {
                (37, &[key.subscription.0, key.source.partition.into(), block])
            }
            Self::Producer(key, id) => (25, &[key.stream.0, key.partition.into(), id]),
            Self::Hold(key, start) => (20, &[key.stream.0, key.partition.into(), start.0]),
            Self::Damage(key, start) => (21, &[key.stream.0, key.partition.into(), start.0]),
            Self::Garbage(object) => (22, &[object.key.stream.0, object.token]),
            Self::Quarantine(key, word) => (18, &[key.stream.0, key.partition.into(), word]),
            Self::Conversation(key, (flow, partition, offset)) => {
                (19, &[key.stream.0, key.partition.into(), flow.0, partition.into(), offset.0])
            }
            Self::FlowDef(id) => (9, &[id.0]),
            Self::Flow(key, flow) => (10, &[key.stream.0, key.partition.into(), flow.0]),
            Self::Origin(key, flow, source) => (
                11,
                &[
                    key.stream.0,
                    key.partition.into(),
                    flow.0,
                    source.stream.0,
                    source.partition.into(),
                ],
            ),
            Self::Queue(key) => (12, &[key.subscription.0, key.source.partition.into()]),
            Self::Entries(key, chunk) => {
                (13, &[key.subscription.0, key.source.partition.into(), chunk])
            }
            Self::Cleared(key, word) => {
                (14, &[key.subscription.0, key.source.partition.into(), word])
            }
        };
        [tag].into_iter().chain(numbers.iter().flat_map(|number| number.to_be_bytes())).collect()
    }
}

/// A row holds all that is needed to restore it, so keys are never decoded.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Row {
    Settings(ShardSettings),
    CatalogCounter(u64),
    Stream(StreamDef),
    Group(StreamId, GroupDef),
    Partition(PartitionKey, PartitionHead),
    Segment(PartitionKey, Segment, Vec<LaneSpan>),
    Cursor(PartitionKey, GroupId, Cursor),
    Subscription(StreamId, SubscriptionDef),
    FlowDef(Box<FlowDef>),
    Flow(PartitionKey, FlowId, FlowCursor),
    Origin(PartitionKey, Origin),
    Queue(QueueKey, Box<QueueHead>),
    Entries(QueueKey, Vec<(Slot, Entry)>),
    Cleared(QueueKey, u64, u64),
    Tenant(TenantDef),
    Principal(PrincipalDef),
    Audit(AuditHead),
    Quarantine(PartitionKey, u64, u64),
    Conversation(PartitionKey, RequestKey, Conversation),
    Hold(PartitionKey, Offset, Hold),
    Damage(PartitionKey, Offset, Damage),
    Garbage(ObjectId),
    Cluster(crate::ClusterMap),
    Consensus(bytes::Bytes),
    Producer(PartitionKey, u64, crate::partition::ProducerState),
    /// It has the key of an origin, and stands in its place.
    Withdrawal(PartitionKey, Origin),
    Erased(PartitionKey, OffsetSet),
    Redeliveries(PartitionKey, std::collections::BTreeMap<Offset, Offset>),
    Erasure(Box<Erasure>),
    Outbox(u64, AuditEntry),
    OpenTransaction(PartitionKey, Box<OpenTransaction>),
    Aborted(PartitionKey, OffsetSet),
    Transaction(Box<Transaction>),
    TransactionTotals(TenantId, TransactionTotals),
    SavedGroup(CoordinatorKey, SavedGroup),
    Amqp(AmqpRow),
    JobMarks(PartitionKey, JobBlock),
    TakenEarly(QueueKey, Vec<crate::Schedule>),
}

impl Row {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        encode_into(self, &mut bytes);
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        rmp_serde::from_slice(bytes).map_err(|_| Malformed)
    }
}

/// A row's new value, or `None` if it is gone.
/// It is boxed since rows are large, and with temporary queues most changes are removals.
pub type RowChange = (RowKey, Option<Box<Row>>);

pub(crate) fn encode_into(value: &impl Serialize, out: &mut Vec<u8>) {
    rmp_serde::encode::write(out, value).expect("plain data encodes into memory");
}
