//! This node's way to a shard, whether or not it has a replica: writing to it, and catching up with it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use futures_util::{FutureExt, future::join_all};
use mq_model::{NodeId, ShardId};
use mq_store::StoreError;
use parking_lot::{Mutex, RwLock};
use tokio::{
    sync::{Notify, oneshot, watch},
    time::{sleep, timeout},
};

use crate::{
    Cluster,
    group::{CATCH_UP_DEADLINE, Group, LOOK_AGAIN, RETRY_PAUSE, View, not_leading, outage},
    net::{Channel, Link, Net, Request, ShardReport},
    proposer::Proposer,
    raft::Proposed,
    replies::Forwarded,
    route::Route,
};

type Waiter = oneshot::Sender<Result<u64, StoreError>>;

pub struct ShardHandle {
    pub id: ShardId,
    pub proposer: Arc<Proposer>,
    group: RwLock<Option<Arc<Group>>>,
    route: Mutex<Route>,
    /// The highest committed index that other nodes have told this one of.
    seen: AtomicU64,
    /// Notified when `route` has led nowhere.
    doubt: Notify,
    /// Callers waiting for a read index. One request to the leader answers them all.
    readers: (Mutex<Vec<Waiter>>, Notify),
    avoids_replica: bool,
    net: Arc<Net>,
}

impl ShardHandle {
    pub fn start(cluster: &Cluster, id: ShardId) -> Arc<Self> {
        let (group, seen, doubt, readers) = Default::default();
        let handle = Arc::new(Self {
            id,
            proposer: Proposer::new(cluster.node(), cluster.identity.lock().starts).into(),
            group,
            route: Route::new().into(),
            seen,
            doubt,
            readers,
            avoids_replica: cluster.avoids_replicas,
            net: Arc::clone(&cluster.net),
        });
        let runtime = &cluster.net.runtime;
        runtime.spawn(Arc::clone(&handle).send_proposals(cluster.frozen_until.subscribe()));
        runtime.spawn(Arc::clone(&handle).serve_readers());
        runtime.spawn(Arc::clone(&handle).look_for_leader());
        handle
    }

    fn me(&self) -> NodeId {
        self.net.hello.from
    }

    pub fn group(&self) -> Option<Arc<Group>> {
        self.group.read().clone()
    }

    pub fn set_group(&self, group: Option<Arc<Group>>) {
        *self.group.write() = group;
        self.proposer.start_again(None);
    }

    /// This node's replica, unless that is still joining or has been replaced.
    pub fn in_use(&self) -> Option<Arc<Group>> {
        let group = self.group()?;
        // A leader that was cut off until all its followers had been replaced hears of it only by pings.
        let leads = group.leader_term().is_some_and(|term| term >= self.route.lock().view.term);
        if self.id == ShardId::CATALOG || leads {
            return Some(group);
        }
        let (me, applied) = (self.me(), group.applied());
        let has_vote = group.view.borrow().voters.contains(&me) && applied > 0 && group.may_vote();
        // A node that was away when it lost its vote never gets that entry.
        let is_replaced = {
            let route = self.route.lock();
            route.applied > applied && !route.view.voters.contains(&me)
        };
        (has_vote && !is_replaced && !self.avoids_replica).then_some(group)
    }

    pub fn readable(&self) -> Option<Arc<Group>> {
        self.in_use()
            .filter(|it| self.id == ShardId::CATALOG || it.applied() >= self.seen.load(SeqCst))
    }

    pub fn known_index(&self) -> u64 {
        self.seen.load(SeqCst).max(self.group().map_or(0, |it| it.applied()))
    }

    pub fn note_index(&self, index: u64) {
        if self.id != ShardId::CATALOG {
            self.seen.fetch_max(index, SeqCst);
        }
    }

    pub fn with_view<T>(&self, look: impl FnOnce(&View) -> T) -> T {
        match self.in_use() {
            Some(group) => look(&group.view.borrow()),
            None => look(&self.route.lock().view),
        }
    }

