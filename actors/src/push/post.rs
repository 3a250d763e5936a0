//! One post, signed as Standard Webhooks specifies.

use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use mq_model::{Hop, Push, Refusal, Secret, TRACEPARENT, TRACESTATE, limits};
use mq_store::clock;
use reqwest::{
    Response, StatusCode,
    header::{HeaderValue, RETRY_AFTER},
};
use ring::hmac;

use crate::{Delivery, Subscription, core::Core, webhook::describe_failure};

const SECRET_PREFIX: &str = "whsec_";
/// So much of an answer goes into the trace.
const QUOTED_BYTES: usize = 500;
/// A longer answer is not read to its end, which costs its connection.
const READ_BYTES: usize = 64 * limits::KIB as usize;

/// Writes a delivery as JSON. The HTTP API knows how.
pub type PushBody = fn(&Subscription, &Delivery) -> Vec<u8>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    /// Nothing was sent.
    Unreachable,
    /// The endpoint, or a gateway before it, says that it can't serve now.
    Unavailable,
    /// The endpoint works, and refuses this record.
    Record,
    /// It may be either.
    Unclear,
}

pub(super) struct Failure {
    pub fault: Fault,
    pub reason: String,
    pub retry_after: Option<Duration>,
}

pub fn new_secret() -> Result<Secret, Refusal> {
    let mut key = [0; 32];
    getrandom::fill(&mut key)
        .map_err(|it| Refusal::Invalid(format!("no secret could be drawn: {it}")))?;
    Ok(Secret(format!("{SECRET_PREFIX}{}", BASE64_STANDARD.encode(key))))
}

pub fn secret_key(secret: &Secret) -> Result<Vec<u8>, Refusal> {
    let key = secret.0.strip_prefix(SECRET_PREFIX).and_then(|it| BASE64_STANDARD.decode(it).ok());
    key.filter(|it| (24..=64).contains(&it.len())).ok_or_else(|| {
        Refusal::Invalid(
            "a secret is whsec_ and 24 to 64 bytes in base64; leave it out to be given one".into(),
        )
    })
}

fn sign(key: &[u8], (id, seconds): (&str, i64), body: &[u8]) -> String {
    let mut context = hmac::Context::with_key(&hmac::Key::new(hmac::HMAC_SHA256, key));
    context.update(format!("{id}.{seconds}.").as_bytes());
    context.update(body);
    format!("v1,{}", BASE64_STANDARD.encode(context.sign()))
}

/// It is the same in each attempt. A publisher's own id may be any text, and need not be unique.
fn webhook_id(
    Subscription { stream, def }: &Subscription,
    Delivery { id, record, .. }: &Delivery,
) -> String {
    let origin = id.slot.is_redriven().then(|| Hop::all_of(&record.content()).pop()).flatten();
    let place =
        stream.id_seed.message_id(id.partition, origin.map_or(record.offset, |it| it.offset));
    format!("msg_{}_{}", place.simple(), def.number)
}

pub(super) async fn post(
    core: &Core,
    (subscription, push): (&Subscription, &Push),
    delivery: Delivery,
) -> Result<(), Failure> {
    let failed = |fault, reason| Failure { fault, reason, retry_after: None };
    let mut request =
        core.webhooks.request(&push.webhook).map_err(|it| failed(Fault::Unreachable, it))?;
    let key = secret_key(&push.secret).map_err(|it| failed(Fault::Unreachable, it.to_string()))?;
    let body = core.push_body.map(|write| write(subscription, &delivery)).unwrap_or_default();
    let (id, seconds) = (webhook_id(subscription, &delivery), clock::now().0 / 1000);
    for name in [TRACEPARENT, TRACESTATE] {
        if let Some(Ok(value)) =
            delivery.record.content().headers.get(name).map(HeaderValue::from_bytes)
        {
            request = request.header(name, value);
        }
    }
    drop(delivery);
    let request = request.header("webhook-signature", sign(&key, (&id, seconds), &body));
    let sent = request
        .header("webhook-id", id)
        .header("webhook-timestamp", seconds)
        .body(body)
        .send()
        .await;
    let response = sent.map_err(|error| {
        let fault = if error.is_connect() { Fault::Unreachable } else { Fault::Unclear };
        failed(fault, describe_failure(&push.webhook, error))
    })?;
    let (status, retry_after) = (response.status(), retry_after(&response));
    let answer = read_start(response).await;
    if status.is_success() {
        return Ok(());
    }
    let quoted = String::from_utf8_lossy(&answer[..answer.len().min(QUOTED_BYTES)]);
    let reason = match quoted.trim() {
        _ if status.is_redirection() => {
            format!("the webhook answered {status}, and no redirect is followed")
        }
        "" => format!("the webhook answered {status}"),
        text => format!("the webhook answered {status}: {text}"),
    };
    Err(Failure { fault: fault_of(status), reason, retry_after })
}

fn fault_of(status: StatusCode) -> Fault {
    match status.as_u16() {
        400 | 409 | 413 | 422 => Fault::Record,
        429 | 502..=504 => Fault::Unavailable,
        _ => Fault::Unclear,
    }
}

/// It is a number of seconds, or a date.
fn retry_after(response: &Response) -> Option<Duration> {
    let text = response.headers().get(RETRY_AFTER)?.to_str().ok()?;
    let until = || {
        Some(
            httpdate::parse_http_date(text)
                .ok()?
                .duration_since(SystemTime::now())
                .unwrap_or_default(),
        )
    };
    let wait = text.parse().ok().map(Duration::from_secs).or_else(until)?;
    Some(wait.min(Duration::from_millis(limits::DAY_MS)))
}

async fn read_start(mut response: Response) -> Vec<u8> {
    let mut start = Vec::new();
    while start.len() < READ_BYTES
        && let Ok(Some(chunk)) = response.chunk().await
    {
        start.extend_from_slice(&chunk);
    }
    start
}
