//! A channel. Its commands take effect in their order, but publishes and settlements that have arrived
//! together share their commits: first the messages are stored, and then the deliveries settled.

mod consumers;
mod deliveries;
mod methods;
mod prefetch;
mod publishing;
mod pump;
mod read_ahead;
mod unacked;

use std::{collections::VecDeque, sync::Arc, time::Duration};

use amq_protocol::protocol::{AMQPClass, basic};
use bytes::Bytes;
use futures_util::future::{BoxFuture, OptionFuture};
use mq_actors::memory::Reservation;
use tokio::{
    sync::{OwnedSemaphorePermit, mpsc},
    time::{Instant, sleep_until},
};

use self::{
    consumers::Consumers,
    prefetch::Prefetch,
    publishing::{Mode, Published, Unstored},
    pump::Event,
    unacked::{Marked, Settle, Unacked},
};
use crate::{
    connection::{Batch, CHANNEL_CLOSE},
    content::{PUBLISH, Publish},
    failure::{Failure, Outcome},
    frames,
    output::{Frames, method},
    shared::Shared,
};

/// It takes no commands while so many of its answers are not sent.
const UNSENT_ANSWERS: usize = 16;
const LEASE_CHECKS: Duration = Duration::from_secs(1);

pub enum Command {
    Open,
    Publish(Publish),
    Method(Bytes),
    Fail(Failure),
}

/// What the work that a channel's next commands wait for has come to.
enum Done {
    Published(Outcome<Published>),
    Settled(Marked),
}

struct Channel {
    shared: Arc<Shared>,
    number: u16,
    /// Each with what its batch has reserved.
    commands: VecDeque<(std::vec::IntoIter<Command>, Reservation, Arc<OwnedSemaphorePermit>)>,
    /// A method that waits for the commands before it.
    next_method: Option<AMQPClass>,
    /// As that, and it ends the channel.
    failure: Option<Failure>,
    pending: Option<BoxFuture<'static, Done>>,
    outbox: VecDeque<Bytes>,
    mode: Mode,
    unstored: Option<Unstored>,
    unacked: Unacked,
    consumers: Consumers,
    prefetch: Prefetch,
    /// An empty name stands for it.
    last_queue: Option<String>,
    check_leases_at: Option<Instant>,
}

enum End {
    /// Its connection is ending.
    Gone,
    ByClient,
    Failed(Failure),
}

impl From<Failure> for End {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

pub async fn run(shared: Arc<Shared>, number: u16, mut input: mpsc::UnboundedReceiver<Batch>) {
    let (commands, next_method, failure, pending, outbox, mode, unstored) = Default::default();
    let (unacked, consumers, prefetch, last_queue, check_leases_at) = Default::default();
    let mut channel = Channel {
        shared,
        number,
        commands,
        next_method,
        failure,
        pending,
        outbox,
        mode,
        unstored,
        unacked,
        consumers,
        prefetch,
        last_queue,
        check_leases_at,
    };
    let Err(end) = channel.serve(&mut input).await;
    if let Some(pending) = channel.pending.take() {
        let _ = channel.finish(pending.await);
    }
    channel.unstored = None;
    channel.clear_up().await;
    match end {
        End::Gone => {}
        End::ByClient => channel.send(&method!(Channel, channel, CloseOk {})),
        End::Failed(failure) if failure.closes_connection() => channel.shared.fail(failure),
        End::Failed(failure) => {
            failure.note(&channel.shared.client.session, "channel");
            channel.send(&failure.to_channel_close());
            channel.flush().await;
            channel.skip_to_close(&mut input).await;
        }
    }
    channel.flush().await;
}

impl Channel {
    fn frames(&self) -> Frames {
        Frames::new(self.number, self.shared.terms.frame_max)
    }

    fn emit(&mut self, bytes: Bytes) {
        match self.outbox.is_empty().then(|| self.shared.output.try_reserve().ok()).flatten() {
            Some(place) => place.send(bytes),
            None => self.outbox.push_back(bytes),
        }
    }

    fn emit_frames(&mut self, frames: Frames) {
        if !frames.bytes.is_empty() {
            self.emit(self.shared.client.session.connection.hold(frames.bytes));
        }
    }

    fn send(&mut self, method: &AMQPClass) {
        let mut frames = self.frames();
        frames.method(method);
        self.emit_frames(frames);
    }

    async fn flush(&mut self) {
        for bytes in self.outbox.drain(..) {
            let _ = self.shared.output.send(bytes).await;
        }
    }

    /// After the broker's close, all is ignored but the client's own.
    async fn skip_to_close(&mut self, input: &mut mpsc::UnboundedReceiver<Batch>) {
        let is_close = |it: Command| matches!(it, Command::Method(payload) if frames::method_id(&payload) == CHANNEL_CLOSE);
        let mut has_closed = self.commands.drain(..).flat_map(|it| it.0).any(is_close)
            || self.next_method.as_ref().is_some_and(methods::is_close);
        while !has_closed && let Some(batch) = input.recv().await {
            has_closed = batch.commands.into_iter().any(is_close);
        }
        if has_closed {
            self.send(&method!(Channel, channel, CloseOk {}));
        }
    }

