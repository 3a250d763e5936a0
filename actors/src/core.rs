//! What every actor is started from: the store, and what has to outlast an actor's restart.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use mq_cluster::Cluster;
use mq_model::{
    Catalog, Command, FlowDef, FlowKind, LogIndex, Partition, PartitionKey, Refusal, Reply,
    ShardId, ShardState, StreamDef, StreamId, SubscriptionId,
    queue::{Queue, QueueCommand, QueueKey, QueueReply, Verdict},
};
use mq_store::{Proposal, Shard, Store, StoreError};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use crate::{
    BrokerError, DeliveryId, PushBody, Subscription,
    audit::Tally,
    ledger::Ledger,
    memory::{Budget, Share},
    replication::Connect,
    throttle::Throttles,
    watchers::Watchers,
    webhook::{AllowList, Webhooks},
};

/// Where an actor sends its answer.
pub(crate) type Answer<T> = oneshot::Sender<Result<T, BrokerError>>;

/// The outcome of settling. Deliveries are named by their index in the request.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Settled {
    pub stale: Vec<usize>,
    /// Those whose change could not be stored, and why.
    pub failed: Option<(Vec<usize>, BrokerError)>,
    pub(crate) has_dead: bool,
}

pub(crate) struct Core {
    pub store: Arc<Store>,
    pub cluster: Option<Arc<Cluster>>,
    pub watchers: Arc<Watchers>,
    pub ledger: Ledger,
    pub tally: Tally,
    pub throttles: Throttles,
    pub refusals: crate::attention::Refusals,
    pub webhooks: Webhooks,
    pub mqtt_hosts: AllowList,
    pub connect: Option<Connect>,
    pub push_body: Option<PushBody>,
    /// For the records that pushes and bridges hold.
    pub memory: Arc<Budget>,
    /// Held while the records of an erasure are being hidden.
    pub hiding: tokio::sync::Mutex<()>,
    /// For the searches of subscriptions whose actor is on another node.
    pub windows: crate::subscription::remote::WindowCache,
    pub lengths: crate::subscription::length::LengthCache,
}

impl Core {
    /// The memory for work that the broker does on a principal's behalf.
    pub fn share_of(&self, tenant: &mq_model::Name, maker: mq_model::PrincipalId) -> Arc<Share> {
        let (share, tenant) =
            (self.memory.share(), self.with_catalog(|it| it.tenant(tenant).map(|it| it.id)));
        tenant.ok().and_then(|it| share.as_principal(it, maker)).unwrap_or(share)
    }

    /// The term, while this node leads `shard`. One node always does.
    pub fn leader_term(&self, shard: ShardId) -> Option<u64> {
        self.cluster.as_ref().map_or(Some(0), |cluster| cluster.leader_term(shard))
    }

    /// The shards whose retention, compaction and tiering are this node's business.
    pub fn led_shards(&self) -> Vec<Arc<Shard>> {
        let mut shards = self.store.shards();
        shards.retain(|shard| self.leader_term(shard.id()).is_some());
        shards
    }

    /// All shards, whether or not this node has them. The catalog's is the first.
    pub fn shard_ids(&self) -> Vec<ShardId> {
        let all = self.with_catalog(|it| it.cluster().map(|map| map.shards().collect()));
        all.unwrap_or_else(|| self.store.shards().iter().map(|it| it.id()).collect())
    }

    /// For a query about each data shard as a whole.
    pub fn data_shards(&self) -> impl Iterator<Item = (ShardId, ())> + use<> {
        self.shard_ids().into_iter().skip(1).map(|id| (id, ()))
    }

    /// The shard, if this node has a replica of it to read from.
    pub fn local(&self, shard: ShardId) -> Option<Arc<Shard>> {
        match &self.cluster {
            Some(cluster) => cluster.local(shard),
            None => self.store.shard(shard).ok(),
        }
    }

