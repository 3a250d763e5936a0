//! Reading and writing a definitions file, which is TOML or JSON.

use std::{io, path::Path};

use anyhow::{Context, Error, Result, anyhow, ensure};
use mq_gateway::text;
use mq_http::definitions as checks;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{DEFAULT_TENANT, Id, Kind, Resources, units};

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    #[serde(skip_serializing_if = "Option::is_none")]
    tenants: Option<Vec<Entry>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    principals: Option<Vec<Entry>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    queues: Option<Vec<Entry>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    streams: Option<Vec<Entry>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    groups: Option<Vec<Entry>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    subscriptions: Option<Vec<Entry>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    exchanges: Option<Vec<Entry>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    bindings: Option<Vec<Entry>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    routers: Option<Vec<Entry>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    taps: Option<Vec<Entry>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    detours: Option<Vec<Entry>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    proxies: Option<Vec<Entry>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    probes: Option<Vec<Entry>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    schedules: Option<Vec<Entry>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    bridges: Option<Vec<Entry>>,
}

impl Document {
    /// In the order of [`Kind::ALL`].
    fn sections(&mut self) -> [&mut Option<Vec<Entry>>; 15] {
        [
            &mut self.tenants,
            &mut self.principals,
            &mut self.queues,
            &mut self.streams,
            &mut self.groups,
            &mut self.subscriptions,
            &mut self.exchanges,
            &mut self.bindings,
            &mut self.routers,
            &mut self.taps,
            &mut self.detours,
            &mut self.proxies,
            &mut self.probes,
            &mut self.schedules,
            &mut self.bridges,
        ]
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(expecting = "a table with a name")]
pub(super) struct Entry {
    /// For a binding, that of the exchange that it leads from.
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    tenant: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stream: Option<String>,
    #[serde(flatten)]
    settings: Map<String, Value>,
}

#[derive(Debug)]
pub struct File {
    pub resources: Resources,
    /// Applications create groups by using them, so a file that has no such section leaves them alone.
    pub lists_groups: bool,
}

/// `-` is standard input.
pub(super) fn read<T>(path: &Path, parse: impl FnOnce(Vec<u8>) -> Result<T>) -> Result<T> {
    let bytes = if path == "-" { text::read(io::stdin()) } else { text::read_file(path) };
    bytes.map_err(Error::from).and_then(parse).with_context(|| format!("cannot use {path:?}"))
}

impl File {
    /// An entry without a tenant is in `tenant`.
    pub fn read(path: &Path, tenant: &str) -> Result<Self> {
        read(path, |bytes| Self::parse(bytes, tenant))
    }

    fn parse(mut bytes: Vec<u8>, tenant: &str) -> Result<Self> {
        if !bytes.trim_ascii_start().starts_with(b"{") {
            bytes = text::parse_toml::<Value>(bytes).map_err(Error::msg)?.to_string().into();
        }
        let mut document: Document = checks::parse("the file", &bytes).map_err(Error::msg)?;
        ensure!(
            document.sections().iter().any(|it| it.is_some()),
            "it defines nothing; see `mq cli definitions export` for its form"
        );
        let (lists_groups, mut resources) = (document.groups.is_some(), Resources::new());
        for (kind, section) in Kind::ALL.into_iter().zip(document.sections()) {
            for entry in section.take().into_iter().flatten() {
                let label = format!("{} {:?}", kind.as_str(), entry.name);
                let (id, settings) =
                    entry.check(kind, tenant).map_err(|flaw| anyhow!("{label}: {flaw}"))?;
                ensure!(resources.insert(id, settings).is_none(), "{label} is defined twice");
            }
        }
        Ok(Self { resources, lists_groups })
    }

    /// `live` are a broker's descriptions.
    pub fn export(live: &Resources, as_json: bool) -> Result<String> {
        let mut document = Document { streams: Some(Vec::new()), ..Document::default() };
        for (id, info) in live {
            // Leave out `replicas: 1`: it is a single node's default, and would be wrong if applied
            // to a cluster.
            let is_kept = |field: &&&str| {
                !(info[**field].is_null()
                    || info[**field] == json!({})
                    || **field == "adopted" && info[**field] == false
                    || **field == "replicas" && info[**field] == 1)
            };
            document.sections()[id.kind as usize].get_or_insert_default().push(Entry {
                name: info["source"]
                    .as_str()
                    .filter(|_| id.kind == Kind::Binding)
                    .unwrap_or(&id.name)
                    .to_owned(),
                tenant: Some(id.tenant.clone())
                    .filter(|tenant| id.kind != Kind::Tenant && tenant != DEFAULT_TENANT),
                stream: id.stream.clone(),
                settings: id
                    .kind
                    .settings()
                    .iter()
                    .filter(is_kept)
                    .map(|field| ((*field).to_owned(), info[*field].clone()))
                    .collect(),
            });
        }
        Ok(if as_json {
            serde_json::to_string_pretty(&document)? + "\n"
        } else {
            toml::to_string(&document)
                .context("TOML can't hold an argument that is null; export with --json")?
        })
    }
}

impl Entry {
    pub(super) fn new(tenant: Option<&str>, name: &str, settings: Value) -> Self {
        let settings = settings.as_object().cloned().unwrap_or_default();
        Self { name: name.into(), tenant: tenant.map(Into::into), stream: None, settings }
    }

