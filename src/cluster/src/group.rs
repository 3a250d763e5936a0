//! This node's part in one shard's Raft group: who leads it, writing to it, and catching up with it.

use std::{
    collections::BTreeSet,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures_util::{FutureExt, future::BoxFuture};
use mq_model::{NodeId, ShardId};
use mq_store::{Identity, RaftLog, Store, StoreError, clock};
use openraft::{
    LinearizerOption, RaftMetrics, async_runtime::WatchReceiver, impls::ProgressResponder,
};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot, watch},
    time::timeout,
};

use crate::{
    net::{Channel, Net, Request},
    proposer::Proposer,
    raft::{self, Log, Machine, Network, Observer, Proposed, Raft, Types},
};

/// A shard counts as leaderless once its leader has been silent for this long.
pub const LEADERLESS_AFTER: Duration = Duration::from_millis(1500);
/// After this long without a leader, requests fail at once. It is longer than an election takes.
const OUTAGE_AFTER: Duration = Duration::from_millis(3500);
/// How long a request waits on a node that has a leader but is far behind it.
pub const CATCH_UP_DEADLINE: Duration = Duration::from_secs(10);
/// A shard that makes no progress for this long is unhealthy. A busy disk can take a few seconds.
pub const STALLED_AFTER: Duration = Duration::from_secs(5);
pub const RETRY_PAUSE: Duration = Duration::from_millis(20);
const LOOK_AGAIN: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct View {
    pub leader: Option<NodeId>,
    /// As `leader`, but it stays during an election.
    pub last_leader: Option<NodeId>,
    pub term: u64,
    /// During a membership change, both the old voters and the new.
    pub voters: BTreeSet<NodeId>,
    /// How many leaders this node has seen take over since it started.
    pub elections: u64,
}

type Waiter = oneshot::Sender<Result<u64, StoreError>>;

pub struct Group {
    pub id: ShardId,
    pub raft: Raft,
    pub log: Arc<RaftLog>,
    pub observer: Arc<Observer>,
    pub view: watch::Sender<View>,
    /// The snapshot that is being received, with the number of its transfer.
    pub incoming: Arc<tokio::sync::Mutex<(u64, Vec<u8>)>>,
    /// When a leader last sent this node anything.
    pub heard_at: Mutex<Option<Instant>>,
    /// This node leads it, and has committed nothing for a while although it has work.
    pub is_stalled: AtomicBool,
    /// When it was last stalled or stuck here.
    pub troubled_at: Mutex<Option<Instant>>,
    /// The highest index that a request has waited for in vain.
    missed: AtomicU64,
    net: Arc<Net>,
    contact: Mutex<Instant>,
    /// Callers waiting for a read index. One request to the leader answers them all.
    readers: (Mutex<Vec<Waiter>>, Notify),
}

impl Group {
    pub async fn start(
        id: ShardId,
        (store, log): (&Arc<Store>, RaftLog),
        identity: &Identity,
        net: &Arc<Net>,
        redefined: &Arc<Notify>,
    ) -> io::Result<Arc<Self>> {
        let proposer = Proposer::new(identity.node, identity.starts);
        let (observer, log) = (
            Arc::new(Observer {
                proposer,
                redefined: Arc::clone(redefined),
                ..Observer::default()
            }),
            Arc::new(log),
        );
        let machine = Machine::new(store, id, identity.node, &observer)?;
        let storage = Log { files: Arc::clone(&log), purged: machine.last_applied() };
        let raft = Raft::new(
            identity.node.0,
            Arc::new(raft::config()),
            Network::new(net, id),
            storage,
            machine,
        )
        .await
        .map_err(io::Error::other)?;
        let (view, incoming, readers, heard_at, is_stalled, troubled_at, missed) =
            Default::default();
        let group = Arc::new(Self {
            id,
            raft,
            log,
            observer,
            view,
            incoming,
            heard_at,
            is_stalled,
            troubled_at,
            missed,
            net: Arc::clone(net),
            contact: Instant::now().into(),
            readers,
        });
        tokio::spawn(Arc::clone(&group).follow_leaders());
        tokio::spawn(Arc::clone(&group).serve_readers());
        Ok(group)
    }

    pub fn me(&self) -> NodeId {
        self.net.hello.from
    }

