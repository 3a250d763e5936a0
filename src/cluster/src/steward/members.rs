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
use crate::{Cluster, group::Group, net::Pong};

const CHANGE_DEADLINE: Duration = Duration::from_secs(10);

type Change = ChangeMembers<u64, EmptyNode>;

fn numbers(nodes: &BTreeSet<NodeId>) -> BTreeSet<u64> {
    nodes.iter().map(|id| id.0).collect()
}

/// The next step from the group's members towards the catalog's.
fn next_change(group: &Group, map: &ClusterMap) -> Option<Change> {
    let stored = group.metrics(|it| Arc::clone(&it.membership_config));
    let (present, wanted) = (
        BTreeSet::from_iter(stored.nodes().map(|(id, _)| *id)),
        BTreeSet::from_iter(map.nodes.keys().map(|id| id.0)),
    );
    let keepers = numbers(&map.keepers[group.id.0 as usize]);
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

impl Cluster {
    pub(super) async fn tend_members(self: Arc<Self>, group: Arc<Group>) {
        let mut handed_over = None::<Instant>;
        loop {
            self.rest().await;
            let Some(map) = group
                .leader_term()
                .and_then(|_| self.map())
                .filter(|_| !self.is_stopping.load(Relaxed))
            else {
                continue;
            };
            if next_change(&group, &map).is_some()
                && let Err(error) = self.change_members(&group).await
            {
                tracing::debug!(%error, shard = %group.id, "the members could not be changed yet");
            }
            if group.id == ShardId::CATALOG {
                let _ = self.finish_changes(&map).await;
            }
            if handed_over.is_none_or(|at| at.elapsed() > STEADY_AFTER)
                && let Some(heir) = self.better_leader(&group, &map).await
            {
                handed_over = Some(Instant::now());
                let _ = group.raft.trigger().transfer_leader(heir.0).await;
            }
        }
    }

    /// Pings `node`, and returns its answer if it has all the segments and nearly all the log.
    pub(super) async fn if_in_sync(&self, group: &Group, node: NodeId) -> Option<Pong> {
        if node == self.me.id {
            return Some(self.pong(node))
                .filter(|it| it.shards[group.id.0 as usize].share == Share::Whole);
        }
        self.net.presence(node).if_up()?;
        let matched = group.metrics(|it| *it.replication.as_ref()?.get(&node.0)?)?.index;
        let (pong, is_near) = (
            self.ping(node).await.ok()?,
            group.log.held().start <= matched + 2
                && group.log.bytes_after(LogIndex(matched)) <= 8 << 20,
        );
        (is_near && pong.shards.get(group.id.0 as usize)?.share == Share::Whole).then_some(pong)
    }

    async fn change_members(&self, group: &Group) -> Result<(), StoreError> {
        self.groups[0].catch_up().await?;
        let Some(change) = self.map().and_then(|map| next_change(group, &map)) else {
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
            .map_err(|_| group.not_leading())?
            .map(drop)
            .map_err(|error| StoreError::Cluster(error.to_string()))
    }

    /// Notes in the catalog that a new cluster is complete, or that a node has left.
    async fn finish_changes(&self, map: &ClusterMap) -> Result<(), StoreError> {
        let has_a_part = |id: NodeId| {
            self.groups.iter().any(|group| {
                let view = group.view.borrow();
                view.voters.contains(&id) || view.leader == Some(id)
            })
        };
        let is_placed = |(group, keepers): (&Arc<Group>, _)| {
            group.view.borrow().voters == keepers && next_change(group, map).is_none()
        };
        if map.awaited > 0
            && map.members().count() >= map.awaited as usize
            && self.groups.iter().zip(map.keepers.clone()).all(is_placed)
        {
            self.change(
                ClusterCommand::Formed,
                (self.options.sign)("cluster.form", "broker".into()),
            )
            .await?;
        }
        for node in
            map.nodes.values().filter(|it| it.standing == Standing::Leaving && !has_a_part(it.id))
        {
            try_join_all(self.groups.iter().map(|group| group.catch_up())).await?;
            if !has_a_part(node.id) {
                self.change(
                    ClusterCommand::Forget(node.id),
                    (self.options.sign)("cluster.forget", format!("node:{}", node.name)),
                )
                .await?;
            }
        }
        Ok(())
    }
}
