//! Knowing where the other nodes are, and whether they are up.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use mq_model::NodeId;
use mq_store::StoreError;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Cluster,
    net::{Channel, Peer, Pong, Request},
};

/// After this, the connections to a node are closed, and all that waits on them fails.
const PING_DEADLINE: Duration = Duration::from_secs(3);

impl Cluster {
    pub(super) async fn watch_peers(self: Arc<Self>) {
        let (mut pingers, mut listed) = (BTreeMap::new(), BTreeMap::new());
        loop {
            if let Some(map) = self.map() {
                for node in map.nodes.values() {
                    // Use the catalog's address only for a new node or when it changes, since the
                    // address in a node's own hello may be newer.
                    let is_news = match listed.insert(node.id, node.address.clone()) {
                        Some(before) => before != node.address,
                        None => !self.net.peers.read().contains_key(&node.id),
                    };
                    is_news.then(|| self.net.locate(node.id, &node.address));
                }
                self.net.peers.write().retain(|id, _| !map.removed.contains(id));
                map.removed.contains(&self.me.id).then(|| self.removed.cancel());
            }
            let peers = self.net.peers.read().clone();
            pingers.retain(|id, _| peers.contains_key(id));
            for (id, peer) in &peers {
                pingers.entry(*id).or_insert_with(|| {
                    AbortOnDropHandle::new(tokio::spawn(
                        Arc::clone(&self).keep_pinging(*id, Arc::clone(peer)),
                    ))
                });
            }
            self.remember(
                peers
                    .iter()
                    .map(|(id, peer)| (*id, peer.presence.lock().address.clone()))
                    .collect(),
            );
            self.rest().await;
        }
    }

    fn remember(&self, addresses: BTreeMap<NodeId, String>) {
        let known = self.identity.lock().clone();
        if known.addresses != addresses {
            let identity = mq_store::Identity { addresses, ..known };
            if tokio::task::block_in_place(|| self.home.save(&identity)).is_ok() {
                *self.identity.lock() = identity;
            }
        }
    }

    pub(super) async fn ping(&self, node: NodeId) -> Result<Pong, StoreError> {
        let answer = tokio::time::timeout(
            PING_DEADLINE,
            self.net.call(node, Channel::Control, Request::Ping),
        )
        .await;
        answer.unwrap_or_else(|_| {
            Err(StoreError::Cluster(format!(
                "the node at {} does not answer",
                self.net.presence(node).address
            )))
        })
    }

    async fn keep_pinging(self: Arc<Self>, node: NodeId, peer: Arc<Peer>) {
        loop {
            match self.ping(node).await {
                Ok(pong) => {
                    pong.is_asker_removed.then(|| self.removed.cancel());
                    let (mut presence, now) = (peer.presence.lock(), Instant::now());
                    let up_since = presence.up_since.filter(|_| !pong.is_in_transit).unwrap_or(now);
                    (presence.pong, presence.up_since, presence.failure) =
                        (Some((pong, now)), Some(up_since), None);
                }
                Err(error) => {
                    let cause = match error {
                        StoreError::OutcomeUnknown(cause) => cause,
                        other => other.to_string(),
                    };
                    if peer.presence.lock().up_since.take().is_some() {
                        tracing::warn!("a node is down: {cause}");
                    }
                    peer.presence.lock().failure = Some(cause);
                    peer.hang_up().await;
                }
            }
            self.rest().await;
        }
    }
}
