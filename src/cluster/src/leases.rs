//! Read leases on the definitions, which spare a busy node a question to the catalog's leader for
//! each request.
//!
//! The leader promises a node that no definition changes for a moment. Before it appends a change it
//! revokes those promises, or waits them out. So a node with a lease has every definition that any
//! node has seen.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{FutureExt, future::join_all};
use mq_model::{Command, NodeId, ShardId};
use mq_store::StoreError;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, mpsc, oneshot},
    time::{sleep, sleep_until, timeout, timeout_at},
};

use crate::{
    group::{Committed, Group, LOOK_AGAIN, not_leading},
    net::{Channel, Request},
    raft::Proposed,
};

/// A change waits for at most this long for a node that has just died.
const LENGTH: Duration = Duration::from_millis(400);

pub type Batches = mpsc::UnboundedReceiver<(Vec<Proposed>, oneshot::Sender<Committed>)>;

/// This node's own lease.
#[derive(Default)]
struct Held {
    until: Option<Instant>,
    revocations: u64,
}

/// Those that it has given as the leader.
#[derive(Default)]
struct Granted {
    until: BTreeMap<NodeId, Instant>,
    /// None is given while a change is under way.
    changes: u32,
    /// The last term in which those of earlier leaders were revoked.
    term: u64,
}

pub struct Leases {
    held: Mutex<Held>,
    is_wanted: Notify,
    granted: Mutex<Granted>,
    batches: mpsc::UnboundedSender<(Vec<Proposed>, oneshot::Sender<Committed>)>,
}

impl Leases {
    pub fn new() -> (Self, Batches) {
        let ((batches, waiting), (held, is_wanted, granted)) =
            (mpsc::unbounded_channel(), Default::default());
        (Self { held, is_wanted, granted, batches }, waiting)
    }

    /// Whether this node has a lease now. If it has none for much longer, it asks for the next.
    pub fn is_held(&self) -> bool {
        let until = self.held.lock().until;
        let left = until.map_or(Duration::ZERO, |at| at.saturating_duration_since(Instant::now()));
        (left < LENGTH / 4).then(|| self.is_wanted.notify_one());
        !left.is_zero()
    }

    pub fn give_up(&self) {
        let mut held = self.held.lock();
        *held = Held { until: None, revocations: held.revocations + 1 };
    }

    /// As [`Group::append`]. The batches keep their order, and no connection waits for a revocation.
    pub fn append(&self, batch: Vec<Proposed>) -> Committed {
        let (appended, committed) = oneshot::channel();
        let _ = self.batches.send((batch, appended));
        Box::pin(async { committed.await.map_err(|_| not_leading(ShardId::CATALOG))?.await })
    }
}

/// All else in the catalog's shard is about its logs.
fn may_redefine(proposed: &Proposed) -> bool {
    !matches!(
        Command::decode(&proposed.command, proposed.body.clone()),
        Ok(Command::Audit(..)
            | Command::AuditOnce { .. }
            | Command::Partition(..)
            | Command::Storage(..)
            | Command::Ping)
    )
}

impl Group {
    pub async fn tend_leases(self: Arc<Self>, batches: Batches) {
        tokio::join!(self.renew_lease(), self.append_in_order(batches));
    }

    async fn renew_lease(&self) {
        loop {
            self.leases.is_wanted.notified().await;
            let _ = timeout(LENGTH, self.ask_for_lease()).await;
            sleep(LOOK_AGAIN).await;
        }
    }

    async fn ask_for_lease(&self) -> Option<()> {
        let (leader, revocations) =
            (self.view.borrow().leader?, self.leases.held.lock().revocations);
        // It counts from before the leader's record of it, and so ends first.
        let until = Instant::now() + LENGTH;
        let index = match leader == self.me() {
            true => self.grant_lease(leader).await,
            false => self.net.call(leader, Channel::Control, Request::Lease).await,
        };
        self.reach(index.ok()?).await.ok()?;
        let mut held = self.leases.held.lock();
        // A revocation can overtake the grant.
        (held.revocations == revocations).then(|| held.until = Some(until))
    }

    /// On the leader: gives the index that `node` must reach before it uses the lease.
    pub async fn grant_lease(&self, node: NodeId) -> Result<u64, StoreError> {
        {
            let mut granted = self.leases.granted.lock();
            // The next leader would not know of a node that is no member.
            if granted.changes > 0 || !self.nodes().contains(&node) {
                return Err(StoreError::Cluster("no lease can be given now".into()));
            }
            granted.until.insert(node, Instant::now() + LENGTH);
        }
        self.read_index().await
    }

    fn nodes(&self) -> Vec<NodeId> {
        self.metrics(|it| it.membership_config.nodes().map(|(id, _)| NodeId(*id)).collect())
    }

    async fn append_in_order(self: &Arc<Self>, mut batches: Batches) {
        while let Some((batch, appended)) = batches.recv().await {
            let committed = match (batch.iter().any(may_redefine), self.leader_term()) {
                (false, _) => self.write(batch, None).await,
                (true, Some(term)) => self.append_change(batch, term).await,
                (true, None) => continue,
            };
            let _ = appended.send(committed);
        }
    }

    async fn append_change(self: &Arc<Self>, batch: Vec<Proposed>, term: u64) -> Committed {
        let (now, nodes) = (Instant::now(), self.nodes());
        let holders = {
            let mut granted = self.leases.granted.lock();
            granted.changes += 1;
            // An earlier leader may have given one to any node.
            if std::mem::replace(&mut granted.term, term) != term {
                granted.until.extend(nodes.into_iter().map(|node| (node, now + LENGTH)));
            }
            std::mem::take(&mut granted.until)
        };
        let running = holders.into_iter().filter(|(_, until)| *until > now);
        join_all(running.map(|(node, until)| self.revoke(node, until))).await;
        let (committed, group) = (self.write(batch, Some(term)).await, Arc::clone(self));
        // It has a task of its own, since the node that proposed it may hang up.
        let ended = tokio::spawn(async move {
            let outcome = committed.await;
            group.leases.granted.lock().changes -= 1;
            outcome
        });
        let error = not_leading(self.id);
        ended.map(|it| it.unwrap_or(Err(error))).boxed()
    }

    async fn revoke(&self, node: NodeId, until: Instant) {
        if node == self.me() {
            return self.leases.give_up();
        }
        let revoked = self.net.call(node, Channel::Control, Request::RevokeLease);
        if !matches!(timeout_at(until.into(), revoked).await, Ok(Ok(()))) {
            sleep_until(until.into()).await;
        }
    }
}
