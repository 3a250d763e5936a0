//! Accepts connections and serves each, with the timeouts and the shutdown that `axum::serve` lacks.

use std::{
    convert::Infallible,
    io,
    net::SocketAddr,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpSocket, TcpStream},
    sync::Semaphore,
    time::{Instant, timeout, timeout_at},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    Connection, Front,
    stall::StallGuard,
    tls::{ClientCertificate, Tls},
};
use crate::access::Session;

/// Also how long an idle connection is kept.
const HEADER_DEADLINE: Duration = Duration::from_secs(60);
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);
const BACKLOG: u32 = 4096;
/// File descriptors that connections leave to the store.
const STORE_DESCRIPTORS: u64 = 128;
const ADMIN_CONNECTIONS: usize = 64;
const MAX_CONNECTIONS: u64 = 65_536;

#[derive(Debug, Default)]
pub struct SocketCounts {
    pub open: AtomicU64,
    pub failed_handshakes: AtomicU64,
}

pub trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Socket for T {}

/// Serves one connection in Kafka's protocol.
pub type Speaker =
    for<'a> fn(&'a mut dyn Socket, Session) -> futures_util::future::BoxFuture<'a, ()>;

#[derive(Clone, Copy)]
pub enum Port {
    Api,
    Admin,
    Kafka(Speaker),
}

pub struct Listener {
    address: SocketAddr,
    stopping: CancellationToken,
    tasks: TaskTracker,
}

impl Listener {
    pub fn start(address: SocketAddr, port: Port, front: &Arc<Front>) -> io::Result<Self> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        let socket = socket.listen(BACKLOG)?;
        let listener = Self {
            address: socket.local_addr()?,
            stopping: CancellationToken::new(),
            tasks: TaskTracker::new(),
        };
        let accepting = accept(
            socket,
            port,
            Arc::clone(front),
            listener.stopping.clone(),
            listener.tasks.clone(),
        );
        listener.tasks.spawn(listener.stopping.clone().run_until_cancelled_owned(accepting));
        Ok(listener)
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Takes no more requests. The future ends when those under way have been answered.
    pub fn stop(self) -> impl Future<Output = ()> {
        self.stopping.cancel();
        self.tasks.close();
        async move { self.tasks.wait().await }
    }
}

/// Raises the limit on open files as far as is allowed, and gives the connections that fit in it.
pub(super) fn connection_limit() -> usize {
    let allowed = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: allowed, maximum: allowed });
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    descriptors.saturating_sub(STORE_DESCRIPTORS).clamp(16, MAX_CONNECTIONS) as usize
}

async fn accept(
    socket: TcpListener,
    port: Port,
    front: Arc<Front>,
    stopping: CancellationToken,
    tasks: TaskTracker,
) {
    let room = if matches!(port, Port::Admin) {
        Arc::new(Semaphore::new(ADMIN_CONNECTIONS))
    } else {
        Arc::clone(&front.connections)
    };
    while let Ok(permit) = Arc::clone(&room).acquire_owned().await {
        match socket.accept().await {
            Ok((stream, peer)) => {
                let served = serve_connection(
                    stream,
                    Connection::new(peer.ip(), matches!(port, Port::Admin)),
                    port,
                    Arc::clone(&front),
                    stopping.child_token(),
                );
                tasks.spawn(async move { (served.await, permit) });
            }
            Err(error) => {
                tracing::warn!(%error, "accepting a connection failed");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn serve_connection(
    mut stream: TcpStream,
    connection: Connection,
    port: Port,
    front: Arc<Front>,
    stopping: CancellationToken,
) {
    let _ = stream.set_nodelay(true);
    front.sockets.open.fetch_add(1, Relaxed);
    let (tls, door) = (
        front.secrets.current().tls.clone(),
        (port, stream.local_addr().unwrap_or(([0; 4], 0).into())),
    );
    match tls {
        None => speak(StallGuard::new(&mut stream), connection, door, &front, &stopping).await,
        Some(tls) => {
            Box::pin(serve_tls(&mut stream, connection, door, &tls, &front, &stopping)).await
        }
    }
    linger(stream).await;
    front.sockets.open.fetch_sub(1, Relaxed);
}

async fn serve_tls(
    stream: &mut TcpStream,
    mut connection: Connection,
    door: (Port, SocketAddr),
    tls: &Tls,
    front: &Front,
    stopping: &CancellationToken,
) {
    let handshake = async {
        let mut first = [0];
        if stream.peek(&mut first).await? == 1 && first[0].is_ascii_uppercase() {
            let body = r#"{"error":{"code":"invalid_request","message":"this port speaks TLS; use https://"}}"#;
            let head =
                "HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close";
            stream
                .write_all(
                    format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes(),
                )
                .await?;
            return Err(io::Error::other("the client spoke plain HTTP"));
        }
        tls.acceptor.accept(StallGuard::new(stream)).await
    };
    match stopping.run_until_cancelled(timeout(HANDSHAKE_DEADLINE, handshake)).await {
        Some(Ok(Ok(stream))) => {
            connection.certificate = stream
                .get_ref()
                .1
                .peer_certificates()
                .and_then(|chain| ClientCertificate::new(chain, tls));
            speak(stream, connection, door, front, stopping).await;
        }
        Some(Ok(Err(error))) => {
            front.sockets.failed_handshakes.fetch_add(1, Relaxed);
            tracing::debug!(%error, peer = %connection.address, "a TLS handshake failed");
        }
        Some(Err(_)) | None => {}
    }
}

async fn speak(
    mut stream: impl Socket,
    connection: Connection,
    (port, local_address): (Port, SocketAddr),
    front: &Front,
    stopping: &CancellationToken,
) {
    let Port::Kafka(speaker) = port else {
        return serve_http(stream, connection, front, stopping).await;
    };
    if let Some(app) = stopping.run_until_cancelled(front.app.wait()).await {
        speaker(&mut stream, Session::new(app, connection, local_address, stopping)).await;
    }
}

async fn serve_http(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    connection: Connection,
    front: &Front,
    stopping: &CancellationToken,
) {
    let connection = &Arc::new(connection);
    let service = service_fn(|request| async move {
        Ok::<_, Infallible>(front.handle(request, connection).await)
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEADER_DEADLINE);
    let mut served = pin!(builder.serve_connection(TokioIo::new(stream), service));
    if stopping.run_until_cancelled(served.as_mut()).await.is_none() {
        served.as_mut().graceful_shutdown();
        let _ = served.await;
    }
}

/// Closing with bytes unread resets the connection, and a client that was still sending a refused
/// body would never see why it was refused.
async fn linger(mut stream: TcpStream) {
    let (deadline, mut discarded) = (Instant::now() + Duration::from_secs(3), vec![0; 16 * 1024]);
    while let Ok(Ok(Ok(1..))) =
        timeout_at(deadline, timeout(Duration::from_millis(250), stream.read(&mut discarded))).await
    {
        if Instant::now() >= deadline {
            return;
        }
    }
}
