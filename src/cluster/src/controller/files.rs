//! Looks after one shard's files on this node: trims the log, and fetches or deletes segments.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use mq_model::{LogIndex, NodeId, StreamId, limits::MIB};
use mq_store::{Share, StoreError};

use crate::{Cluster, group::Group};

/// A leader keeps up to this much log for a lagging node that has answered within [`KEPT_FOR`].
const KEPT_BYTES: u64 = 256 * MIB;
const KEPT_FOR: Duration = Duration::from_secs(10);
const SURVEY_EVERY: Duration = Duration::from_secs(10);

impl Cluster {
    pub(super) async fn tend_log(&self, group: &Group) {
        let shard = &group.shard;
        loop {
            shard.keep_up();
            group.log.wipe();
            let (state, snapshot, purged, followers) = group.metrics(|it| {
                (it.running_state.clone(), it.snapshot, it.purged, it.replication.clone())
            });
            if self.rpcs.is_closed() {
                return;
            }
            if let Some(cause) = shard.failure().or(state.err().map(|error| {
                format!("shard {} has stopped on this node ({error}); restart mq", group.id)
            })) {
                tracing::error!("{cause}");
                shard.fail(cause);
                return drop(group.raft.shutdown().await);
            }
            let is_awaited =
                |node| self.net.answered_at(NodeId(node)).is_some_and(|at| at.elapsed() < KEPT_FOR);
            let needed = followers
                .into_iter()
                .flatten()
                .filter(|(node, _)| is_awaited(*node))
                .map(|(_, matched)| matched.map_or(0, |it| it.index));
            let end = needed
                .filter(|index| group.log.bytes_after(LogIndex(*index)) < KEPT_BYTES)
                .fold(shard.saved_index().0, Ord::min);
            if end > purged.map_or(0, |it| it.index) {
                if snapshot.is_none_or(|it| it.index < end) {
                    let _ = group.raft.trigger().snapshot().await;
                }
                let _ = group.raft.trigger().purge_log(end).await;
            }
            self.rest().await;
        }
    }

    /// Deletes what was held for another node's backup, once that has ended.
    pub(super) async fn release_held_files(self: Arc<Self>) {
        loop {
            self.rest().await;
            let store = Arc::clone(&self.store);
            if store.hold().is_in_force()
                && let Ok(Err(error)) =
                    tokio::task::spawn_blocking(move || store.hold().release()).await
            {
                tracing::error!(%error, "the segments that were held for a backup could not be deleted");
            }
        }
    }

    fn should_keep(&self, group: &Group) -> bool {
        let is_placed = self.layout().is_some_and(|it| it.is_keeper(group.id, self.me.id));
        is_placed || group.view.borrow().voters.contains(&self.me.id)
    }

    pub(super) async fn tend_files(&self, group: &Group) {
        let mut survey_at = Instant::now();
        loop {
            let is_right = group.shard.share()
                == if self.should_keep(group) { Share::Whole } else { Share::Nothing };
            if !is_right || survey_at <= Instant::now() {
                match self.put_files_right(group).await {
                    Ok(()) => survey_at = Instant::now() + SURVEY_EVERY,
                    Err(error) => {
                        tracing::debug!(%error, shard = %group.id, "a replica could not be made whole yet")
                    }
                }
            }
            tokio::select! {
                () = self.rest() => {}
                () = group.observer.files_changed.notified() => survey_at = Instant::now(),
            }
        }
    }

    /// Fetches or deletes segments to match the placement. It catches up first, so that stale state
    /// can't make it delete a file.
    async fn put_files_right(&self, group: &Group) -> Result<(), StoreError> {
        let index = self.handle(group.id)?.read_index().await?;
        group.reach(index).await?;
        self.catch_up_with_catalog().await?;
        let (shard, should_keep) = (Arc::clone(&group.shard), self.should_keep(group));
        let last_stream = StreamId(self.store.catalog().applied().state.catalog().last_id() + 1);
        let work = move || {
            match (should_keep, shard.share()) {
                (true, Share::Whole) | (false, Share::Nothing) => {}
                (true, _) => shard.fill()?,
                (false, _) => shard.give_up()?,
            }
            shard.survey(last_stream)
        };
        tokio::task::spawn_blocking(work).await.map_err(io::Error::from)?
    }
}
