//! Runs a [`Behavior`] as a ractor actor. ractor carries one wake-up for all the messages that wait.

use std::sync::{
    Arc, Weak,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use parking_lot::Mutex;
use ractor::{Actor, ActorProcessingErr, ActorRef};
use tokio::sync::oneshot;

use super::{
    Address, Behavior, Mailbox, Permit,
    supervisor::{Child, Supervisor},
};
use crate::core::Core;

pub(super) enum Letter<M> {
    Message(M, Permit, Queued),
    /// Start afresh, after the messages before this one.
    Reset(oneshot::Sender<()>),
}

/// Counts a message for as long as it waits.
pub(super) struct Queued(Arc<AtomicU64>);

impl Queued {
    pub fn new(count: &Arc<AtomicU64>) -> Self {
        count.fetch_add(1, Relaxed);
        Self(Arc::clone(count))
    }
}

impl Drop for Queued {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

/// Reaches an actor until it crashes or stops.
pub(super) struct Handle<M> {
    actor: ActorRef<()>,
    letters: Weak<Mutex<Vec<Letter<M>>>>,
}

impl<M> Handle<M> {
    /// Says whether the actor is still there.
    pub fn send(&self, letter: Letter<M>) -> bool {
        let Some(letters) = self.letters.upgrade() else { return false };
        let mut letters = letters.lock();
        let is_woken = !letters.is_empty() || self.actor.send_message(()).is_ok();
        if is_woken {
            letters.push(letter);
        }
        is_woken
    }

    pub fn stop(&self) {
        self.actor.stop(None);
    }

    pub fn kill(&self) {
        self.actor.kill();
    }
}

impl<M> Clone for Handle<M> {
    fn clone(&self) -> Self {
        Self { actor: self.actor.clone(), letters: Weak::clone(&self.letters) }
    }
}

pub(super) struct Shell<B: Behavior> {
    target: Arc<str>,
    core: Arc<Core>,
    mailbox: Weak<Mailbox<B>>,
    /// They are dropped with the actor, which tells their senders.
    letters: Arc<Mutex<Vec<Letter<B::Message>>>>,
}

impl<B: Behavior> Shell<B> {
    pub fn new(target: &Arc<str>, core: &Arc<Core>, mailbox: Weak<Mailbox<B>>) -> Self {
        Self {
            target: Arc::clone(target),
            core: Arc::clone(core),
            mailbox,
            letters: Arc::default(),
        }
    }

    pub fn spawn(
        self,
        supervisor: &Supervisor,
        child: Weak<dyn Child>,
    ) -> Option<Handle<B::Message>> {
        let letters = Arc::downgrade(&self.letters);
        supervisor.spawn(self, child).map(|actor| Handle { actor, letters })
    }

    fn behavior(&self) -> B {
        assert!(
            !mq_store::faults::lasts(format_args!("panic-at-start/{}", self.target)),
            "injected fault"
        );
        let myself = Address(Weak::clone(&self.mailbox));
        myself.set_resting(false);
        B::start(Arc::clone(&self.core), myself)
    }
}

impl<B: Behavior> Actor for Shell<B> {
    type Msg = ();
    type State = Option<B>;
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<()>, (): ()) -> Result<Option<B>, ActorProcessingErr> {
        Ok(None)
    }

    /// ractor tells the supervisor of a panic here, but not of one in `pre_start`.
    async fn post_start(
        &self,
        _: ActorRef<()>,
        behavior: &mut Option<B>,
    ) -> Result<(), ActorProcessingErr> {
        *behavior = Some(self.behavior());
        Ok(())
    }

    async fn handle(
        &self,
        _: ActorRef<()>,
        (): (),
        behavior: &mut Option<B>,
    ) -> Result<(), ActorProcessingErr> {
        let behavior = behavior.as_mut().ok_or("the actor has not started")?;
        if B::YIELDS {
            tokio::task::yield_now().await;
        }
        let letters = std::mem::take(&mut *self.letters.lock());
        for letter in letters {
            match letter {
                Letter::Message(message, permit, queued) => {
                    drop(queued);
                    assert!(
                        !mq_store::faults::strikes(format_args!("panic/{}", self.target)),
                        "injected fault"
                    );
                    behavior.handle(message, permit).await;
                }
                Letter::Reset(done) => {
                    behavior.flush();
                    *behavior = self.behavior();
                    let _ = done.send(());
                }
            }
        }
        behavior.flush();
        Ok(())
    }
}
