//! A queue's entries by slot. Those that may be many and stay long are packed into less memory.
//!
//! Whether an entry is packed makes no difference to what is read back.

use std::{borrow::Cow, collections::BTreeMap, sync::Arc};

use super::{Behind, Entry, Slot, State};
use crate::Timestamp;

const GROUP_SLOTS: u64 = 64;
/// In a queue with fewer, an entry that does not wait is likely to change again at once.
const MANY_ENTRIES: usize = 1024;

#[derive(Clone, Copy, Debug)]
enum Stage {
    Ready,
    Waiting,
    Dead,
    Settled,
}

/// An entry that is not leased, for the record in its own slot.
#[derive(Clone, Debug)]
struct Packed {
    /// Of its slot, within its group.
    index: u8,
    stage: Stage,
    priority: u8,
    has_key: bool,
    attempts: u32,
    key: u64,
    since: Timestamp,
    until: Timestamp,
    reason: Option<Arc<str>>,
    rare: Option<Box<(Option<Timestamp>, Option<Behind>)>>,
}

impl Packed {
    fn of(slot: Slot, entry: &Entry) -> Option<Self> {
        let &Entry {
            since, origin, attempts, priority, expires_at, key, behind, is_overtaken, ..
        } = entry;
        let (stage, until) = match entry.state {
            _ if is_overtaken || slot.is_redriven() || slot.offset() != origin => return None,
            State::Leased { .. } => return None,
            State::Ready => (Stage::Ready, since),
            State::Waiting { until } => (Stage::Waiting, until),
            State::Dead => (Stage::Dead, since),
            State::Settled => (Stage::Settled, since),
        };
        Some(Self {
            index: place_of(slot).1,
            stage,
            priority,
            has_key: key.is_some(),
            attempts,
            key: key.unwrap_or(0),
            since,
            until,
            reason: entry.reason.clone(),
            rare: (expires_at.is_some() || behind.is_some())
                .then(|| Box::new((expires_at, behind))),
        })
    }

    fn slot(&self, group: u64) -> Slot {
        Slot(group * GROUP_SLOTS + u64::from(self.index))
    }

    fn unpack(&self, group: u64) -> Entry {
        let (expires_at, behind) = self.rare.as_deref().copied().unwrap_or_default();
        Entry {
            state: match self.stage {
                Stage::Ready => State::Ready,
                Stage::Waiting => State::Waiting { until: self.until },
                Stage::Dead => State::Dead,
                Stage::Settled => State::Settled,
            },
            since: self.since,
            origin: self.slot(group).offset(),
            attempts: self.attempts,
            priority: self.priority,
            expires_at,
            key: self.has_key.then_some(self.key),
            behind,
            reason: self.reason.clone(),
            is_overtaken: false,
        }
    }
}

fn place_of(slot: Slot) -> (u64, u8) {
    (slot.0 / GROUP_SLOTS, (slot.0 % GROUP_SLOTS) as u8)
}

#[derive(Clone, Debug, Default)]
pub(super) struct Slots {
    /// Boxed, since the map moves an entry's neighbours each time that one comes or goes.
    whole: BTreeMap<Slot, Box<Entry>>,
    /// By group, each in order.
    packed: BTreeMap<u64, Vec<Packed>>,
    packed_len: usize,
}

impl Slots {
    pub fn len(&self) -> usize {
        self.whole.len() + self.packed_len
    }

