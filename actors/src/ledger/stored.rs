//! Measuring what each tenant has stored.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::future::join_all;
use mq_model::{Action, Name, Partition, PrincipalDef, ShardId, StreamName};
use mq_store::{Shard, StoreError};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::{core::Core, query::Query};

/// A shard that takes longer counts with its last measurement.
const DEADLINE: Duration = Duration::from_millis(500);

/// The bytes of each stream, with its dead letters and journals, by tenant and name.
type Bytes = HashMap<Name, HashMap<Name, u64>>;

#[derive(Clone, Debug, Default)]
pub(crate) struct Stored(HashMap<ShardId, Arc<Bytes>>);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct StoredBytes;

impl Query for StoredBytes {
    type Key = ();
    type Answer = Bytes;

    fn run(&self, _: &Core, shard: &Shard, (): Self::Key) -> Result<Self::Answer, StoreError> {
        let mut bytes = Bytes::new();
        // A tenant can't shorten a history, so that must not use up its quota.
        let is_counted = |it: &&Partition| it.bytes() > 0 && !it.key().is_history();
        for partition in shard.applied().state.partitions().filter(is_counted) {
            let StreamName { tenant, name } = partition.spec().stream.clone();
            *bytes.entry(tenant).or_default().entry(name).or_default() += partition.bytes();
        }
        Ok(bytes)
    }
}

impl Stored {
    pub async fn measure(core: &Arc<Core>) -> Self {
        let measure = async |(shard, ())| {
            Some((
                shard,
                Arc::new(timeout(DEADLINE, core.ask((shard, ()), StoredBytes)).await.ok()?.ok()?),
            ))
        };
        let measured = join_all(core.data_shards().map(measure)).await;
        let mut known = core.ledger.stored.lock();
        known.0.extend(measured.into_iter().flatten());
        known.clone()
    }

    /// The bytes of a tenant, or of the streams in it that `principal` may publish to.
    pub(super) fn of(&self, tenant: &Name, principal: Option<&PrincipalDef>) -> u64 {
        let is_counted =
            |name: &Name| principal.is_none_or(|it| it.may(&[Action::Publish], name.as_str()));
        let streams = self.0.values().filter_map(|it| it.get(tenant)).flatten();
        streams.filter(|(name, _)| is_counted(name)).map(|(_, bytes)| bytes).sum()
    }
}
