//! The janitor enforces retention, so that it also acts on streams that nobody writes to.

use std::sync::Arc;

use futures_util::future::join_all;
use mq_model::{Command, PartitionCommand};
use mq_store::{Shard, StoreError, clock};

use crate::{
    core::{Answer, Core},
    redelivery,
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
        for shard in Vec::from_iter(self.core.store.shards().iter().map(|it| it.id())) {
            let leads = self.core.leader_term(shard).is_some();
            let planned = self.core.on_disk(shard, move |shard| Ok(plan(shard, leads)));
            let commands = planned.await.unwrap_or_default();
            // Whatever fails here is found again in the next round.
            join_all(commands.into_iter().map(|command| self.core.propose(shard, command))).await;
        }
        self.core.store.disk_usage();
        let _ = answer.send(Ok(()));
    }
}

fn plan(shard: &Shard, leads: bool) -> Vec<Command> {
    if let Err(error) = shard.record_damage() {
        tracing::debug!(%error, "damage could not be recorded yet");
    }
    let mut commands =
        Vec::from_iter((leads && shard.stats().wipes.is_due()).then_some(Command::WipeLog));
    let (now, mut retentions, mut released) = (clock::now(), Vec::new(), Vec::new());
    let applied = shard.applied();
    for partition in applied.state.partitions().take_while(|_| leads) {
        let key = partition.key();
        let retention = applied.state.retention(partition, &partition.spec().config, now, 0);
        retentions.extend(retention.filter(|_| !shard.is_wiping(partition)).map(|it| (key, it)));
        released.extend(redelivery::is_due(partition).then_some(key));
        if partition.has_stale_dedup(now) {
            commands.push(Command::Partition(key, PartitionCommand::ExpireDedup));
        }
    }
    drop(applied);
    let trims = retentions.into_iter().map(|(key, retention)| {
        let expire = |trim| PartitionCommand::Expire { trim, revision: retention.revision };
        (key, shard.plan_trim(key, &retention).map(|trim| trim.map(expire)))
    });
    for (key, planned) in
        released.into_iter().map(|key| (key, redelivery::plan(shard, key))).chain(trims)
    {
        match planned {
            Ok(command) => commands.extend(command.map(|it| Command::Partition(key, it))),
            Err(StoreError::Refused(_)) => {}
            Err(error) => {
                tracing::warn!(%error, stream_id = %key.stream, "the janitor could not read a segment")
            }
        }
    }
    commands
}
