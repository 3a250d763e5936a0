//! One partition's state: its offsets, segments, cursors and dedup windows.

mod append;
mod conversations;
mod cursor;
mod dedup;
mod flow;
mod marks;
mod producers;
mod quarantine;
mod redelivery;
mod replica;
mod retention;
mod rows;
mod segment;
mod transactions;
mod visibility;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::Range,
};

use serde::{Deserialize, Serialize};

pub use self::{
    append::{Append, Appended, Placement},
    conversations::{Conversation, RequestKey},
    cursor::{Cursor, Fence, KafkaCommit},
    flow::{Fate, FlowCursor, FlowTotals, Origin, Plan, PlanPart},
    marks::{Damage, Hold, Holds},
    producers::{ProducerState, Sequence},
    redelivery::Redeliver,
    replica::{Positions, Replicated},
    retention::{Target, Trim},
    segment::{Compaction, ObjectId, Place, Replacement, RewriteCause, Segment},
    transactions::{OpenTransaction, PendingCommit, PendingSettlement, TransactionStep},
    visibility::{Erase, Marks, Reader, Visibility},
};
use crate::{
    Effect, FlowId, Format, GroupId, IdSeed, LaneSpan, Offset, PartitionCommand, PartitionKey,
    Refusal, Reply, RowKey, StreamConfig, StreamDef, StreamName, Timestamp, dedup::DedupWindow,
    queue::QueueKey,
};

/// The partition's copy of what the catalog says, since a shard can't read another while applying.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionSpec {
    pub stream: StreamName,
    pub id_seed: IdSeed,
    pub config: StreamConfig,
    /// For a log of dead letters or a journal, its queue. The rest then describes the queue's source.
    pub owner: Option<QueueKey>,
    pub is_paused: bool,
    /// It takes records only from another site.
    pub is_replica: bool,
}

impl From<&StreamDef> for PartitionSpec {
    fn from(def: &StreamDef) -> Self {
        Self {
            stream: def.name.clone(),
            id_seed: def.id_seed,
            config: def.config.clone(),
            owner: None,
            is_paused: def.control.is_paused,
            is_replica: def.replica.as_ref().is_some_and(|it| it.promoted_at.is_none()),
        }
    }
}

/// The part of a partition's state that has a fixed size.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionHead {
    spec: PartitionSpec,
    first_offset: Offset,
    end_offset: Offset,
    /// The offset after the last record that is not hidden.
    visible_end: Offset,
    /// The records before this came from another site.
    replicated_end: Offset,
    compaction: Compaction,
    /// Bytes at the start of the first segment whose records are gone.
    trimmed_bytes: u64,
    trimmed_records: u32,
    first_time: Timestamp,
    last_time: Timestamp,
    /// The highest id among the producers that it no longer knows.
    forgotten_producer: u64,
    /// See [`Partition::visible_start`]. Format 1 did not note it.
    #[serde(default)]
    visible_start: Option<Offset>,
    #[serde(default)]
    expired_end: Offset,
    /// The offset after the last record that has a key.
    #[serde(default)]
    keyed_end: Offset,
    #[serde(default)]
    revision: u64,
    /// For each dedup window.
    #[serde(default)]
    spilled: [dedup::Spilled; 2],
    /// Of the batches that have been stored, and whose followers have not come yet.
    #[serde(default)]
    open_tags: Vec<u64>,
}

/// What applying a command changed beyond the state in memory.
#[derive(Debug)]
pub(crate) struct Changes<'a> {
    pub effects: &'a mut Vec<Effect>,
    pub dirty: &'a mut BTreeSet<RowKey>,
    /// What retention removed, each with the lanes of the segment that it was in.
    pub removed: Vec<(Range<Offset>, Vec<LaneSpan>)>,
    pub format: Format,
}

impl<'a> Changes<'a> {
    pub fn new(
        effects: &'a mut Vec<Effect>,
        dirty: &'a mut BTreeSet<RowKey>,
        format: Format,
    ) -> Self {
        Self { effects, dirty, removed: Vec::new(), format }
    }
}

