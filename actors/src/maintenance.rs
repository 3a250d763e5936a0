//! The slow work on segments: rewriting, archiving and scrubbing. Each has an actor of its own,
//! so that none holds up another, or the janitor.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use mq_model::{Partition, PartitionKey, ShardId, WhenFull, limits};
use mq_store::{Scrubbed, Shard, StoreError, clock, is_compaction_due};

use crate::{
    BrokerError,
    broker::SMALL_STREAM_BYTES,
    core::Core,
    supervision::{Address, Behavior, Permit},
};

/// A partition rests at least this long between compactions, and ten times as long as one took.
const COMPACTION_REST: Duration = Duration::from_secs(2);
const FIRST_SCRUB_AFTER: Duration = Duration::from_secs(5);

/// A shutdown does not wait for it.
pub(crate) async fn labour<T: Send + 'static>(
    core: &Arc<Core>,
    shard: ShardId,
    work: impl FnOnce(&Shard) -> Result<T, StoreError> + Send + 'static,
) -> Result<T, BrokerError> {
    tokio::select! {
        biased;
        () = core.watchers.stopping() => Err(StoreError::Closed.into()),
        outcome = core.on_disk(shard, work) => outcome,
    }
}

/// The room that a sweep keeps free behind a held record, in a stream whose publishers don't make any.
fn wanted_room(partition: &Partition) -> u64 {
    let (config, room) = (&partition.spec().config, 2 * limits::REQUEST_BYTES);
    let drops = config.when_full == WhenFull::DropOldest && config.max_bytes >= SMALL_STREAM_BYTES;
    if drops && partition.bytes() + room > config.max_bytes { room } else { 0 }
}

/// It compacts, and removes what nobody needs from behind held records.
pub(crate) struct Compactor {
    core: Arc<Core>,
    resting_until: HashMap<PartitionKey, Instant>,
}

impl Behavior for Compactor {
    type Message = ();

    fn start(core: Arc<Core>, _: Address<Self>) -> Self {
        Self { core, resting_until: HashMap::new() }
    }

    async fn handle(&mut self, (): (), _permit: Permit) {
        self.resting_until.retain(|_, until| *until > Instant::now());
        let (mut due, mut held, now) = (Vec::new(), Vec::new(), clock::now());
        for shard in self.core.led_shards() {
            let state = &shard.applied().state;
            let partitions = state.partitions().filter(|it| {
                is_compaction_due(state, it, now) && !self.resting_until.contains_key(&it.key())
            });
            due.extend(partitions.map(|it| (shard.id(), it.key())));
            held.extend(state.partitions().filter_map(|it| {
                let room = wanted_room(it);
                let retention = state.retention(it, &it.spec().config, now, room)?;
                (retention.floor < it.end_offset()).then_some((shard.id(), it.key(), room))
            }));
        }
        for (shard, key, room) in held {
            if let Err(error) = labour(&self.core, shard, move |shard| shard.sweep(key, room)).await
            {
                tracing::debug!(%error, stream_id = %key.stream, "a partition could not be swept yet");
            }
        }
        for (shard, key) in due {
            let started = Instant::now();
            if let Err(error) = labour(&self.core, shard, move |shard| shard.compact(key)).await {
                tracing::debug!(%error, stream_id = %key.stream, "a partition could not be compacted yet");
            }
            self.resting_until
                .insert(key, Instant::now() + COMPACTION_REST.max(10 * started.elapsed()));
        }
    }
}

pub(crate) struct Archiver {
    core: Arc<Core>,
    myself: Address<Self>,
}

impl Behavior for Archiver {
    type Message = ();

    fn start(core: Arc<Core>, myself: Address<Self>) -> Self {
        Self { core, myself }
    }

    async fn handle(&mut self, (): (), _permit: Permit) {
        let mut has_more = false;
        let has_work = |id: &ShardId| *id != ShardId::CATALOG && self.core.store.has_archive();
        for shard in
            Vec::from_iter(self.core.led_shards().iter().map(|it| it.id()).filter(has_work))
        {
            match labour(&self.core, shard, |shard| shard.tend_archive(clock::now())).await {
                Ok(has_worked) => has_more |= has_worked,
                Err(error) => tracing::debug!(%error, "the archive could not be tended yet"),
            }
        }
        if has_more {
            self.myself.tell(());
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct ScrubOptions {
    /// From the end of a pass to the start of the next. Zero turns the scrubber off.
    pub interval: Duration,
    pub bytes_per_second: u64,
}

pub(crate) struct Scrubber {
    core: Arc<Core>,
    /// When the last turn ended, and the rest that follows it.
    last_turn: (Instant, Duration),
    shard: ShardId,
    at: Scrubbed,
}

impl Behavior for Scrubber {
    type Message = ScrubOptions;

    fn start(core: Arc<Core>, _: Address<Self>) -> Self {
        Self {
            core,
            last_turn: (Instant::now(), FIRST_SCRUB_AFTER),
            shard: ShardId::CATALOG,
            at: None,
        }
    }

    async fn handle(&mut self, options: ScrubOptions, _permit: Permit) {
        let (idle, rest) = (self.last_turn.0.elapsed(), self.last_turn.1);
        if options.interval.is_zero() || idle < rest.min(options.interval) {
            return;
        }
        let bytes = (options.bytes_per_second as f64 * idle.as_secs_f64().min(1.0)) as u64;
        let mut at = self.at;
        let turn = move |shard: &Shard| Ok((shard.scrub(&mut at, bytes.max(1)), at));
        // The shard may have moved to another node meanwhile.
        let (outcome, at) = labour(&self.core, self.shard, turn).await.unwrap_or((Ok(false), None));
        let has_more = outcome
            .inspect_err(|error| tracing::debug!(%error, "a segment could not be scrubbed"))
            .unwrap_or(true);
        let next = self.core.store.shards().iter().map(|it| it.id()).find(|id| *id > self.shard);
        (self.at, self.shard) =
            if has_more { (at, self.shard) } else { (None, next.unwrap_or(ShardId::CATALOG)) };
        let is_over = !has_more && next.is_none();
        self.last_turn = (Instant::now(), if is_over { options.interval } else { Duration::ZERO });
    }
}
