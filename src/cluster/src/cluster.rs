//! The handle through which the rest of a node uses the cluster.

use std::{
    ops::Deref,
    sync::{
        Arc, OnceLock,
        atomic::{
            AtomicBool,
            Ordering::{Relaxed, SeqCst},
        },
        mpsc,
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::future::{BoxFuture, join_all};
use mq_model::{
    Author, CatalogCommand, ClusterCommand, ClusterMap, Command, LogIndex, NodeDef, NodeId, ShardId,
};
use mq_store::{Home, Identity, Proposal, Shard, Store, StoreError};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, SetOnce, oneshot, watch},
    time::timeout,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    ClusterOptions,
    group::{Group, LEADERLESS_AFTER},
    handle::ShardHandle,
    net::{Channel, Net, Request},
};

/// What the cluster needs of the actors.
pub trait Host: Send + Sync {
    /// Runs an RPC that another node sent with [`Cluster::send`]. The future may be dropped at any point.
    fn rpc(&self, rpc: Bytes) -> BoxFuture<'static, Result<Bytes, StoreError>>;

    /// What a new shard must commit before it gets partitions.
    fn first_commands(&self) -> Vec<Command>;
}

/// The catalog's map of the cluster, with the leaders that follow from it.
pub(crate) struct Layout {
    map: ClusterMap,
    pub leaders: Vec<Option<NodeId>>,
}

impl Deref for Layout {
    type Target = ClusterMap;

    fn deref(&self) -> &ClusterMap {
        &self.map
    }
}

pub struct Cluster {
    pub(crate) options: ClusterOptions,
    pub(crate) me: NodeDef,
    pub(crate) home: Home,
    pub(crate) identity: Mutex<Identity>,
    pub(crate) saving_identity: Mutex<()>,
    pub(crate) store: Arc<Store>,
    pub(crate) net: Arc<Net>,
    /// By shard. Each is made when it is first needed.
    pub(crate) handles: Vec<OnceLock<Arc<ShardHandle>>>,
    /// As of a log index of the catalog.
    pub(crate) layout: Mutex<(LogIndex, Option<Arc<Layout>>)>,
    /// Fault injection: three nodes behave like nodes that share no shard.
    pub(crate) avoids_replicas: bool,
    pub(crate) host: OnceLock<Box<dyn Host>>,
    pub(crate) rpcs: TaskTracker,
    pub(crate) redefined: Arc<Notify>,
    pub(crate) frozen_until: watch::Sender<Instant>,
    /// Limits the rate of catch-up copying: the next copy waits until this time.
    pub(crate) paced_until: Mutex<Instant>,
    pub(crate) started: Instant,
    pub(crate) ready: SetOnce<()>,
    pub(crate) removed: CancellationToken,
    pub(crate) is_stopping: AtomicBool,
    pub(crate) runtime: Mutex<Option<tokio::runtime::Runtime>>,
}

impl Cluster {
    pub fn store(&self) -> &Arc<Store> {
        &self.store
    }

    pub fn node(&self) -> NodeId {
        self.me.id
    }

    pub fn serve(&self, host: impl Host + 'static) {
        let _ = self.host.set(Box::new(host));
    }

    pub(crate) fn handle(&self, shard: ShardId) -> Result<&Arc<ShardHandle>, StoreError> {
        let missing = || StoreError::Unavailable(format!("there is no shard {shard}"));
        let start = || ShardHandle::start(self, shard);
        Ok(self.handles.get(shard.0 as usize).ok_or_else(missing)?.get_or_init(start))
    }

    /// The handles of all shards that the catalog has.
    pub(crate) fn all_handles(&self) -> impl Iterator<Item = &Arc<ShardHandle>> {
        self.layout().into_iter().flat_map(|it| it.shards()).filter_map(|id| self.handle(id).ok())
    }

    pub(crate) fn group(&self, shard: ShardId) -> Result<Arc<Group>, StoreError> {
        self.handle(shard)?.group().ok_or_else(|| StoreError::no_replica(shard))
    }

    /// Those of this node's replicas.
    pub(crate) fn groups(&self) -> Vec<Arc<Group>> {
        self.handles.iter().filter_map(|it| it.get()?.group()).collect()
    }

    pub(crate) fn layout(&self) -> Option<Arc<Layout>> {
        let (applied, mut known) = (self.store.catalog().applied(), self.layout.lock());
        let (index, map) = (applied.index, applied.state.catalog().cluster());
        if std::mem::replace(&mut known.0, index) != index
            && known.1.as_ref().map(|it| &it.map) != map
        {
            known.1 = map.map(|map| Layout { leaders: map.leaders(), map: map.clone() }.into());
        }
        known.1.clone()
    }

    /// Ends once this node is a member that has the catalog.
    pub async fn ready(&self) {
        self.ready.wait().await;
    }

    /// Ends if the cluster has removed this node.
    pub async fn removed(&self) {
        self.removed.cancelled().await;
    }

