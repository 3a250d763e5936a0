//! The proposals that this node has made to one shard and not yet applied.
//!
//! They are sent to the leader, and sent again after any doubt. The state machine applies each
//! once and in order, so a change of leader costs a proposal only time. The reply is the one that
//! this node's own state machine gives, or the leader's if they are forwarded because it has no replica.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use mq_model::{NodeId, Reply, limits::MIB};
use mq_store::{Completion, StoreError};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::raft::Proposed;

const MESSAGE_BYTES: u64 = 2 * MIB;
/// A proposal fails after this long even if there is a leader, as when the disks are stuck.
const DEADLINE: Duration = Duration::from_secs(20);

/// Everything is sent again after this long without progress. A proposal can be lost silently, and
/// the state machine then ignores all later ones.
const STALL: Duration = Duration::from_secs(2);

fn unknown() -> Result<Reply, StoreError> {
    Err(StoreError::OutcomeUnknown(
        "the replica that should answer it fell behind the others".into(),
    ))
}

struct Pending {
    proposed: Proposed,
    done: Completion,
    since: Instant,
    /// Whether it has been sent, so that it may still be committed.
    has_left: bool,
}

#[derive(Default)]
struct Queue {
    origin: NodeId,
    last_sequence: u64,
    pending: VecDeque<Pending>,
    sent_through: u64,
    /// Counts the times that sending has restarted from the first pending proposal.
    round: u64,
    /// When sending last restarted, or a proposal was last applied.
    moved_at: Option<Instant>,
    is_forwarding: bool,
    is_closed: bool,
}

#[derive(Default)]
pub struct Proposer {
    queue: Mutex<Queue>,
    pub has_work: Notify,
}

impl Proposer {
    /// `starts` counts the node's starts, so that sequence numbers keep rising across restarts.
    pub fn new(origin: NodeId, starts: u64) -> Self {
        Self {
            queue: Queue { origin, last_sequence: starts << 40, ..Queue::default() }.into(),
            has_work: Notify::new(),
        }
    }

    pub fn add(&self, entry: mq_store::Entry, as_of: Option<u64>, done: Completion) {
        let mut queue = self.queue.lock();
        if queue.is_closed {
            drop(queue);
            return done(Err(StoreError::Closed));
        }
        queue.last_sequence += 1;
        let (origin, sequence, command) =
            (queue.origin.0, queue.last_sequence, entry.command.into());
        let proposed = Proposed {
            origin,
            sequence,
            as_of,
            command,
            body: entry.body,
            body_crc: entry.body_crc,
            ..Proposed::default()
        };
        queue.pending.push_back(Pending { proposed, done, since: Instant::now(), has_left: false });
        drop(queue);
        self.has_work.notify_one();
    }

    pub fn is_idle(&self) -> bool {
        self.queue.lock().pending.is_empty()
    }

    /// The next batch to send, and the current round.
    pub fn take_unsent(&self, forwards: bool) -> Option<(Vec<Proposed>, u64)> {
        let (mut queue, mut batch, mut bytes) = (self.queue.lock(), Vec::new(), 0);
        let start = queue.pending.partition_point(|it| it.proposed.sequence <= queue.sent_through);
        let mut after =
            start.checked_sub(1).map_or(0, |before| queue.pending[before].proposed.sequence);
        let oldest = queue.pending.front().map(|it| it.proposed.sequence);
        for pending in queue.pending.range_mut(start..) {
            if bytes >= MESSAGE_BYTES {
                break;
            }
            batch.push(Proposed { after, oldest, ..pending.proposed.clone() });
            (pending.has_left, after, bytes) =
                (true, pending.proposed.sequence, bytes + pending.proposed.bytes());
        }
        (queue.sent_through, queue.is_forwarding) = (batch.last()?.sequence, forwards);
        if start == 0 {
            queue.moved_at = Some(Instant::now());
        }
        Some((batch, queue.round))
    }

    /// Sends all pending proposals again, unless sending has already restarted since `round`.
    pub fn start_again(&self, round: Option<u64>) {
        let mut queue = self.queue.lock();
        if round.is_none_or(|round| round == queue.round) {
            (queue.sent_through, queue.round) = (0, queue.round + 1);
            self.has_work.notify_one();
        }
    }

    /// Completes the proposals up to `sequence`. `reply` is `None` if they were applied through a
    /// snapshot, which leaves their outcome unknown.
    pub fn complete(&self, sequence: u64, mut reply: Option<Result<Reply, StoreError>>) {
        if self.queue.lock().is_forwarding {
            // The leader has the replies that this node's replica lacks.
            return reply.into_iter().for_each(|reply| self.complete_one(sequence, Some(reply)));
        }
        self.queue.lock().moved_at = Some(Instant::now());
        for pending in self.take_while(|it| it.proposed.sequence <= sequence) {
            (pending.done)(
                reply.take_if(|_| pending.proposed.sequence == sequence).unwrap_or_else(unknown),
            );
        }
    }

    /// As [`Self::complete`], but the replies to earlier proposals may still be on their way.
    pub fn complete_one(&self, sequence: u64, reply: Option<Result<Reply, StoreError>>) {
        let mut queue = self.queue.lock();
        let place = queue.pending.binary_search_by_key(&sequence, |it| it.proposed.sequence);
        let pending = place.ok().and_then(|it| queue.pending.remove(it));
        queue.moved_at = Some(Instant::now());
        drop(queue);
        pending
            .into_iter()
            .zip([reply])
            .for_each(|(it, reply)| (it.done)(reply.unwrap_or_else(unknown)));
    }

    /// Fails every proposal during an `outage`, and otherwise only those past their deadline.
    pub fn expire(&self, outage: Option<StoreError>) {
        if self.queue.lock().moved_at.take_if(|at| at.elapsed() > STALL).is_some() {
            self.start_again(None);
        }
        let late = || {
            StoreError::Cluster(
                "the replicas did not commit it in time; see `mq cli cluster status`".into(),
            )
        };
        for pending in self.take_while(|it| outage.is_some() || it.since.elapsed() > DEADLINE) {
            let error = outage.clone().unwrap_or_else(late);
            (pending.done)(Err(if pending.has_left {
                StoreError::OutcomeUnknown(error.to_string())
            } else {
                error
            }));
        }
    }

    pub fn close(&self) {
        self.queue.lock().is_closed = true;
        self.expire(Some(StoreError::Closed));
    }

    fn take_while(&self, is_taken: impl Fn(&Pending) -> bool) -> Vec<Pending> {
        let mut queue = self.queue.lock();
        std::iter::from_fn(|| queue.pending.pop_front_if(|it| is_taken(it))).collect()
    }
}
