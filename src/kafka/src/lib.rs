//! Kafka's wire protocol, over the same broker, grants, quotas and audit as the HTTP API.
//!
//! This is the only crate that names `kafka-protocol`. That allocates by the counts in a frame, so [`shape`]
//! checks each frame first. It also drops repeated headers, so [`batch`] reads and writes the records.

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
mod request;
mod sasl;
mod shape;
mod topics;
mod unstored;

pub use connection::speak;
