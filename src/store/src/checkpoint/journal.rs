//! A file of checksummed MessagePack values, added to at its end.
//!
//! ```text
//! frame := length:u32 crc:u32 value
//! ```

use std::{
    fs::File,
    io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write},
    path::Path,
};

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

/// Makes `values` the end of the file from `position` on, and syncs. Gives the file's new size.
pub fn write_at(path: &Path, position: u64, values: &[impl Serialize]) -> io::Result<u64> {
    let (mut file, mut frame) = (BufWriter::new(files::open_for_writing(path)?), Vec::new());
    file.seek(SeekFrom::Start(position))?;
    for value in values {
        frame.clear();
        encode(value, &mut frame)?;
        file.write_all(&frame)?;
    }
    let end = file.stream_position()?;
    let file = file.into_inner()?;
    file.set_len(end)?;
    file.sync_data()?;
    if position == 0 {
        files::sync_parent(path)?;
    }
    Ok(end)
}

/// Makes `value` the whole of a file, so that a crash leaves either it or the old one.
pub fn save(path: &Path, value: &impl Serialize) -> io::Result<()> {
    let mut bytes = Vec::new();
    encode(value, &mut bytes).and_then(|()| files::replace(path, &bytes))
}

/// What [`save`] wrote, unless that is missing or damaged.
pub fn load<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    let mut found = None;
    read(path, u64::MAX, |value| found = Some(value)).map(|_| found)
}

/// Visits the values in the first `max_bytes`, up to any that is not valid. Gives their size.
pub fn read<T: DeserializeOwned>(
    path: &Path,
    max_bytes: u64,
    mut visit: impl FnMut(T),
) -> io::Result<u64> {
    let Some(file) = files::if_present(File::open(path))? else { return Ok(0) };
    let (mut file, mut valid_bytes) = (BufReader::new(file).take(max_bytes), 0);
    while let Some(encoded) = read_frame(&mut file)?
        && let Ok(value) = rmp_serde::from_slice(&encoded)
    {
        visit(value);
        valid_bytes += (FRAME_HEAD_BYTES + encoded.len()) as u64;
    }
    Ok(valid_bytes)
}

fn read_frame(file: &mut impl Read) -> io::Result<Option<Vec<u8>>> {
    let (mut head, mut value) = (Vec::new(), Vec::new());
    file.take(FRAME_HEAD_BYTES as u64).read_to_end(&mut head)?;
    let ([length, crc], []) = head.as_chunks() else { return Ok(None) };
    file.take(u32::from_le_bytes(*length).into()).read_to_end(&mut value)?;
    Ok((crc32fast::hash(&value) == u32::from_le_bytes(*crc)).then_some(value))
}
