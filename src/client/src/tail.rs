//! Follows a stream live, and resumes where it was after a lost connection.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use mq_api::{Record, TAIL_POSITION_HEADER, TailQuery};
use reqwest::Method;

use crate::{
    Client, Error,
    events::{Events, event_stream, is_message},
    retry::Backoff,
};

/// A connection that fails sooner than this counts as a failed try, though it was made.
const SOUND_CONNECTION: Duration = Duration::from_secs(1);

event_stream! {
    /// A stream's records as they arrive. It ends after any error but [`Error::Skipped`].
    Tail of Record
}

impl Tail {
    pub(crate) async fn open(
        client: Client,
        stream: String,
        query: TailQuery,
    ) -> Result<Self, Error> {
        let mut follower = Follower { client, stream, query, events: None, last_id: None };
        follower.events = Some(follower.connect().await?);
        let records = stream::unfold(Some(follower), |follower| async {
            let mut follower = follower?;
            let item = follower.next_record().await;
            let goes_on = matches!(item, Ok(_) | Err(Error::Skipped(_)));
            Some((item, goes_on.then_some(follower)))
        });
        Ok(Self(records.fuse().boxed()))
    }
}

struct Follower {
    client: Client,
    stream: String,
    query: TailQuery,
    events: Option<Events>,
    last_id: Option<String>,
}

impl Follower {
    async fn connect(&mut self) -> Result<Events, Error> {
        let call = self.client.on_stream(Method::GET, &self.stream, &["tail"]).query(&self.query);
        let mut events = Events::open(&self.client, call, self.last_id.clone()).await?;
        let header = |name| events.headers.get(name).and_then(|it| it.to_str().ok());
        if !header("content-type").is_some_and(|it| it.starts_with("text/event-stream")) {
            return Err(self.client.transport.unexpected(200, "it is not a tail"));
        }
        // A position that is too long for a header comes only as the first id, before any record.
        self.last_id = header(TAIL_POSITION_HEADER).map(str::to_owned).or(self.last_id.take());
        while self.last_id.is_none() {
            self.last_id = events.next().await?.id;
        }
        Ok(events)
    }

    async fn next_record(&mut self) -> Result<Record, Error> {
        let mut backoff = Backoff::new(self.client.retry_for);
        loop {
            let (was_connected, started) = (self.events.is_some(), Instant::now());
            let event = self.next_event().await;
            if was_connected && started.elapsed() >= SOUND_CONNECTION {
                backoff = Backoff::new(self.client.retry_for);
            }
            match event {
                Ok(Some(record)) => return Ok(record),
                Ok(None) => {}
                Err(error) if backoff.allows_retry(&error).await => self.events = None,
                Err(error) => return Err(error),
            }
        }
    }

    async fn next_event(&mut self) -> Result<Option<Record>, Error> {
        let events = match self.events.take() {
            Some(events) => events,
            None => self.connect().await?,
        };
        let events = self.events.insert(events);
        let mut event = events.next().await?;
        if let Some(id) = event.id.take() {
            self.last_id = Some(id);
        }
        match event.event.as_deref() {
            Some("gap") => Err(Error::Skipped(events.data(&event)?)),
            _ => is_message(&event).then(|| events.data(&event)).transpose(),
        }
    }
}
