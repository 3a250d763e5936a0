//! The one catalogue of error codes. A code never changes its meaning or its status.

macro_rules! codes {
    ($($(#[$about:meta])* $variant:ident = $word:literal $status:literal,)+) => {
        words! {
            /// What went wrong, for programs to act on.
            ErrorCode { $($(#[$about])* $variant = $word,)+ } else Unknown
        }

        impl ErrorCode {
            /// The HTTP status that goes with the code.
            pub fn status(self) -> u16 {
                match self { $(Self::$variant => $status,)+ }
            }
        }
    };
}

codes! {
    /// The message says what is wrong with the request.
    InvalidRequest = "invalid_request" 400,
    /// The partition does not have that offset.
    OffsetOutOfRange = "offset_out_of_range" 400,
    /// The credential is missing, wrong, expired or revoked.
    Unauthenticated = "unauthenticated" 401,
    /// No grant allows it, or it is not allowed from there.
    Forbidden = "forbidden" 403,
    RouteNotFound = "route_not_found" 404,
    TenantNotFound = "tenant_not_found" 404,
    StreamNotFound = "stream_not_found" 404,
    GroupNotFound = "group_not_found" 404,
    SubscriptionNotFound = "subscription_not_found" 404,
    RouterNotFound = "router_not_found" 404,
    PrincipalNotFound = "principal_not_found" 404,
    KeyNotFound = "key_not_found" 404,
    TapNotFound = "tap_not_found" 404,
    DetourNotFound = "detour_not_found" 404,
    ProxyNotFound = "proxy_not_found" 404,
    ProbeNotFound = "probe_not_found" 404,
    ScheduleNotFound = "schedule_not_found" 404,
    BridgeNotFound = "bridge_not_found" 404,
    ReplayNotFound = "replay_not_found" 404,
    BindingNotFound = "binding_not_found" 404,
    ReplicationWorkerNotFound = "replication_worker_not_found" 404,
    NodeNotFound = "node_not_found" 404,
    MessageNotFound = "message_not_found" 404,
    /// The record is not in quarantine.
    NotQuarantined = "not_quarantined" 404,
    ErasureNotFound = "erasure_not_found" 404,
    TransactionNotFound = "transaction_not_found" 404,
    ExchangeNotFound = "exchange_not_found" 404,
    /// The broker runs without `--metrics-exposure http`.
    MetricsDisabled = "metrics_disabled" 404,
    /// The route does not take that method.
    MethodNotAllowed = "method_not_allowed" 405,
    /// The request came too slowly.
    RequestTimeout = "request_timeout" 408,
    /// The stream exists with other settings. Change those with `PATCH`.
    StreamConfigConflict = "stream_config_conflict" 409,
    /// The stream is `protected` against this.
    StreamProtected = "stream_protected" 409,
    /// The message id or the producer sequence was used for other content.
    DuplicateConflict = "duplicate_conflict" 409,
    /// The record would not get its `expected_offset`.
    OffsetConflict = "offset_conflict" 409,
    /// The tenant still has streams or principals.
    TenantNotEmpty = "tenant_not_empty" 409,
    /// Several tenants have a principal of that name.
    PrincipalConflict = "principal_conflict" 409,
    /// The group has members that use another protocol.
    GroupConflict = "group_conflict" 409,
    /// The records of a key would lie in two partitions.
    KeyOrderConflict = "key_order_conflict" 409,
    /// A queue or an exchange exists, and is not as it was declared now.
    DeclarationConflict = "declaration_conflict" 409,
    /// The queue is exclusive to an AMQP connection.
    QueueLocked = "queue_locked" 409,
    /// The cluster can't add, drain or remove that node as things stand.
    NodeConflict = "node_conflict" 409,
    /// The broker is not a node of a cluster.
    NotClustered = "not_clustered" 409,
    /// The range can't be released until a good copy of its file is back.
    StillDamaged = "still_damaged" 409,
    /// The stream is a copy of another site's, and has not been promoted.
    ReplicaReadOnly = "replica_read_only" 409,
    /// Nothing is replicated from this broker.
    ReplicationNotConfigured = "replication_not_configured" 409,
    /// The target's stream is not a replica of this source.
    StreamMismatch = "stream_mismatch" 409,
    /// The replica's settings or site don't fit its source.
    PolicyMismatch = "policy_mismatch" 409,
    /// The shipped records start after the replica's end.
    Gap = "gap" 409,
    /// The partition has passed to another member, or the group has been moved. Poll again.
    Fenced = "fenced" 409,
    /// The transaction is not open.
    TransactionConflict = "transaction_conflict" 409,
    /// A transaction was to settle a delivery whose lease has ended.
    StaleDelivery = "stale_delivery" 409,
    /// A worker has the job, or it has been finished.
    TooLate = "too_late" 409,
    /// A session stores nothing behind a batch that has failed.
    EarlierBatchFailed = "earlier_batch_failed" 409,
    /// `If-Match` or `If-None-Match` does not hold, or more would be removed than was allowed.
    PreconditionFailed = "precondition_failed" 412,
    /// A record or the request is over its limit.
    PayloadTooLarge = "payload_too_large" 413,
    /// The body has a `Content-Encoding` other than gzip.
    UnsupportedEncoding = "unsupported_encoding" 415,
    /// The route needs a WebSocket handshake, which a proxy may have dropped.
    UpgradeRequired = "upgrade_required" 426,
    /// It ends the signals of a listener that fell too far behind.
    SlowListener = "slow_listener" 429,
    /// A detour has refused a record.
    DetourRejected = "detour_rejected" 422,
    /// An operator has throttled the stream.
    Throttled = "throttled" 429,
    /// An operator has paused the stream.
    Paused = "paused" 503,
    /// The request is stored, and may still be served.
    ProxyTimeout = "proxy_timeout" 504,
    /// The tenant or the principal is over a quota, which `quota` describes.
    QuotaExceeded = "quota_exceeded" 429,
    /// The audit log is damaged there.
    AuditStorageError = "audit_storage_error" 500,
    /// The broker has no room for the request now. Retry.
    Overloaded = "overloaded" 503,
    /// The broker is starting or stopping, or a shard has no leader. Retry.
    Unavailable = "unavailable" 503,
    /// The request may or may not have taken effect.
    OutcomeUnknown = "outcome_unknown" 503,
    /// A lease or a settlement may or may not have been stored. Repeating it is harmless.
    QueuePersistenceError = "queue_persistence_error" 503,
    /// The stream is at its size limit. The message says who holds its records.
    StreamFull = "stream_full" 507,
    /// The queue is at its `x-max-length` or `x-max-length-bytes`.
    QueueFull = "queue_full" 507,
    /// The disk is full.
    WriteNotAllowed = "write_not_allowed" 507,
    /// An SDK gives this for a code that is newer than it is.
    #[default]
    Unknown = "unknown" 500,
}

responses! {
    /// The body of every error. Nothing was stored, unless the code is `outcome_unknown`,
    /// `queue_persistence_error` or `proxy_timeout`.
    pub struct ErrorBody {
        pub error: ErrorDetail,
    }

    pub struct ErrorDetail {
        pub code: ErrorCode,
        /// The cause and the remedy, for people.
        pub message: String,
        /// With `quota_exceeded`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub quota: Option<Box<QuotaExcess>>,
    }

    pub struct QuotaExcess {
        pub name: String,
        /// `tenant` or `principal`.
        pub scope: String,
        /// The name of that tenant or principal.
        pub holder: String,
        pub limit: u64,
        pub used: u64,
        /// If this is over `limit`, the same request will never be admitted.
        pub requested: u64,
    }
}

impl ErrorDetail {
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), quota: None }
    }
}
