//! Reading single records from where an earlier visit saw them.
//!
//! A batch has one checksum, so finding a record by its offset means reading its whole batch. A
//! place has a checksum of the record alone, taken while its batch was known to be intact.

use bytes::Bytes;
use mq_model::{Offset, PartitionKey, Segment, Target, Timestamp, Visibility, format::BatchHeader};

use super::{Shard, StoredRecord};
use crate::{
    StoreError,
    segment::{Batch, HEADER_BYTES, SegmentId},
};

/// Records with no more than this between them are read together.
const NEAR_BYTES: u64 = 512;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    /// Of its segment. It rises whenever the record is written anew.
    pub(super) generation: u32,
    pub(super) position: u64,
    pub(super) bytes: u32,
    pub(super) crc: u32,
    pub(super) time: Timestamp,
}

impl Place {
    fn end(&self) -> u64 {
        self.position + u64::from(self.bytes)
    }

    /// The record, if it is intact in `read`, which is its segment from `start` on.
    fn record_in(&self, offset: Offset, read: &[u8], start: u64) -> Option<StoredRecord> {
        let from = self.position.checked_sub(start)? as usize;
        let encoded = read.get(from..from + self.bytes as usize)?;
        (crc32fast::hash(encoded) == self.crc).then(|| StoredRecord {
            offset,
            time: self.time,
            encoded: Bytes::copy_from_slice(encoded),
            publisher: None,
        })
    }
}

impl Shard {
    /// As [`Self::fetch`], but it reads only the records themselves, and so names no publisher.
    pub fn fetch_placed(
        &self,
        key: PartitionKey,
        wanted: &[(Offset, Place)],
        max_bytes: u64,
    ) -> Result<Vec<Option<StoredRecord>>, StoreError> {
        let mut bytes = 0;
        let fits = |(_, place): &&(Offset, Place)| {
            bytes += u64::from(place.bytes);
            bytes - u64::from(place.bytes) < max_bytes
        };
        let wanted = &wanted[..wanted.iter().take_while(fits).count()];
        let mut order = Vec::from_iter(0..wanted.len());
        order.sort_unstable_by_key(|index| wanted[*index].0);

        let mut found = vec![None; wanted.len()];
        let (mut in_files, mut in_tail) = (Vec::<(Segment, Vec<usize>)>::new(), Vec::new());
        let applied = self.applied();
        let (partition, tail) = (applied.state.partition(key)?, applied.tails.of(key));
        for &index in order.iter().filter(|it| wanted[**it].0 >= partition.first_offset()) {
            let (offset, place) = wanted[index];
            let segment = partition.segment_for(&Target::offset(offset));
            let Some(segment) = segment.filter(|it| it.generation == place.generation) else {
                continue;
            };
            let batches = &tail[..tail.partition_point(|it| it.header.base_offset <= offset)];
            match (batches.last(), in_files.last_mut()) {
                (Some(batch), _) => in_tail.push((index, batch.clone())),
                (_, Some((last, indexes))) if last.base_offset == segment.base_offset => {
                    indexes.push(index)
                }
                _ => in_files.push((*segment, vec![index])),
            }
        }
        let marks = partition.marks().clone();
        drop(applied);

        for (index, Batch { position, body, .. }) in in_tail {
            let (offset, place) = wanted[index];
            found[index] = place.record_in(offset, &body, position + BatchHeader::BYTES as u64);
        }
        for (segment, indexes) in in_files {
            let is_here = self.peers().is_none()
                || segment.is_archived()
                || self.has_whole(SegmentId::of(key, &segment));
            let Some(Ok(medium)) = is_here.then(|| self.shared.medium(key, &segment)) else {
                continue;
            };
            let place = |index: &usize| wanted[*index].1;
            for near in indexes.chunk_by(|a, b| place(b).position <= place(a).end() + NEAR_BYTES) {
                let (start, end) = (place(&near[0]).position, place(&near[near.len() - 1]).end());
                let Ok(read) = medium.read(HEADER_BYTES + start, end.saturating_sub(start)) else {
                    break;
                };
                for &index in near {
                    found[index] = place(&index).record_in(wanted[index].0, &read, start);
                }
            }
        }

        // The rest have moved, or are gone or damaged. The usual way tells which, and reports it.
        order.retain(|index| {
            found[*index]
                .as_ref()
                .is_none_or(|it| marks.visibility(it.offset, &it.content()) == Visibility::Gone)
        });
        let offsets = Vec::from_iter(order.iter().map(|index| wanted[*index].0));
        for (index, record) in
            order.into_iter().zip(self.fetch_ascending(key, &offsets, u64::MAX)?)
        {
            found[index] = record;
        }
        Ok(found)
    }
}
