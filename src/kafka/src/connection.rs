//! One client's connection. Requests are started in the order of their arrival, and answered in that order.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use mq_gateway::{Session, Socket, Upload};
use mq_model::limits;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, BufWriter},
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    time::{Instant, timeout},
};

use crate::{
    Settings,
    dispatch::{Conversation, Reply},
    sasl::Stage,
};

/// The room for requests that have not been answered. Each takes its size, and at least a 64th.
const UNANSWERED_BYTES: usize = 16 * limits::MIB as usize;
/// Kafka's own default.
const IDLE: Duration = Duration::from_secs(600);
const SIGN_IN: Duration = Duration::from_secs(30);
/// The largest request from a client that has not signed in.
const SMALL_FRAME_BYTES: usize = 16 * limits::KIB as usize;

/// Why a connection ends.
pub enum End {
    /// The client has gone, so nothing more is answered.
    Gone,
    /// Earlier requests are still answered.
    Stopping,
    Refused(String),
}

impl From<std::io::Error> for End {
    fn from(_: std::io::Error) -> Self {
        Self::Gone
    }
}

pub fn serve(
    socket: &mut dyn Socket,
    session: Session,
    settings: Arc<Settings>,
) -> BoxFuture<'_, ()> {
    async move {
        let ((input, output), (replies, queue)) = (tokio::io::split(socket), mpsc::unbounded_channel());
        let note = |end: End| {
            if let End::Refused(cause) = &end {
                crate::failure::count(&session, "connection", Some(-1));
                tracing::debug!(peer = %session.connection.address, cause, "closing a Kafka connection");
            }
            end
        };
        let reading = async {
            let Err(end) = read(input, Conversation::new(session.clone(), settings), replies).await;
            if matches!(note(end), End::Gone) { Err(End::Gone) } else { Ok(()) }
        };
        let _ = tokio::try_join!(reading, async { write(output, queue).await.map_err(note) });
    }
    .boxed()
}

type Queued = (Reply, OwnedSemaphorePermit);

async fn read(
    input: impl AsyncRead + Unpin,
    mut conversation: Conversation,
    replies: mpsc::UnboundedSender<Queued>,
) -> Result<std::convert::Infallible, End> {
    let (mut input, room) =
        (BufReader::with_capacity(4096, input), Arc::new(Semaphore::new(UNANSWERED_BYTES)));
    let (stopping, stranger_until) =
        (conversation.session.connection.stopping.clone(), Instant::now() + SIGN_IN);
    loop {
        let is_stranger = conversation.is_stranger();
        let next = async {
            let bytes = read_length(&mut input, &room).await?;
            let limit =
                if is_stranger { SMALL_FRAME_BYTES } else { limits::REQUEST_BYTES as usize };
            if bytes > limit {
                return Err(End::Refused(format!(
                    "a frame of {bytes} bytes is over the limit of {limit}"
                )));
            }
            let weight = bytes.clamp(UNANSWERED_BYTES / 64, UNANSWERED_BYTES) as u32;
            let permit =
                Arc::clone(&room).acquire_many_owned(weight).await.map_err(|_| End::Gone)?;
            let mut upload = Upload::new(&conversation.session.connection);
            upload.read(&mut input, bytes).await.map_err(|error| End::Refused(error.0.message))?;
            Ok((upload.finish(), permit))
        };
        let (frame, permit) = tokio::select! {
            biased;
            () = stopping.cancelled() => return Err(End::Stopping),
            () = tokio::time::sleep_until(stranger_until), if is_stranger => return Err(End::Refused("it did not sign in".into())),
            next = next => next?,
        };
        let reply = conversation.take(frame).await?;
        replies.send((reply, permit)).map_err(|_| End::Gone)?;
        if matches!(conversation.stage, Stage::Refused) {
            return Err(End::Refused("it failed to sign in".into()));
        }
    }
}

async fn read_length(input: &mut (impl AsyncRead + Unpin), room: &Semaphore) -> Result<usize, End> {
    let mut length = std::pin::pin!(input.read_u32());
    loop {
        match timeout(IDLE, length.as_mut()).await {
            Ok(length) => return Ok(length? as usize),
            Err(_) if room.available_permits() == UNANSWERED_BYTES => return Err(End::Gone),
            Err(_) => {}
        }
    }
}

async fn write(
    output: impl AsyncWrite + Unpin,
    mut queue: mpsc::UnboundedReceiver<Queued>,
) -> Result<(), End> {
    let mut output = BufWriter::with_capacity(4096, output);
    while let Some((mut reply, _permit)) = queue.recv().await {
        // Answers that are ready share a write, and none is kept waiting for a later one.
        let frame = match reply.as_mut().now_or_never() {
            Some(frame) => frame,
            None => {
                output.flush().await?;
                reply.await
            }
        };
        output.write_all(frame.as_deref().unwrap_or_default()).await?;
        if queue.is_empty() || frame.is_err() {
            output.flush().await?;
        }
        frame?;
    }
    Ok(output.shutdown().await?)
}
