//! Records that are published at set times.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};

use crate::FlowState;

words! {
    /// What a schedule does about times that it is more than a minute late for.
    Missed {
        /// It fires for the latest of them.
        #[default]
        Once = "once",
        CatchUp = "catch_up",
        Skip = "skip",
    }
}

requests! {
    /// It has exactly one of `cron` and `every_ms`.
    pub struct ScheduleSettings {
        pub stream: String,
        /// Five fields, as in `30 2 * * MON-FRI`, or six with the seconds first.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub cron: Option<String>,
        /// For `cron`, as in `Europe/Paris`. Default `UTC`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub timezone: Option<String>,
        /// At least 1 second. It counts from when it is set.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub every_ms: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub missed: Option<Missed>,
        /// A string or any other JSON value. Default `{}`.
        #[cfg_attr(feature = "openapi", schema(value_type = Value, required = false))]
        #[serde(skip_serializing_if = "Option::is_none")]
        pub payload: Option<serde_json::Value>,
        #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
        pub record_type: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub key: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub correlation_id: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub headers: Option<BTreeMap<String, String>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub priority: Option<u8>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub ttl_ms: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub reply_to: Option<String>,
        /// How long after its time each record is due for subscriptions.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub delay_ms: Option<u64>,
    }
}

setters!(ScheduleSettings { every_ms: u64, missed: Missed, payload: serde_json::Value, headers: BTreeMap<String, String>, priority: u8, ttl_ms: u64, delay_ms: u64; reply_to: String, cron: String, timezone: String, record_type: String, key: String, correlation_id: String });

impl ScheduleSettings {
    pub fn new(stream: impl Into<String>) -> Self {
        Self { stream: stream.into(), ..Self::default() }
    }
}

responses! {
    pub struct ScheduleInfo {
        pub name: String,
        /// For `If-Match`. It changes whenever this is defined anew.
        pub etag: String,
        pub stream: String,
        pub cron: Option<String>,
        pub timezone: Option<String>,
        pub every_ms: Option<u64>,
        pub missed: Missed,
        /// It and `headers` are left out for a caller who may only observe the stream.
        #[cfg_attr(feature = "openapi", schema(value_type = Value, required = false))]
        #[serde(skip_serializing_if = "Option::is_none")]
        pub payload: Option<serde_json::Value>,
        #[serde(rename = "type")]
        pub record_type: Option<String>,
        pub key: Option<String>,
        pub correlation_id: Option<String>,
        pub headers: BTreeMap<String, String>,
        pub priority: Option<u8>,
        pub ttl_ms: Option<u64>,
        pub reply_to: Option<String>,
        pub delay_ms: Option<u64>,
        pub state: FlowState,
        /// Why it is held.
        pub obstacle: Option<String>,
        /// The last time that has fired.
        pub last_time: Option<DateTime<Utc>>,
        /// The next five. The first is in the past while it is behind.
        pub next_times: Vec<DateTime<Utc>>,
    }

    pub struct ScheduleList {
        pub schedules: Vec<ScheduleInfo>,
        /// `null` on the last page.
        pub next_page: Option<String>,
    }
}
