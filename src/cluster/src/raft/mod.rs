//! What openraft is given: its types and settings, a log, a state machine and a network.

mod log;
mod machine;
mod network;
#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, fmt, io, time::Duration};

use bytes::Bytes;
use mq_model::Timestamp;
use openraft::{EmptyNode, SnapshotPolicy, type_config::alias, vote::leader_id_std};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

pub use self::{
    log::Log,
    machine::{Machine, Observer, SnapshotData},
    network::Network,
};

/// After hearing from its leader, a follower refuses to vote for this long.
pub const LEASE: Duration = Duration::from_millis(700);
/// The pace of heartbeats, pings and all other recurring work. It all starts at the same moments,
/// since waking up is most of what an idle node does.
pub const TICK: Duration = Duration::from_millis(250);

openraft::declare_raft_types!(pub Types: D = Proposed, R = (), NodeId = u64, Node = EmptyNode, LeaderId = leader_id_std::LeaderId<u64, u64>);

pub type Raft = openraft::Raft<Types, Machine>;
pub type LogId = alias::LogIdOf<Types>;
pub type Vote = alias::VoteOf<Types>;
type Membership = openraft::Membership<u64, EmptyNode>;

pub fn config() -> openraft::Config {
    let lease = LEASE.as_millis() as u64;
    openraft::Config {
        // `keep_time` sends the heartbeats.
        enable_tick: false,
        heartbeat_interval: TICK.as_millis() as u64,
        heartbeat_min_interval: Some(100),
        election_timeout_min: lease * 2 / 3,
        election_timeout_max: lease,
        // A leader that can send but not receive stops its heartbeats, so that another is elected.
        quorum_loss_probe_interval: Some(3 * lease),
        enable_pre_vote: Some(true),
        enable_elect: false,
        enable_leader_restore: Some(false),

        broadcast_submitted_on_append: Some(true),
        // A follower can lose the last second of its log unnoticed, and that must not stop the leader.
        allow_log_reversion: Some(true),
        max_payload_entries: 4096,
        install_snapshot_timeout: 24 * 60 * 60 * 1000,
        backoff: Some("50ms 100ms ...300ms".into()),
        // `tend_log` triggers snapshots and trims the log, up to the last checkpoint.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX / 2,
        ..Default::default()
    }
}

/// A command, numbered by the node that proposed it so that it can be sent any number of times.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proposed {
    pub origin: u64,
    /// Rises with each proposal of `origin`. One that is not above the last applied is ignored as a repeat.
    pub sequence: u64,
    /// The sequence of the proposal before this one. Until that is applied this one is ignored,
    /// which keeps their order.
    pub after: u64,
    /// For a command derived from the catalog, the catalog's index. It is ignored once one with a
    /// higher index has been applied.
    pub as_of: Option<u64>,
    /// The leader sets it.
    pub time: Timestamp,
    pub command: Bytes,
    pub body: Bytes,
    pub body_crc: u32,
    /// The oldest sequence whose reply `origin` still waits for. It is unset only in logs of format 1.
    #[serde(default)]
    pub oldest: Option<u64>,
}

impl Proposed {
    pub fn bytes(&self) -> u64 {
        (size_of::<Self>() + self.command.len() + self.body.len()) as u64
    }
}

/// Leaves out the command, since openraft writes this to the log output.
impl fmt::Debug for Proposed {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.origin, self.sequence)
    }
}

impl fmt::Display for Proposed {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}

/// A membership as it is stored. No openraft type is stored, so upgrading openraft can't change the format.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Members {
    /// Two sets while the voters are being changed.
    voters: Vec<BTreeSet<u64>>,
    nodes: BTreeSet<u64>,
}

impl Members {
    fn of(membership: &Membership) -> Self {
        Self {
            voters: membership.get_joint_config().clone(),
            nodes: membership.nodes().map(|(id, _)| *id).collect(),
        }
    }

    fn to_membership(&self) -> Membership {
        Membership::new_with_defaults(self.voters.clone(), self.nodes.clone())
    }
}

/// A term and an index.
pub type Place = (u64, u64);

fn log_id((term, index): Place) -> LogId {
    LogId::new(leader_id_std::CommittedLeaderId::new(term), index)
}

pub fn place_of(id: &LogId) -> Place {
    (id.leader_id.term, id.index)
}

pub fn encode(value: &impl Serialize) -> io::Result<Bytes> {
    rmp_serde::to_vec(value).map(Into::into).map_err(io::Error::other)
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    rmp_serde::from_slice(bytes).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

pub fn membership_of(voters: &BTreeSet<mq_model::NodeId>) -> openraft::Membership<u64, EmptyNode> {
    let nodes = BTreeSet::from_iter(voters.iter().map(|it| it.0));
    Members { voters: vec![nodes.clone()], nodes }.to_membership()
}
