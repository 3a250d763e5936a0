//! Reading the definitions that RabbitMQ exports.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::{DEFAULT_TENANT, File, Id, Kind, Live, Resources, file};

/// Parameters that only name the cluster.
const LABELS: [&str; 3] = ["cluster_name", "cluster_tags", "internal_cluster_id"];

pub struct Import {
    pub file: File,
    /// What could not be carried over, each with the reason.
    pub left_out: Vec<String>,
}

fn text<'a>(entry: &'a Value, field: &str) -> &'a str {
    entry[field].as_str().unwrap_or_default()
}

/// The fields that it has.
fn pick(entry: &Value, fields: &[&str]) -> Value {
    // Some versions write an empty table as a list.
    let is_given = |field: &&&str| !entry[**field].is_null() && entry[**field] != json!([]);
    fields.iter().filter(is_given).map(|field| (*field, entry[field].clone())).collect()
}

/// The scope of a grant that matches the same names, if there is one. An empty one matches none.
fn to_scope(pattern: &str) -> Option<String> {
    if matches!(pattern, "" | "^$") {
        return Some(String::new());
    }
    let body = pattern.strip_prefix('^').or(pattern.starts_with(".*").then_some(pattern))?;
    let (body, is_exact) = match body.strip_suffix('$') {
        Some(body) => body.strip_suffix(".*").map_or((body, true), |it| (it, false)),
        None => (body.strip_suffix(".*").unwrap_or(body), false),
    };
    let is_plain =
        |part: &str| part.chars().all(|it| it.is_ascii_alphanumeric() || "_-".contains(it));
    body.split("\\.")
        .all(is_plain)
        .then(|| body.replace("\\.", ".") + if is_exact { "" } else { "*" })
}

impl Import {
    /// An export of one virtual host names none, and goes to the caller's tenant.
    pub fn read(path: &Path, live: &Live) -> Result<Self> {
        file::read(path, |bytes| {
            let export: Value = serde_json::from_slice(&bytes).context("it is not JSON")?;
            let is_export = ["rabbit_version", "rabbitmq_version", "vhosts"]
                .iter()
                .any(|it| !export[it].is_null());
            ensure!(
                is_export,
                "it is no export of RabbitMQ's; make one with `rabbitmqctl export_definitions FILE`"
            );
            let file = File { resources: Resources::new(), lists_groups: false };
            let mut import = Self { file, left_out: Vec::new() };
            import.add_all(&export, live).map(|()| import)
        })
    }

    fn add_all(&mut self, export: &Value, live: &Live) -> Result<()> {
        let section = |name: &str| export[name].as_array().into_iter().flatten();
        let tenant = |entry: &Value, field: &str| match entry[field].as_str() {
            None => live.me.tenant.clone(),
            Some("/") => DEFAULT_TENANT.to_owned(),
            Some(host) => host.strip_prefix('/').unwrap_or(host).to_owned(),
        };
        let mut hosts = BTreeMap::new();
        for host in section("vhosts") {
            let (name, label) = (tenant(host, "name"), format!("virtual host {}", host["name"]));
            if let Some(other) = hosts.insert(name.clone(), &host["name"]) {
                bail!(
                    "{label} and {other} would both be the tenant {name}; rename one in the file"
                );
            }
            if name != live.me.tenant
                && !live.resources.contains_key(&Id::of(Kind::Tenant, &name, &name))
            {
                self.add(Kind::Tenant, (None, &name), json!({}), &label);
            }
            let kind = host["default_queue_type"]
                .as_str()
                .or(host["metadata"]["default_queue_type"].as_str());
            if let Some(kind @ ("quorum" | "stream")) = kind {
                self.leave_out(
                    format!("the default queue type of {label}"),
                    format!("clients have to declare x-queue-type={kind} themselves"),
                );
            }
        }
        let label =
            |kind: &str, it: &Value| format!("{kind} {} in {}", it["name"], tenant(it, "vhost"));
        for it in section("queues") {
            let mut settings = pick(it, Kind::Queue.settings());
            if matches!(text(it, "type"), "quorum" | "stream")
                && (settings["arguments"].is_object() || settings["arguments"].is_null())
            {
                settings["arguments"]["x-queue-type"] = it["type"].clone();
            }
            // It is the default, and its clients may not give it.
            if let Some(all) = settings.get_mut("arguments").and_then(Value::as_object_mut) {
                all.retain(|name, value| name != "x-queue-type" || value != "classic");
            }
            match it["auto_delete"] == true || text(it, "name").starts_with("amq.") {
                true => self
                    .leave_out(label("queue", it), "it is temporary, and its client declares it"),
                false => self.add(
                    Kind::Queue,
                    (Some(&tenant(it, "vhost")), text(it, "name")),
                    settings,
                    &label("queue", it),
                ),
            }
        }
        for it in section("exchanges") {
            self.add(
                Kind::Exchange,
                (Some(&tenant(it, "vhost")), text(it, "name")),
                pick(it, Kind::Exchange.settings()),
                &label("exchange", it),
            );
        }
        section("bindings").for_each(|it| self.add_binding(&tenant(it, "vhost"), it, live));
        let mut permissions = BTreeMap::<_, Vec<_>>::new();
        section("permissions").for_each(|it| {
            permissions.entry(text(it, "user")).or_default().push((tenant(it, "vhost"), it))
        });
        section("users").for_each(|it| {
            self.add_user(it, permissions.remove(text(it, "name")).unwrap_or_default(), live)
        });

        for it in section("policies") {
            self.leave_out(
                label("policy", it),
                format!(
                    "there are no policies; declare its queues with x- arguments for {}",
                    it["definition"]
                ),
            );
        }
        for it in section("topic_permissions") {
            self.leave_out(
                format!("the topic permission of {} on {}", it["user"], it["exchange"]),
                "grants don't look at routing keys",
            );
        }
        for it in section("parameters") {
            self.leave_out(
                label(text(it, "component"), it),
                "see routers, site replication and quotas for what takes its place",
            );
        }
        for it in section("global_parameters").filter(|it| !LABELS.contains(&text(it, "name"))) {
            self.leave_out(
                format!("the global parameter {}", it["name"]),
                "there is no such setting",
            );
        }
        Ok(())
    }

