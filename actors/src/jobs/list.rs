//! Listing the jobs that a subscription has not finished. Most have no entry, so they are read from the log.

use std::{
    collections::{BTreeMap, HashMap},
    ops::{ControlFlow, Range},
};

use mq_model::{
    Offset, OffsetSet, ShardState, Timestamp,
    queue::{Entry, Progress, QueueConfig, QueueKey, Slot, State},
};
use mq_store::{Seen, Shard, StoreError, clock};
use serde::{Deserialize, Serialize};

use super::Jobs;
use crate::{BrokerError, Subscription, core::Core, query::Query};

/// A page ends after so many records have been read, however few it has.
const EXAMINED_RECORDS: usize = 20_000;
const EXAMINED_BYTES: u64 = 32 * mq_model::limits::MIB;
/// A key is cut to this, since a page has up to 10,000.
const SHOWN_KEY_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum JobStage {
    Waiting,
    Delayed,
    Retrying,
    InFlight,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListedJob {
    pub message_id: String,
    pub key: Option<String>,
    pub record_type: Option<String>,
    pub partition: u32,
    pub offset: Offset,
    pub stored_at: Timestamp,
    pub stage: JobStage,
    /// While it is delayed, or waits to be retried.
    pub due_at: Option<Timestamp>,
    pub attempts: u32,
}

impl Jobs<'_> {
    /// Up to `count` in the order of partitions and offsets, and where the next page starts.
    pub async fn list(
        self,
        subscription: &Subscription,
        stage: Option<JobStage>,
        (first, from): (u32, Offset),
        count: usize,
    ) -> Result<(Vec<ListedJob>, Option<(u32, Offset)>), BrokerError> {
        let mut jobs = Vec::new();
        for place in Vec::from_iter(subscription.queues().skip(first as usize)) {
            let partition = place.1.source.partition;
            let from = if partition == first { from } else { Offset(0) };
            let list = ListJobs { stage, from, count: count - jobs.len() };
            for (found, next) in self.broker.core().ask_existing([place], list).await? {
                jobs.extend(found);
                if let Some(next) = next {
                    return Ok((jobs, Some((partition, next))));
                }
            }
        }
        Ok((jobs, None))
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ListJobs {
    stage: Option<JobStage>,
    from: Offset,
    count: usize,
}

/// A stage, the time at which it ends by itself, and the attempts so far.
type Standing = (JobStage, Option<Timestamp>, u32);

fn standing_of(entry: &Entry) -> Option<Standing> {
    let (stage, due_at) = match entry.state {
        State::Ready => (JobStage::Waiting, None),
        State::Waiting { until } if until <= clock::now() => (JobStage::Waiting, None),
        State::Waiting { until } if entry.attempts == 0 => (JobStage::Delayed, Some(until)),
        State::Waiting { until } => (JobStage::Retrying, Some(until)),
        State::Leased { .. } => (JobStage::InFlight, None),
        State::Dead | State::Settled => return None,
    };
    Some((stage, due_at, entry.attempts))
}

/// What a page needs of its queue, so that the records can be read without a lock.
struct Snapshot {
    config: QueueConfig,
    progress: Progress,
    /// The first that are wanted: one more than fit on the page.
    entries: BTreeMap<Offset, Standing>,
    /// By key, the records that wait for it.
    blocked: HashMap<u64, Range<Offset>>,
    /// The wanted records are among these.
    offsets: OffsetSet,
}

impl ListJobs {
    fn wants(&self, stage: JobStage) -> bool {
        self.stage.is_none_or(|it| it == stage)
    }

    fn snapshot(&self, state: &ShardState, key: QueueKey) -> Result<Snapshot, StoreError> {
        let (queue, source, now) = (state.queue(key)?, state.partition(key.source)?, clock::now());
        let own =
            |from| queue.entries().from(Slot::in_stream(from)).take_while(|it| !it.0.is_redriven());
        let standings = own(self.from).filter_map(|(_, it)| Some((it.origin, standing_of(&it)?)));
        let entries =
            BTreeMap::from_iter(standings.filter(|(_, it)| self.wants(it.0)).take(self.count + 1));
        let (is_waiting, is_delayed) =
            (self.wants(JobStage::Waiting), self.wants(JobStage::Delayed));
        let holders = own(Offset(0))
            .take_while(|_| queue.config().ordered_by_key && (is_waiting || is_delayed));
        let blocked = holders
            .filter_map(|(_, it)| Some((it.key?, it.origin.plus(1)..it.behind?.last.plus(1))));
        let (blocked, progress) = (HashMap::from_iter(blocked), queue.progress());
        // A new time may have put a record in the other stage.
        let has_new_times =
            queue.job_marks().count_new_times() > 0 && queue.config().ordered_by_key;
        let spans = source.lanes().flat_map(|(_, spans)| spans).filter(|it| {
            is_waiting && (has_new_times || it.least.due <= now)
                || is_delayed && (has_new_times || it.greatest.due > now)
        });
        let mut offsets = OffsetSet::from_iter(entries.keys().copied());
        offsets
            .extend(spans.filter_map(|it| progress.untaken(it)).chain(blocked.values().cloned()));
        let offsets = offsets
            .within(self.from.max(progress.start().min(queue.floor(source)))..source.stable_end())
            .collect();
        Ok(Snapshot { config: queue.config().clone(), progress, entries, blocked, offsets })
    }
}

impl Snapshot {
    fn standing(&self, seen: &Seen<'_>) -> Option<Standing> {
        if let Some(standing) = self.entries.get(&seen.offset) {
            return Some(*standing);
        }
        let (progress, schedule, now) = (&self.progress, seen.schedule(), clock::now());
        let behind = progress.key_of(&seen.record).and_then(|key| self.blocked.get(&key));
        let is_behind = behind.is_some_and(|it| it.contains(&seen.offset))
            && !progress.passes_over(seen.offset);
        let is_owed =
            (is_behind || progress.is_untaken(&schedule)) && self.config.selects(&seen.record);
        let due_at = Some(progress.due_at(&schedule)).filter(|it| *it > now);
        let stage = due_at.map_or(JobStage::Waiting, |_| JobStage::Delayed);
        (is_owed && !schedule.has_expired(now)).then_some((stage, due_at, 0))
    }
}

impl Query for ListJobs {
    type Key = QueueKey;
    type Answer = (Vec<ListedJob>, Option<Offset>);
    const BLOCKS: bool = true;

    fn run(&self, core: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        let (seed, partition) = (core.stream(key.source.stream)?.id_seed, key.source.partition);
        let snapshot = self.snapshot(&shard.applied().state, key)?;
        let (mut jobs, mut examined, mut bytes, mut next) = (Vec::new(), 0, 0, None);
        // Entries are mostly neighbours, and a batch is read once for all that it has.
        let ranges = Vec::from_iter(snapshot.offsets.ranges());
        for near in ranges.chunk_by(|first, second| second.start.since(first.end) <= 256) {
            shard.visit(key.source, near[0].start..near[near.len() - 1].end, |seen| {
                let standing = snapshot.standing(seen).filter(|it| self.wants(it.0));
                if standing.is_some() && jobs.len() == self.count
                    || examined == EXAMINED_RECORDS
                    || bytes >= EXAMINED_BYTES
                {
                    next = Some(seen.offset);
                    return ControlFlow::Break(());
                }
                (examined, bytes) = (examined + 1, bytes + seen.stored_bytes());
                let (record, given) =
                    (&seen.record, || seed.message_id(partition, seen.offset).to_string());
                jobs.extend(standing.map(|(stage, due_at, attempts)| ListedJob {
                    message_id: record.message_id.map_or_else(given, str::to_owned),
                    key: record.key.map(|it| {
                        String::from_utf8_lossy(&it[..it.len().min(SHOWN_KEY_BYTES)]).into()
                    }),
                    record_type: record.record_type.map(str::to_owned),
                    partition,
                    offset: seen.offset,
                    stored_at: seen.time,
                    stage,
                    due_at,
                    attempts,
                }));
                ControlFlow::Continue(())
            })?;
            if next.is_some() {
                break;
            }
        }
        Ok((jobs, next))
    }
}
