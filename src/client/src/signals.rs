//! Sending signals, and listening for them.

use futures_util::{StreamExt, stream};
use mq_api::{NewSignal, Signal, SignalReceipt};
use reqwest::Method;

use crate::{
    Client, Error,
    events::{Events, event_stream, is_message},
};

event_stream! {
    /// Signals as they are sent. It ends after an error, rather than hide that some may be missed.
    Signals of Signal
}

impl Client {
    /// Hands a signal to whoever listens for `subject` now. It is not stored.
    pub async fn signal(&self, subject: &str, signal: &NewSignal) -> Result<SignalReceipt, Error> {
        self.transport.call(Method::POST, &["v1", "signals", subject]).json(signal).answer().await
    }

    /// In `pattern`, `*` matches one dotted part and `>` the rest. It is listening once this returns.
    pub async fn listen(&self, pattern: &str) -> Result<Signals, Error> {
        let events =
            Events::open(self, self.transport.call(Method::GET, &["v1", "signals", pattern]), None)
                .await?;
        let signals = stream::try_unfold(events, |mut events| async {
            loop {
                let event = events.next().await?;
                if is_message(&event) {
                    return Ok(Some((events.data(&event)?, events)));
                }
            }
        });
        Ok(Signals(signals.fuse().boxed()))
    }
}
