//! Reading records.

use std::{ops::ControlFlow, sync::Arc, time::Duration};

use mq_model::{
    Command, Filter, Offset, PartitionCommand, Reader, StreamDef, Target, Timestamp, Visibility,
    limits,
};
use mq_store::{Page, ReadRequest};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::Broker;
use crate::{BrokerError, Watch, memory::Reservation};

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
    /// Who reads. Quarantined records that a group skips are noted, and delivered to it once they
    /// are released.
    pub reader: Reader,
    /// Grows by twice what is read: once for the records, and once for the answer made from them.
    #[serde(skip)]
    pub memory: Reservation,
}

/// Finds offsets in partitions, and reads their records.
#[derive(Clone, Copy)]
pub struct Records<'a> {
    pub(crate) broker: &'a Broker,
}

impl Records<'_> {
    pub async fn resolve(
        self,
        stream: &StreamDef,
        partition: u32,
        start: Start,
    ) -> Result<Offset, BrokerError> {
        let (core, place) = (self.broker.core(), stream.locate(partition)?);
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
        self,
        stream: &StreamDef,
        partition: u32,
        look: impl FnOnce(&mq_model::Partition) -> T,
    ) -> Result<T, BrokerError> {
        self.broker.core().with_partition(stream.locate(partition)?, look)
    }

    /// Finds the first record whose time is `time` or later, and gives its offset and time. A
    /// record's time is its producer's if it has one, and otherwise when it was stored.
    pub async fn find_by_record_time(
        self,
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
                    found = (own >= time && seen.visibility == Visibility::Visible)
                        .then_some((seen.offset, own));
                    found.map_or(ControlFlow::Continue(()), |_| ControlFlow::Break(()))
                })?;
                Ok(found)
            };
            if let found @ Some(_) = self.broker.core().on_disk(shard, search).await? {
                return Ok(found);
            }
        }
        Ok(None)
    }

    /// Resolves `start` in one partition, or in all.
    pub(crate) async fn resolve_each(
        self,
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

    pub fn watch(self, stream: &StreamDef) -> Watch {
        self.broker.core().watchers.watch(stream.id)
    }

    /// Reads a page that holds a record if there is one, waiting for one if asked to.
    pub async fn read(
        self,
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

    pub(crate) async fn read_now(
        self,
        stream: &StreamDef,
        partition: u32,
        mut from: Offset,
        options: &ReadOptions,
    ) -> Result<Page, BrokerError> {
        let (shard_id, key) = stream.locate(partition)?;
        let shard = self.broker.core().store.shard(shard_id)?;
        let (mut skipped_records, mut damaged, mut held) = (0, Vec::new(), Vec::new());
        let mut was_overtaken = false;
        loop {
            let ReadOptions { max_records, max_bytes, include_hidden, reader, .. } = *options;
            let request = ReadRequest {
                key,
                from,
                max_records,
                max_bytes,
                filter: options.filter.clone(),
                include_hidden,
                reader,
            };
            let memory = &options.memory;
            let mut page = if shard.is_in_memory(key, from) {
                // The page shares the bytes of the in-memory tail, so it can be read before memory
                // is reserved.
                let page = shard.read(&request)?;
                if page.bytes > 0 {
                    memory.grow(2 * page.bytes as usize).await?;
                }
                page
            } else {
                // Whole batches are read, so a small page may take as much as a large one.
                let stored = self.broker.core().with_partition((shard_id, key), |it| it.bytes())?;
                let estimate = stored.min(limits::PAGE_BYTES) as usize;
                memory.grow(estimate).await?;
                let page =
                    self.broker.core().on_disk(shard_id, move |shard| shard.read(&request)).await;
                memory.add(page.as_ref().map_or(0, |it| 2 * it.bytes as usize));
                memory.subtract(estimate);
                page?
            };
            // Skipped records are noted before the page is sent, since they may be released before
            // the reader commits.
            for offsets in page.held.iter().filter(|_| reader != Reader::Plain).cloned() {
                if !self
                    .broker
                    .core()
                    .with_partition((shard_id, key), |it| it.has_skipped(reader, &offsets))?
                {
                    let skip = PartitionCommand::Skip { reader, offsets };
                    self.broker.core().propose(shard_id, Command::Partition(key, skip)).await?;
                }
            }
            was_overtaken |= page.was_overtaken;
            skipped_records += page.skipped_records;
            damaged.append(&mut page.damaged);
            held.append(&mut page.held);
            if !page.records.is_empty() || page.next_offset >= page.end_offset {
                return Ok(Page { skipped_records, was_overtaken, damaged, held, ..page });
            }
            from = page.next_offset;
        }
    }
}

/// Whether a page has no records and no gap to report.
pub(crate) fn is_blank(page: &Page) -> bool {
    page.records.is_empty() && page.skipped_records == 0
}
