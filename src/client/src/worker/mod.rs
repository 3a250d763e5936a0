//! Runs a handler on the deliveries of a subscription.

mod channel;
mod run;

use std::time::Duration;

use mq_api::Delivery;

use crate::{Error, Subscription};

#[derive(Clone, Debug)]
pub struct WorkerOptions {
    consumer_id: Option<String>,
    concurrency: usize,
    shutdown_grace: Duration,
    stop_at_end: bool,
}

impl Default for WorkerOptions {
    fn default() -> Self {
        Self {
            consumer_id: None,
            concurrency: 1,
            shutdown_grace: Duration::from_secs(10),
            stop_at_end: false,
        }
    }
}

impl WorkerOptions {
    /// Default: a random one. No two workers that run at once may share one.
    #[must_use]
    pub fn consumer_id(self, consumer_id: impl Into<String>) -> Self {
        Self { consumer_id: Some(consumer_id.into()), ..self }
    }

    /// How many handlers run at once, from 1 (the default) to 10,000.
    #[must_use]
    pub fn concurrency(self, concurrency: usize) -> Self {
        Self { concurrency, ..self }
    }

    /// How long running handlers get to finish at a shutdown. Default 10 s.
    #[must_use]
    pub fn shutdown_grace(self, shutdown_grace: Duration) -> Self {
        Self { shutdown_grace, ..self }
    }

    /// End once nothing is ready, rather than wait for more. Delayed records and retries are left,
    /// and a throttle is waited for.
    #[must_use]
    pub fn stop_at_end(self, stop_at_end: bool) -> Self {
        Self { stop_at_end, ..self }
    }
}

/// Why a handler did not succeed. With `?`, any error becomes a [`Self::retry`].
#[derive(Clone, Debug)]
pub struct Failure(Verdict);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Verdict {
    Ack,
    Nack { reason: String, delay: Option<Duration> },
    Reject { reason: String },
    Release,
}

impl Failure {
    /// Try again after the subscription's backoff, unless that was the last attempt.
    pub fn retry(reason: impl Into<String>) -> Self {
        Self(Verdict::Nack { reason: reason.into(), delay: None })
    }

    /// As [`Self::retry`], with a wait of its own.
    pub fn retry_after(reason: impl Into<String>, delay: Duration) -> Self {
        Self(Verdict::Nack { reason: reason.into(), delay: Some(delay) })
    }

    /// Make the record a dead letter at once.
    pub fn reject(reason: impl Into<String>) -> Self {
        Self(Verdict::Reject { reason: reason.into() })
    }

    /// Give the record back at once, without using an attempt.
    pub fn release() -> Self {
        Self(Verdict::Release)
    }
}

impl<E: std::fmt::Display> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::retry(format!("{error:#}"))
    }
}

/// What became of a worker's deliveries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct WorkerReport {
    pub acked: u64,
    pub nacked: u64,
    pub rejected: u64,
    pub released: u64,
    /// Their lease had ended, or an earlier try had settled them.
    pub stale: u64,
}

/// Gives each delivery to a handler, extends its lease meanwhile, and acks once the handler succeeds.
///
/// A record can be handled more than once. A handler that panics has failed. One whose lease is
/// lost, as at `max_processing_ms` or with the worker's connection, is cancelled.
#[derive(Clone, Debug)]
pub struct Worker {
    pub(crate) subscription: Subscription,
    pub(crate) options: WorkerOptions,
}

impl Worker {
    /// Works until `shutdown` ends. Handlers that outlast the grace time after that are cancelled,
    /// and their records released. Each handler is a tokio task.
    pub async fn run<F>(
        self,
        handler: impl FnMut(Delivery) -> F,
        shutdown: impl Future,
    ) -> Result<WorkerReport, Error>
    where
        F: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        if !(1..=run::LARGEST_BATCH).contains(&self.options.concurrency) {
            return Err(Error::InvalidArgument(format!(
                "a worker's concurrency is 1 to {}",
                run::LARGEST_BATCH
            )));
        }
        let consumer_id =
            self.options.consumer_id.clone().unwrap_or_else(|| uuid::Uuid::new_v4().to_string());
        let channel =
            channel::Channel::new(&self.subscription, consumer_id, self.options.stop_at_end);
        let outcome = run::WorkerRun::new(&self, &channel).run(handler, shutdown).await;
        channel.close().await;
        outcome
    }
}
