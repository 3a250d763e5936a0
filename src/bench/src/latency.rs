//! An open-loop load: records are due at a fixed rate, and each is timed from when it was due until a consumer has it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use hdrhistogram::Histogram;
use tokio::sync::Notify;

use crate::{Load, Report};

const DIGITS: usize = 12;
const SHORTEST_BEAT: Duration = Duration::from_micros(50);

pub trait Sender: Send + 'static {
    /// Succeeds once all are acknowledged.
    fn send(&mut self, payloads: &[String]) -> impl Future<Output = Result<()>> + Send;
}

pub trait Receiver: Send + 'static {
    /// Acknowledges what it got before, and waits for more. The bytes hold whole payloads, and no other `@`.
    fn receive(&mut self) -> impl Future<Output = Result<&[u8]>> + Send;
}

/// Wakes a sender each period, for as long as there are any. The runtime's own timers would add
/// a millisecond or two to every record.
fn metronome(start: Instant, period: Duration) -> Arc<Notify> {
    let beat = Arc::new(Notify::new());
    let weak = Arc::downgrade(&beat);
    std::thread::spawn(move || {
        while let Some(beat) = weak.upgrade() {
            let next = period * (start.elapsed().div_duration_f64(period) as u32 + 1);
            std::thread::sleep(next.saturating_sub(start.elapsed()));
            beat.notify_one();
        }
    });
    beat
}

/// A sender that is free takes all that are due, so a slow broker can't lower the rate.
async fn offer(
    mut sender: impl Sender,
    load: Load,
    (start, period): (Instant, Duration),
    (next, beat): (&AtomicU64, &Notify),
    total: u64,
) -> Result<()> {
    let payload = load.payload();
    let filler =
        payload.get(DIGITS + 1..).context("a record needs 13 bytes to carry its number")?;
    while next.load(Relaxed) < total {
        beat.notified().await;
        let due = total
            .min(start.elapsed().div_duration_f64(period) as u64 + 1)
            .min(next.load(Relaxed) + 1000);
        let payloads: Vec<_> = (next.fetch_max(due, Relaxed)..due)
            .map(|number| format!("@{number:0DIGITS$}{filler}"))
            .collect();
        if !payloads.is_empty() {
            sender.send(&payloads).await?;
        }
    }
    Ok(())
}

pub async fn latency(
    load: &Load,
    per_second: u32,
    senders: Vec<impl Sender>,
    mut receiver: impl Receiver,
) -> Result<Report> {
    let (start, period, next) =
        (Instant::now(), Duration::from_secs(1) / per_second, AtomicU64::new(0));
    let beat = metronome(start, period.max(SHORTEST_BEAT));
    let [warm_up, total] =
        [load.warm_up, load.warm_up + load.duration].map(|it| it.div_duration_f64(period) as u64);
    ensure!(u32::try_from(total).is_ok(), "the run has too many records; shorten it");
    let offers = senders
        .into_iter()
        .map(|sender| offer(sender, *load, (start, period), (&next, &beat), total));
    let receiving = async {
        let (mut latencies_us, mut received) = (Histogram::new(3)?, 0);
        while received < total {
            let (bytes, now) = (receiver.receive().await?, start.elapsed());
            for at in memchr::memchr_iter(b'@', bytes) {
                let number: u32 = str::from_utf8(&bytes[at + 1..][..DIGITS])?.parse()?;
                received += 1;
                if u64::from(number) >= warm_up {
                    latencies_us.record(now.saturating_sub(period * number).as_micros() as u64)?;
                }
            }
        }
        Ok(Report::new(
            &Load { batch: 1, ..*load },
            total,
            &latencies_us,
            start.elapsed() - load.warm_up,
        ))
    };
    let both =
        futures_util::future::try_join(futures_util::future::try_join_all(offers), receiving);
    Ok(tokio::time::timeout(load.duration + Duration::from_secs(60), both)
        .await
        .context("the broker stopped delivering")??
        .1)
}
