//! The flags of `mq serve`.

use std::{
    net::{IpAddr, SocketAddr, ToSocketAddrs},
    path::PathBuf,
};

use axum::http::HeaderName;
use clap::{Parser, ValueEnum, builder::BoolishValueParser};
use ipnet::IpNet;
use mq_gateway::AuthMode;
use mq_model::Name;
use tracing::level_filters::LevelFilter;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum MetricsExposure {
    #[default]
    None,
    Http,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

/// Each of these but `config` is also a key of the TOML file, as in `data_dir = "/var/lib/mq"`.
#[derive(Clone, Debug, Default, Parser)]
pub struct ServeArgs {
    /// A TOML file of these settings, with keys such as data_dir
    #[arg(long, env = "MQ_CONFIG", value_name = "FILE")]
    pub(super) config: Option<PathBuf>,
    /// Where to keep the data [default: mq-data]
    #[arg(long, env = "MQ_DATA_DIR", value_name = "DIR")]
    pub(super) data_dir: Option<PathBuf>,
    /// The address of the HTTP API [default: 127.0.0.1:9101]
    #[arg(long, env = "MQ_LISTEN", value_name = "ADDR", value_parser = parse_address)]
    pub(super) listen: Option<SocketAddr>,
    /// Serve the administrative routes only on this address, and all others there too
    #[arg(long, env = "MQ_ADMIN_LISTEN", value_name = "ADDR", value_parser = parse_address)]
    pub(super) admin_listen: Option<SocketAddr>,
    /// Serve RabbitMQ's clients, which speak AMQP 0-9-1, on this address
    #[arg(long, env = "MQ_AMQP_LISTEN", value_name = "ADDR", value_parser = parse_address)]
    pub(super) amqp_listen: Option<SocketAddr>,
    /// Serve Kafka clients on this address
    #[arg(long, env = "MQ_KAFKA_LISTEN", value_name = "ADDR", value_parser = parse_address)]
    pub(super) kafka_listen: Option<SocketAddr>,
    /// Where Kafka clients are told to reach this node [default: where they reached it]
    #[arg(long, env = "MQ_KAFKA_ADVERTISE", value_name = "HOST:PORT", value_parser = |text: &str| mq_http::parse_peer(text).map_err(|_| "give a host and a port, as in mq-1.example:9092"))]
    pub(super) kafka_advertise: Option<String>,
    /// Create a topic that a Kafka client asks for, if it may manage that [default: only in auth mode insecure-local]
    #[arg(long, env = "MQ_KAFKA_AUTO_CREATE", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new())]
    pub(super) kafka_auto_create: Option<bool>,
    /// How many partitions a Kafka topic gets if its creator names no number [default: 1]
    #[arg(long, env = "MQ_KAFKA_PARTITIONS", value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(mq_model::limits::PARTITIONS)))]
    pub(super) kafka_partitions: Option<u32>,
    /// How long a new Kafka group waits for more members before its first assignment [default: 3s]
    #[arg(long, env = "MQ_KAFKA_GROUP_DELAY", value_name = "DURATION", value_parser = humantime::parse_duration)]
    pub(super) kafka_group_delay: Option<std::time::Duration>,
    /// This node's name [default: node-1]
    #[arg(long, env = "MQ_NODE_ID", value_name = "ID", value_parser = |text: &str| Name::new("node", text))]
    pub(super) node_id: Option<Name>,
    /// The name of the site that this node is in [default: local]
    #[arg(long, env = "MQ_SITE", value_name = "NAME", value_parser = |text: &str| Name::new("site", text))]
    pub(super) site: Option<Name>,
    /// How callers prove who they are: insecure-local, api-key, mtls or trusted-header [default: insecure-local]
    #[arg(long, env = "MQ_AUTH_MODE", value_name = "MODE", ignore_case = true)]
    pub(super) auth_mode: Option<AuthMode>,
    /// A file with the first administrator's key
    #[arg(long, env = "MQ_ADMIN_KEY_FILE", value_name = "FILE")]
    pub(super) admin_key_file: Option<PathBuf>,
    /// The PEM certificate chain; with it, the broker speaks only TLS
    #[arg(long, env = "MQ_TLS_CERT", value_name = "FILE")]
    pub(super) tls_cert: Option<PathBuf>,
    /// The PEM private key of --tls-cert
    #[arg(long, env = "MQ_TLS_KEY", value_name = "FILE")]
    pub(super) tls_key: Option<PathBuf>,
    /// For mtls: the PEM certificates of the authorities that sign client certificates
    #[arg(long, env = "MQ_TLS_CLIENT_CA", value_name = "FILE")]
    pub(super) tls_client_ca: Option<PathBuf>,
    /// For mtls: a TOML file that maps client certificates to principals
    #[arg(long, env = "MQ_TRUST_FILE", value_name = "FILE")]
    pub(super) trust_file: Option<PathBuf>,
    /// For trusted-header: the addresses or networks whose header is believed
    #[arg(long, env = "MQ_TRUSTED_PROXIES", value_name = "ADDR,…", value_delimiter = ',', value_parser = parse_network)]
    pub(super) trusted_proxies: Option<Vec<IpNet>>,
    /// For trusted-header: the header that names the principal [default: X-Mq-Principal]
    #[arg(long, env = "MQ_TRUSTED_HEADER", value_name = "NAME")]
    pub(super) trusted_header: Option<HeaderName>,
    /// Take credentials without TLS beyond loopback, as behind a proxy that ends TLS
    #[arg(long, env = "MQ_ALLOW_PLAIN_HTTP", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new())]
    pub(super) allow_plain_http: Option<bool>,
    /// The origins of the web pages that may call the API [default: none]
    #[arg(long, env = "MQ_CORS_ALLOW", value_name = "ORIGIN,…", value_delimiter = ',', value_parser = parse_origin)]
    pub(super) cors_allow: Option<Vec<String>>,
    /// How long administrative changes stay in the audit log [default: 400d]
    #[arg(long, env = "MQ_AUDIT_RETENTION", value_name = "DURATION", value_parser = parse_ms)]
    pub(super) audit_retention: Option<u64>,
    /// How long refusals and traffic counts stay in the audit log [default: 30d]
    #[arg(long, env = "MQ_AUDIT_TRAFFIC_RETENTION", value_name = "DURATION", value_parser = parse_ms)]
    pub(super) audit_traffic_retention: Option<u64>,
    /// The most that each of the three audit logs holds [default: 1GiB]
    #[arg(long, env = "MQ_AUDIT_MAX_BYTES", value_name = "SIZE", value_parser = parse_size)]
    pub(super) audit_max_bytes: Option<u64>,
    /// Count publishes, reads and queue operations in the audit log [default: true]
    #[arg(long, env = "MQ_AUDIT_TRAFFIC", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new())]
    pub(super) audit_traffic: Option<bool>,
    /// With http, serve /metrics [default: none]
    #[arg(long, env = "MQ_METRICS_EXPOSURE", value_name = "HOW", ignore_case = true)]
    pub(super) metrics_exposure: Option<MetricsExposure>,
    /// How many streams, groups, subscriptions and flows each have metrics of their own [default: 1000]
    #[arg(long, env = "MQ_METRICS_LIMIT", value_name = "N")]
    pub(super) metrics_limit: Option<usize>,
    /// Send traces to this OTLP/HTTP collector
    #[arg(long, env = "MQ_OTLP_ENDPOINT", value_name = "URL", value_parser = parse_url, hide_env_values = true)]
    pub(super) otlp_endpoint: Option<reqwest::Url>,
    /// The share of requests without a traceparent that are traced [default: 1]
    #[arg(long, env = "MQ_TRACE_SAMPLE_RATIO", value_name = "0..1", value_parser = parse_ratio)]
    pub(super) trace_sample_ratio: Option<f64>,
    /// The hosts that pushes, and the webhooks of detours and probes, may reach [default: none]
    #[arg(long, env = "MQ_WEBHOOK_ALLOW", value_name = "HOST[:PORT],…", value_delimiter = ',', value_parser = parse_host)]
    pub(super) webhook_allow: Option<Vec<String>>,
    /// The MQTT brokers that bridges may reach [default: none]
    #[arg(long, env = "MQ_MQTT_ALLOW", value_name = "HOST[:PORT],…", value_delimiter = ',', value_parser = parse_host)]
    pub(super) mqtt_allow: Option<Vec<String>>,
    /// How often the built-in probe runs; 0s turns it off [default: 30s]
    #[arg(long, env = "MQ_SELF_PROBE_INTERVAL", value_name = "DURATION", value_parser = humantime::parse_duration)]
    pub(super) self_probe_interval: Option<std::time::Duration>,
    /// Keep indexes of message ids, correlation ids, types and keys [default: true]
    #[arg(long, env = "MQ_INDEXES", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new())]
    pub(super) indexes: Option<bool>,
    /// Refuse publishes below this much free disk [default: 256MiB, or 1/16 of a small volume]
    #[arg(long, env = "MQ_MIN_FREE_BYTES", value_name = "SIZE", value_parser = parse_size)]
    pub(super) min_free_bytes: Option<u64>,
    /// Where streams with tiering keep their older segments [default: nowhere]
    #[arg(long, env = "MQ_ARCHIVE", value_name = "s3://BUCKET/PREFIX|DIR")]
    pub(super) archive: Option<String>,
    /// The address of an S3 service other than Amazon's
    #[arg(long, env = "MQ_ARCHIVE_ENDPOINT", value_name = "URL", value_parser = parse_url, hide_env_values = true)]
    pub(super) archive_endpoint: Option<reqwest::Url>,
    /// The bucket's region [default: AWS_REGION, or us-east-1]
    #[arg(long, env = "MQ_ARCHIVE_REGION", value_name = "REGION", value_parser = |text: &str| Name::new("region", text))]
    pub(super) archive_region: Option<Name>,
    /// A TOML file with access_key_id and secret_access_key [default: the AWS_* variables]
    #[arg(long, env = "MQ_ARCHIVE_CREDENTIALS_FILE", value_name = "FILE")]
    pub(super) archive_credentials_file: Option<PathBuf>,
    /// Without a key, ask the cloud's metadata service for the machine's role
    #[arg(long, env = "MQ_ARCHIVE_INSTANCE_CREDENTIALS", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new())]
    pub(super) archive_instance_credentials: Option<bool>,
    /// The rest between two passes of the scrubber; 0s turns it off [default: 1h]
    #[arg(long, env = "MQ_SCRUB_INTERVAL", value_name = "DURATION", value_parser = humantime::parse_duration)]
    pub(super) scrub_interval: Option<std::time::Duration>,
    /// How much the scrubber reads a second [default: 8MiB]
    #[arg(long, env = "MQ_SCRUB_RATE", value_name = "SIZE", value_parser = parse_size)]
    pub(super) scrub_rate: Option<u64>,
    /// Be a node of a cluster, and listen here for the other nodes
    #[arg(long, env = "MQ_CLUSTER_LISTEN", value_name = "ADDRESS", value_parser = parse_address)]
    pub(super) cluster_listen: Option<SocketAddr>,
    /// Where the other nodes reach this one [default: --cluster-listen]
    #[arg(long, env = "MQ_CLUSTER_ADVERTISE", value_name = "HOST:PORT", value_parser = mq_http::parse_peer)]
    pub(super) cluster_advertise: Option<String>,
    /// The cluster addresses of the nodes to found a cluster with, this one included, or of some of the one to join
    #[arg(long, env = "MQ_PEERS", value_name = "HOST:PORT,…", value_delimiter = ',', value_parser = mq_http::parse_peer)]
    pub(super) peers: Option<Vec<String>>,
    /// A shard's replicas are put in different racks, as far as there are any
    #[arg(long, env = "MQ_RACK", value_name = "NAME", value_parser = |text: &str| Name::new("rack", text))]
    pub(super) rack: Option<Name>,
    /// The PEM certificate chain that this node shows the others
    #[arg(long, env = "MQ_CLUSTER_CERT", value_name = "FILE")]
    pub(super) cluster_cert: Option<PathBuf>,
    /// The PEM private key of --cluster-cert
    #[arg(long, env = "MQ_CLUSTER_KEY", value_name = "FILE")]
    pub(super) cluster_key: Option<PathBuf>,
    /// The PEM authority of the nodes; whoever it has signed is taken for one
    #[arg(long, env = "MQ_CLUSTER_CA", value_name = "FILE")]
    pub(super) cluster_ca: Option<PathBuf>,
    /// How much a node that is catching up copies a second [default: 64MiB]
    #[arg(long, env = "MQ_CATCH_UP_RATE", value_name = "SIZE", value_parser = parse_size)]
    pub(super) catch_up_rate: Option<u64>,
    /// A node that is down for this long has its replicas rebuilt on the others; 0s turns that off [default: 5m]
    #[arg(long, env = "MQ_HEAL_AFTER", value_name = "DURATION", value_parser = humantime::parse_duration)]
    pub(super) heal_after: Option<std::time::Duration>,
    /// How many shards hold the partitions; it can only grow [default: 2, or in a cluster 2 for each node and at least 6]
    #[arg(long, env = "MQ_DATA_SHARDS", value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(mq_model::limits::DATA_SHARDS)))]
    pub(super) data_shards: Option<u32>,
    /// The most that clients can make the broker hold, in requests and in answers that they have not taken [default: 256MiB]
    #[arg(long, env = "MQ_MEMORY_BUDGET", value_name = "SIZE", value_parser = parse_size)]
    pub(super) memory_budget: Option<u64>,
    /// How many message ids and producer sequences each shard has in memory; the rest are on disk [default: 250000]
    #[arg(long, env = "MQ_DEDUP_ENTRIES", value_name = "N", value_parser = clap::value_parser!(u64).range(1..=1_000_000_000))]
    pub(super) dedup_entries: Option<u64>,
    /// Never trim the command logs, so that they grow without limit; for debugging
    #[arg(long, env = "MQ_KEEP_COMMAND_LOG", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new())]
    pub(super) keep_command_log: Option<bool>,
    /// How logs are written: text or json [default: text]
    #[arg(long, env = "MQ_LOG_FORMAT", value_name = "FORMAT", ignore_case = true)]
    pub(super) log_format: Option<LogFormat>,
    /// off, error, warn, info, debug or trace [default: info]
    #[arg(long, env = "MQ_LOG_LEVEL", value_name = "LEVEL")]
    pub(super) log_level: Option<LevelFilter>,
    /// Only the file has these.
    #[arg(skip)]
    pub(super) bindings: Vec<mq_http::replication::Configured>,
}

impl ServeArgs {
    /// The defaults, whatever the variables say, with no log but errors.
    pub fn throwaway(data_dir: PathBuf, listen: SocketAddr) -> Self {
        Self {
            data_dir: Some(data_dir),
            listen: Some(listen),
            log_level: Some(LevelFilter::ERROR),
            ..Self::default()
        }
    }
}

pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let found =
        text.trim().to_socket_addrs().ok().and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
    found.ok_or_else(|| "give an address and a port, as in 127.0.0.1:9101".to_owned())
}

