//! `mq cli tenant`, and the quota flags that principals share.

use std::collections::BTreeMap;

use anyhow::Result;
use clap::{Args, Subcommand};
use mq_client::{Client, ErrorCode, Quotas, TenantInfo, TenantList, TenantSettings, build};

use super::{all_pages, confirm};
use crate::{
    output::{self, Output},
    values,
};

#[derive(Debug, Subcommand)]
pub enum TenantCommand {
    /// Create a tenant
    Create(Definition),
    /// Change the given quotas of a tenant that exists
    Update(Definition),
    /// List the tenants
    #[command(visible_alias = "ls")]
    List,
    /// Show a tenant's quotas, and what it uses of each
    #[command(visible_alias = "get")]
    Show {
        /// The tenant's name
        name: String,
    },
    /// Delete a tenant that has no streams, routers or principals
    Delete {
        /// The tenant's name
        name: String,
        /// Don't ask first
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Debug, Args)]
pub struct Definition {
    /// The tenant's name
    name: String,
    #[command(flatten)]
    quotas: QuotaArgs,
}

#[derive(Debug, Args)]
pub struct QuotaArgs {
    /// NAME=LIMIT, or NAME=none to lift it; may be repeated. The names are publish_records_per_second,
    /// publish_bytes_per_second, read_bytes_per_second, requests_per_second, stored_bytes, streams,
    /// consumer_groups and connections
    #[arg(long = "quota", value_name = "NAME=LIMIT", value_parser = quota)]
    changes: Vec<(String, Option<u64>)>,
}

fn quota(text: &str) -> Result<(String, Option<u64>), String> {
    let (name, limit) =
        text.split_once('=').ok_or("give a quota as NAME=LIMIT, as in stored_bytes=10GiB")?;
    let name = name.trim().to_lowercase().replace('-', "_");
    mq_http::definitions::tenant(&serde_json::json!({"quotas": {&name: 0}}))?;
    let limit = match limit.trim() {
        "none" => None,
        size if name.contains("bytes") => Some(values::size(size)?),
        count => Some(count.parse().map_err(|_| "give a whole number, or none")?),
    };
    Ok((name, limit))
}

impl QuotaArgs {
    /// The API replaces all quotas at once, so the others are read first.
    pub async fn over(
        self,
        current: impl Future<Output = Result<BTreeMap<String, u64>, mq_client::Error>>,
    ) -> Result<Option<Quotas>> {
        if self.changes.is_empty() {
            return Ok(None);
        }
        let quotas = match current.await {
            Err(error)
                if matches!(
                    error.code(),
                    Some(ErrorCode::TenantNotFound | ErrorCode::PrincipalNotFound)
                ) =>
            {
                BTreeMap::new()
            }
            found => found?,
        };
        let quotas =
            quotas.into_iter().map(|(name, limit)| (name, Some(limit))).chain(self.changes);
        Ok(Some(serde_json::from_value(quotas.collect())?))
    }
}

impl TenantCommand {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let is_update = matches!(self, Self::Update(_));
        match self {
            Self::Create(Definition { name, quotas })
            | Self::Update(Definition { name, quotas }) => {
                let quotas =
                    quotas.over(async { client.tenant(&name).await.map(|it| it.quotas) }).await?;
                let settings = build!(TenantSettings { quotas });
                let defined = super::define(
                    (client, is_update),
                    &settings,
                    async |client| client.tenant(&name).await,
                    async |client| client.put_tenant(&name, &settings).await,
                );
                output.show(&defined.await?, describe)
            }
            Self::List => {
                let tenants = all_pages(async |query| {
                    client.tenants(query).await.map(|it| (it.tenants, it.next_page))
                })
                .await?;
                output.show(&build!(TenantList { tenants }), describe_list)
            }
            Self::Show { name } => output.show(&client.tenant(&name).await?, describe),
            Self::Delete { name, yes } => {
                if !yes {
                    confirm(&format!("Delete tenant {}?", client.tenant(&name).await?.name))?;
                }
                client.delete_tenant(&name).await?;
                output.deleted("tenant", &name)
            }
        }
    }
}

fn amount(quota: &str, number: u64) -> String {
    if quota.contains("bytes") { output::size(number) } else { number.to_string() }
}

pub fn quota_table(quotas: &BTreeMap<String, u64>, usage: &BTreeMap<String, u64>) -> String {
    let row = |(name, used): (&String, &u64)| {
        [
            name.clone(),
            amount(name, *used),
            output::or_dash(quotas.get(name).map(|limit| amount(name, *limit))),
        ]
    };
    output::table(["QUOTA", "USED", "LIMIT"], usage.iter().map(row))
}

fn describe(tenant: &TenantInfo) -> String {
    format!("tenant {}\n\n{}", tenant.name, quota_table(&tenant.quotas, &tenant.usage))
}

fn describe_list(list: &TenantList) -> String {
    let row = |it: &TenantInfo| {
        let used = |quota| {
            let limit = it.quotas.get(quota).map(|limit| format!(" of {}", amount(quota, *limit)));
            amount(quota, it.usage.get(quota).copied().unwrap_or(0)) + &limit.unwrap_or_default()
        };
        [
            it.name.clone(),
            used("streams"),
            used("stored_bytes"),
            used("publish_records_per_second"),
            used("connections"),
        ]
    };
    output::table(
        ["TENANT", "STREAMS", "STORED", "RECORDS/S", "CONNECTIONS"],
        list.tenants.iter().map(row),
    )
}
