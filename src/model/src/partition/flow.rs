//! Copying records between streams exactly once.
//!
//! A flow keeps a cursor in each source partition, and copies a batch in three commits:
//!
//! 1. The [`Plan`], which says where each record goes, is committed beside the cursor.
//! 2. Each part is appended to its destination together with an [`Origin`]. A destination
//!    remembers the last one from each source, and drops a repeat.
//! 3. The cursor moves, in the commit that holds the next plan.
//!
//! After a crash the stored plan is carried out again, so a change of rules can't split a batch.
//! A part that fails is planned anew only after its destination has committed that it is
//! withdrawn, since an append that seemed to fail may be stored already, or still be on its way.

use std::cmp::Ordering;

use serde::{Deserialize, Serialize};

use super::{Changes, Partition, RequestKey};
use crate::{FlowId, Offset, OffsetSet, PartitionKey, Row, RowKey, Runs, StreamId};

/// Names one plan of one flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub flow: FlowId,
    pub source: PartitionKey,
    pub sequence: u64,
}

/// How a part of a plan has ended. The destination decides that, once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fate {
    Arrived,
    Withdrawn,
}

/// The records of a batch that go to one partition.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlanPart {
    pub to: PartitionKey,
    pub offsets: Runs,
    /// Whether an earlier plan for the same batch has delivered it.
    pub is_done: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    /// The batch reaches from the cursor to here.
    pub end_offset: Offset,
    /// Of the rules that it was made by.
    pub revision: u64,
    pub parts: Vec<PlanPart>,
    /// The conversations that end with it.
    pub closes: Vec<RequestKey>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FlowTotals {
    pub copied: u64,
    pub unmatched: u64,
    /// Records that retention removed, or that were damaged, before they were copied.
    pub lost: u64,
    /// The rest are a proxy's. Requests whose sender may not write to their `reply_to`.
    pub refused: u64,
    pub replied: u64,
    pub timed_out: u64,
    pub late: u64,
    pub unknown: u64,
    pub undeliverable: u64,
    pub latency_sum_ms: u64,
    pub latency_max_ms: u64,
}

impl std::ops::Add for FlowTotals {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            copied: self.copied + other.copied,
            unmatched: self.unmatched + other.unmatched,
            lost: self.lost + other.lost,
            refused: self.refused + other.refused,
            replied: self.replied + other.replied,
            timed_out: self.timed_out + other.timed_out,
            late: self.late + other.late,
            unknown: self.unknown + other.unknown,
            undeliverable: self.undeliverable + other.undeliverable,
            latency_sum_ms: self.latency_sum_ms + other.latency_sum_ms,
            latency_max_ms: self.latency_max_ms.max(other.latency_max_ms),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FlowCursor {
    pub next_offset: Offset,
    /// Counts its plans.
    pub sequence: u64,
    pub plan: Option<Plan>,
    pub totals: FlowTotals,
    /// It holds no records.
    pub is_passive: bool,
    /// Records that it has passed, mostly because they were held, and copies once they are not.
    #[serde(default)]
    pub skipped: OffsetSet,
    /// The streams that had one of those before it was held.
    #[serde(default)]
    pub partly_copied: Vec<(Offset, StreamId)>,
    /// Where a replay stops. It holds its range, but is no consumer for `cleanup: acked`.
    #[serde(default)]
    pub end: Option<Offset>,
}

impl Partition {
    pub fn flow(&self, flow: FlowId) -> Option<&FlowCursor> {
        self.flows.get(&flow)
    }

    /// Each flow, and the next offset that it reads.
    pub(crate) fn flow_positions(&self) -> impl Iterator<Item = (FlowId, Offset)> {
        self.flows.iter().map(|(id, it)| (*id, it.next_offset))
    }

    pub fn flows(&self) -> impl Iterator<Item = &FlowCursor> {
        self.flows.values()
    }

    /// The flows that read from this partition, or have written to it.
    pub(crate) fn flow_ids(&self) -> impl Iterator<Item = FlowId> {
        self.flows.keys().copied().chain(self.origins.keys().map(|(flow, _)| *flow))
    }

    /// What has become of this partition's part of that plan. One that a later plan has
    /// overtaken counts as arrived: whoever still carries it out can't move the cursor.
    pub fn fate_of(&self, origin: Origin) -> Option<Fate> {
        let (last, fate) = self.origins.get(&(origin.flow, origin.source))?;
        match origin.sequence.cmp(last) {
            Ordering::Less => Some(Fate::Arrived),
            Ordering::Equal => Some(*fate),
            Ordering::Greater => None,
        }
    }

    /// The number of the last plan that has ended here.
    pub fn last_from(&self, flow: FlowId, source: PartitionKey) -> Option<u64> {
        self.origins.get(&(flow, source)).map(|(sequence, _)| *sequence)
    }

    pub(crate) fn set_origin(&mut self, origin: Origin, fate: Fate) {
        self.origins.insert((origin.flow, origin.source), (origin.sequence, fate));
    }

    pub(super) fn end_plan(&mut self, origin: Origin, fate: Fate, changes: &mut Changes<'_>) {
        self.set_origin(origin, fate);
        changes.dirty.insert(RowKey::Origin(self.key, origin.flow, origin.source));
    }

    pub(super) fn origin_row(&self, flow: FlowId, source: PartitionKey) -> Option<Row> {
        let (sequence, fate) = *self.origins.get(&(flow, source))?;
        let origin = Origin { flow, source, sequence };
        Some(match fate {
            Fate::Arrived => Row::Origin(self.key, origin),
            Fate::Withdrawn => Row::Withdrawal(self.key, origin),
        })
    }

    pub(crate) fn set_flow(&mut self, flow: FlowId, cursor: FlowCursor) {
        self.flows.insert(flow, cursor);
    }

    pub(super) fn open_flow(
        &mut self,
        flow: FlowId,
        (start, end): (Option<Offset>, Option<Offset>),
        is_passive: bool,
        changes: &mut Changes<'_>,
    ) {
        let next_offset =
            start.map_or(self.head.first_offset, |start| start.min(self.stable_end()));
        self.flows.entry(flow).or_insert(FlowCursor {
            next_offset,
            is_passive,
            end,
            ..FlowCursor::default()
        });
        self.revise(changes.dirty);
        changes.dirty.insert(RowKey::Flow(self.key, flow));
    }

    /// Takes `next` if it follows the cursor directly, and says whether it did.
    pub(super) fn step_flow(
        &mut self,
        flow: FlowId,
        next: FlowCursor,
        changes: &mut Changes<'_>,
    ) -> bool {
        changes.dirty.insert(RowKey::Flow(self.key, flow));
        self.flows
            .get_mut(&flow)
            .filter(|it| it.sequence + 1 == next.sequence)
            .map(|cursor| *cursor = next)
            .is_some()
    }

    pub(super) fn drop_flow(&mut self, flow: FlowId, changes: &mut Changes<'_>) {
        self.flows.remove(&flow);
        self.revise(changes.dirty);
        self.close_conversations(
            self.conversations(flow).map(|(request, _)| *request).collect(),
            changes,
        );
        changes.dirty.insert(RowKey::Flow(self.key, flow));
        let dropped = self.origins.extract_if(.., |(writer, _), _| *writer == flow);
        changes
            .dirty
            .extend(dropped.map(|((flow, source), _)| RowKey::Origin(self.key, flow, source)));
    }
}
