//! `mq cli principal`, `mq cli key` and `mq cli whoami`.

use anyhow::Result;
use clap::{Args, Subcommand};
use mq_client::{
    Action, Client, Grant, GrantInfo, KeyInfo, KeyRequest, PrincipalInfo, PrincipalList,
    PrincipalSettings, build,
};

use super::{
    all_pages, confirm,
    tenant::{QuotaArgs, quota_table},
};
use crate::{
    output::{self, Output},
    values,
};

#[derive(Debug, Subcommand)]
pub enum PrincipalCommand {
    /// Create a principal in --tenant
    Create(Definition),
    /// Change a principal that exists
    Update(Definition),
    /// List the principals with their grants
    #[command(visible_alias = "ls")]
    List,
    /// Show a principal's grants, quotas and keys
    #[command(visible_alias = "get")]
    Show {
        /// The principal's name
        name: String,
    },
    /// Delete a principal with its keys
    Delete {
        /// The principal's name
        name: String,
        /// Don't ask first
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Debug, Args)]
pub struct Definition {
    /// The principal's name
    name: String,
    /// ACTIONS:STREAMS, as in publish,consume:orders.*; may be repeated. Together they replace all
    /// its grants. The actions are publish, consume, manage, observe, purge and admin
    #[arg(long = "grant", value_name = "ACTIONS:STREAMS", value_parser = grants)]
    grants: Vec<Grants>,
    /// Take all its grants away
    #[arg(long, conflicts_with = "grants")]
    no_grants: bool,
    /// It is a person or a deployment tool, not an application
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    operator: Option<bool>,
    #[command(flatten)]
    quotas: QuotaArgs,
}

#[derive(Debug, Subcommand)]
pub enum KeyCommand {
    /// Make a key and print it, which happens only this once
    Create {
        /// Whose key it is
        principal: String,
        /// Let it expire after this long
        #[arg(long, value_name = "DURATION", value_parser = values::milliseconds)]
        expires_in: Option<u64>,
    },
    /// List a principal's keys
    #[command(visible_alias = "ls")]
    List {
        /// Whose keys
        principal: String,
    },
    /// Revoke a key, and end the tails and long polls that use it
    #[command(visible_alias = "delete")]
    Revoke {
        /// Whose key it is
        principal: String,
        /// Its id, as `key list` shows it
        key_id: String,
    },
}

#[derive(Clone, Debug)]
pub struct Grants(Vec<Grant>);

const ALL_TENANTS: &str = "*/*";

fn grants(text: &str) -> Result<Grants, String> {
    let (actions, streams) = text
        .split_once(':')
        .map_or((text, None), |(actions, streams)| (actions, Some(streams.trim())));
    let grant = |action: &str| match (action.trim().parse(), streams) {
        (Ok(Action::Unknown) | Err(_), _) => {
            Err("the actions are publish, consume, manage, observe, purge and admin".to_owned())
        }
        (Ok(action), Some(ALL_TENANTS)) => Ok(Grant::new(action, "*").all_tenants(true)),
        (Ok(action), _) => Ok(build!(Grant { action, streams: streams.map(str::to_owned) })),
    };
    actions.split(',').map(grant).collect::<Result<_, _>>().map(Grants)
}

impl PrincipalCommand {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let is_update = matches!(self, Self::Update(_));
        match self {
            Self::Create(Definition { name, grants, no_grants, operator, quotas })
            | Self::Update(Definition { name, grants, no_grants, operator, quotas }) => {
                let quotas = quotas
                    .over(async { client.principal(&name).await.map(|it| it.quotas) })
                    .await?;
                let grants = (no_grants || !grants.is_empty())
                    .then(|| grants.into_iter().flat_map(|it| it.0).collect());
                let settings = build!(PrincipalSettings { grants, operator, quotas });
                let defined = super::define(
                    (client, is_update),
                    &settings,
                    async |client| client.principal(&name).await,
                    async |client| client.put_principal(&name, &settings).await,
                );
                output.show(&defined.await?, describe)
            }
            Self::List => {
                let principals = all_pages(async |query| {
                    client.principals(query).await.map(|it| (it.principals, it.next_page))
                })
                .await?;
                output.show(&build!(PrincipalList { principals }), describe_list)
            }
            Self::Show { name } => output.show(&client.principal(&name).await?, describe),
            Self::Delete { name, yes } => {
                if !yes {
                    let keys =
                        output::count(client.principal(&name).await?.keys.len() as u64, "key");
                    confirm(&format!("Delete principal {name} and its {keys}?"))?;
                }
                client.delete_principal(&name).await?;
                output.deleted("principal", &name)
            }
        }
    }
}

impl KeyCommand {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        match self {
            Self::Create { principal, expires_in } => {
                let key = client
                    .create_key(&principal, &build!(KeyRequest { expires_in_ms: expires_in }))
                    .await?;
                output.show(&key, |it| {
                    output::note(format_args!(
                        "Made key {} for {principal}. It will not be shown again.",
                        it.key_id
                    ));
                    it.key.clone().unwrap_or_default()
                })
            }
            Self::List { principal } => output
                .show(&client.keys(&principal).await?, |list| key_table(&principal, &list.keys)),
            Self::Revoke { principal, key_id } => {
                client.revoke_key(&principal, &key_id).await?;
                output.deleted("key", &key_id)
            }
        }
    }
}

pub async fn whoami(client: &Client, output: Output) -> Result<()> {
    output.show(&client.whoami().await?, |it| {
        output::fields([
            ("principal", it.principal.clone()),
            ("tenant", it.tenant.clone()),
            ("grants", show_grants(&it.grants)),
        ])
    })
}

fn show_grants(grants: &[GrantInfo]) -> String {
    let shown = grants.iter().map(|it| {
        format!("{}:{}", it.action, if it.all_tenants { ALL_TENANTS } else { &it.streams })
    });
    output::or_dash(shown.reduce(|all, next| format!("{all} {next}")))
}

fn key_table(principal: &str, keys: &[KeyInfo]) -> String {
    if keys.is_empty() {
        return format!("It has no keys. Make one with: mq cli key create {principal}");
    }
    let row = |it: &KeyInfo| {
        [
            it.key_id.clone(),
            output::time(it.created_at),
            output::or_dash(it.expires_at.map(output::time)),
        ]
    };
    output::table(["KEY", "CREATED", "EXPIRES"], keys.iter().map(row))
}

fn describe(it: &PrincipalInfo) -> String {
    let kind = if it.operator { "an operator" } else { "an application" };
    let summary = output::fields([
        ("principal", format!("{}, {kind}", it.name)),
        ("tenant", it.tenant.clone()),
        ("grants", show_grants(&it.grants)),
    ]);
    let quotas = if it.quotas.is_empty() {
        String::new()
    } else {
        quota_table(&it.quotas, &it.usage) + "\n\n"
    };
    format!("{summary}\n\n{quotas}{}", key_table(&it.name, &it.keys))
}

fn describe_list(list: &PrincipalList) -> String {
    if list.principals.is_empty() {
        return "There are no principals. Create one with: mq cli principal create NAME --grant publish:STREAM".to_owned();
    }
    let row = |it: &PrincipalInfo| {
        [it.name.clone(), it.tenant.clone(), it.keys.len().to_string(), show_grants(&it.grants)]
    };
    output::table(["PRINCIPAL", "TENANT", "KEYS", "GRANTS"], list.principals.iter().map(row))
}
