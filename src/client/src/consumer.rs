//! A member of a consumer group, as a `Stream` of messages.

use std::{
    collections::{BTreeMap, VecDeque},
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures_util::{FutureExt, Stream, future::BoxFuture};
use mq_api::{CommitRequest, ErrorCode, Gap, PollRequest, PollResponse, Record, build};
use tokio::{task::JoinHandle, time::Instant};

use crate::{Error, Group, leaders::LOOK_AGAIN, retry::retrying};

const POLL_WAIT_MS: u64 = 20_000;

#[derive(Clone, Debug, Default)]
pub struct ConsumerOptions {
    consumer_id: Option<String>,
    max_records: Option<u32>,
    stop_at_end: bool,
    include_test: bool,
}

impl ConsumerOptions {
    /// Default: a random one. With a fixed id, a restarted program gets its partitions back at once.
    #[must_use]
    pub fn consumer_id(self, consumer_id: impl Into<String>) -> Self {
        Self { consumer_id: Some(consumer_id.into()), ..self }
    }

    /// The most records in one poll. Default 100.
    #[must_use]
    pub fn max_records(self, max_records: u32) -> Self {
        Self { max_records: Some(max_records), ..self }
    }

    /// Get test messages too.
    #[must_use]
    pub fn include_test(self, include_test: bool) -> Self {
        Self { include_test, ..self }
    }

    /// End the stream once there is nothing to read, rather than wait for more.
    #[must_use]
    pub fn stop_at_end(self, stop_at_end: bool) -> Self {
        Self { stop_at_end, ..self }
    }
}

/// A record, with what is needed to commit it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Message {
    pub record: Record,
    generation: u64,
}

impl std::ops::Deref for Message {
    type Target = Record;

    fn deref(&self) -> &Record {
        &self.record
    }
}

/// Delivers each record at least once: whatever was not committed comes again after a failure.
///
/// It keeps its lease for as long as it exists, and it can be polled again after an error.
pub struct Consumer {
    group: Group,
    request: PollRequest,
    stop_at_end: bool,
    /// In a mutex only so that the consumer is `Sync`.
    polling: Option<std::sync::Mutex<BoxFuture<'static, Result<PollResponse, Error>>>>,
    buffer: VecDeque<Result<Message, Gap>>,
    /// When it last looked for the node that runs the group.
    located_at: Option<Instant>,
    partitions: Vec<u32>,
    /// For each partition, the commit that would cover all that has been handed out.
    uncommitted: BTreeMap<u32, (u64, u64)>,
    heartbeats: Option<(u64, JoinHandle<()>)>,
}

impl Consumer {
    pub(crate) fn start(group: Group, options: ConsumerOptions) -> Self {
        let id = options.consumer_id.unwrap_or_else(|| uuid::Uuid::new_v4().to_string());
        let mut request = PollRequest::new(id).from_cursor(true).wait_ms(if options.stop_at_end {
            0
        } else {
            POLL_WAIT_MS
        });
        (request.max_records, request.include_test) =
            (options.max_records, options.include_test.then_some(true));
        Self {
            group: Group { client: group.client.starting_at(None), ..group },
            located_at: None,
            request,
            stop_at_end: options.stop_at_end,
            polling: None,
            buffer: VecDeque::new(),
            partitions: Vec::new(),
            uncommitted: BTreeMap::new(),
            heartbeats: None,
        }
    }

    pub fn id(&self) -> &str {
        &self.request.consumer_id
    }

    /// The partitions that this member had at its last poll.
    pub fn partitions(&self) -> &[u32] {
        &self.partitions
    }

    /// How many items can be taken without asking the broker.
    pub fn items_ready(&self) -> usize {
        self.buffer.len()
    }

    /// Commits `message` and all before it in its partition.
    ///
    /// It fails with `fenced` if the partition has passed to another member, which then gets the
    /// message again.
    pub async fn commit(&mut self, message: &Message) -> Result<(), Error> {
        self.commit_offset(message.partition, message.offset + 1, message.generation).await
    }

    /// Commits every message that has been handed out. It is one request a partition.
    pub async fn commit_all(&mut self) -> Result<(), Error> {
        let mut outcome = Ok(());
        for (partition, (next_offset, generation)) in self.uncommitted.clone() {
            outcome = outcome.and(self.commit_offset(partition, next_offset, generation).await);
        }
        outcome
    }

