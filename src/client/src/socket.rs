//! A streaming session's WebSocket. It is opened through the HTTP client, and so has its TLS, proxies and nodes.

use std::{collections::VecDeque, future::poll_fn, task::Poll, time::Duration};

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use reqwest::Upgraded;
use tokio::time::{Instant, timeout};
use tokio_tungstenite::WebSocketStream;
use tungstenite::{
    Message, Utf8Bytes,
    protocol::{CloseFrame, Role, WebSocketConfig, frame::coding::CloseCode},
};

use crate::{Error, transport::Transport};

/// Small, because tungstenite zeroes its whole buffer for each read.
const READ_BYTES: usize = 16 * 1024;
/// After a handshake has failed, as it does behind some proxies, plain requests are used for this long.
const REOPEN_AFTER: Duration = Duration::from_secs(10);

pub(crate) struct Socket {
    inner: WebSocketStream<Upgraded>,
    /// Messages that arrived while one was being sent.
    unread: VecDeque<Message>,
    transport: Transport,
    /// The index of its node among the client's addresses.
    node: usize,
}

impl Socket {
    pub async fn new(connection: Upgraded, transport: Transport, node: usize) -> Self {
        let config = WebSocketConfig::default()
            .read_buffer_size(READ_BYTES)
            .max_frame_size(None)
            .max_message_size(None);
        let inner = WebSocketStream::from_raw_socket(connection, Role::Client, Some(config)).await;
        Self { inner, unread: VecDeque::new(), transport, node }
    }

    pub fn broken(&self, cause: impl ToString) -> Error {
        self.transport.leave(self.node);
        self.transport.no_answer(cause.to_string())
    }

    pub fn patience(&self) -> Duration {
        self.transport.timeout
    }

    pub async fn send(&mut self, json: Bytes) -> Result<(), Error> {
        let text =
            Utf8Bytes::try_from(json).map_err(|error| Error::InvalidArgument(error.to_string()))?;
        self.send_message(Message::Text(text)).await
    }

    pub async fn send_message(&mut self, message: Message) -> Result<(), Error> {
        let (patience, inner, unread) = (self.patience(), &mut self.inner, &mut self.unread);
        let sent = async {
            inner.feed(message).await?;
            // Keep reading while flushing, or both ends could block: the broker stops reading while
            // its answers go unread.
            poll_fn(|context| {
                let flushed = inner.poll_flush_unpin(context);
                while flushed.is_pending()
                    && let Poll::Ready(Some(message)) = inner.poll_next_unpin(context)
                {
                    unread.push_back(message?);
                }
                flushed
            })
            .await
        };
        match timeout(patience, sent).await {
            Ok(sent) => sent.map_err(|error| self.broken(error)),
            Err(_) => Err(self.broken("the broker has stopped reading")),
        }
    }

    /// The next message. It loses nothing if it is cancelled.
    pub async fn next(&mut self) -> Result<Bytes, Error> {
        loop {
            let next = match self.unread.pop_front() {
                Some(message) => Some(Ok(message)),
                None => self.inner.next().await,
            };
            match next {
                Some(Ok(Message::Text(json))) => return Ok(json.into()),
                Some(Ok(Message::Close(_))) | None => {
                    return Err(self.broken("the broker has closed the session"));
                }
                Some(Ok(_)) => {}
                Some(Err(error)) => return Err(self.broken(error)),
            }
        }
    }

    /// Sends a close frame, and waits for the broker's.
    pub async fn close(mut self) {
        let (patience, frame) =
            (self.patience(), CloseFrame { code: CloseCode::Normal, reason: "".into() });
        let closed = async {
            if self.inner.close(Some(frame)).await.is_ok() {
                while let Some(Ok(_)) = self.inner.next().await {}
            }
        };
        let _ = timeout(patience, closed).await;
    }
}

/// Keeps a client that can't have a session from asking for one each time.
#[derive(Debug, Default)]
pub(crate) struct Opener {
    not_before: Option<Instant>,
}

impl Opener {
    /// Returns `None` if the caller should use plain requests. The handshake's error is dropped,
    /// since those requests report any real problem.
    pub async fn open(
        &mut self,
        handshake: impl Future<Output = Result<Socket, Error>>,
    ) -> Option<Socket> {
        if self.not_before.is_some_and(|it| Instant::now() < it) {
            return None;
        }
        handshake.await.inspect_err(|_| self.pause(REOPEN_AFTER)).ok()
    }

    pub fn pause(&mut self, duration: Duration) {
        self.not_before = Some(Instant::now() + duration);
    }
}
