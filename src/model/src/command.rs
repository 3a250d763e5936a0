//! The commands that change a shard, and what applying one gives back.
//!
//! Commands are stored as MessagePack, with variants by name and fields by position. To keep old
//! logs readable, add a field only at the end and with `#[serde(default)]`, and rename no variant.

use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    Append, Appended, AuditEntry, AuditLog, Author, CatalogCommand, Compaction, Conversation,
    Erase, Fence, FlowCursor, FlowId, GroupId, Hold, KafkaCommit, ObjectId, Offset, OffsetSet,
    Origin, PartitionKey, PartitionSpec, Positions, Reader, Redeliver, Replacement, Replicated,
    RequestKey, RewriteCause, SavedGroup, Segment, SpilledEntry, SubscriptionId, TransactionStep,
    Trim,
    format::{BatchBody, BatchHeader, Malformed},
    queue::{JobChange, QueueCommand, QueueConfig, QueueKey, QueueReply},
    transaction::{CoordinatorKey, Identity, TransactionCommand, TransactionReply},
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
    /// Bounds dedup memory. It is a command because a replay has to spill the same entries.
    SetDedupLimit {
        entries: u64,
    },
    /// The commands after it go by the rules of format 2.
    Upgrade,
    /// Has every node give up the log files that hold earlier commands.
    WipeLog,
    /// A change in a data shard, with its audit event.
    Audited(Box<Command>, AuditEntry),
    /// Adds the events whose numbers are above all that `writer` has given before.
    AuditOnce {
        log: AuditLog,
        writer: u64,
        events: Vec<(u64, AuditEntry)>,
    },
    /// The catalog's shard has these events of the outbox.
    ForgetEvents {
        through: u64,
    },
    /// In the catalog's shard. Only the first has an effect.
    Identify(Identity),
    /// For a transaction's coordinator.
    Transaction(CoordinatorKey, TransactionCommand),
    InTransaction(PartitionKey, TransactionStep),
    /// Stores a Kafka group's members, or that it has none, if it still has the version that it `replaces`.
    SaveGroup {
        key: CoordinatorKey,
        replaces: Option<u64>,
        group: Option<SavedGroup>,
    },
    Job(PartitionKey, Box<JobChange>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PartitionCommand {
    Append(Append),
    Replicate(Replicated),
    /// A purge.
    Trim(Trim),
    /// Retention, unless the partition has been revised since that was planned.
    Expire {
        trim: Trim,
        revision: u64,
    },
    /// A new group starts at the first record.
    OpenCursor {
        group: GroupId,
    },
    /// Passes the partition to a Kafka member.
    ClaimForKafka {
        group: GroupId,
    },
    Skip {
        reader: Reader,
        offsets: Range<Offset>,
    },
    Redeliver(Redeliver),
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
        #[serde(default)]
        kafka: Option<KafkaCommit>,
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
    /// Makes a cursor as new.
    ForgetCommit {
        group: GroupId,
    },
    /// It starts at the first record, or at `start` but no later than the end.
    OpenFlow {
        flow: FlowId,
        start: Option<Offset>,
        is_passive: bool,
        #[serde(default)]
        end: Option<Offset>,
    },
    OpenConversations(Origin, Vec<(RequestKey, Conversation)>),
    /// Ends a record's quarantine without releasing it. Only format 1 logged it.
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
    /// Only format 1 logged it.
    Replace(Box<Replacement>),
    /// `erased` are the erased records that the new segment is known to lack.
    Rewrite {
        new: Box<Replacement>,
        cause: RewriteCause,
        erased: OffsetSet,
        /// For the history: the records that compaction or retention has left out are among these.
        #[serde(default)]
        removed: OffsetSet,
        /// Exactly those of [`crate::ShardState::marked_jobs`] that it has left out.
        #[serde(default)]
        removed_jobs: OffsetSet,
    },
    Erase(Erase),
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
        let mut command: Self = rmp_serde::from_slice(encoded).map_err(|_| Malformed)?;
        if let Some(batch) = command.body_mut() {
            batch.bytes = body;
        }
        Ok(command)
    }

    /// The records that the command carries.
    pub fn body(&self) -> Option<&BatchBody> {
        match self {
            Self::Partition(_, command) => command.body(),
            Self::Queue(_, QueueCommand::Bury { copies, .. }) => Some(copies),
            Self::Audited(command, _) => command.body(),
            _ => None,
        }
    }

    fn body_mut(&mut self) -> Option<&mut BatchBody> {
        match self {
            Self::Partition(
                _,
                PartitionCommand::Append(Append { body, .. })
                | PartitionCommand::Replicate(Replicated { bodies: body, .. })
                | PartitionCommand::Redeliver(Redeliver { copies: body, .. }),
            )
            | Self::Queue(_, QueueCommand::Bury { copies: body, .. }) => Some(body),
            Self::Audited(command, _) => command.body_mut(),
            _ => None,
        }
    }

    /// With `event`, if there is one.
    pub fn audited(self, event: Option<AuditEntry>) -> Self {
        match event {
            Some(event) => Self::Audited(Box::new(self), event),
            None => self,
        }
    }
}

impl PartitionCommand {
    pub(crate) fn body(&self) -> Option<&BatchBody> {
        match self {
            Self::Append(Append { body, .. })
            | Self::Replicate(Replicated { bodies: body, .. })
            | Self::Redeliver(Redeliver { copies: body, .. }) => Some(body),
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
    Transaction(TransactionReply),
}

/// What the store has to do to its files because of a command. A segment is named by its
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
    /// Those who wait for it may go on, although it has no new record: a transaction has ended there, for one.
    Wake(PartitionKey),
    /// The log files so far hold records that have been deleted.
    WipeLog,
    SpillDedup(Vec<SpilledEntry>),
    /// The archive has it. Its indexes stay.
    FreeLocalCopy {
        key: PartitionKey,
        segment: Segment,
    },
}
