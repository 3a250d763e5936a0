//! The life of the process: start, serve, and stop cleanly on a signal.

use std::{
    io::{self, IsTerminal, Write},
    net::SocketAddr,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use mq_actors::{Broker, OpenError, StoreError};
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    ServeArgs,
    app::App,
    config::Config,
    http::{Front, Listener},
    routes,
};

/// Together these keep a shutdown within the 10 s that service managers commonly allow.
const DRAIN_DEADLINE: Duration = Duration::from_secs(4);
const SYNC_DEADLINE: Duration = Duration::from_secs(5);
/// Also bounds the pages that are being read from disk at once.
const DISK_THREADS: usize = 8;

#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    #[error("cannot use the config file {path:?}: {problem}")]
    Config { path: PathBuf, problem: String },
    #[error(
        "auth mode insecure-local asks for no credentials, so it listens only on loopback and not \
         on {0}; use --listen 127.0.0.1:{port}", port = .0.port()
    )]
    NotLoopback(SocketAddr),
    #[error(
        "cannot listen on {address}: {cause}; stop what is using the port, or choose another with --listen"
    )]
    Listen { address: SocketAddr, cause: io::Error },
    #[error(transparent)]
    Open(#[from] OpenError),
    #[error("cannot start: {0}")]
    Start(#[from] io::Error),
    #[error("the last sync failed, so the newest local-append records may be lost: {0}")]
    Stop(#[from] StoreError),
}

/// Runs the broker until SIGTERM or SIGINT.
pub fn serve(args: ServeArgs) -> Result<(), ServeError> {
    let config = args.resolve()?;
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .with_max_level(config.log_level)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        .max_blocking_threads(DISK_THREADS)
        .build()?;
    let outcome = runtime.block_on(run(Arc::new(config)));
    runtime.shutdown_background();
    outcome
}

async fn run(config: Arc<Config>) -> Result<(), ServeError> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let front = Arc::new(Front::new(&config));
    let listener = Listener::start(config.listen, &front)
        .map_err(|cause| ServeError::Listen { address: config.listen, cause })?;
    let broker = Broker::start(config.broker.clone()).await?;
    front.open(routes::router(App::new(&config, broker.clone())));

    tracing::info!(node_id = config.node_id, data_dir = ?config.broker.store.directory, "ready");
    let _ = writeln!(
        io::stdout(),
        "mq {} is listening on http://{}",
        env!("CARGO_PKG_VERSION"),
        listener.address()
    );
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }

    tracing::info!("stopping");
    let drained = listener.stop();
    broker.end_waits();
    if tokio::time::timeout(DRAIN_DEADLINE, drained).await.is_err() {
        tracing::warn!("some clients did not finish in time and were cut off");
    }
    let closed = tokio::time::timeout(SYNC_DEADLINE, broker.shut_down()).await;
    closed.unwrap_or_else(|_| {
        Err(StoreError::Unavailable("the disk did not answer in time".into()))
    })?;
    tracing::info!("stopped");
    Ok(())
}
