//! Cancelling and rescheduling a job, in all of its partition's queues with one command.

use std::{ops::Range, sync::Arc};

use super::{ShardState, queues::queues_of};
use crate::{
    Effect, Offset, OffsetSet, PartitionKey, Refusal, Reply, RowKey, Timestamp, limits,
    queue::{Events, JobBlock, JobChange, JobMarks, NewTime, Queue, QueueKey, Standing},
};

/// New times are sifted each time that so many more have come, and at their limit.
const SIFTED_EVERY: usize = 1024;

impl ShardState {
    pub fn job_marks(&self, key: PartitionKey) -> Arc<JobMarks> {
        self.job_marks.get(&key).cloned().unwrap_or_default()
    }

    /// The records in `range` that something is noted for. A rewrite says which of them it has left out.
    pub fn marked_jobs(&self, key: PartitionKey, range: Range<Offset>) -> OffsetSet {
        let mut marked = self.job_marks(key).marked(range.clone());
        let early = self.queues_of(key).flat_map(|it| it.taken_early_in(range.clone()));
        early.for_each(|it| marked.add(it.key.offset));
        marked
    }

    pub(super) fn change_job(
        &mut self,
        now: Timestamp,
        key: PartitionKey,
        change: &JobChange,
        effects: &mut Vec<Effect>,
    ) -> Result<Reply, Refusal> {
        let (source, schedule) = (self.partition(key)?, change.job.schedule);
        let (offset, holds) = (schedule.key.offset, source.holds().clone());
        let too_late = |cause: &str| Err(Refusal::TooLate(cause.into()));
        if source.spec().is_replica {
            return Err(Refusal::Replica(source.spec().stream.name.clone()));
        }
        if !(source.first_offset()..source.stable_end()).contains(&offset) {
            return too_late("it has left its stream");
        }
        if self.job_marks(key).is_cancelled(offset) {
            return change.new_time.map_or(Ok(Reply::Done), |_| too_late("it has been cancelled"));
        }
        let (mut standings, mut may_be_dead) = (Vec::new(), false);
        for queue in self.queues_of(key) {
            let own = queue.standings(&change.job);
            may_be_dead |= (queue.has_sought() || own.contains(&Standing::Finished))
                && self.has_dead_letters(queue);
            // What a queue has taken stays there when its filter changes.
            let is_selected = change.subscriptions.contains(&queue.key().subscription);
            let is_taken = |it: &Standing| {
                matches!(it, Standing::Entry(_) | Standing::SetAside | Standing::InFlight)
            };
            standings.extend(
                own.into_iter()
                    .filter(|it| is_selected || is_taken(it))
                    .map(|it| (queue.key(), it)),
            );
        }
        if standings.iter().any(|it| it.1 == Standing::InFlight) {
            return too_late("a worker has it now");
        }
        if !standings.is_empty() && standings.iter().all(|it| it.1 == Standing::Finished) {
            return too_late("it has been done, or given up on");
        }
        standings.retain(|it| it.1 != Standing::Finished);
        if let Some(due) = change.new_time {
            if schedule.has_expired(due.max(now)) {
                return Err(Refusal::Invalid(
                    "the job's TTL ends before that time; choose an earlier one".into(),
                ));
            }
            let is_full = |key| self.queue(key).is_ok_and(|it| it.room() == 0);
            if standings.iter().any(|it| it.1 == Standing::Untaken && is_full(it.0)) {
                let cause = "a subscription has taken on all that it can; let it work, or cancel this job and publish another";
                return Err(Refusal::Invalid(cause.into()));
            }
            self.make_room_for_new_time(now, key, offset)?;
        }

        let new_time = change.new_time.map(|due| NewTime { job: change.job, due });
        let revision = self.next_job_revision();
        let block =
            self.job_marks(key).changed((offset, schedule.lane), (new_time, may_be_dead), revision);
        self.put_job_blocks(key, vec![block]);
        for (queue, standing) in standings {
            let mut events = Events::default();
            self.queues.entry(queue).and_modify(|it| {
                it.change_job(now, (change, standing), &mut events);
                it.follow_holds(now, &holds, &mut events);
            });
            self.record(now, queue, events, effects);
        }
        Ok(Reply::Done)
    }

