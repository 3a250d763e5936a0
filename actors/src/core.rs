//! What every actor is started from: the store, and what has to outlast an actor's restart.

use std::{collections::BTreeMap, sync::Arc};

use mq_cluster::Cluster;
use mq_model::{
    Catalog, Command, FlowDef, LogIndex, Partition, PartitionKey, Refusal, Reply, ShardId,
    ShardState, StreamId, SubscriptionId,
    queue::{Queue, QueueCommand, QueueKey, QueueReply, Verdict},
};
use mq_store::{Proposal, Shard, Store, StoreError};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use crate::{
    BrokerError, DeliveryId, Subscription, audit::Tally, ledger::Ledger, replication::Connect,
    throttle::Throttles, watchers::Watchers, webhook::Webhooks,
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
    pub connect: Option<Connect>,
    /// Held while the records of an erasure are being hidden.
    pub hiding: tokio::sync::Mutex<()>,
}

impl Core {
    /// The term, while this node leads `shard`. One node always does.
    pub fn leader_term(&self, shard: ShardId) -> Option<u64> {
        self.cluster.as_ref().map_or(Some(0), |cluster| cluster.leader_term(shard))
    }

    /// The shards whose retention, compaction and tiering are this node's business.
    pub fn led_shards(&self) -> impl Iterator<Item = &Shard> {
        self.store.shards().iter().filter(|shard| self.leader_term(shard.id()).is_some())
    }

    /// The shard whose leader runs a flow.
    pub fn home_of(&self, def: &FlowDef) -> ShardId {
        self.with_catalog(|catalog| {
            catalog.stream(&def.stream(&def.routes.source)).map_or(ShardId::CATALOG, |it| it.home())
        })
    }

    /// Ends once this node has applied all that any node had acknowledged in `shard`.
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
        let shard = match self.store.shard(shard) {
            Ok(shard) => shard,
            Err(error) => return drop(answer.send(Err(error.into()))),
        };
        let proposal = Proposal::new(command, move |outcome| {
            drop(held);
            let _ = answer.send(outcome.map_err(Into::into));
        });
        shard.propose(if sync { proposal } else { proposal.without_sync() });
    }

    pub fn with_catalog<T>(&self, look: impl FnOnce(&Catalog) -> T) -> T {
        look(self.store.catalog().applied().state.catalog())
    }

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

    pub fn with_queue<T>(
        &self,
        (shard, key): (ShardId, QueueKey),
        look: impl FnOnce(&Queue, &ShardState) -> T,
    ) -> Result<T, BrokerError> {
        let state = &self.store.shard(shard)?.applied().state;
        Ok(look(state.queue(key)?, state))
    }

    /// Proposes one command a partition at once. Ids that are plainly stale cost no write.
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
            let is_live = |queue: &Queue, id: &DeliveryId| {
                id.subscription == subscription.def.number && queue.is_leased(id.slot, id.token)
            };
            let sift = |queue: &Queue, _: &ShardState| {
                settled.stale.extend(indexes.extract_if(.., |it| !is_live(queue, &ids[*it])))
            };
            let place = place.filter(|place| self.with_queue(*place, sift).is_ok());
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

    pub async fn on_disk<T: Send + 'static>(
        self: &Arc<Self>,
        shard: ShardId,
        work: impl FnOnce(&Shard) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, BrokerError> {
        self.blocking(move |core| work(core.store.shard(shard)?)).await
    }
}
