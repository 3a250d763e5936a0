//! When a subscription or a group is failing, has stalled, or has lost records.

use std::sync::Arc;

use mq_model::{
    GroupDef, GroupId, Offset, PartitionKey, StreamDef, Target, Timestamp,
    limits::DAY_MS,
    queue::{Activity, QueueKey, Totals},
};
use mq_store::{Shard, StoreError, clock};
use serde::{Deserialize, Serialize};

use super::{Concern, count, waiting};
use crate::{BrokerError, Monitor, Subscription, core::Core, query::Query, subscription::census};

/// Records wait this long, with nobody at work, before their consumer has stalled.
const STALL_MS: u64 = 10_000;
/// A group's member may work on what it has polled for this long, or for its lease if that is longer.
const WORK_MS: u64 = 5 * 60_000;
/// So many attempts in a row fail, and none succeeds for `STALL_MS`, before a subscription is failing.
const FAILURES_IN_A_ROW: u32 = 3;
/// Or so many of the last 32.
const FAILURES_OF_32: u32 = 29;
/// It stays failing while it has work, or for this long.
const FAILING_MS: u64 = 5 * 60_000;
/// A loss is shown for this long, so that one in the night is seen in the morning.
const LOSS_MS: u64 = DAY_MS;

fn is_recent(at: Timestamp, ms: u64) -> bool {
    at.0 > 0 && clock::now().ms_since(at) < ms
}

fn stalled(target: &str, records: u64, since: Timestamp, what: &str) -> Concern {
    let seconds = clock::now().ms_since(since) / 1000;
    let message = format!("{} {what} for {seconds} s.", waiting(records));
    Concern::warning("stalled", target, records, message).critical(true, since)
}

fn lost(target: &str, records: u64, at: Timestamp, what: &str) -> Option<Concern> {
    let message = format!("Retention has removed {what}, {records} in all.");
    is_recent(at, LOSS_MS)
        .then(|| Concern::warning("records_lost", target, records, message).critical(true, at))
}

/// One of a subscription's queues, or several together.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Queues {
    latest: Activity,
    totals: Totals,
    /// The failures in a row, over all queues, and whether some queue fails nearly always.
    failures: (u32, bool),
    has_entries: bool,
    has_work: bool,
    in_flight: u32,
    dead_letters: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct LookAtQueue;

impl Query for LookAtQueue {
    type Key = QueueKey;
    type Answer = Queues;

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        let state = &shard.applied().state;
        let (queue, source) = (state.queue(key)?, state.partition(key.source)?);
        let (latest, has_entries) = (queue.activity(), !queue.entries().is_empty());
        let fails_mostly =
            latest.failures.count_ones() >= FAILURES_OF_32 && latest.failed_at >= latest.acked_at;
        Ok(Queues {
            latest,
            totals: queue.totals(),
            failures: (latest.failures.trailing_ones(), fails_mostly),
            has_entries,
            // A replica's workers are at its source.
            has_work: !source.spec().is_replica
                && (queue.floor(source) < source.stable_end() || has_entries),
            in_flight: queue.entries().in_flight(),
            dead_letters: state
                .partition(key.dead_letters())
                .map_or(0, |log| queue.dead_letter_count(log)),
        })
    }
}

