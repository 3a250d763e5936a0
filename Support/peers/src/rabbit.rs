//! A quorum queue of RabbitMQ or of mq, over just enough AMQP 0-9-1: filled with confirms, drained with acks.

use anyhow::{Result, bail, ensure};
use mq_bench::{Load, Publisher, Receiver, Report, Sender, Wire, Worker};

/// As a short string, which starts with its length.
const QUEUE: &[u8] = b"\x05bench";
/// The start of most methods' arguments, and the length of an empty table.
const RESERVED: &[u8] = &[0; 2];
const NO_TABLE: &[u8] = &[0; 4];

const METHOD_FRAME: u8 = 1;
const HEADER_FRAME: u8 = 2;
const BODY_FRAME: u8 = 3;

/// A class and a method in it.
type Method = [u8; 4];
const START_OK: Method = [0, 10, 0, 11];
const TUNE_OK: Method = [0, 10, 0, 31];
const OPEN: Method = [0, 10, 0, 40];
const CLOSE: Method = [0, 10, 0, 50];
const CHANNEL_OPEN: Method = [0, 20, 0, 10];
const CHANNEL_CLOSE: Method = [0, 20, 0, 40];
const DECLARE: Method = [0, 50, 0, 10];
const DELETE: Method = [0, 50, 0, 40];
const QOS: Method = [0, 60, 0, 10];
const CONSUME: Method = [0, 60, 0, 20];
const CANCEL: Method = [0, 60, 0, 30];
const PUBLISH: Method = [0, 60, 0, 40];
const DELIVER: Method = [0, 60, 0, 60];
const ACK: Method = [0, 60, 0, 80];
const CONFIRM: Method = [0, 85, 0, 10];

fn frame(kind: u8, channel: u8, parts: &[&[u8]]) -> Vec<u8> {
    let payload = parts.concat();
    [&[kind, 0, channel], &(payload.len() as u32).to_be_bytes()[..], &payload, &[0xce]].concat()
}

fn method_frame(method: Method, arguments: &[&[u8]]) -> Vec<u8> {
    let is_of_connection = method[..2] == OPEN[..2];
    frame(METHOD_FRAME, u8::from(!is_of_connection), &[&method, &arguments.concat()])
}

fn message(payload: &str) -> Vec<u8> {
    let (default_exchange, persistent) = ([0], [0x10, 0, 2]);
    [
        method_frame(PUBLISH, &[RESERVED, &default_exchange, QUEUE, &[0]]),
        frame(
            HEADER_FRAME,
            1,
            &[&PUBLISH[..2], RESERVED, &(payload.len() as u64).to_be_bytes(), &persistent],
        ),
        frame(BODY_FRAME, 1, &[payload.as_bytes()]),
    ]
    .concat()
}

pub struct Rabbit {
    wire: Wire,
    sent: u64,
    batch: usize,
    /// Deliveries are numbered from 1, so this is also the tag of the last.
    received: u64,
}

impl Rabbit {
    pub async fn connect(address: &str, batch: usize) -> Result<Self> {
        let mut rabbit = Self { wire: Wire::connect(address).await?, batch, sent: 0, received: 0 };
        rabbit.wire.send(b"AMQP\0\0\x09\x01").await?;
        rabbit.next_method().await?;
        let tuning = rabbit
            .call(START_OK, &[NO_TABLE, b"\x05PLAIN", b"\0\0\0\x0c\0guest\0guest", b"\x05en_US"])
            .await?;
        let no_heartbeats = [0; 2];
        rabbit.wire.send(&method_frame(TUNE_OK, &[&tuning[..6], &no_heartbeats])).await?;
        rabbit.call(OPEN, &[b"\x01/", RESERVED]).await?;
        rabbit.call(CHANNEL_OPEN, &[&[0]]).await?;
        Ok(rabbit)
    }

    async fn next_frame(&mut self) -> Result<(u8, &[u8])> {
        let &[kind, _, _, ref length @ ..] = self.wire.take(7).await? else {
            bail!("a short frame")
        };
        let length = u32::from_be_bytes(length.try_into()?) as usize;
        let payload = &self.wire.take(length + 1).await?[..length];
        let is_closing =
            kind == METHOD_FRAME && [CLOSE, CHANNEL_CLOSE].iter().any(|it| payload.starts_with(it));
        ensure!(!is_closing, "the broker said {}", payload.escape_ascii());
        Ok((kind, payload))
    }

    async fn next_method(&mut self) -> Result<(Method, Vec<u8>)> {
        let (kind, payload) = self.next_frame().await?;
        match payload.split_first_chunk() {
            Some((method, arguments)) if kind == METHOD_FRAME => Ok((*method, arguments.to_vec())),
            _ => bail!("the broker sent a frame of type {kind} where a method was due"),
        }
    }

    /// Gives the arguments of the reply.
    async fn call(&mut self, method: Method, arguments: &[&[u8]]) -> Result<Vec<u8>> {
        self.wire.send(&method_frame(method, arguments)).await?;
        Ok(self.next_method().await?.1)
    }

    /// Makes the queue if need be, and gives the number of messages that are ready in it.
    async fn declare(&mut self) -> Result<u32> {
        let (durable, quorum) = ([2], b"\0\0\0\x18\x0cx-queue-typeS\0\0\0\x06quorum");
        let reply = self.call(DECLARE, &[RESERVED, QUEUE, &durable, quorum]).await?;
        Ok(u32::from_be_bytes(reply[QUEUE.len()..][..4].try_into()?))
    }

