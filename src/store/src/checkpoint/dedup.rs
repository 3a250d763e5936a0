//! The dedup journal. Dedup has an entry a record, which is too many for sled.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use mq_model::{DedupChange, ShardState};
use serde::{Deserialize, Serialize};

use super::journal;
use crate::files;

const PREFIX: &str = "dedup-";

/// The part of the journal that belongs to a checkpoint. Writing it afresh starts a generation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DedupExtent {
    generation: u64,
    bytes: u64,
    /// Entries in the file, including those that have expired since.
    pub entries: u64,
}

impl DedupExtent {
    pub fn path(&self, directory: &Path) -> PathBuf {
        directory.join(format!("{PREFIX}{}", self.generation))
    }

    /// Restores what can be read into `state`, and says whether that was all of it.
    pub fn restore(&self, directory: &Path, state: &mut ShardState) -> io::Result<bool> {
        Ok(journal::read(&self.path(directory), self.bytes, |change| state.restore_dedup(change))?
            == self.bytes)
    }

    /// Writes `changes` after this extent, or if they are `whole` in place of it.
    pub fn extended(
        self,
        directory: &Path,
        changes: &[DedupChange],
        whole: bool,
    ) -> io::Result<Self> {
        let mut extent = if whole {
            Self { generation: self.generation + 1, bytes: 0, entries: 0 }
        } else {
            self
        };
        if !changes.is_empty() {
            extent.bytes = journal::write_at(&extent.path(directory), extent.bytes, changes)?;
            extent.entries += changes.iter().map(|it| it.added_entries() as u64 + 1).sum::<u64>();
        }
        Ok(extent)
    }

    /// A journal that has `changes` alone, and its bytes.
    pub fn encode_whole(changes: &[DedupChange]) -> io::Result<(Self, Vec<u8>)> {
        let mut bytes = Vec::new();
        changes.iter().try_for_each(|change| journal::encode(change, &mut bytes))?;
        Ok((
            Self {
                generation: 1,
                bytes: bytes.len() as u64,
                entries: changes.iter().map(|it| it.added_entries() as u64 + 1).sum(),
            },
            bytes,
        ))
    }

    pub fn remove_other_generations(&self, directory: &Path) -> io::Result<()> {
        let is_journal = |name: &String| {
            name.strip_prefix(PREFIX).is_some_and(|rest| rest.parse::<u64>().is_ok())
        };
        let paths =
            files::list(directory)?.into_iter().filter(is_journal).map(|name| directory.join(name));
        paths.filter(|path| *path != self.path(directory)).try_for_each(fs::remove_file)
    }
}
