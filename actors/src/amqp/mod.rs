//! Exchanges, and the streams that are AMQP queues.

mod clients;
pub(crate) mod forwarder;

use std::sync::{Arc, atomic::AtomicU64};

use bytes::Bytes;
use mq_model::{
    AuditEntry, Author, CatalogCommand, Command, IdSeed, Name, PartitionBatch, Pattern, Refusal,
    Reply, StreamDef, StreamId, SubscriptionId,
    amqp::{self, AmqpCommand, QueueDef},
    queue::QueueCommand,
};

pub use self::forwarder::Forwarding;
use crate::{
    Broker, BrokerError, Census, Length, Listener, Subscription,
    broker::Rpc,
    core::Core,
    memory::Reservation,
    signals::SignalHub,
    subscription::{census, length},
    supervision::{Registry, Supervisor},
};

/// What a node keeps for AMQP in memory.
pub(crate) struct State {
    /// It tells this process from the node's earlier ones.
    nonce: u64,
    last_connection: AtomicU64,
    forwarders: Registry<(StreamId, SubscriptionId), forwarder::Forwarder>,
    /// For direct reply-to. No listener for signals can see these.
    replies: SignalHub,
    rounds: Arc<tokio::sync::Mutex<clients::Rounds>>,
}

impl State {
    pub fn new(core: &Arc<Core>, supervisor: Supervisor) -> Self {
        Self {
            nonce: fastrand::u64(..),
            last_connection: 0.into(),
            forwarders: Registry::new(core, supervisor),
            replies: SignalHub::default(),
            rounds: Arc::default(),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Amqp<'a> {
    pub(crate) broker: &'a Broker,
}

impl Amqp<'_> {
    /// Says whether something was created.
    pub async fn change(self, command: AmqpCommand, by: Author) -> Result<bool, BrokerError> {
        Ok(self.broker.change(CatalogCommand::Amqp(command.into()), by).await?.0 == Reply::Created)
    }

    pub async fn declare_queue(
        self,
        tenant: Name,
        def: QueueDef,
        by: Author,
    ) -> Result<bool, BrokerError> {
        let (id_seed, data_shards) = (IdSeed(fastrand::u64(..)), self.broker.data_shards());
        self.change(
            AmqpCommand::DeclareQueue {
                tenant,
                def,
                id_seed,
                data_shards,
                shard_order: Vec::new(),
            },
            by,
        )
        .await
    }

    /// `None` for a stream that is only a log.
    pub fn subscription(self, stream: &Arc<StreamDef>) -> Option<Subscription> {
        self.broker.subscription(Arc::clone(stream), &amqp::subscription()).ok()
    }

    /// Its messages by state. In a stream that is only a log, all are ready.
    pub async fn count(self, stream: &Arc<StreamDef>) -> Result<Census, BrokerError> {
        self.broker.cluster().catch_up(&stream.shards).await?;
        match self.subscription(stream) {
            Some(subscription) => census(self.broker.core(), &subscription).await,
            None => {
                let ready = self
                    .broker
                    .streams()
                    .partitions(stream)
                    .await?
                    .iter()
                    .map(|it| it.records)
                    .sum();
                Ok(Census { ready, ..Census::default() })
            }
        }
    }

    /// Quicker than [`Self::count`]. It includes those that have expired and not been dropped yet.
    pub async fn length(self, subscription: &Subscription) -> Result<Length, BrokerError> {
        self.broker.cluster().catch_up(&subscription.stream.shards).await?;
        length::measure(self.broker.core(), subscription).await
    }

    /// Refuses records for a queue that is at its limit. A batch may overshoot, or one that is larger
    /// than the limit would never be taken.
    pub(crate) async fn check_room(
        self,
        stream: &Arc<StreamDef>,
        batches: &[PartitionBatch],
    ) -> Result<(), BrokerError> {
        let Some((subscription, settings)) = self.subscription(stream).zip(stream.queue_settings())
        else {
            return Ok(());
        };
        let first =
            (batches.iter().flat_map(|it| it.append.body.checked_records()).flatten().flatten())
                .find(|(_, it)| !it.hidden && it.delay.is_none());
        let Some(least) = first.map(|(_, it)| u64::from(!it.payload.as_bytes().is_empty())) else {
            return Ok(());
        };
        let (count, bytes) = self.length(&subscription).await?;
        match settings.is_over((count + 1, bytes + least)) {
            true => Err(Refusal::QueueFull(stream.queue_name().into()).into()),
            false => Ok(()),
        }
    }

    /// Drops from the head of a queue that has become too long. If that fails, the next round does it.
    pub async fn enforce_limit(self, stream: &Arc<StreamDef>) {
        let is_limited = stream.queue_settings().is_some_and(|it| it.has_limit());
        if let Some(it) =
            is_limited.then(|| self.subscription(stream)).flatten().filter(Subscription::drops_head)
        {
            let _ = self.broker.upkeep(&it).await;
        }
    }

    /// Gives up all messages but those in flight.
    pub async fn purge(
        self,
        subscription: &Subscription,
        event: AuditEntry,
    ) -> Result<(), BrokerError> {
        let stream = &subscription.stream;
        if stream.config.protected {
            return Err(Refusal::Protected(stream.name.name.clone()).into());
        }
        let purges = subscription
            .queues()
            .map(|(shard, key)| (shard, Command::Queue(key, QueueCommand::PurgeWaiting)));
        self.broker.core().propose_all_audited(purges.collect(), event).await
    }

    pub fn listen_for_replies(
        self,
        tenant: Name,
        address: Pattern,
        backlog: Reservation,
    ) -> Listener {
        self.broker.amqp_state().replies.listen(tenant, address, backlog)
    }

    /// Says whether someone listens at `address`, on any node.
    pub async fn reply(self, tenant: &Name, address: &str, reply: &Bytes) -> bool {
        let rpc = || Rpc::Reply(tenant.clone(), address.into(), reply.clone());
        self.reply_here(tenant, address, reply).await
            || self.broker.broadcast(rpc).await.contains(&true)
    }

    pub(crate) async fn reply_here(self, tenant: &Name, address: &str, reply: &Bytes) -> bool {
        self.broker.amqp_state().replies.send(tenant, address, reply).await > 0
    }
}
