//! One call for each route about the cluster.

use mq_api::{ClusterStatus, NewNode, RemoveNodeQuery, ShardCount, build};
use reqwest::Method;

use crate::{Client, Error};

/// A change is answered once it is recorded. Replicas move after that, until the status is `settled`.
impl Client {
    /// The cluster's status. The node answers even when it has no majority.
    pub async fn cluster(&self) -> Result<ClusterStatus, Error> {
        self.transport.call(Method::GET, &["v1", "cluster"]).answer().await
    }

    /// Adds the node whose `--cluster-listen` is at `address`, or ends its drain.
    pub async fn add_node(&self, address: &str) -> Result<ClusterStatus, Error> {
        self.transport
            .call(Method::POST, &["v1", "cluster", "nodes"])
            .json(&build!(NewNode { address: address.to_owned() }))
            .answer()
            .await
    }

    /// It is refused if fewer nodes would then be up than the records need replicas.
    pub async fn remove_node(&self, node_id: &str) -> Result<ClusterStatus, Error> {
        self.transport.call(Method::DELETE, &["v1", "cluster", "nodes", node_id]).answer().await
    }

    /// Removes a node, however few that leaves.
    pub async fn force_remove_node(&self, node_id: &str) -> Result<ClusterStatus, Error> {
        let call = self.transport.call(Method::DELETE, &["v1", "cluster", "nodes", node_id]);
        call.query(&build!(RemoveNodeQuery { force: Some(true) })).answer().await
    }

    /// Keeps a node that is still leaving.
    pub async fn cancel_node_removal(&self, node_id: &str) -> Result<ClusterStatus, Error> {
        let path = ["v1", "cluster", "nodes", node_id, "cancel-removal"];
        self.transport.call(Method::POST, &path).answer().await
    }

    /// Moves a node's leaders away, and those of its replicas that another node can take.
    pub async fn drain_node(&self, node_id: &str) -> Result<ClusterStatus, Error> {
        self.transport
            .call(Method::POST, &["v1", "cluster", "nodes", node_id, "drain"])
            .answer()
            .await
    }

    /// Adds data shards until there are so many.
    pub async fn set_data_shards(&self, data_shards: u32) -> Result<ClusterStatus, Error> {
        let call = self.transport.call(Method::PUT, &["v1", "cluster", "shards"]);
        call.json(&build!(ShardCount { data_shards })).answer().await
    }

    /// Spreads the replicas evenly over the nodes.
    pub async fn rebalance(&self) -> Result<ClusterStatus, Error> {
        self.transport.call(Method::POST, &["v1", "cluster", "rebalance"]).answer().await
    }
}
