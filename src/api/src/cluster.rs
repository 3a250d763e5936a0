//! The nodes of a cluster, and where each shard is.

words! {
    /// Whether a node takes part, and for how long.
    NodeState {
        #[default]
        Up = "up",
        Down = "down",
        /// It leads nothing, and keeps only the replicas that no other node can take.
        Draining = "draining",
        /// It is being removed, and is listed until its replicas have moved.
        Leaving = "leaving",
    } else Down
}

words! {
    ShardState {
        #[default]
        Ok = "ok",
        /// It serves, with fewer whole replicas than it should have.
        UnderReplicated = "under_replicated",
        /// It takes no writes and gives no reads.
        Leaderless = "leaderless",
        /// It has a leader and work, but commits nothing.
        Stalled = "stalled",
        /// It has just been added, and takes no partitions yet.
        Starting = "starting",
    } else UnderReplicated
}

words! {
    ReplicaState {
        #[default]
        Whole = "whole",
        /// It is copying records, or waiting for its vote.
        CatchingUp = "catching_up",
        /// It is given up once the others are whole.
        Leaving = "leaving",
        Down = "down",
    } else Down
}

requests! {
    pub struct NewNode {
        /// Its `--cluster-listen` address, as the other nodes reach it.
        pub address: String,
    }

    pub struct ShardCount {
        /// How many there should be, besides the catalog's. It can't be lowered.
        pub data_shards: u32,
    }
}

queries! {
    pub struct RemoveNodeQuery {
        /// Remove it even if fewer nodes are then up than the records need replicas.
        pub force: Option<bool>,
    }
}

responses! {
    /// As the node that answers sees it.
    pub struct ClusterStatus {
        /// Absent if the broker is one node.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub cluster_id: Option<String>,
        /// The node that answers.
        pub node_id: String,
        /// Every replica is whole and where it should be, and no node is being removed.
        pub settled: bool,
        pub under_replicated_partitions: u64,
        pub leaderless_partitions: u64,
        pub nodes: Vec<NodeInfo>,
        pub shards: Vec<ShardInfo>,
    }

    pub struct NodeInfo {
        pub node_id: String,
        pub state: NodeState,
        pub url: String,
        /// Where the other nodes reach it.
        pub address: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub rack: Option<String>,
        /// How many shards it keeps, and how many it leads.
        pub replicas: u32,
        pub leads: u32,
        /// Why it is down, that its disk is full, or that it is reached only through another node.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub problem: Option<String>,
    }

    pub struct ShardInfo {
        /// Shard 0 holds the definitions and the audit log.
        pub shard: u32,
        pub state: ShardState,
        pub leader: Option<String>,
        /// The node that it goes back to.
        pub preferred_leader: Option<String>,
        pub term: u64,
        /// How often the node that answers has seen a new leader since it started.
        pub elections: u64,
        pub partitions: u64,
        pub replicas: Vec<ShardReplica>,
    }

    pub struct ShardReplica {
        pub node_id: String,
        pub state: ReplicaState,
        /// How far it has applied the shard's log.
        pub applied_index: Option<u64>,
    }

    pub struct ClusterHealth {
        pub nodes: u32,
        pub nodes_up: u32,
        pub under_replicated_shards: u32,
        pub leaderless_shards: u32,
        pub stalled_shards: u32,
    }
}

impl ClusterHealth {
    /// Whether a node is down, or a shard is not as it should be.
    pub fn is_degraded(&self) -> bool {
        self.nodes_up < self.nodes
            || self.leaderless_shards + self.under_replicated_shards + self.stalled_shards > 0
    }
}

/// On each answer of a node that is about to stop. A client that knows another node should move there.
pub const STOPPING_HEADER: &str = "mq-node-stopping";
