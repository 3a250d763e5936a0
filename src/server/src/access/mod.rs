//! Who a caller is, what it may do, what it is charged, and what is recorded of it.

mod caller;
mod freshness;
mod guard;
mod identify;
mod keys;
mod policy;
mod secrets;
mod session;
mod traffic;
mod trust;

pub use self::{
    caller::Caller,
    guard::{SeesDetails, guard},
    keys::{format_key_id, new_key, parse_key_id},
    policy::{Kind, Need, POLICIES, Policy},
    secrets::Secrets,
    session::Session,
    traffic::Admission,
    trust::Certificate,
};
