//! Runs the same loads on mq and its peers, which `Support/Compare-Peers.sh` has started.

mod nats;
mod redis;

use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use comfy_table::{Table, presets::ASCII_MARKDOWN};
use mq_bench::{Load, MqTarget, Report};
use mq_client::{Client, DurabilityMode};

#[derive(Debug, Parser)]
struct Args {
    #[arg(long)]
    mq: String,
    #[arg(long)]
    nats: String,
    /// A Redis with `appendfsync always`
    #[arg(long)]
    redis: String,
    /// The length of each run
    #[arg(long, default_value_t = 3)]
    seconds: u64,
    /// How many runs each figure is the median of
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    runs: u8,
}

#[derive(Clone, Copy, Debug)]
enum Broker {
    Mq,
    JetStream,
    Redis,
}

impl Broker {
    const ALL: [Self; 3] = [Self::Mq, Self::JetStream, Self::Redis];

    fn name_and_durability(self) -> [&'static str; 2] {
        match self {
            Self::Mq => ["mq", "synced before each ack"],
            Self::JetStream => ["JetStream", "not synced (its default)"],
            Self::Redis => ["Redis Streams", "synced before each ack"],
        }
    }

    async fn measure(self, args: &Args, load: &Load) -> Result<Report> {
        match self {
            Self::Mq => {
                let target = MqTarget {
                    client: Client::new(&args.mq)?,
                    durability_mode: DurabilityMode::Quorum,
                    streams: 1,
                };
                target.measure(load, std::future::pending::<()>()).await
            }
            Self::JetStream => nats::measure(&args.nats, load).await,
            Self::Redis => redis::measure(&args.redis, load).await,
        }
    }
}

/// Each broker's median run. They take turns, so that a slow spell of the machine hits all alike.
async fn medians(args: &Args, load: &Load) -> Result<[Report; 3]> {
    let mut reports = [const { Vec::new() }; 3];
    for _ in 0..args.runs {
        for (broker, reports) in Broker::ALL.into_iter().zip(&mut reports) {
            // What one broker left unsynced must not be written out during another's run.
            std::process::Command::new("sync").status()?;
            reports.push(broker.measure(args, load).await?);
        }
    }
    Ok(reports.map(|mut runs| {
        runs.sort_by(|first, second| {
            first.records_per_second.total_cmp(&second.records_per_second)
        });
        runs[runs.len() / 2]
    }))
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args = Args::parse();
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
    for (connections, batch, record_bytes) in [(4, 100, 100), (4, 100, 1024), (64, 1, 100)] {
        let (warm_up, duration) = (Duration::from_millis(500), Duration::from_secs(args.seconds));
        let title = format!("{connections} connections × {batch} × {record_bytes} B");
        eprintln!("measuring {title}");
        let reports =
            medians(&args, &Load { connections, batch, record_bytes, warm_up, duration }).await?;
        for (broker, report) in Broker::ALL.into_iter().zip(reports) {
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
                if matches!(broker, Broker::Mq) { "" } else { &ratio },
            ]);
        }
    }
    println!("{table}");
    Ok(())
}
