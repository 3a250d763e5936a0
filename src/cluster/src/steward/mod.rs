//! Background loops that bring the groups' members and files in line with the catalog.

mod files;
mod healing;
mod leadership;
mod members;
mod presence;

use std::sync::Arc;

use crate::{Cluster, raft::TICK};

impl Cluster {
    pub(crate) fn start_stewards(self: &Arc<Self>) {
        tokio::spawn(Arc::clone(self).announce());
        tokio::spawn(Arc::clone(self).watch_peers());
        tokio::spawn(Arc::clone(self).become_ready());
        tokio::spawn(Arc::clone(self).heal());
        tokio::spawn(Arc::clone(self).release_held_files());
        for group in &self.groups {
            tokio::spawn(Arc::clone(group).send_proposals(self.frozen_until.subscribe()));
            tokio::spawn(Arc::clone(self).keep_time(Arc::clone(group)));
            tokio::spawn(Arc::clone(self).tend_log(Arc::clone(group)));
            tokio::spawn(Arc::clone(self).tend_files(Arc::clone(group)));
            tokio::spawn(Arc::clone(self).tend_members(Arc::clone(group)));
        }
    }

    /// Waits for the next tick. They are shorter until the node is ready, to speed up the start.
    async fn rest(&self) {
        let tick = if self.ready.initialized() { TICK } else { TICK / 8 };
        let ticks = self.started.elapsed().as_micros() / tick.as_micros();
        tokio::time::sleep_until((self.started + tick.mul_f64(ticks as f64 + 1.0)).into()).await;
    }

    async fn become_ready(self: Arc<Self>) {
        let is_member = || {
            self.map().is_some_and(|map| map.awaited == 0 && map.nodes.contains_key(&self.me.id))
        };
        while !(self.groups.iter().all(|group| group.applied() > 0)
            && self.groups[0].catch_up().await.is_ok()
            && is_member())
        {
            self.rest().await;
        }
        // A shard that has no leader must not keep the others from being served.
        futures_util::future::join_all(self.groups.iter().map(|group| group.catch_up())).await;
        let _ = self.ready.set(());
    }
}
