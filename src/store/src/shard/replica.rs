//! A shard in a cluster. Raft commits its commands, and hands them back to be applied.
//!
//! A node keeps the segments of each shard that it has, but for the catalog's. Every node has that, and
//! those that are not among its replicas read its records from one that is.

use std::{
    collections::BTreeSet,
    fs,
    path::Path,
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use bytes::Bytes;
use mq_model::{Command, LogIndex, NodeId, Refusal, Reply, ShardId, Timestamp};
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use super::{
    FileAnswer, FileRequest, Proposal, Shard, Shared,
    flusher::{FlushJob, Flusher},
    saver,
    schedule::Schedule,
    worker::Worker,
};
use crate::{
    OpenError, RaftLog, StoreError,
    checkpoint::{Checkpoints, journal},
    error::AtPath,
    files,
    segment::SegmentId,
    store::Context,
};

const SHARE_FILE: &str = "share";

/// A shard's way to its Raft group.
pub trait Peers: Send + Sync {
    fn propose(&self, proposal: Proposal);
    /// The other nodes that have a vote, those that are likely to answer first.
    fn voters(&self) -> Vec<NodeId>;
    /// All other nodes that have the shard and are up. A node that is new to the shard knows no voters yet.
    fn nodes(&self) -> Vec<NodeId>;
    /// It blocks. The node answers once it has applied the log through `applied`.
    fn ask(
        &self,
        node: NodeId,
        applied: LogIndex,
        request: FileRequest,
    ) -> Result<FileAnswer, StoreError>;
    /// Blocks for as long as catching up has to rest after copying `bytes`.
    fn pace(&self, bytes: u64) -> Result<(), StoreError>;
    /// The term, if this node leads the shard.
    fn leader_term(&self) -> Result<u64, StoreError>;
}

/// How much of a shard's records a node keeps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Share {
    #[default]
    Nothing,
    /// It keeps the new ones, and is copying the old.
    Filling,
    Whole,
}

pub(super) struct Replica {
    peers: OnceLock<Arc<dyn Peers>>,
    share: RwLock<Share>,
    /// The segments that are known to be missing or damaged here.
    pub lacking: Mutex<BTreeSet<SegmentId>>,
    /// `None` once it is closed.
    pub upkeep: Mutex<Option<Upkeep>>,
}

impl Replica {
    pub fn new(share: Share) -> Self {
        let (peers, lacking, upkeep) = Default::default();
        Self { peers, share: share.into(), lacking, upkeep }
    }
}

pub(super) struct Upkeep {
    pub flusher: Worker<FlushJob>,
    pub schedule: Schedule,
}

impl Upkeep {
    /// Blocks until a checkpoint that is under way has been saved, or `patience` is over.
    pub fn finish(&mut self, shared: &Shared, patience: Duration) {
        if self.schedule.is_saving
            && let Some(saved) = shared.inbox.wait_for_checkpoint(Instant::now() + patience)
        {
            self.schedule.finish(shared, saved);
        }
    }

    fn catch_up(&mut self, shared: &Shared) {
        self.finish(shared, Duration::ZERO);
        if shared.has_tails_due() {
            self.flusher.send(FlushJob::Write);
        }
        if self.schedule.deadline().is_some_and(|due| due <= Instant::now())
            && shared.inbox.failure().is_none()
        {
            self.flusher.send(self.schedule.start(shared));
        }
    }
}

impl Shared {
    pub(super) fn share(&self) -> Share {
        self.replica.as_ref().map_or(Share::Whole, |it| *it.share.read())
    }
}

impl Shard {
    pub(crate) fn open_replica(
        id: ShardId,
        directory: &Path,
        is_new: bool,
        context: &Arc<Context>,
    ) -> Result<(Self, RaftLog), OpenError> {
        files::create_directory(directory).at(directory)?;
        let (checkpoints, restored) =
            Checkpoints::open(directory, Some(LogIndex(1)), &context.findings)?;
        if restored.saved_dedup_entries.is_none() {
            return Err(OpenError::ReplicaLost {
                path: directory.to_owned(),
                cause: "its dedup journal is damaged".into(),
            });
        }
        if is_new && restored.applied.0 > 0 {
            // It has founded the cluster, and the checkpoint holds all that it did alone.
            journal::save(&directory.join(SHARE_FILE), &Share::Whole).at(directory)?;
            files::if_present(fs::remove_dir_all(directory.join("log"))).at(directory)?;
        }
        let share = journal::load(&directory.join(SHARE_FILE)).at(directory)?.unwrap_or_default();
        let replica = Replica::new(share);
        // Raft counts from 0 and the log from 1, so an entry is stored one place later.
        let (schedule, saved) = (Schedule::after(&restored), restored.applied);
        let shared = Shared::new(id, directory, context, restored, Some(replica))?;
        let log = RaftLog::open(
            directory,
            if saved.0 > 0 { saved.next() } else { saved },
            is_new,
            context,
            &shared.stats,
        )?;
        let flusher = saver::start(&shared, checkpoints)
            .and_then(|saver| Flusher::new(&shared).start(saver))
            .at(directory)?;
        shared
            .replica
            .iter()
            .zip([Upkeep { flusher, schedule }])
            .for_each(|(it, upkeep)| *it.upkeep.lock() = Some(upkeep));
        Ok((Self::of(shared, None), log))
    }

