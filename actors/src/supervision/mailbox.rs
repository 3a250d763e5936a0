//! An actor's address, which outlasts its restarts and bounds the bytes that wait for it.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use backon::{BackoffBuilder, ExponentialBuilder};
use mq_model::limits::MIB;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use super::{
    Address,
    shell::{Handle, Letter, Queued, Shell},
    supervisor::{Child, Supervisor},
};
use crate::{
    BrokerError,
    core::{Answer, Core},
};

/// Room for the largest request, with its overhead.
const MAILBOX_BYTES: u64 = 40 * MIB;
/// What a message is taken to weigh apart from its records.
const MESSAGE_BYTES: usize = 1024;
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(20))
    .with_max_times(MAX_CRASHES as usize - 1);
/// An actor is parked at this many crashes, each within [`STABLE_AFTER`] of the one before.
const MAX_CRASHES: u32 = 8;
const RESET_DEADLINE: Duration = Duration::from_secs(5);
const STABLE_AFTER: Duration = Duration::from_secs(30);

/// A message's share of its mailbox, which is given back when this is dropped.
pub(crate) type Permit = OwnedSemaphorePermit;

/// What one kind of actor does. After a crash it is made again by [`Self::start`].
pub(crate) trait Behavior: Send + Sized + 'static {
    type Message: Send + 'static;

    /// Whether it lets the other tasks run before it takes its messages, so that it gets more at once.
    const YIELDS: bool = false;

    fn start(core: Arc<Core>, myself: Address<Self>) -> Self;

    fn handle(&mut self, message: Self::Message, permit: Permit)
    -> impl Future<Output = ()> + Send;

    /// Called after the messages that were taken at once.
    fn flush(&mut self) {}
}

/// An actor as operators see it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Component {
    /// Its kind, and after a colon what it serves.
    pub target: Arc<str>,
    pub state: std::borrow::Cow<'static, str>,
    pub restarts: u64,
    pub mailbox_depth: u64,
    pub mailbox_bytes: u64,
}

enum Status<M> {
    Running(Handle<M>),
    Restarting,
    Parked,
}

struct State<M> {
    status: Status<M>,
    crashes: u32,
    restarts: u64,
    last_crash: Option<Instant>,
    needed_until: Instant,
}

pub(crate) struct Mailbox<B: Behavior> {
    target: Arc<str>,
    core: Arc<Core>,
    supervisor: Supervisor,
    room: Arc<Semaphore>,
    queued: Arc<AtomicU64>,
    pub(super) is_resting: AtomicBool,
    state: Mutex<State<B::Message>>,
}

impl<B: Behavior> Mailbox<B> {
    /// Starts an actor. `target` names it to operators, as in `stream:orders/0`.
    pub fn start(target: &str, core: &Arc<Core>, supervisor: &Supervisor) -> Arc<Self> {
        let state = State {
            status: Status::Restarting,
            crashes: 0,
            restarts: 0,
            last_crash: None,
            needed_until: Instant::now(),
        };
        let mailbox = Arc::new(Self {
            target: target.into(),
            core: Arc::clone(core),
            supervisor: supervisor.clone(),
            room: Arc::new(Semaphore::new(MAILBOX_BYTES as usize)),
            queued: Arc::default(),
            is_resting: AtomicBool::new(false),
            state: state.into(),
        });
        Arc::clone(&mailbox).restart();
        mailbox
    }

    /// Sends a message that carries `bytes` at once, and gives its answer later.
    pub fn ask<T, F: FnOnce(Answer<T>) -> B::Message>(
        &self,
        bytes: usize,
        message: F,
    ) -> impl Future<Output = Result<T, BrokerError>> + use<B, T, F> {
        let (answer, outcome) = oneshot::channel();
        let sent = self.send((bytes + MESSAGE_BYTES).min(MAILBOX_BYTES as usize), message(answer));
        async move {
            sent?;
            outcome.await.unwrap_or_else(|_| Err(BrokerError::unanswered()))
        }
    }

    /// Sends one of the broker's own messages, of which there are few, even to a full mailbox.
    pub fn tell(&self, message: B::Message) {
        let _ = self.send(usize::from(self.room.available_permits() > MESSAGE_BYTES), message);
    }

