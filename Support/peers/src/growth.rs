//! What one load costs each node of clusters of 3, 6 and 12.

use std::{collections::BTreeMap, fs, process::Command, time::Duration};

use anyhow::{Context, Result, ensure};
use mq_client::{Client, NewRecord, Producer, ProducerOptions, StreamSettings};
use tokio::time::Instant;

use crate::{
    cluster::Args,
    nodes::{Node, addresses, settle, start_mq},
    sync_disks,
};

const SIZES: [usize; 3] = [3, 6, 12];
const STREAMS: usize = 48;
const BATCH: usize = 100;
const RECORD_BYTES: usize = 1024;
/// Each stream gets a batch this often.
const ROUND: Duration = Duration::from_millis(200);
const WARM_UP_ROUNDS: usize = 10;
const ROUNDS: usize = 60;

/// Megabytes written to disk, megabytes sent and received, and seconds of CPU.
type Cost = [f64; 3];

/// The bytes that each process's open TCP connections have carried, by the kernel's count.
fn network_bytes() -> Result<BTreeMap<u32, f64>> {
    let output = Command::new("ss").args(["-tipnOH", "src", "127.0.0.0/8"]).output()?;
    let mut bytes = BTreeMap::new();
    for line in String::from_utf8(output.stdout)?.lines() {
        let number = |name| line.split(name).nth(1)?.split([' ', ',']).next()?.parse::<u64>().ok();
        if let Some(process) = number("pid=") {
            let carried = [" bytes_sent:", " bytes_received:"].into_iter().filter_map(number);
            *bytes.entry(process as u32).or_default() += carried.sum::<u64>() as f64;
        }
    }
    Ok(bytes)
}

fn costs_so_far(nodes: &[Node]) -> Result<Vec<Cost>> {
    let network = network_bytes()?;
    let cost = |node: &Node| {
        let io = fs::read_to_string(format!("/proc/{}/io", node.process.id()))?;
        let written = io.lines().find_map(|it| it.strip_prefix("write_bytes: "));
        let written: f64 = written.context("the kernel does not count writes")?.parse()?;
        let carried = network.get(&node.process.id()).context("ss does not list a node")?;
        Ok([written / 1e6, carried / 1e6, node.cpu_seconds()?])
    };
    nodes.iter().map(cost).collect()
}

async fn publish(producers: &[Producer], rounds: usize) -> Result<()> {
    let record = NewRecord::text("x".repeat(RECORD_BYTES));
    let mut turns = tokio::time::interval(ROUND / STREAMS as u32);
    for producer in producers.iter().cycle().take(rounds * STREAMS) {
        turns.tick().await;
        for _ in 0..BATCH {
            drop(producer.send(record.clone()).await);
        }
    }
    for producer in producers {
        producer.flush().await?;
    }
    Ok(())
}

/// What each node spends in a second.
async fn measure(args: &Args, size: usize) -> Result<Vec<Cost>> {
    let data = args.work.join("growth");
    let nodes = start_mq(&args.mq, &data, size)?;
    let client = Client::new(&addresses(&nodes))?;
    settle(&client, size).await?;
    let mut producers = Vec::new();
    for name in (0..STREAMS).map(|number| format!("s{number}")) {
        client.create_stream(&name, &StreamSettings::default()).await?;
        producers.push(client.producer(&name, ProducerOptions::default()));
    }
    publish(&producers, WARM_UP_ROUNDS).await?;
    let (before, started) = (costs_so_far(&nodes)?, Instant::now());
    publish(&producers, ROUNDS).await?;
    let length = ROUND * ROUNDS as u32;
    ensure!(started.elapsed() < length.mul_f64(1.1), "{size} nodes did not keep up with the load");
    let after = costs_so_far(&nodes)?;
    drop(nodes);
    fs::remove_dir_all(data)?;
    sync_disks()?;
    let spent = |(after, before): (Cost, Cost)| {
        std::array::from_fn(|it| (after[it] - before[it]) / length.as_secs_f64())
    };
    Ok(after.into_iter().zip(before).map(spent).collect())
}

pub async fn compare(args: &Args) -> Result<()> {
    let mut runs = SIZES.map(|_| Vec::new());
    for _ in 0..args.runs {
        for (size, runs) in SIZES.into_iter().zip(&mut runs) {
            runs.push(measure(args, size).await?);
        }
    }
    let median = |size: usize, of_nodes: &dyn Fn(&[Cost]) -> f64| {
        let mut figures = Vec::from_iter(runs[size].iter().map(|it| of_nodes(it)));
        figures.sort_by(f64::total_cmp);
        figures[figures.len() / 2]
    };
    println!("| | Each of 3 | The busiest of 6 | The busiest of 12 |\n|---|---|---|---|");
    let rows = [("Disk, MB/s", 1.0), ("Network, MB/s", 1.0), ("CPU, % of a core", 100.0)];
    for (row, (title, scale)) in rows.into_iter().enumerate() {
        let mean = median(0, &|nodes| nodes.iter().map(|it| it[row]).sum::<f64>() / 3.0);
        let [six, twelve] = [1, 2].map(|size| {
            let most = median(size, &|nodes| nodes.iter().map(|it| it[row]).fold(0.0, f64::max));
            format!("{:.1} ({:.2})", scale * most, most / mean)
        });
        println!("| {title} | {:.1} | {six} | {twelve} |", scale * mean);
    }
    Ok(())
}
