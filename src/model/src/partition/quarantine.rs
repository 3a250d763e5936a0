//! Records that a detour has set aside. Each is in the log, hidden, with a bit here until it is
//! released or discarded. So it has an offset, and is stored exactly once like any other.

use super::{Changes, Partition};
use crate::{Offset, Refusal, RowKey};

const WORD_BITS: u64 = u64::BITS as u64;

impl Partition {
    pub fn quarantined_from(&self, from: Offset) -> impl Iterator<Item = Offset> {
        let from = from.max(self.head.first_offset);
        let offsets = |(word, bits): (&u64, &u64)| {
            let (word, bits) = (*word, *bits);
            (0..WORD_BITS)
                .filter(move |bit| bits >> bit & 1 == 1)
                .map(move |bit| Offset(word * WORD_BITS + bit))
        };
        self.quarantine
            .range(from.0 / WORD_BITS..)
            .flat_map(offsets)
            .filter(move |offset| *offset >= from)
    }

    pub fn is_quarantined(&self, offset: Offset) -> bool {
        self.quarantined_from(offset).next() == Some(offset)
    }

    pub(super) fn quarantine(&mut self, offset: Offset, changes: &mut Changes<'_>) {
        *self.quarantine.entry(offset.0 / WORD_BITS).or_default() |= 1 << (offset.0 % WORD_BITS);
        changes.dirty.insert(RowKey::Quarantine(self.key, offset.0 / WORD_BITS));
    }

    pub(super) fn end_quarantine(
        &mut self,
        offset: Offset,
        changes: &mut Changes<'_>,
    ) -> Result<(), Refusal> {
        if !self.is_quarantined(offset) {
            return Err(Refusal::NotQuarantined);
        }
        let word = offset.0 / WORD_BITS;
        let bits = self.quarantine.remove(&word).unwrap_or(0) & !(1 << (offset.0 % WORD_BITS));
        self.quarantine.extend((bits != 0).then_some((word, bits)));
        changes.dirty.insert(RowKey::Quarantine(self.key, word));
        Ok(())
    }

    pub(super) fn forget_removed_quarantine(&mut self, changes: &mut Changes<'_>) {
        let removed =
            self.quarantine.extract_if(..self.head.first_offset.0 / WORD_BITS, |_, _| true);
        changes.dirty.extend(removed.map(|(word, _)| RowKey::Quarantine(self.key, word)));
    }

    pub(crate) fn restore_quarantine(&mut self, word: u64, bits: u64) {
        self.quarantine.insert(word, bits);
    }
}
