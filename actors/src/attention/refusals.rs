//! The publishes that each stream has refused on this node in the last minute.

use std::collections::HashMap;

use mq_model::{Refusal, StreamId, Timestamp};
use mq_store::{StoreError, clock};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{BrokerError, Monitor};

const REMEMBERED_MS: u64 = 60_000;

/// Refusals with less than a minute between them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Refused {
    pub since: Timestamp,
    pub last: Timestamp,
    pub publishes: u64,
    /// Of the last. It never quotes a record.
    pub cause: String,
    /// A limit on the rate was the cause, so others get through.
    pub is_rate: bool,
}

impl Refused {
    pub fn add(&mut self, other: &Self) {
        let (since, publishes) = (self.since.min(other.since), self.publishes + other.publishes);
        if other.last >= self.last {
            self.clone_from(other);
        }
        (self.since, self.publishes) = (since, publishes);
    }

    fn is_recent(&self, now: Timestamp) -> bool {
        now.ms_since(self.last) < REMEMBERED_MS
    }
}

#[derive(Default)]
pub(crate) struct Refusals(Mutex<HashMap<StreamId, Refused>>);

impl Refusals {
    /// It also forgets the others.
    pub fn recent(&self) -> Vec<(StreamId, Refused)> {
        let (mut all, now) = (self.0.lock(), clock::now());
        all.retain(|_, it| it.is_recent(now));
        all.iter().map(|(id, it)| (*id, it.clone())).collect()
    }
}

/// `None` for what a publisher brings on itself, such as a conflict, and for what is retried at once.
fn cause_of(error: &BrokerError) -> Option<(String, bool)> {
    Some(match error {
        BrokerError::Store(StoreError::Refused(refusal)) => match refusal {
            Refusal::QueueFull(_) => ("the queue was at its length limit".into(), false),
            Refusal::StreamFull { .. } => ("the stream was full".into(), false),
            Refusal::Paused(_) => ("the stream was paused".into(), false),
            Refusal::Replica(_) => ("the stream is a replica".into(), false),
            Refusal::Throttled(..) => ("the stream is throttled".into(), true),
            Refusal::DetourRejected(detour, ..) => {
                (format!("detour '{detour}' rejected it"), false)
            }
            Refusal::QuotaExceeded(it) => {
                let name = it.quota.as_str();
                (format!("the quota {name} was used up"), name.ends_with("per_second"))
            }
            _ => return None,
        },
        BrokerError::Store(StoreError::DiskFull) => ("the disk was full".into(), false),
        BrokerError::Overloaded(_) | BrokerError::NoMemory => {
            ("the broker was overloaded".into(), true)
        }
        _ => ("the broker could not store it".into(), false),
    })
}

impl Monitor<'_> {
    pub fn note_refused_publish(self, stream: StreamId, error: &BrokerError) {
        let (Some((cause, is_rate)), now) = (cause_of(error), clock::now()) else { return };
        let new = Refused { since: now, last: now, publishes: 1, cause, is_rate };
        let mut all = self.broker.core().refusals.0.lock();
        match all.get_mut(&stream).filter(|it| it.is_recent(now)) {
            Some(known) => known.add(&new),
            None => drop(all.insert(stream, new)),
        }
    }
}
