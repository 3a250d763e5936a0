//! `mq cli schedule`.

use anyhow::Result;
use clap::{Args, Subcommand};
use mq_client::{Client, Missed, ScheduleSettings, build};

use super::flow::{FlowCommand, describe};
use crate::{output::Output, values};

#[derive(Debug, Subcommand)]
pub enum ScheduleCommand {
    /// Publish a record at set times
    Create(Definition),
    /// Replace the settings of a schedule that exists
    Update(Definition),
    #[command(flatten)]
    Common(FlowCommand),
}

#[derive(Debug, Args)]
pub struct Definition {
    /// The schedule's name
    name: String,
    /// The stream to publish to
    #[arg(long)]
    stream: String,
    /// When, as in '30 2 * * MON-FRI'; a sixth field in front is for seconds
    #[arg(long, value_name = "EXPRESSION", required_unless_present = "every")]
    cron: Option<String>,
    /// For --cron, as in Europe/Paris [default: UTC]
    #[arg(long, value_name = "ZONE")]
    timezone: Option<String>,
    /// Or how often, from now on
    #[arg(long, value_name = "DURATION", value_parser = values::milliseconds, conflicts_with_all = ["cron", "timezone"])]
    every: Option<u64>,
    /// For times that it is over a minute late for: once, catch_up or skip [default: once]
    #[arg(long, value_name = "RULE")]
    missed: Option<Missed>,
    /// What to publish: JSON, or else text [default: {}]
    #[arg(long)]
    payload: Option<String>,
    /// Its type
    #[arg(long = "type", value_name = "TYPE")]
    record_type: Option<String>,
    /// Its key
    #[arg(long)]
    key: Option<String>,
    /// Its correlation id
    #[arg(long, value_name = "ID")]
    correlation_id: Option<String>,
    /// A header; may be repeated
    #[arg(long = "header", value_name = "NAME=VALUE", value_parser = values::header)]
    headers: Vec<(String, String)>,
    /// 0 to 9, where 9 is first
    #[arg(long)]
    priority: Option<u8>,
    /// How long each record may wait for a worker
    #[arg(long, value_name = "DURATION", value_parser = values::milliseconds)]
    ttl: Option<u64>,
    /// Where its reply should go
    #[arg(long, value_name = "NAME")]
    reply_to: Option<String>,
    /// How long after its time each record is due for a worker
    #[arg(long, value_name = "DURATION", value_parser = values::milliseconds)]
    delay: Option<u64>,
}

impl ScheduleCommand {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let is_update = matches!(self, Self::Update(_));
        match self {
            Self::Create(it) | Self::Update(it) => {
                let settings = build!(ScheduleSettings {
                    stream: it.stream,
                    cron: it.cron,
                    timezone: it.timezone,
                    every_ms: it.every,
                    missed: it.missed,
                    payload: it.payload.as_deref().map(values::json_or_text),
                    record_type: it.record_type,
                    key: it.key,
                    correlation_id: it.correlation_id,
                    headers: Some(it.headers.into_iter().collect()),
                    priority: it.priority,
                    ttl_ms: it.ttl,
                    reply_to: it.reply_to,
                    delay_ms: it.delay,
                });
                let defined = super::define(
                    (client, is_update),
                    &settings,
                    async |client| client.schedule(&it.name).await,
                    async |client| client.put_schedule(&it.name, &settings).await,
                );
                output.show(&defined.await?, describe)
            }
            Self::Common(common) => {
                common
                    .run(
                        ("schedule", "schedules", ["name", "stream", "state", "cron", "last_time"]),
                        output,
                        async |query| {
                            client.schedules(query).await.map(|it| (it.schedules, it.next_page))
                        },
                        async |name| client.schedule(name).await,
                        async |name| client.delete_schedule(name).await,
                    )
                    .await
            }
        }
    }
}
