//! Compaction: keeping the last record of each key.
//!
//! A pass notes the last offset of as many keys as fit its table, from where the pass before it
//! ended. Then it rewrites the segments up to there, oldest first, so a tombstone never goes before
//! what it deletes. Each new file is synced, and one command puts it in place of the old ones.

use std::{
    collections::HashMap, fs, ops::ControlFlow, path::Path, sync::atomic::Ordering::Relaxed,
};

use mq_model::{
    Cleanup, Command, Compaction, Offset, Partition, PartitionKey, PartitionSpec, Replacement,
    Reply, Segment, ShardState, StorageCommand, Timestamp,
    format::{BodyBuilder, Packer, Payload, Placed},
    limits::{DAY_MS, KIB},
};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::{Seen, Shard};
use crate::{
    StoreError, clock, faults, files,
    segment::{Batch, SegmentId, SegmentWriter},
};

/// The directory of a shard in which new files are written. It is emptied at start.
pub(super) const DRAFTS: &str = "drafts";
/// They fill a table of 2^19 places, which takes about 13 MiB.
const KEYS_PER_PASS: usize = 450_000;
/// Rewriting this little is always worth it.
const SMALL_BYTES: u64 = 64 * KIB;
/// A segment that is still growing is closed for compaction after a pause, or at this age.
const PAUSE_MS: u64 = 2000;
const OPEN_MS: u64 = 60_000;
const TEST_MESSAGE_MS: u64 = 60 * 60 * 1000;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Compacted {
    pub removed_records: u64,
    pub freed_bytes: u64,
}

/// Compaction ends here, so that nothing is taken from under a delivery or from a quarantine.
fn limit_of(state: &ShardState, partition: &Partition) -> Offset {
    let held = partition.holds().open().map(|(range, _)| range.start);
    let damaged =
        partition.damage().iter().filter(|(_, it)| !it.is_discarded).map(|(start, _)| *start);
    held.chain(damaged).fold(state.compaction_limit(partition), Ord::min)
}

/// It is due once there is half as much new as old, or the new is a day old, or a tombstone's grace is over.
pub fn is_compaction_due(state: &ShardState, partition: &Partition, now: Timestamp) -> bool {
    let (config, done) = (&partition.spec().config, partition.compaction());
    if config.cleanup != Cleanup::Compact {
        return false;
    }
    let limit = limit_of(state, partition);
    let is_ripe = |it: &Segment| {
        partition.is_closed(it)
            || now.ms_since(it.last_time) >= PAUSE_MS
            || now.ms_since(it.first_time) >= OPEN_MS
    };
    let (old, new): (Vec<&Segment>, Vec<_>) = partition
        .segments()
        .iter()
        .take_while(|it| it.end_offset <= limit && is_ripe(it))
        .partition(|it| it.end_offset <= done.end_offset);
    let [old_bytes, new_bytes] =
        [&old, &new].map(|segments| segments.iter().map(|it| it.bytes).sum::<u64>());
    new.first().is_some_and(|first| {
        old_bytes <= SMALL_BYTES.max(2 * new_bytes) || now.ms_since(first.first_time) >= DAY_MS
    }) || !old.is_empty()
        && done.oldest_tombstone.is_some_and(|at| now.ms_since(at) >= config.tombstone_grace_ms)
}

/// A leader that has been deposed may still be writing, so the files of each term get other names.
fn generation_in_term(newest: u32, term: u64) -> u32 {
    const TERMS: u32 = 16;
    let own = (term % u64::from(TERMS)) as u32;
    newest + 1 + (own + TERMS - (newest + 1) % TERMS) % TERMS
}

struct Pass<'a> {
    shard: &'a Shard,
    key: PartitionKey,
    spec: PartitionSpec,
    now: Timestamp,
    /// Keys are known by a hash that no publisher can foresee.
    seed: u64,
    /// The halves of each hash, which pack more tightly than the whole.
    last_offsets: HashMap<[u64; 2], Offset>,
    progress: Compaction,
    /// A flow has still to copy the tombstones from here on.
    copied_to: Offset,
}

