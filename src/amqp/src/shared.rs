//! What a connection's channels share.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use amq_protocol::{protocol::AMQPClass, types::ShortString};
use bytes::Bytes;
use mq_actors::memory::Direction;
use mq_gateway::amqp::AmqpClient;
use tokio::{
    sync::{Mutex, mpsc},
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use crate::{
    failure::Failure,
    handshake::Terms,
    output::{Frames, method},
};

/// A shorter wait is not worth a notice.
pub const BLOCKED_AFTER: Duration = Duration::from_millis(100);

pub struct Shared {
    pub client: Arc<AmqpClient>,
    pub terms: Terms,
    pub output: mpsc::Sender<Bytes>,
    /// Cancelled once nobody waits for answers any more.
    pub gone: CancellationToken,
    pub failures: mpsc::Sender<Failure>,
    /// How many have messages that can't be stored yet.
    pub blocked: Mutex<usize>,
}

impl Shared {
    /// Closes the whole connection.
    pub fn fail(&self, failure: Failure) {
        let _ = self.failures.try_send(failure);
    }

    /// Each call with a reason must be followed by one without.
    pub async fn set_blocked(&self, reason: Option<&str>) {
        let (mut blocked, counters) =
            (self.blocked.lock().await, &self.client.session.gateway.counters);
        *blocked = if reason.is_some() { *blocked + 1 } else { *blocked - 1 };
        let notice = match (reason, *blocked) {
            (Some(reason), 1) => {
                counters.amqp_blocked_connections.fetch_add(1, Relaxed);
                method!(Connection, connection, Blocked { reason: ShortString::truncated(reason) })
            }
            (None, 0) => {
                counters.amqp_blocked_connections.fetch_sub(1, Relaxed);
                method!(Connection, connection, Unblocked {})
            }
            _ => return,
        };
        if self.terms.takes_blocked_notices {
            self.send(&notice).await;
        }
    }

    pub async fn await_memory(self: &Arc<Self>, bytes: usize) {
        let next = self.client.session.connection.reserve(Direction::In);
        if timeout(BLOCKED_AFTER, next.await_room(bytes)).await.is_err() {
            let shared = Arc::clone(self);
            // It has a task of its own, so that the notice is taken back however the connection ends.
            let blocked = tokio::spawn(async move {
                shared.set_blocked(Some("low on memory")).await;
                while next.await_room(bytes).await.is_err() && !shared.gone.is_cancelled() {}
                shared.set_blocked(None).await;
            });
            let _ = blocked.await;
        }
    }

    pub async fn send(&self, method: &AMQPClass) {
        let _ = self.output.send(Frames::of_connection(method)).await;
    }
}
