//! Checking a backup, and making a data directory from one.

use std::{
    fmt::Write,
    fs::{self, File},
    io::{self, Read},
    path::Path,
};

use sha2::{Digest, Sha256};

use super::{Report, Sign, survey::Survey};
use crate::{
    OpenError,
    backup::{Hashed, SUMS},
    directory::{self, RESTORING},
    error::AtPath,
    faults, files,
    segment::SegmentId,
    spill,
};

/// Nothing else is unpacked, so a backup can't write outside its directory.
fn is_expected(path: &str) -> bool {
    match path.split('/').collect::<Vec<_>>()[..] {
        ["FORMAT"] => true,
        ["shards", number, "mirror" | "dedup-1"] => number.parse::<u8>().is_ok(),
        ["shards", number, spill::DIRECTORY, name] => {
            number.parse::<u8>().is_ok() && spill::index_in(name).is_some()
        }
        ["shards", number, "segments", name] => {
            number.parse::<u8>().is_ok()
                && name.strip_suffix(".seg").and_then(SegmentId::parse_stem).is_some()
        }
        _ => false,
    }
}

/// Gives `keep` each file of a backup, and then checks all against their checksums. Gives how many there are.
fn unpack(
    backup: &Path,
    mut keep: impl FnMut(&str, &mut dyn Read) -> Result<(), OpenError>,
) -> Result<usize, OpenError> {
    let flawed = |flaw: &str| {
        OpenError::Refused(format!("{backup:?} is not a whole backup of mq: {flaw}; use another"))
    };
    let file = File::open(backup)
        .map_err(|error| OpenError::Refused(format!("cannot read {backup:?}: {error}")))?;
    let (mut tar, mut sums) =
        (tar::Archive::new(io::BufReader::with_capacity(1 << 20, file)), String::new());
    for entry in tar.entries().map_err(|error| flawed(&error.to_string()))? {
        let entry = entry.map_err(|_| flawed("it is damaged, cut short, or not a tar file"))?;
        let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        if path == SUMS {
            let mut listed = String::new();
            let _ = entry.take(sums.len() as u64 + 1).read_to_string(&mut listed);
            return match sums.lines().zip(listed.lines()).find(|(found, listed)| found != listed) {
                Some((line, _)) => Err(flawed(&format!(
                    "{} does not match its checksum",
                    line.rsplit(' ').next().unwrap_or_default()
                ))),
                None if listed != sums || sums.is_empty() => {
                    Err(flawed("some of its files are missing"))
                }
                None => Ok(sums.lines().count()),
            };
        }
        if !is_expected(&path) {
            return Err(flawed(&format!(
                "it has the file {:?}",
                &path[..path.floor_char_boundary(100)]
            )));
        }
        let mut content = Hashed(entry, Sha256::new());
        keep(&path, &mut content)?;
        let _ = writeln!(sums, "{}  {path}", hex::encode(content.1.finalize()));
    }
    Err(flawed("it ends before its checksums"))
}

/// Gives how many files it has.
pub fn check_backup(backup: &Path) -> Result<usize, OpenError> {
    unpack(backup, |_, content| io::copy(content, &mut io::sink()).map(drop).at(backup))
}

/// `root` has to be empty or absent, or be what a restore that was cut short has left.
///
/// The original may still be running, so what calls other hosts is paused, in the name that `sign` gives.
pub fn restore(backup: &Path, root: &Path, sign: Sign) -> Result<Report, OpenError> {
    let marker = root.join(RESTORING);
    let names = files::if_present(files::list(root)).at(root)?.unwrap_or_default();
    if names.iter().any(|name| name != "lost+found") && !marker.exists() {
        return Err(OpenError::Refused(format!(
            "{root:?} is not empty, and a restore replaces nothing; give a new directory"
        )));
    }
    files::create_directory(root)
        .and_then(|()| File::create(&marker))
        .and_then(|_| files::sync(root))
        .at(root)?;
    files::if_present(fs::remove_file(root.join("FORMAT"))).at(root)?;
    let lock = directory::claim(root)?;
    let clear = || files::if_present(fs::remove_dir_all(root.join("shards"))).at(root);
    let outcome = clear().and_then(|_| fill(backup, root, lock, sign));
    if outcome.is_err() {
        clear()?;
        ["FORMAT", "RESERVE", "LOCK"]
            .iter()
            .try_for_each(|name| files::if_present(fs::remove_file(root.join(name))).map(drop))
            .at(root)?;
    }
    faults::crash("restore-verified");
    fs::remove_file(marker).and_then(|()| files::sync(root)).at(root)?;
    outcome
}

fn fill(
    backup: &Path,
    root: &Path,
    lock: directory::DirectoryLock,
    sign: Sign,
) -> Result<Report, OpenError> {
    unpack(backup, |name, content| {
        let path = root.join(name);
        let mut write = || {
            path.parent().map_or(Ok(()), files::create_directory)?;
            let mut file = io::BufWriter::with_capacity(1 << 20, File::create(&path)?);
            io::copy(content, &mut file)?;
            faults::crash("restore-unpacking");
            file.into_inner()?.sync_all().and_then(|()| files::sync_parent(&path))
        };
        write().at(&path)
    })?;
    directory::check_format(root)?;
    let paused = super::settle(root, lock, Some(sign))?;
    let mut survey = Survey::read(root)?;
    survey.verify(true)?;
    let mut report = survey.into_report();
    // A backup has no indexes, so that they were missing is no news.
    report.problems.retain(|it| it.kind != "repairable");
    Ok(Report { paused, ..report })
}
