//! The ways to find a flow, so that a change to one need not look at all the others.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{FlowDef, FlowKind};
use crate::{FlowId, Name, StreamName};

type Named = BTreeMap<(FlowKind, Name), Arc<FlowDef>>;

#[derive(Clone, Debug, Default)]
pub(super) struct FlowIndex {
    by_id: BTreeMap<FlowId, Arc<FlowDef>>,
    /// Under its source, and under each other stream that it reads.
    by_stream: BTreeMap<StreamName, Named>,
    by_destination: BTreeSet<(StreamName, FlowId)>,
    counts: BTreeMap<(Name, FlowKind), usize>,
}

fn streams_of(def: &FlowDef) -> impl Iterator<Item = StreamName> {
    def.reads().chain([&def.routes.source]).map(|name| def.stream(name))
}

impl FlowIndex {
    pub fn add(&mut self, def: &Arc<FlowDef>) {
        self.by_id.insert(def.id, Arc::clone(def));
        for stream in streams_of(def) {
            let named = self.by_stream.entry(stream).or_default();
            named.insert((def.kind(), def.name.clone()), Arc::clone(def));
        }
        self.by_destination.extend(def.routes.destinations().map(|to| (def.stream(to), def.id)));
        *self.counts.entry((def.tenant.clone(), def.kind())).or_default() += 1;
    }

    pub fn remove(&mut self, def: &FlowDef) {
        self.by_id.remove(&def.id);
        for stream in streams_of(def) {
            let Some(named) = self.by_stream.get_mut(&stream) else { continue };
            named.remove(&(def.kind(), def.name.clone()));
            if named.is_empty() {
                self.by_stream.remove(&stream);
            }
        }
        for to in def.routes.destinations() {
            self.by_destination.remove(&(def.stream(to), def.id));
        }
        let kind = (def.tenant.clone(), def.kind());
        match self.counts.get_mut(&kind) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.counts.remove(&kind)),
        }
    }

    pub fn get(&self, id: FlowId) -> Option<&Arc<FlowDef>> {
        self.by_id.get(&id)
    }

    /// Those that have `stream` as their source or read it, by kind and name.
    pub fn on(&self, stream: &StreamName) -> impl Iterator<Item = &Arc<FlowDef>> + use<'_> {
        self.by_stream.get(stream).into_iter().flat_map(Named::values)
    }

    pub fn has_destination(&self, stream: &StreamName) -> bool {
        let next = self.by_destination.range((stream.clone(), FlowId(0))..).next();
        next.is_some_and(|(to, _)| to == stream)
    }

    pub fn count(&self, tenant: &Name, kind: FlowKind) -> usize {
        self.counts.get(&(tenant.clone(), kind)).copied().unwrap_or(0)
    }
}
