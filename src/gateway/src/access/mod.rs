//! Who a caller is, what it may do, what it is charged, and what is recorded of it.

pub(crate) mod caller;
pub(crate) mod freshness;
mod identify;
mod keys;
pub mod operations;
mod policy;
mod requests;
mod scram;
mod secrets;
pub mod tls;
mod traffic;
mod trust;

pub use self::{
    caller::Caller,
    identify::{Credential, PrincipalName},
    keys::{format_key_id, new_key, parse_key_id},
    policy::{Kind, Need, Policy},
    scram::{Scram, ScramHash, scram_keys},
    secrets::{FileError, SecretFiles, Secrets},
    traffic::Admission,
    trust::Certificate,
};
