//! The same loads over streaming sessions.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use memchr::memmem;
use tungstenite::protocol::frame::{
    Frame,
    coding::{Data, OpCode},
};

use super::{SUBSCRIPTION, list_delivery_ids};
use crate::{Publisher, Receiver, Sender, Wire, Worker, http::Endpoint};

/// The first bytes of the frames that the broker sends.
const TEXT: u8 = 0x81;
const PING: u8 = 0x89;

/// A message is encoded once and sent many times, as the peers' are.
fn encode(json: impl Into<String>) -> Result<Vec<u8>> {
    let (mut frame, mut bytes) =
        (Frame::message(json.into(), OpCode::Data(Data::Text), true), Vec::new());
    frame.header_mut().mask = Some(fastrand::u32(..).to_ne_bytes());
    frame.format(&mut bytes)?;
    Ok(bytes)
}

async fn next_message(wire: &mut Wire) -> Result<&[u8]> {
    loop {
        let [kind, length] = wire.take(2).await?.try_into()?;
        let length = match length {
            126 => u16::from_be_bytes(wire.take(2).await?.try_into()?).into(),
            127 => u64::from_be_bytes(wire.take(8).await?.try_into()?).try_into()?,
            short => short.into(),
        };
        match kind {
            TEXT => return wire.take(length).await,
            PING => _ = wire.take(length).await?,
            _ => bail!("the broker closed the session"),
        }
    }
}

pub struct SessionPublisher {
    wire: Wire,
    frame: Vec<u8>,
}

impl SessionPublisher {
    pub async fn open(endpoint: &Endpoint, stream: &str, batch: &str) -> Result<Self> {
        Ok(Self {
            wire: endpoint.upgrade(&format!("{stream}/publish")).await?,
            frame: encode(batch)?,
        })
    }
}

impl Publisher for SessionPublisher {
    async fn publish(&mut self) -> Result<()> {
        self.wire.send(&self.frame).await?;
        let answer = next_message(&mut self.wire).await?;
        ensure!(
            answer.starts_with(br#"{"stream""#),
            "a publish was refused: {}",
            String::from_utf8_lossy(answer)
        );
        Ok(())
    }
}

impl Sender for SessionPublisher {
    async fn send(&mut self, payloads: &[String]) -> Result<()> {
        self.frame = encode(super::reading::batch_of(payloads))?;
        self.publish().await
    }
}

pub struct SessionWorker {
    wire: Wire,
    batch: usize,
    /// The delivery ids that it has not acknowledged, as the inside of a JSON array.
    held: String,
    /// What it has taken since it last gave credit.
    used: usize,
    unanswered: usize,
    renewed_at: Instant,
}

impl SessionWorker {
    pub async fn open(
        endpoint: &Endpoint,
        stream: &str,
        consumer: usize,
        batch: usize,
    ) -> Result<Self> {
        let path = format!("{stream}/subscriptions/{SUBSCRIPTION}/consume?consumer_id={consumer}");
        let wire = endpoint.upgrade(&path).await?;
        let renewed_at = Instant::now();
        Ok(Self { wire, batch, held: String::new(), used: batch, unanswered: 0, renewed_at })
    }

    async fn acknowledge(&mut self, credit: usize) -> Result<()> {
        let message = format!(r#"{{"ack":{{"delivery_ids":[{}]}},"credit":{credit}}}"#, self.held);
        self.held.clear();
        self.unanswered += 1;
        self.wire.send(&encode(message)?).await
    }

    /// Acknowledges what it holds, and asks for as many more.
    async fn renew(&mut self) -> Result<()> {
        let credit = std::mem::take(&mut self.used);
        self.renewed_at = Instant::now();
        self.acknowledge(credit).await
    }

    async fn hear(&mut self) -> Result<&[u8]> {
        let message = next_message(&mut self.wire).await?;
        if message.starts_with(br#"{"deliveries""#) {
            self.used += list_delivery_ids(message, &mut self.held)?;
        } else if memmem::find(message, br#""stale":[]"#).is_some() {
            self.unanswered -= 1;
        } else {
            bail!("an ack was refused: {}", String::from_utf8_lossy(message));
        }
        Ok(message)
    }
}

impl Worker for SessionWorker {
    async fn next_round(&mut self) -> Result<()> {
        self.renew().await?;
        while self.used < self.batch {
            self.hear().await?;
        }
        Ok(())
    }

    async fn finish(&mut self) -> Result<()> {
        self.acknowledge(0).await?;
        while self.unanswered > 0 {
            self.hear().await?;
        }
        Ok(())
    }
}

/// It acknowledges a tenth of its credit at a time, as the client for RabbitMQ does, or sooner
/// if the rate is so low that its leases would run out.
impl Receiver for SessionWorker {
    async fn receive(&mut self) -> Result<&[u8]> {
        let is_due = self.used > 0 && self.renewed_at.elapsed() > Duration::from_secs(1);
        if is_due || self.used >= self.batch.div_ceil(10) {
            self.renew().await?;
        }
        self.hear().await
    }
}
