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
        pub partition: Option<u32>,
        /// The first offset that is left out.
        pub before_offset: Option<u64>,
        pub newest_first: Option<bool>,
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

    pub struct TraceQuery {
        /// A message id or a correlation id.
        pub id: String,
        /// Only what happened in this stream.
        pub stream: Option<String>,
        /// The `next_page` of the page before.
        pub page: Option<String>,
        /// The messages on a page: default 20, at most 100.
        pub max_records: Option<u32>,
    }

    pub struct HistoryQuery {
        /// Only what happened in this stream.
        pub stream: Option<String>,
    }
}

impl TraceQuery {
    pub fn new(id: impl Into<String>) -> Self {
        Self { id: id.into(), ..Self::default() }
    }
}

setters!(TraceQuery { max_records: u32; stream: String, page: String });
setters!(MessageQuery { partition: u32, before_offset: u64, newest_first: bool, from: DateTime<Utc>, to: DateTime<Utc>, include_test: bool, max_records: u32; message_id: String, correlation_id: String, record_type: String, key: String, stream: String, page: String });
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
        /// In the order in which they were stored, or the reverse, each with its `stream`.
        pub records: Vec<Record>,
        /// `null` on the last page.
        pub next_page: Option<String>,
    }

    pub struct Trace {
        /// The message with the id, and then those with it as their correlation id, oldest first.
        pub messages: Vec<History>,
        /// On all pages together. No more than 10,000 are counted or shown.
        pub total: u64,
        /// `null` on the last page.
        pub next_page: Option<String>,
    }

    /// What has become of one record for one component.
    pub struct Fate {
        pub component: String,
        pub stream: String,
        pub partition: u32,
        pub offset: u64,
        /// For a consumer: `waiting`, `in_flight`, `acked`, `passed`, `dead`, `redriven`, `discarded`, `cancelled`,
        /// `expired`, `overflowed`, `forwarded`, `purged`, `erased`, `compacted`, `filtered_out` or `before_start`; and once the
        /// history has ended, `settled` or `removed`.
        pub fate: String,
        /// When that happened, or since when it has been so. `null` if that is not stored any more.
        pub at: Option<DateTime<Utc>>,
        /// A sentence for people.
        pub reason: String,
        /// While it is not finished: as `reason` in `Waiting`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub waiting_for: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub until: Option<DateTime<Utc>>,
    }

    pub struct History {
        pub message_id: String,
        pub steps: Vec<HistoryStep>,
        /// The record and each copy in its stream: `stored`, `released`, or how it was removed.
        pub records: Vec<Fate>,
        /// For each of those, exactly one for each group and subscription, and one for each flow that
        /// has not passed it on.
        pub fates: Vec<Fate>,
        /// Those of `fates` that are not finished.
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
        /// `in_flight`, `retrying`, `held`, `quarantined`, `transaction` or `awaiting_reply`.
        pub reason: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub until: Option<DateTime<Utc>>,
    }

    pub struct GroupProgress {
        pub group: String,
        pub stream: String,
        pub partition: u32,
        pub offset: u64,
        /// Whether the group has committed past the record while that was there.
        pub passed: bool,
    }
}
