//! openraft's messages, over the links between the nodes.

use std::{io, sync::Arc, time::Duration};

use mq_model::{NodeId, ShardId, limits::MIB};
use mq_store::StoreError;
use openraft::{
    EmptyNode, RaftNetworkFactory, RaftNetworkV2,
    errors::{RPCError, ReplicationClosed, StreamingError, Unreachable},
    network::RPCOption,
    raft::{
        AppendEntriesRequest, AppendResult, SnapshotResponse, StreamAppendResult,
        TransferLeaderRequest, TransferLeaderResponse, VoteRequest, VoteResponse,
    },
    type_config::alias::SnapshotOf,
};
use serde::de::DeserializeOwned;

use super::{SnapshotData, Types, Vote};
use crate::net::{Channel, Net, Request};

const DEADLINE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Network {
    net: Arc<Net>,
    shard: ShardId,
    target: NodeId,
    channel: Channel,
}

impl Network {
    pub fn new(net: &Arc<Net>, shard: ShardId) -> Self {
        Self { net: Arc::clone(net), shard, target: NodeId(0), channel: Channel::Control }
    }

    async fn ask<T: DeserializeOwned>(&self, request: Request) -> Result<T, RPCError<Types>> {
        let answer =
            tokio::time::timeout(DEADLINE, self.net.call(self.target, Channel::Control, request))
                .await;
        answer
            .map_err(|error| Unreachable::new(&error))?
            .map_err(|error| Unreachable::new(&error).into())
    }

    async fn send_snapshot(
        &self,
        vote: Vote,
        snapshot: SnapshotData,
    ) -> Result<SnapshotResponse<Types>, StoreError> {
        let (shard, transfer, SnapshotData::Of(source)) = (self.shard, fastrand::u64(..), snapshot)
        else {
            return Err(StoreError::Closed);
        };
        // Send an empty part first, so that no image is built for a node that is down.
        let part = |bytes| {
            self.net.call::<()>(
                self.target,
                Channel::Files,
                Request::SnapshotPart { shard, transfer, bytes },
            )
        };
        part(Default::default()).await?;
        let encode = move || source.encode_image();
        let mut image = tokio::task::spawn_blocking(encode).await.map_err(io::Error::from)??;
        let (crc, bytes) = (crc32fast::hash(&image), image.len());
        while !image.is_empty() {
            part(image.split_to(image.len().min(MIB as usize))).await?;
        }
        tracing::info!(%shard, to = self.net.presence(self.target).address, bytes, "sent a snapshot");
        self.net.call(self.target, Channel::Files, Request::Snapshot { shard, vote, crc }).await
    }
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Self;

    async fn new_client(&mut self, target: u64, _: &EmptyNode) -> Self {
        Self { target: NodeId(target), channel: Channel::Log, ..self.clone() }
    }

    async fn new_heartbeat_client(&mut self, target: u64, _: &EmptyNode) -> Self {
        Self { target: NodeId(target), ..self.clone() }
    }
}

impl RaftNetworkV2<Types> for Network {
    type SnapshotData = SnapshotData;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        let request = Request::Append(self.shard, request);
        let outcome: Result<StreamAppendResult<Types>, _> = match self.channel {
            Channel::Control => self.ask(request).await,
            // No timeout, since a slow disk at the follower is no failure. If its pings fail, the
            // link is closed and this call with it.
            channel => self
                .net
                .call(self.target, channel, request)
                .await
                .map_err(|error| Unreachable::new(&error).into()),
        };
        outcome.map(|it| it.map_err(Into::into))
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask(Request::Vote(self.shard, request)).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask(Request::PreVote(self.shard, request)).await
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        self.ask(Request::Transfer(self.shard, request)).await
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: SnapshotOf<Types, SnapshotData>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        tokio::select! {
            closed = cancel => Err(closed.into()),
            sent = self.send_snapshot(vote, snapshot.snapshot) => sent.map_err(|error| Unreachable::new(&error).into()),
        }
    }
}
