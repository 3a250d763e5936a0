//! Reading and tailing a stream.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};

use crate::Record;

/// A tail's response header, whose value as `Last-Event-ID` resumes from where the tail began.
pub const TAIL_POSITION_HEADER: &str = "mq-tail-position";

requests! {
    /// Matches a record that meets every condition given.
    pub struct Filter {
        /// In a dotted type, `*` matches one part and `>` the rest.
        #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
        pub record_type: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub key: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub headers: Option<BTreeMap<String, String>>,
    }
}

setters!(Filter { ; record_type: String, key: String });

impl Filter {
    /// Reads a filter in a response, leaving out conditions that only a newer server knows.
    pub(crate) fn from_newer<'de, D: serde::Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Self, D::Error> {
        #[derive(serde::Deserialize)]
        struct Known {
            r#type: Option<String>,
            key: Option<String>,
            headers: Option<BTreeMap<String, String>>,
        }
        let Known { r#type: record_type, key, headers } =
            serde::Deserialize::deserialize(deserializer)?;
        Ok(Self { record_type, key, headers })
    }

    /// Requires a header.
    #[must_use]
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.get_or_insert_default().insert(name.into(), value.into());
        self
    }
}

/// A filter as a query string has it: as JSON.
impl From<Filter> for String {
    fn from(filter: Filter) -> Self {
        serde_json::to_string(&filter).unwrap_or_default()
    }
}

queries! {
    pub struct ReadQuery {
        /// Default 0.
        pub partition: Option<u32>,
        /// Default: the group's cursor if a group is named, or else the first record.
        pub start_offset: Option<u64>,
        /// Start at the first record stored at or after this time.
        pub start_time: Option<DateTime<Utc>>,
        /// Default 100, at most 10,000. A page also ends at 8 MiB.
        pub max_records: Option<u32>,
        /// How long to wait if there is no record. At most 5 minutes.
        pub wait_ms: Option<u64>,
        /// A `Filter`, as JSON.
        pub filter: Option<String>,
        /// Show test messages too.
        pub include_test: Option<bool>,
        /// Creates the group on first use. The read neither commits nor joins.
        pub consumer_group: Option<String>,
        pub consumer_id: Option<String>,
    }

    pub struct TailQuery {
        /// Default: all partitions.
        pub partition: Option<u32>,
        /// Default: the end, so only new records come.
        pub start_offset: Option<u64>,
        pub start_time: Option<DateTime<Utc>>,
        /// A `Filter`, as JSON.
        pub filter: Option<String>,
        /// Show test messages too.
        pub include_test: Option<bool>,
    }
}

setters!(ReadQuery {
    partition: u32, start_offset: u64, start_time: DateTime<Utc>, max_records: u32, wait_ms: u64, include_test: bool;
    filter: String, consumer_group: String, consumer_id: String
});
setters!(TailQuery { partition: u32, start_offset: u64, start_time: DateTime<Utc>, include_test: bool; filter: String });

responses! {
    pub struct ReadResponse {
        /// The consumer is paused, which is why the page is empty.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        pub paused: bool,
        pub records: Vec<Record>,
        /// Where to go on reading.
        pub next_offset: u64,
        pub end_of_stream: bool,
        pub diagnostics: ReadDiagnostics,
    }

    pub struct ReadDiagnostics {
        pub first_offset: u64,
        pub end_offset: u64,
        /// Records that this read passed over, because they are removed, damaged or in quarantine.
        pub skipped_records: u64,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub damaged: Vec<OffsetRange>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub quarantined: Vec<OffsetRange>,
    }

    pub struct OffsetRange {
        pub start_offset: u64,
        /// The first offset after the range.
        pub end_offset: u64,
    }

    /// Records that a tail or a consumer had to pass over. A tail sends it as the event `gap`.
    pub struct Gap {
        pub partition: u32,
        pub skipped_records: u64,
    }
}
