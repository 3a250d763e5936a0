//! Works out what a purge removes. A dry run stops there, and a purge commits exactly that.

use std::{ops::ControlFlow, sync::Arc};

use mq_model::{
    Offset, PartitionKey, Refusal, Steering, StreamDef, Subject, Target, Timestamp, Trim,
    queue::{QueueKey, Slot, State},
};
use mq_store::{Shard, StoreError};

use crate::{Broker, BrokerError, Subscription};

#[derive(Clone, Debug)]
pub enum Purge {
    Stream(Arc<StreamDef>),
    Backlog(Subscription),
    DeadLetters(Subscription),
}

/// With neither, it takes all. An offset is the same in each partition, unless one is named.
#[derive(Clone, Copy, Debug, Default)]
pub struct PurgeLimit {
    pub before_offset: Option<Offset>,
    pub before_time: Option<Timestamp>,
    pub partition: Option<u32>,
}

#[derive(Clone, Debug)]
pub struct Purged {
    pub records: u64,
    /// Only a stream's purge frees any.
    pub bytes: u64,
    pub subject: Subject,
    pub steering: Steering,
}

impl PurgeLimit {
    fn locate(self, shard: &Shard, key: PartitionKey) -> Result<Trim, StoreError> {
        let target = match (self.before_offset, self.before_time) {
            _ if self.partition.is_some_and(|only| only != key.partition) => {
                Target::offset(Offset(0))
            }
            (_, Some(time)) => Target::time(time),
            (offset, None) => Target::offset(offset.unwrap_or(Offset(u64::MAX))),
        };
        shard.locate(key, target)
    }
}

impl Broker {
    pub async fn plan_purge(&self, purge: Purge, limit: PurgeLimit) -> Result<Purged, BrokerError> {
        let (Purge::Stream(stream)
        | Purge::Backlog(Subscription { stream, .. })
        | Purge::DeadLetters(Subscription { stream, .. })) = purge.clone();
        limit.partition.map(|partition| stream.locate(partition)).transpose()?;
        if stream.config.protected {
            return Err(Refusal::Protected(stream.name.name.clone()).into());
        }
        self.catch_up(&stream.shards).await?;
        let plan = move |core: &crate::core::Core| {
            let (mut records, mut bytes, mut trims, mut before) = (0, 0, Vec::new(), Vec::new());
            for (shard, key) in stream.partitions() {
                let shard = core.store.shard(shard)?;
                match &purge {
                    Purge::Stream(_) => {
                        let trim = limit.locate(shard, key)?;
                        let removed = shard.applied().state.partition(key)?.removed_by(trim);
                        (records, bytes) = (records + removed.0, bytes + removed.1);
                        trims.push(trim);
                    }
                    Purge::Backlog(it) => {
                        let end = limit.locate(shard, key)?.first_offset;
                        records += count_backlog(shard, it.def.queue(key), end)?;
                        before.push((end, Offset(0)));
                    }
                    Purge::DeadLetters(it) => {
                        let (queue, log) = (it.def.queue(key), it.def.queue(key).dead_letters());
                        let (end, applied) =
                            (limit.locate(shard, log)?.first_offset, shard.applied());
                        let (first, queue) = (
                            applied.state.partition(log)?.first_offset(),
                            applied.state.queue(queue)?,
                        );
                        records += (first.0..end.0)
                            .filter(|letter| !queue.is_cleared(Offset(*letter)))
                            .count() as u64;
                        before.push((Offset(0), end));
                    }
                }
            }
            let (subject, steering) = match purge {
                Purge::Stream(_) => {
                    (Subject::Stream(stream.name.clone()), Steering::PurgeStream(stream.id, trims))
                }
                Purge::Backlog(it) | Purge::DeadLetters(it) => (
                    Subject::Subscription(stream.name.clone(), it.def.name.clone()),
                    Steering::PurgeQueue(stream.id, before),
                ),
            };
            Ok(Purged { records, bytes, subject, steering })
        };
        self.core().blocking(plan).await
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
        (queue.config().clone(), queue.progress(), queue.floor(source), count.sum::<u64>())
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
