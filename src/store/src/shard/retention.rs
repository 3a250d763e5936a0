//! Carrying out retention: a trim up to the first held record, and a sweep of the segments after it.
//!
//! A sweep writes a segment anew with only the records that are still needed. So one held record
//! holds itself, and not all that came after it.

use std::{
    collections::HashMap,
    ops::ControlFlow,
    time::{Duration, Instant},
};

use mq_model::{
    Command, Consumer, LaneSpan, Needs, Offset, Partition, PartitionCommand, PartitionKey,
    Retention, RewriteCause, Segment, ShardState, StorageCommand, Target, Timestamp, Trim,
    limits::KIB,
};

use super::{
    Seen, Shard,
    rewrite::{Rewrite, with_small_neighbour},
};
use crate::{StoreError, clock};

/// Unless a limit presses, less than this is not worth a rewrite.
const WORTHWHILE_BYTES: u64 = 256 * KIB;
/// Nor is a segment that has had a record this lately.
const PAUSE_MS: u64 = 2000;
const ARCHIVE_REST: Duration = Duration::from_secs(30);

/// What a partition's sweeps remember, so that no segment is read again for nothing.
#[derive(Debug, Default)]
pub(super) struct Sweeps {
    /// By base offset.
    looks: HashMap<Offset, Look>,
    floor: Offset,
    resting_until: Option<Instant>,
    /// After the archive has failed a sweep.
    next_archive_read: Option<Instant>,
    /// After a wipe that failed.
    pub next_wipe: Option<Instant>,
}

/// How things stood when a segment was last read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Look {
    end_offset: Offset,
    most_needed: u64,
    is_expired: bool,
    is_pressed: bool,
}

/// A segment that is worth reading.
struct Candidate {
    segment: Segment,
    look: Look,
    /// Whether a limit wants its records, and not only `cleanup: acked`.
    is_over_limit: bool,
}

/// About how many of a span's records are delayed until `time` or later.
fn due_after(span: &LaneSpan, time: Timestamp) -> u64 {
    let (left, all) = (
        span.greatest.due.plus_ms(1).ms_since(time),
        span.greatest.due.ms_since(span.least.due) + 1,
    );
    let share = (u128::from(span.records) * u128::from(left.min(all))).div_ceil(all.into());
    if span.lane.is_delayed { share as u64 } else { 0 }
}

impl Sweeps {
    /// The first segment from `from` on that may have enough to remove. It reads nothing.
    fn candidate(
        &self,
        (state, partition): (&ShardState, &Partition),
        retention: &Retention,
        (from, room): (Offset, u64),
    ) -> Option<Candidate> {
        let (config, now) = (&partition.spec().config, clock::now());
        let is_pressed = room > 0
            || retention.is_over_size
            || retention.empties && partition.bytes() > config.max_bytes / 2;
        let floors = state.floors(partition, config.cleanup);
        let holds =
            |consumer: Consumer| floors.iter().any(|it| it.consumer == consumer && it.holds);
        // While the floor moves, trims take its segment.
        let is_stuck = room > 0 || retention.floor == self.floor;
        let segments = partition.lanes().filter(|(it, _)| {
            it.end_offset > from.max(retention.floor)
                && (is_stuck || it.base_offset > retention.floor)
        });
        for (segment, spans) in segments.filter(|_| partition.spec().owner.is_none()) {
            let is_expired = segment.last_time < retention.oldest_kept;
            let is_over_limit = is_expired || retention.is_over_size;
            if !is_over_limit && !retention.empties {
                return None;
            }
            let range = segment.base_offset.max(partition.first_offset())..segment.end_offset;
            let (least, most) =
                state.count_needs(partition, (range, spans), |it| !is_over_limit || holds(it));
            let delayed = spans.iter().map(|it| due_after(it, retention.oldest_kept));
            let delayed =
                if retention.empties || retention.is_over_size { 0 } else { delayed.sum() };
            let (least, (records, bytes)) = (least.max(delayed), partition.size_of(segment));
            let look = Look {
                end_offset: segment.end_offset,
                most_needed: most + delayed,
                is_expired,
                is_pressed,
            };
            let is_at_rest =
                partition.is_closed(segment) || now.ms_since(segment.last_time) >= PAUSE_MS;
            let is_worthwhile = least <= records / 2 && bytes >= WORTHWHILE_BYTES && is_at_rest;
            if least < records
                && (is_expired || is_pressed || is_worthwhile)
                && self.looks.get(&segment.base_offset).is_none_or(|last| look.has_news_since(last))
            {
                return Some(Candidate { segment: *segment, look, is_over_limit });
            }
        }
        None
    }
}

