//! Reading a stream as a log. Every read is charged to its caller and counted against the memory budget.

mod fetch;

use mq_actors::{BrokerError, Page, ReadOptions, Start};
use mq_model::{Name, Offset, StreamDef};

pub use self::fetch::{Encoder, Fetch, PartitionFetch};
use crate::{Caller, Error, OpenStream, check_consumer};

/// Where one page is read, and in whose name.
pub struct ReadRequest<'a> {
    pub partition: u32,
    /// By default the group's cursor, or without a group the first record.
    pub start: Option<Start>,
    /// Its pause and its throttle apply. It is created if it does not exist.
    pub group: Option<&'a str>,
    pub consumer: Option<&'a str>,
}

impl Caller {
    /// Reads one page and charges for it.
    pub async fn read_page(
        &self,
        stream: &StreamDef,
        partition: u32,
        from: Offset,
        options: &ReadOptions,
    ) -> Result<Page, BrokerError> {
        let page = self.broker().records().read(stream, partition, from, options).await?;
        self.has_read(page.records.iter());
        Ok(page)
    }
}

impl OpenStream {
    /// Reads one page and charges for it. Also says whether the group is paused.
    pub async fn read(
        &self,
        ReadRequest { partition, start, group, consumer }: ReadRequest<'_>,
        options: &ReadOptions,
    ) -> Result<(Page, bool), Error> {
        let (broker, stream) = (self.broker(), &self.stream);
        broker.cluster().catch_up(&[stream.locate(partition)?.0]).await?;
        consumer.map_or(Ok(()), check_consumer)?;
        // Resolved first, so that a read that is refused creates no group.
        let mut from =
            broker.records().resolve(stream, partition, start.unwrap_or(Start::First)).await?;
        let Some(name) = group.map(Name::of_group).transpose()? else {
            return Ok((self.caller.read_page(stream, partition, from, options).await?, false));
        };
        let group = self.use_group(&name).await?;
        if start.is_none() {
            from = broker.groups().cursor(stream, &group, partition).await?.next_offset;
        }
        let page = broker.groups().read(stream, &name, (partition, from), options).await?;
        let is_paused = self.group(&name)?.control.is_paused;
        self.caller.has_read(page.records.iter());
        Ok((page, is_paused))
    }
}
