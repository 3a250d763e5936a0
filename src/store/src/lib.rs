//! Everything on disk: command logs, segments, indexes and checkpoints.
//!
//! This is the only crate that names sled or touches data files. Its interface is blocking, and
//! each shard has three threads: one commits, one writes segments, and one saves checkpoints.

mod checkpoint;
pub mod clock;
mod directory;
mod disk;
mod error;
pub mod faults;
mod files;
mod findings;
mod latency;
mod log;
mod segment;
mod shard;
mod store;

pub use disk::DiskUsage;
pub use error::{OpenError, StoreError};
pub use findings::{Finding, FindingKind};
pub use latency::Latencies;
pub use shard::{
    Applied, Gathering, Page, Proposal, ReadRequest, Seen, Shard, ShardStats, StoredRecord, Visited,
};
pub use store::{AppendObserver, Store, StoreOptions};
