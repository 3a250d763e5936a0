//! Looking for damage before a reader meets it, and recording what is found.

use std::{
    fs::File,
    ops::{ControlFlow, Range},
    os::unix::fs::FileExt,
    sync::atomic::Ordering::Relaxed,
};

use mq_model::{
    Command, ObjectId, Offset, PartitionKey, Refusal, Segment, StorageCommand, Target, limits::KIB,
};

use super::{Shard, read::Source};
use crate::{
    Finding, FindingKind, StoreError,
    archive::is_denial,
    clock, files,
    segment::{self, Found, SegmentId, index},
};

/// What opening a file is taken to cost.
const FILE_BYTES: u64 = 32 * KIB;
/// An older segment is dropped from the page cache first, so that it is the disk that is checked.
const COLD_MS: u64 = 60 * 60 * 1000;

/// How far a shard has been checked.
pub type Scrubbed = Option<(PartitionKey, Offset)>;

impl Shard {
    /// Checks about `bytes` from `at` on, and says whether there is more.
    pub fn scrub(&self, at: &mut Scrubbed, bytes: u64) -> Result<bool, StoreError> {
        let mut spent = 0;
        while spent < bytes {
            if self.share() != super::Share::Whole {
                return Ok(false);
            }
            let next =
                self.applied().state.partitions_from(at.map(|(key, _)| key)).find_map(|it| {
                    let from = at
                        .filter(|(key, _)| *key == it.key())
                        .map_or(Offset(0), |(_, offset)| offset);
                    it.segment_for(&Target::offset(from)).map(|segment| {
                        (
                            it.key(),
                            *segment,
                            from.max(segment.base_offset).max(it.first_offset()),
                            from <= segment.base_offset,
                        )
                    })
                });
            let Some((key, segment, from, is_new)) = next else { return Ok(false) };
            // Whatever fails, the next turn goes on after this segment.
            (*at, spent) = (Some((key, segment.end_offset)), spent + FILE_BYTES);
            let view = self.view(key, &Target::offset(from), 1)?;
            let Source::File(extent) = view.source else { continue };
            let has_content = match extent.object(key).filter(|_| extent.is_archived()) {
                // All nodes share the object, so only the leader downloads it.
                Some(object) => {
                    (!is_new || self.check_object(object, extent)?)
                        && self.peers().is_none_or(|peers| peers.leader_term().is_ok())
                }
                None if is_new => self.check_files(key, extent).map(|()| true)?,
                None => true,
            };
            if !has_content {
                continue;
            }
            let stopped =
                self.scan(key, Source::File(extent), &Target::offset(from), |found| match found {
                    Found::Batch(batch) if spent >= bytes && batch.header.base_offset > from => {
                        ControlFlow::Break(batch.header.base_offset)
                    }
                    Found::Batch(batch) => {
                        spent += batch.header.batch_bytes();
                        self.stats().scrubbed_bytes.fetch_add(batch.header.batch_bytes(), Relaxed);
                        ControlFlow::Continue(())
                    }
                    Found::Damaged { .. } => ControlFlow::Continue(()),
                })?;
            *at = stopped.break_value().map(|offset| (key, offset)).or(*at);
        }
        Ok(true)
    }

    /// Says whether the archive has all of a segment, and reports it if not.
    fn check_object(&self, object: ObjectId, extent: Segment) -> Result<bool, StoreError> {
        let (archive, findings) = (self.shared.context.archive()?, &self.shared.context.findings);
        let path = SegmentId::of(object.key, &extent).path(&self.shared.segments_path);
        let expected = segment::HEADER_BYTES + extent.bytes;
        archive.uncache(object);
        let problem = match archive.size(object) {
            Ok(Some(size)) if size == expected => {
                findings.forget(&path);
                return Ok(true);
            }
            Ok(size) => format!("the archive has {} of its {expected} bytes", size.unwrap_or(0)),
            Err(error) if is_denial(&error) => {
                "the archive denies access to it, so it is missing or a permission is".to_owned()
            }
            Err(error) => return Err(error.into()),
        };
        if self.look(object.key, |_, it| it.segment(extent.base_offset) == Some(&extent))? {
            let detail = format!("{problem}; put the object back, or purge past it");
            findings.report(FindingKind::Damaged, &path, detail);
        }
        Ok(false)
    }

