//! One call for each route of a subscription.

use std::sync::Arc;

use mq_api::{
    DeadLetterList, DeadLetterQuery, DeliveryList, DeliveryQuery, DiscardRequest, DiscardResponse,
    ExtendRequest, JournalPage, JournalQuery, NackRequest, ReceiveRequest, ReceiveResponse,
    RedriveRequest, RedriveResponse, RejectRequest, SeekRequest, SettleRequest, SettleResponse,
    SubscriptionInfo, SubscriptionSettings,
};
use reqwest::Method;

use crate::{Client, Error, Worker, WorkerOptions, transport::Call};

/// A work queue on the records of one stream. [`Self::put`] creates it.
#[derive(Clone, Debug)]
pub struct Subscription {
    pub(crate) client: Client,
    pub(crate) stream: Arc<str>,
    pub(crate) name: Arc<str>,
}

impl Subscription {
    pub(crate) fn call(&self, method: Method, rest: &[&str]) -> Call<'_> {
        self.client.on_stream(
            method,
            &self.stream,
            &[&["subscriptions", &self.name], rest].concat(),
        )
    }

    /// Creates the subscription, or changes the given settings and keeps its progress.
    pub async fn put(&self, settings: &SubscriptionSettings) -> Result<SubscriptionInfo, Error> {
        self.call(Method::PUT, &[]).json(settings).answer().await
    }

    pub async fn info(&self) -> Result<SubscriptionInfo, Error> {
        self.call(Method::GET, &[]).answer().await
    }

    /// Deletes it with its dead letters and its journal.
    pub async fn delete(&self) -> Result<(), Error> {
        self.call(Method::DELETE, &[]).send().await.map(drop)
    }

    pub async fn receive(&self, request: &ReceiveRequest) -> Result<ReceiveResponse, Error> {
        self.call(Method::POST, &["receive"]).json(request).waiting(request.wait_ms).answer().await
    }

    pub async fn ack(&self, request: &SettleRequest) -> Result<SettleResponse, Error> {
        self.call(Method::POST, &["ack"]).json(request).answer().await
    }

    /// Fails deliveries. Each is tried again after a backoff, or becomes a dead letter.
    pub async fn nack(&self, request: &NackRequest) -> Result<SettleResponse, Error> {
        self.call(Method::POST, &["nack"]).json(request).answer().await
    }

    pub async fn extend(&self, request: &ExtendRequest) -> Result<SettleResponse, Error> {
        self.call(Method::POST, &["extend"]).json(request).answer().await
    }

    /// Gives deliveries back without using an attempt.
    pub async fn release(&self, request: &SettleRequest) -> Result<SettleResponse, Error> {
        self.call(Method::POST, &["release"]).json(request).answer().await
    }

    /// Makes deliveries dead letters at once.
    pub async fn reject(&self, request: &RejectRequest) -> Result<SettleResponse, Error> {
        self.call(Method::POST, &["reject"]).json(request).answer().await
    }

    pub async fn seek(&self, request: &SeekRequest) -> Result<SubscriptionInfo, Error> {
        self.call(Method::POST, &["seek"]).json(request).answer().await
    }

    pub async fn redrive(&self, request: &RedriveRequest) -> Result<RedriveResponse, Error> {
        self.call(Method::POST, &["dead-letters", "redrive"]).json(request).answer().await
    }

    pub async fn discard(&self, request: &DiscardRequest) -> Result<DiscardResponse, Error> {
        self.call(Method::POST, &["dead-letters", "discard"]).json(request).answer().await
    }

    pub async fn deliveries(&self, query: &DeliveryQuery) -> Result<DeliveryList, Error> {
        self.call(Method::GET, &["deliveries"]).query(query).answer().await
    }

    pub async fn dead_letters(&self, query: &DeadLetterQuery) -> Result<DeadLetterList, Error> {
        self.call(Method::GET, &["dead-letters"]).query(query).answer().await
    }

    pub async fn journal(&self, query: &JournalQuery) -> Result<JournalPage, Error> {
        self.call(Method::GET, &["journal"]).query(query).answer().await
    }

    pub fn worker(&self, options: WorkerOptions) -> Worker {
        Worker { subscription: self.clone(), options }
    }
}
