//! The command log as Raft needs it: written by a thread of its own, read back, and cut at either end.
//!
//! Beside it lies the *note*: the vote, and an index that the log is known to have reached. That
//! is how a log that has been cut short is told from one that never was longer.

use std::{
    collections::VecDeque,
    fs, io,
    ops::Range,
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
    thread::JoinHandle,
    time::{Duration, Instant},
};

use bytes::Bytes;
use mq_model::{LogIndex, limits::MIB};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{CommandLog, Entry, FILE_BYTES, file::FileName, frame};
use crate::{
    OpenError, ShardStats, checkpoint::journal, error::AtPath, faults, files, store::Context,
};

/// Followers that keep up are served from this much of the newest entries.
const RECENT_BYTES: u64 = 4 * MIB;
const NOTE_EVERY: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone, Default, Serialize, Deserialize)]
struct Note {
    vote: Option<Bytes>,
    reached: LogIndex,
}

enum Job {
    Append(Vec<Entry>),
    Truncate(LogIndex),
    Purge(LogIndex),
    Vote(Bytes),
    Wipe,
    Close,
}

/// Called on the log's thread once a job is on disk. It is dropped if the log closes first.
type Done = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Memory {
    vote: Option<Bytes>,
    /// The indexes that the log holds.
    held: Range<u64>,
    recent: VecDeque<Entry>,
    recent_bytes: u64,
    files: Vec<FileName>,
    /// The file that was read last.
    older: VecDeque<Entry>,
    truncations: u64,
    is_closing: bool,
}

impl Memory {
    fn push(&mut self, entry: Entry) {
        debug_assert!(self.held.is_empty() || entry.index.0 == self.held.end, "the log has no gap");
        debug_assert!(
            self.recent.back().is_none_or(|it| it.term <= entry.term),
            "terms never fall"
        );
        if self.held.is_empty() {
            self.held.start = entry.index.0;
        }
        (self.held.end, self.recent_bytes) =
            (entry.index.0 + 1, self.recent_bytes + entry.stored_bytes());
        self.recent.push_back(entry);
    }

    fn forget(&mut self, synced: LogIndex) {
        while let Some(entry) = self.recent.pop_front_if(|it| {
            it.index.0 < self.held.start || it.index <= synced && self.recent_bytes > RECENT_BYTES
        }) {
            self.recent_bytes -= entry.stored_bytes();
        }
    }

    /// Adds to `out` from the start of `range`, and gives the index that it lacks, if any.
    fn collect(&self, range: &mut Range<u64>, room: &mut u64, out: &mut Vec<Entry>) -> Option<u64> {
        if range.start < self.held.start {
            range.start = self.held.start;
            out.clear();
        }
        while range.start < range.end.min(self.held.end) && *room > 0 {
            let mut found = [&self.recent, &self.older].into_iter().filter_map(|entries| {
                entries
                    .get(range.start.checked_sub(entries.front()?.index.0)? as usize)
                    .filter(|it| it.index.0 == range.start)
            });
            let Some(entry) = found.next() else { return Some(range.start) };
            (range.start, *room) = (range.start + 1, room.saturating_sub(entry.stored_bytes()));
            out.push(entry.clone());
        }
        None
    }
}

