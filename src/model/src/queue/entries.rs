//! The records that a queue has taken from its lanes and not yet settled, and the indexes on them.

use std::{
    borrow::Cow,
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{QueueConfig, slots::Slots};
use crate::{Offset, Timestamp};

/// Entries are checkpointed in rows of this many consecutive slots.
pub(super) const CHUNK_SLOTS: u64 = 64;
/// In a fair queue, the records without a key take their turns as this one.
pub const NO_KEY: u64 = 0;
const REDRIVEN: u64 = 1 << 63;

/// Where an entry's record lies: in the stream, or for one that was redriven, among the dead letters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Slot(pub u64);

impl Slot {
    pub fn in_stream(offset: Offset) -> Self {
        Self(offset.0)
    }

    pub fn redriven(dead_letter: Offset) -> Self {
        Self(dead_letter.0 | REDRIVEN)
    }

    pub fn is_redriven(self) -> bool {
        self.0 & REDRIVEN != 0
    }

    pub fn offset(self) -> Offset {
        Offset(self.0 & !REDRIVEN)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    Ready,
    /// For a retry, or for its delay to end.
    Waiting {
        until: Timestamp,
    },
    /// `token` is what tells this attempt from every other.
    Leased {
        consumer: Arc<str>,
        token: u64,
        until: Timestamp,
    },
    /// Given up on, and about to be copied to the dead letters.
    Dead,
    /// Done with. It stays only to hold its key until the next record behind it has been found.
    Settled,
}

/// The records that wait for an entry's key. They have no entries, and are found again in the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Behind {
    pub records: u64,
    pub last: Offset,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub state: State,
    /// When it came into that state.
    pub since: Timestamp,
    /// The record's offset in the stream.
    pub origin: Offset,
    pub attempts: u32,
    pub priority: u8,
    pub expires_at: Option<Timestamp>,
    /// The hash of its key, in a queue that is ordered or fair by key.
    pub key: Option<u64>,
    pub behind: Option<Behind>,
    /// Why its last attempt failed.
    pub reason: Option<Arc<str>>,
    /// It has come back from quarantine after its key had passed on.
    #[serde(default)]
    pub is_overtaken: bool,
}

impl Entry {
    /// Whether it is ready for its first attempt.
    pub fn is_untried(&self) -> bool {
        self.attempts == 0 && self.state == State::Ready
    }

    fn turn(&self, slot: Slot) -> (u8, u64, Slot) {
        (self.priority, self.key.unwrap_or(NO_KEY), slot)
    }

    fn reason_bytes(&self) -> u64 {
        self.reason.as_ref().map_or(0, |it| it.len() as u64)
    }

    /// When time alone will change it.
    fn deadline(&self) -> Option<Timestamp> {
        match self.state {
            State::Ready => self.expires_at,
            State::Waiting { until } => Some(self.expires_at.map_or(until, |at| at.min(until))),
            State::Leased { until, .. } => Some(until),
            State::Dead | State::Settled => None,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Entries {
    by_slot: Slots,
    ready: BTreeSet<(Reverse<u8>, Slot)>,
    deadlines: BTreeSet<(Timestamp, Slot)>,
    dead: BTreeSet<Slot>,
    settled: BTreeSet<Slot>,
    /// The entry that later records of each key wait for. A redriven or overtaken one is outside that order.
    key_holders: HashMap<u64, Slot>,
    is_ordered: bool,
    /// In a fair queue: those that are ready, by priority and key.
    ready_by_key: Option<BTreeSet<(u8, u64, Slot)>>,
    /// How many of each key are in flight.
    leased_keys: HashMap<u64, u32>,
    leases: BTreeMap<Arc<str>, u32>,
    in_flight: u32,
    reasons_bytes: u64,
    changed_chunks: Vec<u64>,
}

impl Entries {
    pub(super) fn new(config: &QueueConfig) -> Self {
        let ready_by_key = config.fair_by_key.then(BTreeSet::new);
        Self { is_ordered: config.ordered_by_key, ready_by_key, ..Self::default() }
    }

    pub(super) fn set_fair(&mut self, is_fair: bool) {
        if is_fair != self.ready_by_key.is_some() {
            let ready = self.all_ready().filter_map(|slot| Some(self.get(slot)?.turn(slot)));
            self.ready_by_key = is_fair.then(|| ready.collect());
        }
    }

    /// The key whose later records wait for an entry.
    fn held_key(&self, slot: Slot, entry: &Entry) -> Option<u64> {
        entry.key.filter(|_| self.is_ordered && !slot.is_redriven() && !entry.is_overtaken)
    }

    /// In a fair queue: the keys that have a record of that priority ready, round from just after `last`.
    pub fn ready_keys(&self, priority: u8, last: u64) -> impl Iterator<Item = u64> {
        let from = move |key: u64| {
            let next = self.ready_by_key.as_ref()?.range((priority, key, Slot(0))..).next()?;
            (next.0 == priority).then_some(next.1)
        };
        let keys =
            move |first| std::iter::successors(first, move |it: &u64| from(it.checked_add(1)?));
        keys(last.checked_add(1).and_then(from))
            .chain(keys(from(0)).take_while(move |it| *it <= last))
    }

    /// In a fair queue: those of one priority and key that are ready, oldest first.
    pub fn ready_of_key(&self, priority: u8, key: u64) -> impl Iterator<Item = Slot> {
        let range = move || (priority, key, Slot(0))..=(priority, key, Slot(u64::MAX));
        self.ready_by_key.iter().flat_map(move |it| it.range(range())).map(|it| it.2)
    }

    /// Each key that is in flight, with how many of its records are.
    pub fn leased_keys(&self) -> impl Iterator<Item = (u64, u32)> {
        self.leased_keys.iter().map(|(key, count)| (*key, *count))
    }

    pub fn len(&self) -> usize {
        self.by_slot.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn get(&self, slot: Slot) -> Option<Cow<'_, Entry>> {
        self.by_slot.get(slot)
    }

    pub fn from(&self, first: Slot) -> impl Iterator<Item = (Slot, Cow<'_, Entry>)> {
        self.by_slot.from(first)
    }

    /// Those of one priority that can be leased now, oldest first.
    pub fn ready(&self, priority: u8) -> impl Iterator<Item = Slot> {
        let slots =
            self.ready.range((Reverse(priority), Slot(0))..=(Reverse(priority), Slot(u64::MAX)));
        slots.map(|(_, slot)| *slot).filter(|slot| self.can_lease(*slot))
    }

    /// The priorities of those that are ready, from the highest.
    pub fn ready_priorities(&self) -> impl Iterator<Item = u8> {
        let at_most =
            |priority| self.ready.range((Reverse(priority), Slot(0))..).next().map(|it| it.0.0);
        std::iter::successors(at_most(u8::MAX), move |last| at_most(last.checked_sub(1)?))
    }

    /// Whether or not their keys are free.
    pub fn all_ready(&self) -> impl ExactSizeIterator<Item = Slot> {
        self.ready.iter().map(|(_, slot)| *slot)
    }

    pub fn dead(&self) -> impl Iterator<Item = Slot> {
        self.dead.iter().copied()
    }

    pub fn dead_from(&self, slot: Slot) -> impl Iterator<Item = Slot> {
        self.dead.range(slot..).copied()
    }

    pub fn settled(&self) -> impl Iterator<Item = Slot> {
        self.settled.iter().copied()
    }

    pub fn next_deadline(&self) -> Option<(Timestamp, Slot)> {
        self.deadlines.first().copied()
    }

    pub fn holder_of(&self, key: u64) -> Option<Slot> {
        self.key_holders.get(&key).copied()
    }

    pub fn in_flight(&self) -> u32 {
        self.in_flight
    }

    pub fn leased_to(&self, consumer: &str) -> u32 {
        self.leases.get(consumer).copied().unwrap_or(0)
    }

    pub fn consumers(&self) -> impl Iterator<Item = (&str, u32)> {
        self.leases.iter().map(|(consumer, count)| (&**consumer, *count))
    }

    pub(super) fn reasons_bytes(&self) -> u64 {
        self.reasons_bytes
    }

    pub(super) fn can_lease(&self, slot: Slot) -> bool {
        self.get(slot).is_some_and(|it| {
            let is_busy = |key| self.is_ordered && self.leased_keys.contains_key(&key);
            it.state == State::Ready && !it.key.is_some_and(is_busy)
        })
    }

    pub(super) fn insert(&mut self, slot: Slot, entry: Entry) {
        match &entry.state {
            State::Ready => {
                self.ready.insert((Reverse(entry.priority), slot));
                self.ready_by_key.as_mut().map(|it| it.insert(entry.turn(slot)));
            }
            State::Waiting { .. } => {}
            State::Leased { consumer, .. } => {
                *self.leases.entry(Arc::clone(consumer)).or_default() += 1;
                self.in_flight += 1;
                entry
                    .key
                    .into_iter()
                    .for_each(|key| *self.leased_keys.entry(key).or_default() += 1);
            }
            State::Dead => drop(self.dead.insert(slot)),
            State::Settled => drop(self.settled.insert(slot)),
        }
        self.deadlines.extend(entry.deadline().map(|deadline| (deadline, slot)));
        self.key_holders.extend(self.held_key(slot, &entry).map(|key| (key, slot)));
        self.reasons_bytes += entry.reason_bytes();
        self.by_slot.insert(slot, entry);
        self.note_change(slot);
    }

    /// Adds entries for records in the stream.
    pub(super) fn insert_all(&mut self, entries: impl IntoIterator<Item = Entry>) {
        entries.into_iter().for_each(|entry| self.insert(Slot::in_stream(entry.origin), entry));
    }

    pub(super) fn remove(&mut self, slot: Slot) -> Option<Entry> {
        let entry = self.by_slot.remove(slot)?;
        self.reasons_bytes -= entry.reason_bytes();
        match &entry.state {
            State::Ready => {
                self.ready.remove(&(Reverse(entry.priority), slot));
                self.ready_by_key.as_mut().map(|it| it.remove(&entry.turn(slot)));
            }
            State::Waiting { .. } => {}
            State::Leased { consumer, .. } => {
                match self.leases.get_mut(consumer) {
                    Some(count @ 2..) => *count -= 1,
                    _ => drop(self.leases.remove(consumer)),
                }
                self.in_flight -= 1;
                if let Some(key) = entry.key {
                    match self.leased_keys.get_mut(&key) {
                        Some(count @ 2..) => *count -= 1,
                        _ => drop(self.leased_keys.remove(&key)),
                    }
                }
            }
            State::Dead => drop(self.dead.remove(&slot)),
            State::Settled => drop(self.settled.remove(&slot)),
        }
        entry.deadline().map(|deadline| self.deadlines.remove(&(deadline, slot)));
        self.held_key(slot, &entry).map(|key| self.key_holders.remove(&key));
        self.note_change(slot);
        Some(entry)
    }

    fn note_change(&mut self, slot: Slot) {
        if self.changed_chunks.last() != Some(&(slot.0 / CHUNK_SLOTS)) {
            self.changed_chunks.push(slot.0 / CHUNK_SLOTS);
        }
    }

    pub(super) fn take_changed_chunks(&mut self) -> Vec<u64> {
        std::mem::take(&mut self.changed_chunks)
    }

    pub(super) fn chunk(&self, chunk: u64) -> Vec<(Slot, Entry)> {
        let in_chunk = self
            .from(Slot(chunk * CHUNK_SLOTS))
            .take_while(|(slot, _)| slot.0 / CHUNK_SLOTS == chunk);
        in_chunk.map(|(slot, entry)| (slot, entry.into_owned())).collect()
    }

    pub(super) fn chunks(&self) -> BTreeSet<u64> {
        self.from(Slot(0)).map(|(slot, _)| slot.0 / CHUNK_SLOTS).collect()
    }
}
