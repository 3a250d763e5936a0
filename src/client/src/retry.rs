//! Waiting between tries.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tokio::time::Instant;

use crate::Error;

/// Jitter can double a pause, so the first is at most 30 ms and the longest 1.5 s.
const PAUSES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(15))
    .with_max_delay(Duration::from_millis(750))
    .with_jitter()
    .without_max_times();

/// Allows retries for `patience` after the first failure. backon's own time limit adds up only the
/// pauses, and not the time that the tries take.
#[derive(Debug)]
pub(crate) struct Backoff {
    patience: Duration,
    failing_since: Option<Instant>,
    pauses: ExponentialBackoff,
}

impl Backoff {
    pub fn new(patience: Duration) -> Self {
        Self { patience, failing_since: None, pauses: PAUSES.build() }
    }

    /// Pauses and gives `true` if `error` is worth another try.
    pub async fn allows_retry(&mut self, error: &Error) -> bool {
        if !error.is_transient()
            || self.failing_since.get_or_insert_with(Instant::now).elapsed() >= self.patience
        {
            return false;
        }
        tokio::time::sleep(self.pauses.next().unwrap_or_default()).await;
        true
    }
}

/// Repeats a call that is safe to repeat.
pub(crate) async fn retrying<T, F: Future<Output = Result<T, Error>>>(
    patience: Duration,
    mut call: impl FnMut() -> F,
) -> Result<T, Error> {
    let mut backoff = Backoff::new(patience);
    loop {
        match call().await {
            Err(error) if backoff.allows_retry(&error).await => {}
            outcome => return outcome,
        }
    }
}
