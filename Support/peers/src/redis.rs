//! Publishes to a Redis stream with pipelined `XADD`.

use anyhow::{Result, bail, ensure};
use mq_bench::{Load, Publisher, Report, Wire};

const STREAM: &str = "bench";

struct Redis {
    wire: Wire,
    round: Vec<u8>,
    batch: usize,
}

fn encode(words: &[&str]) -> String {
    words.iter().fold(format!("*{}\r\n", words.len()), |all, word| {
        format!("{all}${}\r\n{word}\r\n", word.len())
    })
}

/// Takes a reply that is a number or one string, and gives the number or the string's length.
async fn reply(wire: &mut Wire) -> Result<u64> {
    match wire.line().await? {
        [b':', number @ ..] => Ok(str::from_utf8(number)?.parse()?),
        [b'$', length @ ..] => {
            let length = str::from_utf8(length)?.parse()?;
            wire.take(length as usize + 2).await?;
            Ok(length)
        }
        other => bail!("Redis said {}", String::from_utf8_lossy(other)),
    }
}

impl Publisher for Redis {
    async fn publish(&mut self) -> Result<()> {
        self.wire.send(&self.round).await?;
        for _ in 0..self.batch {
            reply(&mut self.wire).await?;
        }
        Ok(())
    }
}

pub async fn measure(address: &str, load: &Load) -> Result<Report> {
    let round = encode(&["XADD", STREAM, "*", "p", &load.payload()]).repeat(load.batch);
    let mut publishers = Vec::new();
    for _ in 0..load.connections {
        publishers.push(Redis {
            wire: Wire::connect(address).await?,
            round: round.clone().into(),
            batch: load.batch,
        });
    }
    let report = mq_bench::run(load, publishers).await?;
    let mut admin = Wire::connect(address).await?;
    admin.send((encode(&["XLEN", STREAM]) + &encode(&["DEL", STREAM])).as_bytes()).await?;
    let stored = reply(&mut admin).await?;
    reply(&mut admin).await?;
    ensure!(
        stored == report.records,
        "Redis acknowledged {} records and stored {stored}",
        report.records
    );
    Ok(report)
}