    pub(super) fn check(self, kind: Kind, default_tenant: &str) -> Result<(Id, Value), String> {
        let Self { name, tenant, mut stream, mut settings } = self;
        if kind > Kind::Router {
            settings.extend(stream.take().map(|stream| ("stream".to_owned(), stream.into())));
        }
        if kind == Kind::Tap && settings.keys().any(|field| field.starts_with("expires")) {
            return Err(
                "a tap that expires is not for a file; create it with `mq cli tap create`".into()
            );
        }
        let tenant = match (kind, tenant) {
            (Kind::Tenant, Some(_)) => {
                return Err("a tenant is in no other; leave tenant out".into());
            }
            (Kind::Tenant, None) => name.clone(),
            (_, tenant) => tenant.unwrap_or_else(|| default_tenant.to_owned()),
        };
        if stream.is_some() != kind.is_in_stream() {
            return Err(if kind.is_in_stream() {
                "give its stream"
            } else {
                "it is in no stream; leave stream out"
            }
            .into());
        }
        checks::check_name(kind.as_str(), &name).and(checks::check_name("tenant", &tenant))?;
        stream.iter().try_for_each(|stream| checks::check_name("stream", stream))?;
        if let Some(field) = ["key", "keys", "api_key"]
            .into_iter()
            .find(|it| kind == Kind::Principal && settings.contains_key(*it))
        {
            return Err(format!(
                "the file holds no secrets; leave {field} out, and use `mq cli key create`"
            ));
        }
        let mut settings = Value::from(settings);
        let secrets = [&settings["push"]["secret"], &settings["password"], &settings["client_key"]];
        if matches!(kind, Kind::Subscription | Kind::Bridge)
            && secrets.iter().any(|it| !it.is_null())
        {
            return Err(format!(
                "the file holds no secrets; leave it out, and give it with `mq cli {} update`",
                kind.as_str()
            ));
        }
        units::to_numbers(&mut settings)?;
        let mut settings = match kind {
            Kind::Tenant => checks::tenant(&settings),
            Kind::Principal => checks::principal(&settings),
            Kind::Queue => checks::queue(&name, &settings),
            Kind::Stream => checks::stream(&settings),
            Kind::Group => checks::group(&settings),
            Kind::Subscription => checks::subscription(&settings),
            Kind::Exchange => checks::exchange(&name, &settings),
            Kind::Binding => checks::binding(&settings),
            Kind::Router => checks::router(&settings),
            Kind::Tap => checks::tap(&settings),
            Kind::Detour => checks::detour(&settings),
            Kind::Proxy => checks::proxy(&settings),
            Kind::Probe => checks::probe(&settings),
            Kind::Bridge => checks::bridge(&settings),
            Kind::Schedule => checks::schedule(&settings),
        }?;
        complete(kind, &name, &mut settings);
        match kind {
            Kind::Binding => Ok((Id::of_binding(&tenant, &settings), settings)),
            _ => Ok((Id { kind, tenant, stream, name }, settings)),
        }
    }
}

/// Fills in omitted grants, limits and conditions as empty, so that applying the file removes them.
fn complete(kind: Kind, name: &str, settings: &mut Value) {
    let blanks = match kind {
        Kind::Tenant => json!({"quotas": {}}),
        Kind::Principal => json!({"operator": false, "grants": [], "quotas": {}}),
        Kind::Subscription => json!({"filter": {}}),
        Kind::Router => json!({"rules": [], "unmatched": null}),
        Kind::Tap => json!({"filter": {}, "sample": 1.0, "include_payload": true}),
        Kind::Detour => json!({"filter": {}, "on_failure": "reject"}),
        Kind::Proxy => json!({"reply_stream": format!("{name}.replies"), "timeout_ms": 30_000}),
        Kind::Probe => json!({
            "expect_stream": settings["stream"], "deadline_ms": 5000, "interval_ms": 60_000,
            "payload": null, "expect_payload": null, "type": null, "key": null, "headers": {}, "webhook": null,
        }),
        Kind::Schedule => json!({
            "cron": null, "timezone": settings["cron"].is_string().then_some("UTC"), "every_ms": null, "missed": "once",
            "payload": {}, "type": null, "key": null, "correlation_id": null, "headers": {}, "priority": null, "ttl_ms": null,
        }),
        Kind::Bridge => json!({
            "topics": ["{key}"], "to_stream": null, "from_stream": null, "version": "5",
            "client_id": null, "username": null, "ca_cert": null, "client_cert": null,
        }),
        Kind::Queue => json!({"durable": true, "auto_delete": false, "arguments": {}}),
        Kind::Exchange => {
            json!({"type": "direct", "durable": true, "auto_delete": false, "internal": false, "arguments": {}})
        }
        Kind::Binding => json!({"source": name, "routing_key": "", "arguments": {}}),
        Kind::Stream | Kind::Group => json!({}),
    };
    fill(settings, &blanks);
    settings.get_mut("webhook").into_iter().for_each(|it| fill(it, &json!({"timeout_ms": 2000})));
    for (list, blanks) in [("grants", json!({"streams": "*"})), ("rules", json!({"filter": {}}))] {
        settings
            .get_mut(list)
            .and_then(Value::as_array_mut)
            .into_iter()
            .flatten()
            .for_each(|element| fill(element, &blanks));
    }
}

/// Fills in missing fields from `blanks`, and drops empty values that a broker would not describe.
fn fill(object: &mut Value, blanks: &Value) {
    let Some((fields, blanks)) = object.as_object_mut().zip(blanks.as_object()) else { return };
    blanks.iter().for_each(|(name, blank)| _ = fields.entry(name).or_insert(blank.clone()));
    fields.retain(|name, value| name != "all_tenants" || *value == true);
    if let Some(filter) = fields.get_mut("filter").and_then(Value::as_object_mut) {
        filter.retain(|_, condition| *condition != json!({}));
    }
}
