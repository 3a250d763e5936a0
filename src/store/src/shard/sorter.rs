//! Puts more records in the order of their lane than memory has room for.
//!
//! The least keys are in memory. The others are in sorted blocks, in a file that has no name and
//! so ends with its process. What can't be kept there is forgotten, and has to be found again.
//!
//! ```text
//! block := entry* crc:u32
//! entry := due:i64 offset:u64 generation:u32 position:u64 bytes:u32 crc:u32 time:i64
//! ```

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::PathBuf,
};

use bytes::{Buf, BufMut};
use mq_model::{LaneKey, Offset, Timestamp};

use super::{Place, Shard};
use crate::files;

const MEMORY_KEYS: usize = 64 * 1024;
const BLOCK_KEYS: usize = 256;
const BLOCKS: usize = 64 * 1024;
const ENTRY_BYTES: usize = 44;
const BLOCK_BYTES: usize = BLOCK_KEYS * ENTRY_BYTES + 4;

#[derive(Debug, Default)]
pub struct Sorter {
    memory: BTreeMap<LaneKey, Place>,
    /// Keys before this are done with.
    floor: LaneKey,
    /// Each block's least key, and its position in the file.
    blocks: BTreeSet<(LaneKey, u64)>,
    free_positions: Vec<u64>,
    directory: Option<PathBuf>,
    file: Option<File>,
    forgotten_from: Option<LaneKey>,
}

impl Shard {
    pub fn sorter(&self) -> Sorter {
        let has_room = !self.shared.context.disk.usage().is_full;
        Sorter { directory: has_room.then(|| self.segments_path().into()), ..Sorter::default() }
    }
}

impl Sorter {
    /// So many of the least keys are never moved out of memory.
    pub const KEPT_KEYS: usize = MEMORY_KEYS / 2;

    /// Of two places for one key, the newer is kept.
    pub fn insert(&mut self, key: LaneKey, place: Place) {
        if key < self.floor || self.forgotten_from.is_some_and(|from| key >= from) {
            return;
        }
        let known = self.memory.entry(key).or_insert(place);
        if known.generation < place.generation {
            *known = place;
        }
        if self.memory.len() >= MEMORY_KEYS {
            self.spill();
        }
    }

    pub fn drop_before(&mut self, floor: LaneKey) {
        self.memory = self.memory.split_off(&floor);
        self.floor = floor;
    }

    /// The least key that is not in memory.
    pub fn horizon(&self) -> Option<LaneKey> {
        self.blocks.first().map(|(least, _)| *least).into_iter().chain(self.forgotten_from).min()
    }

    /// Those in memory, which before the horizon are all.
    pub fn from(&self, least: LaneKey) -> impl Iterator<Item = (LaneKey, Place)> + Clone {
        self.memory.range(least..).map(|(key, place)| (*key, *place))
    }

    /// Brings the keys at the horizon into memory. Says false if they have been forgotten.
    pub fn advance(&mut self) -> bool {
        if self.horizon() == self.forgotten_from {
            return false;
        }
        let Some((least, position)) = self.blocks.pop_first() else { return false };
        let read = self.file.as_ref().and_then(|it| files::read_at(it, position, BLOCK_BYTES).ok());
        self.free_positions.push(position);
        if self.blocks.is_empty() {
            (self.file, self.free_positions) = (None, Vec::new());
        }
        match read.as_deref().and_then(decode) {
            Some(entries) => entries.for_each(|(key, place)| self.insert(key, place)),
            None => self.forget_from(least),
        }
        true
    }

    fn spill(&mut self) {
        let Some(middle) = self.memory.keys().nth(Self::KEPT_KEYS).copied() else { return };
        for block in Vec::from_iter(self.memory.split_off(&middle)).chunks(BLOCK_KEYS) {
            if let Err(error) = self.write(block) {
                tracing::debug!(%error, "the order of some delayed records will be read again");
                return self.forget_from(block[0].0);
            }
        }
    }

