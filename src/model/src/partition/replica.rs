//! A partition that follows one of another site, offset for offset.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Changes, Holds, Partition};
use crate::{
    DedupEntry, DedupKey, Format, GroupId, Name, Offset, OffsetSet, Refusal, RowKey,
    SubscriptionId, Timestamp,
    format::{BatchBody, Placed},
    queue::{Backlog, JobBlock},
};

/// Batches that go on from `start_offset`, which has to be the partition's end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Replicated {
    start_offset: Offset,
    /// Each with the size of its body, which is in `bodies`.
    batches: Vec<(Placed, u32)>,
    pub(crate) bodies: BatchBody,
}

impl Replicated {
    pub fn new(start_offset: Offset, batches: Vec<Placed>) -> Self {
        let bytes = batches.iter().map(|it| &it.body.bytes[..]).collect::<Vec<_>>().concat();
        let without_bytes = |mut batch: Placed| {
            let size = std::mem::take(&mut batch.body.bytes).len() as u32;
            (batch, size)
        };
        Self {
            start_offset,
            batches: batches.into_iter().map(without_bytes).collect(),
            bodies: BatchBody {
                crc: crc32fast::hash(&bytes),
                bytes: bytes.into(),
                ..BatchBody::default()
            },
        }
    }
}

/// Where a partition's consumers are, and what they skip. `G` and `Q` name groups and subscriptions.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(bound(deserialize = "G: Deserialize<'de>, Q: Deserialize<'de>"))]
pub struct Positions<G = Name, Q = Name> {
    pub groups: Vec<(G, Offset)>,
    /// The oldest record that each has not settled.
    pub subscriptions: Vec<(Q, Offset)>,
    pub holds: Holds,
    /// Those that a detour has set aside, if they are few enough to list.
    pub quarantined: Option<Vec<Offset>>,
    /// The source has forgotten the holds before this, and has not released them.
    #[serde(default)]
    pub first_offset: Offset,
    #[serde(default)]
    pub backlogs: Vec<(Q, Backlog)>,
    /// The held records that groups have passed.
    #[serde(default)]
    pub skipped: Vec<(G, OffsetSet)>,
    /// Only those that have changed.
    #[serde(default)]
    pub jobs: Vec<JobBlock>,
}

impl Partition {
    pub fn replicated_end(&self) -> Offset {
        self.head.replicated_end
    }

    pub(crate) fn check_is_replica(&self) -> Result<(), Refusal> {
        if self.head.spec.is_replica {
            Ok(())
        } else {
            Err(Refusal::promoted(&self.head.spec.stream.name))
        }
    }

    pub(super) fn replicate(
        &mut self,
        now: Timestamp,
        Replicated { start_offset, batches, mut bodies }: Replicated,
        held_bytes: u64,
        changes: &mut Changes<'_>,
    ) -> Result<(), Refusal> {
        self.check_is_replica()?;
        if start_offset != self.head.end_offset {
            return Err(Refusal::Gap { start: start_offset, end: self.head.end_offset });
        }
        self.check_space(bodies.stored_bytes(), held_bytes)?;
        self.expire_dedup(now);
        for (mut batch, size) in batches {
            batch.body.bytes = bodies.bytes.split_to(bodies.bytes.len().min(size as usize));
            batch.time = batch.time.max(self.head.last_time);
            self.note_replicated(now, &batch, changes);
            self.write(batch, changes);
        }
        self.head.replicated_end = self.head.end_offset;

        Ok(())
    }

    /// Recent message ids are remembered, so that a producer can retry here after a failover.
    fn note_replicated(&mut self, now: Timestamp, batch: &Placed, changes: &mut Changes<'_>) {
        let is_recent = batch.body.has_terms
            && now.ms_since(batch.time) < self.head.spec.config.dedup_window_ms;
        let records =
            (is_recent || batch.body.hidden > 0).then(|| batch.body.checked_records().ok());
        for (delta, record) in records.flatten().into_iter().flatten().flatten() {
            let offset = batch.base_offset.plus(delta.into());
            if record.quarantined {
                self.quarantine(offset, changes);
            }
            let key = DedupKey::of(&record).filter(|key| {
                is_recent && record.hops.is_none() && self.message_ids.get(key).is_none()
            });
            key.into_iter().for_each(|key| {
                self.message_ids.insert(DedupEntry { key, offset, time: batch.time })
            });
        }
    }

    pub(crate) fn follow(
        &mut self,
        positions: &Positions<GroupId, SubscriptionId>,
        changes: &mut Changes<'_>,
    ) {
        let (key, old) =
            (self.key, std::mem::replace(&mut self.marks.holds, positions.holds.clone()));
        for (start, hold) in old.0.iter().filter(|(_, it)| it.end_offset <= positions.first_offset)
        {
            self.set_hold(*start, hold.clone());
        }
        changes
            .dirty
            .extend(old.0.keys().chain(self.holds().0.keys()).map(|it| RowKey::Hold(key, *it)));
        if old != self.marks.holds {
            self.revise(changes.dirty);
        }
        // A replica can't add a copy, so its own groups go back for what has been released.
        let (released, format) = (self.due_redeliveries(), changes.format);
        for group in Vec::from_iter(self.cursor_groups().filter(|_| !released.is_empty())) {
            let resume = self.resume_offset(group);
            let cursor = self.cursor_mut(group, changes);
            let first = cursor.skipped.offsets().find(|it| released.contains(*it));
            if let Some(first) = first.map(|it| it.min(resume)) {
                cursor.skipped.remove(first..Offset(u64::MAX));
                (cursor.next_offset, cursor.owner) = (Some(first), None);
                cursor.fence_kafka(true, format);
            }
        }
        for (group, offset) in &positions.groups {
            if *offset < self.resume_offset(*group) && format >= Format::V2 {
                self.revise(changes.dirty);
            }
            let (end, cursor) = (self.head.end_offset, self.cursor_mut(*group, changes));
            (cursor.next_offset, cursor.skipped) = (Some(end.min(*offset)), OffsetSet::default());
        }
        for (group, skipped) in &positions.skipped {
            let stored = self.head.first_offset..self.head.end_offset;
            self.cursor_mut(*group, changes).skipped = skipped.within(stored).collect();
        }
        if let Some(offsets) = &positions.quarantined {
            changes.dirty.extend(
                std::mem::take(Arc::make_mut(&mut self.marks.set_aside))
                    .into_keys()
                    .map(|word| RowKey::Quarantine(key, word)),
            );
            offsets.iter().for_each(|offset| self.quarantine(*offset, changes));
        }
    }
}
