//! Test messages, once or on a schedule.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};

use crate::{FlowState, Webhook};

words! {
    TestStatus {
        Ok = "ok",
        /// It came after its deadline, and within twice that.
        Late = "late",
        Missing = "missing",
        /// It came with another payload.
        Corrupt = "corrupt",
        #[default]
        Unknown = "unknown",
    } else Unknown
}

requests! {
    /// A test message, or a probe's whole definition.
    pub struct ProbeSettings {
        pub stream: String,
        /// Where it should arrive. Default: `stream`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub expect_stream: Option<String>,
        /// Default 5 s, at most 2 minutes.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub deadline_ms: Option<u64>,
        /// Only for a probe. Default 1 minute, at least 100 ms.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub interval_ms: Option<u64>,
        /// What to send, so that it passes the schemas on its way. Default: a small object.
        #[cfg_attr(feature = "openapi", schema(value_type = Value, required = false))]
        #[serde(skip_serializing_if = "Option::is_none")]
        pub payload: Option<serde_json::Value>,
        /// What should arrive. Default: `payload`, unless a service has answered.
        #[cfg_attr(feature = "openapi", schema(value_type = Value, required = false))]
        #[serde(skip_serializing_if = "Option::is_none")]
        pub expect_payload: Option<serde_json::Value>,
        #[serde(rename = "type")]
        #[serde(skip_serializing_if = "Option::is_none")]
        pub record_type: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub key: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub headers: Option<BTreeMap<String, String>>,
        /// It is told of a failure, and of a probe's recovery.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub webhook: Option<Webhook>,
    }
}

setters!(ProbeSettings { deadline_ms: u64, interval_ms: u64, payload: serde_json::Value, expect_payload: serde_json::Value, headers: BTreeMap<String, String>, webhook: Webhook; expect_stream: String, record_type: String, key: String });

impl ProbeSettings {
    pub fn new(stream: impl Into<String>) -> Self {
        Self { stream: stream.into(), ..Self::default() }
    }
}

responses! {
    pub struct TestResult {
        pub status: TestStatus,
        pub at: DateTime<Utc>,
        /// Its history can be traced like any other's.
        pub message_id: String,
        /// `null` if it is missing.
        pub latency_ms: Option<f64>,
        /// For a failure: how far it got, and who has not got it.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub last_step: Option<String>,
    }

    pub struct ProbeInfo {
        pub name: String,
        /// For `If-Match`. It changes whenever this is defined anew.
        pub etag: String,
        pub stream: String,
        pub expect_stream: String,
        pub deadline_ms: u64,
        pub interval_ms: u64,
        #[cfg_attr(feature = "openapi", schema(value_type = Value, required = false))]
        #[serde(skip_serializing_if = "Option::is_none")]
        pub payload: Option<serde_json::Value>,
        #[cfg_attr(feature = "openapi", schema(value_type = Value, required = false))]
        #[serde(skip_serializing_if = "Option::is_none")]
        pub expect_payload: Option<serde_json::Value>,
        #[serde(rename = "type")]
        #[serde(skip_serializing_if = "Option::is_none")]
        pub record_type: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub key: Option<String>,
        pub headers: BTreeMap<String, String>,
        /// As a `Webhook`.
        #[cfg_attr(feature = "openapi", schema(value_type = Value, required = false))]
        #[serde(skip_serializing_if = "Option::is_none")]
        pub webhook: Option<serde_json::Value>,
        pub state: FlowState,
        /// That of its last run, or `unknown` before the first.
        pub status: TestStatus,
        /// Up to its last 100 runs, oldest first. A restart keeps only the one with which its status changed.
        pub results: Vec<TestResult>,
    }

    pub struct ProbeList {
        pub probes: Vec<ProbeInfo>,
        /// `null` on the last page.
        pub next_page: Option<String>,
    }
}
