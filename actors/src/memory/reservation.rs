//! Bytes that count against the budget for as long as some work holds them.

use std::{
    pin::pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, timeout},
};

use super::{Direction, Limit, SMALL_BYTES, Share};
use crate::BrokerError;

/// Long enough for connections that have stalled to be found and closed.
pub(crate) const PATIENCE: Duration = Duration::from_secs(5);
const LOOK_AGAIN: Duration = Duration::from_millis(200);

/// Its clones share its bytes, which are given back when the last is dropped. The default one is
/// for the broker's own work, and counts nothing.
#[derive(Clone, Debug, Default)]
pub struct Reservation(Option<Arc<Reserved>>);

#[derive(Debug)]
pub(super) struct Reserved {
    pub share: Arc<Share>,
    pub direction: Direction,
    pub bytes: AtomicU64,
    /// What it keeps in memory together with others, and another reservation counts.
    shared_bytes: AtomicU64,
    /// Whether only its client can end it, by sending the rest or by reading.
    pub awaits_client: AtomicBool,
    pub is_suspect: AtomicBool,
    overdraft: OnceLock<OwnedSemaphorePermit>,
}

impl Share {
    /// It starts with no bytes.
    pub fn reserve(self: &Arc<Self>, direction: Direction) -> Reservation {
        Reservation(Some(Arc::new(Reserved {
            share: Arc::clone(self),
            direction,
            bytes: 0.into(),
            shared_bytes: 0.into(),
            awaits_client: false.into(),
            is_suspect: false.into(),
            overdraft: OnceLock::new(),
        })))
    }
}

impl Reserved {
    /// The first limit that `more` bytes would pass.
    fn limit_met(&self, more: u64) -> Option<Limit> {
        let budget = &self.share.budget;
        if self.overdraft.get().is_some() {
            return None;
        }
        // What is held of a request is about twice its size.
        let is_small = self.bytes.load(Relaxed) + more <= 2 * SMALL_BYTES as u64;
        // More than a limit is let in when little else is held, or it never would be.
        let more = more.min(budget.bytes_at(Limit::Principal, false) / 2);
        let mut counters = self.share.counters(self.direction);
        counters
            .find(|(limit, used)| used.load(Relaxed) + more > budget.bytes_at(*limit, is_small))
            .map(|it| it.0)
    }

    fn add(self: &Arc<Self>, bytes: u64) {
        self.bytes.fetch_add(bytes, Relaxed);
        self.share
            .counters(self.direction)
            .for_each(|(_, used)| _ = used.fetch_add(bytes, Relaxed));
        self.watch();
    }

    fn subtract(&self, bytes: u64) {
        self.bytes.fetch_sub(bytes, Relaxed);
        self.share
            .counters(self.direction)
            .for_each(|(_, used)| _ = used.fetch_sub(bytes, Relaxed));
        if bytes > 0 && self.share.budget.waiting.load(Relaxed) > 0 {
            self.share.budget.freed.notify_waiters();
        }
    }

    /// The most that its end would free.
    pub fn held_bytes(&self) -> u64 {
        self.bytes.load(Relaxed) + self.shared_bytes.load(Relaxed)
    }

    pub fn may_be_evicted(&self) -> bool {
        self.awaits_client.load(Relaxed) && self.held_bytes() > SMALL_BYTES as u64
    }

    fn watch(self: &Arc<Self>) {
        if self.may_be_evicted() && !self.is_suspect.swap(true, Relaxed) {
            self.share.budget.suspects.lock().add(self);
        }
    }

    fn take_overdraft(&self) -> bool {
        let permit = || Arc::clone(&self.share.budget.overdraft).try_acquire_owned().ok();
        let is_half_done = self.bytes.load(Relaxed) > 2 * SMALL_BYTES as u64;
        is_half_done && permit().is_some_and(|permit| self.overdraft.set(permit).is_ok())
    }

