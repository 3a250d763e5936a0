//! The data directory's lock and format version.
//!
//! Beside what `docs/storage-format.md` lists, `RESTORING` is there until a restore is verified, `former/` has what
//! a node set aside when it joined anew, and `backup-links/` and each shard's `drafts/` are emptied at start.

use std::{
    fs::{self, File, TryLockError},
    os::unix::fs::FileExt,
    path::Path,
};

use crate::{OpenError, error::AtPath, files};

/// It is there from before a restore writes anything until all is verified.
pub const RESTORING: &str = "RESTORING";
pub const FORMAT_VERSION: u32 = 2;

/// Keeps other processes out of the data directory until it is dropped.
#[derive(Clone, Debug)]
pub struct DirectoryLock {
    _file: std::sync::Arc<File>,
}

/// Creates the data directory if need be, locks it, and checks that this release can read it.
pub fn claim(root: &Path) -> Result<DirectoryLock, OpenError> {
    if root.exists() && !root.is_dir() {
        return Err(std::io::Error::from(std::io::ErrorKind::NotADirectory)).at(root);
    }
    files::create_directory(root).at(root)?;
    let lock_path = root.join("LOCK");
    let file = files::open_for_writing(&lock_path).at(root)?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::Error(cause)) => return Err(cause).at(&lock_path),
        Err(TryLockError::WouldBlock) => {
            let pid = fs::read_to_string(&lock_path)
                .ok()
                .and_then(|text| text.trim().parse::<u32>().ok());
            let holder = pid.map(|pid| format!(" (pid {pid})")).unwrap_or_default();
            return Err(OpenError::Locked { path: root.to_owned(), holder });
        }
    }
    // The pid only improves a message, so a full disk must not stop the start here.
    let _ = file.write_all_at(format!("{:<10}\n", std::process::id()).as_bytes(), 0);
    check_format(root)?;
    Ok(DirectoryLock { _file: file.into() })
}

pub fn check_is_whole(root: &Path) -> Result<(), OpenError> {
    if root.join(RESTORING).exists() {
        Err(OpenError::HalfRestored { path: root.to_owned() })
    } else {
        Ok(())
    }
}

/// Keeps older releases out, before anything is written that they could not read.
pub fn raise_format(root: &Path) -> Result<(), OpenError> {
    match check_format(root)? {
        FORMAT_VERSION => Ok(()),
        _ => write_format(&root.join("FORMAT")),
    }
}

fn write_format(path: &Path) -> Result<(), OpenError> {
    files::replace(path, format!("{FORMAT_VERSION}\n").as_bytes()).at(path)
}

/// Gives the directory's version.
pub fn check_format(root: &Path) -> Result<u32, OpenError> {
    let path = root.join("FORMAT");
    let Some(bytes) = files::if_present(fs::read(&path)).at(&path)? else {
        return write_format(&path).map(|()| FORMAT_VERSION);
    };
    match String::from_utf8_lossy(&bytes).trim().parse() {
        Ok(found @ 1..=FORMAT_VERSION) => Ok(found),
        Ok(found) if found > FORMAT_VERSION => {
            Err(OpenError::NewerFormat { path: root.to_owned(), found, supported: FORMAT_VERSION })
        }
        _ => Err(OpenError::NotADataDirectory { path }),
    }
}
