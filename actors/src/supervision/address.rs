//! How an actor sends messages to itself.

use std::sync::{Weak, atomic::Ordering::Relaxed};

use futures_util::{FutureExt, future::select_all};
use tokio::{task::JoinHandle, time::Instant};

use super::{Behavior, Mailbox};
use crate::Watch;

pub(crate) struct Address<B: Behavior>(pub(super) Weak<Mailbox<B>>);

/// It is cancelled when it is dropped.
pub(crate) struct Alarm(JoinHandle<()>);

impl<B: Behavior> Address<B> {
    pub fn tell(&self, message: B::Message) {
        self.0.upgrade().inspect(|mailbox| mailbox.tell(message));
    }

    /// See [`Mailbox::is_resting`]. A restart ends it, since that loses the alarm.
    pub fn set_resting(&self, is_resting: bool) {
        self.0.upgrade().inspect(|mailbox| mailbox.is_resting.store(is_resting, Relaxed));
    }

    /// Sends `message` when one of `watches` sees a change, or at `deadline`.
    pub fn alarm(&self, mut watches: Vec<Watch>, deadline: Instant, message: B::Message) -> Alarm {
        let address = self.clone();
        Alarm(tokio::spawn(async move {
            if watches.is_empty() {
                tokio::time::sleep_until(deadline).await;
            } else if deadline > Instant::now() {
                select_all(watches.iter_mut().map(|watch| watch.changed(deadline).boxed())).await;
            }
            address.tell(message);
        }))
    }
}

impl<B: Behavior> Clone for Address<B> {
    fn clone(&self) -> Self {
        Self(Weak::clone(&self.0))
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        self.0.abort();
    }
}
