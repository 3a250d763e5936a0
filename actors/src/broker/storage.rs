//! Looking at a stream's segments, trying a retention, compacting, and backing up.

use std::{collections::BTreeSet, io::Write, sync::Arc};

use super::errands::Errand;
use mq_model::{
    Cleanup, Offset, PartitionKey, Refusal, Segment, ShardId, StreamConfig, StreamDef, StreamPatch,
};
use mq_store::{Blocker, Compacted, Shard, StoreError, blocker_of, clock};

use crate::{
    Broker, BrokerError,
    control::count_backlog,
    core::Core,
    janitor::{Cut, unawaited_in},
};

#[derive(Clone, Copy, Debug)]
pub struct ListedSegment {
    pub key: PartitionKey,
    pub segment: Segment,
    pub is_closed: bool,
    /// Why it can't be archived now, if it is local.
    pub blocker: Option<Blocker>,
}

/// What a retention would do to one partition.
#[derive(Clone, Debug)]
pub struct Removal {
    pub partition: u32,
    pub first_offset: Offset,
    pub records: u64,
    pub bytes: u64,
    /// The target of each consumer that has not read them all, and how many it would lose.
    pub losses: Vec<(String, u64)>,
}

impl Broker {
    pub fn has_archive(&self) -> bool {
        self.0.core.store.has_archive()
    }

    /// By partition and offset. A segment may be archived once it is `local_age_ms` old.
    pub fn segments(&self, stream: &StreamDef, local_age_ms: u64) -> Vec<ListedSegment> {
        let (mut all, now) = (Vec::new(), clock::now());
        for (shard, key) in stream.partitions() {
            let _ = self.0.core.with_partition((shard, key), |partition| {
                all.extend(partition.segments().iter().map(|segment| {
                    ListedSegment {
                        key,
                        segment: *segment,
                        is_closed: partition.is_closed(segment),
                        blocker: blocker_of(partition, segment, local_age_ms, now)
                            .filter(|_| !segment.is_archived()),
                    }
                }));
            });
        }
        all
    }

    /// Gives the settings after `patch`, and what they would remove now. It changes nothing.
    pub async fn try_retention(
        &self,
        stream: Arc<StreamDef>,
        patch: &StreamPatch,
    ) -> Result<(StreamConfig, Vec<Removal>), BrokerError> {
        let config = stream.config.patched(patch)?;
        self.0
            .core
            .blocking(move |core| {
                let unawaited = unawaited_in(core, &stream);
                let removals = stream.partitions().map(|(shard, key)| {
                    removal(core, &stream, &config, core.store.shard(shard)?, key, &unawaited)
                });
                removals.collect::<Result<_, _>>().map(|removals| (config, removals))
            })
            .await
    }

    /// Compacts what the stream holds now, without waiting until that is due.
    pub async fn compact(&self, stream: &StreamDef) -> Result<Compacted, BrokerError> {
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
        &self,
        shard: ShardId,
        key: PartitionKey,
    ) -> Result<Compacted, BrokerError> {
        match self.delegate(shard, &[shard], || Errand::Compact(shard, key)).await? {
            Some(done) => Ok(done),
            None => self.0.core.on_disk(shard, move |shard| shard.compact(key)).await,
        }
    }

    /// Writes a backup of the whole broker, from a thread that may block on `out`.
    pub async fn write_backup(&self, out: impl Write + Send + 'static) -> Result<(), BrokerError> {
        self.0
            .core
            .blocking(move |core| {
                core.store
                    .write_backup(|| core.cluster.as_ref().map(|it| it.freeze()).transpose(), out)
            })
            .await
    }
}

fn removal(
    core: &Core,
    stream: &StreamDef,
    config: &StreamConfig,
    shard: &Shard,
    key: PartitionKey,
    unawaited: &BTreeSet<PartitionKey>,
) -> Result<Removal, StoreError> {
    let (cut, first_offset) = {
        let state = &shard.applied().state;
        let partition = state.partition(key)?;
        (Cut::of(state, partition, config, clock::now(), unawaited), partition.first_offset())
    };
    let Some(trim) = cut.map(|cut| cut.locate(shard, key)).transpose()?.flatten() else {
        return Ok(Removal {
            partition: key.partition,
            first_offset,
            records: 0,
            bytes: 0,
            losses: Vec::new(),
        });
    };
    let (groups, subscriptions, flows): (Vec<_>, Vec<_>, Vec<_>) = core.with_catalog(|catalog| {
        (
            catalog.groups(stream.id).cloned().collect(),
            catalog.subscriptions(stream.id).cloned().collect(),
            catalog.flows().cloned().collect(),
        )
    });
    let (end, mut losses) = (trim.first_offset, Vec::new());
    for group in groups {
        let from = shard.applied().state.partition(key)?.resume_offset(group.id);
        let unread = shard.visible_from(key, from)?.saturating_sub(shard.visible_from(key, end)?);
        losses.push((
            format!("group:{}/{}", stream.name, group.name),
            if from < end { unread } else { 0 },
        ));
    }
    for def in subscriptions {
        losses.push((
            format!("subscription:{}/{}", stream.name, def.name),
            count_backlog(shard, def.queue(key), end)?,
        ));
    }
    let applied = shard.applied();
    let partition = applied.state.partition(key)?;
    let (records, bytes) = partition.removed_by(trim);
    losses.extend(flows.iter().filter_map(|def| {
        Some((def.target(), end.since(partition.flow(def.id)?.next_offset).min(records)))
    }));
    losses.retain(|(_, records)| *records > 0);
    Ok(Removal { partition: key.partition, first_offset: end, records, bytes, losses })
}
