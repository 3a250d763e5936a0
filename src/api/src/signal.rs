//! Signals: live messages that are not stored.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde_json::value::RawValue;

use crate::shapes::present;

requests! {
    /// It has at most one of `payload` and `payload_base64`, of at most 1 MiB.
    pub struct NewSignal {
        #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
        #[cfg_attr(feature = "openapi", schema(value_type = Value))]
        pub payload: Option<Box<RawValue>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub payload_base64: Option<String>,
        /// The subject on which the sender listens for an answer.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub reply_to: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub correlation_id: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub headers: Option<BTreeMap<String, String>>,
    }
}

setters!(NewSignal { ; reply_to: String, correlation_id: String });
payload_makers!(NewSignal);

responses! {
    pub struct SignalReceipt {
        /// How many listeners it was handed to. With none, it is gone.
        pub listeners: u64,
    }

    pub struct Signal {
        pub subject: String,
        pub timestamp: DateTime<Utc>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub reply_to: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub correlation_id: Option<String>,
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        pub headers: BTreeMap<String, String>,
        #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
        #[cfg_attr(feature = "openapi", schema(value_type = Value))]
        pub payload: Option<Box<RawValue>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub payload_base64: Option<String>,
    }
}

payload_readers!(Signal);
