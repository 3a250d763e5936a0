//! Wire taps, detours, smart proxies and replays.

use chrono::{DateTime, Utc};

use crate::{Filter, FlowState, Record, StartAt};

words! {
    /// What a detour does with a record that fails a step.
    OnFailure {
        /// Refuse the publish. A copy is quarantined instead.
        #[default]
        Reject = "reject",
        /// Store it where no consumer gets it until it is released.
        Quarantine = "quarantine",
        /// Let it through, with the failure in its history.
        Pass = "pass",
    }
}

requests! {
    /// A tap's whole definition. A change keeps its place, unless `stream` changes.
    pub struct TapSettings {
        pub stream: String,
        pub to_stream: String,
        #[serde(default, deserialize_with = "crate::shapes::object", skip_serializing_if = "Option::is_none")]
        pub filter: Option<Filter>,
        /// The share of records that it copies, from 0 to 1 (the default).
        #[serde(skip_serializing_if = "Option::is_none")]
        pub sample: Option<f64>,
        /// Default `true`. Without it a copy's payload is empty, and its header `mq-payload-bytes` has the size.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub include_payload: Option<bool>,
        /// Default `latest`. It matters only when the tap is created.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub start: Option<StartAt>,
        /// The tap is deleted this long from now.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub expires_in_ms: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub expires_at: Option<DateTime<Utc>>,
    }

    /// A detour's whole definition. A new one is off until the control bus enables it.
    pub struct DetourSettings {
        pub stream: String,
        /// Only these records take the detour.
        #[serde(default, deserialize_with = "crate::shapes::object", skip_serializing_if = "Option::is_none")]
        pub filter: Option<Filter>,
        /// 1 to 16, in order.
        pub steps: Vec<DetourStep>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub on_failure: Option<OnFailure>,
    }

    /// It has exactly one of its fields.
    pub struct DetourStep {
        #[serde(skip_serializing_if = "Option::is_none")]
        pub validate: Option<Validation>,
        /// `{}`. It logs each record's message id, type and size.
        #[serde(default, deserialize_with = "crate::shapes::even_null")]
        #[cfg_attr(feature = "openapi", schema(value_type = Value, required = false))]
        #[serde(skip_serializing_if = "Option::is_none")]
        pub log: Option<serde_json::Value>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub webhook: Option<Webhook>,
    }

    pub struct Validation {
        /// A JSON Schema for the payload. It can't refer to anything outside itself.
        #[cfg_attr(feature = "openapi", schema(value_type = Value))]
        pub schema: serde_json::Value,
    }

    pub struct Webhook {
        /// Its host must be in the broker's `--webhook-allow`.
        pub url: String,
        /// Default 2 s, at most 30 s.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub timeout_ms: Option<u64>,
    }

    /// A proxy's whole definition.
    pub struct ProxySettings {
        pub request_stream: String,
        pub service_stream: String,
        /// Where the service is told to reply. It is created if need be. Default: the proxy's name and `.replies`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub reply_stream: Option<String>,
        /// Default 30 s.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub timeout_ms: Option<u64>,
        /// Default `latest`. It matters only when the proxy is created.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub start: Option<StartAt>,
    }

    /// By default, all that the stream holds now. An end is the first offset or time that is left out.
    pub struct ReplayRequest {
        pub stream: String,
        pub to_stream: String,
        #[serde(default, deserialize_with = "crate::shapes::object", skip_serializing_if = "Option::is_none")]
        pub filter: Option<Filter>,
        /// Default: all partitions.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub partition: Option<u32>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub start_offset: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub end_offset: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub start_time: Option<DateTime<Utc>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub end_time: Option<DateTime<Utc>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub records_per_second: Option<u32>,
        /// Default: a random one. Repeating a request with the same id starts nothing twice.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub id: Option<String>,
    }
}

setters!(TapSettings { filter: Filter, sample: f64, include_payload: bool, start: StartAt, expires_in_ms: u64, expires_at: DateTime<Utc> });
setters!(DetourSettings { filter: Filter, on_failure: OnFailure });
setters!(Webhook { timeout_ms: u64 });
setters!(ProxySettings { timeout_ms: u64, start: StartAt; reply_stream: String });
setters!(ReplayRequest { filter: Filter, partition: u32, start_offset: u64, end_offset: u64, start_time: DateTime<Utc>, end_time: DateTime<Utc>, records_per_second: u32; id: String });

macro_rules! from_two_streams {
    ($($type:ty { $from:ident, $to:ident }),+) => {$(
        impl $type {
            pub fn new($from: impl Into<String>, $to: impl Into<String>) -> Self {
                Self { $from: $from.into(), $to: $to.into(), ..Self::default() }
            }
        }
    )+};
}

