//! A file of checksummed MessagePack values, added to at its end.
//!
//! ```text
//! frame := length:u32 crc:u32 value
//! ```

use std::{fs, io, os::unix::fs::FileExt, path::Path};

use serde::{Serialize, de::DeserializeOwned};

use crate::files;

const FRAME_HEAD_BYTES: usize = 8;

pub fn encode(value: &impl Serialize, out: &mut Vec<u8>) -> io::Result<()> {
    let start = out.len();
    out.extend([0; FRAME_HEAD_BYTES]);
    rmp_serde::encode::write(out, value).map_err(io::Error::other)?;
    let (head, value) = out[start..].split_at_mut(FRAME_HEAD_BYTES);
    head[..4].copy_from_slice(&(value.len() as u32).to_le_bytes());
    head[4..].copy_from_slice(&crc32fast::hash(value).to_le_bytes());
    Ok(())
}

/// Makes `frames` the end of the file from `position` on, and syncs.
pub fn write_at(path: &Path, position: u64, frames: &[u8]) -> io::Result<()> {
    let file = files::open_for_writing(path)?;
    file.write_all_at(frames, position)?;
    file.set_len(position + frames.len() as u64)?;
    file.sync_data()?;
    if position == 0 { files::sync_parent(path) } else { Ok(()) }
}

/// Visits the values in the first `max_bytes`, up to any that is not valid. Gives their size.
pub fn read<T: DeserializeOwned>(
    path: &Path,
    max_bytes: u64,
    mut visit: impl FnMut(T),
) -> io::Result<u64> {
    let bytes = files::if_present(fs::read(path))?.unwrap_or_default();
    let bytes = &bytes[..max_bytes.min(bytes.len() as u64) as usize];
    let mut rest = bytes;
    while let Some((value, after)) = decode(rest) {
        visit(value);
        rest = after;
    }
    Ok((bytes.len() - rest.len()) as u64)
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<(T, &[u8])> {
    let (length, rest) = bytes.split_first_chunk()?;
    let (crc, rest) = rest.split_first_chunk()?;
    let (value, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    if crc32fast::hash(value) != u32::from_le_bytes(*crc) {
        return None;
    }
    Some((rmp_serde::from_slice(value).ok()?, rest))
}
