//! The catalog: what has been defined, and in which shard each partition lives.

mod access;
pub(crate) mod amqp;
mod bridges;
mod cluster;
mod control;
mod erasures;
mod flow_index;
mod flows;
mod groups;
mod keys;
mod makers;
mod placement;
mod push;
mod replication;
mod roles;
mod streams;
mod subscriptions;
mod versions;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    sync::Arc,
};

use serde::{Deserialize, Serialize};

pub use self::{
    access::{AccessCommand, KeyDef, PrincipalDef, PrincipalPatch, ScramKeys, TenantDef},
    bridges::{Bridge, Direction, MqttServer},
    cluster::{ClusterCommand, ClusterMap, NodeDef, Standing},
    control::{Control, Pause, PurgeBounds, QueuePurge, Rate, Steering, Subject},
    erasures::{ErasedCounts, Erasure, ErasureProgress, ErasureRequest, Fingerprint, Selector},
    flows::{FlowDef, NewFlow, Routes, Rule},
    groups::GroupDef,
    keys::{KeyPlacement, Layout},
    makers::grants_for,
    push::{Push, PushChange, PushPatch, Secret},
    replication::{Binding, Credentials, Replica},
    roles::{
        Check, Detour, FlowKind, Job, Missed, OnFailure, Probe, Proxy, Recurrence, Replay, Role,
        Tap, Test, TestResult, TestStatus, Times, Webhook,
    },
    streams::StreamDef,
    subscriptions::SubscriptionDef,
    versions::Precondition,
};
use crate::{
    Author, Format, IdSeed, Name, Offset, PrincipalId, Refusal, Reply, Row, RowKey, ShardId,
    StreamId, StreamName, StreamPatch, Timestamp, queue::QueuePatch,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CatalogCommand {
    /// Creates a stream, or confirms that it exists with the given settings.
    PutStream {
        name: StreamName,
        patch: StreamPatch,
        id_seed: IdSeed,
        data_shards: u32,
        replica: Option<Replica>,
        /// In a cluster: the shards that its partitions are dealt round, in place of all in turn.
        #[serde(default)]
        shard_order: Vec<ShardId>,
    },
    PatchStream {
        name: StreamName,
        patch: StreamPatch,
        data_shards: u32,
        /// If it adds partitions: where the keyed records of each end.
        #[serde(default)]
        keyed_ends: Vec<Offset>,
        #[serde(default)]
        shard_order: Vec<ShardId>,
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
    StartErasure(Box<Erasure>),
    NoteErasure((StreamId, u64), ErasureProgress),
    Amqp(Box<amqp::AmqpCommand>),
}

impl CatalogCommand {
    /// The others are the broker's own notes.
    pub(crate) fn is_audited(&self) -> bool {
        !matches!(
            self,
            Self::NoteErasure(_, ErasureProgress { finished_at: None, .. })
                | Self::Cluster(ClusterCommand::Started(_))
                | Self::Steer(
                    _,
                    Steering::PlaceKeys(_) | Steering::ResetKeys(_) | Steering::Mirror(..)
                )
        )
    }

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
            | Self::StartErasure(_)
            | Self::NoteErasure(..)
            | Self::Amqp(_)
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
    flow_index: flow_index::FlowIndex,
    detours: BTreeMap<StreamName, Vec<Arc<FlowDef>>>,
    /// The subscriptions that push.
    pushing: BTreeSet<(StreamId, crate::SubscriptionId)>,
    access: access::Access,
    cluster: Option<ClusterMap>,
    erasures: BTreeMap<(StreamId, u64), Arc<Erasure>>,
    topology: amqp::Topology,
    format: Format,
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

    /// Whether the catalog once held this stream and has deleted it.
    pub fn has_deleted(&self, stream: StreamId) -> bool {
        stream.0 <= self.last_id && !self.entries.contains_key(&stream)
    }

    /// `dirty` must be empty, and stays so if nothing changes.
    pub(crate) fn apply(
        &mut self,
        now: Timestamp,
        command: CatalogCommand,
        by: &Author,
        dirty: &mut BTreeSet<RowKey>,
    ) -> Result<Reply, Refusal> {
        self.check_preconditions(&command, &by.preconditions)?;
        let definition = command.definition().filter(|_| self.format >= Format::V2);
        let before = definition.as_ref().and_then(|it| self.version_of(it));
        let reply = self.dispatch(now, command, by.principal, dirty)?;
        if let Some(definition) = definition.filter(|_| !dirty.is_empty()) {
            // It fails for one that has just been deleted.
            let _ = self.raise_version(&definition, before, now);
        }
        Ok(reply)
    }

    fn dispatch(
        &mut self,
        now: Timestamp,
        command: CatalogCommand,
        by: PrincipalId,
        dirty: &mut BTreeSet<RowKey>,
    ) -> Result<Reply, Refusal> {
        match command {
            CatalogCommand::PutStream {
                name,
                patch,
                id_seed,
                data_shards,
                replica,
                shard_order,
            } => {
                let shards = (data_shards, &*shard_order);
                self.put_stream(now, (name, patch), (id_seed, shards, replica), by, dirty)
            }
            CatalogCommand::StartErasure(erasure) => self.start_erasure(now, *erasure, dirty),
            CatalogCommand::NoteErasure(key, progress) => self.note_erasure(key, progress, dirty),
            CatalogCommand::PatchStream { name, patch, data_shards, keyed_ends, shard_order } => {
                let shards = (data_shards, &*shard_order);
                self.patch_stream(now, (&name, patch), (shards, keyed_ends), dirty)
            }
            CatalogCommand::Amqp(command) => self.change_amqp(now, *command, by, dirty),
            CatalogCommand::Access(command) => self.change_access(now, command, by, dirty),
            CatalogCommand::Cluster(command) => self.change_cluster(command, dirty),
            CatalogCommand::DeleteStream { name } => self.delete_stream(&name, dirty),
            CatalogCommand::PutGroup { stream, group, lease_ms } => {
                self.put_group(&stream, group, lease_ms, by, dirty)
            }
            CatalogCommand::PutSubscription { stream, name, patch } => {
                self.put_subscription(&Arc::clone(self.stream(&stream)?), name, *patch, by, dirty)
            }
            CatalogCommand::DeleteSubscription { stream, name } => {
                Self::check_not_of_queue(self.stream(&stream)?, &name)?;
                self.check_not_of_bridge(self.stream(&stream)?, &name)?;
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
                self.delete_group(self.stream(&stream)?.id, &group, dirty)
            }
        }
    }

    fn draw_id(&mut self, dirty: &mut BTreeSet<RowKey>) -> u64 {
        dirty.insert(RowKey::CatalogCounter);
        self.last_id += 1;
        self.last_id
    }

    pub(crate) fn set_format(&mut self, format: Format) {
        self.format = format;
    }

    pub(crate) fn upgrade(&mut self) {
        self.format = Format::V2;
        self.start_numbering();
        for entry in self.entries.values_mut() {
            Arc::make_mut(&mut entry.def).config.upgrade();
            for def in entry.subscriptions.values_mut().map(Arc::make_mut) {
                (def.config.holds_records, def.config.dead_letter_expired) = (true, true);
            }
        }
    }

    /// It is 0 until something has been defined.
    pub fn last_id(&self) -> u64 {
        self.last_id
    }

    pub(crate) fn set_last_id(&mut self, last_id: u64) {
        self.last_id = last_id;
    }

    pub(crate) fn set_stream(&mut self, mut def: StreamDef) {
        def.number = number_or_id(def.number, def.id.0);
        self.ids.insert(def.name.clone(), def.id);
        self.topology.note_stream(&def);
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
            RowKey::Erasure(stream, id) => {
                Some(Row::Erasure(Box::new(Erasure::clone(self.erasure((stream, id)).ok()?))))
            }
            RowKey::Amqp(id) => self.topology.row(id).map(Row::Amqp),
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
            .chain(self.topology.row_keys())
            .chain(self.erasures.keys().map(|(stream, id)| RowKey::Erasure(*stream, *id)))
            .chain(self.flows().map(|def| RowKey::FlowDef(def.id)))
            .chain(self.tenants().map(|def| RowKey::Tenant(def.id)))
            .chain(self.principals().map(|def| RowKey::Principal(def.id)))
    }
}

/// A row of format 1 has no number, and was known by its id.
fn number_or_id(number: u64, id: u64) -> u64 {
    if number == 0 { id } else { number }
}
