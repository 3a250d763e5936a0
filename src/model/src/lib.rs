//! Names, records, limits, refusals and the pure state machines of the broker.
//!
//! Nothing here reads a clock, draws a random number or does IO. Applying the same commands in
//! the same order gives the same state, which is what recovery and replication rest on.

pub mod amqp;
mod audit;
mod catalog;
mod command;
mod config;
pub mod coordination;
mod dedup;
mod filter;
pub mod format;
mod grant;
pub mod history;
mod hop;
mod ids;
mod internal;
mod lane;
pub mod limits;
mod membership;
mod name;
mod offset_set;
mod partition;
mod partitioner;
mod publish;
pub mod queue;
mod quota;
mod reconcile;
mod refusal;
mod row;
mod runs;
mod shard;
mod subject;
mod term;
mod topic_config;
pub mod transaction;

pub use audit::{AuditEntry, AuditHead, AuditLog, Author, Chains};
pub use catalog::{
    AccessCommand, Binding, Bridge, Catalog, CatalogCommand, Check, ClusterCommand, ClusterMap,
    Control, Credentials, Detour, Direction, ErasedCounts, Erasure, ErasureProgress,
    ErasureRequest, Fingerprint, FlowDef, FlowKind, GroupDef, Job, KeyDef, KeyPlacement, Layout,
    Missed, MqttServer, NewFlow, NodeDef, OnFailure, Pause, Precondition, PrincipalDef,
    PrincipalPatch, Probe, Proxy, PurgeBounds, Push, PushChange, PushPatch, QueuePurge, Rate,
    Recurrence, Replay, Replica, Role, Routes, Rule, ScramKeys, Secret, Selector, Standing,
    Steering, StreamDef, Subject, SubscriptionDef, Tap, TenantDef, Test, TestResult, TestStatus,
    Times, Webhook, grants_for,
};
pub use command::{Command, Effect, PartitionCommand, Reply, StorageCommand};
pub use config::{Cleanup, Durability, StreamConfig, StreamPatch, WhenFull};
pub use dedup::{DedupChange, DedupEntry, DedupKey, Recalled, SpilledEntry, Window};
pub use filter::Filter;
pub use grant::{Action, Grant, Scope};
pub use hop::{Hop, Step};
pub use ids::{
    FlowId, GroupId, IdSeed, KeyId, LogIndex, NodeId, Offset, PartitionKey, PrincipalId, ShardId,
    StreamId, SubscriptionId, TenantId, Timestamp,
};
pub use internal::Internal;
pub use lane::{Lane, LaneKey, LaneSpan, Schedule};
pub use membership::Membership;
pub use name::{Name, StreamName};
pub use offset_set::OffsetSet;
pub use partition::{
    Append, Appended, Compaction, Conversation, Cursor, Damage, Erase, Fate, Fence, FlowCursor,
    FlowTotals, Hold, Holds, KafkaCommit, Marks, ObjectId, OpenTransaction, Origin, Partition,
    PartitionSpec, PendingCommit, PendingSettlement, Place, Placement, Plan, PlanPart, Positions,
    ProducerState, Reader, Redeliver, Replacement, Replicated, RequestKey, RewriteCause, Segment,
    Sequence, Target, TransactionStep, Trim, Visibility,
};
pub use partitioner::partition_for;
pub use publish::{NewRecord, PartitionBatch, Producer, PublishBuilder, TRACEPARENT, TRACESTATE};
pub use quota::{Excess, Holder, Quota, Quotas};
pub use reconcile::{reconcile, reconcile_flow};
pub use refusal::Refusal;
pub use row::{Row, RowChange, RowKey};
pub use runs::Runs;
pub use shard::{
    Consumer, Floor, Format, Needs, Retention, SavedGroup, ShardState, TransactionTotals,
};
pub use subject::Pattern;
pub use term::Term;
pub use topic_config::TopicConfigs;