    /// How far this node knows the shard's log to be committed.
    pub fn known_index(&self, shard: ShardId) -> LogIndex {
        match &self.cluster {
            Some(cluster) => cluster.known_index(shard),
            None => self.store.shard(shard).map(|it| it.applied().index).unwrap_or_default(),
        }
    }

    /// The home of a flow's source.
    pub fn home_of(&self, def: &FlowDef) -> ShardId {
        self.with_catalog(|catalog| {
            catalog.stream(&def.stream(&def.routes.source)).map_or(ShardId::CATALOG, |it| it.home())
        })
    }

    /// The shards whose leaders run a flow. One that copies does so for each partition where that is led.
    pub fn runners_of(&self, def: &FlowDef) -> BTreeSet<ShardId> {
        let mut shards = BTreeSet::from([self.home_of(def)]);
        if !matches!(
            def.kind(),
            FlowKind::Probe | FlowKind::Schedule | FlowKind::Bridge | FlowKind::Replication
        ) {
            self.with_catalog(|catalog| {
                let sources = def.reads().filter_map(|name| catalog.stream(&def.stream(name)).ok());
                shards.extend(sources.flat_map(|it| &it.shards));
            });
        }
        shards
    }

    /// From its end on, this node's reads of `shard` show all that any node had acknowledged.
    pub async fn catch_up(&self, shard: ShardId) -> Result<(), BrokerError> {
        match &self.cluster {
            Some(cluster) => Ok(cluster.catch_up(shard).await?),
            None => Ok(()),
        }
    }

    /// As [`Self::propose`], for a command that follows from the catalog at `index`.
    pub fn propose_as_of(
        &self,
        shard: ShardId,
        index: LogIndex,
        command: Command,
    ) -> impl Future<Output = Result<Reply, BrokerError>> + use<> {
        let (answer, outcome) = oneshot::channel();
        match &self.cluster {
            Some(cluster) => cluster.propose_as_of(
                shard,
                Some(index),
                Proposal::new(command, |reply| drop(answer.send(reply.map_err(Into::into)))),
            ),
            None => self.submit(shard, command, true, answer, ()),
        }
        async { outcome.await.unwrap_or_else(|_| Err(BrokerError::unanswered())) }
    }

    /// Proposes `command` at once, so several calls share a sync, and gives its outcome later.
    pub fn propose(
        &self,
        shard: ShardId,
        command: Command,
    ) -> impl Future<Output = Result<Reply, BrokerError>> + use<> {
        let (answer, outcome) = oneshot::channel();
        self.submit(shard, command, true, answer, ());
        async { outcome.await.unwrap_or_else(|_| Err(BrokerError::unanswered())) }
    }

    /// Proposes `command` and has the shard answer the caller, keeping `held` until it does.
    pub fn submit(
        &self,
        shard: ShardId,
        command: Command,
        sync: bool,
        answer: Answer<Reply>,
        held: impl Send + 'static,
    ) {
        let proposal = Proposal::new(command, move |outcome| {
            drop(held);
            let _ = answer.send(outcome.map_err(Into::into));
        });
        if let Some(cluster) = &self.cluster {
            return cluster.propose_as_of(shard, None, proposal);
        }
        match self.store.shard(shard) {
            Ok(shard) => shard.propose(if sync { proposal } else { proposal.without_sync() }),
            Err(error) => proposal.into_parts().1(Err(error)),
        }
    }

    pub fn with_catalog<T>(&self, look: impl FnOnce(&Catalog) -> T) -> T {
        look(self.store.catalog().applied().state.catalog())
    }

    pub fn stream(&self, id: StreamId) -> Result<Arc<StreamDef>, Refusal> {
        self.with_catalog(|catalog| catalog.stream_by_id(id).cloned()).ok_or(Refusal::StreamDeleted)
    }

    /// Only for work that runs where the shard has a replica. All other work uses [`Self::ask`].
    pub fn with_partition<T>(
        &self,
        (shard, key): (ShardId, PartitionKey),
        look: impl FnOnce(&Partition) -> T,
    ) -> Result<T, BrokerError> {
        Ok(look(self.store.shard(shard)?.applied().state.partition(key)?))
    }

