//! What a session has to notice besides its messages.

use std::time::Duration;

use futures_util::{
    StreamExt,
    stream::{self, BoxStream, SelectAll},
};
use mq_gateway::Caller;

use super::End;

/// A ping this often keeps proxies from closing the connection, and finds a client that is gone.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// It polls only what has woken it, so asking it before each message costs next to nothing.
pub(super) struct Watchdog<'a>(SelectAll<BoxStream<'a, Result<(), End>>>);

impl<'a> Watchdog<'a> {
    pub fn new(caller: &'a Caller) -> Self {
        let dismissal = stream::once(async {
            Err(tokio::select! {
                () = caller.connection.stopping.cancelled() => End::Stopping,
                error = caller.revoked() => End::Failed(caller.refused(error)),
            })
        });
        let pings = stream::repeat(KEEP_ALIVE).then(tokio::time::sleep).map(Ok);
        Self(stream::select_all([dismissal.boxed(), pings.boxed()]))
    }

    /// Fails once the broker will no longer serve the caller. It loses nothing if it is cancelled.
    pub async fn ping_is_due(&mut self) -> Result<(), End> {
        self.0.next().await.unwrap_or(Err(End::Gone))
    }
}
