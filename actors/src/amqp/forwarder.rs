//! Publishes the records that a queue has given up on to its dead-letter exchange.
//!
//! A record stays in its queue until every destination has it, so none is lost, and a crash in between
//! repeats it. One that no queue takes becomes an ordinary dead letter.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use futures_util::future::{join_all, try_join_all};
use mq_model::{
    Command, Durability, Hop, NewRecord, Offset, PublishBuilder, ShardId, Step, StreamDef,
    StreamId,
    amqp::{self, DeadLetter, Reason},
    format::{Record, Sender},
    queue::{Entry, QueueCommand, QueueKey, Slot},
};
use mq_store::{Shard, StoreError, StoredRecord, clock};
use serde::{Deserialize, Serialize};

use super::Amqp;
use crate::{
    Arrival, Broker, BrokerError, Subscription,
    core::{Answer, Core},
    query::Query,
    subscription::bury::{BATCH_BYTES, BATCH_RECORDS, Bury, hop_out},
    supervision::{Address, Behavior, Permit},
};

/// What has become of a record that was sent to a dead-letter exchange.
#[derive(Clone, Debug, Default)]
pub struct Forwarding {
    /// The streams that have it.
    pub stored_in: HashSet<StreamId>,
    /// Another can't take it now.
    is_waiting: bool,
}

pub(super) struct Forwarder {
    /// Those that some destinations have taken and others not yet.
    unfinished: BTreeMap<(u32, Slot), Forwarding>,
}

impl Behavior for Forwarder {
    type Message = (Broker, Subscription, Answer<()>);

    fn start(_: Arc<Core>, _: Address<Self>) -> Self {
        Self { unfinished: BTreeMap::new() }
    }

    async fn handle(&mut self, (broker, subscription, answer): Self::Message, _permit: Permit) {
        let forward_all = async {
            for place in Vec::from_iter(subscription.queues()) {
                let mut first = None;
                while self.forward(&broker, &subscription, place, &mut first).await? {}
            }
            Ok(())
        };
        let _ = answer.send(forward_all.await);
    }
}

fn reason_of(entry: &Entry, subscription: &Subscription) -> Reason {
    let is_named = |it: &Reason| entry.reason.as_deref() == Some(it.as_str());
    let is_used_up = entry.attempts >= subscription.def.config.max_deliveries;
    let named = [Reason::Rejected, Reason::Expired, Reason::MaxLength].into_iter().find(is_named);
    named.unwrap_or(if is_used_up { Reason::DeliveryLimit } else { Reason::Rejected })
}

