//! Copies the records that a subscription has given up on to its dead letters.

use mq_model::{
    Command, Hop, Name, ShardState, Step,
    format::BodyBuilder,
    limits::MIB,
    queue::{Entry, Queue, QueueCommand, QueueKey, Slot, Take},
};
use mq_store::{Shard, StoreError, StoredRecord, clock};
use serde::{Deserialize, Serialize};

use super::Subscription;
use crate::{core::Core, query::Query};

pub(crate) const BATCH_RECORDS: usize = 1000;
pub(crate) const BATCH_BYTES: u64 = MIB;

/// Whether a queue has records that are to become dead letters now.
pub(super) fn has_dead(queue: &Queue, state: &ShardState) -> bool {
    let log = state.partition(queue.key().dead_letters());
    queue.entries().dead().next().is_some()
        && log.is_ok_and(|log| queue.next_to_bury(log).next().is_some())
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Bury {
    /// In order. Without them, it buries all that are dead.
    pub only: Option<Vec<Slot>>,
}

impl Query for Bury {
    type Key = QueueKey;
    type Answer = ();
    const BLOCKS: bool = true;

    fn run(&self, core: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        let subscription = core.subscription((key.source.stream, key.subscription))?;
        loop {
            let dead = {
                let state = &shard.applied().state;
                let (queue, log) = (state.queue(key)?, state.partition(key.dead_letters())?);
                let entry = |slot| Some((slot, queue.entries().get(slot)?.into_owned()));
                let is_meant = |slot: &Slot| {
                    self.only.as_ref().is_none_or(|it| it.binary_search(slot).is_ok())
                };
                Vec::from_iter(
                    queue.next_to_bury(log).filter(is_meant).take(BATCH_RECORDS).filter_map(entry),
                )
            };
            if dead.is_empty() {
                return Ok(());
            }
            shard.commit(Command::Queue(key, copy(shard, &subscription, key, &dead)?))?;
        }
    }
}

/// The step by which a dead record leaves its queue, and the steps that it has taken before.
pub(crate) fn hop_out(
    subscription: &Subscription,
    key: QueueKey,
    (slot, entry, stored): (Slot, &Entry, &StoredRecord),
    (step, component): (Step, Name),
) -> (Hop, Vec<Hop>) {
    let mut earlier = Hop::all_of(&stored.content());
    // One that was redriven is a dead letter already, and its last step says where it came from.
    let (stored_at, by) = match earlier.pop_if(|_| slot.is_redriven()) {
        Some(hop) => (hop.stored_at, hop.by),
        None => (stored.time, stored.publisher()),
    };
    let (stream, partition) = (subscription.stream.name.name.clone(), key.source.partition);
    (Hop { step, component, stream, partition, offset: entry.origin, stored_at, by }, earlier)
}

fn copy(
    shard: &Shard,
    subscription: &Subscription,
    key: QueueKey,
    dead: &[(Slot, Entry)],
) -> Result<QueueCommand, StoreError> {
    let offsets: Vec<_> = dead.iter().map(|(slot, _)| slot.offset()).collect();
    let (mut copies, mut slots, mut unreadable) =
        (BodyBuilder::new(None, 0), Vec::new(), Vec::new());
    for ((slot, entry), stored) in
        dead.iter().zip(shard.fetch(key.home_of(dead[0].0), &offsets, BATCH_BYTES)?)
    {
        let Some(stored) = stored else {
            unreadable.push(*slot);
            continue;
        };
        let step = Step::DeadLettered {
            attempts: entry.attempts,
            reason: entry.reason.as_deref().unwrap_or_default().to_owned(),
        };
        let (hop, earlier) = hop_out(
            subscription,
            key,
            (*slot, entry, &stored),
            (step, subscription.def.name.clone()),
        );
        hop.copy(stored.content(), earlier, subscription.stream.id_seed, clock::now(), &mut copies);
        slots.push(*slot);
    }
    Ok(match unreadable.is_empty() {
        true => QueueCommand::Bury { slots, copies: copies.finish() },
        false => QueueCommand::Take(Take { unreadable, ..Take::default() }),
    })
}
