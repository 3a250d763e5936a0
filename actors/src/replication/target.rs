//! The receiving side: making the replica, adding to it, and promoting it.

use std::sync::Arc;

use futures_util::future::join_all;
use mq_model::{
    Author, CatalogCommand, Command, Hop, Name, Offset, PartitionKey, Positions, Refusal, Replica,
    Scope, Steering, StorageCommand, StreamConfig, StreamDef, StreamName, StreamPatch, Subject,
    format::{Payload, Placed, Record},
    limits,
    queue::{QueueConfig, QueuePatch},
};
use mq_store::{Shard, StoreError, clock};
use serde::{Deserialize, Serialize};

use super::{Applied, Batches, Shipment, ShippedPart};
use crate::{
    Broker, BrokerError, Restartable,
    core::Core,
    query::{GetBounds, Query},
};

/// Makes the author and audit event of a catalog change, from its action and its target.
pub type Authors<'a> = &'a (dyn Fn(&'static str, String) -> Author + Sync);

/// Message ids have room for no higher offset.
const LAST_OFFSET: Offset = Offset(1 << 61);

impl Broker {
    /// Applies a shipment, and is safe to repeat. Its purges and erasures remove records only
    /// within `scopes`.
    pub async fn apply_shipment(
        &self,
        tenant: &Name,
        shipment: Shipment,
        (scopes, by): (&[Scope], Authors<'_>),
    ) -> Result<Applied, BrokerError> {
        let (stream, core) = (self.replica_for(tenant, &shipment, by).await?, self.core());
        self.define_consumers(&stream, shipment.groups, shipment.subscriptions, by).await?;
        // Apply holds before their records, so that a quarantined record is never readable.
        for (partition, positions) in &shipment.positions {
            if !positions.holds.0.is_empty()
                && shipment.parts.iter().any(|it| it.partition == *partition)
            {
                self.follow(&stream, *partition, positions.clone()).await?;
            }
        }
        let mut applying = Vec::new();
        for part in shipment.parts {
            let ((shard, key), stream) = (stream.locate(part.partition)?, Arc::clone(&stream));
            let bytes = part.batches.iter().map(|it| it.body.stored_bytes()).sum();
            applying.push(async move {
                let part =
                    core.blocking(move |_| check_part(&stream, &part).map(|()| part)).await?;
                let replicate =
                    Replicate { start: part.start_offset, batches: part.batches.into() };
                let outcome = core.ask((shard, key), replicate).await;
                // Free space now, so that the source's retry can succeed.
                if let Err(BrokerError::Store(StoreError::Refused(Refusal::StreamFull {
                    ..
                }))) = outcome
                {
                    self.make_room(shard, key, bytes).await?;
                }
                outcome
            });
        }
        // A few at a time share their syncs, and leave the disk's threads to readers.
        while !applying.is_empty() {
            join_all(applying.drain(..applying.len().min(8)))
                .await
                .into_iter()
                .collect::<Result<(), _>>()?;
        }
        let mirrored = stream.replica.as_ref().map(|it| &it.mirrored);
        if let Some((groups, subscriptions)) = shipment.consumers.filter(|it| Some(it) != mirrored)
        {
            let mirror = CatalogCommand::Steer(
                Subject::Stream(stream.name.clone()),
                Steering::Mirror(groups, subscriptions),
            );
            self.change(mirror, Author::default()).await?;
        }
        let following = shipment
            .positions
            .into_iter()
            .map(|(partition, positions)| self.follow(&stream, partition, positions));
        join_all(following).await.into_iter().collect::<Result<(), _>>()?;
        let purge_refusal =
            self.follow_purges(&stream, (shipment.purged_before, scopes), by).await?;
        let erasures = self.follow_erasures(&stream, (shipment.erasures, scopes), by).await?;
        let bounds = core.ask_all(stream.partitions(), GetBounds).await?;
        Ok(Applied {
            ends: bounds.iter().map(|it| it.end_offset).collect(),
            purge_refusal,
            erasures,
        })
    }

    /// Creates or updates the consumers. This precedes the records, so that those are held for them.
    async fn define_consumers(
        &self,
        stream: &Arc<StreamDef>,
        groups: Vec<(Name, u64)>,
        subscriptions: Vec<(Name, QueuePatch)>,
        by: Authors<'_>,
    ) -> Result<(), BrokerError> {
        for (name, lease_ms) in groups {
            if !self.groups().get(stream, &name).is_ok_and(|it| it.lease_ms == lease_ms) {
                self.groups()
                    .put(
                        stream,
                        &name,
                        Some(lease_ms),
                        by("group.put", format!("group:{}/{name}", stream.name)),
                    )
                    .await?;
            }
        }
        for (name, patch) in subscriptions {
            // A source has no say in what this site calls.
            let patch = QueuePatch { push: None, ..patch };
            let known =
                self.subscription(Arc::clone(stream), &name).ok().map(|it| it.def.config.clone());
            let differs = |refusal| {
                Refusal::PolicyMismatch(format!(
                    "the replica's subscription '{name}' can't be made like the source's ({refusal}); delete it at the target"
                ))
            };
            if Some(QueueConfig::patched(known.as_ref(), patch.clone()).map_err(differs)?) != known
            {
                self.subscriptions()
                    .put(
                        stream,
                        &name,
                        patch,
                        by("subscription.put", format!("subscription:{}/{name}", stream.name)),
                    )
                    .await?;
            }
        }
        Ok(())
    }

    async fn follow(
        &self,
        stream: &StreamDef,
        partition: u32,
        Positions {
            groups,
            subscriptions,
            holds,
            quarantined,
            first_offset,
            backlogs,
            skipped,
            jobs,
        }: Positions,
    ) -> Result<(), BrokerError> {
        let (shard, key) = stream.locate(partition)?;
        let positions = self.with_catalog(|catalog| Positions {
            groups: groups
                .iter()
                .filter_map(|(name, offset)| {
                    Some((catalog.group(stream.id, name).ok()?.id, *offset))
                })
                .collect(),
            subscriptions: subscriptions
                .iter()
                .filter_map(|(name, offset)| {
                    Some((catalog.subscription(stream.id, name).ok()?.id, *offset))
                })
                .collect(),
            jobs,
            holds,
            quarantined,
            first_offset,
            skipped: skipped
                .into_iter()
                .filter_map(|(name, offsets)| {
                    Some((catalog.group(stream.id, &name).ok()?.id, offsets))
                })
                .collect(),
            backlogs: backlogs
                .into_iter()
                .filter_map(|(name, backlog)| {
                    Some((catalog.subscription(stream.id, &name).ok()?.id, backlog))
                })
                .collect(),
        });
        self.core()
            .propose(shard, Command::Storage(key, StorageCommand::Follow(Box::new(positions))))
            .await
            .map(drop)
    }

    async fn replica_for(
        &self,
        tenant: &Name,
        shipment: &Shipment,
        by: Authors<'_>,
    ) -> Result<Arc<StreamDef>, BrokerError> {
        let name = StreamName { tenant: tenant.clone(), name: shipment.stream.clone() };
        let target = format!("stream:{name}");
        let stream = match self.stream(&name) {
            Ok(stream) => stream,
            Err(_) => {
                // The number of replicas and the archive depend on this site, not on the source.
                let patch = StreamPatch {
                    replicas: None,
                    is_tiered: shipment.settings.is_tiered.filter(|_| self.storage().has_archive()),
                    ..shipment.settings.clone()
                };
                let replica = Some(Replica {
                    via: shipment.via.clone(),
                    promoted_at: None,
                    mirrored: Default::default(),
                });
                let put = CatalogCommand::PutStream {
                    name: name.clone(),
                    patch,
                    id_seed: shipment.id_seed,
                    data_shards: self.data_shards(),
                    shard_order: Vec::new(),
                    replica,
                };
                self.change(put, by("stream.create", target.clone()))
                    .await?
                    .1
                    .ok_or(Refusal::StreamDeleted)?
            }
        };
        check_is_replica_of(&stream, shipment)?;
        let (theirs, ours) = (StreamConfig::created(&shipment.settings)?, &stream.config);
        let differs = |what: String| Err(Refusal::PolicyMismatch(what).into());
        if theirs.cleanup != ours.cleanup {
            return differs(format!(
                "the source's cleanup is '{}' and the replica's is '{}'; update one of them (PATCH) to agree",
                theirs.cleanup, ours.cleanup
            ));
        }
        match theirs.partitions.cmp(&ours.partitions) {
            std::cmp::Ordering::Less => differs(format!(
                "the replica has {} partitions and the source {}; add partitions to the source, or delete the replica to have it copied anew",
                ours.partitions, theirs.partitions
            )),
            std::cmp::Ordering::Equal => Ok(stream),
            std::cmp::Ordering::Greater => {
                self.streams()
                    .patch(
                        name,
                        StreamPatch {
                            partitions: Some(theirs.partitions),
                            ..StreamPatch::default()
                        },
                        by("stream.update", target),
                    )
                    .await
            }
        }
    }

    /// Makes a replica writable. From then on it refuses its source.
    pub async fn promote(
        &self,
        name: &StreamName,
        by: Author,
    ) -> Result<Arc<StreamDef>, BrokerError> {
        if self.stream(name)?.replica.as_ref().is_none_or(|it| it.promoted_at.is_none()) {
            self.control()
                .steer(Subject::Stream(name.clone()), Steering::Promote(clock::now()), by)
                .await?;
            // Their actors have cached state from before the positions that replication has set.
            for subscription in self.subscriptions().list(&self.stream(name)?, None, usize::MAX) {
                let subject = Subject::Subscription(name.clone(), subscription.def.name.clone());
                if !self.control().actors_of(&subject).await.is_empty() {
                    self.control().restart_now(Restartable::Defined(subject)).await?;
                }
            }
        }
        Ok(self.stream(name)?)
    }
}

/// As [`Shard::replicate`].
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Replicate {
    start: Offset,
    batches: Batches,
}

impl Query for Replicate {
    type Key = PartitionKey;
    type Answer = ();
    const BLOCKS: bool = true;

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        shard.replicate(key, self.start, self.batches.clone().into())
    }
}

fn check_is_replica_of(stream: &StreamDef, shipment: &Shipment) -> Result<(), Refusal> {
    let (name, is_same) = (&stream.name.name, stream.id_seed == shipment.id_seed);
    Err(Refusal::StreamMismatch(match &stream.replica {
        Some(replica) if replica.promoted_at.is_some() => return Err(Refusal::promoted(name)),
        Some(_) if is_same => return Ok(()),
        Some(_) => format!(
            "the target's stream '{name}' is a replica of another stream of that name, as when the source was deleted and made again; delete the replica to have the new one copied"
        ),
        None if is_same => format!(
            "the target's stream '{name}' is where these records come from, so this would replicate in a loop; check the binding's target_url"
        ),
        None => format!(
            "the target has a stream '{name}' of its own, which is not a replica; delete it there, and the source creates the replica"
        ),
    }))
}

fn check_part(stream: &StreamDef, part: &ShippedPart) -> Result<(), StoreError> {
    let mut least = part.start_offset;
    for batch @ Placed { base_offset, span, body, .. } in &part.batches {
        if *base_offset < least || *span == 0 || batch.end_offset() > LAST_OFFSET {
            return Err(Refusal::Invalid(
                "the batches must be in order from start_offset, and each must span an offset"
                    .into(),
            )
            .into());
        }
        for (delta, record) in body.checked_records().into_iter().flatten().flatten() {
            check_record(stream, &record).map_err(|it| {
                it.within(format_args!(
                    "offset {} of partition {}",
                    base_offset.plus(delta.into()),
                    part.partition
                ))
            })?;
        }
        least = batch.end_offset();
    }
    Ok(())
}

/// Readers rely on what a publish checks, so it is checked here too.
fn check_record(stream: &StreamDef, record: &Record<'_>) -> Result<(), Refusal> {
    let (bytes, limit) = (record.payload.as_bytes().len(), stream.config.max_record_bytes);
    if bytes as u64 > limit {
        return Err(Refusal::TooLarge(format!(
            "the payload is {bytes} bytes and the replica's max_record_bytes is {limit}; raise that at the target (PATCH)"
        )));
    }
    let is_whole = match record.payload {
        Payload::Text(text) => str::from_utf8(text).is_ok(),
        Payload::Json(json) => serde_json::from_slice::<&serde_json::value::RawValue>(json).is_ok(),
        Payload::Null | Payload::Bytes(_) => true,
    };
    if !is_whole || record.priority > Some(limits::HIGHEST_PRIORITY) && record.envelope.is_none() {
        return Err(Refusal::Invalid("it is not a record that mq would store".into()));
    }
    for hop in Hop::all_of(record) {
        [&hop.component, &hop.stream]
            .into_iter()
            .chain(&hop.by)
            .try_for_each(|name| Name::check("hop", name.as_str()))?;
    }
    // A tap or a trace may have added a header to those that a publisher may send.
    // Its key may be from when the stream took larger records.
    let largest = StreamConfig { max_record_bytes: limits::RECORD_BYTES, ..stream.config.clone() };
    largest.check_labels(&Record { headers: Default::default(), ..*record })
}
