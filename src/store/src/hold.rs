//! What a node keeps while another writes a backup: the segments that it removes meanwhile, and
//! all objects of the archive. The other node may have no copy of its own.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    time::Instant,
};

use parking_lot::Mutex;

use crate::{files, segment::SegmentId};

pub struct Hold {
    directory: PathBuf,
    until: Mutex<Option<Instant>>,
}

impl Hold {
    pub(crate) fn new(root: &Path) -> Self {
        Self { directory: root.join("backup-held"), until: Mutex::default() }
    }

    pub fn extend(&self, until: Instant) {
        *self.until.lock() = Some(until);
    }

    pub(crate) fn is_in_force(&self) -> bool {
        self.until.lock().is_some()
    }

    pub fn has_run_out(&self) -> bool {
        self.until.lock().is_some_and(|until| until < Instant::now())
    }

    /// Deletes what it has kept. It blocks on the disk.
    pub fn release(&self) -> io::Result<()> {
        self.until.lock().take();
        files::if_present(fs::remove_dir_all(&self.directory)).map(drop)
    }

    pub(crate) fn keep(&self, id: SegmentId, segments: &Path) -> io::Result<()> {
        fs::create_dir_all(&self.directory)?;
        fs::hard_link(id.path(segments), id.path(&self.directory))
    }

    pub(crate) fn read(&self, id: SegmentId, position: u64, length: u64) -> io::Result<Vec<u8>> {
        files::read_at(&File::open(id.path(&self.directory))?, position, length as usize)
    }
}
