//! The handle through which the rest of a node uses the cluster.

use std::{
    sync::{
        Arc, OnceLock, Weak,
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
use mq_store::{
    FileAnswer, FileRequest, Home, Identity, Peers, Proposal, Shard, Store, StoreError,
};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, SetOnce, oneshot, watch},
    time::timeout,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    ClusterOptions,
    group::{Group, LEADERLESS_AFTER},
    net::{Channel, Net, Request},
};

const FILE_DEADLINE: Duration = Duration::from_secs(30);

/// What the cluster needs of the actors.
pub trait Host: Send + Sync {
    /// Runs an RPC that another node sent with [`Cluster::send`]. The future may be dropped at any point.
    fn rpc(&self, rpc: Bytes) -> BoxFuture<'static, Result<Bytes, StoreError>>;
}

pub struct Cluster {
    pub(crate) options: ClusterOptions,
    pub(crate) me: NodeDef,
    pub(crate) home: Home,
    pub(crate) identity: Mutex<Identity>,
    pub(crate) store: Arc<Store>,
    pub(crate) net: Arc<Net>,
    pub(crate) groups: Vec<Arc<Group>>,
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

    pub(crate) fn group(&self, shard: ShardId) -> Result<&Arc<Group>, StoreError> {
        self.groups
            .get(shard.0 as usize)
            .ok_or_else(|| StoreError::Unavailable(format!("there is no shard {shard}")))
    }

    pub(crate) fn map(&self) -> Option<ClusterMap> {
        self.store.catalog().applied().state.catalog().cluster().cloned()
    }

    /// Ends once this node is a member that has the state of every shard.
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

    /// Why this node can serve nothing now, if so.
    fn outage(&self) -> Option<StoreError> {
        let joining = || {
            StoreError::Cluster("this node is still joining its cluster; retry shortly, and check that the other nodes are running".into())
        };
        (!self.ready.initialized()).then(joining).or_else(|| self.groups[0].outage())
    }

    /// Why clients should go to another node, if so. A shard that no node can serve is no reason,
    /// since the other shards would then be out of their reach too.
    pub fn unreadiness(&self) -> Option<StoreError> {
        let trouble = |group: &Arc<Group>| {
            let stuck = || {
                StoreError::Cluster(format!(
                    "this node is stuck on shard {}; check its disk",
                    group.id
                ))
            };
            group.outage().or_else(|| self.is_stuck(group).then(stuck)).or_else(|| group.lag())
        };
        let mut troubles = self.groups.iter().filter_map(|group| Some((group.id, trouble(group)?)));
        self.outage()
            .or_else(|| troubles.find(|(id, _)| self.is_served_elsewhere(*id)).map(|it| it.1))
    }

    pub fn is_served_elsewhere(&self, shard: ShardId) -> bool {
        self.net.peers.read().values().any(|peer| {
            let report = peer
                .presence
                .lock()
                .if_up()
                .and_then(|it| it.shards.get(shard.0 as usize).copied());
            report.is_some_and(|it| it.is_led && !it.is_stuck)
        })
    }

    /// The current term, if this node leads `shard` and a majority follows it. It is `None` until
    /// an entry of that term is applied, because decisions before then would rest on stale state.
    pub fn leader_term(&self, shard: ShardId) -> Option<u64> {
        let group = self.group(shard).ok()?;
        let applied_term = group.observer.applied_term.load(SeqCst);
        group
            .leader_term()
            .filter(|term| applied_term >= *term && group.silence() < LEADERLESS_AFTER)
    }

    /// Ends once this node has applied all that any node had acknowledged in `shard`.
    pub async fn catch_up(&self, shard: ShardId) -> Result<(), StoreError> {
        let _ = timeout(
            Duration::from_secs(if self.ready.initialized() { 0 } else { 2 }),
            self.ready(),
        )
        .await;
        match self.ready.initialized() {
            true => self.group(shard)?.catch_up().await,
            false => self.outage().map_or(Ok(()), Err),
        }
    }

    pub async fn reach(&self, shard: ShardId, index: LogIndex) -> Result<(), StoreError> {
        self.group(shard)?.reach(index.0).await
    }

    /// Proposes a command that was derived from the catalog at `index`. The shard ignores it if it
    /// has applied one derived from a later catalog, so a deposed leader can't undo newer changes.
    pub fn propose_as_of(&self, shard: ShardId, index: Option<LogIndex>, proposal: Proposal) {
        let Some((entry, done)) = proposal.within_limit().map(Proposal::into_parts) else { return };
        let checked = self.group(shard).and_then(|group| {
            let shard = self.store.shard(shard)?;
            let refusal = shard
                .failure()
                .map(StoreError::Unavailable)
                .or_else(|| (!entry.body.is_empty()).then(|| self.lack_of_room(group, shard))?);
            refusal.map_or(Ok(group), Err)
        });
        match checked {
            Ok(group) => group.observer.proposer.add(entry, index.map(|it| it.0), done),
            Err(error) => done(Err(error)),
        }
    }

