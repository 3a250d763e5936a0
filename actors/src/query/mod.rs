//! Reading a shard from any node. A query runs where the shard has a replica: here if this node has
//! one, and otherwise on another node. It sees all that this node knows to be committed.

mod basic;
mod list;

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use futures_util::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use mq_model::{Refusal, ShardId};
use mq_store::{Shard, StoreError};
use serde::{Serialize, de::DeserializeOwned};

pub use self::basic::Bounds;
pub(crate) use self::basic::{Body, Fetch, GetBounds, Locate};
use crate::{
    BrokerError,
    broker::{Rpc, decode, encode},
    core::Core,
};

/// It may run twice, if a node fails. Each type must be in [`list`].
pub(crate) trait Query:
    list::Named + Clone + Serialize + DeserializeOwned + Send + Sync + 'static
{
    /// What in the shard it is about, such as a partition or a queue.
    type Key: Serialize + DeserializeOwned + Send + Sync + 'static;
    type Answer: Serialize + DeserializeOwned + Send + 'static;
    /// Whether it may wait for the disk or for a commit.
    const BLOCKS: bool = false;

    fn run(&self, core: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError>;
}

type Answers<Q> = Vec<Result<<Q as Query>::Answer, StoreError>>;

/// A partition or a queue is missing only while it is being created or deleted.
pub(crate) fn is_missing(error: &BrokerError) -> bool {
    matches!(
        error,
        BrokerError::Store(StoreError::Refused(
            Refusal::StreamDeleted | Refusal::SubscriptionDeleted
        ))
    )
}

/// The answers, without what [`is_missing`]. Any other failure fails them all.
pub(crate) fn existing<T>(outcomes: Vec<Result<T, BrokerError>>) -> Result<Vec<T>, BrokerError> {
    outcomes.into_iter().filter(|it| !it.as_ref().is_err_and(is_missing)).collect()
}

impl Core {
    pub async fn ask<Q: Query>(
        self: &Arc<Self>,
        (shard, key): (ShardId, Q::Key),
        query: Q,
    ) -> Result<Q::Answer, BrokerError> {
        if !Q::BLOCKS
            && let Some(own) = self.local(shard)
        {
            return Ok(query.run(self, &own, key)?);
        }
        let answer = self.ask_shard(shard, query, vec![key]).await?.pop();
        Ok(answer.ok_or_else(BrokerError::unanswered)??)
    }

    /// Gives an outcome for each place, in their order. It takes one request for each shard.
    pub fn ask_each<Q: Query>(
        self: &Arc<Self>,
        places: impl IntoIterator<Item = (ShardId, Q::Key)>,
        query: Q,
    ) -> BoxFuture<'static, Vec<Result<Q::Answer, BrokerError>>> {
        let (mut by_shard, mut order) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for (shard, key) in places {
            by_shard.entry(shard).or_default().push(key);
            order.push(shard);
        }
        let ask = |(shard, keys)| {
            self.ask_shard(shard, query.clone(), keys)
                .map(move |it| (shard, it.map(Vec::into_iter)))
        };
        let sort = |answers: Vec<(ShardId, Result<std::vec::IntoIter<_>, BrokerError>)>| {
            let mut answers = BTreeMap::from_iter(answers);
            let next = |shard| {
                let of_shard = answers.get_mut(&shard)?.as_mut().map_err(|it| it.clone());
                Some(of_shard.and_then(|it| {
                    let answer: Result<_, StoreError> =
                        it.next().ok_or_else(BrokerError::unanswered)?;
                    Ok(answer?)
                }))
            };
            order.into_iter().filter_map(next).collect()
        };
        join_all(by_shard.into_iter().map(ask)).map(sort).boxed()
    }

    /// As [`Self::ask_each`], but it fails if any does.
    pub fn ask_all<Q: Query>(
        self: &Arc<Self>,
        places: impl IntoIterator<Item = (ShardId, Q::Key)>,
        query: Q,
    ) -> BoxFuture<'static, Result<Vec<Q::Answer>, BrokerError>> {
        self.ask_each(places, query).map(Result::from_iter).boxed()
    }

    /// As [`Self::ask_all`], without what [`is_missing`].
    pub fn ask_existing<Q: Query>(
        self: &Arc<Self>,
        places: impl IntoIterator<Item = (ShardId, Q::Key)>,
        query: Q,
    ) -> BoxFuture<'static, Result<Vec<Q::Answer>, BrokerError>> {
        self.ask_each(places, query).map(existing).boxed()
    }

    /// As [`Self::ask_each`], without those that fail. It is for warnings, and never for a count.
    pub fn ask_available<Q: Query>(
        self: &Arc<Self>,
        places: impl IntoIterator<Item = (ShardId, Q::Key)>,
        query: Q,
    ) -> BoxFuture<'static, Vec<Q::Answer>> {
        self.ask_each(places, query).map(|all| all.into_iter().flatten().collect()).boxed()
    }

    fn ask_shard<Q: Query>(
        self: &Arc<Self>,
        shard: ShardId,
        query: Q,
        keys: Vec<Q::Key>,
    ) -> BoxFuture<'static, Result<Answers<Q>, BrokerError>> {
        let core = Arc::clone(self);
        Box::pin(async move {
            if core.local(shard).is_none() {
                let rpc = Rpc::Query(shard, Q::NAME.to_owned(), encode(&(&query, &keys))?);
                if let Some(answers) = core.ask_replica::<Bytes>(shard, rpc).await? {
                    return Ok(decode(&answers)?);
                }
            }
            core.run_query(shard, query, keys).await
        })
    }

    async fn run_query<Q: Query>(
        self: &Arc<Self>,
        shard: ShardId,
        query: Q,
        keys: Vec<Q::Key>,
    ) -> Result<Answers<Q>, BrokerError> {
        let shard = self.store.shard(shard)?;
        let run = move |core: &Self| {
            Ok(keys.into_iter().map(|key| query.run(core, &shard, key)).collect())
        };
        if Q::BLOCKS { self.blocking(run).await } else { Ok(run(self)?) }
    }

    /// Runs a query that another node has sent.
    fn answer<Q: Query>(
        self: Arc<Self>,
        shard: ShardId,
        request: Bytes,
    ) -> BoxFuture<'static, Result<Bytes, BrokerError>> {
        Box::pin(async move {
            let (query, keys) = decode(&request)?;
            Ok(encode(&self.run_query::<Q>(shard, query, keys).await?)?)
        })
    }
}
