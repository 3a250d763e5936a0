//! What a node knows of a shard from the reports of its replicas, which come with their answers to pings.

use std::time::{Duration, Instant};

use mq_model::NodeId;

use crate::{
    group::{LEADERLESS_AFTER, View},
    net::ShardReport,
};

pub struct Route {
    pub view: View,
    /// How far the replica that gave `view` had applied the log.
    pub applied: u64,
    pub write_rate: u64,
    /// When a leader that this node can reach last had a majority.
    contact: Instant,
}

impl Route {
    pub fn new() -> Self {
        Self { view: View::default(), applied: 0, write_rate: 0, contact: Instant::now() }
    }

    pub fn silence(&self) -> Duration {
        self.contact.elapsed()
    }

    /// Says whether the leader has changed.
    pub fn learn(&mut self, from: NodeId, report: &ShardReport) -> bool {
        let (new, old) = (&report.view, &mut self.view);
        if new.leader.is_none() || report.silence >= LEADERLESS_AFTER {
            if old.leader.is_none() && report.applied >= self.applied {
                (old.voters, self.applied) = (new.voters.clone(), report.applied);
            }
            return false;
        }
        let (is_leader, is_new) =
            (new.leader == Some(from), old.leader.is_none() || new.term > old.term);
        if is_leader && new.term >= old.term {
            let contact = Instant::now().checked_sub(report.silence);
            self.contact = contact.map_or(self.contact, |it| it.max(self.contact));
        }
        if is_new || new.term == old.term && report.applied >= self.applied {
            let elections = old.elections + u64::from(is_new && old.leader.is_some());
            (*old, self.applied) = (View { elections, ..new.clone() }, report.applied);
            self.write_rate = report.write_rate;
        }
        is_new
    }
}
