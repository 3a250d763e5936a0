//! Jobs: a stream's records as its subscriptions get them, by their message ids.

use chrono::{DateTime, Utc};

words! {
    /// Where a job is that has not been finished.
    JobStage {
        /// It is due, and no worker has it.
        #[default]
        Waiting = "waiting",
        Delayed = "delayed",
        Retrying = "retrying",
        InFlight = "in_flight",
    }
}

queries! {
    pub struct JobQuery {
        /// It may be left out if the stream has only one.
        pub subscription: Option<String>,
        /// Default: all.
        pub state: Option<JobStage>,
        /// The `next_page` of the page before.
        pub page: Option<String>,
        /// Default 100, at most 10,000.
        pub max_records: Option<u32>,
    }
}

setters!(JobQuery { state: JobStage, max_records: u32; subscription: String, page: String });

requests! {
    /// It has exactly one of its fields.
    pub struct RescheduleRequest {
        /// From now. With 0 the job is due at once.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub delay_ms: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub deliver_at: Option<DateTime<Utc>>,
    }
}

setters!(RescheduleRequest { delay_ms: u64, deliver_at: DateTime<Utc> });

responses! {
    pub struct JobInfo {
        pub message_id: String,
        pub stream: String,
        /// That of the subscription that is least far with it: `waiting`, `delayed`, `retrying`, `in_flight`,
        /// `acked`, `dead`, `cancelled`, or another `fate` of a trace.
        pub state: String,
        /// When it is due, while it is `delayed` or `retrying`.
        pub deliver_at: Option<DateTime<Utc>>,
        /// One for each subscription, and for each record that has the id.
        pub subscriptions: Vec<JobProgress>,
    }

    pub struct JobProgress {
        pub subscription: String,
        pub partition: u32,
        pub offset: u64,
        pub state: String,
        pub deliver_at: Option<DateTime<Utc>>,
        /// As far as the journal has kept them.
        pub attempts: u32,
        /// A sentence for people. It is left out for a caller who may only publish.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub reason: Option<String>,
    }

    /// The answer to a cancel or a reschedule that has taken effect.
    pub struct JobChanged {
        pub job: JobInfo,
        /// The subscriptions that had done it, or given up on it, before.
        pub too_late_for: Vec<String>,
    }

    pub struct ListedJob {
        pub message_id: String,
        pub state: JobStage,
        pub partition: u32,
        pub offset: u64,
        /// When it was stored.
        pub timestamp: DateTime<Utc>,
        pub deliver_at: Option<DateTime<Utc>>,
        pub attempts: u32,
        /// Its first 1 KiB.
        pub key: Option<String>,
        #[serde(rename = "type")]
        pub record_type: Option<String>,
    }

    pub struct JobList {
        pub subscription: String,
        /// In the order of partitions and offsets. A page may be short, or empty, and still have a next.
        pub jobs: Vec<ListedJob>,
        /// `null` on the last page.
        pub next_page: Option<String>,
    }
}
