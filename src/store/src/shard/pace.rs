//! Spaces out small commits that follow each other without a gap.
//!
//! A sync costs as much processor time for one record as for ten. Under a steady trickle, a shard that syncs as
//! fast as it can keeps two cores awake, and whatever else needs them then shows in the slowest deliveries.

use std::time::{Duration, Instant};

use mq_model::limits::KIB;

/// A larger commit is worth its sync.
const SMALL_BYTES: u64 = 8 * KIB;
const ENOUGH_PROPOSALS: usize = 10;
/// From the start of one commit to that of the next.
const LONGEST_GAP: Duration = Duration::from_millis(1);
/// After so many commits it expects one proposal less.
const FORGETS_AFTER: u32 = 32;

#[derive(Default)]
pub struct Pace {
    /// How many proposals have lately been under way at once. Clients that wait for their answers send no more.
    expected: usize,
    commits: u32,
}

impl Pace {
    /// After a commit of `proposals`, behind which `waiting` have come: how many to wait for, and until when.
    pub fn after(
        &mut self,
        started: Instant,
        (proposals, bytes): (usize, u64),
        waiting: usize,
    ) -> Option<(usize, Instant)> {
        self.commits = (self.commits + 1) % FORGETS_AFTER;
        let remembered = self.expected.saturating_sub((self.commits == 0).into());
        self.expected = remembered.max(proposals + waiting).min(ENOUGH_PROPOSALS);
        // If nothing came during the commit, there is nothing to say that more will.
        let is_trickle = proposals > 0 && bytes < SMALL_BYTES && waiting > 0;
        is_trickle.then_some((self.expected, started + LONGEST_GAP))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_trickle_waits_and_for_no_more_proposals_than_have_been_seen() {
        let (mut pace, now) = (Pace::default(), Instant::now());
        assert_eq!(pace.after(now, (1, 100), 0), None);
        assert_eq!(pace.after(now, (1, SMALL_BYTES), 1), None);
        assert_eq!(pace.after(now, (2, 100), 2), Some((4, now + LONGEST_GAP)));
        assert_eq!(pace.after(now, (30, 3000), 30), Some((ENOUGH_PROPOSALS, now + LONGEST_GAP)));
        (0..1000).for_each(|_| _ = pace.after(now, (1, 100), 0));
        assert_eq!(pace.after(now, (1, 100), 1), Some((2, now + LONGEST_GAP)));
    }
}
