//! The leaky bucket behind both quotas and throttles.
//!
//! The governor crate can't serve here: it has no refunds, can't be charged beyond its limit for a
//! cost that is known only afterwards or on another node, and can't change its rate.

use std::time::{Duration, Instant};

/// Holds its limit, which drains in a second or in a period of its own, and may be overfilled. One that is never drained limits
/// an amount instead of a rate.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Bucket {
    level: f64,
    limit: Option<u64>,
    period: Duration,
    drained_at: Option<Instant>,
}

impl Bucket {
    /// Drains it up to `now`, at `per_second`. A new rate, or none, empties it.
    pub fn drain(&mut self, per_second: Option<u64>, now: Instant) {
        self.drain_over((per_second, Duration::from_secs(1)), now);
    }

    /// As [`Self::drain`], at `limit` in each `period`.
    pub fn drain_over(&mut self, (limit, period): (Option<u64>, Duration), now: Instant) {
        self.level = match (limit, self.drained_at) {
            (Some(amount), Some(at)) if (limit, period) == self.rate() => {
                let periods = now.saturating_duration_since(at).div_duration_f64(period);
                (self.level - amount as f64 * periods).max(0.0)
            }
            _ => 0.0,
        };
        (self.limit, self.period, self.drained_at) =
            (limit, period, self.drained_at.max(Some(now)));
    }

    pub fn rate(&self) -> (Option<u64>, Duration) {
        (self.limit, self.period)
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
