//! The commands that change a shard, and what applying one gives back.
//!
//! Commands are stored as MessagePack, with variants by name and fields by position. To keep old
//! logs readable, add a field only at the end and with `#[serde(default)]`, and rename no variant.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    Append, Appended, AuditEntry, AuditLog, Author, CatalogCommand, Conversation, Fence,
    FlowCursor, FlowId, GroupId, Offset, Origin, PartitionKey, PartitionSpec, RequestKey, Trim,
    format::{BatchHeader, Malformed},
    queue::{QueueCommand, QueueConfig, QueueKey, QueueReply},
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Command {
    Catalog(CatalogCommand, Author),
    /// Adds events that are not changes to the catalog.
    Audit(AuditLog, Vec<AuditEntry>),
    /// Creates a partition, or gives it the settings that the catalog now has.
    PutPartition(PartitionKey, Box<PartitionSpec>),
    DropPartition(PartitionKey),
    Partition(PartitionKey, PartitionCommand),
    /// Creates a queue, or gives it new settings. A new one starts at the end if `from_end`.
    PutQueue {
        key: QueueKey,
        config: Box<QueueConfig>,
        from_end: bool,
    },
    DropQueue(QueueKey),
    Queue(QueueKey, QueueCommand),
    /// Changes nothing. It shows that the shard can commit.
    Ping,
    /// Bounds dedup memory. It is a command because a replay has to forget the same entries.
    SetDedupLimit {
        entries: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PartitionCommand {
    Append(Append),
    Trim(Trim),
    /// Frees the dedup memory of a partition that gets no more publishes.
    ExpireDedup,
    /// Passes the partition to a member of a group, fencing the member before it.
    Claim {
        group: GroupId,
        owner: Fence,
    },
    /// Moves a cursor. With a fence, only if the partition has not passed on since.
    Commit {
        group: GroupId,
        next_offset: Offset,
        fence: Option<Fence>,
    },
    /// Moves a cursor and fences every poll before `generation`.
    Seek {
        group: GroupId,
        next_offset: Offset,
        generation: u64,
    },
    DropCursor {
        group: GroupId,
    },
    /// It starts at the first record, or at `start` but no later than the end.
    OpenFlow {
        flow: FlowId,
        start: Option<Offset>,
        is_passive: bool,
    },
    OpenConversations(Origin, Vec<(RequestKey, Conversation)>),
    /// Ends a record's quarantine without releasing it.
    Discard(Offset),
    /// Replaces a flow's cursor with the one whose sequence is next.
    StepFlow {
        flow: FlowId,
        cursor: Box<FlowCursor>,
        closed: Vec<RequestKey>,
    },
    /// Forgets a flow, both as a reader and as a writer.
    DropFlow {
        flow: FlowId,
    },
}

impl Command {
    /// Encodes everything but the batch body, which is [`Self::body`].
    pub fn encode(&self, out: &mut Vec<u8>) {
        crate::row::encode_into(self, out);
    }

    pub fn decode(encoded: &[u8], body: Bytes) -> Result<Self, Malformed> {
        let mut command = rmp_serde::from_slice(encoded).map_err(|_| Malformed)?;
        if let Self::Partition(_, PartitionCommand::Append(Append { body: batch, .. }))
        | Self::Queue(_, QueueCommand::Bury { copies: batch, .. }) = &mut command
        {
            batch.bytes = body;
        }
        Ok(command)
    }

    /// The records that the command carries, and their checksum.
    pub fn body(&self) -> Option<(&Bytes, u32)> {
        match self {
            Self::Partition(_, PartitionCommand::Append(Append { body: batch, .. }))
            | Self::Queue(_, QueueCommand::Bury { copies: batch, .. }) => {
                Some((&batch.bytes, batch.crc))
            }
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    Done,
    Created,
    Appended(Appended),
    Queue(QueueReply),
    /// The command had been overtaken by another, and changed nothing.
    Outdated,
}

/// What the store has to do to segment files because of a command. A segment is named by its
/// partition and its base offset.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Effect {
    /// `position` counts the bytes of the batches before this one in the segment.
    WriteBatch {
        key: PartitionKey,
        segment: Offset,
        position: u64,
        header: BatchHeader,
        body: Bytes,
    },
    RemoveSegment {
        key: PartitionKey,
        segment: Offset,
    },
}
