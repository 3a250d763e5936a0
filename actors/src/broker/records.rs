//! Reading records.

use std::{
    cmp::Reverse,
    collections::BTreeSet,
    ops::{ControlFlow, Range},
    sync::Arc,
    time::Duration,
};

use mq_model::{
    Command, Filter, Offset, PartitionCommand, PartitionKey, Reader, ShardId, StreamDef, Target,
    Timestamp, Visibility, limits,
};
use mq_store::{Page, ReadRequest, Shard, StoreError};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::Broker;
use crate::{
    Bounds, BrokerError, Watch,
    core::Core,
    memory::Reservation,
    query::{GetBounds, Locate, Query},
};

/// A place in a partition.
#[derive(Clone, Copy, Debug)]
pub enum Start {
    First,
    /// Before any open transaction, so that a reader gets its records if it commits.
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
    /// For a subscription: the only partitions to deliver from.
    pub partitions: Option<Arc<BTreeSet<u32>>>,
    /// Grows by twice what is read: once for the records, and once for the answer made from them.
    #[serde(skip)]
    pub memory: Reservation,
}

impl ReadOptions {
    /// For a worker of the broker's own.
    pub(crate) fn of_worker(max_records: usize, wait: Duration, memory: Reservation) -> Self {
        let (filter, include_hidden, reader, partitions) = Default::default();
        Self {
            max_records,
            max_bytes: mq_model::limits::MIB,
            wait,
            filter,
            include_hidden,
            reader,
            partitions,
            memory,
        }
    }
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
        let offsets = self.resolve_each(stream, Some(partition), start).await?;
        Ok(offsets[0].1)
    }

    pub async fn bounds(self, stream: &StreamDef, partition: u32) -> Result<Bounds, BrokerError> {
        self.broker.core().ask(stream.locate(partition)?, GetBounds).await
    }

    /// Finds the first record whose time is `time` or later, and gives its offset and time. A
    /// record's time is its producer's if it has one, and otherwise when it was stored.
    pub async fn find_by_record_time(
        self,
        stream: &StreamDef,
        partition: u32,
        time: Timestamp,
    ) -> Result<Option<(Offset, Timestamp)>, BrokerError> {
        self.broker.core().ask(stream.locate(partition)?, FindByRecordTime(time)).await
    }

    /// The first of the records that have the latest time, by their producers where those gave one.
    pub async fn find_latest(
        self,
        stream: &StreamDef,
        partition: u32,
    ) -> Result<Option<(Offset, Timestamp)>, BrokerError> {
        self.broker.core().ask(stream.locate(partition)?, FindLatest).await
    }

    /// Resolves `start` in one partition, or in all.
    pub(crate) async fn resolve_each(
        self,
        stream: &StreamDef,
        only: Option<u32>,
        start: Start,
    ) -> Result<Vec<(u32, Offset)>, BrokerError> {
        let (core, partitions) =
            (self.broker.core(), only.map_or(0..=stream.config.partitions - 1, |it| it..=it));
        let places =
            partitions.clone().map(|it| stream.locate(it)).collect::<Result<Vec<_>, _>>()?;
        if let Start::Time(time) = start {
            let places = places.into_iter().map(|(shard, key)| (shard, (key, Target::time(time))));
            let found = core.ask_all(places, Locate).await?;
            return Ok(partitions
                .zip(found)
                .map(|(partition, it)| (partition, it.first_offset))
                .collect());
        }
        let pick = |(partition, it): (u32, Bounds)| match start {
            Start::Offset(offset) => Ok(it.check_within(offset).map(|()| (partition, offset))?),
            Start::End => Ok((partition, it.stable_end)),
            _ => Ok((partition, it.first_offset)),
        };
        let bounds = core.ask_all(places, GetBounds).await?;
        partitions.zip(bounds).map(pick).collect()
    }

    pub fn watch(self, stream: &StreamDef) -> Watch {
        self.broker.core().watch(stream.id, stream)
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
            let (mut page, unnoted) = self.read_page(shard_id, request, &options.memory).await?;
            // Skipped records are noted before the page is sent, since they may be released before
            // the reader commits.
            for offsets in unnoted {
                let skip = PartitionCommand::Skip { reader, offsets };
                self.broker.core().propose(shard_id, Command::Partition(key, skip)).await?;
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

    async fn read_page(
        self,
        shard: ShardId,
        request: ReadRequest,
        memory: &Reservation,
    ) -> Result<(Page, Vec<Range<Offset>>), BrokerError> {
        let (core, key) = (self.broker.core(), request.key);
        let estimate = match core.local(shard) {
            // The page shares the bytes of the in-memory tail, so it can be read before memory is reserved.
            Some(own) if own.is_in_memory(key, request.from) => {
                let read = ReadPage.run(core, &own, request)?;
                if read.0.bytes > 0 {
                    memory.grow(2 * read.0.bytes as usize).await?;
                }
                return Ok(read);
            }
            // Whole batches are read, so a small page may take as much as a large one.
            Some(own) => own.applied().state.partition(key)?.bytes().min(limits::PAGE_BYTES),
            None => request.max_bytes.min(limits::PAGE_BYTES),
        };
        memory.grow(estimate as usize).await?;
        let read = core.ask((shard, request), ReadPage).await;
        memory.add(read.as_ref().map_or(0, |(page, _)| 2 * page.bytes as usize));
        memory.subtract(estimate as usize);
        read
    }
}

/// A page, and the held records in it that are not noted for its reader yet.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ReadPage;

impl Query for ReadPage {
    type Key = ReadRequest;
    type Answer = (Page, Vec<Range<Offset>>);
    const BLOCKS: bool = true;

    fn run(&self, _: &Core, shard: &Shard, request: Self::Key) -> Result<Self::Answer, StoreError> {
        let (page, mut unnoted) = (shard.read(&request)?, Vec::new());
        for offsets in page.held.iter().filter(|_| request.reader != Reader::Plain) {
            let is_noted =
                shard.applied().state.partition(request.key)?.has_skipped(request.reader, offsets);
            unnoted.extend((!is_noted).then(|| offsets.clone()));
        }
        Ok((page, unnoted))
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FindByRecordTime(Timestamp);

impl Query for FindByRecordTime {
    type Key = PartitionKey;
    type Answer = Option<(Offset, Timestamp)>;
    const BLOCKS: bool = true;

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        let (segments, time, mut found) =
            (shard.applied().state.partition(key)?.segments().clone(), self.0, None);
        for segment in segments.iter().filter(|it| it.latest_time >= time) {
            shard.visit(key, segment.base_offset..segment.end_offset, |seen| {
                let own = seen.record.producer_time.unwrap_or(seen.time);
                found = (own >= time && seen.visibility == Visibility::Visible)
                    .then_some((seen.offset, own));
                found.map_or(ControlFlow::Continue(()), |_| ControlFlow::Break(()))
            })?;
            if found.is_some() {
                break;
            }
        }
        Ok(found)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FindLatest;

impl Query for FindLatest {
    type Key = PartitionKey;
    type Answer = Option<(Offset, Timestamp)>;
    const BLOCKS: bool = true;

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        let mut segments = Vec::from(shard.applied().state.partition(key)?.segments().clone());
        segments.sort_by_key(|it| Reverse(it.latest_time));
        // A segment's latest record may be gone, so the next ones may have to be read too.
        let mut best = None;
        for segment in segments {
            if best >= Some((segment.latest_time, Reverse(segment.base_offset))) {
                break;
            }
            shard.visit(key, segment.base_offset..segment.end_offset, |seen| {
                let own = (seen.record.producer_time.unwrap_or(seen.time), Reverse(seen.offset));
                best = best.max((seen.visibility == Visibility::Visible).then_some(own));
                ControlFlow::Continue(())
            })?;
        }
        Ok(best.map(|(time, Reverse(offset))| (offset, time)))
    }
}

/// Whether a page has no records and no gap to report.
pub(crate) fn is_blank(page: &Page) -> bool {
    page.records.is_empty() && page.skipped_records == 0
}
