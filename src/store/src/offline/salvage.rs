//! Rebuilds the state of a broken shard from its segment files and what is left of its log.

use std::{cmp::Reverse, collections::BTreeMap, fs, io, path::Path};

use mq_model::{
    Catalog, Command, LaneSpan, LogIndex, Offset, PartitionCommand, PartitionKey, PartitionSpec,
    Segment, ShardId, Timestamp,
    format::{BatchBody, Placed},
};

use super::survey::{ShardSurvey, Survey};
use crate::{
    OpenError, checkpoint, clock,
    error::AtPath,
    files,
    findings::Findings,
    segment::{self, Found, HEADER_BYTES, Medium, SegmentId, SegmentScan, SegmentWriter},
};

/// A new log goes on this far beyond the last command that is known.
const INDEX_MARGIN: u64 = 1 << 32;

/// What is found of one partition.
#[derive(Default)]
struct Remains {
    spec: Option<PartitionSpec>,
    files: Vec<SegmentId>,
    commands: Vec<(Timestamp, PartitionCommand)>,
}

/// Gives objects that were copied back from the archive the names of segment files.
pub(super) fn name_files_by_headers(root: &Path) -> Result<(), OpenError> {
    for shard in files::list(&root.join("shards")).at(root)? {
        let directory = root.join("shards").join(shard).join("segments");
        for path in files::list(&directory)
            .unwrap_or_default()
            .into_iter()
            .filter(|name| name.matches('.').count() == 2 && name.ends_with(".seg"))
            .map(|name| directory.join(name))
        {
            if let Some((id, _)) = segment::read_header(&path)
                .at(&path)?
                .filter(|(id, _)| !id.path(&directory).exists())
            {
                fs::rename(&path, id.path(&directory)).at(&path)?;
            }
        }
    }
    Ok(())
}

impl Survey {
    /// It works in memory, and gives what could not be recovered.
    pub fn salvage(&mut self) -> Result<Vec<String>, OpenError> {
        let ([catalog, data @ ..], now, mut lost) =
            (&mut self.shards[..], clock::now(), Vec::new())
        else {
            return Ok(Vec::new());
        };
        for shard in data.iter_mut().filter(|it| it.is_broken) {
            shard.salvage(catalog.state.catalog(), &mut lost)?;
        }
        if catalog.is_broken {
            let added = catalog.state.rebuild_catalog(
                &data.iter().map(|it| (it.id, &it.state)).collect::<Vec<_>>(),
                now,
            );
            lost.push(match catalog.applied.0 {
                0 => {
                    "the catalog: principals, keys, quotas, flows, bindings, empty streams and the \
                      audit logs are gone, and so are the names of groups and subscriptions"
                        .to_owned()
                }
                index => format!("the catalog: any change after command {index} is gone"),
            });
            if data.iter().any(|it| it.is_broken) {
                lost.push("the settings of streams that were found only in their files: each now keeps everything, and may have had more partitions".into());
            }
            lost.extend(
                added
                    .iter()
                    .filter(|it| it.contains("/recovered-"))
                    .map(|it| format!("the name of {it}")),
            );
        }
        for shard in data.iter_mut().filter(|it| it.is_broken) {
            for (_, key) in catalog
                .state
                .catalog()
                .all_streams()
                .flat_map(|def| def.partitions())
                .filter(|(id, _)| *id == shard.id)
            {
                shard.state.adopt_readers(catalog.state.catalog(), key, now);
            }
        }
        Ok(lost)
    }

    /// A crash leaves the shard as broken as it was, or whole.
    pub fn write_states(&mut self) -> Result<(), OpenError> {
        self.shards
            .iter_mut()
            .filter(|it| it.is_broken)
            .try_for_each(|shard| shard.write().at(&shard.directory))
    }
}

