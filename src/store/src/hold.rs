//! What a node keeps while another writes a backup: the segments that it removes meanwhile,
//! all objects of the archive, and the state of its shards. The other node may have no copy of its own.

use std::{
    collections::HashMap,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use mq_model::ShardId;
use parking_lot::Mutex;

use crate::{files, segment::SegmentId, shard::Capture};

/// Of one shard. Backups that follow each other closely keep the hold in force without end.
const MOST_CAPTURES: usize = 4;

pub struct Hold {
    directory: PathBuf,
    /// `None` while it is not in force.
    held: Mutex<Option<Held>>,
}

struct Held {
    until: Instant,
    /// For each shard, with their backups. The newest is the last.
    captures: HashMap<ShardId, Vec<(u64, Arc<Capture>)>>,
}

impl Hold {
    pub(crate) fn new(root: &Path) -> Self {
        Self { directory: root.join("backup-held"), held: Mutex::default() }
    }

    /// It waits for a release that is under way.
    pub fn extend(&self, until: Instant) {
        self.held.lock().get_or_insert_with(|| Held { until, captures: HashMap::new() }).until =
            until;
    }

    pub fn is_in_force(&self) -> bool {
        self.held.lock().is_some()
    }

    /// Deletes what it has kept, unless its time has not run out. It blocks on the disk.
    pub fn release(&self) -> io::Result<()> {
        // The lock is kept, or a backup that starts meanwhile would lose what is held for it.
        let mut held = self.held.lock();
        held.take_if(|it| it.until < Instant::now());
        match *held {
            Some(_) => Ok(()),
            None => files::if_present(fs::remove_dir_all(&self.directory)).map(drop),
        }
    }

    /// Says whether it is in force.
    pub(crate) fn keep_capture(&self, (backup, shard): (u64, ShardId), capture: Capture) -> bool {
        let mut held = self.held.lock();
        let Some(kept) = held.as_mut().map(|it| it.captures.entry(shard).or_default()) else {
            return false;
        };
        kept.retain(|it| it.0 != backup);
        kept.push((backup, capture.into()));
        kept.drain(..kept.len().saturating_sub(MOST_CAPTURES));
        true
    }

    pub(crate) fn capture(&self, (backup, shard): (u64, ShardId)) -> Option<Arc<Capture>> {
        let held = self.held.lock();
        let kept = held.as_ref()?.captures.get(&shard)?;
        kept.iter().find(|it| it.0 == backup).map(|it| Arc::clone(&it.1))
    }

    pub(crate) fn keep(&self, id: SegmentId, segments: &Path) -> io::Result<()> {
        fs::create_dir_all(&self.directory)?;
        fs::hard_link(id.path(segments), id.path(&self.directory))
    }

    pub(crate) fn read(&self, id: SegmentId, position: u64, length: u64) -> io::Result<Vec<u8>> {
        files::read_at(&File::open(id.path(&self.directory))?, position, length as usize)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_backup_that_starts_while_the_last_ones_files_are_deleted_keeps_its_own() {
        let root = tempfile::tempdir().unwrap();
        let hold = Hold::new(root.path());
        let held = |name: usize| hold.directory.join(name.to_string());
        for _ in 0..20 {
            hold.extend(Instant::now() - Duration::from_millis(1));
            fs::create_dir_all(&hold.directory).unwrap();
            (1..100).for_each(|it| fs::write(held(it), "").unwrap());
            std::thread::scope(|scope| {
                scope.spawn(|| hold.release().unwrap());
                while hold.is_in_force() {
                    std::thread::yield_now();
                }
                hold.extend(Instant::now() + Duration::from_secs(3600));
                fs::create_dir_all(&hold.directory).and_then(|()| fs::write(held(0), "")).unwrap();
            });
            assert!(held(0).exists());
        }
    }
}
