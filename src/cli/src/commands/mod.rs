//! `mq cli`: a command for every route, over the SDK.

mod consume;
mod group;
mod publish;
mod read;
mod status;
mod stream;

use std::io::{IsTerminal, Write};

use anyhow::{Result, bail, ensure};
use clap::{Args, Subcommand};

use crate::{
    output::{self, Output},
    values::Target,
};

/// The most entries or records that the broker gives in a page.
const LARGEST_PAGE: u32 = 10_000;

#[derive(Debug, Args)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print JSON for scripts; records are printed one to a line
    #[arg(long, global = true, help_heading = "Output")]
    json: bool,
    #[command(flatten)]
    target: Target,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Create, list, show, change and delete streams
    #[command(subcommand, visible_alias = "streams")]
    Stream(stream::StreamCommand),
    /// Publish an argument, a file or standard input
    Publish(publish::Publish),
    /// Print the records that a stream holds
    Read(read::Read),
    /// Print records as they arrive
    Tail(read::Tail),
    /// Read as a consumer group, and manage groups
    #[command(subcommand, visible_alias = "groups")]
    Group(group::GroupCommand),
    /// Show the broker's health; fails unless it is ok
    Health,
    /// Succeed if the broker can serve
    Ready,
    /// Print the Prometheus metrics
    Metrics,
    /// Print the OpenAPI document
    Openapi,
}

impl Cli {
    pub async fn run(self) -> Result<()> {
        let (client, output) = (self.target.client()?, Output { json: self.json });
        let print = |text: String| output::to_stdout(|out| writeln!(out, "{}", text.trim_end()));
        match self.command {
            Command::Stream(command) => command.run(&client, output).await,
            Command::Publish(publish) => publish.run(&client, output).await,
            Command::Read(read) => read.run(&client, output).await,
            Command::Tail(tail) => tail.run(&client, output).await,
            Command::Group(command) => command.run(&client, output).await,
            Command::Health => status::health(&client, output).await,
            Command::Ready => output.show(&client.ready().await?, |_| "ready".to_owned()),
            Command::Metrics => print(client.metrics().await?),
            Command::Openapi => print(client.openapi().await?),
        }
    }
}

/// Asks before something is removed for good.
fn confirm(question: &str) -> Result<()> {
    if !std::io::stdin().is_terminal() {
        bail!("there is no terminal to ask on: \"{question}\" Add --yes to go ahead");
    }
    let _ = write!(std::io::stderr(), "{question} [y/N] ");
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    ensure!(matches!(&*answer.trim().to_lowercase(), "y" | "yes"), "nothing was deleted");
    Ok(())
}
