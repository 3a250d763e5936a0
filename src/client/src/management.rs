//! One call for each route that watches or steers the flow of messages.

use mq_api::{
    Attention, AttentionQuery, ComponentList, ControlCommand, ControlOutcome, DetourInfo,
    DetourList, DetourSettings, History, HistoryQuery, HistoryStep, ListQuery, MessageList,
    MessageQuery, NewRecord, NewStep, Overview, OverviewQuery, ProbeInfo, ProbeList, ProbeSettings,
    ProxyInfo, ProxyList, ProxyReply, ProxySettings, ReplayInfo, ReplayList, ReplayRequest,
    TapInfo, TapList, TapSettings, TestResult, Trace, TraceQuery,
};
use reqwest::Method;

use crate::{Client, Error};

const LONGEST_TIMEOUT_MS: u64 = 24 * 60 * 60 * 1000;

impl Client {
    /// Ends once the command is in force.
    pub async fn control(&self, command: &ControlCommand) -> Result<ControlOutcome, Error> {
        self.transport
            .call(Method::POST, &["v1", "control", "commands"])
            .json(command)
            .answer()
            .await
    }

    pub async fn overview(&self, query: &OverviewQuery) -> Result<Overview, Error> {
        self.transport.call(Method::GET, &["v1", "overview"]).query(query).answer().await
    }

    /// What needs attention, the gravest first.
    pub async fn attention(&self, query: &AttentionQuery) -> Result<Attention, Error> {
        self.transport.call(Method::GET, &["v1", "attention"]).query(query).answer().await
    }

    pub async fn components(&self, query: &ListQuery) -> Result<ComponentList, Error> {
        self.transport
            .call(Method::GET, &["v1", "control", "components"])
            .query(query)
            .answer()
            .await
    }

    /// Creates a tap, or replaces its settings.
    pub async fn put_tap(&self, name: &str, settings: &TapSettings) -> Result<TapInfo, Error> {
        self.transport.call(Method::PUT, &["v1", "taps", name]).json(settings).answer().await
    }

    pub async fn tap(&self, name: &str) -> Result<TapInfo, Error> {
        self.transport.call(Method::GET, &["v1", "taps", name]).answer().await
    }

    pub async fn taps(&self, query: &ListQuery) -> Result<TapList, Error> {
        self.transport.call(Method::GET, &["v1", "taps"]).query(query).answer().await
    }

    pub async fn delete_tap(&self, name: &str) -> Result<(), Error> {
        self.transport.call(Method::DELETE, &["v1", "taps", name]).send().await.map(drop)
    }

    /// Creates a detour, or replaces its settings.
    pub async fn put_detour(
        &self,
        name: &str,
        settings: &DetourSettings,
    ) -> Result<DetourInfo, Error> {
        self.transport.call(Method::PUT, &["v1", "detours", name]).json(settings).answer().await
    }

    pub async fn detour(&self, name: &str) -> Result<DetourInfo, Error> {
        self.transport.call(Method::GET, &["v1", "detours", name]).answer().await
    }

    pub async fn detours(&self, query: &ListQuery) -> Result<DetourList, Error> {
        self.transport.call(Method::GET, &["v1", "detours"]).query(query).answer().await
    }

    pub async fn delete_detour(&self, name: &str) -> Result<(), Error> {
        self.transport.call(Method::DELETE, &["v1", "detours", name]).send().await.map(drop)
    }

    /// Creates a proxy, or replaces its settings.
    pub async fn put_proxy(
        &self,
        name: &str,
        settings: &ProxySettings,
    ) -> Result<ProxyInfo, Error> {
        self.transport.call(Method::PUT, &["v1", "proxies", name]).json(settings).answer().await
    }

    pub async fn proxy(&self, name: &str) -> Result<ProxyInfo, Error> {
        self.transport.call(Method::GET, &["v1", "proxies", name]).answer().await
    }

