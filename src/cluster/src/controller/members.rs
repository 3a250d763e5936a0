//! What a leader does about its group's members: adding learners, and changing voters.

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use futures_util::future::{join_all, try_join_all};
use mq_model::{ClusterCommand, ClusterMap, LogIndex, NodeId, ShardId, Standing};
use mq_store::{Share, StoreError};
use openraft::{ChangeMembers, EmptyNode};
use tokio::time::timeout;

use super::presence::STEADY_AFTER;
use crate::{
    Cluster,
    group::{Group, not_leading},
    handle::ShardHandle,
    net::{Channel, Members, Pong, Request},
};

const CHANGE_DEADLINE: Duration = Duration::from_secs(10);

type Change = ChangeMembers<u64, EmptyNode>;

fn numbers(nodes: &BTreeSet<NodeId>) -> BTreeSet<u64> {
    nodes.iter().map(|id| id.0).collect()
}

/// The next step from the group's members towards the catalog's.
fn next_change(group: &Group, map: &ClusterMap) -> Option<Change> {
    let stored = group.metrics(|it| Arc::clone(&it.membership_config));
    let present = BTreeSet::from_iter(stored.nodes().map(|(id, _)| *id));
    let keepers = numbers(map.keepers.get(group.id.0 as usize)?);
    let wanted = match group.id {
        ShardId::CATALOG => map.nodes.keys().map(|id| id.0).collect(),
        _ => keepers.clone(),
    };
    let gone: BTreeSet<_> = stored
        .membership()
        .non_write_voter_ids()
        .filter(|id| !wanted.contains(id) && *id != group.me().0)
        .collect();
    match &stored.get_joint_config()[..] {
        // An earlier leader left a change of voters half done, so finish that.
        [_, .., last] => Some(Change::ReplaceAllVoters(last.clone())),
        _ if !wanted.is_subset(&present) => Some(Change::AddNodes(
            wanted.difference(&present).map(|id| (*id, EmptyNode {})).collect(),
        )),
        _ if !gone.is_empty() => Some(Change::RemoveNodes(gone)),
        [voters] if *voters != keepers => Some(Change::ReplaceAllVoters(keepers)),
        _ => None,
    }
}

impl Group {
    /// On the leader.
    pub async fn members(&self) -> Result<Members, StoreError> {
        let (term, index) = (self.leader_term(), self.read_index().await?);
        let both = self.raft.with_raft_state(|it| {
            [it.membership_state.committed(), it.membership_state.effective()].map(Arc::clone)
        });
        let both = both.await.map_err(|_| not_leading(self.id))?;
        let term =
            term.filter(|_| self.leader_term() == term).ok_or_else(|| not_leading(self.id))?;
        Ok(Members {
            at: (term, index),
            voters: both.iter().flat_map(|it| it.voter_ids()).map(NodeId).collect(),
            nodes: both.iter().flat_map(|it| it.nodes()).map(|(id, _)| NodeId(*id)).collect(),
        })
    }
}

impl Cluster {
    /// Asks the shard's leader.
    pub(super) async fn members_of(&self, shard: ShardId) -> Result<Members, StoreError> {
        let ask = async |leader| match leader == self.me.id {
            true => self.group(shard)?.members().await,
            false => self.net.call(leader, Channel::Control, Request::Members(shard)).await,
        };
        self.with_leader(shard, &ask).await
    }

    pub(super) async fn tend_members(&self, group: &Group) {
        let mut handed_over = None::<Instant>;
        loop {
            self.rest().await;
            let map = self.layout().filter(|it| it.keepers.len() > group.id.0 as usize);
            let Some(map) = map.filter(|_| !self.is_stopping.load(Relaxed)) else { continue };
            if map.starting.contains_key(&group.id) {
                let _ = self.finish_start(group, &map).await;
                continue;
            }
            if group.leader_term().is_none() {
                continue;
            }
            if next_change(group, &map).is_some()
                && let Err(error) = self.change_members(group).await
            {
                tracing::debug!(%error, shard = %group.id, "the members could not be changed yet");
            }
            if group.id == ShardId::CATALOG {
                let _ = self.finish_changes(group, &map).await;
            }
            if handed_over.is_none_or(|at| at.elapsed() > STEADY_AFTER)
                && let Some(heir) = self.better_leader(group, &map).await
            {
                handed_over = Some(Instant::now());
                let _ = group.raft.trigger().transfer_leader(heir.0).await;
            }
        }
    }

