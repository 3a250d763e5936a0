//! The settings of `mq serve`. A flag beats its `MQ_*` variable, which beats the TOML file.

use std::{
    net::{SocketAddr, ToSocketAddrs},
    path::{Path, PathBuf},
};

use clap::{CommandFactory, Parser, ValueEnum};
use mq_actors::{BrokerOptions, StoreOptions};
use mq_model::{Name, limits};
use tracing::level_filters::LevelFilter;

use crate::{ServeError, json::nearest};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum AuthMode {
    /// No credentials; only programs on this machine can connect
    #[default]
    InsecureLocal,
}

impl AuthMode {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::InsecureLocal => "insecure-local",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum MetricsExposure {
    #[default]
    None,
    Http,
}

/// Each of these but `config` is also a key of the TOML file, as in `data_dir = "/var/lib/mq"`.
#[derive(Clone, Debug, Default, Parser)]
pub struct ServeArgs {
    /// A TOML file of these settings, with keys such as data_dir
    #[arg(long, env = "MQ_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where to keep the data [default: mq-data]
    #[arg(long, env = "MQ_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// The address of the HTTP API [default: 127.0.0.1:9101]
    #[arg(long, env = "MQ_LISTEN", value_name = "ADDR", value_parser = parse_address)]
    listen: Option<SocketAddr>,
    /// This node's name [default: node-1]
    #[arg(long, env = "MQ_NODE_ID", value_name = "ID", value_parser = |text: &str| Name::new("node", text))]
    node_id: Option<Name>,
    /// The name of the site that this node is in [default: local]
    #[arg(long, env = "MQ_SITE", value_name = "NAME", value_parser = |text: &str| Name::new("site", text))]
    site: Option<Name>,
    /// How callers prove who they are [default: insecure-local]
    #[arg(long, env = "MQ_AUTH_MODE", value_name = "MODE", ignore_case = true)]
    auth_mode: Option<AuthMode>,
    /// Whether to serve /metrics [default: none]
    #[arg(long, env = "MQ_METRICS_EXPOSURE", value_name = "HOW", ignore_case = true)]
    metrics_exposure: Option<MetricsExposure>,
    /// Refuse publishes below this much free disk [default: 256MiB, or 1/16 of a small volume]
    #[arg(long, env = "MQ_MIN_FREE_BYTES", value_name = "SIZE", value_parser = parse_size)]
    min_free_bytes: Option<u64>,
    /// How many shards hold the partitions; it can only grow [default: 2]
    #[arg(long, env = "MQ_DATA_SHARDS", value_name = "N", value_parser = clap::value_parser!(u32).range(1..=64))]
    data_shards: Option<u32>,
    /// How many message ids and producer sequences each shard remembers [default: 250000]
    #[arg(long, env = "MQ_DEDUP_ENTRIES", value_name = "N", value_parser = clap::value_parser!(u64).range(1..=1_000_000_000))]
    dedup_entries: Option<u64>,
    /// Never trim the command logs, so that they grow without limit; for debugging
    #[arg(long, env = "MQ_KEEP_COMMAND_LOG", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    keep_command_log: Option<bool>,
    /// off, error, warn, info, debug or trace [default: info]
    #[arg(long, env = "MQ_LOG_LEVEL", value_name = "LEVEL")]
    log_level: Option<LevelFilter>,
}

#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub listen: SocketAddr,
    pub node_id: String,
    pub site: String,
    pub auth_mode: AuthMode,
    pub metrics_exposure: MetricsExposure,
    pub log_level: LevelFilter,
    pub broker: BrokerOptions,
}

