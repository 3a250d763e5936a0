//! The streaming sessions, over WebSocket.

mod consume;
mod frames;
mod publish;
mod replicate;
#[cfg(test)]
mod tests;
mod watchdog;

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use axum::{
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
};
use mq_actors::Subscription;
use mq_api::{ErrorBody, ErrorCode, build};
use mq_gateway::{Caller, Error, Socket};
use mq_model::StreamName;
use parking_lot::Mutex;
use tungstenite::{handshake::derive_accept_key, protocol::frame::coding::CloseCode};

use self::{frames::WebSocket, watchdog::Watchdog};
use crate::error::ApiError;

/// What a connection becomes once its handshake has been answered.
pub enum Upgrade {
    Publish { caller: Caller, stream: StreamName, is_strict: bool },
    Consume { caller: Caller, subscription: Subscription, consumer: String },
    Replicate { caller: Caller, site: String },
}

/// An [`Upgrade`] on its way from its route to its connection, in a response's extensions.
#[derive(Clone)]
pub struct Accepted(Arc<Mutex<Option<Upgrade>>>);

impl Accepted {
    pub fn take(&self) -> Option<Upgrade> {
        self.0.lock().take()
    }
}

/// Why a session ends.
enum End {
    /// Nothing more can be sent.
    Gone,
    /// The client has closed it, as it meant to or not.
    Closed {
        is_normal: bool,
    },
    Stopping,
    Failed(Error),
}

impl From<std::io::Error> for End {
    fn from(_: std::io::Error) -> Self {
        Self::Gone
    }
}

fn has_token(headers: &HeaderMap, name: header::HeaderName, token: &str) -> bool {
    let mut tokens =
        headers.get_all(name).into_iter().flat_map(|it| it.as_bytes().split(|byte| *byte == b','));
    tokens.any(|it| it.trim_ascii().eq_ignore_ascii_case(token.as_bytes()))
}

pub fn accept(headers: &HeaderMap, upgrade: Upgrade) -> Result<Response, ApiError> {
    let is_handshake = has_token(headers, header::UPGRADE, "websocket")
        && has_token(headers, header::CONNECTION, "upgrade")
        && has_token(headers, header::SEC_WEBSOCKET_VERSION, "13");
    let key = headers.get(header::SEC_WEBSOCKET_KEY).filter(|_| is_handshake).ok_or_else(|| {
        let message = "this route is a WebSocket, of version 13; connect with a client for that, \
                       and have any proxy pass on the headers Upgrade and Connection";
        ApiError::new(ErrorCode::UpgradeRequired, message)
    })?;
    let fixed = [(header::UPGRADE, "websocket"), (header::CONNECTION, "Upgrade")];
    let accept = [(header::SEC_WEBSOCKET_ACCEPT, derive_accept_key(key.as_bytes()))];
    let mut response = (StatusCode::SWITCHING_PROTOCOLS, fixed, accept).into_response();
    response.extensions_mut().insert(Accepted(Arc::new(Some(upgrade).into())));
    Ok(response)
}

/// Counts a session for as long as it lasts.
struct Counted<'a>(&'a AtomicU64);

impl<'a> Counted<'a> {
    fn new(count: &'a AtomicU64) -> Self {
        count.fetch_add(1, Relaxed);
        Self(count)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl Upgrade {
    /// `unread` came in behind the handshake.
    pub async fn serve(self, socket: &mut dyn Socket, unread: Vec<u8>) {
        let (Self::Publish { caller, .. }
        | Self::Consume { caller, .. }
        | Self::Replicate { caller, .. }) = &self;
        let (gateway, connection) = (Arc::clone(&caller.gateway), Arc::clone(&caller.connection));
        let mut socket = WebSocket::new(socket, unread, &connection);
        let end = match self {
            Self::Publish { caller, stream, is_strict } => {
                let _counted = Counted::new(&gateway.counters.publish_sessions);
                let Err(end) = publish::serve(&mut socket, caller, stream, is_strict).await;
                end
            }
            Self::Consume { caller, subscription, consumer } => {
                let _counted = Counted::new(&gateway.counters.consume_sessions);
                consume::serve(&mut socket, caller, subscription, consumer).await
            }
            Self::Replicate { caller, site } => {
                let Err(end) = replicate::serve(&mut socket, &caller, &site).await;
                end
            }
        };
        let code = match end {
            End::Gone => return,
            End::Closed { .. } => CloseCode::Normal,
            End::Stopping => CloseCode::Away,
            End::Failed(error) => {
                let _ = socket.send(error_message(error).into()).await;
                CloseCode::Policy
            }
        };
        let _ = socket.close(code).await;
    }
}

fn error_message(error: Error) -> Vec<u8> {
    serde_json::to_vec(&build!(ErrorBody { error: error.0 })).unwrap_or_default()
}
