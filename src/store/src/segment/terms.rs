//! A segment's term index: which records have a message id, correlation id, type or key.
//!
//! ```text
//! file   := run*
//! run    := end_offset:u64 end_position:u64 bits:u32 entries:u32 crc:u32 bucket{2^bits} entry*
//! bucket := first_entry:u32 entries:u32 crc:u32
//! entry  := term:u32 offset_delta:u32
//! ```
//!
//! A run covers the records from the end of the run before it. A term's entries are in the bucket
//! that its top `bits` name, in the order of their offsets, so a lookup is three reads a run. The
//! file is never synced: one that is missing, short or damaged only makes a search read the records.

use std::{fs::File, io, path::Path};

use bytes::{Buf, BufMut};
use mq_model::{Offset, Term};
use serde::{Deserialize, Serialize};

use crate::files;

pub const EXTENSION: &str = "terms";
/// It bounds the memory that building takes.
pub const RUN_ENTRIES: usize = 1 << 20;
const HEAD_BYTES: u64 = 28;
const BUCKET_BYTES: u64 = 12;
const ENTRY_BYTES: u64 = 8;
const ENTRIES_PER_BUCKET: usize = 64;

/// How far an index reaches into its segment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reach {
    pub end_offset: Offset,
    pub end_position: u64,
}

fn bucket_of(term: Term, bits: u32) -> usize {
    (u64::from(term.0) >> (32 - bits)) as usize
}

/// `entries` are in the order of their offsets.
pub fn encode_run(entries: &[(Term, u32)], reach: Reach) -> Vec<u8> {
    let bits = (entries.len() / ENTRIES_PER_BUCKET).max(1).ilog2();
    let mut starts = vec![0; (1 << bits) + 1];
    entries.iter().for_each(|(term, _)| starts[bucket_of(*term, bits) + 1] += ENTRY_BYTES as usize);
    (1..starts.len()).for_each(|index| starts[index] += starts[index - 1]);
    let (mut body, mut next) = (vec![0; entries.len() * ENTRY_BYTES as usize], starts.clone());
    for (term, delta) in entries {
        let at = &mut next[bucket_of(*term, bits)];
        body[*at..][..ENTRY_BYTES as usize]
            .copy_from_slice(&(u64::from(*delta) << 32 | u64::from(term.0)).to_le_bytes());
        *at += ENTRY_BYTES as usize;
    }
    let mut run = Vec::with_capacity(body.len() + 16 * starts.len());
    [reach.end_offset.0, reach.end_position].into_iter().for_each(|number| run.put_u64_le(number));
    [bits, entries.len() as u32].into_iter().for_each(|number| run.put_u32_le(number));
    run.put_u32_le(crc32fast::hash(&run));
    for (number, bounds) in starts.windows(2).enumerate() {
        let fields =
            [bounds[0], bounds[1] - bounds[0]].map(|bytes| (bytes / ENTRY_BYTES as usize) as u32);
        fields
            .into_iter()
            .chain([checksum(&body[bounds[0]..bounds[1]], number)])
            .for_each(|field| run.put_u32_le(field));
    }
    run.extend(body);
    run
}

/// It is never 0 for an empty bucket, so a hole in the file does not pass for one.
fn checksum(entries: &[u8], bucket: usize) -> u32 {
    crc32fast::hash(entries) ^ !(bucket as u32)
}

/// What an index says. Records beyond `reach` have to be read.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Lookup {
    pub deltas: Vec<u32>,
    pub reach: Reach,
    pub is_damaged: bool,
}

/// Without a term, it only finds the reach.
pub fn look_up(path: &Path, term: Option<Term>, wanted_to: Offset) -> io::Result<Lookup> {
    let (mut found, mut position) = (Lookup::default(), 0);
    let Some(file) = files::if_present(File::open(path))? else { return Ok(found) };
    while found.reach.end_offset < wanted_to {
        let head = files::read_at(&file, position, HEAD_BYTES as usize)?;
        let Some(run_bytes) = read_run(&file, position, &head, term, &mut found)? else {
            found.is_damaged = !head.is_empty();
            break;
        };
        position += run_bytes;
    }
    Ok(found)
}

fn read_run(
    file: &File,
    position: u64,
    head: &[u8],
    term: Option<Term>,
    found: &mut Lookup,
) -> io::Result<Option<u64>> {
    let is_whole = |(fields, crc): &(&[u8], &[u8])| *crc == crc32fast::hash(fields).to_le_bytes();
    let Some((mut fields, _)) = head.split_at_checked(HEAD_BYTES as usize - 4).filter(is_whole)
    else {
        return Ok(None);
    };
    let reach =
        Reach { end_offset: Offset(fields.get_u64_le()), end_position: fields.get_u64_le() };
    let (bits, entries) = (fields.get_u32_le().min(31), u64::from(fields.get_u32_le()));
    let entries_at = position + HEAD_BYTES + (BUCKET_BYTES << bits);
    if let Some(term) = term {
        let number = bucket_of(term, bits);
        let bucket = files::read_at(
            file,
            position + HEAD_BYTES + BUCKET_BYTES * number as u64,
            BUCKET_BYTES as usize,
        )?;
        let mut fields = &bucket[..];
        let [Ok(first), Ok(count), Ok(crc)] =
            [(); 3].map(|()| fields.try_get_u32_le().map(u64::from))
        else {
            return Ok(None);
        };
        let stored = files::read_at(
            file,
            entries_at + ENTRY_BYTES * first,
            (ENTRY_BYTES * count.min(entries)) as usize,
        )?;
        if u64::from(checksum(&stored, number)) != crc {
            return Ok(None);
        }
        let pairs = stored
            .chunks_exact(ENTRY_BYTES as usize)
            .map(|mut entry| (entry.get_u32_le(), entry.get_u32_le()));
        found.deltas.extend(pairs.filter(|(hash, _)| *hash == term.0).map(|(_, delta)| delta));
    }
    found.reach = reach;
    Ok(Some(entries_at + ENTRY_BYTES * entries - position))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mangled_index_never_hides_a_record_within_its_reach() {
        let directory = tempfile::tempdir().unwrap();
        for seed in 0..300 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let terms: Vec<_> = (0..20).map(|_| Term(rng.u32(..))).collect();
            let entries: Vec<_> = (0..600).map(|delta| (terms[rng.usize(..20)], delta)).collect();
            let run = |end: usize| {
                encode_run(
                    &entries[end - 300..end],
                    Reach { end_offset: Offset(end as u64), end_position: 0 },
                )
            };
            let mut bytes = [run(300), run(600)].concat();
            let at = rng.usize(..if seed % 2 == 0 { 80 } else { bytes.len() });
            match seed % 4 {
                0 | 1 => bytes[at] ^= 1 << rng.u8(..8),
                2 => bytes[at..at + 24].fill(0),
                _ if seed > 3 => bytes.truncate(at),
                _ => {}
            }
            std::fs::write(directory.path().join("terms"), bytes).unwrap();
            for term in terms {
                let found =
                    look_up(&directory.path().join("terms"), Some(term), Offset(600)).unwrap();
                let expected = entries.iter().filter(|(it, delta)| {
                    *it == term && u64::from(*delta) < found.reach.end_offset.0
                });
                assert!(expected.map(|(_, delta)| *delta).eq(found.deltas), "seed {seed}");
                assert!(seed != 3 || found.reach.end_offset == Offset(600));
            }
        }
    }
}
