//! Erasing records together with their copies.

use mq_actors::Selected;
use mq_api::{EraseRequest, ErasureKind};
use mq_model::{Action, Erasure, Refusal, limits};
use serde_json::json;

use crate::{Error, OpenStream};

/// A shorter key is not redacted from the reason, since it would match parts of ordinary words.
const LEAST_REDACTED_BYTES: usize = 3;

impl OpenStream {
    /// Starts to erase the `selected` records, or on a dry run only counts them. Copies in other
    /// streams are included where the caller has `purge`.
    pub async fn erase(
        &self,
        selected: Selected,
        request: &EraseRequest,
    ) -> Result<Erasure, Error> {
        let (caller, erasures) = (&self.caller, self.broker().erasures());
        let reason_bytes = request.reason.as_ref().map_or(0, String::len);
        Refusal::check_size("reason", reason_bytes, limits::LABEL_BYTES)?;
        let kind = match selected {
            Selected::Key(_) => ErasureKind::Key,
            Selected::MessageId(_) => ErasureKind::MessageId,
            Selected::Offsets(..) => ErasureKind::Discard,
        };
        let scopes = caller.principal().scopes(Action::Purge);
        let erasure = erasures.plan(&self.stream, selected, scopes).await?;
        if request.dry_run == Some(true) {
            return Ok(erasures.dry_run(erasure).await?);
        }
        // The audit log must not keep the key or the id that is being erased.
        let mut reason = request.reason.clone().or_else(|| caller.reason.clone());
        let secret = request.key.as_deref().or(request.message_id.as_deref());
        if let Some(secret) = secret.filter(|it| it.len() >= LEAST_REDACTED_BYTES) {
            reason = reason.map(|it| it.replace(secret, "(redacted)"));
        }
        let (key, detail) = (erasure.key(), json!({"id": erasure.request.id, "kind": kind}));
        let by =
            caller.author_as((caller.policy.action, &caller.target), reason.as_deref(), &detail);
        let outcome = erasures.start(erasure, by).await;
        // Once an erasure is in the catalog it continues by itself, so it is accepted even if a
        // later step has failed.
        let stored = self.broker().with_catalog(|it| it.erasure(key).map(|it| Erasure::clone(it)));
        stored.map_err(|missing| outcome.map_or_else(Into::into, |()| missing.into()))
    }
}
