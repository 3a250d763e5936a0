//! Resources as code: one form for those in a file and those on a broker, so that they can be compared.

mod file;
mod live;
mod plan;
mod rabbitmq;
mod units;

use std::{collections::BTreeMap, fmt};

use serde::Serialize;
use serde_json::Value;

pub use self::{
    file::File,
    live::Live,
    plan::{Plan, Pruning},
    rabbitmq::Import,
};

pub const DEFAULT_TENANT: &str = "default";

/// In the order in which they have to be created.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Tenant,
    Principal,
    Queue,
    Stream,
    Group,
    Subscription,
    Exchange,
    Binding,
    Router,
    Tap,
    Detour,
    Proxy,
    Probe,
    Schedule,
    Bridge,
}

impl Kind {
    const ALL: [Self; 15] = [
        Self::Tenant,
        Self::Principal,
        Self::Queue,
        Self::Stream,
        Self::Group,
        Self::Subscription,
        Self::Exchange,
        Self::Binding,
        Self::Router,
        Self::Tap,
        Self::Detour,
        Self::Proxy,
        Self::Probe,
        Self::Schedule,
        Self::Bridge,
    ];

    fn as_str(self) -> &'static str {
        [
            "tenant",
            "principal",
            "queue",
            "stream",
            "group",
            "subscription",
            "exchange",
            "binding",
            "router",
            "tap",
            "detour",
            "proxy",
            "probe",
            "schedule",
            "bridge",
        ][self as usize]
    }

    fn is_in_stream(self) -> bool {
        matches!(self, Self::Group | Self::Subscription)
    }

    /// The fields of its description that are settings.
    fn settings(self) -> &'static [&'static str] {
        match self {
            Self::Tenant => &["quotas"],
            Self::Principal => &["operator", "grants", "quotas"],
            Self::Stream => &[
                "partitions",
                "retention",
                "when_full",
                "cleanup",
                "dedup_window_ms",
                "max_record_bytes",
                "segment_bytes",
                "durability_mode",
                "replicas",
                "protected",
                "tombstone_grace_ms",
                "tiering",
            ],
            Self::Queue => &["durable", "auto_delete", "adopted", "arguments"],
            Self::Exchange => &["type", "durable", "auto_delete", "internal", "arguments"],
            Self::Binding => &["queue", "exchange", "routing_key", "arguments"],
            Self::Group => &["lease_ms"],
            Self::Subscription => &[
                "start",
                "filter",
                "lease_ms",
                "max_deliveries",
                "backoff_ms",
                "max_processing_ms",
                "max_in_flight",
                "prefetch",
                "ordered_by_key",
                "fair_by_key",
                "max_in_flight_per_key",
                "push",
                "include_test",
                "holds_records",
                "dead_letter_expired",
                "dead_letter_retention",
                "journal_retention",
            ],
            Self::Router => &["source", "rules", "unmatched"],
            Self::Tap => &["stream", "to_stream", "filter", "sample", "include_payload"],
            Self::Detour => &["stream", "filter", "steps", "on_failure"],
            Self::Proxy => &["request_stream", "service_stream", "reply_stream", "timeout_ms"],
            Self::Schedule => &[
                "stream",
                "cron",
                "timezone",
                "every_ms",
                "missed",
                "payload",
                "type",
                "key",
                "correlation_id",
                "headers",
                "priority",
                "ttl_ms",
            ],
            Self::Bridge => &[
                "url",
                "topics",
                "to_stream",
                "from_stream",
                "version",
                "client_id",
                "username",
                "ca_cert",
                "client_cert",
            ],
            Self::Probe => &[
                "stream",
                "expect_stream",
                "deadline_ms",
                "interval_ms",
                "payload",
                "expect_payload",
                "type",
                "key",
                "headers",
                "webhook",
            ],
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Id {
    pub kind: Kind,
    pub tenant: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stream: Option<String>,
    pub name: String,
}

impl Id {
    fn of(kind: Kind, tenant: &str, name: &str) -> Self {
        Self { kind, tenant: tenant.to_owned(), stream: None, name: name.to_owned() }
    }

    /// A binding has no name, so all that it consists of stands for one.
    fn of_binding(tenant: &str, settings: &Value) -> Self {
        let (kind, text) =
            (if settings["queue"].is_string() { "queue" } else { "exchange" }, |field: &str| {
                settings[field].to_string()
            });
        let arguments =
            Some(text("arguments")).filter(|it| it != "{}").map(|it| format!(" with {it}"));
        let name = format!(
            "from {} to {kind} {} by {}{}",
            text("source"),
            text(kind),
            text("routing_key"),
            arguments.unwrap_or_default()
        );
        Self::of(Kind::Binding, tenant, &name)
    }

    /// The stream of a queue, and its subscription.
    fn parts_of_queue(&self) -> [Self; 2] {
        let stream = mq_http::definitions::stream_of_queue(&self.name);
        let subscription = Self {
            stream: Some(stream.clone()),
            ..Self::of(Kind::Subscription, &self.tenant, "amqp")
        };
        [Self::of(Kind::Stream, &self.tenant, &stream), subscription]
    }

    /// The stream that it is part of, or that it reads.
    pub fn source(&self, settings: &Value) -> Option<Self> {
        if matches!(self.kind, Kind::Queue | Kind::Binding) {
            return None;
        }
        self.stream
            .as_deref()
            .or(["source", "stream", "request_stream", "from_stream", "to_stream"]
                .into_iter()
                .find_map(|field| settings[field].as_str()))
            .map(|stream| Self::of(Kind::Stream, &self.tenant, stream))
    }
}

impl fmt::Display for Id {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stream = self.stream.as_ref().map(|stream| format!("{stream}/")).unwrap_or_default();
        write!(formatter, "{} {stream}{}", self.kind.as_str(), self.name)?;
        if self.kind != Kind::Tenant && self.tenant != DEFAULT_TENANT {
            write!(formatter, " in {}", self.tenant)?;
        }
        Ok(())
    }
}

/// Each is an object: a file's settings, or a broker's description.
pub type Resources = BTreeMap<Id, Value>;
