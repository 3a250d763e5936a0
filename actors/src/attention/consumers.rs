//! When a subscription or a group is failing, has stalled, or has lost records.

use std::sync::Arc;

use mq_model::{
    GroupDef, Offset, StreamDef, Target, Timestamp,
    limits::DAY_MS,
    queue::{Activity, Totals},
};
use mq_store::clock;

use super::{Concern, count, waiting};
use crate::{Monitor, Subscription, subscription::census};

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

/// A group that has not committed what has been waiting for it.
pub(super) struct Stall {
    concern: Concern,
    /// Since when the partition that has waited longest has.
    longest: Timestamp,
}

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

/// A subscription's queues together.
#[derive(Default)]
struct Queues {
    latest: Activity,
    totals: Totals,
    /// The failures in a row, over all queues, and whether some queue fails nearly always.
    failures: (u32, bool),
    has_entries: bool,
    has_work: bool,
    in_flight: u32,
    dead_letters: u64,
}

impl Monitor<'_> {
    fn look_at_queues(self, subscription: &Subscription) -> Queues {
        let mut all = Queues::default();
        for place in subscription.queues() {
            let _ = self.broker.core().with_queue(place, |queue, state| {
                let (it, latest) = (queue.activity(), &mut all.latest);
                latest.active_at = latest.active_at.max(it.active_at);
                latest.acked_at = latest.acked_at.max(it.acked_at);
                latest.failed_at = latest.failed_at.max(it.failed_at);
                latest.lost_at = latest.lost_at.max(it.lost_at);
                latest.dead_letter_lost_at = latest.dead_letter_lost_at.max(it.dead_letter_lost_at);
                all.failures.0 += it.failures.trailing_ones();
                all.failures.1 |=
                    it.failures.count_ones() >= FAILURES_OF_32 && it.failed_at >= it.acked_at;
                all.totals = all.totals + queue.totals();
                all.in_flight += queue.entries().in_flight();
                all.has_entries |= !queue.entries().is_empty();
                let (source, letters) =
                    (state.partition(place.1.source), state.partition(place.1.dead_letters()));
                // A replica's workers are at its source.
                all.has_work |= source.is_ok_and(|it| {
                    !it.spec().is_replica
                        && (queue.floor(it) < it.end_offset() || !queue.entries().is_empty())
                });
                all.dead_letters += letters.map_or(0, |log| queue.dead_letter_count(log));
            });
        }
        all
    }

    /// It may read records, for a subscription that is idle although it has some.
    pub(super) fn concerns_of_queues(self, subscription: &Subscription) -> Vec<Concern> {
        let (Subscription { stream, def }, it) = (subscription, self.look_at_queues(subscription));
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
        let census = (is_idle || is_failing || def.control.is_paused)
            .then(|| census(self.broker.core(), subscription));
        let census = census.and_then(Result::ok).unwrap_or_default();
        let since = latest.active_at.max(census.oldest.unwrap_or_default());
        if def.control.is_paused {
            found.push(Concern::paused(
                &target,
                def.pause.as_ref(),
                census.ready,
                &waiting(census.ready),
            ));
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
        found
    }

    /// When the record at `offset` was stored. The archive is not read for that.
    fn stored_at(
        self,
        place: (mq_model::ShardId, mq_model::PartitionKey),
        offset: Offset,
    ) -> Option<Timestamp> {
        let (core, target) = (self.broker.core(), Target::offset(offset));
        let segment = core.with_partition(place, |it| it.segment_for(&target).copied()).ok()??;
        match segment.is_archived() || segment.first_time == segment.last_time {
            true => Some(segment.first_time),
            false => Some(core.store.shard(place.0).ok()?.locate(place.1, target).ok()?.time),
        }
    }

    /// Whether a stall is one depends on the members, which [`Self::unless_busy`] asks for.
    pub(super) fn concerns_of_cursors(
        self,
        stream: &StreamDef,
        group: &GroupDef,
    ) -> (Vec<Concern>, Option<Stall>) {
        let target = format!("group:{}/{}", stream.name, group.name);
        let (mut moved_at, mut lost_at, mut records_lost, mut idle) =
            (Timestamp(0), Timestamp(0), 0, Vec::new());
        for place in stream.partitions() {
            let _ = self.broker.core().with_partition(place, |it| {
                let (Some(cursor), next) = (it.cursor(group.id), it.resume_offset(group.id)) else {
                    return;
                };
                (moved_at, lost_at) = (moved_at.max(cursor.moved_at), lost_at.max(cursor.lost_at));
                records_lost += it.lost(group.id);
                let is_behind =
                    next.max(it.first_offset()) < it.visible_end() && !it.spec().is_replica;
                idle.extend((is_behind && !is_recent(cursor.moved_at, STALL_MS)).then_some((
                    place,
                    next,
                    cursor.moved_at,
                )));
            });
        }
        let mut found = Vec::from_iter(lost(
            &target,
            records_lost,
            lost_at,
            "records that it had not committed",
        ));
        let lag = || {
            let cursor = |partition| self.broker.groups().cursor(stream, group, partition).ok();
            (0..stream.config.partitions).filter_map(cursor).map(|it| it.lag).sum()
        };
        if group.control.is_paused {
            let lag = lag();
            found.push(Concern::paused(&target, group.pause.as_ref(), lag, &waiting(lag)));
            return (found, None);
        }
        let since = idle
            .into_iter()
            .filter_map(|(place, next, moved_at)| Some(self.stored_at(place, next)?.max(moved_at)));
        let longest = since.min().filter(|it| !is_recent(*it, STALL_MS));
        // While it commits in other partitions, it is at work.
        let longest = longest.filter(|it| {
            !is_recent(moved_at, STALL_MS) || !is_recent(*it, WORK_MS.max(group.lease_ms))
        });
        let stall = longest.map(|since| (since, lag())).filter(|(_, lag)| *lag > 0).map(
            |(longest, lag)| Stall {
                concern: stalled(
                    &target,
                    lag,
                    longest,
                    "In some partition it has committed nothing",
                ),
                longest,
            },
        );
        (found, stall)
    }

    pub(super) async fn unless_busy(
        self,
        stream: &Arc<StreamDef>,
        group: &GroupDef,
        stall: Stall,
    ) -> Option<Concern> {
        let is_busy = is_recent(stall.longest, WORK_MS.max(group.lease_ms))
            && self
                .broker
                .groups()
                .describe(stream, group.clone())
                .await
                .is_ok_and(|it| !it.members.is_empty());
        (!is_busy).then_some(stall.concern)
    }

    pub async fn subscription_concerns(self, subscription: &Subscription) -> Vec<Concern> {
        let (broker, subscription) = (self.broker.clone(), subscription.clone());
        let look = move |_: &_| Ok(broker.monitor().concerns_of_queues(&subscription));
        self.broker.core().blocking(look).await.unwrap_or_default()
    }

    pub async fn group_concerns(self, stream: &Arc<StreamDef>, group: &GroupDef) -> Vec<Concern> {
        let (broker, own) = (self.broker.clone(), (Arc::clone(stream), group.clone()));
        let look = move |_: &_| Ok(broker.monitor().concerns_of_cursors(&own.0, &own.1));
        let (mut found, stall) = self.broker.core().blocking(look).await.unwrap_or_default();
        if let Some(stall) = stall {
            found.extend(self.unless_busy(stream, group, stall).await);
        }
        found
    }
}