impl Shard {
    /// Compacts what a partition holds now, as far as nothing stands in the way. It blocks for long.
    pub fn compact(&self, key: PartitionKey) -> Result<Compacted, StoreError> {
        let _one_at_a_time = self.compacting.lock();
        if self.shared.context.disk.usage().is_full {
            return Err(StoreError::DiskFull);
        }
        // This also settles an earlier replacement of unknown outcome, whose file may be written anew.
        self.commit(Command::Storage(key, StorageCommand::Seal))?;
        let end = self.look(key, |state, it| {
            let limit = limit_of(state, it);
            it.segments()
                .iter()
                .take_while(|segment| it.is_closed(segment) && segment.end_offset <= limit)
                .last()
                .map(|last| last.end_offset)
        })?;
        let (mut total, Some(end)) = (Compacted::default(), end) else {
            return Ok(Compacted::default());
        };
        self.flush(key, end)?;
        while self.run_pass(key, end, &mut total)?.is_some_and(|reached| reached < end) {}
        Ok(total)
    }

    pub(super) fn look<T>(
        &self,
        key: PartitionKey,
        look: impl FnOnce(&ShardState, &Partition) -> T,
    ) -> Result<T, StoreError> {
        let state = &self.applied().state;
        Ok(look(state, state.partition(key)?))
    }

    /// Gives how far it got, or `None` if the partition changed under it.
    fn run_pass(
        &self,
        key: PartitionKey,
        end: Offset,
        total: &mut Compacted,
    ) -> Result<Option<Offset>, StoreError> {
        let (spec, start, segments, copied_to) = self.look(key, |_, it| {
            let copied_to = it
                .flows()
                .filter(|flow| !flow.is_passive)
                .map(|flow| flow.next_offset)
                .fold(end, Ord::min);
            (it.spec().clone(), it.compaction().end_offset, it.segments().clone(), copied_to)
        })?;
        let mut pass = Pass {
            shard: self,
            key,
            spec,
            now: clock::now(),
            seed: fastrand::u64(..),
            last_offsets: HashMap::new(),
            progress: Compaction::default(),
            copied_to,
        };
        pass.note_keys(start, end)?;
        let mut rest = segments.into_iter().take_while(|it| it.end_offset <= end).peekable();
        while let Some(first) = rest.next_if(|it| it.base_offset < pass.progress.end_offset) {
            let (mut run, mut bytes) = (vec![first], first.bytes);
            while let Some(next) = rest.next_if(|it| {
                bytes + it.bytes <= pass.spec.config.roll_bytes()
                    && it.end_offset.since(first.base_offset) <= u32::MAX.into()
            }) {
                bytes += next.bytes;
                run.push(next);
            }
            if (run.len() > 1 || pass.removes_any(&first)?) && !pass.replace(&run, total)? {
                return Ok(None);
            }
        }
        let progress =
            Compaction { end_offset: pass.progress.end_offset.max(start), ..pass.progress };
        self.commit(Command::Storage(key, StorageCommand::Compacted(progress)))?;
        Ok(Some(progress.end_offset))
    }
}

