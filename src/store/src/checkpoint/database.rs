//! The sled database of a shard, with the syncs and checks that sled leaves out.

use std::{
    fs, io,
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
};

use bytes::Bytes;
use mq_model::limits::MIB;

use super::snapshot::{RowUpdates, Snapshot, Stamp};
use crate::files;

/// Sorts before every row's key.
const STAMP_KEY: &[u8] = &[0];
const CACHE_BYTES: u64 = MIB;

pub struct Database {
    path: PathBuf,
    /// `None` if it is damaged, or after a failure, since sled then refuses every write.
    db: Option<sled::Db>,
}

impl Database {
    /// Opens the database and reads all of it. The snapshot is `None` if it is damaged.
    pub fn open(path: &Path) -> (Self, Option<Snapshot>) {
        let opened = guarded(|| {
            let db = open_sled(path)?;
            Ok((read(&db)?, db))
        });
        let (snapshot, db) = opened
            .inspect_err(|error| tracing::warn!(%error, ?path, "the sled database cannot be read"))
            .ok()
            .unzip();
        (Self { path: path.to_owned(), db }, snapshot)
    }

    /// Makes the next save start again from an empty database.
    pub fn discard(&mut self) {
        let db = self.db.take();
        let _ = guarded(|| {
            drop(db);
            Ok(())
        });
    }

    /// Saves `snapshot`, which differs from the last one saved by `updates`.
    pub fn save(&mut self, snapshot: &Snapshot, updates: &RowUpdates) -> io::Result<()> {
        let db = self.db.take();
        self.db = Some(guarded(|| match db {
            Some(db) => self.write(db, snapshot.stamp, updates),
            None => {
                files::if_present(fs::remove_dir_all(&self.path))?;
                self.write(open_sled(&self.path)?, snapshot.stamp, &snapshot.as_updates())
            }
        })?);
        Ok(())
    }

    fn write(&self, db: sled::Db, stamp: Stamp, updates: &RowUpdates) -> io::Result<sled::Db> {
        let mut batch = sled::Batch::default();
        for (key, row) in updates {
            match row {
                Some(row) => batch.insert(&key[..], &row[..]),
                None => batch.remove(&key[..]),
            }
        }
        batch.insert(STAMP_KEY, rmp_serde::to_vec(&stamp).map_err(io::Error::other)?);
        db.apply_batch(batch)?;
        // On Linux, sled's flush only starts the write-back, and it never syncs its blob files.
        db.flush()?;
        files::sync(&self.path.join("db"))?;
        sync_files_in(&self.path.join("blobs"))?;
        Ok(db)
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        self.discard();
    }
}

/// sled can panic on files that are damaged, and when it is closed on a disk that fails.
fn guarded<T>(work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(io::Error::other("sled panicked")))
}

fn open_sled(path: &Path) -> io::Result<sled::Db> {
    files::create_directory(path)?;
    // A crash while sled opens can leave one of these, which would block every later open.
    for name in files::list(path)?.iter().filter(|name| name.ends_with(".generating")) {
        fs::remove_file(path.join(name))?;
    }
    let db =
        sled::Config::new().path(path).cache_capacity(CACHE_BYTES).flush_every_ms(None).open()?;
    sync_files_in(path)?;
    Ok(db)
}

fn sync_files_in(directory: &Path) -> io::Result<()> {
    let names = files::list(directory)?;
    for name in &names {
        files::if_present(files::sync(&directory.join(name)))?;
    }
    if names.is_empty() { Ok(()) } else { files::sync(directory) }
}

fn read(db: &sled::Db) -> io::Result<Snapshot> {
    let (mut snapshot, mut stamp) = (Snapshot::default(), Stamp::default());
    for pair in db.iter() {
        let (key, value) = pair?;
        if key == STAMP_KEY {
            stamp = rmp_serde::from_slice(&value).map_err(io::Error::other)?;
        } else {
            snapshot
                .update(&[(Bytes::copy_from_slice(&key), Some(Bytes::copy_from_slice(&value)))]);
        }
    }
    snapshot.stamped(stamp).ok_or_else(|| io::Error::other("its rows do not match their digest"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// sled's own thread is off, so this shows that it reuses space without it.
    #[test]
    fn the_file_stops_growing_while_rows_come_and_go() {
        let directory = tempfile::tempdir().unwrap();
        let (mut database, mut snapshot) =
            (Database::open(directory.path()).0, Snapshot::default());
        let key = |number: u32| Bytes::copy_from_slice(&number.to_be_bytes());
        for turn in 0..2000 {
            let updates: RowUpdates = (10 * turn..10 * turn + 10)
                .flat_map(|old| [(key(old), None), (key(old + 250), Some(vec![1; 200].into()))])
                .collect();
            snapshot.update(&updates);
            database.save(&snapshot, &updates).unwrap();
        }
        let bytes = fs::metadata(directory.path().join("db")).unwrap().len();
        assert!(bytes <= 3 * MIB, "{bytes}");
    }
}
