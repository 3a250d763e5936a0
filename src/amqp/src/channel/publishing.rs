//! Publishing: confirms, returns, transactions, and waiting while a queue can't take a message.

use std::{sync::Arc, time::Duration};

use amq_protocol::types::ShortString;
use futures_util::FutureExt;
use mq_actors::memory::Reservation;
use mq_api::ErrorCode;
use mq_gateway::{
    Error,
    amqp::{Outcome as Fate, REPLY_TO, Round},
};
use mq_model::amqp::{Message, Properties};
use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, sleep},
};

use super::{Channel, Done, unacked::Marked};
use crate::{
    content::{PUBLISH, Publish},
    failure::{Code, Failure, MethodId, Outcome},
    output::method,
    shared::{BLOCKED_AFTER, Shared},
};

const COMMIT: MethodId = (90, 20);
const RETRY_PAUSES: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(200));

/// Once its connection has gone, a message is tried for this long.
const LAST_TRIES: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Plain,
    /// With the number of the last message that was confirmed.
    Confirm(u64),
    Transaction,
}

/// Messages that have been routed.
pub struct Unstored {
    round: Round,
    are_mandatory: Vec<bool>,
    /// The first has room for what is made of them.
    memory: Vec<Reservation>,
    /// A transaction keeps none, or its commit could never be read.
    room: Vec<Arc<OwnedSemaphorePermit>>,
}

pub struct Published {
    messages: Vec<(Message, Fate, bool)>,
    /// For a transaction: what it has settled.
    committed: Option<Marked>,
}

impl Unstored {
    fn new(round: Round) -> Self {
        Self { round, are_mandatory: Vec::new(), memory: Vec::new(), room: Vec::new() }
    }

    /// With `marked`, as one transaction.
    async fn store(
        mut self,
        shared: Arc<Shared>,
        is_confirmed: bool,
        marked: Option<Marked>,
    ) -> Outcome<Published> {
        self.round.await_turn().await?;
        let (memory, settled) = (
            self.memory.first().cloned().unwrap_or_default(),
            marked.as_ref().map(Marked::by_queue),
        );
        let (started, mut pause, mut is_blocked, mut gone_at) =
            (Instant::now(), RETRY_PAUSES.0, false, None);
        let outcome = loop {
            let obstacle = match &settled {
                Some(settled) => self.round.commit(settled, &memory).await,
                None => Ok(self.round.store(is_confirmed, &memory).await),
            };
            let obstacle = match obstacle {
                Ok(Some(obstacle)) => obstacle,
                other => break other.map(drop),
            };
            if shared.gone.is_cancelled()
                && gone_at.get_or_insert_with(Instant::now).elapsed() >= LAST_TRIES
            {
                tracing::warn!(
                    cause = obstacle.0.message,
                    "an AMQP client has gone before its last messages could be stored"
                );
                break Err(obstacle);
            }
            if started.elapsed() >= BLOCKED_AFTER && !std::mem::replace(&mut is_blocked, true) {
                shared.set_blocked(Some(&obstacle.0.message)).await;
            }
            sleep(pause).await;
            pause = (2 * pause).min(RETRY_PAUSES.1);
        };
        if is_blocked {
            shared.set_blocked(None).await;
        }
        outcome.map_err(|it| {
            Failure::from(it).during(if marked.is_some() { COMMIT } else { PUBLISH })
        })?;
        let outcomes = self.round.into_outcomes().zip(self.are_mandatory);
        let messages =
            outcomes.map(|((message, fate), is_mandatory)| (message, fate, is_mandatory)).collect();
        Ok(Published { messages, committed: marked })
    }
}

/// Whether the message is at fault, and not its queue or the broker.
fn is_invalid(error: &Error) -> bool {
    matches!(error.0.code, ErrorCode::PayloadTooLarge | ErrorCode::InvalidRequest)
}

impl Channel {
    /// Checks the properties that concern the connection, and gives `reply-to` its real address.
    fn screen(&self, message: &mut Message) -> Outcome<()> {
        let properties =
            message.decoded().map_err(|it| Code::FrameError.because(it.to_string()))?;
        let user = &self.shared.terms.user;
        if let Some(given) = properties.user_id.filter(|it| *it != user.as_bytes()) {
            let given = String::from_utf8_lossy(given);
            let text =
                format!("user_id property set to '{given}' but authenticated user was '{user}'");
            return Err(Code::PreconditionFailed.because(text));
        }
        if properties.reply_to == Some(REPLY_TO.as_bytes()) {
            let address = self.consumers.reply_address();
            let address = address.ok_or_else(|| {
                Code::PreconditionFailed.because("fast reply consumer does not exist")
            })?;
            let mut bytes = Vec::new();
            Properties { reply_to: Some(address.as_bytes()), ..properties }.encode(&mut bytes);
            message.properties = bytes.into();
        }
        Ok(())
    }

