//! Which consumers keep a stream's records from being removed, and warnings about limits that are
//! near.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use mq_model::{
    Catalog, Consumer, Floor, Offset, Partition, PartitionKey, Refusal, ShardId, StreamDef,
    StreamId, StreamName, WhenFull, queue::QueueKey,
};
use mq_store::{Shard, StoreError, clock};
use serde::{Deserialize, Serialize};

use super::{Broker, Monitor, Streams, Subscriptions, streams::DescribePartition};
use crate::{BrokerError, Subscription, core::Core, query::Query};

/// Health warns once this share of a limit is used.
const WARNING_SHARE: f64 = 0.5;
/// The same for a stream that no consumer holds back. It is higher, since such a stream is normally
/// fairly full.
const FILLING_SHARE: f64 = 0.8;
const NAMED_HOLDERS: usize = 3;
const WARNINGS_LAST: Duration = Duration::from_millis(250);
/// Health must answer even while other nodes don't.
const WARNINGS_DEADLINE: Duration = Duration::from_secs(1);

/// The records that one consumer has not finished with, and so keeps from being removed.
#[derive(Clone, Debug)]
pub struct Holding {
    /// As in `subscription:orders/mail`.
    pub target: String,
    /// An estimate, over all partitions.
    pub bytes: u64,
    /// Of `max_bytes`, in the partition where it holds the most.
    pub share: f64,
    /// That partition, and the first record that it needs there.
    pub place: (u32, Offset),
}

/// How near a subscription's dead letters are to their limits, in the worst partition.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct DeadLetterShares {
    pub size: f64,
    pub age: f64,
}

#[derive(Clone, Debug)]
pub struct Warning {
    pub kind: &'static str,
    pub target: String,
    pub message: String,
}

fn target_of(catalog: &Catalog, stream: &StreamDef, consumer: Consumer) -> Option<String> {
    let name = &stream.name;
    Some(match consumer {
        Consumer::Subscription(id) => {
            format!("subscription:{name}/{}", catalog.subscription_by_id(stream.id, id)?.name)
        }
        Consumer::Group(id) => {
            format!("group:{name}/{}", catalog.groups(stream.id).find(|it| it.id == id)?.name)
        }
        Consumer::Flow(id) => catalog.flow_by_id(id)?.target(),
        Consumer::Quarantine => format!("quarantine:{name}"),
        Consumer::Transaction => format!("transactions:{name}"),
    })
}

fn share_of(partition: &Partition, bytes: u64) -> f64 {
    bytes as f64 / partition.spec().config.max_bytes as f64
}

fn in_tenant(StreamName { tenant, name }: &StreamName) -> String {
    format!("stream '{name}' of tenant '{tenant}'")
}

/// For each consumer of a partition, the first record that it needs and the bytes that it holds.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Held;

impl Query for Held {
    type Key = PartitionKey;
    type Answer = (u32, Vec<(Floor, u64)>);

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        let state = &shard.applied().state;
        Ok((key.partition, state.held_bytes(state.partition(key)?)))
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct DeadLetterUse;

impl Query for DeadLetterUse {
    type Key = QueueKey;
    type Answer = DeadLetterShares;

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        let state = &shard.applied().state;
        let (queue, log) = (state.queue(key)?, state.partition(key.dead_letters())?);
        if queue.dead_letter_count(log) == 0 {
            return Ok(DeadLetterShares::default());
        }
        let age =
            clock::now().ms_since(log.first_time()) as f64 / log.spec().config.max_age_ms as f64;
        Ok(DeadLetterShares { size: share_of(log, log.bytes()), age })
    }
}

/// The streams that may have something to warn of in a shard.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct NearLimits;

impl Query for NearLimits {
    type Key = ();
    type Answer = BTreeSet<StreamId>;

    fn run(&self, core: &Core, shard: &Shard, (): Self::Key) -> Result<Self::Answer, StoreError> {
        let (mut near, queues) = {
            let state = &shard.applied().state;
            let full = state.partitions().filter(|it| {
                it.spec().owner.is_none() && share_of(it, it.bytes()) >= WARNING_SHARE
            });
            (
                BTreeSet::from_iter(full.map(|it| it.key().stream)),
                Vec::from_iter(state.queues().map(|it| it.key())),
            )
        };
        let is_near = |key: &QueueKey| {
            DeadLetterUse
                .run(core, shard, *key)
                .is_ok_and(|it| it.size.max(it.age) >= WARNING_SHARE)
        };
        near.extend(queues.into_iter().filter(is_near).map(|it| it.source.stream));
        Ok(near)
    }
}

impl Broker {
    /// Adds to a `StreamFull` error the consumers that hold the most bytes of the partition.
    pub(super) async fn with_holders(
        &self,
        mut error: BrokerError,
        place: (ShardId, PartitionKey),
    ) -> BrokerError {
        if let BrokerError::Store(StoreError::Refused(Refusal::StreamFull { holders, .. })) =
            &mut error
        {
            let (_, mut held) = self.0.core.ask(place, Held).await.unwrap_or_default();
            held.sort_by_key(|(_, bytes)| Reverse(*bytes));
            *holders = self.with_catalog(|catalog| {
                let name = |(floor, _): &(Floor, u64)| {
                    target_of(catalog, catalog.stream_by_id(place.1.stream)?, floor.consumer)
                };
                held.iter().filter_map(name).take(NAMED_HOLDERS).collect()
            });
        }
        error
    }
}

