//! A group's place in a partition, and the fence that guards it.

use std::{ops::Range, sync::LazyLock};

use serde::{Deserialize, Serialize};

use super::{Changes, Partition, Reader};
use crate::{Cleanup, Consumer, Format, GroupId, Offset, OffsetSet, Refusal, RowKey, Timestamp};

static NO_OFFSETS: LazyLock<OffsetSet> = LazyLock::new(OffsetSet::default);

/// A member of a group, at one generation of the group's assignment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fence {
    pub consumer: String,
    pub generation: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    /// `None` until the first commit or seek.
    pub next_offset: Option<Offset>,
    /// The last member to be given the partition. It stays when that member leaves.
    pub owner: Option<String>,
    /// Commits from polls before this generation are fenced.
    pub generation: u64,
    /// Records that retention removed ahead of the cursor, and that it has since moved past.
    lost: u64,
    /// What a Kafka client gave as metadata with the commit.
    pub note: String,
    /// The first offset when the group was created, and the gaps after it then, which it has not lost.
    #[serde(default)]
    start: Option<(Offset, u64)>,
    /// Held records that it has passed, and is owed once they are released.
    #[serde(default)]
    pub skipped: OffsetSet,
    #[serde(default)]
    pub kafka: KafkaFence,
    /// The records that commits have passed. A seek adds none.
    #[serde(default)]
    pub consumed: u64,
    /// When it was created, was given work by a seek, or last committed.
    #[serde(default)]
    pub moved_at: Timestamp,
    /// When retention last took a record that it had not committed, or 0.
    #[serde(default)]
    pub lost_at: Timestamp,
}

/// Kafka's members are in another shard. So a commit notes the epoch, then has its member checked by the
/// coordinator, and counts only if the partition has not passed on in between.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KafkaFence {
    pub epoch: u64,
    /// Whether the group was last used through Kafka's protocol.
    is_in_use: bool,
    /// It has been moved since a member was last given the partition.
    was_moved: bool,
}

/// What a commit through Kafka's protocol relies on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KafkaCommit {
    pub epoch: u64,
    pub is_member: bool,
}

impl Cursor {
    /// Where it began.
    pub fn start(&self) -> Offset {
        self.start.unwrap_or_default().0
    }

    pub(super) fn is_read_by(&self, group: GroupId, reader: Reader) -> bool {
        reader == Reader::Group(group)
            || matches!(reader, Reader::Kafka | Reader::KafkaUncommitted) && self.kafka.is_in_use
    }

    /// Fences the commits of Kafka's members that are under way.
    pub(super) fn fence_kafka(&mut self, was_moved: bool, format: Format) {
        if format >= Format::V2 {
            self.kafka = KafkaFence { epoch: self.kafka.epoch + 1, was_moved, ..self.kafka };
        }
    }
}

impl Partition {
    pub fn cursor(&self, group: GroupId) -> Option<&Cursor> {
        self.cursors.get(&group)
    }

    pub fn cursor_groups(&self) -> impl Iterator<Item = GroupId> {
        self.cursors.keys().copied()
    }

    /// Where a group goes on reading. Retention may have passed it.
    pub fn resume_offset(&self, group: GroupId) -> Offset {
        let known = self.cursor(group).and_then(|it| it.next_offset.or(it.start.map(|it| it.0)));
        known.unwrap_or(self.head.first_offset)
    }

    /// The flows that hold records, open transactions, and with `acked` the groups: what is ahead of each, and what it has skipped.
    pub(crate) fn cursors_of(
        &self,
        cleanup: Cleanup,
    ) -> impl Iterator<Item = (Consumer, Range<Offset>, &OffsetSet)> {
        let endless = Offset(u64::MAX);
        let undecided = (self.stable_end() < self.end_offset()).then(|| self.stable_end()..endless);
        let flows = self.flows.iter().filter(|(_, it)| !it.is_passive);
        let groups = self.cursors.iter().filter(move |_| cleanup == Cleanup::Acked);
        flows
            .map(move |(id, it)| {
                (Consumer::Flow(*id), it.next_offset..it.end.unwrap_or(endless), &it.skipped)
            })
            .chain(groups.map(move |(id, it)| {
                (Consumer::Group(*id), self.resume_offset(*id)..endless, &it.skipped)
            }))
            .chain(undecided.map(|it| (Consumer::Transaction, it, &*NO_OFFSETS)))
    }

