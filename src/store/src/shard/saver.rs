//! A shard's third thread. It syncs segments and saves checkpoints, which is slow.

use std::{
    collections::BTreeSet,
    fs::File,
    io,
    path::PathBuf,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use mq_model::LogIndex;

use super::{Shared, worker::Worker};
use crate::{
    checkpoint::{Checkpoint, Checkpoints},
    faults, files,
};

/// Takes a checkpoint with the files to sync before it, and tells the inbox when it is saved.
pub type Saver = Worker<(Checkpoint, BTreeSet<PathBuf>)>;

/// A checkpoint that is on disk.
#[derive(Clone, Copy, Debug)]
pub struct Saved {
    pub applied: LogIndex,
    pub dedup_entries: u64,
}

pub(super) fn start(shared: &Arc<Shared>, mut checkpoints: Checkpoints) -> io::Result<Saver> {
    let (shared, mut unsaved) = (Arc::clone(shared), None);
    Worker::start(
        format!("checkpoint-{}", shared.id),
        move |job: Option<(Checkpoint, BTreeSet<PathBuf>)>| {
            let is_first_try = job.is_some();
            let Some((checkpoint, mut written)) =
                job.or(unsaved.take()).filter(|_| shared.inbox.failure().is_none())
            else {
                return true;
            };
            let saved = sync_segments(&shared, &mut written)
                .and_then(|()| shared.context.disk.with_reserve(|| checkpoints.save(&checkpoint)));
            match saved {
                Ok(dedup_entries) => {
                    debug_assert!(
                        shared.saved_index.load(Relaxed) <= checkpoint.applied.0,
                        "no checkpoint replaces a later one"
                    );
                    shared.saved_index.store(checkpoint.applied.0, Relaxed);
                    shared
                        .inbox
                        .checkpoint_saved(Saved { applied: checkpoint.applied, dedup_entries });
                }
                Err(error) => {
                    if is_first_try {
                        tracing::error!(%error, shard = %shared.id, "a checkpoint failed, so the log is kept");
                    }
                    unsaved = Some((checkpoint, written));
                }
            }
            unsaved.is_none()
        },
    )
}

fn sync_segments(shared: &Shared, written: &mut BTreeSet<PathBuf>) -> io::Result<()> {
    for path in written.iter().chain([&shared.segments_path]) {
        if let Some(file) = files::if_present(File::open(path))? {
            let synced = faults::fail("fail-segment-sync").and_then(|()| file.sync_all());
            synced.inspect_err(|error| stop_shard(shared, error))?;
        }
    }
    written.clear();
    Ok(())
}

/// After a failed sync the kernel may have dropped the pages, and a later sync would not say so.
/// The log still has the records, and only a replay writes them again.
fn stop_shard(shared: &Shared, error: &io::Error) {
    let cause = format!(
        "syncing a segment of shard {} failed ({error}); check the disk, then restart mq to \
         recover from the command log",
        shared.id
    );
    tracing::error!("{cause}");
    shared.inbox.fail(cause);
}
