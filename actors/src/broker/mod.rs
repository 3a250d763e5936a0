//! The handle through which listeners use the broker.

mod groups;
mod health;
mod records;
mod streams;

use std::{
    sync::{Arc, Weak, atomic::AtomicU64},
    time::Duration,
};

use futures_util::future::try_join_all;
use mq_model::{Command, Name, PartitionKey};
use mq_store::{OpenError, Store, StoreError, StoreOptions};

pub use self::{
    groups::{CursorInfo, GroupInfo, Polled},
    health::{Health, ShardFigures},
    records::{ReadOptions, Start},
    streams::PartitionInfo,
};
use crate::{
    BrokerError,
    catalog::{CatalogActor, CatalogMessage},
    core::Core,
    group::GroupActor,
    janitor::{Janitor, Round},
    partition::PartitionActor,
    supervision::{Mailbox, Registry, Supervisor},
    watchers::Watchers,
};

const ROUND_INTERVAL: Duration = Duration::from_millis(500);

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
        tokio::spawn(run_rounds(Arc::downgrade(&broker.0)));
        Ok(broker)
    }

    async fn supervise(core: Arc<Core>) -> Result<Self, ractor::SpawnErr> {
        let root = Supervisor::root().await?;
        Ok(Self(Arc::new(Inner {
            catalog: Mailbox::start("catalog", &core, &root),
            janitor: Mailbox::start("janitor", &core, &root),
            partitions: Registry::new(&core, root.branch().await?),
            groups: Registry::new(&core, root.branch().await?),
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

/// The broker's only recurring timer. It is outside the actors so that it outlasts their restarts.
async fn run_rounds(broker: Weak<Inner>) {
    while let Some(inner) = broker.upgrade() {
        let _ = inner.catalog.ask(0, CatalogMessage::CatchUp).await;
        let _ = inner.janitor.ask(0, Round).await;
        inner
            .partitions
            .sweep(|key| inner.core.with_catalog(|catalog| catalog.has_deleted(key.stream)));
        inner.groups.sweep(|_| false);
        inner.core.watchers.forget_unwatched();
        drop(inner);
        tokio::time::sleep(ROUND_INTERVAL).await;
    }
}
