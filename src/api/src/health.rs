//! Health and readiness.

words! {
    HealthStatus {
        #[default]
        Ok = "ok",
        /// Still recovering its data directory.
        Starting = "starting",
        /// Serving, but something needs an operator.
        Degraded = "degraded",
        /// Some writes can't be taken until the broker is restarted.
        Failed = "failed",
    } else Degraded
}

responses! {
    pub struct Health {
        pub status: HealthStatus,
        /// Always `mq`.
        pub service: String,
        pub node_id: String,
        pub site: String,
        pub storage: StorageHealth,
        pub actors: ActorHealth,
        pub probes: ProbeHealth,
        /// Absent if the broker is one node.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub cluster: Option<crate::ClusterHealth>,
        pub security: SecurityHealth,
        pub release: Release,
    }

    pub struct StorageHealth {
        pub status: HealthStatus,
        pub accepts_publishes: bool,
        pub free_bytes: u64,
        pub min_free_bytes: u64,
        /// What has been found since the broker started. Only its administrators see files and messages.
        pub problems: Vec<StorageProblem>,
    }

    pub struct StorageProblem {
        /// `disk_full`, `disk_stuck`, `shard_stopped`, `archive_unavailable`, `damaged`, `repaired`, `unknown_file`,
        /// `records_held`, `stream_filling` or `dead_letters_near_limit`.
        pub kind: String,
        /// Relative to the data directory.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub file: Option<String>,
        pub message: String,
    }

    pub struct ActorHealth {
        pub restarts: u64,
        /// The actors that kept crashing and are no longer restarted. Only administrators see more than their kind.
        pub parked: Vec<String>,
    }

    pub struct ProbeHealth {
        /// The last status of the built-in probe, or `unknown` if that is off.
        pub built_in: crate::TestStatus,
        /// Each as `tenant/name: status, last step`. Only the broker's administrators see more than the status.
        pub failing: Vec<String>,
    }

    pub struct SecurityHealth {
        pub auth_mode: String,
        pub tls: bool,
        /// A certificate, trust or key file has changed and can't be used, so the old ones still are.
        pub reload_failed: bool,
    }

    pub struct Release {
        pub version: String,
    }

    pub struct Readiness {
        pub ready: bool,
        pub node_id: String,
    }
}
