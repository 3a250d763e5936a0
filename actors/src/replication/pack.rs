//! Choosing and packing the records of a shipment.

use mq_model::{FlowId, FlowTotals, Offset, PartitionKey, ShardId, StreamDef};
use mq_store::StoreError;

use super::ShippedPart;
use crate::core::Core;

/// The parts of a shipment, how far they take each checkpoint, and their bytes.
pub(super) type Load = (Vec<ShippedPart>, Vec<Advance>, u64);

/// How far a shipment takes one partition's checkpoint.
pub(super) struct Advance {
    pub place: (ShardId, PartitionKey),
    pub to: Offset,
    pub totals: FlowTotals,
}

/// Packs records from the partitions that the target is behind in, up to `room` in records and bytes.
pub(super) fn pack(
    core: &Core,
    stream: &StreamDef,
    flow: FlowId,
    (ends, is_ahead): (&[Offset], bool),
    room: (u64, u64),
) -> Result<Load, StoreError> {
    let (mut parts, mut advances, mut records, mut bytes) = (Vec::new(), Vec::new(), 0, 0);
    let mut places: Vec<_> = stream.partitions().zip(ends).collect();
    // Starting anywhere keeps one busy partition from starving the others.
    fastrand::shuffle(&mut places);
    for (place @ (shard, key), target_end) in places {
        let shard = core.store.shard(shard)?;
        let looked = shard.applied().state.partition(key).map(|it| {
            (it.flow(flow).map(|cursor| cursor.next_offset), it.first_offset(), it.end_offset())
        })?;
        let (Some(checkpoint), first, end) = looked else { continue };
        let start_offset = if is_ahead { *target_end } else { checkpoint.min(*target_end) };
        if start_offset < end && records < room.0 && bytes < room.1 {
            let packed = shard.pack(key, start_offset, (room.0 - records, room.1 - bytes))?;
            (records, bytes) = (records + packed.records, bytes + packed.bytes);
            let totals = FlowTotals {
                copied: packed.records,
                lost: first.since(checkpoint.max(*target_end)) + packed.damaged,
                ..FlowTotals::default()
            };
            advances.push(Advance { place, to: packed.end_offset, totals });
            parts.push(ShippedPart {
                partition: key.partition,
                start_offset,
                batches: packed.batches,
            });
        }
    }
    Ok((parts, advances, bytes))
}