    pub(super) async fn add_message(
        &mut self,
        Publish { mut message, is_mandatory, memory }: Publish,
    ) -> Outcome<()> {
        self.screen(&mut message)?;
        if self.unstored.is_none() {
            // What was settled before it must not wait for it, nor for a run of others behind it.
            self.start_settling();
        }
        let unstored = match &mut self.unstored {
            Some(unstored) => unstored,
            None => self
                .unstored
                .insert(Unstored::new(Round::start(&self.shared.client, self.number).await?)),
        };
        if self.mode == Mode::Transaction {
            // It may wait for long, and must not keep all that was read with it.
            let own =
                self.shared.client.session.connection.reserve(mq_actors::memory::Direction::In);
            if unstored.memory.is_empty() {
                own.set_awaits_client(true);
                unstored.memory.push(own);
            }
            unstored.memory[0].add(2 * message.bytes());
            (message.properties, message.body) =
                (message.properties.to_vec().into(), message.body.to_vec().into());
        } else if let Some((_, batch, room)) = self.commands.front() {
            if !unstored.room.last().is_some_and(|last| Arc::ptr_eq(last, room)) {
                unstored.room.push(Arc::clone(room));
                unstored.memory.push(batch.clone());
            }
            unstored.memory.extend(memory);
        }
        unstored.round.add(message)?;
        unstored.are_mandatory.push(is_mandatory);
        if self.mode == Mode::Transaction && unstored.round.is_too_large() {
            return Err(Code::PreconditionFailed
                .because("a transaction has at most 10000 messages and 32 MiB; commit sooner"));
        }
        Ok(())
    }

    pub(super) fn has_full_round(&self) -> bool {
        self.mode != Mode::Transaction
            && self.unstored.as_ref().is_some_and(|it| it.round.is_full())
    }

    /// Says whether there was anything to store.
    pub(super) fn start_storing(&mut self) -> bool {
        let Some(unstored) = self.unstored.take_if(|_| self.mode != Mode::Transaction) else {
            return false;
        };
        let stored =
            unstored.store(Arc::clone(&self.shared), matches!(self.mode, Mode::Confirm(_)), None);
        self.pending = Some(stored.map(Done::Published).boxed());
        true
    }

    pub(super) fn set_mode(&mut self, mode: Mode) -> Outcome<()> {
        match (self.mode, mode) {
            (Mode::Plain, _) => self.mode = mode,
            (Mode::Confirm(_), Mode::Transaction) => {
                return Err(
                    Code::PreconditionFailed.because("cannot switch from confirm to tx mode")
                );
            }
            (Mode::Transaction, Mode::Confirm(_)) => {
                return Err(
                    Code::PreconditionFailed.because("cannot switch from tx to confirm mode")
                );
            }
            _ => {}
        }
        Ok(())
    }

    pub(super) fn end_transaction(&mut self, commits: bool) -> Outcome<()> {
        if self.mode != Mode::Transaction {
            return Err(Code::PreconditionFailed.because("channel is not transactional"));
        }
        let (unstored, marked) = (self.unstored.take(), self.unacked.take_marked());
        if commits {
            let unstored =
                unstored.unwrap_or_else(|| Unstored::new(Round::empty(&self.shared.client)));
            unstored.memory.iter().for_each(|it| it.set_awaits_client(false));
            self.pending = Some(
                unstored
                    .store(Arc::clone(&self.shared), true, Some(marked))
                    .map(Done::Published)
                    .boxed(),
            );
        } else {
            self.unacked.unmark(marked);
            self.send(&method!(Tx, tx, RollbackOk {}));
        }
        Ok(())
    }

    /// A message that was refused is nacked. Without confirms, only closing the channel can tell its publisher.
    pub(super) fn finish_publishing(
        &mut self,
        Published { messages, committed }: Published,
    ) -> Outcome<()> {
        let (mut frames, mut failure, mut unconfirmed) = (self.frames(), None, 0);
        let ack = |delivery_tag, count: u64| {
            method!(Basic, basic, Ack { delivery_tag, multiple: count > 1 })
        };
        for (message, fate, is_mandatory) in messages {
            let is_taken = matches!(fate, Fate::Stored | Fate::Unroutable);
            match fate {
                Fate::Unroutable if is_mandatory => {
                    frames.method(&method!(
                        Basic,
                        basic,
                        Return {
                            reply_code: 312,
                            reply_text: "NO_ROUTE".into(),
                            exchange: ShortString::truncated(&*message.exchange),
                            routing_key: ShortString::truncated(&*message.routing_key),
                        }
                    ));
                    frames.content(|out| out.extend_from_slice(&message.properties), &message.body);
                }
                Fate::Refused(error) if is_invalid(&error) || self.mode == Mode::Plain => {
                    failure =
                        Some(Code::PreconditionFailed.because(error.0.message).during(PUBLISH));
                    break;
                }
                _ => {}
            }
            let Mode::Confirm(last) = &mut self.mode else { continue };
            (*last, unconfirmed) = (*last + 1, unconfirmed + u64::from(is_taken));
            if !is_taken {
                if let count @ 1.. = std::mem::take(&mut unconfirmed) {
                    frames.method(&ack(*last - 1, count));
                }
                frames.method(&method!(
                    Basic,
                    basic,
                    Nack { delivery_tag: *last, multiple: false, requeue: false }
                ));
            }
        }
        if let (Mode::Confirm(last), 1..) = (self.mode, unconfirmed) {
            frames.method(&ack(last, unconfirmed));
        }
        if let Some(marked) = committed {
            frames.method(&method!(Tx, tx, CommitOk {}));
            self.emit_frames(frames);
            self.free(marked.stored());
        } else {
            self.emit_frames(frames);
        }
        failure.map_or(Ok(()), Err)
    }
}
