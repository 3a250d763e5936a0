//! The broker as a node of a cluster. On one node, all of this does nothing or is refused.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::future::join_all;
use mq_cluster::{Cluster, Status};
use mq_model::{Author, ClusterCommand, Refusal, ShardId};
use mq_store::{Shard, clock};

use super::{
    Broker, Inner,
    rpc::{Rpc, RpcHandler},
};
use crate::{Activity, BrokerError, memory::Budget};

/// How far the nodes' quota accounts and throttles can be behind each other.
const SPENDING_EVERY: Duration = Duration::from_millis(200);

/// The audit event of something that the broker does by itself.
pub fn sign(action: &'static str, target: String) -> Author {
    Author {
        event: Activity::of_broker(action, None, target)
            .to_entry(clock::now(), &serde_json::json!({})),
        ..Author::default()
    }
}

async fn follow_changes(broker: Weak<Inner>, cluster: Arc<Cluster>) {
    loop {
        cluster.redefined().await;
        let Some(broker) = broker.upgrade().map(Broker) else { return };
        broker.0.core.watchers.wake_all();
        broker.announce_access_change();
        broker.balance().await;
        broker.wake_flows();
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

async fn share_spending(broker: Weak<Inner>, cluster: Arc<Cluster>) {
    while let Some(broker) = broker.upgrade().map(Broker) {
        if let Some(spending) = broker.0.core.take_spending(cluster.node()) {
            tokio::spawn(async move { broker.broadcast::<()>(|| Rpc::Spent(spending)).await });
        }
        tokio::time::sleep(SPENDING_EVERY).await;
    }
}

impl Broker {
    pub(super) fn attend(&self, cluster: &Arc<Cluster>, memory: &Arc<Budget>) {
        cluster.serve(RpcHandler(Arc::downgrade(&self.0), memory.share()));
        tokio::spawn(follow_changes(Arc::downgrade(&self.0), Arc::clone(cluster)));
        tokio::spawn(share_spending(Arc::downgrade(&self.0), Arc::clone(cluster)));
    }

    fn cluster(&self) -> Result<&Arc<Cluster>, Refusal> {
        self.0.core.cluster.as_ref().ok_or(Refusal::NotClustered)
    }

    pub fn is_clustered(&self) -> bool {
        self.cluster().is_ok()
    }

    pub fn cluster_status(&self) -> Option<Status> {
        self.cluster().ok().map(|it| it.status())
    }

    /// Why this node can serve nothing now, if so.
    pub fn outage(&self) -> Option<BrokerError> {
        self.cluster().ok()?.outage().map(Into::into)
    }

    pub fn shard_ids(&self) -> Vec<ShardId> {
        self.0.core.store.shards().iter().map(Shard::id).collect()
    }

    /// Ends once this node has applied all that any node had acknowledged in `shards`. If some fail, it has the others.
    pub async fn catch_up(&self, shards: &[ShardId]) -> Result<(), BrokerError> {
        if !self.is_clustered() {
            return Ok(());
        }
        let distinct = std::collections::BTreeSet::from_iter(shards);
        join_all(distinct.into_iter().map(|shard| self.0.core.catch_up(*shard)))
            .await
            .into_iter()
            .collect()
    }

    pub async fn add_node(&self, address: &str, by: Author) -> Result<(), BrokerError> {
        Ok(self.cluster()?.admit(address, Some(by)).await?)
    }

    /// It ends once the change is recorded. Replicas and leaders move after that.
    pub async fn change_cluster(
        &self,
        command: ClusterCommand,
        by: Author,
    ) -> Result<(), BrokerError> {
        Ok(self.cluster()?.change(command, by).await?)
    }

    /// Ends if the cluster has removed this node.
    pub async fn removed(&self) {
        match self.cluster() {
            Ok(cluster) => cluster.removed().await,
            Err(_) => std::future::pending().await,
        }
    }

    /// Has other nodes take over all that this one leads.
    pub async fn hand_over(&self) {
        if let Ok(cluster) = self.cluster() {
            cluster.hand_over().await;
        }
    }
}
