//! Closes connections that hold memory for a client who neither sends nor reads, when others need it.

use std::{
    cmp::Reverse,
    ptr,
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::Duration,
};

use mq_model::limits::MIB;
use tokio::time::Instant;

use super::{Budget, Limit, reservation::Reserved};

/// A connection is slow if it has moved less than [`SLOW_BYTES_PER_SECOND`] for this long.
const SAMPLE: Duration = Duration::from_secs(1);
const SLOW_BYTES_PER_SECOND: u64 = MIB;

#[derive(Debug)]
struct Suspect {
    reserved: Weak<Reserved>,
    sampled_at: Instant,
    moved_bytes: u64,
    is_slow: bool,
}

/// The large reservations that await their clients.
#[derive(Debug, Default)]
pub(super) struct Suspects(Vec<Suspect>);

impl Suspects {
    pub fn add(&mut self, reserved: &Arc<Reserved>) {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|it| it.reserved.strong_count() > 0);
            self.0.reserve(self.0.len());
        }
        self.0.push(Suspect {
            reserved: Arc::downgrade(reserved),
            sampled_at: Instant::now(),
            moved_bytes: reserved.share.link.moved_bytes.load(Relaxed),
            is_slow: false,
        });
    }

    fn slow(&mut self) -> Vec<Arc<Reserved>> {
        let (now, mut slow) = (Instant::now(), Vec::new());
        self.0.retain_mut(|suspect| {
            let Some(reserved) = suspect.reserved.upgrade() else { return false };
            if !reserved.may_be_evicted() {
                reserved.is_suspect.store(false, Relaxed);
                return false;
            }
            let (elapsed, moved) =
                (now - suspect.sampled_at, reserved.share.link.moved_bytes.load(Relaxed));
            if reserved.share.link.is_unattended.load(Relaxed) {
                (suspect.sampled_at, suspect.moved_bytes, suspect.is_slow) = (now, moved, false);
            } else if elapsed >= SAMPLE {
                let least = SLOW_BYTES_PER_SECOND as f64 * elapsed.as_secs_f64();
                suspect.is_slow = ((moved - suspect.moved_bytes) as f64) < least;
                (suspect.sampled_at, suspect.moved_bytes) = (now, moved);
            }
            slow.extend(suspect.is_slow.then_some(reserved));
            true
        });
        slow
    }
}

impl Budget {
    /// Frees `bytes` under the limit that `waiter` has met, from the largest slow holder on.
    /// So a principal that has used up only its own share never costs another a connection.
    pub(super) fn evict_for(&self, waiter: &Reserved, limit: Limit, bytes: u64) {
        let full = waiter.share.counter(limit, waiter.direction).map(ptr::from_ref);
        let mut slow = self.suspects.lock().slow();
        slow.retain(|it| it.share.counter(limit, it.direction).map(ptr::from_ref) == full);
        slow.sort_by_cached_key(|it| {
            Reverse((it.share.link.evicted.is_cancelled(), it.held_bytes()))
        });
        let mut freed = 0;
        for reserved in slow {
            if freed >= bytes.max(1) {
                return;
            }
            freed += reserved.held_bytes();
            if !reserved.share.link.evicted.is_cancelled() {
                reserved.share.link.evicted.cancel();
                self.evictions.fetch_add(1, Relaxed);
            }
        }
    }
}
