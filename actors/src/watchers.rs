//! Wakes the long polls and tails of a stream. A stream that nobody waits on has no entry.

use std::collections::HashMap;

use mq_model::StreamId;
use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};
use tokio_util::sync::CancellationToken;

#[derive(Debug, Default)]
pub(crate) struct Watchers {
    streams: Mutex<HashMap<StreamId, watch::Sender<()>>>,
    stopping: CancellationToken,
}

/// Notices every change to a stream after the moment it was made. So make it before looking.
#[derive(Debug)]
pub struct Watch {
    changes: watch::Receiver<()>,
    stopping: CancellationToken,
}

impl Watchers {
    pub fn watch(&self, stream: StreamId) -> Watch {
        let changes = self.streams.lock().entry(stream).or_default().subscribe();
        Watch { changes, stopping: self.stopping.clone() }
    }

    pub fn wake(&self, stream: StreamId) {
        let sender = self.streams.lock().get(&stream).cloned();
        sender.inspect(|sender| sender.send_replace(()));
    }

    pub fn wake_all(&self) {
        self.streams.lock().values().for_each(|sender| sender.send_replace(()));
    }

    pub fn forget_unwatched(&self) {
        self.streams.lock().retain(|_, sender| !sender.is_closed());
    }

    pub async fn stopping(&self) {
        self.stopping.cancelled().await;
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.is_cancelled()
    }

    /// Ends every wait, now and from now on.
    pub fn stop(&self) {
        self.stopping.cancel();
    }
}

impl Watch {
    /// Waits until the stream may have changed, or `deadline`, or the broker stops.
    pub async fn changed(&mut self, deadline: Instant) {
        tokio::select! {
            _ = self.changes.changed() => {}
            () = self.stopping.cancelled() => {}
            () = tokio::time::sleep_until(deadline) => {}
        }
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.is_cancelled()
    }

    /// Whether a wait that ends at `deadline` should go on.
    pub(crate) fn may_wait_until(&self, deadline: Instant) -> bool {
        !self.is_stopping() && Instant::now() < deadline
    }
}
