//! Looking at a stream's segments, trying a retention, compacting, and backing up.

use std::{io::Write, ops::ControlFlow, path::Path, sync::Arc};

use futures_util::future::OptionFuture;
use mq_model::{
    Author, Cleanup, Offset, OffsetSet, PartitionKey, Refusal, Retention, Segment, ShardId,
    StreamConfig, StreamDef, StreamPatch, Target,
};
use mq_store::{
    BackupSource, Blocker, Compacted, OpenError, Shard, StoreError, blocker_of, clock, offline,
};
use serde::{Deserialize, Serialize};

use super::rpc::Rpc;
use crate::{Activity, Broker, BrokerError, control::count_backlog, core::Core, query::Query};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ListedSegment {
    pub key: PartitionKey,
    pub segment: Segment,
    pub is_closed: bool,
    /// Why it can't be archived now, if it is local.
    pub blocker: Option<Blocker>,
}

/// What a retention would do to one partition.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Removal {
    pub partition: u32,
    pub first_offset: Offset,
    pub records: u64,
    pub bytes: u64,
    /// Each consumer that has not read all the removed records, and how many it would lose.
    pub losses: Vec<(String, u64)>,
}

/// Segments, retention, compaction and backups.
#[derive(Clone, Copy)]
pub struct Storage<'a> {
    pub(crate) broker: &'a Broker,
}

impl Storage<'_> {
    pub fn has_archive(self) -> bool {
        self.broker.core().store.has_archive()
    }

    /// By partition and offset. A segment may be archived once it is `local_age_ms` old.
    pub async fn segments(
        self,
        stream: &StreamDef,
        local_age_ms: u64,
    ) -> Result<Vec<ListedSegment>, BrokerError> {
        Ok(self
            .broker
            .core()
            .ask_existing(stream.partitions(), ListSegments { local_age_ms })
            .await?
            .concat())
    }

    /// Gives the settings after `patch`, and what they would remove now. It changes nothing.
    pub async fn try_retention(
        self,
        stream: Arc<StreamDef>,
        patch: &StreamPatch,
    ) -> Result<(StreamConfig, Vec<Removal>), BrokerError> {
        let config = stream.config.patched(patch)?;
        let removals =
            self.broker.core().ask_all(stream.partitions(), TryRetention(config.clone()));
        Ok((config, removals.await?))
    }

    /// Compacts what the stream holds now, without waiting until that is due.
    pub async fn compact(self, stream: &StreamDef) -> Result<Compacted, BrokerError> {
        if stream.config.cleanup != Cleanup::Compact {
            return Err(Refusal::Invalid(format!(
                "the cleanup of stream '{}' is '{}'; update it (PATCH) to 'compact' first",
                stream.name, stream.config.cleanup
            ))
            .into());
        }
        let mut total = Compacted::default();
        for (shard, key) in stream.partitions() {
            let done = self.compact_partition(shard, key).await?;
            total.removed_records += done.removed_records;
            total.freed_bytes += done.freed_bytes;
        }
        Ok(total)
    }

    pub(super) async fn compact_partition(
        self,
        shard: ShardId,
        key: PartitionKey,
    ) -> Result<Compacted, BrokerError> {
        match self.broker.delegate(shard, &[shard], || Rpc::Compact(shard, key)).await? {
            Some(done) => Ok(done),
            None => self.broker.core().on_disk(shard, move |shard| shard.compact(key)).await,
        }
    }

    /// Writes a backup of the whole broker, from a thread that may block on `out`.
    pub async fn write_backup(self, out: impl Write + Send + 'static) -> Result<(), BrokerError> {
        self.broker.cluster().catch_up(&self.broker.cluster().shard_ids()).await?;
        // Removes the bytes of deleted records first. It takes two passes, since a concurrent trim
        // can cancel a segment's rewrite.
        for shard in self.broker.cluster().shard_ids().repeat(2) {
            // A backup is worth having even if damage or a full disk keeps some of those bytes.
            let _ = self.broker.erasures().wipe(shard, true).await;
        }
        let _held =
            OptionFuture::from(self.broker.core().cluster.as_ref().map(|it| it.hold_removals()))
                .await;
        self.broker
            .core()
            .blocking(move |core| {
                let hold = || {
                    let (sources, frozen) = match &core.cluster {
                        Some(cluster) => {
                            cluster.freeze().map(|(all, frozen)| (all, Some(frozen)))?
                        }
                        None => (
                            core.store.shards().into_iter().map(BackupSource::Local).collect(),
                            None,
                        ),
                    };
                    Ok((sources, || frozen.map_or(Ok(()), mq_cluster::Frozen::end)))
                };
                core.store.write_backup(hold, out)
            })
            .await
    }
}

