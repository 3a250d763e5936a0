//! The one way into the broker. Who may do what, what it costs and what is recorded of it is
//! decided here, so that every protocol gives the same guarantees.
//!
//! A protocol's crate turns bytes into calls of a [`Session`] and its [`Caller`], and their answers into bytes.

mod access;
mod append;

mod connection;
pub mod consume;
mod error;
mod gateway;
mod session;
mod settings;
pub mod spans;
pub mod text;
mod upload;

pub use self::{
    access::{
        Admission, Caller, Credential, FileError, Kind, Need, Policy, PrincipalName, SecretFiles,
        Secrets, format_key_id, new_key, parse_key_id, tls,
    },
    append::{AppendSession, Batch, Receipt, Records, Stored},
    connection::{Connection, Socket},
    error::Error,
    gateway::{Counters, Gateway, RequestCount},
    session::{Scope, Session},
    settings::{AuthMode, Settings},
    upload::{Received, Upload},
};
