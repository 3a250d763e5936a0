//! A replication binding's actor. It starts and stops the worker that ships records to another site.

use std::sync::Arc;

use futures_util::FutureExt;
use mq_model::FlowId;

use super::{
    FlowMessage, Report,
    leadership::{Decision, Leadership, has_grants},
};
use crate::{
    Broker,
    core::{Answer, Core},
    replication::Worker,
    supervision::{Address, Behavior, Permit},
};

pub(crate) enum BindingMessage {
    Flow(FlowMessage),
    /// Runs the worker once, even if it is backing off.
    Poll(Broker, FlowId, Answer<()>),
}

impl From<FlowMessage> for BindingMessage {
    fn from(message: FlowMessage) -> Self {
        Self::Flow(message)
    }
}

#[derive(Default)]
pub(crate) struct BindingActor {
    leadership: Leadership,
    worker: Worker,
}

impl Behavior for BindingActor {
    type Message = BindingMessage;

    fn start(_: Arc<Core>, _: Address<Self>) -> Self {
        Self::default()
    }

    async fn handle(&mut self, message: BindingMessage, _permit: Permit) {
        match message {
            BindingMessage::Flow(FlowMessage::Wake(broker, id)) => {
                match self.leadership.decide(&broker, id).await {
                    Decision::Run(def) if has_grants(&broker, &def) => {
                        self.worker.keep_running(broker, &def);
                    }
                    Decision::Run(_) | Decision::Stop => self.worker.stop(),
                    Decision::Unknown => {}
                }
            }
            BindingMessage::Flow(FlowMessage::Report(answer)) => {
                let worker = self.worker.status();
                let _ = answer.send(Ok(Report { worker, ..self.leadership.report() }));
            }
            BindingMessage::Poll(broker, id, answer) => {
                tokio::spawn(self.worker.poll(broker, id).map(|()| answer.send(Ok(()))));
            }
        }
    }
}
