//! The administrative operations, as methods of [`Caller`](crate::Caller) and
//! [`OpenStream`](crate::OpenStream).
//!
//! Each stores its audit event with the change. Its `detail` is what was asked for, in the
//! protocol's own terms. The protocol records a failure, with `Caller::fail_request` or
//! `Caller::refused`, because it also has failures of its own to record.

mod control;
mod erasures;
mod flows;
mod jobs;
mod principals;
mod purge;
mod quarantine;
mod streams;
mod subscriptions;

pub use self::purge::PurgeRequest;
