//! Logs and traces. Neither ever holds anything of a record but its place.

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use mq_gateway::spans::SPANS;
use mq_http::RecentErrors;
use opentelemetry::{KeyValue, trace::TracerProvider};
use opentelemetry_otlp::{SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::{
    Resource,
    resource::{EnvResourceDetector, ResourceDetector},
    trace::{Sampler, SdkTracerProvider},
};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use crate::config::{Config, LogFormat};

const EXPORT_DEADLINE: Duration = Duration::from_secs(5);
const LAST_EXPORT_DEADLINE: Duration = Duration::from_millis(700);

/// Sends the last spans when it is dropped.
pub struct Telemetry(Option<SdkTracerProvider>);

impl Drop for Telemetry {
    fn drop(&mut self) {
        self.0.take().map(|provider| provider.shutdown_with_timeout(LAST_EXPORT_DEADLINE));
    }
}

/// It must be called outside the async runtime.
pub fn start(config: &Config) -> io::Result<Telemetry> {
    let logs = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    let logs = match config.log_format {
        LogFormat::Text => logs.with_ansi(io::stderr().is_terminal()).boxed(),
        LogFormat::Json => logs.json().flatten_event(true).boxed(),
    };
    let provider = config
        .otlp_endpoint
        .as_ref()
        .map(|endpoint| provider(config, endpoint.clone()))
        .transpose()?;
    let spans = provider.as_ref().map(|provider| {
        let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("mq"));
        let layer = layer
            .with_location(false)
            .with_threads(false)
            .with_target(false)
            .with_tracked_inactivity(false);
        layer.with_filter(Targets::new().with_target(SPANS, LevelFilter::INFO))
    });
    tracing_subscriber::registry()
        .with(logs.with_filter(up_to(config.log_level)))
        .with(RecentErrors.with_filter(up_to(LevelFilter::WARN)))
        .with(spans)
        .init();
    if config.log_format == LogFormat::Json {
        // The usual report of a panic is plain text, which would break the lines of JSON.
        std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
    }
    Ok(Telemetry(provider))
}

/// openraft warns of each message that a node misses. The broker says once that the node is down.
fn up_to(level: LevelFilter) -> Targets {
    let raft = match level {
        LevelFilter::TRACE => LevelFilter::DEBUG,
        LevelFilter::DEBUG => LevelFilter::INFO,
        _ => LevelFilter::OFF,
    };
    Targets::new()
        .with_default(level)
        .with_target(SPANS, LevelFilter::OFF)
        .with_target("openraft", raft)
}

/// Spans go through a bounded queue to a thread of their own, and are dropped when that is full.
fn provider(config: &Config, mut endpoint: reqwest::Url) -> io::Result<SdkTracerProvider> {
    if endpoint.path() == "/" {
        endpoint.set_path("/v1/traces");
    }
    let client = reqwest::blocking::Client::builder().no_proxy().timeout(EXPORT_DEADLINE);
    // Loading the system's authorities fails where there are none, as in a bare container.
    let client = if endpoint.scheme() == "http" { client.tls_certs_only([]) } else { client };
    let exporter = SpanExporter::builder()
        .with_http()
        .with_endpoint(endpoint)
        .with_http_client(client.build().map_err(io::Error::other)?);
    let node = [
        KeyValue::new("service.instance.id", config.node_id.clone()),
        KeyValue::new("service.version", env!("CARGO_PKG_VERSION")),
    ];
    Ok(SdkTracerProvider::builder()
        .with_batch_exporter(exporter.build().map_err(io::Error::other)?)
        .with_sampler(Sampler::ParentBased(Box::new(Sampler::TraceIdRatioBased(
            config.trace_sample_ratio,
        ))))
        .with_resource(
            Resource::builder().with_service_name(service_name()).with_attributes(node).build(),
        )
        .build())
}

/// The SDK reads these two variables as well, but has no way to be given only a default.
fn service_name() -> String {
    let attribute = || EnvResourceDetector::new().detect().get(&"service.name".into());
    std::env::var("OTEL_SERVICE_NAME")
        .ok()
        .filter(|name| !name.is_empty())
        .or_else(|| attribute().map(|name| name.to_string()))
        .unwrap_or_else(|| "mq".to_owned())
}
