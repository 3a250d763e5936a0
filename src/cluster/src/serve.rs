//! What a member does with another node's request.

use std::{
    future::ready,
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use mq_model::{NodeId, ShardId};
use mq_store::{Image, StoreError};
use openraft::raft::{SnapshotResponse, StreamAppendError, VoteRequest};
use tokio::task::spawn_blocking;

use crate::{
    Cluster,
    backup::HOLD,
    group::Group,
    net::{Answer, Pong, Request, answer},
    raft::{SnapshotData, Types, Vote, place_of},
};

fn stopped(error: impl ToString) -> StoreError {
    StoreError::Cluster(format!("that node's replica has stopped: {}", error.to_string()))
}

impl Cluster {
    pub(crate) fn may_lead(&self) -> bool {
        !self.is_stopping.load(Relaxed)
            && !mq_store::faults::lasts(format_args!("follow-only/{}", self.me.name))
    }

    fn is_removed(&self, node: NodeId) -> bool {
        self.layout().is_some_and(|it| it.removed.contains(&node))
    }

    /// The group, for a request of a leader that has `vote`.
    fn group_for_leader(&self, shard: ShardId, vote: &Vote) -> Result<Arc<Group>, StoreError> {
        let group = self.group(shard)?;
        match group.floor.is_some_and(|(term, _)| vote.leader_id.term < term) {
            true => Err(StoreError::Cluster("that node has known a later leader".into())),
            false => Ok(group),
        }
    }

    fn group_for_candidate(
        &self,
        shard: ShardId,
        request: &VoteRequest<Types>,
    ) -> Result<Arc<Group>, StoreError> {
        let group = self.group(shard)?;
        match Instant::now() < group.quiet_until
            || request.last_log_id.as_ref().map(place_of) < group.floor
        {
            true => Err(StoreError::Cluster("that node may not give that vote".into())),
            false => Ok(group),
        }
    }

    pub(crate) fn pong(&self, asker: NodeId) -> Pong {
        Pong {
            is_asker_removed: self.is_removed(asker),
            is_in_transit: !self.ready.initialized() || !self.may_lead(),
            is_full: self.store.disk_usage().is_full,
            shards: self.groups().iter().map(|it| it.report()).collect(),
            out_of_reach: self.net.out_of_reach(),
        }
    }

    pub(crate) async fn take(
        self: &Arc<Self>,
        from: NodeId,
        request: Request,
    ) -> Result<Answer, StoreError> {
        let (cluster, group) = (Arc::clone(self), |shard| self.group(shard));
        Ok(match request {
            Request::Ping => answer(ready(Ok(self.pong(from)))),
            Request::Append(shard, request) => {
                let group = self.group_for_leader(shard, &request.vote)?;
                answer(async move {
                    // Wait while this node's disk is behind, so that the backlog stays in the
                    // leader's log and not in our memory.
                    while !request.entries.is_empty() && group.shard.keep_up() {
                        tokio::time::sleep(Duration::from_millis(1)).await;
                    }
                    let outcome = group.raft.append_entries(request).await.map_err(stopped)?;
                    let outcome = outcome.map_err(StreamAppendError::from);
                    if !matches!(outcome, Err(StreamAppendError::HigherVote(_))) {
                        *group.heard_at.lock() = Some(Instant::now());
                    }
                    Ok(outcome)
                })
            }
            Request::Vote(shard, request) => {
                let group = self.group_for_candidate(shard, &request)?;
                answer(async move { group.raft.vote(request).await.map_err(stopped) })
            }
            Request::PreVote(shard, request) => {
                let group = self.group_for_candidate(shard, &request)?;
                answer(async move { group.raft.pre_vote(request).await.map_err(stopped) })
            }
            Request::Transfer(shard, request) => {
                let group = Some(group(shard)?).filter(|it| it.may_vote());
                let group = group.ok_or_else(|| StoreError::no_replica(shard))?;
                answer(
                    async move { group.raft.handle_transfer_leader(request).await.map_err(stopped) },
                )
            }
            Request::SnapshotPart { shard, transfer, bytes } => {
                let incoming = Arc::clone(&group(shard)?.incoming);
                answer(async move {
                    let mut incoming = incoming.lock().await;
                    if incoming.0 != transfer {
                        *incoming = (transfer, Vec::new());
                    }
                    incoming.1.extend_from_slice(&bytes);
                    Ok(())
                })
            }
            Request::Snapshot { shard, vote, crc } => {
                answer(install(self.group_for_leader(shard, &vote)?, vote, crc))
            }
            Request::Propose(..) | Request::Forward(..) if self.is_removed(from) => {
                return Err(StoreError::Cluster(
                    "this node has been removed from the cluster".into(),
                ));
            }
            Request::Propose(shard, batch) => answer(group(shard)?.append(batch).await),
            Request::Forward(shard, batch) => {
                answer(group(shard)?.append_for_other(from, batch).await)
            }
            Request::Report(shard) => answer(ready(Ok(group(shard)?.report()))),
            Request::Members(shard) => {
                let group = group(shard)?;
                answer(async move { group.members().await })
            }
            Request::ReadIndex(shard) => {
                let group = group(shard)?;
                answer(async move { group.read_index().await })
            }
            Request::Lease => {
                let catalog = group(ShardId::CATALOG)?;
                answer(async move { catalog.grant_lease(from).await })
            }
            Request::RevokeLease => {
                group(ShardId::CATALOG)?.leases.give_up();
                answer(ready(Ok(())))
            }
            Request::File(shard, applied, request) => {
                let group = group(shard)?;
                answer(async move {
                    group.reach(applied.0).await?;
                    spawn_blocking(move || group.shard.answer(request))
                        .await
                        .map_err(io::Error::from)?
                })
            }
            Request::Freeze(is_frozen) => {
                self.set_frozen_here(is_frozen);
                answer(ready(Ok(())))
            }
            Request::HoldRemovals => answer(async move {
                let extend = move || cluster.store.hold().extend(Instant::now() + HOLD);
                Ok(spawn_blocking(extend).await.map_err(io::Error::from)?)
            }),
            Request::Rpc(rpc) => {
                let host =
                    self.host.get().filter(|_| !self.rpcs.is_closed()).ok_or(StoreError::Closed)?;
                answer(self.rpcs.track_future(host.rpc(rpc)))
            }
            Request::Introduce | Request::Join(_) | Request::Welcome(_) => {
                return Err(StoreError::Cluster("a member does not ask that".into()));
            }
        })
    }
}

async fn install(
    group: Arc<Group>,
    vote: Vote,
    crc: u32,
) -> Result<SnapshotResponse<Types>, StoreError> {
    let shard = Arc::clone(&group.shard);
    let mut incoming = Arc::clone(&group.incoming).lock_owned().await;
    let fetch = move || {
        let bytes = std::mem::take(&mut incoming.1);
        if crc32fast::hash(&bytes) != crc {
            return Err(StoreError::Cluster("the snapshot did not arrive whole".into()));
        }
        let mut image = Image::decode(&bytes)?;
        drop(bytes);
        shard.fetch_for(&mut image).inspect_err(
                |error| tracing::warn!(shard = %shard.id(), %error, "a snapshot cannot be taken on yet"),
            )?;
        Ok((SnapshotData::received(image)?, incoming))
    };
    let (snapshot, _alone) = spawn_blocking(fetch).await.map_err(io::Error::from)??;
    group.raft.install_full_snapshot(vote, snapshot).await.map_err(stopped)
}
