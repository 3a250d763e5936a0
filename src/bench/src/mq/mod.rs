//! Aims a load at an mq broker, in streams of its own that it deletes afterwards.

mod reading;
mod session;

use std::{borrow::Cow, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::try_join_all;
use mq_client::{
    Client, DurabilityMode, RetentionSettings, StreamSettings, SubscriptionSettings, WhenFull,
};

use self::session::{SessionPublisher, SessionWorker};
use crate::{
    Load, Publisher, Report, Worker, drain,
    http::{Connection, Endpoint},
    run, trace,
};

const SUBSCRIPTION: &str = "bench";
/// The 12 bytes from each `@` are filled in anew for every request.
const LABELS: &str = r#""message_id":"@-----------","correlation_id":"@-----------","key":"k","type":"bench.record","#;
const HOUR_MS: u64 = 60 * 60 * 1000;

#[derive(Clone)]
pub struct MqTarget {
    pub client: Client,
    pub durability_mode: DurabilityMode,
    /// How many streams to spread the load over.
    pub streams: usize,
    /// What the load sends to be let in as `client` is.
    pub headers: Vec<(String, String)>,
    /// Send again at once after a 429, rather than fail.
    pub hammers: bool,
    /// Give each record a message id of its own, a correlation id, a key and a type.
    pub labels: bool,
    /// Use streaming sessions. Those are without `hammers` and `labels`, and each keeps to one stream.
    pub sessions: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Backlog {
    /// How many batches there are to drain.
    pub rounds: u64,
    /// How many more records lie among those, due in one to two hours.
    pub delayed: u64,
    pub has_journal: bool,
    /// Afterwards, time tracing records against a scan. It needs labels.
    pub traces: bool,
}

impl MqTarget {
    /// Runs `load`, unless `interrupt` comes first, and checks that all that was acknowledged is stored.
    pub async fn measure(&self, load: &Load, interrupt: impl Future) -> Result<Report> {
        self.in_own_streams(load, interrupt, async |streams| {
            self.publish_and_check(load, streams).await
        })
        .await
    }

    /// Runs `load`, and then has `target` catch up with the first stream.
    pub async fn measure_catch_up(
        &self,
        load: &Load,
        target: &Client,
        interrupt: impl Future,
    ) -> Result<Report> {
        self.in_own_streams(load, interrupt, async |streams| {
            let report = self.publish_and_check(load, streams).await?;
            Ok(Report {
                catch_up_records_per_second: Some(
                    crate::catch_up::measure(&self.client, target, &streams[0]).await?,
                ),
                ..report
            })
        })
        .await
    }

    /// Stores `backlog` in the first stream, drains it, and checks that all of it was acknowledged.
    pub async fn measure_drain(
        &self,
        load: &Load,
        backlog: Backlog,
        interrupt: impl Future,
    ) -> Result<Report> {
        self.in_own_streams(load, interrupt, async |streams| {
            self.drain_and_check(load, backlog, &streams[0]).await
        })
        .await
    }

    async fn in_own_streams(
        &self,
        load: &Load,
        interrupt: impl Future,
        measure: impl AsyncFnOnce(&[String]) -> Result<Report>,
    ) -> Result<Report> {
        let (run_id, mut streams) = (fastrand::u32(..), Vec::new());
        let work = async {
            // A long run stores more than the default size limit, which refuses.
            let settings = StreamSettings::default()
                .max_record_bytes(load.record_bytes.max(1) as u64)
                .when_full(WhenFull::DropOldest);
            for name in (0..self.streams).map(|number| format!("mq-bench-{run_id:08x}-{number}")) {
                streams.push(self.client.create_stream(&name, &settings).await?.name);
            }
            self.client.go_to_leader_of(&streams[0]).await;
            measure(&streams).await
        };
        let outcome = tokio::select! {
            outcome = work => outcome,
            _ = interrupt => Err(anyhow::anyhow!("interrupted")),
        };
        let mut cleanup = Ok(());
        for name in &streams {
            cleanup = cleanup.and(
                self.client
                    .delete_stream(name)
                    .await
                    .with_context(|| format!("cannot delete {name}")),
            );
        }
        outcome.and_then(|report| cleanup.map(|()| report))
    }

    fn batch_body(&self, records: &[String]) -> String {
        format!(
            r#"{{"durability_mode":"{}","records":[{}]}}"#,
            self.durability_mode,
            records.join(",")
        )
    }

    async fn publish_in_sessions(&self, load: &Load, streams: &[String]) -> Result<Report> {
        let record = format!(r#"{{"payload":"{}"}}"#, load.payload());
        let (endpoint, body) = (Endpoint::of(self)?, self.batch_body(&vec![record; load.batch]));
        let mut publishers = Vec::new();
        for stream in streams.iter().cycle().take(load.connections) {
            publishers.push(SessionPublisher::open(&endpoint, stream, &body).await?);
        }
        run(load, publishers).await
    }

    async fn publish_in_requests(&self, load: &Load, streams: &[String]) -> Result<Report> {
        let (endpoint, record) = (
            Endpoint::of(self)?,
            format!(r#"{}"payload":"{}""#, if self.labels { LABELS } else { "" }, load.payload()),
        );
        let (route, body) = match load.batch {
            1 => {
                ("records", format!(r#"{{"durability_mode":"{}",{record}}}"#, self.durability_mode))
            }
            batch => ("records/batch", self.batch_body(&vec![format!("{{{record}}}"); batch])),
        };
        let requests: Arc<[_]> =
            streams.iter().map(|name| endpoint.encode(&format!("{name}/{route}"), &body)).collect();
        let mut publishers = Vec::new();
        for _ in 0..load.connections {
            publishers.push(HttpPublisher {
                connection: endpoint.connect().await?,
                requests: Arc::clone(&requests),
                hammers: self.hammers,
                labels: self.labels,
            });
        }
        run(load, publishers).await
    }

    async fn publish_and_check(&self, load: &Load, streams: &[String]) -> Result<Report> {
        let report = match self.sessions {
            true => self.publish_in_sessions(load, streams).await?,
            false => self.publish_in_requests(load, streams).await?,
        };
        let mut stored = 0;
        for name in streams {
            stored +=
                self.client.stream(name).await?.offsets.iter().map(|it| it.end_offset).sum::<u64>();
        }
        ensure!(
            stored == report.records,
            "{} records were acknowledged, but {stored} were stored",
            report.records
        );
        Ok(report)
    }

    async fn drain_and_check(&self, load: &Load, backlog: Backlog, stream: &str) -> Result<Report> {
        let (endpoint, subscription) =
            (Endpoint::of(self)?, self.client.subscription(stream, SUBSCRIPTION));
        let room = (load.connections * load.batch).clamp(10_000, 100_000) as u32;
        let mut settings = SubscriptionSettings::default().max_in_flight(room);
        settings.journal_retention =
            (!backlog.has_journal).then(|| RetentionSettings::default().max_bytes(0));
        subscription.put(&settings).await?;
        self.fill(&endpoint, load, backlog, stream).await?;
        let (numbers, endpoint) = (0..load.connections, &endpoint);
        let mut report = if self.sessions {
            let workers = numbers.map(|it| SessionWorker::open(endpoint, stream, it, load.batch));
            drain(load, backlog.rounds, try_join_all(workers).await?).await?
        } else {
            let workers = numbers.map(|it| HttpWorker::connect(endpoint, stream, it, load.batch));
            drain(load, backlog.rounds, try_join_all(workers).await?).await?
        };
        let info = subscription.info().await?;
        ensure!(
            (info.acked, info.ready, info.delayed) == (report.records, 0, backlog.delayed),
            "{} records were drained, but the broker counts {} acked, {} ready and {} delayed",
            report.records,
            info.acked,
            info.ready,
            info.delayed
        );
        if backlog.traces {
            report.trace = Some(trace::measure(&self.client, stream, report.records).await?);
        }
        Ok(report)
    }

    async fn fill(
        &self,
        endpoint: &Endpoint,
        load: &Load,
        backlog: Backlog,
        stream: &str,
    ) -> Result<()> {
        let (mut connection, payload) = (endpoint.connect().await?, load.payload());
        let delayed_by = |round| {
            (u128::from(backlog.delayed) * u128::from(round) / u128::from(backlog.rounds)) as u64
        };
        for round in 0..backlog.rounds {
            let record = |number| {
                let labels = if self.labels {
                    LABELS.replace("@-----------", &trace::message_id(number))
                } else {
                    String::new()
                };
                format!(r#"{{{labels}"payload":"{payload}"}}"#)
            };
            let mut records: Vec<_> =
                (round * load.batch as u64..).take(load.batch).map(record).collect();
            records.extend((delayed_by(round)..delayed_by(round + 1)).map(|_| {
                format!(
                    r#"{{"payload":"{payload}","delay_ms":{}}}"#,
                    fastrand::u64(HOUR_MS..2 * HOUR_MS)
                )
            }));
            connection
                .exchange(
                    &endpoint
                        .encode(&format!("{stream}/records/batch"), &self.batch_body(&records)),
                )
                .await?;
        }
        Ok(())
    }
}

struct HttpPublisher {
    connection: Connection,
    /// One for each stream.
    requests: Arc<[String]>,
    hammers: bool,
    labels: bool,
}

impl Publisher for HttpPublisher {
    async fn publish(&mut self) -> Result<()> {
        let mut request = Cow::from(&self.requests[fastrand::usize(..self.requests.len())]);
        if self.labels {
            let mut bytes = request.as_bytes().to_vec();
            for at in memchr::memchr_iter(b'@', request.as_bytes()) {
                let random = fastrand::u64(..);
                (0..12).for_each(|digit| {
                    bytes[at + digit] = b'A' + (random >> (4 * digit) & 15) as u8
                });
            }
            request = String::from_utf8(bytes)?.into();
        }
        loop {
            match self.connection.attempt(&request).await? {
                (201, _) => return Ok(()),
                (429, _) if self.hammers => {}
                (_, body) => bail!("a publish was refused: {}", String::from_utf8_lossy(body)),
            }
        }
    }
}

struct HttpWorker {
    connection: Connection,
    endpoint: Endpoint,
    path: String,
    consumer: usize,
    batch: usize,
    /// The delivery ids of the last round, as the inside of a JSON array.
    held: String,
}

impl HttpWorker {
    async fn connect(
        endpoint: &Endpoint,
        stream: &str,
        consumer: usize,
        batch: usize,
    ) -> Result<Self> {
        let (connection, path) =
            (endpoint.connect().await?, format!("{stream}/subscriptions/{SUBSCRIPTION}"));
        Ok(Self {
            connection,
            endpoint: endpoint.clone(),
            path,
            consumer,
            batch,
            held: String::new(),
        })
    }

    /// Acknowledges what it holds, and gives the answer with the number of its deliveries.
    async fn take(&mut self, wait_ms: u64) -> Result<(&[u8], usize)> {
        let body = format!(
            r#"{{"consumer_id":"{}","max_records":{},"wait_ms":{wait_ms},"ack":[{}]}}"#,
            self.consumer, self.batch, self.held
        );
        let answer = self
            .connection
            .exchange(&self.endpoint.encode(&format!("{}/receive", self.path), &body))
            .await?;
        self.held.clear();
        Ok((answer, list_delivery_ids(answer, &mut self.held)?))
    }
}

/// Adds those in `json` to the inside of a JSON array, and gives their number.
fn list_delivery_ids(json: &[u8], list: &mut String) -> Result<usize> {
    const FIELD: &[u8] = br#""delivery_id":"#;
    let mut count = 0;
    for rest in memchr::memmem::find_iter(json, FIELD).map(|start| &json[start + FIELD.len()..]) {
        list.push_str(if list.is_empty() { "" } else { "," });
        list.push_str(str::from_utf8(&rest[..memchr::memchr(b',', rest).unwrap_or(0)])?);
        count += 1;
    }
    Ok(count)
}

impl Worker for HttpWorker {
    async fn next_round(&mut self) -> Result<()> {
        let count = self.take(0).await?.1;
        ensure!(count == self.batch, "a worker asked for {} records and got {count}", self.batch);
        Ok(())
    }

    async fn finish(&mut self) -> Result<()> {
        let body = format!(r#"{{"delivery_ids":[{}]}}"#, self.held);
        self.connection
            .exchange(&self.endpoint.encode(&format!("{}/ack", self.path), &body))
            .await
            .map(drop)
    }
}
