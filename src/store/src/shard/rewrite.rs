//! Writing segments anew without some of their records, for compaction, retention and erasure.
//!
//! The new file is synced first, and one command puts it in place of the old ones. Every record
//! keeps its offset.

use std::{
    fs,
    ops::{ControlFlow, Range},
    path::Path,
    sync::Arc,
    time::Instant,
};

use mq_model::{
    Command, Offset, OffsetSet, Partition, PartitionKey, Replacement, Reply, RewriteCause, Segment,
    StorageCommand,
    format::{BodyBuilder, Packer, Placed},
    limits::KIB,
};
use parking_lot::Mutex;

use super::{FileRequest, Seen, Shard, retention::Sweeps};
use crate::{
    StoreError, faults, files,
    segment::{Batch, SegmentId, SegmentWriter},
};

/// The directory of a shard in which new files are written. It is emptied at start.
pub(super) const DRAFTS: &str = "drafts";
/// Rewriting this little is always worth it.
pub(super) const SMALL_BYTES: u64 = 64 * KIB;

/// A rewrite tells the history of this many gaps. Any more count as one.
const LISTED_GAPS: usize = 4096;

/// Consecutive segments that become one.
pub(super) struct Rewrite<'a> {
    pub key: PartitionKey,
    pub run: &'a [Segment],
    pub cause: RewriteCause,
    /// No record from here on is kept, so those are not read.
    pub read_end: Offset,
}

/// A leader that has been deposed may still be writing, so the files of each term get other names.
fn generation_in_term(newest: u32, term: u64) -> u32 {
    const TERMS: u32 = 16;
    let own = (term % u64::from(TERMS)) as u32;
    newest + 1 + (own + TERMS - (newest + 1) % TERMS) % TERMS
}

/// `segment`, after the one before it if that is small. Otherwise what little is left of each would pile up.
pub(super) fn with_small_neighbour(partition: &Partition, segment: Segment) -> Vec<Segment> {
    let index = partition.segments().partition_point(|it| it.base_offset < segment.base_offset);
    let before = index.checked_sub(1).map(|it| partition.segments()[it]).filter(|it| {
        it.bytes <= SMALL_BYTES.min(partition.spec().config.roll_bytes())
            && it.generation > 0
            && !it.is_archived()
            && segment.end_offset.since(it.base_offset) <= u32::MAX.into()
    });
    before.into_iter().chain([segment]).collect()
}

impl Shard {
    /// Whoever rewrites a partition holds this.
    pub(super) fn rewrite_lock(&self, key: PartitionKey) -> Arc<Mutex<Sweeps>> {
        Arc::clone(self.rewrites.lock().entry(key).or_default())
    }

    /// Whether erased records are being removed. A trim meanwhile would have that start again.
    pub fn is_wiping(&self, partition: &Partition) -> bool {
        !partition.erased().is_empty()
            && self.rewrites.lock().get(&partition.key()).is_some_and(|it| it.is_locked())
    }

    /// Removes the bytes of erased records, as far as nothing stands in the way. It blocks for long.
    pub fn wipe(&self, key: PartitionKey, is_urgent: bool) -> Result<(), StoreError> {
        let lock = self.rewrite_lock(key);
        let mut sweeps = lock.lock();
        if !is_urgent && sweeps.next_wipe.is_some_and(|at| at > Instant::now()) {
            return Ok(());
        }
        let (mut from, disk) = (Offset(0), self.shared.context.disk.usage());
        loop {
            let next = self.look(key, |_, it| {
                let marks = it.damage().iter().filter(|(_, it)| !it.is_discarded);
                let damage: OffsetSet = marks.map(|(start, it)| *start..it.end_offset).collect();
                let mut later = it.segments().iter().filter(|it| it.end_offset > from);
                let found = later.find(|segment| {
                    // What little room a full disk has is for acks.
                    let has_room = !disk.is_full || segment.bytes <= disk.free_bytes / 2;
                    let (start, end) = (segment.base_offset, segment.end_offset);
                    let is_damaged = damage.overlaps(start.max(it.first_offset())..end);
                    it.erased().overlaps(start..end) && has_room && !is_damaged
                })?;
                Some((with_small_neighbour(it, *found), it.is_closed(found), found.end_offset))
            })?;
            match next {
                None => return Ok(()),
                Some((_, false, _)) => {
                    drop(self.commit(Command::Storage(key, StorageCommand::Seal))?)
                }
                Some((run, true, read_end)) => {
                    let rewrite =
                        Rewrite { key, run: &run, cause: RewriteCause::Erasure, read_end };
                    let (started, outcome) = (Instant::now(), self.rewrite(&rewrite, |_| true));
                    if !matches!(outcome, Ok(Some(_))) {
                        sweeps.next_wipe = Some(Instant::now() + 10 * started.elapsed());
                    }
                    outcome?;
                    from = read_end;
                }
            }
        }
    }