impl Look {
    /// Unless a limit presses, it waits until half has gone, so that all rewrites together are linear.
    fn has_news_since(&self, last: &Self) -> bool {
        self.end_offset != last.end_offset
            || (self.is_expired && !last.is_expired || self.is_pressed && !last.is_pressed)
            || self.most_needed < last.most_needed
                && (self.is_pressed || self.most_needed <= last.most_needed / 2)
    }
}

/// Which records of one segment a sweep keeps.
struct Keeping {
    retention: Retention,
    base_offset: Offset,
    is_over_limit: bool,
    by_holders: Needs,
    by_any: Needs,
    /// The size limit never takes the newest record, unless that is to make room.
    newest: Option<Offset>,
    /// Whether the age limit spares any of its records.
    has_young: bool,
    has_redeliveries: bool,
}

impl Keeping {
    fn keeps(&self, seen: &Seen<'_>) -> bool {
        let (schedule, retention) = (seen.schedule(), &self.retention);
        let is_over_limit = self.is_over_limit
            && (retention.is_over_size && Some(seen.offset) != self.newest
                || seen.time.max(schedule.key.due) < retention.oldest_kept);
        let is_consumed = || retention.empties && !self.by_any.has(&seen.record, &schedule);
        seen.offset < self.base_offset
            || seen.visibility == mq_model::Visibility::Redelivery
            || self.by_holders.has(&seen.record, &schedule)
            || !is_over_limit && !is_consumed()
    }

    fn keeps_nothing(&self) -> bool {
        let is_over_limit = self.is_over_limit && self.newest.is_none() && !self.has_young;
        self.by_holders.is_empty()
            && !self.has_redeliveries
            && (is_over_limit || self.retention.empties && self.by_any.is_empty())
    }
}

impl Shard {
    /// Where retention cuts the partition, if it removes anything. Its dry run goes by this too.
    pub fn plan_trim(
        &self,
        key: PartitionKey,
        retention: &Retention,
    ) -> Result<Option<Trim>, StoreError> {
        let (first, first_time, start) = self.look(key, |_, it| {
            (it.first_offset(), it.first_time(), it.segment_for(&retention.target).copied())
        })?;
        let Retention { target, floor, .. } = *retention;
        let wants_none = target.offset <= first
            && target.time <= first_time
            && target.position == Default::default();
        if floor <= first || wants_none {
            return Ok(None);
        }
        let mut trim = None;
        if start.is_some_and(|it| it.base_offset < floor) {
            trim = Some(self.locate_locally(key, target)?).filter(|it| it.first_offset <= floor);
        }
        let mut trim = trim.map_or_else(|| self.locate_locally(key, Target::offset(floor)), Ok)?;
        let last =
            self.look(key, |_, it| it.segment_for(&Target::offset(trim.first_offset)).copied())?;
        if let Some(segment) = last.filter(|it| it.hidden > 0) {
            let mut visible_end = Offset(0);
            self.visit(key, segment.base_offset..trim.first_offset, |seen| {
                if seen.record.is_visible(false) {
                    visible_end = seen.offset.plus(1);
                }
                ControlFlow::Continue(())
            })?;
            trim.visible_end = Some(visible_end);
        }
        Ok((trim.first_offset > first).then_some(trim))
    }

    /// An archived segment goes only whole, so that retention never waits for the archive.
    fn locate_locally(&self, key: PartitionKey, target: Target) -> Result<Trim, StoreError> {
        match self.look(key, |_, it| it.segment_for(&target).copied())? {
            Some(segment) if segment.is_archived() => Ok(Trim::at(segment.base_offset)),
            _ => self.locate(key, target),
        }
    }

    fn retention(&self, key: PartitionKey, room: u64) -> Result<Option<Retention>, StoreError> {
        self.look(key, |state, it| state.retention(it, &it.spec().config, clock::now(), room))
    }

    /// Removes now what retention would soon, for a publisher that needs `room` bytes. It blocks for long.
    pub fn make_room(&self, key: PartitionKey, room: u64) -> Result<(), StoreError> {
        let Some(retention) = self.retention(key, room)? else { return Ok(()) };
        if let Some(trim) = self.plan_trim(key, &retention)? {
            let expire = PartitionCommand::Expire { trim, revision: retention.revision };
            self.commit(Command::Partition(key, expire))?;
        }
        if self.has_room(key, room)? { Ok(()) } else { self.sweep(key, room) }
    }

    fn has_room(&self, key: PartitionKey, room: u64) -> Result<bool, StoreError> {
        self.look(key, |_, it| it.bytes() + room <= it.spec().config.max_bytes)
    }