impl ServeArgs {
    pub(crate) fn resolve(self) -> Result<Config, ServeError> {
        let file = match &self.config {
            Some(path) => read_file(path)
                .map_err(|problem| ServeError::Config { path: path.clone(), problem })?,
            None => Self::default(),
        };
        let name_or = |name: Option<Name>, default: &str| {
            name.as_ref().map_or(default, Name::as_str).to_owned()
        };
        let config = Config {
            listen: self.listen.or(file.listen).unwrap_or(([127, 0, 0, 1], 9101).into()),
            node_id: name_or(self.node_id.or(file.node_id), "node-1"),
            site: name_or(self.site.or(file.site), "local"),
            auth_mode: self.auth_mode.or(file.auth_mode).unwrap_or_default(),
            metrics_exposure: self.metrics_exposure.or(file.metrics_exposure).unwrap_or_default(),
            log_level: self.log_level.or(file.log_level).unwrap_or(LevelFilter::INFO),
            broker: BrokerOptions {
                dedup_entries: self
                    .dedup_entries
                    .or(file.dedup_entries)
                    .unwrap_or(limits::DEFAULT_DEDUP_ENTRIES),
                store: StoreOptions {
                    directory: self
                        .data_dir
                        .or(file.data_dir)
                        .map_or_else(|| "mq-data".into(), expand_home),
                    data_shards: self.data_shards.or(file.data_shards).unwrap_or(2),
                    min_free_bytes: self.min_free_bytes.or(file.min_free_bytes),
                    keep_command_log: self
                        .keep_command_log
                        .or(file.keep_command_log)
                        .unwrap_or(false),
                },
            },
        };
        if config.auth_mode == AuthMode::InsecureLocal
            && !config.listen.ip().to_canonical().is_loopback()
        {
            return Err(ServeError::NotLoopback(config.listen));
        }
        Ok(config)
    }
}

/// Reads the file's keys as if they were flags, so that both are checked by the same rules.
fn read_file(path: &Path) -> Result<ServeArgs, String> {
    let bytes = std::fs::read(path).map_err(|error| error.to_string())?;
    let text = String::from_utf8(bytes)
        .ok()
        .filter(|text| !text.contains('\0'))
        .ok_or("it is not UTF-8 text; save it as UTF-8")?;
    let table: toml::Table =
        text.trim_start_matches('\u{feff}').parse().map_err(|error| describe(&error, &text))?;
    let command = ServeArgs::command();
    let known: Vec<_> = command
        .get_arguments()
        .map(|it| it.get_id().as_str())
        .filter(|id| *id != "config")
        .collect();
    let mut flags = vec!["mq".to_owned()];
    for (key, value) in table {
        let id = key.to_ascii_lowercase().replace('-', "_");
        if !known.contains(&id.as_str()) {
            return Err(format!(
                "unknown setting {key:?}; the nearest known one is {:?}",
                nearest(&key, &known)
            ));
        }
        let value = match value {
            toml::Value::String(text) => text,
            toml::Value::Integer(number) => number.to_string(),
            toml::Value::Boolean(flag) => flag.to_string(),
            other => {
                return Err(format!(
                    "{key} must be a string, a whole number or a boolean, not a {}",
                    other.type_str()
                ));
            }
        };
        flags.push(format!("--{}={value}", id.replace('_', "-")));
        ServeArgs::try_parse_from(&flags).map_err(|error| {
            let text = error.to_string();
            let cause = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
            format!("{key}: {}", cause.split_whitespace().collect::<Vec<_>>().join(" "))
        })?;
    }
    ServeArgs::try_parse_from(flags).map_err(|error| error.to_string())
}

fn describe(error: &toml::de::Error, text: &str) -> String {
    let before = error.span().map_or(0, |span| span.start);
    format!(
        "line {}: {}",
        text.bytes().take(before).filter(|byte| *byte == b'\n').count() + 1,
        error.message()
    )
}

fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let found =
        text.trim().to_socket_addrs().ok().and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
    found.ok_or_else(|| "give an address and a port, as in 127.0.0.1:9101".to_owned())
}

/// Parses a size as people write it: `4096`, `64KiB`, `1.5 GB`.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let size = text.trim().parse::<bytesize::ByteSize>();
    size.map(|size| size.0).map_err(|_| "give a size, as in 4096, 64KiB or 10GiB".to_owned())
}

/// No shell has done this for a path in a file or after `=`.
fn expand_home(path: PathBuf) -> PathBuf {
    std::env::home_dir()
        .zip(path.strip_prefix("~").ok())
        .map(|(home, rest)| home.join(rest))
        .unwrap_or(path)
}
