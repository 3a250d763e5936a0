//! Steering, restarting and listing components.

use futures_util::future::join_all;
use mq_model::{Author, Steering, Subject};

use super::{Broker, rpc::Rpc};
use crate::{BrokerError, Component, Restartable, control::ControlMessage};

impl Broker {
    pub const SYSTEM_ACTORS: [&str; 10] = [
        "archiver",
        "audit",
        "catalog",
        "compactor",
        "control",
        "eraser",
        "indexer",
        "janitor",
        "ledger",
        "scrubber",
    ];

    /// Ends once the change is in force.
    pub async fn steer(
        &self,
        subject: Subject,
        steering: Steering,
        by: Author,
    ) -> Result<(), BrokerError> {
        let frees_space = matches!(steering, Steering::PurgeStream(..));
        self.0
            .control
            .ask(0, |answer| ControlMessage::Steer(self.clone(), subject, steering, by, answer))
            .await?;
        if frees_space {
            self.balance().await;
        }
        Ok(())
    }

    pub async fn restart(&self, target: Restartable) -> Result<(), BrokerError> {
        match target {
            // It could not pass through a bus that is parked.
            Restartable::System("control") => self.restart_now(target).await,
            _ => {
                self.0
                    .control
                    .ask(0, |answer| ControlMessage::Restart(self.clone(), target, answer))
                    .await
            }
        }
    }

    /// The broker's own actors are restarted on this node, and any others on every node.
    pub(crate) async fn restart_now(&self, target: Restartable) -> Result<(), BrokerError> {
        if let Restartable::Defined(subject) = &target {
            self.broadcast::<()>(|| Rpc::Restart(subject.clone())).await;
        }
        self.restart_own(target).await
    }

    pub(super) async fn restart_own(&self, target: Restartable) -> Result<(), BrokerError> {
        let inner = &self.0;
        match target {
            Restartable::System("archiver") => inner.archiver.reset().await,
            Restartable::System("compactor") => inner.compactor.reset().await,
            Restartable::System("eraser") => inner.eraser.reset().await,
            Restartable::System("scrubber") => inner.scrubber.reset().await,
            Restartable::System("audit") => inner.audit.reset().await,
            Restartable::System("catalog") => inner.catalog.reset().await,
            Restartable::System("control") => inner.control.reset().await,
            Restartable::System("indexer") => inner.indexer.reset().await,
            Restartable::System("janitor") => inner.janitor.reset().await,
            Restartable::System(_) => inner.ledger.reset().await,
            Restartable::Defined(Subject::Stream(name)) => {
                let stream = self.stream(&name)?;
                let mailboxes: Vec<_> = stream
                    .partitions()
                    .map(|(_, key)| self.partition_mailbox(&stream, key))
                    .collect();
                join_all(mailboxes.iter().map(|mailbox| mailbox.reset())).await;
            }
            Restartable::Defined(Subject::Group(stream, name)) => {
                let stream = self.stream(&stream)?;
                self.group_mailbox(&stream, &self.group(&stream, &name)?).reset().await;
                let tenant = &stream.name.tenant;
                if inner.coordinators.describe_one(tenant).is_some_and(|it| it.state == "parked") {
                    inner.coordinators.get(tenant.clone(), String::new).reset().await;
                }
                self.dismiss_kafka_members(&stream, &name).await?;
            }
            Restartable::Defined(Subject::Subscription(stream, name)) => {
                self.subscription_mailbox(&self.subscription(self.stream(&stream)?, &name)?)
                    .reset()
                    .await
            }
            Restartable::Defined(Subject::Flow(tenant, kind, name)) => {
                let def = self.flow(&tenant, kind, &name)?;
                self.flow_mailbox(&def).reset().await;
                self.wake_flow(&def);
            }
        }
        Ok(())
    }

    /// The actors that serve `subject` now. One that is idle has none.
    pub async fn actors_of(&self, subject: &Subject) -> Vec<Component> {
        [
            self.own_actors_of(subject),
            self.broadcast::<Vec<_>>(|| Rpc::Actors(subject.clone())).await.concat(),
        ]
        .concat()
    }

    pub(super) fn own_actors_of(&self, subject: &Subject) -> Vec<Component> {
        let (inner, stream) = (&self.0, subject.stream().and_then(|name| self.stream(name).ok()));
        let one = match (subject, stream) {
            (Subject::Flow(tenant, kind, name), _) => self
                .flow(tenant, *kind, name)
                .ok()
                .and_then(|def| inner.flows.describe_one(&def.id)),
            (Subject::Group(stream, name), _) => {
                inner.groups.describe_one(&(stream.tenant.clone(), name.clone()))
            }
            (Subject::Subscription(_, name), Some(stream)) => self
                .subscription(stream, name)
                .ok()
                .and_then(|it| inner.subscriptions.describe_one(&(it.stream.id, it.def.id))),
            (_, stream) => {
                return stream
                    .iter()
                    .flat_map(|it| it.partitions())
                    .filter_map(|(_, key)| inner.partitions.describe_one(&key))
                    .collect();
            }
        };
        one.into_iter().collect()
    }
}
