//! Aims a load at an mq broker, in streams of its own that it deletes afterwards.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use mq_client::{Client, DurabilityMode, StreamSettings};

use crate::{Load, Publisher, Report, Wire, run};

#[derive(Clone, Debug)]
pub struct MqTarget {
    pub client: Client,
    pub durability_mode: DurabilityMode,
    /// How many streams to spread the load over.
    pub streams: usize,
}

impl MqTarget {
    /// Runs `load`, unless `interrupt` comes first, and checks that all that was acknowledged is stored.
    pub async fn measure(&self, load: &Load, interrupt: impl Future) -> Result<Report> {
        let (run_id, mut streams) = (fastrand::u32(..), Vec::new());
        let work = async {
            let settings =
                StreamSettings::default().max_record_bytes(load.record_bytes.max(1) as u64);
            for name in (0..self.streams).map(|number| format!("mq-bench-{run_id:08x}-{number}")) {
                streams.push(self.client.create_stream(&name, &settings).await?.name);
            }
            self.run_and_check(load, &streams).await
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

    async fn run_and_check(&self, load: &Load, streams: &[String]) -> Result<Report> {
        let url = url::Url::parse(&self.client.url())?;
        let address = format!(
            "{}:{}",
            url.host_str().unwrap_or_default(),
            url.port_or_known_default().unwrap_or(80)
        );
        let (record, mode) = (format!(r#""payload":"{}""#, load.payload()), self.durability_mode);
        let (route, body) = match load.batch {
            1 => ("records", format!(r#"{{"durability_mode":"{mode}",{record}}}"#)),
            batch => {
                let records = vec![format!("{{{record}}}"); batch].join(",");
                (
                    "records/batch",
                    format!(r#"{{"durability_mode":"{mode}","records":[{records}]}}"#),
                )
            }
        };
        let rest = format!(
            "/{route} HTTP/1.1\r\nHost: {address}\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        let requests: Arc<[_]> =
            streams.iter().map(|name| format!("POST /v1/streams/{name}{rest}")).collect();
        let mut publishers = Vec::new();
        for _ in 0..load.connections {
            publishers.push(HttpPublisher {
                wire: Wire::connect(&address).await?,
                requests: Arc::clone(&requests),
            });
        }

        let report = run(load, publishers).await?;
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
}

struct HttpPublisher {
    wire: Wire,
    /// One for each stream.
    requests: Arc<[String]>,
}

impl Publisher for HttpPublisher {
    async fn publish(&mut self) -> Result<()> {
        self.wire.send(self.requests[fastrand::usize(..self.requests.len())].as_bytes()).await?;
        let is_stored = self.wire.line().await?.starts_with(b"HTTP/1.1 201");
        let mut body_bytes = 0;
        while let header @ [_, ..] = self.wire.line().await? {
            if let Some((name, value)) = header.split_at_checked("content-length:".len())
                && name.eq_ignore_ascii_case(b"content-length:")
            {
                body_bytes = str::from_utf8(value)?.trim().parse()?;
            }
        }
        let body = self.wire.take(body_bytes).await?;
        ensure!(is_stored, "a publish was refused: {}", String::from_utf8_lossy(body));
        Ok(())
    }
}
