//! The broker's wall clock, which stamps commands.

use std::time::{SystemTime, UNIX_EPOCH};

use mq_model::Timestamp;

pub fn now() -> Timestamp {
    let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    Timestamp(since_epoch.as_millis() as i64 + crate::faults::number("clock-step-ms").unwrap_or(0))
}

/// Microseconds since the Unix epoch. It only orders events within one millisecond of [`now`].
pub fn now_us() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_micros() as u64)
}
