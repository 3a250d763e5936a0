//! Copies the records that a subscription has given up on to its dead letters.

use std::sync::Arc;

use mq_model::{
    Command, Hop, Step,
    format::BodyBuilder,
    limits::MIB,
    queue::{Entry, QueueCommand, QueueKey, Slot, Take},
};
use mq_store::{Shard, StoreError, clock};

use super::Subscription;
use crate::{BrokerError, core::Core};

const BATCH_RECORDS: usize = 1000;
const BATCH_BYTES: u64 = MIB;

pub(super) async fn bury_all(
    core: &Arc<Core>,
    subscription: &Subscription,
) -> Result<(), BrokerError> {
    for (shard, key) in subscription.queues() {
        loop {
            let dead = core.with_queue((shard, key), |queue, state| {
                let log = state.partition(key.dead_letters());
                let slots = log.into_iter().flat_map(|log| queue.next_to_bury(log));
                let entry = |slot| Some((slot, queue.entries().get(slot)?.into_owned()));
                Vec::from_iter(slots.take(BATCH_RECORDS).filter_map(entry))
            });
            let Some(dead) = dead.ok().filter(|dead| !dead.is_empty()) else { break };
            let subscription = subscription.clone();
            let command =
                core.on_disk(shard, move |shard| copy(shard, &subscription, key, &dead)).await?;
            core.propose(shard, Command::Queue(key, command)).await?;
        }
    }
    Ok(())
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
        let record = stored.content();
        let mut earlier = Hop::all_of(&record);
        // One that was redriven is a dead letter already, and its last step says where it came from.
        let (stored_at, by) = match earlier.pop_if(|_| slot.is_redriven()) {
            Some(hop) => (hop.stored_at, hop.by),
            None => (stored.time, stored.publisher()),
        };
        let hop = Hop {
            step: Step::DeadLettered {
                attempts: entry.attempts,
                reason: entry.reason.as_deref().unwrap_or_default().to_owned(),
            },
            component: subscription.def.name.clone(),
            stream: subscription.stream.name.name.clone(),
            partition: key.source.partition,
            offset: entry.origin,
            stored_at,
            by,
        };
        hop.copy(record, earlier, subscription.stream.id_seed, clock::now(), &mut copies);
        slots.push(*slot);
    }
    Ok(match unreadable.is_empty() {
        true => QueueCommand::Bury { slots, copies: copies.finish() },
        false => QueueCommand::Take(Take { unreadable, ..Take::default() }),
    })
}
