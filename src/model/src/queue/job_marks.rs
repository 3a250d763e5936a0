//! Which of a partition's jobs are cancelled, and which have a new time.
//!
//! Records never change, so this lies beside them. All of the partition's queues go by it, also after a seek.

use std::{collections::BTreeMap, ops::Range};

use serde::{Deserialize, Serialize};

use super::Found;
use crate::{Lane, Offset, OffsetSet, Timestamp};

pub(super) const BLOCK_OFFSETS: u64 = u64::BITS as u64;

/// A job's new time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NewTime {
    pub job: Found,
    pub due: Timestamp,
}

impl NewTime {
    pub fn offset(&self) -> Offset {
        self.job.schedule.key.offset
    }

    /// The time in its record.
    fn first_due(&self) -> Timestamp {
        self.job.schedule.key.due
    }
}

/// The marks of 64 consecutive offsets. It is one row.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobBlock {
    /// Its first offset, divided by 64.
    pub index: u64,
    /// The number of its last change, by which site replication finds what is new.
    pub revision: u64,
    /// A bit for each offset. They are by lane, so that a lane can be counted without reading it.
    pub cancelled: Vec<(Lane, u64)>,
    pub new_times: Vec<NewTime>,
    /// A bit for each cancelled job that may be a dead letter too, and so outlive its record.
    pub maybe_dead: u64,
}

impl JobBlock {
    /// The bits of the offsets in `range`.
    fn mask(&self, range: &Range<Offset>) -> u64 {
        let from = |offset: Offset| {
            let before = offset.0.saturating_sub(self.index * BLOCK_OFFSETS).min(BLOCK_OFFSETS);
            u64::MAX.unbounded_shl(before as u32)
        };
        from(range.start) & !from(range.end)
    }

    fn is_cancelled(&self, offset: Offset) -> bool {
        self.cancelled.iter().any(|(_, bits)| bits & bit_of(offset) != 0)
    }
}

fn bit_of(offset: Offset) -> u64 {
    1 << (offset.0 % BLOCK_OFFSETS)
}

#[derive(Clone, Debug, Default)]
pub struct JobMarks {
    blocks: BTreeMap<u64, JobBlock>,
    /// The highest of the blocks'.
    revision: u64,
    new_times: usize,
    maybe_dead: usize,
}

impl JobMarks {
    pub fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn is_cancelled(&self, offset: Offset) -> bool {
        self.block(offset.0 / BLOCK_OFFSETS).is_some_and(|it| it.is_cancelled(offset))
    }

    /// It also knows of records that have left the stream.
    pub(super) fn forbids_redrive(&self, offset: Offset) -> bool {
        self.block(offset.0 / BLOCK_OFFSETS)
            .is_some_and(|it| it.is_cancelled(offset) || it.maybe_dead & bit_of(offset) != 0)
    }

    /// The jobs whose new time is before their first, which their lanes would come to too late.
    pub(crate) fn brought_forward(&self) -> impl Iterator<Item = Found> {
        let all = self.blocks.values().flat_map(|it| &it.new_times);
        all.filter(|it| it.due < it.first_due()).map(|it| it.job)
    }

    pub fn new_time(&self, offset: Offset) -> Option<Timestamp> {
        let times = &self.block(offset.0 / BLOCK_OFFSETS)?.new_times;
        times.iter().find(|it| it.offset() == offset).map(|it| it.due)
    }

    /// Up to `count` of the blocks that have changed after `revision`, in the order of their changes.
    pub fn changed_after(&self, revision: u64, count: usize) -> Vec<JobBlock> {
        if revision >= self.revision {
            return Vec::new();
        }
        let mut changed = Vec::from_iter(self.blocks.values().filter(|it| it.revision > revision));
        changed.sort_unstable_by_key(|it| it.revision);
        changed.into_iter().take(count).cloned().collect()
    }

    pub(crate) fn block(&self, index: u64) -> Option<&JobBlock> {
        self.blocks.get(&index)
    }

    pub(crate) fn indexes(&self) -> impl Iterator<Item = u64> {
        self.blocks.keys().copied()
    }

    pub fn count_new_times(&self) -> usize {
        self.new_times
    }

