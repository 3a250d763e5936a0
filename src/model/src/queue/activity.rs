//! What a queue has done lately, from which its health is judged.

use serde::{Deserialize, Serialize};

use super::{EventKind, Events, Queue};
use crate::{Offset, Timestamp};

/// A time is 0 if that has never happened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Activity {
    /// The lowest start that it has had, and when it was created. Format 1 did not note that.
    pub origin: Option<(Offset, Timestamp)>,
    /// When it was created, was given work by a seek, or last had an attempt succeed or fail.
    pub active_at: Timestamp,
    pub acked_at: Timestamp,
    pub failed_at: Timestamp,
    /// A bit for each of the last attempts that ended, set if it failed. The lowest is the newest.
    pub failures: u32,
    /// When retention last took a record that it had not settled.
    pub lost_at: Timestamp,
    /// When retention last took one of its dead letters.
    pub dead_letter_lost_at: Timestamp,
    /// Where the stream ended when the filter was last changed.
    pub old_filter_end: Offset,
}

impl Queue {
    pub fn activity(&self) -> Activity {
        self.head.activity
    }

    pub(crate) fn activity_mut(&mut self) -> &mut Activity {
        &mut self.head.activity
    }

    pub(crate) fn note_activity(&mut self, now: Timestamp, events: &Events) {
        let (start, it) = (self.head.start, &mut self.head.activity);
        it.origin = it.origin.map(|(lowest, at)| (lowest.min(start), at));
        for event in &events.0 {
            let count = || event.offsets.iter().take(32).count() as u32;
            match event.kind {
                EventKind::Acked => {
                    (it.failures, it.acked_at) = (it.failures.unbounded_shl(count()), now)
                }
                EventKind::Nacked | EventKind::Rejected | EventKind::LeaseExpired => {
                    (it.failures, it.failed_at) = (!(!it.failures).unbounded_shl(count()), now);
                }
                _ => continue,
            }
            it.active_at = now;
        }
    }
}
