//! Reads server-sent events from a response.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use mq_api::ErrorBody;
use reqwest::{Response, header::HeaderMap};
use serde::de::DeserializeOwned;
use sse_stream::{Sse, SseByteStream};

use crate::{
    Client, Error,
    transport::{Call, Transport},
};

/// The broker sends something every 15 s, so this much silence means that the connection is dead.
const SILENCE: Duration = Duration::from_secs(45);

pub(crate) struct Events {
    transport: Arc<Transport>,
    pub headers: HeaderMap,
    events: SseByteStream<BoxStream<'static, Result<Bytes, Error>>>,
}

/// Whether it carries a record or a signal. Those events have data and no name.
pub(crate) fn is_message(event: &Sse) -> bool {
    event.event.is_none() && event.data.is_some()
}

/// Ends after [`SILENCE`]. That is timed here because the parser drops keep-alive comments.
fn chunks(
    response: Response,
    transport: Arc<Transport>,
) -> BoxStream<'static, Result<Bytes, Error>> {
    stream::try_unfold((response, transport), |(mut response, transport)| async {
        let chunk = tokio::time::timeout(SILENCE, response.chunk()).await.unwrap_or(Ok(None));
        let chunk = chunk.map_err(|error| transport.failed(&error))?;
        Ok(chunk.map(|chunk| (chunk, (response, transport))))
    })
    .boxed()
}

impl Events {
    pub async fn open(
        client: &Client,
        call: Call<'_>,
        last_id: Option<String>,
    ) -> Result<Self, Error> {
        let response = tokio::time::timeout(SILENCE, call.events_after(last_id).send()).await;
        let response = response.map_err(|_| client.transport.no_answer("timed out"))??;
        let (transport, headers) = (client.transport.clone(), response.headers().clone());
        let events = SseByteStream::new(chunks(response, transport.clone()));
        Ok(Self { transport, headers, events })
    }

    /// The event `error` and the end of the response are both errors.
    pub async fn next(&mut self) -> Result<Sse, Error> {
        match self.events.next().await {
            Some(Ok(event)) if event.event.as_deref() == Some("error") => {
                Err(self.data::<ErrorBody>(&event)?.error.into())
            }
            Some(Ok(event)) => Ok(event),
            Some(Err(sse_stream::Error::Body(cause))) => Err(cause
                .downcast::<Error>()
                .map_or_else(|other| self.transport.no_answer(other.to_string()), |own| *own)),
            Some(Err(malformed)) => Err(self.transport.unexpected(200, malformed)),
            None => Err(self.transport.no_answer("the events were cut off")),
        }
    }

    pub fn data<T: DeserializeOwned>(&self, event: &Sse) -> Result<T, Error> {
        serde_json::from_str(event.data.as_deref().unwrap_or_default())
            .map_err(|error| self.transport.unexpected(200, error))
    }
}

/// Defines a public `Stream` of results whose workings stay private.
macro_rules! event_stream {
    ($(#[$doc:meta])* $name:ident of $item:ty) => {
        $(#[$doc])*
        pub struct $name(futures_util::stream::BoxStream<'static, Result<$item, Error>>);

        impl futures_util::Stream for $name {
            type Item = Result<$item, Error>;

            fn poll_next(mut self: std::pin::Pin<&mut Self>, context: &mut std::task::Context<'_>) -> std::task::Poll<Option<Self::Item>> {
                self.0.as_mut().poll_next(context)
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                formatter.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    };
}

pub(crate) use event_stream;
