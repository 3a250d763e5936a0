//! `mq cli schedule`.

use anyhow::Result;
use clap::{Args, Subcommand};
use mq_client::{Client, Missed, ScheduleInfo, ScheduleSettings, build};

use super::flow::{FlowCommand, describe};
use crate::{output::Output, values};

#[derive(Debug, Subcommand)]
pub enum ScheduleCommand {
    /// Publish a record at set times
    #[command(mut_arg("stream", |it| it.required(true)))]
    #[command(mut_arg("cron", |it| it.required_unless_present("every")))]
    Create(Definition),
    /// Change the given settings of a schedule, and keep the others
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
    stream: Option<String>,
    /// When, as in '30 2 * * MON-FRI'; a sixth field in front is for seconds
    #[arg(long, value_name = "EXPRESSION")]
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
    /// What to publish: a JSON value, or else text [default: {}]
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

impl Definition {
    /// What is not given is as in `old`.
    fn settings(self, old: ScheduleInfo) -> ScheduleSettings {
        let keeps_cron = self.every.is_none();
        build!(ScheduleSettings {
            stream: self.stream.unwrap_or(old.stream),
            every_ms: self.every.or(old.every_ms.filter(|_| self.cron.is_none())),
            cron: self.cron.or(old.cron.filter(|_| keeps_cron)),
            timezone: self.timezone.or(old.timezone.filter(|_| keeps_cron)),
            missed: Some(self.missed.unwrap_or(old.missed)),
            payload: self.payload.as_deref().map(values::json_or_text).or(old.payload),
            record_type: self.record_type.or(old.record_type),
            key: self.key.or(old.key),
            correlation_id: self.correlation_id.or(old.correlation_id),
            headers: Some(old.headers.into_iter().chain(self.headers).collect()),
            priority: self.priority.or(old.priority),
            ttl_ms: self.ttl.or(old.ttl_ms),
            reply_to: self.reply_to.or(old.reply_to),
            delay_ms: self.delay.or(old.delay_ms),
        })
    }
}

impl ScheduleCommand {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        match self {
            Self::Create(it) => {
                let (name, settings) = (it.name.clone(), it.settings(ScheduleInfo::default()));
                let defined = super::define::create(
                    client,
                    &settings,
                    async |client| client.schedule(&name).await,
                    async |client| client.put_schedule(&name, &settings).await,
                );
                output.show(&defined.await?, describe)
            }
            Self::Update(it) => {
                let (name, old) = (it.name.clone(), client.schedule(&it.name).await?);
                let client = client.if_match(&old.etag)?;
                output.show(&client.put_schedule(&name, &it.settings(old)).await?, describe)
            }
            Self::Common(common) => {
                common
                    .run(
                        (
                            "schedule",
                            "schedules",
                            [
                                "name",
                                "stream",
                                "state",
                                "cron",
                                "timezone",
                                "every_ms",
                                "last_time",
                            ],
                        ),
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
