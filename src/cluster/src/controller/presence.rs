//! Knowing where the other nodes are, whether they are up, and how to reach them.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use mq_model::{NodeId, ShardId};
use mq_store::StoreError;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Cluster,
    net::{Channel, Link, Peer, Pong, Request, ShardReport},
};

/// After this, the connections to a node are closed, and all that waits on them fails.
const PING_DEADLINE: Duration = Duration::from_secs(2);
/// A node has to be up for this long before it is given back shards.
pub(super) const STEADY_AFTER: Duration = Duration::from_secs(3);
/// How often a direct link is tried while a third node relays.
const RETRY_DIRECT: Duration = Duration::from_secs(2);
const PINGS_FOR_A_PROBE: u64 = 4;

impl Cluster {
    pub(super) async fn watch_peers(self: Arc<Self>) {
        let (mut pingers, mut listed) = (BTreeMap::new(), BTreeMap::new());
        loop {
            if let Some(map) = self.layout() {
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
                    let (cluster, id, peer) = (Arc::clone(&self), *id, Arc::clone(peer));
                    AbortOnDropHandle::new(tokio::spawn(async move {
                        tokio::join!(
                            cluster.keep_pinging(id, &peer),
                            cluster.keep_trying_direct(id, &peer)
                        )
                    }))
                });
            }
            self.remember(
                peers
                    .iter()
                    .map(|(id, peer)| (*id, peer.presence.lock().address.clone()))
                    .collect(),
            )
            .await;
            self.rest().await;
        }
    }

    async fn remember(self: &Arc<Self>, addresses: BTreeMap<NodeId, String>) {
        if self.identity.lock().addresses != addresses {
            let _ = self.update_identity(|it| it.addresses = addresses).await;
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

    pub(super) fn is_steady(&self, node: NodeId) -> bool {
        self.net.presence(node).up_since.is_some_and(|at| at.elapsed() >= STEADY_AFTER)
    }

    /// Whether no Raft group has the two nodes talk. Most pairs in a large cluster are so, and ping half as often.
    fn is_unrelated(&self, node: NodeId) -> bool {
        let leader = self.leader(ShardId::CATALOG);
        let is_shared = |it: &ShardReport| it.id != ShardId::CATALOG && self.group(it.id).is_ok();
        leader.is_some_and(|it| it != node && it != self.me.id)
            && self.net.with_pong(node, |it| it.shards.iter().any(is_shared)) == Some(false)
    }

    /// Any node that has a direct link both to this one and to `node`.
    fn find_relay(&self, node: NodeId) -> Option<NodeId> {
        let can_relay = |id: &NodeId| {
            let reaches = self.net.with_pong(*id, |it| !it.out_of_reach.contains(&node));
            self.net.presence(*id).is_in_direct_reach() && reaches == Some(true)
        };
        fastrand::choice(Vec::from_iter(
            self.others().into_iter().filter(|id| *id != node).filter(can_relay),
        ))
    }

    async fn keep_trying_direct(&self, node: NodeId, peer: &Peer) {
        loop {
            self.rest().await;
            if peer.presence.lock().relay.is_none() {
                continue;
            }
            tokio::time::sleep(RETRY_DIRECT).await;
            if self.net.connect(node, None).await.inspect(Link::close).is_ok() {
                peer.presence.lock().relay = None;
                peer.reconnect().await;
            }
        }
    }

    async fn keep_pinging(&self, node: NodeId, peer: &Peer) {
        for count in 0_u64.. {
            count.is_multiple_of(PINGS_FOR_A_PROBE).then(|| peer.probe());
            let was_direct = peer.presence.lock().relay.is_none();
            match self.ping(node).await {
                Ok(pong) => {
                    pong.is_asker_removed.then(|| self.removed.cancel());
                    for report in &pong.shards {
                        self.handle(report.id).iter().for_each(|it| it.learn(node, report));
                    }
                    let (mut presence, now) = (peer.presence.lock(), Instant::now());
                    let up_since = presence.up_since.filter(|_| !pong.is_in_transit).unwrap_or(now);
                    (presence.pong, presence.up_since, presence.failure) =
                        (Some((pong.into(), now)), Some(up_since), None);
                }
                // The direct link is back, and the relayed one was closed under this ping.
                Err(_) if !was_direct && peer.presence.lock().relay.is_none() => {}
                Err(error) => {
                    let cause = match error {
                        StoreError::OutcomeUnknown(cause) => cause,
                        other => other.to_string(),
                    };
                    let relay = was_direct.then(|| self.find_relay(node)).flatten();
                    {
                        let mut presence = peer.presence.lock();
                        if presence.up_since.take().is_some() {
                            tracing::warn!("a node is down: {cause}");
                        }
                        // The direct link's failure says more.
                        let cause =
                            presence.failure.take().filter(|_| !was_direct).unwrap_or(cause);
                        (presence.failure, presence.lost_at, presence.relay) =
                            (Some(cause), Some(Instant::now()), relay);
                    }
                    peer.hang_up().await;
                }
            }
            self.rest().await;
            if self.is_unrelated(node) {
                self.rest().await;
            }
        }
    }
}
