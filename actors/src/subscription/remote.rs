//! A subscription's queues in shards that its actor's node has no replica of.
//!
//! Before each search, the actor surveys them, which is enough to keep its limits. It then has each
//! shard that has work searched in turn, and leases what they found as it does its own findings.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use mq_model::{
    ShardId, ShardState, SubscriptionId, Timestamp,
    queue::{Queue, QueueKey},
};
use mq_store::{Shard, StoreError, clock};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{
    Subscription,
    ahead::Cursors,
    bury,
    delays::Windows,
    search::{BusyKeys, Findings, KeysAtWork, Search},
};
use crate::{BrokerError, core::Core, query::Query};

const WINDOWS_KEPT: Duration = Duration::from_secs(60);

/// What the actor must know of a queue.
#[derive(Serialize, Deserialize)]
pub(crate) struct Summary {
    pub key: QueueKey,
    pub in_flight: u32,
    pub leases: HashMap<String, u32>,
    pub needs_tick: bool,
    pub has_dead: bool,
    pub next_deadline: Option<Timestamp>,
    /// The highest priority that a search might find, if it might find anything.
    pub priority: Option<u8>,
    pub busy_keys: KeysAtWork,
}

pub(super) fn highest_priority(queue: &Queue, state: &ShardState) -> Option<u8> {
    let (progress, entries) = (queue.progress(), queue.entries());
    let spans = state.partition(queue.key().source).ok()?.lanes().flat_map(|(_, spans)| spans);
    let untaken = spans
        .filter(|it| progress.untaken(it).is_some())
        .map(|it| progress.lane_of(it.lane).priority);
    let ready = entries.ready_priorities().filter(|it| entries.ready(*it).next().is_some());
    untaken.chain(ready).chain(entries.settled().next().map(|_| 0)).max()
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Survey {
    needs_keys: bool,
}

impl Query for Survey {
    type Key = QueueKey;
    type Answer = Summary;

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        let state = &shard.applied().state;
        let queue = state.queue(key)?;
        let entries = queue.entries();
        Ok(Summary {
            key,
            in_flight: entries.in_flight(),
            leases: entries.consumers().map(|(id, count)| (id.to_owned(), count)).collect(),
            needs_tick: queue.needs_tick(clock::now()),
            has_dead: bury::has_dead(queue, state),
            next_deadline: entries.next_deadline().map(|(at, _)| at),
            priority: highest_priority(queue, state),
            busy_keys: if self.needs_keys { BusyKeys::of(queue) } else { Vec::new() },
        })
    }
}

/// As of the last survey.
#[derive(Default)]
pub(super) struct Remote {
    pub shards: BTreeSet<ShardId>,
    pub queues: Vec<Summary>,
}

impl Remote {
    pub async fn survey(
        core: &Arc<Core>,
        subscription: &Subscription,
    ) -> Result<Self, BrokerError> {
        if core.cluster.is_none() {
            return Ok(Self::default());
        }
        let mut shards = subscription.stream.distinct_shards();
        shards.retain(|it| core.local(*it).is_none());
        if shards.is_empty() {
            return Ok(Self::default());
        }
        let places =
            Vec::from_iter(subscription.queues().filter(|(shard, _)| shards.contains(shard)));
        let survey = Survey { needs_keys: BusyKeys::is_needed(subscription) };
        Ok(Self { shards, queues: core.ask_existing(places, survey).await? })
    }
}

/// The actor's epoch and the shard's term. Another of either may mean that records were taken unseen.
type Validity = (u64, Option<u64>);
/// With its last use.
type Cached = (Validity, Instant, Windows);

/// The windows of the searches that this node makes for other nodes' actors.
#[derive(Default)]
pub(crate) struct WindowCache(Mutex<HashMap<(SubscriptionId, ShardId), Cached>>);

impl WindowCache {
    pub fn forget_idle(&self) {
        self.0.lock().retain(|_, (_, used_at, _)| used_at.elapsed() < WINDOWS_KEPT);
    }
}

/// Searches a subscription's queues in one shard.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SearchQueues {
    pub(super) search: Search,
    pub(super) ahead: Cursors,
    pub(super) keys: BusyKeys,
    pub(super) epoch: u64,
}

impl Query for SearchQueues {
    type Key = Vec<QueueKey>;
    type Answer = (Findings, BusyKeys);
    const BLOCKS: bool = true;

    fn run(
        &self,
        core: &Core,
        shard: &Shard,
        queues: Self::Key,
    ) -> Result<Self::Answer, StoreError> {
        let (own, mut keys) = (core.store.shard(shard.id())?, self.keys.clone());
        let Some(id) = queues.first().map(|it| (it.subscription, shard.id())) else {
            return Ok((Findings::default(), keys));
        };
        let validity = (self.epoch, core.leader_term(shard.id()));
        let kept = core.windows.0.lock().remove(&id).filter(|(known, ..)| *known == validity);
        let mut windows = kept.map(|(.., windows)| windows).unwrap_or_default();
        let queues = Vec::from_iter(queues.into_iter().map(|key| (Arc::clone(&own), key)));
        let findings = self.search.run(&queues, (&self.ahead, &mut keys), &mut windows)?;
        if !windows.is_empty() {
            core.windows.0.lock().insert(id, (validity, Instant::now(), windows));
        }
        Ok((findings, keys))
    }
}
