//! Everything on disk: command logs, segments, indexes and checkpoints.
//!
//! This is the only crate that names sled or touches data files. Its interface is blocking, and
//! each shard has three threads: one commits, one writes segments, and one saves checkpoints.
//!
//! Only checkpoints are in sled. Its `flush` is no fsync on Linux, so the log is our own. It gives no disk back
//! after a delete, so segments are files. Writing a record only to its segment would take two syncs in a row, one
//! of a growing file, and measures slower.

mod archive;
mod backup;
mod checkpoint;
pub mod clock;
mod directory;
mod disk;
mod error;
pub mod faults;
mod files;
mod findings;
mod hold;
mod home;
mod latency;
mod log;
pub mod offline;
mod replicas;
mod segment;
mod shard;
mod spill;
mod store;

pub use archive::{AccessKey, ArchiveOptions, object_name};
pub use backup::BackupSource;
pub use disk::DiskUsage;
pub use error::{OpenError, StoreError};
pub use findings::{Finding, FindingKind};
pub use hold::Hold;
pub use home::{Home, Identity};
pub use latency::Latencies;
pub use log::{Entry, RaftLog, WipeStatus};
pub use shard::{
    Applied, Blocker, Compacted, Completion, FileAnswer, FileRequest, Gathering, Image, Packed,
    Page, Peers, Piggyback, Place, Proposal, ReadRequest, Scrubbed, Seen, Shard, ShardStats, Share,
    Sorter, StoredRecord, Upcoming, Visited, blocker_of, is_compaction_due,
};
pub use store::{AppendObserver, Store, StoreOptions};
