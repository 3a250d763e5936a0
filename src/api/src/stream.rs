//! Streams and their settings.

use chrono::{DateTime, Utc};

words! {
    /// How safe a record is when it is acknowledged.
    DurabilityMode {
        /// Written to the operating system, and synced within 200 ms.
        LocalAppend = "local-append",
        /// Synced on the leader.
        LocalFsync = "local-fsync",
        /// Synced on a majority of the replicas, which on one node is that node.
        #[default]
        Quorum = "quorum",
    }
}

words! {
    /// What happens to a publish once a partition has reached `retention.max_bytes`.
    WhenFull {
        #[default]
        DropOldest = "drop_oldest",
        Reject = "reject",
    }
}

words! {
    /// What removes records, besides the age and size limits.
    Cleanup {
        /// Nothing else.
        #[default]
        Delete = "delete",
        /// A later record with the same key.
        Compact = "compact",
        /// Every consumer having passed them.
        Acked = "acked",
    }
}

requests! {
    /// A field that is left out takes its default in a new stream, and stays as it is otherwise.
    pub struct StreamSettings {
        /// 1 to 1,024. Default 1. It can only grow.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub partitions: Option<u32>,
        /// `max_age_ms`, by default 7 days, and `max_bytes`, by default 10 GiB a partition. Neither removes unfinished work.
        #[serde(default, deserialize_with = "crate::shapes::object", skip_serializing_if = "Option::is_none")]
        pub retention: Option<RetentionSettings>,
        /// What a full partition does. Default `reject`, or `drop_oldest` if `retention.max_bytes` is given and `cleanup` is `delete`.
        /// Raising the limit later does not change it. Neither drops a record that a consumer holds.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub when_full: Option<WhenFull>,
        /// Default `delete`. `acked` also removes what every consumer has finished, and `compact` all but each key's last record.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub cleanup: Option<Cleanup>,
        /// How long a `message_id` is remembered. Default 15 minutes; 0 turns that off.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub dedup_window_ms: Option<u64>,
        /// The largest payload. Default 1 MiB, at most 16 MiB.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub max_record_bytes: Option<u64>,
        /// The size of its files, from 1 KiB to 1 GiB. Default 64 MiB.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub segment_bytes: Option<u64>,
        /// The weakest mode that a publish gets, whatever it asks for. By default there is no floor.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub durability_mode: Option<DurabilityMode>,
        /// The least number of copies. Default 1, or 3 in a cluster. At most the number of nodes.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub replicas: Option<u32>,
        /// Refuse to delete, purge or erase the stream, to discard what an operator has put in quarantine, or to have it keep less.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub protected: Option<bool>,
        /// With `cleanup: compact`, how long a tombstone stays. Default 1 day.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub tombstone_grace_ms: Option<u64>,
        /// With `enabled`, segments move to the archive once they are `max_age_ms` old, by default a day. Giving an age turns it on.
        #[serde(default, deserialize_with = "crate::shapes::object", skip_serializing_if = "Option::is_none")]
        pub tiering: Option<TieringSettings>,
    }

    /// Moves older segments to the broker's `--archive`.
    pub struct TieringSettings {
        /// Default: `true` if `max_age_ms` is given.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub enabled: Option<bool>,
        /// How long a segment stays on the local disk after its newest record. Default 1 day.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub max_age_ms: Option<u64>,
    }

    pub struct RetentionSettings {
        /// Default 7 days, or 100 years with `cleanup: compact`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub max_age_ms: Option<u64>,
        /// For each partition. Default 10 GiB.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub max_bytes: Option<u64>,
    }
}

setters!(StreamSettings {
    partitions: u32,
    retention: RetentionSettings,
    when_full: WhenFull,
    cleanup: Cleanup,
    dedup_window_ms: u64,
    max_record_bytes: u64,
    segment_bytes: u64,
    durability_mode: DurabilityMode,
    replicas: u32,
    protected: bool,
    tombstone_grace_ms: u64,
    tiering: TieringSettings
});
setters!(TieringSettings { enabled: bool, max_age_ms: u64 });
setters!(RetentionSettings { max_age_ms: u64, max_bytes: u64 });

queries! {
    pub struct ListQuery {
        /// The `next_page` of the page before.
        pub page: Option<String>,
        /// In a list by name, only the entries that have this in theirs.
        pub search: Option<String>,
        /// Entries in a page. Default 100, at most 10,000.
        pub max_records: Option<u32>,
    }
}

setters!(ListQuery { max_records: u32; page: String, search: String });

responses! {
    pub struct StreamInfo {
        pub name: String,
        /// For `If-Match`. It changes whenever this is defined anew.
        pub etag: String,
        pub paused: bool,
        /// Never reused: a stream that is deleted and made again has another.
        pub id: u64,
        pub created_at: DateTime<Utc>,
        pub partitions: u32,
        pub retention: Retention,
        pub when_full: WhenFull,
        pub cleanup: Cleanup,
        pub dedup_window_ms: u64,
        pub max_record_bytes: u64,
        pub segment_bytes: u64,
        /// `null` if no floor has been chosen.
        pub durability_mode: Option<DurabilityMode>,
        pub replicas: u32,
        pub protected: bool,
        pub tombstone_grace_ms: u64,
        pub tiering: Tiering,
        /// The site that it is a replica of, until it is promoted.
        pub replica_of: Option<String>,
        pub records: u64,
        pub stored_bytes: u64,
        /// The part of `stored_bytes` that is in the archive.
        pub archived_bytes: u64,
        pub offsets: Vec<PartitionInfo>,
        /// Those whose unfinished records are kept against the limits, the largest first.
        pub holders: Vec<Holder>,
        /// The topic configs that were given through Kafka's protocol, and have no setting above.
        #[serde(default, skip_serializing_if = "std::collections::BTreeMap::is_empty")]
        pub kafka_configs: std::collections::BTreeMap<String, String>,
    }

    pub struct Holder {
        /// Such as `subscription:orders/mail`, `router:by-region` or `quarantine:orders`.
        pub component: String,
        /// An estimate.
        pub bytes: u64,
        /// Of `retention.max_bytes`, in the partition where it holds the most. At 1, publishers are refused.
        pub share: f64,
    }

    pub struct Tiering {
        pub enabled: bool,
        pub max_age_ms: u64,
    }

    pub struct Retention {
        pub max_age_ms: u64,
        pub max_bytes: u64,
    }

    pub struct PartitionInfo {
        pub partition: u32,
        /// The shard that it is in.
        pub shard: u32,
        /// In a cluster, the node that leads that. Any other passes a request on to it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub leader: Option<String>,
        pub first_offset: u64,
        /// The offset that the next record will get.
        pub end_offset: u64,
        pub stored_bytes: u64,
    }

    pub struct StreamList {
        pub streams: Vec<StreamInfo>,
        /// `null` on the last page.
        pub next_page: Option<String>,
    }
}

queries! {
    pub struct StreamUpdateQuery {
        /// The change is refused with 412 if its limits would remove more records at once.
        pub max_removed_records: Option<u64>,
    }
}

setters!(StreamUpdateQuery { max_removed_records: u64 });
