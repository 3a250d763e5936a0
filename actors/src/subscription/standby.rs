//! Workers for whom there is nothing yet. New records are leased to them in the commit that stores
//! those, so a delivery waits for one sync and not two.
//!
//! After a search that came up short, the actor puts its first waiters on standby, each with what
//! the limits allow it. The commit threads deal to them. The actor takes them back before it does
//! anything else, and its search finds whatever is not handled here.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, VecDeque},
    pin::pin,
    sync::Arc,
};

use bytes::BytesMut;
use mq_model::{
    Command, LaneKey, Reply, Timestamp, Visibility,
    queue::{Found, QueueCommand, QueueKey, QueueReply, Slot, Take},
};
use mq_store::{Piggyback, Proposal, Upcoming};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{
    Subscription, SubscriptionActor, SubscriptionMessage, Waiter,
    ahead::Cursors,
    assignments::{Assignments, Leases},
    search::{Candidate, Findings},
};
use crate::{core::Core, supervision::Address};

pub(super) struct Standby {
    core: Arc<Core>,
    actor: Address<SubscriptionActor>,
    state: Mutex<State>,
    /// Told when a commit is over.
    committed: Notify,
}

/// The waiters on standby, and what holds for them.
pub(super) struct Offer {
    pub subscription: Subscription,
    pub waiting: VecDeque<Waiter>,
    pub wants: Vec<usize>,
    /// Where the actor's own commit, if one is under way, moves the lanes.
    pub cursors: Cursors,
    /// Whether that commit has deliveries. Those are older, so they must be answered first.
    pub is_behind_others: bool,
    /// From then on a delayed record is due, which may come before new ones.
    pub next_due: Option<Timestamp>,
}

#[derive(Default)]
struct State {
    offer: Option<Offer>,
    /// By partition, the commits under way: how many records each leases, and where it moves the lanes.
    leasing: BTreeMap<u32, (usize, Cursors)>,
    unanswered: Vec<(Subscription, Assignments, Leases)>,
    /// Those whose leases came to nothing.
    unserved: Vec<Waiter>,
}

/// The leases that are being committed.
#[derive(Default)]
pub(super) struct Leasing {
    pub records: usize,
    pub cursors: Cursors,
}

impl State {
    fn answer(&mut self, core: &Core) {
        for (subscription, assignments, leases) in self.unanswered.drain(..) {
            self.unserved.extend(assignments.answer(core, &subscription, leases));
        }
    }
}

impl Standby {
    pub fn new(core: Arc<Core>, actor: Address<SubscriptionActor>) -> Arc<Self> {
        Arc::new(Self { core, actor, state: Mutex::default(), committed: Notify::new() })
    }

    /// The last offer must have been taken back.
    pub fn offer(&self, offer: Offer) {
        let earlier = self.state.lock().offer.replace(offer);
        debug_assert!(earlier.is_none());
    }

    /// Puts the waiters back at the front of `waiting`, but for those whose leases are being committed.
    pub fn take_back(&self, waiting: &mut VecDeque<Waiter>) -> Leasing {
        let mut state = self.state.lock();
        state.answer(&self.core);
        let offered = state.offer.take().map(|it| it.waiting).unwrap_or_default();
        state.unserved.drain(..).chain(offered).rev().for_each(|it| waiting.push_front(it));
        Leasing {
            records: state.leasing.values().map(|(records, _)| records).sum(),
            cursors: state.leasing.values().flat_map(|(_, cursors)| cursors.clone()).collect(),
        }
    }

    /// As [`Self::take_back`], and waits until no leases are being committed.
    pub async fn finish(&self, waiting: &mut VecDeque<Waiter>) {
        loop {
            let committed = pin!(self.committed.notified());
            if self.take_back(waiting).records == 0 {
                return;
            }
            committed.await;
        }
    }

    fn complete(
        &self,
        subscription: Subscription,
        partition: u32,
        assignments: Assignments,
        leases: Leases,
    ) {
        let (mut state, ids) = (self.state.lock(), subscription.ids());
        state.leasing.remove(&partition);
        state.unanswered.push((subscription, assignments, leases));
        if !state.offer.as_ref().is_some_and(|it| it.is_behind_others) {
            state.answer(&self.core);
        }
        drop(state);
        self.committed.notify_waiters();
        // What it saw of these leases while they were under way may be wrong now.
        self.actor.tell((ids, SubscriptionMessage::Wake));
    }
}

