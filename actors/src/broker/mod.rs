//! The handle through which the gateway uses the broker.
//!
//! [`Broker`] itself starts and stops, looks up streams and subscriptions, and publishes, receives
//! and settles. Everything else is on the narrow handles that [`handles`] lists.

mod access;
mod audit;
mod cluster;
mod control;
pub(crate) mod dead_letters;
pub(crate) mod flows;
mod handles;
mod health;
pub(crate) mod holders;
pub(crate) mod publish;
mod push;
pub(crate) mod quarantine;
pub(crate) mod records;
mod rounds;
mod rpc;
mod rpc_server;
mod self_probe;
mod signals;
pub(crate) mod storage;
pub(crate) mod streams;
pub(crate) mod subscription_admin;
pub(crate) mod subscriptions;

use std::sync::{Arc, atomic::AtomicU64};

use futures_util::future::try_join_all;
use mq_cluster::ClusterOptions;
use mq_model::{
    AuditLog, Command, Name, PartitionKey, ShardId, StreamId, SubscriptionId, queue::Keep,
};
use mq_store::{OpenError, Store, StoreError, StoreOptions};
use parking_lot::Mutex;
use tokio::sync::watch;

pub use self::{
    access::Access,
    audit::Audit,
    cluster::{ClusterHandle, sign},
    control::Controls,
    dead_letters::{Clearing, DeadLetterId, Selection},
    flows::{FlowStatus, Flows},
    health::{Health, Monitor, ShardFigures},
    holders::{DeadLetterShares, Holding, Warning},
    quarantine::{Cause, Quarantine, Quarantined},
    records::{ReadOptions, Records, Start},
    signals::Signals,
    storage::{ListedSegment, Removal, Storage, restore},
    streams::{PartitionInfo, Streams},
    subscription_admin::{JournalPage, Stage, Subscriptions, Unsettled, Wanted},
};
pub(crate) use self::{
    publish::SMALL_STREAM_BYTES,
    records::is_blank,
    rpc::{GroupRpc, Rpc, decode, encode},
};
use crate::{
    BrokerError,
    audit::AuditActor,
    catalog::{CatalogActor, CatalogMessage},
    control::ControlBus,
    core::Core,
    erasure::Eraser,
    flow::FlowActors,
    groups::{Charge, CoordinatorActor, GroupActor},
    indexer::Indexer,
    janitor::Janitor,
    ledger::LedgerActor,
    maintenance::{Archiver, Compactor, ScrubOptions, Scrubber},
    memory::Budget,
    partition::PartitionActor,
    push::{PushBody, Pusher},
    replication::Connect,
    signals::SignalHub,
    subscription::SubscriptionActor,
    supervision::{Mailbox, Registry, Supervisor},
    transactions::Sweeper,
    watchers::Watchers,
    webhook::{AllowList, Webhooks},
};

#[derive(Clone, Debug)]
pub struct BrokerOptions {
    pub store: StoreOptions,
    /// How many message ids and producer sequences each data shard keeps in memory.
    pub dedup_entries: u64,
    /// In the order of [`AuditLog::ALL`].
    pub audit_retention: [Keep; 3],
    /// The hosts that webhooks may reach, each perhaps with a port.
    pub webhook_hosts: Vec<String>,
    /// The same for bridges.
    pub mqtt_hosts: Vec<String>,
    /// Zero turns the built-in probe off.
    pub self_probe_interval: std::time::Duration,
    pub scrub: ScrubOptions,
    pub connect: Connect,
    pub push_body: PushBody,
    pub speaks_kafka: bool,
}

#[derive(Clone)]
pub struct Broker(Arc<Inner>);

struct Inner {
    core: Arc<Core>,
    runtime: tokio::runtime::Handle,
    root: Supervisor,
    catalog: Arc<Mailbox<CatalogActor>>,
    control: Arc<Mailbox<ControlBus>>,
    indexer: Arc<Mailbox<Indexer>>,
    ledger: Arc<Mailbox<LedgerActor>>,
    audit: Arc<Mailbox<AuditActor>>,
    janitor: Arc<Mailbox<Janitor>>,
    transactions: Arc<Mailbox<Sweeper>>,
    compactor: Arc<Mailbox<Compactor>>,
    eraser: Arc<Mailbox<Eraser>>,
    archiver: Arc<Mailbox<Archiver>>,
    scrubber: Arc<Mailbox<Scrubber>>,
    partitions: Registry<PartitionKey, PartitionActor>,
    /// By tenant and name.
    groups: Registry<(Name, Name), GroupActor>,
    subscriptions: Registry<(StreamId, SubscriptionId), SubscriptionActor>,
    amqp: crate::amqp::State,
    pushers: Registry<(StreamId, SubscriptionId), Pusher>,
    flows: FlowActors,
    coordinators: Registry<Charge, CoordinatorActor>,
    speaks_kafka: bool,
    self_test: Mutex<Option<mq_model::TestResult>>,
    warnings: tokio::sync::Mutex<(Option<std::time::Instant>, Vec<Warning>)>,
    /// How many of each stream's partitions their shards are known to have created.
    created: Mutex<std::collections::HashMap<StreamId, u32>>,
    signals: SignalHub,
    access_changes: watch::Sender<()>,
    disk_trend: Mutex<health::DiskTrend>,
    /// False if the data directory was opened only for inspection.
    is_serving: bool,
    /// A round-robin counter, for choosing a partition when any will do.
    turn: AtomicU64,
}