from_two_streams!(
    TapSettings { stream, to_stream },
    ReplayRequest { stream, to_stream },
    ProxySettings { request_stream, service_stream }
);

impl DetourSettings {
    pub fn new(stream: impl Into<String>, steps: Vec<DetourStep>) -> Self {
        Self { stream: stream.into(), steps, ..Self::default() }
    }
}

impl DetourStep {
    pub fn validate(schema: serde_json::Value) -> Self {
        Self { validate: Some(Validation { schema }), ..Self::default() }
    }

    pub fn log() -> Self {
        Self { log: Some(serde_json::json!({})), ..Self::default() }
    }

    pub fn webhook(webhook: Webhook) -> Self {
        Self { webhook: Some(webhook), ..Self::default() }
    }
}

impl Webhook {
    pub fn new(url: impl Into<String>) -> Self {
        Self { url: url.into(), timeout_ms: None }
    }
}

responses! {
    pub struct TapInfo {
        pub name: String,
        /// For `If-Match`. It changes whenever this is defined anew.
        pub etag: String,
        pub stream: String,
        pub to_stream: String,
        #[serde(default, deserialize_with = "Filter::from_newer")]
        pub filter: Filter,
        pub sample: f64,
        pub include_payload: bool,
        pub expires_at: Option<DateTime<Utc>>,
        pub state: FlowState,
        /// Why it is held.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub obstacle: Option<String>,
        /// Records that it has not looked at yet.
        pub lag: u64,
        pub copied_records: u64,
        /// Records that were removed before it got to them.
        pub missed: u64,
    }

    /// Its counts are since the broker started.
    pub struct DetourInfo {
        pub name: String,
        /// For `If-Match`. It changes whenever this is defined anew.
        pub etag: String,
        pub stream: String,
        #[serde(default, deserialize_with = "Filter::from_newer")]
        pub filter: Filter,
        /// As `DetourStep`s.
        #[cfg_attr(feature = "openapi", schema(value_type = Vec<Value>))]
        pub steps: Vec<serde_json::Value>,
        pub on_failure: OnFailure,
        pub enabled: bool,
        pub passed: u64,
        pub rewritten: u64,
        /// Those that failed and were let through.
        pub failed: u64,
        pub rejected: u64,
        pub quarantined: u64,
    }

    pub struct ProxyInfo {
        pub name: String,
        /// For `If-Match`. It changes whenever this is defined anew.
        pub etag: String,
        pub request_stream: String,
        pub service_stream: String,
        pub reply_stream: String,
        pub timeout_ms: u64,
        pub state: FlowState,
        /// Why it is held.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub obstacle: Option<String>,
        /// Requests and replies that it has not looked at yet.
        pub lag: u64,
        /// Requests that wait for their replies.
        pub pending: u64,
        pub forwarded: u64,
        /// Requests that were not forwarded, because their sender may not publish to their `reply_to`.
        pub refused: u64,
        pub replied: u64,
        pub timed_out: u64,
        /// Replies that came after the timeout, or after another reply.
        pub late_replies: u64,
        /// Replies whose correlation id is not this proxy's.
        pub unknown_replies: u64,
        /// Replies whose `reply_to` was missing, or stayed full or paused for the timeout.
        pub undeliverable_replies: u64,
        /// From the storing of a request to the storing of its reply.
        pub mean_latency_ms: Option<f64>,
        pub max_latency_ms: u64,
    }

    pub struct ProxyReply {
        /// With the request's own correlation id.
        pub reply: Record,
        pub latency_ms: f64,
    }

    pub struct ReplayInfo {
        pub id: String,
        pub stream: String,
        pub to_stream: String,
        #[serde(default, deserialize_with = "Filter::from_newer")]
        pub filter: Filter,
        pub records_per_second: Option<u32>,
        pub created_at: DateTime<Utc>,
        pub state: FlowState,
        /// Why it is held.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub obstacle: Option<String>,
        /// The size of its range, before the filter.
        pub total_records: u64,
        pub remaining_records: u64,
        pub copied_records: u64,
        /// Records that were removed before it got to them.
        pub lost: u64,
    }

    pub struct TapList {
        pub taps: Vec<TapInfo>,
        /// `null` on the last page.
        pub next_page: Option<String>,
    }

    pub struct DetourList {
        pub detours: Vec<DetourInfo>,
        /// `null` on the last page.
        pub next_page: Option<String>,
    }

    pub struct ProxyList {
        pub proxies: Vec<ProxyInfo>,
        /// `null` on the last page.
        pub next_page: Option<String>,
    }

    pub struct ReplayList {
        pub replays: Vec<ReplayInfo>,
        /// `null` on the last page.
        pub next_page: Option<String>,
    }
}