    /// The leader is the first.
    pub fn voters(&self) -> Vec<NodeId> {
        self.with_view(|view| {
            let others = view.voters.iter().filter(|it| view.leader != Some(**it));
            view.leader.iter().chain(others).copied().collect()
        })
    }

    pub fn elections(&self) -> u64 {
        let own = self.group().map_or(0, |it| it.view.borrow().elections);
        own.max(self.route.lock().view.elections)
    }

    pub fn write_rate(&self) -> u64 {
        self.in_use().map_or_else(|| self.route.lock().write_rate, |it| it.write_rate())
    }

    /// How long it is since this node knew of a leader with a majority.
    pub fn silence(&self) -> Duration {
        if let Some(group) = self.in_use() {
            return group.silence();
        }
        // If this node has just led the shard, no other has told it of a leader yet.
        let own = self.group().map_or(Duration::MAX, |it| it.silence());
        own.min(self.route.lock().silence())
    }

    pub fn outage(&self) -> Option<StoreError> {
        outage(self.id, self.silence())
    }

    pub fn learn(&self, from: NodeId, report: &ShardReport) {
        let has_new_leader = self.route.lock().learn(from, report);
        if has_new_leader && self.in_use().is_none() {
            self.proposer.start_again(None);
        }
    }

    /// The next pings would tell of a new leader too, but a request is waiting.
    async fn look_for_leader(self: Arc<Self>) {
        let ask = async |node| {
            let asked = self.net.call(node, Channel::Control, Request::Report(self.id));
            if let Ok(Ok(report)) = timeout(LOOK_AGAIN, asked).await {
                self.learn(node, &report);
            }
        };
        loop {
            self.doubt.notified().await;
            if self.in_use().is_none() {
                join_all(self.voters().into_iter().map(&ask)).await;
            }
            sleep(2 * RETRY_PAUSE).await;
        }
    }

    /// Waits a moment before another try, unless there is an outage.
    async fn pause(&self) -> Result<(), StoreError> {
        self.outage().map_or(Ok(()), Err)?;
        self.doubt.notify_one();
        match self.in_use() {
            Some(group) => drop(timeout(RETRY_PAUSE, group.view.subscribe().changed()).await),
            None => sleep(RETRY_PAUSE).await,
        }
        Ok(())
    }

    /// Calls `ask` with the leader until that has taken the request, or there is an outage.
    pub async fn with_leader<T, F: Future<Output = Result<T, StoreError>>>(
        &self,
        mut ask: impl FnMut(NodeId) -> F,
    ) -> Result<T, StoreError> {
        let started = Instant::now();
        loop {
            if let Some(leader) = self.with_view(|it| it.leader) {
                match ask(leader).await {
                    Err(StoreError::Cluster(_) | StoreError::Closed)
                        if started.elapsed() < CATCH_UP_DEADLINE => {}
                    outcome => return outcome,
                }
            }
            self.pause().await?;
        }
    }

    /// Calls `ask` with one replica after another until one answers. That takes no leader.
    pub async fn with_replica<T, F: Future<Output = Result<T, StoreError>>>(
        &self,
        mut ask: impl FnMut(NodeId) -> F,
    ) -> Result<T, StoreError> {
        let started = Instant::now();
        while started.elapsed() < CATCH_UP_DEADLINE {
            for node in
                self.voters().into_iter().filter(|it| *it == self.me() || self.net.is_up(*it))
            {
                match ask(node).await {
                    Err(
                        StoreError::Cluster(_) | StoreError::Closed | StoreError::OutcomeUnknown(_),
                    ) => {}
                    outcome => return outcome,
                }
            }
            self.pause().await?;
        }
        Err(StoreError::Cluster(format!(
            "no replica of shard {} answers; see `mq cli cluster status`",
            self.id
        )))
    }

