//! Follows a stream live, and resumes where it was after a lost connection.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use bytes::BytesMut;
use futures_util::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};
use mq_api::{ErrorBody, Record, TAIL_POSITION_HEADER, TailQuery};
use reqwest::{Method, Response};

use crate::{Client, Error, retry::Backoff};

/// The broker sends something every 15 s, so this much silence means that the connection is dead.
const SILENCE: Duration = Duration::from_secs(45);

/// A stream's records as they arrive. It ends after any error but [`Error::Skipped`].
pub struct Tail(BoxStream<'static, Result<Record, Error>>);

impl Tail {
    pub(crate) async fn open(
        client: Client,
        stream: String,
        query: TailQuery,
    ) -> Result<Self, Error> {
        let mut events = Events {
            client,
            stream,
            query,
            response: None,
            unread: BytesMut::new(),
            searched: 0,
            last_id: None,
        };
        events.response = Some(events.connect().await?);
        let records = stream::unfold(Some(events), |events| async {
            let mut events = events?;
            let item = events.next_record().await;
            let goes_on = matches!(item, Ok(_) | Err(Error::Skipped(_)));
            Some((item, goes_on.then_some(events)))
        });
        Ok(Self(records.fuse().boxed()))
    }
}

impl Stream for Tail {
    type Item = Result<Record, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(context)
    }
}

impl std::fmt::Debug for Tail {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Tail").finish_non_exhaustive()
    }
}

struct Events {
    client: Client,
    stream: String,
    query: TailQuery,
    response: Option<Response>,
    unread: BytesMut,
    /// How much of `unread` is known to hold no end of an event.
    searched: usize,
    last_id: Option<String>,
}

impl Events {
    async fn connect(&mut self) -> Result<Response, Error> {
        let call = self.client.on_stream(Method::GET, &self.stream, &["tail"]).query(&self.query);
        let response =
            tokio::time::timeout(SILENCE, call.events_after(self.last_id.clone()).send()).await;
        let response = response.map_err(|_| self.client.transport.no_answer("timed out"))??;
        let position = response
            .headers()
            .get(TAIL_POSITION_HEADER)
            .and_then(|position| position.to_str().ok());
        self.last_id = Some(
            position
                .ok_or_else(|| self.client.transport.unexpected(200, "it is not a tail"))?
                .to_owned(),
        );
        (self.unread, self.searched) = (BytesMut::new(), 0);
        Ok(response)
    }

    async fn next_record(&mut self) -> Result<Record, Error> {
        let mut backoff = Backoff::new(self.client.retry_for);
        loop {
            let outcome = match self.take_event() {
                Some(event) => self.interpret(&String::from_utf8_lossy(&event)),
                None => self.receive().await.map(|()| None),
            };
            match outcome {
                Ok(Some(record)) => return Ok(record),
                Ok(None) => backoff = Backoff::new(self.client.retry_for),
                Err(error) if backoff.allows_retry(&error).await => self.response = None,
                Err(error) => return Err(error),
            }
        }
    }

    fn take_event(&mut self) -> Option<BytesMut> {
        let end = self.unread[self.searched..]
            .windows(2)
            .position(|pair| pair == b"\n\n")
            .map(|at| self.searched + at + 2);
        self.searched = if end.is_some() { 0 } else { self.unread.len().saturating_sub(1) };
        Some(self.unread.split_to(end?))
    }

    async fn receive(&mut self) -> Result<(), Error> {
        let mut response = match self.response.take() {
            Some(response) => response,
            None => self.connect().await?,
        };
        match tokio::time::timeout(SILENCE, response.chunk()).await {
            Ok(Ok(Some(chunk))) => self.unread.extend_from_slice(&chunk),
            Ok(Err(error)) => return Err(self.client.transport.failed(&error)),
            Ok(Ok(None)) | Err(_) => {
                return Err(self.client.transport.no_answer("the tail was cut off"));
            }
        }
        self.response = Some(response);
        Ok(())
    }

    fn interpret(&mut self, event: &str) -> Result<Option<Record>, Error> {
        let field = |prefix: &str| event.lines().find_map(|line| line.strip_prefix(prefix));
        let Some(data) = field("data: ") else { return Ok(None) };
        if let Some(id) = field("id: ") {
            self.last_id = Some(id.to_owned());
        }
        let unexpected = |error| self.client.transport.unexpected(200, error);
        match field("event: ") {
            None => serde_json::from_str(data).map(Some).map_err(unexpected),
            Some("gap") => Err(Error::Skipped(serde_json::from_str(data).map_err(unexpected)?)),
            Some("error") => {
                Err(serde_json::from_str::<ErrorBody>(data).map_err(unexpected)?.error.into())
            }
            Some(_) => Ok(None),
        }
    }
}
