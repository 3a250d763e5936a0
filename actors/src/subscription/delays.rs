//! The order in which delayed records become due.
//!
//! Due times are in the records themselves, on disk. For each lane that has some due, a window
//! holds the next few in memory, and is filled again from the segments when it runs out.

use std::{
    collections::{BTreeSet, HashMap},
    ops::ControlFlow,
};

use mq_model::{Lane, LaneKey, LaneSpan, Offset, PartitionKey, queue::Progress};
use mq_store::{Shard, StoreError};

const WINDOW_KEYS: usize = 64 * 1024;

/// By partition and lane. It is only a cache.
pub(super) type Windows = HashMap<(u32, Lane), Window>;

#[derive(Debug, Default)]
pub(super) struct Window {
    keys: BTreeSet<LaneKey>,
    /// Keys from here on did not fit.
    horizon: Option<LaneKey>,
    /// It has seen the records before this offset.
    scanned_to: Offset,
    /// The queue's start and the lane's cursor when it was last refreshed.
    progress: (Offset, LaneKey),
}

impl Window {
    /// Drops what has been taken, and adds what is new in `spans`, which are one lane's.
    pub fn refresh(
        &mut self,
        shard: &Shard,
        source: PartitionKey,
        progress: &Progress,
        spans: &[LaneSpan],
    ) -> Result<(), StoreError> {
        let Some(lane) = spans.first().map(|span| span.lane) else { return Ok(()) };
        let (start, cursor) = (progress.start(), progress.cursor(lane));
        // A seek can come from another node, or commit after it seemed to fail.
        let has_sought = start != self.progress.0 || cursor < self.progress.1;
        self.keys = self.keys.split_off(&cursor);
        if has_sought || self.keys.is_empty() && self.horizon.is_some() {
            *self = Self::default();
        }
        self.progress = (start, cursor);
        for span in spans {
            let untaken = progress
                .untaken(span)
                .filter(|_| self.horizon.is_none_or(|horizon| span.least < horizon));
            let Some(untaken) = untaken.filter(|untaken| untaken.end > self.scanned_to) else {
                continue;
            };
            shard.visit(source, untaken.start.max(self.scanned_to)..untaken.end, |seen| {
                let schedule = seen.schedule();
                if schedule.lane == lane
                    && progress.is_untaken(&schedule)
                    && self.horizon.is_none_or(|it| schedule.key < it)
                {
                    self.keys.insert(schedule.key);
                    if self.keys.len() > WINDOW_KEYS {
                        self.horizon = self.keys.pop_last();
                    }
                }
                ControlFlow::Continue(())
            })?;
        }
        self.scanned_to = spans.iter().map(|span| span.end_offset).fold(self.scanned_to, Ord::max);
        Ok(())
    }

    pub fn keys(&self) -> impl Iterator<Item = LaneKey> + Clone {
        self.keys.iter().copied()
    }

    /// The first key that is not in the window, if the lane has one.
    pub fn horizon(&self) -> Option<LaneKey> {
        self.horizon
    }
}
