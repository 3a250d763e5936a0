//! Consumer groups: their definitions, members and cursors.
//!
//! A group's members either poll ([`polls`], served by [`actor`]) or use Kafka's protocol
//! ([`kafka`], served by [`coordinator`]), never both at once. Both kinds share the cursors.

mod actor;
mod coordinator;
pub(crate) mod cursors;
mod kafka;
mod message;
mod polls;

use std::{sync::Arc, time::Duration};

use mq_model::{
    AuditEntry, Author, CatalogCommand, GroupDef, Name, Offset, Refusal, Reply, StreamDef, limits,
};

use self::message::{GroupMessage, GroupRef, Renewal};
pub(crate) use self::{
    actor::GroupActor,
    coordinator::{Charge, CoordinatorActor},
};
pub use self::{
    cursors::{CursorInfo, GroupProgress},
    kafka::{FetchControl, KafkaGroups},
    message::{Assignment, Commit, Member, PollStart},
    polls::Polled,
};
use crate::{
    Broker, BrokerError, Start,
    broker::{GroupRpc, Rpc},
    core::Answer,
};

#[derive(Clone, Debug)]
pub struct GroupInfo {
    pub def: GroupDef,
    pub members: Vec<Member>,
    pub cursors: Vec<CursorInfo>,
}

/// Consumer groups: their definitions and cursors, and the members that poll.
#[derive(Clone, Copy)]
pub struct Groups<'a> {
    pub(crate) broker: &'a Broker,
}

