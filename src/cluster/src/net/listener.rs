//! The answering end of the connections.

use std::{collections::HashMap, io, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use mq_store::StoreError;
use serde::Serialize;
use tokio::{
    io::BufReader,
    net::{TcpListener, TcpStream},
    sync::{Semaphore, mpsc},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use super::{
    Hello, Request, TlsSource,
    frame::{self, Duplex, Frame},
    link,
};
use crate::raft::decode;

/// Each other node has four, and as many for each node that it reaches through this one.
const CONNECTIONS: usize = 2000;

/// The future that answers a request. It is cancelled if the caller stops waiting.
pub struct Answer(BoxFuture<'static, Frame>);

pub fn answer<T: Serialize>(
    outcome: impl Future<Output = Result<T, StoreError>> + Send + 'static,
) -> Answer {
    Answer(outcome.map(|outcome| Frame::of(&outcome)).boxed())
}

pub enum Welcome {
    Serve,
    /// Pass the connection on to the node at this address.
    Relay(String),
}

pub trait Handler: Send + Sync + 'static {
    /// Accepts or refuses a connection. The error is shown to the other node's operator.
    fn welcome(&self, hello: &Hello) -> Result<Welcome, String>;
    /// Starts a request. A connection's requests are started in order, but may be answered in any order.
    fn take(
        self: &Arc<Self>,
        hello: &Hello,
        request: Request,
    ) -> impl Future<Output = Answer> + Send;
}

pub async fn listen(socket: TcpListener, tls: TlsSource, handler: Arc<impl Handler>) {
    let room = Arc::new(Semaphore::new(CONNECTIONS));
    while let Ok(permit) = Arc::clone(&room).acquire_owned().await {
        let Ok((stream, peer)) = socket.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let served = serve(stream, Arc::clone(&tls), Arc::clone(&handler));
        tokio::spawn(async move {
            (
                served.await.inspect_err(
                    |error| tracing::debug!(%error, %peer, "a node's connection ended"),
                ),
                permit,
            )
        });
    }
}

/// The last is the connection to pass this one on to, if any.
type Opened = (Box<dyn Duplex>, Hello, Option<Box<dyn Duplex>>);

async fn handshake(
    socket: TcpStream,
    tls: TlsSource,
    handler: &impl Handler,
) -> io::Result<Opened> {
    socket.set_nodelay(true)?;
    let mut stream: Box<dyn Duplex> = match tls() {
        None => Box::new(socket),
        Some(tls) => Box::new(TlsAcceptor::from(tls.server).accept(socket).await?),
    };
    frame::greet(&mut stream).await?;
    let hello: Hello = decode(&frame::read(&mut stream, frame::HELLO_BYTES).await?.1)?;
    let onward = match handler.welcome(&hello) {
        Ok(Welcome::Relay(address)) => {
            link::handshake(&address, &hello, tls()).await.map(Some).map_err(|it| it.to_string())
        }
        other => other.map(|_| None),
    };
    frame::write(&mut stream, Frame::of(&onward.as_ref().map(drop)), sender_of(&hello)).await?;
    onward.map(|onward| (stream, hello, onward)).map_err(io::Error::other)
}

/// The address of the node at the other end of the socket.
fn sender_of(hello: &Hello) -> &str {
    hello.relay.as_ref().map_or(&hello.address, |(_, address)| address)
}

async fn serve(socket: TcpStream, tls: TlsSource, handler: Arc<impl Handler>) -> io::Result<()> {
    let (mut stream, hello, onward) =
        tokio::time::timeout(frame::HANDSHAKE_DEADLINE, handshake(socket, tls, &*handler))
            .await??;
    if let Some(mut onward) = onward {
        return tokio::io::copy_bidirectional(&mut stream, &mut onward).await.map(drop);
    }
    let ((from, to), (frames, queue)) = (tokio::io::split(stream), mpsc::unbounded_channel());
    let reading = async {
        let (mut from, mut running, mut tidy_at) =
            (BufReader::new(from), HashMap::<u64, AbortOnDropHandle<_>>::new(), 0);
        loop {
            let (call, message) = frame::read(&mut from, frame::MESSAGE_BYTES).await?;
            if running.len() >= tidy_at {
                running.retain(|_, task| !task.is_finished());
                tidy_at = 64 + 2 * running.len();
            }
            if message.is_empty() {
                running.remove(&call);
                continue;
            }
            let (Answer(answer), frames) =
                (handler.take(&hello, decode(&message)?).await, frames.clone());
            running.insert(
                call,
                AbortOnDropHandle::new(tokio::spawn(
                    answer.map(move |frame| frames.send(frame.seal(call)).is_ok()),
                )),
            );
        }
    };
    tokio::select! {
        outcome = reading => outcome,
        outcome = frame::write_all(to, queue, sender_of(&hello).to_owned()) => outcome,
    }
}