    /// The records that retention removed before the group had committed them.
    pub fn lost(&self, group: GroupId) -> u64 {
        let Some(cursor) = self.cursor(group) else { return 0 };
        let never_there = cursor.start.map_or(0, |(_, gaps)| gaps);
        (cursor.lost + self.removed_from(self.resume_offset(group))).saturating_sub(never_there)
    }

    pub(super) fn open_cursor(&mut self, group: GroupId, changes: &mut Changes<'_>) {
        let start = (self.head.first_offset, self.removed_from(self.head.first_offset));
        self.cursors.entry(group).or_insert(Cursor { start: Some(start), ..Cursor::default() });
        changes.dirty.insert(RowKey::Cursor(self.key, group));
        self.revise(changes.dirty);
    }

    fn move_cursor(
        &mut self,
        group: GroupId,
        to: Offset,
        changes: &mut Changes<'_>,
    ) -> &mut Cursor {
        let from = self.resume_offset(group);
        let lost = self.removed_from(from).saturating_sub(self.removed_from(to));
        if to < from {
            self.revise(changes.dirty);
        }
        self.pass_redeliveries(group, to, changes);
        let cursor = self.cursor_mut(group, changes);
        (cursor.next_offset, cursor.lost) = (Some(to), cursor.lost + lost);
        cursor.note.clear();
        cursor
    }

    /// Unless `is_commit`, the cursor was opened or moved by a seek.
    pub(crate) fn note_move(
        &mut self,
        now: Timestamp,
        group: GroupId,
        moved: Range<Offset>,
        is_commit: bool,
    ) {
        let from = moved.start.max(self.head.first_offset);
        // What it had to read before a seek has been waiting all along.
        let had_work =
            from < self.visible_end() && self.cursor(group).is_some_and(|it| it.moved_at.0 > 0);
        if is_commit && moved.is_empty() || !is_commit && had_work {
            return;
        }
        let records = if is_commit { self.count_records(from..moved.end) } else { 0 };
        if let Some(cursor) = self.cursors.get_mut(&group) {
            (cursor.consumed, cursor.moved_at) = (cursor.consumed + records, now);
        }
    }

    /// Retention has removed records before `end`. Gives the groups that had not committed them.
    pub(crate) fn note_losses(&mut self, now: Timestamp, end: Offset) -> Vec<GroupId> {
        let is_overtaken = |group: &GroupId| {
            let next = self.resume_offset(*group);
            self.head.spec.config.cleanup != Cleanup::Acked
                && next < end
                && self.removed_from(next) > 0
        };
        let groups = Vec::from_iter(self.cursor_groups().filter(is_overtaken));
        for group in &groups {
            self.cursors.entry(*group).and_modify(|it| it.lost_at = now);
        }
        groups
    }

    pub(crate) fn set_cursor(&mut self, group: GroupId, cursor: Cursor) {
        self.cursors.insert(group, cursor);
    }

    pub(super) fn claim(&mut self, group: GroupId, owner: Fence, changes: &mut Changes<'_>) {
        let (format, cursor) = (changes.format, self.cursor_mut(group, changes));
        cursor.owner = Some(owner.consumer);
        cursor.generation = cursor.generation.max(owner.generation);
        cursor.fence_kafka(false, format);
        cursor.kafka.is_in_use = false;
    }

    /// One that comes late does no harm: a member that is still there commits again.
    pub(super) fn claim_for_kafka(&mut self, group: GroupId, changes: &mut Changes<'_>) {
        let (format, cursor) = (changes.format, self.cursor_mut(group, changes));
        cursor.fence_kafka(false, format);
        (cursor.owner, cursor.kafka.is_in_use) = (None, true);
    }