    pub fn connect(&self, peers: Arc<dyn Peers>) {
        self.shared.replica.as_ref().map(|it| it.peers.set(peers));
    }

    pub(super) fn peers(&self) -> Option<&dyn Peers> {
        self.shared.replica.as_ref()?.peers.get().map(|it| &**it)
    }

    pub(super) fn replica(&self) -> Result<&Replica, StoreError> {
        self.shared.replica.as_ref().ok_or(Refusal::NotClustered.into())
    }

    /// One that lacks any segment counts as filling.
    pub fn share(&self) -> Share {
        match self.shared.share() {
            Share::Whole if self.replica().is_ok_and(|it| !it.lacking.lock().is_empty()) => {
                Share::Filling
            }
            share => share,
        }
    }

    pub(super) fn has_whole(&self, id: SegmentId) -> bool {
        self.shared.share() == Share::Whole
            && !self.replica().is_ok_and(|it| it.lacking.lock().contains(&id))
    }

    /// Long work on its files must end once it is closed, since they may be a new replica's by then.
    pub(super) fn check_open(&self) -> Result<(), StoreError> {
        self.shared.inbox.refusal().filter(|it| *it == StoreError::Closed).map_or(Ok(()), Err)
    }

    pub(super) fn set_share(&self, share: Share) -> Result<(), StoreError> {
        self.check_open()?;
        let path = self.shared.segments_path.with_file_name(SHARE_FILE);
        self.shared.context.disk.with_reserve(|| journal::save(&path, &share))?;
        *self.replica()?.share.write() = share;
        Ok(())
    }

    /// Applies the commands of some entries, which took `bytes` of the log. `mark` is the last
    /// entry's index, and what Raft wants saved with the state.
    pub fn apply_committed(
        &self,
        commands: Vec<(Timestamp, Command)>,
        bytes: u64,
        mark: (LogIndex, Bytes),
    ) -> Result<Vec<Result<Reply, Refusal>>, StoreError> {
        let (shared, mut upkeep, mut removed) =
            (&*self.shared, self.replica()?.upkeep.lock(), Vec::new());
        let upkeep = upkeep.as_mut().ok_or(StoreError::Closed)?;
        shared.inbox.refusal().map_or(Ok(()), Err)?;
        let apply =
            std::panic::AssertUnwindSafe(|| shared.apply(commands, Some(mark), &mut removed));
        let replies = std::panic::catch_unwind(apply).map_err(|_| {
            // The state may be half changed, so it must not reach a checkpoint.
            let cause = format!("shard {} met a bug; restart mq", shared.id);
            shared.inbox.fail(cause.clone());
            StoreError::Unavailable(cause)
        })?;
        shared.stats.commands.fetch_add(replies.len() as u64, Relaxed);
        if !removed.is_empty() {
            upkeep.flusher.send(FlushJob::Remove(removed));
        }
        upkeep.schedule.add(bytes);
        upkeep.catch_up(shared);
        Ok(replies)
    }

    /// Starts the writing that is due, and says whether that is so far behind that applying should wait.
    pub fn keep_up(&self) -> bool {
        let Some(mut upkeep) = self.replica().ok().and_then(|it| it.upkeep.try_lock()) else {
            return false;
        };
        upkeep.as_mut().is_some_and(|upkeep| {
            upkeep.catch_up(&self.shared);
            upkeep.schedule.is_far_ahead() || self.shared.has_too_much_unwritten()
        })
    }

    /// Why this node can't store more records now, if it can't.
    pub fn write_failure(&self) -> Option<StoreError> {
        let is_full = || self.shared.context.disk.usage().is_full.then_some(StoreError::DiskFull);
        self.shared.write_failure.lock().clone().or_else(is_full)
    }

    /// Stops the shard on this node.
    pub fn fail(&self, cause: String) {
        self.shared.inbox.fail(cause);
    }

    /// The last checkpoint only shortens the next start.
    pub(super) fn close_replica(&self) {
        let Some(mut upkeep) = self.replica().ok().and_then(|it| it.upkeep.lock().take()) else {
            return;
        };
        upkeep.finish(&self.shared, Duration::from_secs(1));
        if upkeep.schedule.deadline().is_some() && self.failure().is_none() {
            upkeep.flusher.send(upkeep.schedule.start(&self.shared));
        }
    }
}
