//! Listing, redriving and discarding a subscription's dead letters.

use std::{collections::BTreeSet, ops::ControlFlow, sync::Arc};

use mq_model::{
    AuditEntry, Command, Filter, Hop, Offset, Partition, Reply, ShardId, ShardState, limits,
    queue::{Letter, QueueCommand, QueueKey, QueueReply},
};
use mq_store::{Seen, Shard, StoreError, StoredRecord};

use super::Subscriptions;
use crate::{BrokerError, Subscription};

/// A dead letter's partition, and its offset among that partition's dead letters.
pub type DeadLetterId = (u32, Offset);

/// The dead letters that meet every condition given.
#[derive(Clone, Debug, Default)]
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
        range: std::ops::Range<Offset>,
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
    /// The offsets among which a queue's dead letters are now.
    fn dead_letter_range(
        self,
        place: (ShardId, QueueKey),
        from: Offset,
    ) -> std::ops::Range<Offset> {
        let range = self.broker.core().with_queue(place, |queue, state| {
            state
                .partition(place.1.dead_letters())
                .map(|log| queue.next_dead_letter(log, from)..log.end_offset())
                .ok()
        });
        range.ok().flatten().unwrap_or_default()
    }

    /// How many dead letters there are, and the offset that each partition's next will get.
    pub fn count_dead_letters(self, subscription: &Subscription) -> (u64, Vec<Offset>) {
        let count = |place: (ShardId, QueueKey)| {
            let counted = self.broker.core().with_queue(place, |queue, state| {
                let log = state.partition(place.1.dead_letters()).ok()?;
                Some((queue.dead_letter_count(log), log.end_offset()))
            });
            counted.ok().flatten().unwrap_or_default()
        };
        let (counts, ends): (Vec<u64>, _) = subscription.queues().map(count).unzip();
        (counts.into_iter().sum(), ends)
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
        let range = |place: (ShardId, QueueKey)| {
            let start = if place.1.source.partition == from.0 { from.1 } else { Offset(0) };
            (place, self.dead_letter_range(place, start))
        };
        let ranges: Vec<_> = subscription.queues().skip(from.0 as usize).map(range).collect();
        let read = move |core: &crate::core::Core| {
            let (mut letters, mut bytes) = (Vec::new(), 0);
            for ((shard, key), range) in ranges {
                let stopped_at =
                    selection.visit(core.store.shard(shard)?, key, range.clone(), |seen| {
                        bytes += seen.stored_bytes();
                        if letters.len() == max_records || bytes > max_bytes && !letters.is_empty()
                        {
                            return ControlFlow::Break(());
                        }
                        letters.push((key.source.partition, seen.keep()));
                        ControlFlow::Continue(())
                    })?;
                if stopped_at < range.end {
                    return Ok((letters, Some((key.source.partition, stopped_at))));
                }
            }
            Ok((letters, None))
        };
        self.broker.core().blocking(read).await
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
        for (shard, key) in subscription.queues() {
            let mut range = self.dead_letter_range((shard, key), Offset(0));
            while !range.is_empty() {
                let (selection, unread) = (Arc::clone(&selection), range.clone());
                let letters;
                (letters, range.start) = self
                    .broker
                    .core()
                    .on_disk(shard, move |shard| choose(shard, key, &selection, unread))
                    .await?;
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

fn choose(
    shard: &Shard,
    key: QueueKey,
    selection: &Selection,
    range: std::ops::Range<Offset>,
) -> Result<(Vec<Letter>, Offset), StoreError> {
    let (progress, mut letters) = (shard.applied().state.queue(key)?.progress(), Vec::new());
    let stopped_at = selection.visit(shard, key, range, |seen| {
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
