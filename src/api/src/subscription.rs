//! Subscriptions: their settings and their state.

use chrono::{DateTime, Utc};

use crate::{Filter, Retention, RetentionSettings, Step};

words! {
    /// Where a new subscription or router begins.
    StartAt {
        #[default]
        Earliest = "earliest",
        Latest = "latest",
    }
}

requests! {
    /// A field that is left out takes its default in a new subscription, and stays as it is otherwise.
    pub struct SubscriptionSettings {
        /// `earliest`, the default, or `latest`. It matters only when the subscription is created.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub start: Option<StartAt>,
        /// Which records it takes; `{}` is all. A change applies to those that it has neither delivered nor passed over.
        #[serde(default, deserialize_with = "crate::shapes::object", skip_serializing_if = "Option::is_none")]
        pub filter: Option<Filter>,
        /// How long a worker has a delivery, unless it extends it. Default 30 s.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub lease_ms: Option<u64>,
        /// After this many failed attempts a record is a dead letter. Default 5.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub max_deliveries: Option<u32>,
        /// The wait after each nack; the last repeats. Default 1 s, 10 s, 1 min, 10 min.
        #[serde(default, deserialize_with = "crate::shapes::one_or_many", skip_serializing_if = "Option::is_none")]
        pub backoff_ms: Option<Vec<u64>>,
        /// No extending takes a lease further than this from its delivery. Default 1 day.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub max_processing_ms: Option<u64>,
        /// Deliveries that all consumers together may hold. Default 10,000, at most 100,000.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub max_in_flight: Option<u32>,
        /// Deliveries that one consumer may hold. Default 10,000.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub prefetch: Option<u32>,
        /// One record of a key at a time, in order. It is fixed when the subscription is created.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub ordered_by_key: Option<bool>,
        /// Take turns between keys, so that none waits behind another's backlog.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub fair_by_key: Option<bool>,
        /// With `fair_by_key`: the deliveries that one key may have. Default 0, which is no limit.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub max_in_flight_per_key: Option<u32>,
        /// Post each record to an endpoint. `{}` ends that.
        #[serde(default, deserialize_with = "crate::shapes::object", skip_serializing_if = "Option::is_none")]
        pub push: Option<PushSettings>,
        /// Deliver test messages too.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub include_test: Option<bool>,
        /// Default `true`: its unfinished records stay, whatever the stream's limits say.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub holds_records: Option<bool>,
        /// Default `true`: a record whose TTL ends becomes a dead letter.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub dead_letter_expired: Option<bool>,
        /// The limits for its dead letters. Default 14 days, and 1 GiB a partition.
        #[serde(default, deserialize_with = "crate::shapes::object", skip_serializing_if = "Option::is_none")]
        pub dead_letter_retention: Option<RetentionSettings>,
        /// The limits for its record of deliveries, which traces show. Default 7 days, and 256 MiB a partition; 0 bytes keeps none.
        #[serde(default, deserialize_with = "crate::shapes::object", skip_serializing_if = "Option::is_none")]
        pub journal_retention: Option<RetentionSettings>,
    }

    pub struct PushSettings {
        /// Its host must be in the broker's `--webhook-allow`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub url: Option<String>,
        /// `whsec_` and 24 to 64 bytes in base64. Default: a random one, which the answer shows once.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub secret: Option<String>,
        /// The posts under way at a time. Default 10, at most 1,000.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub concurrency: Option<u32>,
        /// Default 15 s, at most 30 min.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub timeout_ms: Option<u64>,
    }
}

impl SubscriptionSettings {
    /// As they may be shown or logged.
    #[must_use]
    pub fn without_secrets(&self) -> Self {
        Self {
            push: self.push.clone().map(|it| PushSettings { secret: None, ..it }),
            ..self.clone()
        }
    }
}