    /// Waits for a change to the catalog or to a shard's leader. Only one task may wait on this.
    pub async fn redefined(&self) {
        self.redefined.notified().await;
    }

    /// Whether another node has changed a definition since the last call. On the catalog's leader,
    /// that is a former leader, whose change was still under way.
    pub fn take_foreign_change(&self) -> bool {
        self.group(ShardId::CATALOG)
            .is_ok_and(|it| it.observer.has_foreign_change.swap(false, SeqCst))
    }

    /// Why this node can serve nothing now, if so.
    fn outage(&self) -> Option<StoreError> {
        let joining = || {
            StoreError::Cluster("this node is still joining its cluster; retry shortly, and check that the other nodes are running".into())
        };
        (!self.ready.initialized())
            .then(joining)
            .or_else(|| self.handle(ShardId::CATALOG).ok()?.outage())
    }

    /// Why clients should go to another node, if so. A shard that no node can serve is no reason,
    /// since the other shards would then be out of their reach too.
    pub fn unreadiness(&self) -> Option<StoreError> {
        let trouble = |handle: &ShardHandle| {
            let Some(group) = handle.in_use() else { return handle.outage() };
            let stuck = || {
                StoreError::Cluster(format!(
                    "this node is stuck on shard {}; check its disk",
                    group.id
                ))
            };
            group.outage().or_else(|| group.is_stuck().then(stuck)).or_else(|| group.lag())
        };
        let mut troubles = self.all_handles().filter_map(|it| Some((it.id, trouble(it)?)));
        self.outage()
            .or_else(|| troubles.find(|(id, _)| self.is_served_elsewhere(*id)).map(|it| it.1))
    }

    pub fn is_served_elsewhere(&self, shard: ShardId) -> bool {
        !self.net.reporting(shard, |it| it.silence < LEADERLESS_AFTER && !it.is_stuck).is_empty()
    }

    /// The current term, if this node leads `shard` and a majority follows it. It is `None` until
    /// an entry of that term is applied, because decisions before then would rest on stale state.
    pub fn leader_term(&self, shard: ShardId) -> Option<u64> {
        let group = self.handle(shard).ok()?.group()?;
        let applied_term = group.observer.applied_term.load(SeqCst);
        group
            .leader_term()
            .filter(|term| applied_term >= *term && group.silence() < LEADERLESS_AFTER)
    }

    /// During an election, it is the last one.
    pub fn leader(&self, shard: ShardId) -> Option<NodeId> {
        self.handle(shard).ok()?.with_view(|it| it.last_leader)
    }

    /// This node's replica, if it is one to read from: it has a vote, and all that this node knows of.
    pub fn local(&self, shard: ShardId) -> Option<Arc<Shard>> {
        self.handle(shard).ok()?.readable().map(|it| Arc::clone(&it.shard))
    }

    /// How far this node knows the shard's log to be committed. No read of it may show less.
    pub fn known_index(&self, shard: ShardId) -> LogIndex {
        LogIndex(self.handle(shard).map_or(0, |it| it.known_index()))
    }

    /// About how many bytes a second the shard commits.
    pub fn write_rate(&self, shard: ShardId) -> u64 {
        self.handle(shard).map_or(0, |it| it.write_rate())
    }

    /// From its end on, this node's reads of `shard` show all that any node had acknowledged.
    pub async fn catch_up(&self, shard: ShardId) -> Result<(), StoreError> {
        let _ = timeout(
            Duration::from_secs(if self.ready.initialized() { 0 } else { 2 }),
            self.ready(),
        )
        .await;
        match self.ready.initialized() {
            true => self.handle(shard)?.catch_up().await,
            false => self.outage().map_or(Ok(()), Err),
        }
    }

    /// Whether this node is known to have the latest definitions, without asking another.
    pub fn has_read_lease(&self) -> bool {
        self.ready.initialized() && self.group(ShardId::CATALOG).is_ok_and(|it| it.leases.is_held())
    }

    /// As [`Self::catch_up`], as far as `index`. If this node's replica fails to, its reads go to another.
    pub async fn reach(&self, shard: ShardId, index: LogIndex) -> Result<(), StoreError> {
        self.handle(shard)?.reach(index.0).await
    }

    /// As [`Self::reach`], but reads go to another replica at once if this node's is not that far.
    pub fn note_index(&self, shard: ShardId, index: LogIndex) {
        self.handle(shard).iter().for_each(|it| it.note_index(index.0));
    }