    /// Leaves the group, so that its partitions move on at once. It commits nothing.
    pub async fn close(mut self) -> Result<(), Error> {
        self.polling = None;
        match self.group.leave(self.id()).await {
            Err(error) if error.code() != Some(ErrorCode::GroupNotFound) => Err(error),
            _ => Ok(()),
        }
    }

    async fn commit_offset(
        &mut self,
        partition: u32,
        next_offset: u64,
        generation: u64,
    ) -> Result<(), Error> {
        let request = CommitRequest::new(partition, next_offset)
            .consumer_id(self.id())
            .generation(generation);
        let outcome =
            retrying(self.group.client.retry_for, || self.group.commit(&request)).await.map(drop);
        let is_fenced =
            outcome.as_ref().is_err_and(|error| error.code() == Some(ErrorCode::Fenced));
        if is_fenced {
            self.buffer.retain(|item| {
                !item
                    .as_ref()
                    .is_ok_and(|it| it.partition == partition && it.generation <= generation)
            });
        }
        let is_settled = |last: &(u64, u64)| {
            if is_fenced { last.1 <= generation } else { outcome.is_ok() && last.0 == next_offset }
        };
        self.uncommitted.retain(|held, last| *held != partition || !is_settled(last));
        outcome
    }

    fn start_poll(&mut self) -> BoxFuture<'static, Result<PollResponse, Error>> {
        let (group, request) = (self.group.clone(), self.request.clone());
        self.located_at.take_if(|at| at.elapsed() >= LOOK_AGAIN);
        let is_lost = self.located_at.is_none();
        self.located_at.get_or_insert_with(Instant::now);
        async move {
            if is_lost {
                group.client.go_to_leader_of(&group.stream).await;
            }
            retrying(group.client.retry_for, || group.poll(&request)).await
        }
        .boxed()
    }

    fn accept(&mut self, response: PollResponse) {
        (self.request.from_cursor, self.request.after_poll) = (None, Some(response.poll_id));
        self.partitions = response.partitions.iter().map(|position| position.partition).collect();
        let gaps = response.partitions.iter().filter(|position| position.skipped_records > 0);
        self.buffer.extend(gaps.map(|it| {
            Err(build!(Gap { partition: it.partition, skipped_records: it.skipped_records }))
        }));
        let generation = response.generation;
        self.buffer
            .extend(response.records.into_iter().map(|record| Ok(Message { record, generation })));

        if self.heartbeats.as_ref().is_none_or(|(lease_ms, _)| *lease_ms != response.lease_ms) {
            let task = tokio::spawn(keep_lease(
                self.group.clone(),
                self.id().to_owned(),
                response.lease_ms,
            ));
            self.heartbeats.replace((response.lease_ms, task)).inspect(|(_, old)| old.abort());
        }
    }
}

async fn keep_lease(group: Group, consumer_id: String, lease_ms: u64) {
    loop {
        tokio::time::sleep(Duration::from_millis(lease_ms / 3)).await;
        // If the lease is lost, the next poll joins again.
        let _ = group.heartbeat(&consumer_id).await;
    }
}

impl Stream for Consumer {
    type Item = Result<Message, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = &mut *self;
        loop {
            if let Some(item) = this.buffer.pop_front() {
                if let Ok(message) = &item {
                    this.uncommitted
                        .insert(message.partition, (message.offset + 1, message.generation));
                }
                return Poll::Ready(Some(item.map_err(Error::Skipped)));
            }
            let polling = this.polling.take().unwrap_or_else(|| this.start_poll().into());
            let polling = this
                .polling
                .insert(polling)
                .get_mut()
                .unwrap_or_else(std::sync::PoisonError::into_inner);
            let outcome = ready!(polling.poll_unpin(context));
            this.polling = None;
            this.accept(outcome?);
            if this.buffer.is_empty() && this.stop_at_end {
                return Poll::Ready(None);
            }
        }
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.heartbeats.take().inspect(|(_, task)| task.abort());
    }
}

impl std::fmt::Debug for Consumer {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter
            .debug_struct("Consumer")
            .field("group", &self.group)
            .field("id", &self.id())
            .finish_non_exhaustive()
    }
}
