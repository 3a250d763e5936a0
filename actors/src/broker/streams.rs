//! Creating, changing, describing and deleting streams.

use std::{sync::Arc, time::Duration};

use mq_model::{
    Author, CatalogCommand, IdSeed, Offset, Refusal, Reply, ShardId, StreamDef, StreamName,
    StreamPatch,
};
use tokio::time::Instant;

use super::{Broker, rpc::Rpc};
use crate::{BrokerError, catalog::CatalogMessage};

/// Past this a shard must be in trouble, and the partitions of the others should not suffer for it.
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

    /// The stream as it is now, unless it has been deleted; one made again under its name is another.
    pub fn refreshed(&self, stream: &StreamDef) -> Result<Arc<StreamDef>, Refusal> {
        self.0
            .core
            .with_catalog(|catalog| catalog.stream_by_id(stream.id).cloned())
            .ok_or(Refusal::StreamDeleted)
    }

    /// The catalog names added partitions a moment before their shards have them, and until then they look deleted.
    pub async fn await_partitions(&self, stream: &StreamDef) {
        // Partitions go round the shards, and each shard makes its own in order.
        let count = stream.config.partitions;
        let newest = count.saturating_sub(self.data_shards()).max(1)..count;
        let is_there = |partition| self.with_partition(stream, partition, |_| ()).is_ok();
        let mut deadline = None;
        while !newest.clone().all(is_there)
            && self.refreshed(stream).is_ok()
            && Instant::now() < *deadline.get_or_insert(Instant::now() + PARTITIONS_WAIT)
        {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }

    pub fn partitions(&self, stream: &StreamDef) -> Vec<PartitionInfo> {
        let describe = |place| {
            self.0.core.with_partition(place, |partition| PartitionInfo {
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
    pub async fn put_stream(
        &self,
        name: StreamName,
        patch: StreamPatch,
        by: Author,
    ) -> Result<(bool, Arc<StreamDef>), BrokerError> {
        let (id_seed, data_shards) = (IdSeed(fastrand::u64(..)), self.data_shards());
        let (reply, stream) = self
            .change(
                CatalogCommand::PutStream { name, patch, id_seed, data_shards, replica: None },
                by,
            )
            .await?;
        Ok((reply == Reply::Created, stream.ok_or(Refusal::StreamDeleted)?))
    }

    pub async fn patch_stream(
        &self,
        name: StreamName,
        patch: StreamPatch,
        by: Author,
    ) -> Result<Arc<StreamDef>, BrokerError> {
        let (_, stream) = self
            .change(
                CatalogCommand::PatchStream {
                    name,
                    patch,
                    data_shards: self.data_shards(),
                    keyed_ends: Vec::new(),
                },
                by,
            )
            .await?;
        Ok(stream.ok_or(Refusal::StreamDeleted)?)
    }

    pub async fn delete_stream(&self, name: StreamName, by: Author) -> Result<(), BrokerError> {
        self.change(CatalogCommand::DeleteStream { name }, by).await?;
        self.balance().await;
        Ok(())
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
