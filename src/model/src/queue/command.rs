//! The commands of a queue.
//!
//! The state machine can't read records. So the subscription's actor reads them, and its commands
//! say what it found; the machine decides what follows from that.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Slot;
use crate::{Lane, LaneKey, Offset, Schedule, format::BatchBody};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum QueueCommand {
    /// Lets time take effect. Every other command does that first, too.
    Tick,
    Take(Take),
    /// Each delivery is a slot and the token of its lease.
    Settle {
        verdict: Verdict,
        deliveries: Vec<(Slot, u64)>,
    },
    /// Stores the copies of dead entries and drops the entries, in one step.
    Bury {
        slots: Vec<Slot>,
        copies: BatchBody,
    },
    /// Drops dead entries whose records a dead-letter exchange has taken.
    Forwarded {
        slots: Vec<Slot>,
    },
    /// Gives up all records but those in flight.
    PurgeWaiting,
    Redrive {
        letters: Vec<Letter>,
        per_second: Option<u32>,
    },
    Discard {
        letters: Vec<Letter>,
    },
    Seek {
        offset: Offset,
    },
    /// Gives up the records, and the dead letters, before these offsets.
    Purge {
        number: u64,
        backlog: Offset,
        dead_letters: Offset,
    },
}

/// A record that the queue is to take on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Found {
    pub schedule: Schedule,
    pub key: Option<u64>,
}

/// Its parts take effect in this order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Take {
    /// Entries whose records can't be read.
    pub unreadable: Vec<Slot>,
    /// How many records that were never taken can't be read.
    pub damaged: u64,
    /// For settled entries, the next record of their key, if there is one.
    pub successors: Vec<(Slot, Option<Found>)>,
    /// Records from the lanes, each lane's in order.
    pub found: Vec<Found>,
    /// Where lanes go on, past those records and any that the filter leaves out.
    pub cursors: Vec<(Lane, LaneKey)>,
    pub leases: Vec<(Arc<str>, Vec<Slot>)>,
    /// The cursors that the search relied on. If one has not been reached, this does nothing.
    pub after: Vec<(Lane, LaneKey)>,
    /// Where the queue started. If a seek has moved that back, this does nothing.
    pub start: Offset,
    /// For records that are stored in the same commit: where the partition ends if each got the
    /// offset that was expected. If it ends elsewhere, this does nothing.
    #[serde(default)]
    pub expected_end: Option<Offset>,
    /// Records at the head of a queue that is too long. Those that are ready are given up.
    #[serde(default)]
    pub overflow: Vec<Slot>,
    /// Entries that were never delivered, and that the filter now leaves out.
    #[serde(default)]
    pub filtered_out: Vec<Slot>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    Ack,
    Nack { reason: Option<Arc<str>>, delay_ms: Option<u64> },
    Extend { lease_ms: Option<u64> },
    Release,
    Reject { reason: Option<Arc<str>> },
}

/// A dead letter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Letter {
    /// Among the dead letters.
    pub offset: Offset,
    /// In the stream.
    pub origin: Offset,
    pub priority: u8,
    pub key: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum QueueReply {
    Done,
    /// The slots that were leased, each with the number of its attempt.
    Leased {
        token: u64,
        attempts: Vec<(Slot, u32)>,
    },
    /// The indexes of the deliveries that were stale, and whether any record was given up on.
    Settled {
        stale: Vec<u32>,
        has_dead: bool,
    },
    /// How many dead letters were redriven or discarded.
    Counted(u64),
}
