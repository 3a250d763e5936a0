//! What many AMQP queues cost in memory: lasting ones, and temporary ones that come and go.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::{task::JoinSet, time::interval};

use crate::rabbit::Rabbit;

const CONNECTIONS: u32 = 20;
const LASTING: u32 = 10_000;
const TEMPORARY_PER_SECOND: u32 = 1000;
const CHURN: Duration = Duration::from_secs(20);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Its AMQP listener
    address: String,
    /// Its process
    pid: u32,
    /// Make and drop exclusive queues, instead of making durable ones
    #[arg(long)]
    temporary: bool,
}

/// Gives how many it has made.
async fn work(address: String, connection: u32, is_temporary: bool) -> Result<u32> {
    let (mut client, started) = (Rabbit::connect(&address, 0).await?, Instant::now());
    let (mut turns, mut made) =
        (interval(Duration::from_secs(1) * CONNECTIONS / TEMPORARY_PER_SECOND), 0);
    while if is_temporary { started.elapsed() < CHURN } else { made < LASTING / CONNECTIONS } {
        let name = format!("\x0a{connection:03}-{made:06}").into_bytes();
        client.declare_classic(&name, is_temporary).await?;
        if is_temporary {
            client.delete(&name).await?;
            turns.tick().await;
        }
        made += 1;
    }
    Ok(made)
}

/// Prints the queues made in a second, and the most MiB that were ever resident.
pub async fn measure(args: &Args) -> Result<()> {
    let (started, workers) =
        (Instant::now(), (0..CONNECTIONS).map(|it| work(args.address.clone(), it, args.temporary)));
    let made = JoinSet::from_iter(workers).join_all().await.into_iter().sum::<Result<u32>>()?;
    let status = std::fs::read_to_string(format!("/proc/{}/status", args.pid))?;
    let peak = status.lines().find_map(|it| it.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    let peak_kib: u64 = peak.context("the process has no peak size")?.trim().parse()?;
    println!("{:.0} {}", f64::from(made) / started.elapsed().as_secs_f64(), peak_kib / 1024);
    Ok(())
}
