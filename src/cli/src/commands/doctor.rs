//! `mq cli doctor`.

use std::{collections::BTreeSet, path::PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use mq_client::{Client, HealthStatus};
use serde::Serialize;
use serde_json::Value;

use crate::{
    definitions::{DEFAULT_TENANT, File, Id, Kind, Live, Resources},
    output::{self, Output},
};

/// The fewest replicas that survive the loss of a node.
const SAFE_REPLICAS: u64 = 3;

#[derive(Debug, Args)]
pub struct Doctor {
    /// A definitions file to check, instead of the broker
    file: Option<PathBuf>,
    /// The fewest replicas that are safe [default: 3, or 1 for a broker of one node]
    #[arg(long, value_name = "N")]
    min_replicas: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Severity {
    Unsafe,
    Note,
}

#[derive(Debug, Serialize)]
struct Finding {
    severity: Severity,
    code: &'static str,
    target: String,
    message: String,
}

#[derive(Debug, Default, Serialize)]
struct Report {
    findings: Vec<Finding>,
}

impl Doctor {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let mut report = Report::default();
        match &self.file {
            Some(path) => report.check_settings(
                &File::read(path, DEFAULT_TENANT)?.resources,
                self.min_replicas.unwrap_or(SAFE_REPLICAS),
            ),
            None => {
                let resources = Live::load(client).await?.resources;
                let is_clustered = client.health().await?.cluster.is_some();
                report.check_settings(
                    &resources,
                    self.min_replicas.unwrap_or(if is_clustered { SAFE_REPLICAS } else { 1 }),
                );
                report.check_use(&resources);
                report.check_node(client).await?;
            }
        }
        report.findings.sort_by_key(|finding| finding.severity);
        output.show(&report, Report::describe)?;
        let count =
            report.findings.iter().filter(|finding| finding.severity == Severity::Unsafe).count();
        ensure!(count == 0, "found {}", output::count(count as u64, "unsafe setting"));
        Ok(())
    }
}

impl Report {
    fn add(
        &mut self,
        severity: Severity,
        code: &'static str,
        target: impl ToString,
        message: impl Into<String>,
    ) {
        self.findings.push(Finding {
            severity,
            code,
            target: target.to_string(),
            message: message.into(),
        });
    }

    fn check_settings(&mut self, resources: &Resources, min_replicas: u64) {
        for (id, settings) in resources {
            if settings["durability_mode"] == "local-append" {
                self.add(Severity::Unsafe, "weak_durability", id, "local-append lets a power cut take acknowledged records; set durability_mode to quorum");
            }
            if settings["holds_records"] == false {
                self.add(Severity::Unsafe, "queue_drops_work", id, "its stream's limits drop records that it has not handled; set holds_records to true");
            }
            if let Some(replicas) =
                settings["replicas"].as_u64().filter(|replicas| *replicas < min_replicas)
            {
                let message = format!(
                    "replicas is {replicas}, and at least {min_replicas} are wanted; raise it, or lower --min-replicas"
                );
                self.add(Severity::Unsafe, "too_few_replicas", id, message);
            }
            let is_admin = settings["grants"]
                .as_array()
                .into_iter()
                .flatten()
                .any(|grant| grant["action"] == "admin");
            if is_admin && settings["operator"] != true {
                self.add(Severity::Unsafe, "application_is_admin", id, "an application has admin; grant only what it needs, or mark a person with operator = true");
            }
        }
        let unset = resources
            .iter()
            .filter(|(id, settings)| {
                id.kind == Kind::Stream && settings["durability_mode"].is_null()
            })
            .count();
        if unset > 0 {
            let message = "publishers get quorum by default, and may ask for less; set durability_mode to rule that out";
            self.add(
                Severity::Note,
                "no_durability_floor",
                output::count(unset as u64, "stream"),
                message,
            );
        }
    }

    fn check_use(&mut self, resources: &Resources) {
        let read: BTreeSet<Id> = resources
            .iter()
            .filter(|(id, _)| !matches!(id.kind, Kind::Detour | Kind::Probe | Kind::Schedule))
            .filter(|(id, info)| id.kind != Kind::Bridge || info["from_stream"].is_string())
            .filter_map(|(id, info)| id.source(info))
            .collect();
        let is_for_replies = |id: &Id| {
            resources
                .iter()
                .any(|(of, it)| of.tenant == id.tenant && it["reply_stream"] == *id.name)
        };
        let is_empty = |list: &Value| list.as_array().is_none_or(Vec::is_empty);
        for (id, info) in resources {
            match id.kind {
                Kind::Stream if !read.contains(id) && !is_for_replies(id) => {
                    let holds = output::count(info["records"].as_u64().unwrap_or(0), "record");
                    self.add(
                        Severity::Note,
                        "unused_stream",
                        id,
                        format!("no group, subscription or router reads it; it holds {holds}"),
                    );
                }
                Kind::Subscription if is_empty(&info["consumers"]) => {
                    self.add(
                        Severity::Note,
                        "queue_without_consumer",
                        id,
                        format!(
                            "nobody has asked for its records in the last minute; {} ready",
                            info["ready"]
                        ),
                    );
                }
                Kind::Router if info["obstacle"].is_string() => self.add(
                    Severity::Note,
                    "router_held",
                    id,
                    info["obstacle"].as_str().unwrap_or_default(),
                ),
                _ => {}
            }
        }
    }

    async fn check_node(&mut self, client: &Client) -> Result<()> {
        let health = client.health().await?;
        if health.status != HealthStatus::Ok {
            self.add(
                Severity::Note,
                "unhealthy",
                "broker",
                format!("its status is {}; see `mq cli health`", health.status),
            );
        }
        if health.security.auth_mode == "insecure-local" {
            self.add(Severity::Note, "no_authentication", "broker", "every program on its machine has full access; choose another --auth-mode to share it");
        } else if !health.security.tls {
            self.add(
                Severity::Note,
                "no_tls",
                "broker",
                "it takes credentials without TLS; give it --tls-cert, unless a proxy ends TLS",
            );
        }
        if health.cluster.is_none() {
            self.add(
                Severity::Note,
                "one_node",
                "broker",
                "it has one node, so a lost disk loses its data",
            );
        }
        Ok(())
    }

    fn describe(&self) -> String {
        let row = |it: &Finding| {
            [
                if it.severity == Severity::Unsafe { "UNSAFE" } else { "note" }.to_owned(),
                it.target.clone(),
                it.message.clone(),
            ]
        };
        let verdict = self
            .findings
            .iter()
            .all(|it| it.severity != Severity::Unsafe)
            .then(|| "Nothing unsafe was found.".to_owned());
        let table = (!self.findings.is_empty())
            .then(|| output::table(["", "", ""], self.findings.iter().map(row)));
        table.into_iter().chain(verdict).collect::<Vec<_>>().join("\n")
    }
}
