//! The way of records into a stream: screening a batch, and storing it.

use std::{collections::HashSet, sync::Arc};

use mq_model::{
    Append, Appended, Author, CatalogCommand, DedupKey, Durability, KeyPlacement, PartitionBatch,
    PartitionKey, Recalled, Refusal, Reply, ShardId, Steering, StreamDef, Subject, Window,
    amqp::Overflow, limits,
};
use mq_store::{Shard, StoreError};
use serde::{Deserialize, Serialize};

use super::{Broker, rpc::Rpc};
use crate::{
    Arrival, BrokerError,
    core::Core,
    flow::DetourMessage,
    memory::Reservation,
    partition::{PartitionActor, Publish},
    query::Query,
    supervision::Mailbox,
};

/// What a message id or an expected offset is taken to weigh in a mailbox.
const CONDITION_BYTES: usize = 64;
/// A smaller stream can fill between two rounds of retention, so its publishers make room themselves.
pub(crate) const SMALL_STREAM_BYTES: u64 = limits::GIB;
const DEDUP_TRIES: usize = 4;

impl Broker {
    /// What all records pass on their way into a stream: its pause, its throttle, the rule for its
    /// keys and its detours.
    pub async fn screen(
        &self,
        stream: &Arc<StreamDef>,
        mut batches: Vec<PartitionBatch>,
        arrival: Arrival,
    ) -> Result<Vec<PartitionBatch>, BrokerError> {
        let (throttles, name) = (&self.0.core.throttles, || stream.name.name.clone());
        match (throttles.room(stream.id.0, stream.control), stream.control.throttle()) {
            _ if !stream.upstream().is_empty() => return Err(Refusal::Replica(name()).into()),
            (0, Some(rate)) if !stream.control.is_paused => {
                return Err(Refusal::Throttled(name(), rate).into());
            }
            (0, _) => return Err(Refusal::Paused(name()).into()),
            _ => throttles.charge(
                stream.id.0,
                stream.control,
                batches.iter().map(|it| it.append.body.records as usize).sum(),
            ),
        }
        if stream
            .queue_settings()
            .is_some_and(|it| it.has_limit() && it.overflow != Overflow::DropHead)
        {
            Box::pin(self.amqp().check_room(stream, &batches)).await?;
        }
        let keys = batches.iter().fold(stream.keys, |keys, it| keys.with(it.append.keys));
        if keys != stream.keys {
            Box::pin(self.place_keys(stream, &batches)).await?;
        }
        for def in self.with_catalog(|catalog| catalog.detours_of(&stream.name).to_vec()) {
            let (mailbox, bytes) = (
                self.0.flows.detour(&def),
                batches.iter().map(|it| it.append.body.bytes.len()).sum(),
            );
            let screened = mailbox
                .ask(bytes, |answer| {
                    DetourMessage::Screen(def, Arc::clone(stream), batches, arrival, answer)
                })
                .await;
            batches = screened.map_err(|error| nothing_stored(error, "a detour"))?;
        }
        for PartitionBatch { partition, append } in &mut batches {
            let place = stream.locate(*partition)?;
            if let Some((cluster, copies)) =
                self.0.core.cluster.as_ref().zip(stream.config.extra_copies())
                && cluster.voters_up(place.0) < copies as usize
            {
                return Err(Refusal::TooFewReplicas(copies).into());
            }
            if stream.config.max_bytes < SMALL_STREAM_BYTES {
                // The append itself says whether it fits, and may be a retry that needs no room.
                let _ = Box::pin(self.find_room(place, append)).await;
            }
            if !append.message_ids.is_empty()
                || append.producer.is_some()
                || append.sequence.is_some()
            {
                let nothing = match self.0.core.local(place.0) {
                    // This spares a copy of the batch's ids.
                    Some(shard) => shard.recall_nothing(place.1, append),
                    None => Box::pin(self.0.core.ask(place, RecallNothing(append.clone()))).await?,
                };
                match nothing {
                    Some(nothing) => append.recalled = Some(nothing.into()),
                    None => Box::pin(self.recall(place, append)).await?,
                }
            }
        }
        Ok(batches)
    }

    async fn place_keys(
        &self,
        stream: &StreamDef,
        batches: &[PartitionBatch],
    ) -> Result<(), BrokerError> {
        let new =
            batches.iter().fold(KeyPlacement::default(), |keys, it| keys.with(it.append.keys));
        self.with_catalog(|catalog| catalog.check_placement(stream, new))?;
        let note =
            CatalogCommand::Steer(Subject::Stream(stream.name.clone()), Steering::PlaceKeys(new));
        let noted = self.change(note, Author::default()).await;
        noted.map(drop).map_err(|error| nothing_stored(error, "catalog"))
    }

    /// Looks a batch up among the dedup entries on disk.
    async fn recall(
        &self,
        place: (ShardId, PartitionKey),
        append: &mut Append,
    ) -> Result<(), BrokerError> {
        let recalled = self.0.core.ask(place, Recall(append.clone())).await?;
        append.recalled = Some(recalled.into());
        Ok(())
    }

    /// Those of `keys` that a partition has stored within its window, each with a content of 0.
    pub async fn remembered(
        &self,
        stream: &StreamDef,
        partition: u32,
        keys: Vec<(Window, DedupKey)>,
    ) -> Result<HashSet<DedupKey>, BrokerError> {
        let place = stream.locate(partition)?;
        self.0.core.catch_up(place.0).await?;
        self.0.core.ask(place, Remembered(keys)).await
    }

