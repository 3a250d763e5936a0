//! Creating, changing, describing and deleting streams.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use mq_model::{
    Author, CatalogCommand, IdSeed, Offset, PartitionKey, Refusal, Reply, ShardId, StreamDef,
    StreamName, StreamPatch, Timestamp,
};
use mq_store::{Shard, StoreError};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};

use super::{Broker, rpc::Rpc};
use crate::{
    BrokerError,
    catalog::CatalogMessage,
    core::Core,
    query::{GetBounds, Query, existing},
};

/// The longest wait for new partitions. A shard that takes longer is failing, and must not block
/// the partitions of other shards.
const PARTITIONS_WAIT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PartitionInfo {
    pub partition: u32,
    pub first_offset: Offset,
    pub end_offset: Offset,
    pub records: u64,
    pub bytes: u64,
    /// The part of `bytes` that is in the archive.
    pub archived_bytes: u64,
    /// Records that an operator or a detour has set aside.
    pub quarantined: u64,
    /// How many of the newest records a detour has set aside, with none between them.
    pub(crate) quarantined_in_a_row: u64,
    pub(crate) stored_at: Option<Timestamp>,
}

impl PartitionInfo {
    /// The share of the stream's `max_bytes` that the fullest of `partitions` has.
    pub fn fullness(stream: &StreamDef, partitions: &[Self]) -> f64 {
        partitions.iter().map(|it| it.bytes).max().unwrap_or(0) as f64
            / stream.config.max_bytes as f64
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct DescribePartition;

impl Query for DescribePartition {
    type Key = PartitionKey;
    type Answer = PartitionInfo;

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        let applied = shard.applied();
        let it = applied.state.partition(key)?;
        let archived = it.segments().iter().filter(|it| it.is_archived()).map(|it| it.bytes);
        let held = it.holds().open().map(|(offsets, _)| offsets.end.since(offsets.start));
        Ok(PartitionInfo {
            partition: key.partition,
            first_offset: it.first_offset(),
            end_offset: it.end_offset(),
            records: it.records(),
            bytes: it.bytes(),
            archived_bytes: archived.sum::<u64>().min(it.bytes()),
            quarantined: held.sum::<u64>() + it.count_set_aside(it.first_offset()),
            quarantined_in_a_row: it.count_set_aside(it.visible_end()),
            stored_at: it.segments().back().map(|it| it.last_time),
        })
    }
}

impl Broker {
    pub fn stream(&self, name: &StreamName) -> Result<Arc<StreamDef>, Refusal> {
        self.0.core.with_catalog(|catalog| catalog.stream(name).cloned())
    }

    /// The stream's current definition. Fails if it was deleted, even if another now has its name.
    pub fn refreshed(&self, stream: &StreamDef) -> Result<Arc<StreamDef>, Refusal> {
        self.0.core.stream(stream.id)
    }

    /// Waits until the shards have created the stream's newest partitions. The catalog lists them a
    /// moment earlier, and until then they look deleted.
    pub async fn await_partitions(&self, stream: &StreamDef) {
        let count = stream.config.partitions;
        if count > 1 && self.0.created.lock().get(&stream.id).is_none_or(|known| *known < count) {
            Box::pin(self.await_new_partitions(stream)).await;
        }
    }

    async fn await_new_partitions(&self, stream: &StreamDef) {
        // Each shard creates its own in order, so checking the last one in each is enough.
        let (newest, deadline) =
            (BTreeMap::from_iter(stream.partitions()), Instant::now() + PARTITIONS_WAIT);
        let is_missing = |it: &Result<_, _>| it.as_ref().is_err_and(crate::query::is_missing);
        while self.refreshed(stream).is_ok() && Instant::now() < deadline {
            let asked = timeout_at(deadline, self.0.core.ask_each(newest.clone(), GetBounds));
            let Ok(answers) = asked.await else { return };
            if !answers.iter().any(is_missing) {
                // A shard that can't be asked now may not have its partitions yet.
                if answers.iter().any(Result::is_err) {
                    return;
                }
                let mut created = self.0.created.lock();
                let known = created.entry(stream.id).or_default();
                return *known = stream.config.partitions.max(*known);
            }
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }

    pub(crate) async fn change(
        &self,
        command: CatalogCommand,
        by: Author,
    ) -> Result<(Reply, Option<Arc<StreamDef>>), BrokerError> {
        if let Some(changed) = self
            .delegate(ShardId::CATALOG, &[], || Rpc::Change(Box::new(command.clone()), by.clone()))
            .await?
        {
            return Ok(changed);
        }
        self.0.catalog.ask(0, |answer| CatalogMessage::Change(Box::new(command), by, answer)).await
    }

    pub(crate) fn data_shards(&self) -> u32 {
        self.0.core.data_shards().count() as u32
    }
}

/// Creates, changes, measures and deletes streams.
#[derive(Clone, Copy)]
pub struct Streams<'a> {
    pub(crate) broker: &'a Broker,
}

impl Streams<'_> {
    pub async fn partitions(self, stream: &StreamDef) -> Result<Vec<PartitionInfo>, BrokerError> {
        self.broker.core().ask_existing(stream.partitions(), DescribePartition).await
    }

    /// As [`Self::partitions`] for each stream, with one request to each shard.
    pub async fn partitions_of_each(
        self,
        streams: &[Arc<StreamDef>],
    ) -> Vec<Result<Vec<PartitionInfo>, BrokerError>> {
        let places = Vec::from_iter(streams.iter().flat_map(|it| it.partitions()));
        let mut all = self.broker.core().ask_each(places, DescribePartition).await.into_iter();
        let next = |it: &Arc<StreamDef>| existing(all.by_ref().take(it.shards.len()).collect());
        streams.iter().map(next).collect()
    }

    /// Creates a stream, or confirms that it exists as given. Says whether it was created.
    pub async fn put(
        self,
        name: StreamName,
        patch: StreamPatch,
        by: Author,
    ) -> Result<(bool, Arc<StreamDef>), BrokerError> {
        let (id_seed, data_shards) = (IdSeed(fastrand::u64(..)), self.broker.data_shards());
        let (reply, stream) = self
            .broker
            .change(
                CatalogCommand::PutStream {
                    name,
                    patch,
                    id_seed,
                    data_shards,
                    replica: None,
                    shard_order: Vec::new(),
                },
                by,
            )
            .await?;
        Ok((reply == Reply::Created, stream.ok_or(Refusal::StreamDeleted)?))
    }

    pub async fn patch(
        self,
        name: StreamName,
        patch: StreamPatch,
        by: Author,
    ) -> Result<Arc<StreamDef>, BrokerError> {
        let (_, stream) = self
            .broker
            .change(
                CatalogCommand::PatchStream {
                    name,
                    patch,
                    data_shards: self.broker.data_shards(),
                    keyed_ends: Vec::new(),
                    shard_order: Vec::new(),
                },
                by,
            )
            .await?;
        Ok(stream.ok_or(Refusal::StreamDeleted)?)
    }

    pub async fn delete(self, name: StreamName, by: Author) -> Result<(), BrokerError> {
        self.broker.change(CatalogCommand::DeleteStream { name }, by).await?;
        self.broker.balance().await;
        Ok(())
    }

    /// Waits until the stream's throttle has room, or until `deadline`.
    pub async fn await_throttle(self, stream: &StreamDef, deadline: Instant) {
        while !stream.control.is_paused
            && self.broker.core().throttles.room(stream.id.0, stream.control) == 0
            && Instant::now() < deadline
        {
            tokio::time::sleep(crate::throttle::THROTTLE_NAP).await;
        }
    }
}
