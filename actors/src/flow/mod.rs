//! A flow's actor: a router, tap, replay or proxy copies; a detour screens; a probe tests;
//! a binding ships.

mod copier;
mod delivery;
mod detour;
mod probe;
mod proxy;

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use futures_util::{FutureExt, future::join_all};
use mq_model::{
    FlowDef, FlowId, FlowKind, Partition, PartitionBatch, Probe, Role, ShardId, StreamDef,
    TestResult,
};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

pub use self::detour::{Arrival, DetourCounts, compile_schema};
pub(crate) use self::proxy::correlation_id;
use self::{
    copier::{Copier, Obstacle},
    detour::Screen,
};
use crate::{
    Broker, BrokerError,
    core::{Answer, Core},
    replication::Worker,
    replication::WorkerStatus,
    supervision::{Address, Alarm, Behavior, Permit},
    throttle::THROTTLE_NAP,
};

/// The broker's rounds wake a flow that is not resting. One that is must not be stopped as idle.
const NAP: Duration = Duration::from_secs(30);
const TIMEOUT_CHECKS_EVERY: Duration = Duration::from_millis(200);
const KEPT_RESULTS: usize = 100;

pub(crate) enum FlowMessage {
    Work(Broker, FlowId),
    Screen(Arc<FlowDef>, Arc<StreamDef>, Vec<PartitionBatch>, Arrival, Answer<Vec<PartitionBatch>>),
    Tested(Broker, FlowId, TestResult),
    /// Runs a binding's worker once.
    Poll(Broker, FlowId, Answer<()>),
    /// Its answer comes after any copying that had begun.
    Report(Answer<Report>),
}

/// What a flow's actor knows and the store does not.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// Why it is held back, if it is.
    pub obstacle: Option<String>,
    pub detoured: Arc<DetourCounts>,
    /// A probe's last runs, oldest first.
    pub results: VecDeque<TestResult>,
    pub worker: WorkerStatus,
}

pub(crate) struct FlowActor {
    core: Arc<Core>,
    myself: Address<Self>,
    alarm: Option<Alarm>,
    report: Report,
    screen: Option<Arc<Screen>>,
    testing: Option<AbortOnDropHandle<()>>,
    worker: Worker,
    /// When a probe last ran, or a proxy last looked for timeouts.
    last_run: Option<Instant>,
    /// The home and the term for which it has caught up.
    leader_term: Option<(ShardId, u64)>,
}

impl Behavior for FlowActor {
    type Message = FlowMessage;

    fn start(core: Arc<Core>, myself: Address<Self>) -> Self {
        Self {
            core,
            myself,
            alarm: None,
            report: Report::default(),
            screen: None,
            testing: None,
            worker: Worker::default(),
            last_run: None,
            leader_term: None,
        }
    }

    async fn handle(&mut self, message: FlowMessage, permit: Permit) {
        match message {
            FlowMessage::Work(broker, id) => self.work(broker, id).await,
            FlowMessage::Report(answer) => drop(
                answer.send(Ok(Report { worker: self.worker.status(), ..self.report.clone() })),
            ),
            FlowMessage::Poll(broker, id, answer) => {
                drop(tokio::spawn(self.worker.poll(broker, id).map(|()| answer.send(Ok(())))))
            }
            FlowMessage::Tested(broker, id, result) => {
                self.report.results.push_back(result);
                self.report.results.drain(..self.report.results.len().saturating_sub(KEPT_RESULTS));
                self.testing = None;
                self.work(broker, id).await;
            }
            FlowMessage::Screen(def, to, mut batches, arrival, answer) => {
                let Role::Detour(detour) = &def.role else { return drop(answer.send(Ok(batches))) };
                self.screen.take_if(|screen| !Arc::ptr_eq(&screen.def, &def));
                let screen = Arc::clone(self.screen.get_or_insert_with(|| {
                    Screen::new(&def, detour, &self.report.detoured).into()
                }));
                let core = Arc::clone(&self.core);
                // One slow webhook call must not hold up other publishers. The mailbox still bounds them all.
                tokio::spawn(async move {
                    let (mut outcome, mut room) = (Ok(()), detour::SCREENED_BYTES);
                    for batch in &mut batches {
                        outcome = screen.pass(&core, &to, (batch, &mut room), arrival).await;
                        if outcome.is_err() {
                            break;
                        }
                    }
                    drop((
                        answer.send(outcome.map(|()| batches).map_err(BrokerError::from)),
                        permit,
                    ));
                });
            }
        }
    }
}

impl FlowActor {
    async fn work(&mut self, broker: Broker, id: FlowId) {
        self.alarm = None;
        self.myself.set_resting(false);
        let def = match self.take_over(&broker, id).await {
            Ok(def) => def,
            Err(error) => return self.note_obstacle(id, Some(error.to_string())),
        };
        let Some(def) = def.filter(|def| !is_paused(def) && !broker.is_stopping()) else {
            self.worker.stop();
            return (self.testing, self.report.obstacle) = (None, None);
        };
        let lack = self.core.with_catalog(|catalog| catalog.lack_of_grant(&def));
        match &def.role {
            Role::Replication(_) | Role::Probe(_) if lack.is_some() => {
                self.worker.stop();
                self.testing = None;
            }
            Role::Detour(_) => {}
            Role::Replication(_) => self.worker.keep_running(broker, &def),
            Role::Probe(probe) => self.test(broker, &def, probe),
            _ => self.copy(broker, &def).await,
        }
    }

