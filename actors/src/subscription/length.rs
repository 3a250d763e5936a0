//! How long a queue is, for AMQP's limits, and dropping from the head of one that is too long.

use std::{
    collections::HashMap,
    ops::{ControlFlow, Range},
    sync::Arc,
};

use mq_model::{
    Lane, Offset, PartitionKey, StreamId,
    amqp::Overflow,
    limits,
    queue::{QueueCommand, QueueKey},
};
use mq_store::{Shard, StoreError, clock};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Subscription, SubscriptionActor, ahead::Cursors, search::Search};
use crate::{BrokerError, core::Core, query::Query};

/// The records that are ready, and the bytes of their payloads.
pub type Length = (u64, u64);

/// A lane in a segment, by that segment's base offset and generation.
type Stretch = (Offset, u32, Lane);
type Stretches = HashMap<Stretch, (Offset, Length)>;

/// The lengths of stretches that nothing has been taken from, each up to an offset. So a long
/// queue is read only at its two ends.
#[derive(Default)]
pub(crate) struct LengthCache(Mutex<HashMap<PartitionKey, Stretches>>);

impl LengthCache {
    pub fn forget(&self, is_gone: impl Fn(StreamId) -> bool) {
        self.0.lock().retain(|key, _| !is_gone(key.stream));
    }
}

fn add(length: &mut Length, more: Length) {
    *length = (length.0 + more.0, length.1 + more.1);
}

/// Without `needs_bytes` it may give none.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Measure {
    needs_bytes: bool,
}

impl Query for Measure {
    type Key = QueueKey;
    type Answer = Length;
    const BLOCKS: bool = true;

    fn run(&self, core: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        let (now, applied) = (clock::now(), shard.applied());
        let (queue, source) = (applied.state.queue(key)?, applied.state.partition(key.source)?);
        let (progress, config, end) =
            (queue.progress(), queue.config().clone(), source.stable_end());
        let (mut length, mut to_read) = ((queue.entries().all_ready().len() as u64, 0), Vec::new());
        let mut ready = Vec::from_iter(queue.entries().all_ready().filter(|_| self.needs_bytes));
        for (segment, spans) in source.lanes() {
            let first = segment.base_offset.max(source.first_offset());
            let is_plain = segment.end_offset <= end
                && config.filter.matches_all()
                && source.gone_in(first..segment.end_offset).is_empty();
            for span in spans.iter().filter(|it| it.least.due <= now) {
                let Some(untaken) = progress.untaken(span) else { continue };
                let is_plain = is_plain && span.greatest.due <= now;
                let (records, is_exact) = progress.count(span, first..span.end_offset);
                let is_whole = is_plain && is_exact && records == span.records;
                if is_plain && is_exact && !self.needs_bytes {
                    length.0 += records;
                } else {
                    let stretch = (segment.base_offset, segment.generation, span.lane);
                    to_read.push((stretch, untaken.start.min(end)..untaken.end.min(end), is_whole));
                }
            }
        }
        drop(applied);

        let read = |lane: Lane, range: Range<Offset>, length: &mut Length| {
            let visited = shard.visit(key.source, range, |seen| {
                let schedule = seen.schedule();
                let is_ready = schedule.lane == lane
                    && schedule.key.due <= now
                    && progress.is_untaken(&schedule);
                if is_ready && config.selects(&seen.record) {
                    add(length, (1, seen.record.payload.as_bytes().len() as u64));
                }
                ControlFlow::Continue(())
            });
            visited.map(drop)
        };
        let (old, mut new) =
            (core.lengths.0.lock().remove(&key.source).unwrap_or_default(), HashMap::new());
        for (stretch, range, is_whole) in to_read {
            let known = old.get(&stretch).copied().filter(|(to, _)| is_whole && *to <= range.end);
            let (from, mut part) = known.unwrap_or((range.start, (0, 0)));
            if from < range.end {
                read(stretch.2, from..range.end, &mut part)?;
            }
            new.extend(is_whole.then_some((stretch, (range.end, part))));
            add(&mut length, part);
        }
        if !new.is_empty() {
            core.lengths.0.lock().insert(key.source, new);
        }

        ready.sort();
        for mut slots in ready.chunk_by(|first, second| first.is_redriven() == second.is_redriven())
        {
            while let Some(first) = slots.first() {
                let offsets = Vec::from_iter(slots.iter().map(|it| it.offset()));
                let records = shard.fetch(key.home_of(*first), &offsets, limits::MIB)?;
                length.1 += records
                    .iter()
                    .flatten()
                    .map(|it| it.content().payload.as_bytes().len() as u64)
                    .sum::<u64>();
                slots = &slots[records.len().clamp(1, slots.len())..];
            }
        }
        Ok(length)
    }
}

pub(crate) async fn measure(
    core: &Arc<Core>,
    subscription: &Subscription,
) -> Result<Length, BrokerError> {
    let needs_bytes =
        subscription.queue_def().is_some_and(|it| it.settings.max_length_bytes.is_some());
    let mut length = (0, 0);
    let parts = core.ask_existing(subscription.queues(), Measure { needs_bytes }).await?;
    parts.into_iter().for_each(|it| add(&mut length, it));
    Ok(length)
}

impl Subscription {
    pub(crate) fn drops_head(&self) -> bool {
        self.queue_def()
            .is_some_and(|it| it.settings.has_limit() && it.settings.overflow == Overflow::DropHead)
    }
}

impl SubscriptionActor {
    /// The head is what a search finds first. Consumers that are waiting get theirs before any is dropped.
    pub(super) async fn drop_overflow(
        &mut self,
        subscription: &Subscription,
    ) -> Result<(), BrokerError> {
        let Some(def) = subscription.queue_def().filter(|_| subscription.drops_head()) else {
            return Ok(());
        };
        let mut is_served = self.waiting.is_empty();
        loop {
            let mut length = measure(&self.core, subscription).await?;
            if !def.settings.is_over(length) {
                return Ok(());
            }
            if !std::mem::replace(&mut is_served, true) {
                self.serve(subscription).await?;
                self.end_standby(subscription.ids()).await;
                self.ahead.finish().await;
                continue;
            }
            let excess =
                |most: Option<u64>, has: u64| most.map_or(0, |most| has.saturating_sub(most));
            let by_bytes = excess(def.settings.max_length_bytes, length.1)
                .div_ceil(length.1.div_ceil(length.0.max(1)).max(1));
            let records = excess(def.settings.max_length, length.0)
                .max(by_bytes)
                .min(limits::PAGE_RECORDS.into());
            self.survey(subscription).await?;
            let search = Search { max_records: records as usize, max_bytes: limits::PAGE_BYTES };
            let mut findings = self.search_all(subscription, search, &Cursors::new()).await?;
            let is_stuck = findings.candidates.is_empty() && findings.takes.is_empty();
            for head in &findings.candidates {
                if def.settings.is_over(length) {
                    let bytes = head.record.content().payload.as_bytes().len() as u64;
                    length = (length.0.saturating_sub(1), length.1.saturating_sub(bytes));
                    findings.takes.entry(head.partition).or_default().overflow.push(head.slot);
                }
            }
            let takes = findings
                .takes
                .into_iter()
                .map(|(partition, it)| (partition, QueueCommand::Take(it)));
            self.propose_all(subscription, takes.collect()).await?;
            if is_stuck || !def.settings.is_over(length) {
                return Ok(());
            }
        }
    }
}
