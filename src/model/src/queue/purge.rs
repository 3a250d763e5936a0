//! Purging a queue's backlog or its dead letters, and giving up records that are erased.

use std::ops::Range;

use super::{EventKind, Events, Queue, Slot, State};
use crate::{Erase, Offset, OffsetSet};

impl Queue {
    pub fn purges(&self) -> u64 {
        self.head.purges
    }

    /// The records before `end` that it is owed once they are released from quarantine.
    pub fn count_set_aside_before(&self, end: Offset) -> u64 {
        self.head.set_aside.range(..end).count() as u64
    }

    /// Leases on those records become stale. Gives the dead letters that it removed.
    pub(crate) fn purge(
        &mut self,
        number: u64,
        backlog: Offset,
        dead_letters: Range<Offset>,
        events: &mut Events,
    ) -> OffsetSet {
        if number <= self.head.purges {
            return OffsetSet::default();
        }
        self.head.purges = number;
        self.give_up_before(backlog, |_| false, events);
        let letters = (dead_letters.start.0..dead_letters.end.0).map(Offset);
        let purged: OffsetSet = letters.filter(|letter| !self.is_cleared(*letter)).collect();
        purged.offsets().for_each(|letter| self.mark_cleared(letter));
        purged
    }

    /// The records in the stream that are leased or dead.
    pub(crate) fn in_hand(&self) -> OffsetSet {
        let entries = self.entries.from(Slot(0));
        let held = entries.filter(|(_, it)| matches!(it.state, State::Leased { .. } | State::Dead));
        held.map(|(_, it)| it.origin).collect()
    }

    pub(crate) fn give_up_before(
        &mut self,
        backlog: Offset,
        keeps: impl Fn(&State) -> bool,
        events: &mut Events,
    ) {
        self.head.start = self.head.start.max(backlog);
        let purged = self
            .entries
            .from(Slot(0))
            .filter(|(_, it)| it.origin < backlog && it.state != State::Dead && !keeps(&it.state));
        for slot in purged.map(|(slot, _)| slot).collect::<Vec<_>>() {
            let Some(mut entry) = self.entries.remove(slot) else { continue };
            if entry.state != State::Settled {
                events.add(EventKind::Purged, &entry, None);
            }
            entry.behind = entry.behind.filter(|behind| behind.last >= backlog);
            self.retire(slot, entry);
        }
        self.drop_set_aside_before(backlog, EventKind::Purged, events);
    }

    /// Gives up erased records of the stream. It is no loss, and their leases become stale.
    pub(crate) fn erase(&mut self, erase: &Erase, events: &mut Events) {
        for &(offset, key) in &erase.keys {
            let holder = self.entries.holder_of(key).filter(|slot| slot.offset() < offset);
            if let Some(holder) = holder.filter(|_| !self.job_marks.is_cancelled(offset)) {
                self.count_one_less_behind(holder, offset);
            }
        }
        self.drop_erased(erase, Slot::in_stream, events);
        for (_, entry) in self.head.set_aside.extract_if(.., |it, _| erase.offsets.contains(*it)) {
            events.add(erase.event(), &entry, None);
        }
    }

    pub(crate) fn erase_dead_letters(&mut self, erase: &Erase, events: &mut Events) {
        erase.offsets.offsets().for_each(|letter| self.mark_cleared(letter));
        self.drop_erased(erase, Slot::redriven, events);
    }

    fn drop_erased(&mut self, erase: &Erase, slot_of: fn(Offset) -> Slot, events: &mut Events) {
        for range in erase.offsets.ranges() {
            let slots = self.entries.from(slot_of(range.start)).map(|(slot, _)| slot);
            for slot in Vec::from_iter(slots.take_while(|slot| *slot < slot_of(range.end))) {
                let Some(entry) = self.entries.remove(slot) else { continue };
                if entry.state != State::Settled {
                    events.add(erase.event(), &entry, None);
                }
                self.retire(slot, entry);
            }
        }
    }
}
