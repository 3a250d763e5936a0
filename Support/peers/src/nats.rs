//! Publishes to a JetStream stream with file storage and otherwise its defaults.

use anyhow::{Context, Result, bail, ensure};
use mq_bench::{Load, Publisher, Report, Wire};

const STREAM: &str = "bench";

struct Nats {
    wire: Wire,
    inbox: String,
    round: Vec<u8>,
    batch: usize,
}

impl Nats {
    async fn connect(address: &str, inbox: String) -> Result<Self> {
        let mut wire = Wire::connect(address).await?;
        wire.line().await?;
        wire.send(format!("CONNECT {{\"verbose\":false}}\r\nSUB {inbox} 1\r\n").as_bytes()).await?;
        Ok(Self { wire, inbox, round: Vec::new(), batch: 0 })
    }

    fn encode(&self, subject: &str, payload: &str) -> String {
        format!("PUB {subject} {} {}\r\n{payload}\r\n", self.inbox, payload.len())
    }

    async fn reply(&mut self) -> Result<&[u8]> {
        let length: usize = loop {
            match self.wire.line().await? {
                b"PING" => self.wire.send(b"PONG\r\n").await?,
                line if line.starts_with(b"MSG ") => {
                    break str::from_utf8(line)?.rsplit(' ').next().unwrap_or_default().parse()?;
                }
                line if line.starts_with(b"-ERR") => {
                    bail!("NATS said {}", String::from_utf8_lossy(line))
                }
                _ => {}
            }
        };
        let reply = self.wire.take(length + 2).await?;
        ensure!(
            !reply.starts_with(b"{\"error\""),
            "JetStream said {}",
            String::from_utf8_lossy(reply)
        );
        Ok(reply)
    }

    async fn manage(&mut self, verb: &str, request: &str) -> Result<serde_json::Value> {
        self.wire
            .send(self.encode(&format!("$JS.API.STREAM.{verb}.{STREAM}"), request).as_bytes())
            .await?;
        let reply: serde_json::Value = serde_json::from_slice(self.reply().await?)?;
        ensure!(reply.get("error").is_none(), "JetStream said {reply}");
        Ok(reply)
    }
}

impl Publisher for Nats {
    async fn publish(&mut self) -> Result<()> {
        self.wire.send(&self.round).await?;
        for _ in 0..self.batch {
            self.reply().await?;
        }
        Ok(())
    }
}

pub async fn measure(address: &str, load: &Load) -> Result<Report> {
    let mut admin = Nats::connect(address, "admin".into()).await?;
    admin
        .manage(
            "CREATE",
            &format!(r#"{{"name":"{STREAM}","subjects":["{STREAM}"],"storage":"file"}}"#),
        )
        .await?;
    let mut publishers = Vec::new();
    for number in 0..load.connections {
        let nats = Nats::connect(address, format!("ack.{number}")).await?;
        publishers.push(Nats {
            round: nats.encode(STREAM, &load.payload()).repeat(load.batch).into(),
            batch: load.batch,
            ..nats
        });
    }
    let report = mq_bench::run(load, publishers).await?;
    let stored = admin.manage("INFO", "").await?["state"]["messages"]
        .as_u64()
        .context("JetStream gave no count")?;
    admin.manage("DELETE", "").await?;
    ensure!(
        stored == report.records,
        "JetStream acknowledged {} records and stored {stored}",
        report.records
    );
    Ok(report)
}
