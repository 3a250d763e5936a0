//! Drains a backlog with several workers, and measures that.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use hdrhistogram::Histogram;

use crate::{Load, Report};

/// A broker that takes this long over one round has stopped.
const ROUND_DEADLINE: Duration = Duration::from_secs(60);

/// One connection to a queue.
pub trait Worker: Send + 'static {
    /// Acknowledges the last round's records, and receives a whole batch more.
    fn next_round(&mut self) -> impl Future<Output = Result<()>> + Send;

    /// Acknowledges the last round's records, and waits until the broker has taken that in.
    fn finish(&mut self) -> impl Future<Output = Result<()>> + Send;
}

/// Has `workers` take `rounds` batches between them. The durations in `load` play no part.
pub async fn drain(load: &Load, rounds: u64, workers: Vec<impl Worker>) -> Result<Report> {
    let (started, taken) = (Instant::now(), Arc::new(AtomicU64::new(0)));
    let tasks = workers.into_iter().map(|worker| {
        let task = tokio::spawn(drive(worker, rounds, Arc::clone(&taken)));
        async { task.await? }
    });
    let mut latencies_us = Histogram::<u32>::new(3)?;
    for latencies in try_join_all(tasks).await? {
        latencies_us.add(latencies)?;
    }
    Ok(Report::new(load, rounds, &latencies_us, started.elapsed()))
}

async fn drive(
    mut worker: impl Worker,
    rounds: u64,
    taken: Arc<AtomicU64>,
) -> Result<Histogram<u32>> {
    let mut latencies_us = Histogram::new(3)?;
    while taken.fetch_add(1, Relaxed) < rounds {
        let asked = Instant::now();
        tokio::time::timeout(ROUND_DEADLINE, worker.next_round())
            .await
            .context("the broker stopped delivering")??;
        latencies_us.record(asked.elapsed().as_micros() as u64)?;
    }
    tokio::time::timeout(ROUND_DEADLINE, worker.finish())
        .await
        .context("the broker stopped answering")??;
    Ok(latencies_us)
}
