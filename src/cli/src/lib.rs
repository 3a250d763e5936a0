//! The command line: `mq serve`, `mq demo`, `mq cli`, `mq storage`, `mq bench` and `mq completions`.

mod bench;
mod commands;
mod definitions;
mod demo;
mod input;
mod output;
mod removal;
mod storage;
mod target;
mod values;

use std::{io::Write, process::ExitCode};

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

const EXIT_CODES: &str = "Exit codes: 0 done; 1 refused or failed; 2 wrong usage; \
                          3 a retry may work, as when the broker is unreachable.";

/// A message broker that never loses an acknowledged message
#[derive(Debug, Parser)]
#[command(name = "mq", version, after_help = EXIT_CODES)]
struct Arguments {
    #[command(subcommand)]
    mode: Mode,
}

#[derive(Debug, Subcommand)]
enum Mode {
    /// Run the broker
    #[command(long_about = None)]
    Serve(Box<mq_server::ServeArgs>),
    /// Run a throwaway broker with orders flowing through it, to look at in the console
    Demo(demo::Demo),
    /// Use and operate a running broker
    #[command(after_help = EXIT_CODES)]
    Cli(Box<commands::Cli>),
    /// Inspect, verify, repair or restore the data directory of a broker that is stopped
    Storage(storage::Storage),
    /// Measure how fast a broker takes publishes, in temporary streams
    Bench(Box<bench::Bench>),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

/// A failure that a later try may not meet.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Transient(String);

pub fn main() -> ExitCode {
    let Err(error) = run(Arguments::parse().mode) else { return ExitCode::SUCCESS };
    if error.is::<output::ReaderGone>() {
        return ExitCode::SUCCESS;
    }
    output::note(format_args!("error: {error:#}"));
    let is_transient =
        error.is::<Transient>() || error.downcast_ref().is_some_and(mq_client::Error::is_transient);
    ExitCode::from(if is_transient { 3 } else { 1 })
}

fn run(mode: Mode) -> Result<()> {
    match mode {
        Mode::Serve(args) => Ok(mq_server::serve(*args, drop)?),
        Mode::Demo(demo) => demo.run(),
        Mode::Cli(cli) => block_on(cli.run()),
        Mode::Storage(storage) => storage.run(),
        Mode::Bench(bench) => block_on(bench.run()),
        Mode::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "mq", &mut script);
            output::to_stdout(|out| out.write_all(&script))
        }
    }
}

/// One worker keeps leases and sends batches while the main thread waits on stdin or stdout.
fn block_on(command: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let outcome = runtime.block_on(command);
    runtime.shutdown_background();
    outcome
}

/// Ends on Ctrl-C or SIGTERM. From this call on, neither ends the process by itself.
fn interruption() -> std::io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_arguments_are_consistent() {
        Arguments::command().debug_assert();
    }
}
