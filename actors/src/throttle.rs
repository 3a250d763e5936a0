//! The throttles that operators put on streams, consumers and flows.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use mq_model::{Control, Rate};
use parking_lot::Mutex;

use crate::bucket::Bucket;

/// How long a throttled caller waits before it asks for room again.
pub const THROTTLE_NAP: Duration = Duration::from_millis(50);

#[derive(Debug, Default)]
pub(crate) struct Throttles {
    /// By the id of the throttled stream, consumer or flow.
    buckets: Mutex<HashMap<u64, Bucket>>,
    /// Records charged on this node that have not been reported to the other nodes yet.
    unreported: Mutex<HashMap<u64, u64>>,
}

impl Throttles {
    /// How many records may pass now: none while `control` is paused.
    pub fn room(&self, id: u64, control: Control) -> usize {
        let Rate { records, period_ms } = match control.throttle() {
            _ if control.is_paused => return 0,
            None => return usize::MAX,
            Some(rate) => rate,
        };
        let (mut buckets, records) = (self.buckets.lock(), u64::from(records));
        let bucket = buckets.entry(id).or_default();
        bucket.drain_over((Some(records), Duration::from_millis(period_ms)), Instant::now());
        // With a whole period's worth at once, twice the limit could pass within one period.
        let burst = (records * Rate::SECOND_MS / period_ms).clamp(1, records);
        burst.saturating_sub(bucket.level()) as usize
    }

    pub fn charge(&self, id: u64, control: Control, records: usize) {
        if control.throttle().is_some() {
            self.absorb([(id, records as u64)]);
            *self.unreported.lock().entry(id).or_default() += records as u64;
        }
    }

    pub fn take_unreported(&self) -> HashMap<u64, u64> {
        std::mem::take(&mut self.unreported.lock())
    }

    /// Counts records against their throttles, without reporting them to the other nodes.
    pub fn absorb(&self, spent: impl IntoIterator<Item = (u64, u64)>) {
        let mut buckets = self.buckets.lock();
        for (id, records) in spent {
            buckets.entry(id).and_modify(|bucket| bucket.add(records));
        }
    }

    /// Drops the buckets that have drained, since a new one behaves the same.
    pub fn forget_idle(&self) {
        self.unreported.lock().retain(|id, _| self.buckets.lock().contains_key(id));
        let now = Instant::now();
        self.buckets.lock().retain(|_, bucket| {
            bucket.drain_over(bucket.rate(), now);
            bucket.level() > 0
        });
    }
}
