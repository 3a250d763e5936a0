//! The Rust SDK for the mq message broker. It runs on tokio.
//!
//! [`Client`] has a call for each route, and makes one request for each. [`Producer`], [`Consumer`]
//! and [`Worker`] add batching, retries and leases. The first and the last use streaming sessions.
//!
//! ```no_run
//! use futures_util::TryStreamExt;
//! use mq_client::{Client, ConsumerOptions, NewRecord, ProducerOptions, StreamSettings};
//!
//! # async fn run() -> Result<(), mq_client::Error> {
//! let client = Client::new("http://127.0.0.1:9101")?;
//! client.create_stream("orders", &StreamSettings::default()).await?;
//!
//! let producer = client.producer("orders", ProducerOptions::default());
//! let stored = producer.send(NewRecord::text("hello").key("customer-7")).await.await?;
//! println!("stored at offset {}", stored.offset);
//!
//! let mut consumer = client.group("orders", "billing").consumer(ConsumerOptions::default());
//! while let Some(message) = consumer.try_next().await? {
//!     println!("{:?}", message.text());
//!     consumer.commit(&message).await?;
//! }
//! # Ok(())
//! # }
//! ```

mod admin;
mod bridges;
mod client;
mod cluster;
mod consumer;
mod error;
mod events;
mod exchanges;
mod group;
mod jobs;
mod leaders;
mod management;
mod nodes;
mod options;
mod producer;
mod replication;
mod retry;
mod schedules;
mod signals;
mod socket;
mod storage;
mod subscription;
mod tail;
mod transactions;
mod transport;
mod worker;

pub use admin::AuditExport;
pub use client::Client;
pub use consumer::{Consumer, ConsumerOptions, Message};
pub use error::Error;
pub use group::Group;
pub use mq_api::*;
pub use options::ClientOptions;
pub use producer::{Pending, Producer, ProducerOptions, Stored};
#[doc(hidden)]
pub use replication::ShipmentSession;
pub use signals::Signals;
pub use storage::Backup;
pub use subscription::Subscription;
pub use tail::Tail;
pub use worker::{Failure, Worker, WorkerOptions, WorkerReport};
