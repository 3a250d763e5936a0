//! Searching for messages, and their histories.

use chrono::{DateTime, Utc};

use crate::Record;

queries! {
    /// It finds the records that meet every condition given.
    pub struct MessageQuery {
        pub message_id: Option<String>,
        pub correlation_id: Option<String>,
        /// A type, or a pattern with `*` and `>`, which no index helps with.
        #[serde(rename = "type")]
        pub record_type: Option<String>,
        pub key: Option<String>,
        /// Default: every stream that the caller may read.
        pub stream: Option<String>,
        pub from: Option<DateTime<Utc>>,
        /// The first time that is left out.
        pub to: Option<DateTime<Utc>>,
        /// Show test messages too.
        pub include_test: Option<bool>,
        /// The `next_page` of the page before.
        pub page: Option<String>,
        /// Default 100, at most 10,000. A page also ends at 8 MiB.
        pub max_records: Option<u32>,
    }

    pub struct HistoryQuery {
        /// Only what happened in this stream.
        pub stream: Option<String>,
    }
}

setters!(MessageQuery { from: DateTime<Utc>, to: DateTime<Utc>, include_test: bool, max_records: u32; message_id: String, correlation_id: String, record_type: String, key: String, stream: String, page: String });
setters!(HistoryQuery { ; stream: String });

requests! {
    /// A step of an application's own. It is kept for 7 days.
    pub struct NewStep {
        /// A name that is not one of the broker's own steps, such as `charged`.
        pub step: String,
        /// Where the application had the message. Default: the last stream that it reached.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub stream: Option<String>,
        /// At most 1 KiB.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub reason: Option<String>,
    }
}

setters!(NewStep { ; stream: String, reason: String });

impl NewStep {
    pub fn new(step: impl Into<String>) -> Self {
        Self { step: step.into(), ..Self::default() }
    }
}

responses! {
    pub struct MessageList {
        /// In the order in which they were stored, each with its `stream`.
        pub records: Vec<Record>,
        /// `null` on the last page.
        pub next_page: Option<String>,
    }

    pub struct History {
        pub message_id: String,
        pub steps: Vec<HistoryStep>,
        pub waiting: Vec<Waiting>,
        pub groups: Vec<GroupProgress>,
    }

    pub struct HistoryStep {
        /// A `Step`, or an application's own.
        pub step: String,
        pub at: DateTime<Utc>,
        /// Such as `router:by-region` or `subscription:orders/mail`.
        pub component: String,
        /// Where the record was after the step.
        pub stream: String,
        pub partition: u32,
        pub offset: u64,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub principal: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub consumer_id: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub attempt: Option<u32>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub reason: Option<String>,
    }

    /// Someone who has not got a record yet, or has not finished with it.
    pub struct Waiting {
        pub component: String,
        pub stream: String,
        pub partition: u32,
        pub offset: u64,
        /// `delayed`, `paused`, `throttled`, `filtered_out`, `behind_key`, `no_consumer`, `backlog`,
        /// `in_flight`, `retrying`, `held`, `quarantined` or `awaiting_reply`.
        pub reason: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub until: Option<DateTime<Utc>>,
    }

    pub struct GroupProgress {
        pub group: String,
        pub stream: String,
        pub partition: u32,
        pub offset: u64,
        /// Whether the group's cursor is past the record.
        pub passed: bool,
    }
}
