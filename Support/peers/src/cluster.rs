//! Three nodes of mq beside three of JetStream. It starts them itself, since it has to kill their leaders.

use std::{
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use mq_bench::{Load, MqTarget};
use mq_client::{Client, NewRecord, StreamSettings};

use crate::{
    median_run, mq_target, nats,
    nodes::{Node, addresses, settle, start, start_mq},
    sync_disks, wait_until,
};

/// A try that takes longer is given up for a new one.
const TRY: Duration = Duration::from_millis(100);
/// An outage that is not over by then counts as this long.
const LONGEST_OUTAGE: Duration = Duration::from_secs(30);
const IDLE_STREAMS: usize = 1000;
const IDLE_FOR: Duration = Duration::from_secs(30);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The mq to run
    #[arg(long)]
    pub mq: PathBuf,
    /// An empty directory for the data
    #[arg(long)]
    pub work: PathBuf,
    /// How many runs each figure is the median of
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    pub runs: u8,
}

/// Kills `leader`, and gives the seconds until another node acknowledges a record. Then it starts it again.
async fn time_failover(
    nodes: &mut [Node],
    leader: &str,
    publish: impl AsyncFn(&str) -> Result<()>,
) -> Result<f64> {
    let victim =
        nodes.iter().position(|it| it.name == leader).context("the stream has no leader")?;
    let survivor = nodes[(victim + 1) % 3].address.clone();
    wait_until("writes are taken", async || {
        Ok(matches!(tokio::time::timeout(TRY, publish(&survivor)).await, Ok(Ok(()))))
    })
    .await?;
    nodes[victim].kill()?;
    let killed = Instant::now();
    while killed.elapsed() < LONGEST_OUTAGE
        && !matches!(tokio::time::timeout(TRY, publish(&survivor)).await, Ok(Ok(())))
    {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let seconds = killed.elapsed().as_secs_f64();
    eprintln!("{:?} was away for {seconds:.2} s", nodes[victim].command.get_program());
    nodes[victim].process = nodes[victim].command.spawn()?;
    Ok(seconds)
}

async fn idle_percent(client: &Client, nodes: &[Node]) -> Result<f64> {
    for name in (0..IDLE_STREAMS).map(|number| format!("idle-{number}")) {
        client.create_stream(&name, &StreamSettings::default()).await?;
        client.publish(&name, NewRecord::text("one")).await?;
    }
    tokio::time::sleep(IDLE_FOR / 2).await;
    let used = || nodes.iter().map(Node::cpu_seconds).collect::<Result<Vec<_>>>();
    let before = used()?;
    tokio::time::sleep(IDLE_FOR).await;
    Ok(100.0 * used()?.iter().zip(before).map(|(after, before)| after - before).fold(0.0, f64::max)
        / IDLE_FOR.as_secs_f64())
}

async fn start_jetstream(data: &Path) -> Result<Vec<Node>> {
    let nodes = start(3, |name, address, own, all| {
        let routes = all.iter().map(|it| format!("nats://{it}")).collect::<Vec<_>>().join(",");
        let mut command = Command::new("nats-server");
        command
            .args(["--jetstream", "--name", name, "--cluster_name", "bench"])
            .args(["--addr", "127.0.0.1", "--port", address.trim_start_matches("127.0.0.1:")])
            .args(["--cluster", &format!("nats://{own}"), "--routes", &routes, "--store_dir"])
            .arg(data.join(name));
        command
    })?;
    wait_until("JetStream has formed", async || {
        let formed = tokio::time::timeout(10 * TRY, nats::is_formed(&nodes[0].address)).await;
        Ok(matches!(formed, Ok(Ok(true))))
    })
    .await?;
    Ok(nodes)
}

/// Each run has new nodes, because a stream may stop taking writes after a few deaths in a row.
async fn time_jetstream_failover(data: &Path) -> Result<f64> {
    let mut nodes = start_jetstream(data).await?;
    nats::create_stream(&nodes[0].address, 3).await?;
    let mut leader = String::new();
    wait_until("JetStream has settled", async || {
        let found = tokio::time::timeout(10 * TRY, nats::settled_leader(&nodes[0].address)).await;
        Ok(found.is_ok_and(|found| found.map(|name| leader = name).is_ok()))
    })
    .await?;
    time_failover(&mut nodes, &leader, nats::publish_one).await
}

pub async fn compare(args: &Args) -> Result<()> {
    let mut mq = start_mq(&args.mq, &args.work.join("mq"), 3)?;
    let jetstream = start_jetstream(&args.work.join("nats")).await?;
    let client = Client::new(&mq[0].address)?;
    let terms = settle(&client, 3).await?;

    let target = MqTarget { sessions: true, ..mq_target(&addresses(&mq))? };
    let their_nodes = Vec::from_iter(jetstream.iter().map(|it| (&*it.name, &*it.address)));

    println!("| Three nodes | mq | JetStream | mq is |\n|---|---|---|---|");
    for record_bytes in [100, 1024] {
        let load = Load {
            connections: 4,
            batch: 100,
            record_bytes,
            warm_up: Duration::from_millis(500),
            duration: Duration::from_secs(3),
        };
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for _ in 0..args.runs {
            sync_disks()?;
            ours.push(target.measure(&load, std::future::pending::<()>()).await?);
            sync_disks()?;
            theirs.push(nats::measure(&their_nodes, &load).await?);
        }
        let [ours, theirs] =
            [ours, theirs].map(|runs| median_run(crate::Job::Publish, runs).records_per_second);
        println!(
            "| Publish 4 × 100 × {record_bytes} B, records/s | {ours:.0} | {theirs:.0} | {:.2}× |",
            ours / theirs
        );
    }
    let elections = settle(&client, 3).await? - terms;
    drop(jetstream);

    client.create_stream("failover", &StreamSettings::default()).await?;
    let (shard, mut ours, mut theirs) =
        (client.stream("failover").await?.offsets[0].shard as usize, Vec::new(), Vec::new());
    for run in 0..args.runs {
        let leader = client.cluster().await?.shards.swap_remove(shard).leader.unwrap_or_default();
        ours.push(
            time_failover(&mut mq, &leader, async |address| {
                Ok(Client::new(address)?
                    .publish("failover", NewRecord::text("x"))
                    .await
                    .map(drop)?)
            })
            .await?,
        );
        settle(&client, 3).await?;
        theirs.push(time_jetstream_failover(&args.work.join(format!("nats-{run}"))).await?);
    }
    let [ours, theirs] = [ours, theirs].map(|mut runs| {
        runs.sort_by(f64::total_cmp);
        runs[runs.len() / 2]
    });
    println!(
        "| From the leader's `kill -9` until writes resume, s | {ours:.2} | {theirs:.2} | {:.2}× |",
        theirs / ours
    );
    ensure!(
        client.stream("failover").await?.records >= 2 * u64::from(args.runs),
        "mq has lost a record"
    );
    println!("| Elections while publishing | {elections} | | |");
    println!(
        "| {IDLE_STREAMS} idle streams, % of a core on the busiest node | {:.1} | | |",
        idle_percent(&client, &mq).await?
    );
    Ok(())
}
