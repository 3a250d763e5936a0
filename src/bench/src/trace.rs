//! Times finding a record's history by its producer's message id, beside reading for it.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use mq_client::{Client, HistoryQuery, ReadQuery};
use serde::Serialize;

/// Indexes are finished this long after the last write.
const INDEXING: Duration = Duration::from_secs(4);

const WARMING: usize = 10_000;

/// Medians.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct TraceTimes {
    /// The first lookups, for which the kernel may have to read the indexes from disk.
    pub first_trace_ms: f64,
    /// After `WARMING` more lookups.
    pub trace_ms: f64,
    pub scan_ms: f64,
}

pub(crate) fn message_id(number: u64) -> String {
    format!("{number:012}")
}

/// The stream has `records` with ids from [`message_id`], and all have been acknowledged.
pub(crate) async fn measure(client: &Client, stream: &str, records: u64) -> Result<TraceTimes> {
    tokio::time::sleep(INDEXING).await;
    let trace = async || {
        let id = message_id(fastrand::u64(..records));
        let steps = client.history(&id, &HistoryQuery::default().stream(stream)).await?.steps;
        ensure!(
            steps.last().is_some_and(|it| it.step == "acked"),
            "the history of {id} does not end with its ack"
        );
        Ok(())
    };
    let first_trace_ms = median_ms(501, &trace).await?;
    median_ms(WARMING, &trace).await?;
    let trace_ms = median_ms(501, &trace).await?;
    let mut query = ReadQuery::default();
    query.filter = Some(r#"{"key":"of no record"}"#.into());
    let scan_ms = median_ms(5, async || {
        ensure!(client.read(stream, &query).await?.end_of_stream, "the scan stopped early");
        Ok(())
    })
    .await?;
    Ok(TraceTimes { first_trace_ms, trace_ms, scan_ms })
}

async fn median_ms(runs: usize, run: impl AsyncFn() -> Result<()>) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..runs {
        let started = Instant::now();
        run().await?;
        times.push(started.elapsed());
    }
    times.sort();
    Ok(times[runs / 2].as_secs_f64() * 1e3)
}
