//! When a shard takes its checkpoints.

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use mq_model::limits::MIB;

use super::{Shared, flusher::FlushJob, saver::Saved};
use crate::checkpoint::{Checkpoint, Restored};

/// These bound how much a restart has to replay.
const CHECKPOINT_BYTES: u64 = 64 * MIB;
const CHECKPOINT_AFTER: Duration = Duration::from_secs(10);
const CHECKPOINT_WHEN_IDLE_FOR: Duration = Duration::from_secs(1);
/// A checkpoint frees log files to be written over, which is twice as fast as growing new ones.
/// So one is taken after this much already, as long as that takes only a small share of the time.
const EARLY_BYTES: u64 = 16 * MIB;
const EARLY_TIME_SHARE: u32 = 10;
/// With this much logged while a checkpoint is being saved, commits slow down to let it finish.
const BACKLOG_BYTES: u64 = 2 * CHECKPOINT_BYTES;

/// Work that has been put off since some time.
#[derive(Clone, Copy, Debug)]
pub struct Backlog {
    pub since: Instant,
    pub bytes: u64,
}

pub fn add_to(backlog: &mut Option<Backlog>, bytes: u64) {
    backlog.get_or_insert_with(|| Backlog { since: Instant::now(), bytes: 0 }).bytes += bytes;
}

pub struct Schedule {
    /// What is logged and not yet part of a checkpoint.
    pub unsaved: Option<Backlog>,
    pub is_saving: bool,
    /// `None` makes the next checkpoint write the dedup journal afresh.
    pub saved_dedup_entries: Option<u64>,
    last_commit: Instant,
    last_start: Instant,
    /// From when the next checkpoint may be an early one.
    early_from: Instant,
}

impl Schedule {
    pub fn after(restored: &Restored) -> Self {
        let mut schedule = Self {
            unsaved: None,
            is_saving: false,
            saved_dedup_entries: restored.saved_dedup_entries,
            last_commit: Instant::now(),
            last_start: Instant::now(),
            early_from: Instant::now(),
        };
        if restored.needs_repair {
            schedule.make_due();
        }
        schedule
    }

    pub fn add(&mut self, bytes: u64) {
        self.last_commit = Instant::now();
        add_to(&mut self.unsaved, bytes);
    }

    pub fn make_due(&mut self) {
        self.add(CHECKPOINT_BYTES);
    }

    pub fn deadline(&self) -> Option<Instant> {
        let unsaved = self.unsaved.filter(|_| !self.is_saving)?;
        let latest =
            (self.last_commit + CHECKPOINT_WHEN_IDLE_FOR).min(unsaved.since + CHECKPOINT_AFTER);
        Some(match unsaved.bytes {
            CHECKPOINT_BYTES.. => unsaved.since,
            EARLY_BYTES.. => latest.min(self.early_from),
            _ => latest,
        })
    }

    pub fn is_far_ahead(&self) -> bool {
        self.is_saving && self.unsaved.is_some_and(|unsaved| unsaved.bytes >= BACKLOG_BYTES)
    }

    pub(super) fn start(&mut self, shared: &Shared) -> FlushJob {
        let mut applied = shared.applied.write();
        let index = applied.index;
        shared.spill.seal(index);
        (self.unsaved, self.is_saving, self.last_start) = (None, true, Instant::now());
        FlushJob::Checkpoint(Checkpoint::take(&mut applied.state, index, self.saved_dedup_entries))
    }

    pub(super) fn finish(&mut self, shared: &Shared, saved: Saved) {
        shared.stats.checkpoints.fetch_add(1, Relaxed);
        self.early_from = self.last_start + EARLY_TIME_SHARE * self.last_start.elapsed();
        (self.is_saving, self.saved_dedup_entries) = (false, Some(saved.dedup_entries));
    }
}
