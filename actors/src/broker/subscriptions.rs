//! Subscriptions: defining them, receiving, settling, and looking inside.

use std::{ops::ControlFlow, sync::Arc};

use futures_util::FutureExt;
use mq_model::{
    AuditEntry, Author, CatalogCommand, Name, Offset, Refusal, Reply, StreamDef, Timestamp, limits,
    queue::{Entry, Event, QueuePatch, Slot, State, Verdict},
};
use mq_store::{StoreError, StoredRecord};
use tokio::{sync::oneshot, time::Instant};

use super::{Broker, ReadOptions, Start, rpc::Rpc};
use crate::{
    BrokerError, Census, Delivery, DeliveryId, Subscription,
    core::{Answer, Core, Settled},
    subscription::{Acks, Request, SubscriptionActor, SubscriptionMessage, census},
    supervision::Mailbox,
};

/// A record that a subscription has taken and not settled.
#[derive(Clone, Debug)]
pub struct Unsettled {
    pub partition: u32,
    pub slot: Slot,
    pub entry: Entry,
    /// Its record's message id and key, unless that can't be read.
    pub labels: Option<(String, Option<String>)>,
}

#[derive(Clone, Debug, Default)]
pub struct JournalPage {
    pub events: Vec<(Timestamp, Event)>,
    pub next_offset: Offset,
    pub is_last: bool,
}

impl Broker {
    pub fn subscription(
        &self,
        stream: Arc<StreamDef>,
        name: &Name,
    ) -> Result<Subscription, Refusal> {
        let def =
            self.0.core.with_catalog(|catalog| catalog.subscription(stream.id, name).cloned())?;
        Ok(Subscription { stream, def })
    }

    /// Up to `count` of a stream's subscriptions by name, from just after `after`.
    pub fn subscriptions(
        &self,
        stream: &Arc<StreamDef>,
        after: Option<&Name>,
        count: usize,
    ) -> Vec<Subscription> {
        self.0.core.with_catalog(|catalog| {
            let defs =
                catalog.subscriptions(stream.id).filter(|def| Some(&def.name) > after).take(count);
            defs.map(|def| Subscription { stream: Arc::clone(stream), def: Arc::clone(def) })
                .collect()
        })
    }

    /// Creates or updates a subscription. Says whether it was created.
    pub async fn put_subscription(
        &self,
        stream: &StreamDef,
        name: &Name,
        patch: QueuePatch,
        by: Author,
    ) -> Result<(bool, Subscription), BrokerError> {
        let put = CatalogCommand::PutSubscription {
            stream: stream.name.clone(),
            name: name.clone(),
            patch: Box::new(patch),
        };
        let (reply, stream) = self.change(put, by).await?;
        Ok((
            reply == Reply::Created,
            self.subscription(stream.ok_or(Refusal::StreamDeleted)?, name)?,
        ))
    }

    pub async fn delete_subscription(
        &self,
        subscription: &Subscription,
        by: Author,
    ) -> Result<(), BrokerError> {
        let (stream, name) = (subscription.stream.name.clone(), subscription.def.name.clone());
        self.change(CatalogCommand::DeleteSubscription { stream, name }, by).await?;
        self.balance().await;
        Ok(())
    }

    /// Acknowledges `acks`, and leases records unless that failed.
    pub async fn receive(
        &self,
        subscription: &Subscription,
        consumer: &str,
        acks: &[DeliveryId],
        options: &ReadOptions,
    ) -> (Settled, Result<Vec<Delivery>, BrokerError>) {
        let (deadline, memory) = (Instant::now() + options.wait, &options.memory);
        let (settled, mut received) =
            self.receive_once(subscription, consumer, acks, options).await;
        // It may be the leader that lacks memory, so room on this node is no reason to try for ever.
        while matches!(received, Err(BrokerError::NoMemory))
            && Instant::now() < deadline + crate::memory::PATIENCE
            && memory.await_room(options.max_bytes as usize).await.is_ok()
        {
            let wait = deadline.saturating_duration_since(Instant::now());
            let options = ReadOptions { wait, ..options.clone() };
            received = Box::pin(self.receive_once(subscription, consumer, &[], &options)).await.1;
        }
        (settled, received)
    }