    /// Refuses what does not fit, once all that nobody needs has been removed.
    pub(crate) async fn find_room(
        &self,
        (shard, key): (ShardId, PartitionKey),
        append: &Append,
    ) -> Result<(), BrokerError> {
        let (core, bytes) = (&self.0.core, append.body.stored_bytes());
        match core.ask((shard, key), CheckRoom(bytes)).await {
            Err(BrokerError::Store(StoreError::Refused(Refusal::StreamFull { .. }))) => {
                self.make_room(shard, key, bytes).await?
            }
            other => return other,
        }
        match core.ask((shard, key), CheckRoom(bytes)).await {
            Ok(()) => Ok(()),
            Err(error) => Err(self.with_holders(error, (shard, key)).await),
        }
    }

    pub(crate) async fn make_room(
        &self,
        shard: ShardId,
        key: PartitionKey,
        bytes: u64,
    ) -> Result<(), BrokerError> {
        match self.delegate(shard, &[shard], || Rpc::MakeRoom(shard, key, bytes)).await? {
            Some(()) => Ok(()),
            None => self.0.core.on_disk(shard, move |shard| shard.make_room(key, bytes)).await,
        }
    }

    /// Hands a batch that has passed [`Self::screen`] to its partition at once,
    /// and gives the outcome when it has been committed.
    pub fn publish(
        &self,
        stream: &StreamDef,
        PartitionBatch { partition, append }: PartitionBatch,
        durability: Durability,
        memory: Reservation,
    ) -> impl Future<Output = Result<Appended, BrokerError>> + use<> {
        // A Kafka producer's later batches may be under way, so it has to retry by itself.
        let mut spare =
            (append.recalled.is_some() && append.sequence.is_none()).then(|| append.clone());
        let started = stream.locate(partition).map(|place| {
            let mailbox = self.partition_mailbox(stream, place.1);
            (
                submit(&mailbox, place, append, durability, memory.clone()),
                mailbox,
                place,
                self.clone(),
            )
        });
        let copies = stream.config.extra_copies().filter(|_| self.is_clustered());
        async move {
            let (outcome, mailbox, place, broker) = started?;
            let mut outcome = outcome.await;
            for _ in 1..DEDUP_TRIES {
                let has_moved = outcome.as_ref().is_err_and(|it| *it == Refusal::DedupMoved.into());
                let Some(append) = spare.as_mut().filter(|_| has_moved) else { break };
                Box::pin(broker.recall(place, append)).await?;
                outcome = submit(&mailbox, place, append.clone(), durability, memory.clone()).await;
            }
            match outcome {
                Ok(Reply::Appended(appended)) => {
                    if let Some(copies) = copies {
                        let copied = Box::pin(broker.await_copies(place.0, copies)).await;
                        copied.map_err(|it| StoreError::OutcomeUnknown(it.to_string()))?;
                    }
                    Ok(appended)
                }
                Ok(_) => Err(BrokerError::unanswered()),
                Err(error) => Err(Box::pin(broker.with_holders(error, place)).await),
            }
        }
    }

    pub(super) fn partition_mailbox(
        &self,
        stream: &StreamDef,
        key: PartitionKey,
    ) -> Arc<Mailbox<PartitionActor>> {
        self.0.partitions.get(key, || format!("stream:{}/{}", stream.name, key.partition))
    }
}

fn submit(
    mailbox: &Mailbox<PartitionActor>,
    (shard, key): (ShardId, PartitionKey),
    append: Append,
    durability: Durability,
    memory: Reservation,
) -> impl Future<Output = Result<Reply, BrokerError>> + use<> {
    let conditions = append.message_ids.len() + append.expected_offsets.len();
    let bytes = append.body.bytes.len() + CONDITION_BYTES * conditions;
    mailbox.ask(bytes, move |answer| Publish { shard, key, append, durability, memory, answer })
}

/// No record has been proposed yet, so the outcome is known.
fn nothing_stored(error: BrokerError, actor: &str) -> BrokerError {
    match error {
        BrokerError::Store(StoreError::OutcomeUnknown(_)) => BrokerError::Restarting(actor.into()),
        other => other,
    }
}

/// Refuses a batch of so many bytes if it would not fit.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct CheckRoom(u64);

impl Query for CheckRoom {
    type Key = PartitionKey;
    type Answer = ();

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        Ok(shard.applied().state.check_room(key, self.0)?)
    }
}

/// As [`Shard::recall_nothing`].
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct RecallNothing(Append);

impl Query for RecallNothing {
    type Key = PartitionKey;
    type Answer = Option<Recalled>;

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        Ok(shard.recall_nothing(key, &self.0))
    }
}

/// As [`Shard::recall`].
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Recall(Append);

impl Query for Recall {
    type Key = PartitionKey;
    type Answer = Recalled;
    const BLOCKS: bool = true;

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        shard.recall(key, &self.0)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Remembered(Vec<(Window, DedupKey)>);

impl Query for Remembered {
    type Key = PartitionKey;
    type Answer = HashSet<DedupKey>;
    const BLOCKS: bool = true;

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        Ok(shard
            .remembered(key, &self.0)?
            .into_iter()
            .map(|(_, it)| it.key.with_content(0))
            .collect())
    }
}
