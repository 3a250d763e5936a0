//! A backup: all shards at one moment, as a tar file that holds a data directory.
//!
//! It has `FORMAT`, each shard's mirror, dedup entries and segments, archived ones included, and
//! last `SHA256SUMS`. Indexes, sled and the logs are made again by the restore.

use std::{
    fmt::Write as _,
    fs,
    io::{self, Read, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use mq_model::{
    DedupChange, LogIndex, NodeId, PartitionKey, PartitionSpec, Place, Row, RowKey, Segment,
    ShardId, limits::MIB,
};
use sha2::{Digest, Sha256};

use crate::{
    Applied, Peers, Shard, Store, StoreError, checkpoint, clock,
    directory::FORMAT_VERSION,
    files,
    segment::{Batch, HEADER_BYTES, Medium, SegmentId},
    spill::{self, Snapshot},
};

/// While a backup is written, this directory keeps its files from retention and compaction.
pub const LINKS: &str = "backup-links";
pub const SUMS: &str = "SHA256SUMS";

/// Where a backup finds a shard.
pub enum BackupSource {
    Local(Arc<Shard>),
    /// The backup's number, and the node that has captured the shard under that.
    Captured(u64, NodeId, Arc<dyn Peers>),
}

struct Cut {
    applied: LogIndex,
    rows: Vec<(RowKey, Row)>,
    dedup: Vec<DedupChange>,
    spilled: Snapshot,
    segments: Vec<BackupPart>,
}

struct BackupPart {
    key: PartitionKey,
    segment: Segment,
    spec: PartitionSpec,
    /// Its last batches, which its file may not have.
    tail: Vec<Batch>,
}

impl Cut {
    fn of(applied: &Applied, spilled: Snapshot) -> Self {
        let mut segments = Vec::new();
        for partition in applied.state.partitions() {
            segments.extend(partition.segments().iter().map(|segment| {
                let (key, tail) =
                    (
                        partition.key(),
                        applied.tails.of(partition.key()).iter().filter(|it| {
                            it.segment == segment.base_offset && segment.generation == 0
                        }),
                    );
                BackupPart {
                    key,
                    segment: *segment,
                    spec: partition.spec().clone(),
                    tail: tail.cloned().collect(),
                }
            }));
        }
        // A broker that is restored must not share objects with this one, which will delete them.
        let local = |(key, row)| match row {
            Row::Garbage(_) | Row::Cluster(_) | Row::Consensus(_) => None,
            Row::Segment(of, segment, lanes) => {
                Some((key, Row::Segment(of, Segment { place: Place::Local, ..segment }, lanes)))
            }
            row => Some((key, row)),
        };
        Self {
            applied: applied.index,
            rows: applied.state.rows().filter_map(local).collect(),
            dedup: applied.state.dedup(),
            spilled,
            segments,
        }
    }
}

/// Reads the start of a file or an object. What is missing of it reads as zeros, and so as damage.
struct Stored<'a> {
    medium: Medium<'a>,
    position: u64,
    end: u64,
}

impl Read for Stored<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = (self.end - self.position).min(buffer.len() as u64) as usize;
        let bytes = self.medium.read(self.position, length as u64)?;
        buffer[..bytes.len()].copy_from_slice(&bytes);
        buffer[bytes.len()..length].fill(0);
        self.position += length as u64;
        Ok(length)
    }
}

pub(crate) struct Hashed<R>(pub R, pub Sha256);

impl<R: Read> Read for Hashed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|count| self.1.update(&buffer[..*count]))
    }
}

struct Writer<W: Write> {
    tar: tar::Builder<W>,
    sums: String,
}

impl<W: Write> Writer<W> {
    fn add(&mut self, path: &Path, size: u64, content: impl Read) -> io::Result<()> {
        let (mut header, mut content) = (tar::Header::new_gnu(), Hashed(content, Sha256::new()));
        header.set_size(size);
        header.set_mode(0o600);
        header.set_mtime(clock::now().0.max(0).cast_unsigned() / 1000);
        self.tar.append_data(
            &mut header,
            path,
            io::BufReader::with_capacity(MIB as usize, &mut content),
        )?;
        writeln!(self.sums, "{}  {}", hex::encode(content.1.finalize()), path.display())
            .map_err(io::Error::other)
    }

    fn add_spilled(
        &mut self,
        directory: &Path,
        spilled: &Snapshot,
        index: LogIndex,
    ) -> io::Result<()> {
        let name = || directory.join(spill::file_name(index));
        for run in &spilled.runs {
            let (medium, end) = (Medium::File(run.file.try_clone()?), run.file.metadata()?.len());
            self.add(&name(), end, Stored { medium, position: 0, end })?;
        }
        if spilled.unwritten.is_empty() {
            return Ok(());
        }
        let (entries, mut bytes) = (&spilled.unwritten, Vec::new());
        spill::encode_run(entries.iter().copied().map(Ok), entries.len() as u64, &mut bytes)?;
        self.add_bytes(&name(), &bytes)
    }

    fn add_bytes(&mut self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        self.add(path, bytes.len() as u64, bytes)
    }
}

