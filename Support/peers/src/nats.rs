//! A JetStream stream with file storage, a pull consumer, and otherwise their defaults.

use anyhow::{Context, Result, bail, ensure};
use mq_bench::{Load, Publisher, Report, Wire, Worker};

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

    /// The next message. If `acks` is given, an acknowledgement of the message is added to it.
    async fn reply(&mut self, mut acks: Option<&mut String>) -> Result<&[u8]> {
        let length: usize = loop {
            match self.wire.line().await? {
                b"PING" => self.wire.send(b"PONG\r\n").await?,
                line if line.starts_with(b"MSG ") => {
                    let mut words = str::from_utf8(line)?.rsplit(' ');
                    let length = words.next().unwrap_or_default().parse()?;
                    if let Some(acks) = &mut acks {
                        acks.extend(["PUB ", words.next().unwrap_or_default(), " 0\r\n\r\n"]);
                    }
                    break length;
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

    async fn manage(&mut self, call: &str, request: &str) -> Result<serde_json::Value> {
        self.wire.send(self.encode(&format!("$JS.API.{call}"), request).as_bytes()).await?;
        let reply: serde_json::Value = serde_json::from_slice(self.reply(None).await?)?;
        ensure!(reply.get("error").is_none(), "JetStream said {reply}");
        Ok(reply)
    }
}

impl Publisher for Nats {
    async fn publish(&mut self) -> Result<()> {
        self.wire.send(&self.round).await?;
        for _ in 0..self.batch {
            self.reply(None).await?;
        }
        Ok(())
    }
}

struct Puller {
    nats: Nats,
    acks: String,
}

impl Worker for Puller {
    async fn next_round(&mut self) -> Result<()> {
        let pull = format!("$JS.API.CONSUMER.MSG.NEXT.{STREAM}.{STREAM}");
        self.acks += &self.nats.encode(&pull, &self.nats.batch.to_string());
        self.nats.wire.send(self.acks.as_bytes()).await?;
        self.acks.clear();
        for _ in 0..self.nats.batch {
            self.nats.reply(Some(&mut self.acks)).await?;
        }
        Ok(())
    }

    async fn finish(&mut self) -> Result<()> {
        self.nats.wire.send(self.acks.as_bytes()).await?;
        self.nats.consumer_info().await.map(drop)
    }
}

impl Nats {
    async fn with_stream(address: &str, replicas: u32) -> Result<Self> {
        let mut admin = Self::connect(address, "admin".into()).await?;
        let settings = format!(
            r#"{{"name":"{STREAM}","subjects":["{STREAM}"],"storage":"file","num_replicas":{replicas}}}"#
        );
        admin.manage(&format!("STREAM.CREATE.{STREAM}"), &settings).await?;
        Ok(admin)
    }

    async fn for_load(address: &str, number: usize, load: &Load) -> Result<Self> {
        let nats = Self::connect(address, format!("inbox.{number}")).await?;
        Ok(Self {
            round: nats.encode(STREAM, &load.payload()).repeat(load.batch).into(),
            batch: load.batch,
            ..nats
        })
    }

    async fn add_consumer(&mut self, config: &str) -> Result<()> {
        let settings = format!(
            r#"{{"stream_name":"{STREAM}","config":{{"durable_name":"{STREAM}",{config}}}}}"#
        );
        self.manage(&format!("CONSUMER.DURABLE.CREATE.{STREAM}.{STREAM}"), &settings)
            .await
            .map(drop)
    }

    async fn consumer_info(&mut self) -> Result<serde_json::Value> {
        self.manage(&format!("CONSUMER.INFO.{STREAM}.{STREAM}"), "").await
    }
}

pub async fn is_formed(address: &str) -> Result<bool> {
    let mut admin = Nats::with_stream(address, 3).await?;
    Ok(admin.manage(&format!("STREAM.DELETE.{STREAM}"), "").await?["success"] == true)
}

pub async fn create_stream(address: &str, replicas: u32) -> Result<()> {
    Nats::with_stream(address, replicas).await.map(drop)
}

/// The stream's leader, once both its followers are up to date.
pub async fn settled_leader(address: &str) -> Result<String> {
    let info = Nats::connect(address, "admin".into())
        .await?
        .manage(&format!("STREAM.INFO.{STREAM}"), "")
        .await?;
    ensure!(
        [0, 1].iter().all(|it| info["cluster"]["replicas"][it]["current"] == true),
        "a follower is behind"
    );
    Ok(info["cluster"]["leader"].as_str().context("there is no leader")?.to_owned())
}

pub async fn publish_one(address: &str) -> Result<()> {
    let nats = Nats::connect(address, "one".into()).await?;
    Nats { round: nats.encode(STREAM, "x").into(), batch: 1, ..nats }.publish().await
}

/// `nodes` are each one's name and address. The stream is on all, and the load goes to its leader.
pub async fn measure(nodes: &[(&str, &str)], load: &Load) -> Result<Report> {
    let mut admin = Nats::with_stream(nodes[0].1, nodes.len() as u32).await?;
    let info = admin.manage(&format!("STREAM.INFO.{STREAM}"), "").await?;
    let leads = |name| nodes.len() == 1 || info["cluster"]["leader"] == name;
    let (_, address) = nodes.iter().find(|it| leads(it.0)).context("there is no leader")?;
    let mut publishers = Vec::new();
    for number in 0..load.connections {
        publishers.push(Nats::for_load(address, number, load).await?);
    }
    let report = mq_bench::run(load, publishers).await?;
    let info = admin.manage(&format!("STREAM.INFO.{STREAM}"), "").await?;
    let stored = info["state"]["messages"].as_u64().context("JetStream gave no count")?;
    admin.manage(&format!("STREAM.DELETE.{STREAM}"), "").await?;
    ensure!(
        stored == report.records,
        "JetStream acknowledged {} records and stored {stored}",
        report.records
    );
    Ok(report)
}

pub async fn measure_drain(address: &str, load: &Load, rounds: u64) -> Result<Report> {
    let (mut admin, mut workers) = (Nats::with_stream(address, 1).await?, Vec::new());
    admin.add_consumer(r#""ack_policy":"explicit","max_ack_pending":10000"#).await?;
    for number in 0..load.connections {
        workers.push(Puller {
            nats: Nats::for_load(address, number, load).await?,
            acks: String::new(),
        });
    }
    for _ in 0..rounds {
        workers[0].nats.publish().await?;
    }
    crate::sync_disks()?;
    let report = mq_bench::drain(load, rounds, workers).await?;
    let is_drained =
        async || Ok(admin.consumer_info().await?["ack_floor"]["stream_seq"] == report.records);
    crate::wait_until("JetStream has taken in every ack", is_drained).await?;
    admin.manage(&format!("STREAM.DELETE.{STREAM}"), "").await?;
    Ok(report)
}

/// A pull consumer that takes no acks, which is how a stream is read again.
impl Worker for Nats {
    async fn next_round(&mut self) -> Result<()> {
        self.wire
            .send(
                self.encode(
                    &format!("$JS.API.CONSUMER.MSG.NEXT.{STREAM}.{STREAM}"),
                    &self.batch.to_string(),
                )
                .as_bytes(),
            )
            .await?;
        for _ in 0..self.batch {
            self.reply(None).await?;
        }
        Ok(())
    }

    async fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}

pub async fn measure_replay(address: &str, load: &Load, rounds: u64) -> Result<Report> {
    let (mut admin, mut reader) =
        (Nats::with_stream(address, 1).await?, Nats::for_load(address, 0, load).await?);
    for _ in 0..rounds {
        reader.publish().await?;
    }
    admin.add_consumer(r#""ack_policy":"none""#).await?;
    let report = mq_bench::drain(load, rounds, vec![reader]).await?;
    admin.manage(&format!("STREAM.DELETE.{STREAM}"), "").await.map(|_| report)
}
