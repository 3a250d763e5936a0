//! A detour's actor. Every node runs one, to screen the records that are published through that node.

use std::sync::Arc;

use mq_model::{FlowDef, PartitionBatch, Role, StreamDef};

use super::{
    FlowMessage, Report,
    screen::{Arrival, DetourCounts, Screen},
};
use crate::{
    core::{Answer, Core},
    supervision::{Address, Behavior, Permit},
};

pub(crate) enum DetourMessage {
    Flow(FlowMessage),
    /// Checks the batches of one publish to the stream, and answers with what is to be stored.
    Screen(Arc<FlowDef>, Arc<StreamDef>, Vec<PartitionBatch>, Arrival, Answer<Vec<PartitionBatch>>),
}

impl From<FlowMessage> for DetourMessage {
    fn from(message: FlowMessage) -> Self {
        Self::Flow(message)
    }
}

pub(crate) struct DetourActor {
    core: Arc<Core>,
    /// Kept until the definition changes, since compiling its schemas is slow.
    screen: Option<Arc<Screen>>,
    counts: Arc<DetourCounts>,
}

impl Behavior for DetourActor {
    type Message = DetourMessage;

    fn start(core: Arc<Core>, _: Address<Self>) -> Self {
        Self { core, screen: None, counts: Arc::default() }
    }

    async fn handle(&mut self, message: DetourMessage, permit: Permit) {
        match message {
            // There is no background work, but this keeps the actor and its counts from being dropped as idle.
            DetourMessage::Flow(FlowMessage::Wake(..)) => {}
            DetourMessage::Flow(FlowMessage::Report(answer)) => {
                let detoured = Arc::clone(&self.counts);
                let _ = answer.send(Ok(Report { detoured, ..Report::default() }));
            }
            DetourMessage::Screen(def, to, batches, arrival, answer) => {
                let Role::Detour(detour) = &def.role else { return drop(answer.send(Ok(batches))) };
                self.screen.take_if(|screen| !Arc::ptr_eq(&screen.def, &def));
                let compile = || Screen::new(&def, detour, &self.counts).into();
                let screen = Arc::clone(self.screen.get_or_insert_with(compile));
                let core = Arc::clone(&self.core);
                // In a task, so that a slow webhook holds up no other publisher. The task keeps the
                // permit, so the mailbox's size still limits how much is being screened.
                tokio::spawn(async move {
                    let screened = screen.pass_all(&core, &to, batches, arrival).await;
                    let _ = answer.send(screened.map_err(Into::into));
                    drop(permit);
                });
            }
        }
    }
}
