//! A shard's second thread. It does the slow disk work, so that commits need not wait for it.

use std::{
    collections::BTreeSet,
    fs, io,
    path::PathBuf,
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError},
    },
    thread::JoinHandle,
    time::Duration,
};

use mq_model::LogIndex;

use super::Shared;
use crate::{
    StoreError,
    checkpoint::{Checkpoint, Checkpoints},
    faults, files,
    segment::SegmentId,
};

const RETRY_INTERVAL: Duration = Duration::from_millis(500);

enum Job {
    Remove(Vec<SegmentId>),
    Save(Checkpoint, BTreeSet<PathBuf>),
}

/// A checkpoint that is on disk.
#[derive(Clone, Copy, Debug)]
pub struct Saved {
    pub applied: LogIndex,
    pub dedup_entries: u64,
}

pub struct Keeper {
    jobs: mpsc::Sender<Job>,
    thread: JoinHandle<()>,
}

impl Keeper {
    pub fn start(shared: &Arc<Shared>, checkpoints: Checkpoints) -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel();
        let thread = std::thread::Builder::new().name(format!("checkpoint-{}", shared.id));
        let shared = Arc::clone(shared);
        Ok(Self { jobs, thread: thread.spawn(move || run(&shared, checkpoints, &queue))? })
    }

    pub fn remove(&self, segments: Vec<SegmentId>) {
        if !segments.is_empty() {
            let _ = self.jobs.send(Job::Remove(segments));
        }
    }

    /// Syncs `written` and saves `checkpoint`, trying until it works. Then it tells the inbox.
    pub fn save(&self, checkpoint: Checkpoint, written: BTreeSet<PathBuf>) {
        let _ = self.jobs.send(Job::Save(checkpoint, written));
    }

    /// Waits for the jobs given so far, but not for one that keeps failing.
    pub fn finish(self) {
        drop(self.jobs);
        let _ = self.thread.join();
    }
}

fn run(shared: &Shared, mut checkpoints: Checkpoints, queue: &mpsc::Receiver<Job>) {
    let mut unsaved = None;
    let mut has_warned = false;
    loop {
        let job = match unsaved {
            Some(_) => queue.recv_timeout(RETRY_INTERVAL),
            None => queue.recv().map_err(|_| RecvTimeoutError::Disconnected),
        };
        match job {
            Ok(Job::Remove(segments)) => remove_segments(shared, &segments),
            Ok(Job::Save(checkpoint, written)) => match sync_segments(shared, &written) {
                Ok(()) => unsaved = Some(checkpoint),
                Err(error) => return stop_shard(shared, &error),
            },
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        let Some(checkpoint) = unsaved.take() else { continue };
        match shared.context.disk.with_reserve(|| checkpoints.save(&checkpoint)) {
            Ok(dedup_entries) => {
                has_warned = false;
                shared.inbox.checkpoint_saved(Saved { applied: checkpoint.applied, dedup_entries });
            }
            Err(error) => {
                if !std::mem::replace(&mut has_warned, true) {
                    tracing::error!(%error, shard = %shared.id, "a checkpoint failed and will be retried");
                }
                unsaved = Some(checkpoint);
            }
        }
    }
}

pub fn remove_segments(shared: &Shared, segments: &[SegmentId]) {
    let directory = &shared.segments_path;
    for path in segments.iter().flat_map(|id| [id.path(directory), id.index_path(directory)]) {
        if let Err(error) = files::if_present(fs::remove_file(&path)) {
            tracing::error!(%error, ?path, "an expired segment could not be deleted");
        }
        shared.context.findings.forget(&path);
        faults::crash("between-removals");
    }
}

fn sync_segments(shared: &Shared, written: &BTreeSet<PathBuf>) -> io::Result<()> {
    for path in written.iter().chain([&shared.segments_path]) {
        // Only a failure of the sync itself is final; running out of descriptors, say, is not.
        let mut tries = 0;
        let file = loop {
            match files::if_present(fs::File::open(path)) {
                Err(_) if tries < 60 => tries += 1,
                opened => break opened?,
            }
            std::thread::sleep(RETRY_INTERVAL);
        };
        if let Some(file) = file {
            faults::fail("fail-segment-sync")?;
            file.sync_all()?;
        }
    }
    Ok(())
}

/// After a failed sync the kernel may have dropped the pages, and a later sync would not say so.
/// The log still has the records, and only a replay writes them again.
fn stop_shard(shared: &Shared, error: &io::Error) {
    let cause = format!(
        "syncing a segment of shard {} failed ({error}); check the disk, then restart mq to recover from the command log",
        shared.id
    );
    tracing::error!("{cause}");
    shared.inbox.close(StoreError::Unavailable(cause));
}