impl Broker {
    /// Recovers the data directory, or joins a cluster, and starts the actors. [`Self::begin`] comes next.
    pub async fn start(
        options: &BrokerOptions,
        cluster: Option<ClusterOptions>,
        memory: &Arc<Budget>,
    ) -> Result<Self, OpenError> {
        let broker =
            Self::open(options.store.clone(), Some(options), cluster, Arc::clone(memory)).await?;
        broker
            .0
            .core
            .cluster
            .iter()
            .for_each(|cluster| broker.serve_peers(cluster, memory, options.dedup_entries));
        Ok(broker)
    }

    /// Starts the background work. Returns once the broker can serve, which in a cluster takes a
    /// majority of the nodes.
    pub async fn begin(&self, options: &BrokerOptions) -> Result<(), OpenError> {
        if let Some(cluster) = &self.0.core.cluster {
            cluster.ready().await;
        }
        // New shards are upgraded too. That leaves a command in each, so an empty shard is known to
        // have lost its data.
        let upgraded =
            try_join_all(self.0.core.store.shards().iter().map(|it| self.0.core.upgrade(it))).await;
        let adopted = upgraded
            .and(self.set_dedup_limit(options.dedup_entries).await)
            .and(self.set_audit_retention(options.audit_retention).await);
        match adopted {
            Err(error) if self.is_clustered() => {
                tracing::warn!(%error, "the cluster keeps its dedup and audit settings")
            }
            outcome => outcome.map_err(|error| not_opened(&options.store, error))?,
        }
        if let Err(error) = self.finish_changes().await {
            tracing::warn!(%error, "a change to the catalog could not be finished yet");
        }
        if !self.is_clustered() {
            self.amqp().clear_up().await;
        }
        self.balance().await;
        tokio::spawn(rounds::run(Arc::downgrade(&self.0), options.scrub));
        if !options.self_probe_interval.is_zero() {
            tokio::spawn(self_probe::run(Arc::downgrade(&self.0), options.self_probe_interval));
        }
        Ok(())
    }

    async fn finish_changes(&self) -> Result<(), BrokerError> {
        match self.0.core.leader_term(ShardId::CATALOG) {
            Some(_) => self.0.catalog.ask(0, CatalogMessage::CatchUp).await,
            None => Ok(()),
        }
    }

    /// Recovers the data directory, and does nothing by itself: no retention, routing or expiry.
    pub async fn inspect(options: StoreOptions) -> Result<Self, OpenError> {
        Self::open(options, None, None, Budget::new(0)).await
    }

    /// Without `serving`, the broker is opened only for inspection.
    async fn open(
        options: StoreOptions,
        serving: Option<&BrokerOptions>,
        cluster: Option<ClusterOptions>,
        memory: Arc<Budget>,
    ) -> Result<Self, OpenError> {
        let watchers = Arc::<Watchers>::default();
        let (store_options, woken) = (options.clone(), Arc::clone(&watchers));
        let on_append = Arc::new(move |stream| woken.wake(stream));
        let (store, cluster) = match cluster {
            Some(cluster) => {
                let cluster = mq_cluster::start(cluster, store_options, on_append).await?;
                (Arc::clone(cluster.store()), Some(cluster))
            }
            None => {
                let opened =
                    tokio::task::spawn_blocking(move || Store::open(&store_options, on_append))
                        .await;
                (Arc::new(opened.map_err(|error| not_opened(&options, error))??), None)
            }
        };
        let (ledger, tally, throttles) = Default::default();
        let core = Core {
            store,
            cluster,
            watchers,
            ledger,
            tally,
            throttles,
            webhooks: serving.map(|it| Webhooks::new(it.webhook_hosts.clone())).unwrap_or_default(),
            mqtt_hosts: AllowList(serving.map(|it| it.mqtt_hosts.clone()).unwrap_or_default()),
            connect: serving.map(|it| it.connect),
            push_body: serving.map(|it| it.push_body),
            memory,
            hiding: Default::default(),
            refusals: Default::default(),
            windows: Default::default(),
            lengths: Default::default(),
        };
        Self::supervise(Arc::new(core), serving).await.map_err(|error| not_opened(&options, error))
    }