impl Piggyback for Standby {
    fn propose(self: Arc<Self>, upcoming: &Upcoming<'_>) -> Option<Proposal> {
        let mut state = self.state.lock();
        let offer = state.offer.as_mut().filter(|it| it.wants.iter().any(|want| *want > 0))?;
        let (subscription, partition) = (offer.subscription.clone(), upcoming.key.partition);
        // A pause, a throttle or a lower limit holds from the moment that the catalog has it.
        let latest = self.core.subscription(subscription.ids()).ok()?;
        if !Arc::ptr_eq(&latest.def, &subscription.def) {
            return None;
        }
        for (want, (request, _)) in offer.wants.iter_mut().zip(&offer.waiting) {
            *want = if request.answer.is_closed() { 0 } else { *want };
        }
        let key = subscription.def.queue(upcoming.key);
        // What is left here may outrank later records of other partitions, so it ends the offer.
        let Some(mut findings) = find(offer, key, upcoming) else {
            offer.wants.clear();
            return None;
        };
        let assignments =
            Assignments::deal(&subscription, &mut offer.waiting, &mut offer.wants, &mut findings);
        if findings.has_more {
            offer.wants.clear();
        }
        let take = findings.takes.remove(&partition).unwrap_or_default();
        let cursors = take.cursors.iter().map(|(lane, key)| ((partition, *lane), *key));
        state.leasing.insert(partition, (assignments.records(), cursors.collect()));
        drop(state);
        Some(Proposal::new(Command::Queue(key, QueueCommand::Take(take)), move |reply| {
            let mut leases = Leases::new();
            if let Ok(Reply::Queue(QueueReply::Leased { token, attempts })) = reply {
                leases.insert(partition, (token, attempts.into()));
            }
            self.complete(subscription, partition, assignments, leases);
        }))
    }
}

/// Takes from the plain lanes, in the order that a search would. It gives `None` if there is nothing
/// to deliver, or if anything else might come first.
fn find(offer: &Offer, key: QueueKey, upcoming: &Upcoming<'_>) -> Option<Findings> {
    let (applied, now, partition) = (upcoming.applied(), upcoming.time, key.source.partition);
    let (queue, source) =
        (applied.state.queue(key).ok()?, applied.state.partition(key.source).ok()?);
    let has_ready =
        queue.entries().ready_priorities().any(|it| queue.entries().ready(it).next().is_some());
    if has_ready || queue.needs_tick(now) || offer.next_due.is_some_and(|due| due <= now) {
        return None;
    }
    let mut progress = queue.progress();
    let assumed = offer.cursors.iter().filter(|((of, _), _)| *of == partition);
    let mut after = Vec::from_iter(assumed.map(|((_, lane), key)| (*lane, *key)));
    after.iter().for_each(|(lane, key)| progress.assume(*lane, *key));
    let plain = source.lanes().flat_map(|(_, spans)| spans).filter(|it| !it.lane.is_delayed);
    let from = plain
        .filter_map(|it| Some(progress.untaken(it)?.start))
        .fold(source.end_offset(), Ord::min);

    let (mut records, mut cursors, mut arena) = (Vec::new(), BTreeMap::new(), BytesMut::new());
    let mut is_plain = true;
    let end = upcoming.visit(&applied, from, |seen| {
        let schedule = seen.schedule();
        if schedule.lane.is_delayed || !progress.is_untaken(&schedule) {
            return;
        }
        cursors.insert(schedule.lane, schedule.key.next());
        if queue.config().selects(&seen.record) {
            is_plain &=
                seen.visibility != Visibility::Held && progress.is_deliverable(&schedule, now);
            arena.reserve(seen.stored_bytes() as usize);
            records.push((schedule, seen.keep_in(&mut arena)));
        }
    })?;
    records.sort_by_key(|(schedule, _)| Reverse(schedule.lane.priority));

    let waiters = || offer.waiting.iter().zip(&offer.wants).filter(|(_, want)| **want > 0);
    let mut room_bytes = waiters().map(|((request, _), _)| request.max_bytes).min()?;
    let (wanted, before) = (offer.wants.iter().sum::<usize>().min(queue.room()), room_bytes);
    let fits = |bytes| room_bytes.checked_sub(bytes).map(|left| room_bytes = left).is_some();
    let count = records
        .iter()
        .map(|(_, it)| it.stored_bytes())
        .take(wanted)
        .map(fits)
        .take_while(|it| *it)
        .count();
    // The worker of each hand will hold at most this.
    let memory = 2 * (before - room_bytes) as usize;
    let has_memory = waiters().take(count).all(|((request, _), _)| request.memory.has_room(memory));
    if count == 0 || !is_plain || !has_memory {
        return None;
    }
    let has_more = count < records.len();
    for (left, _) in records.drain(count..).rev() {
        cursors.insert(left.lane, LaneKey::plain(left.key.offset));
    }
    after.extend(cursors.keys().map(|lane| (*lane, progress.cursor(*lane))));
    let take = Take {
        found: records
            .iter()
            .map(|(schedule, _)| Found { schedule: *schedule, key: None })
            .collect(),
        cursors: cursors.into_iter().collect(),
        after,
        start: progress.start(),
        expected_end: Some(end),
        ..Take::default()
    };
    let candidates = records.into_iter().map(|(_, record)| Candidate {
        partition,
        slot: Slot::in_stream(record.offset),
        record,
        is_new: true,
        turn: None,
    });
    Some(Findings {
        candidates: candidates.collect(),
        takes: [(partition, take)].into(),
        has_more,
        ..Findings::default()
    })
}
