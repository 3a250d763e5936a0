//! `mq cli transaction`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Subcommand;
use mq_client::{Client, TransactionInfo, TransactionList, TransactionRequest, build};
use mq_gateway::text;

use super::{all_pages, confirm};
use crate::output::{self, Output};

#[derive(Debug, Subcommand)]
pub enum TransactionCommand {
    /// Publish to several streams and settle deliveries, all or nothing
    Commit {
        /// JSON with "publish" and "settle", as for POST /v1/transactions; - is standard input
        file: PathBuf,
    },
    /// List the transactional ids, those with an open transaction first
    #[command(visible_alias = "ls")]
    List,
    /// Show an id's latest transaction
    Show {
        /// The transactional id
        id: String,
    },
    /// Abort an open transaction, and fence its producer
    Abort {
        /// The transactional id
        id: String,
        /// Don't ask first
        #[arg(long, short)]
        yes: bool,
    },
}

impl TransactionCommand {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        match self {
            Self::Commit { file } => {
                let request = read(&file).with_context(|| format!("cannot use {file:?}"))?;
                output.show(&client.transact(&request).await?, |it| {
                    let records = it.publish.iter().map(|it| it.records.len() as u64).sum();
                    format!(
                        "Committed: {} stored, {} settled.",
                        output::count(records, "record"),
                        it.settled
                    )
                })
            }
            Self::List => {
                let transactions = all_pages(async |query| {
                    client.transactions(query).await.map(|it| (it.transactions, it.next_page))
                })
                .await?;
                output.show(&build!(TransactionList { transactions }), |it| {
                    describe_all(&it.transactions)
                })
            }
            Self::Show { id } => output.show(&client.transaction(&id).await?, describe),
            Self::Abort { id, yes } => {
                if !yes {
                    confirm(&format!(
                        "Abort the open transaction of {id}, and fence its producer?"
                    ))?;
                }
                client.abort_transaction(&id).await?;
                output.show(&serde_json::json!({"aborted": id}), |_| "Aborted it.".to_owned())
            }
        }
    }
}

fn read(file: &Path) -> Result<TransactionRequest> {
    let bytes = if file == "-" { text::read(std::io::stdin()) } else { text::read_file(file) };
    Ok(serde_json::from_slice(&bytes?)?)
}

fn state(it: &TransactionInfo) -> String {
    it.aborted_by.as_ref().map_or(it.state.to_string(), |by| format!("{} ({by})", it.state))
}

fn streams(it: &TransactionInfo) -> String {
    Vec::from_iter(it.streams.iter().map(|it| it.stream.as_str())).join(", ")
}

fn describe(it: &TransactionInfo) -> String {
    output::fields([
        ("id", it.id.clone()),
        ("state", state(it)),
        ("started", output::or_dash(it.started_at.map(output::time))),
        ("timeout", output::duration(it.timeout_ms)),
        ("principal", it.principal.clone()),
        ("epoch", it.producer_epoch.to_string()),
        ("streams", streams(it)),
    ])
}

fn describe_all(all: &[TransactionInfo]) -> String {
    if all.is_empty() {
        return "No producer has a transactional id.".to_owned();
    }
    let row = |it: &TransactionInfo| {
        [
            it.id.clone(),
            state(it),
            output::or_dash(it.started_at.map(output::time)),
            it.principal.clone(),
            streams(it),
        ]
    };
    output::table(["ID", "STATE", "STARTED", "PRINCIPAL", "STREAMS"], all.iter().map(row))
}
