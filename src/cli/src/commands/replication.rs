//! `mq cli replication`.

use anyhow::Result;
use clap::{Args, Subcommand};
use mq_client::{
    BindingInfo, BindingSettings, Client, PromoteRequest, ReplicationStatus, WorkerList,
    WorkerRequest, WorkerState, build,
};

use super::flow::{FlowCommand, describe};
use crate::{
    output::{self, Output},
    values,
};

#[derive(Debug, Subcommand)]
pub enum ReplicationCommand {
    /// Show each worker's state and lag, and the replicas that are here
    Status,
    /// Replicate a stream to another site
    #[command(visible_alias = "create")]
    Bind(Box<Bind>),
    /// Replace the settings of a binding that exists
    Update(Box<Bind>),
    /// Run each worker once, and report
    Poll,
    /// Stop shipping a stream
    Pause(WorkerArgs),
    /// Undo a pause
    Resume(WorkerArgs),
    /// At the target: make a replica writable, and refuse its source from now on
    Promote {
        /// The replica's name
        stream: String,
    },
    #[command(flatten)]
    Common(FlowCommand),
}

#[derive(Debug, Args)]
pub struct Bind {
    /// The binding's name
    name: String,
    /// The stream to replicate
    #[arg(long)]
    stream: String,
    /// This site [default: the broker's --site]
    #[arg(long, value_name = "SITE")]
    source_site: Option<String>,
    /// The other site
    #[arg(long, value_name = "SITE")]
    target_site: String,
    /// Its broker's address
    #[arg(long, value_name = "URL")]
    target_url: String,
    /// A file on the source broker that holds the API key for the target
    #[arg(long, value_name = "FILE")]
    target_key_file: Option<String>,
    /// A variable of the source broker that holds it
    #[arg(long, value_name = "NAME")]
    target_key_env: Option<String>,
    /// A file on the source broker with the PEM certificates that sign the target's
    #[arg(long, value_name = "FILE")]
    target_ca_cert: Option<String>,
    /// For mtls: a file on the source broker with its client certificate
    #[arg(long, value_name = "FILE")]
    target_client_cert: Option<String>,
    /// Its private key, unless that is in the same file
    #[arg(long, value_name = "FILE")]
    target_client_key: Option<String>,
    /// Replicate without TLS even beyond loopback
    #[arg(long)]
    target_plain_http: bool,
    /// The most to send a second
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    bandwidth: Option<u64>,
}

#[derive(Debug, Args)]
pub struct WorkerArgs {
    /// The stream's name
    stream: String,
    /// Only the worker from this site
    #[arg(long, value_name = "SITE")]
    source_site: Option<String>,
    /// Only the worker to this site
    #[arg(long, value_name = "SITE")]
    target_site: Option<String>,
}

impl From<WorkerArgs> for WorkerRequest {
    fn from(WorkerArgs { stream, source_site, target_site }: WorkerArgs) -> Self {
        build!(Self { stream: Some(stream), source_site, target_site })
    }
}

impl ReplicationCommand {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let is_update = matches!(self, Self::Update(_));
        let show = |list: WorkerList| output.show(&list, |it| describe_workers(&it.workers));
        match self {
            Self::Status => output.show(&client.replication_status().await?, describe_status),
            Self::Poll => show(client.poll_workers().await?),
            Self::Pause(which) => show(client.pause_workers(&which.into()).await?),
            Self::Resume(which) => show(client.resume_workers(&which.into()).await?),
            Self::Promote { stream } => {
                output.show(&client.promote(&PromoteRequest::new(stream)).await?, |it| {
                    format!(
                        "Stream {} is writable, and refuses {} from now on.",
                        it.stream, it.source_site
                    )
                })
            }
            Self::Bind(it) | Self::Update(it) => {
                let settings = build!(BindingSettings {
                    stream: it.stream,
                    source_site: it.source_site,
                    target_site: it.target_site,
                    target_url: it.target_url,
                    api_key_file: it.target_key_file,
                    api_key_env: it.target_key_env,
                    ca_cert_file: it.target_ca_cert,
                    client_cert_file: it.target_client_cert,
                    client_key_file: it.target_client_key,
                    allow_plain_http: Some(it.target_plain_http),
                    max_bytes_per_second: it.bandwidth,
                });
                let defined = super::define(
                    (client, is_update),
                    &settings,
                    async |client| client.binding(&it.name).await,
                    async |client| client.put_binding(&it.name, &settings).await,
                );
                output.show(&defined.await?, describe)
            }
            Self::Common(common) => {
                common
                    .run(
                        (
                            "replication",
                            "bindings",
                            ["name", "stream", "target_site", "lag_records", "state"],
                        ),
                        output,
                        async |query| {
                            client.bindings(query).await.map(|it| (it.bindings, it.next_page))
                        },
                        async |name| client.binding(name).await,
                        async |name| client.delete_binding(name).await,
                    )
                    .await
            }
        }
    }
}

fn describe_workers(workers: &[BindingInfo]) -> String {
    let row = |it: &BindingInfo| {
        let lag = it.lag_records.zip(it.lag_seconds).map(|(records, seconds)| {
            format!("{}, {seconds:.1} s", output::count(records, "record"))
        });
        [
            it.name.clone(),
            it.stream.clone(),
            format!("{} → {}", it.source_site, it.target_site),
            it.state.to_string(),
            output::or_dash(lag),
            output::or_dash(it.last_success_at.map(output::time)),
        ]
    };
    let failing = workers
        .iter()
        .filter(|it| matches!(it.state, WorkerState::Retrying | WorkerState::Conflict));
    let errors = failing.filter_map(|it| {
        it.last_error.as_ref().map(|error| {
            output::printable(&format!("{}: {} ({})", it.name, error.message, error.code))
        })
    });
    errors.fold(
        output::table(
            ["BINDING", "STREAM", "SITES", "STATE", "LAG", "LAST SUCCESS"],
            workers.iter().map(row),
        ),
        |all, line| format!("{all}\n{line}"),
    )
}

fn describe_status(status: &ReplicationStatus) -> String {
    let replicas = status.targets.iter().map(|it| {
        let state = it
            .promoted_at
            .map_or("read-only".to_owned(), |at| format!("promoted at {}", output::time(at)));
        [it.stream.clone(), it.source_site.clone(), state]
    });
    let parts = [
        (!status.workers.is_empty()).then(|| describe_workers(&status.workers)),
        (!status.targets.is_empty()).then(|| output::table(["REPLICA", "FROM", "STATE"], replicas)),
    ];
    parts
        .into_iter()
        .flatten()
        .reduce(|first, second| format!("{first}\n\n{second}"))
        .unwrap_or_else(|| {
            "Nothing is replicated from or to this broker. See: mq cli replication bind --help"
                .to_owned()
        })
}
