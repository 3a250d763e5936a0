//! A group's place in a partition, and the fence that guards it.

use serde::{Deserialize, Serialize};

use super::{Changes, Partition};
use crate::{GroupId, Offset, Refusal, RowKey};

/// A member of a group, at one generation of the group's assignment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fence {
    pub consumer: String,
    pub generation: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    /// `None` until the first commit or seek. Until then the group holds back no cleanup.
    pub next_offset: Option<Offset>,
    /// The last member to be given the partition. It stays when that member leaves.
    pub owner: Option<String>,
    /// Commits from polls before this generation are fenced.
    pub generation: u64,
    /// Records that retention removed ahead of the cursor, and that it has since moved past.
    lost: u64,
    /// What a Kafka client gave as metadata with the commit.
    pub note: String,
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
        self.cursor(group).and_then(|cursor| cursor.next_offset).unwrap_or(self.head.first_offset)
    }

    /// The records that retention removed before the group had committed them.
    pub fn lost(&self, group: GroupId) -> u64 {
        self.cursor(group).map_or(0, |it| it.lost)
            + self.head.first_offset.min(self.head.visible_end).since(self.resume_offset(group))
    }

    fn move_cursor(
        &mut self,
        group: GroupId,
        to: Offset,
        changes: &mut Changes<'_>,
    ) -> &mut Cursor {
        let lost = to.min(self.head.first_offset).since(self.resume_offset(group));
        let cursor = self.cursor_mut(group, changes);
        (cursor.next_offset, cursor.lost) = (Some(to), cursor.lost + lost);
        cursor.note.clear();
        cursor
    }

    pub(crate) fn set_cursor(&mut self, group: GroupId, cursor: Cursor) {
        self.cursors.insert(group, cursor);
    }

    pub(super) fn claim(&mut self, group: GroupId, owner: Fence, changes: &mut Changes<'_>) {
        let cursor = self.cursor_mut(group, changes);
        cursor.owner = Some(owner.consumer);
        cursor.generation = cursor.generation.max(owner.generation);
    }

    pub(super) fn commit(
        &mut self,
        group: GroupId,
        next_offset: Offset,
        fence: Option<&Fence>,
        changes: &mut Changes<'_>,
    ) -> Result<&mut Cursor, Refusal> {
        let admits = |fence: &Fence| {
            self.cursor(group).is_some_and(|cursor| {
                cursor.owner.as_ref() == Some(&fence.consumer)
                    && fence.generation >= cursor.generation
            })
        };
        if !fence.is_none_or(admits) {
            return Err(Refusal::Fenced { partition: self.key.partition });
        }
        self.check_within(next_offset)?;
        Ok(self.move_cursor(group, next_offset, changes))
    }

    pub(super) fn seek(
        &mut self,
        group: GroupId,
        next_offset: Offset,
        generation: u64,
        changes: &mut Changes<'_>,
    ) -> Result<(), Refusal> {
        self.check_within(next_offset)?;
        let cursor = self.move_cursor(group, next_offset, changes);
        cursor.generation = cursor.generation.max(generation);
        Ok(())
    }

    pub(super) fn cursor_mut(&mut self, group: GroupId, changes: &mut Changes<'_>) -> &mut Cursor {
        changes.dirty.insert(RowKey::Cursor(self.key, group));
        self.cursors.entry(group).or_default()
    }
}
