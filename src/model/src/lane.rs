//! Lanes: how a queue finds its next record without an entry for each one that waits.
//!
//! Every record is in one lane, by its priority and whether it is delayed. Within a lane records
//! have a fixed order, so one cursor says which of them a queue has taken. Each segment has a
//! summary of each lane in it, so a search reads only the segments that can hold something.

use serde::{Deserialize, Serialize};

use crate::{Offset, Timestamp, format::Record};

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Lane {
    pub priority: u8,
    pub is_delayed: bool,
}

/// A record's place in its lane. `due` is 0 in a lane that is not delayed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LaneKey {
    pub due: Timestamp,
    pub offset: Offset,
}

impl LaneKey {
    pub fn plain(offset: Offset) -> Self {
        Self { due: Timestamp(0), offset }
    }

    /// The least key that is greater.
    pub fn next(self) -> Self {
        Self { offset: self.offset.plus(1), ..self }
    }
}

/// What a queue needs to know of a record's timing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schedule {
    pub lane: Lane,
    pub key: LaneKey,
    pub expires_at: Option<Timestamp>,
}

impl Schedule {
    pub fn of(record: &Record<'_>, offset: Offset, stored_at: Timestamp) -> Self {
        let due = record.due_at(stored_at).filter(|due| *due > stored_at);
        Self {
            lane: Lane { priority: record.priority.unwrap_or(0), is_delayed: due.is_some() },
            key: LaneKey { due: due.unwrap_or_default(), offset },
            expires_at: record.ttl_ms.map(|ttl_ms| stored_at.plus_ms(ttl_ms)),
        }
    }

    pub fn has_expired(&self, now: Timestamp) -> bool {
        self.expires_at.is_some_and(|at| at <= now)
    }
}

/// The records of one lane in one segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LaneSpan {
    pub lane: Lane,
    /// It leaves out the hidden ones.
    pub records: u64,
    pub first_offset: Offset,
    pub end_offset: Offset,
    pub least: LaneKey,
    pub greatest: LaneKey,
    pub first_expiry: Option<Timestamp>,
}

impl LaneSpan {
    /// Consecutive records that have no priority, delay or TTL.
    pub(crate) fn plain(first_offset: Offset, records: u64) -> Self {
        Self {
            lane: Lane::default(),
            records,
            first_offset,
            end_offset: first_offset.plus(records),
            least: LaneKey::plain(first_offset),
            greatest: LaneKey::plain(first_offset.plus(records.saturating_sub(1))),
            first_expiry: None,
        }
    }

    pub(crate) fn single(Schedule { lane, key, expires_at }: Schedule) -> Self {
        Self {
            lane,
            least: key,
            greatest: key,
            first_expiry: expires_at,
            ..Self::plain(key.offset, 1)
        }
    }

    /// Adds records that come after all of those in `spans`.
    pub(crate) fn add_to(self, spans: &mut Vec<Self>) {
        let Some(span) = spans.iter_mut().find(|span| span.lane == self.lane) else {
            return spans.push(self);
        };
        span.records += self.records;
        span.end_offset = self.end_offset;
        span.least = span.least.min(self.least);
        span.greatest = span.greatest.max(self.greatest);
        span.first_expiry = span.first_expiry.into_iter().chain(self.first_expiry).min();
    }

    /// Whether no record of another lane lies between its records.
    pub fn is_dense(&self) -> bool {
        self.end_offset.since(self.first_offset) == self.records
    }
}
