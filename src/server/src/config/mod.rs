//! The settings of `mq serve`. A flag beats its `MQ_*` variable, which beats the TOML file.

mod archive;
mod args;
mod cluster;
mod describe;
mod file;

use std::{net::SocketAddr, path::PathBuf, sync::Arc};

use axum::http::HeaderName;
use ipnet::IpNet;
use mq_actors::{BrokerOptions, ScrubOptions, StoreOptions};
use mq_api::PRINCIPAL_HEADER;
use mq_gateway::{AuthMode, SecretFiles};
use mq_http::{DEFAULT_METRICS_LIMIT, DEFAULT_SITE};
use mq_model::{AuditLog, Name, limits, queue::Keep};
use tracing::level_filters::LevelFilter;

pub use self::args::{LogFormat, MetricsExposure, ServeArgs, parse_address, parse_size};
use crate::ServeError;

#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub amqp_listen: Option<SocketAddr>,
    pub kafka_listen: Option<SocketAddr>,
    pub kafka: mq_kafka::Settings,
    pub listen: SocketAddr,
    pub admin_listen: Option<SocketAddr>,
    pub node_id: String,
    pub site: String,
    pub auth_mode: AuthMode,
    pub files: SecretFiles,
    pub trusted_proxies: Vec<IpNet>,
    pub trusted_header: HeaderName,
    pub allow_plain_http: bool,
    pub cors_origins: Vec<String>,
    pub audit_traffic: bool,
    pub memory_budget: u64,
    pub metrics_exposure: MetricsExposure,
    pub metrics_limit: usize,
    pub otlp_endpoint: Option<reqwest::Url>,
    pub trace_sample_ratio: f64,
    pub log_format: LogFormat,
    pub log_level: LevelFilter,
    pub bindings: Vec<mq_http::replication::Configured>,
    pub broker: BrokerOptions,
    pub cluster: cluster::ClusterConfig,
}

