//! The actor of a router, a tap or a replay. The three differ only in the rules that the copier follows.

use std::{sync::Arc, time::Duration};

use mq_model::{FlowDef, FlowId, Partition};
use tokio::time::Instant;

use super::{
    FlowMessage, Report,
    copier::{Copier, Obstacle},
    leadership::{Decision, Leadership},
};
use crate::{
    Broker,
    core::Core,
    supervision::{Address, Alarm, Behavior, Permit},
    throttle::THROTTLE_NAP,
};

/// The broker's rounds skip a resting flow, so it wakes itself this often to not be stopped as idle.
const KEEP_ALIVE: Duration = Duration::from_secs(30);

pub(crate) struct CopyActor(CopyLoop<Self>);

impl Behavior for CopyActor {
    type Message = FlowMessage;

    fn start(_: Arc<Core>, myself: Address<Self>) -> Self {
        Self(CopyLoop::new(myself))
    }

    async fn handle(&mut self, message: FlowMessage, _permit: Permit) {
        match message {
            FlowMessage::Wake(broker, id) => {
                if let Some(def) = self.0.wake(&broker, id).await {
                    self.0.copy(broker, &def, false).await;
                }
            }
            FlowMessage::Report(answer) => drop(answer.send(Ok(self.0.report()))),
        }
    }
}

/// Runs the copier over a flow's source partitions, and wakes its actor when there is more to copy.
pub(super) struct CopyLoop<B: Behavior> {
    myself: Address<B>,
    leadership: Leadership,
    alarm: Option<Alarm>,
}

impl<B: Behavior<Message = FlowMessage>> CopyLoop<B> {
    pub fn new(myself: Address<B>) -> Self {
        Self { myself, leadership: Leadership::default(), alarm: None }
    }

    pub fn report(&self) -> Report {
        self.leadership.report()
    }

    /// Cancels the alarm, and returns the flow if this node should copy for it now.
    pub async fn wake(&mut self, broker: &Broker, id: FlowId) -> Option<Arc<FlowDef>> {
        self.alarm = None;
        self.myself.set_resting(false);
        match self.leadership.decide(broker, id).await {
            Decision::Run(def) => Some(def),
            Decision::Stop | Decision::Unknown => None,
        }
    }

    /// Advances each source partition that this node leads by one batch, and sets the alarm for the next.
    pub async fn copy(&mut self, broker: Broker, def: &FlowDef, checks_timeouts: bool) {
        let core = broker.core();
        let (mut watches, mut has_moved, mut obstacle) = (Vec::new(), false, None);
        let mut may_rest = def.role.only_follows();
        let has_passed_all = |source: &Partition| {
            source.flow(def.id).is_some_and(|it| {
                it.plan.is_none() && it.skipped.is_empty() && it.next_offset >= source.stable_end()
            })
        };
        for name in def.reads() {
            let Ok(source) = broker.stream(&def.stream(name)) else {
                obstacle = Some(format!("its source, stream '{name}', does not exist"));
                continue;
            };
            watches.push(core.watchers.watch(source.id));
            for place in
                Vec::from_iter(source.partitions().filter(|it| self.leadership.leads(it.0)))
            {
                let closed = Default::default();
                let copier = Copier { core, broker: &broker, def, source: &source, place, closed };
                match copier.advance(checks_timeouts).await {
                    Ok(moved) => has_moved |= moved,
                    Err(Obstacle(cause)) => obstacle = obstacle.or(Some(cause)),
                }
                may_rest &= core.with_partition(place, has_passed_all).unwrap_or(false);
            }
        }
        // A blocked flow sets no alarm: it retries at the next round, and not at every publish.
        if has_moved || obstacle.is_none() {
            let is_throttled = core.throttles.room(def.id.0, def.control) == 0;
            let pause = if has_moved {
                Duration::ZERO
            } else if is_throttled {
                THROTTLE_NAP
            } else {
                KEEP_ALIVE
            };
            self.myself.set_resting(may_rest && obstacle.is_none());
            let wake = FlowMessage::Wake(broker.clone(), def.id);
            self.alarm = Some(self.myself.alarm(watches, Instant::now() + pause, wake));
        }
        self.leadership.note_obstacle(&broker, def.id, obstacle);
    }
}
