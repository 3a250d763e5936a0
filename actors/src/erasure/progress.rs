//! What an erasure still waits for: segments, the nodes' logs, the archive and bound sites.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use futures_util::future::join_all;
use mq_model::{
    Erasure, ErasureProgress, FlowDef, Internal, LogIndex, Name, NodeId, PartitionKey, ShardId,
    StreamId, StreamName,
};
use mq_store::{Shard, StoreError, WipeStatus};
use serde::{Deserialize, Serialize};

use crate::{Broker, BrokerError, Report, broker::Rpc, core::Core, query::Query};

pub(super) type Indexes = BTreeMap<ShardId, LogIndex>;

/// How far one node has got in wiping its own files.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct NodeWipes {
    node: Option<NodeId>,
    /// For each of its replicas: its applied index and its wipe status.
    shards: Vec<(ShardId, LogIndex, WipeStatus)>,
    /// It has files of a replica that it has yet to delete.
    has_closed_replicas: bool,
    /// Set if the node has files that are never wiped, with the reason.
    leftovers: Option<String>,
    is_held_by_backup: bool,
}

impl NodeWipes {
    pub fn of(core: &Core) -> Result<Self, BrokerError> {
        let shards = core.store.shards().into_iter();
        let shards = shards.map(|it| (it.id(), it.applied().index, it.stats().wipes.status()));
        Ok(Self {
            node: core.cluster.as_ref().map(|it| it.node()),
            shards: shards.collect(),
            has_closed_replicas: !core
                .store
                .closed_replicas()
                .map_err(StoreError::from)?
                .is_empty(),
            leftovers: core.store.unwiped_files().map(str::to_owned),
            is_held_by_backup: core.store.is_held_by_backup(),
        })
    }

    fn covers(&self, indexes: &Indexes) -> bool {
        let is_wiped = |(id, applied, wipes): &(_, LogIndex, WipeStatus)| {
            indexes.get(id).is_none_or(|index| applied >= index && wipes.covers(*index))
        };
        !self.has_closed_replicas && self.shards.iter().all(is_wiped)
    }
}

/// The logs that have erased records in their segments, each with its stream, and the streams that
/// have objects to delete in the archive.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Unwiped;

impl Query for Unwiped {
    type Key = ();
    type Answer = (Vec<(PartitionKey, StreamName)>, BTreeSet<StreamId>);

    fn run(&self, _: &Core, shard: &Shard, (): Self::Key) -> Result<Self::Answer, StoreError> {
        let state = &shard.applied().state;
        let marked = state.partitions().filter(|it| !it.erased().is_empty());
        let marked = marked.map(|it| (it.key(), it.spec().stream.clone()));
        Ok((marked.collect(), state.garbage().map(|it| it.key.stream).collect()))
    }
}

/// The state of segments, nodes, archive and bindings, gathered once for all erasures.
pub(super) struct Survey<'a> {
    broker: &'a Broker,
    /// The streams that have erased records in their segments, or in those of their dead letters.
    marked: BTreeSet<StreamName>,
    has_marked_notes: bool,
    /// The streams that still have objects to delete in the archive.
    garbage: BTreeSet<StreamId>,
    /// Each node's answer by its target name, or `None` if it did not answer.
    nodes: BTreeMap<String, Option<NodeWipes>>,
    bindings: Vec<(Arc<FlowDef>, Report)>,
}

impl<'a> Survey<'a> {
    pub async fn take(broker: &'a Broker, erasures: &[Arc<Erasure>]) -> Result<Self, BrokerError> {
        broker.cluster().catch_up(&broker.cluster().shard_ids()).await?;
        let (mut marked, mut has_marked_notes, mut garbage) =
            (BTreeSet::new(), false, BTreeSet::new());
        let shards = Vec::from_iter(broker.core().shard_ids().into_iter().map(|id| (id, ())));
        for (logs, streams) in broker.core().ask_all(shards, Unwiped).await? {
            has_marked_notes |= logs.iter().any(|(key, _)| *key == Internal::Notes.key());
            marked.extend(logs.into_iter().map(|(_, stream)| stream));
            garbage.extend(streams);
        }
        let mut answers = broker.broadcast::<NodeWipes>(|| Rpc::Wipes).await;
        answers.push(NodeWipes::of(broker.core())?);
        let tenants = BTreeSet::from_iter(erasures.iter().map(|it| &it.stream.tenant));
        let (nodes, bindings) = broker.with_catalog(|catalog| {
            let answer = |id| answers.iter().find(|it| it.node == id).cloned();
            let nodes = match catalog.cluster() {
                Some(map) => map
                    .members()
                    .map(|it| (format!("node:{}", it.name), answer(Some(it.id))))
                    .collect(),
                None => [("node".to_owned(), answer(None))].into(),
            };
            let bindings =
                catalog.flows().filter(|it| it.binding().is_some() && tenants.contains(&it.tenant));
            (nodes, Vec::from_iter(bindings.cloned()))
        });
        let reports = join_all(bindings.iter().map(|def| broker.flows().condition(def))).await;
        let bindings = bindings.into_iter().zip(reports).collect();
        Ok(Self { broker, marked, has_marked_notes, garbage, nodes, bindings })
    }

