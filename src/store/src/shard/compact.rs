//! Compaction: keeping the last record of each key.
//!
//! A pass notes the last offset of as many keys as fit its table, from where the pass before it
//! ended. Then it rewrites the segments up to there, oldest first, so a tombstone never goes before
//! what it deletes.

use std::{collections::HashMap, ops::ControlFlow, sync::atomic::Ordering::Relaxed};

use mq_model::{
    Cleanup, Command, Compaction, Offset, Partition, PartitionKey, PartitionSpec, RewriteCause,
    Segment, ShardState, StorageCommand, Timestamp, Visibility, format::Payload, limits::DAY_MS,
};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::{
    Seen, Shard,
    rewrite::{Rewrite, SMALL_BYTES},
};
use crate::{StoreError, clock, faults};

/// They fill a table of 2^19 places, which takes about 13 MiB.
const KEYS_PER_PASS: usize = 450_000;

/// A segment that is still growing is closed for compaction after a pause, or at this age.
const PAUSE_MS: u64 = 2000;
const OPEN_MS: u64 = 60_000;
const TEST_MESSAGE_MS: u64 = 60 * 60 * 1000;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Compacted {
    pub removed_records: u64,
    pub freed_bytes: u64,
}

/// Compaction ends here, so that nothing is taken from under a delivery or from a quarantine,
/// and no record goes before the stream's least lag.
fn limit_of(state: &ShardState, partition: &Partition, now: Timestamp) -> Offset {
    let lag_ms = partition.spec().config.topic.min_compaction_lag_ms();
    let young = partition.segments().iter().find(|it| now.ms_since(it.last_time) < lag_ms);
    let held = partition.holds().open().map(|(range, _)| range.start);
    let damaged =
        partition.damage().iter().filter(|(_, it)| !it.is_discarded).map(|(start, _)| *start);
    held.chain(damaged)
        .chain(young.map(|it| it.base_offset))
        .fold(state.compaction_limit(partition), Ord::min)
}

/// It is due once there is half as much new as old, or the new is a day old, or a tombstone's grace is over.
pub fn is_compaction_due(state: &ShardState, partition: &Partition, now: Timestamp) -> bool {
    let (config, done) = (&partition.spec().config, partition.compaction());
    if config.cleanup != Cleanup::Compact {
        return false;
    }
    let limit = limit_of(state, partition, now);
    let longest_ms = config.topic.max_compaction_lag_ms().min(DAY_MS);
    let is_ripe = |it: &Segment| {
        partition.is_closed(it)
            || now.ms_since(it.last_time) >= PAUSE_MS
            || now.ms_since(it.first_time) >= OPEN_MS.min(longest_ms)
    };
    let (old, new): (Vec<&Segment>, Vec<_>) = partition
        .segments()
        .iter()
        .take_while(|it| it.end_offset <= limit && is_ripe(it))
        .partition(|it| it.end_offset <= done.end_offset);
    let [old_bytes, new_bytes] =
        [&old, &new].map(|segments| segments.iter().map(|it| it.bytes).sum::<u64>());
    new.first().is_some_and(|first| {
        old_bytes <= SMALL_BYTES.max(2 * new_bytes) || now.ms_since(first.first_time) >= longest_ms
    }) || !old.is_empty()
        && done.oldest_tombstone.is_some_and(|at| now.ms_since(at) >= config.tombstone_grace_ms)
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
    /// A subscription or a flow has still to get the tombstones from here on.
    held_from: Offset,
}

impl Shard {
    /// Compacts what a partition holds now, as far as nothing stands in the way. It blocks for long.
    pub fn compact(&self, key: PartitionKey) -> Result<Compacted, StoreError> {
        let lock = self.rewrite_lock(key);
        let _alone = lock.lock();
        if self.shared.context.disk.usage().is_full {
            return Err(StoreError::DiskFull);
        }

        self.commit(Command::Storage(key, StorageCommand::Seal))?;
        let end = self.look(key, |state, it| {
            let limit = limit_of(state, it, clock::now());
            it.segments()
                .iter()
                .take_while(|segment| it.is_closed(segment) && segment.end_offset <= limit)
                .last()
                .map(|last| last.end_offset)
        })?;
        let (mut total, Some(end)) = (Compacted::default(), end) else {
            return Ok(Compacted::default());
        };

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
        let (spec, start, segments, held_from) = self.look(key, |state, it| {
            (
                it.spec().clone(),
                it.compaction().end_offset,
                it.segments().clone(),
                state.held_from(it),
            )
        })?;
        let mut pass = Pass {
            shard: self,
            key,
            spec,
            now: clock::now(),
            seed: fastrand::u64(..),
            last_offsets: HashMap::new(),
            progress: Compaction::default(),
            held_from,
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
            if let Some(key) = seen.record.key.filter(|_| seen.visibility == Visibility::Visible) {
                self.last_offsets.insert(self.hash(key), seen.offset);
            }
            ControlFlow::Continue(())
        })?;
        self.progress.end_offset = visited.next_offset;
        Ok(())
    }

    fn keeps(&mut self, Seen { offset, time, record, visibility, .. }: &Seen<'_>) -> bool {
        let age_ms = self.now.ms_since(*time);
        match record.key {
            _ if *offset >= self.progress.end_offset => true,
            _ if record.hidden => age_ms < TEST_MESSAGE_MS,
            _ if *visibility != Visibility::Visible => true,
            None => true,
            Some(key)
                if self.last_offsets.get(&self.hash(key)).is_some_and(|last| last > offset) =>
            {
                false
            }
            Some(_) if record.payload != Payload::Null => true,
            Some(_)
                if age_ms >= self.spec.config.tombstone_grace_ms && *offset < self.held_from =>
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
        if shard
            .look(key, |_, it| !it.gone_in(segment.base_offset..segment.end_offset).is_empty())?
        {
            return Ok(true);
        }
        let visited = shard.visit(key, segment.base_offset..segment.end_offset, |seen| {
            if self.keeps(seen) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        Ok(visited.next_offset < segment.end_offset)
    }

    /// Says whether it did.
    fn replace(&mut self, run: &[Segment], total: &mut Compacted) -> Result<bool, StoreError> {
        let (shard, read_end) = (self.shard, run[run.len() - 1].end_offset);
        let rewrite = Rewrite { key: self.key, run, cause: RewriteCause::Compaction, read_end };
        let Some(kept) = shard.rewrite(&rewrite, |seen| self.keeps(seen))? else {
            return Ok(false);
        };
        let removed =
            run.iter().map(|it| u64::from(it.records)).sum::<u64>() - u64::from(kept.records);
        total.removed_records += removed;
        total.freed_bytes += run.iter().map(|it| it.bytes).sum::<u64>().saturating_sub(kept.bytes);
        shard.stats().compacted_records.fetch_add(removed, Relaxed);
        Ok(true)
    }
}
