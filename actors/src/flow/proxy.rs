//! A proxy's actor. It copies requests and replies, and times out the requests that get no reply.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{FlowMessage, copy::CopyLoop};
use crate::{
    core::Core,
    supervision::{Address, Behavior, Permit},
};

/// Looking for timeouts scans all open requests, which is too slow to do for every batch.
const TIMEOUT_CHECKS_EVERY: Duration = Duration::from_millis(200);

pub(crate) struct ProxyActor {
    copy_loop: CopyLoop<Self>,
    timeouts_checked_at: Option<Instant>,
}

impl Behavior for ProxyActor {
    type Message = FlowMessage;

    fn start(_: Arc<Core>, myself: Address<Self>) -> Self {
        Self { copy_loop: CopyLoop::new(myself), timeouts_checked_at: None }
    }

    async fn handle(&mut self, message: FlowMessage, _permit: Permit) {
        match message {
            FlowMessage::Wake(broker, id) => {
                let Some(def) = self.copy_loop.wake(&broker, id).await else { return };
                let checks_timeouts =
                    self.timeouts_checked_at.is_none_or(|at| at.elapsed() >= TIMEOUT_CHECKS_EVERY);
                if checks_timeouts {
                    self.timeouts_checked_at = Some(Instant::now());
                }
                self.copy_loop.copy(broker, &def, checks_timeouts).await;
            }
            FlowMessage::Report(answer) => drop(answer.send(Ok(self.copy_loop.report()))),
        }
    }
}
