//! Kafka's wire protocol, as a codec over the gateway.
//!
//! This is the only crate that names `kafka-protocol`. That library allocates by the counts in a
//! frame, so [`shape`] checks each frame first. It also drops repeated headers, so [`batch`] reads
//! and writes the records.

mod acls;
mod apis;
mod batch;
mod configs;
mod connection;
mod dispatch;
mod failure;
mod fetch;
mod groups;
mod metadata;
mod offsets;
mod produce;
mod reader;
mod replicas;
mod request;
mod sasl;
mod shape;
mod share;
mod state;
mod topics;
mod transactions;
mod unserved;
mod unstored;

pub use connection::serve;

#[derive(Clone, Debug)]
pub struct Settings {
    /// The address that clients are told, if not the one that they have reached.
    pub advertise: Option<String>,
    pub auto_creates: bool,
    /// For a topic whose creator names no number.
    pub partitions: u32,
    /// How long a classic group that was empty waits for more members.
    pub group_delay: std::time::Duration,
}
