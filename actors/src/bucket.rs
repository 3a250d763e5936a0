//! The leaky bucket behind both quotas and throttles.
//!
//! The governor crate can't serve here: it has no refunds, can't be charged beyond its limit for a
//! cost that is known only afterwards or on another node, and can't change its rate.

use std::time::{Duration, Instant};

/// Holds one second's worth of its limit, and may be overfilled. One that is never drained limits
/// an amount instead of a rate.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Bucket {
    level: f64,
    limit: Option<u64>,
    drained_at: Option<Instant>,
}

impl Bucket {
    /// Drains it up to `now`, at `per_second`. A new rate, or none, empties it.
    pub fn drain(&mut self, per_second: Option<u64>, now: Instant) {
        self.level = match (per_second, self.drained_at) {
            (Some(rate), Some(at)) if per_second == self.limit => {
                let seconds = now.saturating_duration_since(at).as_secs_f64();
                (self.level - rate as f64 * seconds).max(0.0)
            }
            _ => 0.0,
        };
        (self.limit, self.drained_at) = (per_second, self.drained_at.max(Some(now)));
    }

    pub fn limit(&self) -> Option<u64> {
        self.limit
    }

    pub fn set_limit(&mut self, limit: Option<u64>) {
        self.limit = limit;
    }

    /// Rounded up.
    pub fn level(&self) -> u64 {
        self.level.ceil() as u64
    }

    pub fn set_level(&mut self, level: u64) {
        self.level = level as f64;
    }

    /// Adds `amount`, whether or not it fits.
    pub fn add(&mut self, amount: u64) {
        self.level += amount as f64;
    }

    pub fn refund(&mut self, amount: u64) {
        self.level = (self.level - amount as f64).max(0.0);
    }

    /// How long an overfilled bucket takes to drain to its limit.
    pub fn debt(&self) -> Duration {
        self.limit
            .and_then(|limit| Duration::try_from_secs_f64(self.level / limit as f64 - 1.0).ok())
            .unwrap_or_default()
    }
}