impl ShardSurvey {
    fn salvage(&mut self, catalog: &Catalog, lost: &mut Vec<String>) -> Result<(), OpenError> {
        let is_blank = self.applied.0 == 0;
        let since =
            if is_blank { String::new() } else { format!(" since command {}", self.applied) };
        lost.push(format!("shard {}: cursors, acks, attempts, holds and dedup{since}; consumers and flows get those records again, and some that were purged may be back", self.id));
        let mut remains = Vec::from_iter(self.find_remains(catalog)?);
        // Histories come first, since what is taken from the log is added to them.
        remains.sort_by_key(|(key, _)| !key.is_history());
        for (key, Remains { spec, mut files, commands }) in remains {
            let Some(spec) =
                spec.filter(|it| it.owner.is_some() || !catalog.has_deleted(key.stream))
            else {
                continue;
            };
            let known = self
                .state
                .partition(key)
                .ok()
                .map(|it| (it.segments().back().copied(), it.end_offset()));
            // The files are read from the last segment that is known on, unless the log has written past what they hold.
            let from = known.map_or(Offset(0), |(last, end)| {
                last.filter(|it| !it.is_archived()).map_or(end, |it| it.base_offset)
            });
            files.retain(|id| id.base_offset >= from);
            let (mut segments, mut last_crc) =
                read_files(&self.segments_path(), files).at(&self.directory)?;
            if known.is_some_and(|(_, end)| {
                segments.last().is_none_or(|(last, _)| last.end_offset <= end)
            }) {
                (segments, last_crc) = (Vec::new(), None);
            } else {
                self.tails.entry(key).and_modify(|tail| tail.retain(|it| it.segment < from));
            }
            let name = format!("partition {} of stream {}", key.partition, spec.stream);
            for pair in
                segments.windows(2).filter(|pair| pair[0].0.end_offset < pair[1].0.base_offset)
            {
                lost.push(format!(
                    "{name}: no file has offsets {} to {}",
                    pair[0].0.end_offset,
                    pair[1].0.base_offset.0 - 1
                ));
            }
            let first_base =
                segments.first().map_or(Offset(u64::MAX), |(first, _)| first.base_offset);
            if is_blank
                && files::list(&self.segments_path())
                    .unwrap_or_default()
                    .iter()
                    .filter_map(|it| SegmentId::parse_stem(it.strip_suffix(".idx")?))
                    .any(|id| id.key == key && id.base_offset < first_base)
            {
                lost.push(format!("{name}: its archived segments"));
            }
            let trims = commands.iter().filter_map(|(_, it)| {
                if let PartitionCommand::Trim(trim) = it { Some(trim) } else { None }
            });
            let purge = catalog
                .stream_by_id(key.stream)
                .and_then(|def| def.purged.get(key.partition as usize));
            let least_end = trims.chain(purge).map(|it| it.first_offset).max().unwrap_or_default();
            if known.is_none() && segments.is_empty() && spec.owner.is_none() {
                lost.push(format!("{name}: it has no file, so its offsets go on from {least_end}"));
            }
            self.state.adopt(key, spec, segments, least_end);
            let taken = self.take_from_log(key, commands, last_crc, known.is_some());
            if taken > 0 {
                lost.push(format!("{name}: {taken} records were only in the log, and a retry or a refused publish may be among them"));
            }
        }
        Ok(())
    }

    fn find_remains(
        &mut self,
        catalog: &Catalog,
    ) -> Result<BTreeMap<PartitionKey, Remains>, OpenError> {
        let (mut all, directory, applied) =
            (BTreeMap::<_, Remains>::new(), self.segments_path(), self.applied);
        for id in files::list(&directory)
            .unwrap_or_default()
            .iter()
            .filter_map(|name| SegmentId::parse_stem(name.strip_suffix(".seg")?))
        {
            let remains = all.entry(id.key).or_default();
            remains.files.push(id);
            if remains.spec.is_none() {
                remains.spec = segment::read_header(&id.path(&directory))
                    .at(&directory)?
                    .map(|(_, spec)| spec);
            }
        }
        for entry in self
            .log
            .as_ref()
            .map_or(Ok(Vec::new()), |log| log.salvage())?
            .into_iter()
            .filter(|it| it.index > applied)
        {
            self.applied = self.applied.max(entry.index);
            match Command::decode(&entry.command, entry.body) {
                Ok(Command::PutPartition(key, spec)) => {
                    all.entry(key).or_default().spec = Some(*spec)
                }
                Ok(Command::DropPartition(key)) => drop(all.remove(&key)),
                Ok(Command::Partition(
                    key,
                    command @ (PartitionCommand::Append(_) | PartitionCommand::Trim(_)),
                )) => all.entry(key).or_default().commands.push((entry.time, command)),
                Ok(Command::Partition(key, PartitionCommand::Expire { trim, .. })) => all
                    .entry(key)
                    .or_default()
                    .commands
                    .push((entry.time, PartitionCommand::Trim(trim))),
                _ => {}
            }
        }
        for def in catalog.all_streams() {
            def.partitions()
                .filter(|(id, _)| *id == self.id)
                .for_each(|(_, key)| all.entry(key).or_default().spec = Some((&**def).into()));
        }
        // Whatever was accepted must be taken again, also if the stream is paused or full by now.
        all.values_mut()
            .filter_map(|it| it.spec.as_mut())
            .for_each(|spec| (spec.is_paused, spec.is_replica) = (false, false));
        Ok(all)
    }

