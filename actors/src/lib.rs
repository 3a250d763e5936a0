//! The supervised actors, and the [`Broker`] handle through which listeners reach them.
//!
//! This is the only crate that names ractor.
//!
//! ```text
//! root
//! ├─ control      operators' commands
//! ├─ indexer      builds the term indexes
//! ├─ catalog      changes definitions, and carries each change to the data shards
//! ├─ ledger       keeps the quota accounts true
//! ├─ audit        stores audit events and counts
//! ├─ janitor      retention
//! ├─ transactions aborts those that have timed out, and finishes those that were interrupted
//! ├─ compactor    keeps the last record of each key, and removes what lies behind held records
//! ├─ eraser       removes the bytes of deleted records, and finishes erasures
//! ├─ archiver     moves segments to the archive, and deletes them there
//! ├─ scrubber     looks for damage
//! ├─ streams      an actor for each partition that is being published to
//! ├─ consumers    an actor for each consumer group and subscription in use, a tenant's Kafka groups, a push, and a dead-letter exchange's queue
//! └─ flows        an actor for each router, tap, detour, proxy, probe, schedule, bridge, replay and binding
//! ```
//!
//! Durable state lives in the store, so an actor that is restarted loses none. Reads don't pass
//! through an actor.

mod amqp;
mod attention;
mod audit;
mod bridge;
mod broker;
mod bucket;
mod catalog;
mod control;
mod core;
mod erasure;
mod error;
mod flow;
mod groups;
mod history;
mod indexer;
mod janitor;
mod jobs;
mod ledger;
mod maintenance;
pub mod memory;
mod partition;
mod push;
mod query;
mod redelivery;
mod replication;
mod signals;
mod subscription;
mod supervision;
mod throttle;
mod transactions;
mod watchers;
mod webhook;

pub use core::Settled;

pub use amqp::{Amqp, Forwarding};
pub use attention::Concern;
pub use audit::{Activity, AuditFilter, AuditPage, AuditQuery, ChainEnd, Counts};
pub use bridge::{BridgeStatus, check_bridge};
pub use broker::{
    Access, Audit, Broker, BrokerOptions, Cause, Clearing, ClusterHandle, Controls, DeadLetterId,
    DeadLetterShares, FlowStatus, Flows, Health, Holding, JournalPage, ListedSegment, Monitor,
    PartitionInfo, Quarantine, Quarantined, ReadOptions, Records, Removal, Selection, ShardFigures,
    Signals, Stage, Start, Storage, Streams, Subscriptions, Unsettled, Wanted, Warning, restore,
    sign,
};
pub use control::{Purge, PurgeLimit, Purged, Restartable};
pub use erasure::{Erasures, Selected};
pub use error::BrokerError;
pub use flow::{Arrival, DetourCounts, Report, Timetable, compile_schema, job_at};
pub use groups::{
    Assignment, Commit, CursorInfo, FetchControl, GroupInfo, GroupProgress, Groups, KafkaGroups,
    Member, PollStart, Polled,
};
pub use history::{Fate, History, HistoryStep, Hit, Location, Messages, Outcome, Position, Search};
pub use jobs::{JobStage, Jobs, ListedJob};
pub use ledger::{Cost, Figures, Payer, Usage};
pub use maintenance::ScrubOptions;
pub use mq_cluster::{
    ClusterOptions, NodeStatus, PeerTls, ReplicaStatus, ShardStatus, Status as ClusterStatus,
};
pub use mq_store::{
    AccessKey, ArchiveOptions, Blocker, Compacted, DiskUsage, Finding, FindingKind, Latencies,
    OpenError, Page, StoreError, StoreOptions, StoredRecord, clock, object_name, offline,
};
pub use push::{PushBody, new_secret, secret_key};
pub use query::Bounds;
pub use replication::{
    Applied, Authors, Connect, HEARTBEAT, Outgoing, SHIPMENT_BYTES, ShipError, Shipment,
    ShippedPart, Uplink, WorkerStatus,
};
pub use signals::Listener;
pub use subscription::{Census, Delivery, DeliveryId, Subscription, length::Length};
pub use supervision::Component;
pub use throttle::THROTTLE_NAP;
pub use transactions::{Confirmation, Home, ProducerInfo, Transactions};
pub use watchers::Watch;
