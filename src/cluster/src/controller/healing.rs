//! Has the replicas of a node that stays down rebuilt on the others, and gives them back when it returns.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use mq_model::{ClusterCommand, ShardId};

use super::presence::STEADY_AFTER;
use crate::Cluster;

impl Cluster {
    /// Only the catalog's leader decides this.
    pub(super) async fn heal(self: Arc<Self>) {
        let (heal_after, mut leading_since) = (self.options.heal_after, Instant::now());
        loop {
            self.rest().await;
            let Some(map) = self.leader_term(ShardId::CATALOG).and_then(|_| self.layout()) else {
                leading_since = Instant::now();
                continue;
            };
            // This node may itself have been cut off, and not have reached the others again yet.
            let may_judge = heal_after > Duration::ZERO && leading_since.elapsed() >= STEADY_AFTER;
            for node in map.members() {
                let presence = self.net.presence(node.id);
                let last_seen = presence.pong.map(|(_, at)| at).or(presence.known_since);
                let is_lost = presence.failure.is_some()
                    && last_seen.is_some_and(|at| at.elapsed() >= heal_after);
                let (command, action, news) = match map.lost.contains(&node.id) {
                    true if node.id == self.me.id || self.is_steady(node.id) => (
                        ClusterCommand::MarkBack(node.id),
                        "cluster.rejoin",
                        "is back, and gets its share again",
                    ),
                    false if may_judge && is_lost => (
                        ClusterCommand::MarkLost(node.id),
                        "cluster.heal",
                        "stays down; its replicas go to the others, if they can take any",
                    ),
                    _ => continue,
                };
                let by = (self.options.sign)(action, format!("node:{}", node.name));
                if self.change(command, by).await.is_ok() {
                    tracing::warn!("node '{}' {news}", node.name);
                }
            }
        }
    }
}
