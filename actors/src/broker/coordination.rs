//! The members that a group has through Kafka's protocol.

use std::collections::BTreeMap;

use mq_model::{
    Name, ShardId, StreamDef,
    coordination::{Call, Description, MemberView, Said, Word},
};

use super::{Broker, errands::Errand};
use crate::{BrokerError, Member, coordinator::CoordinatorMessage};

impl Broker {
    /// A join or a sync ends only when the rest of the group has caught up.
    pub async fn coordinate(
        &self,
        tenant: &Name,
        group: &Name,
        call: Call,
    ) -> Result<Said, BrokerError> {
        let errand = || Errand::Coordinate(tenant.clone(), group.clone(), call.clone());
        if let Some(said) = self.delegate(ShardId::CATALOG, &[], errand).await? {
            return Ok(said);
        }
        let mailbox = self.0.coordinators.get(tenant.clone(), || format!("coordinator:{tenant}"));
        mailbox
            .ask(call.bytes(), |answer| CoordinatorMessage::Call(group.clone(), call, answer))
            .await
    }

    pub async fn coordinated(
        &self,
        tenant: &Name,
        group: &Name,
    ) -> Result<Description, BrokerError> {
        match self.coordinate(tenant, group, Call::Describe).await? {
            Ok(Word::Described(description)) => Ok(description),
            _ => Err(BrokerError::unanswered()),
        }
    }

    /// The groups that have members, or `None` if another node is the coordinator.
    pub async fn all_coordinated(
        &self,
        tenant: &Name,
    ) -> Result<Option<BTreeMap<Name, Description>>, BrokerError> {
        if self.0.core.tenure(ShardId::CATALOG).is_none() {
            return Ok(None);
        }
        let mailbox = self.0.coordinators.get(tenant.clone(), || format!("coordinator:{tenant}"));
        mailbox.ask(0, CoordinatorMessage::List).await.map(Some)
    }

    /// Those that read `stream`.
    pub(super) async fn kafka_members(
        &self,
        stream: &StreamDef,
        group: &Name,
    ) -> Result<Vec<Member>, BrokerError> {
        if !self.0.speaks_kafka {
            return Ok(Vec::new());
        }
        let (name, members) =
            (&stream.name.name, self.coordinated(&stream.name.tenant, group).await?.members);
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

    /// If any member reads `stream`, all have to join again, and can commit nothing that they read before.
    pub(super) async fn dismiss_kafka_members(
        &self,
        stream: &StreamDef,
        group: &Name,
    ) -> Result<(), BrokerError> {
        if !self.kafka_members(stream, group).await?.is_empty() {
            let _ = self.coordinate(&stream.name.tenant, group, Call::Dismiss).await?;
        }
        Ok(())
    }
}
