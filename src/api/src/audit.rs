//! The audit log, and the diagnostics bundle.

use chrono::{DateTime, Utc};

words! {
    /// Each is a hash chain with its own retention.
    AuditLog {
        /// Administrative changes, one event each.
        Changes = "changes",
        /// Denials, quota rejections and failed changes, counted by the second.
        Refusals = "refusals",
        /// Publishes, reads and queue operations, counted by the second.
        Traffic = "traffic",
        #[default]
        Unknown = "unknown",
    } else Unknown
}

queries! {
    pub struct AuditQuery {
        /// Default: the oldest event that is kept. With `newest_first`, the page has the events before it.
        pub start_offset: Option<u64>,
        /// Not for an export.
        pub newest_first: Option<bool>,
        /// This and the next three keep the events that have the text in that field, in any letter case.
        pub principal: Option<String>,
        pub action: Option<String>,
        pub target: Option<String>,
        pub outcome: Option<String>,
        /// For a page, default 100 and at most 10,000. An export has all events by default.
        pub max_records: Option<u32>,
        /// Only this tenant's events. A tenant's administrator sees no others.
        pub tenant: Option<String>,
        pub log: Option<AuditLog>,
    }

    pub struct DiagnosticsQuery {
        /// A name for the bundle, such as a ticket's.
        pub bundle_id: Option<String>,
        /// Replace every name that users gave.
        pub anonymize: Option<bool>,
    }
}

setters!(AuditQuery { start_offset: u64, max_records: u32, log: AuditLog, newest_first: bool; tenant: String, principal: String, action: String, target: String, outcome: String });
setters!(DiagnosticsQuery { anonymize: bool; bundle_id: String });

responses! {
    pub struct AuditEvent {
        /// Its place among the events of all logs.
        pub offset: u64,
        pub log: AuditLog,
        /// Its place in its own log.
        pub sequence: u64,
        pub at: DateTime<Utc>,
        /// `null`, like `tenant`, if the caller is not known.
        pub principal: Option<String>,
        pub tenant: Option<String>,
        /// Such as `stream.create` or `records.publish`.
        pub action: String,
        pub route: String,
        /// Such as `stream:orders` or `subscription:orders/mail`.
        pub target: String,
        /// `ok`, `denied`, `quota_exceeded` or `failed`.
        pub outcome: String,
        /// The code of the error, or the name of the quota.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub code: Option<String>,
        /// Where a change or a refused request came from.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub address: Option<String>,
        /// What the caller gave as `X-Reason`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub reason: Option<String>,
        /// The settings that a change gave, apart from filters.
        #[cfg_attr(feature = "openapi", schema(value_type = Object, required = false))]
        #[serde(skip_serializing_if = "Option::is_none")]
        pub detail: Option<serde_json::Value>,
        /// How many requests the event stands for.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub requests: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub records: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub bytes: Option<u64>,
        pub previous_hash: String,
        /// SHA-256 of the event's JSON as it is served, up to the comma before this field.
        pub hash: String,
    }

    pub struct AuditPage {
        pub events: Vec<AuditEvent>,
        /// The next page's `start_offset`. With a filter, a page may be short or empty and not be the last.
        pub next_offset: u64,
        /// The offset that the next event will get.
        pub end_offset: u64,
        /// Whether there are no more events for now.
        pub end_of_log: bool,
        /// For an administrator of the broker: where each chain starts and ends.
        pub chains: Vec<AuditChain>,
    }

    pub struct AuditChain {
        pub log: AuditLog,
        pub first_sequence: u64,
        pub next_sequence: u64,
        pub last_hash: String,
    }
}
