//! `mq cli publish`.

use std::{ffi::OsString, io::IsTerminal, os::unix::ffi::OsStringExt, path::PathBuf};

use anyhow::{Context, Result, anyhow};
use clap::Args;
use mq_client::{
    Client, DurabilityMode, NewRecord, Pending, ProducerOptions, PublishRequest, Time,
};
use tokio::sync::mpsc;

use crate::{
    input::{Format, Line, Lines},
    output::{self, Output},
    values,
};

/// Lines that have been read and not yet answered. The producer's buffer bounds their bytes.
const LINES_IN_FLIGHT: usize = 8192;

#[derive(Debug, Args)]
pub struct Publish {
    /// The stream's name
    stream: String,
    /// The payload of one record; without it, --file or standard input is read
    #[arg(conflicts_with = "file", allow_negative_numbers = true)]
    payload: Option<OsString>,
    /// Publish this file; - is standard input
    #[arg(long, short)]
    file: Option<PathBuf>,
    /// How to read the input [default: jsonl for a .jsonl or .ndjson file, otherwise lines]
    #[arg(long, ignore_case = true)]
    format: Option<Format>,
    /// Begin at this line of the input, as after a failure
    #[arg(long, value_name = "N", default_value_t = 1, conflicts_with = "payload")]
    from_line: u64,
    /// local-append, local-fsync or quorum
    #[arg(long, default_value = "quorum", value_name = "MODE")]
    durability: DurabilityMode,
    #[command(flatten)]
    labels: Labels,
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Each record")]
struct Labels {
    /// A repeat of this id stores nothing; lines of an input get ID-1, ID-2 and so on
    #[arg(long, value_name = "ID")]
    message_id: Option<String>,
    /// Records with the same key go to the same partition
    #[arg(long)]
    key: Option<String>,
    /// A dotted type, such as orders.created
    #[arg(long = "type", value_name = "TYPE")]
    record_type: Option<String>,
    /// May be repeated
    #[arg(long = "header", value_name = "NAME=VALUE", value_parser = values::header)]
    headers: Vec<(String, String)>,
    /// Ties a reply to its request
    #[arg(long, value_name = "ID")]
    correlation_id: Option<String>,
    /// Where a reply should go
    #[arg(long, value_name = "STREAM")]
    reply_to: Option<String>,
    /// Publish to this partition, whatever the key
    #[arg(long, value_name = "N")]
    partition: Option<u32>,
    /// Store the record only if it gets this offset
    #[arg(long, value_name = "N", requires = "payload")]
    expected_offset: Option<u64>,
    /// 0 to 9, where 9 is first
    #[arg(long, value_name = "N")]
    priority: Option<u8>,
    /// How long until it is due
    #[arg(long, value_name = "DURATION", value_parser = values::milliseconds)]
    delay: Option<u64>,
    /// When it is due, as in 2030-01-31T12:00:00Z, 2030-01-31 (UTC) or 15m (from now)
    #[arg(long, value_name = "TIME", conflicts_with = "delay", value_parser = values::future_time)]
    deliver_at: Option<Time>,
    /// How long until it expires
    #[arg(long, value_name = "DURATION", value_parser = values::milliseconds)]
    ttl: Option<u64>,
}

impl Labels {
    /// Fills in the fields that `record` does not have.
    fn apply(&self, mut record: NewRecord, line: Option<u64>) -> NewRecord {
        let numbered = |id: &String| line.map_or_else(|| id.clone(), |line| format!("{id}-{line}"));
        record.message_id = record.message_id.or_else(|| self.message_id.as_ref().map(numbered));
        record.key = record.key.or_else(|| self.key.clone());
        record.record_type = record.record_type.or_else(|| self.record_type.clone());
        record.correlation_id = record.correlation_id.or_else(|| self.correlation_id.clone());
        record.reply_to = record.reply_to.or_else(|| self.reply_to.clone());
        record.partition = record.partition.or(self.partition);
        record.expected_offset = record.expected_offset.or(self.expected_offset);
        record.priority = record.priority.or(self.priority);
        record.ttl_ms = record.ttl_ms.or(self.ttl);
        if record.delay_ms.is_none() && record.deliver_at.is_none() {
            (record.delay_ms, record.deliver_at) = (self.delay, self.deliver_at);
        }
        for (name, value) in &self.headers {
            record
                .headers
                .get_or_insert_default()
                .entry(name.clone())
                .or_insert_with(|| value.clone());
        }
        record
    }
}

#[derive(Debug, Default, serde::Serialize)]
struct Summary {
    stream: String,
    published: u64,
    /// How many of those the stream had already.
    duplicates: u64,
    /// The first line that was not published, if any.
    failed_line: Option<u64>,
}

impl Publish {
    pub async fn run(mut self, client: &Client, output: Output) -> Result<()> {
        let Some(payload) = self.payload.take() else {
            return self.publish_input(client, output).await;
        };
        let record = self
            .format
            .unwrap_or(Format::Whole)
            .parse(payload.into_vec())
            .context("the payload")?;
        let request =
            PublishRequest::from(self.labels.apply(record, None)).durability_mode(self.durability);
        output.show(&client.publish(&self.stream, request).await?, |receipt| {
            let (verb, id) = (
                if receipt.duplicate { "Already stored" } else { "Published" },
                output::printable(&receipt.message_id),
            );
            format!(
                "{verb} in {} at partition {}, offset {} (message id {id}).",
                receipt.stream, receipt.partition, receipt.offset
            )
        })
    }