    /// Gives the new segment, or `None` if the partition has changed or damage stands in the way.
    pub(super) fn rewrite(
        &self,
        rewrite: &Rewrite<'_>,
        mut keeps: impl FnMut(&Seen<'_>) -> bool,
    ) -> Result<Option<Segment>, StoreError> {
        let Rewrite { key, run, cause, .. } = *rewrite;
        self.flush(key, run[run.len() - 1].end_offset)?;
        let id = SegmentId {
            key,
            base_offset: run[0].base_offset,
            generation: self.next_generation(key, run)?,
        };
        let directory = &self.shared.segments_path;
        let drafts = directory.with_file_name(DRAFTS).join(id.stem());
        files::if_present(fs::remove_dir_all(&drafts))?;
        fs::create_dir_all(&drafts)?;
        let all = id.base_offset..run[run.len() - 1].end_offset;
        let mut removed_jobs = self.applied().state.marked_jobs(key, all);
        let keeps = |seen: &Seen<'_>| {
            let is_kept = keeps(seen);
            if is_kept && removed_jobs.contains(seen.offset) {
                removed_jobs.remove(seen.offset..seen.offset.plus(1));
            }
            is_kept
        };
        let written = self.write_anew(rewrite, id, &drafts, keeps).and_then(|new| {
            for path in [SegmentId::index_path, SegmentId::path]
                .into_iter()
                .filter(|path| new.is_some() && path(&id, &drafts).exists())
            {
                files::sync(&path(&id, &drafts))?;
                faults::crash("compaction-drafted");
                fs::rename(path(&id, &drafts), path(&id, directory))?;
            }
            Ok(files::sync(directory).map(|()| new)?)
        });
        fs::remove_dir_all(&drafts)?;
        let Some((new, erased, mut removed)) = written? else { return Ok(None) };
        if cause == RewriteCause::Erasure {
            // The history has had those since they were hidden.
            removed = OffsetSet::default();
        }
        faults::crash("compaction-placed");
        let (kept, command) = (
            new.segment,
            StorageCommand::Rewrite { new: Box::new(new), cause, erased, removed, removed_jobs },
        );
        let spread = self.peers().map_or(Ok(()), |peers| self.spread(peers, id, kept));
        match spread.and_then(|()| self.commit(Command::Storage(key, command))) {
            Ok(Reply::Done) => faults::crash("compaction-committed"),
            Err(unknown @ StoreError::OutcomeUnknown(_)) => return Err(unknown),
            other => {
                [id.path(directory), id.index_path(directory)]
                    .iter()
                    .try_for_each(|path| files::if_present(fs::remove_file(path)).map(drop))?;
                // It holds records, which an erasure would not know of.
                let applied = self.applied().index;
                for (peers, node) in self
                    .peers()
                    .iter()
                    .flat_map(|it| it.voters().into_iter().map(move |node| (it, node)))
                {
                    let _ = peers.ask(node, applied, FileRequest::Abandon { id });
                }
                return other.map(|_| None);
            }
        }
        self.spent_generations.lock().remove(&(key, id.base_offset));
        Ok(Some(kept))
    }

    /// An attempt that failed may yet be committed, or have left its file on another replica.
    fn next_generation(&self, key: PartitionKey, run: &[Segment]) -> Result<u32, StoreError> {
        let (term, mut spent) =
            (self.peers().map(|it| it.leader_term()).transpose()?, self.spent_generations.lock());
        let last = spent.entry((key, run[0].base_offset)).or_default();
        let newest = run.iter().map(|it| it.generation).fold(*last, Ord::max);
        *last = term.map_or(newest + 1, |term| generation_in_term(newest, term));
        Ok(*last)
    }

