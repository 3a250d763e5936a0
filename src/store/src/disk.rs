//! Free space: when to stop taking publishes, and the reserve that keeps all else working.

use std::{
    fs::File,
    io,
    path::Path,
    time::{Duration, Instant},
};

use mq_model::limits::MIB;
use parking_lot::Mutex;

use crate::files;

const RESERVE_BYTES: u64 = 32 * MIB;
const DEFAULT_MIN_FREE_BYTES: u64 = 256 * MIB;
/// On a small volume, neither of the two above takes more than one part in this many.
const SMALL_VOLUME_PARTS: u64 = 16;
/// The reserve is given up in steps, since whatever filled the disk may take each one.
const RELEASE_BYTES: u64 = MIB / 2;
const MEASURE_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, Default)]
pub struct DiskUsage {
    pub free_bytes: u64,
    pub total_bytes: u64,
    pub min_free_bytes: u64,
    /// Whether publishes are refused.
    pub is_full: bool,
}

#[derive(Debug)]
pub struct Disk {
    reserve: File,
    wanted_reserve_bytes: u64,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    usage: DiskUsage,
    reserve_bytes: u64,
    measured_at: Option<Instant>,
}

pub fn is_out_of_space(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

impl Disk {
    pub fn open(root: &Path, min_free_bytes: Option<u64>) -> io::Result<Self> {
        let reserve = files::open_for_writing(&root.join("RESERVE"))?;
        let volume = rustix::fs::fstatvfs(&reserve)?;
        let total_bytes = volume.f_blocks.saturating_mul(volume.f_frsize);
        let share_bytes = total_bytes / SMALL_VOLUME_PARTS;
        let min_free_bytes = min_free_bytes.unwrap_or(DEFAULT_MIN_FREE_BYTES.min(share_bytes));
        let state = State {
            usage: DiskUsage { total_bytes, min_free_bytes, ..DiskUsage::default() },
            reserve_bytes: reserve.metadata()?.len(),
            measured_at: None,
        };
        let disk = Self {
            reserve,
            wanted_reserve_bytes: RESERVE_BYTES.min(share_bytes),
            state: state.into(),
        };
        disk.usage();
        Ok(disk)
    }

    /// For looking at a directory without changing it: there is no reserve.
    pub fn untouched(root: &Path) -> io::Result<Self> {
        let state = State { usage: DiskUsage::default(), reserve_bytes: 0, measured_at: None };
        Ok(Self { reserve: File::open(root)?, wanted_reserve_bytes: 0, state: state.into() })
    }

    /// Measures free space, and takes the reserve back if there is room for it again.
    pub fn usage(&self) -> DiskUsage {
        let mut state = self.state.lock();
        if state.measured_at.is_some_and(|at| at.elapsed() < MEASURE_INTERVAL) {
            return state.usage;
        }
        let Ok(volume) = rustix::fs::fstatvfs(&self.reserve) else { return state.usage };
        let mut free_bytes = volume.f_bavail.saturating_mul(volume.f_frsize);
        let missing_bytes = self.wanted_reserve_bytes.saturating_sub(state.reserve_bytes);
        if missing_bytes > 0
            && free_bytes >= missing_bytes + 2 * RELEASE_BYTES
            && files::allocate(&self.reserve, state.reserve_bytes..self.wanted_reserve_bytes)
                .is_ok()
        {
            state.reserve_bytes = self.wanted_reserve_bytes;
            free_bytes -= missing_bytes;
        }
        let is_full = free_bytes < state.usage.min_free_bytes
            || state.reserve_bytes < self.wanted_reserve_bytes;
        match (state.usage.is_full, is_full) {
            (false, true) => {
                tracing::warn!(free_bytes, "the disk is nearly full; refusing publishes")
            }
            (true, false) => {
                tracing::info!(free_bytes, "the disk has room again; accepting publishes")
            }
            _ => {}
        }
        state.usage = DiskUsage { free_bytes, is_full, ..state.usage };
        state.measured_at = Some(Instant::now());
        state.usage
    }

    /// Runs a write that can be repeated, spending the reserve for as long as it lacks space.
    pub fn with_reserve<T>(&self, mut write: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        loop {
            match write() {
                Err(error) if is_out_of_space(&error) && self.release_some() => {}
                outcome => return outcome,
            }
        }
    }

    fn release_some(&self) -> bool {
        let mut state = self.state.lock();
        if !std::mem::replace(&mut state.usage.is_full, true) {
            tracing::warn!("the disk is full; refusing publishes and using the reserve");
        }
        state.measured_at = Some(Instant::now());
        if state.reserve_bytes == 0 {
            return false;
        }
        state.reserve_bytes = state.reserve_bytes.saturating_sub(RELEASE_BYTES);
        // A journalling file system hands out freed blocks only after a commit.
        self.reserve.set_len(state.reserve_bytes).and_then(|()| self.reserve.sync_all()).is_ok()
    }
}
