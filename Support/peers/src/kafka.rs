//! librdkafka, as kcat has it, producing to mq's Kafka listener.

use std::{fs, path::Path, process::Command, time::Instant};

use anyhow::{Result, ensure};
use mq_bench::{Load, Report};
use mq_client::{Client, StreamSettings};

const RECORDS: usize = 3_000_000;
const STREAM: &str = "bench-kafka";

/// The time is that of the whole process, which reads its records from a file.
pub async fn measure(client: &Client, address: &str, work: &Path, load: &Load) -> Result<Report> {
    let input = work.join("records");
    fs::write(&input, (load.payload() + "\n").repeat(RECORDS))?;
    client.create_stream(STREAM, &StreamSettings::default()).await?;
    crate::sync_disks()?;
    let started = Instant::now();
    let status = Command::new("kcat")
        .args(["-P", "-b", address, "-t", STREAM, "-X", "acks=all", "-l"])
        .arg(&input)
        .status()?;
    let (seconds, records) =
        (started.elapsed().as_secs_f64(), client.stream(STREAM).await?.records);
    ensure!(
        status.success() && records == RECORDS as u64,
        "kcat ended with {status}, and {records} records were stored"
    );
    client.delete_stream(STREAM).await?;
    fs::remove_file(input)?;
    Ok(Report { records, records_per_second: records as f64 / seconds, ..Report::default() })
}
