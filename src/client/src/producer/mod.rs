//! A producer that batches, keeps order, and retries without storing anything twice.

mod dispatcher;
mod pipeline;
mod sender;

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use mq_api::{DurabilityMode, ErrorCode, ErrorDetail, NewRecord};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use self::dispatcher::{Dispatcher, Target};
use crate::{Client, Error, transport::to_json};

/// What a waiting record is taken to weigh besides its JSON.
const RECORD_OVERHEAD_BYTES: usize = 200;

#[derive(Clone, Debug)]
pub struct ProducerOptions {
    durability_mode: DurabilityMode,
    batch_records: usize,
    buffer_bytes: u32,
    stop_on_error: bool,
}

impl Default for ProducerOptions {
    fn default() -> Self {
        Self {
            durability_mode: DurabilityMode::Quorum,
            batch_records: 1000,
            buffer_bytes: 8 << 20,
            stop_on_error: false,
        }
    }
}

impl ProducerOptions {
    /// Default `quorum`.
    #[must_use]
    pub fn durability_mode(self, durability_mode: DurabilityMode) -> Self {
        Self { durability_mode, ..self }
    }

    /// The most records in one request. Default 1,000. A batch also ends at 1 MiB.
    #[must_use]
    pub fn batch_records(self, batch_records: usize) -> Self {
        Self { batch_records: batch_records.clamp(1, 10_000), ..self }
    }

    /// How much may wait to be stored before [`Producer::send`] waits too. Default 8 MiB.
    #[must_use]
    pub fn buffer_bytes(self, buffer_bytes: u32) -> Self {
        Self { buffer_bytes: buffer_bytes.max(1), ..self }
    }

    /// After a record fails, fail all later ones with [`Error::NotSent`], so that none overtakes it.
    #[must_use]
    pub fn stop_on_error(self, stop_on_error: bool) -> Self {
        Self { stop_on_error, ..self }
    }
}

/// Where a record was stored.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stored {
    pub partition: u32,
    pub offset: u64,
    pub message_id: String,
    /// Whether it was there already: its `message_id` was a repeat, or a retry found it.
    pub duplicate: bool,
    /// A detour has set it aside.
    pub quarantined: bool,
}

/// The outcome of one record. The record is sent whether or not this is awaited.
#[derive(Debug)]
pub struct Pending(oneshot::Receiver<Result<Stored, Error>>);

impl Future for Pending {
    type Output = Result<Stored, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0)
            .poll(context)
            .map(|outcome| outcome.unwrap_or_else(|_| Err(runtime_gone())))
    }
}

fn runtime_gone() -> Error {
    ErrorDetail::new(
        ErrorCode::OutcomeUnknown,
        "the producer's runtime stopped before the broker answered",
    )
    .into()
}

struct Queued {
    json: Vec<u8>,
    target: Target,
    outcome: oneshot::Sender<Result<Stored, Error>>,
    _room: Option<OwnedSemaphorePermit>,
}

enum Job {
    Record(Queued),
    Flush(oneshot::Sender<Result<(), Error>>),
}

/// Sends each partition's records in the order given. Up to five batches are under way while the next
/// gathers. With several addresses, it sends each record to the node that leads its partition.
#[derive(Clone, Debug)]
pub struct Producer {
    jobs: mpsc::UnboundedSender<Job>,
    room: Arc<Semaphore>,
    buffer_bytes: u32,
}

impl Producer {
    pub(crate) fn start(client: Client, stream: String, options: ProducerOptions) -> Self {
        let (jobs, queue) = mpsc::unbounded_channel();
        let buffer_bytes = options.buffer_bytes;
        // One failure can stop all later records only if they go through one node.
        if client.has_several_nodes() && !options.stop_on_error {
            tokio::spawn(Dispatcher::new(client, stream, options).run(queue));
        } else {
            tokio::spawn(
                pipeline::Pipeline::new(sender::Sender::new(client, stream, options)).run(queue),
            );
        }
        Self { jobs, room: Arc::new(Semaphore::new(buffer_bytes as usize)), buffer_bytes }
    }

    /// Queues a record, waiting only while the buffer is full.
    pub async fn send(&self, record: NewRecord) -> Pending {
        let (outcome, pending) = oneshot::channel();
        match to_json(&record) {
            Ok(json) => {
                let weight = (json.len() + RECORD_OVERHEAD_BYTES).min(self.buffer_bytes as usize);
                let room = Arc::clone(&self.room).acquire_many_owned(weight as u32).await.ok();
                let _ = self.jobs.send(Job::Record(Queued {
                    json,
                    target: Target::of(&record),
                    outcome,
                    _room: room,
                }));
            }
            Err(error) => drop(outcome.send(Err(error))),
        }
        Pending(pending)
    }

    /// Waits for every record sent so far, and gives the first failure since the last flush.
    pub async fn flush(&self) -> Result<(), Error> {
        let (done, flushed) = oneshot::channel();
        let _ = self.jobs.send(Job::Flush(done));
        flushed.await.unwrap_or_else(|_| Err(runtime_gone()))
    }
}
