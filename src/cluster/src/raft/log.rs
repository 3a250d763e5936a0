//! Adapts the store's log to openraft. Raft's indexes start at 0 and the store's at 1, so they differ by one.

use std::{
    fmt::Debug,
    io,
    ops::{Bound, Range, RangeBounds},
    sync::Arc,
};

use mq_model::{LogIndex, Timestamp, limits::MIB};
use mq_store::{Entry, RaftLog};
use openraft::{
    EntryPayload, LogState, RaftLogReader,
    storage::{IOFlushed, RaftLogStorage},
    type_config::alias::EntryOf,
};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::{LogId, Members, Proposed, Types, Vote, decode, encode, log_id};

/// What one message to a follower carries, unless a single entry is larger.
const MESSAGE_BYTES: u64 = 2 * MIB;

#[derive(Serialize, Deserialize)]
enum Stored {
    Blank,
    Members(Members),
    /// The body is left out, and stored in the log entry's own field.
    Command(Proposed),
}

fn to_stored(entry: EntryOf<Types>) -> io::Result<Entry> {
    let (mut body, mut body_crc, mut time) = (Default::default(), 0, Timestamp(0));
    let stored = match entry.payload {
        EntryPayload::Blank => Stored::Blank,
        EntryPayload::Membership(membership) => Stored::Members(Members::of(&membership)),
        EntryPayload::Normal(mut proposed) => {
            (body, body_crc, time) =
                (std::mem::take(&mut proposed.body), proposed.body_crc, proposed.time);
            Stored::Command(proposed)
        }
    };
    Ok(Entry {
        term: entry.log_id.leader_id.term,
        index: LogIndex(entry.log_id.index + 1),
        time,
        command: encode(&stored)?.into(),
        body,
        body_crc,
    })
}

fn from_stored(entry: Entry) -> io::Result<EntryOf<Types>> {
    let payload = match decode(&entry.command)? {
        Stored::Blank => EntryPayload::Blank,
        Stored::Members(members) => EntryPayload::Membership(members.to_membership()),
        Stored::Command(proposed) => {
            EntryPayload::Normal(Proposed { body: entry.body, ..proposed })
        }
    };
    Ok(openraft::Entry { log_id: log_id((entry.term, entry.index.0 - 1)), payload })
}

/// Calls `start` with a completion callback, and waits until that is called.
async fn finished(start: impl FnOnce(Box<dyn FnOnce() + Send>)) -> io::Result<()> {
    let (done, outcome) = oneshot::channel();
    start(Box::new(|| _ = done.send(())));
    outcome.await.map_err(|_| io::Error::other("the log is closed"))
}

#[derive(Clone)]
pub struct Log {
    pub files: Arc<RaftLog>,
    /// The last purged entry. At startup, it is the last entry that the checkpoint covers.
    pub purged: Option<LogId>,
}

impl Log {
    async fn read(&self, range: Range<u64>, max_bytes: u64) -> io::Result<Vec<EntryOf<Types>>> {
        let (range, files) =
            (range.start.saturating_add(1)..range.end.saturating_add(1), Arc::clone(&self.files));
        let entries = match files.read_recent(range.clone(), max_bytes) {
            Some(entries) => entries,
            None => tokio::task::spawn_blocking(move || files.read(range, max_bytes)).await??,
        };
        entries.into_iter().map(from_stored).collect()
    }
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<EntryOf<Types>>> {
        let start = match range.start_bound() {
            Bound::Included(start) => *start,
            Bound::Excluded(before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(last) => last.saturating_add(1),
            Bound::Excluded(end) => *end,
            Bound::Unbounded => u64::MAX,
        };
        self.read(start..end, u64::MAX).await
    }

    async fn limited_get_log_entries(
        &mut self,
        start: u64,
        end: u64,
    ) -> io::Result<Vec<EntryOf<Types>>> {
        self.read(start..end, MESSAGE_BYTES).await
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        let vote = self.files.vote().map(|bytes| decode(&bytes)).transpose()?;
        Ok(vote.map(
            |(term, node, is_won)| {
                if is_won { Vote::new_committed(term, node) } else { Vote::new(term, node) }
            },
        ))
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let end = self.files.held().end - 1;
        let last = self.read(end.saturating_sub(1)..end, u64::MAX).await?.pop();
        Ok(LogState {
            last_purged_log_id: self.purged,
            last_log_id: last.map(|it| it.log_id).or(self.purged),
        })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        debug_assert!(
            self.read_vote().await?.is_none_or(|old| old.leader_id.term < vote.leader_id.term
                || old.leader_id == vote.leader_id
                || vote.committed),
            "a node votes once in a term"
        );
        let bytes = encode(&(vote.leader_id.term, vote.leader_id.voted_for, vote.committed))?;
        finished(|done| self.files.save_vote(bytes, done)).await
    }

    async fn append<I: IntoIterator<Item = EntryOf<Types>> + Send>(
        &mut self,
        entries: I,
        callback: IOFlushed<Types>,
    ) -> io::Result<()> {
        self.files.append(entries.into_iter().map(to_stored).collect::<io::Result<_>>()?, || {
            callback.io_completed(Ok(()))
        });
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        finished(|done| {
            self.files.truncate_after(LogIndex(last.map_or(0, |id| id.index + 1)), done)
        })
        .await
    }

    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        self.purged = Some(last);
        self.files.purge(LogIndex(last.index + 1));
        Ok(())
    }
}