    /// As [`Self::tell`], unless the actor is busy.
    pub fn nudge(&self, message: B::Message) {
        if self.is_empty() {
            self.tell(message);
        }
    }

    /// Starts the actor afresh, even if it is parked. One that does not get to that in time is killed.
    pub async fn reset(self: &Arc<Self>) {
        let (done, is_reset) = oneshot::channel();
        let running = {
            let mut state = self.state.lock();
            (state.crashes, state.restarts) = (0, state.restarts + 1);
            match &state.status {
                Status::Running(actor) => Some(actor.clone()),
                Status::Restarting => return,
                Status::Parked => None,
            }
        };
        if let Some(actor) = running {
            actor.send(Letter::Reset(done));
            // If it has crashed meanwhile, its supervisor restarts it.
            if tokio::time::timeout(RESET_DEADLINE, is_reset).await.is_ok() {
                return;
            }
            actor.kill();
        }
        self.supervisor.unpark(&self.target);
        Arc::clone(self).restart();
    }

    pub fn describe(&self) -> Component {
        let State { status, restarts, .. } = &*self.state.lock();
        let state = match status {
            Status::Running(_) => "running",
            Status::Restarting => "restarting",
            Status::Parked => "parked",
        };
        let mailbox_bytes = MAILBOX_BYTES - self.room.available_permits() as u64;
        Component {
            target: Arc::clone(&self.target),
            state: state.into(),
            restarts: *restarts,
            mailbox_depth: self.queued.load(Relaxed),
            mailbox_bytes,
        }
    }

    /// Whether every message has been dealt with.
    pub fn is_empty(&self) -> bool {
        self.room.available_permits() == MAILBOX_BYTES as usize
    }

    /// Whether the actor has said that its own alarm will tell it of any work.
    pub fn is_resting(&self) -> bool {
        self.is_resting.load(Relaxed)
    }

    fn send(&self, weight: usize, message: B::Message) -> Result<(), BrokerError> {
        let target = || self.target.to_string();
        let permit = Arc::clone(&self.room).try_acquire_many_owned(weight as u32);
        let permit = permit.map_err(|_| BrokerError::Overloaded(target()))?;
        let mut state = self.state.lock();
        state.needed_until = state.needed_until.max(Instant::now());
        match &state.status {
            Status::Running(actor) => {
                let is_sent =
                    actor.send(Letter::Message(message, permit, Queued::new(&self.queued)));
                is_sent.then_some(()).ok_or_else(|| BrokerError::Restarting(target()))
            }
            Status::Restarting => Err(BrokerError::Restarting(target())),
            Status::Parked => Err(BrokerError::Parked(target())),
        }
    }

    /// Keeps the actor from being stopped as idle, because it holds something that lasts so long.
    pub fn keep_for(&self, duration: Duration) {
        let mut state = self.state.lock();
        state.needed_until = state.needed_until.max(Instant::now() + duration);
    }

    pub(super) fn has_been_idle_for(&self, duration: Duration) -> bool {
        let state = self.state.lock();
        matches!(state.status, Status::Running(_))
            && state.needed_until.elapsed() >= duration
            && self.is_empty()
    }
}

impl<B: Behavior> Child for Mailbox<B> {
    fn target(&self) -> &str {
        &self.target
    }

    fn crashed(&self) -> Option<Duration> {
        let mut state = self.state.lock();
        let is_relapse =
            state.last_crash.replace(Instant::now()).is_some_and(|at| at.elapsed() < STABLE_AFTER);
        state.crashes = if is_relapse { state.crashes + 1 } else { 1 };
        let backoff = BACKOFF.build().nth(state.crashes as usize - 1);
        state.restarts += u64::from(backoff.is_some());
        state.status = if backoff.is_some() { Status::Restarting } else { Status::Parked };
        backoff
    }

    fn restart(self: Arc<Self>) {
        let shell = Shell::new(&self.target, &self.core, Arc::downgrade(&self));
        let child: Weak<Self> = Arc::downgrade(&self);
        let mut state = self.state.lock();
        state.status = shell.spawn(&self.supervisor, child).map_or(Status::Parked, Status::Running);
    }
}

impl<B: Behavior> Drop for Mailbox<B> {
    fn drop(&mut self) {
        if let Status::Running(actor) = &self.state.get_mut().status {
            actor.stop();
        }
    }
}