    fn has_dead_letters(&self, queue: &Queue) -> bool {
        let log = self.partition(queue.key().dead_letters());
        queue.entries().dead().next().is_some()
            || log.is_ok_and(|it| it.first_offset() < it.end_offset())
    }

    /// For a queue that is new, has been moved, or is no replica any more.
    pub(super) fn bring_jobs_forward(
        &mut self,
        now: Timestamp,
        key: QueueKey,
        effects: &mut Vec<Effect>,
    ) {
        let (marks, mut events) = (self.job_marks(key.source), Events::default());
        let source = self
            .partitions
            .get(&key.source)
            .filter(|it| !it.spec().is_replica && !marks.is_empty());
        let Some((source, queue)) = source.zip(self.queues.get_mut(&key)) else { return };
        for job in marks.brought_forward().filter(|it| it.schedule.key.offset < source.stable_end())
        {
            if queue.room() > 0 && queue.standings(&job).contains(&Standing::Untaken) {
                queue.take_early(now, job);
            }
        }
        queue.follow_holds(now, source.holds(), &mut events);
        self.record(now, key, events, effects);
    }

    fn make_room_for_new_time(
        &mut self,
        now: Timestamp,
        key: PartitionKey,
        offset: Offset,
    ) -> Result<(), Refusal> {
        let marks = self.job_marks(key);
        let is_full =
            marks.count_new_times() >= limits::NEW_TIMES && marks.new_time(offset).is_none();
        let is_due = is_full || marks.count_new_times() % SIFTED_EVERY == SIFTED_EVERY - 1;
        let sifted = if is_due { marks.without_past(now) } else { Vec::new() };
        if is_full && sifted.is_empty() {
            return Err(Refusal::Invalid(format!(
                "{} jobs of this partition are rescheduled and have their old or their new time still to come, which is the limit; cancel this one and publish another",
                limits::NEW_TIMES
            )));
        }
        drop(marks);
        self.put_job_blocks(key, sifted);
        Ok(())
    }

    /// It is the shard's, since a partition's marks may all go and come again.
    fn next_job_revision(&mut self) -> u64 {
        self.dirty.insert(RowKey::Settings);
        self.settings.last_job_revision += 1;
        self.settings.last_job_revision
    }

    /// At a replica, for the blocks of its source.
    pub(super) fn follow_job_blocks(&mut self, key: PartitionKey, mut blocks: Vec<JobBlock>) {
        blocks.iter_mut().for_each(|it| it.revision = self.next_job_revision());
        self.put_job_blocks(key, blocks);
    }

    pub(super) fn put_job_blocks(&mut self, key: PartitionKey, blocks: Vec<JobBlock>) {
        self.dirty.extend(blocks.iter().map(|it| RowKey::JobMarks(key, it.index)));
        self.restore_job_blocks(key, blocks);
    }

    pub(super) fn restore_job_blocks(&mut self, key: PartitionKey, blocks: Vec<JobBlock>) {
        if blocks.is_empty() {
            return;
        }
        let (marks, none) = (self.job_marks.entry(key).or_default(), Arc::default());
        let mut share = |marks: &Arc<_>| {
            let queues = self.queues.range_mut(queues_of(key));
            queues.for_each(|(_, it)| it.share_job_marks(Arc::clone(marks)));
        };
        // The queues let go first, or each change would copy all marks.
        share(&none);
        blocks.into_iter().for_each(|block| Arc::make_mut(marks).put(block));
        share(marks);
    }

    /// For records that are in no segment any more.
    pub(super) fn forget_jobs(&mut self, key: PartitionKey, gone: &OffsetSet) {
        if !self.job_marks.contains_key(&key)
            && self.queues_of(key).all(Queue::has_none_taken_early)
        {
            return;
        }
        if !self.queues_of(key).any(|it| self.has_dead_letters(it)) {
            let blocks = self.job_marks(key).without_dead();
            self.put_job_blocks(key, blocks);
        }
        for range in gone.ranges() {
            let blocks = self.job_marks(key).without(range.clone());
            self.put_job_blocks(key, blocks);
            for (_, queue) in self.queues.range_mut(queues_of(key)) {
                queue.forget_taken_early(range.clone());
                queue.mark_changes(&mut self.dirty);
            }
        }
    }
}