#[derive(Clone, Debug)]
pub struct Partition {
    key: PartitionKey,
    head: PartitionHead,
    segments: VecDeque<Segment>,
    /// For each of `segments`.
    lanes: VecDeque<Vec<LaneSpan>>,
    segment_bytes: u64,
    cursors: BTreeMap<GroupId, Cursor>,
    flows: BTreeMap<FlowId, FlowCursor>,
    /// The sequence of the last plan that each flow has ended here, from each of its sources.
    origins: BTreeMap<(FlowId, PartitionKey), (u64, Fate)>,
    marks: Marks,
    damage: BTreeMap<Offset, Damage>,
    conversations: BTreeMap<RequestKey, Conversation>,
    producers: BTreeMap<u64, ProducerState>,
    /// By their producers.
    transactions: BTreeMap<u64, OpenTransaction>,
    message_ids: DedupWindow,
    producer_batches: DedupWindow,
}

impl Partition {
    pub(crate) fn new(key: PartitionKey, spec: PartitionSpec, format: Format) -> Self {
        let head = PartitionHead {
            spec,
            first_offset: Offset(0),
            end_offset: Offset(0),
            visible_end: Offset(0),
            replicated_end: Offset(0),
            compaction: Compaction::default(),
            trimmed_bytes: 0,
            trimmed_records: 0,
            first_time: Timestamp(0),
            last_time: Timestamp(0),
            forgotten_producer: 0,
            visible_start: (format >= Format::V2).then_some(Offset(0)),
            expired_end: Offset(0),
            keyed_end: Offset(0),
            revision: 0,
            spilled: Default::default(),
            open_tags: Vec::new(),
        };
        Self::from_head(key, head)
    }

    pub(crate) fn from_head(key: PartitionKey, head: PartitionHead) -> Self {
        Self {
            key,
            head,
            segments: VecDeque::new(),
            lanes: VecDeque::new(),
            flows: BTreeMap::new(),
            origins: BTreeMap::new(),
            marks: Marks::default(),
            damage: BTreeMap::new(),
            conversations: BTreeMap::new(),
            segment_bytes: 0,
            producers: BTreeMap::new(),
            transactions: BTreeMap::new(),
            cursors: BTreeMap::new(),
            message_ids: DedupWindow::default(),
            producer_batches: DedupWindow::default(),
        }
    }

