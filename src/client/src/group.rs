//! One call for each route of a consumer group.

use std::sync::Arc;

use mq_api::{
    Assignment, CommitRequest, CursorInfo, GroupInfo, GroupSettings, HeartbeatRequest,
    MemberRequest, PollRequest, PollResponse, SeekRequest,
};
use reqwest::Method;

use crate::{Client, Consumer, ConsumerOptions, Error, transport::Call};

/// A consumer group of one stream. It need not exist yet.
#[derive(Clone, Debug)]
pub struct Group {
    pub(crate) client: Client,
    pub(crate) stream: Arc<str>,
    pub(crate) name: Arc<str>,
}

impl Group {
    fn call(&self, method: Method, verb: &[&str]) -> Call<'_> {
        self.client.on_stream(method, &self.stream, &[&["groups", &self.name], verb].concat())
    }

    /// Creates the group, or changes its settings and keeps its cursors.
    pub async fn put(&self, settings: &GroupSettings) -> Result<GroupInfo, Error> {
        self.call(Method::PUT, &[]).json(settings).answer().await
    }

    pub async fn info(&self) -> Result<GroupInfo, Error> {
        self.call(Method::GET, &[]).answer().await
    }

    pub async fn delete(&self) -> Result<(), Error> {
        self.call(Method::DELETE, &[]).send().await.map(drop)
    }

    pub async fn poll(&self, request: &PollRequest) -> Result<PollResponse, Error> {
        self.call(Method::POST, &["poll"]).json(request).waiting(request.wait_ms).answer().await
    }

    /// Takes a consumer id, or a [`HeartbeatRequest`] that also gives the lease's length.
    pub async fn heartbeat(
        &self,
        request: impl Into<HeartbeatRequest>,
    ) -> Result<Assignment, Error> {
        self.call(Method::POST, &["heartbeat"]).json(&request.into()).answer().await
    }

    pub async fn leave(&self, consumer_id: &str) -> Result<GroupInfo, Error> {
        self.call(Method::POST, &["leave"]).json(&MemberRequest::new(consumer_id)).answer().await
    }

    pub async fn commit(&self, request: &CommitRequest) -> Result<CursorInfo, Error> {
        self.call(Method::POST, &["commit"]).json(request).answer().await
    }

    pub async fn seek(&self, request: &SeekRequest) -> Result<GroupInfo, Error> {
        self.call(Method::POST, &["seek"]).json(request).answer().await
    }

    /// A member of the group, which joins when it is first polled. It needs a tokio runtime.
    pub fn consumer(&self, options: ConsumerOptions) -> Consumer {
        Consumer::start(self.clone(), options)
    }
}
