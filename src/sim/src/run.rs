//! One seed's run: rounds of faults under load, and then the check.

use std::{backtrace::Backtrace, fmt::Display, io, panic, path::Path, time::Duration};

use fastrand::Rng;
use mq_harness::{
    eventually,
    faults::{Clients, read_every_node},
    files_in,
};
use tracing::Level;
use tracing_subscriber::{Layer, filter::filter_fn, layer::SubscriberExt, util::SubscriberInitExt};

use crate::{
    Args,
    cluster::Cluster,
    faults::Faults,
    idle,
    kernel::{self, SECOND},
    scenarios::Scenarios,
};

const PACE: Duration = Duration::from_millis(500);

/// Prints the verdict, and ends the process.
pub fn simulate(seed: u64, args: &Args) -> ! {
    let prints_log = args.log;
    start_logging();
    // A panic is a failure wherever it happens, even if a supervisor would restart the actor.
    panic::set_hook(Box::new(move |panic| {
        // The store catches those of sled.
        if panic.location().is_some_and(|it| it.file().contains("/sled-")) {
            return;
        }
        kernel::leave();
        let trace = if prints_log { Backtrace::force_capture().to_string() } else { String::new() };
        kernel::with(|it| it.print(trace.as_bytes()));
        end(seed, prints_log, Err(panic))
    }));
    kernel::begin(seed);
    // This thread has already drawn its hash keys, from the real system.
    let outcome = std::thread::scope(|scope| scope.spawn(|| run(seed, args)).join());
    end(seed, prints_log, outcome.unwrap_or_else(|_| Err("it panicked".into())))
}

/// The log is always made, so that asking for it does not change the run.
fn start_logging() {
    let filter = filter_fn(|it| {
        it.is_event() && it.target().starts_with("mq_") && *it.level() <= Level::DEBUG
    });
    // The kernel adds the time and the host.
    let logs = tracing_subscriber::fmt::layer().without_time().with_ansi(false).with_target(false);
    tracing_subscriber::registry().with(logs.with_writer(io::stderr).with_filter(filter)).init();
}

fn end(seed: u64, prints_log: bool, outcome: Result<String, impl Display>) -> ! {
    kernel::leave();
    let (log, now, digest) = kernel::with(|it| (it.take_log(), it.now(), it.digest()));
    let (log, seconds) = (if prints_log { &log } else { "" }, now / SECOND);
    match &outcome {
        Ok(summary) => println!("{log}seed {seed} passed in {seconds} s, {digest:016x}: {summary}"),
        Err(cause) => {
            let cause = cause.to_string().replace('\n', " ");
            println!("{log}seed {seed} FAILED at {seconds} s, {digest:016x}: {cause}");
        }
    }
    std::process::exit(outcome.is_err().into())
}

fn run(seed: u64, args: &Args) -> Result<String, String> {
    let mut cluster = Cluster::start(args.nodes, args.data_shards);
    idle::fill(&cluster.nodes(), args.partitions);
    let mut faults = Faults::new(Rng::with_seed(seed), &args.faults);
    let clients = Clients::new(&cluster.nodes(), PACE);
    let scenarios = Scenarios::new(&clients, cluster.other_site(), &args.scenarios);
    clients.work_during(|| {
        scenarios.play_during(|| {
            for round in 0..args.rounds {
                faults.play_round(round, &mut cluster);
                clients.use_nodes(&cluster.nodes());
                cluster.await_progress(&clients);
            }
            cluster.settle();
        });
    });
    eventually("no node is held back", || files_in(Path::new("/outside/faults"), "").is_empty());
    cluster.calm_down();
    clients.drain();
    idle::check(&cluster.nodes(), args.partitions);
    let (contents, played) = (read_every_node(&cluster.nodes(), true), scenarios.finished());
    let history = clients.into_history();
    let (records, acks) = (history.acknowledged.len(), history.settled.len());
    match history.check(&contents) {
        found if found.is_empty() => {
            Ok(format!("{records} records, {acks} acks, {played} scenarios"))
        }
        found => Err(format!("{found:?}")),
    }
}