pub struct RaftLog {
    directory: PathBuf,
    memory: Arc<Mutex<Memory>>,
    jobs: mpsc::Sender<(Job, Done)>,
    stats: Arc<ShardStats>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl RaftLog {
    /// It holds the entries after `saved`, which a checkpoint has. Only one that `is_new` may lack its note.
    pub(crate) fn open(
        shard: &Path,
        saved: LogIndex,
        is_new: bool,
        context: &Arc<Context>,
        stats: &Arc<ShardStats>,
    ) -> Result<Self, OpenError> {
        let (directory, note_path) = (shard.join("raft"), shard.join("vote"));
        let lost = |cause: &str| OpenError::ReplicaLost {
            path: shard.to_owned(),
            cause: cause.to_owned(),
        };
        let note: Note = match journal::load(&note_path).at(&note_path)? {
            Some(note) => note,
            None if is_new => journal::save(&note_path, &Note::default())
                .map(|()| Note::default())
                .at(&note_path)?,
            None => return Err(lost("its vote can't be read")),
        };
        let mut log = CommandLog::open(&directory, context)?;
        let mut memory =
            Memory { vote: note.vote.clone(), held: saved.0 + 1..saved.0 + 1, ..Memory::default() };
        log.synced_through = saved;
        if !log.files.is_empty() {
            log.replay(saved, |entry| {
                let (is_intact, index) =
                    (crc32fast::hash(&entry.body) == entry.body_crc, entry.index);
                memory.push(entry);
                memory.forget(index);
                is_intact
            })?;
        }
        if log.last_index() < note.reached {
            return Err(lost("its log has been cut short"));
        }
        log.purge(saved, false);
        memory.files = log.files.iter().copied().collect();
        let (memory, (jobs, queue)) = (Arc::new(Mutex::new(memory)), mpsc::channel());
        let writer = Writer {
            log,
            note,
            note_path,
            noted_at: Instant::now(),
            memory: Arc::clone(&memory),
            stats: Arc::clone(stats),
        };
        let thread = std::thread::Builder::new()
            .name("raft-log".into())
            .spawn(move || writer.run(&queue))
            .at(shard)?;
        Ok(Self { directory, memory, jobs, stats: Arc::clone(stats), thread: Some(thread).into() })
    }

    fn send(&self, job: Job, done: impl FnOnce() + Send + 'static) {
        let _ = self.jobs.send((job, Box::new(done)));
    }

    pub fn held(&self) -> Range<u64> {
        self.memory.lock().held.clone()
    }

    pub fn vote(&self) -> Option<Bytes> {
        self.memory.lock().vote.clone()
    }

    /// About how much has been written since `index`.
    pub fn bytes_after(&self, index: LogIndex) -> u64 {
        FILE_BYTES
            * self.memory.lock().files.iter().filter(|it| it.first_index > index).count() as u64
    }

    pub fn save_vote(&self, vote: Bytes, done: impl FnOnce() + Send + 'static) {
        self.memory.lock().vote = Some(vote.clone());
        self.send(Job::Vote(vote), done);
    }

    /// They can be read at once. A disk that fails is tried again until it works.
    pub fn append(&self, entries: Vec<Entry>, synced: impl FnOnce() + Send + 'static) {
        let mut memory = self.memory.lock();
        entries.iter().for_each(|entry| memory.push(entry.clone()));
        self.send(Job::Append(entries), synced);
    }

    pub fn truncate_after(&self, index: LogIndex, done: impl FnOnce() + Send + 'static) {
        let mut memory = self.memory.lock();
        while let Some(entry) = memory.recent.pop_back_if(|it| it.index > index) {
            memory.recent_bytes -= entry.stored_bytes();
        }
        memory.held.end = memory.held.end.min(index.0 + 1).max(memory.held.start);
        (memory.older, memory.truncations) = (VecDeque::new(), memory.truncations + 1);
        self.send(Job::Truncate(LogIndex(memory.held.end - 1)), done);
    }

    /// A checkpoint must hold the entries through `index`.
    pub fn purge(&self, index: LogIndex) {
        let mut memory = self.memory.lock();
        memory.held = memory.held.start.max(index.0 + 1)..memory.held.end.max(index.0 + 1);
        memory.older = VecDeque::new();
        memory.forget(LogIndex(0));
        self.send(Job::Purge(index), || ());
    }

    /// Goes on with a wipe, if one is wanted.
    pub fn wipe(&self) {
        if self.stats.wipes.is_pending() {
            self.send(Job::Wipe, || ());
        }
    }

    /// As [`Self::read`], unless that would need a file.
    pub fn read_recent(&self, mut range: Range<u64>, mut max_bytes: u64) -> Option<Vec<Entry>> {
        let mut entries = Vec::new();
        self.memory
            .lock()
            .collect(&mut range, &mut max_bytes, &mut entries)
            .is_none()
            .then_some(entries)
    }

    /// The entries that it holds of `range`, until they come to `max_bytes`. It blocks on the disk.
    pub fn read(&self, mut range: Range<u64>, mut max_bytes: u64) -> io::Result<Vec<Entry>> {
        let (mut entries, mut memory, mut tried) = (Vec::new(), self.memory.lock(), None);
        while let Some(index) = memory.collect(&mut range, &mut max_bytes, &mut entries) {
            let (truncations, place) =
                (memory.truncations, memory.files.iter().rposition(|it| it.first_index.0 <= index));
            let Some(place) =
                place.filter(|_| tried.replace((index, truncations)) != Some((index, truncations)))
            else {
                return Err(io::Error::other(format!(
                    "entry {index} of {:?} is damaged",
                    self.directory
                )));
            };
            let (name, end) =
                (memory.files[place], FileName::overridden_from(&memory.files[place + 1..]));
            drop(memory);
            let bytes =
                files::if_present(fs::read(self.directory.join(name.text())))?.unwrap_or_default();
            let mut older = VecDeque::new();
            for frame in
                frame::frames(&bytes, name.salt).filter(|it| end.is_none_or(|end| it.index < end))
            {
                if frame.index.0 == index + older.len() as u64 && frame.has_intact_body() {
                    older.push_back(frame.to_entry());
                }
            }
            memory = self.memory.lock();
            if memory.truncations == truncations {
                memory.older = older;
            }
        }
        Ok(entries)
    }

    /// Waits for the jobs given so far, unless the disk is failing.
    pub fn close(&self) {
        self.memory.lock().is_closing = true;
        self.send(Job::Close, || ());
        let _ = self.thread.lock().take().map(JoinHandle::join);
    }
}

impl Drop for RaftLog {
    fn drop(&mut self) {
        self.close();
    }
}

struct Writer {
    log: CommandLog,
    note: Note,
    note_path: PathBuf,
    noted_at: Instant,
    memory: Arc<Mutex<Memory>>,
    stats: Arc<ShardStats>,
}

impl Writer {
    fn run(mut self, queue: &mpsc::Receiver<(Job, Done)>) {
        let mut waiting = VecDeque::new();
        loop {
            waiting.extend(queue.try_iter());
            if waiting.is_empty() {
                self.log.seal();
                let is_noted = self.note.reached >= self.log.last_index();
                waiting.extend(queue.recv_timeout(if is_noted {
                    Duration::MAX
                } else {
                    NOTE_EVERY
                }));
            }
            if let Some((mut job, done)) = waiting.pop_front() {
                let mut dones = vec![done];
                while let Job::Append(all) = &mut job
                    && let Some((Job::Append(more), done)) =
                        waiting.pop_front_if(|(next, _)| matches!(next, Job::Append(_)))
                {
                    all.extend(more);
                    dones.push(done);
                }
                if !self.insist_on(&job) || matches!(job, Job::Close) {
                    return;
                }
                dones.into_iter().for_each(|done| done());
            }
            if self.noted_at.elapsed() >= NOTE_EVERY && self.note.reached < self.log.last_index() {
                let _ = self.save_note(self.log.last_index());
            }
        }
    }

