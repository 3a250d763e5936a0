//! The cluster as this node sees it. It needs no majority, so it is available during an outage.

use mq_model::{NodeDef, NodeId, ShardId};
use mq_store::Share;

use crate::{Cluster, group::LEADERLESS_AFTER, net::Pong};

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
}

#[derive(Clone, Debug)]
pub struct ShardStatus {
    pub id: ShardId,
    pub leader: Option<NodeId>,
    pub preferred_leader: Option<NodeId>,
    pub term: u64,
    pub elections: u64,
    pub partitions: u64,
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
        sound.count() < self.replicas.iter().filter(|it| it.is_wanted).count()
    }
}

impl Cluster {
    pub fn status(&self) -> Status {
        let mut partitions = vec![0; self.groups.len()];
        for shard in
            self.store.catalog().applied().state.catalog().all_streams().flat_map(|def| &def.shards)
        {
            partitions.get_mut(shard.0 as usize).into_iter().for_each(|count| *count += 1);
        }
        let (map, own) = (self.map(), self.pong(self.me.id));
        let pong = |id| {
            if id == self.me.id {
                Some(own.clone())
            } else {
                self.net.presence(id).if_up().cloned()
            }
        };
        let mut nodes: Vec<_> =
            map.as_ref().map_or(vec![self.me.clone()], |map| map.nodes.values().cloned().collect());
        nodes.sort_by(|first, second| {
            (&first.name, first.standing).cmp(&(&second.name, second.standing))
        });
        let leaders = map.as_ref().map(|it| it.leaders()).unwrap_or_default();
        let shards = self.groups.iter().enumerate().map(|(index, group)| {
            let view = group.view.borrow().clone();
            let replicas = nodes.iter().map(|node| ReplicaStatus {
                node: node.id,
                is_voter: view.voters.contains(&node.id),
                is_wanted: map.as_ref().is_some_and(|it| it.keepers[index].contains(&node.id)),
                progress: pong(node.id)
                    .and_then(|it| it.shards.get(index).copied())
                    .map(|(share, applied)| (share == Share::Whole, applied)),
            });
            ShardStatus {
                id: group.id,
                leader: view.leader.filter(|_| group.silence() < LEADERLESS_AFTER),
                preferred_leader: leaders.get(index).copied().flatten(),
                term: view.term,
                elections: view.elections,
                partitions: partitions[index],
                replicas: replicas.filter(|it| it.is_voter || it.is_wanted).collect(),
            }
        });
        let describe = |def: &NodeDef| {
            let (pong, failure): (Option<Pong>, _) =
                (pong(def.id), self.net.presence(def.id).failure);
            NodeStatus {
                def: def.clone(),
                is_up: pong.is_some(),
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
