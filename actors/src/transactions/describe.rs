//! Looking at transactions and producers.

use mq_model::{
    Name, Offset, PartitionKey, ShardId, StreamDef, TenantId, Timestamp, TransactionTotals,
    transaction::{CoordinatorKey, ProducerEpoch, Transaction},
};
use mq_store::{Shard, StoreError};
use serde::{Deserialize, Serialize};

use super::{Home, Transactions};
use crate::{BrokerError, core::Core, query::Query};

/// An idempotent or transactional producer, as one partition knows it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ProducerInfo {
    pub producer: ProducerEpoch,
    pub next_sequence: u32,
    pub last_time: Timestamp,
    /// The first record of its open transaction.
    pub open_from: Option<Offset>,
}

impl Transactions<'_> {
    pub async fn get(self, home: Home) -> Result<Option<Transaction>, BrokerError> {
        self.broker.core().catch_up(home.0).await?;
        self.broker.core().ask(home, GetTransaction).await
    }

    fn places(self, tenant: &Name) -> Result<Vec<(ShardId, TenantId)>, BrokerError> {
        let tenant = self.broker.with_catalog(|it| it.tenant(tenant).map(|it| it.id))?;
        let shards = self.broker.core().identity().into_iter().flat_map(|it| it.coordinators());
        Ok(shards.map(|shard| (shard, tenant)).collect())
    }

    /// A tenant's transactional ids by name: all, or only those that this node coordinates.
    pub async fn list(
        self,
        tenant: &Name,
        is_own_only: bool,
    ) -> Result<Vec<Transaction>, BrokerError> {
        let mut places = self.places(tenant)?;
        if is_own_only {
            let own = self.broker.cluster().led_among(places.iter().map(|it| it.0))?;
            places.retain(|(shard, _)| own.contains(shard));
        }
        let mut all = self.broker.core().ask_all(places, ListTransactions).await?.concat();
        all.sort_by(|first, second| first.owner.name.cmp(&second.owner.name));
        Ok(all)
    }

    /// How many of a tenant's have ended, and when each that is under way began.
    pub async fn count(
        self,
        tenant: &Name,
    ) -> Result<(TransactionTotals, Vec<Timestamp>), BrokerError> {
        let (mut totals, mut under_way) = (TransactionTotals::default(), Vec::new());
        for (ended, starts) in
            self.broker.core().ask_all(self.places(tenant)?, CountTransactions).await?
        {
            totals.committed += ended.committed;
            totals.aborted += ended.aborted;
            under_way.extend(starts);
        }
        Ok((totals, under_way))
    }

    pub async fn producers(
        self,
        stream: &StreamDef,
        partition: u32,
    ) -> Result<Vec<ProducerInfo>, BrokerError> {
        self.broker.core().ask(stream.locate(partition)?, ListProducers).await
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct GetTransaction;

impl Query for GetTransaction {
    type Key = CoordinatorKey;
    type Answer = Option<Transaction>;

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        Ok(shard.applied().state.transaction(key).cloned())
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ListTransactions;

impl Query for ListTransactions {
    type Key = TenantId;
    type Answer = Vec<Transaction>;

    fn run(&self, _: &Core, shard: &Shard, tenant: Self::Key) -> Result<Self::Answer, StoreError> {
        Ok(shard.applied().state.transactions_of(tenant).cloned().collect())
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct CountTransactions;

impl Query for CountTransactions {
    type Key = TenantId;
    type Answer = (TransactionTotals, Vec<Timestamp>);

    fn run(&self, _: &Core, shard: &Shard, tenant: Self::Key) -> Result<Self::Answer, StoreError> {
        let state = &shard.applied().state;
        let under_way = state.transactions_of(tenant).filter(|it| it.is_under_way());
        Ok((state.transaction_totals(tenant), under_way.map(|it| it.started_at).collect()))
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ListProducers;

impl Query for ListProducers {
    type Key = PartitionKey;
    type Answer = Vec<ProducerInfo>;

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        let applied = shard.applied();
        let partition = applied.state.partition(key)?;
        let describe = |(id, it): (u64, &mq_model::ProducerState)| ProducerInfo {
            producer: ProducerEpoch { id, epoch: it.epoch },
            next_sequence: it.next(),
            last_time: it.last_time,
            open_from: partition.transaction_of(id).and_then(|it| it.records.first()),
        };
        Ok(partition.producers().map(describe).collect())
    }
}
