//! `mq cli group consume`.

use std::pin::pin;

use anyhow::Result;
use clap::Args;
use futures_util::StreamExt;
use mq_client::{Client, Consumer, ConsumerOptions, Error, ErrorCode};

use super::{group::GroupName, read::warn_of_gap};
use crate::output::{self, Output};

const PAGE_RECORDS: u64 = 1000;

#[derive(Debug, Args)]
pub struct Consume {
    #[command(flatten)]
    name: GroupName,
    /// Wait for new records, rather than stop at the end
    #[arg(long, short)]
    follow: bool,
    /// Stop after this many records
    #[arg(long, short = 'n', value_name = "N")]
    count: Option<u64>,
    /// This member's name [default: a random one]
    #[arg(long, value_name = "ID")]
    consumer_id: Option<String>,
    /// Print only the payloads, byte for byte, each followed by a newline
    #[arg(long, conflicts_with = "json")]
    raw: bool,
}

impl Consume {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        // Unlike the consumer, this does not keep trying a broker that was never there.
        client.stream(&self.name.stream).await?;
        let page_records = self.count.unwrap_or(PAGE_RECORDS).clamp(1, PAGE_RECORDS) as u32;
        let mut options =
            ConsumerOptions::default().max_records(page_records).stop_at_end(!self.follow);
        if let Some(id) = &self.consumer_id {
            options = options.consumer_id(id);
        }
        let mut consumer = self.name.of(client).consumer(options);
        let outcome = self.print_and_commit(&mut consumer, output).await;
        let left = consumer.close().await;
        outcome.and(left.map_err(Into::into))
    }

    /// A record is committed only after it has been written out.
    async fn print_and_commit(&self, consumer: &mut Consumer, output: Output) -> Result<()> {
        let mut interruption = pin!(crate::interruption()?);
        let (mut wanted, mut page) = (self.count.unwrap_or(u64::MAX), Vec::new());
        while wanted > 0 {
            let item = tokio::select! {
                biased;
                () = &mut interruption, if page.is_empty() => return Ok(()),
                item = consumer.next() => item,
            };
            match item {
                Some(Err(Error::Skipped(gap))) => warn_of_gap(gap),
                Some(message) => {
                    page.push(message?.record);
                    wanted -= 1;
                }
                None if consumer.partitions().is_empty() => {
                    output::note(
                        "warning: other members hold all the partitions; see them with: mq cli group show",
                    );
                    break;
                }
                None => break,
            }
            if consumer.items_ready() == 0 || wanted == 0 {
                output.records(&std::mem::take(&mut page), self.raw)?;
                match consumer.commit_all().await {
                    Err(error) if error.code() == Some(ErrorCode::Fenced) => {
                        output::note(format_args!("warning: {error}"))
                    }
                    outcome => outcome?,
                }
            }
        }
        Ok(())
    }
}