    async fn publish_input(self, client: &Client, output: Output) -> Result<()> {
        let path = self.file.as_deref().filter(|path| *path != "-");
        let lines =
            Lines::open(path, self.format.or(path.map(Format::of_file)).unwrap_or(Format::Lines))?;
        let partitions = client.stream(&self.stream).await?.partitions;
        let has_place = self.labels.key.is_some() || self.labels.partition.is_some();
        if partitions > 1
            && !has_place
            && !output.json
            && !matches!(self.format, Some(Format::Records | Format::Whole))
        {
            output::note(format_args!(
                "note: the stream has {partitions} partitions, so the lines keep their order only with --key or --partition"
            ));
        }
        let bar = match lines.total_bytes {
            _ if path.is_none() && std::io::stdin().is_terminal() => {
                output::note("Type a record on each line, and end with Ctrl-D.");
                indicatif::ProgressBar::hidden()
            }
            Some(total) => output::progress(
                Some(total),
                "{wide_bar} {binary_bytes}/{binary_total_bytes}, {eta} left",
            ),
            None => output::progress(None, "{spinner} {binary_bytes} published"),
        };

        let mut sent = self.start_sending(client, lines);
        let mut summary = Summary { stream: self.stream.clone(), ..Summary::default() };
        let mut failure = None;
        // After a failure, lines that were sent with the bad one may yet turn out to be stored.
        while let Some((number, end_byte, pending)) = sent.recv().await {
            match async { anyhow::Ok(pending?.await?) }.await {
                Ok(stored) => {
                    summary.published += 1;
                    summary.duplicates += u64::from(stored.duplicate);
                    bar.set_position(end_byte);
                }
                Err(error) => {
                    failure.get_or_insert((number, summary.published, error));
                    sent.close();
                }
            }
        }
        drop(bar);
        if failure.is_none() && summary.published == 0 && self.from_line > 1 {
            output::note(format_args!(
                "warning: the input has no record from line {} on",
                self.from_line
            ));
        }
        summary.failed_line = failure.as_ref().map(|(line, ..)| *line);
        let shown =
            if failure.is_none() || output.json { output.show(&summary, describe) } else { Ok(()) };
        let Some((line, before, error)) = failure else { return shown };
        let input = path.map_or_else(|| "standard input".to_owned(), |path| format!("{path:?}"));
        Err(explain_failure(error, &input, line, before, summary.published - before))
    }

    /// Reads on a thread of its own, since standard input may block for as long as it likes.
    fn start_sending(
        &self,
        client: &Client,
        lines: Lines,
    ) -> mpsc::Receiver<(u64, u64, Result<Pending>)> {
        let options =
            ProducerOptions::default().durability_mode(self.durability).stop_on_error(true);
        let (producer, labels, from_line) =
            (client.producer(&self.stream, options), self.labels.clone(), self.from_line);
        let is_numbered = self.format != Some(Format::Whole);
        let (sender, receiver) = mpsc::channel(LINES_IN_FLIGHT);
        let runtime = tokio::runtime::Handle::current();
        std::thread::spawn(move || {
            for Line { number, end_byte, record } in lines.starting_at(from_line) {
                let record =
                    record.map(|record| labels.apply(record, is_numbered.then_some(number)));
                let pending = record.map(|record| runtime.block_on(producer.send(record)));
                if sender.blocking_send((number, end_byte, pending)).is_err() {
                    return;
                }
            }
        });
        receiver
    }
}

fn describe(summary: &Summary) -> String {
    let repeats = match summary.duplicates {
        0 => String::new(),
        duplicates => format!(" ({duplicates} had been stored before)"),
    };
    format!(
        "Published {} to {}{repeats}.",
        output::count(summary.published, "record"),
        summary.stream
    )
}

fn explain_failure(
    error: anyhow::Error,
    input: &str,
    line: u64,
    before: u64,
    after: u64,
) -> anyhow::Error {
    let is_unknown = error.downcast_ref().is_some_and(mq_client::Error::is_outcome_unknown);
    let rest = match (is_unknown, after) {
        (true, _) => "this line and some after it may be stored".to_owned(),
        (false, 0) => format!("go on with --from-line {line}"),
        (false, _) => format!("{after} after it were, in other partitions"),
    };
    let done = match before {
        0 => "no record before it was".to_owned(),
        1 => "the 1 record before it was".to_owned(),
        _ => format!("the {before} records before it were"),
    };
    // Drop the record's index in its batch from the message, where it could be mistaken for the line number.
    let error = match error.downcast_ref::<mq_client::Error>() {
        Some(refusal) if !refusal.is_transient() => {
            anyhow!("{}", refusal.to_string().trim_start_matches("records[0]: "))
        }
        _ => error,
    };
    error.context(format!("line {line} of {input} failed ({done} published; {rest})"))
}