impl Pass<'_> {
    fn hash(&self, key: &[u8]) -> [u64; 2] {
        let hash = xxh3_128_with_seed(key, self.seed);
        [hash as u64, (hash >> 64) as u64]
    }

    fn note_keys(&mut self, start: Offset, end: Offset) -> Result<(), StoreError> {
        let room = faults::number("compaction-keys").map_or(KEYS_PER_PASS, |keys| keys as usize);
        let visited = self.shard.visit(self.key, start.min(end)..end, |seen| {
            if self.last_offsets.len() >= room {
                return ControlFlow::Break(());
            }
            if let Some(key) =
                seen.record.key.filter(|_| seen.record.is_visible(false) && !seen.is_held)
            {
                self.last_offsets.insert(self.hash(key), seen.offset);
            }
            ControlFlow::Continue(())
        })?;
        self.progress.end_offset = visited.next_offset;
        Ok(())
    }

    fn keeps(&mut self, Seen { offset, time, record, is_held, .. }: &Seen<'_>) -> bool {
        let age_ms = self.now.ms_since(*time);
        match record.key {
            _ if *offset >= self.progress.end_offset => true,
            _ if *is_held => self
                .shard
                .look(self.key, |_, it| {
                    it.holds().covering(*offset).is_none_or(|hold| !hold.is_discarded)
                })
                .unwrap_or(true),
            _ if record.quarantined => {
                self.shard.look(self.key, |_, it| it.is_quarantined(*offset)).unwrap_or(true)
            }
            _ if record.hidden => age_ms < TEST_MESSAGE_MS,
            None => true,
            Some(key)
                if self.last_offsets.get(&self.hash(key)).is_some_and(|last| last > offset) =>
            {
                false
            }
            Some(_) if record.payload != Payload::Null => true,
            Some(_)
                if age_ms >= self.spec.config.tombstone_grace_ms && *offset < self.copied_to =>
            {
                false
            }
            Some(_) => {
                self.progress.oldest_tombstone.get_or_insert(*time);
                true
            }
        }
    }

    fn removes_any(&mut self, segment: &Segment) -> Result<bool, StoreError> {
        let (shard, key) = (self.shard, self.key);
        let visited = shard.visit(key, segment.base_offset..segment.end_offset, |seen| {
            if self.keeps(seen) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        Ok(visited.next_offset < segment.end_offset)
    }

    /// Says whether it did.
    fn replace(&mut self, run: &[Segment], total: &mut Compacted) -> Result<bool, StoreError> {
        let (shard, newest) = (self.shard, run.iter().map(|it| it.generation).fold(0, Ord::max));
        let place = (self.key, run[0].base_offset);
        let generation = match shard.peers() {
            // Another replica may keep the file of an attempt that failed, and miss the next.
            Some(peers) => {
                let (term, mut spent) = (peers.tenure()?, shard.spent_generations.lock());
                let last = spent.entry(place).or_default();
                *last = generation_in_term(newest.max(*last), term);
                *last
            }
            None => newest + 1,
        };
        let (id, directory) = (
            SegmentId { key: self.key, base_offset: run[0].base_offset, generation },
            &shard.shared.segments_path,
        );
        let drafts = directory.with_file_name(DRAFTS);
        files::if_present(fs::remove_dir_all(&drafts))?;
        fs::create_dir(&drafts)?;
        let written = self.write(id, run, &drafts).and_then(|new| {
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
        let Some(new) = written? else { return Ok(false) };
        faults::crash("compaction-placed");
        let kept = new.segment;
        let spread = shard.peers().map_or(Ok(()), |peers| shard.spread(peers, id, kept));
        match spread.and_then(|()| {
            shard.commit(Command::Storage(self.key, StorageCommand::Replace(Box::new(new))))
        }) {
            Ok(Reply::Done) => faults::crash("compaction-committed"),
            Err(unknown @ StoreError::OutcomeUnknown(_)) => return Err(unknown),
            other => {
                [id.path(directory), id.index_path(directory)]
                    .iter()
                    .try_for_each(|path| files::if_present(fs::remove_file(path)).map(drop))?;
                return other.map(|_| false);
            }
        }
        shard.spent_generations.lock().remove(&place);
        let removed =
            run.iter().map(|it| u64::from(it.records)).sum::<u64>() - u64::from(kept.records);
        total.removed_records += removed;
        total.freed_bytes += run.iter().map(|it| it.bytes).sum::<u64>().saturating_sub(kept.bytes);
        shard.stats().compacted_records.fetch_add(removed, Relaxed);
        Ok(true)
    }

    /// Gives `None` if it meets damage that no operator has seen, which must not turn into a silent gap.
    fn write(
        &mut self,
        id: SegmentId,
        run: &[Segment],
        drafts: &Path,
    ) -> Result<Option<Replacement>, StoreError> {
        let (shard, key, spec, last) =
            (self.shard, self.key, self.spec.clone(), run[run.len() - 1]);
        let first_offset = shard.look(key, |_, it| it.first_offset().max(id.base_offset))?;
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
        let visited = shard.visit(key, first_offset..last.end_offset, |seen| {
            if self.keeps(seen) {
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
        let discarded =
            shard.look(key, |_, it| {
                let marks = it.damage().iter().filter(|(_, it)| it.is_discarded);
                Vec::from_iter(marks.map(|(start, it)| {
                    first_offset.max(*start)..it.end_offset.min(last.end_offset)
                }))
            })?;
        // A mark outlasts the compaction that turns its damage into a gap, so each is read again.
        let (mut accepted, mut reached) = (0, Offset(0));
        for range in discarded {
            let unread = range.start.max(reached)..range.end;
            accepted += shard.visit(key, unread, |_| ControlFlow::Continue(()))?.damaged;
            reached = reached.max(range.end);
        }
        Ok((visited.damaged <= accepted).then_some(new))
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
