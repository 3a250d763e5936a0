//! `mq cli control`.

use anyhow::Result;
use clap::{Args, Subcommand};
use mq_client::{
    Client, ComponentInfo, ComponentList, ControlCommand, ControlOutcome, ControlVerb, Throttle,
    Time, build,
};

use super::{all_pages, confirm};
use crate::{
    output::{self, Output},
    values,
};

#[derive(Debug, Args)]
pub struct TargetArgs {
    /// Such as stream:orders or subscription:orders/mail; `control list` shows them all
    #[arg(value_name = "TARGET")]
    component: String,
}

#[derive(Debug, Subcommand)]
pub enum Control {
    /// List every stream, consumer and flow with its state, depth, consumers and restarts
    #[command(visible_aliases = ["components", "ls"])]
    List,
    /// Refuse a stream's publishes, or stop a consumer or a flow
    Pause(TargetArgs),
    /// Undo a pause
    Resume(TargetArgs),
    /// Limit the records a second, or in another period
    Throttle {
        #[command(flatten)]
        on: TargetArgs,
        /// 0 lifts the throttle
        records: u32,
        /// The period, as in 1m [default: 1s]
        #[arg(long, value_name = "DURATION", value_parser = values::milliseconds)]
        per: Option<u64>,
    },
    /// Start its actor afresh, even if that is parked
    Restart(TargetArgs),
    /// Switch a detour on
    Enable(TargetArgs),
    /// Switch a detour off
    Disable(TargetArgs),
    /// Empty stream:S, the backlog of subscription:S/Q, or dead-letters:S/Q; it needs --reason
    Purge {
        #[command(flatten)]
        on: TargetArgs,
        /// Only count
        #[arg(long)]
        dry_run: bool,
        /// The target again, instead of being asked
        #[arg(long, value_name = "TARGET")]
        confirm: Option<String>,
        /// Only what is before this offset
        #[arg(long, value_name = "N")]
        before_offset: Option<u64>,
        /// Only what is older than this time, or this long ago
        #[arg(long, value_name = "TIME", value_parser = values::time)]
        before_time: Option<Time>,
        /// Only in this partition
        #[arg(long, short, value_name = "N")]
        partition: Option<u32>,
    },
}

impl Control {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let plain = |verb, on: TargetArgs| ControlCommand::new(verb, on.component);
        let command = match self {
            Self::List => {
                let components = all_pages(async |query| {
                    client.components(query).await.map(|it| (it.components, it.next_page))
                })
                .await?;
                return output.show(&build!(ComponentList { components }), describe_list);
            }
            Self::Pause(on) => plain(ControlVerb::Pause, on),
            Self::Resume(on) => plain(ControlVerb::Resume, on),
            Self::Restart(on) => plain(ControlVerb::Restart, on),
            Self::Enable(on) => plain(ControlVerb::Enable, on),
            Self::Disable(on) => plain(ControlVerb::Disable, on),
            Self::Throttle { on, records, per: None } => {
                plain(ControlVerb::Throttle, on).records_per_second(records)
            }
            Self::Throttle { on, records, per: Some(ms) } => {
                plain(ControlVerb::Throttle, on).rate(Throttle::new(records, ms))
            }
            Self::Purge {
                on,
                dry_run,
                confirm: confirmed,
                before_offset,
                before_time,
                partition,
            } => {
                let mut command = build!(ControlCommand {
                    command: ControlVerb::Purge,
                    target: on.component,
                    confirm: confirmed,
                    before_offset,
                    before_time,
                    partition
                });
                if !dry_run && command.confirm.is_none() {
                    let plan = client.control(&command.clone().dry_run(true)).await?;
                    let records = plan.records.unwrap_or(0);
                    (command.end_offsets, command.max_records) = (plan.end_offsets, plan.records);
                    let question = format!(
                        "Purge {} from {}?",
                        output::count(records, "record"),
                        command.target
                    );
                    confirm(&question).map_err(|_| {
                        anyhow::anyhow!(
                            "nothing was purged; to go ahead without being asked, add --confirm {}",
                            command.target
                        )
                    })?;
                    command.confirm = Some(command.target.clone());
                }
                command.dry_run(dry_run)
            }
        };
        output.show(&client.control(&command).await?, describe)
    }
}

fn describe(it: &ControlOutcome) -> String {
    let Some(records) = it.records else { return format!("{} is {}.", it.target, it.state) };
    let size = it
        .bytes
        .filter(|bytes| *bytes > 0)
        .map(|bytes| format!(" ({})", output::size(bytes)))
        .unwrap_or_default();
    let sites = it.sites.iter().map(|site| match (&site.reason, it.dry_run) {
        (_, Some(true)) => format!("\nSite {} would purge its replica too.", site.site),
        (None, _) => format!("\nSite {} has purged its replica too.", site.site),
        (Some(reason), _) => format!(
            "\nSite {} has NOT purged its replica: {}",
            site.site,
            output::printable(reason)
        ),
    });
    format!(
        "{} {}{size} from {}.{}",
        if it.dry_run == Some(true) { "Would purge" } else { "Purged" },
        output::count(records, "record"),
        it.target,
        String::from_iter(sites)
    )
}

fn describe_list(list: &ComponentList) -> String {
    let row = |it: &ComponentInfo| {
        let state = match (it.records_per_second, &it.rate) {
            (Some(rate), _) => format!("{}, {rate}/s", it.state),
            (_, Some(rate)) => {
                format!("{}, {}/{}", it.state, rate.records, output::duration(rate.period_ms))
            }
            _ => it.state.clone(),
        };
        [
            it.target.clone(),
            state,
            output::or_dash((it.state != "unavailable").then_some(it.depth)),
            it.consumers.to_string(),
            it.restarts.to_string(),
            it.mailbox_depth.to_string(),
        ]
    };
    output::table(
        ["TARGET", "STATE", "DEPTH", "CONSUMERS", "RESTARTS", "MAILBOX"],
        list.components.iter().map(row),
    )
}
