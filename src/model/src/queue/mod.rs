//! A queue: one subscription's state in one partition.
//!
//! It is a cursor for each lane, and an entry for each record that has been taken and not settled.
//! A record that still waits costs nothing.

mod activity;
mod backlog;
mod command;
mod config;
mod dead_letters;
mod entries;
mod holds;
mod job_marks;
mod jobs;
mod journal;
mod lanes;
mod leases;
mod purge;
mod slots;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use self::job_marks::BLOCK_OFFSETS;
pub use self::{
    activity::Activity,
    backlog::{Backlog, Blocked},
    command::{Found, Letter, QueueCommand, QueueReply, Take, Verdict},
    config::{Keep, QueueConfig, QueuePatch},
    entries::{Behind, Entries, Entry, NO_KEY, Slot, State},
    job_marks::{JobBlock, JobMarks, NewTime},
    jobs::JobChange,
    journal::{Event, EventKind},
    lanes::{Progress, hash_key},
};
pub(crate) use self::{jobs::Standing, journal::Events};
use crate::{
    Lane, LaneKey, Offset, PartitionKey, Row, RowKey, Schedule, SubscriptionId, Timestamp, limits,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct QueueKey {
    pub source: PartitionKey,
    pub subscription: SubscriptionId,
}

impl QueueKey {
    /// The partition that holds its dead letters. It and the journal are in the source's shard.
    pub fn dead_letters(self) -> PartitionKey {
        PartitionKey { stream: self.subscription.dead_letters(), ..self.source }
    }

    pub fn journal(self) -> PartitionKey {
        PartitionKey { stream: self.subscription.journal(), ..self.source }
    }

    /// The partition in which a slot's record lies.
    pub fn home_of(self, slot: Slot) -> PartitionKey {
        if slot.is_redriven() { self.dead_letters() } else { self.source }
    }
}

/// Counts over the life of a queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    pub delivered: u64,
    pub acked: u64,
    pub expired: u64,
    pub dead_lettered: u64,
    /// Records that retention removed, or that were damaged, before they were settled.
    pub lost: u64,
    /// Dead letters that their own retention removed.
    pub dead_letters_dropped: u64,
    #[serde(default)]
    pub cancelled: u64,
}

impl std::ops::Add for Totals {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            delivered: self.delivered + other.delivered,
            acked: self.acked + other.acked,
            expired: self.expired + other.expired,
            dead_lettered: self.dead_lettered + other.dead_lettered,
            lost: self.lost + other.lost,
            dead_letters_dropped: self.dead_letters_dropped + other.dead_letters_dropped,
            cancelled: self.cancelled + other.cancelled,
        }
    }
}

/// The part of a queue's state that has a fixed size.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueHead {
    config: QueueConfig,
    /// Records before this are none of its business.
    start: Offset,
    /// The least key that each lane has not taken.
    cursors: BTreeMap<Lane, LaneKey>,
    /// Records that it met while an operator held them.
    set_aside: BTreeMap<Offset, Entry>,
    last_token: u64,
    /// The number of the last purge.
    purges: u64,
    last_time: Timestamp,
    totals: Totals,
    /// At a replica, the source's.
    #[serde(default)]
    followed: Option<Box<Backlog>>,
    #[serde(default)]
    activity: Activity,
    #[serde(default)]
    has_sought: bool,
}

#[derive(Clone, Debug)]
pub struct Queue {
    key: QueueKey,
    head: QueueHead,
    entries: Entries,
    /// A bit for each dead letter that has been redriven or discarded, 64 to a word.
    cleared: BTreeMap<u64, u64>,
    changed_words: Vec<u64>,
    /// Its partition's, which it only reads.
    job_marks: Arc<JobMarks>,
    /// Records that got their entries before their lanes had come to them.
    taken_early: Arc<BTreeMap<Offset, Schedule>>,
    /// The blocks in which those have changed.
    changed_early: Vec<u64>,
}

