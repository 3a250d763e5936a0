//! For streams that want more replicas to have a record than the majority that commits it.

use std::time::Duration;

use mq_model::ShardId;
use mq_store::StoreError;

use crate::Cluster;

const PATIENCE: Duration = Duration::from_secs(3);

impl Cluster {
    /// How many of the shard's voters this node can reach, itself included.
    pub fn voters_up(&self, shard: ShardId) -> usize {
        let voters = self.handle(shard).map(|it| it.voters()).unwrap_or_default();
        voters.into_iter().filter(|it| *it == self.me.id || self.net.is_up(*it)).count()
    }

    /// On the leader: waits until so many voters have synced all that is committed.
    pub async fn await_copies(&self, shard: ShardId, copies: usize) -> Result<(), StoreError> {
        let (group, index) = (self.group(shard)?, self.known_index(shard).0);
        let wait = group.raft.wait(Some(PATIENCE));
        let reached = wait.metrics(
            |it| {
                let matched = |id: &u64| Some(it.replication.as_ref()?.get(id)?.as_ref()?.index);
                it.membership_config.voter_ids().filter(|id| matched(id) >= Some(index)).count()
                    >= copies
            },
            "copies",
        );
        reached.await.map(drop).map_err(|_| {
            StoreError::OutcomeUnknown(format!("fewer than {copies} replicas have it yet"))
        })
    }
}
