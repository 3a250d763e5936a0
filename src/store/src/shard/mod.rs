//! A shard: propose a command, and it is committed to the log, applied, and answered.

mod applier;
mod capture;
mod committer;
mod compact;
mod find;
mod flusher;
mod image;
mod inbox;
mod pace;
mod peer_reads;
mod piggyback;
mod places;
mod read;
mod recall;
mod recovery;
mod repair;
mod replica;
mod retention;
mod rewrite;
mod saver;
mod schedule;
mod scrub;
mod ship;
mod sorter;
mod tails;
mod tier;
mod visit;
mod worker;

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    thread::JoinHandle,
    time::Duration,
};

use mq_model::{
    Command, LogIndex, Offset, PartitionKey, Refusal, Reply, Segment, ShardId, ShardState,
    StreamId, limits,
};
use parking_lot::{Mutex, RwLock, RwLockReadGuard};

pub(crate) use self::capture::Capture;
pub use self::{
    compact::{Compacted, is_compaction_due},
    image::Image,
    inbox::Gathering,
    peer_reads::{FileAnswer, FileRequest},
    piggyback::{Piggyback, Upcoming},
    places::Place,
    read::{Page, ReadRequest, StoredRecord},
    replica::{Peers, Share},
    scrub::Scrubbed,
    ship::Packed,
    sorter::Sorter,
    tier::{Blocker, blocker_of},
    visit::{Seen, Visited},
};
use self::{inbox::Inbox, piggyback::Piggybacks, tails::Tails};
use crate::{
    Latencies, OpenError, StoreError,
    error::AtPath,
    log::{Entry, Wipes},
    segment::{Medium, SegmentId},
    spill::Spill,
    store::Context,
};

pub type Completion = Box<dyn FnOnce(Result<Reply, StoreError>) + Send>;

/// A command on its way to the log.
pub struct Proposal {
    command: Command,
    entry: Entry,
    needs_sync: bool,
    done: Completion,
}

impl Proposal {
    /// `done` is called once, on the shard's thread, so it must not block.
    pub fn new(
        command: Command,
        done: impl FnOnce(Result<Reply, StoreError>) + Send + 'static,
    ) -> Self {
        let mut entry = Entry { command: Vec::with_capacity(64), ..Entry::default() };
        command.encode(&mut entry.command);
        if let Some(body) = command.body() {
            (entry.body, entry.body_crc) = (body.bytes.clone(), body.crc);
        }
        Self { command, entry, needs_sync: true, done: Box::new(done) }
    }

    /// Refuses one that is too large for the link between nodes, where it would stop its shard.
    pub fn within_limit(self) -> Option<Self> {
        let bytes = self.entry.command.len() + self.entry.body.len();
        match Refusal::check_size(
            "this change, as it would be stored,",
            bytes,
            limits::COMMAND_BYTES,
        ) {
            Ok(()) => return Some(self),
            Err(refusal) => (self.done)(Err(refusal.into())),
        }
        None
    }

    pub fn into_parts(self) -> (Entry, Completion) {
        (self.entry, self.done)
    }

    /// Commits once the command is written, and leaves the sync for a moment later.
    pub fn without_sync(self) -> Self {
        Self { needs_sync: false, ..self }
    }
}

/// What the committed commands have made. Readers see nothing else.
#[derive(Debug, Default)]
pub struct Applied {
    pub state: ShardState,
    pub index: LogIndex,
    pub(crate) tails: Tails,
}

/// Counts since the process started.
#[derive(Debug, Default)]
pub struct ShardStats {
    pub commands: AtomicU64,
    /// How long each sync of the log took, with the write before it.
    pub syncs: Latencies,
    pub checkpoints: AtomicU64,
    pub compacted_records: AtomicU64,
    pub scrubbed_bytes: AtomicU64,
    pub wipes: Wipes,
    /// When the write to the log that is under way began.
    pub writing_since: parking_lot::Mutex<Option<std::time::Instant>>,
}

/// What a shard's handle shares with its threads.
struct Shared {
    id: ShardId,
    segments_path: PathBuf,
    context: Arc<Context>,
    applied: RwLock<Applied>,
    inbox: Inbox,
    piggybacks: Piggybacks,
    spill: Arc<Spill>,
    /// Why tails can't be written to their segments. No publish is taken meanwhile.
    write_failure: Mutex<Option<StoreError>>,
    /// Asks the flusher to write every tail.
    wants_flush: AtomicBool,
    synced_index: AtomicU64,
    saved_index: AtomicU64,
    stats: Arc<ShardStats>,
    /// Only in a cluster.
    replica: Option<replica::Replica>,
}

impl Shared {
    fn has_tails_due(&self) -> bool {
        (self.applied.read().tails.is_any_due()
            || self.spill.unwritten() > 0
            || self.wants_flush.load(Relaxed))
            && self.write_failure.lock().is_none()
    }

    /// Commits wait while this is so.
    fn has_too_much_unwritten(&self) -> bool {
        self.applied.read().tails.is_full() || self.spill.unwritten() > 2
    }

    fn medium(&self, key: PartitionKey, segment: &Segment) -> Result<Medium<'_>, StoreError> {
        Ok(match segment.object(key).filter(|_| segment.is_archived()) {
            Some(object) => Medium::Archive(self.context.archive()?, object),
            None => Medium::local(&SegmentId::of(key, segment).path(&self.segments_path))?,
        })
    }
}

