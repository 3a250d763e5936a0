//! What consumers skip until it is released: records that a detour or an operator has set aside,
//! and ranges that are damaged.

use std::ops::{ControlFlow, Range};

use mq_model::{
    Append, AuditEntry, Author, Command, Hold, Hop, Name, Offset, Partition, PartitionCommand,
    PartitionKey, Refusal, Reply, Step, StorageCommand, StreamDef, Timestamp, format::BodyBuilder,
    limits,
};
use mq_store::{Shard, StoreError, StoredRecord, clock};
use serde::{Deserialize, Serialize};

use crate::{
    Broker, BrokerError, Selected,
    core::Core,
    query::{Body, Fetch, Query},
    redelivery::CopyReleased,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    Operator(Hold),
    /// The detour's name and its reason, unless the record can't be read.
    Detour(Option<(Name, String)>),
    Damage,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Quarantined {
    pub partition: u32,
    pub offsets: Range<Offset>,
    pub cause: Cause,
    pub at: Timestamp,
    /// Set only if the range is one record, and that can be read.
    pub message_id: Option<String>,
}

/// Up to `count` of each cause, by their first offsets.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ListQuarantined {
    from: Offset,
    count: usize,
}

impl Query for ListQuarantined {
    type Key = PartitionKey;
    type Answer = Vec<Quarantined>;

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        Ok(entries_from(shard.applied().state.partition(key)?, self.from, self.count))
    }
}

fn entries_from(partition: &Partition, from: Offset, count: usize) -> Vec<Quarantined> {
    let entry = |offsets, cause, at| Quarantined {
        partition: partition.key().partition,
        offsets,
        cause,
        at,
        message_id: None,
    };
    let held = partition.holds().open().filter(|(offsets, _)| offsets.start >= from).take(count);
    let damaged = partition.damage().range(from..).filter(|(_, it)| !it.is_discarded).take(count);
    let mut all: Vec<_> = held
        .map(|(offsets, hold)| entry(offsets, Cause::Operator(hold.clone()), hold.at))
        .chain(
            partition
                .quarantined_from(from)
                .take_while(|it| *it < partition.stable_end())
                .take(count)
                .map(|it| entry(it..it.plus(1), Cause::Detour(None), Timestamp(0))),
        )
        .chain(damaged.map(|(start, it)| entry(*start..it.end_offset, Cause::Damage, it.at)))
        .collect();
    all.sort_by_key(|it| it.offsets.start);
    all
}

impl Quarantined {
    fn learn_from(&mut self, stream: &StreamDef, stored: &StoredRecord) {
        let (record, by_place) =
            (stored.content(), stream.id_seed.message_id(self.partition, stored.offset));
        self.message_id =
            Some(record.message_id.map_or_else(|| by_place.to_string(), str::to_owned));
        if let (
            Cause::Detour(why),
            Some(Hop { step: Step::Quarantined { reason }, component, .. }),
        ) = (&mut self.cause, Hop::all_of(&record).pop())
        {
            (*why, self.at) = (Some((component, reason)), stored.time);
        }
    }
}

/// Sets records aside, and releases or discards them.
#[derive(Clone, Copy)]
pub struct Quarantine<'a> {
    pub(crate) broker: &'a Broker,
}

