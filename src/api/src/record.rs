//! Records, as they are published and as they are read back.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Deserializer, Serialize, de::DeserializeOwned};
use serde_json::value::{RawValue, to_raw_value};

use chrono::{DateTime, Utc};

/// Keeps `"payload": null`, which is a tombstone, apart from no payload at all.
fn present<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Box<RawValue>>, D::Error> {
    Deserialize::deserialize(deserializer).map(Some)
}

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
    }
}

setters!(NewRecord {
    partition: u32, expected_offset: u64, priority: u8, delay_ms: u64, deliver_at: DateTime<Utc>, ttl_ms: u64;
    message_id: String, key: String, record_type: String, correlation_id: String, reply_to: String
});

impl NewRecord {
    pub fn text(text: impl AsRef<str>) -> Self {
        Self { payload: to_raw_value(text.as_ref()).ok(), ..Self::default() }
    }

    pub fn json(value: &impl Serialize) -> serde_json::Result<Self> {
        Ok(Self { payload: Some(to_raw_value(value)?), ..Self::default() })
    }

    /// JSON that is already text. It is checked, and kept digit for digit.
    pub fn raw_json(json: impl Into<String>) -> serde_json::Result<Self> {
        Ok(Self { payload: Some(RawValue::from_string(json.into())?), ..Self::default() })
    }

    pub fn bytes(bytes: impl AsRef<[u8]>) -> Self {
        Self { payload_base64: Some(BASE64_STANDARD.encode(bytes)), ..Self::default() }
    }

    pub fn tombstone() -> Self {
        Self { payload: Some(RawValue::NULL.to_owned()), ..Self::default() }
    }

    /// Adds a header.
    #[must_use]
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.get_or_insert_default().insert(name.into(), value.into());
        self
    }
}

responses! {
    /// A stored record. It has `payload` or `payload_base64`, whichever it was published with.
    pub struct Record {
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
        #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
        #[cfg_attr(feature = "openapi", schema(value_type = Value))]
        pub payload: Option<Box<RawValue>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub payload_base64: Option<String>,
    }
}

impl Record {
    /// The payload, if it is a string.
    pub fn text(&self) -> Option<String> {
        serde_json::from_str(self.payload.as_ref()?.get()).ok()
    }

    /// The payload as a `T`. Bytes are parsed as JSON too.
    pub fn json<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        match &self.payload {
            Some(payload) => serde_json::from_str(payload.get()),
            None => serde_json::from_slice(&self.bytes()),
        }
    }

    /// The payload's bytes: a string's UTF-8, other JSON as it was sent, and none for a tombstone.
    pub fn bytes(&self) -> Vec<u8> {
        match (&self.payload, &self.payload_base64) {
            (_, Some(encoded)) => BASE64_STANDARD.decode(encoded).unwrap_or_default(),
            (Some(json), _) if !self.is_tombstone() => {
                self.text().unwrap_or_else(|| json.get().to_owned()).into_bytes()
            }
            _ => Vec::new(),
        }
    }

    pub fn is_tombstone(&self) -> bool {
        self.payload.as_ref().is_some_and(|payload| payload.get() == "null")
    }
}
