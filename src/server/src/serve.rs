//! The life of the process: start, serve, and stop cleanly on a signal.

use std::{
    io::{self, Write},
    net::SocketAddr,
    path::PathBuf,
    pin::pin,
    sync::Arc,
    time::Duration,
};

use futures_util::future::BoxFuture;
use mq_actors::{Broker, OpenError, StoreError};
use mq_gateway::{AuthMode, FileError, Gateway, Secrets, tls};
use mq_http::{Front, replication};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::{
    ServeArgs, allocator,
    config::Config,
    listener::{Listener, Port, Services},
    telemetry,
};

/// Together these keep a shutdown within the 10 s that service managers commonly allow.
const DRAIN_DEADLINE: Duration = Duration::from_secs(4);
const LEAVE_DEADLINE: Duration = Duration::from_millis(500);
const SYNC_DEADLINE: Duration = Duration::from_secs(5);
/// A node of a cluster goes on serving for at least this long, while its clients move to others.
const FAREWELL: Duration = Duration::from_millis(300);
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
/// Also bounds the pages that are being read at once. The archive's readers may take half.
const DISK_THREADS: usize = 24;

#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    #[error("cannot use the config file {path:?}: {problem}")]
    Config { path: PathBuf, problem: String },
    #[error(
        "auth mode insecure-local asks for no credentials, so it listens only on loopback and not \
         on {0}; use --listen 127.0.0.1:{port}, or another --auth-mode", port = .0.port()
    )]
    NotLoopback(SocketAddr),
    #[error(
        "cannot listen on {address}: {cause}; stop what is using the port, or choose another with {flag}"
    )]
    Listen { flag: &'static str, address: SocketAddr, cause: io::Error },
    #[error("{0}")]
    Settings(&'static str),
    #[error(transparent)]
    File(#[from] FileError),
    #[error("cannot use binding {name} of the config file: {problem}")]
    Binding { name: String, problem: String },
    #[error(transparent)]
    Open(#[from] OpenError),
    #[error("cannot start: {0}")]
    Start(#[from] io::Error),
    #[error("the last sync failed, so the newest local-append records may be lost: {0}")]
    Stop(#[from] StoreError),
}

/// Runs the broker until SIGTERM or SIGINT. `on_ready` is given its URL.
pub fn serve(args: ServeArgs, on_ready: impl FnOnce(String)) -> Result<(), ServeError> {
    let config = args.resolve()?;
    // For the client that exports traces. It fails only if there is one already.
    let _ = tls::provider().install_default();
    let _telemetry = telemetry::start(&config)?;
    let stop_signals = || {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        io::Result::Ok(async move {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        })
    };
    block_on(async { run(Arc::new(config), stop_signals()?, on_ready).await })
}

/// Runs the broker until `stop` ends, for a process that has its own logging.
pub fn serve_until(args: ServeArgs, stop: BoxFuture<'_, ()>) -> Result<(), ServeError> {
    block_on(run(Arc::new(args.resolve()?), stop, drop))
}

fn block_on(work: impl Future<Output = Result<(), ServeError>>) -> Result<(), ServeError> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        .max_blocking_threads(DISK_THREADS)
        .build()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}

async fn run(
    config: Arc<Config>,
    stop: impl Future<Output = ()>,
    on_ready: impl FnOnce(String),
) -> Result<(), ServeError> {
    // Taken even with nothing to reload, since it would otherwise end the process.
    let hangup = signal(SignalKind::hangup())?;
    let (http, secrets) = (Front::new(config.for_http()), Secrets::load(&config.files)?);
    let services =
        Arc::new(Services::new(http, config.kafka.clone(), secrets, config.memory_budget));
    let listen = |flag, address, port| {
        Listener::start(address, port, &services).map_err(|cause| ServeError::Listen {
            flag,
            address,
            cause,
        })
    };
    let listener = listen("--listen", config.listen, Port::Api)?;
    let admin_listener =
        config.admin_listen.map(|it| listen("--admin-listen", it, Port::Admin)).transpose()?;
    let kafka_listener =
        config.kafka_listen.map(|it| listen("--kafka-listen", it, Port::Kafka)).transpose()?;
    let amqp_listener =
        config.amqp_listen.map(|it| listen("--amqp-listen", it, Port::Amqp)).transpose()?;
    let mut stop = pin!(stop);
    let cluster = config.cluster_options(
        listener.address(),
        kafka_listener.as_ref().map(Listener::address),
        &services.secrets,
    );
    let is_clustered = cluster.is_some();
    let broker = tokio::select! {
        started = allocator::while_opening(Broker::start(&config.broker, cluster, &services.memory)) => started?,
        () = &mut stop, if is_clustered => return Ok(()),
    };
    let gateway = Arc::new(Gateway {
        broker: broker.clone(),
        settings: config.for_gateway(),
        secrets: Arc::clone(&services.secrets),
        counters: Arc::clone(&services.counters),
        memory: Arc::clone(&services.memory),
    });
    // A node that waits for a majority can say so, and refuses all that needs one.
    is_clustered.then(|| services.http.open(&gateway));
    let mut stop = pin!(async {
        tokio::select! {
            () = stop => {}
            () = broker.cluster().removed() => tracing::warn!("this node has been removed from its cluster; empty its data directory to add it again"),
        }
    });
    let begun = tokio::select! {
        outcome = begin(&config, &broker) => outcome.map(|()| true),
        () = &mut stop, if is_clustered => Ok(false),
    };
    if !matches!(begun, Ok(true)) {
        return broker.shut_down().await.map_err(Into::into).and(begun.map(drop));
    }
    tokio::spawn(allocator::return_freed_memory());
    let _ = services.gateway.set(Arc::clone(&gateway));
    if config.has_tls() || config.files.cluster_cert.is_some() || config.files.admin_key.is_some() {
        tokio::spawn(keep_secrets_fresh(Arc::clone(&gateway), hangup));
    }
    services.http.open(&gateway);
    tracing::info!(node_id = config.node_id, admin_address = admin_listener.as_ref().map(|it| it.address().to_string()), data_dir = ?config.broker.store.directory, "ready");
    let url = |it: &Listener| {
        format!("{}://{}", if config.has_tls() { "https" } else { "http" }, it.address())
    };
    let (version, console) =
        (env!("CARGO_PKG_VERSION"), url(admin_listener.as_ref().unwrap_or(&listener)));
    let others =
        [("Kafka", &kafka_listener), ("AMQP", &amqp_listener)].map(|(protocol, listener)| {
            listener
                .as_ref()
                .map(|it| format!("{protocol} clients can connect to {}\n", it.address()))
        });
    let others = String::from_iter(others.into_iter().flatten());
    let _ = io::stdout().write_all(
        format!(
            "mq {version} is listening on {}\nIts console is at {console}/console\n{others}",
            url(&listener)
        )
        .as_bytes(),
    );
    on_ready(url(&listener));
    stop.await;
    tracing::info!("stopping");
    if is_clustered {
        services.http.leave();
        tokio::join!(broker.cluster().hand_over(), tokio::time::sleep(FAREWELL));
    }
    let drained = futures_util::future::join_all(
        [listener]
            .into_iter()
            .chain(admin_listener)
            .chain(kafka_listener)
            .chain(amqp_listener)
            .map(Listener::stop),
    );
    broker.end_waits();
    if tokio::time::timeout(DRAIN_DEADLINE, drained).await.is_err() {
        tracing::warn!("some clients did not finish in time and were cut off");
    }
    let _ = tokio::time::timeout(LEAVE_DEADLINE, broker.amqp().leave()).await;
    let closed = tokio::time::timeout(SYNC_DEADLINE, broker.shut_down()).await;
    closed.unwrap_or_else(|_| {
        Err(StoreError::Unavailable("the disk did not answer in time".into()))
    })?;
    tracing::info!("stopped");
    Ok(())
}

async fn begin(config: &Config, broker: &Broker) -> Result<(), ServeError> {
    broker.begin(&config.broker).await?;
    if !can_be_administered(config, broker) {
        return Err(ServeError::Settings(
            "nobody could administer this broker; give --admin-key-file, a file with a key such as `openssl rand -hex 32` prints",
        ));
    }
    let adopted = replication::adopt_configured(broker, &config.bindings, &config.site).await;
    adopted.map_err(|(name, cause)| ServeError::Binding {
        name: name.to_string(),
        problem: cause.to_string(),
    })
}

fn can_be_administered(config: &Config, broker: &Broker) -> bool {
    let can_sign_in = |keys: usize| keys > 0 || config.auth_mode != AuthMode::ApiKey;
    // A trust file can name the built-in administrator.
    matches!(config.auth_mode, AuthMode::InsecureLocal | AuthMode::Mtls)
        || config.files.admin_key.is_some()
        || broker.with_catalog(|catalog| {
            catalog.principals().any(|it| it.is_broker_admin() && can_sign_in(it.keys.len()))
        })
}

async fn keep_secrets_fresh(gateway: Arc<Gateway>, mut hangup: Signal) {
    loop {
        let _ = tokio::time::timeout(RELOAD_INTERVAL, hangup.recv()).await;
        if tokio::task::block_in_place(|| gateway.secrets.reload()) {
            gateway.broker.access().announce_change();
        }
    }
}
