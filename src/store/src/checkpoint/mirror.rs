//! A second copy of what sled holds.
//!
//! sled cuts a damaged file short without a word, and the log that could restore it has been
//! trimmed by then. The mirror is a journal of the same updates, of which the first is whole.

use std::{
    io,
    path::{Path, PathBuf},
};

use mq_model::limits::KIB;

use super::{
    journal,
    snapshot::{RowUpdates, Snapshot, Stamp},
};
use crate::files;

/// The file is written afresh once it is this much more than twice its rows.
const SLACK_BYTES: u64 = 256 * KIB;

pub struct Mirror {
    path: PathBuf,
    /// `None` if the file has to be written afresh.
    valid_bytes: Option<u64>,
}

impl Mirror {
    /// Reads the mirror as far as it is valid.
    pub fn open(path: &Path) -> io::Result<(Self, Option<Snapshot>)> {
        let (mut snapshot, mut last_stamp) = (Snapshot::default(), Stamp::default());
        let valid_bytes =
            journal::read(path, u64::MAX, |(stamp, updates): (Stamp, RowUpdates)| {
                snapshot.update(&updates);
                last_stamp = stamp;
            })?;
        Ok((
            Self { path: path.to_owned(), valid_bytes: Some(valid_bytes) },
            snapshot.stamped(last_stamp),
        ))
    }

    pub fn discard(&mut self) {
        self.valid_bytes = None;
    }

    /// Saves `snapshot`, which differs from the last one saved by `updates`.
    pub fn save(&mut self, snapshot: &Snapshot, updates: &RowUpdates) -> io::Result<()> {
        let worth_keeping = 2 * snapshot.bytes() + SLACK_BYTES;
        self.valid_bytes =
            Some(match self.valid_bytes.take().filter(|bytes| *bytes <= worth_keeping) {
                Some(position) => {
                    journal::write_at(&self.path, position, &[(snapshot.stamp, updates)])?
                }
                None => {
                    let mut frame = Vec::new();
                    journal::encode(&(snapshot.stamp, snapshot.as_updates()), &mut frame)?;
                    files::replace(&self.path, &frame)?;
                    frame.len() as u64
                }
            });
        Ok(())
    }
}
