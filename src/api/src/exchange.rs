//! AMQP's exchanges, their bindings, and the streams that are its queues.

/// As in AMQP, such as `{"x-message-ttl": 60000}`.
pub type Arguments = serde_json::Map<String, serde_json::Value>;

requests! {
    /// None of these can be changed afterwards.
    pub struct ExchangeSettings {
        /// `direct`, `fanout`, `topic`, `headers` or `x-delayed-message`. Default `direct`.
        #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
        pub exchange_type: Option<String>,
        /// Default true. It lasts either way, but a client has to declare it with the same value.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub durable: Option<bool>,
        /// It is deleted with the last of its bindings.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub auto_delete: Option<bool>,
        /// Only other exchanges can send to it.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub internal: Option<bool>,
        #[serde(skip_serializing_if = "Option::is_none")]
        #[cfg_attr(feature = "openapi", schema(value_type = Option<Object>))]
        pub arguments: Option<Arguments>,
    }

    /// It leads to a queue or to an exchange.
    pub struct ExchangeBinding {
        /// A queue, or any stream.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub queue: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub exchange: Option<String>,
        /// Default: the empty one.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub routing_key: Option<String>,
        /// What a headers exchange matches.
        #[serde(skip_serializing_if = "Option::is_none")]
        #[cfg_attr(feature = "openapi", schema(value_type = Option<Object>))]
        pub arguments: Option<Arguments>,
    }

    /// None of these can be changed afterwards.
    pub struct QueueSettings {
        /// Default true. It lasts either way, but a client has to declare it with the same value.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub durable: Option<bool>,
        /// Refuse unless a stream of its name exists already, and so would outlast it.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub adopted: Option<bool>,
        /// It is deleted with the last of its AMQP consumers.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub auto_delete: Option<bool>,
        #[serde(skip_serializing_if = "Option::is_none")]
        #[cfg_attr(feature = "openapi", schema(value_type = Option<Object>))]
        pub arguments: Option<Arguments>,
    }
}

setters!(ExchangeSettings { durable: bool, auto_delete: bool, internal: bool, arguments: Arguments; exchange_type: String });
setters!(ExchangeBinding { arguments: Arguments; queue: String, exchange: String, routing_key: String });
setters!(QueueSettings { durable: bool, adopted: bool, auto_delete: bool, arguments: Arguments });

responses! {
    pub struct ExchangeInfo {
        pub name: String,
        #[serde(rename = "type")]
        pub exchange_type: String,
        pub durable: bool,
        pub auto_delete: bool,
        pub internal: bool,
        #[cfg_attr(feature = "openapi", schema(value_type = Object))]
        pub arguments: Arguments,
        /// Every tenant has it, as `amq.topic`.
        pub built_in: bool,
        /// How many lead from it.
        pub bindings: u64,
    }

    pub struct ExchangeList {
        pub exchanges: Vec<ExchangeInfo>,
        /// `null` on the last page.
        pub next_page: Option<String>,
    }

    pub struct ExchangeBindingInfo {
        pub source: String,
        pub queue: Option<String>,
        pub exchange: Option<String>,
        pub routing_key: String,
        #[cfg_attr(feature = "openapi", schema(value_type = Object))]
        pub arguments: Arguments,
        /// Its queue is exclusive or auto-delete.
        pub temporary: bool,
    }

    pub struct ExchangeBindingList {
        pub bindings: Vec<ExchangeBindingInfo>,
        /// `null` on the last page.
        pub next_page: Option<String>,
    }

    pub struct QueueInfo {
        pub name: String,
        /// The same as `name`, unless a stream can't have that. Its subscription is `amqp`.
        pub stream: String,
        /// `classic`, `quorum` or `stream`.
        #[serde(rename = "type")]
        pub queue_type: String,
        pub durable: bool,
        pub exclusive: bool,
        pub auto_delete: bool,
        #[cfg_attr(feature = "openapi", schema(value_type = Object))]
        pub arguments: Arguments,
        /// Its stream was there before it, and stays if it is deleted.
        pub adopted: bool,
        /// Over AMQP.
        pub consumers: u64,
        pub ready: u64,
        pub delayed: u64,
        pub in_flight: u64,
    }

    pub struct QueueList {
        pub queues: Vec<QueueInfo>,
        /// `null` on the last page.
        pub next_page: Option<String>,
    }
}
