//! Background loops that bring the groups' members and files in line with the catalog.

mod files;
mod growth;
mod healing;
mod leadership;
mod members;
mod presence;
mod replicas;

use std::sync::Arc;

use futures_util::future::join_all;
use mq_model::ShardId;

use crate::{Cluster, group::Group, raft::TICK};

impl Cluster {
    pub(crate) fn start_controllers(self: &Arc<Self>) {
        tokio::spawn(Arc::clone(self).announce());
        tokio::spawn(Arc::clone(self).watch_peers());
        tokio::spawn(Arc::clone(self).become_ready());
        tokio::spawn(Arc::clone(self).heal());
        tokio::spawn(Arc::clone(self).release_held_files());
        tokio::spawn(Arc::clone(self).tend_replicas());
        self.groups().into_iter().for_each(|group| self.tend(group));
    }

    /// Looks after a replica until it is closed.
    fn tend(self: &Arc<Self>, group: Arc<Group>) {
        let (cluster, closed) = (Arc::clone(self), group.closed.clone());
        tokio::spawn(closed.run_until_cancelled_owned(async move {
            tokio::join!(
                cluster.keep_time(&group),
                cluster.tend_log(&group),
                cluster.tend_files(&group),
                cluster.tend_members(&group),
            )
        }));
    }

    /// Waits for the next tick. They are shorter until the node is ready, to speed up the start.
    async fn rest(&self) {
        let is_small = || self.net.peers.read().len() < 8;
        let tick = if !self.ready.initialized() && is_small() { TICK / 8 } else { TICK };
        let ticks = self.started.elapsed().as_micros() / tick.as_micros();
        tokio::time::sleep_until((self.started + tick.mul_f64(ticks as f64 + 1.0)).into()).await;
    }

    async fn catch_up_with_catalog(&self) -> Result<(), mq_store::StoreError> {
        self.handle(ShardId::CATALOG)?.catch_up().await
    }

    async fn become_ready(self: Arc<Self>) {
        let is_member = || {
            self.layout().is_some_and(|it| it.awaited == 0 && it.nodes.contains_key(&self.me.id))
        };
        while !(is_member() && self.catch_up_with_catalog().await.is_ok() && is_member()) {
            self.rest().await;
        }
        // A shard that has no leader must not keep the others from being served.
        join_all(self.all_handles().map(|it| it.catch_up())).await;
        let _ = self.ready.set(());
    }
}
