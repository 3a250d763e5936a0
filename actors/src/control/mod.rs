//! The control bus: the one actor through which operators' commands pass. It carries no payload,
//! and answers once a command is in force.

pub(crate) mod purge;

use std::sync::Arc;

use mq_model::{Author, CatalogCommand, Reply, Steering, Subject};

pub(crate) use self::purge::count_backlog;
pub use self::purge::{Purge, PurgeLimit, Purged};
use crate::{
    Broker, BrokerError,
    core::{Answer, Core},
    supervision::{Address, Behavior, Permit},
};

pub(crate) enum ControlMessage {
    /// A change to a flow's definition.
    Define(Broker, Box<CatalogCommand>, Author, Answer<Reply>),
    Steer(Broker, Subject, Steering, Author, Answer<()>),
    Restart(Broker, Restartable, Answer<()>),
}

#[derive(Clone, Debug)]
pub enum Restartable {
    Defined(Subject),
    /// One of [`Broker::SYSTEM_ACTORS`].
    System(&'static str),
}

pub(crate) struct ControlBus;

impl Behavior for ControlBus {
    type Message = ControlMessage;

    fn start(_: Arc<Core>, _: Address<Self>) -> Self {
        Self
    }

    async fn handle(&mut self, message: ControlMessage, _permit: Permit) {
        match message {
            ControlMessage::Define(broker, command, by, answer) => {
                drop(answer.send(broker.change(*command, by).await.map(|(reply, _)| reply)))
            }
            ControlMessage::Steer(broker, subject, steering, by, answer) => {
                let pauses = matches!(steering, Steering::Pause(_) | Steering::PauseFor(_));
                let outcome =
                    broker.change(CatalogCommand::Steer(subject.clone(), steering), by).await;
                // The bus does not wait for one busy actor, so that it stays prompt for the rest.
                tokio::spawn(async move {
                    answer.send(in_force(&broker, (&subject, pauses), outcome.map(drop)).await)
                });
            }
            ControlMessage::Restart(broker, target, answer) => drop(tokio::spawn(async move {
                answer.send(broker.control().restart_now(target).await)
            })),
        }
    }
}

/// Waits until the subject's actor has finished the work that it began before the change.
async fn in_force(
    broker: &Broker,
    (subject, pauses): (&Subject, bool),
    outcome: Result<(), BrokerError>,
) -> Result<(), BrokerError> {
    outcome?;
    match subject {
        Subject::Flow(tenant, kind, name) => {
            broker.flows().sync(&*broker.flows().get(tenant, *kind, name)?).await
        }
        Subject::Subscription(stream, name) => {
            let subscription = broker.subscription(broker.stream(stream)?, name)?;
            BrokerError::check_in_force(broker.upkeep(&subscription).await)
        }
        Subject::Group(stream, name) if pauses => {
            broker.kafka_groups().rebalance(&*broker.stream(stream)?, name).await
        }
        Subject::Stream(_) | Subject::Group(..) => Ok(()),
    }
}