    /// Removes what is not needed from behind a held record. It blocks for long.
    pub fn sweep(&self, key: PartitionKey, room: u64) -> Result<(), StoreError> {
        let lock = self.rewrite_lock(key);
        // A publisher does not wait for the whole of a compaction.
        let Some(mut sweeps) = lock.try_lock_for(Duration::from_secs(2)) else { return Ok(()) };
        if sweeps.resting_until.is_some_and(|at| at > Instant::now())
            || self.shared.context.disk.usage().is_full
        {
            return Ok(());
        }
        let (mut from, mut wasted) = (Offset(0), Duration::ZERO);
        // What comes meanwhile is for the next sweep, or this one might never end.
        let end = self.look(key, |_, it| it.end_offset())?;
        while let Some(retention) = self.retention(key, room)? {
            if from >= end || room > 0 && self.has_room(key, room)? {
                break;
            }
            let found = self
                .look(key, |state, it| sweeps.candidate((state, it), &retention, (from, room)))?;
            let Some(candidate) = found else {
                sweeps.floor = retention.floor;
                break;
            };
            let (started, base_offset) = (Instant::now(), candidate.segment.base_offset);
            from = candidate.segment.end_offset;
            // No publisher waits for the archive, and its failure keeps no local segment.
            let is_archived = candidate.segment.is_archived();
            let may_read = !is_archived
                || room == 0 && sweeps.next_archive_read.is_none_or(|at| at <= started);
            let outcome = self.sweep_segment(key, &retention, &candidate, (room, may_read));
            if outcome.is_err() && is_archived {
                sweeps.next_archive_read = Some(Instant::now() + ARCHIVE_REST);
                continue;
            }
            match outcome? {
                Some(true) => {}
                Some(false) => wasted += started.elapsed(),
                None => continue,
            }
            sweeps.looks.insert(base_offset, candidate.look);
        }
        sweeps.resting_until = Some(Instant::now() + 10 * wasted);
        self.look(key, |_, it| sweeps.looks.retain(|base, _| it.segment(*base).is_some()))
    }

    /// Says whether there was enough to remove, or gives `None` if the partition changed meanwhile.
    fn sweep_segment(
        &self,
        key: PartitionKey,
        retention: &Retention,
        &Candidate { segment, look, is_over_limit }: &Candidate,
        (room, may_read): (u64, bool),
    ) -> Result<Option<bool>, StoreError> {
        let base_offset = segment.base_offset;
        let keeping = || {
            self.look(key, |state, it| {
                let (now, spans) = it.lanes().find(|(it, _)| it.base_offset == base_offset)?;
                let needs = |by_any| state.needs(it, (base_offset..now.end_offset, spans), by_any);
                let is_last = now.end_offset == it.end_offset();
                let keeping = Keeping {
                    retention: *retention,
                    base_offset,
                    is_over_limit,
                    by_holders: needs(false),
                    by_any: if retention.empties { needs(true) } else { Needs::default() },
                    newest: (is_last && room == 0).then(|| Offset(now.end_offset.0 - 1)),

                    has_redeliveries: it.has_redeliveries(),
                    has_young: !retention.is_over_size
                        && (now.last_time >= retention.oldest_kept
                            || spans.iter().any(|it| due_after(it, retention.oldest_kept) > 0)),
                };

                (now.generation == segment.generation).then(|| (keeping, *now, it.is_closed(now)))
            })
        };
        let Some((kept, _, is_closed)) = keeping()? else { return Ok(None) };
        if !kept.keeps_nothing() {
            if !may_read {
                return Ok(None);
            }
            // The visit leaves out aborted records, which a rewrite drops too.
            let offsets = base_offset..segment.end_offset;
            let gone = self.look(key, |_, it| it.gone_in(offsets.clone()).count_within(offsets))?;
            let mut removed = segment.bytes * gone / u64::from(segment.records.max(1));
            let mut all = removed;
            self.visit(key, base_offset..segment.end_offset, |seen| {
                all += seen.stored_bytes();
                removed += if kept.keeps(seen) { 0 } else { seen.stored_bytes() };
                ControlFlow::Continue(())
            })?;
            let share = if look.is_expired {
                u64::MAX
            } else if look.is_pressed {
                8
            } else {
                2
            };
            if removed == 0 || removed.saturating_mul(share) < all {
                return Ok(Some(false));
            }
        }
        if !is_closed {
            self.commit(Command::Storage(key, StorageCommand::Seal))?;
        }
        // It may have grown until it was closed.
        let Some((kept, segment, true)) = keeping()? else { return Ok(None) };
        let read_end = if kept.keeps_nothing() { base_offset } else { segment.end_offset };
        let run = self.look(key, |_, it| with_small_neighbour(it, segment))?;
        let cause = RewriteCause::Retention { revision: retention.revision };
        let new =
            self.rewrite(&Rewrite { key, run: &run, cause, read_end }, |seen| kept.keeps(seen))?;
        Ok(new.map(|_| true))
    }
}
