//! The janitor enforces retention, so that it also acts on streams that nobody writes to.

use std::sync::Arc;

use futures_util::future::join_all;
use mq_model::{Command, PartitionCommand};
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
            let commands = self.core.on_disk(shard, plan).await.unwrap_or_default();
            // Whatever fails here is found again in the next round.
            join_all(commands.into_iter().map(|command| self.core.propose(shard, command))).await;
        }
        self.core.store.disk_usage();
        let _ = answer.send(Ok(()));
    }
}

fn plan(shard: &Shard) -> Result<Vec<Command>, StoreError> {
    let now = clock::now();
    let (mut commands, mut targets) = (Vec::new(), Vec::new());
    let applied = shard.applied();
    for partition in applied.state.partitions() {
        let key = partition.key();
        targets.extend(
            applied
                .state
                .trim_target(partition, now)
                .map(|target| (key, partition.first_offset(), target)),
        );
        if partition.has_stale_dedup(now) {
            commands.push(Command::Partition(key, PartitionCommand::ExpireDedup));
        }
    }
    drop(applied);
    for (key, first_offset, target) in targets {
        match shard.locate(key, target) {
            Ok(trim) if trim.first_offset > first_offset => {
                commands.push(Command::Partition(key, PartitionCommand::Trim(trim)));
            }
            Ok(_) | Err(StoreError::Refused(_)) => {}
            Err(error) => {
                tracing::warn!(%error, stream_id = %key.stream, "retention could not read a segment")
            }
        }
    }
    Ok(commands)
}