    pub async fn proxies(&self, query: &ListQuery) -> Result<ProxyList, Error> {
        self.transport.call(Method::GET, &["v1", "proxies"]).query(query).answer().await
    }

    pub async fn delete_proxy(&self, name: &str) -> Result<(), Error> {
        self.transport.call(Method::DELETE, &["v1", "proxies", name]).send().await.map(drop)
    }

    /// Creates a probe, or replaces its settings.
    pub async fn put_probe(
        &self,
        name: &str,
        settings: &ProbeSettings,
    ) -> Result<ProbeInfo, Error> {
        self.transport.call(Method::PUT, &["v1", "probes", name]).json(settings).answer().await
    }

    pub async fn probe(&self, name: &str) -> Result<ProbeInfo, Error> {
        self.transport.call(Method::GET, &["v1", "probes", name]).answer().await
    }

    pub async fn probes(&self, query: &ListQuery) -> Result<ProbeList, Error> {
        self.transport.call(Method::GET, &["v1", "probes"]).query(query).answer().await
    }

    pub async fn delete_probe(&self, name: &str) -> Result<(), Error> {
        self.transport.call(Method::DELETE, &["v1", "probes", name]).send().await.map(drop)
    }

    pub async fn replay(&self, name: &str) -> Result<ReplayInfo, Error> {
        self.transport.call(Method::GET, &["v1", "replays", name]).answer().await
    }

    pub async fn replays(&self, query: &ListQuery) -> Result<ReplayList, Error> {
        self.transport.call(Method::GET, &["v1", "replays"]).query(query).answer().await
    }

    pub async fn delete_replay(&self, name: &str) -> Result<(), Error> {
        self.transport.call(Method::DELETE, &["v1", "replays", name]).send().await.map(drop)
    }

    /// Publishes a request to a proxy, and waits for the reply for as long as the proxy's timeout.
    pub async fn request(&self, proxy: &str, record: &NewRecord) -> Result<ProxyReply, Error> {
        self.transport
            .call(Method::POST, &["v1", "proxies", proxy, "request"])
            .json(record)
            .waiting(Some(LONGEST_TIMEOUT_MS))
            .answer()
            .await
    }

    /// Sends a test message. A failed test is not an `Err`: check its `status`.
    pub async fn send_test(&self, test: &ProbeSettings) -> Result<TestResult, Error> {
        self.transport
            .call(Method::POST, &["v1", "test-messages"])
            .json(test)
            .waiting(test.deadline_ms.map(|ms| ms.saturating_mul(2)))
            .answer()
            .await
    }

    pub async fn start_replay(&self, request: &ReplayRequest) -> Result<ReplayInfo, Error> {
        self.transport.call(Method::POST, &["v1", "replays"]).json(request).answer().await
    }

    pub async fn cancel_replay(&self, id: &str) -> Result<ReplayInfo, Error> {
        self.transport.call(Method::POST, &["v1", "replays", id, "cancel"]).answer().await
    }

    pub async fn search(&self, query: &MessageQuery) -> Result<MessageList, Error> {
        self.transport.call(Method::GET, &["v1", "messages"]).query(query).answer().await
    }

    /// The histories of a message and of its whole conversation.
    pub async fn trace(&self, query: &TraceQuery) -> Result<Trace, Error> {
        self.transport.call(Method::GET, &["v1", "trace"]).query(query).answer().await
    }

    pub async fn history(&self, message_id: &str, query: &HistoryQuery) -> Result<History, Error> {
        self.transport
            .call(Method::GET, &["v1", "messages", message_id, "history"])
            .query(query)
            .answer()
            .await
    }

    /// Adds a step of the application's own to a message's history.
    pub async fn add_step(&self, message_id: &str, step: &NewStep) -> Result<HistoryStep, Error> {
        self.transport
            .call(Method::POST, &["v1", "messages", message_id, "history"])
            .json(step)
            .answer()
            .await
    }
}
