//! The operations that more than one protocol offers, and the grants that each needs.

use mq_model::Action::{self, Consume, Manage, Observe, Publish, Purge};

use super::{
    Kind::{self, Definition, Look, Traffic, Waiting},
    Need::{self, OnPath},
    Policy,
};

pub const ANY_GRANT: &[Action] = &[Observe, Publish, Consume, Manage, Purge];
/// The grants that let a caller see a stream's consumers.
pub const VIEW_GRANTS: &[Action] = &[Observe, Consume, Manage];

/// A [`Policy`] without a protocol's name for it.
#[derive(Clone, Copy, Debug)]
pub struct Operation {
    pub action: &'static str,
    pub kind: Kind,
    pub need: Need,
}

impl Operation {
    /// Its policy under the name that a protocol has for it.
    pub const fn at(self, route: &'static str) -> Policy {
        Policy { action: self.action, kind: self.kind, need: self.need, route }
    }
}

macro_rules! operations {
    ($($(#[$doc:meta])* $name:ident = $action:literal, $kind:ident, $grants:expr;)+) => {
        $($(#[$doc])* pub const $name: Operation = Operation { action: $action, kind: $kind, need: OnPath($grants) };)+
    };
}

operations! {
    STREAM_SHOW = "stream.show", Look, ANY_GRANT;
    STREAM_CREATE = "stream.create", Definition, &[Manage];
    STREAM_UPDATE = "stream.update", Definition, &[Manage];
    STREAM_DELETE = "stream.delete", Definition, &[Purge];
    PURGE = "control.purge", Definition, &[Purge];
    PUBLISH_BATCH = "records.publish_batch", Traffic, &[Publish];
    READ = "records.read", Waiting, &[Consume];

    GROUP_SHOW = "group.show", Look, VIEW_GRANTS;
    GROUP_DELETE = "group.delete", Definition, &[Manage];
    GROUP_POLL = "group.poll", Waiting, &[Consume];
    GROUP_COMMIT = "group.commit", Traffic, &[Consume];
    /// For a protocol in which a commit is also the only way to seek.
    GROUP_COMMIT_OR_SEEK = "group.commit", Traffic, &[Consume, Manage];

    RECEIVE = "delivery.receive", Waiting, &[Consume];
    SETTLE = "delivery.ack", Traffic, &[Consume];

    SUBSCRIPTION_SHOW = "subscription.show", Look, VIEW_GRANTS;
    SUBSCRIPTION_PUT = "subscription.put", Definition, &[Manage];
    SUBSCRIPTION_DELETE = "subscription.delete", Definition, &[Manage];
}
