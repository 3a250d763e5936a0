//! A partition's actor: the one place that decides the order of its publishes.
//!
//! It does not wait for a commit, so many publishes share a sync, and the shard answers the
//! publisher directly. A publish counts against the mailbox until then.

use std::sync::Arc;

use mq_model::{Append, Command, Durability, PartitionCommand, PartitionKey, Reply, ShardId};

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
}

impl Behavior for PartitionActor {
    type Message = Publish;

    fn start(core: Arc<Core>, _: Address<Self>) -> Self {
        Self { core }
    }

    async fn handle(&mut self, publish: Publish, permit: Permit) {
        let command = Command::Partition(publish.key, PartitionCommand::Append(publish.append));
        // One node is its own majority, so `quorum` is the same sync as `local-fsync`.
        let sync = publish.durability > Durability::LocalAppend;
        self.core.submit(publish.shard, command, sync, publish.answer, (permit, publish.memory));
    }
}
