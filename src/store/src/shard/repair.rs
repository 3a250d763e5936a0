//! Making a replica's files whole from the other replicas. It is the same work whether the node
//! is new, has been away, missed a compaction, or has a damaged disk.

use std::{collections::BTreeSet, fs, io::Write, ops::ControlFlow, path::Path, time::Duration};

use mq_model::{LogIndex, PartitionSpec, Segment, ShardState, StreamId, Target};

use super::{FileAnswer, FileRequest, Peers, Shard, Share, peer_reads::LOAN_BYTES};
use crate::{
    FindingKind, StoreError, files,
    segment::{Batch, Found, HEADER_BYTES, Medium, SegmentId, SegmentScan, SegmentWriter},
};

/// A compacted segment's file comes before its command, but not by this long.
const DRAFT_AGE: Duration = Duration::from_secs(60 * 60);

pub(super) fn local_segments(
    state: &ShardState,
) -> impl Iterator<Item = (SegmentId, &Segment, &PartitionSpec)> {
    state.partitions().flat_map(|it| {
        let local = it.segments().iter().filter(|segment| !segment.is_archived());
        local.map(|segment| (SegmentId::of(it.key(), segment), segment, it.spec()))
    })
}

fn sync_files(id: SegmentId, directory: &Path) -> std::io::Result<()> {
    [id.path(directory), id.index_path(directory), directory.to_owned()]
        .iter()
        .try_for_each(|path| files::if_present(files::sync(path)).map(drop))
}

impl Shard {
    pub(super) fn note_lack(&self, id: SegmentId) {
        if self.shared.share() == Share::Whole
            && self.replica().is_ok_and(|it| it.lacking.lock().insert(id))
        {
            tracing::warn!(file = ?id.path(self.segments_path()), "a segment is missing or damaged here; it is copied from another replica");
        }
    }

    /// Checks `extent` in `directory`, and copies what is not there as of log index `applied`.
    /// Gives the bytes copied, or `None` if the other replicas no longer have the segment.
    pub(super) fn repair_in(
        &self,
        directory: &Path,
        (id, extent, spec): (SegmentId, &Segment, &PartitionSpec),
        applied: LogIndex,
    ) -> Result<Option<u64>, StoreError> {
        let (Some(peers), context) = (self.peers(), &self.shared.context) else {
            return Ok(Some(0));
        };
        let mut scan = SegmentScan::new(
            Medium::local(&id.path(directory))?,
            directory,
            &context.findings,
            id,
            *extent,
        );
        let (mut holes, mut reached) = (Vec::new(), extent.base_offset);
        while let Some(found) = scan.next().transpose() {
            match found {
                Ok(Found::Batch(batch)) => reached = batch.header.end_offset(),
                Ok(Found::Damaged { offsets, .. }) => holes.push(offsets),
                Err(_) => {
                    holes.push(reached..extent.end_offset);
                    break;
                }
            }
        }
        let (mut writer, mut copied) = (SegmentWriter::new(directory), 0);
        for mut hole in holes.into_iter().filter(|_| !peers.voters().is_empty()) {
            while !hole.is_empty() {
                match self.borrow(
                    peers,
                    applied,
                    (id, Target::offset(hole.start), LOAN_BYTES),
                    false,
                )? {
                    FileAnswer::Batches(mut batches) => {
                        batches.retain(|it| it.header.base_offset < hole.end);
                        let Some(last) = batches.last() else { break };
                        let bytes = last.position + last.header.batch_bytes() - batches[0].position;
                        (hole.start, copied) = (last.header.end_offset(), copied + bytes);
                        self.check_open()?;
                        self.write_failure().map_or(Ok(()), Err)?;
                        writer.write_segment(id, spec, &batches)?;
                        peers.pace(bytes)?;
                    }
                    FileAnswer::Damaged { offsets, .. } => hole.start = offsets.end,
                    _ => return Ok(None),
                }
            }
        }
        sync_files(id, directory)?;
        Ok(Some(copied))
    }