pub struct Shard {
    shared: Arc<Shared>,
    reaches: Mutex<find::Reaches>,
    /// One rewrite of a partition runs at a time.
    rewrites: Mutex<HashMap<PartitionKey, Arc<Mutex<retention::Sweeps>>>>,
    /// By partition and base offset, the last generation that was handed out but not committed.
    spent_generations: Mutex<HashMap<(PartitionKey, Offset), u32>>,
    committer: Mutex<Option<JoinHandle<Result<(), StoreError>>>>,
}

impl Shard {
    pub(crate) fn open(
        id: ShardId,
        directory: &Path,
        context: &Arc<Context>,
    ) -> Result<Self, OpenError> {
        let (shared, committer) = recovery::recover(id, directory, context)?;
        let thread = std::thread::Builder::new().name(format!("commit-{id}"));
        let committer = thread.spawn(move || committer.run()).at(directory)?;
        Ok(Self::of(shared, Some(committer)))
    }

    fn of(shared: Arc<Shared>, committer: Option<JoinHandle<Result<(), StoreError>>>) -> Self {
        Self {
            shared,
            reaches: Mutex::default(),
            rewrites: Mutex::default(),
            spent_generations: Mutex::default(),
            committer: committer.into(),
        }
    }

    /// How far the last checkpoint reaches.
    pub fn saved_index(&self) -> LogIndex {
        LogIndex(self.shared.saved_index.load(Relaxed))
    }

    pub fn id(&self) -> ShardId {
        self.shared.id
    }

    /// Commands are applied in the order in which they are proposed. The caller bounds how many wait.
    pub fn propose(&self, proposal: Proposal) {
        match self.peers() {
            Some(peers) => peers.propose(proposal),
            None => {
                proposal.within_limit().into_iter().for_each(|it| self.shared.inbox.propose(it))
            }
        }
    }

    /// Has `piggyback` asked before each commit that adds records to `stream`, for as long as it
    /// exists. In a cluster it never is, since a node does not know what its leader commits next.
    pub fn add_piggyback(&self, stream: StreamId, piggyback: Weak<dyn Piggyback>) {
        self.shared.piggybacks.add(stream, piggyback);
    }

    /// Proposes a command, and blocks until it is synced and applied.
    pub fn commit(&self, command: Command) -> Result<Reply, StoreError> {
        let (done, outcome) = mpsc::channel();
        self.propose(Proposal::new(command, move |reply| drop(done.send(reply))));
        outcome.recv().unwrap_or(Err(StoreError::Closed))
    }

    /// Blocks until all that has been applied is synced.
    pub fn sync(&self) -> Result<(), StoreError> {
        let is_synced = self.peers().is_some()
            || self.applied().index.0 <= self.shared.synced_index.load(Relaxed);
        if is_synced { Ok(()) } else { self.commit(Command::Ping).map(drop) }
    }

    /// Blocks until the records before `end` are in their segment files.
    fn flush(&self, key: PartitionKey, end: Offset) -> Result<(), StoreError> {
        while self
            .applied()
            .tails
            .of(key)
            .first()
            .is_some_and(|batch| batch.header.base_offset < end)
        {
            self.shared.write_failure.lock().clone().map_or(Ok(()), Err)?;
            if !self.shared.wants_flush.swap(true, Relaxed) {
                self.commit(Command::Ping)?;
            }
            self.shared.inbox.refusal().map_or(Ok(()), Err)?;
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }

    pub(crate) fn segments_path(&self) -> &Path {
        &self.shared.segments_path
    }

    pub(crate) fn spill(&self) -> &Spill {
        &self.shared.spill
    }

    /// Merges the dedup entries on disk, and forgets what concerns deleted partitions.
    pub fn tidy(&self) {
        self.shared.spill.tidy(self.saved_index(), crate::clock::now());
        self.shared.piggybacks.forget_dropped();
        let applied = self.applied();
        self.rewrites.lock().retain(|key, _| applied.state.partition(*key).is_ok());
    }

    pub(crate) fn try_applied(&self) -> Option<RwLockReadGuard<'_, Applied>> {
        self.shared.applied.try_read_for(Duration::from_millis(20))
    }

    pub fn gather(&self) -> Gathering<'_> {
        self.shared.inbox.gather()
    }

    /// The shard applies nothing while this is held, so hold it briefly.
    pub fn applied(&self) -> RwLockReadGuard<'_, Applied> {
        self.shared.applied.read()
    }

    pub fn stats(&self) -> &Arc<ShardStats> {
        &self.shared.stats
    }

    /// Why the shard takes no more commands, if it has stopped after a failure.
    pub fn failure(&self) -> Option<String> {
        self.shared.inbox.failure()
    }

    pub(crate) fn close(&self) -> Result<(), StoreError> {
        self.shared.inbox.close();
        self.shared.spill.close();
        self.close_replica();
        let Some(committer) = self.committer.lock().take() else { return Ok(()) };
        committer
            .join()
            .unwrap_or_else(|_| Err(StoreError::Unavailable("the commit thread panicked".into())))
    }
}

impl Drop for Shard {
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            tracing::error!(%error, shard = %self.id(), "closing a shard failed");
        }
    }
}
