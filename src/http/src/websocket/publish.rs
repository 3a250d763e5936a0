//! A publishing session: each message is a batch, and each is answered in turn.

use std::{convert::Infallible, pin::pin};

use futures_util::FutureExt;
use mq_gateway::{AppendSession, Caller, Error, Received};
use mq_model::{StreamName, limits::MIB};
use tracing::Instrument;

use super::{End, Watchdog, WebSocket, error_message, frames::Incoming};
use crate::{
    json::{BatchIn, parse_body},
    routes::publish::{to_batch, write_receipts},
};

/// The most that is taken from the socket before it is proposed.
const GROUP_BATCHES: usize = 1024;
const GROUP_BYTES: usize = MIB as usize;
/// Tiny records take about this many times their size once they are parsed.
const PARSED_TIMES: usize = 25;

pub(super) async fn serve(
    socket: &mut WebSocket<'_>,
    caller: Caller,
    stream: StreamName,
    is_strict: bool,
) -> Result<Infallible, End> {
    let (mut watchdog, link) = (Watchdog::new(&caller), caller.connection.link());
    let mut session = AppendSession::new(caller.clone(), stream, is_strict);
    loop {
        let mut next = tokio::select! {
            biased;
            due = watchdog.ping_is_due() => {
                due.map(|()| socket.ping())?.await?;
                continue;
            }
            next = socket.next() => Some(next),
        };
        // While a group is being synced, the next gathers in the socket.
        let (mut group, mut bytes, mut end) = (Vec::new(), 0, None);
        while let Some(incoming) = next.take() {
            match incoming {
                Ok(Incoming::Message(message)) => {
                    bytes += message.bytes.len();
                    group.push(message);
                }
                Ok(Incoming::Ping(payload)) => socket.pong(payload).await?,
                Err(last) => end = Some(last),
            }
            let has_room =
                || group.last().is_none_or(|it| it.memory.has_room(PARSED_TIMES * bytes));
            if end.is_none() && has_room() && group.len() < GROUP_BATCHES && bytes < GROUP_BYTES {
                next = socket.next().now_or_never();
            }
        }
        if !group.is_empty() {
            let answers = {
                let appended = pin!(append(&mut session, &group));
                link.unattended(appended).instrument(caller.span()).await
            };
            drop(group);
            // As one reservation, since many small ones would never look slow.
            let (lengths, mut all) = (
                Vec::from_iter(answers.iter().map(Vec::len)),
                caller.connection.hold(answers.concat()),
            );
            drop(answers);
            for length in lengths {
                socket.send(all.split_to(length)).await?;
            }
            socket.flush().await?;
        }
        end.map_or(Ok(()), Err)?;
    }
}

async fn append(session: &mut AppendSession, group: &[Received]) -> Vec<Vec<u8>> {
    let parse = |it| parse_body::<BatchIn<'_>>(it).map_err(|error| Error(error.0));
    let parsed = Vec::from_iter(group.iter().map(|it| parse(&it.bytes)));
    let batches = parsed
        .iter()
        .zip(group)
        .map(|(batch, it)| batch.as_ref().map(|batch| to_batch(batch, it)).map_err(Clone::clone));
    let outcomes = session.append(batches.collect()).await;
    let answer = |(outcome, batch): (Result<_, Error>, &Result<_, Error>)| match (outcome, batch) {
        (Ok(stored), Ok(batch)) => write_receipts(batch, stored),
        (Err(error), _) => error_message(error),
        (_, Err(error)) => error_message(error.clone()),
    };
    outcomes.into_iter().zip(&parsed).map(answer).collect()
}
