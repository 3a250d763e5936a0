//! Records that an operator holds. A queue that meets one sets it aside, and has it again on release.

use super::{Entry, EventKind, Events, Queue, Slot, State, Take, leases::LOCKED};
use crate::{Format, Holds, Offset, Timestamp};

impl Queue {
    /// A record may have been held since the actor found it. That goes for its dead letter too.
    pub(crate) fn leave_out(&self, take: &mut Take, holds: &Holds, format: Format) {
        let origin = |slot: Slot| match slot.is_redriven() {
            true => self.entries.get(slot).map(|it| it.origin).filter(|_| format >= Format::V2),
            false => Some(slot.offset()),
        };
        for (_, slots) in take.leases.iter_mut().filter(|_| !holds.0.is_empty()) {
            slots.retain(|slot| !origin(*slot).is_some_and(|offset| holds.has(offset)));
        }
    }

    pub fn set_aside(&self) -> u64 {
        self.head.set_aside.len() as u64
    }

    pub fn has_set_aside(&self, offset: Offset) -> bool {
        self.head.set_aside.contains_key(&offset)
    }

    /// Sets aside what is held, which makes its lease stale and frees its key, and takes back what is not.
    pub(crate) fn follow_holds(&mut self, now: Timestamp, holds: &Holds, events: &mut Events) {
        for (start, hold) in holds.0.iter() {
            let held = self
                .entries
                .from(Slot::in_stream(*start))
                .take_while(|(slot, _)| *slot < Slot::in_stream(hold.end_offset));
            let held: Vec<_> = held
                .filter(|(_, it)| !matches!(it.state, State::Dead | State::Settled))
                // A transaction that has locked its lease must be able to settle it.
                .filter(|(_, it)| !matches!(it.state, State::Leased { token, .. } if token & LOCKED != 0))
                .map(|(slot, _)| slot)
                .collect();
            for slot in held {
                let Some(entry) = self.entries.remove(slot) else { continue };
                events.add(EventKind::Quarantined, &entry, None);
                let state = if matches!(entry.state, State::Leased { .. }) {
                    State::Ready
                } else {
                    entry.state.clone()
                };
                self.head
                    .set_aside
                    .insert(entry.origin, Entry { state, behind: None, ..entry.clone() });
                self.retire(slot, entry);
            }
        }
        let ended: Vec<_> = self
            .head
            .set_aside
            .extract_if(.., |offset, _| holds.covering(*offset).is_none_or(|it| it.is_discarded))
            .collect();
        for (offset, entry) in ended {
            if holds.has(offset) {
                events.add(EventKind::Discarded, &entry, None);
                continue;
            }
            // Its old entry may still stand for the records behind its key.
            let (slot, old) =
                (Slot::in_stream(offset), self.entries.remove(Slot::in_stream(offset)));
            let (is_overtaken, behind) = (old.is_none(), old.and_then(|it| it.behind));
            self.keep_or_expire(
                now,
                slot,
                Entry { since: now, is_overtaken, behind, ..entry },
                events,
            );
        }
    }

    pub(super) fn drop_set_aside_before(
        &mut self,
        offset: Offset,
        kind: EventKind,
        events: &mut Events,
    ) -> u64 {
        self.head
            .set_aside
            .extract_if(..offset, |_, _| true)
            .inspect(|(_, entry)| events.add(kind, entry, None))
            .count() as u64
    }
}
