//! Publishing one record or a batch.

use crate::{DurabilityMode, ErrorDetail, NewRecord};

/// One record, and how safe it must be.
#[derive(Clone, Debug, Default, serde::Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct PublishRequest {
    #[serde(flatten)]
    pub record: NewRecord,
    /// The least that is acceptable. Default `quorum`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub durability_mode: Option<DurabilityMode>,
}

setters!(PublishRequest { durability_mode: DurabilityMode });

impl From<NewRecord> for PublishRequest {
    fn from(record: NewRecord) -> Self {
        Self { record, durability_mode: None }
    }
}

requests! {
    pub struct BatchRequest {
        /// 1 to 10,000 records. Those for one partition are stored together or not at all.
        pub records: Vec<NewRecord>,
        /// The least that is acceptable. Default `quorum`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub durability_mode: Option<DurabilityMode>,
        #[serde(default, deserialize_with = "crate::shapes::object", skip_serializing_if = "Option::is_none")]
        pub producer: Option<ProducerSequence>,
    }

    /// Names a batch, so that sending it again stores nothing twice.
    pub struct ProducerSequence {
        pub id: String,
        /// Any number that this producer has not used for another batch.
        pub sequence: u64,
        /// The partition for records that have no `partition`, `key` or `message_id`. Any number is
        /// taken, modulo the stream's partitions. Without it, the broker picks one.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub partition: Option<u32>,
    }
}

setters!(BatchRequest { durability_mode: DurabilityMode, producer: ProducerSequence });

impl From<Vec<NewRecord>> for BatchRequest {
    fn from(records: Vec<NewRecord>) -> Self {
        Self { records, ..Self::default() }
    }
}

impl ProducerSequence {
    pub fn new(id: impl Into<String>, sequence: u64) -> Self {
        Self { id: id.into(), sequence, partition: None }
    }
}

responses! {
    pub struct PublishReceipt {
        pub stream: String,
        pub partition: u32,
        pub offset: u64,
        pub next_offset: u64,
        pub message_id: String,
        pub payload_bytes: u64,
        /// What was achieved.
        pub durability_mode: DurabilityMode,
        /// Whether the record had been stored before, at `offset`.
        pub duplicate: bool,
        /// A detour has set it aside.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        pub quarantined: bool,
    }

    pub struct BatchReceipt {
        pub stream: String,
        pub durability_mode: DurabilityMode,
        /// In the order of the request.
        pub records: Vec<RecordReceipt>,
    }

    /// Has `offset` and `message_id`, or in a 207 answer perhaps `error` instead.
    pub struct RecordReceipt {
        pub partition: u32,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub offset: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub message_id: Option<String>,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        pub duplicate: bool,
        /// A detour has set it aside.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        pub quarantined: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub error: Option<ErrorDetail>,
    }
}
