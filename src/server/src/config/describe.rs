//! The settings as a diagnostics bundle shows them.

use mq_http::Redactor;
use serde_json::{Value, json};

use super::{Config, MetricsExposure};

pub fn describe(config: &Config, redactor: &mut Redactor) -> Value {
    let (files, store) = (&config.files, &config.broker.store);
    let mut file = |path: &Option<_>| redactor.hide("paths_of_secrets", path.is_some());
    let [admin_key, cert, key, client_ca, trust] =
        [&files.admin_key, &files.tls_cert, &files.tls_key, &files.tls_client_ca, &files.trust]
            .map(&mut file);
    json!({
        "listen": redactor.text(config.listen),
        "data_dir": redactor.text(store.directory.display()),
        "auth_mode": config.auth_mode.as_str(),
        "admin_key_file": admin_key,
        "tls_cert": cert,
        "tls_key": key,
        "tls_client_ca": client_ca,
        "trust_file": trust,
        "trusted_proxies": redactor.hide("addresses", !config.trusted_proxies.is_empty()),
        "admin_listen": config.admin_listen.map(|it| redactor.text(it)),
        "cors_allow": redactor.hide("addresses", !config.cors_origins.is_empty()),
        "mqtt_allow": redactor.hide("addresses", !config.broker.mqtt_hosts.is_empty()),
        "webhook_allow": redactor.hide("addresses", !config.broker.webhook_hosts.is_empty()),
        "indexes": store.indexes,
        "archive": store.archive.as_ref().map(|it| format!("{it:?}")),
        "allow_plain_http": config.allow_plain_http,
        "audit_traffic": config.audit_traffic,
        "audit_retention": config.broker.audit_retention,
        "metrics_exposure": if config.metrics_exposure == MetricsExposure::Http { "http" } else { "none" },
        "metrics_limit": config.metrics_limit,
        "otlp_endpoint": redactor.hide("addresses", config.otlp_endpoint.is_some()),
        "trace_sample_ratio": config.trace_sample_ratio,
        "min_free_bytes": store.min_free_bytes,
        "data_shards": store.data_shards,
        "memory_budget": config.memory_budget,
        "dedup_entries": config.broker.dedup_entries,
        "keep_command_log": store.keep_command_log,
        "log_level": config.log_level.to_string(),
        "amqp_listen": config.amqp_listen.map(|it| redactor.text(it)),
        "kafka_listen": config.kafka_listen.map(|it| redactor.text(it)),
        "kafka_partitions": config.kafka.partitions,
        "kafka_group_delay_ms": config.kafka.group_delay.as_millis() as u64,
        "kafka_auto_create": config.kafka.auto_creates,
    })
}
