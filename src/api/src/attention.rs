//! What needs an operator's attention.

use chrono::{DateTime, Utc};

words! {
    Severity {
        /// Records are being lost, or don't get through.
        Critical = "critical",
        #[default]
        Warning = "warning",
    } else Warning
}

queries! {
    pub struct AttentionQuery {
        /// Only those whose target has this in it.
        pub search: Option<String>,
        /// Only those of exactly this target.
        pub target: Option<String>,
        /// The `next_page` of the page before.
        pub page: Option<String>,
        /// Default 100, at most 10,000.
        pub max_records: Option<u32>,
    }
}

setters!(AttentionQuery { max_records: u32; search: String, target: String, page: String });

responses! {
    pub struct Attention {
        /// The gravest first.
        pub concerns: Vec<Concern>,
        /// On all pages together.
        pub total: u64,
        /// `null` on the last page.
        pub next_page: Option<String>,
    }

    pub struct Concern {
        pub severity: Severity,
        /// Such as `records_lost`, `failing`, `stalled`, `publishes_refused`, `quarantined`, `held`,
        /// `unavailable`, `paused` or `dead_letters`.
        pub kind: String,
        /// Such as `subscription:orders/mail`, or `node` or `cluster`.
        pub target: String,
        pub message: String,
        /// When it began. For a loss, when the last one was.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub since: Option<DateTime<Utc>>,
    }
}
