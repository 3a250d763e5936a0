//! `mq cli read` and `mq cli tail`.

use anyhow::Result;
use clap::Args;
use futures_util::StreamExt;
use mq_client::{Client, Error, Gap, ReadQuery, TailQuery, Time, build};

use super::LARGEST_PAGE;
use crate::{
    output::{self, Output},
    values::{self, FilterArgs, PayloadArgs},
};

#[derive(Debug, Args)]
struct Selection {
    /// The stream's name
    stream: String,
    /// Only this partition
    #[arg(long, short, value_name = "N")]
    partition: Option<u32>,
    /// Start at this offset
    #[arg(long, value_name = "N", visible_alias = "start-offset")]
    offset: Option<u64>,
    /// Start at this time, or this long ago, as in 15m
    #[arg(long, value_name = "TIME", value_parser = values::time, conflicts_with = "offset", visible_alias = "start-time")]
    since: Option<Time>,
    /// Stop after this many records
    #[arg(long, short = 'n', value_name = "N")]
    count: Option<u64>,
    #[command(flatten)]
    payloads: PayloadArgs,
    #[command(flatten)]
    filter: FilterArgs,
}

#[derive(Debug, Args)]
pub struct Read {
    #[command(flatten)]
    selection: Selection,
    /// Start at this group's cursor, without moving it; see also: mq cli group consume
    #[arg(long)]
    group: Option<String>,
}

impl Read {
    /// Reads one partition after another, each up to where it ended when the command began.
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let Selection { stream, partition, offset, since, count, payloads, filter } =
            self.selection;
        let info = client.stream(&stream).await?;
        let ends = match partition {
            Some(only) => {
                vec![(only, info.offsets.get(only as usize).map_or(0, |it| it.end_offset))]
            }
            None => info.offsets.iter().map(|it| (it.partition, it.end_offset)).collect(),
        };
        let (filter, mut wanted) = (filter.into_query(), count.unwrap_or(u64::MAX));
        let bar = output::record_progress(wanted.min(info.records));
        let furthest = ends.iter().map(|(_, end)| *end).max();
        // An offset that only some partitions have reached is no mistake.
        for (partition, end) in
            ends.into_iter().filter(|(_, end)| offset <= Some(*end) || offset > furthest)
        {
            let mut query = build!(ReadQuery {
                partition: Some(partition),
                start_offset: offset,
                start_time: since,
                filter: filter.clone(),
                consumer_group: self.group.clone(),
            });
            while wanted > 0 {
                query.max_records = Some(wanted.min(LARGEST_PAGE.into()) as u32);
                let page = client.read(&stream, &query).await?;
                if let skipped_records @ 1.. = page.diagnostics.skipped_records {
                    bar.suspend(|| warn_of_gap(build!(Gap { partition, skipped_records })));
                }
                output.records(&page.records, payloads)?;
                bar.inc(page.records.len() as u64);
                wanted = wanted.saturating_sub(page.records.len() as u64);
                if page.end_of_stream || page.next_offset >= end {
                    break;
                }
                (query.start_offset, query.start_time) = (Some(page.next_offset), None);
            }
        }
        Ok(())
    }
}

pub fn warn_of_gap(gap: Gap) {
    output::note(format_args!("warning: {}", Error::Skipped(gap)));
}

#[derive(Debug, Args)]
pub struct Tail {
    #[command(flatten)]
    selection: Selection,
}

impl Tail {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let Selection { stream, partition, offset, since, count, payloads, filter } =
            self.selection;
        let query = build!(TailQuery {
            partition,
            start_offset: offset,
            start_time: since,
            filter: filter.into_query()
        });
        let mut tail = client.tail(&stream, query).await?;
        let mut wanted = count.unwrap_or(u64::MAX);
        while wanted > 0
            && let Some(item) = tail.next().await
        {
            match item {
                Err(Error::Skipped(gap)) => warn_of_gap(gap),
                item => {
                    output.records([&item?], payloads)?;
                    wanted -= 1;
                }
            }
        }
        Ok(())
    }
}
