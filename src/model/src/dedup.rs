//! What a partition remembers in order to recognise a repeated publish.

use std::collections::VecDeque;

use hashbrown::HashTable;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64_with_seed, xxh3_128, xxh3_128_with_seed};

use crate::{Offset, PartitionKey, Timestamp, format::Record};

/// A long change is split, so that it can be written and read a piece at a time.
const CHANGE_ENTRIES: usize = if cfg!(test) { 4 } else { 1024 };

/// The hash of a message id or a producer sequence, and the hash of what was sent under it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DedupKey {
    id: [u64; 2],
    pub content: u64,
}

impl DedupKey {
    pub fn new(id: u128, content: u64) -> Self {
        Self { id: [id as u64, (id >> 64) as u64], content }
    }

    /// For a record that has a message id. In AMQP, two messages with one id are two messages.
    pub fn of(record: &Record<'_>) -> Option<Self> {
        let id = xxh3_128(record.message_id.filter(|_| record.envelope.is_none())?.as_bytes());
        Some(Self::new(id, xxh3_64_with_seed(record.payload.as_bytes(), record.payload.kind())))
    }

    /// What finds its entry on disk, among those of all partitions.
    pub fn hash_in(&self, key: PartitionKey, window: Window) -> u128 {
        let words = [self.id[0], self.id[1], key.stream.0, key.partition.into()];
        xxh3_128_with_seed(words.map(u64::to_le_bytes).as_flattened(), window as u64)
    }

    pub fn with_content(self, content: u64) -> Self {
        Self { content, ..self }
    }

    pub(crate) fn id(&self) -> [u64; 2] {
        self.id
    }

