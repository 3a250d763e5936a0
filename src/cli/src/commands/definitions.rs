//! `mq cli definitions`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand, ValueEnum};
use mq_client::Client;

use super::confirm;
use crate::{
    definitions::{File, Import, Live, Plan, Pruning},
    output::{self, Output},
};

#[derive(Debug, Subcommand)]
pub enum DefinitionsCommand {
    /// Print every resource as a file for plan and apply; it has no keys
    Export {
        /// The file to write [default: standard output]
        #[arg(long = "output", short = 'o', value_name = "FILE")]
        file: Option<PathBuf>,
        /// [default: json with --json or for a .json file, and otherwise toml]
        #[arg(long, ignore_case = true)]
        format: Option<Format>,
    },
    /// Show what applying a file would change
    Plan {
        #[command(flatten)]
        source: Source,
        /// Fail if it would change anything
        #[arg(long)]
        check: bool,
    },
    /// Create what RabbitMQ's exported definitions have, and name what can't be carried over
    Import {
        /// The JSON that `rabbitmqctl export_definitions` writes, or - for standard input
        file: PathBuf,
        /// Only show what would be created
        #[arg(long)]
        dry_run: bool,
    },
    /// Make the broker agree with a file
    Apply {
        #[command(flatten)]
        source: Source,
        /// Don't ask first, even if it removes records
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Toml,
    Json,
}

#[derive(Debug, Args)]
pub struct Source {
    /// A TOML or JSON file, or - for standard input
    file: PathBuf,
    #[command(flatten)]
    pruning: Pruning,
}

impl Source {
    async fn plan(&self, client: &Client) -> Result<Plan> {
        let live = Live::load(client).await?;
        let mut plan = Plan::new(File::read(&self.file, &live.me.tenant)?, &live, self.pruning)?;
        plan.find_removals(client, &live).await?;
        Ok(plan)
    }
}

impl DefinitionsCommand {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        match self {
            Self::Export { file, format } => {
                let is_json_file = file
                    .as_ref()
                    .and_then(|path| path.extension())
                    .is_some_and(|it| it.eq_ignore_ascii_case("json"));
                let as_json =
                    format.map_or(output.json || is_json_file, |format| format == Format::Json);
                output::to_file(
                    file.as_deref(),
                    &File::export(&Live::load(client).await?.resources, as_json)?,
                )
            }
            Self::Plan { source, check } => {
                let plan = source.plan(client).await?;
                output.show(&plan, |plan| plan.describe(false))?;
                ensure!(!check || plan.changes.is_empty(), "the broker differs from the file");
                Ok(())
            }
            Self::Import { file, dry_run } => {
                let live = Live::load(client).await?;
                let Import { file, left_out } = Import::read(&file, &live)?;
                let plan = Plan::new(file, &live, Pruning::default())?.without_extras();
                if !dry_run {
                    plan.apply(client).await?;
                }
                output.show(
                    &serde_json::json!({"changes": plan.changes, "left_out": left_out}),
                    |_| {
                        let lines = left_out
                            .iter()
                            .map(|it| format!("! not carried over: {}\n", output::printable(it)));
                        String::from_iter(lines) + &plan.describe(!dry_run)
                    },
                )
            }
            Self::Apply { source, yes } => {
                let plan = source.plan(client).await?;
                if !yes && plan.removes_records() {
                    plan.describe(false).lines().for_each(output::note);
                    confirm("Apply this, and remove those records?")?;
                }
                plan.apply(client).await?;
                output.show(&plan, |plan| plan.describe(true))
            }
        }
    }
}
