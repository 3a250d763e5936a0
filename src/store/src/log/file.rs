//! One file of the command log.

use std::{fs::File, io, os::unix::fs::FileExt, path::Path};

use mq_model::{LogIndex, limits::KIB};

use super::{
    Entry,
    frame::{self, Kind},
};
use crate::{faults, files};

/// A file that is being grown by small writes gets this many zeros ahead of them.
const ZERO_AHEAD_BYTES: u64 = 256 * KIB;
const SEAL_ROOM_BYTES: u64 = 64;
const BUFFER_BYTES: usize = 512 * KIB as usize;

/// A log file's name, which is all that has to be known to read it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileName {
    /// A later file overrides an earlier one from its own `first_index` on.
    pub sequence: u64,
    pub first_index: LogIndex,
    pub salt: u32,
}

impl FileName {
    pub fn parse(name: &str) -> Option<Self> {
        let mut parts = name.strip_suffix(".log")?.split('-');
        let parsed = Self {
            sequence: parts.next()?.parse().ok()?,
            first_index: LogIndex(parts.next()?.parse().ok().filter(|index| *index > 0)?),
            salt: u32::from_str_radix(parts.next()?, 16).ok()?,
        };
        (parsed.text() == name).then_some(parsed)
    }

    /// Where the first of the `later` files takes over from an earlier one.
    pub fn overridden_from<'a>(later: impl IntoIterator<Item = &'a Self>) -> Option<LogIndex> {
        later.into_iter().map(|it| it.first_index).min()
    }

    pub fn text(&self) -> String {
        format!("{:012}-{:020}-{:08x}.log", self.sequence, self.first_index.0, self.salt)
    }
}

/// The file that entries are being added to.
#[derive(Debug)]
pub struct LogFile {
    file: File,
    salt: u32,
    position: u64,
    allocated_bytes: u64,
    buffer: Vec<u8>,
}

impl LogFile {
    pub fn open(path: &Path, salt: u32) -> io::Result<Self> {
        let file = files::open_for_writing(path)?;
        Ok(Self {
            allocated_bytes: file.metadata()?.len(),
            file,
            salt,
            position: 0,
            buffer: Vec::new(),
        })
    }

    pub fn written_bytes(&self) -> u64 {
        self.position
    }

    /// Claims the space for `bytes` more, so that a full disk fails here and not mid-entry.
    pub fn make_room(&mut self, bytes: u64) -> io::Result<()> {
        let needed = self.position + bytes + SEAL_ROOM_BYTES;
        if needed <= self.allocated_bytes {
            return Ok(());
        }
        // A sync over blocks that were written before has no metadata to commit, and is much faster.
        if bytes < ZERO_AHEAD_BYTES / 4 {
            files::write_zeros(&self.file, self.allocated_bytes..needed + ZERO_AHEAD_BYTES)?;
            self.allocated_bytes = needed + ZERO_AHEAD_BYTES;
        } else {
            files::allocate(&self.file, self.allocated_bytes..needed)?;
            self.allocated_bytes = needed;
        }
        Ok(())
    }

    pub fn write(&mut self, entries: &[Entry], synced_through: LogIndex) -> io::Result<()> {
        for entry in entries {
            frame::encode(Kind::Start, entry, synced_through, self.salt, &mut self.buffer);
            if self.buffer.len() + entry.body.len() > BUFFER_BYTES {
                self.write_buffer()?;
                self.file.write_all_at(&entry.body, self.position)?;
                self.position += entry.body.len() as u64;
            } else {
                self.buffer.extend_from_slice(&entry.body);
            }
            frame::encode(Kind::Echo, entry, synced_through, self.salt, &mut self.buffer);
        }
        self.write_buffer()
    }

    /// Writes a seal where the next entry will go. That entry says the same, so it may replace it.
    pub fn seal(&mut self, synced_through: LogIndex) -> io::Result<()> {
        frame::encode(Kind::Seal, &Entry::default(), synced_through, self.salt, &mut self.buffer);
        let written = self.file.write_all_at(&self.buffer, self.position);
        self.buffer.clear();
        written
    }

    pub fn sync(&self) -> io::Result<()> {
        faults::stall("stall-log-sync");
        faults::fail("fail-log-sync")?;
        self.file.sync_data()
    }

    fn write_buffer(&mut self) -> io::Result<()> {
        self.file.write_all_at(&self.buffer, self.position)?;
        self.position += self.buffer.len() as u64;
        self.buffer.clear();
        Ok(())
    }
}
