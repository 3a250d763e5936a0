//! Storing a round's messages in their queues.

use std::{collections::BTreeMap, sync::Arc};

use futures_util::{FutureExt, StreamExt, stream};
use mq_actors::{
    Broker, BrokerError, DeliveryId, Forwarding,
    memory::{Direction, Reservation},
};
use mq_api::ErrorCode;
use mq_model::{
    Durability, NewRecord, Quota, Refusal, StreamDef,
    amqp::{Buffers, Message, Overflow, Reason},
    format::Record,
    queue::Verdict,
};
use tracing::Instrument;

use super::{
    OpenQueue, Outcome, Round,
    publish::{Destination, Entry, encode_reply},
};
use crate::{Batch, Caller, Error, OpenStream, Records, consume::Settlement};

const QUEUES_AT_ONCE: usize = 256;
/// What a record is taken to have beyond its message's bytes.
const RECORD_BYTES: usize = 16;

/// Some messages as the records of one queue.
struct ForQueue<'a> {
    broker: &'a Broker,
    stream: &'a StreamDef,
    messages: &'a [Message],
    entries: &'a [Entry],
    spread: u64,
    buffers: Buffers,
}

impl ForQueue<'_> {
    fn bytes(&self) -> usize {
        self.entries.iter().map(|(index, _)| self.messages[*index].bytes() + RECORD_BYTES).sum()
    }
}

impl Records for ForQueue<'_> {
    fn count(&self) -> usize {
        self.entries.len()
    }

    /// A proxy checks the address when it forwards.
    fn reply_to(&self, _: usize) -> Option<&str> {
        None
    }

    fn with<T>(
        &mut self,
        place: usize,
        look: impl FnOnce(&NewRecord<'_>) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let ((index, delay_ms), stream) = (self.entries[place], self.stream);
        let record =
            self.messages[index].to_record(stream.queue_settings(), delay_ms, &mut self.buffers)?;
        let held_ms = delay_ms.unwrap_or(0);
        let ttl_ms =
            record.ttl_ms.map(|ms| held_ms + self.broker.amqp().least_ttl(stream, ms - held_ms));
        let partition = record
            .key
            .is_none()
            .then(|| (self.spread % u64::from(stream.config.partitions)) as u32);
        look(&NewRecord { record: Record { ttl_ms, ..record }, partition, expected_offset: None })
    }
}

/// What one try at one queue has come to.
#[derive(Default)]
struct Tried {
    /// The messages that were not stored, and won't be.
    failed: Vec<(usize, Outcome)>,
    /// Why some have to wait.
    obstacle: Option<Error>,
}

/// The publisher may have a grant only on an exchange, and then learns nothing of its queues.
fn conceal(Error(error): &mut Error, caller: &Caller, stream: &StreamDef) {
    if !caller.may_see(stream.queue_name()) {
        error.message = format!("a queue that the exchange leads to refuses: {}", error.code);
    }
}

/// What the tries of a round share.
#[derive(Clone, Copy)]
struct Storing<'a> {
    broker: &'a Broker,
    messages: &'a [Message],
    spread: u64,
    /// Whether its publisher is told when it is not known if a message was stored. Otherwise it is sent again.
    is_confirmed: bool,
}