    /// Gives the new segment, the erased records that it lacks, and all that it lacks.
    /// Gives `None` if it meets damage that no operator has seen, which must not turn into a silent gap.
    fn write_anew(
        &self,
        &Rewrite { key, run, read_end, .. }: &Rewrite<'_>,
        id: SegmentId,
        drafts: &Path,
        mut keeps: impl FnMut(&Seen<'_>) -> bool,
    ) -> Result<Option<(Replacement, OffsetSet, OffsetSet)>, StoreError> {
        let last = run[run.len() - 1];
        let (spec, first_offset, erased) = self.look(key, |_, it| {
            let erased = it.gone_in(id.base_offset..last.end_offset);
            (it.spec().clone(), it.first_offset().max(id.base_offset), erased)
        })?;
        let segment = Segment { is_sealed: true, ..Segment::new(id.base_offset, id.generation) };
        let (mut new, mut writer) =
            (Replacement { first_offset, segment, lanes: Vec::new() }, SegmentWriter::new(drafts));
        let mut store = |batches: Vec<Placed>| {
            let place = |placed: Placed| Batch {
                segment: id.base_offset,
                position: new.segment.bytes,
                header: new.segment.add(&placed, &mut new.lanes),
                body: placed.body.bytes,
            };
            let batches: Vec<_> = batches.into_iter().map(place).collect();
            if batches.is_empty() { Ok(()) } else { writer.write_segment(id, &spec, &batches) }
        };
        let (mut packer, mut unwritten, mut outcome) = (Packer::default(), 0, Ok(()));
        let (mut gaps, mut next) = (Vec::<Range<Offset>>::new(), first_offset);
        let mut note_gap = |kept: Offset| {
            let gap = std::mem::replace(&mut next, kept.plus(1))..kept;
            let is_full = gaps.len() == LISTED_GAPS;
            match gaps.last_mut() {
                _ if gap.is_empty() => {}
                Some(last) if is_full => last.end = gap.end,
                _ => gaps.push(gap),
            }
        };
        let visited = self.visit(key, first_offset..read_end, |seen| {
            if keeps(seen) {
                note_gap(seen.offset);
                let start =
                    || BodyBuilder::like(seen.body).unwrap_or_else(|_| BodyBuilder::new(None, 0));
                packer.push(seen.batch, (seen.offset, seen.time), &seen.record, start);
                unwritten += seen.stored_bytes();
            }
            if unwritten >= 256 * KIB {
                (unwritten, outcome) = (0, store(packer.take_finished()));
            }
            if outcome.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        outcome.and_then(|()| store(packer.finish(last.end_offset, last.last_time)))?;
        let accepted = self.accepted_damage(key, first_offset..read_end)?;
        note_gap(last.end_offset);
        Ok((visited.damaged <= accepted).then_some((new, erased, gaps.into())))
    }

    /// A mark outlasts the rewrite that turns its damage into a gap, so each is read again.
    fn accepted_damage(&self, key: PartitionKey, within: Range<Offset>) -> Result<u64, StoreError> {
        let discarded: OffsetSet = self.look(key, |_, it| {
            let marks = it.damage().iter().filter(|(_, it)| it.is_discarded);
            marks.map(|(start, it)| *start..it.end_offset).collect()
        })?;
        discarded
            .within(within)
            .map(|range| Ok(self.visit(key, range, |_| ControlFlow::Continue(()))?.damaged))
            .sum()
    }
}

#[cfg(test)]
mod tests {
    use super::generation_in_term;

    #[test]
    fn leaders_in_a_row_never_choose_one_name_whatever_they_start_from() {
        for term in 0..40 {
            for (mine, theirs) in (0..40).flat_map(|mine| (0..40).map(move |it| (mine, it))) {
                let generation = generation_in_term(mine, term);
                assert!(mine < generation && generation <= mine + 16);
                assert!(
                    (1..16).all(|later| generation != generation_in_term(theirs, term + later))
                );
            }
        }
    }
}
