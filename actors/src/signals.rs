//! Signals: live messages to whoever listens now. Nothing is stored.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use mq_model::{Name, Pattern};
use parking_lot::Mutex;
use tokio::sync::mpsc;

/// A listener that falls this far behind is dropped.
const BACKLOG_BYTES: usize = 4 << 20;
/// What a waiting signal is taken to weigh besides its bytes.
const SIGNAL_BYTES: usize = 64;

struct Outbox {
    signals: mpsc::UnboundedSender<Bytes>,
    waiting_bytes: Arc<AtomicUsize>,
}

#[derive(Default)]
struct Listeners {
    exact: HashMap<String, Vec<Outbox>>,
    wild: HashMap<Pattern, Vec<Outbox>>,
}

#[derive(Default)]
pub(crate) struct Signals {
    tenants: Mutex<HashMap<Name, Listeners>>,
}

#[derive(Debug)]
pub struct Listener {
    signals: mpsc::UnboundedReceiver<Bytes>,
    waiting_bytes: Arc<AtomicUsize>,
}

impl Listener {
    /// The next signal. `None` means that the listener was too slow, and has had all that it will get.
    pub async fn next(&mut self) -> Option<Bytes> {
        self.signals.recv().await.inspect(|signal| {
            _ = self.waiting_bytes.fetch_sub(signal.len() + SIGNAL_BYTES, Relaxed)
        })
    }
}

impl Signals {
    pub fn listen(&self, tenant: Name, pattern: Pattern) -> Listener {
        let (sender, signals) = mpsc::unbounded_channel();
        let waiting_bytes = Arc::default();
        let mut tenants = self.tenants.lock();
        let listeners = tenants.entry(tenant).or_default();
        let outboxes = match pattern.has_wildcard() {
            true => listeners.wild.entry(pattern).or_default(),
            false => listeners.exact.entry(pattern.as_str().to_owned()).or_default(),
        };
        outboxes.push(Outbox { signals: sender, waiting_bytes: Arc::clone(&waiting_bytes) });
        Listener { signals, waiting_bytes }
    }

    /// Gives the number of listeners that it was handed to.
    pub fn send(&self, tenant: &Name, subject: &str, signal: &Bytes) -> usize {
        let mut tenants = self.tenants.lock();
        let Some(Listeners { exact, wild }) = tenants.get_mut(tenant) else { return 0 };
        let wild = wild
            .iter_mut()
            .filter(|(pattern, _)| pattern.matches(subject))
            .map(|(_, outboxes)| outboxes);
        let hand_over = |outboxes: &mut Vec<Outbox>| {
            outboxes.retain(|outbox| {
                outbox.waiting_bytes.fetch_add(signal.len() + SIGNAL_BYTES, Relaxed) < BACKLOG_BYTES
                    && outbox.signals.send(signal.clone()).is_ok()
            });
            outboxes.len()
        };
        exact.get_mut(subject).into_iter().chain(wild).map(hand_over).sum()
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
