//! Which consumers keep a stream's records from being removed, and warnings about limits that are
//! near.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use mq_model::{
    Catalog, Consumer, Floor, Offset, Partition, PartitionKey, Refusal, ShardId, StreamDef,
    StreamName, Timestamp, WhenFull,
};
use mq_store::{StoreError, clock};

use super::{Broker, Monitor, Streams, Subscriptions};
use crate::{BrokerError, Subscription};

/// Health warns once this share of a limit is used.
const WARNING_SHARE: f64 = 0.5;
/// The same for a stream that no consumer holds back. It is higher, since such a stream is normally
/// fairly full.
const FILLING_SHARE: f64 = 0.8;
const NAMED_HOLDERS: usize = 3;
const WARNINGS_LAST: Duration = Duration::from_millis(250);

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
#[derive(Clone, Copy, Debug, Default)]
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
    })
}

fn share_of(partition: &Partition, bytes: u64) -> f64 {
    bytes as f64 / partition.spec().config.max_bytes as f64
}

fn in_tenant(StreamName { tenant, name }: &StreamName) -> String {
    format!("stream '{name}' of tenant '{tenant}'")
}

impl Broker {
    fn held_in(&self, (shard, key): (ShardId, PartitionKey)) -> Vec<(Floor, u64)> {
        let Ok(shard) = self.0.core.store.shard(shard) else { return Vec::new() };
        let state = &shard.applied().state;
        state.partition(key).map(|it| state.held_bytes(it)).unwrap_or_default()
    }

    /// Adds to a `StreamFull` error the consumers that hold the most bytes of the partition.
    pub(super) fn with_holders(
        &self,
        mut error: BrokerError,
        place: (ShardId, PartitionKey),
    ) -> BrokerError {
        if let BrokerError::Store(StoreError::Refused(Refusal::StreamFull { holders, .. })) =
            &mut error
        {
            let mut held = self.held_in(place);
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
    pub fn holders(self, stream: &StreamDef) -> Vec<Holding> {
        let mut all = BTreeMap::<Consumer, (u64, (u64, u32, Offset))>::new();
        for place in stream.partitions() {
            for (floor, bytes) in self.broker.held_in(place) {
                let (sum, most) = all.entry(floor.consumer).or_default();
                (*sum, *most) =
                    (*sum + bytes, (*most).max((bytes, place.1.partition, floor.offset)));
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

    /// The share of `max_bytes` that its fullest partition has.
    pub fn fullness(self, stream: &StreamDef) -> f64 {
        let share =
            |place| self.broker.core().with_partition(place, |it| share_of(it, it.bytes())).ok();
        stream.partitions().filter_map(share).fold(0.0, f64::max)
    }
}

impl Subscriptions<'_> {
    pub fn dead_letter_shares(self, subscription: &Subscription) -> DeadLetterShares {
        let (mut worst, now) = (DeadLetterShares::default(), clock::now());
        for place in subscription.queues() {
            let _ = self.broker.core().with_queue(place, |queue, state| {
                let log = state.partition(place.1.dead_letters()).ok();
                let Some(log) = log.filter(|it| queue.dead_letter_count(it) > 0) else { return };
                let age = |oldest: Timestamp| {
                    now.ms_since(oldest) as f64 / log.spec().config.max_age_ms as f64
                };
                worst.size = worst.size.max(share_of(log, log.bytes()));
                worst.age = worst.age.max(age(log.first_time()));
            });
        }
        worst
    }
}

impl Monitor<'_> {
    /// What will refuse publishers or drop dead letters, unless someone acts.
    pub fn warnings(self) -> Vec<Warning> {
        // Cached, since health needs no credential and this looks at every partition.
        let mut known = self.broker.0.warnings.lock();
        known.take_if(|(at, _)| at.elapsed() >= WARNINGS_LAST);
        known.get_or_insert_with(|| (Instant::now(), self.find_warnings())).1.clone()
    }

    fn find_warnings(self) -> Vec<Warning> {
        let streams: Vec<Arc<StreamDef>> =
            self.broker.with_catalog(|it| it.all_streams().cloned().collect());
        streams.iter().flat_map(|stream| self.warnings_of(stream)).collect()
    }

    pub(crate) fn warnings_of(self, stream: &Arc<StreamDef>) -> Vec<Warning> {
        let (mut all, percent) = (Vec::new(), |share: f64| (share * 100.0).min(100.0) as u32);
        let fullness = self.broker.streams().fullness(stream);
        let holders = if fullness >= WARNING_SHARE {
            self.broker.streams().holders(stream)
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
                self.broker.subscriptions().dead_letter_shares(&subscription);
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
