//! Signals, across all nodes.

use bytes::Bytes;
use mq_model::{Name, Pattern};

use super::{Broker, rpc::Rpc};
use crate::Listener;

/// Sends signals, which are never stored, and listens for them.
#[derive(Clone, Copy)]
pub struct Signals<'a> {
    pub(crate) broker: &'a Broker,
}

impl Signals<'_> {
    /// Hands `signal` to those who listen for `subject` now, and gives their number.
    pub async fn send(self, tenant: &Name, subject: &str, signal: &Bytes) -> usize {
        let elsewhere = self
            .broker
            .broadcast::<usize>(|| Rpc::Signal(tenant.clone(), subject.to_owned(), signal.clone()))
            .await;
        self.broker.0.signals.send(tenant, subject, signal).await + elsewhere.iter().sum::<usize>()
    }

    pub fn listen(
        self,
        tenant: Name,
        pattern: Pattern,
        backlog: crate::memory::Reservation,
    ) -> Listener {
        self.broker.0.signals.listen(tenant, pattern, backlog)
    }
}
