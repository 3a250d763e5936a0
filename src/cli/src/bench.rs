//! `mq bench`.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::{Args, value_parser};
use mq_bench::{Backlog, Load, MqTarget, Report};
use mq_client::DurabilityMode;

use crate::{
    output::{self, Output},
    target::Target,
    values,
};

const REQUEST_BYTES: u64 = 30 << 20;
const LONGEST_RUN: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Debug, Args)]
pub struct Bench {
    /// How many connections publish, or drain, at once
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u16).range(1..=10_000))]
    connections: u16,
    /// The records in each request
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u16).range(1..=10_000))]
    batch: u16,
    /// The size of each payload
    #[arg(long, default_value = "100", value_parser = values::size)]
    size: u64,
    /// How many streams to spread the load over
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..=10_000))]
    streams: u16,
    /// How long to measure, after a warm-up of a tenth as long
    #[arg(long, default_value = "5s", value_parser = values::duration)]
    duration: Duration,
    /// Store this many records, and measure how fast a subscription drains them
    #[arg(long, value_name = "RECORDS", conflicts_with_all = ["duration", "streams"], value_parser = value_parser!(u64).range(1..=1_000_000_000))]
    drain: Option<u64>,
    /// Also store this many records that are delayed for an hour or two
    #[arg(long, value_name = "RECORDS", requires = "drain", value_parser = value_parser!(u64).range(..=1_000_000_000))]
    delayed: Option<u64>,
    /// Store this many records, and measure how fast one connection reads them, a batch at a time
    #[arg(long, value_name = "RECORDS", conflicts_with_all = ["connections", "duration", "streams", "drain", "hammer", "replicate_to"], value_parser = value_parser!(u64).range(1..=1_000_000_000))]
    replay: Option<u64>,
    /// Publish this many records a second, and measure how long each takes to reach a waiting worker
    #[arg(long, value_name = "RECORDS", conflicts_with_all = ["streams", "drain", "replay", "durability", "hammer", "labels", "replicate_to"], value_parser = value_parser!(u32).range(1..=1_000_000))]
    rate: Option<u32>,
    /// local-append, local-fsync or quorum
    #[arg(long, default_value = "quorum", value_name = "MODE")]
    durability: DurabilityMode,
    /// Send again at once when a quota refuses, rather than stop
    #[arg(long, conflicts_with = "drain")]
    hammer: bool,
    /// Give each record a message id of its own, a correlation id, a key and a type
    #[arg(long)]
    labels: bool,
    /// Use streaming sessions rather than plain requests
    #[arg(long, conflicts_with_all = ["hammer", "labels"])]
    sessions: bool,
    /// Drain without the journal from which histories are read
    #[arg(long, requires = "drain")]
    no_journal: bool,
    /// After draining, time tracing a record by its id, and reading for one
    #[arg(long, requires_all = ["drain", "labels"], conflicts_with = "no_journal")]
    trace: bool,
    /// After publishing, time replicating it all to this broker, which must ask for no credentials
    #[arg(long, value_name = "URL", conflicts_with_all = ["drain", "streams"])]
    replicate_to: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
}

impl Bench {
    pub async fn run(self) -> Result<()> {
        let request_bytes = self.size.saturating_mul(self.batch.into());
        ensure!(
            request_bytes <= REQUEST_BYTES,
            "--batch times --size is more than a request may hold; lower one"
        );
        ensure!(
            request_bytes * u64::from(self.streams) <= 1 << 30,
            "the requests would take over 1 GiB; lower --streams"
        );
        ensure!(
            !self.duration.is_zero() && self.duration <= LONGEST_RUN,
            "--duration must be above 0 and at most 24h"
        );
        let load = Load {
            connections: if self.replay.is_some() { 1 } else { self.connections.into() },
            batch: self.batch.into(),
            record_bytes: self.size as usize,
            warm_up: self.duration / 10,
            duration: self.duration,
        };
        let target = MqTarget {
            client: self.target.client()?,
            durability_mode: self.durability,
            streams: self.streams.into(),
            headers: self.target.headers()?,
            hammers: self.hammer,
            labels: self.labels,
            sessions: self.sessions,
        };
        let interrupt = crate::interruption()?;
        let rounds = |records: u64| records.div_ceil(self.batch.into());
        let report = if let Some(url) = &self.replicate_to {
            target.measure_catch_up(&load, &mq_client::Client::new(url)?, interrupt).await?
        } else if let Some(records) = self.drain {
            let backlog = Backlog {
                rounds: rounds(records),
                delayed: self.delayed.unwrap_or(0),
                has_journal: !self.no_journal,
                traces: self.trace,
            };
            target.measure_drain(&load, backlog, interrupt).await?
        } else if let Some(records) = self.replay {
            target.measure_replay(&load, rounds(records), interrupt).await?
        } else {
            let measured = async {
                match self.rate {
                    Some(rate) => target.measure_latency(&load, rate, interrupt).await,
                    None => target.measure(&load, interrupt).await,
                }
            };
            tokio::select! {
                report = measured => report?,
                never = show_progress(load.warm_up + load.duration) => match never {},
            }
        };
        Output { json: self.json }.show(&report, |report| self.describe(&load, report))
    }

    fn describe(&self, load: &Load, report: &Report) -> String {
        let Report { p50_ms, p90_ms, p99_ms, p999_ms, max_ms, .. } = report;
        let (connections, batch) = (
            output::count(load.connections as u64, "connection"),
            output::count(self.batch.into(), "record"),
        );
        let trace = report.trace.map(|it| {
            [
                ("first ms", format!("{:.3}", it.first_trace_ms)),
                ("trace ms", format!("{:.3}", it.trace_ms)),
                ("scan ms", format!("{:.1}", it.scan_ms)),
            ]
        });
        output::fields([
            (
                "load",
                format!(
                    "{connections}, each with {batch} of {} in flight",
                    output::size(self.size)
                ),
            ),
            ("durability", self.durability.to_string()),
            ("records/s", format!("{:.0}", report.records_per_second)),
            ("payload/s", output::size(report.payload_bytes_per_second as u64)),
            (
                if self.rate.is_some() { "delivery ms" } else { "request ms" },
                format!(
                    "p50 {p50_ms:.2}  p90 {p90_ms:.2}  p99 {p99_ms:.2}  p99.9 {p999_ms:.2}  max {max_ms:.2}"
                ),
            ),
        ].into_iter().chain(trace.into_iter().flatten()).chain(report.catch_up_records_per_second.map(|rate| ("catch-up/s", format!("{rate:.0}")))))
    }
}

async fn show_progress(total: Duration) -> std::convert::Infallible {
    let (bar, started) =
        (output::progress(Some(total.as_millis() as u64), "{wide_bar} {elapsed}"), Instant::now());
    loop {
        bar.set_position(started.elapsed().as_millis() as u64);
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}
