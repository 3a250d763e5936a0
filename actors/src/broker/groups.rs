//! Consumer groups: their definitions, members and cursors.

use std::{sync::Arc, time::Duration};

use mq_model::{
    AuditEntry, Author, CatalogCommand, GroupDef, Name, Offset, Refusal, Reply, StreamDef, limits,
};

use super::{
    Broker, Start,
    rpc::{GroupRpc, Rpc},
};
use crate::{
    Assignment, BrokerError, Member,
    core::Answer,
    group::{GroupActor, GroupMessage, GroupRef, Renewal},
    supervision::Mailbox,
};

#[derive(Clone, Copy, Debug)]
pub struct CursorInfo {
    pub partition: u32,
    pub next_offset: Offset,
    pub end_offset: Offset,
    pub lag: u64,
    pub lost: u64,
}

#[derive(Clone, Debug)]
pub struct GroupInfo {
    pub def: GroupDef,
    pub members: Vec<Member>,
    pub cursors: Vec<CursorInfo>,
}

impl Broker {
    pub fn group(&self, stream: &StreamDef, name: &Name) -> Result<GroupDef, Refusal> {
        self.0.core.with_catalog(|catalog| catalog.group(stream.id, name).cloned())
    }

    /// Up to `count` of a stream's groups by name, from just after `after`.
    pub fn groups(&self, stream: &StreamDef, after: Option<&Name>, count: usize) -> Vec<GroupDef> {
        self.0.core.with_catalog(|catalog| {
            catalog
                .groups(stream.id)
                .filter(|group| Some(&group.name) > after)
                .take(count)
                .cloned()
                .collect()
        })
    }

    /// Creates or updates a group. Says whether it was created.
    pub async fn put_group(
        &self,
        stream: &StreamDef,
        name: &Name,
        lease_ms: Option<u64>,
        by: Author,
    ) -> Result<(bool, GroupDef), BrokerError> {
        let (reply, _) = self
            .change(
                CatalogCommand::PutGroup {
                    stream: stream.name.clone(),
                    group: name.clone(),
                    lease_ms,
                },
                by,
            )
            .await?;
        Ok((reply == Reply::Created, self.group(stream, name)?))
    }

    /// The group, which is created if this is its first use.
    pub async fn use_group(
        &self,
        stream: &StreamDef,
        name: &Name,
        by: impl FnOnce() -> Author,
    ) -> Result<GroupDef, BrokerError> {
        match self.group(stream, name) {
            Err(Refusal::GroupNotFound(_)) => Ok(self.put_group(stream, name, None, by()).await?.1),
            found => Ok(found?),
        }
    }

    pub async fn delete_group(
        &self,
        stream: &StreamDef,
        group: Name,
        by: Author,
    ) -> Result<(), BrokerError> {
        let was_paused = self.group(stream, &group).is_ok_and(|it| it.control.is_paused);
        self.change(
            CatalogCommand::DeleteGroup { stream: stream.name.clone(), group: group.clone() },
            by,
        )
        .await?;
        if was_paused { self.rebalance_kafka_members(stream, &group).await } else { Ok(()) }
    }

    pub fn cursor(
        &self,
        stream: &StreamDef,
        group: &GroupDef,
        partition: u32,
    ) -> Result<CursorInfo, BrokerError> {
        let (shard, key) = stream.locate(partition)?;
        let look = |it: &mq_model::Partition| {
            (
                it.resume_offset(group.id),
                it.end_offset(),
                it.lost(group.id),
                it.redeliveries_for(group.id),
            )
        };
        let (next_offset, end_offset, lost, released) =
            self.0.core.with_partition((shard, key), look)?;
        Ok(CursorInfo {
            partition,
            next_offset,
            end_offset,
            lag: self.0.core.store.shard(shard)?.visible_from(key, next_offset)? + released,
            lost,
        })
    }

    pub async fn describe_group(
        &self,
        stream: &Arc<StreamDef>,
        def: GroupDef,
    ) -> Result<GroupInfo, BrokerError> {
        let mut members = self.members(stream, &def).await?;
        members.extend(self.kafka_members(stream, &def.name).await?);
        let cursors = (0..stream.config.partitions)
            .filter_map(|partition| self.cursor(stream, &def, partition).ok());
        Ok(GroupInfo { members, cursors: cursors.collect(), def })
    }

    /// Those that use HTTP.
    pub async fn members(
        &self,
        stream: &Arc<StreamDef>,
        group: &GroupDef,
    ) -> Result<Vec<Member>, BrokerError> {
        match self.delegate_group(stream, group, || GroupRpc::Members).await? {
            Some(members) => Ok(members),
            None => self.ask_group(stream, group, |answer| GroupMessage::Members { answer }).await,
        }
    }

    pub(super) async fn delegate_group<T: serde::de::DeserializeOwned>(
        &self,
        stream: &StreamDef,
        group: &GroupDef,
        rpc: impl FnOnce() -> GroupRpc,
    ) -> Result<Option<T>, BrokerError> {
        self.delegate_for(stream, || Rpc::Group(stream.id, group.clone(), rpc())).await
    }

