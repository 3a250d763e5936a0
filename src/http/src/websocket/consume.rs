//! A worker's session: credit and settlements in, deliveries and answers out.

use std::convert::Infallible;

use mq_actors::Subscription;
use mq_api::{ErrorCode, SettleResponse, WorkerEvent, WorkerMessage, build};
use mq_gateway::{
    Caller, Error, Received,
    consume::{ConsumeSession, Event, Settlement},
};
use mq_model::{IdSeed, queue::Verdict};

use super::{End, Watchdog, WebSocket, frames::Incoming};
use crate::{
    error::ApiError,
    extract::parse_tree,
    routes::deliveries::{extension_of, nack_of, rejection_of, write_deliveries},
};

pub(super) async fn serve(
    socket: &mut WebSocket<'_>,
    caller: Caller,
    subscription: Subscription,
    consumer: String,
) -> End {
    let seed = subscription.stream.id_seed;
    let mut session = ConsumeSession::new(caller.clone(), subscription, consumer);
    let Err(end) = converse(socket, &caller, &mut session, seed).await;
    let answers = match &end {
        // The worker is not at fault, and will be back to settle what it holds.
        End::Failed(error) if error.0.code == ErrorCode::Overloaded => session.keep_leases().await,
        End::Closed { is_normal: true } => session.close().await,
        End::Stopping => session.keep_leases().await,
        _ => return end,
    };
    for answer in answers {
        if socket.send(settled_message(answer).into()).await.is_err() {
            return End::Gone;
        }
    }
    end
}

async fn converse(
    socket: &mut WebSocket<'_>,
    caller: &Caller,
    session: &mut ConsumeSession,
    seed: IdSeed,
) -> Result<Infallible, End> {
    let mut watchdog = Watchdog::new(caller);
    loop {
        let can_take_more = session.can_take_more();
        tokio::select! {
            biased;
            due = watchdog.ping_is_due() => due.map(|()| socket.ping())?.await?,
            event = session.next() => {
                let message = match event.map_err(End::Failed)? {
                    Event::Settled(answer) => caller.connection.hold(settled_message(answer)),
                    Event::Deliveries(leased, memory) => {
                        let mut json = write_deliveries(seed, &leased);
                        json.raw("}");
                        drop(leased);
                        memory.hold(json.bytes)
                    }
                };
                socket.send(message).await?;
                if !session.has_more() {
                    socket.flush().await?;
                }
            }
            incoming = socket.next(), if can_take_more => match incoming? {
                Incoming::Ping(payload) => socket.pong(payload).await?,
                Incoming::Message(message) => {
                    take(session, message).await.map_err(|error| End::Failed(Error(error.0)))?
                }
            },
        }
    }
}

async fn take(session: &mut ConsumeSession, received: Received) -> Result<(), ApiError> {
    let message: WorkerMessage = parse_tree(&received).await?;
    let plain = |verdict, ids| Ok(Settlement::new(verdict, ids)?);
    let settlements = [
        message.ack.map(|it| plain(Verdict::Ack, it.delivery_ids)),
        message.nack.map(nack_of),
        message.extend.map(extension_of),
        message.release.map(|it| plain(Verdict::Release, it.delivery_ids)),
        message.reject.map(rejection_of),
    ];
    let mut settlements = settlements.into_iter().flatten();
    let (settlement, None) = (settlements.next().transpose()?, settlements.next()) else {
        return Err(ApiError::invalid(
            "a message has at most one of ack, nack, extend, release and reject; send one for each",
        ));
    };
    session.add_credit(message.credit.unwrap_or(0));
    settlement.into_iter().for_each(|it| session.settle(it, received.memory.clone()));
    Ok(())
}

fn settled_message(answer: Result<SettleResponse, Error>) -> Vec<u8> {
    let event = match answer {
        Ok(settled) => build!(WorkerEvent { settled: Some(settled) }),
        Err(error) => build!(WorkerEvent { not_settled: Some(error.0) }),
    };
    serde_json::to_vec(&event).unwrap_or_default()
}
