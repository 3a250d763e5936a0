//! What has to be done to make a broker agree with a file.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use mq_client::Client;
use serde::Serialize;
use serde_json::Value;

use super::{DEFAULT_TENANT, File, Id, Kind, Live, live};
use crate::{
    output,
    removal::{self, Removal},
};

#[derive(Clone, Copy, Debug, Default, clap::Args)]
pub struct Pruning {
    /// Delete what the file does not have, records included, in the tenants that it names
    #[arg(long)]
    prune: bool,
    /// Prune the other tenants too, and delete them
    #[arg(long, requires = "prune")]
    all_tenants: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verb {
    Create,
    Update,
    Delete,
}

#[derive(Debug, Serialize)]
struct Difference {
    from: Value,
    to: Value,
}

#[derive(Debug, Serialize)]
pub struct Change {
    action: Verb,
    #[serde(flatten)]
    id: Id,
    fields: BTreeMap<String, Difference>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    removes: Vec<Removal>,
    #[serde(skip)]
    settings: Value,
    /// Its queue is declared first, so it exists by the time that it is to be created.
    #[serde(skip)]
    is_made_by_queue: bool,
    /// Of the definition that an update was planned from.
    #[serde(skip)]
    etag: Option<String>,
}

#[derive(Debug, Default, Serialize)]
pub struct Plan {
    pub changes: Vec<Change>,
    /// On the broker and not in the file. They stay, unless it is pruned.
    kept: Vec<Id>,
}

impl Plan {
    pub fn new(file: File, live: &Live, pruning: Pruning) -> Result<Self> {
        let mut plan = Self::default();
        let queues = file.resources.iter().filter(|(id, _)| id.kind == Kind::Queue);
        let of_queues = BTreeSet::from_iter(queues.flat_map(|(id, settings)| {
            let is_log = settings["arguments"]["x-queue-type"] == "stream";
            let parts = id.parts_of_queue().into_iter().take(if is_log { 1 } else { 2 });
            parts.skip(usize::from(settings["adopted"] == true))
        }));
        for (id, settings) in &file.resources {
            let (exists, fields) = live
                .resources
                .get(id)
                .map_or((false, BTreeMap::new()), |info| (true, differences(settings, info)));
            check((id, settings), &fields, (&file, &of_queues), live, pruning)
                .with_context(|| format!("cannot define {id}"))?;
            if !exists || !fields.is_empty() {
                let action = if exists { Verb::Update } else { Verb::Create };
                plan.changes.push(Change {
                    action,
                    id: id.clone(),
                    fields,
                    removes: Vec::new(),
                    is_made_by_queue: of_queues.contains(id),
                    settings: settings.clone(),
                    etag: live
                        .resources
                        .get(id)
                        .and_then(|it| it["etag"].as_str())
                        .map(str::to_owned),
                });
            }
        }
        plan.add_extras((&file, &of_queues), live, pruning)?;
        // An old flow goes first, since it could form a cycle with a new one.
        plan.changes.sort_by_key(|it| match (it.action, it.id.kind) {
            (Verb::Delete, kind) => (if kind < Kind::Router { 2 } else { 0 }, Kind::Tenant),
            // After the stream that it adopts.
            (_, Kind::Queue) if it.settings["adopted"] == true => (1, Kind::Group),
            (_, kind) => (1, kind),
        });
        Ok(plan)
    }

