//! Bridges between streams and an MQTT broker.

use crate::{FlowState, StartAt};

words! {
    MqttVersion {
        #[default]
        V5 = "5",
        V3 = "3.1.1",
    }
}

requests! {
    /// It has exactly one of `to_stream` and `from_stream`.
    pub struct BridgeSettings {
        /// `mqtts://HOST:PORT`, or `mqtt://` without TLS. The host must be in the broker's `--mqtt-allow`.
        pub url: String,
        /// With `to_stream`: the filters to subscribe to. With `from_stream`: the one topic to publish to,
        /// in which `{key}` stands for a record's key. That is the default.
        #[serde(default, deserialize_with = "crate::shapes::one_or_many", skip_serializing_if = "Option::is_none")]
        pub topics: Option<Vec<String>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub to_stream: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub from_stream: Option<String>,
        /// With `from_stream`. Default `earliest`. It matters only when the bridge is created.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub start: Option<StartAt>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub version: Option<MqttVersion>,
        /// Default: a random one, which it keeps.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub client_id: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub username: Option<String>,
        /// It is never shown. If it is left out it stays, as long as `url`, `ca_cert` and `username` do.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub password: Option<String>,
        /// PEM. Default: the system's authorities.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub ca_cert: Option<String>,
        /// PEM.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub client_cert: Option<String>,
        /// PEM. It is never shown, and stays as `password` does.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub client_key: Option<String>,
    }
}

setters!(BridgeSettings { start: StartAt, version: MqttVersion; topics: Vec<String>, to_stream: String, from_stream: String,
    client_id: String, username: String, password: String, ca_cert: String, client_cert: String, client_key: String });

impl BridgeSettings {
    pub fn new(url: impl Into<String>) -> Self {
        Self { url: url.into(), ..Self::default() }
    }

    /// As it may be shown or logged.
    #[must_use]
    pub fn without_secrets(&self) -> Self {
        Self { password: None, client_key: None, ..self.clone() }
    }
}

responses! {
    pub struct BridgeInfo {
        pub name: String,
        /// For `If-Match`. It changes whenever this is defined anew.
        pub etag: String,
        pub url: String,
        pub topics: Vec<String>,
        pub to_stream: Option<String>,
        pub from_stream: Option<String>,
        /// The subscription of `from_stream` through which it sends.
        pub subscription: Option<String>,
        pub version: MqttVersion,
        /// If one was given.
        pub client_id: Option<String>,
        /// The client id by which the MQTT broker knows it.
        pub session: String,
        pub username: Option<String>,
        pub ca_cert: Option<String>,
        pub client_cert: Option<String>,
        pub state: FlowState,
        /// Why it is held.
        pub obstacle: Option<String>,
        pub connected: bool,
        /// Those that have crossed since the node that runs it began to.
        pub messages: u64,
        /// The records that it has still to send.
        pub lag: u64,
    }

    pub struct BridgeList {
        pub bridges: Vec<BridgeInfo>,
        /// `null` on the last page.
        pub next_page: Option<String>,
    }
}
