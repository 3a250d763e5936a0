//! Defining, moving and inspecting subscriptions.

use std::{ops::ControlFlow, sync::Arc};

use mq_model::{
    AuditEntry, Author, CatalogCommand, Name, Offset, PushChange, Refusal, Reply, StreamDef,
    Timestamp, limits,
    queue::{Entry, Event, QueueKey, QueuePatch, Slot, State},
};
use mq_store::{Shard, StoreError, StoredRecord};
use serde::{Deserialize, Serialize};

use super::{Broker, Start, rpc::Rpc};
use crate::{
    BrokerError, Census, Subscription,
    core::Core,
    query::Query,
    subscription::{SubscriptionMessage, census},
};

/// A record that a subscription has taken and not settled.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unsettled {
    pub partition: u32,
    pub slot: Slot,
    pub entry: Entry,
    /// Its record's message id and key, unless that can't be read.
    pub labels: Option<(String, Option<String>)>,
}

/// The entries that meet every condition given.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Wanted {
    pub stage: Option<Stage>,
    /// Only those that have records behind them.
    pub is_blocking: bool,
    pub consumer: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    Waiting,
    InFlight,
    Retrying,
}

impl Stage {
    pub fn of(entry: &Entry) -> Self {
        match entry.state {
            State::Leased { .. } => Self::InFlight,
            _ if entry.attempts > 0 => Self::Retrying,
            _ => Self::Waiting,
        }
    }
}

impl Wanted {
    fn has(&self, entry: &Entry) -> bool {
        let is_held_by =
            |id: &str| matches!(&entry.state, State::Leased { consumer, .. } if **consumer == *id);
        !matches!(entry.state, State::Dead | State::Settled)
            && self.stage.is_none_or(|it| it == Stage::of(entry))
            && (!self.is_blocking || entry.behind.is_some())
            && self.consumer.as_deref().is_none_or(is_held_by)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JournalPage {
    pub events: Vec<(Timestamp, Event)>,
    pub next_offset: Offset,
    pub is_last: bool,
}

/// Defines, moves and inspects subscriptions, and manages their dead letters.
#[derive(Clone, Copy)]
pub struct Subscriptions<'a> {
    pub(crate) broker: &'a Broker,
}

impl Subscriptions<'_> {
    /// Up to `count` of a stream's subscriptions by name, from just after `after`.
    pub fn list(
        self,
        stream: &Arc<StreamDef>,
        after: Option<&Name>,
        count: usize,
    ) -> Vec<Subscription> {
        self.broker.core().with_catalog(|catalog| {
            let defs =
                catalog.subscriptions(stream.id).filter(|def| Some(&def.name) > after).take(count);
            defs.map(|def| Subscription { stream: Arc::clone(stream), def: Arc::clone(def) })
                .collect()
        })
    }

    /// Creates or updates a subscription. Says whether it was created.
    pub async fn put(
        self,
        stream: &StreamDef,
        name: &Name,
        patch: QueuePatch,
        by: Author,
    ) -> Result<(bool, Subscription), BrokerError> {
        if let Some(PushChange::Set(push)) = &patch.push
            && let Some(url) = &push.url
        {
            self.broker.core().webhooks.check(url)?;
        }
        let put = CatalogCommand::PutSubscription {
            stream: stream.name.clone(),
            name: name.clone(),
            patch: Box::new(patch),
        };
        let (reply, stream) = self.broker.change(put, by).await?;
        let subscription = self.broker.subscription(stream.ok_or(Refusal::StreamDeleted)?, name)?;
        self.broker.wake_pusher(&subscription);
        Ok((reply == Reply::Created, subscription))
    }

    pub async fn delete(self, subscription: &Subscription, by: Author) -> Result<(), BrokerError> {
        let (stream, name) = (subscription.stream.name.clone(), subscription.def.name.clone());
        self.broker.change(CatalogCommand::DeleteSubscription { stream, name }, by).await?;
        self.broker.balance().await;
        Ok(())
    }

