//! Tracks what the target has been told about a stream's consumers, so that only changes are shipped.

use std::{collections::BTreeMap, sync::Arc};

use mq_model::{
    GroupDef, Name, Offset, OffsetSet, PartitionKey, Positions, StreamDef, SubscriptionDef,
    queue::QueueConfig,
};
use mq_store::{Shard, StoreError};
use serde::{Deserialize, Serialize};

use super::Outgoing;
use crate::{core::Core, query::Query};

/// A partition's quarantined offsets are shipped only up to this many; beyond it the replica keeps
/// its own list. It also bounds the entries of all backlogs together.
const LISTED_RECORDS: usize = 10_000;
/// A shipment takes partitions until their positions have this many entries, which keeps it well
/// within the target's limit on JSON values.
const SHIPPED_ENTRIES: usize = 20_000;
/// How many blocks of cancelled and rescheduled jobs one partition ships at a time.
const JOB_BLOCKS: usize = 100;

#[derive(Default)]
pub(super) struct SentPositions {
    groups: BTreeMap<Name, u64>,
    subscriptions: BTreeMap<Name, QueueConfig>,
    positions: BTreeMap<u32, Positions>,
    /// By partition, the revision of the last block of jobs.
    job_revisions: BTreeMap<u32, u64>,
    has_named_consumers: bool,
}

impl SentPositions {
    /// Whether the target lacks a group or subscription. Those must arrive before their records, or
    /// the replica could drop records that they need.
    pub fn lacks_consumers(&self, core: &Core, stream: &StreamDef) -> bool {
        core.with_catalog(|catalog| {
            catalog.groups(stream.id).any(|it| !self.groups.contains_key(&it.name))
                || catalog
                    .subscriptions(stream.id)
                    .any(|it| self.subscriptions.get(&it.name) != Some(&it.config))
        })
    }

    /// Adds what has changed to `shipment`, after which the replica's partitions end at `ends`.
    pub async fn update(
        &mut self,
        core: &Arc<Core>,
        stream: &StreamDef,
        ends: &[Offset],
        shipment: &mut Outgoing,
    ) {
        let (groups, subscriptions): (Vec<_>, Vec<_>) = core.with_catalog(|catalog| {
            (
                catalog.groups(stream.id).cloned().collect(),
                catalog.subscriptions(stream.id).cloned().collect(),
            )
        });
        let job_revisions = std::mem::take(&mut self.job_revisions);
        let old = std::mem::replace(
            self,
            Self {
                groups: groups.iter().map(|it| (it.name.clone(), it.lease_ms)).collect(),
                subscriptions: subscriptions
                    .iter()
                    .map(|it| (it.name.clone(), it.config.clone()))
                    .collect(),
                positions: BTreeMap::new(),
                job_revisions,
                has_named_consumers: true,
            },
        );
        let is_same = old.has_named_consumers
            && self.groups.keys().eq(old.groups.keys())
            && self.subscriptions.keys().eq(old.subscriptions.keys());
        shipment.consumers = (!is_same).then(|| {
            (self.groups.keys().cloned().collect(), self.subscriptions.keys().cloned().collect())
        });
        shipment.groups = changed(&self.groups, &old.groups);
        shipment.subscriptions = changed(&self.subscriptions, &old.subscriptions);
        let longest = (LISTED_RECORDS / stream.shards.len() / subscriptions.len().max(1)).max(2);
        let places = stream.partitions().zip(ends).map(|((shard, key), end)| {
            (shard, (key, *end, self.job_revisions.get(&key.partition).copied().unwrap_or(0)))
        });
        let all = core
            .ask_available(Vec::from_iter(places), GetPositions { groups, subscriptions, longest });
        self.positions = all.await.into_iter().collect();
        let shipped = self
            .positions
            .iter()
            .filter_map(|(partition, it)| Some((*partition, it.jobs.last()?.revision)));
        self.job_revisions.extend(shipped);
        shipment.positions = changed(&self.positions, &old.positions);
    }
}

/// A partition's positions, as far as the replica's will reach to the offset in the key. The jobs are those after its revision.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct GetPositions {
    groups: Vec<GroupDef>,
    subscriptions: Vec<Arc<SubscriptionDef>>,
    /// The most entries in one list.
    longest: usize,
}

impl Query for GetPositions {
    type Key = (PartitionKey, Offset, u64);
    type Answer = (u32, Positions);

