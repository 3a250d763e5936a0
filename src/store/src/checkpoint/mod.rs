//! Checkpoints: a shard's applied state, saved so that its log can be trimmed.
//!
//! One is written in this order: segments, dedup journal, mirror, sled. The log is trimmed only
//! after all four, so a crash between any two leaves a checkpoint that the log goes on from.
//!
//! | At start, sled is                | The state comes from | Reported |
//! |----------------------------------|----------------------|----------|
//! | level with the mirror            | sled                 | no       |
//! | ahead of the mirror              | sled                 | yes      |
//! | behind, and the log covers it    | the mirror           | no: a crash between the two |
//! | behind the log, or not readable  | the mirror           | yes      |

mod database;
mod dedup;
pub mod journal;
mod mirror;
mod snapshot;

use std::{
    io,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use mq_model::{DedupChange, LogIndex, Row, RowChange, RowKey, ShardState};

use self::{database::Database, mirror::Mirror, snapshot::Snapshot};
use crate::{FindingKind, OpenError, error::AtPath, faults, findings::Findings};

/// The dedup journal is written afresh once it has this many more entries than twice the live ones.
const DEDUP_SLACK_ENTRIES: u64 = 1000;

/// What changed in a shard's state since the last checkpoint.
#[derive(Debug)]
pub struct Checkpoint {
    pub applied: LogIndex,
    rows: Vec<RowChange>,
    dedup: Vec<DedupChange>,
    is_dedup_whole: bool,
}

impl Checkpoint {
    /// `saved_dedup_entries` is the size of the dedup journal, or `None` if it is damaged.
    pub fn take(
        state: &mut ShardState,
        applied: LogIndex,
        saved_dedup_entries: Option<u64>,
    ) -> Self {
        let worth_keeping = 2 * state.dedup_entries() as u64 + DEDUP_SLACK_ENTRIES;
        let is_dedup_whole = saved_dedup_entries.is_none_or(|saved| saved > worth_keeping);
        Self {
            applied,
            rows: state.take_row_changes(),
            dedup: state.take_dedup_changes(is_dedup_whole),
            is_dedup_whole,
        }
    }
}

/// The files, by name, from which a shard starts with exactly this state. The last one decides.
pub fn encode_whole(
    rows: impl IntoIterator<Item = (RowKey, Row)>,
    dedup: &[DedupChange],
    applied: LogIndex,
) -> io::Result<[(PathBuf, Vec<u8>); 2]> {
    let ((extent, journal), mut snapshot, mut mirror) =
        (dedup::DedupExtent::encode_whole(dedup)?, Snapshot::default(), Vec::new());
    let updates: Vec<_> = rows
        .into_iter()
        .map(|(key, row)| (Bytes::from(key.encode()), Some(Bytes::from(row.encode()))))
        .collect();
    snapshot.update(&updates);
    (snapshot.stamp.applied, snapshot.stamp.dedup) = (applied, extent);
    journal::encode(&(snapshot.stamp, updates), &mut mirror)?;
    Ok([(extent.path(Path::new("")), journal), ("mirror".into(), mirror)])
}

/// The last checkpoint, as it was read at start.
pub struct Restored {
    pub state: ShardState,
    pub applied: LogIndex,
    pub saved_dedup_entries: Option<u64>,
    /// Whether a copy was damaged or behind, which the next checkpoint puts right.
    pub needs_repair: bool,
}

pub struct Checkpoints {
    directory: PathBuf,
    database: Database,
    mirror: Mirror,
    snapshot: Snapshot,
    /// As of the last checkpoint that was finished; `snapshot` runs ahead while one is retried.
    dedup: dedup::DedupExtent,
}

impl Checkpoints {
    /// Opens a shard's checkpoint. `log_start` is the first index that its log still has.
    pub fn open(
        directory: &Path,
        log_start: Option<LogIndex>,
        findings: &Findings,
    ) -> Result<(Self, Restored), OpenError> {
        let (sled_path, mirror_path) = (directory.join("sled"), directory.join("mirror"));
        let (mut mirror, in_mirror) = Mirror::open(&mirror_path).at(&mirror_path)?;
        let (mut database, in_sled) = Database::open(&sled_path);
        let [mirror_index, sled_index] =
            [&in_mirror, &in_sled].map(|copy| copy.as_ref().map(|it| it.stamp.applied));
        let log_covers = |index: LogIndex| log_start.is_some_and(|start| start <= index.next());

        let snapshot =
            if sled_index >= mirror_index { in_sled } else { in_mirror }.unwrap_or_default();
        let applied = snapshot.stamp.applied;
        if log_start.is_some() && !log_covers(applied) {
            return Err(OpenError::CheckpointLost { path: directory.to_owned() });
        }
        if sled_index != Some(applied) {
            database.discard();
            if !sled_index.is_some_and(log_covers) {
                findings.report(
                    FindingKind::Repaired,
                    &sled_path,
                    "the sled database was damaged; rebuilt from its mirror",
                );
            }
        }
        if mirror_index != Some(applied) {
            mirror.discard();
            findings.report(
                FindingKind::Repaired,
                &mirror_path,
                "the mirror was damaged; rebuilt from sled",
            );
        }

        let dedup = snapshot.stamp.dedup;
        let checkpoints =
            Self { directory: directory.to_owned(), database, mirror, snapshot, dedup };
        let mut restored = checkpoints.restore(findings)?;
        restored.needs_repair |= sled_index != Some(applied) || mirror_index != Some(applied);
        Ok((checkpoints, restored))
    }

    fn restore(&self, findings: &Findings) -> Result<Restored, OpenError> {
        let mut state = ShardState::default();
        for row in self.snapshot.rows() {
            let restored = Row::decode(row).and_then(|row| state.restore_row(row));
            restored.map_err(|_| OpenError::CheckpointLost { path: self.directory.clone() })?;
        }
        let path = self.dedup.path(&self.directory);
        let is_dedup_whole = self.dedup.restore(&self.directory, &mut state).at(&path)?;
        if !is_dedup_whole {
            let detail =
                "the dedup journal is damaged; a retry of a recent publish may be stored twice";
            findings.report(FindingKind::Damaged, &path, detail);
        }
        Ok(Restored {
            state,
            applied: self.snapshot.stamp.applied,
            saved_dedup_entries: is_dedup_whole.then_some(self.dedup.entries),
            needs_repair: !is_dedup_whole,
        })
    }

    /// Saves a checkpoint whose segments are synced. After a failure it must be saved again before
    /// any other. Gives the number of entries in the dedup journal.
    pub fn save(&mut self, checkpoint: &Checkpoint) -> io::Result<u64> {
        let dedup =
            self.dedup.extended(&self.directory, &checkpoint.dedup, checkpoint.is_dedup_whole)?;
        let encode = |(key, row): &RowChange| {
            (Bytes::from(key.encode()), row.as_ref().map(|row| row.encode().into()))
        };
        let mut updates: Vec<_> = checkpoint.rows.iter().map(encode).collect();
        // Most of a busy queue's rows come and go between two checkpoints. A retry finds the
        // snapshot changed already, but a copy that missed the first try is written whole.
        updates.retain(|(key, row)| row.is_some() || self.snapshot.has(key));
        self.snapshot.update(&updates);
        (self.snapshot.stamp.applied, self.snapshot.stamp.dedup) = (checkpoint.applied, dedup);
        faults::crash("before-mirror");
        self.mirror.save(&self.snapshot, &updates).inspect_err(|_| self.database.discard())?;
        faults::crash("before-sled");
        self.database.save(&self.snapshot, &updates)?;
        faults::crash("after-sled");
        dedup.remove_other_generations(&self.directory)?;
        self.dedup = dedup;
        Ok(dedup.entries)
    }
}