    pub async fn heartbeat(
        &self,
        stream: &Arc<StreamDef>,
        group: &GroupDef,
        consumer: &str,
        lease_ms: Option<u64>,
    ) -> Result<Assignment, BrokerError> {
        let lease_ms = lease_ms.unwrap_or(group.lease_ms);
        Refusal::check_range("lease_ms", lease_ms, limits::MIN_LEASE_MS..=limits::LEASE_MS)?;
        let group = GroupDef { lease_ms, ..group.clone() };
        match self
            .delegate_group(stream, &group, || GroupRpc::Heartbeat(consumer.to_owned()))
            .await?
        {
            Some(assignment) => Ok(assignment),
            None => Ok(self
                .renew(stream, &group, consumer, Renewal::Stay)
                .await?
                .ok_or(Refusal::NotAMember)?),
        }
    }

    pub async fn leave(
        &self,
        stream: &Arc<StreamDef>,
        group: &GroupDef,
        consumer: String,
    ) -> Result<(), BrokerError> {
        match self.delegate_group(stream, group, || GroupRpc::Leave(consumer.clone())).await? {
            Some(()) => Ok(()),
            None => {
                self.ask_group(stream, group, |answer| GroupMessage::Leave { consumer, answer })
                    .await
            }
        }
    }

    /// Moves a cursor.
    pub async fn commit(
        &self,
        stream: &Arc<StreamDef>,
        group: &GroupDef,
        commit: crate::Commit,
    ) -> Result<(), BrokerError> {
        if mq_store::faults::strikes("catch-commit") {
            mq_store::faults::hold("stall-caught-commit").await;
        }
        if commit.kafka.is_none() && commit.generation.is_none() {
            let members = self.kafka_members(stream, &group.name).await?;
            if members.iter().any(|it| it.partitions.contains(&commit.partition)) {
                return Err(Refusal::Fenced { partition: commit.partition }.into());
            }
        }
        match self.delegate_group(stream, group, || GroupRpc::Commit(commit.clone())).await? {
            Some(()) => Ok(()),
            None => self
                .ask_group(stream, group, |answer| GroupMessage::Commit(commit, answer))
                .await
                .map(drop),
        }
    }

    /// Moves the cursor of one partition or of all, creating the group if this is its first use.
    pub async fn seek(
        &self,
        stream: &Arc<StreamDef>,
        name: &Name,
        only: Option<u32>,
        to: Start,
        (by, event): (impl FnOnce() -> Author, AuditEntry),
    ) -> Result<GroupDef, BrokerError> {
        let offsets = self.resolve_each(stream, only, to).await?;
        let group = self.use_group(stream, name, by).await?;
        // Before, so that no commit undoes the move, and after, for one that was quick to join again.
        self.dismiss_kafka_members(stream, name).await?;
        self.move_cursors(stream, &group, offsets, event).await?;
        self.dismiss_kafka_members(stream, name).await.map(|()| group)
    }

    pub(super) async fn move_cursors(
        &self,
        stream: &Arc<StreamDef>,
        group: &GroupDef,
        offsets: Vec<(u32, Offset)>,
        event: AuditEntry,
    ) -> Result<(), BrokerError> {
        match self
            .delegate_group(stream, group, || GroupRpc::Seek(offsets.clone(), event.clone()))
            .await?
        {
            Some(()) => Ok(()),
            None => {
                self.ask_group(stream, group, |answer| GroupMessage::Seek {
                    offsets,
                    event,
                    answer,
                })
                .await
            }
        }
    }

    pub(super) async fn renew(
        &self,
        stream: &Arc<StreamDef>,
        group: &GroupDef,
        consumer: &str,
        renewal: Renewal,
    ) -> Result<Option<Assignment>, BrokerError> {
        self.ask_group(stream, group, |answer| GroupMessage::Renew {
            consumer: consumer.to_owned(),
            renewal,
            answer,
        })
        .await
    }

    pub(super) fn group_mailbox(
        &self,
        stream: &StreamDef,
        group: &GroupDef,
    ) -> Arc<Mailbox<GroupActor>> {
        self.0.groups.get((stream.name.tenant.clone(), group.name.clone()), || {
            format!("group:{}", group.name)
        })
    }

    pub(super) async fn ask_group<T>(
        &self,
        stream: &Arc<StreamDef>,
        group: &GroupDef,
        message: impl FnOnce(Answer<T>) -> GroupMessage,
    ) -> Result<T, BrokerError> {
        self.await_partitions(stream).await;
        let mailbox = self.group_mailbox(stream, group);
        mailbox.keep_for(Duration::from_millis(group.lease_ms));
        let of = GroupRef { stream: Arc::clone(stream), group: group.clone() };
        mailbox.ask(0, |answer| (of, message(answer))).await
    }
}