impl Streams<'_> {
    /// The consumers that hold the stream's records, the one with the most bytes first.
    pub async fn holders(self, stream: &StreamDef) -> Vec<Holding> {
        let mut all = BTreeMap::<Consumer, (u64, (u64, u32, Offset))>::new();
        for (partition, held) in self.broker.core().ask_available(stream.partitions(), Held).await {
            for (floor, bytes) in held {
                let (sum, most) = all.entry(floor.consumer).or_default();
                (*sum, *most) = (*sum + bytes, (*most).max((bytes, partition, floor.offset)));
            }
        }
        let mut holdings: Vec<_> = self.broker.with_catalog(|catalog| {
            let describe = |(consumer, (bytes, (most, partition, offset)))| {
                let share = most as f64 / stream.config.max_bytes as f64;
                let target = target_of(catalog, stream, consumer)?;
                Some(Holding { target, bytes, share, place: (partition, offset) })
            };
            all.into_iter().filter_map(describe).collect()
        });
        holdings.sort_by_key(|it| Reverse(it.bytes));
        holdings
    }
}

impl Subscriptions<'_> {
    pub async fn dead_letter_shares(self, subscription: &Subscription) -> DeadLetterShares {
        let all = self.broker.core().ask_available(subscription.queues(), DeadLetterUse).await;
        let worse = |worst: DeadLetterShares, it: DeadLetterShares| DeadLetterShares {
            size: worst.size.max(it.size),
            age: worst.age.max(it.age),
        };
        all.into_iter().fold(DeadLetterShares::default(), worse)
    }
}

impl Monitor<'_> {
    /// What will refuse publishers or drop dead letters, unless someone acts.
    pub async fn warnings(self) -> Vec<Warning> {
        // Cached, since health needs no credential and this looks at every partition.
        let (found_at, known) = &mut *self.broker.0.warnings.lock().await;
        if found_at.is_none_or(|at| at.elapsed() >= WARNINGS_LAST) {
            let find = async {
                let mut all = Vec::new();
                for stream in self.near_limits().await {
                    all.extend(self.warnings_of(&stream).await);
                }
                all
            };
            if let Ok(found) = tokio::time::timeout(WARNINGS_DEADLINE, find).await {
                *known = found;
            }
            *found_at = Some(Instant::now());
        }
        known.clone()
    }

    /// No other stream has a warning.
    pub(crate) async fn near_limits(self) -> Vec<Arc<StreamDef>> {
        let core = self.broker.core();
        let ids = BTreeSet::from_iter(
            core.ask_available(core.data_shards(), NearLimits).await.into_iter().flatten(),
        );
        ids.into_iter().filter_map(|id| core.stream(id).ok()).collect()
    }

    pub(crate) async fn warnings_of(self, stream: &Arc<StreamDef>) -> Vec<Warning> {
        let (mut all, percent) = (Vec::new(), |share: f64| (share * 100.0).min(100.0) as u32);
        let partitions =
            self.broker.core().ask_available(stream.partitions(), DescribePartition).await;
        let fullness = super::PartitionInfo::fullness(stream, &partitions);
        let holders = if fullness >= WARNING_SHARE {
            self.broker.streams().holders(stream).await
        } else {
            Vec::new()
        };
        for Holding { target, share, place: (partition, offset), .. } in holders {
            if share >= WARNING_SHARE {
                let message = format!(
                    "{target} holds {}% of the retention.max_bytes of {}, from offset {offset} of partition {partition}, \
                     and at 100% publishers are refused; have it catch up, or raise the limit",
                    percent(share),
                    in_tenant(&stream.name)
                );
                all.push(Warning { kind: "records_held", target, message });
            }
        }
        if all.is_empty()
            && stream.config.when_full == WhenFull::Reject
            && fullness >= FILLING_SHARE
        {
            let message = format!(
                "{} has {}% of its retention.max_bytes, and at 100% publishers are refused; raise the limit, or shorten its age",
                in_tenant(&stream.name),
                percent(fullness)
            );
            all.push(Warning {
                kind: "stream_filling",
                target: format!("stream:{}", stream.name),
                message,
            });
        }
        for subscription in self.broker.subscriptions().list(stream, None, usize::MAX) {
            let DeadLetterShares { size, age } =
                self.broker.subscriptions().dead_letter_shares(&subscription).await;
            let (limit, share) = if size > age { ("max_bytes", size) } else { ("max_age_ms", age) };
            if share >= WARNING_SHARE {
                let message = format!(
                    "the dead letters of subscription '{}' of {} are at {}% of dead_letter_retention.{limit}; \
                     redrive or discard them, or raise that",
                    subscription.def.name,
                    in_tenant(&stream.name),
                    percent(share)
                );
                let target = format!("subscription:{}/{}", stream.name, subscription.def.name);
                all.push(Warning { kind: "dead_letters_near_limit", target, message });
            }
        }
        all
    }
}
