//! Who leads a shard: heartbeats, early elections, and handing over.
//!
//! Followers whose connection to the leader broke stand for election in turn, once its lease has run out. They
//! never cut the lease short, since a broken connection does not prove it dead.

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use mq_model::{NodeId, Standing};
use tokio::time::{sleep, sleep_until, timeout};

use crate::{
    Cluster,
    cluster::Layout,
    group::{Group, LEADERLESS_AFTER, RETRY_PAUSE, STALLED_AFTER},
    net::Pong,
    raft::{LEASE, TICK},
};

/// The voters stand for an early election one after another, this far apart, so that votes don't split.
const TURN: Duration = Duration::from_millis(60);

/// A shard's write rate is averaged over about this many ticks.
const RATE_TICKS: u64 = 20;

impl Cluster {
    pub(super) fn may_stand(&self, group: &Group) -> bool {
        self.may_lead() && group.may_vote() && Instant::now() >= group.quiet_until
    }

    pub(super) async fn keep_time(&self, group: &Group) {
        match group.raft.voter_ids().eq([self.me.id.0]) && group.may_vote() {
            true => drop(group.raft.trigger().elect(false).await),
            false => sleep_until(group.quiet_until.into()).await,
        }
        // The last time that it was seen without work, or at another index.
        let mut progress = (group.applied(), Instant::now());
        loop {
            group.raft.runtime_config().elect(self.may_stand(group));
            self.rest().await;
            let rate =
                group.observer.applied_bytes.swap(0, Relaxed) * 1000 / TICK.as_millis() as u64;
            group
                .write_rate
                .store((group.write_rate() * (RATE_TICKS - 1) + rate) / RATE_TICKS, Relaxed);
            let (leads, applied) = (group.leader_term().is_some(), group.applied());
            if !leads
                || applied != progress.0
                || group.metrics(|it| it.last_log_index <= Some(applied))
            {
                progress = (applied, Instant::now());
            }
            // Without a majority it is leaderless, and another leader would do no better.
            let is_stalled =
                progress.1.elapsed() >= STALLED_AFTER && group.silence() < LEADERLESS_AFTER;
            if !group.is_stalled.swap(is_stalled, Relaxed) && is_stalled {
                tracing::warn!(shard = %group.id, "a shard has work and commits nothing; another node takes it over, if one can");
            }
            if is_stalled || group.is_stuck() {
                *group.troubled_at.lock() = Some(Instant::now());
            }
            match leads {
                true => drop(group.raft.trigger().heartbeat().await),
                false => self.replace_lost_leader(group).await,
            }
        }
    }

    /// If the connection to the leader has been lost, stands for election as soon as its lease has
    /// run out. Raft's own timer waits twice as long, since a silent leader may only be busy.
    async fn replace_lost_leader(&self, group: &Group) {
        let (leader, heard_at) = (group.view.borrow().leader, *group.heard_at.lock());
        let (Some(leader), Some(heard_at)) = (leader, heard_at) else { return };
        if self.net.presence(leader).lost_at.is_none_or(|at| at < heard_at) {
            return;
        }
        let view = group.view.borrow().clone();
        let voters = Vec::from_iter(view.voters.iter().filter(|id| **id != leader));
        let Some(place) = voters.iter().position(|id| **id == self.me.id) else { return };
        sleep_until((heard_at + LEASE + TURN / 4 + TURN * place as u32).into()).await;
        while heard_at.elapsed() < 2 * LEASE
            && self.may_stand(group)
            && *group.heard_at.lock() == Some(heard_at)
            && group.view.borrow().term == view.term
        {
            let _ = group.raft.trigger().elect(true).await;
            sleep(TURN * voters.len() as u32).await;
        }
    }

    /// The voters that could take over as leader now, best first.
    async fn heirs(&self, group: &Group, map: &Layout) -> Vec<NodeId> {
        let (voters, preferred) =
            (group.view.borrow().voters.clone(), map.leaders[group.id.0 as usize]);
        let mut nodes = Vec::from_iter(
            map.members().filter(|it| voters.contains(&it.id) && it.id != self.me.id),
        );
        fastrand::shuffle(&mut nodes);
        nodes.sort_by_key(|it| (it.standing, Some(it.id) != preferred));
        let pongs = join_all(nodes.iter().map(|it| self.if_in_sync(group, it.id))).await;
        let is_fit = |it: &Pong| {
            !it.is_in_transit && !it.is_full && it.report(group.id).is_some_and(|it| !it.is_stuck)
        };
        nodes
            .iter()
            .zip(pongs)
            .filter(|(_, pong)| pong.as_ref().is_some_and(is_fit))
            .map(|(it, _)| it.id)
            .collect()
    }

    pub(super) async fn better_leader(&self, group: &Group, map: &Layout) -> Option<NodeId> {
        let standing = |id| map.nodes.get(&id).map_or(Standing::Leaving, |it| it.standing);
        let is_unfit = self.store.disk_usage().is_full
            || group.is_stuck()
            || group.is_stalled.load(Relaxed)
            || !group.view.borrow().voters.contains(&self.me.id);
        if is_unfit || standing(self.me.id) != Standing::Active {
            return self
                .heirs(group, map)
                .await
                .into_iter()
                .find(|id| is_unfit || standing(*id) < standing(self.me.id));
        }
        let is_sound = |id: &NodeId| {
            let presence = self.net.presence(*id);
            self.is_steady(*id)
                && presence
                    .if_up()
                    .and_then(|it| it.report(group.id))
                    .is_some_and(|it| !it.is_suspect)
        };
        let preferred = map.leaders[group.id.0 as usize].filter(is_sound)?;
        self.heirs(group, map).await.into_iter().find(|id| *id == preferred)
    }

    /// Transfers the leadership. Returns once another node leads, or when no node could.
    pub(crate) async fn step_down(&self, group: &Group) {
        let mut view = group.view.subscribe();
        while let Some(map) = group.leader_term().and_then(|_| self.layout()) {
            let has_company =
                |id: &NodeId| self.net.presence(*id).if_up().is_some_and(|it| !it.is_in_transit);
            match self.heirs(group, &map).await.first() {
                Some(heir) => {
                    let _ = group.raft.trigger().transfer_leader(heir.0).await;
                    let _ = timeout(
                        LEASE,
                        view.wait_for(|it| it.leader.is_some_and(|id| id != self.me.id)),
                    )
                    .await;
                }
                None if group.view.borrow().voters.iter().any(has_company) => {
                    tokio::time::sleep(RETRY_PAUSE).await
                }
                None => return,
            }
        }
    }
}
