//! Actors of one kind, started when first needed and stopped when idle.

use std::{collections::HashMap, hash::Hash, sync::Arc, time::Duration};

use parking_lot::RwLock;

use super::{Behavior, Component, Mailbox, Supervisor};
use crate::core::Core;

const IDLE_AFTER: Duration = Duration::from_secs(60);

pub(crate) struct Registry<K, B: Behavior> {
    core: Arc<Core>,
    supervisor: Supervisor,
    mailboxes: RwLock<HashMap<K, Arc<Mailbox<B>>>>,
}

impl<K: Eq + Hash, B: Behavior> Registry<K, B> {
    pub fn new(core: &Arc<Core>, supervisor: Supervisor) -> Self {
        Self { core: Arc::clone(core), supervisor, mailboxes: RwLock::default() }
    }

    pub fn get(&self, key: K, target: impl FnOnce() -> String) -> Arc<Mailbox<B>> {
        if let Some(mailbox) = self.mailboxes.read().get(&key) {
            return Arc::clone(mailbox);
        }
        let start = || Mailbox::start(&target(), &self.core, &self.supervisor);
        Arc::clone(self.mailboxes.write().entry(key).or_insert_with(start))
    }

    pub fn describe_one(&self, key: &K) -> Option<Component> {
        self.mailboxes.read().get(key).map(|mailbox| mailbox.describe())
    }

    pub fn describe(&self) -> Vec<Component> {
        self.mailboxes.read().values().map(|mailbox| mailbox.describe()).collect()
    }

    /// Stops the actors that are idle, and those whose subject `is_gone`.
    pub fn sweep(&self, is_gone: impl Fn(&K) -> bool) {
        self.mailboxes.write().retain(|key, mailbox| {
            Arc::strong_count(mailbox) > 1
                || !(mailbox.is_empty() && is_gone(key) || mailbox.has_been_idle_for(IDLE_AFTER))
        });
    }
}