    async fn receive_once(
        &self,
        subscription: &Subscription,
        consumer: &str,
        acks: &[DeliveryId],
        options: &ReadOptions,
    ) -> (Settled, Result<Vec<Delivery>, BrokerError>) {
        let rpc = || Rpc::Receive {
            ids: subscription.ids(),
            consumer: consumer.to_owned(),
            acks: acks.to_vec(),
            options: options.clone(),
        };
        if self.is_clustered() && !options.memory.has_room(options.max_bytes as usize) {
            let settled = self.settle(subscription, &Verdict::Ack, acks).await;
            let received =
                if settled.failed.is_some() { Ok(Vec::new()) } else { Err(BrokerError::NoMemory) };
            return (settled, received);
        }
        match self.delegate_for(&subscription.stream, rpc).await {
            Ok(None) => {}
            Ok(Some((settled, received))) => {
                return (settled, self.count_forwarded(subscription, received, options).await);
            }
            Err(error) => {
                let failed = (!acks.is_empty()).then(|| ((0..acks.len()).collect(), error.clone()));
                return (Settled { failed, ..Settled::default() }, Err(error));
            }
        }
        let ReadOptions { max_records, max_bytes, wait, .. } = *options;
        let (consumer, deadline) = (consumer.into(), Instant::now() + wait);
        let (outcome, acknowledged) = oneshot::channel();
        let received = self.ask_subscription(subscription, |answer| {
            let acks = (!acks.is_empty()).then(|| Acks { ids: acks.to_vec(), outcome });
            SubscriptionMessage::Receive(
                Request {
                    consumer,
                    max_records,
                    max_bytes,
                    deadline,
                    memory: options.memory.clone(),
                    answer,
                },
                acks,
            )
        });
        let settled = match acknowledged.await {
            Ok(settled) => settled,
            Err(_) => self.settle(subscription, &Verdict::Ack, acks).await,
        };
        if settled.failed.is_none() {
            return (settled, received.await);
        }
        let unwanted = received.now_or_never().and_then(Result::ok).unwrap_or_default();
        let ids: Vec<_> = unwanted.iter().map(|delivery| delivery.id).collect();
        self.settle(subscription, &Verdict::Release, &ids).await;
        (settled, Ok(Vec::new()))
    }

    /// Another node has read these without knowing whether their worker has room for them.
    async fn count_forwarded(
        &self,
        subscription: &Subscription,
        received: Result<Vec<Delivery>, BrokerError>,
        options: &ReadOptions,
    ) -> Result<Vec<Delivery>, BrokerError> {
        let deliveries = received?;
        let bytes: u64 = deliveries.iter().map(|it| it.record.stored_bytes()).sum();
        if bytes == 0 || options.memory.grow(2 * bytes as usize).await.is_ok() {
            return Ok(deliveries);
        }
        let ids = Vec::from_iter(deliveries.into_iter().map(|it| it.id));
        let _ = self.catch_up(&subscription.stream.shards).await;
        self.settle(subscription, &Verdict::Release, &ids).await;
        Err(BrokerError::NoMemory)
    }

    /// Records that are given up on are dead letters by the time that this ends, if there is room.
    pub async fn settle(
        &self,
        subscription: &Subscription,
        verdict: &Verdict,
        ids: &[DeliveryId],
    ) -> Settled {
        let settled = self.0.core.settle(subscription, verdict, ids).await;
        if settled.has_dead {
            let _ = self.upkeep(subscription).await;
        }
        settled
    }

    /// Whether the delivery is still its worker's, as far as this node knows.
    pub fn is_leased(&self, subscription: &Subscription, id: &DeliveryId) -> bool {
        let is_leased =
            |place| self.0.core.with_queue(place, |it, _| it.is_leased(id.slot, id.token));
        subscription.queue(id.partition).is_ok_and(|place| is_leased(place).unwrap_or(false))
    }

    /// Moves one partition or all. Records from there on are delivered afresh, settled or not.
    pub async fn seek_subscription(
        &self,
        subscription: &Subscription,
        only: Option<u32>,
        to: Start,
        event: AuditEntry,
    ) -> Result<(), BrokerError> {
        let stream = &subscription.stream;
        let offsets = self.resolve_each(stream, only, to).await?;
        for &(partition, offset) in
            offsets.iter().filter(|_| subscription.def.config.ordered_by_key)
        {
            let from = offset.max(self.resolve(stream, partition, Start::First).await?);
            if let Some(end) =
                stream.moved_keys_end.get(partition as usize).filter(|end| from < **end)
            {
                return Err(Refusal::KeyOrder(format!(
                    "the records of partition {partition} before offset {end} may have their keys in \
                     another partition now, so they can't be delivered in order; seek to {end} or \
                     later, or use a subscription that is not ordered"
                ))
                .into());
            }
        }
        self.move_queues(subscription, offsets, event).await
    }

    pub(super) async fn move_queues(
        &self,
        subscription: &Subscription,
        offsets: Vec<(u32, Offset)>,
        event: AuditEntry,
    ) -> Result<(), BrokerError> {
        match self
            .delegate_for(&subscription.stream, || {
                Rpc::Seek(subscription.ids(), offsets.clone(), event.clone())
            })
            .await?
        {
            Some(()) => Ok(()),
            None => {
                self.ask_subscription(subscription, |answer| {
                    SubscriptionMessage::Seek(offsets, event, answer)
                })
                .await
            }
        }
    }

    pub async fn census(&self, subscription: &Subscription) -> Result<Census, BrokerError> {
        // The counts are worth having even if the actor or the disk is in trouble.
        let recent = match self.0.is_serving {
            true => self.upkeep(subscription).await.unwrap_or_default(),
            false => Vec::new(),
        };
        let subscription = subscription.clone();
        let mut census = self.0.core.blocking(move |core| census(core, &subscription)).await?;
        recent.into_iter().for_each(|consumer| _ = census.consumers.entry(consumer).or_default());
        Ok(census)
    }

