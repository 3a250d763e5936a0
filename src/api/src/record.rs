//! Records, as they are published and as they are read back.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

use chrono::{DateTime, Utc};

use crate::shapes::present;

requests! {
    /// A record to publish. It has exactly one of `payload` and `payload_base64`.
    pub struct NewRecord {
        /// A string or any JSON value, which reads back as it was sent. `null` is a tombstone.
        #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
        #[cfg_attr(feature = "openapi", schema(value_type = Value))]
        pub payload: Option<Box<RawValue>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub payload_base64: Option<String>,
        /// A repeat within the stream's dedup window stores nothing. The broker gives one if absent.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub message_id: Option<String>,
        /// Records with the same key go to the same partition.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub key: Option<String>,
        /// A dotted name for filters to match, such as `orders.created.eu`.
        #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
        pub record_type: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub correlation_id: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub reply_to: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub headers: Option<BTreeMap<String, String>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub partition: Option<u32>,
        /// Store the record only if it gets this offset.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub expected_offset: Option<u64>,
        /// 0 to 9, where 9 is first.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub priority: Option<u8>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub delay_ms: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub deliver_at: Option<DateTime<Utc>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub ttl_ms: Option<u64>,
        /// A service sets it on what it publishes because of a test message, which is then one too.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub test: Option<bool>,
    }
}

setters!(NewRecord {
    partition: u32, expected_offset: u64, priority: u8, delay_ms: u64, deliver_at: DateTime<Utc>, ttl_ms: u64, test: bool;
    message_id: String, key: String, record_type: String, correlation_id: String, reply_to: String
});

payload_makers!(NewRecord);

impl NewRecord {
    pub fn tombstone() -> Self {
        Self { payload: Some(RawValue::NULL.to_owned()), ..Self::default() }
    }
}

responses! {
    /// A stored record. It has `payload` or `payload_base64`, whichever it was published with.
    pub struct Record {
        /// Only in the results of a search.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub stream: Option<String>,
        /// The exact key, if a Kafka client gave one that is not UTF-8.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub key_base64: Option<String>,
        /// The time that a Kafka client gave it.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub producer_timestamp: Option<DateTime<Utc>>,
        /// It is a test message.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        pub test: bool,
        /// It is in quarantine. Only a search and the quarantine show such a record.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        pub quarantined: bool,
        pub partition: u32,
        pub offset: u64,
        /// When the broker stored it. It never goes back within a partition.
        pub timestamp: DateTime<Utc>,
        pub message_id: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub key: Option<String>,
        #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
        pub record_type: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub correlation_id: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub reply_to: Option<String>,
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        pub headers: BTreeMap<String, String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub priority: Option<u8>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub delay_ms: Option<u64>,
        /// Present on every delayed record.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub deliver_at: Option<DateTime<Utc>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub ttl_ms: Option<u64>,
        /// For a copy: each step that brought it here, oldest first.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub hops: Vec<Hop>,
        #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
        #[cfg_attr(feature = "openapi", schema(value_type = Value))]
        pub payload: Option<Box<RawValue>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub payload_base64: Option<String>,
    }

    /// Who copied a record, and from where.
    pub struct Hop {
        pub step: Step,
        /// The name of what made the copy, such as a router.
        pub component: String,
        pub stream: String,
        pub partition: u32,
        pub offset: u64,
        /// When the record was stored there.
        pub timestamp: DateTime<Utc>,
    }
}

payload_readers!(Record);

impl Record {
    pub fn is_tombstone(&self) -> bool {
        self.payload.as_ref().is_some_and(|payload| payload.get() == "null")
    }
}

words! {
    /// Something that happened to a record.
    Step {
        Published = "published",
        Detoured = "detoured",
        Quarantined = "quarantined",
        Routed = "routed",
        Tapped = "tapped",
        Proxied = "proxied",
        Replayed = "replayed",
        Replicated = "replicated",
        Purged = "purged",
        Delivered = "delivered",
        Acked = "acked",
        Nacked = "nacked",
        Released = "released",
        Rejected = "rejected",
        LeaseExpired = "lease_expired",
        Expired = "expired",
        /// It made room in an AMQP queue that was too long.
        Overflowed = "overflowed",
        /// It went to an AMQP queue's dead-letter exchange.
        DeadLetterForwarded = "dead_letter_forwarded",
        DeadLettered = "dead_lettered",
        Redriven = "redriven",
        Cancelled = "cancelled",
        Rescheduled = "rescheduled",
        /// It came from an MQTT broker.
        Bridged = "bridged",
        Discarded = "discarded",
        /// Retention removed it, or it was damaged, before it was settled.
        Lost = "lost",
        #[default]
        Unknown = "unknown",
    } else Unknown
}
