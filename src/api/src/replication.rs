//! Site replication: bindings, their workers, and what they send.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};

use crate::{ErasureKind, GroupSettings, StreamSettings, SubscriptionSettings};

words! {
    WorkerState {
        /// It has not heard from the target yet.
        Connecting = "connecting",
        Running = "running",
        Paused = "paused",
        /// Its last run failed, and it tries again by itself.
        Retrying = "retrying",
        /// The target's stream is not a copy of the source's. `last_error` says what to do.
        Conflict = "conflict",
        #[default]
        Unknown = "unknown",
    } else Unknown
}

requests! {
    /// A binding's whole definition. Files and variables are the source broker's, and are read when it connects.
    pub struct BindingSettings {
        pub stream: String,
        /// Default: the broker's `--site`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub source_site: Option<String>,
        pub target_site: String,
        /// Such as `https://mq.site-b.example.com:9101`.
        pub target_url: String,
        /// A file that holds the API key for the target.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub api_key_file: Option<String>,
        /// A variable that holds it.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub api_key_env: Option<String>,
        /// Trust only these PEM certificates to sign the target's.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub ca_cert_file: Option<String>,
        /// For a target in auth mode `mtls`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub client_cert_file: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub client_key_file: Option<String>,
        /// Send records and the key without TLS even beyond loopback.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub allow_plain_http: Option<bool>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub max_bytes_per_second: Option<u64>,
    }

    /// Selects the workers that meet every condition given. It needs `stream` or `binding`.
    pub struct WorkerRequest {
        #[serde(skip_serializing_if = "Option::is_none")]
        pub stream: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub source_site: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub target_site: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub binding: Option<String>,
        /// For the audit log.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub reason: Option<String>,
    }

    pub struct PromoteRequest {
        pub stream: String,
        /// For the audit log.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub reason: Option<String>,
    }

    /// What a worker sends. With no partition, it only asks where the replica ends.
    pub struct ApplyRequest {
        pub stream: String,
        /// 16 hex digits that tell this stream from any other of its name.
        pub source_id: String,
        pub source_site: String,
        pub target_site: String,
        /// The sites that the records came through before the source.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub via: Option<Vec<String>>,
        /// The source's. A new replica gets them.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub settings: Option<StreamSettings>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub groups: Option<BTreeMap<String, GroupSettings>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub subscriptions: Option<BTreeMap<String, SubscriptionSettings>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub partitions: Option<Vec<ShippedPartition>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub positions: Option<Vec<ShippedPositions>>,
        /// The replica deletes those that the source had, and no longer has.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub consumers: Option<ShippedConsumers>,
        /// For each partition.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub purged: Option<Vec<ShippedPurge>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub erasures: Option<Vec<ShippedErasure>>,
    }

    pub struct ShippedConsumers {
        pub groups: Vec<String>,
        pub subscriptions: Vec<String>,
    }

    /// The source has purged the records before either of these.
    pub struct ShippedPurge {
        pub before_offset: u64,
        pub before_time: DateTime<Utc>,
    }

    pub struct ShippedErasure {
        pub id: u64,
        /// The stream that was named, its time then, and its partitions' ends.
        pub origin: String,
        pub at: DateTime<Utc>,
        pub end_offsets: Vec<u64>,
        pub kind: ErasureKind,
        /// What the index knows the key or the message id by.
        pub term: u32,
        /// In hex, the SHA-256 of `id` and that key or message id.
        pub digest: String,
        /// A partition, a first offset and an end, if the records are known by their place.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub place: Option<(u32, u64, u64)>,
    }

    pub struct ShippedPartition {
        pub partition: u32,
        /// At most the replica's end. Offsets from here on that no batch has are gaps.
        pub start_offset: u64,
        pub batches: Vec<ShippedBatch>,
    }

    pub struct ShippedBatch {
        pub base_offset: u64,
        /// The offsets that it covers.
        pub span: u32,
        pub timestamp: DateTime<Utc>,
        /// A batch's body, as the storage format has it. It is empty in a session.
        pub body_base64: String,
        /// In a session: the length of its body, which is among those that follow the JSON.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub body_bytes: Option<u32>,
        /// Its CRC-32.
        pub checksum: u32,
    }

    pub struct ShippedPositions {
        pub partition: u32,
        /// Each group's cursor.
        pub groups: BTreeMap<String, u64>,
        /// The oldest record that each subscription has not settled.
        pub subscriptions: BTreeMap<String, u64>,
        pub holds: Vec<ShippedHold>,
        /// The records that detours have set aside, if they are few enough to list.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub quarantined: Option<Vec<u64>>,
        /// The source no longer knows the holds before this.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub first_offset: Option<u64>,
        /// By subscription. Without one, it holds all from its oldest unsettled record on.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub backlogs: Option<BTreeMap<String, ShippedBacklog>>,
        /// By group: the first offset and the end of each run of held records that it has passed.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub skipped: Option<BTreeMap<String, Vec<(u64, u64)>>>,
        /// Only what has changed.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub jobs: Option<Vec<ShippedJobs>>,
    }

    /// Which of 64 records are cancelled, and which have a new time.
    pub struct ShippedJobs {
        /// Their first offset, divided by 64.
        pub block: u64,
        /// A priority, whether its records are delayed, and a bit for each of those.
        pub cancelled: Vec<(u8, bool, u64)>,
        pub new_times: Vec<ShippedTime>,
        /// A bit for each cancelled record that may be a dead letter too.
        pub maybe_dead: u64,
    }

    /// A rescheduled job. Times are in ms.
    pub struct ShippedTime {
        pub offset: u64,
        pub due: i64,
        /// The time in its record, if that is delayed.
        pub first_due: Option<i64>,
        pub expires_at: Option<i64>,
        pub priority: u8,
        pub key_hash: Option<u64>,
    }

    /// The records that a subscription has not finished with.
    pub struct ShippedBacklog {
        /// A priority, whether its records are delayed, and the due time in ms and the offset of the next to be taken.
        pub cursors: Vec<(u8, bool, i64, u64)>,
        /// The first offset and the end of each run that is taken and not settled.
        pub taken: Vec<(u64, u64)>,
        /// A key's hash, the first offset and the end of the records that wait for it, and their number.
        pub blocked: Vec<(u64, u64, u64, u64)>,
    }

    /// Records that an operator has put in quarantine.
    pub struct ShippedHold {
        pub offset: u64,
        pub end_offset: u64,
        pub principal: String,
        pub reason: String,
        pub at: DateTime<Utc>,
        pub discarded: bool,
    }
}

