//! Receiving a subscription's records, and settling them.

use std::sync::Arc;

use futures_util::FutureExt;
use mq_model::{
    Name, Refusal, StreamDef,
    queue::{QueueKey, Slot, Verdict},
};
use mq_store::{Shard, StoreError};
use serde::{Deserialize, Serialize};
use tokio::{sync::oneshot, time::Instant};

use super::{Broker, ReadOptions, rpc::Rpc};
use crate::{
    BrokerError, Delivery, DeliveryId, Subscription,
    core::{Answer, Core, Settled},
    query::Query,
    subscription::{Acks, Request, SubscriptionActor, SubscriptionMessage},
    supervision::Mailbox,
};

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
                    partitions: options.partitions.clone(),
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
        let _ = self.cluster().catch_up(&subscription.stream.shards).await;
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

    /// Those of `ids` that may still be their worker's.
    pub async fn still_leased(
        &self,
        subscription: &Subscription,
        mut ids: Vec<DeliveryId>,
    ) -> Vec<DeliveryId> {
        if self.cluster().catch_up(&subscription.stream.shards).await.is_err() {
            return ids;
        }
        ids.retain(|id| subscription.queue(id.partition).is_ok());
        let places = ids.iter().filter_map(|id| {
            subscription
                .queue(id.partition)
                .ok()
                .map(|(shard, key)| (shard, (key, id.slot, id.token)))
        });
        let mut answers = self.0.core.ask_each(Vec::from_iter(places), IsLeased).await.into_iter();
        ids.retain(|_| {
            answers
                .next()
                .is_none_or(|it| it.unwrap_or_else(|error| !crate::query::is_missing(&error)))
        });
        ids
    }

    pub(crate) async fn upkeep(
        &self,
        subscription: &Subscription,
    ) -> Result<Vec<Arc<str>>, BrokerError> {
        match self.delegate_for(&subscription.stream, || Rpc::Upkeep(subscription.ids())).await? {
            Some(consumers) => Ok(consumers),
            None => {
                let consumers = self.ask_upkeep(subscription).await?;
                if subscription.forwards() {
                    self.amqp().forward_dead(subscription).await;
                }
                Ok(consumers)
            }
        }
    }

    /// Has the requests of `consumer` that are waiting answered now.
    pub async fn interrupt(
        &self,
        subscription: &Subscription,
        consumer: &str,
    ) -> Result<(), BrokerError> {
        let rpc = || Rpc::Interrupt(subscription.ids(), consumer.into());
        let message = |answer| SubscriptionMessage::Interrupt(consumer.into(), answer);
        match self.delegate_for(&subscription.stream, rpc).await? {
            Some(()) => Ok(()),
            None => self.ask_subscription(subscription, message).await,
        }
    }

    pub(super) fn ask_upkeep(
        &self,
        subscription: &Subscription,
    ) -> impl Future<Output = Result<Vec<Arc<str>>, BrokerError>> + use<> {
        self.ask_subscription(subscription, SubscriptionMessage::Upkeep)
    }

    pub(super) fn ask_subscription<T, F: FnOnce(Answer<T>) -> SubscriptionMessage>(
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

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct IsLeased;

impl Query for IsLeased {
    type Key = (QueueKey, Slot, u64);
    type Answer = bool;

    fn run(
        &self,
        _: &Core,
        shard: &Shard,
        (key, slot, token): Self::Key,
    ) -> Result<Self::Answer, StoreError> {
        Ok(shard.applied().state.queue(key)?.is_leased(slot, token))
    }
}
