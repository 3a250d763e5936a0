//! The streaming sessions. A publishing session's messages are those of [`crate::BatchRequest`].

use crate::{
    Delivery, ErrorDetail, ExtendRequest, NackRequest, RejectRequest, SettleRequest, SettleResponse,
};

queries! {
    pub struct PublishSessionQuery {
        /// After a failure, store nothing later in any partition, and not only in the failed ones.
        /// A stream with several partitions then syncs once for each batch.
        pub strict_order: Option<bool>,
    }

    pub struct ConsumeSessionQuery {
        pub consumer_id: String,
    }
}

setters!(PublishSessionQuery { strict_order: bool });

requests! {
    /// What a worker sends. Besides `credit` it has one field at most.
    pub struct WorkerMessage {
        /// How many more deliveries the broker may push.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub credit: Option<u32>,
        #[serde(default, deserialize_with = "crate::shapes::object", skip_serializing_if = "Option::is_none")]
        pub ack: Option<SettleRequest>,
        #[serde(default, deserialize_with = "crate::shapes::object", skip_serializing_if = "Option::is_none")]
        pub nack: Option<NackRequest>,
        #[serde(default, deserialize_with = "crate::shapes::object", skip_serializing_if = "Option::is_none")]
        pub extend: Option<ExtendRequest>,
        #[serde(default, deserialize_with = "crate::shapes::object", skip_serializing_if = "Option::is_none")]
        pub release: Option<SettleRequest>,
        #[serde(default, deserialize_with = "crate::shapes::object", skip_serializing_if = "Option::is_none")]
        pub reject: Option<RejectRequest>,
    }
}

setters!(WorkerMessage {
    credit: u32,
    ack: SettleRequest,
    nack: NackRequest,
    extend: ExtendRequest,
    release: SettleRequest,
    reject: RejectRequest
});

responses! {
    /// What a worker is sent: `deliveries` with `lease_ms`, or one of the other fields.
    pub struct WorkerEvent {
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub deliveries: Vec<Delivery>,
        /// How long the deliveries are leased for.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub lease_ms: Option<u64>,
        /// The answer to the oldest settlement that has had none.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub settled: Option<SettleResponse>,
        /// In place of `settled`. The session goes on.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub not_settled: Option<ErrorDetail>,
        /// Why the session ends.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub error: Option<ErrorDetail>,
    }
}