impl Queues {
    fn with(mut self, other: Self) -> Self {
        let (latest, it) = (&mut self.latest, other.latest);
        latest.active_at = latest.active_at.max(it.active_at);
        latest.acked_at = latest.acked_at.max(it.acked_at);
        latest.failed_at = latest.failed_at.max(it.failed_at);
        latest.lost_at = latest.lost_at.max(it.lost_at);
        latest.dead_letter_lost_at = latest.dead_letter_lost_at.max(it.dead_letter_lost_at);
        Self {
            latest: self.latest,
            totals: self.totals + other.totals,
            failures: (self.failures.0 + other.failures.0, self.failures.1 || other.failures.1),
            has_entries: self.has_entries || other.has_entries,
            has_work: self.has_work || other.has_work,
            in_flight: self.in_flight + other.in_flight,
            dead_letters: self.dead_letters + other.dead_letters,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct CursorActivity {
    partition: u32,
    moved_at: Timestamp,
    lost_at: Timestamp,
    lost: u64,
    /// The first record that waits for it.
    next: Option<Offset>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct LookAtCursor(GroupId);

impl Query for LookAtCursor {
    type Key = PartitionKey;
    type Answer = Option<CursorActivity>;

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        let applied = shard.applied();
        let it = applied.state.partition(key)?;
        let is_behind = |next: &Offset| {
            *next.max(&it.first_offset()) < it.visible_end().min(it.stable_end())
                && !it.spec().is_replica
        };
        Ok(it.cursor(self.0).map(|cursor| CursorActivity {
            partition: key.partition,
            moved_at: cursor.moved_at,
            lost_at: cursor.lost_at,
            lost: it.lost(self.0),
            next: Some(it.resume_offset(self.0)).filter(is_behind),
        }))
    }
}

/// When the record at an offset was stored. The archive is not read for that.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct StoredAt;

impl Query for StoredAt {
    type Key = (PartitionKey, Offset);
    type Answer = Option<Timestamp>;
    const BLOCKS: bool = true;

    fn run(
        &self,
        _: &Core,
        shard: &Shard,
        (key, offset): Self::Key,
    ) -> Result<Self::Answer, StoreError> {
        let target = Target::offset(offset);
        let Some(segment) = shard.applied().state.partition(key)?.segment_for(&target).copied()
        else {
            return Ok(None);
        };
        match segment.is_archived() || segment.first_time == segment.last_time {
            true => Ok(Some(segment.first_time)),
            false => Ok(Some(shard.locate(key, target)?.time)),
        }
    }
}

impl Monitor<'_> {
    /// It may read records, for a subscription that is idle although it has some.
    pub async fn subscription_concerns(
        self,
        subscription: &Subscription,
    ) -> Result<Vec<Concern>, BrokerError> {
        let (Subscription { stream, def }, core) = (subscription, self.broker.core());
        let queues = core.ask_existing(subscription.queues(), LookAtQueue).await?;
        let it = queues.into_iter().fold(Queues::default(), Queues::with);
        let (target, latest) = (format!("subscription:{}/{}", stream.name, def.name), it.latest);
        let mut found = Vec::from_iter(lost(
            &target,
            it.totals.lost,
            latest.lost_at,
            "records that it had not finished",
        ));
        let dropped = it.totals.dead_letters_dropped;
        found.extend(lost(&target, dropped, latest.dead_letter_lost_at, "dead letters"));
        let is_idle = it.has_work && it.in_flight == 0 && !is_recent(latest.active_at, STALL_MS);
        let is_failing = (it.has_entries || is_recent(latest.failed_at, FAILING_MS))
            && latest.failed_at >= latest.acked_at
            && (it.failures.1
                || it.failures.0 >= FAILURES_IN_A_ROW && !is_recent(latest.acked_at, STALL_MS));
        let obstacle = self.broker.subscriptions().push_obstacle(subscription).await;
        let census = match is_idle || is_failing || obstacle.is_some() || def.control.is_paused {
            true => census(core, subscription).await?,
            false => crate::Census::default(),
        };
        let since = latest.active_at.max(census.oldest.unwrap_or_default());
        if def.control.is_paused {
            found.push(Concern::paused(
                &target,
                def.pause.as_ref(),
                census.ready,
                &waiting(census.ready),
            ));
        } else if let Some(cause) = obstacle {
            let records = census.ready + census.retrying + census.in_flight;
            let message = format!("{} Its push is held back: {cause}", waiting(records));
            found.push(
                Concern::warning("held", &target, records, message).critical(records > 0, None),
            );
        } else if is_failing {
            let records = census.ready + census.retrying + census.in_flight;
            let message = format!(
                "Its last attempts have failed, with nacks, rejections or leases that ran out. {}",
                waiting(records)
            );
            let since = Some(latest.acked_at).filter(|it| it.0 > 0);
            found
                .push(Concern::warning("failing", &target, records, message).critical(true, since));
        } else if is_idle && census.ready > census.blocked && !is_recent(since, STALL_MS) {
            found.push(stalled(&target, census.ready, since, "No worker has finished one"));
        }
        if it.dead_letters > 0 {
            let message = format!("{} to look at.", count(it.dead_letters, "dead letter"));
            found.push(Concern::warning("dead_letters", &target, it.dead_letters, message));
        }
        Ok(found)
    }

    pub async fn group_concerns(
        self,
        stream: &Arc<StreamDef>,
        group: &GroupDef,
    ) -> Result<Vec<Concern>, BrokerError> {
        let (target, core) = (format!("group:{}/{}", stream.name, group.name), self.broker.core());
        let cursors = core.ask_existing(stream.partitions(), LookAtCursor(group.id)).await?;
        let cursors = Vec::from_iter(cursors.into_iter().flatten());
        let latest = |time: fn(&CursorActivity) -> Timestamp| {
            cursors.iter().map(time).fold(Timestamp(0), Ord::max)
        };
        let (moved_at, lost_at) = (latest(|it| it.moved_at), latest(|it| it.lost_at));
        let records_lost = cursors.iter().map(|it| it.lost).sum();
        let mut found = Vec::from_iter(lost(
            &target,
            records_lost,
            lost_at,
            "records that it had not committed",
        ));
        if group.control.is_paused {
            let lag = self.broker.groups().progress(stream, group).await?.lag;
            found.push(Concern::paused(&target, group.pause.as_ref(), lag, &waiting(lag)));
            return Ok(found);
        }

        let (mut places, mut moves) = (Vec::new(), Vec::new());
        for it in cursors.iter().filter(|it| !is_recent(it.moved_at, STALL_MS)) {
            if let (Some(next), Ok((shard, key))) = (it.next, stream.locate(it.partition)) {
                places.push((shard, (key, next)));
                moves.push(it.moved_at);
            }
        }
        let stored = core.ask_each(places, StoredAt).await.into_iter().zip(moves);
        let since =
            stored.filter_map(|(stored_at, moved_at)| Some(stored_at.ok()??.max(moved_at))).min();
        let Some(since) = since.filter(|it| !is_recent(*it, STALL_MS)) else { return Ok(found) };
        // While it commits in other partitions or has members, it may still be at work.
        if is_recent(since, WORK_MS.max(group.lease_ms)) {
            let has_members = async || {
                self.broker.groups().all_members(stream, group).await.is_ok_and(|it| !it.is_empty())
            };
            if is_recent(moved_at, STALL_MS) || has_members().await {
                return Ok(found);
            }
        }
        let lag = self.broker.groups().progress(stream, group).await?.lag;
        found.extend(
            (lag > 0).then(|| {
                stalled(&target, lag, since, "In some partition it has committed nothing")
            }),
        );
        Ok(found)
    }
}