impl Queue {
    pub(crate) fn new(key: QueueKey, config: QueueConfig, start: Offset) -> Self {
        let (cursors, last_time, totals) = Default::default();
        Self::from_head(
            key,
            QueueHead {
                config,
                start,
                cursors,
                set_aside: BTreeMap::new(),
                last_token: 0,
                purges: 0,
                last_time,
                totals,
                followed: None,
                activity: Activity::default(),
                has_sought: false,
            },
        )
    }

    pub(crate) fn from_head(key: QueueKey, head: QueueHead) -> Self {
        Self {
            key,
            entries: Entries::new(&head.config),
            head,
            cleared: BTreeMap::new(),
            changed_words: Vec::new(),
            job_marks: Arc::default(),
            taken_early: Arc::default(),
            changed_early: Vec::new(),
        }
    }

    pub fn key(&self) -> QueueKey {
        self.key
    }

    pub fn config(&self) -> &QueueConfig {
        &self.head.config
    }

    pub fn entries(&self) -> &Entries {
        &self.entries
    }

    /// How many more records it may take on.
    pub fn room(&self) -> usize {
        let is_roomy =
            self.head.config.goes_by_key() && self.entries.reasons_bytes() < limits::REASONS_BYTES;
        let most = if is_roomy { limits::UNSETTLED_KEYS } else { limits::UNSETTLED };
        most.saturating_sub(self.entries.len())
    }

    pub fn totals(&self) -> Totals {
        self.head.totals
    }

    pub(crate) fn set_config(&mut self, config: QueueConfig) {
        self.entries.set_fair(config.fair_by_key);
        self.head.config = config;
    }

    /// Marks what has changed since the last call for the next checkpoint.
    pub(crate) fn mark_changes(&mut self, dirty: &mut BTreeSet<RowKey>) {
        dirty.insert(RowKey::Queue(self.key));
        dirty.extend(
            self.entries
                .take_changed_chunks()
                .into_iter()
                .map(|chunk| RowKey::Entries(self.key, chunk)),
        );
        dirty.extend(self.changed_words.drain(..).map(|word| RowKey::Cleared(self.key, word)));
        dirty.extend(self.changed_early.drain(..).map(|it| RowKey::TakenEarly(self.key, it)));
    }

    pub(crate) fn row_keys(&self) -> impl Iterator<Item = RowKey> {
        let entries =
            self.entries.chunks().into_iter().map(|chunk| RowKey::Entries(self.key, chunk));
        let cleared = self.cleared.keys().map(|word| RowKey::Cleared(self.key, *word));
        let early =
            self.taken_early.keys().map(|it| RowKey::TakenEarly(self.key, it.0 / BLOCK_OFFSETS));
        [RowKey::Queue(self.key)]
            .into_iter()
            .chain(entries)
            .chain(cleared)
            .chain(BTreeSet::from_iter(early))
    }

    pub(crate) fn row(&self, key: RowKey) -> Option<Row> {
        match key {
            RowKey::Entries(_, chunk) => Some(self.entries.chunk(chunk))
                .filter(|it| !it.is_empty())
                .map(|it| Row::Entries(self.key, it)),
            RowKey::Cleared(_, word) => {
                self.cleared.get(&word).map(|bits| Row::Cleared(self.key, word, *bits))
            }
            RowKey::TakenEarly(_, block) => {
                let first = Offset(block * BLOCK_OFFSETS);
                let all =
                    Vec::from_iter(self.taken_early_in(first..first.plus(BLOCK_OFFSETS)).copied());
                (!all.is_empty()).then_some(Row::TakenEarly(self.key, all))
            }
            _ => Some(Row::Queue(self.key, Box::new(self.head.clone()))),
        }
    }

    pub(crate) fn restore_entries(&mut self, entries: Vec<(Slot, Entry)>) {
        entries.into_iter().for_each(|(slot, entry)| self.entries.insert(slot, entry));
        self.entries.take_changed_chunks();
    }

    pub(crate) fn restore_cleared(&mut self, word: u64, bits: u64) {
        self.cleared.insert(word, bits);
    }
}