impl Forwarder {
    /// Takes one batch. Says whether there may be more that can go now.
    async fn forward(
        &mut self,
        broker: &Broker,
        subscription: &Subscription,
        (shard, key): (ShardId, QueueKey),
        last_first: &mut Option<Slot>,
    ) -> Result<bool, BrokerError> {
        let (core, stream, partition) = (broker.core(), &subscription.stream, key.source.partition);
        let dead = core.ask((shard, key), ListDead).await?;
        // If the dead letters are full, those that nobody wants stay, and come again.
        let is_new = dead.first().is_some_and(|it| last_first.replace(it.0) != Some(it.0));
        let Some(queue) = subscription.queue_def().filter(|_| is_new) else { return Ok(false) };
        let exchange = queue.settings.dead_letter_exchange.as_deref().filter(|it| !it.is_empty());
        let (mut labels, mut slots) = (Vec::new(), Vec::new());
        for (slot, entry, stored) in &dead {
            let Some(stored) = stored else { continue };
            let (record, component) =
                (stored.content(), amqp::stream_name(exchange.unwrap_or("amq.default")));
            let (hop, mut hops) =
                hop_out(subscription, key, (*slot, entry, stored), (Step::Exchanged, component));
            let id = hop.message_id(&record, stream.id_seed);
            hops.push(hop);
            labels.push((record, id, Hop::encode(&hops), reason_of(entry, subscription)));
            slots.push(*slot);
        }
        let records = Vec::from_iter(labels.iter().map(|(record, id, hops, reason)| {
            (Record { message_id: Some(id), hops: Some(hops), ..*record }, *reason)
        }));
        let earlier = |slot: &Slot| self.unfinished.remove(&(partition, *slot)).unwrap_or_default();
        let mut outcomes = Vec::from_iter(slots.iter().map(earlier));
        broker.amqp().send_to_exchange(stream, &records, &mut outcomes).await;

        let unreadable =
            dead.iter().filter(|(.., stored)| stored.is_none()).map(|(slot, ..)| *slot);
        let (mut forwarded, mut unwanted, mut is_waiting) =
            (Vec::new(), Vec::from_iter(unreadable), false);
        for (slot, outcome) in slots.into_iter().zip(outcomes) {
            match (outcome.is_waiting, outcome.stored_in.is_empty()) {
                (true, _) => is_waiting = true,
                (false, true) => unwanted.push(slot),
                (false, false) => forwarded.push(slot),
            }
            if !outcome.stored_in.is_empty() {
                self.unfinished.insert((partition, slot), outcome);
            }
        }
        if !forwarded.is_empty() {
            core.propose(
                shard,
                Command::Queue(key, QueueCommand::Forwarded { slots: forwarded.clone() }),
            )
            .await?;
            forwarded.iter().for_each(|slot| drop(self.unfinished.remove(&(partition, *slot))));
        }
        if !unwanted.is_empty() {
            unwanted.sort();
            core.ask((shard, key), Bury { only: Some(unwanted) }).await?;
        }
        Ok(!is_waiting)
    }
}

