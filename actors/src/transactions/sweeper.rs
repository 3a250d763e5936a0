//! Ends the transactions that their producers have not, and finishes those whose node has failed.

use std::sync::Arc;

use futures_util::future::join_all;
use mq_model::{
    Command, PartitionKey, ShardId, TransactionStep,
    transaction::{
        AbortReason, Decision, Transaction, TransactionCommand, TransactionRef, TransactionReply,
        TransactionState,
    },
};
use mq_store::clock;

use super::describe::GetTransaction;
use crate::{
    BrokerError,
    core::Core,
    supervision::{Address, Behavior, Permit},
};

/// Whoever has ended a transaction gets this long to tell its partitions.
const HEAD_START_MS: u64 = 250;
const AT_ONCE: usize = 1000;

pub(crate) struct Sweeper {
    core: Arc<Core>,
}

impl Behavior for Sweeper {
    type Message = ();

    fn start(core: Arc<Core>, _: Address<Self>) -> Self {
        Self { core }
    }

    async fn handle(&mut self, (): (), _: Permit) {
        let (now, mut due, mut overdue) = (clock::now(), Vec::new(), Vec::new());
        for shard in self.core.led_shards() {
            let state = &shard.applied().state;
            let is_due = |it: &&Transaction| match it.state {
                TransactionState::Open => it.deadline() <= now,
                // The clock may have been set back.
                TransactionState::Ending(_) => now.0.abs_diff(it.changed_at.0) >= HEAD_START_MS,
                _ => it.is_stale(now),
            };
            due.extend(
                state
                    .transactions()
                    .filter(is_due)
                    .take(AT_ONCE)
                    .map(|it| (shard.id(), it.clone())),
            );
            let parts = state.partitions().flat_map(|partition| {
                let late = partition.transactions().filter(|it| it.deadline <= now);
                late.map(|it| ((shard.id(), partition.key()), it.id))
            });
            overdue.extend(parts.take(AT_ONCE));
        }
        // Whatever fails here is found again in the next round.
        join_all(due.into_iter().map(|(shard, it)| self.advance(shard, it))).await;
        join_all(overdue.into_iter().map(|(place, id)| self.abort_if_left_over(place, id))).await;
    }
}

impl Sweeper {
    async fn advance(&self, shard: ShardId, transaction: Transaction) -> Result<(), BrokerError> {
        let TransactionRef { key, number, .. } = transaction.id;
        let command = match transaction.state {
            TransactionState::Ending(_) => {
                return self.core.finish((shard, key), &transaction).await;
            }
            TransactionState::Open => {
                TransactionCommand::Abort { number, reason: AbortReason::Timeout }
            }
            _ => TransactionCommand::Forget,
        };
        match self.core.coordinate((shard, key), command).await? {
            TransactionReply::Ending(it) => {
                tracing::info!(id = &*it.owner.name, "a transaction has timed out, and is aborted");
                self.core.finish((shard, key), &it).await
            }
            _ => Ok(()),
        }
    }

    /// A partition may hear of a transaction's beginning after its end, and then nobody else ends it there.
    async fn abort_if_left_over(
        &self,
        (shard, key): (ShardId, PartitionKey),
        id: TransactionRef,
    ) -> Result<(), BrokerError> {
        let Some(home) = self.core.identity().map(|it| it.shard_of(id.key)) else { return Ok(()) };
        self.core.catch_up(home).await?;
        let known = self.core.ask((home, id.key), GetTransaction).await?;
        let is_its =
            |it: &Transaction| (it.id.producer.id, it.id.number) == (id.producer.id, id.number);
        if !known.is_some_and(|it| is_its(&it) && it.is_under_way()) {
            let end = TransactionStep::End(id, Decision::Abort(AbortReason::Timeout));
            self.core.propose(shard, Command::InTransaction(key, end)).await?;
        }
        Ok(())
    }
}
