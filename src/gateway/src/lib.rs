//! The one way into the broker. Who may do what, what it costs and what is recorded of it is
//! decided here, so that every protocol gives the same guarantees.
//!
//! A protocol's crate turns bytes into calls of a [`Session`], its [`Caller`] and an
//! [`OpenStream`], and their answers into bytes.

mod access;
mod admin;
pub mod amqp;
mod append;
mod connection;
pub mod consume;
mod error;
mod gateway;
mod groups;
mod read;
mod session;
mod settings;
pub mod spans;
mod stream;
pub mod text;
mod transactions;
mod upload;

pub use self::{
    access::{
        Admission, Caller, Credential, FileError, Kind, Need, Policy, PrincipalName, Scram,
        ScramHash, SecretFiles, Secrets, format_key_id, new_key, operations, parse_key_id, tls,
    },
    admin::PurgeRequest,
    append::{AppendSession, Batch, Receipt, Records, Stored},
    connection::{Connection, Socket},
    error::Error,
    gateway::{Counters, Gateway, RequestCount},
    groups::{StoredGroups, check_consumer},
    read::{Encoder, Fetch, PartitionFetch, ReadRequest},
    session::{Scope, Session},
    settings::{AuthMode, Settings},
    stream::OpenStream,
    transactions::{SingleTransaction, TransactionReceipt, TransactionalProducer},
    upload::{Received, Upload},
};
