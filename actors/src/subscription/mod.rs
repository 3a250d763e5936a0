//! A subscription's actor. It serves all partitions of its stream, and is alone in leasing from them.
//!
//! Workers that ask for records wait here. Each *dispatch* serves all of them with one search and
//! one commit a partition, which the acks that came with the requests share. Other settling needs
//! no search, so it goes straight to the shard. Those for whom there is nothing go on [`standby`].

mod ahead;
mod assignments;
pub(crate) mod bury;
pub(crate) mod census;
mod deal;
mod delays;
pub(crate) mod length;
pub(crate) mod remote;
mod search;
mod selective;
mod standby;
mod turns;
mod upkeep;
mod view;

use std::{
    collections::{BTreeSet, HashMap, HashSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use futures_util::future::{join_all, try_join_all};
use mq_model::{
    AuditEntry, Command, Offset, ShardId, ShardState, StreamDef, StreamId, SubscriptionDef,
    SubscriptionId,
    amqp::{self, QueueDef},
    limits,
    queue::{Queue, QueueCommand, QueueKey, Slot, Verdict},
};
use mq_store::{StoredRecord, clock};
use serde::{Deserialize, Serialize};
use tokio::{sync::oneshot, time::Instant};

pub use self::census::Census;
pub(crate) use self::census::census;
use self::{
    ahead::{Ahead, Cursors},
    delays::Windows,
    remote::Remote,
    search::Findings,
    standby::Standby,
};
use crate::{
    BrokerError, Watch,
    core::{Answer, Core, Settled},
    memory::Reservation,
    supervision::{Address, Alarm, Behavior, Permit},
    throttle::THROTTLE_NAP,
};

/// A consumer that holds nothing is listed for this long after it last asked.
const CONSUMER_MEMORY: Duration = Duration::from_secs(60);
/// Deadlines are on the wall clock, which may be stepped while an alarm waits.
const LONGEST_NAP_MS: u64 = 1000;

/// A waiter that has hung up keeps its place in the mailbox for at most this long.
const LONGEST_SWEEP: Duration = Duration::from_secs(5);

/// A subscription and its stream, as the catalog has them at one moment.
#[derive(Clone, Debug)]
pub struct Subscription {
    pub stream: Arc<StreamDef>,
    pub def: Arc<SubscriptionDef>,
}

impl Subscription {
    /// With the partitions that its stream has now.
    pub fn refreshed(&self, broker: &crate::Broker) -> Self {
        broker.core().subscription(self.ids()).unwrap_or_else(|_| self.clone())
    }

    /// If this is the subscription of an AMQP queue.
    pub fn queue_def(&self) -> Option<&QueueDef> {
        self.stream.queue.as_deref().filter(|_| self.def.name.as_str() == amqp::SUBSCRIPTION)
    }

    /// Whether its dead records go to an exchange.
    pub(crate) fn forwards(&self) -> bool {
        self.queue_def().is_some_and(|it| it.settings.dead_letter_exchange.is_some())
    }

    pub(crate) fn ids(&self) -> (StreamId, SubscriptionId) {
        (self.stream.id, self.def.id)
    }

    /// Its queue in each partition.
    pub(crate) fn queues(&self) -> impl Iterator<Item = (ShardId, QueueKey)> {
        self.stream.partitions().map(|(shard, source)| (shard, self.def.queue(source)))
    }

    pub(crate) fn queue(&self, partition: u32) -> Result<(ShardId, QueueKey), mq_model::Refusal> {
        self.stream.locate(partition).map(|(shard, source)| (shard, self.def.queue(source)))
    }
}

/// Names one lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeliveryId {
    /// Its number in its tenant.
    pub subscription: u64,
    pub partition: u32,
    pub slot: Slot,
    pub token: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Delivery {
    pub id: DeliveryId,
    pub attempt: u32,
    /// If the slot is redriven, this is the dead letter.
    pub record: StoredRecord,
    /// Rises with each answer that this node gives, for a worker that has two requests open.
    #[serde(skip)]
    pub sequence: u64,
}

/// Deliveries to acknowledge. If `outcome` is dropped, whoever asked has to see to that.
pub(crate) struct Acks {
    pub ids: Vec<DeliveryId>,
    pub outcome: oneshot::Sender<Settled>,
}

pub(crate) struct Request {
    pub consumer: Arc<str>,
    pub max_records: usize,
    pub max_bytes: u64,
    pub partitions: Option<Arc<BTreeSet<u32>>>,
    pub deadline: Instant,
    pub memory: Reservation,
    pub answer: Answer<Vec<Delivery>>,
}

/// A request, with its place in the mailbox.
type Waiter = (Request, Permit);

pub(crate) enum SubscriptionMessage {
    Receive(Request, Option<Acks>),
    /// Something may have changed for those who wait.
    Wake,
    Dispatch,
    /// Lets time take effect, stores dead letters, and passes records that nobody will get.
    /// Answers with the consumers that have asked lately.
    Upkeep(Answer<Vec<Arc<str>>>),
    Seek(Vec<(u32, Offset)>, AuditEntry, Answer<()>),
    /// Answers a consumer's requests now.
    Interrupt(String, Answer<()>),
}

pub(crate) type Addressed = ((StreamId, SubscriptionId), SubscriptionMessage);

pub(crate) struct SubscriptionActor {
    core: Arc<Core>,
    myself: Address<Self>,
    waiting: VecDeque<Waiter>,
    standby: Arc<Standby>,
    /// The shards that know of `standby`.
    standby_shards: HashSet<ShardId>,
    /// Those that came with requests since the last dispatch.
    acks: Vec<Acks>,
    /// No waiter's deadline is before this. Only then are all of them looked at.
    sweep_at: Instant,
    is_dispatch_queued: bool,
    alarm: Option<Alarm>,
    windows: Windows,
    ahead: Ahead,
    last_search: Duration,
    last_keys: turns::LastKeys,
    last_seen: HashMap<Arc<str>, Instant>,
    /// In which `windows` were filled.
    term: Option<u64>,
    /// A random number that changes with that, for the windows that other nodes keep.
    epoch: u64,
    remote: Remote,
    /// Whether a waiter may want only some partitions.
    has_selective: bool,
    /// The only ones that searches look at just now.
    partitions: Option<Arc<BTreeSet<u32>>>,
}

impl Behavior for SubscriptionActor {
    type Message = Addressed;

    fn start(core: Arc<Core>, myself: Address<Self>) -> Self {
        let (waiting, windows, ahead, last_seen) = Default::default();
        Self {
            standby: Standby::new(Arc::clone(&core), myself.clone()),
            standby_shards: HashSet::new(),
            core,
            myself,
            waiting,
            acks: Vec::new(),
            sweep_at: Instant::now(),
            last_search: Duration::MAX,
            last_keys: turns::LastKeys::default(),
            is_dispatch_queued: false,
            alarm: None,
            windows,
            ahead,
            last_seen,
            term: None,
            epoch: 0,
            remote: Remote::default(),
            has_selective: false,
            partitions: None,
        }
    }

    async fn handle(&mut self, (ids, message): Addressed, permit: Permit) {
        match message {
            SubscriptionMessage::Receive(request, acks) => {
                self.acks.extend(acks);
                self.sweep_at = self.sweep_at.min(request.deadline);
                self.note_consumer(&request.consumer);
                self.has_selective |= request.partitions.is_some();
                self.waiting.push_back((request, permit));
                self.queue_dispatch(ids);
            }
            SubscriptionMessage::Wake => self.queue_dispatch(ids),
            SubscriptionMessage::Dispatch => {
                (self.is_dispatch_queued, self.alarm) = (false, None);
                if let Err(error) = self.dispatch(ids).await {
                    self.waiting
                        .drain(..)
                        .for_each(|(request, _)| drop(request.answer.send(Err(error.clone()))));
                }
                self.acks.clear();
            }
            SubscriptionMessage::Interrupt(consumer, answer) => {
                self.end_standby(ids).await;
                let (own, others) =
                    self.waiting.drain(..).partition(|(it, _)| *it.consumer == consumer);
                self.waiting = others;
                own.into_iter().for_each(|(it, _): Waiter| drop(it.answer.send(Ok(Vec::new()))));
                drop(answer.send(Ok(())))
            }
            SubscriptionMessage::Upkeep(answer) => {
                self.end_standby(ids).await;
                drop(answer.send(self.upkeep(ids).await))
            }
            SubscriptionMessage::Seek(offsets, event, answer) => {
                self.end_standby(ids).await;
                drop(answer.send(self.seek(ids, offsets, event).await))
            }
        }
    }
}

impl SubscriptionActor {
    /// Behind the requests that have come meanwhile, so that they share the commit.
    fn queue_dispatch(&mut self, ids: (StreamId, SubscriptionId)) {
        if !std::mem::replace(&mut self.is_dispatch_queued, true) {
            self.myself.tell((ids, SubscriptionMessage::Dispatch));
        }
    }

    /// Until the next dispatch, nothing but the actor leases.
    async fn end_standby(&mut self, ids: (StreamId, SubscriptionId)) {
        self.standby.finish(&mut self.waiting).await;
        if !self.waiting.is_empty() {
            self.queue_dispatch(ids);
        }
    }

    fn note_consumer(&mut self, consumer: &Arc<str>) {
        if self.last_seen.len() >= limits::GROUP_MEMBERS {
            self.last_seen.clear();
        }
        self.last_seen.insert(Arc::clone(consumer), Instant::now());
    }

    /// Serves those who wait, and sets an alarm for those who go on waiting.
    async fn dispatch(&mut self, ids: (StreamId, SubscriptionId)) -> Result<(), BrokerError> {
        self.standby.take_back(&mut self.waiting);
        while self.waiting.pop_front_if(|(request, _)| request.answer.is_closed()).is_some() {}
        if self.waiting.is_empty() {
            return Ok(());
        }
        let stream = self.core.stream(ids.0)?;
        // Every settlement is added to the journal, so watching that shows when room is freed.
        let watches = [ids.0, ids.1.journal()].map(|id| self.core.watch(id, &stream));
        let subscription = self.core.subscription(ids)?;
        if self.core.leader_term(subscription.stream.home()).is_none() {
            // They ask again, and so reach the node that has taken over.
            self.waiting
                .drain(..)
                .for_each(|(request, _)| drop(request.answer.send(Ok(Vec::new()))));
            return Ok(());
        }
        // Before the survey, which must count all leases that are no longer known to be under way.
        self.ahead.tidy().await;
        self.let_time_pass(&subscription).await?;
        let Some(Findings { has_more, next_due, .. }) = self.serve(&subscription).await? else {
            return Ok(());
        };
        let (now, is_stopping) = (Instant::now(), watches.iter().any(Watch::is_stopping));
        if is_stopping || now >= self.sweep_at && !has_more {
            self.sweep(now, is_stopping);
        }
        if self.waiting.is_empty() {
            return Ok(());
        }
        let deadline = self.sweep_at;
        let mut next_deadline = self
            .queues(&subscription, |queue, _| queue.entries().next_deadline().map(|(at, _)| at));
        if !has_more {
            self.survey(&subscription).await?;
            next_deadline.extend(self.remote.queues.iter().map(|it| it.next_deadline));
        }
        let next_credit = subscription
            .def
            .control
            .throttle()
            .map(|_| clock::now().plus_ms(THROTTLE_NAP.as_millis() as u64));
        let nap_ms = next_deadline
            .into_iter()
            .flatten()
            .chain(next_due)
            .chain(next_credit)
            .min()
            .map(|at| at.ms_since(clock::now()).min(LONGEST_NAP_MS));
        let wake_at = nap_ms
            .filter(|_| !has_more)
            .map_or(deadline, |ms| deadline.min(now + Duration::from_millis(ms)));
        self.alarm = Some(self.myself.alarm(
            watches.into(),
            if has_more { now } else { wake_at },
            (ids, SubscriptionMessage::Wake),
        ));
        if !has_more {
            let leasing = self.standby.take_back(&mut self.waiting).records;
            let wants = self.wants(&subscription, leasing);
            self.stand_by(&subscription, wants, next_due, Default::default());
        }
        Ok(())
    }

    /// Answers those whose time is up, and forgets those who have hung up.
    fn sweep(&mut self, now: Instant, ends_all: bool) {
        let is_done =
            |request: &Request| ends_all || request.answer.is_closed() || request.deadline <= now;
        let (done, waiting): (VecDeque<_>, _) =
            self.waiting.drain(..).partition(|(request, _)| is_done(request));
        done.into_iter().for_each(|(request, _)| drop(request.answer.send(Ok(Vec::new()))));
        self.waiting = waiting;
        self.sweep_at = self
            .waiting
            .iter()
            .map(|(request, _)| request.deadline)
            .fold(now + LONGEST_SWEEP, Ord::min);
    }

    /// Gives what is left of the findings, unless all waiters have been served.
    async fn serve(
        &mut self,
        subscription: &Subscription,
    ) -> Result<Option<Findings>, BrokerError> {
        if self.has_selective {
            return Box::pin(self.serve_by_partitions(subscription)).await.map(Some);
        }
        let leasing = self.standby.take_back(&mut self.waiting);
        if leasing.records > 0 {
            // Under a steady load some always are. Waiting for them would end the standby.
            let wants = self.wants(subscription, leasing.records);
            if wants.iter().any(|it| *it > 0) {
                let mut findings = self.search(subscription, &wants, &leasing.cursors).await?;
                if findings.is_empty() {
                    self.lease_now(subscription, wants, &mut findings).await?;
                    return Ok(Some(findings));
                }
            }
            self.waiting.front().inspect(|(first, _)| first.memory.resize(0));
            self.standby.finish(&mut self.waiting).await;
        }
        let (wants, mut found) = (self.wants(subscription, 0), None);
        let has_room_for_all =
            wants.iter().eq(self.waiting.iter().map(|(request, _)| &request.max_records));
        if has_room_for_all && !subscription.def.config.goes_by_key() {
            let findings = self.search(subscription, &wants, &self.ahead.cursors.clone()).await?;
            if Ahead::can_take(&findings, wants.iter().sum()) {
                self.lease_ahead(subscription, wants, findings);
                return Ok(None);
            }
            found = self.ahead.is_empty().then_some((wants, findings));
        } else {
            // The acks free keys or room, so the search has to come after them.
            self.acknowledge(subscription).await;
        }
        self.ahead.finish().await;
        let (wants, mut findings) = match found {
            Some(found) => found,
            None => {
                self.survey(subscription).await?;
                let wants = self.wants(subscription, 0);
                let findings = self.search(subscription, &wants, &Cursors::new()).await?;
                (wants, findings)
            }
        };
        self.lease_now(subscription, wants, &mut findings).await?;
        Ok(Some(findings))
    }

    /// Proposes the waiters' acks at once.
    fn acknowledge(
        &mut self,
        subscription: &Subscription,
    ) -> impl Future<Output = Vec<()>> + use<> {
        let propose = |Acks { ids, outcome }| {
            let settled = self.core.settle(subscription, &Verdict::Ack, &ids);
            async { drop(outcome.send(settled.await)) }
        };
        join_all(self.acks.drain(..).map(propose))
    }

    async fn survey(&mut self, subscription: &Subscription) -> Result<(), BrokerError> {
        self.remote = Remote::survey(&self.core, subscription).await?;
        Ok(())
    }

    /// Those that the last survey found on this node.
    fn own_queues(&self, subscription: &Subscription) -> impl Iterator<Item = (ShardId, QueueKey)> {
        subscription.queues().filter(|(shard, _)| !self.remote.shards.contains(shard))
    }

    /// Looks at each of [`Self::own_queues`].
    fn queues<T>(
        &self,
        subscription: &Subscription,
        mut look: impl FnMut(&Queue, &ShardState) -> T,
    ) -> Vec<T> {
        self.own_queues(subscription)
            .filter_map(|place| self.core.with_queue(place, &mut look).ok())
            .collect()
    }

    async fn propose_all(
        &self,
        subscription: &Subscription,
        commands: Vec<(u32, QueueCommand)>,
    ) -> Result<(), BrokerError> {
        let mut proposed = Vec::new();
        for (partition, command) in commands {
            let (shard, key) = subscription.queue(partition)?;
            proposed.push(self.core.propose(shard, Command::Queue(key, command)));
        }
        try_join_all(proposed).await.map(drop)
    }
}