    fn leave_out(&mut self, what: impl AsRef<str>, why: impl AsRef<str>) {
        self.left_out.push(format!("{}: {}", what.as_ref(), why.as_ref()));
    }

    fn add(
        &mut self,
        kind: Kind,
        (tenant, name): (Option<&str>, &str),
        settings: Value,
        label: &str,
    ) {
        match file::Entry::new(tenant, name, settings).check(kind, DEFAULT_TENANT) {
            Ok((id, settings)) => drop(self.file.resources.insert(id, settings)),
            Err(flaw) => self.leave_out(label, flaw),
        }
    }

    fn add_binding(&mut self, tenant: &str, entry: &Value, live: &Live) {
        let (source, to) = (text(entry, "source"), text(entry, "destination"));
        let kind =
            if entry["destination_type"] == "exchange" { Kind::Exchange } else { Kind::Queue };
        let label =
            format!("the binding from {} to {} in {tenant}", entry["source"], entry["destination"]);
        let exists = |kind, name: &str| {
            let id = Id::of(kind, tenant, name);
            let is_built_in = kind == Kind::Exchange
                && ["direct", "fanout", "headers", "match", "topic"]
                    .iter()
                    .any(|it| name.strip_prefix("amq.") == Some(it));
            is_built_in || self.file.resources.contains_key(&id) || live.resources.contains_key(&id)
        };
        if !exists(Kind::Exchange, source) || !exists(kind, to) {
            return self.leave_out(label, "one of its ends is left out");
        }
        let mut settings = pick(entry, &["routing_key", "arguments"]);
        settings[kind.as_str()] = to.into();
        self.add(Kind::Binding, (Some(tenant), source), settings, &label);
    }

    fn add_user(&mut self, user: &Value, permissions: Vec<(String, &Value)>, live: &Live) {
        let (name, label) = (text(user, "name"), format!("user {}", user["name"]));
        let Some(((tenant, allowed), others)) = permissions.split_first() else {
            return self.leave_out(label, "it has no permissions");
        };
        if live.resources.keys().any(|it| it.kind == Kind::Principal && it.name == name) {
            return self.leave_out(label, "a principal has its name already, and stays as it is");
        }
        let mut grants = Vec::new();
        for (permission, actions) in [
            ("configure", &["manage", "purge"][..]),
            ("write", &["publish"]),
            ("read", &["consume"]),
        ] {
            match to_scope(text(allowed, permission)) {
                Some(scope) if scope == "amq.default" => self.leave_out(
                    format!("the {permission} permission of {label}"),
                    "the default exchange takes no grant; grant publish on its queues",
                ),
                Some(scope) => grants.extend(
                    actions
                        .iter()
                        .filter(|_| !scope.is_empty())
                        .map(|it| json!({"action": it, "streams": scope})),
                ),
                None => self.leave_out(
                    format!("the {permission} permission of {label}"),
                    format!("a grant takes a name or a prefix, and not {}", allowed[permission]),
                ),
            }
        }
        self.add(Kind::Principal, (Some(tenant), name), json!({"grants": grants}), &label);
        if !self.file.resources.contains_key(&Id::of(Kind::Principal, tenant, name)) {
            return;
        }
        self.leave_out(
            format!("the password of {label}"),
            format!("make it a key with `mq cli key create {name}`"),
        );
        for (other, _) in others {
            self.leave_out(
                format!("the permissions of {label} in {other}"),
                format!("a principal is in one tenant, and this is in {tenant}"),
            );
        }
        if !matches!(&user["tags"], Value::Null) && user["tags"] != json!([]) && user["tags"] != ""
        {
            self.leave_out(
                format!("the tags of {label}"),
                format!("grant it admin or observe for {}", user["tags"]),
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::to_scope;

    #[test]
    fn a_pattern_becomes_a_scope_only_if_that_matches_the_same_names() {
        for (pattern, scope) in [
            (".*", "*"),
            ("^.*$", "*"),
            ("^orders\\..*", "orders.*"),
            ("^orders", "orders*"),
            ("^jobs$", "jobs"),
            ("^$", ""),
        ] {
            assert_eq!(to_scope(pattern).as_deref(), Some(scope), "{pattern}");
        }
        for pattern in ["orders", "^a|b", "^a.b", ".*x", "^(a|b).*", "^a\\.*", "^a*"] {
            assert_eq!(to_scope(pattern), None, "{pattern}");
        }
    }
}
