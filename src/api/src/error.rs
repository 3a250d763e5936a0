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
    InvalidRequest = "invalid_request" 400,
    OffsetOutOfRange = "offset_out_of_range" 400,
    Unauthenticated = "unauthenticated" 401,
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
    NotQuarantined = "not_quarantined" 404,
    ErasureNotFound = "erasure_not_found" 404,
    TransactionNotFound = "transaction_not_found" 404,
    ExchangeNotFound = "exchange_not_found" 404,
    MetricsDisabled = "metrics_disabled" 404,
    MethodNotAllowed = "method_not_allowed" 405,
    RequestTimeout = "request_timeout" 408,
    StreamConfigConflict = "stream_config_conflict" 409,
    StreamProtected = "stream_protected" 409,
    DuplicateConflict = "duplicate_conflict" 409,
    OffsetConflict = "offset_conflict" 409,
    TenantNotEmpty = "tenant_not_empty" 409,
    PrincipalConflict = "principal_conflict" 409,
    /// The group has members that use another protocol.
    GroupConflict = "group_conflict" 409,
    /// The records of a key would lie in two partitions.
    KeyOrderConflict = "key_order_conflict" 409,
    /// A queue or an exchange exists, and is not as it was declared now.
    DeclarationConflict = "declaration_conflict" 409,
    /// The queue is exclusive to an AMQP connection.
    QueueLocked = "queue_locked" 409,
    NodeConflict = "node_conflict" 409,
    NotClustered = "not_clustered" 409,
    StillDamaged = "still_damaged" 409,
    ReplicaReadOnly = "replica_read_only" 409,
    ReplicationNotConfigured = "replication_not_configured" 409,
    StreamMismatch = "stream_mismatch" 409,
    PolicyMismatch = "policy_mismatch" 409,
    Gap = "gap" 409,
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
    PayloadTooLarge = "payload_too_large" 413,
    UnsupportedEncoding = "unsupported_encoding" 415,
    /// The route needs a WebSocket handshake, which a proxy may have dropped.
    UpgradeRequired = "upgrade_required" 426,
    /// It ends the signals of a listener that fell too far behind.
    SlowListener = "slow_listener" 429,
    DetourRejected = "detour_rejected" 422,
    Throttled = "throttled" 429,
    Paused = "paused" 503,
    /// The request is stored, and may still be served.
    ProxyTimeout = "proxy_timeout" 504,
    QuotaExceeded = "quota_exceeded" 429,
    AuditStorageError = "audit_storage_error" 500,
    Overloaded = "overloaded" 503,
    Unavailable = "unavailable" 503,
    OutcomeUnknown = "outcome_unknown" 503,
    QueuePersistenceError = "queue_persistence_error" 503,
    StreamFull = "stream_full" 507,
    /// The queue is at its `x-max-length` or `x-max-length-bytes`.
    QueueFull = "queue_full" 507,
    WriteNotAllowed = "write_not_allowed" 507,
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