impl ServeArgs {
    pub(crate) fn resolve(self) -> Result<Config, ServeError> {
        let file = match &self.config {
            Some(path) => file::read_file(path)
                .map_err(|problem| ServeError::Config { path: path.clone(), problem })?,
            None => Self::default(),
        };
        macro_rules! given {
            ($setting:ident) => {
                self.$setting.or(file.$setting)
            };
        }
        let auth_mode = given!(auth_mode).unwrap_or_default();
        let name_or = |name: Option<Name>, default: &str| {
            name.as_ref().map_or(default, Name::as_str).to_owned()
        };
        let audit_retention = AuditLog::ALL.map(|log| {
            let max_age_ms = if log == AuditLog::Changes {
                given!(audit_retention)
            } else {
                given!(audit_traffic_retention)
            };
            let default = log.default_retention();
            Keep {
                max_age_ms: max_age_ms.unwrap_or(default.max_age_ms),
                max_bytes: given!(audit_max_bytes).unwrap_or(default.max_bytes),
            }
        });
        let archive = archive::ArchiveArgs {
            place: given!(archive),
            endpoint: given!(archive_endpoint),
            region: given!(archive_region).map(|it| it.to_string()),
            credentials_file: given!(archive_credentials_file).map(expand_home),
            uses_role: given!(archive_instance_credentials).unwrap_or(false),
        };
        let config = Config {
            listen: given!(listen).unwrap_or(([127, 0, 0, 1], 9101).into()),
            admin_listen: given!(admin_listen),
            amqp_listen: given!(amqp_listen),
            kafka_listen: given!(kafka_listen),
            kafka: mq_kafka::Settings {
                advertise: given!(kafka_advertise),
                auto_creates: given!(kafka_auto_create)
                    .unwrap_or(auth_mode == AuthMode::InsecureLocal),
                partitions: given!(kafka_partitions).unwrap_or(1),
                group_delay: given!(kafka_group_delay).unwrap_or(std::time::Duration::from_secs(3)),
            },
            node_id: name_or(given!(node_id), "node-1"),
            site: name_or(given!(site), DEFAULT_SITE),
            auth_mode,
            files: SecretFiles {
                admin_key: given!(admin_key_file).map(expand_home),
                tls_cert: given!(tls_cert).map(expand_home),
                tls_key: given!(tls_key).map(expand_home),
                tls_client_ca: given!(tls_client_ca).map(expand_home),
                trust: given!(trust_file).map(expand_home),
                cluster_cert: given!(cluster_cert).map(expand_home),
                cluster_key: given!(cluster_key).map(expand_home),
                cluster_ca: given!(cluster_ca).map(expand_home),
            },
            trusted_proxies: given!(trusted_proxies).unwrap_or_default(),
            trusted_header: given!(trusted_header)
                .unwrap_or(HeaderName::from_static(PRINCIPAL_HEADER)),
            allow_plain_http: given!(allow_plain_http).unwrap_or(false),
            cors_origins: given!(cors_allow).unwrap_or_default(),
            audit_traffic: given!(audit_traffic).unwrap_or(true),
            memory_budget: given!(memory_budget).unwrap_or(256 * limits::MIB),
            metrics_exposure: given!(metrics_exposure).unwrap_or_default(),
            metrics_limit: given!(metrics_limit).unwrap_or(DEFAULT_METRICS_LIMIT),
            otlp_endpoint: given!(otlp_endpoint),
            trace_sample_ratio: given!(trace_sample_ratio).unwrap_or(1.0),
            log_format: given!(log_format).unwrap_or_default(),
            log_level: given!(log_level).unwrap_or(LevelFilter::INFO),
            bindings: file.bindings,
            cluster: cluster::ClusterConfig {
                listen: given!(cluster_listen),
                advertise: given!(cluster_advertise),
                peers: given!(peers).unwrap_or_default(),
                rack: given!(rack),
                catch_up_rate: given!(catch_up_rate),
                data_shards: given!(data_shards),
                heal_after: given!(heal_after),
            },
            broker: BrokerOptions {
                scrub: ScrubOptions {
                    interval: given!(scrub_interval)
                        .unwrap_or(std::time::Duration::from_secs(3600)),
                    bytes_per_second: given!(scrub_rate).unwrap_or(8 * limits::MIB),
                },
                connect: mq_http::replication::connect,
                speaks_kafka: given!(kafka_listen).is_some(),
                dedup_entries: given!(dedup_entries).unwrap_or(limits::DEFAULT_DEDUP_ENTRIES),
                audit_retention,
                push_body: mq_http::push_body,
                mqtt_hosts: given!(mqtt_allow).unwrap_or_default(),
                webhook_hosts: given!(webhook_allow).unwrap_or_default(),
                self_probe_interval: given!(self_probe_interval)
                    .unwrap_or(std::time::Duration::from_secs(30)),
                store: StoreOptions {
                    directory: given!(data_dir).map_or_else(|| "mq-data".into(), expand_home),
                    data_shards: given!(data_shards).unwrap_or(
                        given!(cluster_listen).map_or(2, |_| cluster::DEFAULT_DATA_SHARDS),
                    ),
                    min_free_bytes: given!(min_free_bytes),
                    archive: archive.resolve()?,
                    indexes: given!(indexes).unwrap_or(true),
                    keep_command_log: given!(keep_command_log).unwrap_or(false),
                },
            },
        };
        config.check().map(|()| config)
    }
}

impl Config {
    pub fn has_tls(&self) -> bool {
        self.files.tls_cert.is_some()
    }

    pub fn for_gateway(&self) -> mq_gateway::Settings {
        mq_gateway::Settings {
            auth_mode: self.auth_mode,
            trusted_proxies: self.trusted_proxies.clone(),
            trusted_header: self.trusted_header.to_string(),
            has_admin_port: self.admin_listen.is_some(),
            audit_traffic: self.audit_traffic,
            exports_spans: self.otlp_endpoint.is_some(),
        }
    }

