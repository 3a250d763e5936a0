//! Works out what a purge removes. A dry run stops there, and a purge commits exactly that.

use std::{ops::ControlFlow, sync::Arc, time::Duration};

use futures_util::future::join_all;
use mq_model::{
    FlowDef, FlowKind, Offset, PartitionKey, PurgeBounds, Refusal, Steering, StreamDef, Subject,
    SubscriptionId, Target, Timestamp, Trim,
    queue::{QueueKey, Slot, State},
};
use mq_store::{Shard, StoreError, clock};
use serde::{Deserialize, Serialize};

use crate::{BrokerError, Controls, Flows, Subscription, core::Core, query::Query};

/// How long a purge's answer waits for the bound sites.
const SITES_DEADLINE: Duration = Duration::from_secs(3);

#[derive(Clone, Debug)]
pub enum Purge {
    Stream(Arc<StreamDef>),
    Backlog(Subscription),
    DeadLetters(Subscription),
}

/// Without an offset or a time, everything is purged. The limit applies to each partition, unless
/// one is named.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PurgeLimit {
    /// Nothing from these on is purged, in each partition. One that is not listed is left alone.
    pub end_offsets: Option<Vec<Offset>>,
    pub before_offset: Option<Offset>,
    pub before_time: Option<Timestamp>,
    pub partition: Option<u32>,
}

#[derive(Clone, Debug)]
pub struct Purged {
    pub records: u64,
    /// Bytes freed. Only the purge of a stream frees any.
    pub bytes: u64,
    /// Where it ends in each partition.
    pub end_offsets: Vec<Offset>,
    pub subject: Subject,
    pub steering: Steering,
}

impl PurgeLimit {
    fn locate(&self, shard: &Shard, key: PartitionKey) -> Result<Trim, StoreError> {
        let target = match (self.before_offset, self.before_time) {
            _ if self.partition.is_some_and(|only| only != key.partition) => {
                Target::offset(Offset(0))
            }
            (_, Some(time)) => Target::time(time),
            (offset, None) => Target::offset(offset.unwrap_or(Offset(u64::MAX))),
        };
        let trim = shard.locate(key, target)?;
        let end = |all: &Vec<Offset>| all.get(key.partition as usize).copied().unwrap_or_default();
        match self.end_offsets.as_ref().map(end).filter(|end| *end < trim.first_offset) {
            Some(end) => shard.locate(key, Target::offset(end)),
            None => Ok(trim),
        }
    }

    /// The bound that replicas at other sites purge to. They may have older records than `trim` removes here.
    fn bound(&self, partition: &mq_model::Partition, trim: Trim) -> (Offset, Timestamp) {
        match self.before_time {
            _ if self.partition.is_some_and(|only| only != partition.key().partition) => {
                Default::default()
            }
            Some(time) if trim.first_offset <= partition.first_offset() => {
                (Offset(0), time.min(clock::now()))
            }
            Some(_) => (trim.first_offset, Timestamp(0)),
            None => (
                self.before_offset.map_or(trim.first_offset, |it| it.min(trim.first_offset)),
                Timestamp(0),
            ),
        }
    }
}

