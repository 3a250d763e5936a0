//! Reads a segment file batch by batch, checking each and stepping over damage.

use std::{
    fs::{self, File},
    io,
    ops::Range,
    path::Path,
};

use bytes::Bytes;
use mq_model::{ObjectId, Offset, Segment, Target, format::BatchHeader, limits::KIB};

use super::{
    Batch, HEADER_BYTES, SegmentId,
    index::{self, IndexDamaged, NewSlots, Slot},
};
use crate::{FindingKind, archive::Archive, files, findings::Findings};

const FIRST_WINDOW_BYTES: u64 = 64 * KIB;
const MAX_WINDOW_BYTES: u64 = 512 * KIB;

#[derive(Debug)]
pub enum Found {
    Batch(Batch),
    /// Records that were stored from `position` on and can't be read.
    Damaged {
        offsets: Range<Offset>,
        position: u64,
    },
}

impl Found {
    pub fn end_offset(&self) -> Offset {
        match self {
            Self::Batch(batch) => batch.header.end_offset(),
            Self::Damaged { offsets, .. } => offsets.end,
        }
    }
}

pub enum Medium<'a> {
    Missing,
    File(File),
    Archive(&'a Archive, ObjectId),
}

impl Medium<'_> {
    pub fn local(path: &Path) -> io::Result<Self> {
        Ok(files::if_present(File::open(path))?.map_or(Self::Missing, Self::File))
    }

    /// `length` bytes from `start` in the file, or fewer if that ends first.
    pub fn read(&self, start: u64, length: u64) -> io::Result<Bytes> {
        match self {
            Self::Missing => Ok(Bytes::new()),
            Self::File(file) => files::read_at(file, start, length as usize).map(Into::into),
            Self::Archive(archive, object) => archive.read(*object, start..start + length),
        }
    }
}

pub struct SegmentScan<'a> {
    directory: &'a Path,
    findings: &'a Findings,
    id: SegmentId,
    /// As much of the segment as is in the file.
    extent: Segment,
    medium: Medium<'a>,
    position: u64,
    next_offset: Offset,
    window: Bytes,
    window_position: u64,
    window_bytes: u64,
}

impl<'a> SegmentScan<'a> {
    pub fn new(
        medium: Medium<'a>,
        directory: &'a Path,
        findings: &'a Findings,
        id: SegmentId,
        extent: Segment,
    ) -> Self {
        Self {
            medium,
            directory,
            findings,
            id,
            extent,
            position: 0,
            next_offset: extent.base_offset,
            window: Bytes::new(),
            window_position: 0,
            window_bytes: FIRST_WINDOW_BYTES,
        }
    }

    /// Moves to a batch shortly before `target`, rebuilding the index if it is damaged.
    pub fn seek(&mut self, target: &Target) -> io::Result<()> {
        let segment = self.id.base_offset;
        let is_early_enough = |slot: &Slot| {
            slot.base_offset <= target.offset
                || slot.time < target.time
                || (segment, slot.position) <= target.position
        };
        if matches!(self.medium, Medium::Missing) || *target == Target::offset(segment) {
            return Ok(());
        }
        let slot = match index::search(
            &self.id.index_path(self.directory),
            self.extent.bytes,
            is_early_enough,
        )? {
            Ok(slot) => slot,
            Err(IndexDamaged) => self.rebuild_index().map(|()| None)?,
        };
        (self.position, self.next_offset) =
            slot.map_or((0, segment), |slot| (slot.position, slot.base_offset));
        Ok(())
    }

    pub fn rebuild_index(&mut self) -> io::Result<()> {
        let mut slots = NewSlots::default();
        let mut slot = Slot {
            position: 0,
            base_offset: self.extent.base_offset,
            time: self.extent.first_time,
        };
        let mut start = 0;
        while let Some(found) = self.next()? {
            if let Found::Batch(batch) = &found {
                slot = batch.into();
            }
            slots.cover(std::mem::replace(&mut start, self.position)..self.position, slot);
        }
        let path = self.id.index_path(self.directory);
        let written = slots.write(&path);
        if !self.extent.is_archived() && !self.id.path(self.directory).exists() {
            // Retention removed the segment meanwhile, which is why its index was gone.
            return files::if_present(fs::remove_file(path)).map(drop);
        }
        match written {
            Ok(_) => self.findings.report(
                FindingKind::Repaired,
                &path,
                "the index was damaged and has been rebuilt",
            ),
            Err(error) => tracing::warn!(%error, ?path, "a damaged index could not be rebuilt"),
        }
        Ok(())
    }

    pub fn next(&mut self) -> io::Result<Option<Found>> {
        let (position, first_offset) = (self.position, self.next_offset);
        if position >= self.extent.bytes {
            return Ok(None);
        }
        if let Some(header) = self.header_at(position)? {
            let body =
                self.fetch(position + BatchHeader::BYTES as u64, header.body_bytes.into())?;
            (self.position, self.next_offset) =
                (position + header.batch_bytes(), header.end_offset());
            if body.len() == header.body_bytes as usize && crc32fast::hash(&body) == header.body_crc
            {
                return Ok(Some(Found::Batch(Batch {
                    segment: self.id.base_offset,
                    position,
                    header,
                    body,
                })));
            }
        } else {
            (self.position, self.next_offset) = self.find_header_after(position)?;
        }
        Ok(Some(Found::Damaged { offsets: first_offset..self.next_offset, position }))
    }

    fn header_at(&mut self, position: u64) -> io::Result<Option<BatchHeader>> {
        let bytes = self.fetch(position, BatchHeader::BYTES as u64)?;
        Ok(BatchHeader::decode(&bytes, self.id.key, position).ok().filter(|header| {
            header.base_offset >= self.next_offset
                && header.end_offset() <= self.extent.end_offset
                && position + header.batch_bytes() <= self.extent.bytes
        }))
    }

    /// The position and offset of the next batch that has a valid header, or of the end.
    fn find_header_after(&mut self, mut position: u64) -> io::Result<(u64, Offset)> {
        position += 1;
        while position < self.extent.bytes {
            let bytes = self.fetch(position, FIRST_WINDOW_BYTES)?;
            if bytes.len() < BatchHeader::BYTES {
                break;
            }
            for start in memchr::memmem::find_iter(&bytes, BatchHeader::MAGIC) {
                if let Some(header) = self.header_at(position + start as u64)? {
                    return Ok((position + start as u64, header.base_offset));
                }
            }
            position += (bytes.len() + 1 - BatchHeader::MAGIC.len()) as u64;
        }
        Ok((self.extent.bytes, self.extent.end_offset))
    }

    /// `length` bytes from `position`, or fewer if the file ends first.
    fn fetch(&mut self, position: u64, length: u64) -> io::Result<Bytes> {
        let window_end = self.window_position + self.window.len() as u64;
        if position < self.window_position || position + length > window_end {
            let wanted =
                length.max(self.window_bytes).min(self.extent.bytes.saturating_sub(position));
            self.window = self.medium.read(HEADER_BYTES + position, wanted)?;
            self.window_position = position;
            self.window_bytes = MAX_WINDOW_BYTES.min(2 * self.window_bytes);
        }
        let start = (position - self.window_position) as usize;
        Ok(self.window.slice(start..self.window.len().min(start + length as usize)))
    }
}
