//! Runs the same loads on mq and its peers, for the scripts in `Support`.
//!
//! The brokers take turns, and the disks are synced before each run. Publishing is timed after a warm-up, and the
//! stored count is then compared with the acknowledged one. A draining worker acks its last 100 records and takes
//! the next 100 in one round trip. Latency is timed from when a record should have been sent.

mod chart;
mod cluster;
mod growth;
mod kafka;
mod limits;
mod nats;
mod nodes;
mod queues;
mod rabbit;
mod redis;

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use clap::{Parser, ValueEnum};
use comfy_table::{Table, presets::ASCII_MARKDOWN};
use mq_bench::{Backlog, Load, MqTarget, Report};
use mq_client::{Client, DurabilityMode};

#[derive(Debug, Parser)]
enum Comparison {
    /// One node of each, which are running
    Nodes(Args),
    /// Three nodes of mq and of JetStream
    Clusters(cluster::Args),
    /// Clusters of mq that differ in size
    Growth(cluster::Args),
    /// The memory that many AMQP queues take in one broker, which is running
    Queues(queues::Args),
}

#[derive(Debug, clap::Args)]
struct Args {
    #[arg(long)]
    mq: String,
    /// Its Kafka listener
    #[arg(long)]
    kafka: String,
    /// Its AMQP listener
    #[arg(long)]
    amqp: String,
    /// A directory on the disk that the brokers use
    #[arg(long)]
    work: std::path::PathBuf,
    /// Draw the results in this SVG file
    #[arg(long)]
    chart: Option<std::path::PathBuf>,
    #[arg(long)]
    nats: String,
    /// A Redis with `appendfsync always`
    #[arg(long)]
    redis: String,
    #[arg(long)]
    rabbit: String,
    /// The length of each run that publishes
    #[arg(long, default_value_t = 3)]
    seconds: u64,
    /// The length of each run that measures latency
    #[arg(long, default_value_t = 20)]
    latency_seconds: u64,
    /// The records in each run that drains
    #[arg(long, default_value_t = 500_000, value_parser = clap::value_parser!(u64).range(1..))]
    backlog: u64,
    /// How many runs each figure is the median of
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    runs: u8,
    /// Measure only this
    #[arg(long)]
    only: Option<Job>,
    /// Measure only with the AMQP client
    #[arg(long)]
    amqp_only: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Job {
    Publish,
    Drain,
    Replay,
    Latency,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Broker {
    Mq,
    MqHttp,
    MqSpread,
    MqKafka,
    MqAmqp,
    BareHttp,
    JetStream,
    Redis,
    RabbitMq,
}

/// The job, then connections, batch and record size. The first broker is what the others are compared with.
type Contest = (Job, (usize, usize, usize), &'static [Broker]);

const CONTESTS: &[Contest] = &[
    (
        Job::Publish,
        (4, 100, 100),
        &[Broker::Mq, Broker::MqHttp, Broker::JetStream, Broker::Redis, Broker::MqKafka],
    ),
    (Job::Publish, (4, 100, 1024), &[Broker::Mq, Broker::MqHttp, Broker::JetStream, Broker::Redis]),
    (
        Job::Publish,
        (64, 1, 100),
        &[
            Broker::Mq,
            Broker::MqHttp,
            Broker::JetStream,
            Broker::Redis,
            Broker::MqSpread,
            Broker::BareHttp,
        ],
    ),
    (Job::Drain, (4, 100, 100), &[Broker::Mq, Broker::MqHttp, Broker::JetStream, Broker::RabbitMq]),
    (Job::Replay, (1, 10_000, 100), &[Broker::Mq, Broker::MqHttp, Broker::JetStream]),
    (Job::Latency, (4, 1000, 100), &[Broker::Mq, Broker::MqHttp, Broker::RabbitMq]),
    (Job::Publish, (4, 100, 100), AMQP),
    (Job::Drain, (4, 100, 100), AMQP),
    (Job::Latency, (4, 1000, 100), AMQP),
];
const AMQP: &[Broker] = &[Broker::MqAmqp, Broker::RabbitMq];
const OFFERED_PER_SECOND: u32 = 10_000;

impl Broker {
    fn name(self) -> &'static str {
        match self {
            Self::Mq => "mq, streaming",
            Self::MqHttp => "mq, plain HTTP",
            Self::MqSpread => "mq, HTTP, 1,000 streams",
            Self::MqKafka => "mq, from librdkafka",
            Self::MqAmqp => "mq, AMQP",
            Self::BareHttp => "HTTP alone",
            Self::JetStream => "JetStream, not synced",
            Self::Redis => "Redis Streams",
            Self::RabbitMq => "RabbitMQ quorum",
        }
    }

    async fn measure(self, args: &Args, job: Job, load: &Load) -> Result<Report> {
        let mq = MqTarget { sessions: matches!(self, Self::Mq), ..mq_target(&args.mq)? };
        let (rounds, never) =
            (args.backlog.div_ceil(load.batch as u64), std::future::pending::<()>());
        let amqp = if self == Self::MqAmqp { &args.amqp } else { &args.rabbit };
        match (self, job) {
            (Self::Mq | Self::MqHttp, Job::Publish) => mq.measure(load, never).await,
            (Self::Mq | Self::MqHttp, Job::Drain) => {
                mq.measure_drain(
                    load,
                    Backlog { rounds, delayed: 0, has_journal: true, traces: false },
                    never,
                )
                .await
            }
            (Self::Mq | Self::MqHttp, Job::Replay) => {
                mq.measure_replay(load, 2 * rounds, never).await
            }
            (Self::Mq | Self::MqHttp, Job::Latency) => {
                mq.measure_latency(load, OFFERED_PER_SECOND, never).await
            }
            (Self::MqSpread, Job::Publish) => {
                MqTarget { streams: 1000, ..mq }.measure(load, never).await
            }
            (Self::MqKafka, Job::Publish) => {
                kafka::measure(&mq.client, &args.kafka, &args.work, load).await
            }
            (Self::BareHttp, Job::Publish) => limits::bare_http(load).await,
            (Self::JetStream, Job::Publish) => nats::measure(&[("", &args.nats)], load).await,
            (Self::JetStream, Job::Drain) => nats::measure_drain(&args.nats, load, rounds).await,
            (Self::JetStream, Job::Replay) => {
                nats::measure_replay(&args.nats, load, 2 * rounds).await
            }
            (Self::Redis, Job::Publish) => redis::measure(&args.redis, load).await,
            (Self::MqAmqp | Self::RabbitMq, Job::Publish) => rabbit::measure(amqp, load).await,
            (Self::MqAmqp | Self::RabbitMq, Job::Drain) => {
                rabbit::measure_drain(amqp, load, rounds).await
            }
            (Self::MqAmqp | Self::RabbitMq, Job::Latency) => {
                rabbit::measure_latency(amqp, load, OFFERED_PER_SECOND).await
            }
            _ => bail!("there is no client for {job:?} on {self:?}"),
        }
    }
}

impl Job {
    /// Higher is better.
    fn score(self, report: &Report) -> f64 {
        if self == Self::Latency { 1.0 / report.p99_ms } else { report.records_per_second }
    }
}

fn mq_target(address: &str) -> Result<MqTarget> {
    Ok(MqTarget {
        client: Client::new(address)?,
        durability_mode: DurabilityMode::Quorum,
        streams: 1,
        headers: Vec::new(),
        hammers: false,
        labels: false,
        sessions: false,
    })
}

fn median_run(job: Job, mut runs: Vec<Report>) -> Report {
    runs.sort_by(|first, second| job.score(first).total_cmp(&job.score(second)));
    runs[runs.len() / 2]
}

/// What a broker left unsynced must not be written out during a measurement.
fn sync_disks() -> Result<()> {
    Ok(std::process::Command::new("sync").status().map(drop)?)
}

async fn wait_until(what: &str, mut condition: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !condition().await? {
        ensure!(Instant::now() < deadline, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Ok(())
}

/// Each broker's median run. They take turns, so that a slow spell of the machine hits all alike.
async fn medians(args: &Args, job: Job, load: &Load, brokers: &[Broker]) -> Result<Vec<Report>> {
    let mut reports = vec![Vec::new(); brokers.len()];
    for _ in 0..args.runs {
        for (broker, reports) in brokers.iter().zip(&mut reports) {
            sync_disks()?;
            reports.push(broker.measure(args, job, load).await?);
        }
    }
    Ok(reports.into_iter().map(|runs| median_run(job, runs)).collect())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args = match Comparison::parse() {
        Comparison::Nodes(args) => args,
        Comparison::Growth(args) => return growth::compare(&args).await,
        Comparison::Queues(args) => return queues::measure(&args).await,
        Comparison::Clusters(args) => return cluster::compare(&args).await,
    };
    let (mut table, mut panels) = (Table::new(), Vec::new());
    table.load_preset(ASCII_MARKDOWN).set_header([
        "Load",
        "Broker",
        "Records/s",
        "p50 ms",
        "p99 ms",
        "mq is",
    ]);
    let is_chosen = |(job, _, brokers): &&Contest| {
        args.only.is_none_or(|only| only == *job) && (!args.amqp_only || *brokers == AMQP)
    };
    for &(job, (connections, batch, record_bytes), brokers) in CONTESTS.iter().filter(is_chosen) {
        // A short run meets too few of the stalls that make the tail.
        let seconds = if job == Job::Latency { args.latency_seconds } else { args.seconds };
        let (warm_up, duration) = (Duration::from_millis(500), Duration::from_secs(seconds));
        let title = match job {
            Job::Latency => format!("Latency at {OFFERED_PER_SECOND}/s"),
            _ => format!("{job:?} {connections} × {batch} × {record_bytes} B"),
        };
        let title = if brokers == AMQP { format!("AMQP: {title}") } else { title };
        eprintln!("measuring: {title}");
        let reports = medians(
            &args,
            job,
            &Load { connections, batch, record_bytes, warm_up, duration },
            brokers,
        )
        .await?;
        let mut bars = Vec::new();
        for (index, (broker, report)) in brokers.iter().zip(&reports).enumerate() {
            let (name, rate) = (broker.name(), format!("{:.0}", report.records_per_second));
            let [p50, p99] = [report.p50_ms, report.p99_ms]
                .map(|ms| if ms > 0.0 { format!("{ms:.2}") } else { String::new() });
            let ratio = format!("{:.2}×", job.score(&reports[0]) / job.score(report));
            table.add_row([
                if index == 0 { &title } else { "" },
                name,
                &rate,
                &p50,
                &p99,
                if index == 0 { "" } else { &ratio },
            ]);
            let (value, label) = if job == Job::Latency {
                (report.p99_ms, p99)
            } else {
                (report.records_per_second, rate)
            };
            bars.push(chart::Bar { name, value, label });
        }
        panels.push((
            title
                + if job == Job::Latency {
                    ": p99 in ms, shorter is better"
                } else {
                    ": records a second"
                },
            bars,
        ));
    }
    println!("{table}");
    for kib in [4, 512] {
        let rate = limits::syncs_per_second(&args.work, kib << 10)?;
        println!(
            "The disk syncs {kib} KiB {rate:.0} times a second: {:.2} ms each, {:.0} MB/s",
            1000.0 / rate,
            rate * (kib << 10) as f64 / 1e6
        );
    }
    let [twice, once] = limits::writing_twice_and_once(&args.work, args.runs)?.map(|it| it / 1e6);
    println!(
        "With no broker, it takes {twice:.0} MB/s written twice, and {once:.0} MB/s written once"
    );
    Ok(args.chart.map_or(Ok(()), |path| std::fs::write(path, chart::draw(&panels)))?)
}
