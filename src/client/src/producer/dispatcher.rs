//! Deals a producer's records to one pipeline for each node that leads some of the stream's partitions.
//!
//! That only saves a hop. The broker still picks each record's partition, so a leader that has changed
//! or a stream that has grown does no harm.

use std::collections::BTreeMap;

use futures_util::{FutureExt, future::BoxFuture};
use mq_api::NewRecord;
use tokio::{
    sync::{
        mpsc::{self, UnboundedReceiver, UnboundedSender},
        oneshot,
    },
    time::sleep,
};

use super::{Job, ProducerOptions, Queued, pipeline::Pipeline, runtime_gone, sender::Sender};
use crate::{
    Client, Error,
    leaders::{LOOK_AGAIN, Leaders},
};

/// What the broker picks a record's partition by.
#[derive(Clone, Copy)]
pub(super) enum Target {
    Partition(u32),
    Hash(u32),
    Any,
}

impl Target {
    pub fn of(record: &NewRecord) -> Self {
        let hash =
            |key: &String| murmur2::murmur2(key.as_bytes(), murmur2::KAFKA_SEED) & 0x7fff_ffff;
        let by_key =
            || record.key.as_ref().or(record.message_id.as_ref()).map(hash).map(Self::Hash);
        record.partition.map(Self::Partition).or_else(by_key).unwrap_or(Self::Any)
    }
}

pub(super) struct Dispatcher {
    client: Client,
    stream: String,
    options: ProducerOptions,
    leaders: Leaders,
    /// By the leader that each starts at.
    pipelines: BTreeMap<Option<usize>, UnboundedSender<Job>>,
    /// Counts the records that could go anywhere. A batch's worth in a row go to the same node.
    unkeyed: usize,
    /// The first failure since the last flush, in the pipelines that have ended.
    failure: Option<Error>,
}

impl Dispatcher {
    pub fn new(client: Client, stream: String, options: ProducerOptions) -> Self {
        let (leaders, pipelines) = Default::default();
        Self { client, stream, options, leaders, pipelines, unkeyed: 0, failure: None }
    }

    fn look(&self, is_first: bool) -> BoxFuture<'static, Option<Leaders>> {
        let (client, stream) = (self.client.clone(), self.stream.clone());
        async move {
            if !is_first {
                sleep(LOOK_AGAIN).await;
            }
            client.leaders(&stream).await
        }
        .boxed()
    }

    pub async fn run(mut self, mut queue: UnboundedReceiver<Job>) {
        // No record waits for a lookup. An idle producer makes none, since its result waits for a record.
        let mut looking = tokio::spawn(self.look(true));
        while let Some(job) = queue.recv().await {
            if looking.is_finished() {
                if let Ok(Some(leaders)) = looking.await {
                    self.follow(leaders).await;
                }
                looking = tokio::spawn(self.look(false));
            }
            match job {
                Job::Record(record) => self.deal(record),
                Job::Flush(done) => drop(done.send(self.flush().await)),
            }
            if queue.is_empty() {
                self.unkeyed = self.unkeyed.next_multiple_of(self.options.batch_records);
            }
        }
        looking.abort();
    }

    async fn follow(&mut self, leaders: Leaders) {
        if leaders != self.leaders {
            // Otherwise a partition's later records could overtake those in the old pipeline.
            self.failure = self.flush().await.err();
            (self.leaders, self.pipelines) = (leaders, BTreeMap::new());
        }
    }

    fn deal(&mut self, record: Queued) {
        let turn = match record.target {
            Target::Partition(number) | Target::Hash(number) => number as usize,
            Target::Any => {
                self.unkeyed += 1;
                (self.unkeyed - 1) / self.options.batch_records
            }
        };
        let leader = turn.checked_rem(self.leaders.len()).and_then(|it| self.leaders[it]);
        let start = || {
            let client = self.client.starting_at(leader);
            let mut sender = Sender::new(client, self.stream.clone(), self.options.clone());
            let led = (0..).zip(&self.leaders).filter(|(_, it)| **it == leader);
            sender.partitions = led.map(|(partition, _)| partition).collect();
            let (jobs, queue) = mpsc::unbounded_channel();
            tokio::spawn(Pipeline::new(sender).run(queue));
            jobs
        };
        let _ = self.pipelines.entry(leader).or_insert_with(start).send(Job::Record(record));
    }

    async fn flush(&mut self) -> Result<(), Error> {
        let flush = |jobs: &UnboundedSender<Job>| {
            let (done, flushed) = oneshot::channel();
            let _ = jobs.send(Job::Flush(done));
            flushed
        };
        let mut outcome = self.failure.take().map_or(Ok(()), Err);
        for flushed in Vec::from_iter(self.pipelines.values().map(flush)) {
            outcome = outcome.and(flushed.await.unwrap_or_else(|_| Err(runtime_gone())));
        }
        outcome
    }
}
