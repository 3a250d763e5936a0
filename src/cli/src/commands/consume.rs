//! `mq cli group consume`.

use std::pin::pin;

use anyhow::Result;
use clap::Args;
use futures_util::StreamExt;
use mq_client::{Client, Consumer, ConsumerOptions, Error, ErrorCode};

use super::{group::GroupName, read::warn_of_gap};
use crate::{
    Transient,
    output::{self, Output},
    values::PayloadArgs,
};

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
    #[command(flatten)]
    payloads: PayloadArgs,
}

impl Consume {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        // Fail at once if the broker is unreachable. The consumer itself would keep retrying.
        client.stream(&self.name.stream).await?;
        let page_records = self.count.unwrap_or(PAGE_RECORDS).clamp(1, PAGE_RECORDS) as u32;
        let mut options =
            ConsumerOptions::default().max_records(page_records).stop_at_end(!self.follow);
        if let Some(id) = &self.consumer_id {
            options = options.consumer_id(id);
        }
        let mut consumer = self.name.of(client).consumer(options);
        let outcome = self.print_and_commit(client, &mut consumer, output).await;
        let left = consumer.close().await;
        outcome.and(left.map_err(Into::into))
    }

    /// A record is committed only after it has been written out.
    async fn print_and_commit(
        &self,
        client: &Client,
        consumer: &mut Consumer,
        output: Output,
    ) -> Result<()> {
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
                None => return self.check_nothing_is_left(client, consumer).await,
            }
            if consumer.items_ready() == 0 || wanted == 0 {
                output.records(&std::mem::take(&mut page), self.payloads)?;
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

    /// Another member, perhaps a dead one, may hold partitions that have unread records.
    async fn check_nothing_is_left(&self, client: &Client, consumer: &Consumer) -> Result<()> {
        let info = self.name.of(client).info().await?;
        let others =
            info.partitions.iter().filter(|it| !consumer.partitions().contains(&it.partition));
        match others.map(|it| it.lag).sum() {
            0 => Ok(()),
            unread => Err(Transient(format!(
                "other members hold partitions with {} unread; a dead member's lease ends within {}, and \
                 --follow waits for that; see them with: mq cli group show {} {}",
                output::count(unread, "record"), output::duration(info.lease_ms), info.stream, info.name
            )).into()),
        }
    }
}
