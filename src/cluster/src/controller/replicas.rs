//! Opens the replicas that the catalog places on this node, and drops those that have moved away.

use std::{collections::BTreeSet, error::Error, io, sync::Arc, time::Duration};

use futures_util::future::join_all;
use mq_model::ShardId;
use mq_store::{RaftLog, Shard};
use tokio::task::spawn_blocking;

use crate::{Cluster, group::Group, peers::ShardPeers, raft::Place};

type Outcome = Result<(), Box<dyn Error + Send + Sync>>;

/// How long a replica's files wait for the work that still uses them.
const LAST_USE: Duration = Duration::from_secs(30);

impl Cluster {
    pub(crate) async fn start_group(
        self: &Arc<Self>,
        shard: Arc<Shard>,
        log: RaftLog,
    ) -> io::Result<Arc<Group>> {
        let handle = self.handle(shard.id()).map_err(io::Error::other)?;
        shard.connect(Arc::new(ShardPeers(Arc::downgrade(self), shard.id())));
        let group = Group::start(self, shard, log).await?;
        self.start_if_new(&group).await?;
        handle.set_group(Some(Arc::clone(&group)));
        Ok(group)
    }

    fn is_wanted_here(&self, shard: ShardId) -> bool {
        let is_keeper = self.layout().is_none_or(|it| it.is_keeper(shard, self.me.id));
        shard == ShardId::CATALOG || is_keeper || self.first_voters(shard).is_some()
    }

    pub(super) async fn tend_replicas(self: Arc<Self>) {
        let (mut closed, mut last_said) =
            (self.store.closed_replicas().unwrap_or_default(), String::new());
        while !self.rpcs.is_closed() {
            let needs_work = |id: &ShardId| match self.handle(*id).ok().and_then(|it| it.group()) {
                Some(_) => !self.is_wanted_here(*id),
                None => self.is_wanted_here(*id) || closed.contains(id),
            };
            let due = Vec::from_iter(
                self.layout().into_iter().flat_map(|it| it.shards()).filter(needs_work),
            );
            for (id, outcome) in
                due.iter().zip(join_all(due.iter().map(|id| self.tend_replica(*id))).await)
            {
                if let Some(cause) =
                    outcome.err().map(|it| it.to_string()).filter(|it| *it != last_said)
                {
                    tracing::error!(shard = %id, cause, "a replica could not be added or dropped yet");
                    last_said = cause;
                }
            }
            if !due.is_empty() {
                closed = self.store.closed_replicas().unwrap_or(closed);
            }
            self.rest().await;
        }
    }

    async fn tend_replica(self: &Arc<Self>, id: ShardId) -> Outcome {
        let (is_wanted, group) = (self.is_wanted_here(id), self.handle(id)?.group());
        if let Some(group) = group {
            if is_wanted || self.confirm_left(id).await.is_none() {
                return Ok(());
            }
            self.close_replica(group).await?;
        }
        // It asks again after closing, since until then the leader could have given it back its vote.
        let left = if is_wanted { None } else { self.confirm_left(id).await };
        let is_held = self.identity.lock().replicas().contains(&id);
        match left {
            Some(at) => self.drop_replica(id, is_held.then_some(at)).await,
            None if is_wanted || is_held => self.open_replica(id, !is_held).await,
            None => Ok(()),
        }
    }

    /// If the shard has all its replicas and this node is no member, an entry that its leader had committed by then.
    async fn confirm_left(&self, id: ShardId) -> Option<Place> {
        let keepers: BTreeSet<_> = self.layout()?.keepers[id.0 as usize].clone();
        self.handle(id).ok()?.with_view(|it| it.voters == keepers).then_some(())?;
        let members = self.members_of(id).await.ok()?;
        // A backup may be reading from it.
        let is_needed = members.voters != keepers || self.store.is_held_by_backup();
        (!members.nodes.contains(&self.me.id) && !is_needed).then_some(members.at)
    }

    async fn open_replica(self: &Arc<Self>, id: ShardId, is_new: bool) -> Outcome {
        let store = Arc::clone(&self.store);
        // A first voter must keep every record from the start. One that joins gets its vote once it has them.
        let voters = self.handle(id)?.voters();
        let joins = self.first_voters(id).is_none() && !voters.contains(&self.me.id);
        if is_new && joins && voters.is_empty() {
            // It can't tell which it is before it has heard from a replica.
            return Ok(());
        }
        let open = move || {
            // An earlier try may have failed halfway.
            let _ = store.close_replica(id);
            store.open_replica(id, is_new)
        };
        let (shard, log) = spawn_blocking(open).await??;
        if is_new && !joins {
            let shard = Arc::clone(&shard);
            spawn_blocking(move || shard.fill()).await??;
        }
        self.update_identity(move |it| it.replicas = Some(&it.replicas() | &[id].into())).await?;
        self.tend(self.start_group(shard, log).await?);
        Ok(())
    }

    async fn close_replica(&self, group: Arc<Group>) -> Outcome {
        let (store, shard) = (Arc::clone(&self.store), Arc::downgrade(&group.shard));
        self.handle(group.id)?.set_group(None);
        // Other nodes that wait here for the shard's records have to ask another replica.
        self.redefined.notify_one();
        group.closed.cancel();
        let _ = group.raft.shutdown().await;
        let close = move || {
            group.log.close();
            store.close_replica(group.id)
        };
        spawn_blocking(close).await??;
        let unused = async {
            while shard.strong_count() > 0 {
                self.rest().await;
            }
        };
        let _ = tokio::time::timeout(LAST_USE, unused).await;
        Ok(())
    }

    /// `left_at` is `None` if the files are only left over.
    async fn drop_replica(self: &Arc<Self>, id: ShardId, left_at: Option<Place>) -> Outcome {
        if let Some(at) = left_at {
            self.update_identity(move |it| {
                it.replicas = Some(&it.replicas() - &[id].into());
                it.dropped_at.insert(id, at);
            })
            .await?;
        }
        let store = Arc::clone(&self.store);
        spawn_blocking(move || store.delete_replica(id)).await??;
        tracing::info!(shard = %id, "this node has given up its replica of a shard");
        Ok(())
    }
}
