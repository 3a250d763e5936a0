//! The handle through which listeners use the broker.

mod dead_letters;
mod groups;
mod health;
mod records;
mod rounds;
mod routing;
mod streams;
mod subscriptions;

use std::sync::{Arc, atomic::AtomicU64};

use futures_util::future::try_join_all;
use mq_model::{Command, FlowId, Name, PartitionKey, StreamId, SubscriptionId};
use mq_store::{OpenError, Store, StoreError, StoreOptions};

pub use self::{
    dead_letters::{Clearing, DeadLetterId, Selection},
    groups::{CursorInfo, GroupInfo, Polled},
    health::{Health, ShardFigures},
    records::{ReadOptions, Start},
    routing::RouterStatus,
    streams::PartitionInfo,
    subscriptions::{JournalPage, Unsettled},
};
use crate::{
    BrokerError,
    catalog::{CatalogActor, CatalogMessage},
    core::Core,
    group::GroupActor,
    janitor::Janitor,
    partition::PartitionActor,
    router::RouterActor,
    signals::Signals,
    subscription::SubscriptionActor,
    supervision::{Mailbox, Registry, Supervisor},
    watchers::Watchers,
};

#[derive(Clone, Debug)]
pub struct BrokerOptions {
    pub store: StoreOptions,
    /// How many message ids and producer sequences each data shard remembers.
    pub dedup_entries: u64,
}

#[derive(Clone)]
pub struct Broker(Arc<Inner>);

struct Inner {
    core: Arc<Core>,
    root: Supervisor,
    catalog: Arc<Mailbox<CatalogActor>>,
    janitor: Arc<Mailbox<Janitor>>,
    partitions: Registry<PartitionKey, PartitionActor>,
    /// By tenant and name.
    groups: Registry<(Name, Name), GroupActor>,
    subscriptions: Registry<(StreamId, SubscriptionId), SubscriptionActor>,
    routers: Registry<FlowId, RouterActor>,
    signals: Signals,
    /// Takes turns over partitions, for records and polls that have no reason to prefer one.
    turn: AtomicU64,
}

impl Broker {
    /// Recovers the data directory and starts the actors.
    pub async fn start(options: BrokerOptions) -> Result<Self, OpenError> {
        let failed = |cause: String| OpenError::Io {
            path: options.store.directory.clone(),
            cause: std::io::Error::other(cause),
        };
        let watchers = Arc::<Watchers>::default();
        let (store_options, woken) = (options.store.clone(), Arc::clone(&watchers));
        let open = move || Store::open(&store_options, Arc::new(move |stream| woken.wake(stream)));
        let store = tokio::task::spawn_blocking(open)
            .await
            .map_err(|error| failed(error.to_string()))??;
        let broker = Self::supervise(Arc::new(Core { store, watchers }))
            .await
            .map_err(|error| failed(error.to_string()))?;
        broker
            .set_dedup_limit(options.dedup_entries)
            .await
            .map_err(|error| failed(error.to_string()))?;
        if let Err(error) = broker.0.catalog.ask(0, CatalogMessage::CatchUp).await {
            tracing::warn!(%error, "a change to the catalog could not be finished yet");
        }
        tokio::spawn(rounds::run(Arc::downgrade(&broker.0)));
        Ok(broker)
    }

    async fn supervise(core: Arc<Core>) -> Result<Self, ractor::SpawnErr> {
        let root = Supervisor::root().await?;
        let consumers = root.branch().await?;
        Ok(Self(Arc::new(Inner {
            catalog: Mailbox::start("catalog", &core, &root),
            janitor: Mailbox::start("janitor", &core, &root),
            partitions: Registry::new(&core, root.branch().await?),
            groups: Registry::new(&core, consumers.clone()),
            subscriptions: Registry::new(&core, consumers),
            routers: Registry::new(&core, root.branch().await?),
            signals: Signals::default(),
            turn: AtomicU64::new(0),
            core,
            root,
        })))
    }

    /// A new shard always gets this command, by which a shard that was lost can be told from it.
    async fn set_dedup_limit(&self, entries: u64) -> Result<(), BrokerError> {
        let core = &self.0.core;
        let stale = core.store.data_shards().iter().filter(|shard| {
            let applied = shard.applied();
            applied.index.0 == 0 || applied.state.dedup_limit() != entries
        });
        try_join_all(
            stale.map(|shard| core.propose(shard.id(), Command::SetDedupLimit { entries })),
        )
        .await
        .map(drop)
    }

    /// Ends all long polls and tails, and lets no new one wait.
    pub fn end_waits(&self) {
        self.0.core.watchers.stop();
    }

    /// Ends when [`Self::end_waits`] is called.
    pub async fn stopping(&self) {
        self.0.core.watchers.stopping().await;
    }

    /// Stops the actors, commits what they had proposed, and syncs.
    pub async fn shut_down(&self) -> Result<(), StoreError> {
        self.end_waits();
        self.0.root.stop().await;
        let core = Arc::clone(&self.0.core);
        let closed = tokio::task::spawn_blocking(move || core.store.close()).await;
        closed.map_err(|error| StoreError::Unavailable(error.to_string()))?
    }

    /// A number that differs from one call to the next.
    pub fn next_turn(&self) -> u64 {
        self.0.turn.fetch_add(1, std::sync::atomic::Ordering::Relaxed)
    }
}
