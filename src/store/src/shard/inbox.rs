//! Where work waits for a shard's commit thread. Whatever gathers here shares the next sync.

use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use super::{Proposal, saver::Saved};
use crate::StoreError;

#[derive(Default)]
pub struct Mail {
    pub proposals: Vec<Proposal>,
    pub saved: Option<Saved>,
    /// Once set, new proposals get this error.
    pub closed: Option<StoreError>,
    /// How many callers are in the middle of proposing several commands.
    gatherers: usize,
    /// Fewer proposals than this don't wake the commit thread.
    wanted: usize,
}

#[derive(Default)]
pub struct Inbox {
    mail: Mutex<Mail>,
    arrived: Condvar,
}

/// While this exists, proposals don't wake the commit thread, and so share a sync. Hold it briefly.
pub struct Gathering<'a>(&'a Inbox);

impl Drop for Gathering<'_> {
    fn drop(&mut self) {
        let mut mail = self.0.mail.lock();
        mail.gatherers -= 1;
        let is_due = mail.proposals.len() >= mail.wanted.max(1);
        drop(mail);
        if is_due {
            self.0.arrived.notify_one();
        }
    }
}

impl Inbox {
    pub fn gather(&self) -> Gathering<'_> {
        self.mail.lock().gatherers += 1;
        Gathering(self)
    }

    pub fn propose(&self, proposal: Proposal) {
        let mut mail = self.mail.lock();
        if let Some(error) = mail.closed.clone() {
            drop(mail);
            return (proposal.done)(Err(error));
        }
        mail.proposals.push(proposal);
        let is_due = mail.gatherers == 0 && mail.proposals.len() >= mail.wanted;
        drop(mail);
        if is_due {
            self.arrived.notify_one();
        }
    }

    pub fn checkpoint_saved(&self, saved: Saved) {
        self.mail.lock().saved = Some(saved);
        self.arrived.notify_one();
    }

    pub fn close(&self) {
        self.mail.lock().closed.get_or_insert(StoreError::Closed);
        self.arrived.notify_one();
    }

    pub fn fail(&self, cause: String) {
        self.mail.lock().closed = Some(StoreError::Unavailable(cause));
        self.arrived.notify_one();
    }

    pub fn failure(&self) -> Option<String> {
        match &self.mail.lock().closed {
            Some(StoreError::Unavailable(cause)) => Some(cause.clone()),
            _ => None,
        }
    }

    /// What a proposal would be told, if no more are taken.
    pub fn refusal(&self) -> Option<StoreError> {
        self.mail.lock().closed.clone()
    }

    pub fn waiting(&self) -> usize {
        self.mail.lock().proposals.len()
    }

    /// Waits until `deadline` at most for `count` proposals to be there, and leaves them.
    pub fn wait_for_proposals(&self, count: usize, deadline: Instant) {
        let mut mail = self.mail.lock();
        mail.wanted = count;
        self.arrived.wait_while_until(&mut mail, |mail| mail.proposals.len() < count, deadline);
        mail.wanted = 0;
    }

    /// Takes all that has arrived, waiting for something until `deadline` if there is one.
    pub fn take(&self, deadline: Option<Instant>) -> Mail {
        let mut mail = self.mail.lock();
        let is_empty = |mail: &mut Mail| {
            mail.proposals.is_empty() && mail.saved.is_none() && mail.closed.is_none()
        };
        match deadline {
            Some(deadline) => drop(self.arrived.wait_while_until(&mut mail, is_empty, deadline)),
            None => self.arrived.wait_while(&mut mail, is_empty),
        }
        Mail {
            proposals: std::mem::take(&mut mail.proposals),
            saved: mail.saved.take(),
            closed: mail.closed.clone(),
            gatherers: 0,
            wanted: 0,
        }
    }

    /// Waits until `deadline` at most for a checkpoint to be saved, leaving proposals where they are.
    pub fn wait_for_checkpoint(&self, deadline: Instant) -> Option<Saved> {
        let mut mail = self.mail.lock();
        self.arrived.wait_while_until(&mut mail, |mail| mail.saved.is_none(), deadline);
        mail.saved.take()
    }
}
