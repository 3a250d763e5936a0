//! Copies of records. A copy keeps its message id, and carries each step that brought it here.

use serde::{Deserialize, Serialize};

use crate::{
    IdSeed, Name, Offset, Timestamp,
    format::{BodyBuilder, Delay, Record},
};

/// Beyond this many, a copy forgets its oldest steps.
const MAX_HOPS: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    Routed,
    DeadLettered {
        attempts: u32,
        reason: String,
    },
    Tapped,
    Replayed,
    /// A proxy took a request to its service.
    Forwarded,
    /// A proxy took a reply back.
    Returned,
    /// It passed a detour, perhaps in spite of a failure.
    Detoured {
        failure: Option<String>,
    },
    Quarantined {
        reason: String,
    },
    /// From quarantine.
    Released,
    /// It died in a queue, and that queue's dead-letter exchange routed it.
    Exchanged,
    /// It came from an MQTT broker.
    Bridged,
}

impl Step {
    /// Whether it made a copy. The others happen on the way into a stream, before there is an offset.
    pub fn is_copy(&self) -> bool {
        !matches!(self, Self::Detoured { .. } | Self::Quarantined { .. } | Self::Bridged)
    }
}

/// Who copied a record, and from where.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hop {
    pub step: Step,
    pub component: Name,
    pub stream: Name,
    pub partition: u32,
    pub offset: Offset,
    /// When the record was stored there.
    pub stored_at: Timestamp,
    /// Who published it there, unless it was a copy.
    pub by: Option<Name>,
}

impl Hop {
    /// A record's steps, oldest first.
    pub fn all_of(record: &Record<'_>) -> Vec<Self> {
        record.hops.and_then(|hops| rmp_serde::from_slice(hops).ok()).unwrap_or_default()
    }

    pub fn has_bridge(record: &Record<'_>) -> bool {
        Self::all_of(record).iter().any(|it| it.step == Step::Bridged)
    }

    /// The message id of the record that this step copies.
    pub fn message_id(&self, record: &Record<'_>, seed: IdSeed) -> String {
        record
            .message_id
            .map_or_else(|| seed.message_id(self.partition, self.offset).to_string(), str::to_owned)
    }

    /// Adds a copy of `record`, which has come by `earlier` steps and now takes this one.
    pub fn copy(
        self,
        record: Record<'_>,
        mut earlier: Vec<Self>,
        seed: IdSeed,
        now: Timestamp,
        into: &mut BodyBuilder,
    ) {
        let message_id = self.message_id(&record, seed);
        // A live copy is due and expires when its original does. A dead letter is evidence, and stays as it was.
        let (delay, ttl_ms) = match self.step {
            Step::Routed | Step::Tapped | Step::Forwarded | Step::Returned => {
                let remaining = |ttl_ms| self.stored_at.plus_ms(ttl_ms).ms_since(now);
                (record.due_at(self.stored_at).map(Delay::Until), record.ttl_ms.map(remaining))
            }
            Step::Replayed => (None, record.ttl_ms),
            _ => (record.delay, record.ttl_ms),
        };
        // What a detour set aside is released as a record for all. What was held is in its place for most.
        let is_for_groups = self.step == Step::Released && !record.quarantined;
        earlier.push(self);
        let hops = Self::encode(&earlier);
        into.push(&Record {
            message_id: Some(&message_id),
            hops: Some(&hops),
            delay,
            ttl_ms,
            quarantined: is_for_groups,
            ..record
        });
    }

    pub fn encode(hops: &[Self]) -> Vec<u8> {
        let mut bytes = Vec::new();
        crate::row::encode_into(&&hops[hops.len().saturating_sub(MAX_HOPS)..], &mut bytes);
        bytes
    }
}
