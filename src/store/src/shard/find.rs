//! Finding records by a term, and building the indexes for that. Both are off the commit path.

use std::{
    collections::{HashMap, VecDeque},
    fs::{self, File},
    io::{self, Write},
    ops::{ControlFlow, Range},
};

use mq_model::{
    Hop, Offset, PartitionKey, Segment, Target, Term, Timestamp, Visibility, format::Record,
    limits::KIB,
};

use super::{
    Page, Seen, Shard, Share, StoredRecord,
    read::records_of,
    visit::{NEAR_RECORDS, unless_gone},
};
use crate::{
    StoreError, files,
    segment::{
        Found, SegmentId,
        terms::{self, RUN_ENTRIES, Reach},
    },
};

/// Less than this is read about as fast as it is looked up.
const UNINDEXED_BYTES: u64 = 32 * KIB;
const IDLE_MS: u64 = 1500;
const YOUNG_MS: u64 = 5000;

/// Each index that has been looked at.
pub(super) type Reaches = HashMap<SegmentId, Indexed>;

#[derive(Clone, Copy)]
pub(super) struct Indexed {
    reach: Reach,
    /// What searches have had to read beyond that.
    scanned_bytes: u64,
}

impl Shard {
    /// Visits the records in `range` that have `term`, and maybe others. Without one, it visits all.
    pub fn find(
        &self,
        key: PartitionKey,
        term: Option<Term>,
        range: Range<Offset>,
        visit: impl FnMut(&Seen<'_>) -> ControlFlow<()>,
    ) -> Result<(), StoreError> {
        self.find_stored(key, term, range, unless_gone(visit))
    }

    /// The last `count` records of `range` that `pick` takes, newest first. It gives up after about
    /// `budget` records, and then also gives the offset before which it has not looked.
    pub fn find_last<T>(
        &self,
        (key, term): (PartitionKey, Option<Term>),
        mut range: Range<Offset>,
        (count, mut budget): (usize, usize),
        mut pick: impl FnMut(&Seen<'_>) -> Option<T>,
    ) -> Result<(Vec<T>, Option<Offset>), StoreError> {
        let (first, end) = self.look(key, |_, it| (it.first_offset(), it.end_offset()))?;
        range = range.start.max(first)..range.end.min(end);
        // A log is read only forwards. The windows double, so that long gaps take few of them.
        let (mut found, mut width) = (Vec::new(), count.max(1) as u64);
        while !range.is_empty() && found.len() < count {
            if budget == 0 {
                return Ok((found, Some(range.end)));
            }
            let (start, mut window) =
                (range.start.max(Offset(range.end.0.saturating_sub(width))), VecDeque::new());
            self.find(key, term, start..range.end, |seen| {
                budget = budget.saturating_sub(1);
                window.extend(pick(seen));
                window.drain(..window.len().saturating_sub(count - found.len()));
                ControlFlow::Continue(())
            })?;
            found.extend(window.into_iter().rev());
            (range.end, width) = (start, width.saturating_mul(2));
        }
        Ok((found, None))
    }

    /// Visits the records in `range` that consumers get and that have `key`.
    pub fn find_key(
        &self,
        partition: PartitionKey,
        (key, range): (&[u8], Range<Offset>),
        mut visit: impl FnMut(&Record<'_>) -> ControlFlow<()>,
    ) -> Result<(), StoreError> {
        self.find(partition, Some(Term::key(key)), range, |seen| {
            match seen.visibility == Visibility::Visible && seen.record.key == Some(key) {
                true => visit(&seen.record),
                false => ControlFlow::Continue(()),
            }
        })
    }

    /// Whether a record in `range` has the same key as `stored`.
    pub fn has_key_of(
        &self,
        partition: PartitionKey,
        stored: &StoredRecord,
        range: Range<Offset>,
    ) -> Result<bool, StoreError> {
        let (Some(key), mut is_found) = (stored.content().key, false) else { return Ok(false) };
        self.find_key(partition, (key, range), |_| {
            is_found = true;
            ControlFlow::Break(())
        })?;
        Ok(is_found)
    }

    /// A later value may have come while a released record's copy was being committed, and the copy must not replace it.
    pub(super) fn drop_replaced(
        &self,
        key: PartitionKey,
        page: &mut Page,
    ) -> Result<(), StoreError> {
        if !self.look(key, |_, it| it.has_compacted_redeliveries())? {
            return Ok(());
        }
        for stored in std::mem::take(&mut page.records) {
            let record = stored.content();
            match record.quarantined.then(|| Hop::all_of(&record).pop()).flatten() {
                Some(hop)
                    if self.has_key_of(key, &stored, hop.offset.plus(1)..stored.offset)? => {}
                _ => page.records.push(stored),
            }
        }
        Ok(())
    }

    /// As [`Self::find`], with those that are gone. It is only for removing their bytes.
    pub fn find_stored(
        &self,
        key: PartitionKey,
        term: Option<Term>,
        range: Range<Offset>,
        mut visit: impl FnMut(&Seen<'_>) -> ControlFlow<()>,
    ) -> Result<(), StoreError> {
        if term.is_none() {
            return self.visit_stored(key, range, visit).map(drop);
        }
        let is_wanted = |it: &&Segment| {
            it.has_terms && it.end_offset > range.start && it.base_offset < range.end
        };
        let segments: Vec<_> = self
            .applied()
            .state
            .partition(key)?
            .segments()
            .iter()
            .filter(is_wanted)
            .copied()
            .collect();
        for segment in segments {
            let (id, end) = (SegmentId::of(key, &segment), segment.end_offset.min(range.end));
            let path = id.terms_path(&self.shared.segments_path);
            let is_indexed = self.shared.context.indexes && segment.bytes >= UNINDEXED_BYTES;
            let found = match is_indexed {
                true if self.shared.share() == Share::Whole => terms::look_up(&path, term, end)?,
                true => self.borrow_terms(id, term, end),
                false => terms::Lookup::default(),
            };
            if found.is_damaged {
                files::if_present(fs::remove_file(path))?;
                self.reaches.lock().remove(&id);
            }
            if is_indexed
                && end == segment.end_offset
                && range.start <= found.reach.end_offset.max(segment.base_offset)
            {
                let unindexed = segment.bytes.saturating_sub(found.reach.end_position);
                self.reaches.lock().entry(id).and_modify(|it| it.scanned_bytes += unindexed);
            }
            let offsets =
                found.deltas.iter().map(|delta| segment.base_offset.plus((*delta).into()));
            let offsets: Vec<_> = offsets.filter(|offset| range.contains(offset)).collect();
            let runs = offsets
                .chunk_by(|first, second| second.since(*first) <= NEAR_RECORDS)
                .map(|near| near[0]..near[near.len() - 1].plus(1));
            for run in runs
                .chain([found.reach.end_offset.max(segment.base_offset).max(range.start)..end])
                .filter(|run| !run.is_empty())
            {
                if self.visit_stored(key, run.clone(), &mut visit)?.next_offset < run.end {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Builds the indexes that are due, for as long as `goes_on`. Says whether any are left.
    pub fn build_indexes(
        &self,
        now: Timestamp,
        goes_on: impl Fn() -> bool,
    ) -> Result<bool, StoreError> {
        if !self.shared.context.indexes
            || self.share() != Share::Whole
            || self.shared.context.disk.usage().is_full
        {
            return Ok(false);
        }
        let mut candidates = Vec::new();
        for partition in self.applied().state.partitions() {
            let is_journal =
                partition.spec().owner.is_some_and(|queue| queue.journal() == partition.key());
            for segment in
                partition.segments().iter().filter(|it| it.has_terms && it.bytes >= UNINDEXED_BYTES)
            {
                let is_closed = partition.is_closed(segment);
                candidates.push((
                    SegmentId::of(partition.key(), segment),
                    *segment,
                    is_closed,
                    is_journal,
                ));
            }
        }
        self.reaches
            .lock()
            .retain(|id, _| candidates.binary_search_by_key(id, |(id, ..)| *id).is_ok());
        for (id, segment, is_closed, is_journal) in candidates {
            let known = self.reaches.lock().get(&id).copied();
            let look = || {
                terms::look_up(&id.terms_path(&self.shared.segments_path), None, segment.end_offset)
                    .map(|it| Indexed { reach: it.reach, scanned_bytes: 0 })
            };
            let indexed @ Indexed { reach, scanned_bytes } = known.map_or_else(look, Ok)?;
            let unindexed = segment.bytes.saturating_sub(reach.end_position);
            // An index is always built whole. So one that is still growing waits for a pause, until it has doubled,
            // or until searches have read as much as building it would.
            let is_worth_it = now.ms_since(segment.last_time) >= IDLE_MS
                || scanned_bytes >= segment.bytes
                || now.ms_since(segment.first_time) >= YOUNG_MS && unindexed >= reach.end_position;
            if is_closed && unindexed > 0 || unindexed >= UNINDEXED_BYTES && is_worth_it {
                if !goes_on() {
                    return Ok(true);
                }
                let reach = self.build_index(id, segment, is_journal)?;
                self.reaches.lock().insert(id, Indexed { reach, scanned_bytes: 0 });
            } else if known.is_none() {
                self.reaches.lock().insert(id, indexed);
            }
        }
        Ok(false)
    }

    fn build_index(
        &self,
        id: SegmentId,
        segment: Segment,
        is_journal: bool,
    ) -> Result<Reach, StoreError> {
        let path = id.terms_path(&self.shared.segments_path);
        let draft = path.with_extension(format!("new.{}", terms::EXTENSION));
        let built = File::create(&draft)
            .map_err(Into::into)
            .and_then(|file| self.write_index(id, segment, is_journal, file));
        let outcome = built.and_then(|reach| Ok(fs::rename(&draft, &path).map(|()| reach)?));
        let is_kept = self.applied().state.partition(id.key).is_ok_and(|it| {
            it.segment(id.base_offset).is_some_and(|now| now.generation == id.generation)
        });
        if outcome.is_err() || !is_kept {
            [draft, path]
                .iter()
                .try_for_each(|path| files::if_present(fs::remove_file(path)).map(drop))?;
        }
        if is_kept { outcome } else { Ok(Reach::default()) }
    }

    fn write_index(
        &self,
        id: SegmentId,
        segment: Segment,
        is_journal: bool,
        mut file: File,
    ) -> Result<Reach, StoreError> {
        let (mut entries, mut next, mut written) =
            (Vec::new(), segment.base_offset, io::Result::Ok(()));
        while next < segment.end_offset && written.is_ok() {
            let view = self.view(id.key, &Target::offset(next), usize::MAX)?;
            next = next.max(view.first_offset.min(segment.end_offset));
            let _ = self.scan(id.key, view.source, &Target::offset(next), |found| {
                let from = next;
                match found {
                    _ if next >= segment.end_offset || written.is_err() => {
                        return ControlFlow::Break(());
                    }
                    Found::Damaged { offsets, .. } => next = next.max(offsets.end),
                    Found::Batch(batch) => {
                        for (offset, record, _) in
                            records_of(&batch).filter(|(offset, ..)| *offset >= from)
                        {
                            Term::all_of(&record, is_journal, |term| {
                                entries.push((term, offset.since(segment.base_offset) as u32))
                            });
                        }
                        next = next.max(batch.header.end_offset());
                        if entries.len() >= RUN_ENTRIES {
                            let reach = Reach {
                                end_offset: next,
                                end_position: batch.position + batch.header.batch_bytes(),
                            };
                            written = file.write_all(&terms::encode_run(&entries, reach));
                            entries.clear();
                        }
                    }
                }
                ControlFlow::Continue(())
            })?;
        }
        let reach = Reach { end_offset: segment.end_offset, end_position: segment.bytes };
        Ok(written
            .and_then(|()| file.write_all(&terms::encode_run(&entries, reach)))
            .map(|()| reach)?)
    }

    /// How many records from `offset` on consumers get.
    pub fn visible_from(&self, key: PartitionKey, offset: Offset) -> Result<u64, StoreError> {
        let (counted, erased, open_from) = self.look(key, |_, it| {
            let (from, end) = (offset.max(it.first_offset()), it.stable_end().max(offset));
            let (gone, mut counted, mut to_read) = (it.gone_in(from.min(end)..end), 0, Vec::new());
            for segment in it.segments().iter().filter(|_| !gone.is_empty()) {
                let offsets = segment.base_offset..segment.end_offset;
                let visible = u64::from(segment.records - segment.hidden);
                match visible == offsets.end.since(offsets.start) || segment.is_archived() {
                    true => counted += gone.count_within(offsets),
                    false => to_read.extend(gone.within(offsets)),
                }
            }
            (counted, to_read, Some(end).filter(|end| *end < it.end_offset()))
        })?;
        let waiting = open_from.map_or(Ok(0), |it| self.stored_from(key, it))?;
        let mut count = self.stored_from(key, offset)?.saturating_sub(waiting + counted);
        // Until their segments have been rewritten, those count them.
        for near in erased.chunk_by(|first, second| second.start.since(first.end) <= NEAR_RECORDS) {
            self.visit_stored(key, near[0].start..near[near.len() - 1].end, |seen| {
                let is_counted =
                    seen.visibility == Visibility::Gone && seen.record.is_visible(false);
                count = count.saturating_sub(is_counted.into());
                ControlFlow::Continue(())
            })?;
        }
        Ok(count)
    }

    /// It reads a batch only if that segment has gaps or hidden records, and estimates rather than read the archive.
    fn stored_from(&self, key: PartitionKey, offset: Offset) -> Result<u64, StoreError> {
        let visible = |segment: &Segment| u64::from(segment.records - segment.hidden);
        let (from, first, later) = {
            let applied = self.applied();
            let partition = applied.state.partition(key)?;
            let from = offset.max(partition.first_offset());
            let mut rest = partition.segments().iter().skip_while(|it| it.end_offset <= from);
            let Some(first) = rest.next().copied().filter(|_| from < partition.visible_end())
            else {
                return Ok(0);
            };
            (from, first, rest.map(visible).sum::<u64>())
        };
        let estimate = first.estimate_from(from, false);
        if first.is_archived()
            || from <= first.base_offset
            || visible(&first) == first.end_offset.since(first.base_offset)
        {
            return Ok(estimate + later);
        }
        let target = Target::offset(from);
        let exact =
            self.scan(key, self.view(key, &target, 1)?.source, &target, |found| match found {
                Found::Batch(batch)
                    if batch.header.end_offset() > from && batch.segment == first.base_offset =>
                {
                    let passed = records_of(&batch)
                        .filter(|(offset, record, _)| *offset < from && record.is_visible(false))
                        .count() as u64;
                    ControlFlow::Break(visible(&first).saturating_sub(
                        u64::from(batch.header.records_before - batch.header.hidden_before)
                            + passed,
                    ))
                }
                _ => ControlFlow::Continue(()),
            })?;
        Ok(exact.break_value().unwrap_or(estimate) + later)
    }
}
