//! Queues within their shard. One command can change a queue, its dead letters and its journal.

use std::ops::Range;

use super::{ShardState, history::outcomes};
use crate::{
    Effect, Format, LaneSpan, Offset, OffsetSet, PartitionKey, PartitionSpec, Refusal, Reply,
    RowKey, SubscriptionId, Timestamp,
    format::{BatchBody, BodyBuilder, Payload, Record},
    history::Cause,
    partition::Changes,
    queue::{
        EventKind, Events, Queue, QueueCommand, QueueConfig, QueueKey, QueueReply, State, Take,
    },
};

pub(super) fn queues_of(source: PartitionKey) -> std::ops::RangeInclusive<QueueKey> {
    QueueKey { source, subscription: SubscriptionId(0) }..=QueueKey {
        source,
        subscription: SubscriptionId(u64::MAX),
    }
}

impl ShardState {
    pub fn queue(&self, key: QueueKey) -> Result<&Queue, Refusal> {
        self.queues.get(&key).ok_or(Refusal::SubscriptionDeleted)
    }

    pub fn queues(&self) -> impl Iterator<Item = &Queue> {
        self.queues.values()
    }

    pub fn queues_of(&self, source: PartitionKey) -> impl Iterator<Item = &Queue> {
        self.queues.range(queues_of(source)).map(|(_, queue)| queue)
    }

    pub(super) fn put_queue(
        &mut self,
        key: QueueKey,
        config: QueueConfig,
        from_end: bool,
    ) -> Result<Reply, Refusal> {
        let source = self.partition(key.source)?;
        let start = if from_end { source.stable_end() } else { source.first_offset() };
        let spec = PartitionSpec {
            owner: Some(key),
            is_paused: false,
            is_replica: false,
            ..source.spec().clone()
        };
        let logs = [
            (key.dead_letters(), config.dead_letter_log(self.format())),
            (key.journal(), config.journal.as_stream()),
        ];
        for (log, config) in logs {
            self.put_partition(log, PartitionSpec { config, ..spec.clone() });
        }
        self.revise(key.source);
        let marks = self.job_marks(key.source);
        let queue =
            self.queues.entry(key).or_insert_with(|| Queue::new(key, config.clone(), start));
        queue.set_config(config);
        queue.share_job_marks(marks);
        self.dirty.insert(RowKey::Queue(key));
        Ok(Reply::Done)
    }

    /// Puts a queue, and notes where it began or where its filter changed.
    pub(super) fn define_queue(
        &mut self,
        now: Timestamp,
        key: QueueKey,
        config: QueueConfig,
        from_end: bool,
    ) -> Result<(), Refusal> {
        let (end, is_current) =
            (self.partition(key.source)?.end_offset(), self.format() >= Format::V2);
        let has_new_filter = self.queue(key).ok().map(|old| old.config().filter != config.filter);
        self.put_queue(key, config, from_end)?;
        if let Some(queue) = self.queues.get_mut(&key).filter(|_| is_current) {
            let (start, activity) = (queue.progress().start(), queue.activity_mut());
            match has_new_filter {
                None => (activity.origin, activity.active_at) = (Some((start, now)), now),
                Some(true) => activity.old_filter_end = end,
                Some(false) => {}
            }
        }
        Ok(())
    }

    pub(super) fn drop_queue(&mut self, key: QueueKey, effects: &mut Vec<Effect>) {
        if let Some(queue) = self.queues.remove(&key) {
            self.dirty.extend(queue.row_keys());
            // Without a consumer, `cleanup: acked` removes nothing.
            self.revise(key.source);
            self.drop_partition(key.dead_letters(), effects);
            self.drop_partition(key.journal(), effects);
        }
    }

