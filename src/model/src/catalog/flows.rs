//! The catalog's flows: routers, taps, detours, proxies, probes, replays, schedules and bridges.
//! They name streams, so one that is made again is treated as before.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{Catalog, Control, FlowKind, Role};
use crate::{
    Binding, Check, Filter, FlowId, Name, PrincipalId, Refusal, Reply, RowKey, StreamId,
    StreamName, Timestamp, format::Record, limits,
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
pub struct FlowDef {
    /// A new one is drawn if the source changes, since cursors belong to a source.
    pub id: FlowId,
    pub tenant: Name,
    pub name: Name,
    pub routes: Routes,
    /// Counts the changes to `routes`.
    pub revision: u64,
    /// With `start: latest`, the stream and the number of its partitions that are read from their end.
    pub skips: Option<(StreamId, u32)>,
    pub role: Role,
    /// A detour is enabled while it is not paused.
    pub control: Control,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
    /// What its tenant knows it by.
    #[serde(default)]
    pub number: u64,
    /// Who defined it last. It runs only while that principal could define it again.
    #[serde(default)]
    pub maker: PrincipalId,
    /// It rises whenever it is defined anew.
    #[serde(default)]
    pub version: u64,
    #[serde(default)]
    pub pause: Option<super::Pause>,
}

/// A flow as it is defined.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NewFlow {
    pub tenant: Name,
    pub name: Name,
    pub routes: Routes,
    pub role: Role,
    pub starts_at_latest: bool,
    pub expires_at: Option<Timestamp>,
    /// Its throttle, if it is new.
    pub per_second: Option<u32>,
    #[serde(default)]
    pub maker: PrincipalId,
}

impl FlowDef {
    pub fn stream(&self, name: &Name) -> StreamName {
        StreamName { tenant: self.tenant.clone(), name: name.clone() }
    }

    pub fn kind(&self) -> FlowKind {
        self.role.kind()
    }

    pub fn binding(&self) -> Option<&Binding> {
        if let Role::Replication(binding) = &self.role { Some(binding) } else { None }
    }

    /// Whether it sends anything to another host.
    pub fn calls_out(&self) -> bool {
        match &self.role {
            Role::Replication(_) | Role::Bridge(_) => true,
            Role::Detour(it) => it.checks.iter().any(|check| matches!(check, Check::Webhook(_))),
            Role::Probe(it) => it.test.webhook.is_some(),
            _ => false,
        }
    }

    /// As in `tap:debug`.
    pub fn target(&self) -> String {
        format!("{}:{}", self.kind().as_str(), self.name)
    }

    /// The streams in which it has cursors.
    pub fn reads(&self) -> impl Iterator<Item = &Name> {
        reads(&self.routes, &self.role)
    }
}

fn reads<'a>(routes: &'a Routes, role: &'a Role) -> impl Iterator<Item = &'a Name> {
    let replies = if let Role::Proxy(proxy) = role { Some(&proxy.reply_stream) } else { None };
    (!matches!(role, Role::Detour(_) | Role::Probe(_) | Role::Schedule(_) | Role::Bridge(_)))
        .then_some(&routes.source)
        .into_iter()
        .chain(replies)
}

impl Catalog {
    pub fn flow(
        &self,
        tenant: &Name,
        kind: FlowKind,
        name: &Name,
    ) -> Result<&Arc<FlowDef>, Refusal> {
        self.flows
            .get(&(tenant.clone(), kind, name.clone()))
            .ok_or_else(|| Refusal::FlowNotFound(kind, name.clone()))
    }

    /// By tenant, kind and name.
    pub fn flows(&self) -> impl Iterator<Item = &Arc<FlowDef>> {
        self.flows.values()
    }

    /// By name.
    pub fn flows_of(&self, tenant: &Name, kind: FlowKind) -> impl Iterator<Item = &Arc<FlowDef>> {
        let from = self.flows.range((tenant.clone(), kind, Name::before_all())..);
        from.take_while(move |((of, its_kind, _), _)| of == tenant && *its_kind == kind)
            .map(|(_, def)| def)
    }

    pub fn flow_by_id(&self, id: FlowId) -> Option<&Arc<FlowDef>> {
        self.flow_index.get(id)
    }

    /// Those that have cursors in `stream`, by kind and name.
    pub fn readers_of(&self, stream: &StreamName) -> impl Iterator<Item = &Arc<FlowDef>> {
        self.flow_index.on(stream).filter(|def| def.reads().any(|name| *name == stream.name))
    }

    /// Those that are enabled, by name.
    pub fn detours_of(&self, stream: &StreamName) -> &[Arc<FlowDef>] {
        self.detours.get(stream).map_or(&[], Vec::as_slice)
    }