    /// Says whether it was done. It gives up only when the log is closed.
    fn insist_on(&mut self, job: &Job) -> bool {
        let mut has_failed = false;
        *self.stats.writing_since.lock() = Some(Instant::now());
        while let Err(error) = self.carry_out(job) {
            if !std::mem::replace(&mut has_failed, true) {
                tracing::error!(%error, directory = ?self.log.directory, "the log can't be written; this replica waits until it can");
            }
            if self.memory.lock().is_closing {
                return false;
            }
            std::thread::sleep(RETRY_INTERVAL);
        }
        *self.stats.writing_since.lock() = None;
        let mut memory = self.memory.lock();
        memory.files = self.log.files.iter().copied().collect();
        memory.forget(self.log.last_index());
        true
    }

    fn carry_out(&mut self, job: &Job) -> Result<(), crate::StoreError> {
        match job {
            Job::Append(entries) => {
                let Some(first) = entries.first() else { return Ok(()) };
                if first.index != self.log.last_index().next() {
                    self.log.restart_after(LogIndex(first.index.0 - 1))?;
                }
                let started = Instant::now();
                self.log.append(entries.clone(), true)?;
                self.stats.syncs.add(started.elapsed());
            }
            Job::Truncate(index) => {
                self.save_note(self.note.reached.min(*index))?;
                self.log.restart_after(self.log.last_index().min(*index))?;
            }
            Job::Purge(index) => {
                if *index > self.log.last_index() {
                    self.log.restart_after(*index)?;
                }
                self.log.purge(*index, *index < self.log.last_index());
            }
            Job::Wipe => self.log.wipe(&self.stats.wipes),
            Job::Vote(vote) => {
                faults::strikes("reach-vote");
                faults::stall("stall-vote");
                self.note.vote = Some(vote.clone());
                self.save_note(self.log.last_index())?;
            }
            Job::Close => {
                self.log.seal();
                self.save_note(self.log.last_index())?;
            }
        }
        Ok(())
    }

    fn save_note(&mut self, reached: LogIndex) -> io::Result<()> {
        (self.note.reached, self.noted_at) = (reached, Instant::now());
        self.log.context.disk.with_reserve(|| journal::save(&self.note_path, &self.note))
    }
}
