//! Adding shards. The catalog names a new shard's first voters, and each of them starts its group with
//! those. Its first leader then tells the catalog, and from then on it gets partitions.

use std::{collections::BTreeSet, io};

use mq_model::{Author, ClusterCommand, ClusterMap, NodeId, Refusal, ShardId, limits};
use mq_store::StoreError;

use crate::{Cluster, cluster::Layout, group::Group, raft};

/// With more than one, the leaders can be spread evenly, and a dead node's go to several others.
const SHARDS_PER_NODE: u32 = 2;

impl Cluster {
    /// The first voters of a shard that is starting, if this node is one of them.
    pub(super) fn first_voters(&self, shard: ShardId) -> Option<BTreeSet<NodeId>> {
        let voters =
            self.layout()?.starting.get(&shard).filter(|it| it.contains(&self.me.id))?.clone();
        // A node that has dropped its replica must not start the shard a second time.
        (!self.identity.lock().dropped_at.contains_key(&shard)).then_some(voters)
    }

    pub(super) async fn start_if_new(&self, group: &Group) -> io::Result<()> {
        let Some(voters) = self.first_voters(group.id) else { return Ok(()) };
        if !group.raft.is_initialized().await.map_err(io::Error::other)? {
            group.raft.initialize(raft::membership_of(&voters)).await.map_err(io::Error::other)?;
        }
        Ok(())
    }

    /// Takes the next step for a shard that is starting.
    pub(super) async fn finish_start(
        &self,
        group: &Group,
        layout: &Layout,
    ) -> Result<(), StoreError> {
        self.start_if_new(group).await?;
        // Each first voter stands for election at once and so votes for itself. This ends the tie.
        let is_preferred = layout.leaders[group.id.0 as usize] == Some(self.me.id);
        if is_preferred && group.view.borrow().last_leader.is_none() && self.may_stand(group) {
            let _ = group.raft.trigger().elect(true).await;
        }
        let Some(host) = self.host.get().filter(|_| self.leader_term(group.id).is_some()) else {
            return Ok(());
        };
        for command in host.first_commands() {
            self.commit(group.id, command).await?;
        }
        self.change(ClusterCommand::Started(group.id), Author::default()).await?;
        Ok(())
    }

    /// A shard's first voters are never replaced before it has started, and that takes two of them.
    pub(crate) fn check_shards_can_start(&self) -> Result<(), StoreError> {
        let Some(map) = self.layout() else { return Ok(()) };
        let is_down = |id: NodeId| id != self.me.id && !self.net.is_up(id);
        let (down, up) = map.members().partition::<Vec<_>, _>(|it| is_down(it.id));
        // One that has been marked as lost gets a new replica only if too few others are left.
        let chosen = down.iter().filter(|it| !map.lost.contains(&it.id)).count();
        if chosen > 1 || up.len() < map.members().count().min(2) {
            let cause =
                format!("{} nodes are down; add shards once they are back or removed", down.len());
            return Err(Refusal::NodeConflict(cause).into());
        }
        Ok(())
    }

    /// How many data shards the cluster should have, if that is more than it has.
    pub(super) fn wanted_shards(&self, map: &ClusterMap) -> Option<u32> {
        let nodes = map.members().count() as u32;
        // A running cluster gets more only once some node would lead none.
        let by_nodes =
            (map.awaited > 0 || nodes > map.data_shards()).then_some(SHARDS_PER_NODE * nodes);
        let wanted = self.options.data_shards.or(by_nodes)?.min(limits::DATA_SHARDS);
        (wanted > map.data_shards() && nodes >= map.awaited).then_some(wanted)
    }
}