    async fn supervise(
        core: Arc<Core>,
        serving: Option<&BrokerOptions>,
    ) -> Result<Self, ractor::SpawnErr> {
        let root = Supervisor::root().await?;
        let consumers = root.branch().await?;
        Ok(Self(Arc::new(Inner {
            catalog: Mailbox::start("catalog", &core, &root),
            control: Mailbox::start("control", &core, &root),
            indexer: Mailbox::start("indexer", &core, &root),
            ledger: Mailbox::start("ledger", &core, &root),
            audit: Mailbox::start("audit", &core, &root),
            janitor: Mailbox::start("janitor", &core, &root),
            transactions: Mailbox::start("transactions", &core, &root),
            compactor: Mailbox::start("compactor", &core, &root),
            eraser: Mailbox::start("eraser", &core, &root),
            archiver: Mailbox::start("archiver", &core, &root),
            scrubber: Mailbox::start("scrubber", &core, &root),
            partitions: Registry::new(&core, root.branch().await?),
            groups: Registry::new(&core, consumers.clone()),
            coordinators: Registry::new(&core, consumers.clone()),
            amqp: crate::amqp::State::new(&core, consumers.clone()),
            pushers: Registry::new(&core, consumers.clone()),
            subscriptions: Registry::new(&core, consumers),
            flows: FlowActors::new(&core, root.branch().await?),
            self_test: Mutex::default(),
            warnings: Default::default(),
            created: Mutex::default(),
            signals: SignalHub::default(),
            access_changes: watch::Sender::default(),
            disk_trend: Mutex::default(),
            is_serving: serving.is_some(),
            speaks_kafka: serving.is_some_and(|it| it.speaks_kafka),
            turn: AtomicU64::new(0),
            runtime: tokio::runtime::Handle::current(),
            core,
            root,
        })))
    }

    async fn set_dedup_limit(&self, entries: u64) -> Result<(), BrokerError> {
        let core = &self.0.core;
        let mut stale = core.store.data_shards();
        stale.retain(|shard| shard.applied().state.dedup_limit() != entries);
        try_join_all(
            stale.iter().map(|shard| core.propose(shard.id(), Command::SetDedupLimit { entries })),
        )
        .await
        .map(drop)
    }

    async fn set_audit_retention(&self, retention: [Keep; 3]) -> Result<(), BrokerError> {
        let (core, mut proposed) = (&self.0.core, Vec::new());
        for (log, keep) in AuditLog::ALL.into_iter().zip(retention) {
            let spec = core.with_partition((ShardId::CATALOG, log.key()), |it| it.spec().clone());
            if spec.unwrap_or_else(|_| log.spec(log.default_retention())) != log.spec(keep) {
                proposed.push(core.propose(
                    ShardId::CATALOG,
                    Command::PutPartition(log.key(), Box::new(log.spec(keep))),
                ));
            }
        }
        try_join_all(proposed).await.map(drop)
    }

    pub(crate) fn core(&self) -> &Arc<Core> {
        &self.0.core
    }

    pub(crate) fn amqp_state(&self) -> &crate::amqp::State {
        &self.0.amqp
    }

    pub(crate) fn speaks_kafka(&self) -> bool {
        self.0.speaks_kafka
    }

    pub(crate) fn group_mailbox(&self, tenant: &Name, group: &Name) -> Arc<Mailbox<GroupActor>> {
        self.0.groups.get((tenant.clone(), group.clone()), || format!("group:{group}"))
    }

    pub(crate) fn coordinator_mailbox(&self, charge: Charge) -> Arc<Mailbox<CoordinatorActor>> {
        self.0.coordinators.get(charge, || {
            let tenant = self.with_catalog(|it| it.tenants().find(|it| it.id == charge.0).cloned());
            format!("coordinator:{}", tenant.map_or(Name::default_tenant(), |it| it.name.clone()))
        })
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.0.core.watchers.is_stopping()
    }

    /// Ends all long polls and tails, and lets no new one wait.
    pub fn end_waits(&self) {
        self.0.core.watchers.stop();
    }

    /// Waits until [`Self::end_waits`] is called.
    pub async fn stopping(&self) {
        self.0.core.watchers.stopping().await;
    }

    /// Stops the actors, commits what they had proposed, and syncs.
    pub async fn shut_down(&self) -> Result<(), StoreError> {
        self.end_waits();
        match &self.0.core.cluster {
            None => self.audit().flush(true).await,
            // The flush has a deadline, since it needs other nodes that may be stopping too.
            Some(cluster) => {
                let _ = tokio::time::timeout(
                    std::time::Duration::from_millis(500),
                    self.audit().flush(true),
                )
                .await;
                cluster.stop().await;
            }
        }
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

fn not_opened(options: &StoreOptions, cause: impl ToString) -> OpenError {
    OpenError::Io {
        path: options.directory.clone(),
        cause: std::io::Error::other(cause.to_string()),
    }
}
