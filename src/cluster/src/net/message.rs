//! What nodes say to each other. Any change here that an older node can't read needs a new [`PROTOCOL`].

use std::{collections::BTreeSet, time::Duration};

use bytes::Bytes;
use mq_model::{LogIndex, NodeDef, NodeId, ShardId};
use mq_store::{FileRequest, Identity, Share};
use openraft::raft::{AppendEntriesRequest, TransferLeaderRequest, VoteRequest};
use serde::{Deserialize, Serialize};

use crate::{
    group::View,
    raft::{Place, Proposed, Types, Vote},
};

pub const PROTOCOL: u32 = 3;

/// The first message on a connection.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    pub cluster: u64,
    pub from: NodeId,
    pub address: String,
    /// The node that the caller expects. `None` accepts any node of any cluster, but allows only
    /// the requests for joining.
    pub to: Option<NodeId>,
    /// The node that passes this connection on, and its address.
    pub relay: Option<(NodeId, String)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Introduction {
    pub node: NodeDef,
    pub cluster: Option<u64>,
    /// It has streams or other definitions from running alone.
    pub has_data: bool,
    /// It has never been in a cluster, as far as its directory shows.
    pub may_found: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Pong {
    /// The node that sent the ping has been removed from the cluster.
    pub is_asker_removed: bool,
    /// It is starting or stopping, and so should not lead.
    pub is_in_transit: bool,
    pub is_full: bool,
    /// One for each of its replicas.
    pub shards: Vec<ShardReport>,
    /// The nodes that it has no direct link to.
    pub out_of_reach: Vec<NodeId>,
}

impl Pong {
    pub fn report(&self, shard: ShardId) -> Option<&ShardReport> {
        self.shards.iter().find(|it| it.id == shard)
    }
}

/// A shard's members, as its leader has them after an entry that is committed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Members {
    pub at: Place,
    /// During a change, both the old and the new.
    pub voters: BTreeSet<NodeId>,
    /// The learners too.
    pub nodes: BTreeSet<NodeId>,
}

/// How a shard is doing on one node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShardReport {
    pub id: ShardId,
    pub view: View,
    pub share: Share,
    pub applied: u64,
    /// For how long the node has known of no leader with a majority.
    pub silence: Duration,
    pub write_rate: u64,
    /// The node can't write its log, or apply it.
    pub is_stuck: bool,
    /// The node leads it, and commits nothing although it has work.
    pub is_stalled: bool,
    /// It has been one of those two lately, so it is not given the shard back yet.
    pub is_suspect: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    Introduce,
    /// Asks a member to admit the node at this address.
    Join(String),
    Welcome(Identity),
    Ping,
    Append(ShardId, AppendEntriesRequest<Types>),
    Vote(ShardId, VoteRequest<Types>),
    PreVote(ShardId, VoteRequest<Types>),
    Transfer(ShardId, TransferLeaderRequest<Types>),
    SnapshotPart {
        shard: ShardId,
        transfer: u64,
        bytes: Bytes,
    },
    Snapshot {
        shard: ShardId,
        vote: Vote,
        crc: u32,
    },
    Propose(ShardId, Vec<Proposed>),
    /// As `Propose`, from a node that needs the replies.
    Forward(ShardId, Vec<Proposed>),
    Report(ShardId),
    Members(ShardId),
    /// Asks the leader how far a node must apply to have all that has been acknowledged.
    ReadIndex(ShardId),
    File(ShardId, LogIndex, FileRequest),
    Freeze(bool),
    /// Keep what is removed from now on, for a backup.
    HoldRemovals,
    /// An opaque request for the other node's actors.
    Rpc(Bytes),
    /// Asks the catalog's leader for a read lease on the definitions.
    Lease,
    RevokeLease,
}
