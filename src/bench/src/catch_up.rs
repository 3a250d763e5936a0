//! Times a replication worker that starts with a whole stream to ship.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use mq_client::{BindingSettings, Client, WorkerState};

/// Gives the records a second, and removes the binding and the replica.
pub async fn measure(source: &Client, target: &Client, stream: &str) -> Result<f64> {
    let (records, site) = (source.stream(stream).await?.records, target.health().await?.site);
    let started = Instant::now();
    source.put_binding(stream, &BindingSettings::new(stream, site, target.url())).await?;
    let outcome = async {
        loop {
            let worker = source.binding(stream).await?;
            match (worker.last_error, worker.state) {
                (Some(error), _) => bail!("the worker failed: {}", error.message),
                (_, WorkerState::Running) if worker.lag_records == Some(0) => break,
                _ => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        }
        let (seconds, copied) =
            (started.elapsed().as_secs_f64(), target.stream(stream).await?.records);
        ensure!(copied == records, "the source has {records} records, but the replica {copied}");
        Ok(records as f64 / seconds)
    };
    let outcome = outcome.await;
    source.delete_binding(stream).await?;
    let removed = target.delete_stream(stream).await.context("cannot delete the replica");
    outcome.and_then(|rate| removed.map(|()| rate))
}
