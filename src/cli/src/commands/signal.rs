//! `mq cli signal`.

use std::{ffi::OsString, os::unix::ffi::OsStringExt, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use futures_util::{StreamExt, TryStreamExt};
use mq_client::{Client, NewSignal, Signal, build};

use crate::{
    input::Format,
    output::{self, Output},
    values,
};

#[derive(Debug, Args)]
pub struct Content {
    /// Dotted, as in cache.users.cleared
    subject: String,
    /// Text or bytes; a signal needs none
    #[arg(allow_negative_numbers = true)]
    payload: Option<OsString>,
    /// May be repeated
    #[arg(long = "header", value_name = "NAME=VALUE", value_parser = values::header)]
    headers: Vec<(String, String)>,
    /// Ties a reply to its request
    #[arg(long, value_name = "ID")]
    correlation_id: Option<String>,
}

#[derive(Debug, Subcommand)]
pub enum SignalCommand {
    /// Send a signal to whoever listens now
    Send {
        #[command(flatten)]
        content: Content,
        /// The subject on which an answer is wanted
        #[arg(long, value_name = "SUBJECT")]
        reply_to: Option<String>,
    },
    /// Print signals as they are sent
    Listen {
        /// A subject, in which * matches one dotted part and > the rest
        pattern: String,
        /// Stop after this many
        #[arg(long, short = 'n', value_name = "N")]
        count: Option<usize>,
    },
    /// Send a signal with a reply subject of its own, and print the first answer
    Request {
        #[command(flatten)]
        content: Content,
        /// How long to wait for the answer
        #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = values::duration)]
        wait: Duration,
    },
}

impl Content {
    async fn send(
        self,
        client: &Client,
        reply_to: Option<String>,
    ) -> Result<mq_client::SignalReceipt> {
        let record = self
            .payload
            .map(|bytes| Format::Whole.parse(bytes.into_vec()))
            .transpose()?
            .unwrap_or_default();
        let signal = build!(NewSignal {
            payload: record.payload,
            payload_base64: record.payload_base64,
            reply_to,
            correlation_id: self.correlation_id,
            headers: Some(self.headers.into_iter().collect()),
        });
        Ok(client.signal(&self.subject, &signal).await?)
    }
}

impl SignalCommand {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        match self {
            Self::Send { content, reply_to } => output
                .show(&content.send(client, reply_to).await?, |it| {
                    format!("Sent to {}.", output::count(it.listeners, "listener"))
                }),
            Self::Listen { pattern, count } => {
                let mut signals = client.listen(&pattern).await?.take(count.unwrap_or(usize::MAX));
                while let Some(signal) = signals.try_next().await? {
                    output.show(&signal, describe)?;
                }
                Ok(())
            }
            Self::Request { content, wait } => {
                let inbox = format!("reply.{:032x}", fastrand::u128(..));
                let mut replies = client.listen(&inbox).await?;
                ensure!(
                    content.send(client, Some(inbox)).await?.listeners > 0,
                    "nobody is listening on that subject"
                );
                let reply = tokio::time::timeout(wait, replies.next()).await.ok().flatten();
                output.show(&reply.context("no answer came in time; raise --wait")??, describe)
            }
        }
    }
}

fn describe(signal: &Signal) -> String {
    let reply_to =
        signal.reply_to.as_ref().map(|subject| format!("reply_to={subject}  ")).unwrap_or_default();
    let payload = signal.payload_base64.as_ref().map_or_else(
        || String::from_utf8_lossy(&signal.bytes()).into_owned(),
        |it| format!("base64:{it}"),
    );
    output::printable(&format!(
        "{}  {}  {reply_to}{payload}",
        output::time(signal.timestamp),
        signal.subject
    ))
}
