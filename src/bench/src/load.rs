//! Runs a load and measures it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use hdrhistogram::Histogram;

/// A run that is this much overdue is given up.
const GRACE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub connections: usize,
    /// The records in flight on each connection.
    pub batch: usize,
    pub record_bytes: usize,
    /// Run before `duration`, and not measured.
    pub warm_up: Duration,
    pub duration: Duration,
}

impl Load {
    /// Letters and digits, which every protocol carries as they are.
    pub fn payload(&self) -> String {
        std::iter::repeat_with(fastrand::alphanumeric).take(self.record_bytes).collect()
    }
}

/// One connection to a broker.
pub trait Publisher: Send + 'static {
    /// Sends a round of records, and succeeds once every one is acknowledged.
    fn publish(&mut self) -> impl Future<Output = Result<()>> + Send;
}

/// Latencies are those of a whole round.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct Report {
    /// All that were acknowledged, the warm-up included.
    pub records: u64,
    pub records_per_second: f64,
    pub payload_bytes_per_second: f64,
    pub p50_ms: f64,
    pub p90_ms: f64,
    pub p99_ms: f64,
    pub p999_ms: f64,
    pub max_ms: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trace: Option<crate::TraceTimes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub catch_up_records_per_second: Option<f64>,
}

impl Report {
    /// `latencies_us` has the rounds that were measured, which took `elapsed`.
    pub(crate) fn new(
        load: &Load,
        rounds: u64,
        latencies_us: &Histogram<u32>,
        elapsed: Duration,
    ) -> Self {
        let records_per_second =
            (latencies_us.len() * load.batch as u64) as f64 / elapsed.as_secs_f64();
        let ms = |quantile| latencies_us.value_at_quantile(quantile) as f64 / 1000.0;
        Self {
            records: rounds * load.batch as u64,
            records_per_second,
            payload_bytes_per_second: records_per_second * load.record_bytes as f64,
            p50_ms: ms(0.5),
            p90_ms: ms(0.9),
            p99_ms: ms(0.99),
            p999_ms: ms(0.999),
            max_ms: ms(1.0),
            trace: None,
            catch_up_records_per_second: None,
        }
    }
}

pub async fn run(load: &Load, publishers: Vec<impl Publisher>) -> Result<Report> {
    let measured_from = Instant::now() + load.warm_up;
    let end = measured_from + load.duration;
    let tasks = publishers.into_iter().map(|publisher| {
        let task = tokio::spawn(drive(publisher, measured_from, end));
        async { task.await? }
    });
    let finished = tokio::time::timeout_at((end + GRACE).into(), try_join_all(tasks)).await;
    let (mut rounds, mut latencies_us) = (0, Histogram::<u32>::new(3)?);
    for (count, latencies) in finished.context("the broker stopped answering")?? {
        rounds += count;
        latencies_us.add(latencies)?;
    }
    Ok(Report::new(load, rounds, &latencies_us, measured_from.elapsed()))
}

async fn drive(
    mut publisher: impl Publisher,
    measured_from: Instant,
    end: Instant,
) -> Result<(u64, Histogram<u32>)> {
    let (mut rounds, mut latencies_us) = (0, Histogram::new(3)?);
    let mut sent = Instant::now();
    while sent < end {
        publisher.publish().await?;
        let acknowledged = Instant::now();
        rounds += 1;
        if acknowledged >= measured_from {
            latencies_us.record((acknowledged - sent).as_micros() as u64)?;
        }
        sent = acknowledged;
    }
    Ok((rounds, latencies_us))
}