impl Store {
    /// Writes a backup while the broker goes on. It blocks for as long as `out` takes.
    /// `hold` gives all shards in the order of their ids, and what to call once the moment is fixed.
    /// That fails if it has not been held for so long.
    pub fn write_backup<H: FnOnce() -> Result<(), StoreError>>(
        &self,
        hold: impl FnOnce() -> Result<(Vec<BackupSource>, H), StoreError>,
        out: impl Write,
    ) -> Result<(), StoreError> {
        let busy = || {
            StoreError::Unavailable(
                "another backup is being written; retry when it has ended".into(),
            )
        };
        let (_alone, links) = (
            self.context
                .backup
                .try_lock_for(std::time::Duration::from_secs(11))
                .ok_or_else(busy)?,
            self.root.join(LINKS),
        );
        let outcome = hold()
            .and_then(|(sources, release)| {
                crate::faults::strikes("reach-backup");
                crate::faults::stall("stall-backup");
                let cuts = self.cut_and_link(&sources, &links)?;
                release().map(|()| (cuts, sources))
            })
            .and_then(|(cuts, sources)| self.write_shards(sources, cuts, &links, out));
        files::if_present(fs::remove_dir_all(links))?;
        outcome
    }

    /// No shard applies anything while all are looked at, so no effect is in the cut without its cause.
    fn cut_and_link(&self, sources: &[BackupSource], links: &Path) -> Result<Vec<Cut>, StoreError> {
        let shards = Vec::from_iter(sources.iter().filter_map(|source| match source {
            BackupSource::Local(shard) => Some(&**shard),
            BackupSource::Captured(..) => None,
        }));
        let _no_file_goes = self.context.removals.write();
        // Waiting for one lock while holding another could deadlock with a reader that takes them in another order.
        let all = loop {
            if let Some(all) = shards.iter().map(|it| it.try_applied()).collect::<Option<Vec<_>>>()
            {
                break all;
            }
        };
        let cuts: Vec<_> = all
            .iter()
            .zip(&shards)
            .map(|(it, shard)| Cut::of(it, shard.spill().snapshot()))
            .collect();
        drop(all);
        self.context.disk.with_reserve(|| fs::create_dir_all(links))?;
        for (shard, cut) in shards.iter().zip(&cuts) {
            for id in cut.segments.iter().map(|it| SegmentId::of(it.key, &it.segment)) {
                files::if_present(self.context.disk.with_reserve(|| {
                    fs::hard_link(id.path(shard.segments_path()), id.path(links))
                }))?;
            }
        }
        Ok(cuts)
    }

    /// `cuts` are those of the local shards.
    fn write_shards(
        &self,
        sources: Vec<BackupSource>,
        cuts: Vec<Cut>,
        links: &Path,
        out: impl Write,
    ) -> Result<(), StoreError> {
        let mut writer = Writer { tar: tar::Builder::new(out), sums: String::new() };
        writer.add_bytes(Path::new("FORMAT"), format!("{FORMAT_VERSION}\n").as_bytes())?;
        let mut cuts = cuts.into_iter();
        for (id, source) in (0..).map(ShardId).zip(sources) {
            let (shard, cut) = match source {
                BackupSource::Local(shard) => (shard, cuts.next()),
                BackupSource::Captured(backup, node, peers) => {
                    let (source, directory) = ((backup, node, peers), links.join(id.to_string()));
                    (Shard::open_captured(id, source, &directory, &self.context)?.into(), None)
                }
            };
            let cut = cut.unwrap_or_else(|| Cut::of(&shard.applied(), shard.spill().snapshot()));
            self.write_cut(&mut writer, (&shard, cut), links)?;
        }
        let sums = std::mem::take(&mut writer.sums);
        writer.add_bytes(Path::new(SUMS), sums.as_bytes())?;
        Ok(writer.tar.into_inner()?.flush()?)
    }

    fn write_cut(
        &self,
        writer: &mut Writer<impl Write>,
        (shard, Cut { applied, rows, dedup, spilled, segments }): (&Shard, Cut),
        links: &Path,
    ) -> Result<(), StoreError> {
        let directory = PathBuf::from(format!("shards/{}", shard.id()));
        for (name, bytes) in checkpoint::encode_whole(rows, &dedup, applied)? {
            writer.add_bytes(&directory.join(name), &bytes)?;
        }
        writer.add_spilled(&directory.join(spill::DIRECTORY), &spilled, applied)?;
        for BackupPart { key, segment, spec, tail } in segments {
            let (id, size) = (SegmentId::of(key, &segment), HEADER_BYTES + segment.bytes);
            let in_file = tail.first().map_or(segment, |first| Segment {
                bytes: first.position,
                end_offset: first.header.base_offset,
                ..segment
            });
            if !segment.is_archived()
                && !shard.repair_for_backup(links, (id, &in_file, &spec), applied)?
            {
                return Err(StoreError::Cluster(
                    "another node removed a segment before it was in the backup; retry".into(),
                ));
            }
            let mut rest = if in_file.bytes == 0 { id.header(&spec) } else { Vec::new() };
            for batch in tail {
                rest.extend(batch.header.encode(key, batch.position));
                rest.extend_from_slice(&batch.body);
            }
            let medium = match segment.object(key).filter(|_| segment.is_archived()) {
                Some(object) => Medium::Archive(self.context.archive()?, object),
                None => Medium::local(&id.path(links))?,
            };
            let stored = Stored { medium, position: 0, end: size - rest.len() as u64 };
            writer.add(&id.path(&directory.join("segments")), size, stored.chain(&rest[..]))?;
            files::if_present(fs::remove_file(id.path(links)))?;
        }
        Ok(())
    }
}