    /// Proposes a command that was derived from the catalog at `index`. The shard ignores it if it
    /// has applied one derived from a later catalog, so a deposed leader can't undo newer changes.
    pub fn propose_as_of(&self, shard: ShardId, index: Option<LogIndex>, proposal: Proposal) {
        let Some((entry, done)) = proposal.within_limit().map(Proposal::into_parts) else { return };
        let checked = self.handle(shard).and_then(|handle| {
            let own = handle.in_use();
            let failure =
                own.as_ref().and_then(|it| it.shard.failure()).map(StoreError::Unavailable);
            let lack = || (!entry.body.is_empty()).then(|| self.lack_of_room(handle, own))?;
            failure.or_else(lack).map_or(Ok(handle), Err)
        });
        match checked {
            Ok(handle) => handle.proposer.add(entry, index.map(|it| it.0), done),
            Err(error) => done(Err(error)),
        }
    }

    fn lack_of_room(&self, handle: &ShardHandle, own: Option<Arc<Group>>) -> Option<StoreError> {
        let is_full = |id: &&NodeId| self.net.with_pong(**id, |it| it.is_full) == Some(true);
        let are_most_full = handle
            .with_view(|it| 2 * it.voters.iter().filter(is_full).count() >= it.voters.len().max(1));
        let is_full = || are_most_full || self.store.disk_usage().is_full;
        own.and_then(|it| it.shard.write_failure())
            .or_else(|| is_full().then_some(StoreError::DiskFull))
    }

    /// Calls `ask` with the leader of `shard`, and retries while it fails with [`StoreError::Cluster`].
    pub async fn with_leader<T, F: Future<Output = Result<T, StoreError>>>(
        &self,
        shard: ShardId,
        ask: impl FnMut(NodeId) -> F,
    ) -> Result<T, StoreError> {
        self.handle(shard)?.with_leader(ask).await
    }

    /// As [`Self::with_leader`], for a request that any replica can answer and that is safe to repeat.
    pub async fn with_replica<T, F: Future<Output = Result<T, StoreError>>>(
        &self,
        shard: ShardId,
        ask: impl FnMut(NodeId) -> F,
    ) -> Result<T, StoreError> {
        self.handle(shard)?.with_replica(ask).await
    }

    /// The shard's latest term that this node has heard of.
    pub fn term(&self, shard: ShardId) -> u64 {
        self.handle(shard).map_or(0, |it| it.with_view(|view| view.term))
    }

    /// The other nodes that are up.
    pub fn others(&self) -> Vec<NodeId> {
        self.net
            .peers
            .read()
            .iter()
            .filter(|(_, peer)| peer.presence.lock().if_up().is_some())
            .map(|(id, _)| *id)
            .collect()
    }

    /// Has the [`Host`] of another node carry out an RPC.
    pub async fn send(&self, node: NodeId, rpc: Bytes) -> Result<Bytes, StoreError> {
        self.net.call(node, Channel::Rpcs, Request::Rpc(rpc)).await
    }

    pub async fn change(&self, command: ClusterCommand, by: Author) -> Result<(), StoreError> {
        if matches!(command, ClusterCommand::SetDataShards(_)) {
            self.check_shards_can_start()?;
        }
        self.commit(ShardId::CATALOG, Command::Catalog(CatalogCommand::Cluster(command), by)).await
    }

    pub(crate) async fn commit(&self, shard: ShardId, command: Command) -> Result<(), StoreError> {
        let (done, outcome) = oneshot::channel();
        self.propose_as_of(shard, None, Proposal::new(command, |reply| drop(done.send(reply))));
        outcome.await.unwrap_or(Err(StoreError::Closed)).map(drop)
    }

    pub(crate) fn block_on<T: Send + 'static>(
        &self,
        deadline: Duration,
        work: impl Future<Output = Result<T, StoreError>> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (done, outcome) = mpsc::channel();
        let late = |_| StoreError::Cluster("the other nodes did not answer in time; retry".into());
        self.net.runtime.spawn(async move {
            done.send(timeout(deadline, work).await.map_err(late).flatten()).is_ok()
        });
        tokio::task::block_in_place(|| outcome.recv()).unwrap_or(Err(StoreError::Closed))
    }

    /// Transfers each shard that this node leads to another node, where one is able to lead.
    pub async fn hand_over(&self) {
        self.is_stopping.store(true, Relaxed);
        let groups = self.groups();
        groups.iter().for_each(|group| group.raft.runtime_config().elect(false));
        let _ = timeout(
            Duration::from_secs(2),
            join_all(groups.iter().map(|group| self.step_down(group))),
        )
        .await;
    }

    /// Finishes the RPCs in progress, and shuts down the Raft groups.
    pub async fn stop(&self) {
        self.rpcs.close();
        let _ = timeout(Duration::from_secs(1), self.rpcs.wait()).await;
        self.handles.iter().filter_map(OnceLock::get).for_each(|it| it.proposer.close());
        let groups = self.groups();
        let _ = timeout(
            Duration::from_secs(1),
            join_all(groups.iter().map(|group| group.raft.shutdown())),
        )
        .await;
        if let Some(a) = self.runtime.lock().take() {
            tokio::runtime::Runtime::shutdown_background(a)
        }
        tokio::task::block_in_place(|| groups.iter().for_each(|group| group.log.close()));
    }
}