    pub(super) fn apply_to_queue(
        &mut self,
        now: Timestamp,
        key: QueueKey,
        command: QueueCommand,
        effects: &mut Vec<Effect>,
    ) -> Result<Reply, Refusal> {
        let letters =
            self.partition(key.dead_letters()).map_err(|_| Refusal::SubscriptionDeleted)?;
        let (letters, format) = (letters.first_offset()..letters.end_offset(), self.format());
        let passed = |end, cause| self.given_up(key, (&vec![Offset(0)..end].into(), &[]), cause);
        let mut history = match command {
            QueueCommand::Seek { offset } => passed(offset, Cause::Seek),
            QueueCommand::Purge { number, backlog, .. } if number > self.queue(key)?.purges() => {
                passed(backlog, Cause::Purge)
            }
            QueueCommand::PurgeWaiting => {
                let end = self.partition(key.source)?.stable_end();
                let mut waiting = OffsetSet::from(vec![Offset(0)..end]);
                self.queue(key)?.in_hand().ranges().for_each(|it| waiting.remove(it));
                self.given_up(key, (&waiting, &[]), Cause::Purge)
            }
            _ => Vec::new(),
        };
        let is_purge = matches!(command, QueueCommand::Purge { .. });
        let is_seek = matches!(command, QueueCommand::Seek { .. });
        let (Some(queue), Some(source)) =
            (self.queues.get_mut(&key), self.partitions.get_mut(&key.source))
        else {
            return Err(Refusal::SubscriptionDeleted);
        };
        if let QueueCommand::Seek { offset } = command {
            source.check_within(offset)?;
        }
        let (mut events, mut buried, mut reply) = (Events::default(), None, QueueReply::Done);
        let (mut discarded, mut needs_more) = (OffsetSet::default(), None);
        let count = |cleared: &OffsetSet| QueueReply::Counted(cleared.offsets().count() as u64);
        queue.tick(now, &mut events);
        match command {
            QueueCommand::Tick => source.advance_time(now, &mut self.dirty),
            QueueCommand::Take(Take { expected_end: Some(end), .. })
                if end != source.end_offset() => {}
            QueueCommand::Take(mut take) => {
                queue.leave_out(&mut take, source.holds(), format);
                reply = queue.take(now, take, source.first_offset(), &mut events);
                queue.follow_holds(now, source.holds(), &mut events);
            }
            QueueCommand::Settle { verdict, deliveries } => {
                reply = queue.settle(now, &verdict, &deliveries, &mut events)
            }
            QueueCommand::Bury { slots, copies } if queue.are_dead(&slots) => {
                queue.bury(&slots, EventKind::DeadLettered, &mut events);
                buried = Some(copies);
            }
            QueueCommand::Bury { .. } => {}
            QueueCommand::Forwarded { mut slots } => {
                slots.retain(|it| queue.are_dead(&[*it]));
                queue.bury(&slots, EventKind::Forwarded, &mut events);
            }
            QueueCommand::PurgeWaiting => {
                let is_leased = |it: &State| matches!(it, State::Leased { .. });
                queue.give_up_before(source.stable_end(), is_leased, &mut events);
            }
            QueueCommand::Redrive { letters: chosen, per_second } => {
                reply = count(&queue.clear(now, chosen, letters, Some(per_second), &mut events));
                needs_more = Some(key.dead_letters());
            }
            QueueCommand::Discard { letters: chosen } => {
                discarded = queue.clear(now, chosen, letters, None, &mut events);
                reply = count(&discarded);
            }
            QueueCommand::Seek { offset } => {
                // If it had work already, that has been waiting all along.
                let had_work =
                    queue.floor(source) < source.end_offset() || !queue.entries().is_empty();
                queue.seek(offset);
                if format >= Format::V2 && !had_work {
                    queue.activity_mut().active_at = now;
                }
                needs_more = Some(key.source);
            }
            QueueCommand::Purge { number, backlog, dead_letters } => {
                let (backlog, end) =
                    (backlog.min(source.end_offset()), dead_letters.min(letters.end));
                discarded = queue.purge(number, backlog, letters.start..end, &mut events);
            }
        }
        needs_more.into_iter().for_each(|partition| self.revise(partition));
        if format >= Format::V2
            && !discarded.is_empty()
            && let Some(log) = self.partitions.get_mut(&key.dead_letters())
        {
            log.erase(&discarded, &mut Changes::new(effects, &mut self.dirty, format));
        }
        if is_purge {
            history
                .extend(self.removal_events(key.dead_letters(), (&discarded, &[]), Cause::Purge).1);
        }
        self.add_to_history(now, key.source, &history, effects);
        self.record(now, key, events, effects);
        if is_seek {
            self.bring_jobs_forward(now, key, effects);
        }
        if let Some(copies) = buried {
            self.append_to_log(now, key.dead_letters(), copies, effects);
        }
        Ok(Reply::Queue(reply))
    }

