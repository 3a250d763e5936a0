//! The members that a group has through Kafka's protocol.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::try_join_all;
use mq_model::{
    AuditEntry, Command, GroupDef, Name, PartitionCommand, Refusal, ShardId, StreamDef, StreamName,
    TenantId,
    coordination::{Call, CallReply, CallResult, Description, MemberView, Protocol},
    transaction::CoordinatorKey,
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
        self.0.iter().any(|(it, _)| it.control.throttle().is_some())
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
        let (tenant, client) = (self.tenant_id(&stream.name.tenant)?, client());
        let identity = self.broker.identity().await?;
        let shards = self.broker.with_catalog(|catalog| {
            let keys =
                catalog.groups(stream.id).map(|it| CoordinatorKey::of(tenant, it.name.as_str()));
            BTreeSet::from_iter(keys.map(|key| identity.shard_of(key)))
        });
        let ask = |shard| self.readers(shard, stream.name.clone(), client.clone());
        let readers = try_join_all(shards.into_iter().map(ask)).await?.into_iter().flatten();
        let known = readers.filter_map(|(name, partitions)| {
            Some((self.broker.groups().get(stream, &name).ok()?, partitions))
        });
        Ok(FetchControl(known.collect()))
    }

    fn tenant_id(self, tenant: &Name) -> Result<TenantId, Refusal> {
        self.broker.with_catalog(|it| it.tenant(tenant).map(|it| it.id))
    }

    pub(crate) async fn readers(
        self,
        shard: ShardId,
        stream: StreamName,
        client: (String, String),
    ) -> Result<Vec<(Name, Vec<u32>)>, BrokerError> {
        let rpc = || Rpc::Readers(shard, stream.clone(), client.clone());
        if let Some(readers) = self.broker.delegate(shard, &[], rpc).await? {
            return Ok(readers);
        }
        let charge = (self.tenant_id(&stream.tenant)?, shard);
        let message = |answer| (charge, CoordinatorMessage::Readers(stream.name, client, answer));
        self.broker.coordinator_mailbox(charge).ask(0, message).await
    }

    /// Stored members' sessions run out only while their coordinator runs.
    pub(crate) fn wake_coordinators(self) {
        for shard in self.broker.core().led_shards() {
            let tenants = Vec::from_iter(shard.applied().state.tenants_with_saved_groups());
            for charge in tenants.into_iter().map(|tenant| (tenant, shard.id())) {
                self.broker.coordinator_mailbox(charge).nudge((charge, CoordinatorMessage::Tick));
            }
        }
    }

    /// Makes a group's cursor as new.
    pub async fn forget_commit(
        self,
        stream: &StreamDef,
        (group, partition): (&GroupDef, u32),
        event: AuditEntry,
    ) -> Result<(), BrokerError> {
        let (shard, key) = stream.locate(partition)?;
        let forget = Command::Partition(key, PartitionCommand::ForgetCommit { group: group.id });
        self.broker.core().propose_audited(shard, forget, event).await.map(drop)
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
        let (shard, key) = self.broker.home_of(tenant, group.as_str()).await?;
        let rpc = || Rpc::Coordinate(tenant.clone(), group.clone(), call.clone());
        if let Some(call_result) = self.broker.delegate(shard, &[], rpc).await? {
            return Ok(call_result);
        }
        let (charge, bytes) = ((key.tenant, shard), call.bytes());
        let message = |answer| (charge, CoordinatorMessage::Call(group.clone(), call, answer));
        self.broker.coordinator_mailbox(charge).ask(bytes, message).await
    }

    pub async fn describe(self, tenant: &Name, group: &Name) -> Result<Description, BrokerError> {
        match self.call(tenant, group, Call::Describe).await? {
            Ok(CallReply::Described(description)) => Ok(description),
            _ => Err(BrokerError::unanswered()),
        }
    }

    /// The groups that this node coordinates: those that have members, and those among `others`.
    pub async fn list(
        self,
        tenant: &Name,
        others: impl IntoIterator<Item = Name>,
    ) -> Result<BTreeMap<Name, Description>, BrokerError> {
        let (tenant, identity) = (self.tenant_id(tenant)?, self.broker.identity().await?);
        let own = self.broker.cluster().led_among(identity.coordinators())?;
        let is_own =
            |it: &Name| own.contains(&identity.shard_of(CoordinatorKey::of(tenant, it.as_str())));
        let mut all = BTreeMap::from_iter(
            others.into_iter().filter(is_own).map(|it| (it, Description::default())),
        );
        for charge in own.into_iter().map(|shard| (tenant, shard)) {
            let mailbox = self.broker.coordinator_mailbox(charge);
            all.extend(mailbox.ask(0, |answer| (charge, CoordinatorMessage::List(answer))).await?);
        }
        Ok(all)
    }

    /// The group's members that read `stream`.
    pub(super) async fn members(
        self,
        stream: &StreamDef,
        group: &Name,
    ) -> Result<Vec<Member>, BrokerError> {
        if !self.broker.speaks_kafka() || self.broker.core().identity().is_none() {
            return Ok(Vec::new());
        }
        let (name, group) = (&stream.name.name, self.describe(&stream.name.tenant, group).await?);
        // A share group's members are a subscription's workers.
        let members = if group.kind == Protocol::Share { Vec::new() } else { group.members };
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
