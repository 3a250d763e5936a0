//! The way of records from a publisher to their partitions.

mod publisher;

pub use self::publisher::{Publisher, Receipt, Records};
