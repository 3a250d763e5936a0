//! Counts a subscription's records by state.
//!
//! The lanes' summaries answer for most segments. The others are read: all that are waiting if
//! there is a filter, and otherwise those that are partly taken, partly due or partly expired.
//! The archive is never read for a count, so what waits there is an estimate.

use std::{collections::BTreeMap, ops::ControlFlow, sync::Arc};

use mq_model::{
    LaneSpan, Offset, Target, Timestamp,
    queue::{Entries, Progress, QueueConfig, QueueKey, Slot, State, Totals},
};
use mq_store::{Shard, StoreError, clock};
use serde::{Deserialize, Serialize};

use super::Subscription;
use crate::{BrokerError, core::Core, query::Query};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Census {
    /// It includes `blocked`.
    pub ready: u64,
    /// Behind another record of their key.
    pub blocked: u64,
    pub in_flight: u64,
    /// It includes `retrying`.
    pub delayed: u64,
    pub retrying: u64,
    pub dead_letters: u64,
    /// Those that it has met while an operator held them.
    pub quarantined: u64,
    /// Its `expired` includes records that no cursor has passed yet.
    pub totals: Totals,
    /// When the oldest record that is due and not settled was stored.
    pub oldest: Option<Timestamp>,
    /// How many deliveries each consumer holds.
    pub consumers: BTreeMap<Arc<str>, u64>,
}

pub(crate) async fn census(
    core: &Arc<Core>,
    subscription: &Subscription,
) -> Result<Census, BrokerError> {
    let count = Count(subscription.def.config.clone());
    let parts = core.ask_all(subscription.queues(), count).await?;
    Ok(parts.into_iter().fold(Census::default(), Census::with))
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Count(QueueConfig);

impl Query for Count {
    type Key = QueueKey;
    type Answer = Census;
    const BLOCKS: bool = true;

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        let mut census = Census::default();
        census.count_queue(shard, &self.0, key).map(|()| census)
    }
}

impl Census {
    fn with(mut self, other: Self) -> Self {
        for (consumer, count) in other.consumers {
            *self.consumers.entry(consumer).or_default() += count;
        }
        Self {
            ready: self.ready + other.ready,
            blocked: self.blocked + other.blocked,
            in_flight: self.in_flight + other.in_flight,
            delayed: self.delayed + other.delayed,
            retrying: self.retrying + other.retrying,
            dead_letters: self.dead_letters + other.dead_letters,
            quarantined: self.quarantined + other.quarantined,
            totals: self.totals + other.totals,
            oldest: self.oldest.into_iter().chain(other.oldest).min(),
            consumers: self.consumers,
        }
    }

    fn count_queue(
        &mut self,
        shard: &Shard,
        config: &QueueConfig,
        key: QueueKey,
    ) -> Result<(), StoreError> {
        let now = clock::now();
        let applied = shard.applied();
        let state = &applied.state;
        let (Ok(queue), Ok(source), Ok(letters)) =
            (state.queue(key), state.partition(key.source), state.partition(key.dead_letters()))
        else {
            return Ok(());
        };
        self.totals = self.totals + queue.totals();
        self.quarantined += queue.set_aside();
        self.dead_letters += queue.dead_letter_count(letters);
        let mut oldest = self.count_entries(queue.entries());
        let (progress, first_offset) = (queue.progress(), source.first_offset());
        let (end, mut unclear) = (source.stable_end(), Vec::new());
        for (segment, spans) in source.lanes().take_while(|(it, _)| it.base_offset < end) {
            let mut to_read = Vec::new();
            let has_unseen = segment.end_offset > end
                || !source
                    .gone_in(segment.base_offset.max(first_offset)..segment.end_offset)
                    .is_empty();
            for (span, untaken) in
                spans.iter().filter_map(|span| Some((span, progress.untaken(span)?)))
            {
                let estimate = || {
                    (progress.count(span, first_offset..span.end_offset).0, span.least.due <= now)
                };
                let summary = summarise(span, &progress, first_offset, now)
                    .filter(|_| config.selects_all() && !has_unseen);
                match summary.or_else(|| segment.is_archived().then(estimate)) {
                    Some((records, false)) => self.delayed += records,
                    Some((0, true)) => {}
                    Some((records, true)) => {
                        self.ready += records;
                        oldest.push(untaken.start.max(first_offset));
                    }
                    None => to_read.push((span.lane, untaken.start.min(end)..untaken.end.min(end))),
                }
            }
            unclear.push(to_read);
        }
        let archived_time = |offset: &Offset| {
            source
                .segment_for(&Target::offset(*offset))
                .filter(|it| it.is_archived())
                .map(|it| it.first_time)
        };
        self.oldest = oldest.iter().filter_map(archived_time).chain(self.oldest).min();
        oldest.retain(|offset| archived_time(offset).is_none());
        drop(applied);

        for to_read in unclear {
            let Some(range) = to_read
                .iter()
                .map(|(_, it)| it.clone())
                .reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
            else {
                continue;
            };
            let mut first_ready = None;
            shard.visit(key.source, range, |seen| {
                let schedule = seen.schedule();
                let is_counted = to_read.iter().any(|(lane, _)| *lane == schedule.lane)
                    && progress.is_untaken(&schedule);
                match is_counted && seen.record.is_visible(false) && config.selects(&seen.record) {
                    false => {}
                    true if schedule.has_expired(now) => self.totals.expired += 1,
                    true if progress.due_at(&schedule) > now => self.delayed += 1,
                    true => {
                        self.ready += 1;
                        first_ready.get_or_insert(seen.offset);
                    }
                }
                ControlFlow::Continue(())
            })?;
            oldest.extend(first_ready);
        }
        let oldest = shard.fetch(key.source, oldest.iter().min().copied().as_slice(), u64::MAX)?;
        self.oldest = oldest.iter().flatten().map(|record| record.time).chain(self.oldest).min();
        Ok(())
    }

    /// Gives the offset of the oldest that counts towards the subscription's age, if there is one.
    fn count_entries(&mut self, entries: &Entries) -> Vec<Offset> {
        let mut oldest = None;
        for (slot, entry) in entries.from(Slot(0)) {
            let behind = entry.behind.map_or(0, |behind| behind.records);
            self.ready += behind + u64::from(entry.state == State::Ready);
            self.blocked +=
                if entry.state == State::Settled { behind.saturating_sub(1) } else { behind };
            let is_waiting = matches!(entry.state, State::Waiting { .. });
            self.delayed += u64::from(is_waiting);
            self.retrying += u64::from(is_waiting && entry.attempts > 0);
            if !slot.is_redriven() && (!is_waiting || entry.attempts > 0) {
                oldest.get_or_insert(entry.origin);
            }
        }
        self.in_flight += u64::from(entries.in_flight());
        for (consumer, count) in entries.consumers() {
            *self.consumers.entry(consumer.into()).or_default() += u64::from(count);
        }
        oldest.into_iter().collect()
    }
}

/// How many untaken records a span has and whether they are due, if that is clear without reading.
fn summarise(
    span: &LaneSpan,
    progress: &Progress,
    first_offset: Offset,
    now: Timestamp,
) -> Option<(u64, bool)> {
    let (records, is_exact) = progress.count(span, first_offset..span.end_offset);
    let is_alike = (span.least.due <= now) == (span.greatest.due <= now)
        && span.first_expiry.is_none_or(|at| at > now);
    (is_exact && is_alike).then_some((records, span.greatest.due <= now))
}