    pub fn subscription(
        &self,
        (stream, id): (StreamId, SubscriptionId),
    ) -> Result<Subscription, Refusal> {
        self.with_catalog(|catalog| {
            let def = catalog.subscription_by_id(stream, id).cloned();
            let stream = catalog.stream_by_id(stream).cloned().ok_or(Refusal::StreamDeleted)?;
            Ok(Subscription { stream, def: def.ok_or(Refusal::SubscriptionDeleted)? })
        })
    }

    /// As [`Self::with_partition`].
    pub fn with_queue<T>(
        &self,
        (shard, key): (ShardId, QueueKey),
        look: impl FnOnce(&Queue, &ShardState) -> T,
    ) -> Result<T, BrokerError> {
        let shard = self.store.shard(shard)?;
        let state = &shard.applied().state;
        Ok(look(state.queue(key)?, state))
    }

    /// Proposes one command a partition at once. Ids that this node can see are stale cost no write.
    pub fn settle(
        &self,
        subscription: &Subscription,
        verdict: &Verdict,
        ids: &[DeliveryId],
    ) -> impl Future<Output = Settled> + use<> {
        let (mut settled, mut by_partition, mut proposed) =
            (Settled::default(), BTreeMap::<_, Vec<_>>::new(), Vec::new());
        (0..ids.len())
            .for_each(|index| by_partition.entry(ids[index].partition).or_default().push(index));
        for (partition, mut indexes) in by_partition {
            let place = subscription.queue(partition).ok();
            {
                let own = place.and_then(|(shard, key)| Some((self.local(shard)?, key)));
                let own = own.as_ref().map(|(shard, key)| (shard.applied(), *key));
                let queue = own.as_ref().map(|(applied, key)| applied.state.queue(*key));
                let is_live = |id: &DeliveryId| {
                    let is_leased = |it: &Queue| it.is_leased(id.slot, id.token);
                    id.subscription == subscription.def.number
                        && queue.as_ref().is_none_or(|it| it.as_deref().is_ok_and(is_leased))
                };
                settled.stale.extend(indexes.extract_if(.., |it| !is_live(&ids[*it])));
            }
            match place.filter(|_| !indexes.is_empty()) {
                Some((shard, key)) => {
                    let deliveries =
                        indexes.iter().map(|index| (ids[*index].slot, ids[*index].token)).collect();
                    let command = QueueCommand::Settle { verdict: verdict.clone(), deliveries };
                    proposed.push((indexes, self.propose(shard, Command::Queue(key, command))));
                }
                None => settled.stale.extend(indexes),
            }
        }
        async move {
            for (indexes, reply) in proposed {
                match reply.await {
                    Ok(Reply::Queue(QueueReply::Settled { stale, has_dead })) => {
                        settled.stale.extend(stale.into_iter().map(|it| indexes[it as usize]));
                        settled.has_dead |= has_dead;
                    }
                    Err(error) if crate::query::is_missing(&error) => settled.stale.extend(indexes),
                    other => {
                        let error = other.err().unwrap_or_else(BrokerError::unanswered);
                        settled.failed.get_or_insert((Vec::new(), error)).0.extend(indexes);
                    }
                }
            }
            settled
        }
    }

    /// Runs disk work where it holds up no other task.
    pub async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, BrokerError> {
        let core = Arc::clone(self);
        let outcome = tokio::task::spawn_blocking(move || work(&core)).await;
        Ok(outcome
            .map_err(|error| StoreError::Unavailable(format!("a read failed: {error}")))??)
    }

    /// As [`Self::with_partition`].
    pub async fn on_disk<T: Send + 'static>(
        self: &Arc<Self>,
        shard: ShardId,
        work: impl FnOnce(&Shard) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, BrokerError> {
        self.blocking(move |core| work(&*core.store.shard(shard)?)).await
    }
}
