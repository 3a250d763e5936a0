//! Reads every local segment, and compares it with the manifest.

use std::{
    collections::BTreeSet,
    fs, io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use mq_model::{Partition, Segment};

use super::survey::{ShardSurvey, Survey};
use crate::{
    OpenError,
    error::AtPath,
    files,
    findings::Findings,
    segment::{self, Found, Medium, SegmentId, SegmentScan, index},
};

type Problems = Vec<(&'static str, PathBuf, String)>;

impl Survey {
    /// If it `repairs`, it writes damaged headers and indexes again.
    pub fn verify(&mut self, repairs: bool) -> Result<(), OpenError> {
        let mut problems = Problems::new();
        for shard in &self.shards {
            let directory = shard.segments_path();
            let mut unknown: BTreeSet<_> = files::if_present(files::list(&directory))
                .at(&directory)?
                .into_iter()
                .flatten()
                .filter(|name| name.ends_with(".seg"))
                .collect();
            for partition in shard.state.partitions() {
                for segment in partition.segments() {
                    unknown.remove(&(SegmentId::of(partition.key(), segment).stem() + ".seg"));
                    check(shard, partition, segment, repairs, &mut problems).at(&directory)?;
                }
            }
            problems.extend(unknown.into_iter().map(|name| {
                ("unknown_file", directory.join(name), "no stream has this file; kept".into())
            }));
        }
        problems
            .into_iter()
            .for_each(|(kind, path, message)| self.add_problem(kind, &path, message));
        Ok(())
    }
}

fn check(
    shard: &ShardSurvey,
    partition: &Partition,
    segment: &Segment,
    repairs: bool,
    problems: &mut Problems,
) -> io::Result<()> {
    let (id, directory, findings) = (
        SegmentId::of(partition.key(), segment),
        shard.segments_path(),
        Findings::new(Path::new("")),
    );
    // The log has the rest, and the next start writes it.
    let unwritten = shard
        .tails
        .get(&id.key)
        .and_then(|tail| tail.iter().find(|it| it.segment == id.base_offset && id.generation == 0));
    let extent = unwritten.map_or(*segment, |first| Segment {
        bytes: first.position,
        end_offset: first.header.base_offset,
        ..*segment
    });
    if segment.is_archived() || extent.bytes == 0 {
        return Ok(());
    }
    let path = id.path(&directory);
    let open = || {
        Medium::local(&path)
            .map(|medium| SegmentScan::new(medium, &directory, &findings, id, extent))
    };
    let (mut scan, mut checksum) = (open()?, Some(0));
    while let Some(found) = scan.next()? {
        match found {
            Found::Batch(batch) => {
                checksum = checksum.map(|it| Segment::extend_checksum(it, batch.header.body_crc))
            }
            Found::Damaged { offsets, .. } => {
                let is_accepted = partition
                    .damage()
                    .range(..=offsets.start)
                    .next_back()
                    .is_some_and(|(_, it)| it.is_discarded && it.end_offset >= offsets.end);
                let message = format!(
                    "offsets {} to {} of partition {} of stream {} are damaged; reads skip them",
                    offsets.start,
                    offsets.end.0.saturating_sub(1),
                    id.key.partition,
                    partition.spec().stream
                );
                problems.extend(
                    (!is_accepted && offsets.end > partition.first_offset())
                        .then(|| ("damaged", path.clone(), message)),
                );
                checksum = None;
            }
        }
    }
    if unwritten.is_none() && checksum.is_some_and(|it| it != segment.checksum) {
        problems.push((
            "damaged",
            path.clone(),
            "its batches are whole, but are not the ones that were stored; put back the right file"
                .into(),
        ));
    }
    if !path.exists() {
        return Ok(());
    }
    if segment::read_header(&path)?.is_none() {
        problems.push(("repairable", path.clone(), "the file's header is damaged".into()));
        if repairs {
            let file = files::open_for_writing(&path)?;
            file.write_all_at(&id.header(partition.spec()), 0).and_then(|()| file.sync_data())?;
        }
    }
    if !index::is_whole(&id.index_path(&directory), extent.bytes)? {
        problems.push((
            "repairable",
            id.index_path(&directory),
            "the index is damaged or missing".into(),
        ));
        if repairs {
            open()?.rebuild_index()?;
        }
    }
    if repairs {
        // The broker builds it again, which takes no longer than checking it would.
        files::if_present(fs::remove_file(id.terms_path(&directory)))?;
    }
    Ok(())
}