impl Groups<'_> {
    pub fn get(self, stream: &StreamDef, name: &Name) -> Result<GroupDef, Refusal> {
        self.broker.core().with_catalog(|catalog| catalog.group(stream.id, name).cloned())
    }

    /// Up to `count` of a stream's groups by name, from just after `after`.
    pub fn list(self, stream: &StreamDef, after: Option<&Name>, count: usize) -> Vec<GroupDef> {
        self.broker.core().with_catalog(|catalog| {
            catalog
                .groups(stream.id)
                .filter(|group| Some(&group.name) > after)
                .take(count)
                .cloned()
                .collect()
        })
    }

    /// Creates or updates a group. Says whether it was created.
    pub async fn put(
        self,
        stream: &StreamDef,
        name: &Name,
        lease_ms: Option<u64>,
        by: Author,
    ) -> Result<(bool, GroupDef), BrokerError> {
        let (reply, _) = self
            .broker
            .change(
                CatalogCommand::PutGroup {
                    stream: stream.name.clone(),
                    group: name.clone(),
                    lease_ms,
                },
                by,
            )
            .await?;
        Ok((reply == Reply::Created, self.get(stream, name)?))
    }

    /// The group, which is created if this is its first use.
    pub async fn get_or_create(
        self,
        stream: &StreamDef,
        name: &Name,
        by: impl FnOnce() -> Author,
    ) -> Result<GroupDef, BrokerError> {
        match self.get(stream, name) {
            Err(Refusal::GroupNotFound(_)) => Ok(self.put(stream, name, None, by()).await?.1),
            found => Ok(found?),
        }
    }

    pub async fn delete(
        self,
        stream: &StreamDef,
        group: Name,
        by: Author,
    ) -> Result<(), BrokerError> {
        let was_paused = self.get(stream, &group).is_ok_and(|it| it.control.is_paused);
        self.broker
            .change(
                CatalogCommand::DeleteGroup { stream: stream.name.clone(), group: group.clone() },
                by,
            )
            .await?;
        if was_paused { self.broker.kafka_groups().rebalance(stream, &group).await } else { Ok(()) }
    }

    pub async fn describe(
        self,
        stream: &Arc<StreamDef>,
        def: GroupDef,
    ) -> Result<GroupInfo, BrokerError> {
        let members = self.all_members(stream, &def).await?;
        Ok(GroupInfo { members, cursors: self.cursors(stream, &def).await?, def })
    }

    pub async fn all_members(
        self,
        stream: &Arc<StreamDef>,
        group: &GroupDef,
    ) -> Result<Vec<Member>, BrokerError> {
        let mut members = self.members(stream, group).await?;
        members.extend(self.broker.kafka_groups().members(stream, &group.name).await?);
        Ok(members)
    }

    /// The members that poll. Those that use Kafka's protocol are in [`KafkaGroups`].
    pub async fn members(
        self,
        stream: &Arc<StreamDef>,
        group: &GroupDef,
    ) -> Result<Vec<Member>, BrokerError> {
        match self.delegate(stream, group, || GroupRpc::Members).await? {
            Some(members) => Ok(members),
            None => self.ask(stream, group, |answer| GroupMessage::Members { answer }).await,
        }
    }

    async fn delegate<T: serde::de::DeserializeOwned>(
        self,
        stream: &StreamDef,
        group: &GroupDef,
        rpc: impl FnOnce() -> GroupRpc,
    ) -> Result<Option<T>, BrokerError> {
        self.broker.delegate_for(stream, || Rpc::Group(stream.id, group.clone(), rpc())).await
    }

    pub async fn heartbeat(
        self,
        stream: &Arc<StreamDef>,
        group: &GroupDef,
        consumer: &str,
        lease_ms: Option<u64>,
    ) -> Result<Assignment, BrokerError> {
        let lease_ms = lease_ms.unwrap_or(group.lease_ms);
        Refusal::check_range("lease_ms", lease_ms, limits::MIN_LEASE_MS..=limits::LEASE_MS)?;
        let group = GroupDef { lease_ms, ..group.clone() };
        match self.delegate(stream, &group, || GroupRpc::Heartbeat(consumer.to_owned())).await? {
            Some(assignment) => Ok(assignment),
            None => Ok(self
                .renew(stream, &group, consumer, Renewal::Stay)
                .await?
                .ok_or(Refusal::NotAMember)?),
        }
    }

    pub async fn leave(
        self,
        stream: &Arc<StreamDef>,
        group: &GroupDef,
        consumer: String,
    ) -> Result<(), BrokerError> {
        match self.delegate(stream, group, || GroupRpc::Leave(consumer.clone())).await? {
            Some(()) => Ok(()),
            None => {
                self.ask(stream, group, |answer| GroupMessage::Leave { consumer, answer }).await
            }
        }
    }

    /// Moves a cursor.
    pub async fn commit(
        self,
        stream: &Arc<StreamDef>,
        group: &GroupDef,
        commit: Commit,
    ) -> Result<(), BrokerError> {
        if mq_store::faults::strikes("catch-commit") {
            mq_store::faults::hold("stall-caught-commit").await;
        }
        if commit.kafka.is_none() && commit.generation.is_none() {
            let members = self.broker.kafka_groups().members(stream, &group.name).await?;
            if members.iter().any(|it| it.partitions.contains(&commit.partition)) {
                return Err(Refusal::Fenced { partition: commit.partition }.into());
            }
        }
        match self.delegate(stream, group, || GroupRpc::Commit(commit.clone())).await? {
            Some(()) => Ok(()),
            None => self
                .ask(stream, group, |answer| GroupMessage::Commit(commit, answer))
                .await
                .map(drop),
        }
    }

    /// Moves the cursor of one partition or of all, creating the group if this is its first use.
    pub async fn seek(
        self,
        stream: &Arc<StreamDef>,
        name: &Name,
        only: Option<u32>,
        to: Start,
        (by, event): (impl FnOnce() -> Author, AuditEntry),
    ) -> Result<GroupDef, BrokerError> {
        let offsets = self.broker.records().resolve_each(stream, only, to).await?;
        let group = self.get_or_create(stream, name, by).await?;
        // Kafka's members are dismissed before the move, so that no commit undoes it, and again
        // after it, in case one has rejoined in between.
        self.broker.kafka_groups().dismiss(stream, name).await?;
        self.move_cursors(stream, &group, offsets, event).await?;
        self.broker.kafka_groups().dismiss(stream, name).await.map(|()| group)
    }

    pub(crate) async fn move_cursors(
        self,
        stream: &Arc<StreamDef>,
        group: &GroupDef,
        offsets: Vec<(u32, Offset)>,
        event: AuditEntry,
    ) -> Result<(), BrokerError> {
        match self
            .delegate(stream, group, || GroupRpc::Seek(offsets.clone(), event.clone()))
            .await?
        {
            Some(()) => Ok(()),
            None => {
                self.ask(stream, group, |answer| GroupMessage::Seek { offsets, event, answer })
                    .await
            }
        }
    }

    async fn renew(
        self,
        stream: &Arc<StreamDef>,
        group: &GroupDef,
        consumer: &str,
        renewal: Renewal,
    ) -> Result<Option<Assignment>, BrokerError> {
        self.ask(stream, group, |answer| GroupMessage::Renew {
            consumer: consumer.to_owned(),
            renewal,
            answer,
        })
        .await
    }

    async fn ask<T>(
        self,
        stream: &Arc<StreamDef>,
        group: &GroupDef,
        message: impl FnOnce(Answer<T>) -> GroupMessage,
    ) -> Result<T, BrokerError> {
        self.broker.await_partitions(stream).await;
        let mailbox = self.broker.group_mailbox(&stream.name.tenant, &group.name);
        mailbox.keep_for(Duration::from_millis(group.lease_ms));
        let of = GroupRef { stream: Arc::clone(stream), group: group.clone() };
        mailbox.ask(0, |answer| (of, message(answer))).await
    }
}
