//! Records that a detour has set aside. Each is in the log, hidden, with a bit here until it is
//! released or discarded. So it has an offset, and is stored exactly once like any other.

use std::{ops::Range, sync::Arc};

use super::{Changes, Marks, Partition};
use crate::{Offset, OffsetSet, Refusal, RowKey};

const WORD_BITS: u64 = u64::BITS as u64;

impl Marks {
    pub(super) fn is_set_aside(&self, offset: Offset) -> bool {
        let bits = self.set_aside.get(&(offset.0 / WORD_BITS));
        bits.is_some_and(|bits| bits >> (offset.0 % WORD_BITS) & 1 == 1)
    }
}

impl Partition {
    /// By a detour or by an operator.
    pub(crate) fn first_quarantined(&self) -> Option<Offset> {
        let held = self.holds().open().take(1).map(|(range, _)| range.start);
        self.quarantined_from(Offset(0)).take(1).chain(held).min()
    }

    ///  By a detour or by an operator.
    pub(crate) fn quarantined_in(&self, range: Range<Offset>) -> OffsetSet {
        let set_aside = self.quarantined_from(range.start).take_while(|it| *it < range.end);
        let mut all: OffsetSet = set_aside.collect();
        let held =
            self.holds().open().map(|(it, _)| it.start.max(range.start)..it.end.min(range.end));
        all.extend(held);
        all
    }

    pub fn quarantined_from(&self, from: Offset) -> impl Iterator<Item = Offset> {
        let from = from.max(self.head.first_offset);
        let offsets = |(word, bits): (&u64, &u64)| {
            let (word, bits) = (*word, *bits);
            (0..WORD_BITS)
                .filter(move |bit| bits >> bit & 1 == 1)
                .map(move |bit| Offset(word * WORD_BITS + bit))
        };
        self.marks
            .set_aside
            .range(from.0 / WORD_BITS..)
            .flat_map(offsets)
            .filter(move |offset| *offset >= from)
    }

    /// How many records from `from` on a detour has set aside.
    pub fn count_set_aside(&self, from: Offset) -> u64 {
        let from = from.max(self.head.first_offset).0;
        let count = |(word, bits): (&u64, &u64)| {
            u64::from((bits >> from.saturating_sub(word * WORD_BITS)).count_ones())
        };
        self.marks.set_aside.range(from / WORD_BITS..).map(count).sum()
    }

    pub fn is_quarantined(&self, offset: Offset) -> bool {
        self.quarantined_from(offset).next() == Some(offset)
    }

    pub(super) fn quarantine(&mut self, offset: Offset, changes: &mut Changes<'_>) {
        *Arc::make_mut(&mut self.marks.set_aside).entry(offset.0 / WORD_BITS).or_default() |=
            1 << (offset.0 % WORD_BITS);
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
        let words = Arc::make_mut(&mut self.marks.set_aside);
        let bits = words.remove(&word).unwrap_or(0) & !(1 << (offset.0 % WORD_BITS));
        words.extend((bits != 0).then_some((word, bits)));
        changes.dirty.insert(RowKey::Quarantine(self.key, word));
        Ok(())
    }

    pub(super) fn end_quarantines(&mut self, range: Range<Offset>, changes: &mut Changes<'_>) {
        let set_aside = self.quarantined_from(range.start).take_while(|it| *it < range.end);
        for offset in Vec::from_iter(set_aside) {
            let _ = self.end_quarantine(offset, changes);
        }
    }

    pub(super) fn forget_removed_quarantine(&mut self, changes: &mut Changes<'_>) {
        let removed = Arc::make_mut(&mut self.marks.set_aside)
            .extract_if(..self.head.first_offset.0 / WORD_BITS, |_, _| true);
        changes.dirty.extend(removed.map(|(word, _)| RowKey::Quarantine(self.key, word)));
    }

    pub(crate) fn restore_quarantine(&mut self, word: u64, bits: u64) {
        Arc::make_mut(&mut self.marks.set_aside).insert(word, bits);
    }
}
