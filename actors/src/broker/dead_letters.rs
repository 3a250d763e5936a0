//! Listing, redriving and discarding a subscription's dead letters.

use std::{
    collections::BTreeSet,
    ops::{ControlFlow, Range},
    sync::Arc,
};

use mq_model::{
    AuditEntry, Command, Filter, Hop, Offset, Partition, Reply, ShardState, limits,
    queue::{Letter, QueueCommand, QueueKey, QueueReply},
};
use mq_store::{Seen, Shard, StoreError, StoredRecord};
use serde::{Deserialize, Serialize};

use super::Subscriptions;
use crate::{BrokerError, Subscription, core::Core, query::Query};

/// A dead letter's partition, and its offset among that partition's dead letters.
pub type DeadLetterId = (u32, Offset);

/// The dead letters that meet every condition given.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Selection {
    pub filter: Filter,
    pub ids: Option<BTreeSet<DeadLetterId>>,
    pub message_ids: Option<BTreeSet<String>>,
    /// Only those before these offsets, in each partition.
    pub end_offsets: Option<Vec<Offset>>,
}

#[derive(Clone, Copy, Debug)]
pub enum Clearing {
    Redrive { per_second: Option<u32> },
    Discard,
}

impl Selection {
    /// Visits the selected dead letters in `range`, and gives the offset at which it stopped.
    fn visit(
        &self,
        shard: &Shard,
        key: QueueKey,
        range: Range<Offset>,
        mut visit: impl FnMut(&Seen<'_>) -> ControlFlow<()>,
    ) -> Result<Offset, StoreError> {
        let is_selected = |seen: &Seen<'_>| {
            self.ids.as_ref().is_none_or(|ids| ids.contains(&(key.source.partition, seen.offset)))
                && self
                    .message_ids
                    .as_ref()
                    .is_none_or(|ids| seen.record.message_id.is_some_and(|id| ids.contains(id)))
                && self.end_offsets.as_ref().is_none_or(|ends| {
                    ends.get(key.source.partition as usize).is_some_and(|end| seen.offset < *end)
                })
                && self.filter.matches(&seen.record)
                && is_shown(&shard.applied().state, key, seen)
        };
        let visited = shard.visit(key.dead_letters(), range, |seen| {
            if is_selected(seen) { visit(seen) } else { ControlFlow::Continue(()) }
        });
        Ok(visited?.next_offset)
    }
}

fn origin_of(letter: &Seen<'_>) -> Offset {
    Hop::all_of(&letter.record).last().map(|hop| hop.offset).unwrap_or_default()
}

/// A dead letter is hidden once it is cleared, and while its original record is in quarantine.
fn is_shown(state: &ShardState, key: QueueKey, letter: &Seen<'_>) -> bool {
    let is_held = |it: &Partition| !it.holds().0.is_empty() && it.holds().has(origin_of(letter));
    state.queue(key).is_ok_and(|queue| !queue.is_cleared(letter.offset))
        && !state.partition(key.source).is_ok_and(is_held)
}

