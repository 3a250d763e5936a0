//! The replies to other nodes' recent proposals.
//!
//! A node that has no replica gets its replies from the leader. Every replica keeps them until that
//! node has had them, so a new leader can answer a proposal that the old one has committed.

use std::collections::{BTreeMap, VecDeque};

use mq_model::{Refusal, Reply};
use serde::{Deserialize, Serialize};

type Outcome = Result<Reply, Refusal>;

/// The leader's answer to forwarded proposals.
#[derive(Serialize, Deserialize)]
pub struct Forwarded {
    /// How far the leader has applied the log.
    pub index: u64,
    /// For each proposal that has been applied, its sequence. The reply is `None` if a snapshot had it.
    pub replies: Vec<(u64, Option<Outcome>)>,
}

#[derive(Default)]
struct OfNode {
    last_applied: u64,
    recent: VecDeque<(u64, Outcome)>,
}

#[derive(Default)]
pub struct Replies(BTreeMap<u64, OfNode>);

impl Replies {
    /// Starts again from each node's last applied sequence, as a checkpoint or a snapshot has it.
    pub fn restore(&mut self, sequences: &BTreeMap<u64, u64>) {
        sequences
            .iter()
            .for_each(|(node, last)| self.0.entry(*node).or_default().last_applied = *last);
    }

    /// The node no longer waits for any proposal before `oldest`.
    pub fn add(&mut self, origin: u64, (oldest, sequence): (u64, u64), outcome: Outcome) {
        let node = self.0.entry(origin).or_default();
        while node.recent.pop_front_if(|(it, _)| *it < oldest).is_some() {}
        node.recent.push_back((sequence, outcome));
        node.last_applied = sequence;
    }

    pub fn find(&self, origin: u64, sequences: &[u64]) -> Vec<(u64, Option<Outcome>)> {
        let Some(OfNode { last_applied, recent }) = self.0.get(&origin) else { return Vec::new() };
        let find = |sequence: &u64| {
            let place = recent.binary_search_by_key(sequence, |(it, _)| *it);
            (*sequence, place.ok().map(|it| recent[it].1.clone()))
        };
        sequences.iter().filter(|it| *it <= last_applied).map(find).collect()
    }
}