    /// Applies the publishes that came after the last batch of the files, and gives how many records that added.
    fn take_from_log(
        &mut self,
        key: PartitionKey,
        commands: Vec<(Timestamp, PartitionCommand)>,
        last_crc: Option<u32>,
        is_known: bool,
    ) -> u64 {
        let look = |shard: &Self| {
            shard
                .state
                .partition(key)
                .map(|it| (it.end_offset(), it.last_time(), it.segments().is_empty()))
                .unwrap_or_default()
        };
        let (end, last_time, is_empty) = look(self);
        let last_stored = commands.iter().rposition(|(_, command)| match command {
            PartitionCommand::Append(append) => Some(append.body.crc) == last_crc,
            // Of a partition that was empty, a trim may have left some: better twice than never.
            _ => is_empty && !is_known,
        });
        for (index, (time, command)) in commands.into_iter().enumerate() {
            let is_new =
                last_stored.map_or(time > last_time || last_crc.is_none(), |last| index > last);
            if is_new || matches!(command, PartitionCommand::Trim(_)) {
                let _ = self.apply(time, Command::Partition(key, command));
            }
        }
        look(self).0.since(end)
    }

    fn write(&mut self) -> io::Result<()> {
        let (segments, aside) = (
            self.segments_path(),
            self.directory.join("lost+found").join(clock::now().to_string()),
        );
        let set_aside = |name: &str| {
            files::if_present(fs::rename(self.directory.join(name), aside.join(name))).map(drop)
        };
        files::create_directory(&aside)?;
        if self.id == ShardId::CATALOG && self.applied.0 == 0 {
            set_aside("segments")?;
        }
        files::create_directory(&segments)?;
        let mut writer = SegmentWriter::new(&segments);
        for (key, mut tail) in std::mem::take(&mut self.tails) {
            let Ok(partition) = self.state.partition(key) else { continue };
            tail.retain(|batch| {
                partition
                    .segment(batch.segment)
                    .is_some_and(|it| it.generation == 0 && !it.is_archived())
            });
            writer.write(key, partition.spec(), &tail)?;
        }
        writer.take_unsynced().iter().chain([&segments]).try_for_each(|path| files::sync(path))?;
        set_aside("sled")?;
        for (name, bytes) in checkpoint::encode_whole(
            self.state.rows(),
            &self.state.dedup(),
            LogIndex(self.applied.0 + INDEX_MARGIN),
        )? {
            files::if_present(fs::copy(self.directory.join(&name), aside.join(&name)))?;
            files::replace(&self.directory.join(name), &bytes)?;
        }
        set_aside("log").and_then(|()| files::sync(&self.directory))
    }
}

type Manifest = Vec<(Segment, Vec<LaneSpan>)>;

/// Gives the segments, and the checksum of the last batch. Of files that overlap, the one that was compacted last counts.
fn read_files(directory: &Path, mut ids: Vec<SegmentId>) -> io::Result<(Manifest, Option<u32>)> {
    ids.sort_by_key(|id| (id.base_offset, Reverse(id.generation)));
    let (mut manifest, mut last_crc, findings) = (Manifest::new(), None, Findings::new(directory));
    for id in &ids {
        if manifest.last().is_some_and(|(last, _)| last.end_offset > id.base_offset) {
            continue;
        }
        let (mut segment, mut lanes, path) = (
            Segment { is_sealed: true, ..Segment::new(id.base_offset, id.generation) },
            Vec::new(),
            id.path(directory),
        );
        let extent = Segment {
            bytes: fs::metadata(&path)?.len().saturating_sub(HEADER_BYTES),
            end_offset: id.base_offset.plus(u32::MAX.into()),
            ..segment
        };
        let mut scan = SegmentScan::new(Medium::local(&path)?, directory, &findings, *id, extent);
        while let Some(found) = scan.next()? {
            let Found::Batch(batch) = found else { continue };
            let Ok(body) = BatchBody::of(batch.body, batch.header.span) else { continue };
            // The header counts what damage has taken before it.
            (segment.records, segment.hidden, last_crc) =
                (batch.header.records_before, batch.header.hidden_before, Some(body.crc));
            segment.add(
                &Placed {
                    base_offset: batch.header.base_offset,
                    span: batch.header.span,
                    time: batch.header.time,
                    body,
                },
                &mut lanes,
            );
            segment.bytes = batch.position + batch.header.batch_bytes();
        }
        // Only the last file can have a torn write at its end. In another, it is damage.
        if let Some(next) = ids
            .iter()
            .find(|it| it.base_offset >= segment.end_offset && it.base_offset > id.base_offset)
            .filter(|_| segment.bytes < extent.bytes)
        {
            (segment.bytes, segment.end_offset) = (extent.bytes, next.base_offset);
        }
        manifest.extend((segment.bytes > 0).then_some((segment, lanes)));
    }
    Ok((manifest, last_crc))
}
