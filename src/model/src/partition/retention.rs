//! Which records a partition should give up, and giving them up.
//!
//! The state knows segments but not the records in them. So retention has two steps: the state
//! gives a [`Target`], and the store reads the segment to turn it into an exact [`Trim`].

use serde::{Deserialize, Serialize};

use super::{Changes, Partition, Segment};
use crate::{Cleanup, Effect, Offset, RowKey, StreamConfig, Timestamp, WhenFull};

/// Describes a record: the first that is at or past all three of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    pub offset: Offset,
    pub time: Timestamp,
    /// A segment's base offset and a position in it.
    pub position: (Offset, u64),
}

impl Target {
    pub fn offset(offset: Offset) -> Self {
        Self { offset, time: Timestamp(i64::MIN), position: (Offset(0), 0) }
    }

    pub fn time(time: Timestamp) -> Self {
        Self { time, ..Self::offset(Offset(0)) }
    }

    /// Whether `segment` may hold the record, or comes after it.
    pub(super) fn is_reached_by(&self, segment: &Segment) -> bool {
        segment.end_offset > self.offset
            && segment.last_time >= self.time
            && segment.base_offset >= self.position.0
    }
}

/// Removes the records before `first_offset`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trim {
    pub first_offset: Offset,
    /// Where that record starts in its segment, how many are before it there, and its time.
    /// All are 0 if it doesn't exist yet.
    pub position: u64,
    pub records: u32,
    pub time: Timestamp,
    /// Of the segment in which the position was found. Compaction may replace that before the trim applies.
    #[serde(default)]
    pub generation: u32,
}

impl Trim {
    /// For an offset at the start of a segment, or at the end of the partition.
    pub fn at(first_offset: Offset) -> Self {
        Self { first_offset, position: 0, records: 0, time: Timestamp(0), generation: 0 }
    }
}

impl Partition {
    /// The records and the bytes that `trim` would remove.
    pub fn removed_by(&self, trim: Trim) -> (u64, u64) {
        let kept = self.segments.iter().filter(|it| it.end_offset > trim.first_offset);
        let (records, bytes) = kept.fold((0, 0), |(records, bytes), it| {
            (records + u64::from(it.records), bytes + it.bytes)
        });
        (
            self.records().saturating_sub(records.saturating_sub(trim.records.into())),
            self.bytes().saturating_sub(bytes.saturating_sub(trim.position)),
        )
    }

    /// The first record to keep, if retention wants any removed now. Those before `floor` are not needed.
    pub(crate) fn trim_target(
        &self,
        config: &StreamConfig,
        now: Timestamp,
        floor: Option<Offset>,
    ) -> Option<Target> {
        self.segments.front()?;
        let oldest_kept = now.minus_ms(config.max_age_ms);
        // The slack saves a busy stream from being trimmed at every look.
        let is_too_old = self.head.first_time < oldest_kept.minus_ms(config.max_age_ms / 100);
        let acked = floor.filter(|offset| *offset > self.head.first_offset);
        let excess_end = self.excess_end(config);
        (is_too_old || acked.is_some() || excess_end.is_some()).then(|| Target {
            offset: acked.unwrap_or(self.head.first_offset),
            time: oldest_kept,
            position: excess_end.unwrap_or_default(),
        })
    }

    /// With `cleanup: acked`, the offset that every durable cursor has passed.
    pub(crate) fn consumed_offset(&self, queues: impl Iterator<Item = Offset>) -> Option<Offset> {
        if self.head.spec.config.cleanup != Cleanup::Acked {
            return None;
        }
        let groups = self.cursors.values().filter_map(|cursor| cursor.next_offset);
        let flows =
            self.flows.values().filter(|flow| !flow.is_passive).map(|flow| flow.next_offset);
        // Nobody has consumed what is in quarantine.
        let passed = groups.chain(flows).chain(queues).min()?;
        let held = self.holds.open().take(1).map(|(range, _)| range.start);
        self.quarantined_from(Offset(0)).take(1).chain(held).chain([passed]).min()
    }

    /// The place before which bytes are over the size limit. The newest record always stays.
    fn excess_end(&self, config: &StreamConfig) -> Option<(Offset, u64)> {
        if self.excess_bytes(config) == 0 || self.head.end_offset.since(self.head.first_offset) <= 1
        {
            return None;
        }
        let mut position = self.head.trimmed_bytes + self.excess_bytes(config);
        for segment in &self.segments {
            if position < segment.bytes {
                return Some((segment.base_offset, position));
            }
            position -= segment.bytes;
        }
        None
    }

    fn excess_bytes(&self, config: &StreamConfig) -> u64 {
        match config.when_full {
            WhenFull::DropOldest => self.bytes().saturating_sub(config.max_bytes),
            WhenFull::Reject => 0,
        }
    }

    pub(super) fn trim(&mut self, trim: Trim, changes: &mut Changes<'_>) {
        if trim.first_offset <= self.head.first_offset || trim.first_offset > self.head.end_offset {
            return;
        }
        while self.segments.front().is_some_and(|oldest| oldest.end_offset <= trim.first_offset) {
            self.remove_oldest_segment(changes);
        }
        let removed =
            std::mem::replace(&mut self.head.first_offset, trim.first_offset)..trim.first_offset;
        changes.removed.extend(self.lanes.front().map(|lanes| (removed, lanes.clone())));
        if let Some(oldest) = self.segments.front() {
            let trim = if trim.generation == oldest.generation {
                trim
            } else {
                Trim { position: 0, records: 0, ..trim }
            };
            self.head.trimmed_bytes = trim.position.min(oldest.bytes);
            self.head.trimmed_records = trim.records.min(oldest.records);
            self.head.first_time = trim.time.max(oldest.first_time);
        }
        self.forget_removed_marks(changes);
        changes.dirty.insert(RowKey::Partition(self.key));
    }

    /// Keeps a fast stream within a segment of its size limit between two looks of the janitor.
    pub(super) fn remove_excess_segments(&mut self, changes: &mut Changes<'_>) {
        while self.segments.len() > 1
            && (self.segments[0].bytes - self.head.trimmed_bytes).max(1)
                <= self.excess_bytes(&self.head.spec.config)
        {
            self.remove_oldest_segment(changes);
        }
    }

    pub(super) fn remove_oldest_segment(&mut self, changes: &mut Changes<'_>) -> bool {
        let Some(oldest) = self.segments.pop_front() else { return false };
        self.segment_bytes -= oldest.bytes;
        (self.head.trimmed_bytes, self.head.trimmed_records) = (0, 0);
        let removed =
            std::mem::replace(&mut self.head.first_offset, oldest.end_offset)..oldest.end_offset;
        changes.removed.push((removed, self.lanes.pop_front().unwrap_or_default()));
        self.head.first_time =
            self.segments.front().map_or(oldest.last_time, |next| next.first_time);
        changes.effects.push(Effect::RemoveSegment { key: self.key, segment: oldest });
        changes.dirty.insert(RowKey::Segment(self.key, oldest.base_offset));
        self.forget_removed_quarantine(changes);
        self.forget_removed_marks(changes);
        true
    }
}
