//! The supervised actors, and the [`Broker`] handle through which listeners reach them.
//!
//! This is the only crate that names ractor.
//!
//! ```text
//! root
//! ├─ catalog      changes definitions, and carries each change to the data shards
//! ├─ janitor      retention
//! ├─ streams      an actor for each partition that is being published to
//! └─ consumers    an actor for each consumer group in use
//! ```
//!
//! Durable state lives in the store, so an actor that is restarted loses none. Reads don't pass
//! through an actor.

mod broker;
mod catalog;
mod core;
mod error;
mod group;
mod janitor;
mod partition;
mod supervision;
mod watchers;

pub use broker::{
    Broker, BrokerOptions, CursorInfo, GroupInfo, Health, PartitionInfo, Polled, ReadOptions,
    ShardFigures, Start,
};
pub use error::BrokerError;
pub use group::{Assignment, Member};
pub use mq_store::{
    DiskUsage, Finding, FindingKind, OpenError, Page, StoreError, StoreOptions, StoredRecord, clock,
};
pub use watchers::Watch;
