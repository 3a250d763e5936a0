//! Who still needs a partition's records. What a holder needs is kept against both limits.

use std::{collections::HashMap, ops::Range};

use serde::{Deserialize, Serialize};

use super::ShardState;
use crate::{
    Cleanup, FlowId, GroupId, LaneSpan, Offset, OffsetSet, Partition, Schedule, SubscriptionId,
    Timestamp,
    format::Record,
    queue::{Blocked, Progress, Queue, QueueConfig},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Consumer {
    Subscription(SubscriptionId),
    Flow(FlowId),
    Group(GroupId),
    /// It stands for whoever gets the records once they are released.
    Quarantine,
    /// It keeps its undecided records, and those that wait behind them.
    Transaction,
}

/// The first record that a consumer needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Floor {
    pub consumer: Consumer,
    pub offset: Offset,
    /// Otherwise it holds back only `cleanup: acked`.
    pub holds: bool,
}

/// Exactly which records of a range some consumers need. It is a copy, to be used without a lock.
#[derive(Debug, Default)]
pub struct Needs {
    offsets: OffsetSet,
    /// Each with the offsets among which records wait for a key.
    queues: Vec<(Progress, QueueConfig, HashMap<u64, Range<Offset>>)>,
    is_replica: bool,
}

impl Needs {
    pub fn is_empty(&self) -> bool {
        self.offsets.is_empty() && self.queues.is_empty()
    }

    pub fn has(&self, record: &Record<'_>, schedule: &Schedule) -> bool {
        let offset = schedule.key.offset;
        // At a replica a record's time can be later, so one that is delayed at the source may not be here.
        let at_source = self.is_replica.then(|| Schedule::of(record, offset, Timestamp(0)));
        let is_untaken = |progress: &Progress| {
            progress.is_untaken(schedule) || at_source.is_some_and(|it| progress.is_untaken(&it))
        };
        self.offsets.contains(offset)
            || self.queues.iter().any(|(progress, config, keys)| {
                let behind = progress.key_of(record).and_then(|key| keys.get(&key));
                (is_untaken(progress) || behind.is_some_and(|it| it.contains(&offset)))
                    && config.selects(record)
            })
    }
}

impl ShardState {
    /// Groups count only where `cleanup` is `acked`: on a log they go by retention.
    pub fn floors(&self, partition: &Partition, cleanup: Cleanup) -> Vec<Floor> {
        let floor = |consumer, offset, holds| Floor { consumer, offset, holds };
        if let Some(owner) = partition.spec().owner {
            let queue = self.queue(owner).ok().filter(|_| owner.dead_letters() == partition.key());
            let (consumer, first) =
                (Consumer::Subscription(owner.subscription), queue.and_then(Queue::first_redriven));
            return Vec::from_iter(first.map(|offset| floor(consumer, offset, true)));
        }
        let mut floors = Vec::from_iter(self.queues_of(partition.key()).map(|it| {
            let consumer = Consumer::Subscription(it.key().subscription);
            floor(consumer, it.floor(partition), it.config().holds_records)
        }));
        floors.extend(partition.cursors_of(cleanup).map(|(consumer, ahead, skipped)| {
            floor(consumer, skipped.first().into_iter().fold(ahead.start, Ord::min), true)
        }));
        if !floors.is_empty() {
            let (holds, first) = (floors.iter().any(|it| it.holds), partition.first_quarantined());
            floors.extend(first.map(|offset| floor(Consumer::Quarantine, offset, holds)));
        }
        floors
    }

    /// The first record that is kept against the limits, or the end.
    pub fn held_from(&self, partition: &Partition) -> Offset {
        let floors = self.floors(partition, partition.spec().config.cleanup);
        let held = floors.iter().filter(|it| it.holds).map(|it| it.offset);
        held.fold(partition.end_offset(), Ord::min)
    }

