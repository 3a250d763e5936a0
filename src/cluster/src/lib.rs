//! Several nodes as one broker: a Raft group for each shard, and the network between the nodes.
//!
//! This is the only crate that names openraft. A data shard's group is on its replicas alone, and every
//! node is in the catalog's. It runs on threads of its own, so that a busy broker can't make a leader
//! miss its heartbeats.
//!
//! openraft's messages are the protocol between nodes, so its version is pinned. None of its types is stored. Every
//! node pings every other, and keeps up to four connections to it, which is why a cluster has at most 250.
//! Heartbeats, pings and upkeep all start on one tick, so that an idle node seldom wakes.

mod admission;
mod backup;
mod cluster;
mod controller;
mod copies;
mod group;
mod handle;
mod leases;
mod member;
mod net;
mod peers;
mod proposer;
mod raft;
mod replies;
mod route;
mod serve;
mod status;

pub use admission::{ClusterOptions, start};
pub use backup::Frozen;
pub use cluster::{Cluster, Host};
pub use net::{PeerTls, TlsSource};
pub use status::{NodeStatus, ReplicaStatus, ShardStatus, Status};
