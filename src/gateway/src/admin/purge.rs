//! Purging a stream, a subscription's backlog or its dead letters.

use mq_actors::{Purge, PurgeLimit, Start};
use mq_api::Time;
use mq_model::{Offset, Refusal, Timestamp};
use serde_json::json;

use crate::{Caller, Error, OpenStream, operations::PURGE};

/// The default removes everything, in all partitions.
#[derive(Clone, Copy, Debug, Default)]
pub struct PurgeRequest<'a> {
    pub before_offset: Option<u64>,
    pub before_time: Option<Time>,
    pub partition: Option<u32>,
    /// Where a dry run ended in each partition.
    pub end_offsets: Option<&'a [u64]>,
    /// It is refused if it would remove more.
    pub max_records: Option<u64>,
    /// Only counts what would be removed.
    pub dry_run: bool,
    /// For the audit event, in place of the caller's own target.
    pub target: Option<&'a str>,
    pub reason: Option<&'a str>,
}

impl Caller {
    /// Gives the records removed, the bytes freed, and where it ends in each partition. The caller
    /// must have `purge` on the stream.
    pub async fn purge(
        &self,
        what: Purge,
        request: PurgeRequest<'_>,
    ) -> Result<(u64, u64, Vec<Offset>), Error> {
        let PurgeRequest { before_offset, before_time, partition, dry_run, target, reason, .. } =
            request;
        let limit = PurgeLimit {
            end_offsets: request.end_offsets.map(|all| all.iter().copied().map(Offset).collect()),
            before_offset: before_offset.map(Offset),
            before_time: before_time.map(|it| Timestamp(it.timestamp_millis())),
            partition,
        };
        let plan = self.broker().control().plan_purge(what, limit).await?;
        Refusal::check_removal(plan.records, request.max_records)?;
        if !dry_run {
            let detail = json!({
                "records": plan.records,
                "bytes": plan.bytes,
                "before_offset": before_offset,
                "before_time": before_time,
                "partition": partition,
            });
            let by =
                self.author_as((PURGE.action, target.unwrap_or(&self.target)), reason, &detail);
            self.broker().control().steer(plan.subject, plan.steering, by).await?;
        }
        Ok((plan.records, plan.bytes, plan.end_offsets))
    }
}

impl OpenStream {
    /// Removes a partition's records before `end`, and gives the first offset that is left.
    pub async fn purge_before(&self, partition: u32, end: Start) -> Result<Offset, Error> {
        debug_assert_eq!(self.caller.policy.need, PURGE.need);
        let records = self.broker().records();
        let request = PurgeRequest {
            before_offset: Some(records.resolve(&self.stream, partition, end).await?.0),
            partition: Some(partition),
            ..PurgeRequest::default()
        };
        self.caller.purge(Purge::Stream(self.stream.clone()), request).await?;
        Ok(records.resolve(&self.stream, partition, Start::First).await?)
    }
}
