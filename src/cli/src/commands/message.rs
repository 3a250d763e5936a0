//! `mq cli trace` and `mq cli message`.

use std::io::Write;

use anyhow::Result;
use clap::{Args, Subcommand};
use mq_client::{
    Client, Fate, History, HistoryStep, MessageQuery, NewStep, Time, TraceQuery, build,
};

use super::LARGEST_PAGE;
use crate::{
    output::{self, Output},
    values,
};

#[derive(Debug, Args)]
pub struct Trace {
    /// The message's id; for a trace, also a correlation id
    message_id: String,
    /// Only what happened in this stream
    #[arg(long)]
    stream: Option<String>,
}

#[derive(Debug, Subcommand)]
pub enum MessageCommand {
    /// Find records across streams, oldest first
    Search(Box<Search>),
    /// Add a step of your own to a message's history; --reason says more
    Note {
        #[command(flatten)]
        message: Trace,
        /// Its name, such as charged
        step: String,
    },
}

#[derive(Debug, Args)]
pub struct Search {
    /// With this message id
    #[arg(long, value_name = "ID")]
    message_id: Option<String>,
    /// With this correlation id, which gives a whole conversation
    #[arg(long, value_name = "ID")]
    correlation_id: Option<String>,
    /// Of this type; * matches one dotted part and > the rest
    #[arg(long = "type", value_name = "PATTERN")]
    record_type: Option<String>,
    /// With this key
    #[arg(long)]
    key: Option<String>,
    /// Only in this stream
    #[arg(long)]
    stream: Option<String>,
    /// From this time, or this long ago
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    since: Option<Time>,
    /// Up to just before this time
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    until: Option<Time>,
    /// Show test messages too
    #[arg(long)]
    include_test: bool,
    /// Stop after this many
    #[arg(long, short = 'n', value_name = "N", default_value_t = 1000)]
    count: u32,
}

impl MessageCommand {
    pub async fn run(self, client: &Client, output: Output, reason: Option<String>) -> Result<()> {
        match self {
            Self::Search(search) => search.run(client, output).await,
            Self::Note { message: Trace { message_id, stream }, step } => output.show(
                &client.add_step(&message_id, &build!(NewStep { step, stream, reason })).await?,
                |it| format!("Added {} at {}.", it.step, it.stream),
            ),
        }
    }
}

impl Search {
    async fn run(self, client: &Client, output: Output) -> Result<()> {
        let Self {
            message_id,
            correlation_id,
            record_type,
            key,
            stream,
            since,
            until,
            include_test,
            mut count,
        } = self;
        let mut query = build!(MessageQuery {
            message_id,
            correlation_id,
            record_type,
            key,
            stream,
            from: since,
            to: until,
            include_test: Some(include_test)
        });
        while count > 0 {
            let page = client.search(&query.clone().max_records(count.min(LARGEST_PAGE))).await?;
            output::to_stdout(|out| {
                page.records.iter().try_for_each(|it| {
                    let described = || {
                        output::printable(&format!(
                            "{}  {}  {}",
                            output::or_dash(it.stream.as_ref()),
                            it.message_id,
                            output::describe_record(it)
                        ))
                    };
                    writeln!(
                        out,
                        "{}",
                        if output.json { output::json_line(it)? } else { described() }
                    )
                })
            })?;
            (count, query.page) = (count.saturating_sub(page.records.len() as u32), page.next_page);
            if query.page.is_none() {
                return Ok(());
            }
        }
        output::note("There are more; narrow the search, or raise --count.");
        Ok(())
    }
}

impl Trace {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let mut query = build!(TraceQuery { id: self.message_id, stream: self.stream });
        loop {
            let page = client.trace(&query).await?;
            if page.total == 0 {
                // The broker's own error has the words and the code for this.
                let only = build!(mq_client::HistoryQuery { stream: query.stream });
                return output.show(&client.history(&query.id, &only).await?, describe);
            }
            for history in &page.messages {
                let title = || format!("Message {}\n\n", output::printable(&history.message_id));
                let is_alone = page.total == 1 && history.message_id == query.id;
                output.show(history, |it| {
                    if is_alone { describe(it) } else { title() + &describe(it) + "\n" }
                })?;
            }
            query.page = page.next_page;
            if query.page.is_none() {
                return Ok(());
            }
        }
    }
}

fn describe(history: &History) -> String {
    let step = |it: &HistoryStep| {
        let who = it.principal.as_ref().or(it.consumer_id.as_ref()).map(|who| format!("by {who}"));
        let details: Vec<_> =
            [who, it.attempt.map(|number| format!("attempt {number}")), it.reason.clone()]
                .into_iter()
                .flatten()
                .collect();
        [
            output::time(it.at),
            it.step.clone(),
            it.component.clone(),
            format!("{} {}:{}", it.stream, it.partition, it.offset),
            details.join(", "),
        ]
    };
    let fate = |it: &Fate| {
        let until = it.until.map(|at| format!(" Until {}.", output::time(at))).unwrap_or_default();
        let cause = it.waiting_for.as_ref().filter(|cause| **cause != it.fate);
        [
            it.component.clone(),
            format!("{}:{}", it.partition, it.offset),
            [Some(&it.fate), cause]
                .into_iter()
                .flatten()
                .cloned()
                .collect::<Vec<_>>()
                .join(": ")
                .replace('_', " "),
            output::or_dash(it.at.map(output::time)),
            it.reason.clone() + &until,
        ]
    };
    let fates = history.records.iter().chain(&history.fates).map(fate);
    let fates = output::table(["WHO", "RECORD", "FATE", "AT", "WHY"], fates);
    let steps = history.steps.iter().map(step);
    match history.steps.is_empty() {
        true => fates,
        false => format!(
            "{}\n\n{fates}",
            output::table(["AT", "STEP", "COMPONENT", "RECORD", "DETAIL"], steps)
        ),
    }
}
