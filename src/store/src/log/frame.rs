//! The bytes of the command log.
//!
//! ```text
//! entry := frame(start) body frame(echo)
//! frame := head command
//!
//!  0  magic "MQc1"           16  body_bytes  u32     40  synced_through  u64
//!  4  crc            u32     20  body_crc    u32     48  time            i64
//!  8  kind           u32     24  term        u64
//! 12  command_bytes  u32     32  index       u64
//! ```
//!
//! `crc` covers the rest of the frame and starts from the file's random salt, so frames that are
//! left over in a recycled file, or that lie inside a payload, are not valid.
//!
//! Offsets are given out as commands are applied, so losing one command would renumber all later
//! records. That is why the command is written twice. The body is not: losing it costs only its
//! own records.

use bytes::{Buf, BufMut, Bytes};
use mq_model::{LogIndex, Timestamp};

use super::Entry;

const HEAD_BYTES: usize = 56;
const MAGIC: &[u8; 4] = b"MQc1";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Start = 1,
    Echo = 2,
    /// No entry. It records that a sync finished, which tells later damage from a torn write.
    Seal = 3,
}

pub fn entry_bytes(entry: &Entry) -> u64 {
    (2 * (HEAD_BYTES + entry.command.len()) + entry.body.len()) as u64
}

pub fn encode(kind: Kind, entry: &Entry, synced_through: LogIndex, salt: u32, out: &mut Vec<u8>) {
    let start = out.len();
    out.put_slice(MAGIC);
    out.put_u32_le(0);
    out.put_u32_le(kind as u32);
    out.put_u32_le(entry.command.len() as u32);
    out.put_u32_le(entry.body.len() as u32);
    out.put_u32_le(entry.body_crc);
    out.put_u64_le(entry.term);
    out.put_u64_le(entry.index.0);
    out.put_u64_le(synced_through.0);
    out.put_i64_le(entry.time.0);
    out.put_slice(&entry.command);
    let crc = checksum(&out[start + 8..], salt);
    out[start + 4..start + 8].copy_from_slice(&crc.to_le_bytes());
}

fn checksum(bytes: &[u8], salt: u32) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(salt);
    hasher.update(bytes);
    hasher.finalize()
}

/// A valid frame, and the body beside it, which has not been checked.
#[derive(Debug)]
pub struct Frame<'a> {
    pub kind: Kind,
    pub index: LogIndex,
    pub synced_through: LogIndex,
    term: u64,
    time: Timestamp,
    command: &'a [u8],
    body: &'a [u8],
    body_crc: u32,
}

impl Frame<'_> {
    pub fn has_intact_body(&self) -> bool {
        crc32fast::hash(self.body) == self.body_crc
    }

    pub fn to_entry(&self) -> Entry {
        let (command, body) = (self.command.to_vec(), Bytes::copy_from_slice(self.body));
        Entry {
            term: self.term,
            index: self.index,
            time: self.time,
            command,
            body,
            body_crc: self.body_crc,
        }
    }
}

/// Every valid frame of a file, stepping over whatever lies between them.
pub fn frames(file: &[u8], salt: u32) -> impl Iterator<Item = Frame<'_>> {
    let mut position = 0;
    let finder = memchr::memmem::Finder::new(MAGIC);
    std::iter::from_fn(move || {
        loop {
            position += finder.find(&file[position..])?;
            if let Some((frame, end)) = decode(file, position, salt) {
                position = end;
                return Some(frame);
            }
            position += 1;
        }
    })
}

fn decode(file: &[u8], position: usize, salt: u32) -> Option<(Frame<'_>, usize)> {
    let mut head = file.get(position + MAGIC.len()..position + HEAD_BYTES)?;
    let (crc, kind) = (head.get_u32_le(), head.get_u32_le());
    let kind =
        [Kind::Start, Kind::Echo, Kind::Seal].into_iter().find(|known| *known as u32 == kind)?;
    let (command_bytes, body_bytes) = (head.get_u32_le() as usize, head.get_u32_le() as usize);
    let end = position + HEAD_BYTES + command_bytes;
    if checksum(file.get(position + 8..end)?, salt) != crc {
        return None;
    }
    let body = match kind {
        Kind::Start | Kind::Seal => end..end + body_bytes,
        Kind::Echo => position.checked_sub(body_bytes)?..position,
    };
    let frame = Frame {
        kind,
        body_crc: head.get_u32_le(),
        term: head.get_u64_le(),
        index: LogIndex(head.get_u64_le()),
        synced_through: LogIndex(head.get_u64_le()),
        time: Timestamp(head.get_i64_le()),
        command: &file[position + HEAD_BYTES..end],
        body: file.get(body.clone())?,
    };
    Some((frame, end.max(body.end)))
}
