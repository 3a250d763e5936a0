//! Gives a shard of the store access to its Raft group and to the other replicas.

use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use mq_model::{LogIndex, NodeId, ShardId};
use mq_store::{FileAnswer, FileRequest, Peers, Proposal, StoreError};

use crate::{
    Cluster,
    net::{Channel, Request},
};

const FILE_DEADLINE: Duration = Duration::from_secs(30);

pub(crate) struct ShardPeers(pub Weak<Cluster>, pub ShardId);

impl ShardPeers {
    fn cluster(&self) -> Result<Arc<Cluster>, StoreError> {
        self.0.upgrade().filter(|it| !it.rpcs.is_closed()).ok_or(StoreError::Closed)
    }
}

impl Peers for ShardPeers {
    fn propose(&self, proposal: Proposal) {
        match self.cluster() {
            Ok(cluster) => cluster.propose_as_of(self.1, None, proposal),
            Err(error) => proposal.into_parts().1(Err(error)),
        }
    }

    fn voters(&self) -> Vec<NodeId> {
        let Some(cluster) = self.0.upgrade() else { return Vec::new() };
        let mut voters = cluster.handle(self.1).map(|it| it.voters()).unwrap_or_default();
        voters.retain(|id| *id != cluster.node());
        voters.sort_by_key(|id| !cluster.net.is_up(*id));
        voters
    }

    fn ask(
        &self,
        node: NodeId,
        applied: LogIndex,
        request: FileRequest,
    ) -> Result<FileAnswer, StoreError> {
        let (cluster, request) = (self.cluster()?, Request::File(self.1, applied, request));
        let net = Arc::clone(&cluster.net);
        cluster
            .block_on(FILE_DEADLINE, async move { net.call(node, Channel::Files, request).await })
    }

    fn nodes(&self) -> Vec<NodeId> {
        self.cluster().map(|it| it.net.reporting(self.1, |_| true)).unwrap_or_default()
    }

    fn pace(&self, bytes: u64) -> Result<(), StoreError> {
        let cluster = self.cluster()?;
        let mut until = cluster.paced_until.lock();
        *until = Instant::now().max(*until)
            + Duration::from_secs_f64(bytes as f64 / cluster.options.catch_up_rate.max(1) as f64);
        let rest = until.saturating_duration_since(Instant::now());
        drop(until);
        std::thread::sleep(rest);
        Ok(())
    }

    fn leader_term(&self) -> Result<u64, StoreError> {
        self.cluster()?.leader_term(self.1).ok_or_else(|| crate::group::not_leading(self.1))
    }
}
