//! `mq cli router`.

use anyhow::Result;
use clap::{Args, Subcommand};
use mq_client::{Client, Filter, RouterInfo, RouterList, RouterSettings, Rule, StartAt, build};

use super::{all_pages, confirm};
use crate::output::{self, Output};

const RULE_FORM: &str =
    "give a rule as CONDITIONS:STREAMS, as in 'type=orders.*.eu:eu,audit' or all:archive";

#[derive(Debug, Subcommand)]
pub enum RouterCommand {
    /// Create a router
    Create(Definition),
    /// Replace all the rules of a router that exists
    Update(Definition),
    /// List the routers with their state and lag
    #[command(visible_alias = "ls")]
    List,
    /// Show a router's rules, its lag, and what holds it back
    #[command(visible_alias = "get")]
    Show {
        /// The router's name
        router: String,
    },
    /// Delete a router; the copies that it made stay
    Delete {
        /// The router's name
        router: String,
        /// Don't ask first
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Debug, Args)]
pub struct Definition {
    /// The router's name
    router: String,
    /// The stream that it reads
    #[arg(long, value_name = "STREAM")]
    source: String,
    /// CONDITIONS:STREAMS, both with commas between; may be repeated. A condition is all,
    /// type=PATTERN, key=KEY or header.NAME=VALUE. A JSON rule, as the API takes it, works too
    #[arg(long = "rule", value_name = "RULE", value_parser = rule, required_unless_present = "unmatched")]
    rules: Vec<Rule>,
    /// Where records go that no rule matches
    #[arg(long, value_name = "STREAM")]
    unmatched: Option<String>,
    /// earliest or latest [default: earliest]
    #[arg(long, value_name = "WHERE")]
    start: Option<StartAt>,
}

fn rule(text: &str) -> Result<Rule, String> {
    if text.trim_start().starts_with('{') {
        return serde_json::from_str(text).map_err(|error| error.to_string());
    }
    let (conditions, streams) = text.rsplit_once(':').ok_or(RULE_FORM)?;
    let add = |filter: Filter, condition: &str| match condition.trim().split_once('=') {
        None if condition.trim() == "all" => Ok(filter),
        Some(("type", pattern)) if filter.record_type.is_none() => Ok(filter.record_type(pattern)),
        Some(("key", key)) if filter.key.is_none() => Ok(filter.key(key)),
        Some(("type" | "key", _)) => {
            Err("a rule has one type and one key at most; add another --rule")
        }
        Some((name, value)) => {
            Ok(filter.header(name.strip_prefix("header.").ok_or(RULE_FORM)?, value))
        }
        None => Err(RULE_FORM),
    };
    let to = streams.split(',').map(str::trim).filter(|name| !name.is_empty()).map(str::to_owned);
    Ok(build!(Rule {
        filter: Some(conditions.split(',').try_fold(Filter::default(), add)?),
        to: Some(to.collect())
    }))
}

impl RouterCommand {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let is_update = matches!(self, Self::Update(_));
        match self {
            Self::Create(Definition { router, source, rules, unmatched, start })
            | Self::Update(Definition { router, source, rules, unmatched, start }) => {
                let settings =
                    build!(RouterSettings { source, rules: Some(rules), unmatched, start });
                let defined = super::define(
                    (client, is_update),
                    &settings,
                    async |client| client.router(&router).await,
                    async |client| client.put_router(&router, &settings).await,
                );
                output.show(&defined.await?, describe)
            }
            Self::List => {
                let routers = all_pages(async |query| {
                    client.routers(query).await.map(|it| (it.routers, it.next_page))
                })
                .await?;
                output.show(&build!(RouterList { routers }), describe_list)
            }
            Self::Show { router } => output.show(&client.router(&router).await?, describe),
            Self::Delete { router, yes } => {
                if !yes {
                    let lag = output::count(client.router(&router).await?.lag, "record");
                    confirm(&format!("Delete router {router}, with {lag} still to route?"))?;
                }
                client.delete_router(&router).await?;
                output.deleted("router", &router)
            }
        }
    }
}

fn state(router: &RouterInfo) -> String {
    router
        .obstacle
        .as_ref()
        .map_or_else(|| router.state.to_string(), |cause| format!("{}: {cause}", router.state))
}

fn describe_list(list: &RouterList) -> String {
    if list.routers.is_empty() {
        return "There are no routers. Create one with: mq cli router create NAME --source STREAM --rule all:STREAM".to_owned();
    }
    let row = |it: &RouterInfo| {
        [
            it.name.clone(),
            it.source.clone(),
            it.rules.len().to_string(),
            it.lag.to_string(),
            state(it),
        ]
    };
    output::table(["ROUTER", "SOURCE", "RULES", "LAG", "STATE"], list.routers.iter().map(row))
}

fn describe(it: &RouterInfo) -> String {
    let summary = output::fields([
        ("router", it.name.clone()),
        ("source", it.source.clone()),
        ("state", state(it)),
        ("lag", it.lag.to_string()),
        (
            "so far",
            format!(
                "{} routed, {} unmatched, {} lost",
                it.routed_records, it.unmatched_records, it.lost
            ),
        ),
    ]);
    let rules = it.rules.iter().map(|rule| [output::filter(&rule.filter), rule.to.join(",")]);
    let unmatched = ["(unmatched)".to_owned(), output::or_dash(it.unmatched.as_ref())];
    format!("{summary}\n\n{}", output::table(["RECORDS", "GO TO"], rules.chain([unmatched])))
}
