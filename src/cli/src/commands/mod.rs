//! `mq cli`: a command for every route, over the SDK.

mod audit;
mod backup;
mod bridge;
mod cluster;
mod consume;
mod control;
mod detour;
mod erase;
mod exchange;
mod flow;
mod job;
mod message;
mod probe;
mod proxy;
mod push;
mod quarantine;
mod queue;
mod replay;
mod replication;
mod schedule;
mod storage;
mod tap;

mod dead_letter;
mod define;
mod definitions;
mod delivery;
mod diagnostics;
mod doctor;
mod group;
mod principal;
mod publish;
mod read;
mod router;
mod signal;
mod status;
mod stream;
mod subscription;
mod tenant;
mod transaction;
mod work;

use std::io::{IsTerminal, Write};

use anyhow::{Result, bail, ensure};
use clap::{Args, Subcommand};
use mq_client::ListQuery;

use self::define::define;
pub use self::exchange::all_bindings;
use crate::{
    output::{self, Output},
    target::Target,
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
    /// Manage work queues, and receive and settle their deliveries
    #[command(subcommand, visible_aliases = ["subscriptions", "sub"])]
    Subscription(subscription::SubscriptionCommand),
    /// Give each record of a subscription to a command, and ack it if that exits 0
    Work(work::Work),
    /// List, redrive and discard a subscription's dead letters
    #[command(subcommand, visible_alias = "dead-letters")]
    DeadLetter(dead_letter::DeadLetterCommand),
    /// Publish and settle all or nothing, and list and abort open transactions
    #[command(subcommand, visible_alias = "transactions")]
    Transaction(transaction::TransactionCommand),
    /// Copy records from one stream to others, by rules
    #[command(subcommand, visible_alias = "routers")]
    Router(router::RouterCommand),
    /// Create AMQP exchanges, and bind queues and streams to them
    #[command(subcommand, visible_alias = "exchanges")]
    Exchange(exchange::ExchangeCommand),
    /// Create, list, show and delete AMQP queues
    #[command(subcommand, visible_alias = "queues")]
    Queue(queue::QueueCommand),
    /// Send and listen for live messages that are not stored
    #[command(subcommand, visible_alias = "signals")]
    Signal(signal::SignalCommand),
    /// Show the journey of a message or a conversation, and its fate with each consumer
    Trace(message::Trace),
    /// Search for records across streams, and add steps to their histories
    #[command(subcommand, visible_alias = "messages")]
    Message(message::MessageCommand),
    /// Pause, resume, throttle, restart and purge, and list components
    #[command(subcommand)]
    Control(control::Control),
    /// Watch a stream live, or copy its records to another stream
    #[command(visible_alias = "taps")]
    Tap(tap::Tap),
    /// Validate, log or rewrite publishes on their way in
    #[command(subcommand, visible_alias = "detours")]
    Detour(detour::DetourCommand),
    /// Set records aside, and list and release what is damaged or set aside
    #[command(subcommand)]
    Quarantine(quarantine::QuarantineCommand),
    /// Remove the records of a key or a message id for good, with all their copies
    Erase(erase::Erase),
    /// See how far erasures have got
    #[command(subcommand, visible_alias = "erasures")]
    Erasure(erase::ErasureCommand),
    /// Try a retention, list segments, check tiering, and compact
    #[command(subcommand)]
    Storage(storage::StorageCommand),
    /// Back up a running broker
    #[command(subcommand)]
    Backup(backup::BackupCommand),
    /// Copy streams to another site, and fail over to it
    #[command(subcommand)]
    Replication(replication::ReplicationCommand),
    /// See the nodes and shards, and add, drain or remove a node
    #[command(subcommand)]
    Cluster(cluster::ClusterCommand),
    /// Pass requests to a service, and its replies back
    #[command(subcommand, visible_alias = "proxies")]
    Proxy(proxy::ProxyCommand),
    /// Send test messages, once or on a schedule
    #[command(subcommand, visible_alias = "probes")]
    Probe(probe::ProbeCommand),
    /// Show, cancel, reschedule and list jobs
    #[command(subcommand, visible_alias = "jobs")]
    Job(job::JobCommand),
    /// Connect streams to an MQTT broker
    #[command(subcommand, visible_alias = "bridges")]
    Bridge(bridge::BridgeCommand),
    /// Publish a record at set times
    #[command(subcommand, visible_alias = "schedules")]
    Schedule(schedule::ScheduleCommand),
    /// Copy a range of a stream again
    #[command(subcommand, visible_alias = "replays")]
    Replay(replay::ReplayCommand),
    /// Create tenants, and set their quotas
    #[command(subcommand, visible_alias = "tenants")]
    Tenant(tenant::TenantCommand),
    /// Create principals, and set their grants and quotas
    #[command(subcommand, visible_alias = "principals")]
    Principal(principal::PrincipalCommand),
    /// Make, list and revoke API keys
    #[command(subcommand, visible_alias = "keys")]
    Key(principal::KeyCommand),
    /// Show whom the broker takes you for
    Whoami,
    /// Read, export and verify the audit log
    #[command(subcommand)]
    Audit(audit::AuditCommand),
    /// Keep every resource in one file: export it, plan a change, apply it
    #[command(subcommand)]
    Definitions(definitions::DefinitionsCommand),
    /// Look for unsafe settings in a definitions file or on the broker; fails if it finds any
    Doctor(doctor::Doctor),
    /// Collect a bundle for whoever helps with the broker
    #[command(subcommand)]
    Diagnostics(diagnostics::DiagnosticsCommand),
    /// List all that needs attention, the gravest first
    Attention {
        /// Only where the target has this in it
        search: Option<String>,
    },
    /// Show what needs attention, and what is connected to what, with states and lags
    Overview {
        /// Only what is connected to this stream
        stream: Option<String>,
    },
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
            Command::Subscription(command) => command.run(&client, output).await,
            Command::Work(command) => command.run(&client, output).await,
            Command::DeadLetter(command) => command.run(&client, output).await,
            Command::Transaction(command) => command.run(&client, output).await,
            Command::Router(command) => command.run(&client, output).await,
            Command::Exchange(command) => command.run(&client, output).await,
            Command::Queue(command) => command.run(&client, output).await,
            Command::Signal(command) => command.run(&client, output).await,
            Command::Trace(command) => command.run(&client, output).await,
            Command::Message(command) => command.run(&client, output, self.target.reason).await,
            Command::Control(command) => command.run(&client, output).await,
            Command::Tap(command) => command.run(&client, output).await,
            Command::Detour(command) => command.run(&client, output).await,
            Command::Quarantine(command) => command.run(&client, output).await,
            Command::Erase(command) => command.run(&client, output).await,
            Command::Erasure(command) => command.run(&client, output).await,
            Command::Storage(command) => command.run(&client, output).await,
            Command::Backup(command) => command.run(&client, output).await,
            Command::Replication(command) => command.run(&client, output).await,
            Command::Cluster(command) => command.run(&client, output).await,
            Command::Proxy(command) => command.run(&client, output).await,
            Command::Job(command) => command.run(&client, output).await,
            Command::Bridge(command) => command.run(&client, output).await,
            Command::Schedule(command) => command.run(&client, output).await,
            Command::Probe(command) => command.run(&client, output).await,
            Command::Replay(command) => command.run(&client, output).await,
            Command::Tenant(command) => command.run(&client, output).await,
            Command::Principal(command) => command.run(&client, output).await,
            Command::Key(command) => command.run(&client, output).await,
            Command::Whoami => principal::whoami(&client, output).await,
            Command::Audit(command) => {
                command.run(&client, output, self.target.tenant.is_some()).await
            }
            Command::Definitions(command) => command.run(&client, output).await,
            Command::Doctor(doctor) => doctor.run(&client, output).await,
            Command::Diagnostics(command) => command.run(&client, output).await,
            Command::Overview { stream } => status::overview(&client, output, stream).await,
            Command::Attention { search } => status::attention(&client, output, search).await,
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

/// Joins the pages of a list. `list` gives one page's entries and its `next_page`.
pub async fn all_pages<T>(
    list: impl AsyncFn(&ListQuery) -> Result<(Vec<T>, Option<String>), mq_client::Error>,
) -> Result<Vec<T>> {
    let (mut all, mut query) = (Vec::new(), ListQuery::default().max_records(LARGEST_PAGE));
    loop {
        let entries;
        (entries, query.page) = list(&query).await?;
        all.extend(entries);
        if query.page.is_none() {
            return Ok(all);
        }
    }
}
