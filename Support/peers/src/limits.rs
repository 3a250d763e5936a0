//! What the disk and the HTTP stack can do with no broker in the way.

use std::{
    convert::Infallible,
    fs::File,
    os::unix::fs::FileExt,
    path::Path,
    sync::mpsc,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use hyper::{Response, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use mq_bench::{Load, Publisher, Report, Wire};
use tokio::net::TcpListener;

const FILE_BYTES: u64 = 64 << 20;
/// About what one commit holds when four connections each send 100 records of 1 KiB.
const GROUP_BYTES: u64 = 256 << 10;
const GROUPS_A_CHECKPOINT: u64 = 64;

/// How many times a second `bytes` can be written over a file's old content and synced, as the command log does.
pub fn syncs_per_second(work: &Path, bytes: usize) -> Result<f64> {
    let (path, block) = (work.join("disk"), vec![1; bytes]);
    let file = File::create(&path)?;
    file.write_all_at(&vec![0; FILE_BYTES as usize], 0).and_then(|()| file.sync_all())?;
    let (started, mut count) = (Instant::now(), 0);
    while started.elapsed() < Duration::from_secs(2) {
        file.write_all_at(&block, count * bytes as u64 % FILE_BYTES)
            .and_then(|()| file.sync_data())?;
        count += 1;
    }
    let rate = count as f64 / started.elapsed().as_secs_f64();
    Ok(std::fs::remove_file(path).map(|()| rate)?)
}

/// The median bytes a second of two ways to store large records. mq syncs them in its log, and
/// writes them to a segment behind that. The other way syncs the segment, and then a short log entry.
pub fn writing_twice_and_once(work: &Path, runs: u8) -> Result<[f64; 2]> {
    let mut rates = [Vec::new(), Vec::new()];
    for _ in 0..runs {
        rates[0].push(store_groups(work, true)?);
        rates[1].push(store_groups(work, false)?);
    }
    Ok(rates.map(|mut all| {
        all.sort_by(f64::total_cmp);
        all[all.len() / 2]
    }))
}

fn store_groups(work: &Path, is_twice: bool) -> Result<f64> {
    let (paths, group) = ([work.join("log"), work.join("segment")], &vec![1; GROUP_BYTES as usize]);
    let (log, segment) = (File::create(&paths[0])?, &File::create(&paths[1])?);
    log.write_all_at(&vec![0; FILE_BYTES as usize], 0).and_then(|()| log.sync_all())?;
    let (started, groups) = (Instant::now(), 8 * FILE_BYTES / GROUP_BYTES);
    let (logged, to_write) = mpsc::sync_channel::<u64>(GROUPS_A_CHECKPOINT as usize);
    std::thread::scope(|scope| {
        let behind = scope.spawn(move || {
            for number in to_write {
                segment.write_all_at(group, number * GROUP_BYTES)?;
                if number.is_multiple_of(GROUPS_A_CHECKPOINT) {
                    segment.sync_data()?;
                }
            }
            segment.sync_data()
        });
        for number in 0..groups {
            if is_twice {
                log.write_all_at(group, number * GROUP_BYTES % FILE_BYTES)
                    .and_then(|()| log.sync_data())?;
                logged.send(number)?;
            } else {
                segment
                    .write_all_at(group, number * GROUP_BYTES)
                    .and_then(|()| segment.sync_data())?;
                log.write_all_at(&group[..4096], number * 4096).and_then(|()| log.sync_data())?;
            }
        }
        drop(logged);
        anyhow::Ok(behind.join().map_err(|_| anyhow!("the writer panicked"))??)
    })?;
    let rate = (groups * GROUP_BYTES) as f64 / started.elapsed().as_secs_f64();
    Ok(paths.iter().try_for_each(std::fs::remove_file).map(|()| rate)?)
}

struct Caller(Wire, String);

impl Publisher for Caller {
    async fn publish(&mut self) -> Result<()> {
        self.0.send(self.1.as_bytes()).await?;
        while !self.0.line().await?.is_empty() {}
        Ok(())
    }
}

/// hyper on tokio's threads, as in mq, answering each request with nothing.
pub async fn bare_http(load: &Load) -> Result<Report> {
    let (runtime, socket) =
        (tokio::runtime::Runtime::new()?, std::net::TcpListener::bind("127.0.0.1:0")?);
    let (address, mut callers) = (socket.local_addr()?.to_string(), Vec::new());
    socket.set_nonblocking(true)?;
    runtime.spawn(async move {
        let socket = TcpListener::from_std(socket)?;
        while let Ok((stream, _)) = socket.accept().await {
            let nothing =
                service_fn(|_| async { Ok::<_, Infallible>(Response::new(String::new())) });
            stream.set_nodelay(true)?;
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), nothing));
        }
        anyhow::Ok(())
    });
    let request = format!(
        "POST / HTTP/1.1\r\nHost: {address}\r\nContent-Length: {}\r\n\r\n{}",
        load.record_bytes,
        load.payload()
    );
    let report = async {
        for _ in 0..load.connections {
            callers.push(Caller(Wire::connect(&address).await?, request.clone()));
        }
        mq_bench::run(load, callers).await
    }
    .await;
    runtime.shutdown_background();
    report
}