setters!(PushSettings { concurrency: u32, timeout_ms: u64; url: String, secret: String });
setters!(SubscriptionSettings { fair_by_key: bool, max_in_flight_per_key: u32, push: PushSettings,
    start: StartAt, filter: Filter, lease_ms: u64, max_deliveries: u32, max_processing_ms: u64, max_in_flight: u32,
    prefetch: u32, ordered_by_key: bool, include_test: bool, holds_records: bool, dead_letter_expired: bool,
    dead_letter_retention: RetentionSettings, journal_retention: RetentionSettings;
    backoff_ms: Vec<u64>
});

queries! {
    pub struct JournalQuery {
        /// Default 0.
        pub partition: Option<u32>,
        /// A place in the journal, not in the stream. Default: its start.
        pub start_offset: Option<u64>,
        /// A page ends once its events are about this many records. Default 100.
        pub max_records: Option<u32>,
    }
}

setters!(JournalQuery { partition: u32, start_offset: u64, max_records: u32 });

responses! {
    pub struct SubscriptionInfo {
        pub name: String,
        /// For `If-Match`. It changes whenever this is defined anew.
        pub etag: String,
        /// `running`, `paused`, `throttled`, `held`, `failing` or `stalled`.
        pub state: String,
        /// Where the dead letters of each partition end, for a redrive or a discard of no later ones.
        pub dead_letter_end_offsets: Vec<u64>,
        pub paused: bool,
        pub throttled: bool,
        pub stream: String,
        /// Due, and waiting for a worker. It includes `blocked`.
        pub ready: u64,
        /// Behind another record of their key.
        pub blocked: u64,
        pub in_flight: u64,
        /// Not due yet. It includes `retrying`.
        pub delayed: u64,
        /// Waiting for a backoff to end.
        pub retrying: u64,
        pub dead_letters: u64,
        /// Those that it has passed because an operator holds them. It delivers them on release.
        pub quarantined: u64,
        /// The age of the oldest record that has been due and is not settled.
        pub oldest_age_ms: Option<u64>,
        /// Those that hold a delivery, or have asked for one within a minute.
        pub consumers: Vec<ConsumerInfo>,
        /// This and the next five count over the subscription's life.
        pub delivered: u64,
        pub acked: u64,
        pub expired: u64,
        pub dead_lettered: u64,
        /// Purged, damaged or, without `holds_records`, removed by retention before they were settled. With a filter it is an upper bound.
        pub lost: u64,
        /// Dead letters that `dead_letter_retention` removed.
        pub dead_letters_dropped: u64,
        /// The jobs that were cancelled while they waited here.
        pub cancelled: u64,
        pub start: StartAt,
        #[serde(default, deserialize_with = "Filter::from_newer")]
        pub filter: Filter,
        pub lease_ms: u64,
        pub max_deliveries: u32,
        pub backoff_ms: Vec<u64>,
        pub max_processing_ms: u64,
        pub max_in_flight: u32,
        pub prefetch: u32,
        pub ordered_by_key: bool,
        pub fair_by_key: bool,
        pub max_in_flight_per_key: u32,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub push: Option<PushInfo>,
        pub include_test: bool,
        pub holds_records: bool,
        pub dead_letter_expired: bool,
        pub dead_letter_retention: Retention,
        pub journal_retention: Retention,
    }

    pub struct PushInfo {
        /// A caller who may not manage the stream sees only its origin.
        pub url: String,
        pub concurrency: u32,
        pub timeout_ms: u64,
        /// Why it is holding back.
        pub obstacle: Option<String>,
        /// Only in the answer to the request for which it was drawn.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub secret: Option<String>,
    }

    pub struct ConsumerInfo {
        pub consumer_id: String,
        pub in_flight: u64,
    }

    pub struct SubscriptionList {
        pub subscriptions: Vec<SubscriptionInfo>,
        /// `null` on the last page.
        pub next_page: Option<String>,
    }

    pub struct JournalPage {
        pub events: Vec<JournalEvent>,
        /// The `start_offset` of the next page.
        pub next_offset: u64,
        pub end_of_journal: bool,
    }

    /// The same thing happening to several records of a partition.
    pub struct JournalEvent {
        pub at: DateTime<Utc>,
        pub step: Step,
        /// The records' offsets in the stream.
        pub offsets: Vec<u64>,
        pub attempt: u32,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub consumer_id: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub reason: Option<String>,
    }
}