    fn add_extras(
        &mut self,
        (file, of_queues): (&File, &BTreeSet<Id>),
        live: &Live,
        pruning: Pruning,
    ) -> Result<()> {
        let mut named: BTreeSet<_> = file.resources.keys().map(|id| &id.tenant).collect();
        named.extend(named.is_empty().then_some(&live.me.tenant));
        // A stream that is in the file stays, and so does the queue that a client has made of it.
        let queues = live.resources.keys().filter(|id| id.kind == Kind::Queue);
        let queues = queues.map(|id| (id.clone(), id.parts_of_queue()));
        let kept = queues.filter(|(_, [stream, _])| file.resources.contains_key(stream));
        let kept = BTreeSet::from_iter(kept.flat_map(|(id, [_, subscription])| [id, subscription]));
        for (id, info) in
            live.resources.iter().rev().filter(|(id, _)| !file.resources.contains_key(id))
        {
            let is_named = named.contains(&id.tenant);
            let is_spared = match id.kind {
                _ if of_queues.contains(id) || kept.contains(id) => true,
                Kind::Tenant => is_named || id.name == DEFAULT_TENANT,
                Kind::Principal => id.name == live.me.principal,
                Kind::Group if !file.lists_groups => true,
                // A group or subscription is kept or deleted together with its stream.
                Kind::Group | Kind::Subscription => {
                    id.source(info).is_some_and(|it| !file.resources.contains_key(&it))
                }
                // A proxy creates its own reply stream, so the file need not list that.
                Kind::Stream => file
                    .resources
                    .iter()
                    .any(|(of, it)| of.tenant == id.tenant && it["reply_stream"] == *id.name),
                _ => false,
            };
            match !is_spared && (is_named || pruning.all_tenants) {
                true if pruning.prune => {
                    ensure!(
                        info["protected"] != true,
                        "cannot prune {id}: it is protected; add it to the file, or set protected to false first"
                    );
                    self.changes.push(Change {
                        action: Verb::Delete,
                        id: id.clone(),
                        fields: BTreeMap::new(),
                        removes: Vec::new(),
                        is_made_by_queue: false,
                        settings: info.clone(),
                        etag: None,
                    });
                }
                true => self.kept.push(id.clone()),
                false => {}
            }
        }
        Ok(())
    }

    /// Notes the records that each change would remove.
    pub async fn find_removals(&mut self, client: &Client, live: &Live) -> Result<()> {
        for Change { action, id, removes, settings, .. } in &mut self.changes {
            *removes = match (*action, id.kind) {
                (Verb::Update, Kind::Stream) => {
                    let (tenant, settings) =
                        (client.in_tenant(&id.tenant)?, live::typed(settings)?);
                    let found = removal::by_update(&tenant, &id.name, &settings).await;
                    found.with_context(|| format!("cannot define {id}"))?
                }
                (Verb::Update, Kind::Subscription) => {
                    let old = serde_json::from_value(live.resources[id].clone())?;
                    Vec::from_iter(removal::by_subscription_update(&old, &live::typed(settings)?))
                }
                (Verb::Delete, _) => live.removed_with(id),
                _ => continue,
            };
        }
        Ok(())
    }

    /// For a file that is not meant to be all there is.
    pub fn without_extras(self) -> Self {
        Self { kept: Vec::new(), ..self }
    }

    pub fn removes_records(&self) -> bool {
        self.changes.iter().any(|it| !it.removes.is_empty())
    }

    pub async fn apply(&self, client: &Client) -> Result<()> {
        for (done, Change { action, id, settings, etag, is_made_by_queue, .. }) in
            self.changes.iter().enumerate()
        {
            let outcome = match action {
                Verb::Delete => live::delete(client, id, settings).await,
                Verb::Create if *is_made_by_queue => live::put(client, id, settings, true).await,
                Verb::Create => live::put(&client.if_absent()?, id, settings, false).await,
                Verb::Update => {
                    live::put(&client.if_match(etag.as_deref().unwrap_or("*"))?, id, settings, true)
                        .await
                }
            };
            outcome.with_context(|| {
                format!(
                    "made {done} of {}, and stopped at {id}; fix this and apply again",
                    output::count(self.changes.len() as u64, "change")
                )
            })?;
        }
        Ok(())
    }

