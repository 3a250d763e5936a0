//! One call for each route.

use std::{sync::Arc, time::Duration};

use mq_api::{
    BatchReceipt, BatchRequest, GroupList, Health, ListQuery, PublishReceipt, PublishRequest,
    REASON_HEADER, ReadQuery, ReadResponse, Readiness, RouterInfo, RouterList, RouterSettings,
    StreamInfo, StreamList, StreamSettings, SubscriptionList, TENANT_HEADER, TailQuery,
};
use reqwest::Method;

use crate::{
    ClientOptions, Error, Group, Producer, ProducerOptions, Subscription, Tail,
    transport::{Call, Transport},
};

/// A pool of connections to one broker. Clones share it.
#[derive(Clone, Debug)]
pub struct Client {
    pub(crate) transport: Arc<Transport>,
    pub(crate) retry_for: Duration,
}

impl Client {
    /// `url` is such as `http://127.0.0.1:9101`. No connection is made until the first call.
    pub fn new(url: &str) -> Result<Self, Error> {
        Self::with_options(url, ClientOptions::default())
    }

    pub fn with_options(url: &str, options: ClientOptions) -> Result<Self, Error> {
        Ok(Self {
            transport: Arc::new(Transport::new(url, &options)?),
            retry_for: options.retry_for,
        })
    }

    /// A client that acts in another tenant, which an administrator of the broker may.
    pub fn in_tenant(&self, tenant: &str) -> Result<Self, Error> {
        self.with_header(TENANT_HEADER, tenant)
    }

    /// A client whose changes have this reason in the audit log.
    pub fn with_reason(&self, reason: &str) -> Result<Self, Error> {
        self.with_header(REASON_HEADER, &reason.replace(char::is_control, " "))
    }

    /// A client that changes or deletes a definition only while that has `etag`, and otherwise fails
    /// with `precondition_failed`.
    pub fn if_match(&self, etag: &str) -> Result<Self, Error> {
        self.with_header("if-match", etag)
    }

    /// A client that creates definitions, and fails with `precondition_failed` where one exists.
    pub fn if_absent(&self) -> Result<Self, Error> {
        self.with_header("if-none-match", "*")
    }

    /// A client whose requests, and the records that they publish, belong to this W3C trace context.
    pub fn with_traceparent(&self, traceparent: &str) -> Result<Self, Error> {
        self.with_header("traceparent", traceparent)
    }

    /// A client that sends this W3C `tracestate` beside its `traceparent`.
    pub fn with_tracestate(&self, tracestate: &str) -> Result<Self, Error> {
        self.with_header("tracestate", tracestate)
    }

    fn with_header(&self, name: &str, value: &str) -> Result<Self, Error> {
        let mut transport = Transport::clone(&self.transport);
        transport.set_header(name, value)?;
        Ok(Self { transport: Arc::new(transport), ..*self })
    }

    /// The broker's scheme, host and port.
    pub fn url(&self) -> String {
        self.transport.origin()
    }

