//! Opening a shard: restore its checkpoint, replay its log, and compare its files with the result.

use std::{collections::BTreeSet, fs, io, path::Path, sync::Arc};

use mq_model::{Command, ShardId};

use super::{
    Applied, Shared, committer::Committer, flusher::Flusher, inbox::Inbox, replica::Replica,
    rewrite::DRAFTS, saver, schedule::Schedule,
};
use crate::{
    FindingKind, OpenError,
    checkpoint::Checkpoints,
    checkpoint::Restored,
    error::AtPath,
    files,
    log::CommandLog,
    segment::{self, SegmentId},
    spill::Spill,
    store::Context,
};

pub(super) fn recover(
    id: ShardId,
    directory: &Path,
    context: &Arc<Context>,
) -> Result<(Arc<Shared>, Committer), OpenError> {
    let mut log = CommandLog::open(&directory.join("log"), context)?;
    let (checkpoints, restored) =
        Checkpoints::open(directory, log.first_index(), &context.findings)?;
    let (mut schedule, saved) = (Schedule::after(&restored), restored.applied);
    let shared = Shared::new(id, directory, context, restored, None)?;
    let mut flusher = Flusher::new(&shared);
    // On a full disk the batches stay in memory, and the flusher's thread goes on trying.
    let mut can_write = true;
    log.replay(saved, |entry| {
        let Ok(command) = Command::decode(&entry.command, entry.body) else { return false };
        let mut removed = Vec::new();
        shared.apply([(entry.time, command)], None, &mut removed);
        flusher.remove(&removed);
        can_write = can_write && flusher.write(false).is_ok();
        true
    })?;
    let _ = flusher.write(true);
    survey(&shared, &mut flusher).at(&shared.segments_path)?;

    let replayed = log.last_index().0 - saved.0;
    if replayed > 0 {
        schedule.make_due();
        tracing::info!(shard = %id, commands = replayed, "replayed the command log");
    }
    let flusher =
        saver::start(&shared, checkpoints).and_then(|saver| flusher.start(saver)).at(directory)?;
    let committer = Committer::new(&shared, log, flusher, schedule);
    Ok((shared, committer))
}

impl Shared {
    pub(super) fn new(
        id: ShardId,
        directory: &Path,
        context: &Arc<Context>,
        restored: Restored,
        replica: Option<Replica>,
    ) -> Result<Arc<Self>, OpenError> {
        let segments_path = directory.join("segments");
        files::create_directory(&segments_path).at(&segments_path)?;
        files::if_present(fs::remove_dir_all(directory.join(DRAFTS))).at(directory)?;
        let spill = Spill::open(directory, restored.applied, context).at(directory)?;
        // One that a crash interrupted is not known of any more.
        let stats = Arc::<super::ShardStats>::default();
        stats.wipes.want(restored.applied);
        Ok(Arc::new(Self {
            spill,
            id,
            segments_path,
            context: Arc::clone(context),
            applied: Applied {
                state: restored.state,
                index: restored.applied,
                ..Applied::default()
            }
            .into(),
            inbox: Inbox::default(),
            piggybacks: Default::default(),
            write_failure: None.into(),
            wants_flush: false.into(),
            synced_index: 0.into(),
            saved_index: restored.applied.0.into(),
            stats,
            replica,
        }))
    }
}

/// Cuts torn tails, and reports files that are missing, short or unknown.
fn survey(shared: &Shared, flusher: &mut Flusher) -> io::Result<()> {
    let (directory, findings) = (&shared.segments_path, &shared.context.findings);
    let mut unknown: BTreeSet<_> =
        files::list(directory)?.into_iter().map(|name| directory.join(name)).collect();
    let (applied, mut incomplete) = (shared.applied.read(), BTreeSet::new());
    for partition in applied.state.partitions() {
        for segment in partition.segments() {
            let id = SegmentId::of(partition.key(), segment);
            let path = id.path(directory);
            unknown.remove(&id.index_path(directory));
            // A power cut may have taken records that the last segment's term index still lists.
            if partition.is_closed(segment) {
                unknown.remove(&id.terms_path(directory));
            }
            if segment.is_archived() {
                continue;
            }
            unknown.remove(&path);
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
                if !partition.damage().values().any(|it| it.end_offset == segment.end_offset) {
                    findings.report(FindingKind::Damaged, &path, detail);
                }
                incomplete.insert(id.key);
            }
        }
    }
    for path in unknown {
        // Compaction puts its file in place before it commits. If all that it would replace is there, that was the end of it.
        let id = path
            .file_stem()
            .and_then(|stem| SegmentId::parse_stem(stem.to_str()?))
            .filter(|id| !incomplete.contains(&id.key));
        let is_uncommitted = id.is_some_and(|id| {
            id.generation > 0
                && applied.state.partition(id.key).is_ok_and(|it| {
                    id.base_offset < it.first_offset()
                        || it
                            .segment(id.base_offset)
                            .is_some_and(|known| known.generation < id.generation)
                })
        });
        if is_uncommitted || path.extension().is_some_and(|it| it == segment::terms::EXTENSION) {
            files::if_present(fs::remove_file(path))?;
            continue;
        }
        findings.report(FindingKind::UnknownFile, &path, "no stream has this file; kept");
        flusher.protect(path);
    }
    Ok(())
}
