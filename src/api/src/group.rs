//! Consumer groups.

use chrono::{DateTime, Utc};

use crate::Record;

words! {
    SeekTo {
        #[default]
        Start = "start",
        End = "end",
    }
}

requests! {
    pub struct GroupSettings {
        /// How long a member keeps its partitions without a poll or a heartbeat. Default 30 s.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub lease_ms: Option<u64>,
    }

    pub struct PollRequest {
        pub consumer_id: String,
        /// Default 100, at most 10,000. A page also ends at 8 MiB.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub max_records: Option<u32>,
        /// How long to wait if there is no record. At most 5 minutes.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub wait_ms: Option<u64>,
        /// Start again at the cursors.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub from_cursor: Option<bool>,
        /// The `poll_id` of the last answer that arrived, to go on after it although it is not committed.
        /// If the broker has taken another poll of this member since, this one starts at the cursors.
        /// Without it, a poll gives again what the member got and has not committed.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub after_poll: Option<u64>,
        /// Show test messages too.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub include_test: Option<bool>,
    }

    pub struct HeartbeatRequest {
        pub consumer_id: String,
        /// Keep the lease for this long, rather than for the group's `lease_ms`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub lease_ms: Option<u64>,
    }

    pub struct MemberRequest {
        pub consumer_id: String,
    }

    pub struct CommitRequest {
        /// Default 0.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub partition: Option<u32>,
        /// The offset after the last record that is done with.
        pub next_offset: u64,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub consumer_id: Option<String>,
        /// From a member: that of the poll which gave the records.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub generation: Option<u64>,
    }

    /// Has exactly one of `offset`, `time` and `to`.
    pub struct SeekRequest {
        /// Default: all partitions.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub partition: Option<u32>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub offset: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub time: Option<DateTime<Utc>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub to: Option<SeekTo>,
    }
}

setters!(GroupSettings { lease_ms: u64 });
setters!(PollRequest {
    max_records: u32,
    wait_ms: u64,
    from_cursor: bool,
    after_poll: u64,
    include_test: bool
});
setters!(CommitRequest { generation: u64; consumer_id: String });
setters!(SeekRequest { partition: u32, offset: u64, time: DateTime<Utc>, to: SeekTo });

impl PollRequest {
    pub fn new(consumer_id: impl Into<String>) -> Self {
        Self { consumer_id: consumer_id.into(), ..Self::default() }
    }
}

setters!(HeartbeatRequest { lease_ms: u64 });

impl<T: Into<String>> From<T> for HeartbeatRequest {
    fn from(consumer_id: T) -> Self {
        Self { consumer_id: consumer_id.into(), lease_ms: None }
    }
}

impl MemberRequest {
    pub fn new(consumer_id: impl Into<String>) -> Self {
        Self { consumer_id: consumer_id.into() }
    }
}

impl CommitRequest {
    pub fn new(partition: u32, next_offset: u64) -> Self {
        Self { partition: Some(partition), next_offset, ..Self::default() }
    }
}

responses! {
    pub struct GroupInfo {
        pub name: String,
        /// For `If-Match`. It changes whenever this is defined anew.
        pub etag: String,
        /// `running`, `paused`, `throttled`, or `stalled`.
        pub state: String,
        pub paused: bool,
        pub stream: String,
        pub lease_ms: u64,
        /// The lag of all partitions together.
        pub lag: u64,
        /// What all partitions together have lost.
        pub lost: u64,
        pub members: Vec<MemberInfo>,
        pub partitions: Vec<CursorInfo>,
    }

    pub struct MemberInfo {
        pub consumer_id: String,
        pub partitions: Vec<u32>,
        pub lease_remaining_ms: u64,
    }

    pub struct CursorInfo {
        pub partition: u32,
        pub next_offset: u64,
        pub end_offset: u64,
        /// The records that exist and have not been committed.
        pub lag: u64,
        /// The records that retention removed before they were committed.
        pub lost: u64,
    }

    pub struct GroupList {
        pub groups: Vec<GroupInfo>,
        /// `null` on the last page.
        pub next_page: Option<String>,
    }

    /// What a member reads now.
    pub struct Assignment {
        pub generation: u64,
        pub lease_ms: u64,
        pub partitions: Vec<Position>,
    }

    pub struct PollResponse {
        /// The consumer is paused, which is why the page is empty.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        pub paused: bool,
        pub records: Vec<Record>,
        /// To be given as `after_poll` with the next poll.
        pub poll_id: u64,
        /// To be given with a commit of these records.
        pub generation: u64,
        pub lease_ms: u64,
        /// The partitions that the member has.
        pub partitions: Vec<Position>,
    }

    pub struct Position {
        pub partition: u32,
        /// Where the next poll starts, and so what to commit once this one's records are done.
        pub next_offset: u64,
        /// Records that this poll passed over, because they are removed, damaged or in quarantine.
        pub skipped_records: u64,
    }
}
