//! Publishing and reading records.

use std::{ops::ControlFlow, sync::Arc, time::Duration};

use mq_model::{
    Appended, Durability, Filter, Offset, PartitionBatch, PartitionKey, Reply, StreamDef, Target,
    Timestamp,
};
use mq_store::{Page, ReadRequest};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::Broker;
use crate::{
    BrokerError, Watch,
    partition::{PartitionActor, Publish},
    supervision::Mailbox,
};

/// What a message id or an expected offset is taken to weigh in a mailbox.
const CONDITION_BYTES: usize = 64;

/// A place in a partition.
#[derive(Clone, Copy, Debug)]
pub enum Start {
    First,
    End,
    Offset(Offset),
    /// The first record that was stored at or after this time.
    Time(Timestamp),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReadOptions {
    pub max_records: usize,
    pub max_bytes: u64,
    /// How long to wait if there is no record.
    pub wait: Duration,
    pub filter: Option<Arc<Filter>>,
    pub include_hidden: bool,
}

impl Broker {
    /// Hands a batch that has passed [`Self::screen`] to its partition at once,
    /// and gives the outcome when it has been committed.
    pub fn publish(
        &self,
        stream: &StreamDef,
        PartitionBatch { partition, append }: PartitionBatch,
        durability: Durability,
    ) -> impl Future<Output = Result<Appended, BrokerError>> + use<> {
        let bytes = append.body.bytes.len()
            + CONDITION_BYTES * (append.message_ids.len() + append.expected_offsets.len());
        let outcome = stream.locate(partition).map(|(shard, key)| {
            self.partition_mailbox(stream, key).ask(bytes, move |answer| Publish {
                shard,
                key,
                append,
                durability,
                answer,
            })
        });
        async move {
            match outcome?.await? {
                Reply::Appended(appended) => Ok(appended),
                _ => Err(BrokerError::unanswered()),
            }
        }
    }

    pub(super) fn partition_mailbox(
        &self,
        stream: &StreamDef,
        key: PartitionKey,
    ) -> Arc<Mailbox<PartitionActor>> {
        self.0.partitions.get(key, || format!("stream:{}/{}", stream.name, key.partition))
    }

    pub async fn resolve(
        &self,
        stream: &StreamDef,
        partition: u32,
        start: Start,
    ) -> Result<Offset, BrokerError> {
        let (core, place) = (&self.0.core, stream.locate(partition)?);
        match start {
            Start::First => core.with_partition(place, |partition| partition.first_offset()),
            Start::End => core.with_partition(place, |partition| partition.end_offset()),
            Start::Offset(offset) => Ok(core
                .with_partition(place, |partition| partition.check_within(offset))?
                .map(|()| offset)?),
            Start::Time(time) => Ok(core
                .on_disk(place.0, move |shard| shard.locate(place.1, Target::time(time)))
                .await?
                .first_offset),
        }
    }

    pub fn with_partition<T>(
        &self,
        stream: &StreamDef,
        partition: u32,
        look: impl FnOnce(&mq_model::Partition) -> T,
    ) -> Result<T, BrokerError> {
        self.0.core.with_partition(stream.locate(partition)?, look)
    }

    /// The first record whose time is `time` or later, and its time. That is its producer's, if it gave one.
    pub async fn find_by_record_time(
        &self,
        stream: &StreamDef,
        partition: u32,
        time: Timestamp,
    ) -> Result<Option<(Offset, Timestamp)>, BrokerError> {
        let (shard, key) = stream.locate(partition)?;
        let candidates: Vec<_> = self.with_partition(stream, partition, |it| {
            it.segments()
                .iter()
                .filter(|it| it.latest_time >= time)
                .map(|it| it.base_offset..it.end_offset)
                .collect()
        })?;
        for range in candidates {
            let search = move |shard: &mq_store::Shard| {
                let mut found = None;
                shard.visit(key, range, |seen| {
                    let own = seen.record.producer_time.unwrap_or(seen.time);
                    found = (own >= time && seen.record.is_visible(false) && !seen.is_held)
                        .then_some((seen.offset, own));
                    found.map_or(ControlFlow::Continue(()), |_| ControlFlow::Break(()))
                })?;
                Ok(found)
            };
            if let found @ Some(_) = self.0.core.on_disk(shard, search).await? {
                return Ok(found);
            }
        }
        Ok(None)
    }

    /// Waits until the stream's throttle has room, or until `deadline`.
    pub async fn await_throttle(&self, stream: &StreamDef, deadline: Instant) {
        while !stream.control.is_paused
            && self.0.core.throttles.room(stream.id.0, stream.control) == 0
            && Instant::now() < deadline
        {
            tokio::time::sleep(crate::throttle::THROTTLE_NAP).await;
        }
    }

    /// Resolves `start` in one partition, or in all.
    pub async fn resolve_each(
        &self,
        stream: &StreamDef,
        only: Option<u32>,
        start: Start,
    ) -> Result<Vec<(u32, Offset)>, BrokerError> {
        let mut offsets = Vec::new();
        for partition in only.map_or(0..=stream.config.partitions - 1, |only| only..=only) {
            offsets.push((partition, self.resolve(stream, partition, start).await?));
        }
        Ok(offsets)
    }

    pub fn watch(&self, stream: &StreamDef) -> Watch {
        self.0.core.watchers.watch(stream.id)
    }

    /// Reads a page that holds a record if there is one, waiting for one if asked to.
    pub async fn read(
        &self,
        stream: &StreamDef,
        partition: u32,
        from: Offset,
        options: &ReadOptions,
    ) -> Result<Page, BrokerError> {
        let deadline = Instant::now() + options.wait;
        let mut watch = (!options.wait.is_zero()).then(|| self.watch(stream));
        let mut page = self.read_now(stream, partition, from, options).await?;
        while let Some(watch) =
            watch.as_mut().filter(|watch| is_blank(&page) && watch.may_wait_until(deadline))
        {
            watch.changed(deadline).await;
            page = self.read_now(stream, partition, page.next_offset, options).await?;
        }
        Ok(page)
    }

    pub(super) async fn read_now(
        &self,
        stream: &StreamDef,
        partition: u32,
        mut from: Offset,
        options: &ReadOptions,
    ) -> Result<Page, BrokerError> {
        let (shard_id, key) = stream.locate(partition)?;
        let shard = self.0.core.store.shard(shard_id)?;
        let (mut skipped_records, mut damaged, mut held) = (0, Vec::new(), Vec::new());
        loop {
            let ReadOptions { max_records, max_bytes, include_hidden, .. } = *options;
            let request = ReadRequest {
                key,
                from,
                max_records,
                max_bytes,
                filter: options.filter.clone(),
                include_hidden,
            };
            let mut page = if shard.is_in_memory(key, from) {
                shard.read(&request)?
            } else {
                self.0.core.on_disk(shard_id, move |shard| shard.read(&request)).await?
            };
            skipped_records += page.skipped_records;
            damaged.append(&mut page.damaged);
            held.append(&mut page.held);
            if !page.records.is_empty() || page.next_offset >= page.end_offset {
                return Ok(Page { skipped_records, damaged, held, ..page });
            }
            from = page.next_offset;
        }
    }
}

/// Whether a page has nothing to tell: no record, and no gap.
pub(super) fn is_blank(page: &Page) -> bool {
    page.records.is_empty() && page.skipped_records == 0
}
