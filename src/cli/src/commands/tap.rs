//! `mq cli tap`.

use anyhow::Result;
use clap::{Args, Subcommand};
use futures_util::StreamExt;
use mq_client::{Client, Error, StartAt, TailQuery, TapSettings, build};

use super::{
    flow::{FlowCommand, describe},
    read::warn_of_gap,
};
use crate::{
    output::Output,
    values::{self, FilterArgs, PayloadArgs},
};

#[derive(Debug, Args)]
#[command(
    subcommand_negates_reqs = true,
    override_usage = "mq cli tap [OPTIONS] <STREAM>\n       mq cli tap <COMMAND>"
)]
pub struct Tap {
    #[command(subcommand)]
    command: Option<TapCommand>,
    /// Print this stream's records as they arrive; it stores nothing, and ends with Ctrl-C
    #[arg(required = true)]
    stream: Option<String>,
    /// Stop after this many
    #[arg(long, short = 'n', value_name = "N")]
    count: Option<u64>,
    #[command(flatten)]
    choice: Choice,
}

#[derive(Debug, Args)]
struct Choice {
    #[command(flatten)]
    filter: FilterArgs,
    /// Only this share of the records, from 0 to 1
    #[arg(long, value_name = "SHARE", value_parser = share)]
    sample: Option<f64>,
    /// Leave the payloads out
    #[arg(long)]
    no_payload: bool,
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|it| (0.0..=1.0).contains(it))
        .ok_or("give 0 to 1, as in 0.1 for a tenth")
}

#[derive(Debug, Subcommand)]
enum TapCommand {
    /// Copy a stream's records to another stream, or replace a tap's settings
    Create(Definition),
    /// Replace the settings of a tap that exists
    Update(Definition),
    #[command(flatten)]
    Common(FlowCommand),
}

#[derive(Debug, Args)]
struct Definition {
    /// The tap's name
    name: String,
    /// The stream to watch
    #[arg(long)]
    stream: String,
    /// Where the copies go
    #[arg(long = "to", value_name = "STREAM")]
    to_stream: String,
    /// earliest or latest [default: latest]
    #[arg(long, value_name = "WHERE")]
    start: Option<StartAt>,
    /// Delete the tap after this long
    #[arg(long, value_name = "DURATION", value_parser = values::milliseconds)]
    expires_in: Option<u64>,
    #[command(flatten)]
    choice: Box<Choice>,
}

impl Tap {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let is_update = matches!(self.command, Some(TapCommand::Update(_)));
        match self.command {
            Some(TapCommand::Create(it) | TapCommand::Update(it)) => {
                let Definition { name, stream, to_stream, start, expires_in, choice } = it;
                let Choice { filter, sample, no_payload } = *choice;
                let settings = build!(TapSettings {
                    stream,
                    to_stream,
                    start,
                    sample,
                    filter: filter.into_filter(),
                    include_payload: Some(!no_payload),
                    expires_in_ms: expires_in
                });
                let defined = super::define(
                    (client, is_update),
                    &settings,
                    async |client| client.tap(&name).await,
                    async |client| client.put_tap(&name, &settings).await,
                );
                output.show(&defined.await?, describe)
            }
            Some(TapCommand::Common(common)) => {
                common
                    .run(
                        ("tap", "taps", ["name", "stream", "to_stream", "lag", "state"]),
                        output,
                        async |query| client.taps(query).await.map(|it| (it.taps, it.next_page)),
                        async |name| client.tap(name).await,
                        async |name| client.delete_tap(name).await,
                    )
                    .await
            }
            None => self.watch(client, output).await,
        }
    }

    async fn watch(self, client: &Client, output: Output) -> Result<()> {
        let (stream, Choice { filter, sample, no_payload }) =
            (self.stream.unwrap_or_default(), self.choice);
        let (mut tail, mut wanted) = (
            client.tail(&stream, build!(TailQuery { filter: filter.into_query() })).await?,
            self.count.unwrap_or(u64::MAX),
        );
        crate::output::note(format_args!("Tapping {stream}."));
        while wanted > 0
            && let Some(item) = tail.next().await
        {
            match item {
                Err(Error::Skipped(gap)) => warn_of_gap(gap),
                Ok(_) if sample.is_some_and(|share| fastrand::f64() >= share) => {}
                item => {
                    let mut record = item?;
                    if no_payload {
                        (record.payload, record.payload_base64) = (None, None);
                    }
                    output.records([&record], PayloadArgs::default())?;
                    wanted -= 1;
                }
            }
        }
        Ok(())
    }
}
