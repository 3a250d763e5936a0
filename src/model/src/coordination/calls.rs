//! What a group's coordinator is asked, and what it answers.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::Assignor;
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
    /// How long a group that was empty waits for more members after this one.
    pub first_wait_ms: u64,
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

/// The two halves of the id that Kafka's clients know a stream by.
pub type TopicId = (u64, u64);
pub type TopicPartitions = BTreeSet<(TopicId, u32)>;

/// What a member says when it joins by a heartbeat, and again only when that changes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interests {
    pub topics: BTreeSet<String>,
    pub pattern: Option<String>,
    pub assignor: Option<Assignor>,
    pub rack: Option<String>,
    pub rebalance_ms: u64,
}

/// A heartbeat in a consumer or share group.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Beat {
    pub who: Identity,
    /// 0 to join, -1 to leave, and -2 for a static member that will be back.
    pub epoch: i32,
    pub is_share: bool,
    pub client: (String, String),
    pub interests: Interests,
    /// What its interests come to now, each with how many partitions may be assigned.
    pub streams: BTreeMap<TopicId, (Name, u32)>,
    /// What it has, if that has changed.
    pub owned: Option<TopicPartitions>,
}

impl Beat {
    pub(super) fn bytes_of(
        interests: &Interests,
        streams: &BTreeMap<TopicId, (Name, u32)>,
    ) -> usize {
        let texts = interests.topics.iter().chain(&interests.pattern).chain(&interests.rack);
        let ids = crate::limits::LABEL_BYTES as usize;
        ids + texts.map(|it| it.len() + ITEM_BYTES).sum::<usize>() + ITEM_BYTES * streams.len()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assigned {
    pub epoch: i32,
    /// `None` if the member knows them.
    pub partitions: Option<TopicPartitions>,
    /// Whether it has all its target, and nothing else.
    pub is_settled: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Call {
    Beat(Box<Beat>),
    /// Those of the member with this id.
    Interests(String),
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
            Self::Beat(beat) if beat.epoch >= 0 => {
                let partitions: usize =
                    beat.streams.values().map(|(_, count)| *count as usize).sum();
                let own = if beat.epoch == 0 && beat.is_share { 64 * partitions } else { 0 };
                beat.client.0.len() + Beat::bytes_of(&beat.interests, &beat.streams) + own
            }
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
    /// Members of a consumer group are moving to their targets.
    Reconciling,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Protocol {
    #[default]
    Classic,
    Consumer,
    Share,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberView {
    pub who: Identity,
    pub client: (String, String),
    pub streams: BTreeSet<Name>,
    pub metadata: Bytes,
    pub share: Share,
    pub remaining_ms: u64,
    pub epoch: i32,
    /// These two are not known of a classic member.
    pub interests: Interests,
    pub target: Vec<(Name, Vec<u32>)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Description {
    pub kind: Protocol,
    pub epoch: i32,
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
    Assigned(Assigned),
    Interests(Interests),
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
    /// Its members speak another of the three.
    OtherProtocol,
    FencedEpoch,
    StaleEpoch,
    UnreleasedInstance,
}

pub type CallResult = Result<CallReply, Fault>;
