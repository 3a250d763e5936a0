//! Accepts connections, and hands each to its port's protocol.

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use mq_actors::memory::Budget;
use mq_gateway::{
    Connection, Counters, Credential, Gateway, Secrets, Session, Socket,
    tls::{ClientCertificate, Tls},
};
use mq_http::Front;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpSocket, TcpStream},
    sync::{Semaphore, SetOnce},
    time::{Instant, timeout, timeout_at},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::stall::StallGuard;

const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);
const BACKLOG: u32 = 4096;
/// File descriptors that connections leave to the store.
const STORE_DESCRIPTORS: u64 = 128;
const ADMIN_CONNECTIONS: usize = 64;
const MAX_CONNECTIONS: u64 = 65_536;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Port {
    Api,
    Admin,
    Kafka,
    Amqp,
}

/// What the connections of all ports share.
pub struct Services {
    pub http: Front,
    pub kafka: Arc<mq_kafka::Settings>,
    pub secrets: Arc<Secrets>,
    pub counters: Arc<Counters>,
    pub memory: Arc<Budget>,
    /// Set once the broker can serve. Kafka's and AMQP's clients wait for that.
    pub gateway: SetOnce<Arc<Gateway>>,
    /// The room for connections, on all ports but the administrative one.
    room: Arc<Semaphore>,
}

impl Services {
    pub fn new(
        http: Front,
        kafka: mq_kafka::Settings,
        secrets: Secrets,
        memory_bytes: u64,
    ) -> Self {
        Self {
            memory: Budget::new(memory_bytes),
            http,
            kafka: kafka.into(),
            secrets: secrets.into(),
            counters: Arc::default(),
            gateway: SetOnce::new(),
            room: Semaphore::new(connection_limit()).into(),
        }
    }
}

pub struct Listener {
    address: SocketAddr,
    stopping: CancellationToken,
    tasks: TaskTracker,
}

impl Listener {
    pub fn start(address: SocketAddr, port: Port, services: &Arc<Services>) -> io::Result<Self> {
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
            Arc::clone(services),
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
fn connection_limit() -> usize {
    let allowed = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: allowed, maximum: allowed });
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    descriptors.saturating_sub(STORE_DESCRIPTORS).clamp(16, MAX_CONNECTIONS) as usize
}

async fn accept(
    socket: TcpListener,
    port: Port,
    services: Arc<Services>,
    stopping: CancellationToken,
    tasks: TaskTracker,
) {
    let room = if matches!(port, Port::Admin) {
        Arc::new(Semaphore::new(ADMIN_CONNECTIONS))
    } else {
        Arc::clone(&services.room)
    };
    while let Ok(permit) = Arc::clone(&room).acquire_owned().await {
        match socket.accept().await {
            Ok((stream, peer)) => {
                let local = stream.local_addr().unwrap_or(([0; 4], 0).into());
                let connection = Connection::new(
                    peer.ip(),
                    local,
                    port == Port::Admin,
                    stopping.child_token(),
                    &services.memory,
                );
                let served = serve_connection(stream, connection, port, Arc::clone(&services));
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
    services: Arc<Services>,
) {
    let _ = stream.set_nodelay(true);
    services.counters.connections.fetch_add(1, Relaxed);
    let (tls, link) = (services.secrets.current().tls.clone(), connection.link());
    let served = async {
        match tls {
            None => {
                speak(StallGuard::new(&mut stream, connection.link()), connection, port, &services)
                    .await
            }
            Some(tls) => Box::pin(serve_tls(&mut stream, connection, port, &tls, &services)).await,
        }
    };
    link.evicted.run_until_cancelled(served).await;
    linger(stream).await;
    services.counters.connections.fetch_sub(1, Relaxed);
}

async fn serve_tls(
    stream: &mut TcpStream,
    mut connection: Connection,
    port: Port,
    tls: &Tls,
    services: &Services,
) {
    let handshake = async {
        let mut first = [0];
        if stream.peek(&mut first).await? == 1 && first[0].is_ascii_uppercase() {
            stream.write_all(mq_http::NOT_TLS.as_bytes()).await?;
            return Err(io::Error::other("the client spoke plain HTTP"));
        }
        tls.acceptor.accept(StallGuard::new(stream, connection.link())).await
    };
    match connection.stopping.run_until_cancelled(timeout(HANDSHAKE_DEADLINE, handshake)).await {
        Some(Ok(Ok(stream))) => {
            let chain = stream.get_ref().1.peer_certificates();
            connection.certificate = chain.and_then(|chain| ClientCertificate::new(chain, tls));
            speak(stream, connection, port, services).await;
        }
        Some(Ok(Err(error))) => {
            services.counters.failed_handshakes.fetch_add(1, Relaxed);
            tracing::debug!(%error, peer = %connection.address, "a TLS handshake failed");
        }
        Some(Err(_)) | None => {}
    }
}

async fn speak(mut socket: impl Socket, connection: Connection, port: Port, services: &Services) {
    let connection = Arc::new(connection);
    if matches!(port, Port::Api | Port::Admin) {
        return mq_http::serve(&mut socket, &connection, &services.http).await;
    }
    let Some(gateway) = connection.stopping.run_until_cancelled(services.gateway.wait()).await
    else {
        return;
    };
    let session =
        Session { gateway: Arc::clone(gateway), connection, credential: Credential::default() };
    match port {
        Port::Amqp => mq_amqp::serve(&mut socket, session).await,
        _ => mq_kafka::serve(&mut socket, session, Arc::clone(&services.kafka)).await,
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
