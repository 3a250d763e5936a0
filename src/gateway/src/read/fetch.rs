//! One long poll over many partitions, of any number of streams. A caller that is over its read
//! quota is slowed rather than refused.

use std::{
    collections::{HashMap, hash_map::Entry},
    time::Duration,
};

use futures_util::{FutureExt, future::select_all};
use mq_actors::{
    FetchControl, Page, ReadOptions, StoredRecord, THROTTLE_NAP,
    memory::{Direction, Reservation, SMALL_BYTES},
};
use mq_api::ErrorCode;
use mq_model::{Offset, Quota, Reader, limits};
use tokio::time::Instant;

use crate::{Caller, Error, OpenStream};

const RATES: [Quota; 1] = [Quota::ReadBytes];
/// Records read at a time. This bounds the memory that a page of tiny records takes.
const PAGE_RECORDS: usize = 4096;

/// Writes one partition's records in a protocol's format. A fetch's limits count these bytes.
pub trait Encoder {
    /// How many bytes it has written.
    fn written(&self) -> usize;

    /// Makes room for a page's records.
    fn prepare(&mut self, page: &Page);

    /// Adds a record, unless the total would then be over `limit` bytes.
    fn add(&mut self, record: &StoredRecord, limit: usize) -> bool;

    /// Tells the consumer that there is no record for it up to and including `last`.
    fn skip_through(&mut self, last: Offset);
}

/// One partition of a fetch, and the records that have been read from it.
pub struct PartitionFetch<E> {
    pub open: OpenStream,
    pub partition: u32,
    pub from: Offset,
    pub records: E,
    /// The partition's start and end as a consumer sees them, when it was last read.
    pub visible: (Offset, Offset),
    /// That end, or where the first open transaction begins.
    pub stable_end: Offset,
    next: Offset,
    /// The consumer's position once it has taken `records`.
    reached: Offset,
    limit: usize,
    is_full: bool,
}

/// A fetch as a whole. It holds the memory of its records until it is dropped.
pub struct Fetch {
    caller: Caller,
    reader: Reader,
    deadline: Instant,
    /// How long until the caller is within its read quota again, if it is over.
    debt: Result<Option<Duration>, Error>,
    bytes: usize,
    limit: usize,
    memory: Reservation,
}

impl<E: Encoder> PartitionFetch<E> {
    pub fn new(
        open: OpenStream,
        partition: u32,
        (from, max_bytes): (Offset, usize),
        records: E,
    ) -> Self {
        let (next, reached) = (from, from);
        Self {
            open,
            partition,
            from,
            records,
            visible: (Offset(0), from),
            stable_end: from,
            next,
            reached,
            limit: max_bytes,
            is_full: false,
        }
    }

    /// Reads what the partition has now, as far as the limits allow.
    async fn fill(&mut self, control: &FetchControl, fetch: &mut Fetch) -> Result<(), Error> {
        let (broker, OpenStream { caller, stream }) = (self.open.broker(), &self.open);
        let bounds = broker.records().bounds(stream, self.partition).await?;
        bounds.check_within(self.next)?;
        let (first, visible_end) = bounds.visible_to(fetch.reader);
        (self.visible, self.stable_end) = (bounds.visible, bounds.visible_to(Reader::Kafka).1);
        let removed =
            || Error::new(ErrorCode::OffsetOutOfRange, "retention has removed that offset");
        if self.next < first && self.records.written() == 0 {
            return Err(removed());
        }
        while self.next < visible_end && !self.is_full {
            let max_records @ 1.. = control.room(broker, self.partition).min(PAGE_RECORDS) else {
                break;
            };
            let before = self.records.written();
            let limit = self.limit.min(before + fetch.limit.saturating_sub(fetch.bytes));
            if limit <= before && fetch.bytes > 0 {
                self.is_full = true;
                break;
            }
            let options = ReadOptions {
                max_records,
                max_bytes: limit.saturating_sub(before) as u64,
                wait: Duration::ZERO,
                filter: None,
                include_hidden: false,
                reader: fetch.reader,
                partitions: None,
                memory: fetch.memory.clone(),
            };
            let page = broker.records().read(stream, self.partition, self.next, &options).await?;
            if page.was_overtaken {
                self.is_full = true;
                return if before == 0 { Err(removed()) } else { Ok(()) };
            }
            self.records.prepare(&page);
            // An answer's first record is sent whatever its size, so that a consumer always makes progress.
            let limit_of = |index| if fetch.bytes == 0 && index == 0 { usize::MAX } else { limit };
            let records = page.records.iter().enumerate();
            let taken =
                records.take_while(|(index, it)| self.records.add(it, limit_of(*index))).count();
            caller.has_read(page.records[..taken].iter());
            (self.next, self.is_full) = page
                .records
                .get(taken)
                .map_or((page.next_offset, false), |left| (left.offset, true));
            control.charge(broker, self.partition, taken);
            self.reached =
                page.records[..taken].last().map_or(self.reached, |it| it.offset.plus(1));
            // Records may have come since the bounds were read.
            self.visible.1 = self.visible.1.max(self.reached);
            if fetch.reader == Reader::Kafka {
                self.stable_end = self.stable_end.max(self.reached);
            }
            if self.next >= visible_end && self.reached < visible_end {
                self.records.skip_through(Offset(visible_end.0 - 1));
                self.reached = visible_end;
            }
            fetch.bytes += self.records.written() - before;
            fetch.memory.resize(2 * fetch.bytes);
        }
        Ok(())
    }
}

