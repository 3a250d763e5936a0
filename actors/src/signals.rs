//! Signals: live messages to whoever listens now. Nothing is stored.

use std::collections::HashMap;

use bytes::Bytes;
use mq_model::{Name, Pattern};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::memory::Reservation;

/// A listener that falls this far behind is dropped.
const BACKLOG_BYTES: usize = 4 << 20;
/// What a waiting signal is taken to weigh besides its bytes.
const SIGNAL_BYTES: usize = 64;

struct Outbox {
    signals: mpsc::UnboundedSender<Bytes>,
    backlog: Reservation,
}

/// A signal that counts in a listener's backlog until it has been sent.
struct Waiting(Bytes, Reservation);

impl AsRef<[u8]> for Waiting {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        self.1.change_shared(-(self.0.len() + SIGNAL_BYTES).cast_signed());
    }
}

impl Outbox {
    fn offer(&self, signal: &Bytes) -> bool {
        if self.backlog.shared_bytes() >= BACKLOG_BYTES {
            return false;
        }
        self.backlog.change_shared((signal.len() + SIGNAL_BYTES).cast_signed());
        self.signals.send(Bytes::from_owner(Waiting(signal.clone(), self.backlog.clone()))).is_ok()
    }
}

#[derive(Default)]
struct Listeners {
    exact: HashMap<String, Vec<Outbox>>,
    wild: HashMap<Pattern, Vec<Outbox>>,
}

#[derive(Default)]
pub(crate) struct SignalHub {
    tenants: Mutex<HashMap<Name, Listeners>>,
}

#[derive(Debug)]
pub struct Listener {
    signals: mpsc::UnboundedReceiver<Bytes>,
}

impl Listener {
    /// The next signal. `None` means that the listener was too slow, and has had all that it will get.
    pub async fn next(&mut self) -> Option<Bytes> {
        self.signals.recv().await
    }
}

impl SignalHub {
    pub fn listen(&self, tenant: Name, pattern: Pattern, backlog: Reservation) -> Listener {
        let (sender, signals) = mpsc::unbounded_channel();
        backlog.set_awaits_client(true);
        let mut tenants = self.tenants.lock();
        let listeners = tenants.entry(tenant).or_default();
        let outboxes = match pattern.has_wildcard() {
            true => listeners.wild.entry(pattern).or_default(),
            false => listeners.exact.entry(pattern.as_str().to_owned()).or_default(),
        };
        outboxes.push(Outbox { signals: sender, backlog });
        Listener { signals }
    }

    /// Gives the number of listeners that it was handed to. It is slowed while they are short of memory.
    pub async fn send(&self, tenant: &Name, subject: &str, signal: &Bytes) -> usize {
        let (listeners, memory) = self.hand_over(tenant, subject, signal);
        let _ = memory.await_room(signal.len()).await;
        listeners
    }

    /// The listeners share one copy, which counts as that of the one that is furthest behind.
    /// Gives an empty reservation of that one too.
    fn hand_over(&self, tenant: &Name, subject: &str, signal: &Bytes) -> (usize, Reservation) {
        let mut tenants = self.tenants.lock();
        let Some(Listeners { exact, wild }) = tenants.get_mut(tenant) else {
            return Default::default();
        };
        let wild =
            wild.iter_mut().filter(|(pattern, _)| pattern.matches(subject)).map(|(_, it)| it);
        let lists = Vec::from_iter(exact.get_mut(subject).into_iter().chain(wild));
        let backlogs = lists.iter().flat_map(|it| it.iter()).map(|it| &it.backlog);
        let memory = backlogs
            .max_by_key(|it| it.shared_bytes())
            .map(Reservation::sibling)
            .unwrap_or_default();
        memory.add(signal.len() + SIGNAL_BYTES);
        let (empty, signal) = (memory.sibling(), memory.attach(signal.clone()));
        let offer = |outboxes: &mut Vec<Outbox>| {
            outboxes.retain(|outbox| outbox.offer(&signal));
            outboxes.len()
        };
        (lists.into_iter().map(offer).sum(), empty)
    }

    pub fn forget_departed(&self) {
        let has_listeners = |outboxes: &mut Vec<Outbox>| {
            outboxes.retain(|outbox| !outbox.signals.is_closed());
            !outboxes.is_empty()
        };
        for listeners in self.tenants.lock().values_mut() {
            listeners.exact.retain(|_, outboxes| has_listeners(outboxes));
            listeners.wild.retain(|_, outboxes| has_listeners(outboxes));
        }
    }
}
