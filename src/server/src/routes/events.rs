//! What all responses of server-sent events share.

use std::{convert::Infallible, time::Duration};

use axum::{
    body::Body,
    http::header,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};

use crate::{error::ApiError, json::JsonWriter};

/// A comment this often keeps proxies from closing the connection, and finds a client that is gone.
pub const KEEP_ALIVE: Duration = Duration::from_secs(15);
pub const IDLE: &str = ": idle\n\n";

pub fn respond(chunks: impl Stream<Item = impl Into<Bytes>> + Send + 'static) -> Response {
    let chunks = stream::iter([Bytes::from_static(b": connected\n\n")])
        .chain(chunks.map(|chunk| chunk.into()));
    let headers =
        [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")];
    (headers, Body::from_stream(chunks.map(Ok::<_, Infallible>))).into_response()
}

/// The event that ends a stream of them.
pub fn error(error: ApiError) -> Vec<u8> {
    let mut json = JsonWriter::with_capacity(0);
    json.raw("event: error\n").event_data(|json| json.value(&error.into_body()));
    json.bytes
}
