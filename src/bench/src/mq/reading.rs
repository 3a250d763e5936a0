//! Replaying a stream, and waiting for its records.

use anyhow::{Result, ensure};
use memchr::memmem;
use mq_client::SubscriptionSettings;

use super::{Backlog, HttpWorker, MqTarget, SUBSCRIPTION};
use crate::{
    Load, Receiver, Report, Sender, Worker, drain,
    http::{Connection, Endpoint},
    latency,
};

impl MqTarget {
    /// Stores `rounds` pages, and has one connection read them all. With `sessions` it tails the stream.
    pub async fn measure_replay(
        &self,
        load: &Load,
        rounds: u64,
        interrupt: impl Future,
    ) -> Result<Report> {
        self.in_own_streams(load, interrupt, async |streams| {
            let (endpoint, fill) = (Endpoint::of(self)?, Load { batch: 100, ..*load });
            let backlog = Backlog {
                rounds: (rounds * load.batch as u64).div_ceil(100),
                delayed: 0,
                has_journal: true,
                traces: false,
            };
            self.fill(&endpoint, &fill, backlog, &streams[0]).await?;
            let connection = endpoint.connect().await?;
            if self.sessions {
                let request =
                    endpoint.encode_as("GET", &format!("{}/tail?start_offset=0", streams[0]), "");
                let tail =
                    Tail { connection, request: Some(request), batch: load.batch, unused: 0 };
                return drain(load, rounds, vec![tail]).await;
            }
            drain(
                load,
                rounds,
                vec![Reader {
                    connection,
                    endpoint,
                    stream: streams[0].clone(),
                    batch: load.batch,
                    next: 0,
                }],
            )
            .await
        })
        .await
    }

    /// The consumer is a subscription's worker, so each delivery is synced too.
    pub async fn measure_latency(
        &self,
        load: &Load,
        per_second: u32,
        interrupt: impl Future,
    ) -> Result<Report> {
        self.in_own_streams(load, interrupt, async |streams| {
            let (endpoint, stream, mut senders) = (Endpoint::of(self)?, &streams[0], Vec::new());
            self.client
                .subscription(stream, SUBSCRIPTION)
                .put(&SubscriptionSettings::default())
                .await?;
            if self.sessions {
                let open = |_| super::SessionPublisher::open(&endpoint, stream, "");
                let senders =
                    futures_util::future::try_join_all((0..load.connections).map(open)).await?;
                let worker = super::SessionWorker::open(&endpoint, stream, 0, load.batch).await?;
                return latency(load, per_second, senders, worker).await;
            }
            for _ in 0..load.connections {
                senders.push(BatchSender {
                    connection: endpoint.connect().await?,
                    endpoint: endpoint.clone(),
                    path: format!("{stream}/records/batch"),
                });
            }
            latency(
                load,
                per_second,
                senders,
                HttpWorker::connect(&endpoint, stream, 0, load.batch).await?,
            )
            .await
        })
        .await
    }
}

struct Reader {
    connection: Connection,
    endpoint: Endpoint,
    stream: String,
    batch: usize,
    next: usize,
}

impl Worker for Reader {
    async fn next_round(&mut self) -> Result<()> {
        let path = format!(
            "{}/records?start_offset={}&max_records={}",
            self.stream, self.next, self.batch
        );
        let page = self.connection.exchange(&self.endpoint.encode_as("GET", &path, "")).await?;
        let count = memmem::find_iter(page, br#""payload":"#).count();
        ensure!(count == self.batch, "a reader asked for {} records and got {count}", self.batch);
        self.next += count;
        Ok(())
    }

    async fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}

struct Tail {
    connection: Connection,
    /// It is sent in the first round, so that the time for it is measured.
    request: Option<String>,
    batch: usize,
    /// The records that have come ahead of their round.
    unused: usize,
}

impl Worker for Tail {
    async fn next_round(&mut self) -> Result<()> {
        if let Some(request) = self.request.take() {
            self.connection.exchange(&request).await?;
        }
        while self.unused < self.batch {
            self.unused +=
                memmem::find_iter(self.connection.chunk().await?, br#""payload":"#).count();
        }
        self.unused -= self.batch;
        Ok(())
    }

    async fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}

struct BatchSender {
    connection: Connection,
    endpoint: Endpoint,
    path: String,
}

pub(super) fn batch_of(payloads: &[String]) -> String {
    format!(r#"{{"records":[{{"payload":"{}"}}]}}"#, payloads.join(r#""},{"payload":""#))
}

impl Sender for BatchSender {
    async fn send(&mut self, payloads: &[String]) -> Result<()> {
        self.connection
            .exchange(&self.endpoint.encode(&self.path, &batch_of(payloads)))
            .await
            .map(drop)
    }
}

impl Receiver for HttpWorker {
    async fn receive(&mut self) -> Result<&[u8]> {
        Ok(self.take(10_000).await?.0)
    }
}
