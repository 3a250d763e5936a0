//! A shard's second thread, and the only one that changes segment files: it writes tails out, and
//! deletes what has been removed.

use std::{fs, io, path::PathBuf, sync::Arc, sync::atomic::Ordering::Relaxed};

use mq_model::PartitionKey;

use super::{Share, Shared, saver::Saver, worker::Worker};
use crate::{
    checkpoint::Checkpoint,
    faults, files,
    segment::{SegmentId, SegmentWriter},
};

pub enum FlushJob {
    /// Some tail is due to be written.
    Write,
    Remove(Vec<Removal>),
    /// Write all tails, and pass the checkpoint on to be saved.
    Checkpoint(Checkpoint),
}

pub struct Removal {
    pub id: SegmentId,
    pub keeps_indexes: bool,
}

pub struct Flusher {
    shared: Arc<Shared>,
    writer: SegmentWriter,
}

impl Flusher {
    pub(super) fn new(shared: &Arc<Shared>) -> Self {
        Self { shared: Arc::clone(shared), writer: SegmentWriter::new(&shared.segments_path) }
    }

    pub fn protect(&mut self, stranger: PathBuf) {
        self.writer.protect(stranger);
    }

    /// Writes the tails that are due, or all of them.
    pub fn write(&mut self, all: bool) -> io::Result<()> {
        let applied = self.shared.applied.read();
        let keys = if all { applied.tails.all() } else { applied.tails.due() };
        drop(applied);
        keys.into_iter().try_for_each(|key| self.write_tail(key))?;
        while let Some(path) =
            self.shared.context.disk.with_reserve(|| self.shared.spill.write_next())?
        {
            self.writer.sync_later(path.parent().map(Into::into).into_iter().chain([path]));
        }
        Ok(())
    }

    fn write_tail(&mut self, key: PartitionKey) -> io::Result<()> {
        let applied = self.shared.applied.read();
        let batches = applied.tails.of(key).to_vec();
        let spec = applied.state.partition(key).map(|partition| partition.spec().clone());
        drop(applied);
        // Asked after the batches are taken, so that a replica that is being filled misses none.
        if let Some(spec) = spec.ok().filter(|_| self.shared.share() != Share::Nothing) {
            self.shared.context.disk.with_reserve(|| self.writer.write(key, &spec, &batches))?;
        }
        let last = batches.last().map(|batch| batch.header.base_offset);
        self.shared.applied.write().tails.release(key, |_, base_offset| Some(base_offset) <= last);
        Ok(())
    }

    /// Compaction and tiering remove segments from the middle. A tail can have no gap, so what it
    /// has of earlier ones is written first. If that fails, it stays whole for the next try.
    fn clear_tail_of(&mut self, id: SegmentId) {
        let oldest = self.shared.applied.read().tails.of(id.key).first().map(|it| it.segment);
        if oldest.is_none_or(|oldest| oldest >= id.base_offset) || self.write_tail(id.key).is_ok() {
            let tails = &mut self.shared.applied.write().tails;
            tails.release(id.key, |segment, _| segment <= id.base_offset);
        }
    }

    /// The commands that removed `segments` must be synced, or a power cut could undo them.
    pub fn remove(&mut self, segments: &[Removal]) {
        let shared = Arc::clone(&self.shared);
        let directory = &shared.segments_path;
        let _no_backup_is_linking = shared.context.removals.read();
        for Removal { id, keeps_indexes } in segments {
            if shared.context.hold.is_in_force() {
                // If this fails, the backup asks another replica.
                let _ =
                    self.write_tail(id.key).and_then(|()| shared.context.hold.keep(*id, directory));
            }
            self.clear_tail_of(*id);
            let paths = [id.path(directory), id.index_path(directory), id.terms_path(directory)];
            for path in paths.into_iter().take(if *keeps_indexes { 1 } else { 3 }) {
                if let Err(error) = files::if_present(fs::remove_file(&path)) {
                    tracing::error!(%error, ?path, "an expired segment could not be deleted");
                }
                self.shared.context.findings.forget(&path);
                faults::crash("between-removals");
            }
        }
    }

    pub fn start(mut self, saver: Saver) -> io::Result<Worker<FlushJob>> {
        let mut waiting = None;
        Worker::start(format!("flush-{}", self.shared.id), move |job| {
            faults::stall("stall-flush");
            match job {
                Some(FlushJob::Remove(segments)) => self.remove(&segments),
                Some(FlushJob::Checkpoint(checkpoint)) => waiting = Some(checkpoint),
                Some(FlushJob::Write) | None => {}
            }
            let was_failing = self.shared.write_failure.lock().is_some();
            let outcome = self.write(
                self.shared.wants_flush.swap(false, Relaxed) || was_failing || waiting.is_some(),
            );
            if let Some(checkpoint) = waiting.take_if(|_| outcome.is_ok()) {
                saver.send((checkpoint, self.writer.take_unsynced()));
            }
            if let (Err(error), false) = (&outcome, was_failing) {
                tracing::error!(%error, shard = %self.shared.id, "writing a segment failed; refusing publishes until it works");
            }
            let is_done = outcome.is_ok();
            *self.shared.write_failure.lock() = outcome.err().map(Into::into);
            is_done
        })
    }
}
