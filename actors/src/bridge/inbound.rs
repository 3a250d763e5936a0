//! From an MQTT broker to a stream. A message is acknowledged there only once it is synced here.

use std::{collections::BTreeSet, convert::Infallible, sync::Arc, time::Duration};

use futures_util::future::join_all;
use mq_model::{
    Durability, FlowDef, FlowKind, Hop, NewRecord, Offset, PartitionBatch, PublishBuilder, Step,
    StreamDef,
    format::{Record, Sender},
    limits,
};
use mq_mqtt::{Event, Message};
use mq_store::clock;

use super::{Link, Status, note_working, translate};
use crate::{Arrival, Broker, BrokerError};

const BATCH_MESSAGES: usize = 1000;
const BATCH_BYTES: usize = limits::MIB as usize;
const RETRY_PAUSE: Duration = Duration::from_millis(250);

pub(super) struct Inbound<'a> {
    pub broker: &'a Broker,
    pub def: &'a FlowDef,
    pub status: &'a Status,
    pub filters: &'a [String],
}

impl Inbound<'_> {
    pub async fn run(
        self,
        mut link: Link,
        has_subscribed: &mut bool,
    ) -> Result<Infallible, String> {
        loop {
            let (mut messages, mut packet_ids, mut memory) = (Vec::new(), Vec::new(), Vec::new());
            let (mut next, mut bytes, mut outcome) = (Some(link.next().await), 0, Ok(()));
            while let Some(arrived) = next.take() {
                match arrived {
                    Ok((Event::Received(it), reserved)) => {
                        bytes += reserved.bytes() / 2;
                        memory.push(reserved);
                        packet_ids.extend(it.packet_id);
                        messages.extend(Some(it.message).filter(|it| !self.is_echo(it)));
                    }
                    Ok((Event::Subscribed(granted), _)) => {
                        outcome = self.check_granted(&granted);
                        *has_subscribed = outcome.is_ok();
                    }
                    Ok(_) => {}
                    Err(cause) => outcome = Err(cause),
                }
                if outcome.is_ok() && messages.len() < BATCH_MESSAGES && bytes < BATCH_BYTES {
                    next = link.events.try_recv().ok();
                }
            }
            // Also if the connection has ended, since those with QoS 0 will not come again.
            self.store_all(messages).await;
            packet_ids.into_iter().for_each(|it| link.client.ack(it));
            outcome?;
        }
    }

    fn check_granted(&self, granted: &[bool]) -> Result<(), String> {
        match self.filters.iter().zip(granted).find(|(_, is_granted)| !**is_granted) {
            Some((filter, _)) => {
                Err(format!("the MQTT broker does not let it subscribe to {filter:?} with QoS 1"))
            }
            None => {
                note_working(self.status);
                Ok(())
            }
        }
    }

    /// Whether another bridge has sent it, from the very stream that it would go to.
    fn is_echo(&self, message: &Message) -> bool {
        translate::sender_of(message).is_some_and(|sender| {
            self.broker.with_catalog(|catalog| {
                let mut others = catalog.flows_of(&self.def.tenant, FlowKind::Bridge);
                let has_sent = |it: &mq_model::Bridge| it.sends() && it.server.client_id == sender;
                others.any(|it| {
                    it.routes.source == self.def.routes.source && it.bridge().is_some_and(has_sent)
                })
            })
        })
    }

    /// It waits for as long as the stream does not take them.
    async fn store_all(&self, mut messages: Vec<Message>) {
        let (mut was_held, mut most) = (false, messages.len());
        while !messages.is_empty() {
            let before = messages.len();
            let outcome = self.store(&mut messages, most).await;
            // A small stream may never have room for all at once.
            most = if outcome.is_ok() { BATCH_MESSAGES.min(2 * most) } else { 1 };
            self.status.lock().messages += (before - messages.len()) as u64;
            if let Err(error) = outcome {
                (self.status.lock().obstacle, was_held) = (Some(error.to_string()), true);
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        }
        if was_held {
            self.status.lock().obstacle = None;
        }
    }

    /// Stores up to `most`, and takes those out of `messages`.
    async fn store(&self, messages: &mut Vec<Message>, most: usize) -> Result<(), BrokerError> {
        let stream = self.broker.stream(&self.def.stream(&self.def.routes.source))?;
        let (batches, partitions) = self.encode(&stream, &messages[..most.min(messages.len())])?;
        let store =
            async |batch: PartitionBatch| (batch.partition, self.store_batch(&stream, batch).await);
        let (mut stored, mut outcome) = (BTreeSet::new(), Ok(()));
        for (partition, result) in join_all(batches.into_iter().map(store)).await {
            stored.extend(result.is_ok().then_some(partition));
            outcome = outcome.and(result);
        }
        let mut partitions = partitions.into_iter();
        messages.retain(|_| partitions.next().is_none_or(|it| !stored.contains(&it)));
        outcome
    }

    /// Encodes those before the first that the stream refuses, and gives the partition of each.
    fn encode(
        &self,
        stream: &StreamDef,
        messages: &[Message],
    ) -> Result<(Vec<PartitionBatch>, Vec<u32>), BrokerError> {
        let (now, mut buffer, mut partitions) = (clock::now(), Vec::new(), Vec::new());
        let mut builder = PublishBuilder::new(&stream.config, now, None, 0, 0)?
            .sent_by(Sender { principal: "", received_us: clock::now_us() }, None)
            .with_queue_ttl(stream.queue_settings().and_then(|it| it.message_ttl_ms));
        let (component, name) = (self.def.name.clone(), stream.name.name.clone());
        let hop = Hop {
            step: Step::Bridged,
            component,
            stream: name,
            partition: 0,
            offset: Offset(0),
            stored_at: now,
            by: None,
        };
        let hops = Hop::encode(&[hop]);
        for message in messages {
            let record = Record { hops: Some(&hops), ..translate::to_record(message, &mut buffer) };
            match builder.push(&NewRecord { record, ..NewRecord::default() }) {
                Ok(partition) => partitions.push(partition),
                Err(refusal) if partitions.is_empty() => {
                    return Err(refusal.within("the next message").into());
                }
                Err(_) => break,
            }
        }
        Ok((builder.finish(), partitions))
    }

    async fn store_batch(
        &self,
        stream: &Arc<StreamDef>,
        mut batch: PartitionBatch,
    ) -> Result<(), BrokerError> {
        // A device that used an id twice would stop the bridge.
        batch.append.message_ids.clear();
        let tenant = self.broker.with_catalog(|it| it.tenant(&self.def.tenant).cloned())?;
        // Or a full stream would have a refused batch in its log at every try.
        self.broker.find_room(stream.locate(batch.partition)?, &batch.append).await?;
        self.broker.core().ledger.check_room(&tenant, batch.append.body.bytes.len() as u64)?;
        for batch in self.broker.screen(stream, vec![batch], Arrival::Copy).await? {
            self.broker.publish(stream, batch, Durability::Quorum, Default::default()).await?;
        }
        Ok(())
    }
}
