//! The control bus.

use chrono::{DateTime, Utc};

words! {
    ControlVerb {
        #[default]
        Pause = "pause",
        Resume = "resume",
        Throttle = "throttle",
        Restart = "restart",
        Enable = "enable",
        Disable = "disable",
        Purge = "purge",
    }
}

requests! {
    pub struct ControlCommand {
        pub command: ControlVerb,
        /// Such as `stream:orders`, `group:orders/billing`, `subscription:orders/mail`, `dead-letters:orders/mail` or `detour:check`.
        pub target: String,
        /// For the audit log. A purge needs it.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub reason: Option<String>,
        /// For `throttle`. Without it, or with 0, the throttle is lifted.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub records_per_second: Option<u32>,
        /// For `throttle`, in the place of `records_per_second`.
        #[serde(default, deserialize_with = "crate::shapes::object", skip_serializing_if = "Option::is_none")]
        pub rate: Option<Throttle>,
        /// For `purge`: the target again.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub confirm: Option<String>,
        /// For `purge`: only count.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub dry_run: Option<bool>,
        /// For `purge`: in each partition, or in `partition`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub before_offset: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub before_time: Option<DateTime<Utc>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub partition: Option<u32>,
        /// For `purge`: the `end_offsets` of its dry run, so that what has come since stays.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub end_offsets: Option<Vec<u64>>,
        /// For `purge`: it is refused with 412 if it would remove more.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub max_records: Option<u64>,
    }

    /// So many records in a period, spread evenly over it.
    pub struct Throttle {
        /// With 0, the throttle is lifted.
        pub records: u32,
        pub period_ms: u64,
    }
}

impl Throttle {
    pub fn new(records: u32, period_ms: u64) -> Self {
        Self { records, period_ms }
    }
}

setters!(ControlCommand { rate: Throttle, records_per_second: u32, dry_run: bool, before_offset: u64, before_time: DateTime<Utc>, partition: u32, end_offsets: Vec<u64>, max_records: u64; reason: String, confirm: String });

impl ControlCommand {
    pub fn new(command: ControlVerb, target: impl Into<String>) -> Self {
        Self { command, target: target.into(), ..Self::default() }
    }
}

responses! {
    pub struct ControlOutcome {
        pub command: String,
        pub target: String,
        /// As the list of components has it now.
        pub state: String,
        /// These four are a purge's.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub dry_run: Option<bool>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub records: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub bytes: Option<u64>,
        /// Where it ends in each partition.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub end_offsets: Option<Vec<u64>>,
        /// For a stream's purge: each site that it is replicated to.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub sites: Vec<SitePurge>,
    }

    pub struct SitePurge {
        pub binding: String,
        pub site: String,
        /// Whether its replica has been purged too.
        pub purged: bool,
        /// Why not.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub reason: Option<String>,
    }

    pub struct ComponentInfo {
        pub target: String,
        /// `running`, `paused`, `throttled`, `held`, `enabled`, `disabled`, `done`, `cancelled`, `restarting`, `parked`,
        /// or `unavailable` while one of its shards can't be read.
        pub state: String,
        /// Its throttle, if that is by the second.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub records_per_second: Option<u32>,
        /// Its throttle, whatever the period.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub rate: Option<Throttle>,
        /// Since its actor was last needed.
        pub restarts: u64,
        pub mailbox_depth: u64,
        /// The records that a stream holds, or that wait for a consumer or a flow. Not known while it is `unavailable`.
        pub depth: u64,
        /// A stream's groups, subscriptions and flows, a group's members, or a subscription's workers.
        pub consumers: u64,
    }

    pub struct ComponentList {
        pub components: Vec<ComponentInfo>,
        /// `null` on the last page.
        pub next_page: Option<String>,
    }
}
