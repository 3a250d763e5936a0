//! The wire types and error codes of the HTTP API, shared by the server and the SDK.
//!
//! Every type here can gain fields or variants without breaking its users. So make a request with
//! `default()` or a constructor and its setters, and give a `match` a `_` arm.

#[macro_use]
mod macros;
#[macro_use]
mod payload;

mod access;
mod attention;
mod audit;
mod bridge;
mod cluster;
mod control;
mod dead_letter;
mod delivery;
mod erasure;
mod error;
mod exchange;
mod flow;
mod group;
mod health;
mod job;
mod message;
mod overview;
mod probe;
mod publish;
mod read;
mod record;
mod replication;
mod router;
mod schedule;
mod session;
mod shapes;
mod signal;
mod storage;
mod stream;
mod subscription;
mod transaction;

pub use access::{
    Action, Grant, GrantInfo, Identity, KeyInfo, KeyList, KeyRequest, PRINCIPAL_HEADER,
    PrincipalInfo, PrincipalList, PrincipalSettings, Quotas, REASON_HEADER, TENANT_HEADER,
    TenantInfo, TenantList, TenantSettings,
};
pub use attention::{Attention, AttentionQuery, Concern, Severity};
pub use audit::{AuditChain, AuditEvent, AuditLog, AuditPage, AuditQuery, DiagnosticsQuery};
pub use bridge::{BridgeInfo, BridgeList, BridgeSettings, MqttVersion};
pub use cluster::{
    ClusterHealth, ClusterStatus, NewNode, NodeInfo, NodeState, RemoveNodeQuery, ReplicaState,
    STOPPING_HEADER, ShardCount, ShardInfo, ShardReplica, ShardState,
};
pub use control::{
    ComponentInfo, ComponentList, ControlCommand, ControlOutcome, ControlVerb, SitePurge, Throttle,
};
pub use dead_letter::{
    DeadLetter, DeadLetterList, DeadLetterQuery, DiscardRequest, DiscardResponse, RedriveRequest,
    RedriveResponse,
};
pub use delivery::{
    Delivery, DeliveryInfo, DeliveryList, DeliveryQuery, DeliveryState, ExtendRequest, NackRequest,
    ReceiveRequest, ReceiveResponse, RejectRequest, SettleRequest, SettleResponse,
};
pub use erasure::{
    EraseRequest, ErasedIn, ErasureInfo, ErasureKind, ErasureList, ErasureState, ErasureTarget,
};
pub use error::{ErrorBody, ErrorCode, ErrorDetail, QuotaExcess};
pub use exchange::{
    Arguments, ExchangeBinding, ExchangeBindingInfo, ExchangeBindingList, ExchangeInfo,
    ExchangeList, ExchangeSettings, QueueInfo, QueueList, QueueSettings,
};
pub use flow::{
    DetourInfo, DetourList, DetourSettings, DetourStep, OnFailure, ProxyInfo, ProxyList,
    ProxyReply, ProxySettings, ReplayInfo, ReplayList, ReplayRequest, TapInfo, TapList,
    TapSettings, Validation, Webhook,
};
pub use group::{
    Assignment, CommitRequest, CursorInfo, GroupInfo, GroupList, GroupSettings, HeartbeatRequest,
    MemberInfo, MemberRequest, PollRequest, PollResponse, Position, SeekRequest, SeekTo,
};
pub use health::{
    ActorHealth, Health, HealthStatus, ProbeHealth, Readiness, Release, SecurityHealth,
    StorageHealth, StorageProblem,
};
pub use job::{
    JobChanged, JobInfo, JobList, JobProgress, JobQuery, JobStage, ListedJob, RescheduleRequest,
};
pub use message::{
    Fate, GroupProgress, History, HistoryQuery, HistoryStep, MessageList, MessageQuery, NewStep,
    Trace, TraceQuery, Waiting,
};
pub use overview::{ExchangeRoute, Link, Overview, OverviewQuery, StreamFigures};
pub use probe::{ProbeInfo, ProbeList, ProbeSettings, TestResult, TestStatus};
pub use publish::{
    BatchReceipt, BatchRequest, ProducerSequence, PublishReceipt, PublishRequest, RecordReceipt,
};
pub use read::{
    Filter, Gap, OffsetRange, ReadDiagnostics, ReadQuery, ReadResponse, TAIL_POSITION_HEADER,
    TailQuery,
};
pub use record::{Hop, NewRecord, Record, Step};
pub use replication::{
    ApplyRequest, ApplyResponse, BindingInfo, BindingList, BindingSettings, PromoteRequest,
    ReplicaInfo, ReplicationCheckpoint, ReplicationControl, ReplicationStatus, SchedulerStatus,
    ShippedBacklog, ShippedBatch, ShippedConsumers, ShippedErasure, ShippedErasureState,
    ShippedHold, ShippedJobs, ShippedPartition, ShippedPositions, ShippedPurge, ShippedTime,
    TransportStatus, WorkerError, WorkerList, WorkerRequest, WorkerState,
};
pub use router::{FlowState, RouterInfo, RouterList, RouterSettings, Rule, RuleInfo};
pub use schedule::{Missed, ScheduleInfo, ScheduleList, ScheduleSettings};
pub use session::{ConsumeSessionQuery, PublishSessionQuery, WorkerEvent, WorkerMessage};
#[doc(hidden)]
pub use shapes::object;
pub use signal::{NewSignal, Signal, SignalReceipt};
pub use storage::{
    CompactionOutcome, ConsumerLoss, PartitionRemoval, QuarantineKind, QuarantineList,
    QuarantineRequest, Quarantined, ReleaseQuery, Released, RetentionPlan, RetentionQuery,
    SegmentInfo, SegmentList, SegmentLocation, TieringQuery, TieringReadiness,
};
pub use stream::{
    Cleanup, DurabilityMode, Holder, ListQuery, PartitionInfo, Retention, RetentionSettings,
    StreamInfo, StreamList, StreamSettings, StreamUpdateQuery, Tiering, TieringSettings, WhenFull,
};
pub use subscription::{
    ConsumerInfo, JournalEvent, JournalPage, JournalQuery, PushInfo, PushSettings, StartAt,
    SubscriptionInfo, SubscriptionList, SubscriptionSettings,
};
pub use transaction::{
    SettleAction, TransactionInfo, TransactionList, TransactionPublish, TransactionReceipt,
    TransactionRequest, TransactionSettle, TransactionState, TransactionStream,
};

/// A time on the wire: RFC 3339, in UTC.
pub type Time = chrono::DateTime<chrono::Utc>;

/// Text that is not one of an enum's values.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnknownValue(String);

impl std::fmt::Display for UnknownValue {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for UnknownValue {}
