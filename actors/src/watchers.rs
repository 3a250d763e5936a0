//! Wakes the long polls and tails of a stream. A stream that nobody waits on has no entry.
//!
//! For each of its shards that this node has no replica of, a task keeps a request open at a node
//! that has one, which answers when the stream may have changed.

use std::{collections::HashMap, sync::Arc, time::Duration};

use mq_model::{ShardId, StreamDef, StreamId};
use mq_store::StoreError;
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{broker::Rpc, core::Core};

const LONGEST_POLL: Duration = Duration::from_secs(20);
const RETRY_PAUSE: Duration = Duration::from_millis(100);

#[derive(Debug, Default)]
pub(crate) struct Watchers {
    state: Mutex<State>,
    stopping: CancellationToken,
}

#[derive(Debug, Default)]
struct State {
    streams: HashMap<StreamId, Watched>,
    /// For the streams that other nodes wait on: a number that changes with each wake.
    versions: HashMap<StreamId, watch::Sender<u64>>,
}

#[derive(Debug, Default)]
struct Watched {
    changes: watch::Sender<()>,
    /// Sent whenever someone begins to wait. Until then, there is no need to ask other nodes again.
    demand: watch::Sender<()>,
    /// The stream in whose shards it is, and how many partitions that had.
    source: Option<(StreamId, usize)>,
    polls: HashMap<ShardId, AbortOnDropHandle<()>>,
}

/// Notices every change to a stream after the moment it was made. So make it before looking.
#[derive(Debug)]
pub struct Watch {
    changes: watch::Receiver<()>,
    demand: watch::Sender<()>,
    stopping: CancellationToken,
}

impl Watchers {
    /// It notices only what this node's own replicas apply.
    pub fn watch(&self, stream: StreamId) -> Watch {
        let mut state = self.state.lock();
        let Watched { changes, demand, .. } = state.streams.entry(stream).or_default();
        Watch {
            changes: changes.subscribe(),
            demand: demand.clone(),
            stopping: self.stopping.clone(),
        }
    }

    pub fn wake(&self, stream: StreamId) {
        let state = self.state.lock();
        let (own, others) = (state.streams.get(&stream), state.versions.get(&stream).cloned());
        let own = own.map(|it| it.changes.clone());
        drop(state);
        own.inspect(|it| it.send_replace(()));
        others.inspect(|it| it.send_modify(|version| *version += 1));
    }

    pub fn wake_all(&self) {
        let state = self.state.lock();
        state.streams.values().for_each(|it| it.changes.send_replace(()));
        state.versions.values().for_each(|it| it.send_modify(|version| *version += 1));
    }

    /// Gives another node the stream's version, once that is not the one that it `knows`.
    pub async fn await_version(
        &self,
        stream: StreamId,
        knows: Option<u64>,
    ) -> Result<u64, StoreError> {
        let new = || watch::Sender::new(fastrand::u64(..1 << 62));
        let mut version = self.state.lock().versions.entry(stream).or_insert_with(new).subscribe();
        let changed = timeout(LONGEST_POLL, version.wait_for(|it| Some(*it) != knows));
        self.stopping.run_until_cancelled(changed).await.map(drop).ok_or(StoreError::Closed)?;
        Ok(*version.borrow())
    }

    pub async fn stopping(&self) {
        self.stopping.cancelled().await;
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.is_cancelled()
    }

    /// Ends every wait, now and from now on.
    pub fn stop(&self) {
        self.stopping.cancel();
    }
}

impl Core {
    /// Watches `source`, or another log `id` in its shards, wherever those are.
    pub fn watch(self: &Arc<Self>, id: StreamId, source: &StreamDef) -> Watch {
        let watch = self.watchers.watch(id);
        let is_known = |it: &Watched| it.source >= Some((source.id, source.shards.len()));
        if self.cluster.is_some()
            && !self.watchers.state.lock().streams.get(&id).is_some_and(is_known)
        {
            self.poll_other_nodes(id, source);
        }
        watch
    }

    /// Forgets what nobody waits on, and follows the replicas and partitions of the rest.
    pub fn tend_watches(self: &Arc<Self>) {
        let mut state = self.watchers.state.lock();
        state.streams.retain(|_, it| !it.changes.is_closed());
        state.versions.retain(|_, it| !it.is_closed());
        let watched =
            Vec::from_iter(state.streams.iter().filter_map(|(id, it)| Some((*id, it.source?.0))));
        drop(state);
        for (id, source) in watched {
            self.stream(source).iter().for_each(|source| self.poll_other_nodes(id, source));
        }
    }

    fn poll_other_nodes(self: &Arc<Self>, id: StreamId, source: &StreamDef) {
        let mut remote = source.distinct_shards();
        remote.retain(|shard| self.local(*shard).is_none());
        let mut state = self.watchers.state.lock();
        let Some(watched) = state.streams.get_mut(&id) else { return };
        watched.source = Some((source.id, source.shards.len()));
        if watched.polls.extract_if(|shard, _| !remote.contains(shard)).count() > 0 {
            watched.changes.send_replace(());
        }
        for shard in remote {
            let (changes, demand) = (watched.changes.clone(), watched.demand.subscribe());
            let start = || tokio::spawn(Arc::clone(self).poll((id, shard), changes, demand));
            watched.polls.entry(shard).or_insert_with(|| AbortOnDropHandle::new(start()));
        }
    }

    /// The first answer wakes too, since the stream may have changed before the request arrived.
    async fn poll(
        self: Arc<Self>,
        (id, shard): (StreamId, ShardId),
        changes: watch::Sender<()>,
        mut demand: watch::Receiver<()>,
    ) {
        let mut known = None;
        while !self.watchers.is_stopping() {
            let version =
                self.ask_replica::<u64>(shard, Rpc::Watch(id, known)).await.ok().flatten();
            if version.is_none() {
                sleep(RETRY_PAUSE).await;
            }
            if std::mem::replace(&mut known, version) != version || version.is_none() {
                demand.mark_unchanged();
                changes.send_replace(());
                let _ = demand.changed().await;
            }
        }
    }
}

impl Watch {
    /// Waits until the stream may have changed, or `deadline`, or the broker stops.
    pub async fn changed(&mut self, deadline: Instant) {
        if !self.demand.is_closed() {
            self.demand.send_replace(());
        }
        tokio::select! {
            _ = self.changes.changed() => {}
            () = self.stopping.cancelled() => {}
            () = tokio::time::sleep_until(deadline) => {}
        }
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.is_cancelled()
    }

    /// Whether a wait that ends at `deadline` should go on.
    pub(crate) fn may_wait_until(&self, deadline: Instant) -> bool {
        !self.is_stopping() && Instant::now() < deadline
    }
}
