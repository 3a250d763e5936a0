//! The messages of a group's actor, and its answers.

use std::{sync::Arc, time::Duration};

use mq_model::{AuditEntry, GroupDef, KafkaCommit, Offset, Reply, StreamDef};
use serde::{Deserialize, Serialize};

use crate::core::Answer;

/// A group on one stream. One actor serves a group's name on all streams of its tenant.
#[derive(Clone, Debug)]
pub(crate) struct GroupRef {
    pub stream: Arc<StreamDef>,
    pub group: GroupDef,
}

/// Identifies a poll. A poll may keep running after its client has gone, and must then not take
/// records from the member's next poll.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PollId(pub u64);

impl PollId {
    /// Small enough for JavaScript to give back unchanged.
    pub fn random() -> Self {
        Self(fastrand::u64(1..1 << 53))
    }
}

/// Where a poll starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PollStart {
    Cursor,
    /// At the cursor where the member has uncommitted records, and after its last poll elsewhere.
    Uncommitted,
    /// After this poll, if it was the member's last. Otherwise at the cursors, since the client
    /// never got the answer to the later poll.
    After(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Renewal {
    /// A poll, which ends the member's earlier ones.
    Join { poll: PollId, start: PollStart, admits: bool },
    /// A long poll that is still waiting. It renews the lease of an existing member only.
    Wait(PollId),
    /// A heartbeat. It renews the lease of an existing member only.
    Stay,
}

/// A member's progress in one partition.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Step {
    pub partition: u32,
    pub from: Offset,
    pub to: Offset,
    /// The offset of the last record that it was given, if any.
    pub last_record: Option<Offset>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Commit {
    pub partition: u32,
    pub next_offset: Offset,
    pub consumer: Option<String>,
    /// The generation of the member's poll. `None` if the commit is not from a member.
    pub generation: Option<u64>,
    pub note: String,
    pub kafka: Option<KafkaCommit>,
}

pub(crate) enum GroupMessage {
    /// Answers `None` to a consumer that is not a member and may not become one.
    Renew {
        consumer: String,
        renewal: Renewal,
        answer: Answer<Option<Assignment>>,
    },
    /// Answers with the partitions whose step was taken: those that the member still has at `from`.
    Advance {
        consumer: String,
        poll: PollId,
        generation: u64,
        steps: Vec<Step>,
        answer: Answer<Vec<u32>>,
    },
    Leave {
        consumer: String,
        answer: Answer<()>,
    },
    Commit(Commit, Answer<Reply>),
    Seek {
        offsets: Vec<(u32, Offset)>,
        event: AuditEntry,
        answer: Answer<()>,
    },
    Members {
        answer: Answer<Vec<Member>>,
    },
}

/// What a member reads now.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Assignment {
    pub generation: u64,
    pub lease_ms: u64,
    /// Each of its partitions, and where its next poll starts.
    pub positions: Vec<(u32, Offset)>,
    /// When some member's lease ends, so that partitions may move.
    pub(crate) next_expiry: Duration,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Member {
    pub consumer: String,
    pub partitions: Vec<u32>,
    pub lease_remaining_ms: u64,
}
