//! Both ends of site replication: packing a partition's records, and adding them to a replica.

use std::{collections::BTreeMap, ops::ControlFlow};

use mq_model::{
    Command, Offset, PartitionCommand, PartitionKey, Refusal, Replicated, Visibility,
    format::{BatchHeader, BodyBuilder, Packer, Placed, Records, Sender},
};

use super::Shard;
use crate::{StoreError, clock};

#[derive(Default)]
pub struct Packed {
    pub batches: Vec<Placed>,
    pub end_offset: Offset,
    pub records: u64,
    pub bytes: u64,
    pub damaged: u64,
}

impl Shard {
    /// The records from `from` on: about `max_bytes` and at most `max_records`, but at least one.
    /// All are synced. Each batch says when it was packed, for the history.
    pub fn pack(
        &self,
        key: PartitionKey,
        from: Offset,
        (max_records, max_bytes): (u64, u64),
    ) -> Result<Packed, StoreError> {
        let (mut packer, mut packed, received_us) =
            (Packer::default(), Packed::default(), clock::now_us());
        let (end, mut time) = self.look(key, |_, it| (it.stable_end(), it.stable_time()))?;
        let visited = self.visit(key, from..end, |seen| {
            // The replica's groups are put back before the original instead.
            if seen.visibility == Visibility::Redelivery {
                return ControlFlow::Continue(());
            }
            if packed.records > 0
                && (packed.records >= max_records || packed.bytes + seen.stored_bytes() > max_bytes)
            {
                time = seen.time;
                return ControlFlow::Break(());
            }
            packer.push(seen.batch, (seen.offset, seen.time), &seen.record, || {
                packed.bytes += 2 * BatchHeader::BYTES as u64;
                BodyBuilder::sent_by(
                    Some(Sender { received_us, ..seen.sender() }),
                    None,
                    seen.body.len().min(max_bytes as usize),
                )
            });
            (packed.records, packed.bytes) =
                (packed.records + 1, packed.bytes + seen.stored_bytes());
            ControlFlow::Continue(())
        })?;
        self.sync()?;
        Ok(Packed {
            batches: packer.finish(visited.next_offset, time),
            end_offset: visited.next_offset,
            damaged: visited.damaged,
            ..packed
        })
    }

    /// Adds batches that go on from `start`. Those that the replica has already must be the same.
    pub fn replicate(
        &self,
        key: PartitionKey,
        start: Offset,
        mut batches: Vec<Placed>,
    ) -> Result<(), StoreError> {
        let end = self.look(key, |_, it| it.end_offset())?;
        if start > end {
            return Err(Refusal::Gap { start, end }.into());
        }
        let repeated: Vec<_> =
            batches.drain(..batches.partition_point(|it| it.base_offset < end)).collect();
        if let Some(last) = repeated.last() {
            let records = repeated.iter().flat_map(|batch| {
                Records::new(&batch.body.bytes).into_iter().flatten().flatten().map(
                    move |(delta, record)| {
                        (batch.base_offset.plus(delta.into()), (batch.time, record))
                    },
                )
            });
            let (records, mut conflict): (BTreeMap<_, _>, _) = (records.collect(), None);
            self.visit(key, repeated[0].base_offset..last.end_offset().min(end), |seen| {
                // A time here is later than the source's if a local worker had moved time on.
                conflict = records
                    .get(&seen.offset)
                    .filter(|(time, record)| *time > seen.time || *record != seen.record)
                    .map(|_| seen.offset);
                conflict.map_or(ControlFlow::Continue(()), |_| ControlFlow::Break(()))
            })?;
            if let Some(offset) = conflict {
                return Err(Refusal::Diverged(format!("the replica has another record at offset {offset} of partition {}, as when the source was restored from a backup; promote the replica, or delete it to have it copied anew", key.partition)).into());
            }
            if last.end_offset() > end {
                let mut packer = Packer::default();
                for (offset, (time, record)) in records.range(end..) {
                    packer.push(last.base_offset, (*offset, *time), record, || {
                        BodyBuilder::sent_by(Sender::of(&last.body.bytes), None, 0)
                    });
                }
                batches.splice(..0, packer.finish(last.end_offset(), last.time));
            }
        }
        if !batches.is_empty() {
            self.commit(Command::Partition(
                key,
                PartitionCommand::Replicate(Replicated::new(end, batches)),
            ))?;
        }
        Ok(())
    }
}