    /// Moves one partition or all. Records from there on are delivered afresh, settled or not.
    pub async fn seek(
        self,
        subscription: &Subscription,
        only: Option<u32>,
        to: Start,
        event: AuditEntry,
    ) -> Result<(), BrokerError> {
        let stream = &subscription.stream;
        let offsets = self.broker.records().resolve_each(stream, only, to).await?;
        for &(partition, offset) in
            offsets.iter().filter(|_| subscription.def.config.ordered_by_key)
        {
            let from =
                offset.max(self.broker.records().resolve(stream, partition, Start::First).await?);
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
        self,
        subscription: &Subscription,
        offsets: Vec<(u32, Offset)>,
        event: AuditEntry,
    ) -> Result<(), BrokerError> {
        match self
            .broker
            .delegate_for(&subscription.stream, || {
                Rpc::Seek(subscription.ids(), offsets.clone(), event.clone())
            })
            .await?
        {
            Some(()) => Ok(()),
            None => {
                self.broker
                    .ask_subscription(subscription, |answer| {
                        SubscriptionMessage::Seek(offsets, event, answer)
                    })
                    .await
            }
        }
    }

    pub async fn census(self, subscription: &Subscription) -> Result<Census, BrokerError> {
        // The counts are worth having even if the actor or the disk is in trouble.
        let recent = match self.broker.0.is_serving {
            true => self.broker.upkeep(subscription).await.unwrap_or_default(),
            false => Vec::new(),
        };
        let mut census = census(self.broker.core(), subscription).await?;
        recent.into_iter().for_each(|consumer| _ = census.consumers.entry(consumer).or_default());
        Ok(census)
    }

    /// Up to `count` entries that are `wanted`, by partition and slot from `from`.
    pub async fn unsettled(
        self,
        subscription: &Subscription,
        from: (u32, Slot),
        count: usize,
        wanted: Wanted,
    ) -> Result<Vec<Unsettled>, BrokerError> {
        let _ = self.broker.upkeep(subscription).await;
        let mut found = Vec::new();
        for place in Vec::from_iter(subscription.queues().skip(from.0 as usize)) {
            let from = if place.1.source.partition == from.0 { from.1 } else { Slot(0) };
            let list = ListUnsettled { from, count: count - found.len(), wanted: wanted.clone() };
            found.extend(
                self.broker.core().ask_existing([place], list).await?.into_iter().flatten(),
            );
            if found.len() == count {
                break;
            }
        }
        Ok(found)
    }

    /// Reads the journal from the offset `from`, in whole commands, until their events cover
    /// `count` records.
    pub async fn journal(
        self,
        subscription: &Subscription,
        partition: u32,
        from: Offset,
        count: usize,
    ) -> Result<JournalPage, BrokerError> {
        self.broker.core().ask(subscription.queue(partition)?, ReadJournal { from, count }).await
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ReadJournal {
    from: Offset,
    count: usize,
}

impl Query for ReadJournal {
    type Key = QueueKey;
    type Answer = JournalPage;
    const BLOCKS: bool = true;

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        let (mut page, mut records) = (JournalPage { is_last: true, ..JournalPage::default() }, 0);
        let visited = shard.visit(key.journal(), self.from..Offset(u64::MAX), |seen| {
            if records >= self.count {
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
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ListUnsettled {
    from: Slot,
    count: usize,
    wanted: Wanted,
}

impl Query for ListUnsettled {
    type Key = QueueKey;
    type Answer = Vec<Unsettled>;
    const BLOCKS: bool = true;

    fn run(&self, core: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        let mut found = {
            let applied = shard.applied();
            let entries = applied
                .state
                .queue(key)?
                .entries()
                .from(self.from)
                .filter(|(_, it)| self.wanted.has(it));
            Vec::from_iter(entries.take(self.count).map(|(slot, entry)| Unsettled {
                partition: key.source.partition,
                slot,
                entry: entry.into_owned(),
                labels: None,
            }))
        };
        read_labels(shard, (&*core.stream(key.source.stream)?, key), &mut found).map(|()| found)
    }
}

/// A list has up to 10,000 keys.
const SHOWN_KEY_BYTES: usize = 64 * limits::KIB as usize;

fn read_labels(
    shard: &Shard,
    (stream, key): (&StreamDef, QueueKey),
    all: &mut [Unsettled],
) -> Result<(), StoreError> {
    for mut unread in
        all.chunk_by_mut(|first, second| first.slot.is_redriven() == second.slot.is_redriven())
    {
        while let Some(first) = unread.first() {
            let offsets: Vec<_> = unread.iter().map(|it| it.slot.offset()).collect();
            let records = shard.fetch(key.home_of(first.slot), &offsets, limits::MIB)?;
            let read;
            (read, unread) = unread.split_at_mut(records.len());
            for (it, stored) in read.iter_mut().zip(records) {
                let Some(record) = stored.as_ref().map(StoredRecord::content) else { continue };
                let by_place =
                    || stream.id_seed.message_id(it.partition, it.entry.origin).to_string();
                let key = record.key.map(|key| {
                    String::from_utf8_lossy(&key[..key.len().min(SHOWN_KEY_BYTES)]).into_owned()
                });
                it.labels = Some((record.message_id.map_or_else(by_place, str::to_owned), key));
            }
        }
    }
    Ok(())
}