    pub fn get(&self, slot: Slot) -> Option<Cow<'_, Entry>> {
        self.whole.get(&slot).map(|entry| Cow::Borrowed(&**entry)).or_else(|| {
            let (group, index) = place_of(slot);
            let packed = self.packed.get(&group)?;
            let at = packed.binary_search_by_key(&index, |it| it.index).ok()?;
            Some(Cow::Owned(packed[at].unpack(group)))
        })
    }

    pub fn from(&self, first: Slot) -> impl Iterator<Item = (Slot, Cow<'_, Entry>)> {
        let mut whole = self.whole.range(first..).peekable();
        let mut packed = self
            .packed
            .range(place_of(first).0..)
            .flat_map(|(group, packed)| packed.iter().map(|it| (it.slot(*group), *group, it)))
            .skip_while(move |(slot, ..)| *slot < first)
            .peekable();
        std::iter::from_fn(move || {
            match packed.next_if(|(slot, ..)| whole.peek().is_none_or(|(next, _)| slot < *next)) {
                Some((slot, group, it)) => Some((slot, Cow::Owned(it.unpack(group)))),
                None => whole.next().map(|(slot, entry)| (*slot, Cow::Borrowed(&**entry))),
            }
        })
    }

    /// It replaces any that the slot has.
    pub fn insert(&mut self, slot: Slot, entry: Entry) {
        self.remove_packed(slot);
        let may_stay = matches!(entry.state, State::Waiting { .. }) || self.len() >= MANY_ENTRIES;
        let Some(mut new) = may_stay.then(|| Packed::of(slot, &entry)).flatten() else {
            return drop(self.whole.insert(slot, Box::new(entry)));
        };
        self.whole.remove(&slot);
        let packed = self.packed.entry(place_of(slot).0).or_default();
        let at = packed.partition_point(|it| it.index < new.index);
        // Neighbours tend to fail for the same reason.
        if let Some(last) = packed[..at].last().filter(|it| it.reason == new.reason) {
            new.reason.clone_from(&last.reason);
        }
        packed.reserve_exact(1);
        packed.insert(at, new);
        self.packed_len += 1;
    }

    pub fn remove(&mut self, slot: Slot) -> Option<Entry> {
        self.whole.remove(&slot).map(|entry| *entry).or_else(|| self.remove_packed(slot))
    }

    fn remove_packed(&mut self, slot: Slot) -> Option<Entry> {
        let (group, index) = place_of(slot);
        let packed = self.packed.get_mut(&group)?;
        let old = packed.remove(packed.binary_search_by_key(&index, |it| it.index).ok()?);
        if packed.is_empty() {
            self.packed.remove(&group);
        } else if packed.capacity() > 2 * packed.len() {
            packed.shrink_to_fit();
        }
        self.packed_len -= 1;
        Some(old.unpack(group))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Offset;

    fn any_entry(random: &mut fastrand::Rng, slot: Slot) -> Entry {
        let [since, until, expires_at] = [(); 3].map(|()| Timestamp(random.i64(..)));
        let leased = State::Leased { consumer: "c".into(), token: 1, until };
        let states = [State::Ready, State::Waiting { until }, leased, State::Dead, State::Settled];
        let behind = Behind { records: random.u64(..), last: Offset(random.u64(..)) };
        Entry {
            state: random.choice(states).unwrap(),
            since,
            origin: if random.u8(..10) == 0 { Offset(7) } else { slot.offset() },
            attempts: random.u32(..),
            priority: random.u8(..10),
            expires_at: random.bool().then_some(expires_at),
            key: random.bool().then_some(random.u64(..3)),
            behind: random.bool().then_some(behind),
            reason: random.choice([None, Some("a"), Some("b")]).unwrap().map(Arc::from),
            is_overtaken: random.u8(..10) == 0,
        }
    }

    #[test]
    fn entries_are_read_back_as_from_a_plain_map() {
        let seed = fastrand::u64(..);
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut slots, mut plain) = (Slots::default(), BTreeMap::new());
        for _ in 0..20_000 {
            let offset = Offset(random.u64(..3000));
            let slot =
                if random.u8(..10) == 0 { Slot::redriven(offset) } else { Slot::in_stream(offset) };
            let read = slots.from(slot).take(5).map(|(slot, entry)| (slot, entry.into_owned()));
            let expected = plain.range(slot..).take(5).map(|(slot, it)| (*slot, Entry::clone(it)));
            assert!(read.eq(expected), "seed {seed}");
            assert_eq!(slots.get(slot).as_deref(), plain.get(&slot), "seed {seed}");
            if random.u8(..3) == 0 {
                assert_eq!(slots.remove(slot), plain.remove(&slot), "seed {seed}");
            } else {
                let entry = any_entry(&mut random, slot);
                slots.insert(slot, entry.clone());
                plain.insert(slot, entry);
            }
            assert_eq!(slots.len(), plain.len(), "seed {seed}");
        }
        assert!(slots.packed_len > 0 && size_of::<Packed>() <= 56);
    }
}
