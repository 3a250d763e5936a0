//! File operations that several parts of the store share.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::FileExt,
    path::Path,
};

pub fn open_for_writing(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).open(path)
}

/// Syncs a file, or a directory's entries.
pub fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

pub fn sync_parent(path: &Path) -> io::Result<()> {
    sync(path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new(".")))
}

/// Makes a directory and its missing parents, so that they outlast a power cut.
pub fn create_directory(path: &Path) -> io::Result<()> {
    if path.as_os_str().is_empty() || path.is_dir() {
        return Ok(());
    }
    path.parent().map_or(Ok(()), create_directory)?;
    // Another broker may be making the same parent, and this call allows for that.
    fs::create_dir_all(path)?;
    sync_parent(path)
}

/// Replaces a file's content, so that a crash leaves either the old content or the new.
pub fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    let temporary = path.with_extension("tmp");
    let mut file = File::create(&temporary)?;
    file.write_all(content)?;
    file.sync_all()?;
    fs::rename(temporary, path)?;
    sync_parent(path)
}

pub fn write_zeros(file: &File, range: std::ops::Range<u64>) -> io::Result<()> {
    static ZEROS: [u8; 256 * 1024] = [0; 256 * 1024];
    for position in range.clone().step_by(ZEROS.len()) {
        let length = (range.end - position).min(ZEROS.len() as u64);
        file.write_all_at(&ZEROS[..length as usize], position)?;
    }
    Ok(())
}

/// Claims disk space for `range`, which must lie past all that the file holds.
pub fn allocate(file: &File, range: std::ops::Range<u64>) -> io::Result<()> {
    let flags = rustix::fs::FallocateFlags::empty();
    match rustix::fs::fallocate(file, flags, range.start, range.end - range.start) {
        Err(rustix::io::Errno::OPNOTSUPP) => write_zeros(file, range),
        other => Ok(other?),
    }
}

/// Reads `length` bytes, or fewer if the file ends first.
pub fn read_at(file: &File, position: u64, length: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    let mut filled = 0;
    while filled < length {
        match file.read_at(&mut bytes[filled..], position + filled as u64)? {
            0 => break,
            count => filled += count,
        }
    }
    bytes.truncate(filled);
    Ok(bytes)
}

/// Drops a file's clean pages from the cache, from `start` on, and starts to write the others.
pub fn uncache(file: &File, start: u64) {
    #[cfg(target_os = "linux")]
    let _ = rustix::fs::fadvise(file, start, None, rustix::fs::Advice::DontNeed);
}

/// Turns "no such file" into `None`.
pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// The names in a directory, sorted.
pub fn list(directory: &Path) -> io::Result<Vec<String>> {
    let names =
        fs::read_dir(directory)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn directories_with_the_same_new_parents_can_be_made_at_once() {
        for _ in 0..20 {
            let (root, start) = (tempfile::tempdir().unwrap(), &Barrier::new(4));
            std::thread::scope(|scope| {
                for name in ["a", "b", "c", "d"] {
                    let path = root.path().join("one/two/three").join(name);
                    scope.spawn(move || {
                        start.wait();
                        create_directory(&path).unwrap();
                    });
                }
            });
        }
    }
}