impl Controls<'_> {
    pub async fn plan_purge(self, purge: Purge, limit: PurgeLimit) -> Result<Purged, BrokerError> {
        let (Purge::Stream(stream)
        | Purge::Backlog(Subscription { stream, .. })
        | Purge::DeadLetters(Subscription { stream, .. })) = purge.clone();
        limit.partition.map(|partition| stream.locate(partition)).transpose()?;
        if stream.config.protected {
            return Err(Refusal::Protected(stream.name.name.clone()).into());
        }
        self.broker.cluster().catch_up(&stream.shards).await?;
        let scope = match &purge {
            Purge::Stream(_) => Scope::Stream,
            Purge::Backlog(it) => Scope::Backlog(it.def.id),
            Purge::DeadLetters(it) => Scope::DeadLetters(it.def.id),
        };
        let parts =
            self.broker.core().ask_all(stream.partitions(), PlanPurge { scope, limit }).await?;
        let ends = || parts.iter().map(|it| it.trim.first_offset);
        let of_queue = |it: Subscription, before: Vec<_>| {
            (
                Subject::Subscription(stream.name.clone(), it.def.name.clone()),
                Steering::PurgeQueue(stream.id, before),
            )
        };
        let (subject, steering) = match purge {
            Purge::Stream(_) => {
                let bounds = PurgeBounds {
                    before: parts.iter().map(|it| it.bound).collect(),
                    is_whole: parts.iter().all(|it| it.is_whole),
                };
                let trims = parts.iter().map(|it| it.trim).collect();
                (
                    Subject::Stream(stream.name.clone()),
                    Steering::PurgeStream(stream.id, trims, bounds),
                )
            }
            Purge::Backlog(it) => of_queue(it, ends().map(|end| (end, Offset(0))).collect()),
            Purge::DeadLetters(it) => of_queue(it, ends().map(|end| (Offset(0), end)).collect()),
        };
        let (records, bytes) =
            (parts.iter().map(|it| it.records).sum(), parts.iter().map(|it| it.bytes).sum());
        Ok(Purged { records, bytes, end_offsets: ends().collect(), subject, steering })
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Scope {
    Stream,
    Backlog(SubscriptionId),
    DeadLetters(SubscriptionId),
}

/// What a purge removes in one partition.
#[derive(Serialize, Deserialize)]
pub(crate) struct PurgedPart {
    trim: Trim,
    records: u64,
    /// These three are only for the purge of a stream.
    bytes: u64,
    bound: (Offset, Timestamp),
    is_whole: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PlanPurge {
    scope: Scope,
    limit: PurgeLimit,
}

impl Query for PlanPurge {
    type Key = PartitionKey;
    type Answer = PurgedPart;
    const BLOCKS: bool = true;

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        let queue = |subscription| QueueKey { source: key, subscription };
        let log =
            if let Scope::DeadLetters(id) = self.scope { queue(id).dead_letters() } else { key };
        let trim = self.limit.locate(shard, log)?;
        let mut part =
            PurgedPart { trim, records: 0, bytes: 0, bound: Default::default(), is_whole: false };
        match self.scope {
            Scope::Stream => {
                let applied = shard.applied();
                let partition = applied.state.partition(key)?;
                (part.records, part.bytes) = partition.removed_by(trim);
                part.bound = self.limit.bound(partition, trim);
                part.is_whole = trim.first_offset >= partition.keyed_end();
            }
            Scope::Backlog(id) => {
                part.records = count_backlog(shard, queue(id), trim.first_offset)?
            }
            Scope::DeadLetters(id) => {
                let state = &shard.applied().state;
                let (first, queue) =
                    (state.partition(log)?.first_offset(), state.queue(queue(id))?);
                let letters =
                    (first.0..trim.first_offset.0).filter(|it| !queue.is_cleared(Offset(*it)));
                part.records = letters.count() as u64;
            }
        }
        Ok(part)
    }
}

impl Flows<'_> {
    pub fn bindings_of(self, stream: &StreamDef) -> Vec<Arc<FlowDef>> {
        self.broker.with_catalog(|catalog| {
            let bindings = catalog.flows_of(&stream.name.tenant, FlowKind::Replication);
            bindings.filter(|it| it.routes.source == stream.name.name).cloned().collect()
        })
    }

    /// Sends a stream's purges to its bound sites now. Gives each binding, and why its site has not purged.
    pub async fn purge_sites(self, stream: &StreamDef) -> Vec<(Arc<FlowDef>, Option<String>)> {
        let purge = async |def: Arc<FlowDef>| {
            let _ = tokio::time::timeout(SITES_DEADLINE, self.poll_worker(&def)).await;
            let report = self.condition(&def).await;
            let cause = match report.worker.purge {
                Some((bounds, refusal)) if bounds == stream.purged_before => refusal,
                _ if def.control.is_paused => {
                    Some("the binding is paused, and purges once it is resumed".into())
                }
                _ => Some(format!(
                    "{}; the binding goes on trying",
                    report.obstacle.as_deref().unwrap_or("the site has not answered yet")
                )),
            };
            (def, cause)
        };
        join_all(self.bindings_of(stream).into_iter().map(purge)).await
    }
}

/// The records before `end` that a queue has not settled.
pub(crate) fn count_backlog(shard: &Shard, key: QueueKey, end: Offset) -> Result<u64, StoreError> {
    let (config, progress, floor, mut count) = {
        let applied = shard.applied();
        let (queue, source) = (applied.state.queue(key)?, applied.state.partition(key.source)?);
        let entries =
            queue.entries().from(Slot(0)).map(|(_, entry)| entry).filter(|it| it.origin < end);
        let count = entries.map(|it| {
            u64::from(!matches!(it.state, State::Dead | State::Settled))
                + it.behind.filter(|it| it.last < end).map_or(0, |it| it.records)
        });
        let count = count.sum::<u64>() + queue.count_set_aside_before(end);
        (queue.config().clone(), queue.progress(), queue.floor(source), count)
    };
    shard.visit(key.source, floor..end, |seen| {
        count += u64::from(
            !seen.record.hidden
                && config.selects(&seen.record)
                && progress.is_untaken(&seen.schedule()),
        );
        ControlFlow::Continue(())
    })?;
    Ok(count)
}
