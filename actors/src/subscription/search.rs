//! Finds the records that a subscription should deliver next. It reads, and changes nothing.
//!
//! Priorities go from the highest down, across all partitions. Within one, retries come first, then delayed
//! records that are due, and then the rest in the order of their offsets.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::ControlFlow::{self, Break, Continue},
    sync::Arc,
};

use bytes::BytesMut;
use mq_model::{
    Lane, Timestamp,
    queue::{Queue, QueueKey, Slot, State, Take},
};
use mq_store::{Shard, StoreError, StoredRecord, clock};
use serde::{Deserialize, Serialize};

use super::{Subscription, ahead::Cursors, delays::Windows, view::View};

/// A search that finds little to deliver ends after this many records, and the next goes on.
const EXAMINED_RECORDS: usize = 100_000;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Search {
    pub max_records: usize,
    pub max_bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Candidate {
    pub partition: u32,
    pub slot: Slot,
    pub record: StoredRecord,
    /// Whether it has no entry yet.
    pub is_new: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Findings {
    /// In the order in which they should go out.
    pub candidates: Vec<Candidate>,
    /// What to commit in each partition where anything was found.
    pub takes: BTreeMap<u32, Take>,
    /// Whether the search ended at a limit of its own, so that another may find more.
    pub has_more: bool,
    /// Whether the takes have records that are no candidates after all, and so become ready.
    pub has_leftovers: bool,
    pub next_due: Option<Timestamp>,
    /// Partitions that have a record due which their own time has not reached. They need a tick.
    pub behind_the_clock: BTreeSet<u32>,
}

impl Findings {
    /// Whether there is nothing to deliver, and nothing to commit.
    pub fn is_empty(&self) -> bool {
        self.candidates.is_empty() && self.takes.is_empty() && !self.has_more
    }

    /// What is left of `room` after these.
    pub(super) fn room_in(&self, room: Search) -> Search {
        let bytes: u64 = self.candidates.iter().map(|it| it.record.stored_bytes()).sum();
        Search {
            max_records: room.max_records - self.candidates.len(),
            max_bytes: room.max_bytes.saturating_sub(bytes),
        }
    }

    /// Adds those of other partitions, and keeps the candidates that fit in `room`. With `is_ranked`,
    /// the higher priorities come first.
    pub(super) fn merge(&mut self, other: Self, room: Search, is_ranked: bool) {
        self.candidates.extend(other.candidates);
        self.takes.extend(other.takes);
        self.behind_the_clock.extend(other.behind_the_clock);
        self.next_due = self.next_due.into_iter().chain(other.next_due).min();
        if is_ranked {
            self.candidates
                .sort_by_cached_key(|it| Reverse(it.record.content().priority.unwrap_or(0)));
        }
        let mut bytes = 0;
        let fitting = self.candidates.iter().take(room.max_records).take_while(|it| {
            bytes += it.record.stored_bytes();
            bytes <= room.max_bytes
        });
        let kept = fitting.count().max(1);
        self.has_leftovers |= kept < self.candidates.len();
        self.has_more |= other.has_more || self.has_leftovers;
        self.candidates.truncate(kept);
    }

    /// Where the lanes are once the takes are committed.
    pub fn cursors(&self) -> Cursors {
        let takes = self.takes.iter();
        let moved = takes
            .flat_map(|(at, take)| take.cursors.iter().map(|(lane, key)| ((*at, *lane), *key)));
        moved.collect()
    }
}

/// What all partitions of a search share.
pub(super) struct Tally {
    pub now: Timestamp,
    /// It was asked for no record, so it looks at the head of every lane.
    pub is_upkeep: bool,
    pub room_records: usize,
    pub room_bytes: u64,
    pub examined: usize,
    pub findings: Findings,
    pub keys: BusyKeys,
    arena: BytesMut,
}

/// Where a key may lie in several partitions: the one in which it is being worked on.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct BusyKeys(Option<HashMap<u64, u32>>);

impl BusyKeys {
    /// It has no keys yet.
    pub fn new(Subscription { stream, def }: &Subscription) -> Self {
        let may_be_spread =
            stream.config.partitions > 1 && (stream.keys.by_client || !stream.growth.is_empty());
        Self((def.config.ordered_by_key && may_be_spread).then(HashMap::new))
    }

    pub fn is_needed(&self) -> bool {
        self.0.is_some()
    }

    /// The keys that a queue is working on, each with whether it is in flight.
    pub fn of(queue: &Queue) -> Vec<(u64, bool)> {
        let entries = queue.entries().from(Slot(0));
        let busy = entries.filter_map(|(_, entry)| match entry.state {
            State::Leased { .. } => Some((entry.key?, true)),
            State::Ready | State::Waiting { .. } if entry.attempts > 0 => Some((entry.key?, false)),
            _ => None,
        });
        busy.collect()
    }

    pub fn add(&mut self, partition: u32, keys: &[(u64, bool)]) {
        let Some(busy) = &mut self.0 else { return };
        for &(key, is_in_flight) in keys {
            if is_in_flight || !busy.contains_key(&key) {
                busy.insert(key, partition);
            }
        }
    }

    pub fn allows(&self, key: Option<u64>, partition: u32) -> bool {
        let busy = self.0.as_ref().zip(key).and_then(|(busy, key)| busy.get(&key));
        busy.is_none_or(|it| *it == partition)
    }
}

impl Tally {
    fn has_room(&self) -> bool {
        self.room_records > 0 && self.room_bytes > 0
    }

    pub fn is_over(&self) -> bool {
        self.examined >= EXAMINED_RECORDS || !self.has_room() && !self.is_upkeep
    }

    /// The first candidate is taken whatever its size. One whose key is busy elsewhere is left ready.
    pub fn offer(
        &mut self,
        (partition, slot, is_new): (u32, Slot, bool),
        (key, bytes): (Option<u64>, u64),
        keep: impl FnOnce(&mut BytesMut) -> StoredRecord,
    ) -> ControlFlow<()> {
        if !self.keys.allows(key, partition) {
            return Continue(());
        }
        if !self.has_room() || bytes > self.room_bytes && !self.findings.candidates.is_empty() {
            self.room_bytes = 0;
            return Break(());
        }
        (self.room_records, self.room_bytes) =
            (self.room_records - 1, self.room_bytes.saturating_sub(bytes));
        self.keys.0.iter_mut().for_each(|busy| busy.extend(key.map(|key| (key, partition))));
        self.findings.candidates.push(Candidate {
            partition,
            slot,
            record: keep(&mut self.arena),
            is_new,
        });
        Continue(())
    }
}

impl Search {
    /// Searches queues that this node has. `keys` gets those of the candidates.
    pub fn run(
        &self,
        queues: &[(Arc<Shard>, QueueKey)],
        (ahead, keys): (&Cursors, &mut BusyKeys),
        windows: &mut Windows,
    ) -> Result<Findings, StoreError> {
        let views = queues
            .iter()
            .filter_map(|(shard, key)| View::new(shard, *key, self.max_records, (ahead, keys)));
        let mut views = Vec::from_iter(views);
        // Starting anywhere keeps one busy partition from starving the others.
        fastrand::shuffle(&mut views);
        windows.retain(|(partition, lane), _| {
            views.iter().any(|it| it.partition() == *partition && it.spans.contains_key(lane))
        });
        let mut tally = Tally {
            now: clock::now(),
            is_upkeep: self.max_records == 0,
            room_records: self.max_records,
            room_bytes: self.max_bytes,
            examined: 0,
            findings: Findings::default(),
            keys: std::mem::take(keys),
            arena: BytesMut::new(),
        };
        let priorities = BTreeSet::from_iter(views.iter().flat_map(View::priorities).chain([0]));
        for priority in priorities.into_iter().rev() {
            views.iter_mut().try_for_each(|view| view.offer_ready(priority, &mut tally))?;
            views
                .iter_mut()
                .filter(|_| priority == 0)
                .try_for_each(|view| view.find_successors(&mut tally))?;
            views.iter_mut().try_for_each(|view| {
                view.take_due(Lane { priority, is_delayed: true }, windows, &mut tally)
            })?;
            views.iter_mut().try_for_each(|view| {
                view.take_plain(Lane { priority, is_delayed: false }, &mut tally)
            })?;
        }
        tally.findings.has_more |= !tally.is_upkeep && tally.is_over();
        *keys = tally.keys;
        let takes = views
            .into_iter()
            .filter(|view| view.take != Take::default())
            .map(|view| (view.partition(), view.into_take()));
        Ok(Findings { takes: takes.collect(), ..tally.findings })
    }
}
