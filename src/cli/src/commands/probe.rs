//! `mq cli probe`.

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use mq_client::{Client, ProbeSettings, TestStatus, Webhook, build};

use super::flow::{FlowCommand, describe};
use crate::{output::Output, values};

#[derive(Debug, Subcommand)]
pub enum ProbeCommand {
    /// Send a test message on a schedule, or replace a probe's settings
    Create(Definition),
    /// Replace the settings of a probe that exists
    Update(Definition),
    /// Send one test message; fails unless it arrives whole and in time
    #[command(visible_alias = "run")]
    Once {
        /// The stream to publish to
        stream: String,
        #[command(flatten)]
        test: Test,
    },
    #[command(flatten)]
    Common(FlowCommand),
}

#[derive(Debug, Args)]
pub struct Definition {
    /// The probe's name
    name: String,
    /// The stream to publish to
    #[arg(long)]
    stream: String,
    /// How often [default: 1m]
    #[arg(long, value_name = "DURATION", value_parser = values::milliseconds)]
    interval: Option<u64>,
    #[command(flatten)]
    test: Test,
}

#[derive(Debug, Args)]
pub struct Test {
    /// Where it should arrive [default: the same stream]
    #[arg(long = "expect", value_name = "STREAM")]
    expect_stream: Option<String>,
    /// How long it may take [default: 5s]
    #[arg(long, value_name = "DURATION", value_parser = values::milliseconds)]
    deadline: Option<u64>,
    /// What to send: JSON, or else text
    #[arg(long)]
    payload: Option<String>,
    /// What should arrive, if that is something else
    #[arg(long, value_name = "PAYLOAD")]
    expect_payload: Option<String>,
    /// Its type, for the routers on its way
    #[arg(long = "type", value_name = "TYPE")]
    record_type: Option<String>,
    /// Its key
    #[arg(long)]
    key: Option<String>,
    /// A header; may be repeated
    #[arg(long = "header", value_name = "NAME=VALUE", value_parser = values::header)]
    headers: Vec<(String, String)>,
    /// Tell this webhook of a failure
    #[arg(long, value_name = "URL")]
    webhook: Option<String>,
}

impl Test {
    fn into_settings(self, stream: String, interval_ms: Option<u64>) -> ProbeSettings {
        let [payload, expect_payload] = [self.payload, self.expect_payload]
            .map(|given| given.as_deref().map(values::json_or_text));
        build!(ProbeSettings {
            stream,
            interval_ms,
            payload,
            expect_payload,
            expect_stream: self.expect_stream,
            deadline_ms: self.deadline,
            record_type: self.record_type,
            key: self.key,
            headers: Some(self.headers.into_iter().collect()),
            webhook: self.webhook.map(Webhook::new),
        })
    }
}

impl ProbeCommand {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let is_update = matches!(self, Self::Update(_));
        match self {
            Self::Create(Definition { name, stream, interval, test })
            | Self::Update(Definition { name, stream, interval, test }) => {
                let settings = test.into_settings(stream, interval);
                let defined = super::define(
                    (client, is_update),
                    &settings,
                    async |client| client.probe(&name).await,
                    async |client| client.put_probe(&name, &settings).await,
                );
                output.show(&defined.await?, describe)
            }
            Self::Once { stream, test } => {
                let result = client.send_test(&test.into_settings(stream, None)).await?;
                output.show(&result, describe)?;
                ensure!(result.status == TestStatus::Ok, "the test message is {}", result.status);
                Ok(())
            }
            Self::Common(common) => {
                common
                    .run(
                        ("probe", "probes", ["name", "stream", "expect_stream", "state", "status"]),
                        output,
                        async |query| {
                            client.probes(query).await.map(|it| (it.probes, it.next_page))
                        },
                        async |name| client.probe(name).await,
                        async |name| client.delete_probe(name).await,
                    )
                    .await
            }
        }
    }
}