    /// As [`Self::repair_in`] for a backup, for which the other nodes hold what they remove.
    /// Says whether the file is whole.
    pub(crate) fn repair_for_backup(
        &self,
        directory: &Path,
        segment @ (id, ..): (SegmentId, &Segment, &PartitionSpec),
        applied: LogIndex,
    ) -> Result<bool, StoreError> {
        let (mut nodes, path) =
            (self.peers().map(Peers::nodes).unwrap_or_default(), id.path(directory));
        while self.repair_in(directory, segment, applied)?.is_none() {
            let (Some(peers), Some(node)) = (self.peers(), nodes.pop()) else { return Ok(false) };
            // It may be a link to this node's own file.
            files::if_present(fs::remove_file(&path))?;
            let (mut file, mut position) = (fs::File::create(&path)?, 0);
            while let Ok(FileAnswer::Piece(piece)) =
                peers.ask(node, applied, FileRequest::Held { id, position })
                && !piece.is_empty()
            {
                file.write_all(&piece)?;
                position += piece.len() as u64;
            }
        }
        Ok(true)
    }

    /// Gives the bytes that it copied.
    fn repair(&self, id: SegmentId) -> Result<u64, StoreError> {
        let (found, applied) = {
            let applied = self.applied();
            let found = applied
                .state
                .partition(id.key)
                .ok()
                .and_then(|it| Some((*it.segment(id.base_offset)?, it.spec().clone())));
            (
                found.filter(|(it, _)| it.generation == id.generation && !it.is_archived()),
                applied.index,
            )
        };
        let Some((segment, spec)) = found else { return Ok(0) };
        let copied = self.repair_in(self.segments_path(), (id, &segment, &spec), applied)?;
        copied.ok_or_else(|| StoreError::Cluster("a segment changed while it was copied".into()))
    }

    /// Makes this node a replica, or repairs what it lacks as one. It blocks for long.
    pub fn fill(&self) -> Result<(), StoreError> {
        if self.shared.share() != Share::Whole {
            if self.shared.share() == Share::Nothing {
                self.set_share(Share::Filling)?;
            }
            let all: Vec<_> = local_segments(&self.applied().state).map(|(id, ..)| id).collect();
            self.replica()?.lacking.lock().extend(all);
            self.repair_lacking(false)?;
            self.set_share(Share::Whole)?;
        }
        self.repair_lacking(true)
    }

    fn repair_lacking(&self, is_news: bool) -> Result<(), StoreError> {
        let (lacking, mut outcome) = (&self.replica()?.lacking, Ok(()));
        let ids = lacking.lock().clone();
        for id in ids {
            match self.repair(id).or_else(|_| self.repair(id)) {
                Ok(copied) => {
                    lacking.lock().remove(&id);
                    if is_news && copied > 0 {
                        let detail = "the segment was missing or damaged, and has been copied from another replica";
                        self.shared.context.findings.report(
                            FindingKind::Repaired,
                            &id.path(self.segments_path()),
                            detail,
                        );
                    }
                }
                Err(StoreError::Closed) => return Err(StoreError::Closed),
                Err(error) => outcome = Err(error),
            }
        }
        outcome
    }

    /// Ends this node's being a replica. [`Self::survey`] then deletes the files.
    pub fn give_up(&self) -> Result<(), StoreError> {
        self.set_share(Share::Nothing)?;
        self.replica().map(|it| it.lacking.lock().clear())
    }

