//! Rewriting, tiering, quarantine, erasure and a replica's positions, which concern a partition and its queues.

use super::ShardState;
use crate::{
    Cleanup, Effect, Erase, ObjectId, Offset, OffsetSet, Partition, PartitionKey, Refusal,
    Replacement, Reply, RewriteCause, RowKey, StorageCommand, Timestamp,
    history::Cause,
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

    /// Compaction stops here: it takes no record from a delivery or a copy that has begun, or from an open transaction.
    pub fn compaction_limit(&self, partition: &Partition) -> Offset {
        let taken = self
            .queues_of(partition.key())
            .filter_map(|queue| queue.entries().from(Slot(0)).next())
            .filter(|(slot, _)| !slot.is_redriven());
        let planned = partition.flows().filter(|it| it.plan.is_some()).map(|it| it.next_offset);
        taken.map(|(slot, _)| slot.offset()).chain(planned).fold(partition.stable_end(), Ord::min)
    }

    fn may_compact(&self, partition: &Partition, new: &Replacement) -> bool {
        partition.spec().config.cleanup == Cleanup::Compact
            && new.segment.end_offset <= self.compaction_limit(partition)
    }

    fn rewrite(
        &mut self,
        now: Timestamp,
        key: PartitionKey,
        (new, cause, erased): (Replacement, RewriteCause, OffsetSet),
        removed: &OffsetSet,
        effects: &mut Vec<Effect>,
    ) -> Result<bool, Refusal> {
        let (partition, format) = (self.partition(key)?, self.format());
        let (is_current, expires) = match cause {
            RewriteCause::Compaction => (self.may_compact(partition, &new), false),
            RewriteCause::Retention { revision } => (revision == partition.revision(), true),
            RewriteCause::Erasure => (true, false),
        };
        if !is_current {
            return Ok(false);
        }
        let range = new.first_offset..new.segment.end_offset;
        let reason = if expires { Cause::Retention } else { Cause::Compaction };
        let (source, history) = self.removal_events(key, (removed, &[]), reason);
        let losing = self.queues_of(key).filter(|it| expires && !it.config().holds_records);
        let losses = Vec::from_iter(losing.map(|queue| {
            let before: u64 =
                partition.lanes().map(|(_, spans)| queue.untaken_in(spans, &range)).sum();
            (queue.key(), before.saturating_sub(queue.untaken_in(&new.lanes, &range)))
        }));
        let changes = &mut Changes::new(effects, &mut self.dirty, format);
        let is_done = self
            .partitions
            .get_mut(&key)
            .is_some_and(|it| it.rewrite((new, cause, erased), changes));
        for (queue, lost) in losses.into_iter().filter(|_| is_done) {
            self.queues.entry(queue).and_modify(|it| it.count_lost(now, lost));
            self.dirty.insert(RowKey::Queue(queue));
        }
        if is_done {
            self.add_to_history(now, source, &history, effects);
        }
        if let Some(bounds) = removed.bounds().filter(|_| is_done && expires) {
            self.note_group_losses(now, key, bounds.end);
        }
        Ok(is_done)
    }

    fn erase(
        &mut self,
        now: Timestamp,
        key: PartitionKey,
        mut erase: Erase,
        effects: &mut Vec<Effect>,
    ) -> Result<(), Refusal> {
        let partition = self.partitions.get_mut(&key).ok_or(Refusal::StreamDeleted)?;
        erase.keys.retain(|(offset, _)| !partition.erased().contains(*offset));
        partition.erase(
            &erase.offsets,
            &mut Changes::new(effects, &mut self.dirty, self.settings.format),
        );
        erase.offsets =
            erase.offsets.within(partition.first_offset()..partition.end_offset()).collect();
        let owner = partition.spec().owner.filter(|it| it.dead_letters() == key);
        let cause = if erase.is_discard { Cause::Discard } else { Cause::Erasure };
        let (source, history) = self.removal_events(key, (&erase.offsets, &[]), cause);
        self.add_to_history(now, source, &history, effects);
        self.add_hashed_stubs(now, key, &erase.hashed_stubs, effects);
        for queue in Vec::from_iter(self.queues_of(key).map(Queue::key).chain(owner)) {
            let mut events = Events::default();
            self.queues.entry(queue).and_modify(|it| match owner {
                Some(_) => it.erase_dead_letters(&erase, &mut events),
                None => it.erase(&erase, &mut events),
            });
            self.record(now, queue, events, effects);
        }
        Ok(())
    }

    pub(super) fn apply_to_storage(
        &mut self,
        now: Timestamp,
        key: PartitionKey,
        command: StorageCommand,
        effects: &mut Vec<Effect>,
    ) -> Result<Reply, Refusal> {
        if let StorageCommand::Replace(new) = &command
            && !self.may_compact(self.partition(key)?, new)
        {
            return Ok(Reply::Outdated);
        }
        let partition = self.partitions.get_mut(&key).ok_or(Refusal::StreamDeleted)?;
        let changes = &mut Changes::new(effects, &mut self.dirty, self.settings.format);
        let outcome = |is_current| Ok(if is_current { Reply::Done } else { Reply::Outdated });
        let (mut seeks, mut backlogs) = (Vec::new(), std::collections::BTreeMap::new());
        let mut job_blocks = Vec::new();
        match command {
            StorageCommand::Rewrite { new, cause, erased, removed, removed_jobs } => {
                let is_done = self.rewrite(now, key, (*new, cause, erased), &removed, effects)?;
                if is_done {
                    self.forget_jobs(key, &removed_jobs);
                }
                return outcome(is_done);
            }
            StorageCommand::Erase(erase) => {
                return self.erase(now, key, erase, effects).map(|()| Reply::Done);
            }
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
                (seeks, job_blocks) = (positions.subscriptions, positions.jobs);
                backlogs.extend(positions.backlogs);
            }
        }
        let (holds, end) = (partition.holds().clone(), partition.end_offset());
        self.follow_job_blocks(key, job_blocks);
        for (subscription, offset) in seeks {
            let Some(queue) = self.queues.get_mut(&QueueKey { source: key, subscription }) else {
                continue;
            };
            let goes_back = self.partitions.get(&key).is_some_and(|it| offset < queue.floor(it));
            queue.seek(offset.min(end));
            if queue.follow(backlogs.remove(&subscription)) || goes_back {
                self.revise(key);
            }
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
