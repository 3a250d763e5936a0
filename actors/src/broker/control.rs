//! Steering, restarting and listing components, and the quarantine.

use std::ops::ControlFlow;

use futures_util::future::join_all;
use mq_model::{
    Append, Author, Command, Durability, Hop, Name, Offset, PartitionBatch, PartitionCommand,
    Refusal, Steering, Step, StreamDef, Subject, format::BodyBuilder,
};
use mq_store::{StoreError, StoredRecord, clock};

use super::Broker;
use crate::{BrokerError, Component, Restartable, control::ControlMessage};

impl Broker {
    pub const SYSTEM_ACTORS: [&str; 6] =
        ["audit", "catalog", "control", "indexer", "janitor", "ledger"];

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

    pub(crate) async fn restart_now(&self, target: Restartable) -> Result<(), BrokerError> {
        let inner = &self.0;
        match target {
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
    pub fn actors_of(&self, subject: &Subject) -> Vec<Component> {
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

    /// Records in quarantine, by partition and offset, and where the next page starts.
    pub async fn quarantined(
        &self,
        stream: &StreamDef,
        from: (u32, Offset),
        count: usize,
    ) -> Result<(Vec<(u32, StoredRecord)>, Option<(u32, Offset)>), BrokerError> {
        let (mut found, mut bytes) = (Vec::new(), 0);
        for (shard, key) in stream.partitions().skip(from.0 as usize) {
            let start = if key.partition == from.0 { from.1 } else { Offset(0) };
            let offsets: Vec<_> = self.0.core.with_partition((shard, key), |it| {
                it.quarantined_from(start).take(count + 1).collect()
            })?;
            for offset in offsets {
                if found.len() == count || bytes >= mq_model::limits::PAGE_BYTES {
                    return Ok((found, Some((key.partition, offset))));
                }
                let record = self
                    .0
                    .core
                    .on_disk(shard, move |shard| shard.fetch(key, &[offset], u64::MAX))
                    .await?
                    .pop()
                    .flatten();
                bytes += record.as_ref().map_or(0, StoredRecord::stored_bytes);
                found.extend(record.map(|record| (key.partition, record)));
            }
        }
        Ok((found, None))
    }

    /// Adds a copy at the end of the same partition, past all detours, and gives its offset.
    pub async fn release(
        &self,
        stream: &StreamDef,
        (partition, offset): (u32, Offset),
        by: Name,
    ) -> Result<Offset, BrokerError> {
        let ((shard, key), name, seed) =
            (stream.locate(partition)?, stream.name.name.clone(), stream.id_seed);
        let copy = move |shard: &mq_store::Shard| {
            let mut body = BodyBuilder::new(None, 0);
            shard.visit(key, offset..offset.plus(1), |seen| {
                let publisher = seen.publisher();
                let hop = Hop {
                    step: Step::Released,
                    component: by.clone(),
                    stream: name.clone(),
                    partition,
                    offset,
                    stored_at: seen.time,
                    by: publisher,
                };
                hop.copy(seen.record, Hop::all_of(&seen.record), seed, clock::now(), &mut body);
                ControlFlow::Continue(())
            })?;
            Some(body.finish())
                .filter(|body| body.records == 1)
                .ok_or(StoreError::Refused(Refusal::NotQuarantined))
        };
        let append = Append {
            body: self.0.core.on_disk(shard, copy).await?,
            releases: Some(offset),
            ..Append::default()
        };
        Ok(self
            .publish(stream, PartitionBatch { partition, append }, Durability::Quorum)
            .await?
            .placement(0)
            .offset)
    }

    pub async fn discard_quarantined(
        &self,
        stream: &StreamDef,
        (partition, offset): (u32, Offset),
    ) -> Result<(), BrokerError> {
        let (shard, key) = stream.locate(partition)?;
        self.0
            .core
            .propose(shard, Command::Partition(key, PartitionCommand::Discard(offset)))
            .await
            .map(drop)
    }
}