    /// Repairs a local segment's header and index.
    fn check_files(&self, key: PartitionKey, extent: Segment) -> Result<(), StoreError> {
        let (id, directory, findings) = (
            SegmentId::of(key, &extent),
            &self.shared.segments_path,
            &self.shared.context.findings,
        );
        let path = id.path(directory);
        let Some(file) = files::if_present(File::options().read(true).write(true).open(&path))?
        else {
            return Ok(());
        };
        if clock::now().ms_since(extent.last_time) >= COLD_MS {
            files::uncache(&file, 0);
        }
        if segment::read_header(&path)?.is_none() {
            file.write_all_at(&self.look(key, |_, it| id.header(it.spec()))?, 0)
                .and_then(|()| file.sync_data())?;
            findings.report(
                FindingKind::Repaired,
                &path,
                "the file's header was damaged and has been written again",
            );
        }
        if !index::is_whole(&id.index_path(directory), extent.bytes)? {
            segment::SegmentScan::new(segment::Medium::File(file), directory, findings, id, extent)
                .rebuild_index()?;
        }
        Ok(())
    }

    /// Commits the damage that readers and the scrubber have found, and says whether there was any.
    pub fn record_damage(&self) -> Result<bool, StoreError> {
        let (findings, mut has_any) = (&self.shared.context.findings, false);
        for finding in findings.list() {
            let Some((key, offsets)) =
                finding.offsets.clone().filter(|(key, _)| self.look(*key, |_, _| ()).is_ok())
            else {
                continue;
            };
            self.commit(Command::Storage(key, StorageCommand::NoteDamage(offsets)))?;
            findings.remove(&finding);
            has_any = true;
        }
        Ok(has_any)
    }

    /// Whether a partition is known to have damaged records that no operator has discarded.
    pub fn has_damage(&self, key: PartitionKey) -> Result<bool, StoreError> {
        let findings = self.shared.context.findings.list();
        let is_new = findings.iter().any(|it| it.offsets.as_ref().is_some_and(|it| it.0 == key));
        self.look(key, |_, it| is_new || it.damage().values().any(|it| !it.is_discarded))
    }

    /// The damage that is recorded, and that no operator has accepted.
    pub(crate) fn recorded_damage(&self) -> Vec<Finding> {
        let (applied, mut found) = (self.applied(), Vec::new());
        for partition in applied.state.partitions() {
            for (start, damage) in
                partition.damage().iter().filter(|(_, it)| !it.is_discarded).take(100)
            {
                let path = partition
                    .segment_for(&Target::offset(*start))
                    .map(|it| SegmentId::of(partition.key(), it).path(&self.shared.segments_path));
                found.push(self.shared.context.findings.of_damage(
                    &path.unwrap_or_default(),
                    partition.key(),
                    *start..damage.end_offset,
                ));
            }
        }
        found
    }

    /// Unless it `discards` them, the records have to be readable again.
    pub fn end_damage(
        &self,
        key: PartitionKey,
        offsets: Range<Offset>,
        discards: bool,
    ) -> Result<(), StoreError> {
        let segment =
            self.look(key, |_, it| it.segment_for(&Target::offset(offsets.start)).copied())?;
        // The cache may still have the damaged bytes of an object that has been put back.
        if let Some((archive, object)) =
            self.shared.context.archive.as_ref().zip(segment.and_then(|it| it.object(key)))
        {
            archive.uncache(object);
        }
        if !discards && self.visit(key, offsets.clone(), |_| ControlFlow::Continue(()))?.damaged > 0
        {
            return Err(Refusal::StillDamaged(offsets).into());
        }
        self.commit(Command::Storage(
            key,
            StorageCommand::EndDamage { start: offsets.start, discards },
        ))?;
        if let Some(segment) = segment {
            self.shared
                .context
                .findings
                .forget(&SegmentId::of(key, &segment).path(&self.shared.segments_path));
        }
        Ok(())
    }
}