    pub(super) fn drop_cursor(&mut self, group: GroupId, changes: &mut Changes<'_>) {
        self.cursors.remove(&group);
        self.revise(changes.dirty);
        self.forget_redeliveries(|_, _| false, changes);
        self.drop_pending_commits(group, changes);
        changes.dirty.insert(RowKey::Cursor(self.key, group));
    }

    /// The fences stay, since a commit from before may still be under way.
    pub(super) fn forget_commit(&mut self, group: GroupId, changes: &mut Changes<'_>) {
        let Some(old) = self.cursor(group).cloned() else { return };
        self.drop_cursor(group, changes);
        self.open_cursor(group, changes);
        let (format, cursor) = (changes.format, self.cursor_mut(group, changes));
        (cursor.generation, cursor.kafka) = (old.generation, old.kafka);
        (cursor.consumed, cursor.moved_at) = (old.consumed, old.moved_at);
        cursor.fence_kafka(false, format);
    }

    pub(crate) fn check_fences(
        &self,
        group: GroupId,
        (fence, kafka): (Option<&Fence>, Option<KafkaCommit>),
    ) -> Result<(), Refusal> {
        let admits = |fence: &Fence| {
            self.cursor(group).is_some_and(|cursor| {
                cursor.owner.as_ref() == Some(&fence.consumer)
                    && fence.generation >= cursor.generation
            })
        };
        let known = self.cursor(group).map(|it| it.kafka).unwrap_or_default();
        let is_current =
            |it: KafkaCommit| it.epoch == known.epoch && !(it.is_member && known.was_moved);
        match fence.is_none_or(admits) && kafka.is_none_or(is_current) {
            true => Ok(()),
            false => Err(Refusal::Fenced { partition: self.key.partition }),
        }
    }

    pub(super) fn commit(
        &mut self,
        group: GroupId,
        next_offset: Offset,
        (fence, kafka): (Option<&Fence>, Option<KafkaCommit>),
        changes: &mut Changes<'_>,
    ) -> Result<&mut Cursor, Refusal> {
        self.check_fences(group, (fence, kafka))?;
        // A migration commits a Kafka group's offsets before it has copied the records.
        if kafka.is_none() {
            self.check_within(next_offset)?;
        }
        let (passed, format) = (self.resume_offset(group)..next_offset, changes.format);
        let held = self.holds().open().filter(|_| format >= Format::V2);
        let held =
            Vec::from_iter(held.map(|(it, _)| it.start.max(passed.start)..it.end.min(passed.end)));
        let cursor = self.move_cursor(group, next_offset, changes);
        cursor.skipped.extend(held);
        cursor.kafka.is_in_use |= kafka.is_some();
        // The group has no members then, but one that it had may still have a commit under way.
        if fence.is_none() && !kafka.is_some_and(|it| it.is_member) {
            cursor.fence_kafka(false, format);
        }
        Ok(cursor)
    }

    pub(super) fn seek(
        &mut self,
        group: GroupId,
        next_offset: Offset,
        generation: u64,
        changes: &mut Changes<'_>,
    ) -> Result<(), Refusal> {
        self.check_within(next_offset)?;
        self.drop_pending_commits(group, changes);
        // It will read these in their place.
        self.cursor_mut(group, changes).skipped.remove(next_offset..Offset(u64::MAX));
        let (format, cursor) = (changes.format, self.move_cursor(group, next_offset, changes));
        cursor.generation = cursor.generation.max(generation);
        cursor.fence_kafka(true, format);
        Ok(())
    }

    pub(super) fn cursor_mut(&mut self, group: GroupId, changes: &mut Changes<'_>) -> &mut Cursor {
        changes.dirty.insert(RowKey::Cursor(self.key, group));
        self.cursors.entry(group).or_default()
    }
}