impl Subscriptions<'_> {
    /// How many dead letters there are, and the offset that each partition's next will get.
    pub async fn count_dead_letters(
        self,
        subscription: &Subscription,
    ) -> Result<(u64, Vec<Offset>), BrokerError> {
        let all = self.dead_letter_ranges(subscription).await?;
        Ok((all.iter().map(|it| it.0).sum(), all.iter().map(|it| it.1.end).collect()))
    }

    /// For each partition, how many it has and the offsets among which they are.
    async fn dead_letter_ranges(
        self,
        subscription: &Subscription,
    ) -> Result<Vec<(u64, Range<Offset>)>, BrokerError> {
        self.broker.core().ask_all(subscription.queues(), CountDeadLetters).await
    }

    /// A page of dead letters from `from` on, and where the next page starts.
    pub async fn dead_letters(
        self,
        subscription: &Subscription,
        selection: Selection,
        from: DeadLetterId,
        (max_records, max_bytes): (usize, u64),
    ) -> Result<(Vec<(u32, StoredRecord)>, Option<DeadLetterId>), BrokerError> {
        let _ = self.broker.upkeep(subscription).await;
        let ranges = self.dead_letter_ranges(subscription).await?;
        let (selection, mut letters, mut bytes) = (Arc::new(selection), Vec::new(), 0);
        for (place, (_, mut range)) in
            Vec::from_iter(subscription.queues().zip(ranges).skip(from.0 as usize))
        {
            let partition = place.1.source.partition;
            range.start = range.start.max(if partition == from.0 { from.1 } else { Offset(0) });
            if range.is_empty() {
                continue;
            }
            let list = ListDeadLetters {
                selection: Arc::clone(&selection),
                range: range.clone(),
                max_records: max_records - letters.len(),
                max_bytes: max_bytes.saturating_sub(bytes),
                takes_one: letters.is_empty(),
            };
            let (found, stopped_at) = self.broker.core().ask(place, list).await?;
            bytes += found.iter().map(StoredRecord::stored_bytes).sum::<u64>();
            letters.extend(found.into_iter().map(|it| (partition, it)));
            if stopped_at < range.end {
                return Ok((letters, Some((partition, stopped_at))));
            }
        }
        Ok((letters, None))
    }

    /// Redrives or discards the selected dead letters, except those that arrive during the call.
    /// Gives how many were cleared, and how many more had no room in the queue. `event` makes each
    /// commit's audit event from the number of letters in it.
    pub async fn clear_dead_letters(
        self,
        subscription: &Subscription,
        selection: Selection,
        how: Clearing,
        event: impl Fn(u64) -> AuditEntry,
    ) -> Result<(u64, u64), BrokerError> {
        let _ = self.broker.upkeep(subscription).await;
        let (selection, mut cleared, mut left) = (Arc::new(selection), 0, 0);
        let ranges = self.dead_letter_ranges(subscription).await?;
        for ((shard, key), (_, mut range)) in Vec::from_iter(subscription.queues().zip(ranges)) {
            while !range.is_empty() {
                let letters;
                let choose =
                    ChooseDeadLetters { selection: Arc::clone(&selection), range: range.clone() };
                (letters, range.start) = self.broker.core().ask((shard, key), choose).await?;
                let selected = letters.len() as u64;
                let command = match how {
                    _ if letters.is_empty() => continue,
                    Clearing::Redrive { per_second } => {
                        QueueCommand::Redrive { letters, per_second }
                    }
                    Clearing::Discard => QueueCommand::Discard { letters },
                };
                if let Reply::Queue(QueueReply::Counted(count)) = self
                    .broker
                    .core()
                    .propose_audited(shard, Command::Queue(key, command), event(selected))
                    .await?
                {
                    (cleared, left) = (cleared + count, left + selected - count);
                }
            }
        }
        if cleared + left == 0 {
            self.broker.audit().record(event(0)).await?;
        }
        Ok((cleared, left))
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct CountDeadLetters;

impl Query for CountDeadLetters {
    type Key = QueueKey;
    type Answer = (u64, Range<Offset>);

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        let state = &shard.applied().state;
        let (Ok(queue), Ok(log)) = (state.queue(key), state.partition(key.dead_letters())) else {
            return Ok(Default::default());
        };
        Ok((queue.dead_letter_count(log), queue.next_dead_letter(log, Offset(0))..log.end_offset()))
    }
}

/// Gives the offset at which it stopped too.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ListDeadLetters {
    selection: Arc<Selection>,
    range: Range<Offset>,
    max_records: usize,
    max_bytes: u64,
    /// Whether the first is given whatever its size.
    takes_one: bool,
}

impl Query for ListDeadLetters {
    type Key = QueueKey;
    type Answer = (Vec<StoredRecord>, Offset);
    const BLOCKS: bool = true;

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        let (mut letters, mut bytes) = (Vec::new(), 0);
        let stopped_at = self.selection.visit(shard, key, self.range.clone(), |seen| {
            bytes += seen.stored_bytes();
            if letters.len() == self.max_records
                || bytes > self.max_bytes && !(self.takes_one && letters.is_empty())
            {
                return ControlFlow::Break(());
            }
            letters.push(seen.keep());
            ControlFlow::Continue(())
        })?;
        Ok((letters, stopped_at))
    }
}

/// As many as one command takes, and the offset at which it stopped.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ChooseDeadLetters {
    selection: Arc<Selection>,
    range: Range<Offset>,
}

impl Query for ChooseDeadLetters {
    type Key = QueueKey;
    type Answer = (Vec<Letter>, Offset);
    const BLOCKS: bool = true;

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        let (progress, mut letters) = (shard.applied().state.queue(key)?.progress(), Vec::new());
        let stopped_at = self.selection.visit(shard, key, self.range.clone(), |seen| {
            if letters.len() == limits::BATCH_RECORDS {
                return ControlFlow::Break(());
            }
            letters.push(Letter {
                offset: seen.offset,
                origin: origin_of(seen),
                priority: seen.record.priority.unwrap_or(0),
                key: progress.key_of(&seen.record),
            });
            ControlFlow::Continue(())
        })?;
        Ok((letters, stopped_at))
    }
}
