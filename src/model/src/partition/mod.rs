//! One partition's state: its offsets, segments, cursors and dedup windows.

mod append;
mod cursor;
mod retention;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};

pub use self::{
    append::{Append, Appended, Placement},
    cursor::{Cursor, Fence},
    retention::{Target, Trim},
};
use crate::{
    Effect, GroupId, IdSeed, Offset, PartitionCommand, PartitionKey, Refusal, Reply, Row, RowKey,
    StreamConfig, StreamDef, StreamName, Timestamp, dedup::DedupWindow,
};

/// The partition's copy of what the catalog says, since a shard can't read another while applying.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionSpec {
    pub stream: StreamName,
    pub id_seed: IdSeed,
    pub config: StreamConfig,
}

impl From<&StreamDef> for PartitionSpec {
    fn from(def: &StreamDef) -> Self {
        Self { stream: def.name.clone(), id_seed: def.id_seed, config: def.config.clone() }
    }
}

/// What the manifest knows of one segment file. A segment is never empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    pub base_offset: Offset,
    pub end_offset: Offset,
    /// The size of its batches, without the file's header.
    pub bytes: u64,
    pub first_time: Timestamp,
    pub last_time: Timestamp,
}

/// The part of a partition's state that has a fixed size.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionHead {
    spec: PartitionSpec,
    first_offset: Offset,
    end_offset: Offset,
    /// The offset after the last record that is not hidden.
    visible_end: Offset,
    hidden_records: u64,
    /// Bytes at the start of the first segment whose records are gone.
    trimmed_bytes: u64,
    first_time: Timestamp,
    last_time: Timestamp,
}

/// What applying a command changed beyond the state in memory.
#[derive(Debug)]
pub(crate) struct Changes<'a> {
    pub effects: &'a mut Vec<Effect>,
    pub dirty: &'a mut BTreeSet<RowKey>,
}

#[derive(Clone, Debug)]
pub struct Partition {
    key: PartitionKey,
    head: PartitionHead,
    segments: VecDeque<Segment>,
    segment_bytes: u64,
    cursors: BTreeMap<GroupId, Cursor>,
    message_ids: DedupWindow,
    producer_batches: DedupWindow,
}

impl Partition {
    pub(crate) fn new(key: PartitionKey, spec: PartitionSpec) -> Self {
        let head = PartitionHead {
            spec,
            first_offset: Offset(0),
            end_offset: Offset(0),
            visible_end: Offset(0),
            hidden_records: 0,
            trimmed_bytes: 0,
            first_time: Timestamp(0),
            last_time: Timestamp(0),
        };
        Self::from_head(key, head)
    }

    pub(crate) fn from_head(key: PartitionKey, head: PartitionHead) -> Self {
        Self {
            key,
            head,
            segments: VecDeque::new(),
            segment_bytes: 0,
            cursors: BTreeMap::new(),
            message_ids: DedupWindow::default(),
            producer_batches: DedupWindow::default(),
        }
    }

    pub fn key(&self) -> PartitionKey {
        self.key
    }

    pub fn spec(&self) -> &PartitionSpec {
        &self.head.spec
    }

    pub fn first_offset(&self) -> Offset {
        self.head.first_offset
    }

    pub fn end_offset(&self) -> Offset {
        self.head.end_offset
    }

    /// The stored size of the records that exist.
    pub fn bytes(&self) -> u64 {
        self.segment_bytes - self.head.trimmed_bytes
    }

    pub fn segments(&self) -> &VecDeque<Segment> {
        &self.segments
    }

    /// The segment in which to start looking for `target`.
    pub fn segment_for(&self, target: &Target) -> Option<&Segment> {
        self.segments.get(self.segments.partition_point(|segment| !target.is_reached_by(segment)))
    }

    pub fn check_within(&self, offset: Offset) -> Result<(), Refusal> {
        let end = self.head.end_offset;
        if offset > end { Err(Refusal::OffsetOutOfRange { offset, end }) } else { Ok(()) }
    }

    pub(crate) fn apply(
        &mut self,
        now: Timestamp,
        command: PartitionCommand,
        changes: &mut Changes<'_>,
    ) -> Result<Reply, Refusal> {
        match command {
            PartitionCommand::Append(append) => {
                return self.append(now, append, changes).map(Reply::Appended);
            }
            PartitionCommand::Trim(trim) => self.trim(trim, changes),
            PartitionCommand::ExpireDedup => self.expire_dedup(now),
            PartitionCommand::Claim { group, owner } => self.claim(group, owner, changes),
            PartitionCommand::Commit { group, next_offset, fence } => {
                self.commit(group, next_offset, fence.as_ref(), changes)?;
            }
            PartitionCommand::Seek { group, next_offset, generation } => {
                self.seek(group, next_offset, generation, changes)?;
            }
            PartitionCommand::DropCursor { group } => {
                self.cursors.remove(&group);
                changes.dirty.insert(RowKey::Cursor(self.key, group));
            }
        }
        Ok(Reply::Done)
    }

    pub(crate) fn set_spec(&mut self, spec: PartitionSpec) {
        self.head.spec = spec;
    }

    pub(crate) fn push_segment(&mut self, segment: Segment) {
        self.segment_bytes += segment.bytes;
        self.segments.push_back(segment);
    }

    /// Removes everything that the partition holds.
    pub(crate) fn remove(mut self, changes: &mut Changes<'_>) {
        while self.remove_oldest_segment(changes) {}
        changes.dirty.extend(self.cursors.keys().map(|group| RowKey::Cursor(self.key, *group)));
        changes.dirty.insert(RowKey::Partition(self.key));
    }

    pub(crate) fn dedup_windows(&self) -> [&DedupWindow; 2] {
        [&self.message_ids, &self.producer_batches]
    }

    pub(crate) fn dedup_windows_mut(&mut self) -> [&mut DedupWindow; 2] {
        [&mut self.message_ids, &mut self.producer_batches]
    }

    pub(crate) fn dedup_entries(&self) -> usize {
        self.message_ids.len() + self.producer_batches.len()
    }

    pub(crate) fn head_row(&self) -> Row {
        Row::Partition(self.key, self.head.clone())
    }

    pub(crate) fn rows(&self) -> impl Iterator<Item = Row> {
        let segments = self.segments.iter().map(|segment| Row::Segment(self.key, *segment));
        let cursors =
            self.cursors.iter().map(|(group, it)| Row::Cursor(self.key, *group, it.clone()));
        [self.head_row()].into_iter().chain(segments).chain(cursors)
    }
}
