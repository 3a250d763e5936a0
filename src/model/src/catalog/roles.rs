//! What each kind of flow has besides its source and its rules.

use serde::{Deserialize, Serialize};

use crate::{Binding, Name, Offset, StreamId, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum FlowKind {
    Router,
    Tap,
    Detour,
    Proxy,
    Probe,
    Replay,
    Replication,
    Schedule,
    Bridge,
}

impl FlowKind {
    pub const ALL: [Self; 9] = [
        Self::Router,
        Self::Tap,
        Self::Detour,
        Self::Proxy,
        Self::Probe,
        Self::Replay,
        Self::Replication,
        Self::Schedule,
        Self::Bridge,
    ];

    pub fn as_str(self) -> &'static str {
        ["router", "tap", "detour", "proxy", "probe", "replay", "replication", "schedule", "bridge"]
            [self as usize]
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    Router,
    Tap(Tap),
    Detour(Detour),
    Proxy(Proxy),
    Probe(Box<Probe>),
    Replay(Replay),
    Replication(Box<Binding>),
    Schedule(Box<Recurrence>),
    Bridge(Box<super::Bridge>),
}

impl Role {
    /// Whether nothing but a record in its source gives it work.
    pub fn only_follows(&self) -> bool {
        matches!(self, Self::Router | Self::Tap(_))
    }

    pub fn kind(&self) -> FlowKind {
        match self {
            Self::Router => FlowKind::Router,
            Self::Tap(_) => FlowKind::Tap,
            Self::Detour(_) => FlowKind::Detour,
            Self::Proxy(_) => FlowKind::Proxy,
            Self::Probe(_) => FlowKind::Probe,
            Self::Replay(_) => FlowKind::Replay,
            Self::Replication(_) => FlowKind::Replication,
            Self::Schedule(_) => FlowKind::Schedule,
            Self::Bridge(_) => FlowKind::Bridge,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tap {
    /// How many of each [`Self::ALL`] records it takes.
    pub sample: u32,
    pub include_payload: bool,
}

impl Tap {
    pub const ALL: u32 = 1_000_000_000;

    /// It depends on the place alone, so a retry makes the same choice.
    pub fn takes(self, partition: u32, offset: Offset) -> bool {
        xxhash_rust::xxh3::xxh3_64_with_seed(&offset.0.to_le_bytes(), partition.into())
            % u64::from(Self::ALL)
            < self.sample.into()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Check {
    /// A JSON Schema, as JSON.
    Validate(String),
    Log,
    Webhook(Webhook),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Webhook {
    pub url: String,
    pub timeout_ms: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OnFailure {
    Reject,
    Quarantine,
    Pass,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Detour {
    pub checks: Vec<Check>,
    pub on_failure: OnFailure,
}

/// Its source is the requests' stream, and its one rule leads to the service's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proxy {
    pub reply_stream: Name,
    pub timeout_ms: u64,
}

/// One test message. Payloads are JSON, in which a string stands for text.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Test {
    pub expect_stream: Name,
    pub deadline_ms: u64,
    pub payload: Option<String>,
    pub expect_payload: Option<String>,
    pub record_type: Option<String>,
    pub key: Option<String>,
    pub headers: Vec<(String, String)>,
    pub webhook: Option<Webhook>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Probe {
    pub test: Test,
    pub interval_ms: u64,
    /// The run with which its status last changed.
    pub turning_point: Option<TestResult>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TestStatus {
    Ok,
    Late,
    Missing,
    Corrupt,
}

impl TestStatus {
    pub fn as_str(self) -> &'static str {
        ["ok", "late", "missing", "corrupt"][self as usize]
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TestResult {
    pub status: TestStatus,
    pub at: Timestamp,
    pub message_id: String,
    pub latency_us: Option<u64>,
    /// For a failure: how far the record got.
    pub last_step: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Replay {
    /// Its ranges mean nothing in a stream that is made again under the same name.
    pub stream: StreamId,
    /// The start and the end in each partition.
    pub ranges: Vec<(Offset, Offset)>,
    pub is_cancelled: bool,
}

/// What a schedule publishes to its source, and when.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recurrence {
    pub times: Times,
    /// When `times` were set. Only later ones fire.
    pub since: Timestamp,
    pub missed: Missed,
    pub job: Job,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Times {
    Cron { expression: String, timezone: String },
    Every { ms: u64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Missed {
    Once,
    CatchUp,
    Skip,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    /// JSON, in which a string stands for text.
    pub payload: String,
    pub record_type: Option<String>,
    pub key: Option<String>,
    pub correlation_id: Option<String>,
    pub headers: Vec<(String, String)>,
    pub priority: Option<u8>,
    pub ttl_ms: Option<u64>,
    #[serde(default)]
    pub reply_to: Option<String>,
    #[serde(default)]
    pub delay_ms: Option<u64>,
}
