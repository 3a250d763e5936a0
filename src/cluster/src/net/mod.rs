//! The links between the nodes: requests and answers, many at a time over a few connections.

mod frame;
mod link;
mod listener;
mod message;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use mq_model::{NodeId, ShardId};
use mq_store::StoreError;
use parking_lot::{Mutex, RwLock};
use serde::de::DeserializeOwned;

pub use self::{
    link::Link,
    listener::{Answer, Handler, Welcome, answer, listen},
    message::{Hello, Introduction, Members, Pong, Request, ShardReport},
};

/// A node that has not answered a ping for this long is down.
const SILENCE: Duration = Duration::from_millis(1500);

/// A long poll ends within this.
const LONGEST_RPC: Duration = Duration::from_secs(65);

#[derive(Clone)]
pub struct PeerTls {
    pub server: Arc<rustls::ServerConfig>,
    pub client: Arc<rustls::ClientConfig>,
}

/// Gives the certificates as they are now.
pub type TlsSource = Arc<dyn Fn() -> Option<PeerTls> + Send + Sync>;

/// Each channel has its own connection, so that a large message never delays a heartbeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channel {
    Control,
    Log,
    Files,
    Rpcs,
}

#[derive(Clone, Default)]
pub struct Presence {
    pub address: String,
    /// Its last answer to a ping, and when that came.
    pub pong: Option<(Arc<Pong>, Instant)>,
    pub known_since: Option<Instant>,
    pub up_since: Option<Instant>,
    /// When a ping last failed.
    pub lost_at: Option<Instant>,
    /// The node through which it is reached, while the direct link fails.
    pub relay: Option<NodeId>,
    /// Why the last ping failed. Until one succeeds, nothing else is sent.
    pub failure: Option<String>,
}

impl Presence {
    pub fn if_up(&self) -> Option<&Pong> {
        self.pong
            .as_ref()
            .filter(|(_, at)| self.failure.is_none() && at.elapsed() < SILENCE)
            .map(|(pong, _)| &**pong)
    }

    pub fn is_in_direct_reach(&self) -> bool {
        self.relay.is_none() && self.if_up().is_some()
    }
}

#[derive(Default)]
pub struct Peer {
    pub presence: Mutex<Presence>,
    links: [tokio::sync::Mutex<Option<Link>>; 4],
}

impl Peer {
    /// Closes the connections, which fails every call that waits on them.
    pub async fn hang_up(&self) {
        for link in &self.links {
            link.lock().await.take().inspect(Link::close);
        }
    }

    /// Pings vouch only for their own connection, which may have been made anew unnoticed.
    pub fn probe(&self) {
        self.links.iter().filter_map(|it| it.try_lock().ok()?.clone()).for_each(|it| it.probe());
    }

    /// Has new connections made. RPCs get time to end, since their outcome would be unknown.
    pub async fn reconnect(&self) {
        let old = self.links[Channel::Rpcs as usize].lock().await.take();
        tokio::spawn(async move {
            tokio::time::sleep(LONGEST_RPC).await;
            old.inspect(Link::close);
        });
        self.hang_up().await;
    }
}

pub struct Net {
    /// This node's hello. Its `to` is filled in for each connection.
    pub hello: Hello,
    pub tls: TlsSource,
    /// The cluster's runtime. Connections run on it, whichever thread opens them.
    pub runtime: tokio::runtime::Handle,
    pub peers: RwLock<BTreeMap<NodeId, Arc<Peer>>>,
}

impl Net {
    pub fn presence(&self, node: NodeId) -> Presence {
        self.peers.read().get(&node).map(|peer| peer.presence.lock().clone()).unwrap_or_default()
    }

    /// Looks at the last answer of `node`, if it is up.
    pub fn with_pong<T>(&self, node: NodeId, look: impl FnOnce(&Pong) -> T) -> Option<T> {
        self.peers.read().get(&node)?.presence.lock().if_up().map(look)
    }

    pub fn is_up(&self, node: NodeId) -> bool {
        self.with_pong(node, |_| ()).is_some()
    }

    /// The other nodes that are up, and have a replica of `shard` that `is_wanted`.
    pub fn reporting(
        &self,
        shard: ShardId,
        is_wanted: impl Fn(&ShardReport) -> bool,
    ) -> Vec<NodeId> {
        let has_it = |peer: &Peer| {
            peer.presence.lock().if_up().and_then(|it| it.report(shard)).is_some_and(&is_wanted)
        };
        self.peers.read().iter().filter(|(_, peer)| has_it(peer)).map(|(id, _)| *id).collect()
    }

    /// When `node` last answered a ping.
    pub fn answered_at(&self, node: NodeId) -> Option<Instant> {
        self.peers.read().get(&node)?.presence.lock().pong.as_ref().map(|(_, at)| *at)
    }

    pub fn out_of_reach(&self) -> Vec<NodeId> {
        let peers = self.peers.read();
        peers
            .iter()
            .filter(|(_, it)| !it.presence.lock().is_in_direct_reach())
            .map(|(id, _)| *id)
            .collect()
    }

    pub fn locate(&self, node: NodeId, address: &str) {
        if node != self.hello.from {
            let peer = Arc::clone(self.peers.write().entry(node).or_default());
            let mut presence = peer.presence.lock();
            (presence.address, presence.failure) = (address.to_owned(), None);
            presence.known_since.get_or_insert_with(Instant::now);
        }
    }

    /// If it fails with [`StoreError::Cluster`] or [`StoreError::Closed`], the request had no effect.
    pub async fn call<T: DeserializeOwned>(
        &self,
        node: NodeId,
        channel: Channel,
        request: Request,
    ) -> Result<T, StoreError> {
        self.link(node, channel, matches!(request, Request::Ping)).await?.call(&request).await
    }

    pub fn connect(
        &self,
        node: NodeId,
        relay: Option<NodeId>,
    ) -> impl Future<Output = Result<Link, StoreError>> + use<> {
        let address = self.presence(relay.unwrap_or(node)).address;
        let relay = relay.map(|id| (id, address.clone()));
        Link::connect(address, Hello { to: Some(node), relay, ..self.hello.clone() }, (self.tls)())
    }

    pub async fn link(
        &self,
        node: NodeId,
        channel: Channel,
        insists: bool,
    ) -> Result<Link, StoreError> {
        let peer = self
            .peers
            .read()
            .get(&node)
            .cloned()
            .ok_or_else(|| StoreError::Cluster(format!("node {node} has no known address")))?;
        let mut slot = peer.links[channel as usize].lock().await;
        if let Some(link) = slot.as_ref().filter(|link| link.is_open()) {
            return Ok(link.clone());
        }
        let Presence { failure, relay, .. } = peer.presence.lock().clone();
        failure.filter(|_| !insists).map_or(Ok(()), |cause| Err(StoreError::Cluster(cause)))?;
        let connecting = self.connect(node, relay);
        Ok(slot
            .insert(self.runtime.spawn(connecting).await.map_err(|_| StoreError::Closed)??)
            .clone())
    }
}
