//! Transactions: publishing and settling all or nothing, and looking at those of Kafka's producers.

use chrono::{DateTime, Utc};

use crate::{BatchReceipt, NewRecord};

words! {
    /// What becomes of a delivery, as at the route of that name.
    SettleAction {
        #[default]
        Ack = "ack",
        Nack = "nack",
        Reject = "reject",
        Release = "release",
    }
}

words! {
    /// That of an id's latest transaction.
    TransactionState {
        /// Its producer has begun none yet.
        Empty = "empty",
        Open = "open",
        /// It is decided, and some partitions do not know yet.
        Committing = "committing",
        Aborting = "aborting",
        Committed = "committed",
        Aborted = "aborted",
        #[default]
        Unknown = "unknown",
    } else Unknown
}

requests! {
    /// At most 10,000 records and deliveries together.
    pub struct TransactionRequest {
        /// Each stream once.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub publish: Vec<TransactionPublish>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub settle: Vec<TransactionSettle>,
    }

    pub struct TransactionPublish {
        pub stream: String,
        pub records: Vec<NewRecord>,
    }

    pub struct TransactionSettle {
        pub stream: String,
        pub subscription: String,
        /// If any is stale, the whole transaction is refused.
        pub delivery_ids: Vec<String>,
        /// Default `ack`.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub action: Option<SettleAction>,
        /// For `nack` and `reject`.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub reason: Option<String>,
        /// For `nack`, in place of the subscription's backoff.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub delay_ms: Option<u64>,
    }
}

impl TransactionRequest {
    /// Adds a record for `stream`.
    #[must_use]
    pub fn publish(mut self, stream: &str, record: NewRecord) -> Self {
        match self.publish.iter_mut().find(|it| it.stream == stream) {
            Some(known) => known.records.push(record),
            None => self
                .publish
                .push(TransactionPublish { stream: stream.to_owned(), records: vec![record] }),
        }
        self
    }

    /// Adds a delivery to settle.
    #[must_use]
    pub fn settle(
        mut self,
        (stream, subscription): (&str, &str),
        action: SettleAction,
        delivery_id: impl Into<String>,
    ) -> Self {
        self.settle.push(TransactionSettle {
            stream: stream.to_owned(),
            subscription: subscription.to_owned(),
            delivery_ids: vec![delivery_id.into()],
            action: Some(action),
            ..TransactionSettle::default()
        });
        self
    }
}

responses! {
    pub struct TransactionReceipt {
        /// What traces call it while it is open.
        pub id: String,
        /// In the order of the request.
        pub publish: Vec<BatchReceipt>,
        /// How many deliveries were settled.
        pub settled: u64,
    }

    /// A transactional id, and its latest transaction.
    pub struct TransactionInfo {
        pub id: String,
        pub state: TransactionState,
        pub principal: String,
        pub producer_epoch: u32,
        pub timeout_ms: u64,
        /// `null` while it is `empty`.
        pub started_at: Option<DateTime<Utc>>,
        /// `producer`, `fenced`, `timeout` or `operator`.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub aborted_by: Option<String>,
        /// Where it has records, offsets or deliveries.
        pub streams: Vec<TransactionStream>,
    }

    pub struct TransactionStream {
        pub stream: String,
        pub partitions: Vec<u32>,
    }

    pub struct TransactionList {
        /// Those that are under way first, the oldest first, and then the rest by id.
        pub transactions: Vec<TransactionInfo>,
        /// `null` on the last page.
        pub next_page: Option<String>,
    }
}