/// Makes a data directory from a backup. Its bindings and webhooks are paused.
pub fn restore(backup: &Path, root: &Path) -> Result<offline::Report, OpenError> {
    offline::restore(backup, root, |tenant, target| {
        let activity = Activity::of_broker("control.pause", Some(tenant), target.to_owned());
        let event = activity
            .to_entry(clock::now(), &serde_json::json!({"reason": "restored from a backup"}));
        Author { event, ..Author::default() }
    })
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ListSegments {
    local_age_ms: u64,
}

impl Query for ListSegments {
    type Key = PartitionKey;
    type Answer = Vec<ListedSegment>;

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        let (applied, now) = (shard.applied(), clock::now());
        let partition = applied.state.partition(key)?;
        let list = |segment: &Segment| ListedSegment {
            key,
            segment: *segment,
            is_closed: partition.is_closed(segment),
            blocker: blocker_of(partition, segment, self.local_age_ms, now)
                .filter(|_| !segment.is_archived()),
        };
        Ok(partition.segments().iter().map(list).collect())
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct TryRetention(StreamConfig);

impl Query for TryRetention {
    type Key = PartitionKey;
    type Answer = Removal;
    const BLOCKS: bool = true;

    fn run(&self, core: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        removal(core, &*core.stream(key.stream)?, &self.0, shard, key)
    }
}

fn removal(
    core: &Core,
    stream: &StreamDef,
    config: &StreamConfig,
    shard: &Shard,
    key: PartitionKey,
) -> Result<Removal, StoreError> {
    let (retention, first_offset) = {
        let state = &shard.applied().state;
        let partition = state.partition(key)?;
        (state.retention(partition, config, clock::now(), 0), partition.first_offset())
    };
    let Some(retention) = retention else {
        return Ok(Removal {
            partition: key.partition,
            first_offset,
            records: 0,
            bytes: 0,
            losses: Vec::new(),
        });
    };
    let trim = shard.plan_trim(key, &retention)?;
    let swept = swept_by(shard, key, &retention)?;
    let (groups, subscriptions, flows): (Vec<_>, Vec<_>, Vec<_>) = core.with_catalog(|catalog| {
        (
            catalog.groups(stream.id).cloned().collect(),
            catalog.subscriptions(stream.id).cloned().collect(),
            catalog.flows().cloned().collect(),
        )
    });
    let (end, mut losses) = (trim.map_or(first_offset, |it| it.first_offset), Vec::new());
    for group in groups {
        let from = shard.applied().state.partition(key)?.resume_offset(group.id);
        let unread = shard.visible_from(key, from)?.saturating_sub(shard.visible_from(key, end)?);
        losses.push((
            format!("group:{}/{}", stream.name, group.name),
            if from < end { unread } else { 0 }
                + swept.offsets.count_within(from..Offset(u64::MAX)),
        ));
    }
    for def in subscriptions.iter().filter(|it| !it.config.holds_records) {
        losses.push((
            format!("subscription:{}/{}", stream.name, def.name),
            count_backlog(shard, def.queue(key), end)?,
        ));
    }
    let applied = shard.applied();
    let partition = applied.state.partition(key)?;
    let (records, bytes) = trim.map(|it| partition.removed_by(it)).unwrap_or_default();
    losses.extend(flows.iter().filter_map(|def| {
        Some((def.target(), end.since(partition.flow(def.id)?.next_offset).min(records)))
    }));
    losses.retain(|(_, records)| *records > 0);
    let (records, bytes) = (records + swept.offsets.offsets().count() as u64, bytes + swept.bytes);
    Ok(Removal { partition: key.partition, first_offset: end, records, bytes, losses })
}

#[derive(Default)]
struct Swept {
    offsets: OffsetSet,
    bytes: u64,
}

/// The records after the first held one that the limits would also remove.
fn swept_by(shard: &Shard, key: PartitionKey, retention: &Retention) -> Result<Swept, StoreError> {
    let limit =
        shard.locate(key, Target { offset: retention.floor, ..retention.target })?.first_offset;
    let (mut swept, mut from) = (Swept::default(), retention.floor);
    while from < limit {
        let needs = {
            let state = &shard.applied().state;
            let partition = state.partition(key)?;
            let found = partition.lanes().find(|(it, _)| it.end_offset > from);
            found.map(|(it, spans)| {
                let range = from..it.end_offset.min(limit);
                (state.needs(partition, (range.clone(), spans), false), range)
            })
        };
        let Some((needs, range)) = needs else { break };
        from = range.end;
        shard.visit(key, range, |seen| {
            let schedule = seen.schedule();
            let is_over = retention.is_over_size || schedule.key.due < retention.oldest_kept;
            if is_over && !needs.has(&seen.record, &schedule) {
                swept.offsets.add(seen.offset);
                swept.bytes += seen.stored_bytes();
            }
            ControlFlow::Continue(())
        })?;
    }
    Ok(swept)
}