    fn lack_of_room(&self, group: &Group, shard: &Shard) -> Option<StoreError> {
        let view = group.view.borrow();
        let full = self
            .net
            .peers
            .read()
            .iter()
            .filter(|(id, peer)| {
                view.voters.contains(id)
                    && peer.presence.lock().if_up().is_some_and(|it| it.is_full)
            })
            .count();
        shard
            .write_failure()
            .or((2 * full >= view.voters.len().max(1)).then_some(StoreError::DiskFull))
    }

    /// Calls `ask` with the leader of `shard`, and retries while it fails with [`StoreError::Cluster`].
    pub async fn with_leader<T, F: Future<Output = Result<T, StoreError>>>(
        &self,
        shard: ShardId,
        ask: impl FnMut(NodeId) -> F,
    ) -> Result<T, StoreError> {
        self.group(shard)?.with_leader(ask).await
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
        let (done, outcome) = oneshot::channel();
        let command = Command::Catalog(CatalogCommand::Cluster(command), by);
        self.propose_as_of(
            ShardId::CATALOG,
            None,
            Proposal::new(command, |reply| drop(done.send(reply))),
        );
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
        self.groups.iter().for_each(|group| group.raft.runtime_config().elect(false));
        let _ = timeout(
            Duration::from_secs(2),
            join_all(self.groups.iter().map(|group| self.step_down(group))),
        )
        .await;
    }

    /// Finishes the RPCs in progress, and shuts down the Raft groups.
    pub async fn stop(&self) {
        self.rpcs.close();
        let _ = timeout(Duration::from_secs(1), self.rpcs.wait()).await;
        self.groups.iter().for_each(|group| group.observer.proposer.close());
        let _ = timeout(
            Duration::from_secs(1),
            join_all(self.groups.iter().map(|group| group.raft.shutdown())),
        )
        .await;
        if let Some(a) = self.runtime.lock().take() {
            tokio::runtime::Runtime::shutdown_background(a)
        }
        tokio::task::block_in_place(|| self.groups.iter().for_each(|group| group.log.close()));
    }
}

/// Gives a shard of the store access to its Raft group and to the other replicas.
pub(crate) struct ShardPeers(pub Weak<Cluster>, pub Arc<Group>);

impl ShardPeers {
    fn cluster(&self) -> Result<Arc<Cluster>, StoreError> {
        self.0.upgrade().filter(|it| !it.rpcs.is_closed()).ok_or(StoreError::Closed)
    }
}

impl Peers for ShardPeers {
    fn propose(&self, proposal: Proposal) {
        match self.cluster() {
            Ok(cluster) => cluster.propose_as_of(self.1.id, None, proposal),
            Err(error) => proposal.into_parts().1(Err(error)),
        }
    }

    fn voters(&self) -> Vec<NodeId> {
        let (view, up) = (
            self.1.view.borrow().clone(),
            self.cluster().map(|it| it.others()).unwrap_or_default(),
        );
        let mut voters = Vec::from_iter(view.voters.into_iter().filter(|id| *id != self.1.me()));
        voters.sort_by_key(|id| (!up.contains(id), view.leader != Some(*id)));
        voters
    }

    fn ask(
        &self,
        node: NodeId,
        applied: LogIndex,
        request: FileRequest,
    ) -> Result<FileAnswer, StoreError> {
        let (cluster, request) = (self.cluster()?, Request::File(self.1.id, applied, request));
        let net = Arc::clone(&cluster.net);
        cluster
            .block_on(FILE_DEADLINE, async move { net.call(node, Channel::Files, request).await })
    }

    fn nodes(&self) -> Vec<NodeId> {
        self.cluster().map(|it| it.others()).unwrap_or_default()
    }

    fn pace(&self, bytes: u64) -> Result<(), StoreError> {
        let cluster = self.cluster()?;
        let mut until = cluster.paced_until.lock();
        *until = Instant::now().max(*until)
            + Duration::from_secs_f64(bytes as f64 / cluster.options.catch_up_rate.max(1) as f64);
        let rest = until.saturating_duration_since(Instant::now());
        drop(until);
        std::thread::sleep(rest);
        Ok(())
    }

    fn leader_term(&self) -> Result<u64, StoreError> {
        self.cluster()?.leader_term(self.1.id).ok_or_else(|| self.1.not_leading())
    }
}
