//! Leases that are on their way to the disk while the next search begins.
//!
//! Only a search that does nothing but move on through plain lanes is overlapped. The next one
//! then starts from the cursors that it proposed, and is void if it fails.

use std::collections::{BTreeMap, VecDeque};

use mq_model::{Lane, LaneKey};
use tokio::task::JoinHandle;

use super::search::Findings;

/// By partition and lane.
pub(super) type Cursors = BTreeMap<(u32, Lane), LaneKey>;

#[derive(Default)]
pub(super) struct Ahead {
    pub cursors: Cursors,
    /// Each with the number of its records. It says whether it succeeded.
    commits: VecDeque<(usize, JoinHandle<bool>)>,
}

impl Ahead {
    pub fn is_empty(&self) -> bool {
        self.commits.is_empty()
    }

    /// At least as many as are leased and not yet applied.
    pub fn records(&self) -> usize {
        self.commits.iter().map(|(records, _)| records).sum()
    }

    /// Whether a search found `wanted` records, and only new ones in plain lanes.
    pub fn can_take(findings: &Findings, wanted: usize) -> bool {
        let takes = || findings.takes.values();
        findings.candidates.len() == wanted
            && !findings.has_leftovers
            && findings.candidates.iter().all(|candidate| candidate.is_new)
            && takes().all(|take| take.unreadable.is_empty() && take.successors.is_empty())
            && takes().flat_map(|take| &take.cursors).all(|(lane, _)| !lane.is_delayed)
    }

    pub fn add(&mut self, records: usize, commit: impl Future<Output = bool> + Send + 'static) {
        self.commits.push_back((records, tokio::spawn(commit)));
    }

    /// Forgets the commits that are over. After one that failed, it starts afresh.
    pub async fn tidy(&mut self) {
        while let Some((_, commit)) = self.commits.pop_front_if(|(_, it)| it.is_finished()) {
            if !commit.await.unwrap_or(false) || self.is_empty() {
                self.finish().await;
            }
        }
    }

    /// Waits until the applied state is all there is.
    pub async fn finish(&mut self) {
        for (_, commit) in self.commits.drain(..) {
            let _ = commit.await;
        }
        self.cursors.clear();
    }
}
