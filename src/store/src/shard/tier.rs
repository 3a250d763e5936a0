//! Moving segments to the archive: note the object, upload it, read it back, and only then free the file.

use std::ops::ControlFlow;

use mq_model::{
    Command, ObjectId, Partition, PartitionKey, Reply, Segment, StorageCommand, Timestamp,
};

use super::Shard;
use crate::{StoreError, faults, segment::SegmentId};

/// A segment that has had a record this lately is not closed for the archive's sake.
const PAUSE_MS: u64 = 2000;
/// The next object to delete is picked from this many.
const DELETE_CHOICES: usize = 1000;

/// Why a local segment can't be archived now.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Blocker {
    Damaged,
    TooYoung,
    Active,
}

impl Blocker {
    pub fn as_str(self) -> &'static str {
        ["damaged", "too_young", "active_segment"][self as usize]
    }
}

pub fn blocker_of(
    partition: &Partition,
    segment: &Segment,
    max_age_ms: u64,
    now: Timestamp,
) -> Option<Blocker> {
    let age_ms = now.ms_since(segment.last_time);
    if partition
        .damage()
        .range(..segment.end_offset)
        .any(|(_, it)| !it.is_discarded && it.end_offset > segment.base_offset)
    {
        Some(Blocker::Damaged)
    } else if age_ms < max_age_ms {
        Some(Blocker::TooYoung)
    } else {
        (age_ms < PAUSE_MS && !partition.is_closed(segment)).then_some(Blocker::Active)
    }
}

impl Shard {
    /// Deletes one object that is no longer needed, or archives one segment that is due. Says whether there was any.
    pub fn tend_archive(&self, now: Timestamp) -> Result<bool, StoreError> {
        let Some(archive) = &self.shared.context.archive else { return Ok(false) };
        archive.probe();
        // Any one, so that an object that can't be deleted does not keep the others.
        let garbage = Vec::from_iter(self.applied().state.garbage().take(DELETE_CHOICES));
        // A delete that fails is reported by the archive, and uploads go on.
        if let Some(object) = fastrand::choice(garbage)
            && let Some(_no_backup_runs) = self.shared.context.backup.try_lock()
            && !self.shared.context.hold.is_in_force()
            && archive.delete(object).is_ok()
        {
            faults::crash("after-object-deleted");
            return self.commit(Command::ForgetObject(object)).map(|_| true);
        }
        let due = self
            .applied()
            .state
            .partitions()
            .filter(|it| it.spec().config.is_tiered)
            .filter_map(|partition| {
                let is_due = |it: &&Segment| {
                    !it.is_archived()
                        && blocker_of(partition, it, partition.spec().config.local_age_ms, now)
                            .is_none()
                };
                partition
                    .segments()
                    .iter()
                    .find(is_due)
                    .map(|it| (partition.key(), *it, partition.is_closed(it)))
            })
            .min_by_key(|(_, segment, _)| segment.last_time);
        match due {
            None => Ok(false),
            Some((key, _, false)) => {
                self.commit(Command::Storage(key, StorageCommand::Seal)).map(|_| true)
            }
            Some((key, segment, true)) => self.upload(key, segment),
        }
    }

    fn upload(&self, key: PartitionKey, segment: Segment) -> Result<bool, StoreError> {
        let (id, step) =
            (SegmentId::of(key, &segment), |command| self.commit(Command::Storage(key, command)));
        self.flush(key, segment.end_offset)?;
        // It notes any damage, which then blocks the segment.
        self.visit(key, segment.base_offset..segment.end_offset, |_| ControlFlow::Continue(()))?;
        if self.record_damage()? {
            return Ok(true);
        }
        if !self.has_whole(id) {
            return Ok(false);
        }
        let object = segment.object(key).unwrap_or(ObjectId {
            key,
            base_offset: id.base_offset,
            generation: id.generation,
            token: fastrand::u64(..),
        });
        if segment.object(key).is_none()
            && step(StorageCommand::BeginUpload(object))? != Reply::Done
        {
            return Ok(true);
        }
        faults::crash("before-upload");
        if self.shared.context.archive()?.upload(object, &id.path(&self.shared.segments_path))? {
            faults::crash("after-upload");
            return step(StorageCommand::FinishUpload(object)).map(|_| true);
        }
        Ok(false)
    }
}
