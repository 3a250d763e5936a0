//! `mq cli replay`.

use std::time::Duration;

use anyhow::Result;
use clap::{Args, Subcommand};
use mq_client::{Client, FlowState, ReplayRequest, Time, build};

use super::flow::{FlowCommand, describe};
use crate::{
    output::{self, Output},
    values::{self, FilterArgs},
};

#[derive(Debug, Subcommand)]
pub enum ReplayCommand {
    /// Start a job that copies a range of a stream to a stream
    #[command(visible_alias = "create")]
    Start(Box<Start>),
    /// Stop one for good
    Cancel {
        /// Its id
        id: String,
    },
    #[command(flatten)]
    Common(FlowCommand),
}

#[derive(Debug, Args)]
pub struct Start {
    /// The stream to read
    stream: String,
    /// Where the copies go
    #[arg(long = "to", value_name = "STREAM")]
    to_stream: String,
    /// Only this partition
    #[arg(long, short, value_name = "N")]
    partition: Option<u32>,
    /// From this offset
    #[arg(long, value_name = "N")]
    offset: Option<u64>,
    /// Up to just before this offset
    #[arg(long, value_name = "N")]
    end_offset: Option<u64>,
    /// From this time, or this long ago
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    since: Option<Time>,
    /// Up to just before this time
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    until: Option<Time>,
    /// At most this many records a second
    #[arg(long, value_name = "N")]
    rate: Option<u32>,
    /// An id of your own; with one, repeating the command starts nothing twice
    #[arg(long)]
    id: Option<String>,
    /// Wait until it has ended, or is held or paused
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    filter: FilterArgs,
}

impl ReplayCommand {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        match self {
            Self::Start(start) => {
                let Start {
                    stream,
                    to_stream,
                    partition,
                    offset,
                    end_offset,
                    since,
                    until,
                    rate,
                    id,
                    wait,
                    filter,
                } = *start;
                let request = build!(ReplayRequest {
                    stream,
                    to_stream,
                    partition,
                    end_offset,
                    id,
                    start_offset: offset,
                    start_time: since,
                    end_time: until,
                    records_per_second: rate,
                    filter: filter.into_filter()
                });
                let mut info = client.start_replay(&request).await?;
                let bar = output::progress(
                    Some(info.total_records),
                    "{wide_bar} {human_pos}/{human_len} records",
                );
                while wait && info.state == FlowState::Running {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    info = client.replay(&info.id).await?;
                    bar.set_position(info.total_records.saturating_sub(info.remaining_records));
                }
                drop(bar);
                output.show(&info, describe)
            }
            Self::Cancel { id } => output.show(&client.cancel_replay(&id).await?, describe),
            Self::Common(common) => {
                common
                    .run(
                        (
                            "replay",
                            "replays",
                            ["id", "stream", "to_stream", "remaining_records", "state"],
                        ),
                        output,
                        async |query| {
                            client.replays(query).await.map(|it| (it.replays, it.next_page))
                        },
                        async |name| client.replay(name).await,
                        async |name| client.delete_replay(name).await,
                    )
                    .await
            }
        }
    }
}
