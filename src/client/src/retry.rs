//! Waiting between tries.

use std::time::Duration;

use tokio::time::Instant;

use crate::Error;

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Doubling pauses with jitter, for a limited time from the first failure.
#[derive(Debug)]
pub(crate) struct Backoff {
    patience: Duration,
    failing_since: Option<Instant>,
    pause: Duration,
}

impl Backoff {
    pub fn new(patience: Duration) -> Self {
        Self { patience, failing_since: None, pause: FIRST_PAUSE }
    }

    /// Pauses and gives `true` if `error` is worth another try.
    pub async fn allows_retry(&mut self, error: &Error) -> bool {
        if !error.is_transient()
            || self.failing_since.get_or_insert_with(Instant::now).elapsed() >= self.patience
        {
            return false;
        }
        tokio::time::sleep(self.pause.mul_f64(0.5 + fastrand::f64())).await;
        self.pause = LONGEST_PAUSE.min(self.pause * 2);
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
