//! Serves one connection, with the timeouts and the shutdown that `axum::serve` lacks.

use std::{convert::Infallible, pin::Pin, sync::Arc, time::Duration};

use futures_util::FutureExt;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use mq_gateway::{Connection, Socket};

use parking_lot::Mutex;

use crate::{Front, websocket::Accepted};

/// Also how long an idle connection is kept.
const HEADER_DEADLINE: Duration = Duration::from_secs(60);

/// The whole answer to a client that speaks plain HTTP to a port with TLS.
pub const NOT_TLS: &str = concat!(
    "HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n",
    "content-length: 83\r\n\r\n",
    r#"{"error":{"code":"invalid_request","message":"this port speaks TLS; use https://"}}"#
);

pub async fn serve(socket: impl Socket, connection: &Arc<Connection>, front: &Front) {
    let upgrade = &Mutex::new(None);
    let service = service_fn(|request| async move {
        let response = front.handle(request, connection).await;
        if let Some(accepted) = response.extensions().get::<Accepted>() {
            *upgrade.lock() = accepted.take();
        }
        Ok::<_, Infallible>(response)
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEADER_DEADLINE);
    let mut served = builder.serve_connection(TokioIo::new(socket), service);
    if connection.stopping.run_until_cancelled(&mut served).await.is_none() {
        Pin::new(&mut served).graceful_shutdown();
        let _ = served.await;
        return;
    }
    let Some(upgrade) = upgrade.lock().take() else { return };
    let http1::Parts { io, read_buf, .. } = served.into_parts();
    // Even no bytes of the buffer would keep all of it.
    let unread = read_buf.to_vec();
    drop(read_buf);
    upgrade.serve(&mut io.into_inner(), unread).boxed().await;
}