    /// A classic queue, which is durable unless it is exclusive. `name` is a short string.
    pub async fn declare_classic(&mut self, name: &[u8], is_exclusive: bool) -> Result<()> {
        self.call(DECLARE, &[RESERVED, name, &[if is_exclusive { 4 } else { 2 }], NO_TABLE])
            .await
            .map(drop)
    }

    pub async fn delete(&mut self, name: &[u8]) -> Result<()> {
        self.call(DELETE, &[RESERVED, name, &[0]]).await.map(drop)
    }

    /// `messages` holds `count` of them.
    async fn publish(&mut self, messages: &[u8], count: u64) -> Result<()> {
        if self.sent == 0 {
            self.call(CONFIRM, &[&[0]]).await?;
        }
        self.wire.send(messages).await?;
        self.sent += count;
        loop {
            let (method, arguments) = self.next_method().await?;
            ensure!(method == ACK, "the broker did not confirm a publish");
            if u64::from_be_bytes(arguments[..8].try_into()?) == self.sent {
                return Ok(());
            }
        }
    }

    async fn fill(&mut self, payload: &str, records: u64) -> Result<()> {
        while let count @ 1.. = (records - self.sent).min(1000) {
            self.publish(&message(payload).repeat(count as usize), count).await?;
        }
        Ok(())
    }

    async fn consume(&mut self) -> Result<()> {
        self.call(QOS, &[&[0; 4], &(self.batch as u16).to_be_bytes(), &[0]]).await?;
        self.call(CONSUME, &[RESERVED, QUEUE, QUEUE, &[0], NO_TABLE]).await.map(drop)
    }

    async fn next_body(&mut self) -> Result<&[u8]> {
        ensure!(
            self.next_frame().await?.1.starts_with(&DELIVER),
            "the broker sent something else than a delivery"
        );
        ensure!(self.next_frame().await?.0 == HEADER_FRAME, "a delivery has no header");
        self.received += 1;
        Ok(self.next_frame().await?.1)
    }

    async fn ack_all(&mut self) -> Result<()> {
        let and_all_before = [1];
        self.wire.send(&method_frame(ACK, &[&self.received.to_be_bytes(), &and_all_before])).await
    }
}

/// With the frames of one round.
struct Confirming(Rabbit, Vec<u8>);

impl Publisher for Confirming {
    async fn publish(&mut self) -> Result<()> {
        self.0.publish(&self.1, self.0.batch as u64).await
    }
}

pub async fn measure(address: &str, load: &Load) -> Result<Report> {
    let (mut admin, mut publishers) = (Rabbit::connect(address, 0).await?, Vec::new());
    admin.declare().await?;
    for _ in 0..load.connections {
        let round = message(&load.payload()).repeat(load.batch);
        publishers.push(Confirming(Rabbit::connect(address, load.batch).await?, round));
    }
    let report = mq_bench::run(load, publishers).await?;
    let has_all = async || Ok(u64::from(admin.declare().await?) == report.records);
    crate::wait_until("the queue has all that was confirmed", has_all).await?;
    admin.delete(QUEUE).await.map(|()| report)
}

/// With a prefetch of one batch, each ack makes the broker push the next.
impl Worker for Rabbit {
    async fn next_round(&mut self) -> Result<()> {
        if self.received == 0 {
            self.consume().await?;
        } else {
            self.ack_all().await?;
        }
        for _ in 0..self.batch {
            self.next_body().await?;
        }
        Ok(())
    }

    async fn finish(&mut self) -> Result<()> {
        if self.received > 0 {
            self.call(CANCEL, &[QUEUE, &[0]]).await?;
            self.ack_all().await?;
        }
        self.declare().await.map(drop)
    }
}

pub async fn measure_drain(address: &str, load: &Load, rounds: u64) -> Result<Report> {
    let (mut admin, mut workers) = (Rabbit::connect(address, 0).await?, Vec::new());
    admin.declare().await?;
    admin.fill(&load.payload(), rounds * load.batch as u64).await?;
    for _ in 0..load.connections {
        workers.push(Rabbit::connect(address, load.batch).await?);
    }
    crate::sync_disks()?;
    let report = mq_bench::drain(load, rounds, workers).await?;
    // The workers have hung up, so whatever they had not acknowledged would be ready again.
    crate::wait_until("the broker's queue is empty", async || Ok(admin.declare().await? == 0))
        .await?;
    admin.delete(QUEUE).await?;
    Ok(report)
}

impl Sender for Rabbit {
    async fn send(&mut self, payloads: &[String]) -> Result<()> {
        self.publish(
            &payloads.iter().flat_map(|it| message(it)).collect::<Vec<_>>(),
            payloads.len() as u64,
        )
        .await
    }
}

/// It acknowledges a tenth of its prefetch at a time, so the broker never waits for that.
impl Receiver for Rabbit {
    async fn receive(&mut self) -> Result<&[u8]> {
        if self.received > 0 && self.received.is_multiple_of(self.batch as u64 / 10) {
            self.ack_all().await?;
        }
        self.next_body().await
    }
}

pub async fn measure_latency(address: &str, load: &Load, per_second: u32) -> Result<Report> {
    let (mut admin, mut consumer, mut senders) = (
        Rabbit::connect(address, 0).await?,
        Rabbit::connect(address, load.batch).await?,
        Vec::new(),
    );
    admin.declare().await?;
    consumer.consume().await?;
    for _ in 0..load.connections {
        senders.push(Rabbit::connect(address, 0).await?);
    }
    let report = mq_bench::latency(load, per_second, senders, consumer).await?;
    admin.delete(QUEUE).await.map(|()| report)
}
