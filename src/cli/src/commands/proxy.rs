//! `mq cli proxy`.

use anyhow::Result;
use clap::{Args, Subcommand};
use mq_client::{Client, NewRecord, ProxySettings, build};

use super::flow::{FlowCommand, describe};
use crate::{
    output::{self, Output},
    values,
};

#[derive(Debug, Subcommand)]
pub enum ProxyCommand {
    /// Create a proxy
    Create(Definition),
    /// Replace the settings of a proxy that exists
    Update(Definition),
    /// Send a request, and print its reply's payload
    Request {
        /// The proxy's name
        name: String,
        /// The request's payload: a JSON object or array, or else text
        payload: String,
    },
    #[command(flatten)]
    Common(FlowCommand),
}

#[derive(Debug, Args)]
pub struct Definition {
    /// The proxy's name
    name: String,
    /// The stream that requesters publish to
    #[arg(long = "requests", value_name = "STREAM")]
    request_stream: String,
    /// The stream that the service reads
    #[arg(long = "service", value_name = "STREAM")]
    service_stream: String,
    /// The stream that the service replies to [default: NAME.replies]
    #[arg(long = "replies", value_name = "STREAM")]
    reply_stream: Option<String>,
    /// How long a reply may take [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = values::milliseconds)]
    timeout: Option<u64>,
}

impl ProxyCommand {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let is_update = matches!(self, Self::Update(_));
        match self {
            Self::Create(Definition {
                name,
                request_stream,
                service_stream,
                reply_stream,
                timeout,
            })
            | Self::Update(Definition {
                name,
                request_stream,
                service_stream,
                reply_stream,
                timeout,
            }) => {
                let settings = build!(ProxySettings {
                    request_stream,
                    service_stream,
                    reply_stream,
                    timeout_ms: timeout
                });
                let defined = super::define(
                    (client, is_update),
                    &settings,
                    async |client| client.proxy(&name).await,
                    async |client| client.put_proxy(&name, &settings).await,
                );
                output.show(&defined.await?, describe)
            }
            Self::Request { name, payload } => {
                let json = payload
                    .trim_start()
                    .starts_with(['{', '['])
                    .then(|| NewRecord::raw_json(&payload).ok())
                    .flatten();
                let answer = client
                    .request(&name, &json.unwrap_or_else(|| NewRecord::text(&payload)))
                    .await?;
                output.show(&answer, |it| {
                    output::printable(&String::from_utf8_lossy(&it.reply.bytes()))
                })
            }
            Self::Common(common) => {
                common
                    .run(
                        ("proxy", "proxies", ["name", "pending", "replied", "timed_out", "state"]),
                        output,
                        async |query| {
                            client.proxies(query).await.map(|it| (it.proxies, it.next_page))
                        },
                        async |name| client.proxy(name).await,
                        async |name| client.delete_proxy(name).await,
                    )
                    .await
            }
        }
    }
}
