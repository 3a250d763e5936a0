//! A shard's commit thread: take all waiting proposals, log them, sync once, apply, answer.

use std::{
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use mq_model::{LogIndex, limits::MIB};

use super::{
    Proposal, Shared,
    flusher::FlushJob,
    flusher::Removal,
    pace::Pace,
    saver::Saved,
    schedule::{Backlog, Schedule, add_to},
    worker::{RETRY_INTERVAL, Worker},
};
use crate::{
    StoreError, clock,
    log::{CommandLog, Entry},
};

/// `local-append` promises a sync within 200 ms, which includes the sync itself.
const LAZY_SYNC_AFTER: Duration = Duration::from_millis(100);
const LAZY_SYNC_BYTES: u64 = 4 * MIB;
const CLOSING_WAIT: Duration = Duration::from_secs(1);

pub struct Committer {
    shared: Arc<Shared>,
    log: CommandLog,
    flusher: Worker<FlushJob>,
    unsynced: Option<Backlog>,
    /// Why syncing `unsynced` failed, and when to try again. No publish is taken until it works.
    sync_failure: Option<(StoreError, Instant)>,
    /// Segments whose files go once the log is synced.
    removed: Vec<Removal>,
    schedule: Schedule,
}

impl Committer {
    pub(super) fn new(
        shared: &Arc<Shared>,
        log: CommandLog,
        flusher: Worker<FlushJob>,
        schedule: Schedule,
    ) -> Self {
        Self {
            shared: Arc::clone(shared),
            log,
            flusher,
            unsynced: None,
            sync_failure: None,
            removed: Vec::new(),
            schedule,
        }
    }

    /// Serves until the inbox is closed. Succeeds if all that was committed is synced.
    pub fn run(mut self) -> Result<(), StoreError> {
        if catch_unwind(AssertUnwindSafe(|| self.serve())).is_err() {
            // The state may be half changed, so it must not reach a checkpoint.
            let cause = format!("shard {} met a bug; restart mq", self.shared.id);
            self.shared.inbox.fail(cause.clone());
            for proposal in self.shared.inbox.take(None).proposals {
                (proposal.done)(Err(StoreError::Unavailable(cause.clone())));
            }
            return Err(StoreError::Unavailable(cause));
        }
        self.sync_log()?;
        // The rest only shortens the next start, as the log has everything.
        if self.schedule.is_saving && self.shared.inbox.failure().is_none() {
            self.wait_for_checkpoint(CLOSING_WAIT);
        }
        if self.schedule.deadline().is_some() {
            self.flusher.send(self.schedule.start(&self.shared));
        }
        drop(self.flusher);
        if let Some(saved) = self.shared.inbox.take(None).saved {
            self.log.purge(saved.applied, false);
        }
        Ok(())
    }

    fn serve(&mut self) {
        self.log.purge(LogIndex(self.shared.saved_index.load(Relaxed)), false);
        let mut pace = Pace::default();
        loop {
            self.log.wipe(&self.shared.stats.wipes);
            let deadline = self.sync_deadline().into_iter().chain(self.checkpoint_deadline()).min();
            let mail = self.shared.inbox.take(deadline);
            mail.saved.into_iter().for_each(|saved| self.finish_checkpoint(saved));
            let bytes = mail.proposals.iter().map(|it| it.entry.stored_bytes()).sum();
            let (started, size) = (Instant::now(), (mail.proposals.len(), bytes));
            self.commit(mail.proposals);
            if mail.closed.is_some() {
                return;
            }
            let waiting = self.shared.inbox.waiting();
            if waiting == 0 {
                self.log.seal();
            }
            self.catch_up();
            if let Some((count, deadline)) = pace.after(started, size, waiting) {
                self.shared.inbox.wait_for_proposals(count, deadline);
            }
        }
    }

    fn commit(&mut self, mut proposals: Vec<Proposal>) {
        self.refuse_publishes_if_stuck(&mut proposals);
        if proposals.is_empty() {
            return;
        }
        let (time, mut index) = (clock::now(), self.log.last_index());
        proposals.extend(self.shared.piggybacks.behind(&proposals, time, &self.shared.applied));
        let number = |proposal: &mut Proposal| {
            index = index.next();
            Entry { index, time, ..std::mem::take(&mut proposal.entry) }
        };
        let entries: Vec<_> = proposals.iter_mut().map(number).collect();
        let bytes = entries.iter().map(Entry::stored_bytes).sum();
        let sync = proposals.iter().any(|proposal| proposal.needs_sync);
        let started = Instant::now();
        *self.shared.stats.writing_since.lock() = Some(started);
        let appended = self.log.append(entries, sync);
        *self.shared.stats.writing_since.lock() = None;
        if let Err(error) = appended {
            return proposals.into_iter().for_each(|proposal| (proposal.done)(Err(error.clone())));
        }

        if sync {
            self.shared.stats.syncs.add(started.elapsed());
        }
        let (commands, completions): (Vec<_>, Vec<_>) =
            proposals.into_iter().map(|proposal| ((time, proposal.command), proposal.done)).unzip();
        let replies = self.shared.apply(commands, None, &mut self.removed);
        self.shared.stats.commands.fetch_add(replies.len() as u64, Relaxed);

        completions
            .into_iter()
            .zip(replies)
            .for_each(|(done, reply)| done(reply.map_err(Into::into)));

        self.schedule.add(bytes);
        add_to(&mut self.unsynced, bytes);
        if self.log.is_synced() {
            self.note_synced();
        }
    }

    fn refuse_publishes_if_stuck(&self, proposals: &mut Vec<Proposal>) {
        let is_publish = |proposal: &Proposal| proposal.command.body().is_some();
        if !proposals.iter().any(is_publish) {
            return;
        }
        let sync_failure = self.sync_failure.as_ref().map(|(error, _)| error.clone());
        let failure = sync_failure.or_else(|| self.shared.write_failure.lock().clone());
        let is_full = || self.shared.context.disk.usage().is_full.then_some(StoreError::DiskFull);
        if let Some(error) = failure.or_else(is_full) {
            proposals
                .extract_if(.., |it| is_publish(it))
                .for_each(|proposal| (proposal.done)(Err(error.clone())));
        }
    }

    fn sync_deadline(&self) -> Option<Instant> {
        self.unsynced.map(|unsynced| match self.sync_failure {
            Some((_, retry_at)) => retry_at,
            None if unsynced.bytes >= LAZY_SYNC_BYTES => unsynced.since,
            None => unsynced.since + LAZY_SYNC_AFTER,
        })
    }

    /// A checkpoint must not be ahead of the synced log, so one that is due waits for the next sync.
    fn checkpoint_deadline(&self) -> Option<Instant> {
        self.schedule.deadline().filter(|_| self.unsynced.is_none())
    }

    /// Does the work that was put off and is now due.
    fn catch_up(&mut self) {
        let is_due = |deadline: Option<Instant>| deadline.is_some_and(|it| it <= Instant::now());
        let is_far_ahead = self.schedule.is_far_ahead();
        let must_wait = is_far_ahead || self.shared.has_too_much_unwritten();
        if (must_wait || is_due(self.sync_deadline()))
            && let Err(error) = self.sync_log()
        {
            self.sync_failure = Some((error.into(), Instant::now() + RETRY_INTERVAL));
        }
        let is_writing = || self.shared.write_failure.lock().is_none();
        if self.shared.has_tails_due() {
            self.flusher.send(FlushJob::Write);
        }
        while self.shared.has_too_much_unwritten() && is_writing() {
            std::thread::sleep(Duration::from_micros(200));
        }
        if is_far_ahead && is_writing() {
            self.wait_for_checkpoint(RETRY_INTERVAL);
        }
        if is_due(self.checkpoint_deadline()) {
            self.flusher.send(self.schedule.start(&self.shared));
        }
    }

    fn sync_log(&mut self) -> io::Result<()> {
        let (is_needed, started) = (!self.log.is_synced(), Instant::now());
        self.log.sync()?;
        if is_needed {
            self.shared.stats.syncs.add(started.elapsed());
        }
        self.log.seal();
        self.note_synced();
        Ok(())
    }

    fn note_synced(&mut self) {
        (self.unsynced, self.sync_failure) = (None, None);
        self.shared.synced_index.store(self.log.last_index().0, Relaxed);
        if !self.removed.is_empty() {
            self.flusher.send(FlushJob::Remove(std::mem::take(&mut self.removed)));
        }
    }

    fn wait_for_checkpoint(&mut self, at_most: Duration) {
        if let Some(saved) = self.shared.inbox.wait_for_checkpoint(Instant::now() + at_most) {
            self.finish_checkpoint(saved);
        }
    }

    fn finish_checkpoint(&mut self, saved: Saved) {
        self.schedule.finish(&self.shared, saved);
        // Spare files speed up a busy log, and would only waste space beside an idle one.
        let is_busy = self.schedule.unsaved.is_some();
        self.log.purge(saved.applied, is_busy);
    }
}
