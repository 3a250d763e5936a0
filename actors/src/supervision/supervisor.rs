//! A supervisor: it hears of a child's crash, and starts the child again when its backoff is over.

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use ractor::{Actor, ActorCell, ActorId, ActorProcessingErr, ActorRef, SpawnErr, SupervisionEvent};

/// A supervised actor, whatever its type.
pub(super) trait Child: Send + Sync {
    fn target(&self) -> &str;
    /// Notes a crash, and gives the time until the restart, or `None` if the child is now parked.
    fn crashed(&self) -> Option<Duration>;
    fn restart(self: Arc<Self>);
}

#[derive(Default)]
struct Family {
    running: Mutex<HashMap<ActorId, Weak<dyn Child>>>,
    parked: Mutex<Vec<Weak<dyn Child>>>,
    restarts: AtomicU64,
}

/// A handle to a supervisor. All supervisors of one tree report into the same counts.
#[derive(Clone)]
pub(crate) struct Supervisor {
    cell: ActorCell,
    family: Arc<Family>,
}

impl Supervisor {
    pub async fn root() -> Result<Self, SpawnErr> {
        let family = Arc::<Family>::default();
        let (actor, _) = Actor::spawn(None, SupervisorActor(Arc::clone(&family)), ()).await?;
        Ok(Self { cell: actor.get_cell(), family })
    }

    pub async fn branch(&self) -> Result<Self, SpawnErr> {
        let (actor, _) =
            self.cell.spawn_linked(None, SupervisorActor(Arc::clone(&self.family)), ()).await?;
        Ok(Self { cell: actor.get_cell(), family: Arc::clone(&self.family) })
    }

    /// Starts an actor beneath this supervisor. Messages may be sent to it at once.
    pub(super) fn spawn<A: Actor<Arguments = ()>>(
        &self,
        actor: A,
        child: Weak<dyn Child>,
    ) -> Option<ActorRef<A::Msg>> {
        // Held across the spawn, so that even an immediate crash finds its child.
        let mut running = self.family.running.lock();
        let (actor, _) =
            ractor::ActorRuntime::spawn_linked_instant(None, actor, (), self.cell.clone()).ok()?;
        running.insert(actor.get_id(), child);
        Some(actor)
    }

    pub fn restarts(&self) -> u64 {
        self.family.restarts.load(Relaxed)
    }

    pub(super) fn unpark(&self, target: &str) {
        // By its address, since two tenants can have the same target.
        self.family
            .parked
            .lock()
            .retain(|child| child.upgrade().is_some_and(|it| !std::ptr::eq(it.target(), target)));
    }

    pub fn parked(&self) -> Vec<String> {
        let parked = self.family.parked.lock();
        parked.iter().filter_map(Weak::upgrade).map(|child| child.target().to_owned()).collect()
    }

    /// Stops this supervisor and everything beneath it.
    pub async fn stop(&self) {
        let _ = self.cell.stop_and_wait(None, Some(Duration::from_secs(1))).await;
    }
}

struct SupervisorActor(Arc<Family>);

struct Restart(Weak<dyn Child>);

impl Actor for SupervisorActor {
    type Msg = Restart;
    type State = ();
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<Restart>, (): ()) -> Result<(), ActorProcessingErr> {
        Ok(())
    }

    async fn handle(
        &self,
        _: ActorRef<Restart>,
        Restart(child): Restart,
        (): &mut (),
    ) -> Result<(), ActorProcessingErr> {
        if let Some(child) = child.upgrade() {
            self.0.restarts.fetch_add(1, Relaxed);
            child.restart();
        }
        Ok(())
    }

    async fn handle_supervisor_evt(
        &self,
        myself: ActorRef<Restart>,
        event: SupervisionEvent,
        (): &mut (),
    ) -> Result<(), ActorProcessingErr> {
        let (cell, cause) = match event {
            SupervisionEvent::ActorFailed(cell, cause) => (cell, Some(cause)),
            SupervisionEvent::ActorTerminated(cell, ..) => (cell, None),
            _ => return Ok(()),
        };
        let child = self.0.running.lock().remove(&cell.get_id()).and_then(|child| child.upgrade());
        let (Some(child), Some(cause)) = (child, cause) else { return Ok(()) };
        let (backoff, weak) = (child.crashed(), Arc::downgrade(&child));
        if let Some(backoff) = backoff {
            tracing::error!(actor = child.target(), %cause, ?backoff, "an actor crashed; restarting it");
            myself.send_after(backoff, || Restart(weak));
        } else {
            tracing::error!(actor = child.target(), %cause, "an actor keeps crashing; parking it");
            self.0.parked.lock().push(weak);
        }
        Ok(())
    }
}