setters!(BindingSettings { allow_plain_http: bool, max_bytes_per_second: u64; source_site: String, api_key_file: String,
    api_key_env: String, ca_cert_file: String, client_cert_file: String, client_key_file: String });
setters!(WorkerRequest { ; stream: String, source_site: String, target_site: String, binding: String, reason: String });
setters!(PromoteRequest { ; reason: String });

impl BindingSettings {
    pub fn new(
        stream: impl Into<String>,
        target_site: impl Into<String>,
        target_url: impl Into<String>,
    ) -> Self {
        Self {
            stream: stream.into(),
            target_site: target_site.into(),
            target_url: target_url.into(),
            ..Self::default()
        }
    }
}

impl PromoteRequest {
    pub fn new(stream: impl Into<String>) -> Self {
        Self { stream: stream.into(), reason: None }
    }
}

responses! {
    /// A binding and its worker. It shows nothing of the credentials but their kinds.
    pub struct BindingInfo {
        pub name: String,
        /// For `If-Match`. It changes whenever this is defined anew.
        pub etag: String,
        pub stream: String,
        pub source_site: String,
        pub target_site: String,
        pub target_url: String,
        /// Any of `api_key` and `client_certificate`.
        pub credentials: Vec<String>,
        pub max_bytes_per_second: Option<u64>,
        pub from_config: bool,
        pub state: WorkerState,
        /// `null`, like `lag_seconds`, while the replica is not known to be a copy of this stream.
        pub lag_records: Option<u64>,
        /// The age of the oldest record that the target does not have.
        pub lag_seconds: Option<f64>,
        pub shipped_records: u64,
        /// Records that were purged or damaged before they were shipped.
        pub lost: u64,
        /// When the target last answered as it should. This and `last_error` are since the broker started.
        pub last_success_at: Option<DateTime<Utc>>,
        pub last_error: Option<WorkerError>,
    }

    pub struct WorkerError {
        pub at: DateTime<Utc>,
        /// The target's error code, or `unreachable`, `credentials_unusable`, `source_missing` or `source_unavailable`.
        pub code: String,
        pub message: String,
    }

    pub struct BindingList {
        pub bindings: Vec<BindingInfo>,
        /// `null` on the last page.
        pub next_page: Option<String>,
    }

    pub struct WorkerList {
        pub workers: Vec<BindingInfo>,
    }

    pub struct ReplicationStatus {
        pub site: String,
        pub scheduler: SchedulerStatus,
        pub transport: TransportStatus,
        pub workers: Vec<BindingInfo>,
        pub checkpoints: Vec<ReplicationCheckpoint>,
        /// The streams here that are, or were, replicas.
        pub targets: Vec<ReplicaInfo>,
        pub control: ReplicationControl,
    }

    pub struct SchedulerStatus {
        /// `running`, or `not_configured` with no binding.
        pub state: String,
        /// How often an idle worker asks its target. Records go as they arrive.
        pub heartbeat_ms: u64,
    }

    pub struct TransportStatus {
        pub protocol: String,
        pub max_shipment_bytes: u64,
        /// The bindings that do without TLS.
        pub unencrypted: Vec<String>,
    }

    pub struct ReplicationCheckpoint {
        pub binding: String,
        pub stream: String,
        pub partition: u32,
        /// The target has synced all before this.
        pub next_offset: u64,
        pub end_offset: u64,
    }

    pub struct ReplicaInfo {
        pub stream: String,
        pub source_site: String,
        /// `null` while it takes only its source's records.
        pub promoted_at: Option<DateTime<Utc>>,
        /// For each partition.
        pub end_offsets: Vec<u64>,
    }

    pub struct ReplicationControl {
        /// The names of the bindings that are paused.
        pub paused: Vec<String>,
    }

    pub struct ApplyResponse {
        /// For each partition of the replica. All before them is synced.
        pub end_offsets: Vec<u64>,
        /// Why the replica keeps records that the source has purged.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub purge_refusal: Option<String>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub erasures: Vec<ShippedErasureState>,
    }

    pub struct ShippedErasureState {
        pub id: u64,
        pub finished_at: Option<DateTime<Utc>>,
        /// Where records stay, each with the cause.
        pub unreached: BTreeMap<String, String>,
    }
}
