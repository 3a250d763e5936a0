//! A segment's offset and time index.
//!
//! ```text
//! slot := position:u64 base_offset:u64 time:i64 crc:u32
//! ```
//!
//! Slot `n` describes the batch that covers position `(n + 1) * 32 KiB`. As every slot has a fixed
//! place, a replay writes the same bytes again, and a search needs nothing in memory. The first
//! 32 KiB need no slot, so a small segment has no index file.

use std::{fs::File, io, ops::Range, os::unix::fs::FileExt, path::Path};

use bytes::{Buf, BufMut};
use mq_model::{Offset, Timestamp, limits::KIB};

use super::Batch;
use crate::files;

const STRIDE_BYTES: u64 = 32 * KIB;
const SLOT_BYTES: usize = 28;
/// Copying this many costs about as much as one more system call.
const SLOTS_READ_AT_ONCE: u64 = 256;

/// A place from which a segment can be scanned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot {
    pub position: u64,
    pub base_offset: Offset,
    pub time: Timestamp,
}

impl From<&Batch> for Slot {
    fn from(batch: &Batch) -> Self {
        Self {
            position: batch.position,
            base_offset: batch.header.base_offset,
            time: batch.header.time,
        }
    }
}

/// The slots of a segment that holds `bytes`.
fn slot_count(bytes: u64) -> u64 {
    bytes.saturating_sub(1) / STRIDE_BYTES
}

/// Consecutive slots, waiting to be written.
#[derive(Debug, Default)]
pub struct NewSlots {
    first: u64,
    bytes: Vec<u8>,
}

impl NewSlots {
    /// Makes `slot` the answer for the positions in `covered`.
    pub fn cover(&mut self, covered: Range<u64>, slot: Slot) {
        for number in slot_count(covered.start)..slot_count(covered.end) {
            if self.bytes.is_empty() {
                self.first = number;
            }
            let start = self.bytes.len();
            self.bytes.put_u64_le(slot.position);
            self.bytes.put_u64_le(slot.base_offset.0);
            self.bytes.put_i64_le(slot.time.0);
            self.bytes.put_u32_le(checksum(&self.bytes[start..], number));
        }
    }

    /// Writes the slots, and says whether there were any.
    pub fn write(&self, path: &Path) -> io::Result<bool> {
        if !self.bytes.is_empty() {
            files::open_for_writing(path)?
                .write_all_at(&self.bytes, self.first * SLOT_BYTES as u64)?;
        }
        Ok(!self.bytes.is_empty())
    }
}

fn checksum(fields: &[u8], number: u64) -> u32 {
    crc32fast::hash(fields) ^ number as u32
}

#[derive(Debug)]
pub struct IndexDamaged;

/// The last slot that `is_early_enough`, among those of a segment that holds `bytes`.
pub fn search(
    path: &Path,
    bytes: u64,
    is_early_enough: impl Fn(&Slot) -> bool,
) -> io::Result<Result<Option<Slot>, IndexDamaged>> {
    let (mut candidates, mut best) = (0..slot_count(bytes), None);
    if candidates.is_empty() {
        return Ok(Ok(None));
    }
    let Some(file) = files::if_present(File::open(path))? else { return Ok(Err(IndexDamaged)) };
    let (mut read, mut stored) = (0..0, Default::default());
    while !candidates.is_empty() {
        let number = candidates.start.midpoint(candidates.end);
        if !read.contains(&number) {
            let is_near = candidates.end - candidates.start <= SLOTS_READ_AT_ONCE;
            read = if is_near { candidates.clone() } else { number..number + 1 };
            let bytes = (read.end - read.start) as usize * SLOT_BYTES;
            stored = files::read_at(&file, read.start * SLOT_BYTES as u64, bytes)?;
        }
        let slot = stored.chunks(SLOT_BYTES).nth((number - read.start) as usize);
        match slot.and_then(|slot| decode(slot, number)) {
            Some(slot) if is_early_enough(&slot) => {
                (candidates.start, best) = (number + 1, Some(slot))
            }
            Some(_) => candidates.end = number,
            None => return Ok(Err(IndexDamaged)),
        }
    }
    Ok(Ok(best))
}

/// Whether it has every slot of a segment that holds `bytes`.
pub fn is_whole(path: &Path, bytes: u64) -> io::Result<bool> {
    let stored = files::if_present(std::fs::read(path))?.unwrap_or_default();
    let valid = (0..)
        .zip(stored.chunks(SLOT_BYTES))
        .take_while(|(number, slot)| slot.len() == SLOT_BYTES && decode(slot, *number).is_some());
    Ok(valid.count() as u64 >= slot_count(bytes))
}

fn decode(stored: &[u8], number: u64) -> Option<Slot> {
    let (mut fields, crc) = stored.split_at_checked(SLOT_BYTES - 4)?;
    (crc == checksum(fields, number).to_le_bytes()).then(|| Slot {
        position: fields.get_u64_le(),
        base_offset: Offset(fields.get_u64_le()),
        time: Timestamp(fields.get_i64_le()),
    })
}