    /// A key of its own for one record of the batch that this key names.
    pub fn for_record(self, index: u32) -> Self {
        let step = (u64::from(index) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Self { id: [self.id[0].wrapping_add(step), self.id[1]], ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DedupEntry {
    pub key: DedupKey,
    pub offset: Offset,
    pub time: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Window {
    MessageIds,
    Producers,
}

impl Window {
    pub const ALL: [Self; 2] = [Self::MessageIds, Self::Producers];
}

/// An entry for which memory has no room.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SpilledEntry {
    /// See [`DedupKey::hash_in`].
    pub hash: u128,
    pub content: u64,
    pub offset: Offset,
    pub time: Timestamp,
    pub window_seconds: u32,
}

impl SpilledEntry {
    pub(crate) fn of(
        key: PartitionKey,
        window: Window,
        entry: &DedupEntry,
        window_ms: u64,
    ) -> Self {
        Self {
            hash: entry.key.hash_in(key, window),
            content: entry.key.content,
            offset: entry.offset,
            time: entry.time,
            window_seconds: window_ms.div_ceil(1000).try_into().unwrap_or(u32::MAX),
        }
    }

    pub fn expires_at(&self) -> Timestamp {
        self.time.plus_ms(u64::from(self.window_seconds) * 1000)
    }
}

/// What the proposer of a batch found of its keys.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recalled {
    /// For each window: it has looked at the entries before this number.
    pub(crate) checked_to: [u64; 2],
    /// Sorted by window and id.
    entries: Vec<(Window, DedupEntry)>,
}

impl Recalled {
    pub fn new(checked_to: [u64; 2], mut entries: Vec<(Window, DedupEntry)>) -> Self {
        entries.sort_unstable_by_key(|(window, it)| (*window, it.key.id));
        Self { checked_to, entries }
    }

    pub(crate) fn get(&self, window: Window, key: &DedupKey) -> Option<&DedupEntry> {
        let found = self
            .entries
            .binary_search_by_key(&(window, key.id), |(window, it)| (*window, it.key.id));
        Some(&self.entries[found.ok()?].1)
    }
}

/// Entries in the order of their arrival, numbered from 0 over the life of the partition.
#[derive(Clone, Debug, Default)]
pub(crate) struct DedupWindow {
    entries: VecDeque<DedupEntry>,
    /// The low half of each entry's number, by the hash of its id.
    numbers: HashTable<u32>,
    first_number: u64,
    /// The numbers that the window held at the last checkpoint.
    saved: std::ops::Range<u64>,
}

/// What a checkpoint saves of one window: where it now starts, and the entries added to it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DedupChange {
    pub(crate) key: PartitionKey,
    pub(crate) window: u8,
    first_number: u64,
    added_from: u64,
    added: Vec<DedupEntry>,
}

impl DedupChange {
    pub fn added_entries(&self) -> usize {
        self.added.len()
    }
}

impl DedupWindow {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn oldest_time(&self) -> Option<Timestamp> {
        self.entries.front().map(|entry| entry.time)
    }

    pub fn newest_time(&self) -> Option<Timestamp> {
        self.entries.back().map(|entry| entry.time)
    }

    pub fn oldest(&self, count: usize) -> impl Iterator<Item = &DedupEntry> {
        self.entries.iter().take(count)
    }

    pub fn numbers(&self) -> std::ops::Range<u64> {
        self.first_number..self.next_number()
    }

    pub fn get(&self, key: &DedupKey) -> Option<&DedupEntry> {
        let entry = |number: &u32| &self.entries[place(self.first_number, *number)];
        self.numbers.find(key.id[0], |number| entry(number).key.id == key.id).map(entry)
    }

    pub fn insert(&mut self, entry: DedupEntry) {
        let number = self.next_number() as u32;
        if self.entries.len() == self.entries.capacity() {
            // Doubling would let a full window take twice the memory that its bound promises.
            self.entries.reserve_exact(self.entries.len() / 4 + 4);
        }
        self.entries.push_back(entry);
        let (entries, first) = (&self.entries, self.first_number);
        self.numbers
            .insert_unique(entry.key.id[0], number, |it| entries[place(first, *it)].key.id[0]);
    }

    /// Forgets the entries made at or before `cutoff`.
    pub fn expire(&mut self, cutoff: Timestamp) {
        if self.oldest_time().is_some_and(|oldest| oldest <= cutoff) {
            self.forget_oldest(self.entries.partition_point(|entry| entry.time <= cutoff));
        }
    }

    pub fn forget_oldest(&mut self, count: usize) {
        for entry in self.entries.drain(..count.min(self.entries.len())) {
            let number = self.first_number as u32;
            if let Ok(found) = self.numbers.find_entry(entry.key.id[0], |it| *it == number) {
                found.remove();
            }
            self.first_number += 1;
        }
        if self.entries.len() <= self.entries.capacity() / 2 {
            let (entries, first) = (&self.entries, self.first_number);
            self.numbers.shrink_to_fit(|it| entries[place(first, *it)].key.id[0]);
            self.entries.shrink_to_fit();
        }
    }

    fn next_number(&self) -> u64 {
        self.first_number + self.entries.len() as u64
    }

    /// Describes the whole window, or what happened to it since [`Self::mark_saved`].
    pub fn describe(
        &self,
        key: PartitionKey,
        window: u8,
        whole: bool,
        changes: &mut Vec<DedupChange>,
    ) {
        let held = self.numbers();
        let known = if whole { 0..0 } else { self.saved.clone() };
        if held == known {
            return;
        }
        for added_from in (known.end.max(held.start)..=held.end).step_by(CHANGE_ENTRIES) {
            let added =
                self.entries.range((added_from - held.start) as usize..).take(CHANGE_ENTRIES);
            changes.push(DedupChange {
                key,
                window,
                first_number: held.start,
                added_from,
                added: added.copied().collect(),
            });
        }
    }

    pub fn mark_saved(&mut self) {
        self.saved = self.numbers();
    }

    pub fn restore(&mut self, change: DedupChange) {
        if change.added_from != self.next_number() {
            // All that was held has expired, or the change between the two was damaged.
            *self = Self { first_number: change.added_from, ..Self::default() };
        }
        self.forget_oldest(change.first_number.saturating_sub(self.first_number) as usize);
        change.added.into_iter().for_each(|entry| self.insert(entry));
        self.mark_saved();
    }
}

fn place(first_number: u64, number: u32) -> usize {
    number.wrapping_sub(first_number as u32) as usize
}