    pub fn metrics<T>(&self, look: impl FnOnce(&RaftMetrics<Types>) -> T) -> T {
        look(&self.raft.metrics().borrow_watched())
    }

    pub fn applied(&self) -> u64 {
        *self.observer.applied.borrow()
    }

    /// The term, while this node leads.
    pub fn leader_term(&self) -> Option<u64> {
        let view = self.view.borrow();
        (view.leader == Some(self.me())).then_some(view.term)
    }

    fn leads_alone(&self) -> bool {
        let view = self.view.borrow();
        view.leader == Some(self.me()) && view.voters.iter().eq([&self.me()])
    }

    async fn follow_leaders(self: Arc<Self>) {
        let (mut changes, mut elected_in) = (self.raft.server_metrics(), None);
        loop {
            let now = changes.borrow_watched().clone();
            let voters = now
                .membership_config
                .voter_ids()
                .chain(now.committed_membership_config.voter_ids())
                .map(NodeId)
                .collect();
            let (leader, term, mut elections) = (
                now.current_leader.map(NodeId),
                now.vote.leader_id.term,
                self.view.borrow().elections,
            );
            if let Some(leader) = leader
                && elected_in.replace(term).is_some_and(|before| before != term)
            {
                elections += 1;
                let leader = if leader == self.me() {
                    "this node".to_owned()
                } else {
                    self.net.presence(leader).address
                };
                tracing::info!(shard = %self.id, term, leader, "a shard has a new leader");
            }
            let last_leader = leader.or(self.view.borrow().last_leader);
            let old = self.view.send_replace(View { leader, last_leader, term, voters, elections });
            if (old.leader, old.term) != (leader, term) {
                self.observer.proposer.start_again(None);
                self.observer.redefined.notify_one();
            }
            if changes.changed().await.is_err() {
                return self.view.send_modify(|view| view.leader = None);
            }
        }
    }

    /// How long it is since this node knew of a leader with a majority.
    pub fn silence(&self) -> Duration {
        let (leader, acked) =
            self.metrics(|it| (it.current_leader.map(NodeId), it.last_quorum_acked));
        let heard = *self.heard_at.lock();
        let latest = match leader {
            // A sole voter is its own majority, and gets no acknowledgements.
            Some(_) if self.leads_alone() => Some(Instant::now()),
            Some(leader) if leader == self.me() => {
                acked.and_then(|at| Instant::now().checked_sub(openraft::Instant::elapsed(&*at)))
            }
            // The leader must also answer our pings, since a one-way link can't carry our requests.
            Some(leader) => heard.min(self.net.answered_at(leader)),
            None => None,
        };
        let mut contact = self.contact.lock();
        *contact = latest.map_or(*contact, |at| at.max(*contact));
        contact.elapsed()
    }

    pub fn outage(&self) -> Option<StoreError> {
        (self.silence() > OUTAGE_AFTER).then(|| {
            StoreError::Cluster(format!(
                "shard {} has no leader that this node can reach, as when most of its replicas are down or cut off; see `mq cli cluster status`",
                self.id
            ))
        })
    }

    /// Calls `ask` with the leader until that has taken the request, or there is an outage.
    pub async fn with_leader<T, F: Future<Output = Result<T, StoreError>>>(
        &self,
        mut ask: impl FnMut(NodeId) -> F,
    ) -> Result<T, StoreError> {
        let (mut view, started) = (self.view.subscribe(), Instant::now());
        loop {
            let leader = view.borrow_and_update().leader;
            if let Some(leader) = leader {
                match ask(leader).await {
                    Err(StoreError::Cluster(_) | StoreError::Closed)
                        if started.elapsed() < CATCH_UP_DEADLINE => {}
                    outcome => return outcome,
                }
            }
            self.outage().map_or(Ok(()), Err)?;
            let _ = timeout(RETRY_PAUSE, view.changed()).await;
        }
    }

    /// On the leader: the log index that covers every acknowledged write.
    pub async fn read_index(&self) -> Result<u64, StoreError> {
        let found = self
            .raft
            .get_read_linearizer(
                LinearizerOption::new(None, true).with_wait_timeout(5 * LOOK_AGAIN),
            )
            .await;
        found.map(|it| it.read_log_id().index()).map_err(|_| self.not_leading())
    }

    pub fn not_leading(&self) -> StoreError {
        StoreError::Cluster(format!("shard {} is changing its leader; retry", self.id))
    }