    pub(crate) fn upgrade(&mut self) {
        let keyed = self.segments.iter().rfind(|it| it.has_terms).map(|it| it.end_offset);
        (self.head.visible_start, self.head.revision) = (Some(self.head.first_offset), 0);
        self.head.keyed_end = keyed.unwrap_or_default();
        self.segments.iter_mut().for_each(|it| it.visible_end = None);
        // Format 1 left the bytes of what was discarded.
        let discarded = self.marks.holds.0.iter().filter(|(_, it)| it.is_discarded);
        let first = self.segments.front().map_or(self.head.end_offset, |it| it.base_offset);
        self.restore_erased(
            discarded.map(|(start, it)| first.max(*start)..it.end_offset).collect(),
        );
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

    /// How many it holds, hidden ones included.
    pub fn records(&self) -> u64 {
        self.segments.iter().map(|it| u64::from(it.records)).sum::<u64>()
            - u64::from(self.head.trimmed_records)
    }

    /// The offset after the last record that is not hidden.
    pub fn visible_end(&self) -> Offset {
        self.head.visible_end
    }

    /// The offset after the last record that has a key.
    pub fn keyed_end(&self) -> Offset {
        self.head.keyed_end
    }

    /// The stored size of the records that exist.
    pub fn bytes(&self) -> u64 {
        self.segment_bytes - self.head.trimmed_bytes
    }

    pub fn segments(&self) -> &VecDeque<Segment> {
        &self.segments
    }

    /// Each segment with the lanes in it.
    pub fn lanes(&self) -> impl Iterator<Item = (&Segment, &[LaneSpan])> {
        self.segments.iter().zip(self.lanes.iter().map(Vec::as_slice))
    }

    /// No later record has an earlier time, so none that is delayed can be due by then.
    pub fn last_time(&self) -> Timestamp {
        self.head.last_time
    }

    pub(crate) fn advance_time(&mut self, now: Timestamp, dirty: &mut BTreeSet<RowKey>) {
        self.head.last_time = self.head.last_time.max(now);
        dirty.insert(RowKey::Partition(self.key));
    }

    /// The segment in which to start looking for `target`.
    pub fn segment_for(&self, target: &Target) -> Option<&Segment> {
        self.segments.get(self.segments.partition_point(|segment| !target.is_reached_by(segment)))
    }

    pub fn check_within(&self, offset: Offset) -> Result<(), Refusal> {
        let end = self.head.end_offset;
        if offset > end { Err(Refusal::OffsetOutOfRange { offset, end }) } else { Ok(()) }
    }

    /// `held_bytes` are those that can't be dropped to make room.
    pub(crate) fn apply(
        &mut self,
        now: Timestamp,
        command: PartitionCommand,
        held_bytes: u64,
        changes: &mut Changes<'_>,
    ) -> Result<Reply, Refusal> {
        match command {
            PartitionCommand::Append(Append { origin: Some(origin), .. })
                if self.fate_of(origin) == Some(Fate::Withdrawn) =>
            {
                return Ok(Reply::Outdated);
            }
            PartitionCommand::Append(append) => {
                return self.append(now, append, held_bytes, changes).map(Reply::Appended);
            }
            PartitionCommand::Trim(trim) => {
                self.trim(trim, changes);
                if changes.format >= Format::V2 {
                    self.erase(
                        &vec![Offset(0)..trim.first_offset.min(self.head.first_offset)].into(),
                        changes,
                    );
                }
            }
            PartitionCommand::Expire { revision, .. } if revision != self.head.revision => {
                return Ok(Reply::Outdated);
            }
            PartitionCommand::Expire { trim, .. } => self.trim(trim, changes),
            PartitionCommand::OpenCursor { group } => self.open_cursor(group, changes),
            PartitionCommand::ClaimForKafka { group } => self.claim_for_kafka(group, changes),
            PartitionCommand::Skip { reader, offsets } => self.skip(reader, offsets, changes),
            PartitionCommand::Redeliver(it) => {
                if !self.redeliver(now, it, changes) {
                    return Ok(Reply::Outdated);
                }
            }
            PartitionCommand::ExpireDedup => self.expire_dedup(now),
            PartitionCommand::Claim { group, owner } => self.claim(group, owner, changes),
            PartitionCommand::Commit { group, next_offset, fence, note, kafka } => {
                self.commit(group, next_offset, (fence.as_ref(), kafka), changes)?.note = note;
            }
            PartitionCommand::Seek { group, next_offset, generation } => {
                self.seek(group, next_offset, generation, changes)?;
            }
            PartitionCommand::OpenFlow { flow, start, is_passive, end } => {
                self.open_flow(flow, (start, end), is_passive, changes)
            }
            PartitionCommand::StepFlow { flow, cursor, closed } => {
                if !self.step_flow(flow, *cursor, changes) {
                    return Ok(Reply::Outdated);
                }
                self.close_conversations(closed, changes);
            }
            PartitionCommand::OpenConversations(origin, opened) => {
                self.open_conversations(origin, opened, changes)
            }
            PartitionCommand::Withdraw(origin) => match self.fate_of(origin) {
                Some(Fate::Arrived) => return Ok(Reply::Outdated),
                Some(Fate::Withdrawn) => {}
                None => self.end_plan(origin, Fate::Withdrawn, changes),
            },
            PartitionCommand::Replicate(shipment) => {
                self.replicate(now, shipment, held_bytes, changes)?
            }
            PartitionCommand::Discard(offset) => self.end_quarantine(offset, changes)?,
            PartitionCommand::DropFlow { flow } => self.drop_flow(flow, changes),
            PartitionCommand::DropCursor { group } => self.drop_cursor(group, changes),
            PartitionCommand::ForgetCommit { group } => self.forget_commit(group, changes),
        }
        Ok(Reply::Done)
    }

    pub(crate) fn set_spec(&mut self, spec: PartitionSpec) {
        self.head.spec = spec;
        self.head.revision += 1;
    }

    pub(crate) fn push_segment(&mut self, segment: Segment, lanes: Vec<LaneSpan>) {
        self.lanes.push_back(lanes);
        self.segment_bytes += segment.bytes;
        self.segments.push_back(segment);
    }

    /// Removes everything that the partition holds.
    pub(crate) fn remove(mut self, changes: &mut Changes<'_>) {
        while self.remove_oldest_segment(changes) {}
        changes.dirty.extend(self.row_keys());
        changes.effects.extend((self.head.end_offset > Offset(0)).then_some(Effect::WipeLog));
    }
}
