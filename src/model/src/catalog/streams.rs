//! Streams' definitions, and the shards of their partitions.

use std::{collections::BTreeSet, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{Catalog, Control, KeyPlacement, Replica, amqp::QueueDef};
use crate::{
    Format, IdSeed, Offset, PartitionKey, PrincipalId, Quota, Refusal, Reply, RowKey, ShardId,
    StreamConfig, StreamId, StreamName, StreamPatch, Timestamp, Trim,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamDef {
    pub id: StreamId,
    pub name: StreamName,
    pub id_seed: IdSeed,
    pub created_at: Timestamp,
    pub config: StreamConfig,
    /// The shard of each partition.
    pub shards: Vec<ShardId>,
    pub creator: PrincipalId,
    pub control: Control,
    /// Its last purge, for each partition.
    pub purged: Vec<Trim>,
    pub replica: Option<Replica>,
    /// What its tenant knows it by. See [`Catalog::draw_in`].
    #[serde(default)]
    pub number: u64,
    /// For each partition, what all its purges together have asked for. Bound sites go by that.
    #[serde(default)]
    pub purged_before: Vec<(Offset, Timestamp)>,
    /// Each number of partitions that it has had, and until when.
    #[serde(default)]
    pub growth: Vec<(u32, Timestamp)>,
    #[serde(default)]
    pub keys: KeyPlacement,
    /// In each partition, the records before this may have their key in another one now.
    #[serde(default)]
    pub moved_keys_end: Vec<Offset>,
    /// It rises whenever it is defined anew.
    #[serde(default)]
    pub version: u64,
    #[serde(default)]
    pub pause: Option<super::Pause>,
    /// If it has been declared as an AMQP queue.
    #[serde(default)]
    pub queue: Option<Arc<QueueDef>>,
}

impl StreamDef {
    /// The shard whose leader runs its groups, subscriptions, probes and bindings.
    pub fn home(&self) -> ShardId {
        self.shards[0]
    }

    /// Finds a partition that a caller named.
    pub fn locate(&self, partition: u32) -> Result<(ShardId, PartitionKey), Refusal> {
        Refusal::check_range("partition", partition.into(), 0..=self.shards.len() as u64 - 1)?;
        Ok((self.shards[partition as usize], PartitionKey { stream: self.id, partition }))
    }

    pub fn partitions(&self) -> impl Iterator<Item = (ShardId, PartitionKey)> {
        (0..)
            .zip(&self.shards)
            .map(|(partition, shard)| (*shard, PartitionKey { stream: self.id, partition }))
    }

    /// Deals the partitions that have no shard yet round the shards.
    fn place_partitions(&mut self, (data_shards, order): Shards<'_>) {
        let mut order = order.iter().copied().cycle();
        for partition in self.shards.len() as u64..self.config.partitions.into() {
            let turn = (self.number + partition) % u64::from(data_shards.max(1));
            self.shards.push(order.next().unwrap_or(ShardId(1 + turn as u32)));
        }
    }

    /// The shards that it has partitions in.
    pub fn distinct_shards(&self) -> BTreeSet<ShardId> {
        self.shards.iter().copied().collect()
    }
}

/// How many data shards there are, and in a cluster the order in which they get partitions.
pub(super) type Shards<'a> = (u32, &'a [ShardId]);

impl Catalog {
    /// In a cluster, the shards in the order in which they should get new partitions of `stream`: first
    /// those with the fewest of its own, then by `busyness`, by all their partitions, and by how
    /// many streams have their home there.
    pub fn shard_order(
        &self,
        stream: Option<&StreamDef>,
        busyness: impl Fn(ShardId) -> u32,
    ) -> Vec<ShardId> {
        let Some(map) = self.cluster() else { return Vec::new() };
        let [mut own, mut all, mut homes] = [(); 3].map(|()| vec![0_u32; map.keepers.len()]);
        for def in self.all_streams() {
            def.shards.iter().for_each(|it| all[it.0 as usize] += 1);
            homes[def.home().0 as usize] += 1;
        }
        stream.iter().flat_map(|it| &it.shards).for_each(|it| own[it.0 as usize] += 1);
        let mut order =
            Vec::from_iter(map.shards().skip(1).filter(|it| !map.starting.contains_key(it)));
        order.sort_by_cached_key(|it| {
            let index = it.0 as usize;
            (own[index], busyness(*it), all[index], homes[index])
        });
        order
    }

    pub(super) fn put_stream(
        &mut self,
        now: Timestamp,
        (name, patch): (StreamName, StreamPatch),
        (id_seed, shards, replica): (IdSeed, Shards<'_>, Option<Replica>),
        by: PrincipalId,
        dirty: &mut BTreeSet<RowKey>,
    ) -> Result<Reply, Refusal> {
        if let Ok(existing) = self.stream(&name) {
            return existing.config.check_agrees(&name.name, &patch).map(|()| Reply::Done);
        }
        let replicas = self.replicas(patch.replicas)?;
        let defaults = match self.format {
            Format::V1 => StreamConfig::of_format_1(),
            Format::V2 => StreamConfig::default(),
        };
        let config =
            defaults.changed(&StreamPatch { replicas: Some(replicas), ..patch }).validated()?;
        self.check_quota(Quota::Streams, &name.tenant, by)?;
        let (id, number) = self.draw_in(&name.tenant, dirty);
        let id = StreamId(id);
        let mut def = StreamDef {
            id,
            name,
            id_seed,
            created_at: now,
            config,
            shards: Vec::new(),
            creator: by,
            control: Control::default(),
            purged: Vec::new(),
            replica,
            number,
            purged_before: Vec::new(),
            growth: Vec::new(),
            keys: KeyPlacement::default(),
            moved_keys_end: Vec::new(),
            version: 0,
            pause: None,
            queue: None,
        };
        def.place_partitions(shards);
        self.set_stream(def);
        dirty.insert(RowKey::Stream(id));
        self.follow_replicas(replicas, dirty);
        Ok(Reply::Created)
    }

    pub(super) fn patch_stream(
        &mut self,
        now: Timestamp,
        (name, patch): (&StreamName, StreamPatch),
        (shards, keyed_ends): (Shards<'_>, Vec<Offset>),
        dirty: &mut BTreeSet<RowKey>,
    ) -> Result<Reply, Refusal> {
        let mut def = StreamDef::clone(self.stream(name)?);
        let replicas = self.replicas(patch.replicas)?.max(def.config.replicas);
        def.config = def.config.patched(&patch)?;
        if def.config.partitions as usize > def.shards.len() && self.format >= Format::V2 {
            def.growth.push((def.shards.len() as u32, now));
            def.moved_keys_end = keyed_ends;
        }
        def.place_partitions(shards);
        dirty.insert(RowKey::Stream(def.id));
        self.set_stream(def);
        self.follow_replicas(replicas, dirty);
        Ok(Reply::Done)
    }

    pub(super) fn delete_stream(
        &mut self,
        name: &StreamName,
        dirty: &mut BTreeSet<RowKey>,
    ) -> Result<Reply, Refusal> {
        let def = Arc::clone(self.stream(name)?);
        if def.config.protected {
            return Err(Refusal::Protected(name.name.clone()));
        }
        let (id, replicas) = (def.id, def.config.replicas);
        self.forget_queue(&def, dirty);
        dirty.insert(RowKey::Stream(id));
        dirty.extend(self.groups(id).map(|group| RowKey::Group(id, group.id)));
        dirty.extend(self.subscriptions(id).map(|def| RowKey::Subscription(id, def.id)));
        self.ids.remove(name);
        self.entries.remove(&id);
        self.pushing.retain(|(stream, _)| *stream != id);
        self.follow_replicas(replicas, dirty);
        Ok(Reply::Done)
    }
}
