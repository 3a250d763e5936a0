//! Transactions within a shard: those that it coordinates, and its partitions' parts of any.

use super::ShardState;
use crate::{
    Effect, KafkaCommit, OpenTransaction, PartitionCommand, PartitionKey, PendingSettlement,
    Refusal, Reply, RowKey, TenantId, Timestamp, TransactionStep,
    history::Cause,
    limits,
    partition::Changes,
    queue::{QueueCommand, QueueKey},
    transaction::{
        AbortReason, CoordinatorKey, Decision, Transaction, TransactionCommand, TransactionState,
    },
};

/// For a part that began after its transaction had ended, and that nothing can commit.
const LEFT_OVER: Decision = Decision::Abort(AbortReason::Timeout);

/// How many transactions a shard's coordinator has seen to their end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct TransactionTotals {
    pub committed: u64,
    pub aborted: u64,
}

impl ShardState {
    pub fn transaction(&self, key: CoordinatorKey) -> Option<&Transaction> {
        self.transactions.get(&key)
    }

    pub fn transactions(&self) -> impl Iterator<Item = &Transaction> {
        self.transactions.values()
    }

    pub fn transactions_of(&self, tenant: TenantId) -> impl Iterator<Item = &Transaction> {
        self.transactions.range(CoordinatorKey::all_of(tenant)).map(|(_, it)| it)
    }

    pub fn transaction_totals(&self, tenant: TenantId) -> TransactionTotals {
        self.transaction_totals.get(&tenant).copied().unwrap_or_default()
    }

    pub(super) fn coordinate(
        &mut self,
        now: Timestamp,
        key: CoordinatorKey,
        command: TransactionCommand,
    ) -> Result<Reply, Refusal> {
        if !self.transactions.contains_key(&key) {
            let (TransactionCommand::Init { owner, fresh_id, .. }
            | TransactionCommand::Single { owner, fresh_id, .. }) = &command
            else {
                return Err(Refusal::UnknownProducer);
            };
            let mut new = Transaction::new(now, key, owner.clone(), *fresh_id);
            new.is_single = matches!(command, TransactionCommand::Single { .. });
            // Those of our own API are bounded by the requests that are under way.
            let most = limits::TRANSACTIONAL_IDS;
            if !new.is_single && self.transactions_of(key.tenant).nth(most - 1).is_some() {
                return Err(Refusal::Invalid(
                    "the tenant has too many transactional ids; use the same one after a restart"
                        .into(),
                ));
            }
            let reply = if new.is_single { new.apply(now, command)? } else { new.reply() };
            self.transactions.insert(key, new);
            self.dirty.insert(RowKey::Transaction(key));
            return Ok(Reply::Transaction(reply));
        }
        let transaction = self.transactions.get_mut(&key).ok_or(Refusal::UnknownProducer)?;
        let was_ending = matches!(transaction.state, TransactionState::Ending(_));
        let reply = transaction.apply(now, command)?;
        if let (true, TransactionState::Ended(decision)) = (was_ending, transaction.state) {
            let totals = self.transaction_totals.entry(key.tenant).or_default();
            *(if decision == Decision::Commit {
                &mut totals.committed
            } else {
                &mut totals.aborted
            }) += 1;
            self.dirty.insert(RowKey::TransactionTotals(key.tenant));
        }
        if transaction.is_stale(now) {
            self.transactions.remove(&key);
        }
        self.dirty.insert(RowKey::Transaction(key));
        Ok(Reply::Transaction(reply))
    }

    pub(super) fn step_transaction(
        &mut self,
        now: Timestamp,
        key: PartitionKey,
        step: TransactionStep,
        effects: &mut Vec<Effect>,
    ) -> Result<Reply, Refusal> {
        let partition = self.partitions.get_mut(&key).ok_or(Refusal::StreamDeleted)?;
        let changes = &mut Changes::new(effects, &mut self.dirty, self.settings.format);
        match step {
            TransactionStep::Begin { id, name, deadline } => {
                let open = partition.transaction_of(id.producer.id).map(|it| it.id.number);
                if open < Some(id.number) {
                    self.end_transaction(now, key, (id.producer.id, LEFT_OVER), effects);
                    let new = OpenTransaction::new(id, name, deadline);
                    self.partitions.entry(key).and_modify(|it| it.set_transaction(new));
                    self.dirty.insert(RowKey::OpenTransaction(key, id.producer.id));
                }
            }
            TransactionStep::Commit((producer, number), group, commit) => {
                partition.check_fences(group, (None, Some(commit.kafka)))?;
                let transaction = partition.transaction_mut(producer, changes)?;
                if transaction.id.number != number {
                    return Err(Refusal::NoTransaction);
                }
                transaction.commits.insert(group, commit);
            }
            TransactionStep::Settle(producer, settlement) => {
                let queue = QueueKey { source: key, subscription: settlement.subscription };
                let queue = self.queues.get_mut(&queue).ok_or(Refusal::SubscriptionDeleted)?;
                let transaction = partition.transaction_mut(producer, changes)?;
                queue.lock_leases(now, &settlement.deliveries)?;
                transaction.settlements.push(settlement);
                queue.mark_changes(&mut self.dirty);
            }
            TransactionStep::End(id, decision) => {
                let open = partition.transaction_of(id.producer.id).map(|it| it.id.number);
                if let Some(number) = open.filter(|it| *it <= id.number) {
                    let decision = if number == id.number { decision } else { LEFT_OVER };
                    self.end_transaction(now, key, (id.producer.id, decision), effects);
                }
            }
        }
        Ok(Reply::Done)
    }

    fn end_transaction(
        &mut self,
        now: Timestamp,
        key: PartitionKey,
        (producer, decision): (u64, Decision),
        effects: &mut Vec<Effect>,
    ) {
        let Some(partition) = self.partitions.get_mut(&key) else { return };
        let changes = &mut Changes::new(effects, &mut self.dirty, self.settings.format);
        self.dedup_entries -= partition.dedup_entries();
        let ended = partition.end_transaction(now, (producer, decision), changes);
        self.dedup_entries += partition.dedup_entries();
        let Some(OpenTransaction { records, commits, settlements, .. }) = ended else { return };
        self.bound_dedup(effects);
        effects.push(Effect::Wake(key));
        if let Decision::Abort(reason) = decision {
            let (_, events) = self.removal_events(key, (&records, &[]), Cause::Abort(reason));
            self.add_to_history(now, key, &events, effects);
        }
        // A commit or a settlement is refused only if its group or subscription has gone or moved.
        for (group, pending) in commits.into_iter().filter(|_| decision == Decision::Commit) {
            let cursor = self.partition(key).ok().and_then(|it| it.cursor(group));
            let kafka =
                Some(KafkaCommit { epoch: cursor.map_or(0, |it| it.kafka.epoch), ..pending.kafka });
            let (next_offset, note) = (pending.next_offset, pending.note);
            let commit = PartitionCommand::Commit { group, next_offset, fence: None, note, kafka };
            let _ = self.apply_to_partition(now, key, commit, effects);
        }
        for pending in settlements {
            let key = QueueKey { source: key, subscription: pending.subscription };
            let Some(queue) = self.queues.get_mut(&key) else { continue };
            let PendingSettlement { verdict, deliveries, .. } = pending;
            queue.unlock_leases(&deliveries, decision != Decision::Commit);
            queue.mark_changes(&mut self.dirty);
            if decision == Decision::Commit {
                let _ = self.apply_to_queue(
                    now,
                    key,
                    QueueCommand::Settle { verdict, deliveries },
                    effects,
                );
            }
        }
    }
}
