//! Reading a partition. Readers look at the applied state briefly and do their own IO.

use std::{
    io,
    ops::{ControlFlow, Range},
    sync::Arc,
};

use bytes::Bytes;
use mq_model::{
    Filter, Marks, Name, Offset, PartitionKey, Reader, Segment, Target, Timestamp, Trim,
    Visibility,
    format::{BatchHeader, Record, Records},
    limits::MIB,
};
use serde::{Deserialize, Serialize};

use super::Shard;
use crate::{
    StoreError,
    segment::{Batch, Found, Medium, SegmentId, SegmentScan},
};

/// A read that finds little to keep ends after this much, so that it can be cancelled.
const SCAN_BYTES: u64 = 64 * MIB;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReadRequest {
    pub key: PartitionKey,
    pub from: Offset,
    pub max_records: usize,
    /// The first record is given even if it is larger.
    pub max_bytes: u64,
    pub filter: Option<Arc<Filter>>,
    pub include_hidden: bool,
    pub reader: Reader,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredRecord {
    pub offset: Offset,
    pub time: Timestamp,
    pub(super) encoded: Bytes,
    /// Only [`Shard::fetch`] fills it in.
    pub(super) publisher: Option<Name>,
}

impl StoredRecord {
    pub fn publisher(&self) -> Option<Name> {
        self.publisher.clone()
    }

    pub fn stored_bytes(&self) -> u64 {
        self.encoded.len() as u64
    }

    pub fn content(&self) -> Record<'_> {
        // It was decoded once already, to find where it ends.
        Record::decode(&mut &self.encoded[..]).map(|(_, record)| record).unwrap_or_default()
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Page {
    pub records: Vec<StoredRecord>,
    /// The stored size of `records`.
    pub bytes: u64,
    pub next_offset: Offset,
    pub first_offset: Offset,
    /// Where the partition ends for its reader, which is before any open transaction.
    pub end_offset: Offset,
    /// Offsets passed over because retention removed their records, or they are damaged or held.
    pub skipped_records: u64,
    /// Whether retention had removed records at its start.
    pub was_overtaken: bool,
    pub damaged: Vec<Range<Offset>>,
    pub held: Vec<Range<Offset>>,
}

impl Page {
    /// Takes what `request` wants from a batch, and breaks once the page is full.
    fn take_from(
        &mut self,
        batch: &Batch,
        request: &ReadRequest,
        (marks, expired_end): (&Marks, Offset),
    ) -> ControlFlow<()> {
        for (offset, record, place) in records_of(batch) {
            if offset < self.next_offset {
                continue;
            }
            if offset >= self.end_offset {
                return ControlFlow::Break(());
            }
            self.skip_to(offset.min(expired_end));
            let visibility = marks.visibility(offset, &record);
            if visibility == Visibility::Held {
                self.skipped_records += 1;
                let start =
                    self.held.pop_if(|last| last.end == offset).map_or(offset, |last| last.start);
                self.held.push(start..offset.plus(1));
            }
            let is_wanted = (visibility.is_shown(request.include_hidden)
                || visibility == Visibility::Redelivery)
                && request.filter.as_ref().is_none_or(|filter| filter.matches(&record));
            if is_wanted {
                if !self.records.is_empty() && self.bytes + place.len() as u64 > request.max_bytes {
                    return ControlFlow::Break(());
                }
                self.bytes += place.len() as u64;
                let encoded = match request.filter {
                    // A slice would keep all that was scanned around it in memory.
                    Some(_) => Bytes::copy_from_slice(&batch.body[place]),
                    None => batch.body.slice(place),
                };
                self.records.push(StoredRecord {
                    offset,
                    time: batch.header.time,
                    encoded,
                    publisher: None,
                });
            }
            self.next_offset = offset.plus(1);
            if self.records.len() >= request.max_records {
                return ControlFlow::Break(());
            }
        }
        let end = batch.header.end_offset().min(self.end_offset);
        self.skip_to(end.min(expired_end));
        self.next_offset = self.next_offset.max(end);
        ControlFlow::Continue(())
    }

    fn skip_to(&mut self, offset: Offset) {
        self.skipped_records += offset.since(self.next_offset);
        self.next_offset = self.next_offset.max(offset);
    }
}

/// Each record of a batch, with its offset and its place in the body.
pub(super) fn records_of(
    batch: &Batch,
) -> impl Iterator<Item = (Offset, Record<'_>, Range<usize>)> {
    let mut records = Records::new(&batch.body).ok();
    std::iter::from_fn(move || {
        let records = records.as_mut()?;
        let start = batch.body.len() - records.remaining().len();
        let (delta, record) = records.next()?.ok()?;
        let end = batch.body.len() - records.remaining().len();
        Some((batch.header.base_offset.plus(delta.into()), record, start..end))
    })
}

/// Where the next records are.
pub(super) enum Source {
    /// As much of a segment as is in its file.
    File(Segment),
    Tail(Vec<Batch>),
    End,
}

/// A look at a partition at one moment.
pub(super) struct View {
    pub source: Source,
    pub marks: Marks,
    pub visible_start: Offset,
    pub expired_end: Offset,
    pub first_offset: Offset,
    pub end_offset: Offset,
}

impl Shard {
    /// Reads a page. It blocks on the disk unless [`Self::is_in_memory`] said otherwise.
    pub fn read(&self, request: &ReadRequest) -> Result<Page, StoreError> {
        let mut page = self.read_page(request)?;
        if request.reader != Reader::Plain {
            self.drop_replaced(request.key, &mut page)?;
        }
        Ok(page)
    }

    fn read_page(&self, request: &ReadRequest) -> Result<Page, StoreError> {
        self.look(request.key, |_, it| match request.reader {
            // Its offset may have been committed before the records have come.
            Reader::Group(group) if it.resume_offset(group) == request.from => Ok(()),
            _ => it.check_within(request.from),
        })??;
        let mut page = Page { next_offset: request.from, ..Page::default() };
        let mut scanned_bytes = 0;
        loop {
            let target = Target::offset(page.next_offset);
            let view =
                self.view_for(Some(request.reader), request.key, &target, request.max_records)?;
            (page.first_offset, page.end_offset) = (view.first_offset, view.end_offset);
            // A gap comes only at the start of a page, so that a caller can tell where it was.
            if page.next_offset < view.first_offset && !page.records.is_empty() {
                return Ok(page);
            }
            page.was_overtaken |= page.next_offset < view.visible_start;
            page.skip_to(view.visible_start);
            page.next_offset = page.next_offset.max(view.first_offset);
            let flow =
                self.scan(request.key, view.source, &Target::offset(page.next_offset), |found| {
                    match found {
                        _ if scanned_bytes >= SCAN_BYTES || page.next_offset >= page.end_offset => {
                            ControlFlow::Break(())
                        }
                        Found::Batch(batch) if batch.header.end_offset() <= page.next_offset => {
                            ControlFlow::Continue(())
                        }
                        Found::Batch(batch) => {
                            scanned_bytes += batch.header.batch_bytes();
                            page.take_from(&batch, request, (&view.marks, view.expired_end))
                        }
                        Found::Damaged { offsets, .. } => {
                            let end = offsets.end.min(page.end_offset);
                            if end > page.next_offset {
                                page.damaged.push(page.next_offset..end);
                                page.skip_to(end);
                            }
                            ControlFlow::Continue(())
                        }
                    }
                })?;
            if flow.is_break() || page.next_offset >= page.end_offset {
                return Ok(page);
            }
        }
    }

    /// Whether a read from `offset` needs no file.
    pub fn is_in_memory(&self, key: PartitionKey, offset: Offset) -> bool {
        let applied = self.applied();
        let Ok(partition) = applied.state.partition(key) else { return true };
        let tail_start = applied.tails.of(key).first().map(|batch| batch.header.base_offset);
        let mut later = partition.segments().iter().rev().take_while(|it| it.end_offset > offset);
        offset >= tail_start.unwrap_or(partition.end_offset())
            && later.all(|it| it.generation == 0)
            && !partition.has_compacted_redeliveries()
    }

    /// Finds the record that `target` describes, or the end of the partition. It blocks on the disk.
    pub fn locate(&self, key: PartitionKey, mut target: Target) -> Result<Trim, StoreError> {
        loop {
            let view = self.view(key, &target, usize::MAX)?;
            target.offset = target.offset.max(view.first_offset);
            if matches!(view.source, Source::End) {
                return Ok(Trim::at(view.end_offset));
            }
            let generation = if let Source::File(it) = &view.source { it.generation } else { 0 };
            let mut passed = target.offset;
            let flow = self.scan(key, view.source, &target, |found| match found {
                Found::Batch(batch) => {
                    passed = passed.max(batch.header.end_offset());
                    find_in(&batch, &target, view.end_offset)
                        .map_or(ControlFlow::Continue(()), ControlFlow::Break)
                }
                // The record may be among the damaged ones, and stopping here hides nothing.
                Found::Damaged { offsets, position } if offsets.end > target.offset => {
                    ControlFlow::Break(Trim {
                        position,
                        ..Trim::at(offsets.start.max(target.offset))
                    })
                }
                Found::Damaged { .. } => ControlFlow::Continue(()),
            })?;
            if let ControlFlow::Break(found) = flow {
                return Ok(Trim { generation, ..found });
            }
            target.offset = passed;
        }
    }

    pub(super) fn view(
        &self,
        key: PartitionKey,
        target: &Target,
        max_batches: usize,
    ) -> Result<View, StoreError> {
        self.view_for(None, key, target, max_batches)
    }

    fn view_for(
        &self,
        reader: Option<Reader>,
        key: PartitionKey,
        target: &Target,
        max_batches: usize,
    ) -> Result<View, StoreError> {
        let applied = self.applied();
        let partition = applied.state.partition(key)?;
        let from = target.offset.max(partition.first_offset());
        let tail = applied.tails.of(key);
        let source = match (partition.segment_for(target), tail.first()) {
            (None, _) => Source::End,
            // Until the flusher gets to it, a follower's tail has the records that a rewrite left out.
            (Some(segment), _) if segment.generation > 0 => Source::File(*segment),
            (Some(segment), Some(first))
                if first.header.base_offset <= from.max(segment.base_offset) =>
            {
                let from = from.max(segment.base_offset);
                let rest = &tail[tail.partition_point(|batch| batch.header.end_offset() <= from)..];
                let is_current = |batch: &&Batch| {
                    batch.segment == segment.base_offset
                        || partition.segment(batch.segment).is_some_and(|it| it.generation == 0)
                };
                Source::Tail(
                    rest.iter().take(max_batches).take_while(is_current).cloned().collect(),
                )
            }
            (Some(segment), Some(first)) if first.segment == segment.base_offset => {
                Source::File(Segment {
                    bytes: first.position,
                    end_offset: first.header.base_offset,
                    ..*segment
                })
            }
            (Some(segment), _) => Source::File(*segment),
        };
        Ok(View {
            source,
            marks: reader.map_or_else(|| partition.marks().clone(), |it| partition.marks_for(it)),
            visible_start: partition.visible_start(),
            expired_end: partition.expired_end(),
            first_offset: partition.first_offset(),
            end_offset: reader.map_or(partition.end_offset(), |it| partition.end_for(it)),
        })
    }

    /// Visits what `source` holds, from `target` or a little before it.
    pub(super) fn scan<T>(
        &self,
        key: PartitionKey,
        source: Source,
        target: &Target,
        mut visit: impl FnMut(Found) -> ControlFlow<T>,
    ) -> Result<ControlFlow<T>, StoreError> {
        match (source, self.peers()) {
            (Source::End, _) => Ok(ControlFlow::Continue(())),
            (Source::Tail(batches), _) => Ok(batches.into_iter().map(checked).try_for_each(visit)),
            (Source::File(extent), Some(peers)) if !extent.is_archived() => {
                self.scan_replicas(peers, (key, extent), *target, visit)
            }
            (Source::File(extent), _) => self.scan_file(key, extent, target, |found| {
                if let Found::Damaged { offsets, .. } = &found {
                    self.note_damage(SegmentId::of(key, &extent), offsets);
                }
                visit(found)
            }),
        }
    }

    pub(super) fn note_damage(&self, id: SegmentId, offsets: &Range<Offset>) {
        if self.look(id.key, |_, it| !it.knows_damage(offsets)).unwrap_or(false) {
            let findings = &self.shared.context.findings;
            findings.add(findings.of_damage(
                &id.path(self.segments_path()),
                id.key,
                offsets.clone(),
            ));
        }
    }

    /// Retention, compaction or tiering may take a segment after it was looked up. A reader then looks again.
    pub(super) fn is_gone(&self, key: PartitionKey, extent: &Segment) -> Result<bool, StoreError> {
        let form = |it: &Segment| (it.generation, it.is_archived());
        self.look(key, |_, it| it.segment(extent.base_offset).map(form) != Some(form(extent)))
    }

    pub(super) fn scan_file<T>(
        &self,
        key: PartitionKey,
        extent: Segment,
        target: &Target,
        mut visit: impl FnMut(Found) -> ControlFlow<T>,
    ) -> Result<ControlFlow<T>, StoreError> {
        let (id, directory, findings) = (
            SegmentId::of(key, &extent),
            &self.shared.segments_path,
            &self.shared.context.findings,
        );
        let is_gone = || self.is_gone(key, &extent);
        let medium = self.shared.medium(key, &extent)?;
        if matches!(medium, Medium::Missing) && is_gone()? {
            return Ok(ControlFlow::Continue(()));
        }
        let mut scan = SegmentScan::new(medium, directory, findings, id, extent);
        let mut read = || {
            let mut end_offset = extent.base_offset;
            scan.seek(target)?;
            while let Some(found) = scan.next()? {
                end_offset = found.end_offset();
                if let flow @ ControlFlow::Break(_) = visit(found) {
                    return io::Result::Ok(flow);
                }
            }
            Ok(if end_offset < extent.end_offset {
                visit(Found::Batch(gap_at_end(&extent)))
            } else {
                ControlFlow::Continue(())
            })
        };
        match read() {
            Err(_) if is_gone()? => Ok(ControlFlow::Continue(())),
            outcome => Ok(outcome?),
        }
    }
}

/// Takes a reader across the offsets between a file's last batch and a replica's tail.
pub(super) fn gap_at_end(extent: &Segment) -> Batch {
    let header = BatchHeader {
        body_bytes: 0,
        body_crc: 0,
        base_offset: extent.end_offset,
        time: extent.last_time,
        records_before: extent.records,
        hidden_before: extent.hidden,
        records: 0,
        span: 0,
        hidden: 0,
    };
    Batch { segment: extent.base_offset, position: extent.bytes, header, body: Bytes::new() }
}

/// A batch in a tail can be damaged too, if it was replayed from a damaged log.
pub(super) fn checked(batch: Batch) -> Found {
    if batch.is_intact() {
        return Found::Batch(batch);
    }
    Found::Damaged {
        offsets: batch.header.base_offset..batch.header.end_offset(),
        position: batch.position,
    }
}

fn find_in(batch: &Batch, target: &Target, end_offset: Offset) -> Option<Trim> {
    if batch.header.time < target.time {
        return None;
    }
    records_of(batch).enumerate().find_map(|(index, (offset, _, place))| {
        let position =
            batch.position + if index == 0 { 0 } else { (BatchHeader::BYTES + place.start) as u64 };
        let is_newest = offset.plus(1) == end_offset;
        (offset >= target.offset && ((batch.segment, position) >= target.position || is_newest))
            .then_some(Trim {
                position,
                records: batch.header.records_before + index as u32,
                time: batch.header.time,
                ..Trim::at(offset)
            })
    })
}
