//! What all responses of server-sent events share.

use mq_gateway::Caller;
use std::{convert::Infallible, time::Duration};

use axum::{
    body::Body,
    http::{HeaderName, header},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_util::{FutureExt, Stream, StreamExt, stream};

use crate::{error::ApiError, json::JsonWriter};

/// A comment this often keeps proxies from closing the connection, and finds a client that is gone.
pub const KEEP_ALIVE: Duration = Duration::from_secs(15);
pub const IDLE: &str = ": idle\n\n";

/// A response of server-sent events. It ends with an error as soon as `caller` loses its access.
pub fn respond(
    caller: Caller,
    chunks: impl Stream<Item = impl Into<Bytes>> + Send + 'static,
) -> Response {
    let start =
        (chunks.map(|chunk| chunk.into()).boxed(), async move { caller.revoked().await }.boxed());
    let chunks = stream::unfold(Some(start), |state| async {
        let (mut chunks, mut revoked) = state?;
        tokio::select! {
            biased;
            refusal = &mut revoked => Some((error(refusal.into()).into(), None)),
            chunk = chunks.next() => Some((chunk?, Some((chunks, revoked)))),
        }
    });
    let chunks = stream::iter([Bytes::from_static(b": connected\n\n")]).chain(chunks);
    let headers = [
        (header::CONTENT_TYPE, "text/event-stream"),
        (header::CACHE_CONTROL, "no-cache"),
        // nginx would otherwise hold events back until its buffer is full.
        (HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    (headers, Body::from_stream(chunks.map(Ok::<_, Infallible>))).into_response()
}

/// The event that ends a stream of them.
pub fn error(error: ApiError) -> Vec<u8> {
    let mut json = JsonWriter::with_capacity(0);
    json.raw("event: error\n").event_data(|json| json.value(&error.into_body()));
    json.bytes
}
