//! Runs the same loads on mq and its peers, for `Support/Compare-Peers.sh` and `Support/Compare-Clusters.sh`.

mod cluster;
mod nats;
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
}

#[derive(Debug, clap::Args)]
struct Args {
    #[arg(long)]
    mq: String,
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
    /// The records in each run that drains
    #[arg(long, default_value_t = 500_000, value_parser = clap::value_parser!(u64).range(1..))]
    backlog: u64,
    /// How many runs each figure is the median of
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    runs: u8,
    /// Measure only this
    #[arg(long)]
    only: Option<Job>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Job {
    Publish,
    Drain,
}

#[derive(Clone, Copy, Debug)]
enum Broker {
    Mq,
    JetStream,
    Redis,
    RabbitMq,
}

/// The job, then connections, batch and record size. The first broker is what the others are compared with.
type Contest = (Job, (usize, usize, usize), &'static [Broker]);

const PUBLISHERS: &[Broker] = &[Broker::Mq, Broker::JetStream, Broker::Redis];
const CONTESTS: &[Contest] = &[
    (Job::Publish, (4, 100, 100), PUBLISHERS),
    (Job::Publish, (4, 100, 1024), PUBLISHERS),
    (Job::Publish, (64, 1, 100), PUBLISHERS),
    (Job::Drain, (4, 100, 100), &[Broker::Mq, Broker::JetStream, Broker::RabbitMq]),
];

impl Broker {
    fn name_and_durability(self) -> [&'static str; 2] {
        match self {
            Self::Mq => ["mq", "synced"],
            Self::JetStream => ["JetStream", "not synced"],
            Self::Redis => ["Redis Streams", "synced"],
            Self::RabbitMq => ["RabbitMQ quorum", "synced"],
        }
    }

    async fn measure(self, args: &Args, job: Job, load: &Load) -> Result<Report> {
        let mq = mq_target(&args.mq)?;
        let (rounds, never) =
            (args.backlog.div_ceil(load.batch as u64), std::future::pending::<()>());
        match (self, job) {
            (Self::Mq, Job::Publish) => mq.measure(load, never).await,
            (Self::Mq, Job::Drain) => {
                mq.measure_drain(
                    load,
                    Backlog { rounds, delayed: 0, has_journal: true, traces: false },
                    never,
                )
                .await
            }
            (Self::JetStream, Job::Publish) => nats::measure(&args.nats, load, 1).await,
            (Self::JetStream, Job::Drain) => nats::measure_drain(&args.nats, load, rounds).await,
            (Self::Redis, Job::Publish) => redis::measure(&args.redis, load).await,
            (Self::RabbitMq, Job::Drain) => rabbit::measure_drain(&args.rabbit, load, rounds).await,
            _ => bail!("there is no client for {job:?} on {self:?}"),
        }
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
    })
}

fn median_run(mut runs: Vec<Report>) -> Report {
    runs.sort_by(|first, second| first.records_per_second.total_cmp(&second.records_per_second));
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
    Ok(reports.into_iter().map(median_run).collect())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args = match Comparison::parse() {
        Comparison::Nodes(args) => args,
        Comparison::Clusters(args) => return cluster::compare(&args).await,
    };
    let mut table = Table::new();
    table.load_preset(ASCII_MARKDOWN).set_header([
        "Load",
        "Broker",
        "Durability",
        "Records/s",
        "p50 ms",
        "p99 ms",
        "mq is",
    ]);
    for &(job, (connections, batch, record_bytes), brokers) in
        CONTESTS.iter().filter(|(job, ..)| args.only.is_none_or(|only| only == *job))
    {
        let (warm_up, duration) = (Duration::from_millis(500), Duration::from_secs(args.seconds));
        let title = format!("{job:?} {connections} × {batch} × {record_bytes} B");
        eprintln!("measuring: {title}");
        let reports = medians(
            &args,
            job,
            &Load { connections, batch, record_bytes, warm_up, duration },
            brokers,
        )
        .await?;
        for (index, (broker, report)) in brokers.iter().zip(&reports).enumerate() {
            let [name, durability] = broker.name_and_durability();
            let ratio =
                format!("{:.2}×", reports[0].records_per_second / report.records_per_second);
            table.add_row([
                title.as_str(),
                name,
                durability,
                &format!("{:.0}", report.records_per_second),
                &format!("{:.2}", report.p50_ms),
                &format!("{:.2}", report.p99_ms),
                if index == 0 { "" } else { &ratio },
            ]);
        }
    }
    println!("{table}");
    Ok(())
}