    /// The targets whose segments have still to be written anew.
    pub fn unwritten(&self, erasure: &Erasure) -> Vec<String> {
        let is_marked = |name: &&Name| {
            self.marked.contains(&StreamName { name: (*name).clone(), ..erasure.stream.clone() })
        };
        let streams =
            erasure.progress.erased.keys().chain([&erasure.stream.name]).filter(is_marked);
        let notes = self.has_marked_notes.then(|| "notes".to_owned());
        streams.map(|name| format!("stream:{name}")).chain(notes).collect()
    }

    /// `wiped_at` says how far each shard's log must be wiped. It is `None` until the erasure's
    /// segments have been rewritten.
    pub fn progress_of(&self, erasure: &Erasure, wiped_at: Option<&Indexes>) -> ErasureProgress {
        let mut progress = ErasureProgress { pending: BTreeMap::new(), ..erasure.progress.clone() };
        let (reach, is_archived) = self.broker.with_catalog(|catalog| {
            let reach = catalog.reach_of(erasure);
            let ids = reach.iter().filter_map(|name| {
                catalog.stream(&StreamName { name: name.clone(), ..erasure.stream.clone() }).ok()
            });
            let is_archived = ids.into_iter().any(|it| self.garbage.contains(&it.id));
            (reach, is_archived)
        });
        let mut wait = |target: &str, cause: &str| {
            progress.pending.insert(target.to_owned(), cause.to_owned())
        };
        for target in self.unwritten(erasure).iter().filter(|_| wiped_at.is_none()) {
            wait(
                target,
                "its segments are being written anew; damage or a full disk holds that up",
            );
        }
        if is_archived {
            wait("archive", "it has objects still to delete; see /health if that lasts");
        }
        for (target, answer) in &self.nodes {
            match (answer, wiped_at) {
                (None, _) => drop(wait(
                    target,
                    "it does not answer; start it, or remove it and destroy its disk",
                )),
                (Some(NodeWipes { leftovers: Some(cause), .. }), _) => {
                    progress.unreached.insert(target.clone(), cause.clone());
                }
                (Some(NodeWipes { is_held_by_backup: true, .. }), _) => {
                    wait(target, "it keeps its old files until a backup has ended");
                }
                (Some(wipes), Some(indexes)) if wipes.covers(indexes) => {}
                _ => drop(wait(target, "it is giving up its old files")),
            }
        }
        let is_bound = |def: &FlowDef| {
            def.tenant == erasure.stream.tenant && reach.contains(&def.routes.source)
        };
        let bindings = Vec::from_iter(self.bindings.iter().filter(|(def, _)| is_bound(def)));
        for (def, report) in &bindings {
            add_site(&mut progress, erasure, def, report);
        }
        let is_unbound = |target: &&String| {
            target.starts_with("replication:")
                && bindings.iter().all(|(def, _)| def.target() != **target)
        };
        for target in erasure.progress.pending.keys().filter(is_unbound) {
            progress
                .unreached
                .insert(target.clone(), "it was deleted before its site had finished".into());
        }
        progress
    }
}

fn add_site(progress: &mut ErasureProgress, erasure: &Erasure, def: &FlowDef, report: &Report) {
    let (target, worker) = (def.target(), &report.worker);
    let conflict =
        worker.last_error.as_ref().filter(|(_, it)| worker.failures > 0 && it.is_conflict());
    let cause = match (worker.erasures.get(&erasure.request.id), conflict) {
        (Some(there), _) if there.finished_at.is_some() => {
            let unreached = there.unreached.iter();
            return progress
                .unreached
                .extend(unreached.map(|(it, cause)| (format!("{target}/{it}"), cause.clone())));
        }
        (_, Some((_, error))) => {
            return drop(progress.unreached.insert(target, error.message.clone()));
        }
        _ if def.control.is_paused => "it is paused; resume it".to_owned(),
        _ => report.obstacle.clone().unwrap_or_else(|| "its site has not finished yet".into()),
    };
    progress.pending.insert(target, cause);
}
