//! One call for each route about site replication.

use mq_api::{
    ApplyRequest, ApplyResponse, BindingInfo, BindingList, BindingSettings, ListQuery,
    PromoteRequest, ReplicaInfo, ReplicationStatus, WorkerList, WorkerRequest,
};
use reqwest::Method;
use tungstenite::Message;

use crate::{
    Client, Error,
    socket::{Opener, Socket},
    transport::{Call, to_json},
};

/// A WebSocket session that sends shipments with binary bodies, instead of base64.
#[derive(Default)]
pub struct ShipmentSession {
    opener: Opener,
    socket: Option<Socket>,
}

impl ShipmentSession {
    /// Gives `None` if no session can be had, or it broke. A shipment can safely be sent again.
    pub async fn apply(
        &mut self,
        client: &Client,
        request: &ApplyRequest,
        bodies: &[bytes::Bytes],
    ) -> Option<Result<ApplyResponse, Error>> {
        // The socket is put back only after the answer, so a cancelled call can't leave an unread
        // answer on it.
        let mut socket = match self.socket.take() {
            Some(socket) => socket,
            None => {
                self.opener
                    .open(client.on_replication(Method::GET, &["target", "session"]).upgrade())
                    .await?
            }
        };
        let json = to_json(request).ok()?;
        let length = u32::try_from(json.len()).ok()?.to_be_bytes();
        let parts =
            Vec::from_iter([&length[..], &json].into_iter().chain(bodies.iter().map(|it| &it[..])));
        socket.send_message(Message::Binary(parts.concat().into())).await.ok()?;
        let answer = tokio::time::timeout(socket.patience(), socket.next()).await.ok()?.ok()?;
        if let Ok(refusal) = serde_json::from_slice::<mq_api::ErrorBody>(&answer) {
            return Some(Err(refusal.error.into()));
        }
        self.socket = Some(socket);
        serde_json::from_slice(&answer).ok().map(Ok)
    }
}

impl Client {
    fn on_replication(&self, method: Method, rest: &[&str]) -> Call<'_> {
        self.transport.call(method, &[&["v1", "replication"], rest].concat())
    }

    /// Creates a binding, or replaces its settings and keeps its checkpoints.
    pub async fn put_binding(
        &self,
        name: &str,
        settings: &BindingSettings,
    ) -> Result<BindingInfo, Error> {
        self.on_replication(Method::PUT, &["bindings", name]).json(settings).answer().await
    }

    pub async fn binding(&self, name: &str) -> Result<BindingInfo, Error> {
        self.on_replication(Method::GET, &["bindings", name]).answer().await
    }

    pub async fn bindings(&self, query: &ListQuery) -> Result<BindingList, Error> {
        self.on_replication(Method::GET, &["bindings"]).query(query).answer().await
    }

    /// Deletes a binding. The replica at the target is kept.
    pub async fn delete_binding(&self, name: &str) -> Result<(), Error> {
        self.on_replication(Method::DELETE, &["bindings", name]).send().await.map(drop)
    }

    pub async fn replication_status(&self) -> Result<ReplicationStatus, Error> {
        self.on_replication(Method::GET, &["status"]).answer().await
    }

    /// Runs each worker once.
    pub async fn poll_workers(&self) -> Result<WorkerList, Error> {
        self.on_replication(Method::POST, &["workers", "poll"]).endless().answer().await
    }

    pub async fn pause_workers(&self, request: &WorkerRequest) -> Result<WorkerList, Error> {
        self.on_replication(Method::POST, &["workers", "pause"]).json(request).answer().await
    }

    pub async fn resume_workers(&self, request: &WorkerRequest) -> Result<WorkerList, Error> {
        self.on_replication(Method::POST, &["workers", "resume"]).json(request).answer().await
    }

    /// At the target: makes a replica writable, and has it refuse its source.
    pub async fn promote(&self, request: &PromoteRequest) -> Result<ReplicaInfo, Error> {
        self.on_replication(Method::POST, &["promote"]).json(request).answer().await
    }

    /// What a worker calls at its target.
    pub async fn apply_shipment(&self, request: &ApplyRequest) -> Result<ApplyResponse, Error> {
        self.on_replication(Method::POST, &["target", "apply"]).json(request).answer().await
    }
}