    async fn wait(self: &Arc<Self>, more: u64) -> Result<(), BrokerError> {
        /// Counts a waiter, whose client is not to blame meanwhile.
        struct Waiting<'a>(&'a Arc<Reserved>, bool);
        impl Drop for Waiting<'_> {
            fn drop(&mut self) {
                self.0.share.budget.waiting.fetch_sub(1, Relaxed);
                self.0.awaits_client.store(self.1, Relaxed);
                self.0.watch();
            }
        }
        let (budget, deadline) = (&self.share.budget, Instant::now() + PATIENCE);
        budget.waiting.fetch_add(1, Relaxed);
        let _waiting = Waiting(self, self.awaits_client.swap(false, Relaxed));
        loop {
            let freed = pin!(budget.freed.notified());
            let Some(limit) = self.limit_met(more).filter(|_| !self.take_overdraft()) else {
                return Ok(());
            };
            if Instant::now() >= deadline {
                budget.refusals.fetch_add(1, Relaxed);
                return Err(BrokerError::NoMemory);
            }
            budget.evict_for(self, limit, more);
            let _ = timeout(LOOK_AGAIN, freed).await;
        }
    }
}

impl Drop for Reserved {
    fn drop(&mut self) {
        self.overdraft.take();
        self.subtract(self.bytes.load(Relaxed));
    }
}

impl Reservation {
    pub fn bytes(&self) -> usize {
        self.0.as_ref().map_or(0, |it| it.bytes.load(Relaxed) as usize)
    }

    /// An empty one of the same connection.
    pub(crate) fn sibling(&self) -> Self {
        self.0.as_ref().map(|it| it.share.reserve(it.direction)).unwrap_or_default()
    }

    /// Moves up to `bytes` of it to a new one.
    pub fn split_off(&self, bytes: usize) -> Self {
        let (part, bytes) = (self.sibling(), bytes.min(self.bytes()));
        self.subtract(bytes);
        part.add(bytes);
        part
    }

    pub(crate) fn shared_bytes(&self) -> usize {
        self.0.as_ref().map_or(0, |it| it.shared_bytes.load(Relaxed) as usize)
    }

    /// For bytes that another reservation counts, but that closing this one's connection may free.
    pub(crate) fn change_shared(&self, bytes: isize) {
        if let Some(reserved) = &self.0 {
            reserved.shared_bytes.fetch_add(bytes as u64, Relaxed);
            reserved.watch();
        }
    }

    pub fn has_room(&self, bytes: usize) -> bool {
        self.0.as_ref().is_none_or(|it| it.limit_met(bytes as u64).is_none())
    }

    /// Whether anybody is waiting for memory.
    pub fn is_contended(&self) -> bool {
        self.0.as_ref().is_some_and(|it| it.share.budget.waiting.load(Relaxed) > 0)
    }

    /// Waits a few seconds at most until `bytes` more would fit, and takes none.
    pub async fn await_room(&self, bytes: usize) -> Result<(), BrokerError> {
        match &self.0 {
            Some(reserved) if !self.has_room(bytes) => Box::pin(reserved.wait(bytes as u64)).await,
            _ => Ok(()),
        }
    }

    pub async fn grow(&self, bytes: usize) -> Result<(), BrokerError> {
        self.await_room(bytes).await.map(|()| self.add(bytes))
    }

    /// For bytes that are in memory already, and so count whether they fit or not.
    pub fn add(&self, bytes: usize) {
        self.0.iter().for_each(|it| it.add(bytes as u64));
    }

    /// It must have that many.
    pub fn subtract(&self, bytes: usize) {
        self.0.iter().for_each(|it| it.subtract(bytes as u64));
    }

    pub fn resize(&self, bytes: usize) {
        match self.bytes() {
            held if held < bytes => self.add(bytes - held),
            held => self.subtract(held - bytes),
        }
    }

    /// While it awaits its client, the connection is closed if it is slow and others need the room.
    pub fn set_awaits_client(&self, awaits: bool) {
        if let Some(reserved) = &self.0 {
            reserved.awaits_client.store(awaits, Relaxed);
            reserved.watch();
        }
    }

    /// Makes it count `output` alone, until that has been sent or its connection has gone.
    pub fn hold(self, output: Vec<u8>) -> Bytes {
        self.resize(output.len());
        self.set_awaits_client(true);
        self.attach(output)
    }

    /// Makes it last as long as `bytes` do.
    pub(crate) fn attach(self, bytes: impl AsRef<[u8]> + Send + 'static) -> Bytes {
        struct Held<T>(T, #[expect(dead_code, reason = "it is kept to be dropped")] Reservation);
        impl<T: AsRef<[u8]>> AsRef<[u8]> for Held<T> {
            fn as_ref(&self) -> &[u8] {
                self.0.as_ref()
            }
        }
        Bytes::from_owner(Held(bytes, self))
    }
}