    async fn serve_readers(self: Arc<Self>) {
        let ask = async |leader| match leader == self.me() {
            true => self.read_index().await,
            false => {
                let answer = timeout(
                    10 * LOOK_AGAIN,
                    self.net.call(leader, Channel::Control, Request::ReadIndex(self.id)),
                )
                .await;
                answer.ok().and_then(Result::ok).ok_or_else(|| self.not_leading())
            }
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

    /// Ends once this node has applied all that had been acknowledged when it was called.
    pub async fn catch_up(&self) -> Result<(), StoreError> {
        self.outage().map_or(Ok(()), Err)?;
        if self.leader_term().is_some()
            && let Ok(index) = self.read_index().await
        {
            return self.reach(index).await;
        }
        let (waiter, index) = oneshot::channel();
        self.readers.0.lock().push(waiter);
        self.readers.1.notify_one();
        self.reach(index.await.unwrap_or(Err(StoreError::Closed))?).await
    }

    pub async fn reach(&self, index: u64) -> Result<(), StoreError> {
        let (mut applied, started) = (self.observer.applied.subscribe(), Instant::now());
        while timeout(LOOK_AGAIN, applied.wait_for(|applied| *applied >= index)).await.is_err() {
            self.outage().map_or(Ok(()), Err)?;
            if started.elapsed() > CATCH_UP_DEADLINE || self.is_stuck_applying() {
                self.missed.fetch_max(index, Relaxed);
                self.lag().map_or(Ok(()), Err)?;
            }
        }
        Ok(())
    }

    pub fn is_stuck_applying(&self) -> bool {
        self.observer.applying_since.lock().is_some_and(|since| since.elapsed() >= STALLED_AFTER)
    }

    /// Set while this node is so far behind that requests fail.
    pub fn lag(&self) -> Option<StoreError> {
        (self.applied() < self.missed.load(Relaxed)).then(|| {
            StoreError::Cluster(format!(
                "this node is still catching up with shard {}; retry, or ask another",
                self.id
            ))
        })
    }

    /// On the leader: appends the batch to the log now. The returned future says whether its last
    /// entry was committed.
    pub async fn append(
        &self,
        mut batch: Vec<Proposed>,
    ) -> BoxFuture<'static, Result<(), StoreError>> {
        let ((responder, outcome), time, last) =
            (ProgressResponder::complete_only(), clock::now(), batch.pop());
        for proposed in batch {
            let _ = self.raft.write(Proposed { time, ..proposed }).await;
        }
        if let Some(proposed) = last {
            let _ = self.raft.write(Proposed { time, ..proposed }).responder(responder).await;
        }
        let error = self.not_leading();
        outcome.map(|outcome| outcome.ok().and_then(Result::ok).map(drop).ok_or(error)).boxed()
    }

    /// Sends this node's proposals, but none before `frozen_until`.
    pub async fn send_proposals(self: Arc<Self>, mut frozen_until: watch::Receiver<Instant>) {
        let proposer = &self.observer.proposer;
        loop {
            let _ = timeout(
                if proposer.is_idle() { Duration::MAX } else { LOOK_AGAIN },
                proposer.has_work.notified(),
            )
            .await;
            proposer.expire(self.outage());
            let (leader, frozen) = (
                self.view.borrow().leader,
                frozen_until.borrow_and_update().saturating_duration_since(Instant::now()),
            );
            if !frozen.is_zero() {
                let _ = timeout(frozen, frozen_until.changed()).await;
                proposer.has_work.notify_one();
                continue;
            }
            let link = match leader {
                Some(leader) if leader == self.me() => None,
                Some(leader)
                    if let Ok(Ok(link)) =
                        timeout(5 * LOOK_AGAIN, self.net.link(leader, Channel::Log, false))
                            .await =>
                {
                    Some(link)
                }
                _ => continue,
            };
            let Some((batch, round)) = proposer.take_unsent() else { continue };
            let committed = match link {
                None => self.append(batch).await,
                Some(link) => link.call(&Request::Propose(self.id, batch)).boxed(),
            };
            let observer = Arc::clone(&self.observer);
            tokio::spawn(async move {
                if committed.await.is_err() {
                    tokio::time::sleep(RETRY_PAUSE).await;
                    observer.proposer.start_again(Some(round));
                }
            });
            proposer.has_work.notify_one();
        }
    }
}
