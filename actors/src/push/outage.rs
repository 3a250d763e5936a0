//! Telling an endpoint that is down from records that it can't take.

use std::{collections::HashSet, time::Duration};

use mq_model::queue::Slot;
use tokio::time::Instant;

use super::post::{Failure, Fault};

/// An endpoint that has failed so many different records in a row is down.
const FAILED_RECORDS: usize = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// The most that `Retry-After` holds back all records.
const LONGEST_ASKED_PAUSE: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(super) struct Outage {
    /// By partition and slot, since the endpoint last worked.
    failed: HashSet<(u32, Slot)>,
    down: Option<Down>,
}

struct Down {
    cause: String,
    pause: Duration,
    next_try: Instant,
}

impl Outage {
    /// How many more posts may start beside `busy`. While it is down, one does after each pause.
    pub fn room(&self, concurrency: usize, busy: usize) -> usize {
        match &self.down {
            None => concurrency.saturating_sub(busy),
            Some(down) => usize::from(busy == 0 && down.next_try <= Instant::now()),
        }
    }

    pub fn next_try(&self) -> Option<Instant> {
        self.down.as_ref().map(|it| it.next_try)
    }

    pub fn describe(&self) -> Option<String> {
        self.down.as_ref().map(|it| {
            format!("its endpoint is down, and is tried with one record at a time: {}", it.cause)
        })
    }

    /// Takes the outcome of a post, and says whether the endpoint is down.
    pub fn note(&mut self, record: (u32, Slot), failure: Option<&Failure>, now: Instant) -> bool {
        let Some(failure) = failure.filter(|it| it.fault != Fault::Record) else {
            *self = Self::default();
            return false;
        };
        if self.failed.len() < FAILED_RECORDS {
            self.failed.insert(record);
        }
        let (pause, next_try) = match &self.down {
            // It was under way when the pause began.
            Some(down) if now < down.next_try => (down.pause, down.next_try),
            Some(down) => {
                (LONGEST_PAUSE.min(2 * down.pause), now + LONGEST_PAUSE.min(2 * down.pause))
            }
            None if failure.fault == Fault::Unreachable || self.failed.len() == FAILED_RECORDS => {
                (FIRST_PAUSE, now + FIRST_PAUSE)
            }
            None => return false,
        };
        let asked = now + failure.retry_after.unwrap_or_default().min(LONGEST_ASKED_PAUSE);
        // One that answers again must not be taken for down because a single record fails.
        let is_down = failure.fault == Fault::Unreachable || self.failed.len() == FAILED_RECORDS;
        self.down = is_down.then(|| Down {
            cause: failure.reason.clone(),
            pause,
            next_try: next_try.max(asked),
        });
        is_down
    }
}
