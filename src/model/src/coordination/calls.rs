//! What a group's coordinator is asked, and what it answers.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::Name;

/// What a name or a protocol is taken to weigh beside its own bytes.
const ITEM_BYTES: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// Empty until the coordinator has given it one.
    pub member: String,
    /// A static member keeps its share under this while it restarts.
    pub instance: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Join {
    pub who: Identity,
    /// Its id, if it has none yet.
    pub fresh_id: String,
    /// It joins again with that id before it counts, so a lost answer leaves no member behind.
    pub confirms_id: bool,
    pub may_skip_dealing: bool,
    pub session_ms: u64,
    pub rebalance_ms: u64,
    pub protocol_type: String,
    /// The preferred one first, each with what the leader needs to know.
    pub protocols: Vec<(String, Bytes)>,
    /// The client's id and its host.
    pub client: (String, String),
    /// Those that it has subscribed to and may consume.
    pub streams: BTreeSet<Name>,
}

impl Join {
    pub(super) fn metadata(&self, protocol: &str) -> Option<&Bytes> {
        self.protocols.iter().find(|(name, _)| name == protocol).map(|(_, metadata)| metadata)
    }

    pub(super) fn bytes(&self) -> usize {
        let texts = [&self.who.member, &self.fresh_id, &self.protocol_type, &self.client.0]
            .into_iter()
            .chain(&self.who.instance);
        let protocols = self.protocols.iter().map(|(name, metadata)| name.len() + metadata.len());
        texts
            .map(String::len)
            .chain(protocols)
            .chain(self.streams.iter().map(|it| it.as_str().len()))
            .map(|bytes| bytes + ITEM_BYTES)
            .sum()
    }
}

/// What the leader has dealt to a member.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    pub encoded: Bytes,
    /// What that says, if the members are consumers.
    pub partitions: Vec<(Name, Vec<u32>)>,
}

impl Share {
    pub(super) fn bytes(&self) -> usize {
        2 * self.encoded.len() + ITEM_BYTES * self.partitions.len()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Call {
    Join(Box<Join>),
    Sync {
        who: Identity,
        generation: i32,
        /// The type and the name that the member takes the protocol to have.
        protocol: (Option<String>, Option<String>),
        shares: BTreeMap<String, Share>,
    },
    Heartbeat(Identity, i32),
    MayCommit(Identity, i32),
    Leave(Identity),
    Describe,
    /// Removes every member. They join again, and go on at the cursors.
    Dismiss,
    /// Has the members join again and deal anew.
    Rebalance,
}

impl Call {
    /// The most that it adds to the coordinator's memory.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Join(join) => join.bytes(),
            Self::Sync { shares, .. } => shares.values().map(Share::bytes).sum(),
            _ => 0,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    #[default]
    Empty,
    Gathering,
    Dealing,
    Stable,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberView {
    pub who: Identity,
    pub client: (String, String),
    pub streams: BTreeSet<Name>,
    pub metadata: Bytes,
    pub share: Share,
    pub remaining_ms: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Description {
    pub phase: Phase,
    pub protocol_type: String,
    pub protocol: String,
    pub members: Vec<MemberView>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Joined {
    pub member: String,
    pub generation: i32,
    pub protocol: String,
    pub leader: String,
    /// Only the leader gets them.
    pub members: Vec<MemberView>,
    pub skips_dealing: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CallReply {
    Done,
    Joined(Joined),
    Dealt { protocol_type: String, protocol: String, share: Share },
    Described(Description),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fault {
    UnknownMember,
    IllegalGeneration,
    Rebalancing,
    FencedInstance,
    InconsistentProtocol,
    IdRequired(String),
    Full,
}

pub type CallResult = Result<CallReply, Fault>;