    fn blocks_in(&self, range: &Range<Offset>) -> impl Iterator<Item = &JobBlock> + use<'_> {
        let end = range.end.0.div_ceil(BLOCK_OFFSETS);
        self.blocks.range((range.start.0 / BLOCK_OFFSETS).min(end)..end).map(|(_, it)| it)
    }

    pub(super) fn count_cancelled(&self, lane: Lane, range: &Range<Offset>) -> u64 {
        let count = |block: &JobBlock| {
            let bits = block.cancelled.iter().find(|it| it.0 == lane).map_or(0, |it| it.1);
            u64::from((bits & block.mask(range)).count_ones())
        };
        self.blocks_in(range).map(count).sum()
    }

    /// The offsets in `range` that have a mark.
    pub(crate) fn marked(&self, range: Range<Offset>) -> OffsetSet {
        let mut marked = OffsetSet::default();
        for block in self.blocks_in(&range) {
            let all = (0..BLOCK_OFFSETS).map(|bit| Offset(block.index * BLOCK_OFFSETS + bit));
            let moved = block.new_times.iter().map(NewTime::offset);
            let offsets = all.filter(|it| block.is_cancelled(*it)).chain(moved);
            offsets.filter(|it| range.contains(it)).for_each(|it| marked.add(it));
        }
        marked
    }

    /// Puts a block in the place of the one with its index.
    pub(crate) fn put(&mut self, block: JobBlock) {
        let old = self.blocks.remove(&block.index).unwrap_or_default();
        self.new_times = self.new_times + block.new_times.len() - old.new_times.len();
        self.revision = self.revision.max(block.revision);
        self.maybe_dead =
            self.maybe_dead + usize::from(block.maybe_dead != 0) - usize::from(old.maybe_dead != 0);
        if !block.cancelled.is_empty() || !block.new_times.is_empty() || block.maybe_dead != 0 {
            self.blocks.insert(block.index, block);
        }
    }

    /// The block of `offset` once its job has `new_time`, or without one is cancelled.
    pub(crate) fn changed(
        &self,
        (offset, lane): (Offset, Lane),
        (new_time, may_be_dead): (Option<NewTime>, bool),
        revision: u64,
    ) -> JobBlock {
        let (index, bit) = (offset.0 / BLOCK_OFFSETS, bit_of(offset));
        let mut block =
            JobBlock { index, revision, ..self.block(index).cloned().unwrap_or_default() };
        block.new_times.retain(|it| it.offset() != offset);
        match (new_time, block.cancelled.iter_mut().find(|it| it.0 == lane)) {
            (Some(time), _) => block.new_times.push(time),
            (None, Some((_, bits))) => *bits |= bit,
            (None, None) => block.cancelled.push((lane, bit)),
        }
        block.maybe_dead |= if may_be_dead && new_time.is_none() { bit } else { 0 };
        block.cancelled.shrink_to_fit();
        block.new_times.shrink_to_fit();
        block
    }

    /// The blocks that change when the records in `range` are gone.
    pub(crate) fn without(&self, range: Range<Offset>) -> Vec<JobBlock> {
        let cut = |old: &JobBlock| {
            let mut block = old.clone();
            block.cancelled.iter_mut().for_each(|(_, bits)| *bits &= !old.mask(&range));
            block.cancelled.retain(|(_, bits)| *bits != 0);
            block.new_times.retain(|it| !range.contains(&it.offset()));
            block
        };
        self.blocks_in(&range).map(cut).collect()
    }

    /// The blocks that change when there are no dead letters any more.
    pub(crate) fn without_dead(&self) -> Vec<JobBlock> {
        let marked = self.blocks.values().filter(|it| it.maybe_dead != 0).take(self.maybe_dead);
        marked.map(|it| JobBlock { maybe_dead: 0, ..it.clone() }).collect()
    }

    /// The blocks that change when the new times that no longer matter are forgotten.
    pub(crate) fn without_past(&self, now: Timestamp) -> Vec<JobBlock> {
        let is_past = |it: &NewTime| it.due.max(it.first_due()) <= now;
        let changed = self.blocks.values().filter(|it| it.new_times.iter().any(is_past));
        let mut blocks = Vec::from_iter(changed.cloned());
        blocks.iter_mut().for_each(|block| block.new_times.retain(|it| !is_past(it)));
        blocks
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_are_found_counted_and_removed_as_in_a_plain_map() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut marks, mut plain) = (JobMarks::default(), BTreeMap::new());
            let lane_of = |it: Offset| Lane { priority: (it.0 % 3) as u8, is_delayed: false };
            for revision in 1..200 {
                let (offset, due) = (Offset(rng.u64(..300)), Timestamp(rng.i64(..)));
                let range = offset..offset.plus(rng.u64(..150));
                if rng.u8(..20) == 0 {
                    marks.without(range.clone()).into_iter().for_each(|it| marks.put(it));
                    plain.retain(|it, _| !range.contains(it));
                } else if plain.get(&offset) != Some(&None) {
                    let schedule = crate::Schedule::of(&Default::default(), offset, due);
                    let time =
                        rng.bool().then_some(NewTime { job: Found { schedule, key: None }, due });
                    marks.put(marks.changed((offset, lane_of(offset)), (time, false), revision));
                    plain.insert(offset, time.map(|it| it.due));
                }
                let (lane, within) = (lane_of(offset), || plain.range(range.clone()));
                let cancelled = within().filter(|(it, due)| due.is_none() && lane_of(**it) == lane);
                assert_eq!(
                    marks.count_cancelled(lane, &range),
                    cancelled.count() as u64,
                    "seed {seed}"
                );
                assert!(
                    marks.marked(range.clone()).offsets().eq(within().map(|it| *it.0)),
                    "seed {seed}"
                );
                assert_eq!(
                    marks.new_time(offset),
                    plain.get(&offset).copied().flatten(),
                    "seed {seed}"
                );
                assert_eq!(
                    marks.count_new_times(),
                    plain.values().flatten().count(),
                    "seed {seed}"
                );
            }
        }
    }
}