    /// Tells the queues that depend on a partition which of its records are gone.
    pub(super) fn after_removal(
        &mut self,
        now: Timestamp,
        partition: PartitionKey,
        removed: Vec<(Range<Offset>, Vec<LaneSpan>)>,
        cause: Cause,
        effects: &mut Vec<Effect>,
    ) {
        if removed.is_empty() {
            return;
        }
        let offsets = OffsetSet::from_iter(removed.iter().map(|(offsets, _)| offsets.clone()));
        let spans = Vec::from_iter(removed.iter().flat_map(|(_, spans)| spans).copied());
        let (source, history) = self.removal_events(partition, (&offsets, &spans), cause);
        self.add_to_history(now, source, &history, effects);
        let is_loss = cause == Cause::Retention && self.format() >= Format::V2;
        if let Some(bounds) = offsets.bounds().filter(|_| is_loss) {
            self.note_group_losses(now, partition, bounds.end);
        }
        let owner = self
            .partition(partition)
            .ok()
            .and_then(|it| it.spec().owner)
            .filter(|it| it.dead_letters() == partition);
        for key in self.queues_of(partition).map(Queue::key).chain(owner).collect::<Vec<_>>() {
            let (Some(queue), mut events) = (self.queues.get_mut(&key), Events::default()) else {
                continue;
            };
            let before = queue.totals();
            for (offsets, spans) in &removed {
                match owner {
                    Some(_) => queue.dead_letters_removed(offsets.clone(), &mut events),
                    None => queue.source_removed(offsets.clone(), spans, &mut events),
                }
            }
            let (after, activity) = (queue.totals(), queue.activity_mut());
            if is_loss && after.lost > before.lost {
                activity.lost_at = now;
            }
            if is_loss && after.dead_letters_dropped > before.dead_letters_dropped {
                activity.dead_letter_lost_at = now;
            }
            self.record(now, key, events, effects);
        }
        self.forget_jobs(partition, &offsets);
    }

    /// Notes a queue's changes for the checkpoint, and its events in its journal and in the history.
    pub(super) fn record(
        &mut self,
        now: Timestamp,
        key: QueueKey,
        events: Events,
        effects: &mut Vec<Effect>,
    ) {
        let next_letter = self.partition(key.dead_letters()).map(|it| it.end_offset());
        let outcomes = outcomes(key, &events.0, next_letter.unwrap_or_default());
        self.add_to_history(now, key.source, &outcomes, effects);
        let Some(queue) = self.queues.get_mut(&key) else { return };
        if self.settings.format >= Format::V2 {
            queue.note_activity(now, &events);
        }
        queue.mark_changes(&mut self.dirty);
        if events.0.is_empty() {
            return;
        }
        if queue.config().journal.max_bytes == 0 {
            // Workers that wait for room watch the journal.
            effects.push(Effect::Wake(key.journal()));
        } else {
            let (mut payload, mut body) = (Vec::new(), BodyBuilder::new(None, 0));
            crate::row::encode_into(&events.0, &mut payload);
            body.push(&Record { payload: Payload::Bytes(&payload), ..Record::default() });
            self.append_to_log(
                now,
                key.journal(),
                BatchBody { has_terms: true, ..body.finish() },
                effects,
            );
        }
    }

    pub(super) fn append_to_log(
        &mut self,
        now: Timestamp,
        log: PartitionKey,
        body: BatchBody,
        effects: &mut Vec<Effect>,
    ) {
        let mut changes = Changes::new(effects, &mut self.dirty, self.settings.format);
        if let Some(partition) = self.partitions.get_mut(&log) {
            partition.store(now, body, &mut changes);
        }
        self.remove_excess(now, log, effects);
    }
}