    pub fn describe(&self, is_applied: bool) -> String {
        let mut lines = Vec::new();
        for Change { action, id, fields, removes, .. } in &self.changes {
            lines.push(format!("{} {id}", ["+ create", "~ update", "- delete"][*action as usize]));
            lines.extend(
                fields.iter().map(|(name, it)| format!("    {name}: {} -> {}", it.from, it.to)),
            );
            lines.extend(removes.iter().map(|it| format!("    ! removes {it}")));
        }
        lines.extend(
            self.kept.iter().map(|id| {
                format!("  keep   {id}, which is not in the file; --prune would delete it")
            }),
        );
        let count = output::count(self.changes.len() as u64, "change");
        lines.push(match (self.changes.is_empty(), is_applied) {
            (true, _) => "No changes.".to_owned(),
            (false, true) => format!("Made {count}."),
            (false, false) => format!("Applying this would make {count}."),
        });
        lines.iter().map(|line| output::printable(line)).collect::<Vec<_>>().join("\n")
    }
}

/// A setting that the file leaves out stays as it is.
fn differences(settings: &Value, info: &Value) -> BTreeMap<String, Difference> {
    let mut pairs = Vec::new();
    // `start` matters only at creation.
    for (name, wanted) in
        settings.as_object().into_iter().flatten().filter(|(name, _)| *name != "start")
    {
        // An empty push is none.
        let is_empty = wanted.as_object().is_some_and(|it| it.is_empty());
        match wanted.as_object().filter(|_| {
            name.ends_with("retention") || name == "push" && !(is_empty && info[name].is_object())
        }) {
            Some(limits) => pairs.extend(
                limits
                    .iter()
                    .map(|(limit, wanted)| (format!("{name}.{limit}"), &info[name][limit], wanted)),
            ),
            None => pairs.push((name.clone(), &info[name], wanted)),
        }
    }
    let differing = pairs.into_iter().filter(|(_, from, to)| from != to);
    differing
        .map(|(name, from, to)| (name, Difference { from: from.clone(), to: to.clone() }))
        .collect()
}

/// Finds what the broker would refuse, before anything is changed.
fn check(
    (id, settings): (&Id, &Value),
    fields: &BTreeMap<String, Difference>,
    (file, of_queues): (&File, &BTreeSet<Id>),
    live: &Live,
    pruning: Pruning,
) -> Result<()> {
    let tenant = Id::of(Kind::Tenant, &id.tenant, &id.tenant);
    let is_known = id.tenant == live.me.tenant
        || live.resources.contains_key(&tenant)
        || file.resources.contains_key(&tenant);
    ensure!(is_known, "{tenant} is not in the file, and does not exist or is not yours");
    if let Some(source) = id
        .source(settings)
        .filter(|source| !file.resources.contains_key(source) && !of_queues.contains(source))
    {
        ensure!(
            live.resources.contains_key(&source) && !pruning.prune,
            "{source} is not in the file, and does not exist or would be pruned"
        );
    }
    let is_namesake = |other: &&Id| {
        (other.kind, &other.name) == (Kind::Principal, &id.name) && other.tenant != id.tenant
    };
    if id.kind == Kind::Principal
        && let Some(other) = live.resources.keys().chain(file.resources.keys()).find(is_namesake)
    {
        bail!("there is a {other}; names are unique across tenants, and a principal can't move");
    }
    if let Some(field) =
        fields.keys().next().filter(|_| matches!(id.kind, Kind::Queue | Kind::Exchange))
    {
        bail!(
            "it exists with another value for {field}, which is fixed at creation; delete it first, or give it another name"
        );
    }
    ensure!(
        !fields.contains_key("ordered_by_key"),
        "ordered_by_key is fixed at creation; give the subscription another name"
    );
    if let Some(Difference { from, .. }) =
        fields.get("partitions").filter(|it| it.to.as_u64() < it.from.as_u64())
    {
        bail!("it has {from} partitions, and they can only grow");
    }
    Ok(())
}
