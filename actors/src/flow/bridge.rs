//! A bridge's actor. It starts and stops the worker that is connected to the MQTT broker.

use std::sync::Arc;

use super::{
    FlowMessage, Report,
    leadership::{Decision, Leadership, has_grants},
};
use crate::{
    bridge::Worker,
    core::Core,
    supervision::{Address, Behavior, Permit},
};

pub(crate) struct BridgeActor {
    core: Arc<Core>,
    leadership: Leadership,
    worker: Worker,
    /// The flow that the worker was started for.
    running: Option<mq_model::FlowId>,
}

impl Behavior for BridgeActor {
    type Message = FlowMessage;

    fn start(core: Arc<Core>, _: Address<Self>) -> Self {
        Self { core, leadership: Leadership::default(), worker: Worker::default(), running: None }
    }

    async fn handle(&mut self, message: FlowMessage, _permit: Permit) {
        match message {
            FlowMessage::Wake(broker, id) => match self.leadership.decide(&broker, id).await {
                Decision::Run(def) if has_grants(&broker, &def) => {
                    self.running = Some(id);
                    self.worker.keep_running(broker, &def);
                }
                Decision::Run(_) | Decision::Stop => self.worker.stop(),
                Decision::Unknown => {}
            },
            FlowMessage::Report(answer) => {
                // Whoever pauses or deletes it asks this, and then takes it that nothing more crosses.
                let latest = self
                    .running
                    .and_then(|id| self.core.with_catalog(|it| it.flow_by_id(id).cloned()));
                if latest.is_none_or(|it| it.control.is_paused) {
                    self.worker.stop();
                }
                let (bridge, report) = (self.worker.status(), self.leadership.report());
                let obstacle = report.obstacle.or(bridge.obstacle.clone());
                let _ = answer.send(Ok(Report { bridge, obstacle, ..report }));
            }
        }
    }
}