    pub fn for_http(self: &Arc<Self>) -> mq_http::Settings {
        let config = Arc::clone(self);
        mq_http::Settings {
            node_id: self.node_id.clone(),
            site: self.site.clone(),
            auth_mode: self.auth_mode,
            has_tls: self.has_tls(),
            cors_origins: self.cors_origins.clone(),
            exposes_metrics: self.metrics_exposure == MetricsExposure::Http,
            metrics_limit: self.metrics_limit,
            describe: Box::new(move |redactor| describe::describe(&config, redactor)),
        }
    }

    /// A setting that would be ignored is refused too, since someone is relying on it.
    fn check(&self) -> Result<(), ServeError> {
        let public = [self.listen]
            .into_iter()
            .chain(self.admin_listen)
            .chain(self.kafka_listen)
            .chain(self.amqp_listen)
            .find(|it| !it.ip().to_canonical().is_loopback());
        let (mode, files, is_loopback) = (self.auth_mode, &self.files, public.is_none());
        let mtls_files = [files.tls_client_ca.is_some(), files.trust.is_some()];
        let flaw = match mode {
            AuthMode::InsecureLocal if !is_loopback => {
                return Err(ServeError::NotLoopback(public.unwrap_or(self.listen)));
            }
            _ if self.has_tls() != files.tls_key.is_some() => {
                "--tls-cert and --tls-key go together; give both"
            }
            AuthMode::InsecureLocal if files.admin_key.is_some() => {
                "--admin-key-file does nothing in auth mode insecure-local, which asks for no credentials; add --auth-mode api-key"
            }
            AuthMode::Mtls if !self.has_tls() || mtls_files.contains(&false) => {
                "auth mode mtls needs --tls-cert, --tls-key, --tls-client-ca and --trust-file"
            }
            _ if mode != AuthMode::Mtls && mtls_files.contains(&true) => {
                "--tls-client-ca and --trust-file need --auth-mode mtls"
            }
            _ if (mode == AuthMode::TrustedHeader) == self.trusted_proxies.is_empty() => {
                "--auth-mode trusted-header and --trusted-proxies go together; give both"
            }
            AuthMode::TrustedHeader if self.amqp_listen.is_some() => {
                "AMQP has no header to trust; use --amqp-listen with --auth-mode api-key or mtls"
            }
            AuthMode::TrustedHeader if self.kafka_listen.is_some() => {
                "Kafka's protocol has no header to trust; use --kafka-listen with --auth-mode api-key or mtls"
            }
            AuthMode::Mtls | AuthMode::TrustedHeader if !self.cors_origins.is_empty() => {
                "a browser would add this mode's credentials for any page; use --cors-allow with --auth-mode api-key"
            }
            _ if self.kafka.advertise.is_some() && self.kafka_listen.is_none() => {
                "--kafka-advertise needs --kafka-listen"
            }
            _ if !is_loopback && !self.has_tls() && !self.allow_plain_http => {
                "credentials would cross the network unencrypted; give --tls-cert and --tls-key, or accept that with --allow-plain-http"
            }
            _ if self.memory_budget < 32 * limits::MIB => "--memory-budget must be at least 32MiB",
            _ if self.broker.audit_retention[0].max_bytes < 64 * limits::KIB => {
                "--audit-max-bytes must be at least 64KiB"
            }
            _ => return self.cluster_flaw().map_or(Ok(()), |flaw| Err(ServeError::Settings(flaw))),
        };
        Err(ServeError::Settings(flaw))
    }
}

/// No shell has done this for a path in a file or after `=`.
fn expand_home(path: PathBuf) -> PathBuf {
    std::env::home_dir()
        .zip(path.strip_prefix("~").ok())
        .map(|(home, rest)| home.join(rest))
        .unwrap_or(path)
}