/// Parses a size as people write it: `4096`, `64KiB`, `1.5 GB`.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let size = text.trim().parse::<bytesize::ByteSize>();
    size.map(|size| size.0).map_err(|_| "give a size, as in 4096, 64KiB or 10GiB".to_owned())
}

fn parse_ms(text: &str) -> Result<u64, String> {
    let duration = humantime::parse_duration(text.trim())
        .ok()
        .and_then(|it| u64::try_from(it.as_millis()).ok());
    duration
        .filter(|ms| *ms > 0)
        .ok_or_else(|| "give a duration with its unit, as in 12h or 30d".to_owned())
}

fn parse_network(text: &str) -> Result<IpNet, String> {
    let network = text
        .trim()
        .parse()
        .ok()
        .or_else(|| text.trim().parse::<IpAddr>().ok().map(|it| it.to_canonical().into()));
    network.ok_or_else(|| "give addresses or networks, as in 10.0.0.7 or 10.0.0.0/24".to_owned())
}

fn parse_ratio(text: &str) -> Result<f64, String> {
    text.trim()
        .parse()
        .ok()
        .filter(|it| (0.0..=1.0).contains(it))
        .ok_or_else(|| "give a number from 0 to 1".to_owned())
}

fn parse_url(text: &str) -> Result<reqwest::Url, String> {
    let url = reqwest::Url::parse(text.trim())
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| "give an HTTP address, as in http://127.0.0.1:4318".to_owned())
}

/// Gives it as browsers write it.
fn parse_origin(text: &str) -> Result<String, String> {
    let url = reqwest::Url::parse(text.trim()).ok();
    url.filter(|it| {
        matches!(it.scheme(), "http" | "https") && it.path() == "/" && !text.contains('*')
    })
    .map(|it| it.origin().ascii_serialization())
    .ok_or_else(|| {
        "give origins, as in https://app.example.com or http://localhost:5173".to_owned()
    })
}

fn parse_host(text: &str) -> Result<String, String> {
    let is_host = |host: &&str| {
        !host.contains(['/', '@', '*', '?', '#'])
            && reqwest::Url::parse(&format!("http://{host}")).is_ok()
    };
    Some(text.trim())
        .filter(is_host)
        .map(str::to_owned)
        .ok_or_else(|| "give hosts, as in hooks.example.com or 127.0.0.1:8080".to_owned())
}
