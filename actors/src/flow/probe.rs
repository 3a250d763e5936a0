//! A probe's actor. It sends a test message at each interval, and keeps the latest results.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use mq_model::{FlowId, Role, TestResult};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::{
    FlowMessage, Report,
    leadership::{Decision, Leadership, has_grants},
};
use crate::{
    Broker,
    core::Core,
    supervision::{Address, Alarm, Behavior, Permit},
};

const KEPT_RESULTS: usize = 100;

pub(crate) enum ProbeMessage {
    Flow(FlowMessage),
    /// From the task that ran a test.
    Tested(Broker, FlowId, TestResult),
}

impl From<FlowMessage> for ProbeMessage {
    fn from(message: FlowMessage) -> Self {
        Self::Flow(message)
    }
}

pub(crate) struct ProbeActor {
    myself: Address<Self>,
    leadership: Leadership,
    alarm: Option<Alarm>,
    /// A test runs in a task, so that the actor can answer while it waits for the message.
    test: Option<AbortOnDropHandle<()>>,
    last_started: Option<Instant>,
    results: VecDeque<TestResult>,
}

impl Behavior for ProbeActor {
    type Message = ProbeMessage;

    fn start(_: Arc<Core>, myself: Address<Self>) -> Self {
        Self {
            myself,
            leadership: Leadership::default(),
            alarm: None,
            test: None,
            last_started: None,
            results: VecDeque::new(),
        }
    }

    async fn handle(&mut self, message: ProbeMessage, _permit: Permit) {
        match message {
            ProbeMessage::Flow(FlowMessage::Wake(broker, id)) => self.test_if_due(broker, id).await,
            ProbeMessage::Flow(FlowMessage::Report(answer)) => {
                let results = self.results.clone();
                let _ = answer.send(Ok(Report { results, ..self.leadership.report() }));
            }
            ProbeMessage::Tested(broker, id, result) => {
                if self.results.len() == KEPT_RESULTS {
                    self.results.pop_front();
                }
                self.results.push_back(result);
                self.test = None;
                self.test_if_due(broker, id).await;
            }
        }
    }
}

impl ProbeActor {
    async fn test_if_due(&mut self, broker: Broker, id: FlowId) {
        self.alarm = None;
        let def = match self.leadership.decide(&broker, id).await {
            Decision::Run(def) if has_grants(&broker, &def) => def,
            Decision::Run(_) | Decision::Stop => return self.test = None,
            Decision::Unknown => return,
        };
        let Role::Probe(probe) = &def.role else { return };
        if self.test.as_ref().is_some_and(|task| !task.is_finished()) {
            return;
        }
        let due = self.last_started.map(|at| at + Duration::from_millis(probe.interval_ms));
        if let Some(due) = due.filter(|due| *due > Instant::now()) {
            let wake = FlowMessage::Wake(broker, id).into();
            return self.alarm = Some(self.myself.alarm(Vec::new(), due, wake));
        }
        let (myself, probe) = (self.myself.clone(), probe.clone());
        self.last_started = Some(Instant::now());
        self.test = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            let result = broker.run_probe(&def, &probe).await;
            myself.tell(ProbeMessage::Tested(broker, id, result));
        })));
    }
}
