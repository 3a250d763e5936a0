//! The catalog's routers. They name streams, so one that is made again is routed as before.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::Catalog;
use crate::{
    Filter, FlowId, Name, Refusal, Reply, RowKey, StreamId, StreamName, format::Record, limits,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    pub filter: Filter,
    pub to: Vec<Name>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Routes {
    pub source: Name,
    pub rules: Vec<Rule>,
    /// Where a record goes that no rule matches.
    pub unmatched: Option<Name>,
}

impl Routes {
    /// The streams of every rule that matches, each once, or `None` if no rule does.
    pub fn matches(&self, record: &Record<'_>) -> Option<BTreeSet<&Name>> {
        let mut matching = self.rules.iter().filter(|rule| rule.filter.matches(record)).peekable();
        matching.peek().is_some().then(|| matching.flat_map(|rule| &rule.to).collect())
    }

    pub fn destinations(&self) -> impl Iterator<Item = &Name> {
        self.rules.iter().flat_map(|rule| &rule.to).chain(&self.unmatched)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RouterDef {
    /// A new one is drawn if the source changes, since cursors belong to a source.
    pub id: FlowId,
    pub tenant: Name,
    pub name: Name,
    pub routes: Routes,
    /// Counts the changes to `routes`.
    pub revision: u64,
    /// With `start: latest`, the stream and the number of its partitions that are read from their end.
    pub skips: Option<(StreamId, u32)>,
}

impl RouterDef {
    pub fn stream(&self, name: &Name) -> StreamName {
        StreamName { tenant: self.tenant.clone(), name: name.clone() }
    }
}

impl Catalog {
    pub fn router(&self, tenant: &Name, name: &Name) -> Result<&Arc<RouterDef>, Refusal> {
        self.routers
            .get(&(tenant.clone(), name.clone()))
            .ok_or_else(|| Refusal::RouterNotFound(name.clone()))
    }

    /// By tenant and name.
    pub fn routers(&self) -> impl Iterator<Item = &Arc<RouterDef>> {
        self.routers.values()
    }

    pub fn router_by_id(&self, id: FlowId) -> Option<&Arc<RouterDef>> {
        self.routers().find(|def| def.id == id)
    }

    pub(super) fn put_router(
        &mut self,
        (tenant, name): (Name, Name),
        routes: Routes,
        starts_at_latest: bool,
        dirty: &mut BTreeSet<RowKey>,
    ) -> Result<Reply, Refusal> {
        Refusal::check_range("the number of rules", routes.rules.len() as u64, 0..=limits::ROUTES)?;
        Refusal::check_range(
            "the number of destinations",
            routes.destinations().count() as u64,
            0..=limits::ROUTES,
        )?;
        let source =
            self.stream(&StreamName { tenant: tenant.clone(), name: routes.source.clone() })?;
        let skips = starts_at_latest.then_some((source.id, source.config.partitions));
        self.check_has_no_cycle(&tenant, &name, &routes)?;

        let existing = self.router(&tenant, &name).ok().cloned();
        let def = match &existing {
            Some(old) if old.routes.source == routes.source => RouterDef {
                revision: old.revision + u64::from(old.routes != routes),
                routes,
                ..RouterDef::clone(old)
            },
            _ => RouterDef {
                id: FlowId(self.draw_id(dirty)),
                tenant,
                name,
                routes,
                revision: 0,
                skips,
            },
        };
        dirty.extend(existing.iter().map(|old| old.id).chain([def.id]).map(RowKey::Router));
        self.set_router(def);
        Ok(if existing.is_some() { Reply::Done } else { Reply::Created })
    }

    /// The other routers have no cycle, so a new one would have to pass through this router's source.
    fn check_has_no_cycle(
        &self,
        tenant: &Name,
        name: &Name,
        routes: &Routes,
    ) -> Result<(), Refusal> {
        let others: Vec<_> = self
            .routers()
            .filter(|it| it.tenant == *tenant && it.name != *name)
            .map(|it| &it.routes)
            .collect();
        let (mut reached_from, mut frontier) = (BTreeMap::new(), vec![routes]);
        while let Some(step) = frontier.pop() {
            for to in step.destinations() {
                if let btree_map::Entry::Vacant(unseen) = reached_from.entry(to) {
                    unseen.insert(&step.source);
                    frontier.extend(others.iter().filter(|other| other.source == *to));
                }
            }
        }
        let Some(last) = reached_from.get(&routes.source) else { return Ok(()) };
        let back = std::iter::successors(Some(*last), |at| {
            reached_from.get(*at).copied().filter(|_| **at != routes.source)
        });
        let mut path: Vec<_> = [&routes.source].into_iter().chain(back).map(Name::as_str).collect();
        path.reverse();
        Err(Refusal::Invalid(format!(
            "this would route records in a cycle, {}; remove one of those steps",
            path.join(" → ")
        )))
    }

    pub(super) fn delete_router(
        &mut self,
        tenant: Name,
        name: Name,
        dirty: &mut BTreeSet<RowKey>,
    ) -> Result<Reply, Refusal> {
        dirty.insert(RowKey::Router(self.router(&tenant, &name)?.id));
        self.routers.remove(&(tenant, name));
        Ok(Reply::Done)
    }

    pub(crate) fn set_router(&mut self, def: RouterDef) {
        self.routers.insert((def.tenant.clone(), def.name.clone()), Arc::new(def));
    }
}
