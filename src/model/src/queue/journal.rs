//! What happened to a queue's records. Each command adds one record of events to its journal.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Entry;
use crate::Runs;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum EventKind {
    Delivered,
    Acked,
    Nacked,
    Released,
    Rejected,
    LeaseExpired,
    Expired,
    DeadLettered,
    Redriven,
    Discarded,
    /// Retention removed the record, or it was damaged, before it was settled.
    Lost,
    Purged,
    Quarantined,
    Erased,
    /// It made room in a queue that was too long.
    Overflowed,
    /// To a dead-letter exchange.
    Forwarded,
    /// This and the next have the principal as their consumer.
    Cancelled,
    Rescheduled,
}

impl EventKind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Delivered => "delivered",
            Self::Acked => "acked",
            Self::Nacked => "nacked",
            Self::Released => "released",
            Self::Rejected => "rejected",
            Self::LeaseExpired => "lease_expired",
            Self::Expired => "expired",
            Self::DeadLettered => "dead_lettered",
            Self::Redriven => "redriven",
            Self::Discarded => "discarded",
            Self::Lost => "lost",
            Self::Purged => "purged",
            Self::Quarantined => "quarantined",
            Self::Erased => "erased",
            Self::Overflowed => "overflowed",
            Self::Forwarded => "dead_letter_forwarded",
            Self::Cancelled => "cancelled",
            Self::Rescheduled => "rescheduled",
        }
    }
}

/// The same thing happening to several records.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    pub kind: EventKind,
    pub attempt: u32,
    pub consumer: Option<Arc<str>>,
    pub reason: Option<Arc<str>>,
    /// In the stream.
    pub offsets: Runs,
}

impl Event {
    /// The events in the payload of a journal record.
    pub fn decode_all(payload: &[u8]) -> Vec<Self> {
        rmp_serde::from_slice(payload).unwrap_or_default()
    }
}

#[derive(Debug, Default)]
pub(crate) struct Events(pub Vec<Event>);

impl Events {
    pub(super) fn add(&mut self, kind: EventKind, entry: &Entry, consumer: Option<&Arc<str>>) {
        let has_reason = matches!(
            kind,
            EventKind::Nacked
                | EventKind::Rejected
                | EventKind::DeadLettered
                | EventKind::Forwarded
        );
        let (attempt, reason) = (entry.attempts, entry.reason.as_ref().filter(|_| has_reason));
        let is_alike = |it: &Event| {
            (it.kind, it.attempt, it.consumer.as_ref(), it.reason.as_ref())
                == (kind, attempt, consumer, reason)
        };
        if !self.0.last().is_some_and(is_alike) {
            self.0.push(Event {
                kind,
                attempt,
                consumer: consumer.cloned(),
                reason: reason.cloned(),
                offsets: Runs::default(),
            });
        }
        if let Some(event) = self.0.last_mut() {
            event.offsets.push(entry.origin);
        }
    }
}