    /// Pings `node`, and returns its answer if it has all the segments and nearly all the log.
    pub(super) async fn if_in_sync(&self, group: &Group, node: NodeId) -> Option<Pong> {
        if node == self.me.id {
            return Some(self.pong(node)).filter(|_| group.shard.share() == Share::Whole);
        }
        self.net.presence(node).if_up()?;
        let matched = group.metrics(|it| *it.replication.as_ref()?.get(&node.0)?)?.index;
        let (pong, is_near) = (
            self.ping(node).await.ok()?,
            group.log.held().start <= matched + 2
                && group.log.bytes_after(LogIndex(matched)) <= 8 << 20,
        );
        (is_near && pong.report(group.id)?.share == Share::Whole).then_some(pong)
    }

    async fn change_members(&self, group: &Group) -> Result<(), StoreError> {
        self.catch_up_with_catalog().await?;
        let Some(change) = self.layout().and_then(|map| next_change(group, &map)) else {
            return Ok(());
        };
        if let Change::ReplaceAllVoters(voters) = &change {
            let old = numbers(&group.view.borrow().voters);
            let fit = join_all(voters.iter().map(|id| self.if_in_sync(group, NodeId(*id)))).await;
            // Wait until most of the new set, and every added voter, is in sync. Otherwise the
            // group could stall, or lose records.
            if 2 * fit.iter().flatten().count() <= voters.len()
                || voters.iter().zip(&fit).any(|(id, it)| it.is_none() && !old.contains(id))
            {
                return Ok(());
            }
        }
        let outcome = timeout(CHANGE_DEADLINE, group.raft.change_membership(change, true)).await;
        outcome
            .map_err(|_| not_leading(group.id))?
            .map(drop)
            .map_err(|error| StoreError::Cluster(error.to_string()))
    }

    /// On the catalog's leader: adds the shards that are due, and notes that a new cluster is complete
    /// or that a node has left.
    async fn finish_changes(&self, catalog: &Group, map: &ClusterMap) -> Result<(), StoreError> {
        let sign = |action, target: &str| (self.options.sign)(action, target.to_owned());
        if let Some(total) =
            self.wanted_shards(map).filter(|_| self.check_shards_can_start().is_ok())
        {
            return self
                .change(ClusterCommand::SetDataShards(total), sign("cluster.shards", "broker"))
                .await;
        }
        let is_placed = |(handle, keepers): (&Arc<ShardHandle>, &BTreeSet<NodeId>)| {
            handle.with_view(|it| it.voters == *keepers)
        };
        if map.awaited > 0
            && map.members().count() >= map.awaited as usize
            && map.starting.is_empty()
            && next_change(catalog, map).is_none()
            && self.all_handles().zip(&map.keepers).all(is_placed)
        {
            self.change(ClusterCommand::Formed, sign("cluster.form", "broker")).await?;
        }

        let has_a_part = |id: NodeId| self.all_handles().any(|it| it.voters().contains(&id));
        for node in
            map.nodes.values().filter(|it| it.standing == Standing::Leaving && !has_a_part(it.id))
        {
            let all = try_join_all(map.shards().map(|it| self.members_of(it))).await?;
            if all.iter().all(|it| !it.voters.contains(&node.id)) {
                let by = sign("cluster.forget", &format!("node:{}", node.name));
                self.change(ClusterCommand::Forget(node.id), by).await?;
            }
        }
        Ok(())
    }
}
