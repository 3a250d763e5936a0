//! A shard's commit thread: take all waiting proposals, log them, sync once, apply, answer.

use std::{
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use mq_model::limits::MIB;

use super::{
    Proposal, Shared,
    applier::Applier,
    keeper::{Keeper, Saved},
};
use crate::{
    StoreError,
    checkpoint::Checkpoint,
    clock,
    log::{CommandLog, Entry},
};

/// `local-append` promises a sync within 200 ms, which includes the sync itself.
const LAZY_SYNC_AFTER: Duration = Duration::from_millis(100);
const LAZY_SYNC_BYTES: u64 = 4 * MIB;
/// These bound how much a restart has to replay.
const CHECKPOINT_BYTES: u64 = 64 * MIB;
const CHECKPOINT_AFTER: Duration = Duration::from_secs(10);
const CHECKPOINT_WHEN_IDLE_FOR: Duration = Duration::from_secs(1);
/// With this much logged while a checkpoint is being saved, commits slow down to let it finish.
const BACKLOG_BYTES: u64 = 2 * CHECKPOINT_BYTES;
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
const CLOSING_WAIT: Duration = Duration::from_secs(1);

/// Work that has been put off since some time.
#[derive(Clone, Copy, Debug)]
struct Backlog {
    since: Instant,
    bytes: u64,
}

fn add_to(backlog: &mut Option<Backlog>, bytes: u64) {
    backlog.get_or_insert_with(|| Backlog { since: Instant::now(), bytes: 0 }).bytes += bytes;
}

pub struct Committer {
    shared: Arc<Shared>,
    log: CommandLog,
    applier: Applier,
    keeper: Keeper,
    unsynced: Option<Backlog>,
    /// What is logged and not yet part of a checkpoint.
    unsaved: Option<Backlog>,
    is_saving: bool,
    saved_dedup_entries: Option<u64>,
    last_commit: Instant,
    /// Why work that was put off has failed, and when to try it again. No publish is taken till then.
    stuck: Option<(StoreError, Instant)>,
}

impl Committer {
    pub(super) fn new(
        shared: &Arc<Shared>,
        log: CommandLog,
        applier: Applier,
        keeper: Keeper,
        saved_dedup_entries: Option<u64>,
        needs_checkpoint: bool,
    ) -> Self {
        Self {
            shared: Arc::clone(shared),
            log,
            applier,
            keeper,
            unsynced: None,
            unsaved: needs_checkpoint
                .then(|| Backlog { since: Instant::now(), bytes: CHECKPOINT_BYTES }),
            is_saving: false,
            saved_dedup_entries,
            last_commit: Instant::now(),
            stuck: None,
        }
    }

    /// Serves until the inbox is closed. Succeeds if all that was committed is synced.
    pub fn run(mut self) -> Result<(), StoreError> {
        if catch_unwind(AssertUnwindSafe(|| self.serve())).is_err() {
            // The state may be half changed, so it must not reach a checkpoint.
            let error =
                StoreError::Unavailable(format!("shard {} met a bug; restart mq", self.shared.id));
            self.shared.inbox.close(error.clone());
            for proposal in self.shared.inbox.take(None).proposals {
                (proposal.done)(Err(error.clone()));
            }
            return Err(error);
        }
        self.log.sync()?;
        self.log.seal();
        // The rest only shortens the next start, as the log has everything.
        if self.is_saving {
            self.wait_for_checkpoint(CLOSING_WAIT);
        }
        if self.unsaved.is_some() && !self.is_saving && self.shared.inbox.failure().is_none() {
            let _ = self.start_checkpoint();
        }
        self.keeper.finish();
        if let Some(saved) = self.shared.inbox.take(None).saved {
            self.log.purge(saved.applied, false);
        }
        Ok(())
    }

    fn serve(&mut self) {
        loop {
            let mail = self.shared.inbox.take(self.next_deadline());
            mail.saved.into_iter().for_each(|saved| self.finish_checkpoint(saved));
            self.commit(mail.proposals);
            if mail.closed.is_some() {
                return;
            }
            if !self.shared.inbox.has_proposals() {
                self.log.seal();
            }
            self.catch_up();
        }
    }

    fn commit(&mut self, mut proposals: Vec<Proposal>) {
        self.refuse_publishes_if_stuck(&mut proposals);
        if proposals.is_empty() {
            return;
        }
        let (time, mut index) = (clock::now(), self.log.last_index());
        let number = |proposal: &mut Proposal| {
            index = index.next();
            Entry { index, time, ..std::mem::take(&mut proposal.entry) }
        };
        let entries: Vec<_> = proposals.iter_mut().map(number).collect();
        let bytes = entries.iter().map(Entry::stored_bytes).sum();
        let sync = proposals.iter().any(|proposal| proposal.needs_sync);
        if let Err(error) = self.log.append(entries, sync) {
            return proposals.into_iter().for_each(|proposal| (proposal.done)(Err(error.clone())));
        }

        let (commands, completions): (Vec<_>, Vec<_>) =
            proposals.into_iter().map(|proposal| ((time, proposal.command), proposal.done)).unzip();
        let replies = self.applier.apply(commands);
        self.shared.stats.commands.fetch_add(replies.len() as u64, Relaxed);
        self.shared.stats.syncs.fetch_add(sync.into(), Relaxed);
        completions
            .into_iter()
            .zip(replies)
            .for_each(|(done, reply)| done(reply.map_err(Into::into)));

        self.keeper.remove(self.applier.take_removed());
        self.last_commit = Instant::now();
        add_to(&mut self.unsaved, bytes);
        add_to(&mut self.unsynced, bytes);
        self.unsynced.take_if(|_| self.log.is_synced());
    }

    fn refuse_publishes_if_stuck(&self, proposals: &mut Vec<Proposal>) {
        let is_publish = |proposal: &Proposal| proposal.command.body().is_some();
        if !proposals.iter().any(is_publish) {
            return;
        }
        let error = match &self.stuck {
            Some((error, _)) => error.clone(),
            None if self.shared.context.disk.usage().is_full => StoreError::DiskFull,
            None => return,
        };
        proposals
            .extract_if(.., |it| is_publish(it))
            .for_each(|proposal| (proposal.done)(Err(error.clone())));
    }

    fn sync_deadline(&self) -> Option<Instant> {
        self.unsynced.map(|it| {
            if it.bytes >= LAZY_SYNC_BYTES { it.since } else { it.since + LAZY_SYNC_AFTER }
        })
    }

    fn checkpoint_deadline(&self) -> Option<Instant> {
        let idle = self.last_commit + CHECKPOINT_WHEN_IDLE_FOR;
        match self.unsaved {
            _ if self.is_saving => None,
            Some(unsaved) if unsaved.bytes >= CHECKPOINT_BYTES => Some(unsaved.since),
            Some(unsaved) => Some(idle.min(unsaved.since + CHECKPOINT_AFTER)),
            None => None,
        }
    }

    fn next_deadline(&self) -> Option<Instant> {
        match &self.stuck {
            Some((_, retry_at)) => Some(*retry_at),
            None => self.sync_deadline().into_iter().chain(self.checkpoint_deadline()).min(),
        }
    }

    /// Does the work that was put off and is now due.
    fn catch_up(&mut self) {
        let now = Instant::now();
        if self.stuck.as_ref().is_some_and(|(_, retry_at)| now < *retry_at) {
            return;
        }
        let outcome = self.try_catch_up(now);
        if let (Err(error), None) = (&outcome, &self.stuck) {
            tracing::error!(%error, shard = %self.shared.id, "a write failed; refusing publishes until it works");
        }
        self.stuck = outcome.err().map(|error| (error.into(), now + RETRY_INTERVAL));
    }

    fn try_catch_up(&mut self, now: Instant) -> io::Result<()> {
        let is_retry = self.stuck.is_some();
        let is_due = |deadline: Option<Instant>| {
            deadline.is_some_and(|deadline| is_retry || deadline <= now)
        };
        if is_due(self.sync_deadline()) {
            self.sync_log()?;
        }
        if is_retry {
            self.applier.flush_all()?
        } else {
            self.applier.flush_due()?
        }
        if self.is_saving && self.unsaved.is_some_and(|unsaved| unsaved.bytes >= BACKLOG_BYTES) {
            self.sync_log()?;
            self.wait_for_checkpoint(RETRY_INTERVAL);
        }
        if is_due(self.checkpoint_deadline()) {
            self.start_checkpoint()?;
        }
        Ok(())
    }

    fn sync_log(&mut self) -> io::Result<()> {
        let is_needed = !self.log.is_synced();
        self.log.sync()?;
        self.shared.stats.syncs.fetch_add(is_needed.into(), Relaxed);
        self.log.seal();
        self.unsynced = None;
        Ok(())
    }

    fn start_checkpoint(&mut self) -> io::Result<()> {
        self.sync_log()?;
        self.applier.flush_all()?;
        let mut applied = self.shared.applied.write();
        let index = applied.index;
        let checkpoint = Checkpoint::take(&mut applied.state, index, self.saved_dedup_entries);
        drop(applied);
        self.keeper.save(checkpoint, self.applier.take_unsynced());
        (self.unsaved, self.is_saving) = (None, true);
        Ok(())
    }

    fn wait_for_checkpoint(&mut self, at_most: Duration) {
        if let Some(saved) = self.shared.inbox.wait_for_checkpoint(Instant::now() + at_most) {
            self.finish_checkpoint(saved);
        }
    }

    fn finish_checkpoint(&mut self, saved: Saved) {
        self.shared.stats.checkpoints.fetch_add(1, Relaxed);
        (self.is_saving, self.saved_dedup_entries) = (false, Some(saved.dedup_entries));
        // Spare files speed up a busy log, and would only waste space beside an idle one.
        let is_busy = self.unsaved.is_some();
        self.log.purge(saved.applied, is_busy);
    }
}
