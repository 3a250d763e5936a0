//! Purging a queue's backlog or its dead letters. The stream's records stay.

use std::ops::Range;

use super::{EventKind, Events, Queue, Slot, State};
use crate::Offset;

impl Queue {
    pub fn purges(&self) -> u64 {
        self.head.purges
    }

    /// Leases on those records become stale.
    pub(crate) fn purge(
        &mut self,
        number: u64,
        backlog: Offset,
        dead_letters: Range<Offset>,
        events: &mut Events,
    ) {
        if number <= self.head.purges {
            return;
        }
        (self.head.purges, self.head.start) = (number, self.head.start.max(backlog));
        let purged = self
            .entries
            .from(Slot(0))
            .filter(|(_, it)| it.origin < backlog && it.state != State::Dead);
        for slot in purged.map(|(slot, _)| slot).collect::<Vec<_>>() {
            let Some(mut entry) = self.entries.remove(slot) else { continue };
            if entry.state != State::Settled {
                events.add(EventKind::Purged, &entry, None);
            }
            entry.behind = entry.behind.filter(|behind| behind.last >= backlog);
            self.retire(slot, entry);
        }
        self.drop_set_aside_before(backlog, EventKind::Purged, events);
        (dead_letters.start.0..dead_letters.end.0)
            .for_each(|letter| self.mark_cleared(Offset(letter)));
    }
}