    async fn serve_readers(self: Arc<Self>) {
        let ask = async |leader| {
            let answer = match self.group().filter(|_| leader == self.me()) {
                Some(group) => Some(group.read_index().await),
                None => {
                    let asked =
                        self.net.call(leader, Channel::Control, Request::ReadIndex(self.id));
                    timeout(10 * LOOK_AGAIN, asked).await.ok()
                }
            };
            answer.and_then(Result::ok).ok_or_else(|| not_leading(self.id))
        };
        loop {
            self.readers.1.notified().await;
            let waiters = std::mem::take(&mut *self.readers.0.lock());
            if !waiters.is_empty() {
                let index = self.with_leader(&ask).await;
                waiters.into_iter().for_each(|waiter| drop(waiter.send(index.clone())));
            }
        }
    }

    /// The log index that covers all that had been acknowledged when it was called.
    pub async fn read_index(&self) -> Result<u64, StoreError> {
        self.outage().map_or(Ok(()), Err)?;
        if let Some(group) = self.group().filter(|it| it.leader_term().is_some())
            && let Ok(index) = group.read_index().await
        {
            return Ok(index);
        }
        let (waiter, index) = oneshot::channel();
        self.readers.0.lock().push(waiter);
        self.readers.1.notify_one();
        index.await.unwrap_or(Err(StoreError::Closed))
    }

    pub async fn catch_up(&self) -> Result<(), StoreError> {
        self.reach(self.read_index().await?).await
    }

    pub async fn reach(&self, index: u64) -> Result<(), StoreError> {
        let reached = match self.in_use() {
            Some(group) => group.reach(index).await,
            None => Ok(()),
        };
        self.note_index(index);
        // The replica may have lost its vote meanwhile, and is then not read any more.
        reached.or_else(|error| self.in_use().map_or(Ok(()), |_| Err(error)))
    }

    /// Sends this node's proposals, but none before `frozen_until`.
    async fn send_proposals(self: Arc<Self>, mut frozen_until: watch::Receiver<Instant>) {
        let proposer = &self.proposer;
        loop {
            let patience = if proposer.is_idle() { Duration::MAX } else { LOOK_AGAIN };
            let _ = timeout(patience, proposer.has_work.notified()).await;
            if proposer.is_idle() {
                continue;
            }
            proposer.expire(self.outage());
            let frozen = frozen_until.borrow_and_update().saturating_duration_since(Instant::now());
            if !frozen.is_zero() {
                let _ = timeout(frozen, frozen_until.changed()).await;
                proposer.has_work.notify_one();
                continue;
            }

            let (own, leader) = (self.in_use(), self.with_view(|it| it.leader));
            let link = match leader {
                Some(leader) if leader == self.me() && own.is_some() => None,
                Some(leader)
                    if let Ok(Ok(link)) =
                        timeout(5 * LOOK_AGAIN, self.net.link(leader, Channel::Log, false))
                            .await =>
                {
                    Some(link)
                }
                _ => {
                    self.doubt.notify_one();
                    continue;
                }
            };
            let Some((batch, round)) = proposer.take_unsent(own.is_none()) else { continue };
            let committed = match (link, own) {
                (Some(link), Some(_)) => link.call(&Request::Propose(self.id, batch)).boxed(),
                (Some(link), None) => Arc::clone(&self).forward(&link, batch).boxed(),
                (None, Some(group)) => group.append(batch).await,
                (None, None) => continue,
            };
            let handle = Arc::clone(&self);
            tokio::spawn(async move {
                if committed.await.is_err() {
                    handle.doubt.notify_one();
                    sleep(RETRY_PAUSE).await;
                    handle.proposer.start_again(Some(round));
                }
            });
            proposer.has_work.notify_one();
        }
    }

    /// Sends proposals at once, and completes them with the leader's replies.
    fn forward(
        self: Arc<Self>,
        link: &Link,
        batch: Vec<Proposed>,
    ) -> impl Future<Output = Result<(), StoreError>> + use<> {
        let (count, answer) = (batch.len(), link.call(&Request::Forward(self.id, batch)));
        async move {
            let Forwarded { index, replies } = answer.await?;
            let is_whole = replies.len() == count;
            self.note_index(index);
            for (sequence, reply) in replies {
                self.proposer.complete_one(sequence, reply.map(|it| it.map_err(Into::into)));
            }
            // The rest came after one that was lost.
            is_whole.then_some(()).ok_or_else(|| not_leading(self.id))
        }
    }
}
