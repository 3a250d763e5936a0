//! Bridges between streams and an MQTT broker.

use mq_api::{BridgeInfo, BridgeList, BridgeSettings, ListQuery};
use reqwest::Method;

use crate::{Client, Error};

impl Client {
    /// Creates a bridge, or replaces its settings.
    pub async fn put_bridge(
        &self,
        name: &str,
        settings: &BridgeSettings,
    ) -> Result<BridgeInfo, Error> {
        self.transport.call(Method::PUT, &["v1", "bridges", name]).json(settings).answer().await
    }

    pub async fn bridge(&self, name: &str) -> Result<BridgeInfo, Error> {
        self.transport.call(Method::GET, &["v1", "bridges", name]).answer().await
    }

    pub async fn bridges(&self, query: &ListQuery) -> Result<BridgeList, Error> {
        self.transport.call(Method::GET, &["v1", "bridges"]).query(query).answer().await
    }

    pub async fn delete_bridge(&self, name: &str) -> Result<(), Error> {
        self.transport.call(Method::DELETE, &["v1", "bridges", name]).send().await.map(drop)
    }
}
