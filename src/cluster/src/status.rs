//! The cluster as this node sees it. It needs no majority, so it is available during an outage.

use std::sync::Arc;

use mq_model::{NodeDef, NodeId, ShardId};
use mq_store::Share;

use crate::{Cluster, group::LEADERLESS_AFTER, net::Presence};

#[derive(Clone, Debug)]
pub struct Status {
    pub cluster: u64,
    pub me: NodeId,
    pub nodes: Vec<NodeStatus>,
    pub shards: Vec<ShardStatus>,
}

#[derive(Clone, Debug)]
pub struct NodeStatus {
    pub def: NodeDef,
    pub is_up: bool,
    pub is_full: bool,
    /// Why it can't be reached.
    pub failure: Option<String>,
    /// The node through which it is reached.
    pub relay: Option<NodeId>,
    /// Its replicas go to the others, since it has been down for long.
    pub is_lost: bool,
}

#[derive(Clone, Debug)]
pub struct ShardStatus {
    pub id: ShardId,
    pub leader: Option<NodeId>,
    pub preferred_leader: Option<NodeId>,
    pub term: u64,
    pub elections: u64,
    pub partitions: u64,
    /// The most replicas that any of its streams asks for.
    pub asked_replicas: u32,
    pub is_stalled: bool,
    /// It has been added, and takes no partitions yet.
    pub is_starting: bool,
    pub replicas: Vec<ReplicaStatus>,
}

/// A node that is a voter of the shard, or that the catalog wants as one.
#[derive(Clone, Debug)]
pub struct ReplicaStatus {
    pub node: NodeId,
    pub is_voter: bool,
    pub is_wanted: bool,
    /// Whether it has all the records, and how far it has applied. `None` if it is down.
    pub progress: Option<(bool, u64)>,
}

impl ShardStatus {
    pub fn is_under_replicated(&self) -> bool {
        let sound =
            self.replicas.iter().filter(|it| it.is_voter && matches!(it.progress, Some((true, _))));
        let placed = self.replicas.iter().filter(|it| it.is_wanted).count();
        sound.count() < placed.max(self.asked_replicas as usize)
    }
}

impl Cluster {
    pub fn status(&self) -> Status {
        // For each shard, its partitions and the replicas that they ask for.
        let layout = self.layout();
        let mut loads = vec![(0, 0); layout.as_ref().map_or(1, |it| it.keepers.len())];
        for def in self.store.catalog().applied().state.catalog().all_streams() {
            for shard in &def.shards {
                if let Some((partitions, replicas)) = loads.get_mut(shard.0 as usize) {
                    (*partitions, *replicas) =
                        (*partitions + 1, def.config.replicas.max(*replicas));
                }
            }
        }
        let (map, own) = (layout, Arc::new(self.pong(self.me.id)));
        let pong = |id| {
            if id == self.me.id {
                return Some(Arc::clone(&own));
            }
            Some(self.net.presence(id))
                .filter(|it| it.if_up().is_some())?
                .pong
                .map(|(pong, _)| pong)
        };
        let mut nodes: Vec<_> =
            map.as_ref().map_or(vec![self.me.clone()], |map| map.nodes.values().cloned().collect());
        nodes.sort_by(|first, second| {
            (&first.name, first.standing).cmp(&(&second.name, second.standing))
        });
        let pongs = Vec::from_iter(nodes.iter().map(|it| (it.id, pong(it.id))));
        let handles = (0..loads.len() as u32).filter_map(|id| self.handle(ShardId(id)).ok());
        let shards = handles.zip(&loads).map(|(handle, &(partitions, asked_replicas))| {
            let (id, view) = (handle.id, handle.with_view(Clone::clone));
            let reports = pongs
                .iter()
                .map(|(node, pong)| (*node, pong.as_ref().and_then(|it| it.report(id))));
            let replicas = reports.clone().map(|(node, report)| ReplicaStatus {
                node,
                is_voter: view.voters.contains(&node),
                is_wanted: map.as_ref().is_some_and(|it| it.is_keeper(id, node)),
                progress: match report {
                    Some(it) => Some((it.share == Share::Whole, it.applied)),
                    None => (node == self.me.id || self.net.is_up(node)).then_some((false, 0)),
                },
            });
            let mut of_leader = reports.filter(|(node, _)| view.leader == Some(*node));
            ShardStatus {
                id,
                // A hand-over has a moment without a leader, which is no outage.
                leader: view.last_leader.filter(|_| handle.silence() < LEADERLESS_AFTER),
                preferred_leader: map.as_ref().and_then(|it| it.leaders[id.0 as usize]),
                term: view.term,
                elections: handle.elections(),
                partitions,
                asked_replicas,
                is_stalled: of_leader.any(|(_, report)| report.is_some_and(|it| it.is_stalled)),
                is_starting: map.as_ref().is_some_and(|it| it.starting.contains_key(&id)),
                replicas: replicas.filter(|it| it.is_voter || it.is_wanted).collect(),
            }
        });
        let describe = |def: &NodeDef| {
            let (pong, Presence { failure, relay, .. }) = (pong(def.id), self.net.presence(def.id));
            NodeStatus {
                def: def.clone(),
                is_up: pong.is_some(),
                relay: relay.filter(|_| pong.is_some()),
                is_lost: map.as_ref().is_some_and(|it| it.lost.contains(&def.id)),
                is_full: pong.is_some_and(|it| it.is_full),
                failure,
            }
        };
        Status {
            cluster: self.net.hello.cluster,
            me: self.me.id,
            shards: shards.collect(),
            nodes: nodes.iter().map(describe).collect(),
        }
    }
}
