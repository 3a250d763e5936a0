//! A partition's actor: the one place that decides the order of its publishes.
//!
//! It hands all that have arrived to the shard at once, and does not wait for the commit. The shard
//! answers each publisher directly. A publish counts against the mailbox until then.

use std::sync::Arc;

use mq_model::{Append, Command, Durability, PartitionCommand, PartitionKey, Reply, ShardId};
use mq_store::Shard;

use crate::{
    core::{Answer, Core},
    memory::Reservation,
    supervision::{Address, Behavior, Permit},
};

pub(crate) struct Publish {
    pub shard: ShardId,
    pub key: PartitionKey,
    pub append: Append,
    pub durability: Durability,
    /// It is held until the commit, even if the publisher hangs up.
    pub memory: Reservation,
    pub answer: Answer<Reply>,
}

pub(crate) struct PartitionActor {
    core: Arc<Core>,
    group: Vec<(Publish, Permit)>,
}

impl Behavior for PartitionActor {
    type Message = Publish;

    const YIELDS: bool = true;

    fn start(core: Arc<Core>, _: Address<Self>) -> Self {
        Self { core, group: Vec::new() }
    }

    async fn handle(&mut self, publish: Publish, permit: Permit) {
        self.group.push((publish, permit));
    }

    fn flush(&mut self) {
        let first = self.group.first().filter(|_| self.core.cluster.is_none());
        let shard = first.and_then(|(it, _)| self.core.store.shard(it.shard).ok());
        let _together = shard.as_deref().map(Shard::gather);
        for (publish, permit) in std::mem::take(&mut self.group) {
            let command = Command::Partition(publish.key, PartitionCommand::Append(publish.append));
            // One node is its own majority, so `quorum` is the same sync as `local-fsync`.
            let sync = publish.durability > Durability::LocalAppend;
            self.core.submit(
                publish.shard,
                command,
                sync,
                publish.answer,
                (permit, publish.memory),
            );
        }
    }
}
