//! Pausing, throttling, restarting and listing components.

use futures_util::future::join_all;
use mq_model::{Author, Steering, Subject};

use super::{Broker, rpc::Rpc};
use crate::{BrokerError, Component, Restartable, control::ControlMessage};

impl Broker {
    pub const SYSTEM_ACTORS: [&str; 11] = [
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
        "transactions",
    ];
}

/// Operators' commands: pause, throttle, purge and restart.
#[derive(Clone, Copy)]
pub struct Controls<'a> {
    pub(crate) broker: &'a Broker,
}

impl Controls<'_> {
    /// Pauses, throttles or purges `subject`, and returns once that is in force.
    pub async fn steer(
        self,
        subject: Subject,
        steering: Steering,
        by: Author,
    ) -> Result<(), BrokerError> {
        let frees_space = matches!(steering, Steering::PurgeStream(..));
        self.broker
            .0
            .control
            .ask(0, |answer| {
                ControlMessage::Steer(self.broker.clone(), subject, steering, by, answer)
            })
            .await?;
        if frees_space {
            self.broker.balance().await;
        }
        Ok(())
    }

    pub async fn restart(self, target: Restartable) -> Result<(), BrokerError> {
        match target {
            // The control actor may be parked, so its own restart does not go through it.
            Restartable::System("control") => self.restart_now(target).await,
            _ => {
                self.broker
                    .0
                    .control
                    .ask(0, |answer| ControlMessage::Restart(self.broker.clone(), target, answer))
                    .await
            }
        }
    }

    /// The broker's own actors are restarted on this node, and any others on every node.
    pub(crate) async fn restart_now(self, target: Restartable) -> Result<(), BrokerError> {
        if let Restartable::Defined(subject) = &target {
            self.broker.broadcast::<()>(|| Rpc::Restart(subject.clone())).await;
        }
        self.restart_own(target).await
    }

    pub(super) async fn restart_own(self, target: Restartable) -> Result<(), BrokerError> {
        let inner = &self.broker.0;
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
            Restartable::System("transactions") => inner.transactions.reset().await,
            Restartable::System(_) => inner.ledger.reset().await,
            Restartable::Defined(Subject::Stream(name)) => {
                let stream = self.broker.stream(&name)?;
                let mailboxes: Vec<_> = stream
                    .partitions()
                    .map(|(_, key)| self.broker.partition_mailbox(&stream, key))
                    .collect();
                join_all(mailboxes.iter().map(|mailbox| mailbox.reset())).await;
            }
            Restartable::Defined(Subject::Group(stream, name)) => {
                let stream = self.broker.stream(&stream)?;
                let (tenant, group) =
                    (&stream.name.tenant, self.broker.groups().get(&stream, &name)?);
                self.broker.group_mailbox(tenant, &group.name).reset().await;
                if self.broker.speaks_kafka() {
                    let (shard, key) = self.broker.home_of(tenant, name.as_str()).await?;
                    let charge = (key.tenant, shard);
                    if inner
                        .coordinators
                        .describe_one(&charge)
                        .is_some_and(|it| it.state == "parked")
                    {
                        self.broker.coordinator_mailbox(charge).reset().await;
                    }
                }
                self.broker.kafka_groups().dismiss(&stream, &name).await?;
            }
            Restartable::Defined(Subject::Subscription(stream, name)) => {
                let subscription = self.broker.subscription(self.broker.stream(&stream)?, &name)?;
                self.broker.subscription_mailbox(&subscription).reset().await;
                if subscription.def.push.is_some() {
                    self.broker.pusher(&subscription).reset().await;
                }
            }
            Restartable::Defined(Subject::Flow(tenant, kind, name)) => {
                let def = self.broker.flows().get(&tenant, kind, &name)?;
                self.broker.flow_mailbox(&def).reset().await;
                self.broker.wake_flow(&def);
            }
        }
        Ok(())
    }

    /// The actors that serve `subject` now. One that is idle has none.
    pub async fn actors_of(self, subject: &Subject) -> Vec<Component> {
        [
            self.own_actors_of(subject),
            self.broker.broadcast::<Vec<_>>(|| Rpc::Actors(subject.clone())).await.concat(),
        ]
        .concat()
    }

    pub(super) fn own_actors_of(self, subject: &Subject) -> Vec<Component> {
        let (inner, stream) =
            (&self.broker.0, subject.stream().and_then(|name| self.broker.stream(name).ok()));
        let one = match (subject, stream) {
            (Subject::Flow(tenant, kind, name), _) => self
                .broker
                .flows()
                .get(tenant, *kind, name)
                .ok()
                .and_then(|def| inner.flows.describe_one(&def.id)),
            (Subject::Group(stream, name), _) => {
                inner.groups.describe_one(&(stream.tenant.clone(), name.clone()))
            }
            (Subject::Subscription(_, name), Some(stream)) => self
                .broker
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
