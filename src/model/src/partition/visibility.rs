//! Who gets to see a record. Every way to read asks here.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{Changes, Holds, Partition};
use crate::{Effect, GroupId, Offset, OffsetSet, RowKey, format::Record, queue::EventKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Visibility {
    Visible,
    /// Consumers get it only if they ask.
    Test,
    /// An operator has it in quarantine. Consumers skip it, and get it once it is released.
    Held,
    /// A detour has it in quarantine. A release adds a copy.
    SetAside,
    /// A copy of a released record, for the groups that had skipped that.
    Redelivery,
    /// Its transaction has not ended. Only a trace sees it.
    Open,
    /// Nobody sees it, though its bytes may still be there.
    Gone,
}

/// For whom a log is read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reader {
    #[default]
    Plain,
    Group(GroupId),
    /// A fetch names no group, so it may be for any that has Kafka members.
    Kafka,
    /// As that, for a consumer that has asked for the records of open and aborted transactions too.
    KafkaUncommitted,
}

/// What a partition knows of its records beyond their bytes. A copy costs nothing.
#[derive(Clone, Debug, Default)]
pub struct Marks {
    pub(super) holds: Holds,
    /// A bit for each offset that a detour has set aside, 64 to a word.
    pub(super) set_aside: Arc<BTreeMap<u64, u64>>,
    /// Those whose bytes have still to be removed from their segments.
    pub(super) erased: Arc<OffsetSet>,
    /// Those of open transactions.
    pub(super) open: Arc<OffsetSet>,
    /// Those of aborted ones that are still in their segments.
    pub(super) aborted: Arc<OffsetSet>,
    /// The offset of each redelivery, and of its original.
    pub(super) redeliveries: Arc<BTreeMap<Offset, Offset>>,
}

/// Records of one partition that nobody may see again.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Erase {
    pub offsets: OffsetSet,
    /// The hashes of their keys, for the queues in which they wait behind one.
    pub keys: Vec<(Offset, u64)>,
    /// Whether they are discarded from quarantine.
    pub is_discard: bool,
    /// For a history: what takes the place of its erased stubs.
    #[serde(default)]
    pub hashed_stubs: Vec<(String, crate::history::Stub)>,
}

impl Erase {
    pub(crate) fn event(&self) -> EventKind {
        if self.is_discard { EventKind::Discarded } else { EventKind::Erased }
    }
}

impl Visibility {
    /// Whether a consumer gets it in its place.
    pub fn is_shown(self, include_test: bool) -> bool {
        self == Self::Visible || include_test && self == Self::Test
    }
}

impl Marks {
    pub fn visibility(&self, offset: Offset, record: &Record<'_>) -> Visibility {
        match self.holds.covering(offset) {
            _ if self.erased.contains(offset) || self.aborted.contains(offset) => Visibility::Gone,
            _ if self.open.contains(offset) => Visibility::Open,
            Some(hold) if hold.is_discarded => Visibility::Gone,
            _ if record.quarantined => match self.redeliveries.contains_key(&offset) {
                true => Visibility::Redelivery,
                false if record.hidden || self.is_set_aside(offset) => Visibility::SetAside,
                false => Visibility::Gone,
            },
            Some(_) => Visibility::Held,
            None if record.hidden => Visibility::Test,
            None => Visibility::Visible,
        }
    }
}

impl Partition {
    pub fn marks(&self) -> &Marks {
        &self.marks
    }

    /// Without the redeliveries that are for others.
    pub fn marks_for(&self, reader: Reader) -> Marks {
        let mut marks = self.marks.clone();
        if reader == Reader::KafkaUncommitted {
            (marks.open, marks.aborted) = Default::default();
        }
        if !marks.redeliveries.is_empty() {
            let is_owed = |original: Offset| {
                self.cursors
                    .iter()
                    .any(|(id, it)| it.is_read_by(*id, reader) && it.skipped.contains(original))
            };
            Arc::make_mut(&mut marks.redeliveries).retain(|_, original| is_owed(*original));
        }
        marks
    }

    pub fn erased(&self) -> &OffsetSet {
        &self.marks.erased
    }

    /// The records in `range` that are erased or aborted, and still in their segments.
    pub fn gone_in(&self, range: Range<Offset>) -> OffsetSet {
        self.marks.erased.within(range.clone()).chain(self.marks.aborted.within(range)).collect()
    }

    /// Where `reader` has to stop.
    pub fn end_for(&self, reader: Reader) -> Offset {
        if reader == Reader::KafkaUncommitted { self.end_offset() } else { self.stable_end() }
    }

    /// Hides records at once. The store then writes their segments anew, and gives up its old log files.
    pub(crate) fn erase(&mut self, offsets: &OffsetSet, changes: &mut Changes<'_>) {
        let stored = self.segments.front().map(|it| it.base_offset..self.head.end_offset);
        for range in offsets.within(stored.unwrap_or_default()) {
            Arc::make_mut(&mut self.marks.erased).insert(range.clone());
            self.forget_skips(range.clone(), changes);
            self.end_quarantines(range, changes);
        }
        let is_erased = |it: &Range<Offset>| {
            let stored = it.start.max(self.head.first_offset).min(it.end)..it.end;
            offsets.count_within(stored.clone()) >= stored.end.since(stored.start)
        };
        let holds =
            Vec::from_iter(self.marks.holds.open().map(|(range, _)| range).filter(is_erased));
        holds.into_iter().for_each(|range| _ = self.end_hold(range.start, true, changes));

        changes.dirty.insert(RowKey::Erased(self.key));
        changes.effects.push(Effect::WipeLog);
    }

    /// Their bytes are in no segment any more.
    pub(super) fn forget_erased(&mut self, range: Range<Offset>, changes: &mut Changes<'_>) {
        if self.marks.aborted.overlaps(range.clone()) {
            Arc::make_mut(&mut self.marks.aborted).remove(range.clone());
            changes.dirty.insert(RowKey::Aborted(self.key));
        }
        if self.marks.erased.overlaps(range.clone()) {
            Arc::make_mut(&mut self.marks.erased).remove(range);
            changes.dirty.insert(RowKey::Erased(self.key));
        }
    }

    pub(crate) fn restore_erased(&mut self, erased: OffsetSet) {
        self.marks.erased = erased.into();
    }
}
