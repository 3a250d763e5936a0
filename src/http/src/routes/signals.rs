//! Signals: publish and subscribe that stores nothing.

use std::sync::atomic::Ordering::Relaxed;

use axum::Json;
use bytes::Bytes;
use futures_util::stream;
use mq_actors::{
    clock,
    memory::{Direction, SMALL_BYTES},
};
use mq_api::{ErrorCode, NewSignal, SignalReceipt, build};
use mq_gateway::{Caller, Received};
use mq_model::{Name, Pattern, Refusal, StreamConfig, limits};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{
    Answer, State,
    events::{self, IDLE, KEEP_ALIVE},
};
use crate::{
    error::ApiError,
    extract::{Body, NoQuery, SubjectPath, ValueLimit},
    json::{JsonWriter, RecordIn, Scratch, parse_body},
};

/// Apart from its wildcards, a pattern is a name with no empty part.
fn to_pattern(text: String) -> Result<Pattern, Refusal> {
    if text.split('.').any(str::is_empty)
        || Name::new("subject", &text.replace(['*', '>'], "_")).is_err()
    {
        let rule = "use up to 249 characters of A-Z a-z 0-9 _ - in parts joined by dots, as in orders.created";
        return Err(Refusal::Invalid(format!(
            "{:?} is not a subject; {rule}",
            text.chars().take(100).collect::<String>()
        )));
    }
    Pattern::new("the subject", text)
}

fn to_subject(text: String) -> Result<Pattern, Refusal> {
    Some(to_pattern(text)?).filter(|it| !it.has_wildcard()).ok_or_else(|| {
        Refusal::Invalid("a signal goes to one subject; * and > are for listening".into())
    })
}

/// Only the headers are parsed into values. The payload is passed on as text, so it may have any number.
async fn reserve_for_headers(Received { bytes, memory }: &Received) -> Result<(), ApiError> {
    #[derive(Deserialize)]
    struct Unparsed<'a> {
        #[serde(borrow)]
        headers: Option<&'a RawValue>,
    }
    if bytes.len() > SMALL_BYTES
        && let Some(headers) = parse_body::<Unparsed<'_>>(bytes)?.headers
    {
        let limit = ValueLimit { what: "the field headers", ..ValueLimit::BODY };
        limit.reserve(headers.get().as_bytes(), memory).await?;
    }
    Ok(())
}

/// Send a signal to whoever listens now.
#[utoipa::path(post, path = "/v1/signals/{subject}", tag = "signals", request_body = Option<NewSignal>,
    params(("subject" = String, Path, description = "Dotted, as in `orders.created`")),
    responses((status = 200, description = "Handed over, and not stored", body = SignalReceipt)))]
pub async fn send_signal(
    app: State,
    caller: Caller,
    SubjectPath(tenant, subject): SubjectPath,
    _: NoQuery,
    Body(body): Body,
) -> Answer<Json<SignalReceipt>> {
    let subject = to_subject(subject)?;
    reserve_for_headers(&body).await?;
    // A signal has only some of a record's fields. Parsing it as `NewSignal` first refuses the
    // others.
    parse_body::<NewSignal>(&body.bytes)?
        .reply_to
        .map(to_subject)
        .transpose()
        .map_err(|it| it.within("reply_to"))?;
    let (fields, mut scratch) =
        (parse_body::<RecordIn<'_>>(&body.bytes)?.or_null(), Scratch::default());
    let content = fields.decode(&mut scratch)?.record;
    Refusal::check_size(
        "a signal's payload",
        content.payload.as_bytes().len(),
        limits::DEFAULT_RECORD_BYTES,
    )?;
    StreamConfig { max_record_bytes: limits::HEADERS_BYTES, ..StreamConfig::default() }
        .check_labels(&content)?;

    body.memory.await_room(0).await?;
    let _admission = caller.admit(1, content.content_bytes(), 0)?;
    let mut event = JsonWriter::with_capacity(0);
    event.event_data(|json| json.signal(subject.as_str(), clock::now(), &content));
    let listeners = app
        .broker
        .signals()
        .send(&tenant, subject.as_str(), &event.bytes.into_boxed_slice().into())
        .await;
    app.metrics.signals.fetch_add(1, Relaxed);
    Ok(Json(build!(SignalReceipt { listeners: listeners as u64 })))
}

/// Listen for signals.
///
/// Each unnamed event is a `Signal`. A listener that falls 4 MiB behind is dropped, with the event
/// `error` and the code `slow_listener`.
#[utoipa::path(get, path = "/v1/signals/{subject}", tag = "signals",
    params(("subject" = String, Path, description = "A pattern, in which `*` matches one part and `>`, written `%3E`, the rest")),
    responses((status = 200, description = "Server-sent events", body = String, content_type = "text/event-stream")))]
pub async fn listen(
    app: State,
    caller: Caller,
    SubjectPath(tenant, pattern): SubjectPath,
    _: NoQuery,
) -> Answer {
    let listener = app.broker.signals().listen(
        tenant,
        to_pattern(pattern)?,
        caller.connection.reserve(Direction::Out),
    );
    Ok(events::respond(
        caller.clone(),
        stream::unfold(Some((app.0, caller, listener)), |state| async {
            let (app, caller, mut listener) = state?;
            let next = async {
                caller.wait_to_read().await;
                listener.next().await.inspect(|signal| caller.has_taken(1, signal.len() as u64))
            };
            let signal = tokio::select! {
                () = caller.gateway.broker.stopping() => return None,
                signal = tokio::time::timeout(KEEP_ALIVE, next) => signal,
            };
            if let Some(chunk) = signal.unwrap_or(Some(Bytes::from_static(IDLE.as_bytes()))) {
                return Some((chunk, Some((app, caller, listener))));
            }
            app.metrics.slow_listeners.fetch_add(1, Relaxed);
            let message = "this listener fell too far behind and has missed signals; listen again and read faster, or use a stream";
            Some((events::error(ApiError::new(ErrorCode::SlowListener, message)).into(), None))
        }),
    ))
}