    fn run(
        &self,
        _: &Core,
        shard: &Shard,
        (key, end, revision): Self::Key,
    ) -> Result<Self::Answer, StoreError> {
        let (Self { groups, subscriptions, longest }, applied) = (self, shard.applied());
        let (state, longest) = (&applied.state, *longest);
        let partition = state.partition(key)?;
        let (mut cursors, mut skipped) = (Vec::new(), Vec::new());
        for (group, cursor) in groups.iter().filter_map(|it| Some((it, partition.cursor(it.id)?))) {
            let Some(next) = cursor.next_offset else { continue };
            // If it has skipped more ranges than can be listed, ship a cursor before the first
            // unlisted one.
            let next =
                cursor.skipped.ranges().nth(longest).map_or(next, |it| it.start.min(next)).min(end);
            let listed: OffsetSet = cursor.skipped.within(Offset(0)..next).collect();
            cursors.push((group.name.clone(), next));
            skipped.extend((!listed.is_empty()).then(|| (group.name.clone(), listed)));
        }
        let floors = subscriptions.iter().filter_map(|it| {
            Some((it.name.clone(), state.queue(it.queue(key)).ok()?.floor(partition).min(end)))
        });
        let backlogs = subscriptions.iter().filter_map(|it| {
            Some((it.name.clone(), state.queue(it.queue(key)).ok()?.backlog(partition, longest)))
        });
        let quarantined: Vec<_> = partition
            .quarantined_from(Offset(0))
            .take(LISTED_RECORDS + 1)
            .take_while(|it| *it < end)
            .collect();
        let positions = Positions {
            groups: cursors,
            skipped,
            subscriptions: floors.collect(),
            holds: partition.holds().clone(),
            quarantined: (quarantined.len() <= LISTED_RECORDS).then_some(quarantined),
            first_offset: partition.first_offset(),
            backlogs: backlogs.collect(),
            jobs: state.job_marks(key).changed_after(revision, JOB_BLOCKS),
        };
        Ok((key.partition, positions))
    }
}

/// Divides positions among as many shipments as they need.
pub(super) fn split(all: Vec<(u32, Positions)>) -> Vec<Vec<(u32, Positions)>> {
    let (mut pieces, mut piece, mut taken) = (Vec::new(), Vec::new(), 0);
    for (partition, positions) in all {
        if taken >= SHIPPED_ENTRIES {
            pieces.push(std::mem::take(&mut piece));
            taken = 0;
        }
        taken += entries(&positions);
        piece.push((partition, positions));
    }
    pieces.push(piece);
    pieces
}

fn entries(of: &Positions) -> usize {
    let backlogs = of
        .backlogs
        .iter()
        .map(|(_, it)| 1 + it.cursors.len() + it.taken.ranges().count() + it.blocked.len());
    let skipped = of.skipped.iter().map(|(_, it)| 1 + it.ranges().count());
    of.groups.len()
        + of.subscriptions.len()
        + of.holds.0.len()
        + of.jobs.iter().map(|it| 1 + it.cancelled.len() + it.new_times.len()).sum::<usize>()
        + of.quarantined.as_ref().map_or(0, Vec::len)
        + backlogs.chain(skipped).sum::<usize>()
}

fn changed<K: Ord + Clone, V: PartialEq + Clone>(
    new: &BTreeMap<K, V>,
    old: &BTreeMap<K, V>,
) -> Vec<(K, V)> {
    new.iter()
        .filter(|(key, value)| old.get(key) != Some(value))
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_positions_of_the_widest_stream_are_split_and_none_is_left_out() {
        let groups = vec![(Name::new("group", "g").unwrap(), Offset(1)); 700];
        let positions = Positions { groups, ..empty() };
        let all = Vec::from_iter((0..1024).map(|partition| (partition, positions.clone())));
        let pieces = split(all.clone());
        assert!(pieces.iter().all(|it| it.len() * 700 < 2 * SHIPPED_ENTRIES));
        assert!(pieces.concat() == all);
    }

    fn empty() -> Positions {
        let (groups, subscriptions, holds, quarantined, first_offset, backlogs, skipped, jobs) =
            Default::default();
        Positions {
            groups,
            subscriptions,
            holds,
            quarantined,
            first_offset,
            backlogs,
            skipped,
            jobs,
        }
    }
}