    pub(crate) fn on_stream(&self, method: Method, stream: &str, rest: &[&str]) -> Call<'_> {
        self.transport.call(method, &[&["v1", "streams", stream], rest].concat())
    }

    pub async fn health(&self) -> Result<Health, Error> {
        self.transport.call(Method::GET, &["health"]).answer().await
    }

    /// Fails with `unavailable` until the broker can serve.
    pub async fn ready(&self) -> Result<Readiness, Error> {
        self.transport.call(Method::GET, &["ready"]).answer().await
    }

    /// Prometheus text.
    pub async fn metrics(&self) -> Result<String, Error> {
        self.transport.call(Method::GET, &["metrics"]).text().await
    }

    /// The OpenAPI document, as JSON.
    pub async fn openapi(&self) -> Result<String, Error> {
        self.transport.call(Method::GET, &["v1", "openapi.json"]).text().await
    }

    /// Creates a stream. It is no error if the stream exists and agrees with `settings`.
    pub async fn create_stream(
        &self,
        stream: &str,
        settings: &StreamSettings,
    ) -> Result<StreamInfo, Error> {
        self.on_stream(Method::PUT, stream, &[]).json(settings).answer().await
    }

    pub async fn update_stream(
        &self,
        stream: &str,
        changes: &StreamSettings,
    ) -> Result<StreamInfo, Error> {
        self.on_stream(Method::PATCH, stream, &[]).json(changes).answer().await
    }

    /// As [`Self::update_stream`], but it fails with `precondition_failed` if the new limits would
    /// remove more than `max_removed_records` at once.
    pub async fn update_stream_within(
        &self,
        stream: &str,
        changes: &StreamSettings,
        max_removed_records: u64,
    ) -> Result<StreamInfo, Error> {
        let query = mq_api::StreamUpdateQuery::default().max_removed_records(max_removed_records);
        self.on_stream(Method::PATCH, stream, &[]).query(&query).json(changes).answer().await
    }

    pub async fn stream(&self, stream: &str) -> Result<StreamInfo, Error> {
        self.on_stream(Method::GET, stream, &[]).answer().await
    }

    pub async fn streams(&self, query: &ListQuery) -> Result<StreamList, Error> {
        self.transport.call(Method::GET, &["v1", "streams"]).query(query).answer().await
    }

    /// Deletes a stream with its records, groups and subscriptions.
    pub async fn delete_stream(&self, stream: &str) -> Result<(), Error> {
        self.on_stream(Method::DELETE, stream, &[]).send().await.map(drop)
    }

    /// Publishes a [`crate::NewRecord`], or a [`PublishRequest`] that also gives a durability mode.
    pub async fn publish(
        &self,
        stream: &str,
        record: impl Into<PublishRequest>,
    ) -> Result<PublishReceipt, Error> {
        self.on_stream(Method::POST, stream, &["records"]).json(&record.into()).answer().await
    }

    /// If only some partitions take their records this succeeds, and the others' receipts have `error`.
    pub async fn publish_batch(
        &self,
        stream: &str,
        batch: &BatchRequest,
    ) -> Result<BatchReceipt, Error> {
        self.on_stream(Method::POST, stream, &["records", "batch"]).json(batch).answer().await
    }

    /// Starts a producer. It must be called within a tokio runtime.
    pub fn producer(&self, stream: &str, options: ProducerOptions) -> Producer {
        Producer::start(self.clone(), stream.to_owned(), options)
    }

    pub async fn read(&self, stream: &str, query: &ReadQuery) -> Result<ReadResponse, Error> {
        self.on_stream(Method::GET, stream, &["records"])
            .query(query)
            .waiting(query.wait_ms)
            .answer()
            .await
    }

    /// Follows a stream. Once this has returned, no later record is missed.
    pub async fn tail(&self, stream: &str, query: TailQuery) -> Result<Tail, Error> {
        Tail::open(self.clone(), stream.to_owned(), query).await
    }

    pub async fn groups(&self, stream: &str, query: &ListQuery) -> Result<GroupList, Error> {
        self.on_stream(Method::GET, stream, &["groups"]).query(query).answer().await
    }

    /// A handle for the calls about one consumer group.
    pub fn group(&self, stream: &str, group: &str) -> Group {
        Group { client: self.clone(), stream: stream.into(), name: group.into() }
    }

    pub async fn subscriptions(
        &self,
        stream: &str,
        query: &ListQuery,
    ) -> Result<SubscriptionList, Error> {
        self.on_stream(Method::GET, stream, &["subscriptions"]).query(query).answer().await
    }

    /// A handle for the calls about one subscription.
    pub fn subscription(&self, stream: &str, subscription: &str) -> Subscription {
        Subscription { client: self.clone(), stream: stream.into(), name: subscription.into() }
    }

    /// Creates a router, or replaces its rules and keeps its progress.
    pub async fn put_router(
        &self,
        router: &str,
        settings: &RouterSettings,
    ) -> Result<RouterInfo, Error> {
        self.transport.call(Method::PUT, &["v1", "routers", router]).json(settings).answer().await
    }

    pub async fn router(&self, router: &str) -> Result<RouterInfo, Error> {
        self.transport.call(Method::GET, &["v1", "routers", router]).answer().await
    }

    pub async fn routers(&self, query: &ListQuery) -> Result<RouterList, Error> {
        self.transport.call(Method::GET, &["v1", "routers"]).query(query).answer().await
    }

    pub async fn delete_router(&self, router: &str) -> Result<(), Error> {
        self.transport.call(Method::DELETE, &["v1", "routers", router]).send().await.map(drop)
    }
}