    /// Up to `count` entries that `is_wanted`, by partition and slot from `from`.
    pub async fn unsettled(
        &self,
        subscription: &Subscription,
        from: (u32, Slot),
        count: usize,
        is_wanted: impl Fn(&Entry) -> bool,
    ) -> Result<Vec<Unsettled>, BrokerError> {
        let _ = self.upkeep(subscription).await;
        let mut found = Vec::new();
        for (shard, key) in subscription.queues().skip(from.0 as usize) {
            let partition = key.source.partition;
            let _ =
                self.0.core.with_queue((shard, key), |queue, _| {
                    let entries =
                        queue.entries().from(if partition == from.0 { from.1 } else { Slot(0) });
                    let entries = entries.filter(|(_, it)| {
                        !matches!(it.state, State::Dead | State::Settled) && is_wanted(it)
                    });
                    found.extend(entries.take(count - found.len()).map(|(slot, entry)| {
                        Unsettled { partition, slot, entry: entry.into_owned(), labels: None }
                    }));
                });
        }
        let subscription = subscription.clone();
        self.0
            .core
            .blocking(move |core| read_labels(core, &subscription, &mut found).map(|()| found))
            .await
    }

    /// Whole commands from the journal's offset `from`, until they cover `count` records.
    pub async fn journal(
        &self,
        subscription: &Subscription,
        partition: u32,
        from: Offset,
        count: usize,
    ) -> Result<JournalPage, BrokerError> {
        let (shard, key) = subscription.queue(partition)?;
        let read = move |shard: &mq_store::Shard| {
            let (mut page, mut records) =
                (JournalPage { is_last: true, ..JournalPage::default() }, 0);
            let visited = shard.visit(key.journal(), from..Offset(u64::MAX), |seen| {
                if records >= count {
                    page.is_last = false;
                    return ControlFlow::Break(());
                }
                for event in Event::decode_all(seen.record.payload.as_bytes()) {
                    records += event.offsets.iter().count();
                    page.events.push((seen.time, event));
                }
                ControlFlow::Continue(())
            })?;
            Ok(JournalPage { next_offset: visited.next_offset, ..page })
        };
        self.0.core.on_disk(shard, read).await
    }

    pub(crate) async fn upkeep(
        &self,
        subscription: &Subscription,
    ) -> Result<Vec<Arc<str>>, BrokerError> {
        match self.delegate_for(&subscription.stream, || Rpc::Upkeep(subscription.ids())).await? {
            Some(consumers) => Ok(consumers),
            None => self.ask_upkeep(subscription).await,
        }
    }

    pub(super) fn ask_upkeep(
        &self,
        subscription: &Subscription,
    ) -> impl Future<Output = Result<Vec<Arc<str>>, BrokerError>> + use<> {
        self.ask_subscription(subscription, SubscriptionMessage::Upkeep)
    }

    fn ask_subscription<T, F: FnOnce(Answer<T>) -> SubscriptionMessage>(
        &self,
        subscription: &Subscription,
        message: F,
    ) -> impl Future<Output = Result<T, BrokerError>> + use<T, F> {
        let ids = subscription.ids();
        self.subscription_mailbox(subscription).ask(0, move |answer| (ids, message(answer)))
    }

    pub(super) fn subscription_mailbox(
        &self,
        Subscription { stream, def }: &Subscription,
    ) -> Arc<Mailbox<SubscriptionActor>> {
        self.0
            .subscriptions
            .get((stream.id, def.id), || format!("subscription:{}/{}", stream.name, def.name))
    }
}

fn read_labels(
    core: &Core,
    subscription: &Subscription,
    all: &mut [Unsettled],
) -> Result<(), StoreError> {
    let home = |it: &Unsettled| (it.partition, it.slot.is_redriven());
    for mut unread in all.chunk_by_mut(|first, second| home(first) == home(second)) {
        let (shard, key) = subscription.queue(unread[0].partition)?;
        while let Some(first) = unread.first() {
            let offsets: Vec<_> = unread.iter().map(|it| it.slot.offset()).collect();
            let records =
                core.store.shard(shard)?.fetch(key.home_of(first.slot), &offsets, limits::MIB)?;
            let read;
            (read, unread) = unread.split_at_mut(records.len());
            for (it, stored) in read.iter_mut().zip(records) {
                let Some(record) = stored.as_ref().map(StoredRecord::content) else { continue };
                let by_place = || {
                    subscription
                        .stream
                        .id_seed
                        .message_id(it.partition, it.entry.origin)
                        .to_string()
                };
                let key = record.key.map(|key| String::from_utf8_lossy(key).into_owned());
                it.labels = Some((record.message_id.map_or_else(by_place, str::to_owned), key));
            }
        }
    }
    Ok(())
}
