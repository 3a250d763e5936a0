//! The membership of a Kafka group, by whichever protocol its members speak.
//!
//! Each call has a ticket, and is answered under it exactly once, at once or later. Whoever runs a
//! coordinator saves it when it has changed, and sends its answers only after that.

mod assignors;
mod calls;
mod classic;
#[cfg(test)]
mod heartbeat_tests;
mod heartbeats;
mod join;
#[cfg(test)]
mod tests;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use self::{
    assignors::Assignor,
    calls::{
        Assigned, Beat, Call, CallReply, CallResult, Description, Fault, Identity, Interests, Join,
        Joined, MemberView, Phase, Protocol, Share, TopicId, TopicPartitions,
    },
};
use self::{classic::ClassicGroup, heartbeats::HeartbeatGroup};
use crate::Name;

pub type Ticket = u64;
pub type Answers = Vec<(Ticket, CallResult)>;

/// At most one of the two has members.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Coordinator {
    classic: ClassicGroup,
    modern: HeartbeatGroup,
}

impl Coordinator {
    /// Its members get whole new sessions. If it can't be read, they join again.
    pub fn restore(saved: &[u8], now_ms: u64) -> Self {
        let mut group: Self = rmp_serde::from_slice(saved).unwrap_or_default();
        group.classic.resume(now_ms);
        group.modern.resume(now_ms);
        group
    }

    /// `None` if it has no members.
    pub fn save(&self) -> Option<Bytes> {
        let mut bytes = Vec::new();
        crate::row::encode_into(self, &mut bytes);
        (self.classic.has_members() || self.modern.has_members()).then(|| bytes.into())
    }

    /// Whether it has to be saved again since the last call.
    pub fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.classic.has_changed) | std::mem::take(&mut self.modern.has_changed)
    }

    /// Whether it is as good as new.
    pub fn is_blank(&self) -> bool {
        self.classic.is_blank() && !self.modern.has_members()
    }

    /// About the memory that it takes.
    pub fn bytes(&self) -> usize {
        self.classic.bytes() + self.modern.bytes()
    }

    pub fn handle(&mut self, now_ms: u64, ticket: Ticket, call: Call, out: &mut Answers) {
        match call {
            Call::Beat(_) if self.classic.has_members() => {
                out.push((ticket, Err(Fault::OtherProtocol)))
            }
            Call::Join(_) if self.modern.has_members() => {
                out.push((ticket, Err(Fault::InconsistentProtocol)))
            }
            Call::Beat(_) => out.push((ticket, self.modern.handle(now_ms, call))),
            _ if self.modern.has_members() => out.push((ticket, self.modern.handle(now_ms, call))),
            _ => self.classic.handle(now_ms, ticket, call, out),
        }
    }

    pub fn tick(&mut self, now_ms: u64, out: &mut Answers) {
        self.classic.tick(now_ms, out);
        self.modern.tick(now_ms);
    }

    /// The partitions of `stream` that have been dealt to members with that client id and host.
    pub fn partitions_of(&self, client: &(String, String), stream: &Name) -> Vec<u32> {
        [self.classic.partitions_of(client, stream), self.modern.partitions_of(client, stream)]
            .concat()
    }

    pub fn describe(&self) -> Description {
        if self.modern.has_members() { self.modern.describe() } else { self.classic.describe() }
    }
}
