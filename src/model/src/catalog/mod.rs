//! The catalog: what has been defined, and in which shard each partition lives.

mod access;
mod cluster;
mod control;
mod flows;
mod replication;
mod roles;
mod subscriptions;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    sync::Arc,
};

use serde::{Deserialize, Serialize};

pub use self::{
    access::{AccessCommand, KeyDef, PrincipalDef, PrincipalPatch, TenantDef},
    cluster::{ClusterCommand, ClusterMap, NodeDef, Standing},
    control::{Control, QueuePurge, Steering, Subject},
    flows::{FlowDef, NewFlow, Routes, Rule},
    replication::{Binding, Credentials, Replica},
    roles::{
        Check, Detour, FlowKind, OnFailure, Probe, Proxy, Replay, Role, Tap, Test, TestResult,
        TestStatus, Webhook,
    },
    subscriptions::SubscriptionDef,
};
use crate::{
    GroupId, IdSeed, Name, PartitionKey, PrincipalId, Quota, Refusal, Reply, Row, RowKey, ShardId,
    StreamConfig, StreamId, StreamName, StreamPatch, Timestamp, Trim, limits, queue::QueuePatch,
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
}

impl StreamDef {
    /// The shard whose leader runs its consumers and flows.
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

    /// Deals the partitions that have no shard yet round the data shards.
    fn place_partitions(&mut self, data_shards: u32) {
        for partition in self.shards.len() as u64..self.config.partitions.into() {
            let turn = (self.id.0 + partition) % u64::from(data_shards.max(1));
            self.shards.push(ShardId(1 + turn as u32));
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupDef {
    pub id: GroupId,
    pub name: Name,
    pub lease_ms: u64,
    pub creator: PrincipalId,
    pub control: Control,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CatalogCommand {
    /// Creates a stream, or confirms that it exists with the given settings.
    PutStream {
        name: StreamName,
        patch: StreamPatch,
        id_seed: IdSeed,
        data_shards: u32,
        replica: Option<Replica>,
    },
    PatchStream {
        name: StreamName,
        patch: StreamPatch,
        data_shards: u32,
    },
    DeleteStream {
        name: StreamName,
    },
    PutGroup {
        stream: StreamName,
        group: Name,
        lease_ms: Option<u64>,
    },
    DeleteGroup {
        stream: StreamName,
        group: Name,
    },
    PutSubscription {
        stream: StreamName,
        name: Name,
        patch: Box<QueuePatch>,
    },
    DeleteSubscription {
        stream: StreamName,
        name: Name,
    },
    PutFlow(Box<NewFlow>),
    DeleteFlow {
        tenant: Name,
        kind: FlowKind,
        name: Name,
    },
    /// Deletes a flow unless it has been renewed.
    ExpireFlow(Name, FlowKind, Name),
    Steer(Subject, Steering),
    Access(AccessCommand),
    Cluster(ClusterCommand),
}

impl CatalogCommand {
    /// The one stream that it concerns. A flow's change can concern any.
    pub fn stream(&self) -> Option<&StreamName> {
        match self {
            Self::PutStream { name, .. }
            | Self::PatchStream { name, .. }
            | Self::DeleteStream { name } => Some(name),
            Self::PutGroup { stream, .. }
            | Self::DeleteGroup { stream, .. }
            | Self::PutSubscription { stream, .. }
            | Self::DeleteSubscription { stream, .. } => Some(stream),
            Self::Steer(subject, _) => subject.stream(),
            Self::PutFlow(_)
            | Self::DeleteFlow { .. }
            | Self::ExpireFlow(..)
            | Self::Access(_)
            | Self::Cluster(_) => None,
        }
    }
}

#[derive(Clone, Debug)]
struct Entry {
    def: Arc<StreamDef>,
    groups: BTreeMap<Name, GroupDef>,
    subscriptions: BTreeMap<Name, Arc<SubscriptionDef>>,
}

#[derive(Clone, Debug, Default)]
pub struct Catalog {
    /// All definitions draw their ids from this one counter.
    last_id: u64,
    ids: BTreeMap<StreamName, StreamId>,
    entries: BTreeMap<StreamId, Entry>,
    flows: BTreeMap<(Name, FlowKind, Name), Arc<FlowDef>>,
    detours: BTreeMap<StreamName, Vec<Arc<FlowDef>>>,
    access: access::Access,
    cluster: Option<ClusterMap>,
}

impl Catalog {
    pub fn stream(&self, name: &StreamName) -> Result<&Arc<StreamDef>, Refusal> {
        let found = self.ids.get(name).and_then(|id| self.stream_by_id(*id));
        found.ok_or_else(|| Refusal::StreamNotFound(name.name.clone()))
    }

    pub fn stream_by_id(&self, id: StreamId) -> Option<&Arc<StreamDef>> {
        self.entries.get(&id).map(|entry| &entry.def)
    }

    pub fn all_streams(&self) -> impl ExactSizeIterator<Item = &Arc<StreamDef>> {
        self.entries.values().map(|entry| &entry.def)
    }

    /// A tenant's streams by name, from just after `after`.
    pub fn streams(
        &self,
        tenant: &Name,
        after: Option<Name>,
    ) -> impl Iterator<Item = &Arc<StreamDef>> {
        let start =
            StreamName { tenant: tenant.clone(), name: after.unwrap_or_else(Name::before_all) };
        self.ids
            .range((Bound::Excluded(start), Bound::Unbounded))
            .take_while(move |(name, _)| name.tenant == *tenant)
            .filter_map(|(_, id)| self.stream_by_id(*id))
    }

    pub fn group(&self, stream: StreamId, name: &Name) -> Result<&GroupDef, Refusal> {
        let entry = self.entries.get(&stream).ok_or(Refusal::StreamDeleted)?;
        entry.groups.get(name).ok_or_else(|| Refusal::GroupNotFound(name.clone()))
    }

    /// A stream's groups by name.
    pub fn groups(&self, stream: StreamId) -> impl Iterator<Item = &GroupDef> {
        self.entries.get(&stream).into_iter().flat_map(|entry| entry.groups.values())
    }

    /// Whether the catalog once held this stream and has deleted it.
    pub fn has_deleted(&self, stream: StreamId) -> bool {
        stream.0 <= self.last_id && !self.entries.contains_key(&stream)
    }

    pub(crate) fn apply(
        &mut self,
        now: Timestamp,
        command: CatalogCommand,
        by: PrincipalId,
        dirty: &mut BTreeSet<RowKey>,
    ) -> Result<Reply, Refusal> {
        match command {
            CatalogCommand::PutStream { name, patch, id_seed, data_shards, replica } => {
                if let Ok(existing) = self.stream(&name) {
                    return existing.config.check_agrees(&name.name, &patch).map(|()| Reply::Done);
                }
                let replicas = self.replicas(patch.replicas)?;
                let config =
                    StreamConfig::created(&StreamPatch { replicas: Some(replicas), ..patch })?;
                self.check_quota(Quota::Streams, &name.tenant, by)?;
                let id = StreamId(self.draw_id(dirty));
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
                };
                def.place_partitions(data_shards);
                self.set_stream(def);
                dirty.insert(RowKey::Stream(id));
                self.follow_replicas(replicas, dirty);
                Ok(Reply::Created)
            }
            CatalogCommand::PatchStream { name, patch, data_shards } => {
                let mut def = StreamDef::clone(self.stream(&name)?);
                let replicas = self.replicas(patch.replicas)?.max(def.config.replicas);
                def.config = def.config.patched(&patch)?;
                def.place_partitions(data_shards);
                dirty.insert(RowKey::Stream(def.id));
                self.set_stream(def);
                self.follow_replicas(replicas, dirty);
                Ok(Reply::Done)
            }
            CatalogCommand::Access(command) => self.change_access(now, command, dirty),
            CatalogCommand::Cluster(command) => self.change_cluster(command, dirty),
            CatalogCommand::DeleteStream { name } => self.delete_stream(&name, dirty),
            CatalogCommand::PutGroup { stream, group, lease_ms } => {
                self.put_group(&stream, group, lease_ms, by, dirty)
            }
            CatalogCommand::PutSubscription { stream, name, patch } => {
                self.put_subscription(&Arc::clone(self.stream(&stream)?), name, *patch, by, dirty)
            }
            CatalogCommand::DeleteSubscription { stream, name } => {
                self.delete_subscription(self.stream(&stream)?.id, &name, dirty)
            }
            CatalogCommand::PutFlow(new) => self.put_flow(now, *new, dirty),
            CatalogCommand::DeleteFlow { tenant, kind, name } => {
                self.delete_flow((tenant, kind, name), dirty)
            }
            CatalogCommand::ExpireFlow(tenant, kind, name) => {
                self.expire_flow(now, (tenant, kind, name), dirty)
            }
            CatalogCommand::Steer(subject, steering) => self.steer(&subject, steering, dirty),
            CatalogCommand::DeleteGroup { stream, group } => {
                let stream = self.stream(&stream)?.id;
                dirty.insert(RowKey::Group(stream, self.group(stream, &group)?.id));
                self.entries.entry(stream).and_modify(|entry| drop(entry.groups.remove(&group)));
                Ok(Reply::Done)
            }
        }
    }

    fn delete_stream(
        &mut self,
        name: &StreamName,
        dirty: &mut BTreeSet<RowKey>,
    ) -> Result<Reply, Refusal> {
        let def = self.stream(name)?;
        if def.config.protected {
            return Err(Refusal::Protected(name.name.clone()));
        }
        let (id, replicas) = (def.id, def.config.replicas);
        dirty.insert(RowKey::Stream(id));
        dirty.extend(self.groups(id).map(|group| RowKey::Group(id, group.id)));
        dirty.extend(self.subscriptions(id).map(|def| RowKey::Subscription(id, def.id)));
        self.ids.remove(name);
        self.entries.remove(&id);
        self.follow_replicas(replicas, dirty);
        Ok(Reply::Done)
    }

    fn put_group(
        &mut self,
        stream: &StreamName,
        name: Name,
        lease_ms: Option<u64>,
        by: PrincipalId,
        dirty: &mut BTreeSet<RowKey>,
    ) -> Result<Reply, Refusal> {
        let (tenant, stream) = (&stream.tenant, self.stream(stream)?.id);
        if let Some(lease_ms) = lease_ms {
            Refusal::check_range("lease_ms", lease_ms, limits::MIN_LEASE_MS..=limits::LEASE_MS)?;
        }
        let (mut group, reply) = match self.group(stream, &name) {
            Ok(existing) => (existing.clone(), Reply::Done),
            Err(_) if self.groups(stream).count() >= limits::GROUPS_PER_STREAM => {
                return Err(Refusal::Invalid(format!(
                    "the stream has the most groups allowed, {}; delete one that is unused",
                    limits::GROUPS_PER_STREAM
                )));
            }
            Err(_) => {
                self.check_quota(Quota::ConsumerGroups, tenant, by)?;
                let id = GroupId(self.draw_id(dirty));
                (
                    GroupDef {
                        id,
                        name,
                        lease_ms: limits::DEFAULT_LEASE_MS,
                        creator: by,
                        control: Control::default(),
                    },
                    Reply::Created,
                )
            }
        };
        group.lease_ms = lease_ms.unwrap_or(group.lease_ms);
        dirty.insert(RowKey::Group(stream, group.id));
        self.set_group(stream, group);
        Ok(reply)
    }

    fn draw_id(&mut self, dirty: &mut BTreeSet<RowKey>) -> u64 {
        dirty.insert(RowKey::CatalogCounter);
        self.last_id += 1;
        self.last_id
    }

    /// It is 0 until something has been defined.
    pub fn last_id(&self) -> u64 {
        self.last_id
    }

    pub(crate) fn set_last_id(&mut self, last_id: u64) {
        self.last_id = last_id;
    }

    pub(crate) fn set_stream(&mut self, def: StreamDef) {
        self.ids.insert(def.name.clone(), def.id);
        let old = self.entries.remove(&def.id).map(|entry| (entry.groups, entry.subscriptions));
        let (groups, subscriptions) = old.unwrap_or_default();
        self.entries.insert(def.id, Entry { def: Arc::new(def), groups, subscriptions });
    }

    pub(crate) fn set_group(&mut self, stream: StreamId, group: GroupDef) {
        if let Some(entry) = self.entries.get_mut(&stream) {
            entry.groups.insert(group.name.clone(), group);
        }
    }

    pub(crate) fn row(&self, key: RowKey) -> Option<Row> {
        match key {
            RowKey::CatalogCounter => {
                (self.last_id > 0).then_some(Row::CatalogCounter(self.last_id))
            }
            RowKey::Cluster => self.cluster.clone().map(Row::Cluster),
            RowKey::Stream(id) => Some(Row::Stream(StreamDef::clone(self.stream_by_id(id)?))),
            RowKey::Group(stream, id) => {
                Some(Row::Group(stream, self.groups(stream).find(|it| it.id == id)?.clone()))
            }
            RowKey::Subscription(stream, id) => Some(Row::Subscription(
                stream,
                SubscriptionDef::clone(self.subscription_by_id(stream, id)?),
            )),
            RowKey::Tenant(id) => {
                Some(Row::Tenant(TenantDef::clone(self.tenants().find(|it| it.id == id)?)))
            }
            RowKey::Principal(id) => {
                Some(Row::Principal(PrincipalDef::clone(self.principals().find(|it| it.id == id)?)))
            }
            RowKey::FlowDef(id) => {
                Some(Row::FlowDef(Box::new(FlowDef::clone(self.flow_by_id(id)?))))
            }
            _ => None,
        }
    }

    pub(crate) fn row_keys(&self) -> impl Iterator<Item = RowKey> {
        let streams = self.entries.keys().flat_map(|&id| {
            let groups = self.groups(id).map(move |def| RowKey::Group(id, def.id));
            let subscriptions =
                self.subscriptions(id).map(move |def| RowKey::Subscription(id, def.id));
            [RowKey::Stream(id)].into_iter().chain(groups).chain(subscriptions)
        });
        [RowKey::CatalogCounter, RowKey::Cluster]
            .into_iter()
            .chain(streams)
            .chain(self.flows().map(|def| RowKey::FlowDef(def.id)))
            .chain(self.tenants().map(|def| RowKey::Tenant(def.id)))
            .chain(self.principals().map(|def| RowKey::Principal(def.id)))
    }
}