impl<'a> Storing<'a> {
    fn records(self, stream: &'a StreamDef, entries: &'a [Entry]) -> ForQueue<'a> {
        let Self { broker, messages, spread, .. } = self;
        ForQueue { broker, stream, messages, entries, spread, buffers: Buffers::default() }
    }

    /// `memory` has room for one copy of the messages. Without it, the copy is reserved here.
    async fn try_queue(self, to: &mut Destination, memory: Option<&Reservation>) -> Tried {
        let mut tried = Tried::default();
        while !to.entries.is_empty() && tried.obstacle.is_none() {
            // As in RabbitMQ, a message for a queue that has just gone counts as taken.
            let Ok(stream) = self.broker.refreshed(&to.stream) else { break };
            to.stream = stream;
            if let Err(error) = self.try_batch(to, memory, &mut tried).await {
                // The catalog still has the queue, so its shard has not heard of it yet.
                let is_early = error == Refusal::StreamDeleted.into();
                let early = || Error::new(ErrorCode::Unavailable, "a queue is still being created");
                tried.obstacle = Some(if is_early { early() } else { error.into() });
            }
        }
        if tried.obstacle.is_none() {
            to.entries.clear();
        }
        self.broker.amqp().enforce_limit(&to.stream).await;
        let refusals = tried.failed.iter_mut().filter_map(|(_, outcome)| match outcome {
            Outcome::Refused(error) => Some(error),
            _ => None,
        });
        refusals.chain(&mut tried.obstacle).for_each(|it| conceal(it, &to.caller, &to.stream));
        tried
    }

    /// Takes the messages for which a queue that refuses has no room out of `to`.
    async fn refuse_overflow(
        self,
        to: &mut Destination,
        tried: &mut Tried,
    ) -> Result<(), BrokerError> {
        let (stream, amqp) = (&to.stream, self.broker.amqp());
        let settings = stream
            .queue_settings()
            .filter(|it| it.has_limit() && it.overflow != Overflow::DropHead);
        let Some((settings, subscription)) =
            settings.and_then(|it| Some((it, amqp.subscription(stream)?)))
        else {
            return Ok(());
        };
        let mut length = amqp.length(&subscription).await?;
        let refused = Vec::from_iter(to.entries.extract_if(.., |(index, delay_ms)| {
            let longer = (length.0 + 1, length.1 + self.messages[*index].body.len() as u64);
            let is_refused = delay_ms.is_none() && settings.is_over(longer);
            length = if is_refused || delay_ms.is_some() { length } else { longer };
            is_refused
        }));
        if settings.overflow == Overflow::RejectToExchange && !refused.is_empty() {
            let mut buffers = Vec::from_iter(refused.iter().map(|_| Buffers::default()));
            let mut records = Vec::new();
            for ((index, _), buffers) in refused.iter().zip(&mut buffers) {
                records.push((
                    self.messages[*index].to_record(Some(settings), None, buffers)?,
                    Reason::MaxLength,
                ));
            }
            amqp.send_to_exchange(
                stream,
                &records,
                &mut vec![Forwarding::default(); records.len()],
            )
            .await;
        }
        tried.failed.extend(refused.into_iter().map(|(index, _)| (index, Outcome::Overflowed)));
        Ok(())
    }

    /// Takes what is stored or refused for good out of `to`. It fails if the rest has to wait.
    async fn try_batch(
        self,
        to: &mut Destination,
        memory: Option<&Reservation>,
        tried: &mut Tried,
    ) -> Result<(), BrokerError> {
        self.refuse_overflow(to, tried).await?;
        let (stream, caller) = (&to.stream, &to.caller);
        self.broker.await_partitions(stream).await;
        let entries =
            &to.entries[..if to.is_singly { to.entries.len().min(1) } else { to.entries.len() }];
        let mut records = self.records(stream, entries);
        let own = memory.cloned().unwrap_or_else(|| caller.connection.reserve(Direction::In));
        if memory.is_none() {
            own.grow(records.bytes()).await?;
        }
        // For each partition: its entries, and the size of their records.
        let (mut parts, mut waiting) = (BTreeMap::<_, (Vec<Entry>, usize)>::new(), Vec::new());
        let mut builder = caller.builder(stream, None, records.bytes())?;
        for (place, entry) in entries.iter().enumerate() {
            match records.with(place, |new| Ok((builder.push(new)?, new.record.content_bytes()))) {
                Ok((partition, bytes)) => {
                    let part = parts.entry(partition).or_default();
                    part.0.push(*entry);
                    part.1 += bytes;
                }
                Err(refusal) => tried.failed.push((entry.0, Outcome::Refused(refusal.into()))),
            }
        }
        let (mut proposed, mut outcome) = (Vec::new(), Ok(()));
        for (batch, (entries, bytes)) in builder.finish().into_iter().zip(parts.into_values()) {
            proposed.push((
                entries,
                caller.append_encoded(stream, vec![batch], (bytes, usize::MAX), &own).await,
            ));
        }
        for (entries, proposed) in proposed {
            let Err(error) = async { proposed?.await }.await else { continue };
            let is_told = self.is_confirmed && error.is_outcome_unknown();
            if error.may_find_room() && !is_told {
                outcome = Err(error);
            } else if is_told || entries.len() == 1 {
                tried.failed.extend(
                    entries.iter().map(|it| (it.0, Outcome::Refused(error.clone().into()))),
                );
                continue;
            } else {
                to.is_singly = true;
            }
            waiting.extend(entries);
        }
        waiting.sort();
        to.entries.splice(..entries.len(), waiting);
        outcome
    }
}

