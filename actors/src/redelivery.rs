//! Copying released records to the end of their partition, for the groups that had skipped them.

use mq_model::{
    Cleanup, Command, Hop, Name, Partition, PartitionCommand, PartitionKey, PrincipalDef,
    Redeliver, Step, format::BodyBuilder, limits::MIB,
};
use mq_store::{Shard, StoreError, clock, faults};
use serde::{Deserialize, Serialize};

use crate::{core::Core, query::Query};

const BATCH_BYTES: u64 = 4 * MIB;

pub(crate) fn is_due(partition: &Partition) -> bool {
    !partition.spec().is_replica && !partition.due_redeliveries().is_empty()
}

pub(crate) fn plan(
    shard: &Shard,
    key: PartitionKey,
) -> Result<Option<PartitionCommand>, StoreError> {
    let (due, spec, end) = {
        let applied = shard.applied();
        let partition = applied.state.partition(key)?;
        if !is_due(partition) {
            return Ok(None);
        }
        (partition.due_redeliveries(), partition.spec().clone(), partition.end_offset())
    };
    let is_compacted = spec.config.cleanup == Cleanup::Compact;
    let mut planned = Redeliver::default();
    let (offsets, mut copies) =
        (Vec::from_iter(due.offsets().take(1000)), BodyBuilder::new(None, 0));
    let component: Name = PrincipalDef::built_in("system").name;
    for (offset, stored) in offsets.iter().copied().zip(shard.fetch(key, &offsets, BATCH_BYTES)?) {
        let wanted = stored.filter(|it| it.content().is_visible(false));
        let is_replaced = match wanted.as_ref().filter(|_| is_compacted) {
            Some(stored) => shard.has_key_of(key, stored, offset.plus(1)..end)?,
            None => false,
        };
        let Some(stored) = wanted.filter(|_| !is_replaced) else {
            planned.needless.add(offset);
            continue;
        };
        let hop = Hop {
            step: Step::Released,
            component: component.clone(),
            stream: spec.stream.name.clone(),
            partition: key.partition,
            offset,
            stored_at: stored.time,
            by: stored.publisher(),
        };
        let record = stored.content();
        hop.copy(record, Hop::all_of(&record), spec.id_seed, clock::now(), &mut copies);
        planned.originals.push(offset);
    }
    faults::strikes("plan-redelivery");
    faults::stall("stall-redelivery");
    Ok(Some(PartitionCommand::Redeliver(Redeliver { copies: copies.finish(), ..planned })))
}

/// Commits the first copies that are due.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct CopyReleased;

impl Query for CopyReleased {
    type Key = PartitionKey;
    type Answer = ();
    const BLOCKS: bool = true;

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        plan(shard, key)?.map_or(Ok(()), |it| shard.commit(Command::Partition(key, it)).map(drop))
    }
}