impl Quarantine<'_> {
    /// A page by partition and offset, and where the next starts.
    pub async fn list(
        self,
        stream: &StreamDef,
        from: (u32, Offset),
        count: usize,
    ) -> Result<(Vec<Quarantined>, Option<(u32, Offset)>), BrokerError> {
        let mut found = Vec::<Quarantined>::new();
        for (shard, key) in stream.partitions().skip(from.0 as usize) {
            let start = if key.partition == from.0 { from.1 } else { Offset(0) };
            for mut entry in self
                .broker
                .core()
                .ask((shard, key), ListQuarantined { from: start, count: count + 1 })
                .await?
            {
                let offset = entry.offsets.start;
                // Entries that start at the same offset stay on one page, since a page is named by
                // its offset.
                if found.len() >= count
                    && found.last().is_some_and(|it| {
                        (it.partition, it.offsets.start) != (key.partition, offset)
                    })
                {
                    return Ok((found, Some((key.partition, offset))));
                }
                if entry.cause != Cause::Damage && entry.offsets.end == offset.plus(1) {
                    let read = self.broker.core().ask((shard, key), Fetch::one(offset)).await;
                    read.iter()
                        .flatten()
                        .flatten()
                        .for_each(|stored| entry.learn_from(stream, stored));
                }
                found.push(entry);
            }
        }
        Ok((found, None))
    }

    /// Makes consumers skip a range of records. Deliveries of them that are in flight become stale.
    pub async fn hold(
        self,
        stream: &StreamDef,
        (partition, start): (u32, Offset),
        hold: Hold,
        event: AuditEntry,
    ) -> Result<(), BrokerError> {
        Refusal::check_size("reason", hold.reason.len(), limits::LABEL_BYTES)?;
        self.change_marks(stream, partition, StorageCommand::Hold(start, hold), event).await
    }

    /// Releases or discards what starts at a place, and gives the offset at which consumers get it.
    pub async fn end(
        self,
        stream: &StreamDef,
        (partition, start): (u32, Offset),
        (name, by): (Name, Author),
        discards: bool,
    ) -> Result<Offset, BrokerError> {
        let (shard, key) = stream.locate(partition)?;
        let entries =
            self.broker.core().ask((shard, key), ListQuarantined { from: start, count: 1 }).await?;
        let entry = entries
            .into_iter()
            .find(|it| it.offsets.start == start)
            .ok_or(Refusal::NotQuarantined)?;
        match entry.cause {
            Cause::Damage => {
                if discards {
                    let offsets = vec![entry.offsets.clone()].into();
                    let erase = StorageCommand::Erase(mq_model::Erase {
                        hashed_stubs: Vec::new(),
                        offsets,
                        keys: Vec::new(),
                        is_discard: true,
                    });
                    self.broker.core().propose(shard, Command::Storage(key, erase)).await?;
                }
                self.broker
                    .core()
                    .ask((shard, key), EndDamage { offsets: entry.offsets, discards })
                    .await?;
                self.broker.audit().record(by.event).await?;
            }
            _ if !stream.upstream().is_empty() => {
                return Err(Refusal::Replica(stream.name.name.clone()).into());
            }
            Cause::Operator(_) if discards && stream.config.protected => {
                return Err(Refusal::Protected(stream.name.name.clone()).into());
            }
            _ if discards => {
                let selected = Selected::Offsets(partition, entry.offsets);
                self.broker
                    .erasures()
                    .start(self.broker.erasures().plan(stream, selected, Vec::new()).await?, by)
                    .await?;
            }
            Cause::Operator(_) => {
                self.change_marks(
                    stream,
                    partition,
                    StorageCommand::EndHold { start, discards },
                    by.event,
                )
                .await?;
                // If this fails, the janitor does it.
                let _ = self.broker.core().ask((shard, key), CopyReleased).await;
            }
            Cause::Detour(_) => {
                return self.release_as_copy(stream, (partition, start), name, by.event).await;
            }
        }
        Ok(start)
    }

    async fn change_marks(
        self,
        stream: &StreamDef,
        partition: u32,
        command: StorageCommand,
        event: AuditEntry,
    ) -> Result<(), BrokerError> {
        if !stream.upstream().is_empty() {
            return Err(Refusal::Replica(stream.name.name.clone()).into());
        }
        let (shard, key) = stream.locate(partition)?;
        self.broker.core().propose_audited(shard, Command::Storage(key, command), event).await?;
        self.broker.core().watchers.wake(stream.id);
        Ok(())
    }

    /// Adds a copy at the end of the same partition, past all detours, and gives its offset.
    async fn release_as_copy(
        self,
        stream: &StreamDef,
        (partition, offset): (u32, Offset),
        by: Name,
        event: AuditEntry,
    ) -> Result<Offset, BrokerError> {
        let (shard, key) = stream.locate(partition)?;
        let copy = self.broker.core().ask((shard, key), CopyForRelease { offset, by }).await?;
        let append = Append { body: copy.into(), releases: Some(offset), ..Append::default() };
        self.broker.find_room((shard, key), &append).await?;
        let command = Command::Partition(key, PartitionCommand::Append(append));
        match self.broker.core().propose_audited(shard, command, event).await? {
            Reply::Appended(appended) => Ok(appended.placement(0).offset),
            _ => Err(BrokerError::unanswered()),
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct CopyForRelease {
    offset: Offset,
    by: Name,
}

impl Query for CopyForRelease {
    type Key = PartitionKey;
    type Answer = Body;
    const BLOCKS: bool = true;

    fn run(&self, core: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        let (stream, offset, mut body) =
            (core.stream(key.stream)?, self.offset, BodyBuilder::new(None, 0));
        shard.visit(key, offset..offset.plus(1), |seen| {
            let hop = Hop {
                step: Step::Released,
                component: self.by.clone(),
                stream: stream.name.name.clone(),
                partition: key.partition,
                offset,
                stored_at: seen.time,
                by: seen.publisher(),
            };
            hop.copy(
                seen.record,
                Hop::all_of(&seen.record),
                stream.id_seed,
                clock::now(),
                &mut body,
            );
            ControlFlow::Continue(())
        })?;
        Ok(Some(body.finish())
            .filter(|body| body.records == 1)
            .ok_or(Refusal::NotQuarantined)?
            .into())
    }
}

/// As [`Shard::end_damage`].
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct EndDamage {
    offsets: Range<Offset>,
    discards: bool,
}

impl Query for EndDamage {
    type Key = PartitionKey;
    type Answer = ();
    const BLOCKS: bool = true;

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        shard.end_damage(key, self.offsets.clone(), self.discards)
    }
}