impl Fetch {
    /// The wait and the size are cut to the broker's limits and the caller's quota.
    pub fn new(caller: &Caller, reader: Reader, max_wait: Duration, max_bytes: u64) -> Self {
        let debt = caller.debt(&RATES).map_err(|refusal| caller.refused(refusal));
        let limit = max_bytes.min(limits::PAGE_BYTES).min(caller.read_rate().unwrap_or(u64::MAX));
        Self {
            caller: caller.clone(),
            reader,
            deadline: Instant::now() + max_wait.min(Duration::from_millis(limits::WAIT_MS)),
            debt: debt.map(|debt| debt.map(|(time, _)| time)),
            bytes: 0,
            limit: limit as usize,
            memory: caller.connection.reserve(Direction::Out),
        }
    }

    /// Fails if the caller's quota allows no reading at all.
    pub fn check_quota(&self) -> Result<(), Error> {
        self.debt.clone().map(drop)
    }

    /// How long the client should wait before its next fetch.
    pub fn throttle(&self) -> Duration {
        self.caller.throttle(&RATES)
    }

    /// Reads until there are `min_bytes`, a partition has failed, or the time is up.
    ///
    /// `streams` must include those of `parts`. `client` gives the id and the host by which the
    /// caller's groups are found, for their pauses and throttles.
    pub async fn run<E: Encoder, F: From<Error>>(
        &mut self,
        streams: &[OpenStream],
        parts: &mut [Result<PartitionFetch<E>, F>],
        min_bytes: usize,
        client: impl Fn() -> (String, String),
    ) {
        let (caller, deadline) = (self.caller.clone(), self.deadline);
        // The client has not waited as it was told to. It is made to wait here, and gets nothing.
        if let Ok(Some(debt)) = self.debt {
            let pause = tokio::time::sleep_until(deadline.min(Instant::now() + debt));
            caller.connection.stopping.run_until_cancelled(pause).await;
            return;
        }
        let broker = caller.broker();
        let mut watches =
            Vec::from_iter(streams.iter().map(|it| broker.records().watch(&it.stream)));
        loop {
            let mut controls = HashMap::new();
            for OpenStream { stream, .. } in streams {
                if let Entry::Vacant(unknown) = controls.entry(stream.id) {
                    unknown.insert(broker.kafka_groups().fetch_control(stream, &client).await);
                }
            }
            for part in parts.iter_mut() {
                let Ok(unfailed) = part else { continue };
                let outcome = match &controls[&unfailed.open.stream.id] {
                    Ok(control) => unfailed.fill(control, self).await,
                    Err(error) => Err(error.clone().into()),
                };
                if let Err(error) = outcome {
                    *part = Err(error.into());
                }
            }
            let is_over =
                Instant::now() >= deadline || watches.first().is_none_or(|it| it.is_stopping());
            // A fetch does not wait for more while it holds memory that others need.
            let holds_much = self.bytes > SMALL_BYTES;
            if is_over
                || holds_much && self.memory.is_contended()
                || self.bytes >= min_bytes
                || parts.iter().any(Result::is_err)
                || parts.iter().flatten().all(|it| it.is_full)
            {
                return;
            }
            let is_throttled = controls.values().flatten().any(FetchControl::has_throttle);
            let wake_at = match is_throttled || holds_much {
                true => deadline.min(Instant::now() + THROTTLE_NAP),
                false => deadline,
            };
            let (mut revocations, mut changes) = (Vec::new(), Vec::new());
            for (open, watch) in streams.iter().zip(&mut watches) {
                revocations.push(open.caller.revoked().boxed());
                changes.push(watch.changed(wake_at).boxed());
            }
            tokio::select! {
                biased;
                // The client learns of it when its next fetch is refused.
                _ = select_all(revocations) => return,
                _ = select_all(changes) => {}
            }
        }
    }
}
