//! Opening a shard: restore its checkpoint, replay its log, and compare its files with the result.

use std::{collections::BTreeSet, fs, io, path::Path, sync::Arc};

use mq_model::{Command, ShardId};

use super::{
    Applied, ShardStats, Shared, committer::Committer, flusher::Flusher, inbox::Inbox, saver,
};
use crate::{
    FindingKind, OpenError,
    checkpoint::Checkpoints,
    error::AtPath,
    files,
    log::CommandLog,
    segment::{self, SegmentId},
    store::Context,
};

pub(super) fn recover(
    id: ShardId,
    directory: &Path,
    context: &Arc<Context>,
) -> Result<(Arc<Shared>, Committer), OpenError> {
    let segments_path = directory.join("segments");
    files::create_directory(&segments_path).at(&segments_path)?;
    let mut log = CommandLog::open(&directory.join("log"), context)?;
    let (checkpoints, restored) =
        Checkpoints::open(directory, log.first_index(), &context.findings)?;
    let shared = Arc::new(Shared {
        id,
        segments_path,
        context: Arc::clone(context),
        applied: Applied { state: restored.state, index: restored.applied, ..Applied::default() }
            .into(),
        inbox: Inbox::default(),
        write_failure: None.into(),
        stats: ShardStats::default(),
    });

    let mut flusher = Flusher::new(&shared);
    // On a full disk the batches stay in memory, and the flusher's thread goes on trying.
    let mut can_write = true;
    log.replay(restored.applied, |entry| {
        let Ok(command) = Command::decode(&entry.command, entry.body) else { return false };
        let mut removed = Vec::new();
        shared.apply([(entry.time, command)], &mut removed);
        flusher.remove(&removed);
        can_write = can_write && flusher.write(false).is_ok();
        true
    })?;
    let _ = flusher.write(true);
    survey(&shared, &mut flusher).at(&shared.segments_path)?;

    let replayed = log.last_index().0 - restored.applied.0;
    if replayed > 0 {
        tracing::info!(shard = %id, commands = replayed, "replayed the command log");
    }
    let flusher =
        saver::start(&shared, checkpoints).and_then(|saver| flusher.start(saver)).at(directory)?;
    let needs_checkpoint = replayed > 0 || restored.needs_repair;
    let committer =
        Committer::new(&shared, log, flusher, restored.saved_dedup_entries, needs_checkpoint);
    Ok((shared, committer))
}

/// Cuts torn tails, and reports files that are missing, short or unknown.
fn survey(shared: &Shared, flusher: &mut Flusher) -> io::Result<()> {
    let (directory, findings) = (&shared.segments_path, &shared.context.findings);
    let mut unknown: BTreeSet<_> =
        files::list(directory)?.into_iter().map(|name| directory.join(name)).collect();
    let applied = shared.applied.read();
    for partition in applied.state.partitions() {
        for segment in partition.segments() {
            let id = SegmentId { key: partition.key(), base_offset: segment.base_offset };
            let path = id.path(directory);
            unknown.remove(&path);
            unknown.remove(&id.index_path(directory));
            // A power cut may have taken records that the last segment's term index still lists.
            if segment.end_offset < partition.end_offset() {
                unknown.remove(&id.terms_path(directory));
            }
            let expected = segment::HEADER_BYTES + segment.bytes;
            let actual =
                files::if_present(fs::metadata(&path))?.map_or(0, |metadata| metadata.len());
            if actual > expected {
                tracing::info!(
                    ?path,
                    bytes = actual - expected,
                    "cut a tail that was never synced"
                );
                files::open_for_writing(&path)?.set_len(expected)?;
            } else if actual < expected && applied.tails.of(id.key).is_empty() {
                let detail = format!(
                    "the segment has {actual} of its {expected} bytes; reads skip the rest"
                );
                findings.report(FindingKind::Damaged, &path, detail);
            }
        }
    }
    for path in unknown {
        if path.extension().is_some_and(|it| it == segment::terms::EXTENSION) {
            files::if_present(fs::remove_file(path))?;
            continue;
        }
        findings.report(FindingKind::UnknownFile, &path, "no stream has this file; kept");
        flusher.protect(path);
    }
    Ok(())
}
