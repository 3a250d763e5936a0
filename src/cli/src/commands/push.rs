//! The flags of a subscription that pushes.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use mq_client::{PushInfo, PushSettings, build};

use crate::{output, values};

#[derive(Debug, Args)]
pub struct PushArgs {
    /// Post each record to this address, whose host is in the broker's --webhook-allow
    #[arg(long, value_name = "URL")]
    push: Option<String>,
    /// The posts under way at a time [default: 10]
    #[arg(long, value_name = "N")]
    push_concurrency: Option<u32>,
    /// How long a post may take [default: 15s]
    #[arg(long, value_name = "DURATION", value_parser = values::milliseconds)]
    push_timeout: Option<u64>,
    /// A file that holds the secret to sign with [default: a new one, shown once]
    #[arg(long, value_name = "FILE")]
    push_secret_file: Option<PathBuf>,
    /// Stop posting
    #[arg(long, conflicts_with_all = ["push", "push_concurrency", "push_timeout", "push_secret_file"])]
    no_push: bool,
}

impl PushArgs {
    pub fn into_settings(self) -> Result<Option<PushSettings>> {
        let secret = self
            .push_secret_file
            .as_deref()
            .map(values::text_in)
            .transpose()?
            .map(|it| it.trim().to_owned());
        let (url, concurrency, timeout_ms) = (self.push, self.push_concurrency, self.push_timeout);
        let is_given =
            url.is_some() || secret.is_some() || concurrency.is_some() || timeout_ms.is_some();
        Ok((is_given || self.no_push)
            .then(|| build!(PushSettings { url, secret, concurrency, timeout_ms })))
    }
}

pub fn fields(it: &PushInfo) -> impl Iterator<Item = (&'static str, String)> {
    let how = format!(
        "{}, {} at a time, for up to {}",
        it.url,
        it.concurrency,
        output::duration(it.timeout_ms)
    );
    let secret = it.secret.as_ref().map(|it| format!("{it} (it is not shown again)"));
    let all =
        [("pushes to", Some(how)), ("push is held", it.obstacle.clone()), ("push secret", secret)];
    all.into_iter().filter_map(|(name, value)| Some((name, value?)))
}
