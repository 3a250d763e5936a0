//! The janitor enforces retention, so that it also acts on streams that nobody writes to.

use std::sync::Arc;

use futures_util::future::join_all;
use mq_model::{
    Command, Partition, PartitionCommand, PartitionKey, ShardState, StreamConfig, Target,
    Timestamp, Trim,
};
use mq_store::{Shard, StoreError, clock};

use crate::{
    core::{Answer, Core},
    supervision::{Address, Behavior, Permit},
};

/// Asks for one round over all partitions.
pub(crate) struct Round(pub Answer<()>);

pub(crate) struct Janitor {
    core: Arc<Core>,
}

impl Behavior for Janitor {
    type Message = Round;

    fn start(core: Arc<Core>, _: Address<Self>) -> Self {
        Self { core }
    }

    async fn handle(&mut self, Round(answer): Round, _permit: Permit) {
        for shard in self.core.store.shards().iter().map(Shard::id) {
            let leads = self.core.tenure(shard).is_some();
            let commands =
                self.core.on_disk(shard, move |shard| plan(shard, leads)).await.unwrap_or_default();
            // Whatever fails here is found again in the next round.
            join_all(commands.into_iter().map(|command| self.core.propose(shard, command))).await;
        }
        self.core.store.disk_usage();
        let _ = answer.send(Ok(()));
    }
}

/// Where retention cuts a partition. Real retention and its dry run both go by it.
pub(crate) enum Cut {
    /// An archived segment goes only whole, so that retention never waits for the archive.
    Known(Trim),
    Sought(Target),
}

impl Cut {
    pub fn of(
        state: &ShardState,
        partition: &Partition,
        config: &StreamConfig,
        now: Timestamp,
    ) -> Option<Self> {
        let target = state.trim_target(partition, config, now)?;
        let archived = partition.segment_for(&target).filter(|it| it.is_archived());
        Some(archived.map_or(Self::Sought(target), |it| Self::Known(Trim::at(it.base_offset))))
    }

    /// Gives `None` if it removes nothing.
    pub fn locate(self, shard: &Shard, key: PartitionKey) -> Result<Option<Trim>, StoreError> {
        let trim = match self {
            Self::Known(trim) => trim,
            Self::Sought(target) => shard.locate(key, target)?,
        };
        Ok((trim.first_offset > shard.applied().state.partition(key)?.first_offset())
            .then_some(trim))
    }
}

fn plan(shard: &Shard, leads: bool) -> Result<Vec<Command>, StoreError> {
    if let Err(error) = shard.record_damage() {
        tracing::debug!(%error, "damage could not be recorded yet");
    }
    let (now, mut commands, mut cuts) = (clock::now(), Vec::new(), Vec::new());
    let applied = shard.applied();
    for partition in applied.state.partitions().take_while(|_| leads) {
        let key = partition.key();
        cuts.extend(
            Cut::of(&applied.state, partition, &partition.spec().config, now).map(|cut| (key, cut)),
        );
        if partition.has_stale_dedup(now) {
            commands.push(Command::Partition(key, PartitionCommand::ExpireDedup));
        }
    }
    drop(applied);
    for (key, cut) in cuts {
        match cut.locate(shard, key) {
            Ok(trim) => {
                commands.extend(trim.map(|it| Command::Partition(key, PartitionCommand::Trim(it))))
            }
            Err(StoreError::Refused(_)) => {}
            Err(error) => {
                tracing::warn!(%error, stream_id = %key.stream, "retention could not read a segment")
            }
        }
    }
    Ok(commands)
}
