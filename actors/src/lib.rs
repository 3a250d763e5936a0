//! The supervised actors, and the [`Broker`] handle through which listeners reach them.
//!
//! This is the only crate that names ractor.
//!
//! ```text
//! root
//! ├─ catalog      changes definitions, and carries each change to the data shards
//! ├─ ledger       keeps the quota accounts true
//! ├─ audit        stores audit events and counts
//! ├─ janitor      retention
//! ├─ streams      an actor for each partition that is being published to
//! ├─ consumers    an actor for each consumer group and subscription in use
//! └─ flows        an actor for each router
//! ```
//!
//! Durable state lives in the store, so an actor that is restarted loses none. Reads don't pass
//! through an actor.

mod audit;
mod broker;
mod catalog;
mod core;
mod error;
mod group;
mod janitor;
mod ledger;
mod partition;
mod router;
mod signals;
mod subscription;
mod supervision;
mod watchers;

pub use audit::{AuditPage, AuditQuery, ChainEnd, Counts, Deed};
pub use broker::{
    Broker, BrokerOptions, Clearing, CursorInfo, DeadLetterId, GroupInfo, Health, JournalPage,
    PartitionInfo, Polled, ReadOptions, RouterStatus, Selection, ShardFigures, Start, Unsettled,
};
pub use core::Settled;
pub use error::BrokerError;
pub use group::{Assignment, Member};
pub use ledger::{Cost, Figures, Payer, Usage};
pub use mq_store::{
    DiskUsage, Finding, FindingKind, Latencies, OpenError, Page, StoreError, StoreOptions,
    StoredRecord, clock,
};
pub use signals::Listener;
pub use subscription::{Census, Delivery, DeliveryId, Subscription};
pub use supervision::Component;
pub use watchers::Watch;