    fn write(&mut self, block: &[(LaneKey, Place)]) -> io::Result<()> {
        let directory = self.directory.as_ref().filter(|_| self.blocks.len() < BLOCKS);
        let directory = directory.ok_or(io::ErrorKind::StorageFull)?;
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(tempfile::tempfile_in(directory)?),
        };
        let end = (self.blocks.len() * BLOCK_BYTES) as u64;
        let position = self.free_positions.last().copied().unwrap_or(end);
        file.write_all_at(&encode(block), position)?;
        self.free_positions.pop();
        self.blocks.insert((block[0].0, position));
        Ok(())
    }

    fn forget_from(&mut self, key: LaneKey) {
        self.forgotten_from = Some(self.forgotten_from.map_or(key, |known| known.min(key)));
    }
}

fn encode(block: &[(LaneKey, Place)]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(BLOCK_BYTES);
    for (key, place) in block {
        bytes.put_i64_le(key.due.0);
        bytes.put_u64_le(key.offset.0);
        bytes.put_u32_le(place.generation);
        bytes.put_u64_le(place.position);
        bytes.put_u32_le(place.bytes);
        bytes.put_u32_le(place.crc);
        bytes.put_i64_le(place.time.0);
    }
    bytes.put_u32_le(crc32fast::hash(&bytes));
    bytes
}

fn decode(block: &[u8]) -> Option<impl Iterator<Item = (LaneKey, Place)>> {
    let (entries, crc) = block.split_at_checked(BLOCK_KEYS * ENTRY_BYTES)?;
    let entry = |mut it: &[u8]| {
        let key = LaneKey { due: Timestamp(it.get_i64_le()), offset: Offset(it.get_u64_le()) };
        let place = Place {
            generation: it.get_u32_le(),
            position: it.get_u64_le(),
            bytes: it.get_u32_le(),
            crc: it.get_u32_le(),
            time: Timestamp(it.get_i64_le()),
        };
        (key, place)
    };
    (crc == crc32fast::hash(entries).to_le_bytes()).then(|| entries.chunks(ENTRY_BYTES).map(entry))
}

/// Only whole blocks are written.
const _: () = assert!((MEMORY_KEYS - Sorter::KEPT_KEYS).is_multiple_of(BLOCK_KEYS));

#[cfg(test)]
mod tests {
    use super::*;

    const COUNT: u64 = 150_000;

    fn filled(directory: Option<PathBuf>) -> Sorter {
        let mut sorter = Sorter { directory, ..Sorter::default() };
        for offset in 0..COUNT {
            let due = Timestamp((offset * 7919 % COUNT) as i64);
            let place = Place { position: offset, ..Place::default() };
            sorter.insert(LaneKey { due, offset: Offset(offset) }, place);
        }
        sorter
    }

    /// Checks that no key is left out before the last that it gives, and gives their number.
    fn drain(sorter: &mut Sorter) -> u64 {
        let mut count = 0;
        loop {
            let (horizon, mut floor) = (sorter.horizon(), sorter.floor);
            for (key, place) in
                sorter.from(floor).take_while(|(key, _)| horizon.is_none_or(|it| *key < it))
            {
                assert_eq!((key.due.0 as u64, place.position), (count, key.offset.0));
                (count, floor) = (count + 1, key.next());
            }
            sorter.drop_before(floor);
            assert!(sorter.memory.len() < MEMORY_KEYS);
            if !sorter.advance() {
                return count;
            }
        }
    }

    #[test]
    fn more_keys_than_fit_in_memory_come_in_order() {
        let directory = tempfile::tempdir().unwrap();
        let mut sorter = filled(Some(directory.path().into()));
        assert_eq!((drain(&mut sorter), sorter.horizon()), (COUNT, None));
        assert!(sorter.file.is_none());
    }

    #[test]
    fn it_stops_short_of_keys_that_it_could_not_write_or_read_back() {
        let directory = tempfile::tempdir().unwrap();
        let damaged = filled(Some(directory.path().into()));
        damaged.file.as_ref().unwrap().write_all_at(b"damage", 100).unwrap();
        for mut sorter in [damaged, filled(None)] {
            assert!((Sorter::KEPT_KEYS as u64..COUNT).contains(&drain(&mut sorter)));
            assert!(sorter.horizon().is_some());
        }
    }
}
