//! A shard's command log: its source of truth, ordered and checksummed.
//!
//! On one node the commit thread writes it. In a cluster it is the shard's [`RaftLog`].
//!
//! A file is closed at 8 MiB, and a later file overrides an earlier one from its own first index on. Files that a
//! checkpoint covers are written over while the shard is busy, since syncing those commits no file metadata, and
//! are deleted once it is idle. An idle log ends with a seal that says how far it was synced.

mod file;
mod frame;
mod raft;
mod replay;
mod wipe;

pub use self::{
    raft::RaftLog,
    wipe::{WipeStatus, Wipes},
};

use std::{
    collections::VecDeque,
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use mq_model::{LogIndex, Timestamp, limits::MIB};

use self::file::{FileName, LogFile};
use crate::{FindingKind, OpenError, StoreError, error::AtPath, files, store::Context};

const FILE_BYTES: u64 = 8 * MIB;
/// Purged files that a busy log keeps to write over.
const MAX_SPARE_FILES: usize = 16;
/// A file that is not part of the log yet. What a crash leaves of one is written over.
const DRAFT: &str = "draft";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Entry {
    /// The Raft term. Always 0 on one node.
    pub term: u64,
    pub index: LogIndex,
    pub time: Timestamp,
    pub command: Vec<u8>,
    pub body: Bytes,
    pub body_crc: u32,
}

impl Entry {
    pub fn stored_bytes(&self) -> u64 {
        frame::entry_bytes(self)
    }
}

pub struct CommandLog {
    directory: PathBuf,
    context: Arc<Context>,
    /// Oldest first.
    files: VecDeque<FileName>,
    /// `None` after opening and after a failure: such a file is never written again.
    active: Option<LogFile>,
    purged_through: LogIndex,
    synced_through: LogIndex,
    sealed_through: LogIndex,
    /// Kept because a failed sync may drop them from the file, whatever later syncs say.
    unsynced: Vec<Entry>,
    wipe: Option<wipe::Wipe>,
}

impl CommandLog {
    /// Finds the log's files. [`Self::replay`] must come before any write.
    pub fn open(directory: &Path, context: &Arc<Context>) -> Result<Self, OpenError> {
        files::create_directory(directory).at(directory)?;
        let mut names = VecDeque::new();
        for name in files::list(directory).at(directory)? {
            match FileName::parse(&name) {
                Some(parsed) => names.push_back(parsed),
                None if name == DRAFT => {}
                None => context.findings.report(
                    FindingKind::UnknownFile,
                    &directory.join(name),
                    "not a log file; kept",
                ),
            }
        }
        Ok(Self {
            directory: directory.to_owned(),
            context: Arc::clone(context),
            files: names,
            active: None,
            purged_through: LogIndex(0),
            synced_through: LogIndex(0),
            sealed_through: LogIndex(0),
            unsynced: Vec::new(),
            wipe: None,
        })
    }

    pub fn first_index(&self) -> Option<LogIndex> {
        self.files.front().map(|name| name.first_index)
    }

    pub fn last_index(&self) -> LogIndex {
        LogIndex(self.synced_through.0 + self.unsynced.len() as u64)
    }

    pub fn is_synced(&self) -> bool {
        self.unsynced.is_empty()
    }

    /// Writes entries that are numbered on from [`Self::last_index`], and with `sync` syncs them.
    /// After an error they are not in the log, though a crash may yet reveal them if the error is
    /// [`StoreError::OutcomeUnknown`].
    pub fn append(&mut self, entries: Vec<Entry>, sync: bool) -> Result<(), StoreError> {
        if self.active.as_ref().is_some_and(|file| file.written_bytes() >= FILE_BYTES) {
            self.sync()?;
            self.active = None;
        }
        let mut file = self.take_active()?;
        let bytes = entries.iter().map(Entry::stored_bytes).sum();
        if let Err(error) = self.context.disk.with_reserve(|| file.make_room(bytes)) {
            self.active = Some(file);
            return Err(error.into());
        }
        let written = file.write(&entries, self.synced_through);
        if let Err(error) = written.and_then(|()| if sync { file.sync() } else { Ok(()) }) {
            tracing::error!(%error, directory = ?self.directory, "writing the command log failed");
            // A new file overrides these entries. If it can't be made now, the next write tries again.
            let _ = self.sync_in_new_file();
            return Err(StoreError::OutcomeUnknown(format!(
                "writing the command log failed: {error}"
            )));
        }
        self.active = Some(file);
        self.unsynced.extend(entries);
        if sync {
            self.mark_synced();
        }
        Ok(())
    }

    pub fn sync(&mut self) -> io::Result<()> {
        if self.is_synced() {
            return Ok(());
        }
        match self.active.as_ref().map(LogFile::sync) {
            Some(Ok(())) => self.mark_synced(),
            Some(Err(error)) => {
                tracing::error!(%error, directory = ?self.directory, "syncing the command log failed");
                self.sync_in_new_file()?;
            }
            None => self.sync_in_new_file()?,
        }
        Ok(())
    }

    /// Notes in the file how far it is synced. Worth doing only when no entry is about to follow.
    pub fn seal(&mut self) {
        if let Some(file) =
            self.active.as_mut().filter(|_| self.sealed_through < self.synced_through)
        {
            // Without the seal, damage to the last entries would only pass for a torn write.
            let _ = file.seal(self.synced_through);
            self.sealed_through = self.synced_through;
        }
    }

    /// Makes `index` the last entry, whether the log ends before it or after.
    fn restart_after(&mut self, index: LogIndex) -> io::Result<()> {
        self.sync()?;
        (self.synced_through, self.sealed_through) = (index, index);
        self.sync_in_new_file()
    }

    /// Gives up the entries through `index`, which a checkpoint now holds.
    pub fn purge(&mut self, index: LogIndex, keep_spares: bool) {
        if self.context.keep_command_log {
            return;
        }
        self.purged_through = index;
        let kept =
            |log: &Self| if keep_spares && !log.must_wipe_oldest() { MAX_SPARE_FILES } else { 0 };
        while self.spare_files() > kept(self) && fs::remove_file(self.path(&self.files[0])).is_ok()
        {
            self.files.pop_front();
        }
    }

    pub fn spare_files(&self) -> usize {
        let successors = self.files.iter().skip(1);
        successors
            .take_while(|next| {
                self.purged_through.0 > 0 && next.first_index <= self.purged_through.next()
            })
            .count()
    }

    fn mark_synced(&mut self) {
        self.synced_through = self.last_index();
        self.unsynced.clear();
    }

    fn take_active(&mut self) -> io::Result<LogFile> {
        self.active.take().map_or_else(|| self.start_file(), Ok)
    }

    fn sync_in_new_file(&mut self) -> io::Result<()> {
        self.active = None;
        self.active = Some(self.start_file()?);
        Ok(())
    }

    /// Starts a file at the first entry that is not synced, and syncs any such entries into it.
    fn start_file(&mut self) -> io::Result<LogFile> {
        let name = FileName {
            sequence: self.files.back().map_or(1, |last| last.sequence + 1),
            first_index: self.synced_through.next(),
            salt: fastrand::u32(..),
        };
        let path = self.path(&name);
        let mut file = None;
        if !self.is_synced() {
            // Its name overrides these entries in the file before it, so it must hold them first.
            let draft = self.directory.join(DRAFT);
            file = Some(self.copy_unsynced(&draft, name.salt)?);
            self.context.disk.with_reserve(|| fs::rename(&draft, &path))?;
        } else if self.spare_files() > 0 && !self.must_wipe_oldest() {
            files::if_present(fs::rename(self.path(&self.files[0]), &path))?;
            self.files.pop_front();
        } else {
            self.context.disk.with_reserve(|| files::open_for_writing(&path))?;
        }
        self.files.push_back(name);
        let file = file.map_or_else(|| LogFile::open(&path, name.salt), Ok)?;
        files::sync(&self.directory)?;
        self.mark_synced();
        Ok(file)
    }

    fn copy_unsynced(&self, path: &Path, salt: u32) -> io::Result<LogFile> {
        let (disk, bytes) =
            (&self.context.disk, self.unsynced.iter().map(Entry::stored_bytes).sum());
        let mut file = disk.with_reserve(|| LogFile::open(path, salt))?;
        disk.with_reserve(|| file.make_room(bytes))?;
        file.write(&self.unsynced, self.synced_through)?;
        file.sync().map(|()| file)
    }

    fn path(&self, name: &FileName) -> PathBuf {
        self.directory.join(name.text())
    }
}

#[cfg(test)]
mod tests;
