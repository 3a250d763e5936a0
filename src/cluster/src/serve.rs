//! What a member does with another node's request.

use std::{
    future::ready,
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use mq_model::{NodeId, ShardId};
use mq_store::{Image, Shard, StoreError};
use openraft::raft::{SnapshotResponse, StreamAppendError};

use crate::{
    Cluster,
    backup::{FREEZE, HOLD},
    group::{Group, LEADERLESS_AFTER},
    net::{Answer, Pong, Request, ShardReport, answer},
    raft::{LEASE, SnapshotData, Types, Vote},
};

const SUSPECT_FOR: Duration = Duration::from_secs(30);

fn stopped(error: impl ToString) -> StoreError {
    StoreError::Cluster(format!("that node's replica has stopped: {}", error.to_string()))
}

impl Cluster {
    pub(crate) fn may_lead(&self) -> bool {
        !self.is_stopping.load(Relaxed)
            && !mq_store::faults::lasts(format_args!("follow-only/{}", self.me.name))
    }

    pub(crate) fn pong(&self, asker: NodeId) -> Pong {
        let is_asker_removed = self
            .store
            .catalog()
            .applied()
            .state
            .catalog()
            .cluster()
            .is_some_and(|map| map.removed.contains(&asker));
        let report = |(shard, group): (&Shard, &Arc<Group>)| ShardReport {
            share: shard.share(),
            applied: group.applied(),
            is_led: group.silence() < LEADERLESS_AFTER,
            is_stuck: self.is_stuck(group),
            is_stalled: group.is_stalled.load(Relaxed),
            is_suspect: group.troubled_at.lock().is_some_and(|at| at.elapsed() < SUSPECT_FOR),
        };
        Pong {
            is_asker_removed,
            is_in_transit: !self.ready.initialized() || !self.may_lead(),
            is_full: self.store.disk_usage().is_full,
            shards: self.store.shards().iter().zip(&self.groups).map(report).collect(),
            out_of_reach: self.net.out_of_reach(),
        }
    }

    pub(crate) async fn take(
        self: &Arc<Self>,
        from: NodeId,
        request: Request,
    ) -> Result<Answer, StoreError> {
        let (cluster, group) = (Arc::clone(self), |shard| self.group(shard).cloned());
        Ok(match request {
            Request::Ping => answer(ready(Ok(self.pong(from)))),
            Request::Append(shard, request) => {
                let group = group(shard)?;
                answer(async move {
                    // Wait while this node's disk is behind, so that the backlog stays in the
                    // leader's log and not in our memory.
                    while !request.entries.is_empty() && cluster.store.shard(shard)?.keep_up() {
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
            // A leader's lease from before this node restarted may still run, so it must not vote yet.
            Request::Vote(..) | Request::PreVote(..)
                if self.started.elapsed() < LEASE && self.identity.lock().starts > 1 =>
            {
                return Err(StoreError::Cluster("that node has only just started".into()));
            }
            Request::Vote(shard, request) => {
                let group = group(shard)?;
                answer(async move { group.raft.vote(request).await.map_err(stopped) })
            }
            Request::PreVote(shard, request) => {
                let group = group(shard)?;
                answer(async move { group.raft.pre_vote(request).await.map_err(stopped) })
            }
            Request::Transfer(shard, request) => {
                let group = group(shard)?;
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
            Request::Snapshot { shard, vote, crc } => answer(cluster.install(shard, vote, crc)),
            Request::Propose(shard, batch) => answer(group(shard)?.append(batch).await),
            Request::ReadIndex(shard) => {
                let group = group(shard)?;
                answer(async move { group.read_index().await })
            }
            Request::File(shard, applied, request) => answer(async move {
                cluster.reach(shard, applied).await?;
                tokio::task::spawn_blocking(move || cluster.store.shard(shard)?.answer(request))
                    .await
                    .map_err(io::Error::from)?
            }),
            Request::Freeze(is_frozen) => {
                self.frozen_until
                    .send_replace(Instant::now() + if is_frozen { FREEZE } else { Duration::ZERO });
                answer(ready(Ok(())))
            }
            Request::HoldRemovals => {
                self.store.hold().extend(Instant::now() + HOLD);
                answer(ready(Ok(())))
            }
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

    async fn install(
        self: Arc<Self>,
        shard: ShardId,
        vote: Vote,
        crc: u32,
    ) -> Result<SnapshotResponse<Types>, StoreError> {
        let group: Arc<Group> = Arc::clone(self.group(shard)?);
        let mut incoming = Arc::clone(&group.incoming).lock_owned().await;
        let fetch = move || {
            let bytes = std::mem::take(&mut incoming.1);
            if crc32fast::hash(&bytes) != crc {
                return Err(StoreError::Cluster("the snapshot did not arrive whole".into()));
            }
            let mut image = Image::decode(&bytes)?;
            drop(bytes);
            self.store.shard(shard)?.fetch_for(&mut image).inspect_err(
                |error| tracing::warn!(%shard, %error, "a snapshot cannot be taken on yet"),
            )?;
            Ok((SnapshotData::received(image)?, incoming))
        };
        let (snapshot, _alone) =
            tokio::task::spawn_blocking(fetch).await.map_err(io::Error::from)??;
        group.raft.install_full_snapshot(vote, snapshot).await.map_err(stopped)
    }
}
