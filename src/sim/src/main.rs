//! Runs a cluster from a seed, with simulated time, disks and network, and checks what its clients
//! were told. `docs/contributing.md` says how to use it.

mod calls;
mod cluster;
mod faults;
mod idle;
mod kernel;
mod run;
mod scenarios;

use std::{
    ops::Range,
    process::{Command, ExitCode},
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use clap::Parser;

#[derive(Clone, Debug, Parser)]
#[command(about = "Runs a cluster of mq from a seed, with simulated time, disks and network")]
struct Args {
    /// One seed, or a range such as 0..100
    #[arg(value_parser = parse_seeds)]
    seeds: Range<u64>,
    /// How many rounds of faults each seed has
    #[arg(long, default_value_t = 50)]
    rounds: usize,
    /// How many nodes the cluster starts with
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(3..=200))]
    nodes: u8,
    /// How many data shards it starts with
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    data_shards: u8,
    /// How many partitions it has besides those that are in use, each with one record
    #[arg(long, default_value_t = 0)]
    partitions: u32,
    /// Only these faults [default: a choice for each seed]
    #[arg(long, value_delimiter = ',')]
    faults: Vec<faults::Fault>,
    /// Only these scenarios [default: all]
    #[arg(long, value_delimiter = ',', value_parser = scenarios::names())]
    scenarios: Vec<String>,
    /// Print the log of the nodes, the faults and the scenarios
    #[arg(long)]
    log: bool,
    /// How many seeds run at once [default: one for each core]
    #[arg(long)]
    jobs: Option<usize>,
}

/// Set for the process that runs one seed, to that seed and the number of its job.
const CHILD: &str = "MQ_SIM_RUN";

fn parse_seeds(text: &str) -> Result<Range<u64>, std::num::ParseIntError> {
    match text.split_once("..") {
        Some((start, end)) => Ok(start.parse()?..end.parse()?),
        None => text.parse().map(|seed: u64| seed..seed.saturating_add(1)),
    }
}

fn main() -> ExitCode {
    let args = Args::parse();
    let own = std::env::var(CHILD).unwrap_or_default();
    if let Some((Ok(seed), Ok(job))) = own.split_once(' ').map(|(a, b)| (a.parse(), b.parse())) {
        calls::use_one_core(job);
        calls::heap::reserve();
        run::simulate(seed, &args);
    }
    let (seeds, failed, started) =
        (Mutex::new(args.seeds.clone()), AtomicU64::new(0), Instant::now());
    let jobs = args.jobs.unwrap_or(std::thread::available_parallelism().map_or(1, Into::into));
    std::thread::scope(|scope| {
        for job in 0..jobs {
            let (next, failed) = (|| seeds.lock().ok()?.next(), &failed);
            scope.spawn(move || {
                while let Some(seed) = next() {
                    failed.fetch_add((!passes(seed, job)).into(), Relaxed);
                }
            });
        }
    });
    let (count, failed) = (args.seeds.count(), failed.into_inner());
    let seconds = started.elapsed().as_secs();
    eprintln!("{failed} of {count} seeds failed, with {} rounds each, in {seconds} s", args.rounds);
    if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// A crashed node's threads and memory are never freed, so each seed has a process of its own.
fn passes(seed: u64, job: usize) -> bool {
    let mut command = Command::new(std::env::current_exe().expect("the program has a path"));
    // The nodes would take `MQ_` variables for their settings.
    command.args(std::env::args_os().skip(1)).env_clear().env(CHILD, format!("{seed} {job}"));
    command.env("MQ_FAULT_DIR", "/outside/faults/$HOST");
    let status = command.status().expect("the program can be started again");
    if status.code().is_none() {
        println!("seed {seed} FAILED: {status}");
    }
    status.success()
}
