//! Creating, changing, describing and deleting streams.

use std::{sync::Arc, time::Duration};

use mq_model::{
    Author, CatalogCommand, IdSeed, Offset, Refusal, Reply, ShardId, StreamDef, StreamName,
    StreamPatch,
};
use tokio::time::Instant;

use super::{Broker, rpc::Rpc};
use crate::{BrokerError, catalog::CatalogMessage};

/// The longest wait for new partitions. A shard that takes longer is failing, and must not block
/// the partitions of other shards.
const PARTITIONS_WAIT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug)]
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
}

impl Broker {
    pub fn stream(&self, name: &StreamName) -> Result<Arc<StreamDef>, Refusal> {
        self.0.core.with_catalog(|catalog| catalog.stream(name).cloned())
    }

    /// The stream's current definition. Fails if it was deleted, even if another now has its name.
    pub fn refreshed(&self, stream: &StreamDef) -> Result<Arc<StreamDef>, Refusal> {
        self.0
            .core
            .with_catalog(|catalog| catalog.stream_by_id(stream.id).cloned())
            .ok_or(Refusal::StreamDeleted)
    }

    /// Waits until the shards have created the stream's newest partitions. The catalog lists them a
    /// moment earlier, and until then they look deleted.
    pub async fn await_partitions(&self, stream: &StreamDef) {
        // Partitions are placed round-robin and each shard creates its own in order, so checking
        // the last one in each shard is enough.
        let count = stream.config.partitions;
        let newest = count.saturating_sub(self.data_shards()).max(1)..count;
        let is_there = |partition| self.records().with_partition(stream, partition, |_| ()).is_ok();
        let mut deadline = None;
        while !newest.clone().all(is_there)
            && self.refreshed(stream).is_ok()
            && Instant::now() < *deadline.get_or_insert(Instant::now() + PARTITIONS_WAIT)
        {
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
        self.0.core.store.data_shards().len() as u32
    }
}

/// Creates, changes, measures and deletes streams.
#[derive(Clone, Copy)]
pub struct Streams<'a> {
    pub(crate) broker: &'a Broker,
}

impl Streams<'_> {
    pub fn partitions(self, stream: &StreamDef) -> Vec<PartitionInfo> {
        let describe = |place| {
            self.broker.core().with_partition(place, |partition| PartitionInfo {
                partition: partition.key().partition,
                first_offset: partition.first_offset(),
                end_offset: partition.end_offset(),
                records: partition.records(),
                bytes: partition.bytes(),
                archived_bytes: partition
                    .segments()
                    .iter()
                    .filter(|it| it.is_archived())
                    .map(|it| it.bytes)
                    .sum::<u64>()
                    .min(partition.bytes()),
                quarantined: partition
                    .holds()
                    .open()
                    .map(|(offsets, _)| offsets.end.since(offsets.start))
                    .sum::<u64>()
                    + partition.quarantined_from(Offset(0)).count() as u64,
            })
        };
        // A partition is missing only while its stream is being created or deleted.
        stream.partitions().filter_map(|place| describe(place).ok()).collect()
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
                CatalogCommand::PutStream { name, patch, id_seed, data_shards, replica: None },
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
