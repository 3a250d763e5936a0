//! Sends a backup while it is being written.

use mq_gateway::Caller;
use std::io::{self, BufWriter, Write};

use axum::{body::Body, http::header, response::IntoResponse};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use mq_actors::BrokerError;
use tokio::sync::mpsc;

use super::Answer;
use crate::extract::NoQuery;

const PIECE_BYTES: usize = 256 * 1024;

/// A writer into the response. It blocks while the client is behind, and fails once the client is
/// gone.
struct Pipe(mpsc::Sender<Result<Bytes, BrokerError>>);

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0
            .blocking_send(Ok(Bytes::copy_from_slice(bytes)))
            .map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Take a backup of the whole broker at one moment, for `mq storage restore`.
///
/// If it fails after it has begun, the connection is cut.
///
/// Files that retention removes meanwhile keep their disk space until it ends. In a cluster, writes pause while the
/// moment is fixed.
#[utoipa::path(get, path = "/v1/backup", tag = "storage",
    responses((status = 200, description = "A tar file", body = String, content_type = "application/x-tar")))]
pub async fn backup(caller: Caller, _: NoQuery) -> Answer {
    // Audited before it starts, since a backup exposes every record. On a full disk it goes ahead
    // without the event.
    if let Err(error) = caller.record(&()).await {
        tracing::warn!(cause = error.0.message, "a backup is taken without its audit event");
    }
    let ((sender, mut pieces), broker) = (mpsc::channel(4), caller.gateway.broker.clone());
    tokio::spawn(async move {
        if let Err(error) = broker
            .storage()
            .write_backup(BufWriter::with_capacity(PIECE_BYTES, Pipe(sender.clone())))
            .await
        {
            tracing::warn!(%error, "a backup was not finished");
            let _ = sender.send(Err(error)).await;
        }
    });
    let first = pieces.recv().await.transpose()?;
    let all = stream::iter(first.map(Ok))
        .chain(stream::poll_fn(move |context| pieces.poll_recv(context)));
    let all = all.take_until(async move { caller.revoked().await });
    Ok((
        [(header::CONTENT_TYPE, "application/x-tar"), (header::CACHE_CONTROL, "no-store")],
        Body::from_stream(all),
    )
        .into_response())
}
