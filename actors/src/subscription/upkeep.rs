//! What a subscription's actor does for no worker: ending leases and delays, storing dead letters, and seeking.

use std::sync::Arc;

use mq_model::{AuditEntry, Command, Offset, StreamId, SubscriptionId, queue::QueueCommand};
use mq_store::clock;

use super::{CONSUMER_MEMORY, Subscription, SubscriptionActor, ahead::Cursors, bury};
use crate::BrokerError;

impl SubscriptionActor {
    /// The survey is up to date afterwards.
    pub(super) async fn let_time_pass(
        &mut self,
        subscription: &Subscription,
    ) -> Result<(), BrokerError> {
        self.survey(subscription).await?;
        let now = clock::now();
        let own =
            self.queues(subscription, |queue, _| queue.needs_tick(now).then_some(queue.key()));
        let remote = self.remote.queues.iter().filter(|it| it.needs_tick).map(|it| it.key);
        let due = own.into_iter().flatten().chain(remote);
        let ticks = Vec::from_iter(due.map(|key| (key.source.partition, QueueCommand::Tick)));
        if !ticks.is_empty() {
            self.propose_all(subscription, ticks).await?;
            self.survey(subscription).await?;
        }
        // On a full disk the dead stay as they are, which holds up nothing but their keys.
        if !subscription.forwards()
            && let Err(error) = self.bury(subscription).await
        {
            tracing::debug!(%error, subscription = %subscription.def.name, "dead letters could not be stored yet");
        }
        Ok(())
    }

    async fn bury(&mut self, subscription: &Subscription) -> Result<(), BrokerError> {
        let own = self.queues(subscription, |queue, state| {
            bury::has_dead(queue, state).then_some(queue.key())
        });
        let remote = self.remote.queues.iter().filter(|it| it.has_dead).map(|it| it.key);
        let keys = own.into_iter().flatten().chain(remote);
        let places = keys
            .map(|key| subscription.queue(key.source.partition))
            .collect::<Result<Vec<_>, _>>()?;
        if !places.is_empty() {
            self.core.ask_existing(places, bury::Bury { only: None }).await?;
            self.survey(subscription).await?;
        }
        Ok(())
    }

    pub(super) async fn upkeep(
        &mut self,
        ids: (StreamId, SubscriptionId),
    ) -> Result<Vec<Arc<str>>, BrokerError> {
        let subscription = self.core.subscription(ids)?;
        self.ahead.finish().await;
        self.let_time_pass(&subscription).await?;
        let mut findings = self.search(&subscription, &[], &Cursors::new()).await?;
        self.lease_now(&subscription, Vec::new(), &mut findings).await?;
        self.drop_overflow(&subscription).await?;
        // For the expired records that it has just found.
        self.let_time_pass(&subscription).await?;
        self.last_seen.retain(|_, at| at.elapsed() < CONSUMER_MEMORY);
        Ok(self
            .last_seen
            .keys()
            .chain(self.waiting.iter().map(|(request, _)| &request.consumer))
            .cloned()
            .collect())
    }

    pub(super) async fn seek(
        &mut self,
        ids: (StreamId, SubscriptionId),
        offsets: Vec<(u32, Offset)>,
        event: AuditEntry,
    ) -> Result<(), BrokerError> {
        let subscription = self.core.subscription(ids)?;
        self.survey(&subscription).await?;
        self.bury(&subscription).await?;
        self.ahead.finish().await;
        let seek = |(partition, offset)| {
            let place = subscription.queue(partition);
            place.map(|(shard, key)| (shard, Command::Queue(key, QueueCommand::Seek { offset })))
        };
        let seeks = offsets.into_iter().map(seek).collect::<Result<_, _>>()?;
        self.core.propose_all_audited(seeks, event).await
    }
}
