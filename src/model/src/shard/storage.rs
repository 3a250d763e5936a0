//! Compaction, tiering, quarantine and a replica's positions, which concern a partition and its queues.

use super::ShardState;
use crate::{
    Cleanup, Effect, ObjectId, Offset, Partition, PartitionKey, Refusal, Reply, RowKey,
    StorageCommand, Timestamp,
    partition::Changes,
    queue::{Events, Queue, QueueKey, Slot},
};

impl ShardState {
    /// Objects whose segments are gone, and which have still to be deleted from the archive.
    pub fn garbage(&self) -> impl Iterator<Item = ObjectId> {
        self.garbage.iter().copied()
    }

    pub(super) fn note_garbage(&mut self, effects: &[Effect]) {
        for effect in effects {
            if let Effect::RemoveSegment { key, segment } = effect
                && let Some(object) = segment.object(*key)
            {
                self.garbage.insert(object);
                self.dirty.insert(RowKey::Garbage(object));
            }
        }
    }

    /// Compaction stops here: it takes no record from a delivery or a copy that has begun.
    pub fn compaction_limit(&self, partition: &Partition) -> Offset {
        let taken = self
            .queues_of(partition.key())
            .filter_map(|queue| queue.entries().from(Slot(0)).next())
            .filter(|(slot, _)| !slot.is_redriven());
        let planned = partition.flows().filter(|it| it.plan.is_some()).map(|it| it.next_offset);
        taken.map(|(slot, _)| slot.offset()).chain(planned).fold(partition.end_offset(), Ord::min)
    }

    pub(super) fn apply_to_storage(
        &mut self,
        now: Timestamp,
        key: PartitionKey,
        command: StorageCommand,
        effects: &mut Vec<Effect>,
    ) -> Result<Reply, Refusal> {
        if let StorageCommand::Replace(new) = &command {
            let partition = self.partition(key)?;
            if partition.spec().config.cleanup != Cleanup::Compact
                || new.segment.end_offset > self.compaction_limit(partition)
            {
                return Ok(Reply::Outdated);
            }
        }
        let partition = self.partitions.get_mut(&key).ok_or(Refusal::StreamDeleted)?;
        let (changes, mut seeks) = (&mut Changes::new(effects, &mut self.dirty), Vec::new());
        let outcome = |is_current| Ok(if is_current { Reply::Done } else { Reply::Outdated });
        match command {
            StorageCommand::Replace(new) => return outcome(partition.replace(*new, changes)),
            StorageCommand::BeginUpload(object) => {
                return outcome(partition.move_segment(object, false, changes));
            }
            StorageCommand::FinishUpload(object) => {
                return outcome(partition.move_segment(object, true, changes));
            }
            StorageCommand::Seal => partition.seal(changes),
            StorageCommand::Compacted(compaction) => partition.set_compaction(compaction, changes),
            StorageCommand::NoteDamage(offsets) => partition.note_damage(now, offsets, changes),
            StorageCommand::EndDamage { start, discards } => {
                partition.end_damage(start, discards, changes)?
            }
            StorageCommand::Hold(start, hold) => partition.hold(start, hold, changes)?,
            StorageCommand::EndHold { start, discards } => {
                partition.end_hold(start, discards, changes)?
            }
            StorageCommand::Follow(positions) => {
                partition.check_is_replica()?;
                partition.follow(&positions, changes);
                seeks = positions.subscriptions;
            }
        }
        let (holds, end) = (partition.holds().clone(), partition.end_offset());
        for (subscription, offset) in seeks {
            self.queues
                .entry(QueueKey { source: key, subscription })
                .and_modify(|queue| queue.seek(offset.min(end)));
        }
        for queue in self.queues_of(key).map(Queue::key).collect::<Vec<_>>() {
            let mut events = Events::default();
            self.queues
                .entry(queue)
                .and_modify(|queue| queue.follow_holds(now, &holds, &mut events));
            self.record(now, queue, events, effects);
        }
        Ok(Reply::Done)
    }
}
