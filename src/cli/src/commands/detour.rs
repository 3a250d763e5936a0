//! `mq cli detour`.

use anyhow::{Context, Error, Result, ensure};
use clap::{Args, Subcommand};
use mq_client::{Client, DetourSettings, DetourStep, OnFailure, Webhook, build};

use super::flow::{FlowCommand, describe};
use crate::{
    output::Output,
    values::{self, FilterArgs},
};

#[derive(Debug, Subcommand)]
pub enum DetourCommand {
    /// Create a detour; switch it on with `mq cli control enable detour:NAME`
    Create(Definition),
    /// Replace the settings of a detour that exists
    Update(Definition),
    #[command(flatten)]
    Common(FlowCommand),
}

#[derive(Debug, Args)]
#[command(group = clap::ArgGroup::new("steps").required(true).multiple(true))]
pub struct Definition {
    /// The detour's name
    name: String,
    /// The stream whose publishes take it
    #[arg(long)]
    stream: String,
    /// First, log each record's id, type and size
    #[arg(long, group = "steps")]
    log: bool,
    /// Then check the payload against this JSON Schema
    #[arg(long, value_name = "FILE", group = "steps")]
    schema: Option<std::path::PathBuf>,
    /// Then ask this webhook
    #[arg(long, value_name = "URL", group = "steps")]
    webhook: Option<String>,
    /// How long the webhook may take [default: 2s]
    #[arg(long, value_name = "DURATION", requires = "webhook", value_parser = values::milliseconds)]
    timeout: Option<u64>,
    /// reject, quarantine or pass [default: reject]
    #[arg(long, value_name = "WHAT")]
    on_failure: Option<OnFailure>,
    #[command(flatten)]
    filter: FilterArgs,
}

impl DetourCommand {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let is_update = matches!(self, Self::Update(_));
        match self {
            Self::Create(it) | Self::Update(it) => {
                let Definition { name, stream, log, schema, webhook, timeout, on_failure, filter } =
                    it;
                let mut steps = Vec::from_iter(log.then(DetourStep::log));
                if let Some(path) = schema {
                    let parsed =
                        mq_gateway::text::read_file(&path).map_err(Error::from).and_then(|bytes| {
                            // An empty file would parse as `{}`, a schema that accepts every record.
                            ensure!(!bytes.trim_ascii().is_empty(), "it is empty");
                            mq_http::definitions::parse("it", &bytes).map_err(Error::msg)
                        });
                    steps.push(DetourStep::validate(
                        parsed.with_context(|| format!("cannot use {path:?}"))?,
                    ));
                }
                steps.extend(
                    webhook.map(|url| {
                        DetourStep::webhook(build!(Webhook { url, timeout_ms: timeout }))
                    }),
                );
                let settings = build!(DetourSettings {
                    stream,
                    steps,
                    on_failure,
                    filter: filter.into_filter()
                });
                let defined = super::define(
                    (client, is_update),
                    &settings,
                    async |client| client.detour(&name).await,
                    async |client| client.put_detour(&name, &settings).await,
                );
                output.show(&defined.await?, describe)
            }
            Self::Common(common) => {
                common
                    .run(
                        (
                            "detour",
                            "detours",
                            ["name", "stream", "enabled", "rejected", "quarantined"],
                        ),
                        output,
                        async |query| {
                            client.detours(query).await.map(|it| (it.detours, it.next_page))
                        },
                        async |name| client.detour(name).await,
                        async |name| client.delete_detour(name).await,
                    )
                    .await
            }
        }
    }
}
