//! Names, records, limits, refusals and the pure state machines of the broker.
//!
//! Nothing here reads a clock, draws a random number or does IO. Applying the same commands in
//! the same order gives the same state, which is what recovery and replication rest on.

mod catalog;
mod command;
mod config;
mod dedup;
mod filter;
pub mod format;
mod ids;
pub mod limits;
mod membership;
mod name;
mod partition;
mod partitioner;
mod publish;
mod reconcile;
mod refusal;
mod row;
mod shard;

pub use catalog::{Catalog, CatalogCommand, GroupDef, StreamDef};
pub use command::{Command, Effect, PartitionCommand, Reply};
pub use config::{Cleanup, Durability, StreamConfig, StreamPatch, WhenFull};
pub use dedup::{DedupChange, DedupKey};
pub use filter::Filter;
pub use ids::{GroupId, IdSeed, LogIndex, Offset, PartitionKey, ShardId, StreamId, Timestamp};
pub use membership::Membership;
pub use name::{Name, StreamName};
pub use partition::{
    Append, Appended, Cursor, Fence, Partition, PartitionSpec, Placement, Segment, Target, Trim,
};
pub use publish::{NewRecord, PartitionBatch, Producer, PublishBuilder};
pub use reconcile::reconcile;
pub use refusal::Refusal;
pub use row::{Row, RowChange, RowKey};
pub use shard::ShardState;