    pub(super) fn put_flow(
        &mut self,
        now: Timestamp,
        mut new: NewFlow,
        dirty: &mut BTreeSet<RowKey>,
    ) -> Result<Reply, Refusal> {
        self.check_flow(&new)?;
        self.prepare_bridge(&mut new, dirty)?;
        let NewFlow {
            tenant,
            name,
            routes,
            mut role,
            starts_at_latest,
            expires_at,
            per_second,
            maker,
        } = new;
        let (kind, source) =
            (role.kind(), StreamName { tenant: tenant.clone(), name: routes.source.clone() });
        let skipped =
            self.stream(&source).ok().filter(|_| starts_at_latest && kind != FlowKind::Replication);
        let skips = skipped.map(|it| (it.id, it.config.partitions));
        let existing = self.flow(&tenant, kind, &name).ok().cloned();
        if let (Role::Probe(probe), Some(Role::Probe(old))) =
            (&mut role, existing.as_ref().map(|it| &it.role))
        {
            probe.turning_point.clone_from(&old.turning_point);
        }
        if let (Role::Schedule(new), Some(old)) = (&mut role, &existing)
            && let Role::Schedule(recurrence) = &old.role
            && (&recurrence.times, &old.routes.source) == (&new.times, &routes.source)
        {
            new.since = recurrence.since;
        }
        let control = existing
            .as_ref()
            .map_or(Control::new(kind == FlowKind::Detour, per_second), |old| old.control);
        let def = match &existing {
            Some(old) if old.reads().eq(reads(&routes, &role)) => {
                let revision = old.revision + u64::from(old.routes != routes || old.role != role);
                FlowDef { revision, routes, role, expires_at, maker, ..FlowDef::clone(old) }
            }
            _ => {
                let (id, number) = self.draw_in(&tenant, dirty);
                FlowDef {
                    id: FlowId(id),
                    tenant,
                    name,
                    routes,
                    revision: 0,
                    skips,
                    role,
                    control,
                    created_at: now,
                    expires_at,
                    number,
                    maker,
                    version: 0,
                    pause: existing.as_ref().and_then(|old| old.pause.clone()),
                }
            }
        };
        dirty.extend(existing.iter().map(|old| old.id).chain([def.id]).map(RowKey::FlowDef));
        self.set_flow(def);
        Ok(if existing.is_some() { Reply::Done } else { Reply::Created })
    }

    fn check_flow(
        &self,
        NewFlow { tenant, name, routes, role, .. }: &NewFlow,
    ) -> Result<(), Refusal> {
        let kind = role.kind();
        Refusal::check_range("the number of rules", routes.rules.len() as u64, 0..=limits::ROUTES)?;
        Refusal::check_range(
            "the number of destinations",
            routes.destinations().count() as u64,
            0..=limits::ROUTES,
        )?;
        if let Role::Replication(binding) = role {
            self.check_binding((tenant, name), &routes.source, binding)?;
        }
        // A binding in the config file may come before its stream.
        if !matches!(role, Role::Replication(it) if it.is_from_config) {
            self.stream(&StreamName { tenant: tenant.clone(), name: routes.source.clone() })?;
        }
        // A replay ends, so it may even copy into its own source.
        if kind != FlowKind::Replay {
            self.check_has_no_cycle(tenant, (kind, name), routes)?;
        }
        if self.flow(tenant, kind, name).is_err()
            && self.flow_index.count(tenant, kind) >= limits::FLOWS_PER_KIND
        {
            return Err(Refusal::Invalid(format!(
                "a tenant has at most {} of the kind {}; delete one",
                limits::FLOWS_PER_KIND,
                kind.as_str()
            )));
        }
        Ok(())
    }

    /// The other flows have no cycle, so a new one would have to pass through this flow's source.
    fn check_has_no_cycle(
        &self,
        tenant: &Name,
        own: (FlowKind, &Name),
        routes: &Routes,
    ) -> Result<(), Refusal> {
        let stream = |name: &Name| StreamName { tenant: tenant.clone(), name: name.clone() };
        if !self.flow_index.has_destination(&stream(&routes.source))
            && routes.destinations().all(|to| *to != routes.source)
        {
            return Ok(());
        }
        let is_other =
            |it: &&Arc<FlowDef>| (it.kind(), &it.name) != own && it.kind() != FlowKind::Replay;
        let (mut reached_from, mut frontier) = (BTreeMap::new(), vec![routes]);
        while let Some(step) = frontier.pop() {
            for to in step.destinations() {
                if let btree_map::Entry::Vacant(unseen) = reached_from.entry(to) {
                    unseen.insert(&step.source);
                    let others = self.flow_index.on(&stream(to)).filter(is_other);
                    frontier.extend(others.map(|it| &it.routes).filter(|it| it.source == *to));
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

    pub(super) fn delete_flow(
        &mut self,
        key: (Name, FlowKind, Name),
        dirty: &mut BTreeSet<RowKey>,
    ) -> Result<Reply, Refusal> {
        dirty.insert(RowKey::FlowDef(self.flow(&key.0, key.1, &key.2)?.id));
        if let Some(def) = self.flows.remove(&key) {
            self.flow_index.remove(&def);
            self.remove_bridge(&def, dirty);
        }
        self.list_detours(key.1);
        Ok(Reply::Done)
    }

    pub(super) fn expire_flow(
        &mut self,
        now: Timestamp,
        key: (Name, FlowKind, Name),
        dirty: &mut BTreeSet<RowKey>,
    ) -> Result<Reply, Refusal> {
        match self.flow(&key.0, key.1, &key.2)?.expires_at {
            Some(at) if at <= now => self.delete_flow(key, dirty),
            _ => Err(Refusal::Invalid("it has been renewed".into())),
        }
    }

    pub(crate) fn set_flow(&mut self, mut def: FlowDef) {
        def.number = super::number_or_id(def.number, def.id.0);
        let (kind, def) = (def.kind(), Arc::new(def));
        let key = (def.tenant.clone(), kind, def.name.clone());
        if let Some(old) = self.flows.insert(key, Arc::clone(&def)) {
            self.flow_index.remove(&old);
        }
        self.flow_index.add(&def);
        self.list_detours(kind);
    }

    fn list_detours(&mut self, changed: FlowKind) {
        if changed == FlowKind::Detour {
            self.detours.clear();
            for def in
                self.flows.values().filter(|it| it.kind() == changed && !it.control.is_paused)
            {
                self.detours
                    .entry(def.stream(&def.routes.source))
                    .or_default()
                    .push(Arc::clone(def));
            }
        }
    }
}
