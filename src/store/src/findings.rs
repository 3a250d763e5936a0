//! What this process has found wrong in the data directory.

use std::{
    ops::Range,
    path::{Path, PathBuf},
};

use mq_model::{Offset, PartitionKey};
use parking_lot::Mutex;

/// Findings past this many are logged but not listed.
const MAX_FINDINGS: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FindingKind {
    /// Something is lost. What is left of it stays on disk.
    Damaged,
    /// Something was damaged and has been rebuilt, with nothing lost.
    Repaired,
    /// A file that the store does not know. It is kept.
    UnknownFile,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub kind: FindingKind,
    /// Relative to the data directory.
    pub file: PathBuf,
    pub detail: String,
    /// For damaged records, until their partition has recorded them.
    pub(crate) offsets: Option<(PartitionKey, Range<Offset>)>,
}

#[derive(Debug)]
pub struct Findings {
    root: PathBuf,
    list: Mutex<Vec<Finding>>,
}

impl FindingKind {
    pub fn as_str(self) -> &'static str {
        ["damaged", "repaired", "unknown_file"][self as usize]
    }
}

impl Findings {
    pub fn new(root: &Path) -> Self {
        Self { root: root.to_owned(), list: Mutex::default() }
    }

    pub fn report(&self, kind: FindingKind, path: &Path, detail: impl Into<String>) {
        self.add(Finding {
            kind,
            file: self.relative(path).to_owned(),
            detail: detail.into(),
            offsets: None,
        });
    }

    pub fn of_damage(&self, path: &Path, key: PartitionKey, offsets: Range<Offset>) -> Finding {
        let detail = format!(
            "offsets {} to {} of partition {} of stream id {} are damaged; reads skip them",
            offsets.start,
            offsets.end.0.saturating_sub(1),
            key.partition,
            key.stream
        );
        Finding {
            kind: FindingKind::Damaged,
            file: self.relative(path).to_owned(),
            detail,
            offsets: Some((key, offsets)),
        }
    }

    pub fn remove(&self, finding: &Finding) {
        self.list.lock().retain(|it| it != finding);
    }

    pub fn add(&self, finding: Finding) {
        let mut list = self.list.lock();
        if list.contains(&finding) {
            return;
        }
        match finding.kind {
            FindingKind::Damaged => tracing::error!(file = ?finding.file, "{}", finding.detail),
            _ => tracing::warn!(file = ?finding.file, "{}", finding.detail),
        }
        if list.len() < MAX_FINDINGS {
            list.push(finding);
        }
    }

    /// Drops the findings about a file that has been removed.
    pub fn forget(&self, path: &Path) {
        self.list.lock().retain(|finding| finding.file != self.relative(path));
    }

    pub fn list(&self) -> Vec<Finding> {
        self.list.lock().clone()
    }

    pub fn forget_all_in(&self, directory: &Path) {
        self.list.lock().retain(|finding| !finding.file.starts_with(self.relative(directory)));
    }

    fn relative<'a>(&self, path: &'a Path) -> &'a Path {
        path.strip_prefix(&self.root).unwrap_or(path)
    }
}
