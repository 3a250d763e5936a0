//! The commands that change a shard, and what applying one gives back.
//!
//! Commands are stored as MessagePack, with variants by name and fields by position. To keep old
//! logs readable, add a field only at the end and with `#[serde(default)]`, and rename no variant.

use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    Append, Appended, AuditEntry, AuditLog, Author, CatalogCommand, Compaction, Conversation,
    Fence, FlowCursor, FlowId, GroupId, Hold, ObjectId, Offset, Origin, PartitionKey,
    PartitionSpec, Positions, Replacement, Replicated, RequestKey, Segment, SubscriptionId, Trim,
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
    Storage(PartitionKey, StorageCommand),
    /// An object whose segment is gone has been deleted from the archive.
    ForgetObject(ObjectId),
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
    Replicate(Replicated),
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
        note: String,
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
    /// Makes sure that a plan's copies never arrive here. It is outdated if they have.
    Withdraw(Origin),
    /// Forgets a flow, both as a reader and as a writer.
    DropFlow {
        flow: FlowId,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StorageCommand {
    /// Closes the last segment.
    Seal,
    Replace(Box<Replacement>),
    Compacted(Compaction),
    /// It comes before the upload, so that an object is never left behind unknown.
    BeginUpload(ObjectId),
    FinishUpload(ObjectId),
    Hold(Offset, Hold),
    EndHold {
        start: Offset,
        discards: bool,
    },
    NoteDamage(Range<Offset>),
    EndDamage {
        start: Offset,
        discards: bool,
    },
    /// Moves a replica's consumers to where its source's are.
    Follow(Box<Positions<GroupId, SubscriptionId>>),
}

impl Command {
    /// Encodes everything but the batch body, which is [`Self::body`].
    pub fn encode(&self, out: &mut Vec<u8>) {
        crate::row::encode_into(self, out);
    }

    pub fn decode(encoded: &[u8], body: Bytes) -> Result<Self, Malformed> {
        let mut command = rmp_serde::from_slice(encoded).map_err(|_| Malformed)?;
        if let Self::Partition(
            _,
            PartitionCommand::Append(Append { body: batch, .. })
            | PartitionCommand::Replicate(Replicated { bodies: batch, .. }),
        )
        | Self::Queue(_, QueueCommand::Bury { copies: batch, .. }) = &mut command
        {
            batch.bytes = body;
        }
        Ok(command)
    }

    /// The records that the command carries, and their checksum.
    pub fn body(&self) -> Option<(&Bytes, u32)> {
        match self {
            Self::Partition(
                _,
                PartitionCommand::Append(Append { body: batch, .. })
                | PartitionCommand::Replicate(Replicated { bodies: batch, .. }),
            )
            | Self::Queue(_, QueueCommand::Bury { copies: batch, .. }) => {
                Some((&batch.bytes, batch.crc))
            }
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
        segment: Segment,
    },
    /// The archive has it. Its indexes stay.
    FreeLocalCopy {
        key: PartitionKey,
        segment: Segment,
    },
}