impl Round {
    /// Waits while the publisher is over its rates.
    pub async fn await_turn(&self) -> Result<(), Error> {
        const RATES: [Quota; 2] = [Quota::PublishRecords, Quota::PublishBytes];
        self.caller.debt(&RATES).map_err(|it| self.caller.refused(it))?;
        let debt = self.caller.throttle(&RATES);
        if !debt.is_zero() {
            tokio::time::sleep(debt).await;
        }
        Ok(())
    }

    async fn send_replies(&mut self) {
        for index in std::mem::take(&mut self.replies) {
            let (message, amqp) = (&self.messages[index], self.client.broker().amqp());
            if amqp.reply(self.client.tenant(), &message.routing_key, &encode_reply(message)).await
            {
                self.outcomes[index] = Outcome::Stored;
            }
        }
    }

    /// Stores what can be stored now. It gives the reason if some messages have to wait, and is then called again.
    /// `memory` is what they have reserved.
    pub async fn store(&mut self, is_confirmed: bool, memory: &Reservation) -> Option<Error> {
        let storing = Storing {
            broker: self.client.broker(),
            messages: &self.messages,
            spread: self.spread,
            is_confirmed,
        };
        let mut memory = Some(memory);
        let tries = Vec::from_iter(self.destinations.values_mut().map(|it| {
            let span = it.caller.span();
            storing.try_queue(it, memory.take()).instrument(span).boxed()
        }));
        let (all, mut obstacle) =
            (stream::iter(tries).buffer_unordered(QUEUES_AT_ONCE).collect::<Vec<_>>().await, None);
        for tried in all {
            for (index, outcome) in tried.failed {
                if !matches!(self.outcomes[index], Outcome::Refused(_)) {
                    self.outcomes[index] = outcome;
                }
            }
            obstacle = obstacle.or(tried.obstacle);
        }
        self.destinations.retain(|_, it| !it.entries.is_empty());
        self.send_replies().await;
        obstacle
    }

    /// Stores all messages and settles all deliveries, or does neither. It gives the reason if that has to wait.
    pub async fn commit(
        &mut self,
        settled: &[(Arc<OpenQueue>, Verdict, Vec<DeliveryId>)],
        memory: &Reservation,
    ) -> Result<Option<Error>, Error> {
        let broker = self.client.broker();
        let storing =
            Storing { broker, messages: &self.messages, spread: self.spread, is_confirmed: true };
        let (mut streams, mut entries, mut settlements) = (Vec::new(), Vec::new(), Vec::new());
        for to in self.destinations.values() {
            let Ok(stream) = broker.refreshed(&to.stream) else { continue };
            streams.push(OpenStream { caller: to.caller.clone(), stream });
            entries.push(&to.entries[..]);
        }
        for (queue, verdict, ids) in settled {
            if broker.refreshed(&queue.subscription.stream).is_ok() {
                let settlement = Settlement::of(verdict.clone(), ids.clone());
                settlements.push((
                    queue.caller.clone(),
                    queue.subscription.refreshed(broker),
                    settlement,
                ));
            }
        }
        let (mut batches, copies) = (Vec::new(), self.caller.connection.reserve(Direction::In));
        for (open, entries) in streams.iter().zip(entries) {
            let records = storing.records(&open.stream, entries);
            if !batches.is_empty() {
                copies.grow(records.bytes()).await?;
            }
            batches.push(Batch {
                bytes: records.bytes(),
                records,
                producer: None,
                durability: Durability::Quorum,
                memory,
            });
        }
        if !batches.is_empty() || !settlements.is_empty() {
            let committed = self.caller.commit_together((&streams, batches), settlements);
            if let Err(mut error) = committed.instrument(self.caller.span()).boxed().await {
                streams.iter().for_each(|it| conceal(&mut error, &it.caller, &it.stream));
                return if must_wait(&error) { Ok(Some(error)) } else { Err(error) };
            }
        }
        for open in &streams {
            broker.amqp().enforce_limit(&open.stream).await;
        }
        self.send_replies().await;
        Ok(None)
    }
}

fn must_wait(Error(error): &Error) -> bool {
    use ErrorCode::{Overloaded, Paused, StreamFull, Throttled, Unavailable, WriteNotAllowed};
    matches!(
        error.code,
        Overloaded | Paused | StreamFull | Throttled | Unavailable | WriteNotAllowed
    ) || error.quota.as_ref().is_some_and(|it| it.requested <= it.limit)
}