    /// What of `range`, in a segment that has `spans`, is needed by holders, or with `by_any` by all.
    pub fn needs(
        &self,
        partition: &Partition,
        (range, spans): (Range<Offset>, &[LaneSpan]),
        by_any: bool,
    ) -> Needs {
        let (mut needs, mut has_consumer) = (Needs::default(), false);
        for queue in
            self.queues_of(partition.key()).filter(|it| by_any || it.config().holds_records)
        {
            needs.offsets.extend(queue.unsettled_in(partition, range.clone()));
            let (progress, mut keys) = (queue.held_progress(partition), HashMap::new());
            for Blocked { key, offsets, .. } in queue.blocked_in(partition, range.clone()) {
                let known = keys.entry(key).or_insert(offsets.clone());
                *known = known.start.min(offsets.start)..known.end.max(offsets.end);
            }
            let is_followed = queue.followed(partition).is_some();
            if is_followed
                || !keys.is_empty()
                || spans.iter().any(|span| progress.untaken(span).is_some())
            {
                needs.is_replica |= is_followed;
                needs.queues.push((progress, queue.config().clone(), keys));
            }
            has_consumer = true;
        }
        for (_, ahead, skipped) in partition.cursors_of(partition.spec().config.cleanup) {
            needs.offsets.insert(ahead.start.max(range.start)..ahead.end.min(range.end));
            needs.offsets.extend(skipped.within(range.clone()));
            has_consumer = true;
        }
        if has_consumer {
            needs.offsets.extend(partition.quarantined_in(range).ranges());
        }
        needs
    }

    /// Without reading: at least about this many records of `range` are needed, and at most that many.
    pub fn count_needs(
        &self,
        partition: &Partition,
        (range, spans): (Range<Offset>, &[LaneSpan]),
        only: impl Fn(Consumer) -> bool,
    ) -> (u64, u64) {
        let queues = self.queues_of(partition.key());
        let queues =
            queues.filter(|it| only(Consumer::Subscription(it.key().subscription))).map(|it| {
                let unsettled = it.unsettled_in(partition, range.clone());
                let taken: u64 = unsettled.map(|it| it.end.since(it.start)).sum();
                let progress = it.held_progress(partition);
                let untaken: u64 = spans.iter().map(|it| progress.count(it, range.clone()).0).sum();
                let behind: u64 =
                    it.blocked_in(partition, range.clone()).map(|it| it.records).sum();
                let sure = if it.config().selects_all() { untaken } else { 0 };
                (taken + sure, taken + untaken + behind)
            });
        let cursors = partition.cursors_of(partition.spec().config.cleanup);
        let cursors =
            cursors.filter(|(consumer, ..)| only(*consumer)).map(|(_, ahead, skipped)| {
                let ahead = ahead.start.max(range.start)..ahead.end.min(range.end);
                let ahead = if ahead.is_empty() { 0 } else { partition.count_records(ahead) };
                ahead + skipped.count_within(range.clone())
            });
        let quarantined = only(Consumer::Quarantine)
            .then(|| partition.quarantined_in(range.clone()).count_within(range.clone()));
        let exact = cursors.chain(quarantined).map(|count| (count, count));
        queues.chain(exact).fold((0, 0), |(least, most), it| (least.max(it.0), most + it.1))
    }

    /// About how many bytes each holder keeps.
    pub fn held_bytes(&self, partition: &Partition) -> Vec<(Floor, u64)> {
        let floors = self.floors(partition, partition.spec().config.cleanup);
        let floors = floors.into_iter().filter(|it| it.holds && it.offset < partition.end_offset());
        let bytes = |floor: Floor| {
            let segments = partition.lanes().filter(|(it, _)| it.end_offset > floor.offset);
            let shares = segments.map(|(segment, spans)| {
                let range = segment.base_offset.max(partition.first_offset())..segment.end_offset;
                let (_, most) =
                    self.count_needs(partition, (range, spans), |it| it == floor.consumer);
                let records = u64::from(segment.records.max(1));
                segment.bytes * most.min(records) / records
            });
            (floor, shares.sum::<u64>().min(partition.bytes()))
        };
        floors.map(bytes).filter(|(_, bytes)| *bytes > 0).collect()
    }
}
