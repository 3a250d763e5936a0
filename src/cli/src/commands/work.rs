//! `mq cli work`.

use std::{
    collections::HashSet,
    ffi::OsString,
    io::{self, Write},
    process::{ExitStatus, Stdio},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use mq_client::{Client, Delivery, Failure, WorkerOptions};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::{Child, ChildStderr, Command},
    sync::mpsc,
};

use super::subscription::SubscriptionName;
use crate::{
    output::{self, Output},
    values,
};

/// How much of the end of a command's standard error goes into the reason for its failure.
const REASON_BYTES: usize = 800;
/// How long to keep reading standard error after a command exits, since a child of it may hold that open.
const LAST_WORDS: Duration = Duration::from_millis(200);

#[derive(Debug, Args)]
#[command(
    after_help = "The command gets the payload on its standard input, or with --json the whole record. \
    Its environment has MQ_STREAM, MQ_PARTITION, MQ_OFFSET, MQ_MESSAGE_ID, MQ_ATTEMPT, MQ_KEY and MQ_TYPE."
)]
pub struct Work {
    #[command(flatten)]
    name: SubscriptionName,
    /// How many commands run at once
    #[arg(long, short, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=1000))]
    concurrency: u16,
    /// Stop once no record is ready, rather than wait for more; exit 1 if a job failed
    #[arg(long)]
    drain: bool,
    /// An exit code that makes the record a dead letter at once; may be repeated
    #[arg(long, value_name = "CODE", value_parser = value_parser!(i32).range(1..=255))]
    reject_on: Vec<i32>,
    /// How long running commands get to finish after Ctrl-C or SIGTERM
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = values::duration)]
    grace: Duration,
    /// This worker's name [default: a random one]
    #[arg(long, value_name = "ID")]
    consumer_id: Option<String>,
    /// The program and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// A command in a process group of its own, which Ctrl-C does not reach. Dropping it ends the group.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(group) = self.0.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}

impl Work {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let subscription = self.name.of(client);
        // Fail at once if the broker is unreachable. The worker itself would keep retrying.
        subscription.info().await?;
        let mut options = WorkerOptions::default()
            .concurrency(self.concurrency.into())
            .shutdown_grace(self.grace)
            .stop_at_end(self.drain);
        if let Some(id) = &self.consumer_id {
            options = options.consumer_id(id);
        }
        let (work, (cannot_run, mut causes), mut cause) = (Arc::new(self), mpsc::channel(1), None);
        // A job counts as failed until it succeeds, so one whose lease ran out counts too.
        let failed = Arc::new(Mutex::new(HashSet::new()));
        let handler = |delivery: Delivery| {
            let (place, failed) =
                ((delivery.record.partition, delivery.record.offset), Arc::clone(&failed));
            failed.lock().extend(work.drain.then_some(place));
            let job = Arc::clone(&work).handle(delivery, output, cannot_run.clone());
            async move { job.await.inspect(|()| _ = failed.lock().remove(&place)) }
        };
        let interruption = crate::interruption()?;
        let shutdown = async {
            tokio::select! {
                () = interruption => {}
                error = causes.recv() => cause = error,
            }
        };
        let report = subscription.worker(options).run(handler, shutdown).await?;
        cause.map_or(Ok(()), Err).with_context(|| format!("cannot run {:?}", work.command[0]))?;
        // Standard output belongs to the command.
        output::note(match output.json {
            true => output::json_line(&report)?,
            false => format!(
                "{} acked, {} failed, {} rejected, {} released.",
                report.acked, report.nacked, report.rejected, report.released
            ),
        });
        let failed = failed.lock().len() as u64;
        ensure!(failed == 0, "{} failed", output::count(failed, "job"));
        if work.drain
            && let info = subscription.info().await?
            && info.paused
            && info.ready > 0
        {
            let left = output::count(info.ready, "job");
            return Err(
                crate::Transient(format!("the subscription is paused, with {left} left")).into()
            );
        }
        Ok(())
    }

    async fn handle(
        self: Arc<Self>,
        delivery: Delivery,
        output: Output,
        cannot_run: mpsc::Sender<io::Error>,
    ) -> Result<(), Failure> {
        let record = &delivery.record;
        let input = if output.json {
            (output::json_line(record)? + "\n").into_bytes()
        } else {
            record.bytes()
        };
        // A program that can't be started is not the record's fault.
        let running = self.start(&delivery).map_err(|error| {
            let _ = cannot_run.try_send(error);
            Failure::release()
        })?;
        let (status, last_words) = running.finish(&input).await?;
        if status.success() {
            return Ok(());
        }
        output::note(format_args!(
            "record {}:{} failed at attempt {}, with {status}",
            record.partition, record.offset, delivery.attempt
        ));
        let reason = if last_words.is_empty() {
            status.to_string()
        } else {
            format!("{status}: {last_words}")
        };
        match status.code().is_some_and(|code| self.reject_on.contains(&code)) {
            true => Err(Failure::reject(reason)),
            false => Err(Failure::retry(reason)),
        }
    }

    fn start(&self, Delivery { attempt, record, .. }: &Delivery) -> io::Result<Running> {
        let variables = [
            ("MQ_STREAM", self.name.stream.clone()),
            ("MQ_PARTITION", record.partition.to_string()),
            ("MQ_OFFSET", record.offset.to_string()),
            ("MQ_MESSAGE_ID", record.message_id.clone()),
            ("MQ_ATTEMPT", attempt.to_string()),
            ("MQ_KEY", record.key.clone().unwrap_or_default()),
            ("MQ_TYPE", record.record_type.clone().unwrap_or_default()),
        ];
        let mut command = Command::new(&self.command[0]);
        // An environment variable can't hold a NUL.
        command
            .args(&self.command[1..])
            .envs(variables.map(|(name, value)| (name, value.replace('\0', "\u{fffd}"))));
        command.stdin(Stdio::piped()).stderr(Stdio::piped()).process_group(0).spawn().map(Running)
    }
}

impl Running {
    async fn finish(mut self, input: &[u8]) -> io::Result<(ExitStatus, String)> {
        let (stdin, stderr, mut tail) = (self.0.stdin.take(), self.0.stderr.take(), Vec::new());
        let status = {
            // A command need not read its input.
            let feed = async move { stdin?.write_all(input).await.ok() };
            let mut pipes =
                std::pin::pin!(async { tokio::join!(feed, pass_on(stderr, &mut tail)) });
            tokio::select! {
                _ = &mut pipes => self.0.wait().await?,
                status = self.0.wait() => {
                    let _ = tokio::time::timeout(LAST_WORDS, pipes).await;
                    status?
                }
            }
        };
        Ok((status, String::from_utf8_lossy(&tail).trim().to_owned()))
    }
}

/// Copies a command's standard error to ours, and keeps the end of it in `tail`.
async fn pass_on(stderr: Option<ChildStderr>, tail: &mut Vec<u8>) -> Option<()> {
    let (mut stderr, mut chunk) = (stderr?, [0; 4096]);
    while let Ok(length @ 1..) = stderr.read(&mut chunk).await {
        let _ = io::stderr().write_all(&chunk[..length]);
        tail.extend_from_slice(&chunk[..length]);
        tail.drain(..tail.len().saturating_sub(REASON_BYTES));
    }
    Some(())
}
