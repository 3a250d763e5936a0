//! Receiving deliveries and settling them.

use chrono::{DateTime, Utc};

use crate::Record;

requests! {
    pub struct ReceiveRequest {
        pub consumer_id: String,
        /// Default 100, at most 10,000. A page also ends at 8 MiB.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub max_records: Option<u32>,
        /// How long to wait if there is no record. At most 5 minutes.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub wait_ms: Option<u64>,
        /// Deliveries to acknowledge first, which saves a round trip.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub ack: Option<Vec<String>>,
    }

    /// For `ack` and `release`.
    pub struct SettleRequest {
        /// At most 10,000.
        pub delivery_ids: Vec<String>,
    }

    pub struct NackRequest {
        pub delivery_ids: Vec<String>,
        /// Its first 1 KiB is kept.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub reason: Option<String>,
        /// The wait until the next attempt, instead of the subscription's backoff.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub delay_ms: Option<u64>,
    }

    pub struct ExtendRequest {
        pub delivery_ids: Vec<String>,
        /// How long from now. Default: the subscription's `lease_ms`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub lease_ms: Option<u64>,
    }

    pub struct RejectRequest {
        pub delivery_ids: Vec<String>,
        /// Its first 1 KiB is kept.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub reason: Option<String>,
    }
}

setters!(ReceiveRequest { max_records: u32, wait_ms: u64, ack: Vec<String> });
setters!(NackRequest { delay_ms: u64; reason: String });
setters!(ExtendRequest { lease_ms: u64 });
setters!(RejectRequest { ; reason: String });

impl ReceiveRequest {
    pub fn new(consumer_id: impl Into<String>) -> Self {
        Self { consumer_id: consumer_id.into(), ..Self::default() }
    }
}

macro_rules! from_delivery_ids {
    ($($request:ty),+) => {$(
        impl $request {
            pub fn new(delivery_ids: impl IntoIterator<Item = impl Into<String>>) -> Self {
                crate::build!(Self { delivery_ids: delivery_ids.into_iter().map(Into::into).collect() })
            }
        }
    )+};
}

from_delivery_ids!(SettleRequest, NackRequest, ExtendRequest, RejectRequest);

words! {
    DeliveryState {
        /// Leased to a consumer.
        InFlight = "in_flight",
        /// Its last attempt failed, and the next has not begun.
        Retrying = "retrying",
        /// Before its first attempt: it holds its key, or was released or redriven.
        Waiting = "waiting",
        /// Only for asking: in any of those states, with records of its key behind it.
        Blocking = "blocking",
        #[default]
        Unknown = "unknown",
    } else Unknown
}

queries! {
    pub struct DeliveryQuery {
        /// Default: all states.
        pub state: Option<DeliveryState>,
        /// Only what this consumer holds.
        pub consumer_id: Option<String>,
        /// The `next_page` of the page before.
        pub page: Option<String>,
        /// Default 100, at most 10,000.
        pub max_records: Option<u32>,
    }
}

setters!(DeliveryQuery { state: DeliveryState, max_records: u32; consumer_id: String, page: String });

responses! {
    pub struct ReceiveResponse {
        /// The consumer is paused, which is why the page is empty.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        pub paused: bool,
        pub deliveries: Vec<Delivery>,
        /// Those in `ack` that were not leased any more.
        pub stale: Vec<String>,
        /// How long the deliveries are leased for.
        pub lease_ms: u64,
    }

    pub struct Delivery {
        /// It names this attempt only.
        pub delivery_id: String,
        /// From 1.
        pub attempt: u32,
        pub record: Record,
    }

    pub struct SettleResponse {
        pub accepted: u64,
        /// Those that name no live lease: it was settled before, or ran out. They changed nothing.
        pub stale: Vec<String>,
    }

    pub struct DeliveryList {
        pub deliveries: Vec<DeliveryInfo>,
        /// `null` on the last page.
        pub next_page: Option<String>,
    }

    /// A record that the subscription has taken on and not settled.
    pub struct DeliveryInfo {
        pub state: DeliveryState,
        pub partition: u32,
        pub offset: u64,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub message_id: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub key: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub delivery_id: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub consumer_id: Option<String>,
        /// The attempts that have begun.
        pub attempt: u32,
        /// How long it has been in this state.
        pub age_ms: u64,
        /// When its lease or its wait ends.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub until: Option<DateTime<Utc>>,
        /// Why its last attempt failed.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub reason: Option<String>,
        /// The records of its key that wait for it.
        pub blocked_records: u64,
    }
}
