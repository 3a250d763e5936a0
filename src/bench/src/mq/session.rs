//! The same loads over streaming sessions.

use anyhow::{Context, Result, bail, ensure};
use futures_util::{SinkExt, StreamExt};
use memchr::memmem;
use tokio::net::TcpStream;
use tokio_tungstenite::WebSocketStream;
use tungstenite::{
    Message, Utf8Bytes,
    protocol::{Role, WebSocketConfig},
};

use super::{SUBSCRIPTION, list_delivery_ids};
use crate::{Publisher, Receiver, Sender, Worker, http::Endpoint};

struct Session(WebSocketStream<TcpStream>);

impl Session {
    async fn open(endpoint: &Endpoint, path: &str) -> Result<Self> {
        // The library clears its whole buffer for each read.
        let config = WebSocketConfig::default().read_buffer_size(16 * 1024);
        let socket = endpoint.upgrade(path).await?;
        Ok(Self(WebSocketStream::from_raw_socket(socket, Role::Client, Some(config)).await))
    }

    async fn send(&mut self, json: impl Into<Utf8Bytes>) -> Result<()> {
        Ok(self.0.send(Message::Text(json.into())).await?)
    }

    async fn next(&mut self) -> Result<Utf8Bytes> {
        loop {
            if let Message::Text(json) =
                self.0.next().await.context("the broker closed the session")??
            {
                return Ok(json);
            }
        }
    }
}

pub struct SessionPublisher {
    session: Session,
    batch: Utf8Bytes,
}

impl SessionPublisher {
    pub async fn open(endpoint: &Endpoint, stream: &str, batch: &str) -> Result<Self> {
        Ok(Self {
            session: Session::open(endpoint, &format!("{stream}/publish")).await?,
            batch: batch.into(),
        })
    }
}

impl Publisher for SessionPublisher {
    async fn publish(&mut self) -> Result<()> {
        self.session.send(self.batch.clone()).await?;
        let answer = self.session.next().await?;
        ensure!(answer.starts_with(r#"{"stream""#), "a publish was refused: {answer}");
        Ok(())
    }
}

impl Sender for SessionPublisher {
    async fn send(&mut self, payloads: &[String]) -> Result<()> {
        self.batch = super::reading::batch_of(payloads).into();
        self.publish().await
    }
}

pub struct SessionWorker {
    session: Session,
    batch: usize,
    /// The delivery ids that it has not acknowledged, as the inside of a JSON array.
    held: String,
    /// What it has taken since it last gave credit.
    used: usize,
    unanswered: usize,
    last: Utf8Bytes,
}

impl SessionWorker {
    pub async fn open(
        endpoint: &Endpoint,
        stream: &str,
        consumer: usize,
        batch: usize,
    ) -> Result<Self> {
        let path = format!("{stream}/subscriptions/{SUBSCRIPTION}/consume?consumer_id={consumer}");
        let session = Session::open(endpoint, &path).await?;
        Ok(Self {
            session,
            batch,
            held: String::new(),
            used: batch,
            unanswered: 0,
            last: "".into(),
        })
    }

    async fn acknowledge(&mut self, credit: usize) -> Result<()> {
        let ids = std::mem::take(&mut self.held);
        self.unanswered += 1;
        self.session
            .send(format!(r#"{{"ack":{{"delivery_ids":[{ids}]}},"credit":{credit}}}"#))
            .await
    }

    async fn hear(&mut self) -> Result<()> {
        self.last = self.session.next().await?;
        if self.last.starts_with(r#"{"deliveries""#) {
            self.used += list_delivery_ids(self.last.as_bytes(), &mut self.held)?;
        } else if memmem::find(self.last.as_bytes(), br#""stale":[]"#).is_some() {
            self.unanswered -= 1;
        } else {
            bail!("an ack was refused: {}", self.last);
        }
        Ok(())
    }

    /// Acknowledges what it holds, and waits for at least `count` deliveries.
    async fn take(&mut self, count: usize) -> Result<()> {
        let credit = std::mem::take(&mut self.used);
        self.acknowledge(credit).await?;
        while self.used < count {
            self.hear().await?;
        }
        Ok(())
    }
}

impl Worker for SessionWorker {
    async fn next_round(&mut self) -> Result<()> {
        self.take(self.batch).await
    }

    async fn finish(&mut self) -> Result<()> {
        self.acknowledge(0).await?;
        while self.unanswered > 0 {
            self.hear().await?;
        }
        Ok(())
    }
}

impl Receiver for SessionWorker {
    async fn receive(&mut self) -> Result<&[u8]> {
        self.take(1).await?;
        Ok(self.last.as_bytes())
    }
}
