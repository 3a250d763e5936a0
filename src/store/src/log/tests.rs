use super::*;
use crate::{disk::Disk, store::StoreOptions};

struct Fixture {
    root: tempfile::TempDir,
    context: Arc<Context>,
}

impl Fixture {
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        let options =
            StoreOptions { keep_command_log: false, ..StoreOptions::offline(root.path()) };
        let context =
            Context::new(&options, Disk::open(root.path(), Some(0)).unwrap(), Arc::new(drop))
                .unwrap();
        Self { root, context }
    }

    fn open(&self, applied: u64) -> Result<(CommandLog, Vec<Entry>), OpenError> {
        let mut log = CommandLog::open(&self.root.path().join("log"), &self.context)?;
        let mut entries = Vec::new();
        log.replay(LogIndex(applied), |entry| {
            entries.push(entry);
            true
        })?;
        Ok((log, entries))
    }
}

fn entry(index: u64, body_bytes: usize) -> Entry {
    let body = Bytes::from(vec![index as u8; body_bytes]);
    Entry {
        index: LogIndex(index),
        command: vec![7; 9],
        body_crc: crc32fast::hash(&body),
        body,
        ..Entry::default()
    }
}

/// Three entries, of which `synced` are synced and sealed. Gives the file and its used bytes.
fn three_entries(fixture: &Fixture, synced: u64) -> (PathBuf, Vec<u8>) {
    let (mut log, _) = fixture.open(0).unwrap();
    for index in 1..=3 {
        log.append(vec![entry(index, 20)], index <= synced).unwrap();
        log.seal();
    }
    let path = log.path(&log.files[0]);
    let bytes = fs::read(&path).unwrap()[..3 * entry(1, 20).stored_bytes() as usize + 64].to_vec();
    (path, bytes)
}

#[test]
fn no_single_damaged_byte_loses_a_synced_command() {
    let fixture = Fixture::new();
    let (path, bytes) = three_entries(&fixture, 3);
    for position in 0..bytes.len() {
        let mut damaged = bytes.clone();
        damaged[position] ^= 0x10;
        fs::write(&path, damaged).unwrap();
        let entries = fixture.open(0).unwrap().1;
        assert_eq!(entries.len(), 3, "byte {position}");
        for (index, found) in (1..).zip(entries) {
            let expected = entry(index, 20);
            assert_eq!(Entry { body: expected.body.clone(), ..found }, expected, "byte {position}");
        }
    }
    assert!(
        fixture.context.findings.list().iter().any(|finding| finding.kind == FindingKind::Damaged)
    );
}

#[test]
fn a_torn_tail_is_cut_without_a_report() {
    let fixture = Fixture::new();
    let (path, bytes) = three_entries(&fixture, 1);
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let start = rng.usize(entry(1, 20).stored_bytes() as usize..bytes.len());
        let mut torn = bytes.clone();
        torn[start..rng.usize(start..=bytes.len())].fill(0);
        fs::write(&path, torn).unwrap();
        let entries = fixture.open(0).unwrap().1;
        assert!(
            !entries.is_empty()
                && entries.iter().zip(1..).all(|(it, index)| *it == entry(index, 20)),
            "seed {seed}"
        );
    }
    assert_eq!(fixture.context.findings.list(), []);
}

#[test]
fn a_synced_command_that_is_wholly_gone_refuses_the_start() {
    let fixture = Fixture::new();
    let (path, mut bytes) = three_entries(&fixture, 3);
    let length = entry(1, 20).stored_bytes() as usize;
    bytes[length..2 * length].fill(0);
    fs::write(&path, bytes).unwrap();
    assert!(matches!(fixture.open(0), Err(OpenError::CommandLost { index: LogIndex(2), .. })));
    assert_eq!(
        fixture.open(2).unwrap().1,
        [entry(3, 20)],
        "a checkpoint past the hole makes it harmless"
    );
}

#[test]
fn recycled_files_bring_back_no_old_entries() {
    let fixture = Fixture::new();
    let (mut log, _) = fixture.open(0).unwrap();
    for index in 1..=30 {
        log.append(vec![entry(index, MIB as usize)], true).unwrap();
        log.purge(LogIndex(index.saturating_sub(2)), true);
    }
    assert_eq!(log.files.len(), 2);
    assert_eq!(fixture.open(28).unwrap().1, [entry(29, MIB as usize), entry(30, MIB as usize)]);
}
