//! Going through records one by one, for those who keep only a few of them.

use std::ops::{ControlFlow, Range};

use bytes::{Bytes, BytesMut};
use mq_model::{
    Name, Offset, PartitionKey, Schedule, Target, Timestamp, Visibility,
    format::{BatchHeader, Record, Sender},
};

use super::{
    Place, Shard, StoredRecord,
    read::{Source, records_of},
};
use crate::{
    StoreError,
    segment::{Batch, Found, SegmentId},
};

/// Reading on over this many records costs about as much as seeking.
pub(super) const NEAR_RECORDS: u64 = 256;
/// How many of a tail's batches are looked at under one lock.
const TAIL_BATCHES: usize = 256;
const ARENA_BYTES: usize = 32 * 1024;

#[derive(Debug)]
pub struct Seen<'a> {
    pub offset: Offset,
    pub time: Timestamp,
    pub record: Record<'a>,
    encoded: &'a [u8],
    pub visibility: Visibility,
    /// The base offset and the body of its batch.
    pub(super) batch: Offset,
    pub(super) body: &'a [u8],
    /// Its segment's generation, and its position there.
    generation: u32,
    position: u64,
}

pub(super) fn unless_gone(
    mut visit: impl FnMut(&Seen<'_>) -> ControlFlow<()>,
) -> impl FnMut(&Seen<'_>) -> ControlFlow<()> {
    move |seen| {
        if seen.visibility == Visibility::Gone { ControlFlow::Continue(()) } else { visit(seen) }
    }
}

impl<'a> Seen<'a> {
    pub(super) fn of(
        (batch, generation): (&'a Batch, u32),
        (offset, record, place): (Offset, Record<'a>, Range<usize>),
        visibility: Visibility,
    ) -> Self {
        let position = batch.position + (BatchHeader::BYTES + place.start) as u64;
        let (time, encoded) = (batch.header.time, &batch.body[place]);
        Self {
            offset,
            time,
            record,
            encoded,
            visibility,
            batch: batch.header.base_offset,
            body: &batch.body,
            generation,
            position,
        }
    }

    pub fn sender(&self) -> Sender<'_> {
        Sender::of(self.body).unwrap_or_default()
    }

    /// Who published it here, unless it is a copy.
    pub fn publisher(&self) -> Option<Name> {
        Some(self.sender().principal)
            .filter(|it| !it.is_empty())
            .and_then(|it| Name::new("principal", it).ok())
    }

    pub fn schedule(&self) -> Schedule {
        Schedule::of(&self.record, self.offset, self.time)
    }

    /// For [`Shard::fetch_placed`].
    pub fn place(&self) -> Place {
        Place {
            generation: self.generation,
            position: self.position,
            bytes: self.encoded.len() as u32,
            crc: crc32fast::hash(self.encoded),
            time: self.time,
        }
    }

    pub fn stored_bytes(&self) -> u64 {
        self.encoded.len() as u64
    }

    /// As [`Self::keep`], for many records in a row: they share their allocations.
    pub fn keep_in(&self, arena: &mut BytesMut) -> StoredRecord {
        if arena.capacity() < self.encoded.len() {
            *arena = BytesMut::with_capacity(self.encoded.len().max(ARENA_BYTES));
        }
        arena.extend_from_slice(self.encoded);
        StoredRecord {
            offset: self.offset,
            time: self.time,
            encoded: arena.split().freeze(),
            publisher: None,
        }
    }

    pub fn keep(&self) -> StoredRecord {
        StoredRecord {
            offset: self.offset,
            time: self.time,
            encoded: Bytes::copy_from_slice(self.encoded),
            publisher: None,
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Visited {
    /// The offset of the record at which the visitor broke off, or the end of the range.
    pub next_offset: Offset,
    /// Records that were passed over because retention has removed them.
    pub removed: u64,
    pub damaged: u64,
}

impl Shard {
    /// Visits the records in `range` that are not gone, as far as the partition reaches. It blocks on the disk.
    pub fn visit(
        &self,
        key: PartitionKey,
        range: Range<Offset>,
        visit: impl FnMut(&Seen<'_>) -> ControlFlow<()>,
    ) -> Result<Visited, StoreError> {
        self.visit_stored(key, range, unless_gone(visit))
    }

    /// Visits what has been trimmed off the first segment, and so is still in its file.
    pub fn visit_trimmed(
        &self,
        key: PartitionKey,
        mut visit: impl FnMut(&Seen<'_>),
    ) -> Result<(), StoreError> {
        let (segment, first) =
            self.look(key, |_, it| (it.segments().front().copied(), it.first_offset()))?;
        let trimmed = segment.filter(|it| it.base_offset < first);
        let Some((segment, in_file, tail)) =
            trimmed.and_then(|it| self.parts_of(SegmentId::of(key, &it)))
        else {
            return Ok(());
        };
        let file = (in_file.bytes > 0).then_some(Source::File(in_file));
        for source in file.into_iter().chain([Source::Tail(tail)]) {
            let _ =
                self.scan(
                    key,
                    source,
                    &Target::offset(segment.base_offset),
                    |found| match found {
                        Found::Batch(batch) if batch.header.base_offset >= first => {
                            ControlFlow::Break(())
                        }
                        Found::Batch(batch) => {
                            let trimmed =
                                records_of(&batch).take_while(|(offset, ..)| *offset < first);
                            trimmed.for_each(|record| {
                                visit(&Seen::of(
                                    (&batch, segment.generation),
                                    record,
                                    Visibility::Gone,
                                ))
                            });
                            ControlFlow::Continue(())
                        }
                        Found::Damaged { .. } => ControlFlow::Continue(()),
                    },
                )?;
        }
        Ok(())
    }

    /// As [`Self::visit`], with those that are gone. It is only for removing their bytes.
    pub fn visit_stored(
        &self,
        key: PartitionKey,
        range: Range<Offset>,
        mut visit: impl FnMut(&Seen<'_>) -> ControlFlow<()>,
    ) -> Result<Visited, StoreError> {
        let mut visited = Visited { next_offset: range.start, ..Visited::default() };
        loop {
            let view = self.view(key, &Target::offset(visited.next_offset), TAIL_BATCHES)?;
            let end = range.end.min(view.end_offset);
            visited.removed += view.first_offset.min(end).since(visited.next_offset);
            visited.next_offset = visited.next_offset.max(view.first_offset.min(end));
            if visited.next_offset >= end {
                return Ok(visited);
            }
            let generation = if let Source::File(it) = &view.source { it.generation } else { 0 };
            let flow =
                self.scan(key, view.source, &Target::offset(visited.next_offset), |found| {
                    let passed = match found {
                        Found::Damaged { offsets, .. } => {
                            visited.damaged += offsets.end.min(end).since(visited.next_offset);
                            offsets.end
                        }
                        Found::Batch(batch) if batch.header.end_offset() <= visited.next_offset => {
                            batch.header.end_offset()
                        }
                        Found::Batch(batch) => {
                            let wanted = visited.next_offset..end;
                            for (offset, record, place) in
                                records_of(&batch).filter(|(offset, ..)| wanted.contains(offset))
                            {
                                visited.next_offset = offset;
                                let visibility = view.marks.visibility(offset, &record);
                                visit(&Seen::of(
                                    (&batch, generation),
                                    (offset, record, place),
                                    visibility,
                                ))?;
                            }
                            batch.header.end_offset()
                        }
                    };
                    visited.next_offset = visited.next_offset.max(passed.min(end));
                    if visited.next_offset >= end {
                        ControlFlow::Break(())
                    } else {
                        ControlFlow::Continue(())
                    }
                })?;
            if flow.is_break() {
                return Ok(visited);
            }
        }
    }

    /// Reads the records at `offsets`, and gives them in that order. One that is removed or damaged
    /// is `None`. It leaves out the end of the list once `max_bytes` are read.
    pub fn fetch(
        &self,
        key: PartitionKey,
        mut offsets: &[Offset],
        max_bytes: u64,
    ) -> Result<Vec<Option<StoredRecord>>, StoreError> {
        loop {
            // In the order of the file, so that each batch is read once.
            let mut sorted = offsets.to_vec();
            sorted.sort_unstable();
            sorted.dedup();
            let read = self.fetch_ascending(key, &sorted, max_bytes)?;
            let found: Vec<_> = offsets
                .iter()
                .map_while(|offset| read.get(sorted.binary_search(offset).ok()?).cloned())
                .collect();
            if !found.is_empty() || offsets.len() <= 1 {
                return Ok(found);
            }
            offsets = &offsets[..offsets.len() / 2];
        }
    }

    pub(super) fn fetch_ascending(
        &self,
        key: PartitionKey,
        offsets: &[Offset],
        max_bytes: u64,
    ) -> Result<Vec<Option<StoredRecord>>, StoreError> {
        let (mut found, mut bytes) = (Vec::with_capacity(offsets.len()), 0);
        for near in offsets.chunk_by(|first, second| second.since(*first) <= NEAR_RECORDS) {
            let start = found.len();
            self.visit(key, near[0]..near[near.len() - 1].plus(1), |seen| {
                if let Ok(index) = near.binary_search(&seen.offset) {
                    found.resize(start + index, None);
                    found.push(Some(StoredRecord { publisher: seen.publisher(), ..seen.keep() }));
                    bytes += seen.stored_bytes();
                }
                if bytes >= max_bytes { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            })?;
            if bytes >= max_bytes {
                break;
            }
            found.resize(start + near.len(), None);
        }
        Ok(found)
    }
}
