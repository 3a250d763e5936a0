//! Dead letters.

use chrono::{DateTime, Utc};

use crate::{Filter, Record};

queries! {
    pub struct DeadLetterQuery {
        /// A `Filter`, as JSON.
        pub filter: Option<String>,
        /// The `next_page` of the page before.
        pub page: Option<String>,
        /// Default 100, at most 10,000. A page also ends at 8 MiB.
        pub max_records: Option<u32>,
    }
}

setters!(DeadLetterQuery { max_records: u32; filter: String, page: String });

requests! {
    /// It takes the dead letters that meet every condition given, and so all if none is.
    pub struct RedriveRequest {
        #[serde(default, deserialize_with = "crate::shapes::object", skip_serializing_if = "Option::is_none")]
        pub filter: Option<Filter>,
        /// As the list of dead letters gives them.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub ids: Option<Vec<String>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub message_ids: Option<Vec<String>>,
        /// Those of a list of dead letters, so that what has come since stays.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub end_offsets: Option<Vec<u64>>,
        /// How fast they become due. Default: all at once.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub records_per_second: Option<u32>,
    }

    /// It takes the dead letters that meet every condition given, and so all if none is.
    pub struct DiscardRequest {
        #[serde(default, deserialize_with = "crate::shapes::object", skip_serializing_if = "Option::is_none")]
        pub filter: Option<Filter>,
        /// As the list of dead letters gives them.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub ids: Option<Vec<String>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub message_ids: Option<Vec<String>>,
        /// Those of a list of dead letters, so that what has come since stays.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub end_offsets: Option<Vec<u64>>,
    }
}

setters!(RedriveRequest { filter: Filter, ids: Vec<String>, message_ids: Vec<String>, end_offsets: Vec<u64>, records_per_second: u32 });
setters!(DiscardRequest { filter: Filter, ids: Vec<String>, message_ids: Vec<String>, end_offsets: Vec<u64> });

responses! {
    pub struct DeadLetterList {
        pub dead_letters: Vec<DeadLetter>,
        /// Whatever the filter, and with those that are hidden while their record is in quarantine.
        pub total: u64,
        /// Where the dead letters of each partition end now.
        pub end_offsets: Vec<u64>,
        /// `null` on the last page.
        pub next_page: Option<String>,
    }

    pub struct DeadLetter {
        pub id: String,
        pub attempts: u32,
        /// Why the last attempt failed.
        pub reason: String,
        pub dead_lettered_at: DateTime<Utc>,
        /// As it was in the stream.
        pub record: Record,
    }

    pub struct RedriveResponse {
        pub redriven: u64,
        /// Those that were chosen but found no room. Redrive again once workers have caught up.
        pub remaining: u64,
    }

    pub struct DiscardResponse {
        pub discarded: u64,
    }
}
