//! The calling end of a connection.

use std::{
    collections::HashMap,
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use mq_store::StoreError;
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use serde::de::DeserializeOwned;
use tokio::{
    io::BufReader,
    net::TcpStream,
    sync::{mpsc, oneshot},
};
use tokio_rustls::TlsConnector;
use tokio_util::sync::CancellationToken;

use super::{
    Hello, PeerTls, Request,
    frame::{self, Duplex, Frame},
};
use crate::raft::decode;

#[derive(Clone)]
pub struct Link(Arc<Shared>);

struct Shared {
    address: String,
    frames: mpsc::UnboundedSender<Vec<u8>>,
    /// `None` once the connection has ended.
    waiting: Mutex<Option<HashMap<u64, oneshot::Sender<Vec<u8>>>>>,
    last_call: AtomicU64,
    closing: CancellationToken,
}

/// Tells the other end if the caller stops waiting.
struct Call(Link, u64);

impl Drop for Call {
    fn drop(&mut self) {
        if self.0.take_waiter(self.1).is_some() {
            let _ = self.0.0.frames.send(Frame::empty().seal(self.1));
        }
    }
}

pub(super) async fn handshake(
    address: &str,
    hello: &Hello,
    tls: Option<PeerTls>,
) -> io::Result<Box<dyn Duplex>> {
    let socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    let mut stream: Box<dyn Duplex> = match tls {
        None => Box::new(socket),
        Some(tls) => {
            let host =
                address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
            Box::new(
                TlsConnector::from(tls.client)
                    .connect(
                        ServerName::try_from(host.to_owned()).map_err(io::Error::other)?,
                        socket,
                    )
                    .await?,
            )
        }
    };
    frame::greet(&mut stream).await?;
    frame::write(&mut stream, Frame::of(hello), address).await?;
    decode::<Result<(), String>>(&frame::read(&mut stream, frame::HELLO_BYTES).await?.1)?
        .map_err(io::Error::other)?;
    Ok(stream)
}

impl Link {
    pub async fn connect(
        address: String,
        hello: Hello,
        tls: Option<PeerTls>,
    ) -> Result<Self, StoreError> {
        let stream =
            tokio::time::timeout(frame::HANDSHAKE_DEADLINE, handshake(&address, &hello, tls)).await;
        let stream = stream.unwrap_or_else(|_| Err(io::Error::other("it did not answer")));
        let (from, to) = tokio::io::split(stream.map_err(|cause| {
            StoreError::Cluster(format!("cannot reach the node at {address}: {cause}"))
        })?);
        let (frames, queue) = mpsc::unbounded_channel();
        let link = Self(Arc::new(Shared {
            address,
            frames,
            waiting: Some(HashMap::new()).into(),
            last_call: 0.into(),
            closing: CancellationToken::new(),
        }));
        let own = link.clone();
        tokio::spawn(async move {
            let reading = async {
                let mut from = BufReader::new(from);
                while let Ok((call, message)) = frame::read(&mut from, frame::MESSAGE_BYTES).await {
                    own.take_waiter(call).map(|waiter| waiter.send(message));
                }
            };
            tokio::select! {
                () = reading => {}
                _ = frame::write_all(to, queue, own.0.address.clone()) => {}
                () = own.0.closing.cancelled() => {}
            }
            own.0.waiting.lock().take();
        });
        Ok(link)
    }

    /// Connects to whichever node is at `address`, makes one call, and closes the connection.
    pub async fn call_once<T: DeserializeOwned>(
        address: &str,
        hello: &Hello,
        tls: Option<PeerTls>,
        request: Request,
    ) -> Result<T, StoreError> {
        let link =
            Self::connect(address.to_owned(), Hello { to: None, ..hello.clone() }, tls).await?;
        let _closes = link.0.closing.clone().drop_guard();
        let late = |_| StoreError::Cluster(format!("the node at {address} did not answer in time"));
        tokio::time::timeout(5 * frame::HANDSHAKE_DEADLINE, link.call(&request))
            .await
            .map_err(late)?
    }

    pub fn is_open(&self) -> bool {
        self.0.waiting.lock().is_some()
    }

    pub fn close(&self) {
        self.0.closing.cancel();
    }

    /// Sends a frame that means nothing, if a call is waiting. A host that has lost its power and come
    /// back resets a connection only when it gets something on it.
    pub fn probe(&self) {
        if self.0.waiting.lock().as_ref().is_some_and(|it| !it.is_empty()) {
            let _ = self.0.frames.send(Frame::empty().seal(0));
        }
    }

    fn take_waiter(&self, call: u64) -> Option<oneshot::Sender<Vec<u8>>> {
        self.0.waiting.lock().as_mut()?.remove(&call)
    }

    /// Sends at once, so requests arrive in the order of the calls.
    pub fn call<T: DeserializeOwned>(
        &self,
        request: &Request,
    ) -> impl Future<Output = Result<T, StoreError>> + use<T> {
        let (call, (waiter, answer)) =
            (Call(self.clone(), self.0.last_call.fetch_add(1, Relaxed) + 1), oneshot::channel());
        let is_waiting =
            self.0.waiting.lock().as_mut().map(|all| all.insert(call.1, waiter)).is_some();
        let is_sent = is_waiting && self.0.frames.send(Frame::of(request).seal(call.1)).is_ok();
        async move {
            let lost = |call: &Call| {
                format!("the connection to the node at {} was lost", call.0.0.address)
            };
            if !is_sent {
                return Err(StoreError::Cluster(lost(&call)));
            }
            let message = answer.await.map_err(|_| StoreError::OutcomeUnknown(lost(&call)))?;
            decode(&message).map_err(|error| {
                StoreError::OutcomeUnknown(format!("another node's answer can't be read: {error}"))
            })?
        }
    }
}

#[cfg(test)]
mod tests {
    use mq_model::NodeId;
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn a_probe_ends_a_call_to_a_host_that_has_forgotten_the_connection() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        tokio::spawn(async move {
            let mut socket: Box<dyn Duplex> = Box::new(listener.accept().await.unwrap().0);
            frame::greet(&mut socket).await.unwrap();
            frame::read(&mut socket, frame::HELLO_BYTES).await.unwrap();
            frame::write(&mut socket, Frame::of(&Ok::<(), String>(())), "").await.unwrap();
            // It takes the call, and closes at whatever comes next.
            for _ in 0..2 {
                frame::read(&mut socket, frame::MESSAGE_BYTES).await.unwrap();
            }
        });
        let hello =
            Hello { cluster: 1, from: NodeId(1), address: String::new(), to: None, relay: None };
        let link = Link::connect(address, hello, None).await.unwrap();
        let call = link.call::<()>(&Request::Ping);
        link.probe();
        let ended = tokio::time::timeout(10 * frame::HANDSHAKE_DEADLINE, call).await;
        assert!(matches!(ended, Ok(Err(StoreError::OutcomeUnknown(_)))));
    }
}
