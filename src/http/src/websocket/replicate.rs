//! Another site's session: each message is a shipment, and is answered before the next is read.

use std::convert::Infallible;

use bytes::{Buf, Bytes};
use mq_actors::memory::Reservation;
use mq_api::ApplyResponse;
use mq_gateway::{Caller, Error};
use tracing::Instrument;

use super::{End, Watchdog, WebSocket, error_message, frames::Incoming};
use crate::{error::ApiError, routes::replication::apply_at};

pub(super) async fn serve(
    socket: &mut WebSocket<'_>,
    caller: &Caller,
    site: &str,
) -> Result<Infallible, End> {
    let mut watchdog = Watchdog::new(caller);
    loop {
        tokio::select! {
            biased;
            due = watchdog.ping_is_due() => due.map(|()| socket.ping())?.await?,
            incoming = socket.next() => match incoming? {
                Incoming::Ping(payload) => socket.pong(payload).await?,
                Incoming::Message(message) => {
                    let answer = match apply(caller, site, message.bytes, &message.memory).instrument(caller.span()).await {
                        Ok(applied) => serde_json::to_vec(&applied).unwrap_or_default(),
                        Err(error) => error_message(Error(error.0)),
                    };
                    drop(message.memory);
                    socket.send(caller.connection.hold(answer)).await?;
                    socket.flush().await?;
                }
            },
        }
    }
}

async fn apply(
    caller: &Caller,
    site: &str,
    mut message: Bytes,
    memory: &Reservation,
) -> Result<ApplyResponse, ApiError> {
    let caller = caller.renewed().await?;
    caller.await_turn().await?;
    caller.catch_up().await?;
    let length = message.try_get_u32().ok().map(|it| it as usize).filter(|it| *it <= message.len());
    let length = length.ok_or_else(|| {
        ApiError::invalid("a shipment starts with the length of its JSON, in 4 bytes")
    })?;
    let outcome = apply_at(site, &caller, &message.split_to(length), message, memory).await;
    if let Err(error) = &outcome {
        caller.fail_request(&error.0).await;
    }
    outcome
}
