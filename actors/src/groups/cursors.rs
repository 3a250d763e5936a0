//! Reading a group's cursors.

use mq_model::{Cursor, GroupDef, GroupId, Offset, PartitionKey, StreamDef};
use mq_store::{Shard, StoreError};
use serde::{Deserialize, Serialize};

use super::Groups;
use crate::{BrokerError, core::Core, query::Query};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CursorInfo {
    pub partition: u32,
    pub next_offset: Offset,
    pub end_offset: Offset,
    pub lag: u64,
    pub lost: u64,
    /// The records that its commits have passed.
    pub consumed: u64,
}

/// The sums over a group's cursors.
#[derive(Clone, Copy, Debug)]
pub struct GroupProgress {
    pub consumed: u64,
    pub lag: u64,
    pub lost: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct DescribeCursor(pub GroupId);

impl Query for DescribeCursor {
    type Key = PartitionKey;
    type Answer = CursorInfo;
    const BLOCKS: bool = true;

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        let mut info = {
            let applied = shard.applied();
            let it = applied.state.partition(key)?;
            CursorInfo {
                partition: key.partition,
                next_offset: it.resume_offset(self.0),
                end_offset: it.end_offset(),
                lag: it.redeliveries_for(self.0),
                lost: it.lost(self.0),
                consumed: it.cursor(self.0).map_or(0, |it| it.consumed),
            }
        };
        info.lag += shard.visible_from(key, info.next_offset)?;
        Ok(info)
    }
}

/// The cursor as it is stored, and the offset at which the group goes on.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct GetCursor(pub GroupId);

impl Query for GetCursor {
    type Key = PartitionKey;
    type Answer = (Cursor, Offset);

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        let applied = shard.applied();
        let it = applied.state.partition(key)?;
        Ok((it.cursor(self.0).cloned().unwrap_or_default(), it.resume_offset(self.0)))
    }
}

impl Groups<'_> {
    pub async fn cursor(
        self,
        stream: &StreamDef,
        group: &GroupDef,
        partition: u32,
    ) -> Result<CursorInfo, BrokerError> {
        self.broker.core().ask(stream.locate(partition)?, DescribeCursor(group.id)).await
    }

    /// One for each partition.
    pub async fn cursors(
        self,
        stream: &StreamDef,
        group: &GroupDef,
    ) -> Result<Vec<CursorInfo>, BrokerError> {
        self.broker.core().ask_existing(stream.partitions(), DescribeCursor(group.id)).await
    }

    pub async fn progress(
        self,
        stream: &StreamDef,
        group: &GroupDef,
    ) -> Result<GroupProgress, BrokerError> {
        let cursors = self.cursors(stream, group).await?;
        let sum = |part: fn(&CursorInfo) -> u64| cursors.iter().map(part).sum();
        Ok(GroupProgress {
            consumed: sum(|it| it.consumed),
            lag: sum(|it| it.lag),
            lost: sum(|it| it.lost),
        })
    }

    /// Also says whether an open transaction may still move it. Both are the defaults in a partition
    /// that is still being created.
    pub async fn stored_cursor(
        self,
        stream: &StreamDef,
        group: &GroupDef,
        partition: u32,
    ) -> Result<(Cursor, bool), BrokerError> {
        match self.broker.core().ask(stream.locate(partition)?, GetCommit(group.id)).await {
            Err(error) if crate::query::is_missing(&error) => Ok(Default::default()),
            other => other,
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct GetCommit(GroupId);

impl Query for GetCommit {
    type Key = PartitionKey;
    type Answer = (Cursor, bool);

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        let applied = shard.applied();
        let it = applied.state.partition(key)?;
        Ok((it.cursor(self.0).cloned().unwrap_or_default(), it.has_pending_commit(self.0)))
    }
}
