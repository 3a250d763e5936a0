//! A subscription that posts its records to an endpoint.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{PrincipalId, Refusal, Webhook};

/// Text that is never shown, logged or audited.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("(secret)")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Push {
    pub webhook: Webhook,
    /// As Standard Webhooks writes it: `whsec_` and base64.
    pub secret: Secret,
    pub concurrency: u32,
    /// Who set it. Records are posted only while that principal could set it again.
    pub maker: PrincipalId,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PushChange {
    Stop,
    Set(Box<PushPatch>),
}

/// What is left out stays as it is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PushPatch {
    pub url: Option<String>,
    pub timeout_ms: Option<u64>,
    pub concurrency: Option<u32>,
    pub secret: Option<Secret>,
    /// For a subscription that has none yet, and is given none.
    pub drawn_secret: Secret,
    pub maker: PrincipalId,
}

impl PushChange {
    pub fn applied_to(self, old: Option<&Push>) -> Result<Option<Push>, Refusal> {
        let Self::Set(patch) = self else { return Ok(None) };
        let url = patch.url.or(old.map(|it| it.webhook.url.clone()));
        let url = url.ok_or_else(|| Refusal::Invalid("push needs a url; give one".into()))?;
        let timeout_ms = patch.timeout_ms.or(old.map(|it| it.webhook.timeout_ms)).unwrap_or(15_000);
        let concurrency = patch.concurrency.or(old.map(|it| it.concurrency)).unwrap_or(10);
        Refusal::check_label("push.url", url.as_bytes())?;
        Refusal::check_range("push.timeout_ms", timeout_ms, 1..=30 * 60_000)?;
        Refusal::check_range("push.concurrency", concurrency.into(), 1..=1000)?;
        let secret = patch.secret.or(old.map(|it| it.secret.clone())).unwrap_or(patch.drawn_secret);
        Ok(Some(Push {
            webhook: Webhook { url, timeout_ms },
            secret,
            concurrency,
            maker: patch.maker,
        }))
    }
}
