//! Choosing and packing the records of a shipment.

use std::sync::Arc;

use mq_model::{FlowId, FlowTotals, Offset, PartitionKey, ShardId, StreamDef};
use mq_store::{Shard, StoreError};
use serde::{Deserialize, Serialize};

use super::{Batches, ShippedPart};
use crate::{BrokerError, broker::flows::GetFlowCursor, core::Core, query::Query};

/// The parts of a shipment, how far they take each checkpoint, and their bytes.
pub(super) type Load = (Vec<ShippedPart>, Vec<Advance>, u64);

/// How far a shipment takes one partition's checkpoint.
pub(super) struct Advance {
    pub place: (ShardId, PartitionKey),
    pub to: Offset,
    pub totals: FlowTotals,
}

/// Packs records from the partitions that the target is behind in, up to `room` in records and bytes.
pub(super) async fn pack(
    core: &Arc<Core>,
    stream: &StreamDef,
    flow: FlowId,
    (ends, is_ahead): (&[Offset], bool),
    room: (u64, u64),
) -> Result<Load, BrokerError> {
    let (mut parts, mut advances, mut records, mut bytes) = (Vec::new(), Vec::new(), 0, 0);
    let cursors = core.ask_all(stream.partitions(), GetFlowCursor(flow)).await?;
    let mut places: Vec<_> = stream.partitions().zip(ends).zip(cursors).collect();
    // Starting anywhere keeps one busy partition from starving the others.
    fastrand::shuffle(&mut places);
    for ((place, target_end), (cursor, first, end)) in places {
        let Some(checkpoint) = cursor.map(|it| it.next_offset) else { continue };
        let start_offset = if is_ahead { *target_end } else { checkpoint.min(*target_end) };
        if start_offset < end && records < room.0 && bytes < room.1 {
            let pack = Pack { from: start_offset, room: (room.0 - records, room.1 - bytes) };
            let (batches, to, mut totals, size) = core.ask(place, pack).await?;
            (records, bytes) = (records + totals.copied, bytes + size);
            totals.lost += first.since(checkpoint.max(*target_end));
            advances.push(Advance { place, to, totals });
            parts.push(ShippedPart {
                partition: place.1.partition,
                start_offset,
                batches: batches.into(),
            });
        }
    }
    Ok((parts, advances, bytes))
}

/// As [`Shard::pack`]: the batches, their end, their counts and their bytes.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Pack {
    from: Offset,
    room: (u64, u64),
}

impl Query for Pack {
    type Key = PartitionKey;
    type Answer = (Batches, Offset, FlowTotals, u64);
    const BLOCKS: bool = true;

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        let packed = shard.pack(key, self.from, self.room)?;
        let totals =
            FlowTotals { copied: packed.records, lost: packed.damaged, ..FlowTotals::default() };
        Ok((packed.batches.into(), packed.end_offset, totals, packed.bytes))
    }
}
