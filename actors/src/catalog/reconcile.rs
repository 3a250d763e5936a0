//! Brings the data shards in line with the catalog. A replica of each finds the difference, and the
//! catalog's actor proposes it, so that no other change comes in between.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use futures_util::future::join_all;
use mq_model::{
    Command, FlowId, Format, LogIndex, PartitionKey, Reply, ShardId, reconcile, reconcile_flow,
};
use mq_store::{Shard, StoreError};
use serde::{Deserialize, Serialize};

use crate::{BrokerError, core::Core, query::Query};

/// A shard ignores commands once a new leader of the catalog has sent it later ones.
const TRIES: usize = 3;

/// The partitions of a shard to compare, or `None` for all that the catalog or the shard has.
type Scope = Option<BTreeSet<PartitionKey>>;

/// The commands that are due, each with the catalog's index that it follows from.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Differences {
    /// Only this flow, where all else agrees already.
    flow: Option<FlowId>,
}

impl Query for Differences {
    type Key = Scope;
    type Answer = Vec<(LogIndex, Command)>;
    const BLOCKS: bool = true;

    fn run(
        &self,
        core: &Core,
        shard: &Shard,
        scope: Self::Key,
    ) -> Result<Self::Answer, StoreError> {
        let keys = scope.unwrap_or_else(|| {
            let mut keys = core.with_catalog(|catalog| {
                let all = catalog.all_streams().flat_map(|def| def.partitions());
                BTreeSet::from_iter(all.filter(|(of, _)| *of == shard.id()).map(|(_, key)| key))
            });
            keys.extend(shard.applied().state.partitions().map(|it| it.key()));
            keys
        });
        tracing::debug!(partitions = keys.len(), "comparing partitions with the catalog");
        let (index, is_old) =
            (core.store.catalog().applied().index, shard.applied().state.format() < Format::V2);
        let mut due = Vec::from_iter(is_old.then_some((index, Command::Upgrade)));
        for key in keys {
            let (definitions, own) = (core.store.catalog().applied(), shard.applied());
            let catalog = definitions.state.catalog();
            let commands = match self.flow {
                Some(id) => Vec::from_iter(
                    catalog.flow_by_id(id).and_then(|def| reconcile_flow(def, &own.state, key)),
                ),
                None => reconcile(catalog, &own.state, key),
            };
            due.extend(commands.into_iter().map(|it| (definitions.index, it)));
        }
        Ok(due)
    }
}

pub(super) async fn all(core: &Arc<Core>) -> Result<(), BrokerError> {
    let shards = core.data_shards().map(|(id, ())| in_shard(core, (id, None), None));
    join_all(shards).await.into_iter().collect()
}

pub(super) async fn partitions(
    core: &Arc<Core>,
    places: Vec<(ShardId, PartitionKey)>,
    flow: Option<FlowId>,
) -> Result<(), BrokerError> {
    let mut by_shard = BTreeMap::<_, BTreeSet<_>>::new();
    places.into_iter().for_each(|(shard, key)| _ = by_shard.entry(shard).or_default().insert(key));
    let shards = by_shard.into_iter().map(|(id, keys)| in_shard(core, (id, Some(keys)), flow));
    join_all(shards).await.into_iter().collect()
}

async fn in_shard(
    core: &Arc<Core>,
    (id, scope): (ShardId, Scope),
    flow: Option<FlowId>,
) -> Result<(), BrokerError> {
    for _ in 0..TRIES {
        core.catch_up(id).await?;
        let due = core.ask((id, scope.clone()), Differences { flow }).await?;
        // The shard would ignore this node's next commands if they followed from an older catalog.
        if let Some((cluster, (index, _))) = core.cluster.as_ref().zip(due.last()) {
            cluster.reach(ShardId::CATALOG, *index).await?;
        }
        let proposed = due.into_iter().map(|(index, it)| core.propose_as_of(id, index, it));
        let replies = Result::<Vec<_>, _>::from_iter(join_all(proposed).await)?;
        if !replies.contains(&Reply::Outdated) {
            return Ok(());
        }
        core.catch_up(ShardId::CATALOG).await?;
    }
    Err(StoreError::Cluster("the catalog has a new leader, which will finish it".into()).into())
}
