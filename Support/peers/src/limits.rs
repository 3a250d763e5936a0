//! What the disk and the HTTP stack can do with no broker in the way.

use std::{
    convert::Infallible,
    fs::File,
    os::unix::fs::FileExt,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::Result;
use hyper::{Response, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use mq_bench::{Load, Publisher, Report, Wire};
use tokio::net::TcpListener;

const FILE_BYTES: u64 = 64 << 20;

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