    /// Notes the files that are missing or short, and deletes those that the state has let go of.
    /// The state must be up to date. Files of streams after `last_stream` are no replica's, and stay.
    pub fn survey(&self, last_stream: StreamId) -> Result<(), StoreError> {
        let (directory, keeps) = (self.segments_path(), self.shared.share() != Share::Nothing);
        self.remove_former_log()?;
        if self.shared.spill.take_damage() {
            self.fetch_spilled(self.saved_index())
                .inspect_err(|_| self.shared.spill.note_damage())?;
        }
        let names = files::list(directory)?;
        let (mut known, mut sizes) = (BTreeSet::new(), Vec::new());
        let applied = self.applied();
        for partition in applied.state.partitions() {
            let unwritten = applied.tails.of(partition.key()).first();
            for segment in partition.segments().iter().filter(|it| keeps || it.is_archived()) {
                let id = SegmentId::of(partition.key(), segment);
                let is_written = !segment.is_archived()
                    && unwritten.is_none_or(|it| it.segment > segment.base_offset);
                known.insert(id);
                sizes.extend(is_written.then_some((id, HEADER_BYTES + segment.bytes)));
            }
        }
        drop(applied);
        for (id, expected) in sizes {
            if !fs::metadata(id.path(directory)).is_ok_and(|it| it.len() >= expected)
                && self.parts_of(id).is_some_and(|(it, ..)| !it.is_archived())
            {
                self.note_lack(id);
            }
        }
        let _no_backup_is_linking = self.shared.context.removals.read();
        for name in names {
            self.check_open()?;
            let (path, id) =
                (directory.join(&name), name.split('.').next().and_then(SegmentId::parse_stem));
            let is_young = || {
                fs::metadata(&path)
                    .and_then(|it| it.modified())
                    .is_ok_and(|at| !at.elapsed().is_ok_and(|age| age > DRAFT_AGE))
            };
            let may_be_committed = |id: SegmentId| {
                let is_newer = self.look(id.key, |_, it| {
                    it.segment(id.base_offset).is_some_and(|now| now.generation <= id.generation)
                });
                keeps && id.generation > 0 && is_newer.unwrap_or(false) && is_young()
            };
            match id.filter(|id| id.key.own_stream() <= last_stream) {
                Some(id) if known.contains(&id) || may_be_committed(id) => {}
                Some(_) => drop(files::if_present(fs::remove_file(path))?),
                None => self.shared.context.findings.report(
                    FindingKind::UnknownFile,
                    &path,
                    "no stream has this file; kept",
                ),
            }
        }
        Ok(())
    }

    /// The log that this node set aside when it started afresh may hold records that are deleted by now.
    fn remove_former_log(&self) -> std::io::Result<()> {
        let root = self.segments_path().ancestors().nth(3).unwrap_or(Path::new(""));
        let log = root.join(crate::home::FORMER).join(self.id().to_string()).join("raft");
        files::if_present(fs::remove_dir_all(log)).map(drop)
    }

    /// Gives a compacted segment to the other replicas. Its command deletes what it replaces, so a
    /// majority must have it first.
    pub(super) fn spread(
        &self,
        peers: &dyn Peers,
        id: SegmentId,
        segment: Segment,
    ) -> Result<(), StoreError> {
        let (mut nodes, applied, directory) =
            (peers.voters(), self.applied().index, self.segments_path());
        let needed = nodes.len().div_ceil(2);
        let mut scan = SegmentScan::new(
            Medium::local(&id.path(directory))?,
            directory,
            &self.shared.context.findings,
            id,
            segment,
        );
        let mut flow = ControlFlow::Continue(());
        while flow.is_continue() && nodes.len() >= needed {
            let (mut batches, mut bytes) = (Vec::new(), 0);
            while bytes < LOAN_BYTES
                && let Some(found) = scan.next()?
            {
                let Found::Batch(batch) = found else {
                    return Err(StoreError::Unavailable("a new segment was damaged".into()));
                };
                bytes += batch.header.batch_bytes();
                batches.push(batch);
            }
            flow = if batches.is_empty() { ControlFlow::Break(()) } else { flow };
            nodes.retain(|node| {
                peers
                    .ask(*node, applied, FileRequest::Keep { id, batches: batches.clone() })
                    .is_ok()
            });
        }
        (nodes.len() >= needed).then_some(()).ok_or_else(|| StoreError::Cluster(format!("too few replicas of shard {} took the compacted segment; see `mq cli cluster status`", self.id())))
    }

    pub(super) fn keep(&self, id: SegmentId, batches: &[Batch]) -> Result<(), StoreError> {
        let (spec, is_taken) = self.look(id.key, |_, it| {
            (
                it.spec().clone(),
                it.segment(id.base_offset).is_some_and(|now| now.generation >= id.generation),
            )
        })?;
        if is_taken || !batches.iter().all(Batch::is_intact) {
            return Err(StoreError::Cluster("the segment is outdated or damaged".into()));
        }
        self.write_failure().map_or(Ok(()), Err)?;
        let _: () = match batches {
            [] => sync_files(id, self.segments_path())?,
            _ => SegmentWriter::new(self.segments_path()).write_segment(id, &spec, batches)?,
        };
        Ok(())
    }
}
