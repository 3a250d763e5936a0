//! Reads server-sent events from a response.

use std::time::Duration;

use bytes::BytesMut;
use mq_api::ErrorBody;
use reqwest::Response;
use serde::de::DeserializeOwned;

use crate::{Client, Error, transport::Call};

/// The broker sends something every 15 s, so this much silence means that the connection is dead.
const SILENCE: Duration = Duration::from_secs(45);

#[derive(Debug)]
pub(crate) struct Events {
    client: Client,
    pub response: Response,
    unread: BytesMut,
    /// How much of `unread` is known to hold no end of an event.
    searched: usize,
}

/// An event, or with no fields a comment.
pub(crate) struct Event(String);

impl Event {
    pub fn field(&self, name: &str) -> Option<&str> {
        self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    /// Whether it is a record or a signal, which have no name.
    pub fn is_message(&self) -> bool {
        self.field("event").is_none() && self.field("data").is_some()
    }
}

impl Events {
    pub async fn open(
        client: &Client,
        call: Call<'_>,
        last_id: Option<String>,
    ) -> Result<Self, Error> {
        let response = tokio::time::timeout(SILENCE, call.events_after(last_id).send()).await;
        let response = response.map_err(|_| client.transport.no_answer("timed out"))??;
        Ok(Self { client: client.clone(), response, unread: BytesMut::new(), searched: 0 })
    }

    /// The event `error` and the end of the response are both errors.
    pub async fn next(&mut self) -> Result<Event, Error> {
        loop {
            match self.take_event() {
                Some(event) if event.field("event") == Some("error") => {
                    return Err(self.data::<ErrorBody>(&event)?.error.into());
                }
                Some(event) => return Ok(event),
                None => {}
            }
            match tokio::time::timeout(SILENCE, self.response.chunk()).await {
                Ok(Ok(Some(chunk))) => self.unread.extend_from_slice(&chunk),
                Ok(Err(error)) => return Err(self.client.transport.failed(&error)),
                Ok(Ok(None)) | Err(_) => {
                    return Err(self.client.transport.no_answer("the events were cut off"));
                }
            }
        }
    }

    pub fn data<T: DeserializeOwned>(&self, event: &Event) -> Result<T, Error> {
        serde_json::from_str(event.field("data").unwrap_or_default())
            .map_err(|error| self.client.transport.unexpected(200, error))
    }

    fn take_event(&mut self) -> Option<Event> {
        let end = self.unread[self.searched..]
            .windows(2)
            .position(|pair| pair == b"\n\n")
            .map(|at| self.searched + at + 2);
        self.searched = if end.is_some() { 0 } else { self.unread.len().saturating_sub(1) };
        Some(Event(String::from_utf8_lossy(&self.unread.split_to(end?)).into_owned()))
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