    /// Gives the flow, if it is for this node to run. What the last leader went by, such as a
    /// pause or new rules, may be in shards that this node is behind in.
    async fn take_over(
        &mut self,
        broker: &Broker,
        id: FlowId,
    ) -> Result<Option<Arc<FlowDef>>, BrokerError> {
        loop {
            let def = self.core.with_catalog(|catalog| catalog.flow_by_id(id).cloned());
            let Some(def) = def.filter(|def| def.kind() != FlowKind::Detour) else {
                return Ok(None);
            };
            let home = self.core.home_of(&def);
            let Some(term) = self.core.leader_term(home) else { return Ok(None) };
            if self.leader_term == Some((home, term)) {
                return Ok(Some(def));
            }
            self.core.catch_up(ShardId::CATALOG).await?;
            // A partition that is out of reach must not hold up the others.
            let sources = def.reads().filter_map(|name| broker.stream(&def.stream(name)).ok());
            let shards = BTreeSet::from_iter(sources.flat_map(|it| it.shards.clone()));
            join_all(shards.into_iter().map(|shard| self.core.catch_up(shard))).await;
            (self.leader_term, self.report.obstacle) = (Some((home, term)), None);
        }
    }

    fn note_obstacle(&mut self, id: FlowId, obstacle: Option<String>) {
        if let (None, Some(cause)) = (&self.report.obstacle, &obstacle) {
            let flow = self.core.with_catalog(|it| it.flow_by_id(id).map(|def| def.target()));
            tracing::warn!(flow, "a flow is held back: {cause}");
        }
        self.report.obstacle = obstacle;
    }

    fn test(&mut self, broker: Broker, def: &Arc<FlowDef>, probe: &Probe) {
        if self.testing.as_ref().is_some_and(|task| !task.is_finished()) {
            return;
        }
        let due = self.last_run.map(|at| at + Duration::from_millis(probe.interval_ms));
        if let Some(due) = due.filter(|due| *due > Instant::now()) {
            return self.alarm =
                Some(self.myself.alarm(Vec::new(), due, FlowMessage::Work(broker, def.id)));
        }
        let (myself, def, probe) = (self.myself.clone(), Arc::clone(def), probe.clone());
        self.last_run = Some(Instant::now());
        self.testing = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            let result = broker.run_probe(&def, &probe).await;
            myself.tell(FlowMessage::Tested(broker, def.id, result));
        })));
    }

    async fn copy(&mut self, broker: Broker, def: &FlowDef) {
        let checks_timeouts = self.last_run.is_none_or(|at| at.elapsed() >= TIMEOUT_CHECKS_EVERY);
        self.last_run = if checks_timeouts { Some(Instant::now()) } else { self.last_run };
        let (mut watches, mut has_moved, mut obstacle) = (Vec::new(), false, None);
        let mut is_done = def.role.only_follows();
        let has_passed_all = |source: &Partition| {
            source.flow(def.id).is_some_and(|it| {
                it.plan.is_none() && it.skipped.is_empty() && it.next_offset >= source.end_offset()
            })
        };
        for name in def.reads() {
            let Ok(source) = broker.stream(&def.stream(name)) else {
                obstacle = Some(format!("its source, stream '{name}', does not exist"));
                continue;
            };
            watches.push(broker.records().watch(&source));
            for place in source.partitions() {
                let copier = Copier {
                    core: &self.core,
                    broker: &broker,
                    def,
                    source: &source,
                    place,
                    closed: Default::default(),
                };
                match copier.advance(checks_timeouts).await {
                    Ok(moved) => has_moved |= moved,
                    Err(Obstacle(cause)) => obstacle = obstacle.or(Some(cause)),
                }
                is_done &= self.core.with_partition(place, has_passed_all).unwrap_or(false);
            }
        }
        // One that is held waits for the next round, rather than try again at each publish.
        if has_moved || obstacle.is_none() {
            let is_spent = self.core.throttles.room(def.id.0, def.control) == 0;
            let nap = if has_moved {
                Duration::ZERO
            } else if is_spent {
                THROTTLE_NAP
            } else {
                NAP
            };
            self.myself.set_resting(is_done && obstacle.is_none());
            self.alarm = Some(self.myself.alarm(
                watches,
                Instant::now() + nap,
                FlowMessage::Work(broker, def.id),
            ));
        }
        self.note_obstacle(def.id, obstacle);
    }
}

/// A replay that is cancelled has still to let go of its records, even if it was paused.
fn is_paused(def: &FlowDef) -> bool {
    def.control.is_paused && !matches!(&def.role, Role::Replay(replay) if replay.is_cancelled)
}