    async fn serve(
        &mut self,
        input: &mut mpsc::UnboundedReceiver<Batch>,
    ) -> Result<std::convert::Infallible, End> {
        let (mut is_open, output) = (true, self.shared.output.clone());
        loop {
            while let Ok(batch) = input.try_recv() {
                self.commands.push_back((batch.commands.into_iter(), batch.memory, batch.room));
            }
            self.advance().await?;
            if !is_open && self.pending.is_none() && self.commands.is_empty() {
                return Err(End::Gone);
            }
            self.give_credit();
            if self.unacked.is_empty() {
                self.check_leases_at = None;
            } else if self.check_leases_at.is_none() {
                self.check_leases_at = Some(Instant::now() + LEASE_CHECKS);
            }
            let wake_at = self.check_leases_at.into_iter().chain(self.prefetch.settles_at()).min();
            tokio::select! {
                place = output.reserve(), if !self.outbox.is_empty() => match (place, self.outbox.pop_front()) {
                    (Ok(place), Some(bytes)) => place.send(bytes),
                    _ => self.outbox.clear(),
                },
                Some(done) = OptionFuture::from(self.pending.as_mut()) => {
                    self.pending = None;
                    self.finish(done)?;
                }
                batch = input.recv(), if is_open => match batch {
                    Some(it) => self.commands.push_back((it.commands.into_iter(), it.memory, it.room)),
                    None => is_open = false,
                },
                Some(event) = self.consumers.events.recv(), if is_open => self.take_event(event).await?,
                Some(()) = OptionFuture::from(wake_at.map(sleep_until)) => self.keep_time()?,
            }
        }
    }

    fn keep_time(&mut self) -> Outcome<()> {
        let now = Instant::now();
        self.settle_prefetch(now);
        match self.check_leases_at.take_if(|at| *at <= now) {
            Some(_) => self.unacked.extend_leases(now, self.number),
            None => Ok(()),
        }
    }

    async fn take_event(&mut self, event: Event) -> Outcome<()> {
        match event {
            Event::Fetched(consumer, fetched) => self.deliver(consumer, fetched),
            Event::Ended(consumer, error) => self.lose_consumer(consumer, error).await?,
        }
        Ok(())
    }

    fn finish(&mut self, done: Done) -> Outcome<()> {
        match done {
            Done::Published(published) => self.finish_publishing(published?),
            Done::Settled(marked) => {
                self.free(marked);
                Ok(())
            }
        }
    }

    /// Takes commands until it has to wait for one, or has none.
    async fn advance(&mut self) -> Result<(), End> {
        while self.pending.is_none() && self.outbox.len() < UNSENT_ANSWERS {
            let is_held_up =
                self.next_method.is_some() || self.failure.is_some() || self.has_full_round();
            if !is_held_up && let Some(command) = self.next_command() {
                self.failure = self.take(command).await.err();
            } else if self.start_storing() || self.start_settling() {
                continue;
            } else if let Some(failure) = self.failure.take() {
                return Err(failure.into());
            } else if let Some(method) = self.next_method.take() {
                self.give_credit();
                self.handle(method).await?;
            } else {
                break;
            }
        }
        Ok(())
    }

    fn next_command(&mut self) -> Option<Command> {
        loop {
            match self.commands.front_mut()?.0.next() {
                Some(command) => return Some(command),
                None => drop(self.commands.pop_front()),
            }
        }
    }

    async fn take(&mut self, command: Command) -> Outcome<()> {
        let payload = match command {
            Command::Open => {
                self.send(&method!(Channel, channel, OpenOk {}));
                return Ok(());
            }
            Command::Fail(failure) => return Err(failure),
            Command::Publish(publish) => {
                return self.add_message(publish).await.map_err(|it| it.during(PUBLISH));
            }
            Command::Method(payload) => payload,
        };
        let (tag, is_multiple, how) = match frames::decode_method(&payload)? {
            AMQPClass::Basic(basic::AMQPMethod::Ack(it)) => {
                (it.delivery_tag, it.multiple, Settle::Ack)
            }
            AMQPClass::Basic(basic::AMQPMethod::Nack(it)) => {
                (it.delivery_tag, it.multiple, Settle::refusal(it.requeue))
            }
            AMQPClass::Basic(basic::AMQPMethod::Reject(it)) => {
                (it.delivery_tag, false, Settle::refusal(it.requeue))
            }
            other => {
                prefetch::check_size(&payload)?;
                self.next_method = Some(other);
                return Ok(());
            }
        };
        self.unacked
            .mark(tag, is_multiple, how)
            .map_err(|it| it.during(frames::method_id(&payload)))
    }
}
