//! The broker's wall clock, which stamps commands.

use std::time::{SystemTime, UNIX_EPOCH};

use mq_model::Timestamp;

pub fn now() -> Timestamp {
    let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    Timestamp(since_epoch.as_millis() as i64 + crate::faults::number("clock-step-ms").unwrap_or(0))
}
