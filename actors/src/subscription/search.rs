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
    limits::MIB,
    queue::{Queue, QueueKey, Slot, State, Take},
};
use mq_store::{Shard, StoreError, StoredRecord, clock};
use serde::{Deserialize, Serialize};

use super::{
    Subscription,
    ahead::Cursors,
    delays::Windows,
    turns::{self, Turn, Turns},
    view::View,
};

/// A search that finds little to deliver ends after this many records, and the next goes on.
const EXAMINED_RECORDS: usize = 100_000;
/// How much of a fair backlog one search takes on, which is as much as one commit should apply.
const LOOK_AHEAD: Search = Search { max_records: 10_000, max_bytes: 64 * MIB };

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
    /// In a fair queue.
    pub turn: Option<Turn>,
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
    /// the higher priorities come first, and then the earlier turns.
    pub(super) fn merge(&mut self, other: Self, room: Search, is_ranked: bool) {
        self.candidates.extend(other.candidates);
        self.takes.extend(other.takes);
        self.behind_the_clock.extend(other.behind_the_clock);
        self.next_due = self.next_due.into_iter().chain(other.next_due).min();
        if is_ranked {
            self.candidates.sort_by_cached_key(|it| {
                (Reverse(it.record.content().priority.unwrap_or(0)), it.turn)
            });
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
    /// How much more of a fair backlog it may take on.
    look_ahead: Search,
    /// How many of those that it took on at this priority could go out.
    newly_ready: usize,
    arena: BytesMut,
}

/// What the partitions of a subscription have to know of each other's keys.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct BusyKeys {
    /// Where an ordered key may lie in several partitions: the one in which it is being worked on.
    partitions: Option<HashMap<u64, u32>>,
    pub turns: Turns,
}

/// The keys that one queue is working on, each with how many of its records are in flight.
pub(crate) type KeysAtWork = Vec<(u64, u32)>;

impl BusyKeys {
    /// It has no keys yet.
    pub fn new(Subscription { stream, def }: &Subscription) -> Self {
        let may_be_spread =
            stream.config.partitions > 1 && (stream.keys.by_client || !stream.growth.is_empty());
        let partitions = (def.config.ordered_by_key && may_be_spread).then(HashMap::new);
        Self { partitions, turns: Turns::default() }
    }

    pub fn is_needed(subscription: &Subscription) -> bool {
        Self::new(subscription).partitions.is_some()
            || subscription.def.config.max_in_flight_per_key > 0
    }

    pub fn of(queue: &Queue) -> KeysAtWork {
        if !queue.config().ordered_by_key {
            return queue.entries().leased_keys().collect();
        }
        let entries = queue.entries().from(Slot(0));
        let busy = entries.filter_map(|(_, entry)| match entry.state {
            State::Leased { .. } => Some((entry.key?, 1)),
            State::Ready | State::Waiting { .. } if entry.attempts > 0 => Some((entry.key?, 0)),
            _ => None,
        });
        busy.collect()
    }

    pub fn add(&mut self, partition: u32, keys: &KeysAtWork) {
        let Some(busy) = &mut self.partitions else { return self.turns.add_in_flight(keys) };
        for &(key, in_flight) in keys {
            if in_flight > 0 || !busy.contains_key(&key) {
                busy.insert(key, partition);
            }
        }
    }

    pub fn allows(&self, key: Option<u64>, partition: u32) -> bool {
        let busy = self.partitions.as_ref().zip(key).and_then(|(busy, key)| busy.get(&key));
        busy.is_none_or(|it| *it == partition)
    }
}

impl Tally {
    pub fn has_room(&self) -> bool {
        self.room_records > 0 && self.room_bytes > 0
    }

    pub fn is_over(&self) -> bool {
        self.examined >= EXAMINED_RECORDS || !self.has_room() && !self.is_upkeep
    }

    /// Counts a record that a fair queue takes on, for a later search to offer.
    pub fn look_at(&mut self, bytes: u64, can_go_out: bool) -> ControlFlow<()> {
        let Search { max_records, max_bytes } = &mut self.look_ahead;
        self.findings.has_more = true;
        if *max_records == 0 || *max_bytes == 0 {
            return Break(());
        }
        (*max_records, *max_bytes) = (*max_records - 1, max_bytes.saturating_sub(bytes));
        self.newly_ready += usize::from(can_go_out);
        Continue(())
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
        self.keys
            .partitions
            .iter_mut()
            .for_each(|busy| busy.extend(key.map(|key| (key, partition))));
        self.findings.candidates.push(Candidate {
            partition,
            slot,
            record: keep(&mut self.arena),
            is_new,
            turn: None,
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
            look_ahead: LOOK_AHEAD,
            newly_ready: 0,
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
            if views.iter().any(|it| it.turns.contains_key(&priority)) {
                turns::offer(&mut views, priority, &mut tally)?;
            }
            // What it has just taken on comes before all of a lower priority.
            tally.room_records =
                tally.room_records.saturating_sub(std::mem::take(&mut tally.newly_ready));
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
