//! The janitor enforces retention, so that it also acts on streams that nobody writes to.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures_util::future::join_all;
use mq_model::{
    Cleanup, Command, GroupId, Partition, PartitionCommand, PartitionKey, Segment, ShardId,
    ShardState, StreamConfig, StreamDef, Target, Timestamp, Trim,
};
use mq_store::{Shard, StoreError, clock};
use tokio::time::timeout;

use crate::{
    core::{Answer, Core},
    supervision::{Address, Behavior, Permit},
};

/// A shard that this node is behind in must not hold up the rest of a round.
const CATCH_UP_PATIENCE: Duration = Duration::from_secs(1);

/// Asks for one round over all partitions.
pub(crate) struct Round(pub Answer<()>);

pub(crate) struct Janitor {
    core: Arc<Core>,
}

impl Behavior for Janitor {
    type Message = Round;

    fn start(core: Arc<Core>, _: Address<Self>) -> Self {
        Self { core }
    }

    async fn handle(&mut self, Round(answer): Round, _permit: Permit) {
        let unawaited = Arc::new(self.unawaited().await);
        for shard in self.core.store.shards().iter().map(Shard::id) {
            let (leads, unawaited) = (self.core.tenure(shard).is_some(), Arc::clone(&unawaited));
            let planned = self.core.on_disk(shard, move |shard| plan(shard, leads, &unawaited));
            let commands = planned.await.unwrap_or_default();
            // Whatever fails here is found again in the next round.
            join_all(commands.into_iter().map(|command| self.core.propose(shard, command))).await;
        }
        self.core.store.disk_usage();
        let _ = answer.send(Ok(()));
    }
}

impl Janitor {
    /// Among the streams that empty and have several partitions, the partitions that no group awaits.
    async fn unawaited(&self) -> BTreeSet<PartitionKey> {
        let core = &self.core;
        let streams = core.with_catalog(|catalog| {
            let is_concerned =
                |it: &&Arc<StreamDef>| it.config.cleanup == Cleanup::Acked && it.shards.len() > 1;
            Vec::from_iter(catalog.all_streams().filter(is_concerned).cloned())
        });
        let shards =
            streams.iter().flat_map(|it| it.shards.iter().copied().chain([ShardId::CATALOG]));
        let catch_up = async |shard| {
            timeout(CATCH_UP_PATIENCE, core.catch_up(shard)).await.ok()?.ok().map(|()| shard)
        };
        let current = join_all(BTreeSet::from_iter(shards).into_iter().map(catch_up)).await;
        let is_current = |stream: &&Arc<StreamDef>| {
            stream.shards.iter().chain([&ShardId::CATALOG]).all(|it| current.contains(&Some(*it)))
        };
        streams.iter().filter(is_current).flat_map(|it| unawaited_in(core, it)).collect()
    }
}

/// A group that has committed anywhere in a stream awaits the partitions where it has no cursor yet.
pub(crate) fn unawaited_in(core: &Core, stream: &StreamDef) -> BTreeSet<PartitionKey> {
    let groups = core.with_catalog(|it| BTreeSet::from_iter(it.groups(stream.id).map(|it| it.id)));
    let committed = |partition: &Partition| {
        let has_committed =
            |id: &GroupId| partition.cursor(*id).is_some_and(|it| it.next_offset.is_some());
        BTreeSet::from_iter(groups.iter().copied().filter(has_committed))
    };
    let each = stream
        .partitions()
        .filter_map(|place| Some((place.1, core.with_partition(place, committed).ok()?)));
    let each = Vec::from_iter(each);
    let all = BTreeSet::from_iter(each.iter().flat_map(|(_, groups)| groups.iter().copied()));
    each.into_iter().filter(|(_, groups)| *groups == all).map(|(key, _)| key).collect()
}

/// Where retention cuts a partition. Real retention and its dry run both go by it.
pub(crate) enum Cut {
    /// An archived segment goes only whole, so that retention never waits for the archive.
    Known(Trim),
    /// With the segment that the search starts in.
    Sought(Target, Option<Segment>),
}

impl Cut {
    pub fn of(
        state: &ShardState,
        partition: &Partition,
        config: &StreamConfig,
        now: Timestamp,
        unawaited: &BTreeSet<PartitionKey>,
    ) -> Option<Self> {
        let is_awaited =
            partition.spec().config.partitions > 1 && !unawaited.contains(&partition.key());
        let target = state.trim_target(partition, config, now, is_awaited)?;
        Some(match partition.segment_for(&target) {
            Some(segment) if segment.is_archived() => Self::Known(Trim::at(segment.base_offset)),
            segment => Self::Sought(target, segment.copied()),
        })
    }

    /// Gives `None` if it removes nothing.
    pub fn locate(self, shard: &Shard, key: PartitionKey) -> Result<Option<Trim>, StoreError> {
        let (trim, start) = match self {
            Self::Known(trim) => (trim, None),
            Self::Sought(target, start) => (shard.locate(key, target)?, start),
        };
        let applied = shard.applied();
        let partition = applied.state.partition(key)?;
        // A position means nothing in a segment that has been compacted since.
        let is_same = start.is_none_or(|start| {
            partition.segment(start.base_offset).is_some_and(|it| it.generation == start.generation)
        });
        Ok((is_same && trim.first_offset > partition.first_offset()).then_some(trim))
    }
}

fn plan(
    shard: &Shard,
    leads: bool,
    unawaited: &BTreeSet<PartitionKey>,
) -> Result<Vec<Command>, StoreError> {
    if let Err(error) = shard.record_damage() {
        tracing::debug!(%error, "damage could not be recorded yet");
    }
    let (now, mut commands, mut cuts) = (clock::now(), Vec::new(), Vec::new());
    let applied = shard.applied();
    for partition in applied.state.partitions().take_while(|_| leads) {
        let key = partition.key();
        cuts.extend(
            Cut::of(&applied.state, partition, &partition.spec().config, now, unawaited)
                .map(|cut| (key, cut)),
        );
        if partition.has_stale_dedup(now) {
            commands.push(Command::Partition(key, PartitionCommand::ExpireDedup));
        }
    }
    drop(applied);
    for (key, cut) in cuts {
        match cut.locate(shard, key) {
            Ok(trim) => {
                commands.extend(trim.map(|it| Command::Partition(key, PartitionCommand::Trim(it))))
            }
            Err(StoreError::Refused(_)) => {}
            Err(error) => {
                tracing::warn!(%error, stream_id = %key.stream, "retention could not read a segment")
            }
        }
    }
    Ok(commands)
}
