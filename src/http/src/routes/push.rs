//! The settings of a subscription that pushes, and the body that it posts.

use mq_actors::{Delivery, Subscription, new_secret, secret_key};
use mq_api::{PushInfo, PushSettings, build};
use mq_gateway::Caller;
use mq_model::{Action, PrincipalId, PushChange, PushPatch, Refusal, Secret};

use super::read::RECORD_OVERHEAD_BYTES;
use crate::json::JsonWriter;

pub fn to_change(
    PushSettings { url, secret, concurrency, timeout_ms, .. }: PushSettings,
) -> Result<PushChange, Refusal> {
    if url.is_none() && secret.is_none() && concurrency.is_none() && timeout_ms.is_none() {
        return Ok(PushChange::Stop);
    }
    let secret = secret.map(Secret);
    secret.as_ref().map(secret_key).transpose()?;
    let (drawn_secret, maker) = (new_secret()?, PrincipalId::BUILT_IN);
    Ok(PushChange::Set(
        PushPatch { url, timeout_ms, concurrency, secret, drawn_secret, maker }.into(),
    ))
}

pub async fn describe(caller: &Caller, subscription: &Subscription) -> Option<PushInfo> {
    let (push, stream) = (subscription.def.push.as_deref()?, &subscription.stream.name.name);
    // A path may be a secret.
    let url = match caller.principal().may(&[Action::Manage], stream.as_str()) {
        true => push.webhook.url.clone(),
        false => reqwest::Url::parse(&push.webhook.url)
            .map(|it| it.origin().ascii_serialization())
            .unwrap_or_default(),
    };
    let obstacle = caller.gateway.broker.subscriptions().push_obstacle(subscription).await;
    Some(build!(PushInfo {
        url,
        concurrency: push.concurrency,
        timeout_ms: push.webhook.timeout_ms,
        obstacle
    }))
}

/// The record as a read gives it, with its stream, its subscription and the attempt.
pub fn push_body(
    Subscription { stream, def }: &Subscription,
    Delivery { id, attempt, record, .. }: &Delivery,
) -> Vec<u8> {
    let mut json =
        JsonWriter::with_capacity(record.stored_bytes() as usize + 2 * RECORD_OVERHEAD_BYTES);
    match id.slot.is_redriven() {
        true => drop(json.dead_record(stream.id_seed, id.partition, record)),
        false => _ = json.record(stream.id_seed, id.partition, record),
    }
    json.also("stream", &stream.name.name).also("subscription", &def.name).also("attempt", attempt);
    json.bytes
}
