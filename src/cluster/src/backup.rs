//! What the other nodes do for one that writes a backup.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::{join_all, try_join_all};
use mq_model::{LogIndex, ShardId};
use mq_store::{BackupSource, FileAnswer, FileRequest, StoreError};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Cluster,
    handle::ShardHandle,
    net::{Channel, Request},
    peers::ShardPeers,
};

const FREEZE: Duration = Duration::from_secs(3);
/// A node holds what it removes for this long after it was last asked to.
pub(crate) const HOLD: Duration = Duration::from_secs(10);

/// Stops all nodes from proposing until it is dropped, or for a few seconds at most.
pub struct Frozen(Arc<Cluster>, Instant);

impl Frozen {
    /// Fails if the nodes may have gone on by themselves already.
    pub fn end(self) -> Result<(), StoreError> {
        let late = "the backup could not fix its moment while writes were paused; retry";
        (self.1.elapsed() < FREEZE).then_some(()).ok_or_else(|| StoreError::Cluster(late.into()))
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        let cluster = Arc::clone(&self.0);
        self.0.net.runtime.spawn(async move { cluster.set_frozen(false).await });
    }
}

impl Cluster {
    /// Stops proposals on all nodes and catches up in every shard, so that the shards show one
    /// consistent moment. Those that this node lacks are captured where they are. Blocks the thread.
    pub fn freeze(self: &Arc<Self>) -> Result<(Vec<BackupSource>, Frozen), StoreError> {
        let (frozen, cluster) = (Frozen(Arc::clone(self), Instant::now()), Arc::clone(self));
        self.block_on(FREEZE * 2 / 3, async move {
            cluster.set_frozen(true).await;
            try_join_all(cluster.all_handles().map(|it| it.catch_up())).await?;
            let backup = fastrand::u64(..);
            let sources =
                try_join_all(cluster.all_handles().map(|it| cluster.source_of(it, backup)));
            Ok((sources.await?, frozen))
        })
    }

    async fn source_of(
        self: &Arc<Self>,
        handle: &ShardHandle,
        backup: u64,
    ) -> Result<BackupSource, StoreError> {
        if let Some(shard) = self.local(handle.id) {
            return Ok(BackupSource::Local(shard));
        }
        let (id, index): (ShardId, _) = (handle.id, LogIndex(handle.known_index()));
        let capture = async |node| {
            let request = Request::File(id, index, FileRequest::Capture { backup });
            self.net.call::<FileAnswer>(node, Channel::Files, request).await.map(|_| node)
        };
        let node = handle.with_replica(&capture).await?;
        Ok(BackupSource::Captured(backup, node, Arc::new(ShardPeers(Arc::downgrade(self), id))))
    }

    pub(crate) fn set_frozen_here(&self, is_frozen: bool) {
        self.frozen_until
            .send_replace(Instant::now() + if is_frozen { FREEZE } else { Duration::ZERO });
    }

    async fn set_frozen(&self, is_frozen: bool) {
        self.set_frozen_here(is_frozen);
        self.tell_others(|| Request::Freeze(is_frozen)).await;
    }

    /// Until the handle is dropped, the other nodes keep the segments and objects that they remove.
    pub async fn hold_removals(self: &Arc<Self>) -> AbortOnDropHandle<()> {
        self.tell_others(|| Request::HoldRemovals).await;
        let cluster = Arc::clone(self);
        AbortOnDropHandle::new(self.net.runtime.spawn(async move {
            loop {
                tokio::time::sleep(HOLD / 5).await;
                cluster.tell_others(|| Request::HoldRemovals).await;
            }
        }))
    }

    async fn tell_others(&self, request: impl Fn() -> Request) {
        let tell = |node| self.net.call::<()>(node, Channel::Control, request());
        join_all(self.others().into_iter().map(tell)).await;
    }
}
