//! The broker as a node of a cluster. On one node, all of this does nothing or is refused.

use std::{
    collections::BTreeSet,
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::future::join_all;
use mq_cluster::{Cluster, Status};
use mq_model::{Author, ClusterCommand, Name, Refusal, ShardId};
use mq_store::clock;

use super::{Broker, Inner, rpc::Rpc, rpc_server::RpcHandler};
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
        broker.0.core.tend_watches();
        broker.0.core.watchers.wake_all();
        broker.access().announce_change();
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
    pub(super) fn serve_peers(
        &self,
        cluster: &Arc<Cluster>,
        memory: &Arc<Budget>,
        dedup_entries: u64,
    ) {
        let (broker, memory) = (Arc::downgrade(&self.0), memory.share());
        cluster.serve(RpcHandler { broker, memory, dedup_entries });
        tokio::spawn(follow_changes(Arc::downgrade(&self.0), Arc::clone(cluster)));
        tokio::spawn(share_spending(Arc::downgrade(&self.0), Arc::clone(cluster)));
    }

    /// Waits until so many replicas have synced all that this node knows the shard to have committed.
    pub(crate) async fn await_copies(
        &self,
        shard: ShardId,
        copies: u32,
    ) -> Result<(), BrokerError> {
        match self.delegate(shard, &[shard], || Rpc::AwaitCopies(shard, copies)).await? {
            Some(()) => Ok(()),
            None => Ok(self.cluster().joined()?.await_copies(shard, copies as usize).await?),
        }
    }

    pub fn is_clustered(&self) -> bool {
        self.cluster().joined().is_ok()
    }
}

/// This node as a member of a cluster.
#[derive(Clone, Copy)]
pub struct ClusterHandle<'a> {
    pub(crate) broker: &'a Broker,
}

impl<'a> ClusterHandle<'a> {
    fn joined(self) -> Result<&'a Arc<Cluster>, Refusal> {
        self.broker.core().cluster.as_ref().ok_or(Refusal::NotClustered)
    }

    pub fn status(self) -> Option<Status> {
        self.joined().ok().map(|it| it.status())
    }

    /// Why clients should go to another node, or `None` if this one can serve them.
    pub fn unreadiness(self) -> Option<BrokerError> {
        self.joined().ok()?.unreadiness().map(Into::into)
    }

    /// The node that leads `shard`, as far as this one knows.
    pub fn leader_name(self, shard: ShardId) -> Option<Name> {
        let leader = self.joined().ok()?.leader(shard)?;
        self.broker.with_catalog(|it| Some(it.cluster()?.nodes.get(&leader)?.name.clone()))
    }

    /// Its broker id for Kafka's clients.
    pub fn node_number(self) -> u32 {
        let Ok(me) = self.joined().map(|it| it.node()) else { return 1 };
        self.broker.with_catalog(|it| Some(it.cluster()?.nodes.get(&me)?.number)).unwrap_or(0)
    }

    /// The term of the shard's leader, as far as this node knows. It is 0 on one node.
    pub fn term(self, shard: ShardId) -> u64 {
        self.joined().map_or(0, |it| it.term(shard))
    }

    /// Those of `shards` that this node leads. For what clients gather from all nodes, so it fails
    /// while one has no leader.
    pub(crate) fn led_among(
        self,
        shards: impl Iterator<Item = ShardId>,
    ) -> Result<BTreeSet<ShardId>, BrokerError> {
        let mut own = BTreeSet::new();
        for shard in shards {
            let is_led = self.broker.core().leader_term(shard).is_some();
            let is_elsewhere =
                |it: &Arc<Cluster>| it.leader(shard).is_some_and(|node| node != it.node());
            if !is_led && !self.joined().is_ok_and(is_elsewhere) {
                return Err(super::rpc::changing_leader().into());
            }
            own.extend(is_led.then_some(shard));
        }
        Ok(own)
    }

    pub fn shard_ids(self) -> Vec<ShardId> {
        self.broker.core().shard_ids()
    }

    /// Waits until this node's reads show all that any node has acknowledged in `shards`. If one
    /// shard fails, the others are still caught up with.
    pub async fn catch_up(self, shards: &[ShardId]) -> Result<(), BrokerError> {
        if !self.broker.is_clustered() {
            return Ok(());
        }
        let distinct = BTreeSet::from_iter(shards);
        join_all(distinct.into_iter().map(|shard| self.broker.core().catch_up(*shard)))
            .await
            .into_iter()
            .collect()
    }

    /// Whether this node has the latest definitions, so that it need not catch up for them.
    pub fn has_read_lease(self) -> bool {
        self.joined().is_ok_and(|it| it.has_read_lease())
    }

    /// As [`Self::catch_up`], but a shard that no node can serve is left as it is.
    pub async fn catch_up_where_served(self, shards: &[ShardId]) -> Result<(), BrokerError> {
        let Ok(cluster) = self.joined() else { return Ok(()) };
        let catch_up = async |shard: &ShardId| match cluster.catch_up(*shard).await {
            Err(error) if cluster.is_served_elsewhere(*shard) => Err(error.into()),
            _ => Ok(()),
        };
        join_all(BTreeSet::from_iter(shards).into_iter().map(catch_up)).await.into_iter().collect()
    }

    pub async fn add_node(self, address: &str, by: Author) -> Result<(), BrokerError> {
        Ok(self.joined()?.admit(address, Some(by)).await?)
    }

    pub async fn remove_node(
        self,
        name: Name,
        is_forced: bool,
        by: Author,
    ) -> Result<(), BrokerError> {
        Ok(self.joined()?.remove(name, is_forced, by).await?)
    }

    /// Returns once the change is recorded. Replicas and leaders move afterwards.
    pub async fn change(self, command: ClusterCommand, by: Author) -> Result<(), BrokerError> {
        Ok(self.joined()?.change(command, by).await?)
    }

    /// Waits until the cluster has removed this node.
    pub async fn removed(self) {
        match self.joined() {
            Ok(cluster) => cluster.removed().await,
            Err(_) => std::future::pending().await,
        }
    }

    /// Passes the leadership of this node's shards to other nodes.
    pub async fn hand_over(self) {
        if let Ok(cluster) = self.joined() {
            cluster.hand_over().await;
        }
    }
}
