//! This node's replica in one shard's Raft group.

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
use mq_store::{RaftLog, Shard, StoreError, clock};
use openraft::{
    LinearizerOption, RaftMetrics, async_runtime::WatchReceiver, impls::ProgressResponder,
    vote::leader_id_std::CommittedLeaderId,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, time::timeout};
use tokio_util::sync::CancellationToken;

use crate::{
    Cluster,
    leases::Leases,
    net::{Net, ShardReport},
    raft::{self, Log, Machine, Network, Observer, Place, Proposed, Raft, Types},
    replies::Forwarded,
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
pub const LOOK_AGAIN: Duration = Duration::from_millis(100);
const SUSPECT_FOR: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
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

/// Says whether the last entry of a batch was committed.
pub type Committed = BoxFuture<'static, Result<(), StoreError>>;

pub fn not_leading(shard: ShardId) -> StoreError {
    StoreError::Cluster(format!("shard {shard} is changing its leader; retry"))
}

pub fn outage(shard: ShardId, silence: Duration) -> Option<StoreError> {
    (silence > OUTAGE_AFTER).then(|| {
        StoreError::Cluster(format!(
            "shard {shard} has no leader that this node can reach, as when most of its replicas are down or cut off; see `mq cli cluster status`"
        ))
    })
}

pub struct Group {
    pub id: ShardId,
    pub shard: Arc<Shard>,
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
    pub net: Arc<Net>,
    /// Only the catalog uses them.
    pub leases: Leases,
    contact: Mutex<Instant>,
    /// Bytes a second, over the last few seconds.
    pub write_rate: AtomicU64,
    /// If this node has had a replica of the shard before and dropped it, an entry that was committed then.
    /// It has forgotten its log and its vote, so it must not help a leader or a candidate from before that.
    pub floor: Option<Place>,
    /// A leader's lease from before it was opened may run until this, so it must not vote yet.
    pub quiet_until: Instant,
    pub closed: CancellationToken,
}

impl Group {
    pub async fn start(
        cluster: &Cluster,
        shard: Arc<Shard>,
        log: RaftLog,
    ) -> io::Result<Arc<Self>> {
        let (id, me, net, log) = (shard.id(), cluster.node(), &cluster.net, Arc::new(log));
        let observer = Arc::new(Observer {
            proposer: Arc::clone(&cluster.handle(id).map_err(io::Error::other)?.proposer),
            redefined: Arc::clone(&cluster.redefined),
            ..Observer::default()
        });
        let quiet_until = Instant::now() + log.vote().map_or(Duration::ZERO, |_| raft::LEASE);
        let machine = Machine::new(Arc::clone(&shard), me, &observer)?;
        let storage = Log { files: Arc::clone(&log), purged: machine.last_applied() };
        let raft =
            Raft::new(me.0, Arc::new(raft::config()), Network::new(net, id), storage, machine);
        let raft = raft.await.map_err(io::Error::other)?;

        let (view, incoming, heard_at, is_stalled, troubled_at, missed, write_rate, closed) =
            Default::default();
        let (leases, batches) = Leases::new();
        let group = Arc::new(Self {
            id,
            shard,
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
            leases,
            contact: Instant::now().into(),
            write_rate,
            floor: cluster.identity.lock().dropped_at.get(&id).copied(),
            quiet_until,
            closed,
        });
        tokio::spawn(Arc::clone(&group).follow_leaders());
        if id == ShardId::CATALOG {
            tokio::spawn(Arc::clone(&group).tend_leases(batches));
        }
        Ok(group)
    }

    /// Whether it has all that it had before any earlier replica was dropped.
    pub fn may_vote(&self) -> bool {
        self.floor.is_none_or(|(_, index)| self.applied() >= index)
    }

    pub fn write_rate(&self) -> u64 {
        self.write_rate.load(Relaxed)
    }

    /// Whether this node has been unable to write the shard's log, or to apply it, for a while.
    pub fn is_stuck(&self) -> bool {
        let writing = *self.shard.stats().writing_since.lock();
        self.is_stuck_applying() || writing.is_some_and(|since| since.elapsed() >= STALLED_AFTER)
    }

    pub fn report(&self) -> ShardReport {
        ShardReport {
            id: self.id,
            share: self.shard.share(),
            applied: self.applied(),
            silence: self.silence(),
            write_rate: self.write_rate(),
            is_stuck: self.is_stuck(),
            is_stalled: self.is_stalled.load(Relaxed),
            is_suspect: self.troubled_at.lock().is_some_and(|at| at.elapsed() < SUSPECT_FOR),
            view: self.view.borrow().clone(),
        }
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
        outage(self.id, self.silence())
    }

    /// On the leader: the log index that covers every acknowledged write.
    pub async fn read_index(&self) -> Result<u64, StoreError> {
        let found = self
            .raft
            .get_read_linearizer(
                LinearizerOption::new(None, true).with_wait_timeout(5 * LOOK_AGAIN),
            )
            .await;
        found.map(|it| it.read_log_id().index()).map_err(|_| not_leading(self.id))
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

    fn is_stuck_applying(&self) -> bool {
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

    /// On the leader: appends the batch to the log, before any later one. The returned future says
    /// whether its last entry was committed.
    pub async fn append(&self, batch: Vec<Proposed>) -> Committed {
        match self.id {
            ShardId::CATALOG => self.leases.append(batch),
            _ => self.write(batch, None).await,
        }
    }

    /// With a `term`, it appends nothing in any other.
    pub async fn write(&self, mut batch: Vec<Proposed>, term: Option<u64>) -> Committed {
        let ((responder, outcome), time, last) =
            (ProgressResponder::complete_only(), clock::now(), batch.pop());
        let write = |proposed| {
            let request = self.raft.write(Proposed { time, ..proposed });
            match term {
                Some(term) => request.with_leader(CommittedLeaderId::new(term)),
                None => request,
            }
        };
        for proposed in batch {
            let _ = write(proposed).await;
        }
        if let Some(proposed) = last {
            let _ = write(proposed).responder(responder).await;
        }
        let error = not_leading(self.id);
        outcome.map(|outcome| outcome.ok().and_then(Result::ok).map(drop).ok_or(error)).boxed()
    }

    /// As [`Self::append`], for a node that has no replica to get the replies from.
    pub async fn append_for_other(
        &self,
        origin: NodeId,
        batch: Vec<Proposed>,
    ) -> impl Future<Output = Result<Forwarded, StoreError>> + use<> {
        let sequences = Vec::from_iter(batch.iter().map(|it| it.sequence));
        let (committed, observer) = (self.append(batch).await, Arc::clone(&self.observer));
        async move {
            committed.await?;
            let replies = observer.replies.lock().find(origin.0, &sequences);
            Ok(Forwarded { replies, index: *observer.applied.borrow() })
        }
    }
}
