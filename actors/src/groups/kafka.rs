//! The members that a group has through Kafka's protocol.

use std::collections::BTreeMap;

use futures_util::future::try_join_all;
use mq_model::{
    Command, GroupDef, Name, PartitionCommand, Refusal, ShardId, StreamDef, StreamName,
    coordination::{Call, CallReply, CallResult, Description, MemberView},
};

use super::{Member, coordinator::CoordinatorMessage};
use crate::{Broker, BrokerError, broker::Rpc};

/// The pauses and throttles that concern one Kafka client's fetches of a stream.
///
/// A fetch names no group, so the client's groups are found by matching its id and host against
/// their members.
#[derive(Debug, Default)]
pub struct FetchControl(Vec<(GroupDef, Vec<u32>)>);

impl FetchControl {
    fn groups(&self, partition: u32) -> impl Iterator<Item = &GroupDef> {
        self.0
            .iter()
            .filter(move |(_, partitions)| partitions.contains(&partition))
            .map(|(it, _)| it)
    }

    pub fn has_throttle(&self) -> bool {
        self.0.iter().any(|(it, _)| it.control.per_second.is_some())
    }

    /// How many records may be sent now. If the client is in several groups, the loosest throttle
    /// applies, and any pause does. A pause soon stops blocking the others, since a paused group
    /// gives up its partitions.
    pub fn room(&self, broker: &Broker, partition: u32) -> usize {
        let rooms =
            self.groups(partition).map(|it| broker.core().throttles.room(it.id.0, it.control));
        match self.groups(partition).any(|it| it.control.is_paused) {
            true => 0,
            false => rooms.max().unwrap_or(usize::MAX),
        }
    }

    pub fn charge(&self, broker: &Broker, partition: u32, records: usize) {
        self.groups(partition)
            .for_each(|it| broker.core().throttles.charge(it.id.0, it.control, records));
    }
}

/// The members that groups have through Kafka's protocol.
#[derive(Clone, Copy)]
pub struct KafkaGroups<'a> {
    pub(crate) broker: &'a Broker,
}

impl KafkaGroups<'_> {
    pub async fn fetch_control(
        self,
        stream: &StreamDef,
        client: impl FnOnce() -> (String, String),
    ) -> Result<FetchControl, BrokerError> {
        if self.broker.with_catalog(|catalog| {
            catalog.groups(stream.id).all(|it| it.control == Default::default())
        }) {
            return Ok(FetchControl::default());
        }
        let readers = self.readers(stream.name.clone(), client()).await?.into_iter();
        let known = readers.filter_map(|(name, partitions)| {
            Some((self.broker.groups().get(stream, &name).ok()?, partitions))
        });
        Ok(FetchControl(known.collect()))
    }

    pub(crate) async fn readers(
        self,
        stream: StreamName,
        client: (String, String),
    ) -> Result<Vec<(Name, Vec<u32>)>, BrokerError> {
        let rpc = || Rpc::Readers(stream.clone(), client.clone());
        if let Some(readers) = self.broker.delegate(ShardId::CATALOG, &[], rpc).await? {
            return Ok(readers);
        }
        let StreamName { tenant, name } = stream;
        let mailbox = self.broker.coordinator_mailbox(&tenant);
        mailbox.ask(0, |answer| CoordinatorMessage::Readers(name, client, answer)).await
    }

    /// Passes partitions to a Kafka member, which fences the commits that others have under way.
    pub async fn claim(
        self,
        stream: &StreamDef,
        group: &GroupDef,
        partitions: &[u32],
    ) -> Result<(), BrokerError> {
        let claim = |(shard, key)| {
            self.broker.core().propose(
                shard,
                Command::Partition(key, PartitionCommand::ClaimForKafka { group: group.id }),
            )
        };
        let distinct = std::collections::BTreeSet::from_iter(partitions);
        try_join_all(distinct.into_iter().filter_map(|it| stream.locate(*it).ok()).map(claim))
            .await
            .map(drop)
    }

    pub(super) async fn check_has_no_members(
        self,
        stream: &StreamDef,
        group: &Name,
    ) -> Result<(), BrokerError> {
        match self.members(stream, group).await?.is_empty() {
            true => Ok(()),
            false => Err(Refusal::GroupConflict(format!(
                "group '{group}' has members that use Kafka's protocol, which would get the same \
                 records; stop those first, or use another group"
            ))
            .into()),
        }
    }

    /// Starts a rebalance after a pause or a resume, since a paused group is assigned none of the
    /// stream's partitions.
    pub(crate) async fn rebalance(
        self,
        stream: &StreamDef,
        group: &Name,
    ) -> Result<(), BrokerError> {
        let rebalanced = async {
            if !self.members(stream, group).await?.is_empty() {
                let _ = self.call(&stream.name.tenant, group, Call::Rebalance).await?;
            }
            Ok(())
        };
        BrokerError::check_in_force(rebalanced.await)
    }

    /// Sends a call to the group's coordinator. A join or a sync waits for the other members.
    pub async fn call(
        self,
        tenant: &Name,
        group: &Name,
        call: Call,
    ) -> Result<CallResult, BrokerError> {
        let rpc = || Rpc::Coordinate(tenant.clone(), group.clone(), call.clone());
        if let Some(call_result) = self.broker.delegate(ShardId::CATALOG, &[], rpc).await? {
            return Ok(call_result);
        }
        let mailbox = self.broker.coordinator_mailbox(tenant);
        mailbox
            .ask(call.bytes(), |answer| CoordinatorMessage::Call(group.clone(), call, answer))
            .await
    }

    pub async fn describe(self, tenant: &Name, group: &Name) -> Result<Description, BrokerError> {
        match self.call(tenant, group, Call::Describe).await? {
            Ok(CallReply::Described(description)) => Ok(description),
            _ => Err(BrokerError::unanswered()),
        }
    }

    /// The groups that have members, or `None` if another node is the coordinator.
    pub async fn list(
        self,
        tenant: &Name,
    ) -> Result<Option<BTreeMap<Name, Description>>, BrokerError> {
        if self.broker.core().leader_term(ShardId::CATALOG).is_none() {
            return Ok(None);
        }
        let mailbox = self.broker.coordinator_mailbox(tenant);
        mailbox.ask(0, CoordinatorMessage::List).await.map(Some)
    }

    /// The group's members that read `stream`.
    pub(super) async fn members(
        self,
        stream: &StreamDef,
        group: &Name,
    ) -> Result<Vec<Member>, BrokerError> {
        if !self.broker.speaks_kafka() {
            return Ok(Vec::new());
        }
        let (name, members) =
            (&stream.name.name, self.describe(&stream.name.tenant, group).await?.members);
        let describe = |it: MemberView| Member {
            partitions: it
                .share
                .partitions
                .into_iter()
                .filter(|(of, _)| of == name)
                .flat_map(|(_, all)| all)
                .collect(),
            consumer: it.who.member,
            lease_remaining_ms: it.remaining_ms,
        };
        Ok(members.into_iter().filter(|it| it.streams.contains(name)).map(describe).collect())
    }

    /// If any member reads `stream`, makes all members rejoin, so that none can commit what it read
    /// before.
    pub(crate) async fn dismiss(self, stream: &StreamDef, group: &Name) -> Result<(), BrokerError> {
        if !self.members(stream, group).await?.is_empty() {
            let _ = self.call(&stream.name.tenant, group, Call::Dismiss).await?;
        }
        Ok(())
    }
}