impl Amqp<'_> {
    /// Whatever fails here is found again in the next round.
    pub(crate) async fn forward_dead(self, subscription: &Subscription) {
        let target = || format!("forwarder:{}", subscription.stream.name);
        let mailbox = self.broker.amqp_state().forwarders.get(subscription.ids(), target);
        let _ = mailbox.ask(0, |answer| (self.broker.clone(), subscription.clone(), answer)).await;
    }

    /// Sends records that have died in `source` to each queue that `outcomes` does not have yet.
    pub async fn send_to_exchange(
        self,
        source: &StreamDef,
        records: &[(Record<'_>, Reason)],
        outcomes: &mut [Forwarding],
    ) {
        let (Some(queue), now) = (source.queue.as_deref(), clock::now()) else { return };
        let letters = Vec::from_iter(
            records
                .iter()
                .filter_map(|(record, reason)| DeadLetter::new(*record, queue, *reason, now)),
        );
        // A node that is behind might not know a binding, and take the record for unwanted.
        let is_behind = self.broker.core().catch_up(ShardId::CATALOG).await.is_err();
        outcomes.iter_mut().for_each(|it| it.is_waiting = is_behind);
        let mut by_stream = BTreeMap::<_, (_, Vec<_>)>::new();
        for (index, letter) in letters.iter().enumerate().filter(|_| !is_behind) {
            let (exchange, keys) = (letter.exchange(), letter.routing_keys());
            let route = self.broker.with_catalog(|it| {
                it.route(&source.name.tenant, exchange, &keys, || letter.headers())
            });
            for (stream, _) in route.queues {
                if !letter.would_cycle(stream.queue_name())
                    && !outcomes[index].stored_in.contains(&stream.id)
                {
                    by_stream.entry(stream.id).or_insert((stream, Vec::new())).1.push(index);
                }
            }
        }
        let by_stream = Vec::from_iter(by_stream.into_values());
        // A few at a time, since each is a copy of the batch.
        for destinations in by_stream.chunks(16) {
            let sent = join_all(Vec::from_iter(
                destinations
                    .iter()
                    .map(|(stream, indexes)| self.send_letters(stream, &letters, indexes)),
            ));
            for ((stream, _), results) in destinations.iter().zip(sent.await) {
                for (index, result) in results {
                    match result {
                        Ok(()) => drop(outcomes[index].stored_in.insert(stream.id)),
                        Err(error) => outcomes[index].is_waiting |= error.may_find_room(),
                    }
                }
            }
        }
    }

    async fn send_letters(
        self,
        stream: &Arc<StreamDef>,
        letters: &[DeadLetter<'_>],
        indexes: &[usize],
    ) -> Vec<(usize, Result<(), BrokerError>)> {
        let together = self.store_letters(stream, letters, indexes).await;
        // One that is refused for what it is must not stop the rest.
        if indexes.len() == 1 || !together.as_ref().is_err_and(|it| !it.may_find_room()) {
            return indexes.iter().map(|index| (*index, together.clone())).collect();
        }
        let mut results = Vec::<(_, Result<_, BrokerError>)>::new();
        for index in indexes {
            let result = match results.last() {
                Some((_, Err(error))) if error.may_find_room() => Err(error.clone()),
                _ => self.store_letters(stream, letters, &[*index]).await,
            };
            results.push((*index, result));
        }
        results
    }

    async fn store_letters(
        self,
        stream: &Arc<StreamDef>,
        letters: &[DeadLetter<'_>],
        indexes: &[usize],
    ) -> Result<(), BrokerError> {
        let (sender, mut buffer) =
            (Sender { principal: "", received_us: clock::now_us() }, Vec::new());
        let mut builder =
            PublishBuilder::new(&stream.config, clock::now(), None, 0, 0)?.sent_by(sender, None);
        for index in indexes {
            let record = letters[*index].to_record(stream.queue_settings(), &mut buffer);
            let ttl_ms = record.ttl_ms.map(|ms| self.least_ttl(stream, ms));
            builder
                .push(&NewRecord { record: Record { ttl_ms, ..record }, ..NewRecord::default() })?;
        }
        let batches = self.broker.screen(stream, builder.finish(), Arrival::Copy).await?;
        let tenant = self.broker.with_catalog(|it| it.tenant(&stream.name.tenant).cloned())?;
        let bytes = batches.iter().map(|it| it.append.body.bytes.len() as u64).sum();
        self.broker.core().ledger.check_room(&tenant, bytes)?;
        let publish =
            |batch| self.broker.publish(stream, batch, Durability::Quorum, Default::default());
        try_join_all(batches.into_iter().map(publish)).await.map(drop)
    }

    /// A TTL of 0 means "now or never", and a delivery takes a moment here.
    pub fn least_ttl(self, stream: &StreamDef, ttl_ms: u64) -> u64 {
        match ttl_ms {
            0 if self.broker.with_catalog(|it| it.consumer_count(stream.id)) > 0 => 250,
            _ => ttl_ms.max(1),
        }
    }
}

/// The first dead entries of a queue, each with its record unless that can't be read.
/// One that is in quarantine waits for its release.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ListDead;

impl Query for ListDead {
    type Key = QueueKey;
    type Answer = Vec<(Slot, Entry, Option<StoredRecord>)>;
    const BLOCKS: bool = true;

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        let dead = {
            let state = &shard.applied().state;
            let (entries, holds) =
                (state.queue(key)?.entries(), state.partition(key.source)?.holds());
            // Those that were redriven come first, as they do when they are buried.
            let first = entries.dead_from(Slot::redriven(Offset(0))).next().unwrap_or(Slot(0));
            let entry = |slot| Some((slot, entries.get(slot)?.into_owned()));
            let free =
                entries.dead_from(first).filter_map(entry).filter(|it| !holds.has(it.1.origin));
            Vec::from_iter(free.take(BATCH_RECORDS))
        };
        let Some(&(first, _)) = dead.first() else { return Ok(Vec::new()) };
        let offsets = Vec::from_iter(dead.iter().map(|(slot, _)| slot.offset()));
        let records = shard.fetch(key.home_of(first), &offsets, BATCH_BYTES)?;
        Ok(dead
            .into_iter()
            .zip(records)
            .map(|((slot, entry), record)| (slot, entry, record))
            .collect())
    }
}
