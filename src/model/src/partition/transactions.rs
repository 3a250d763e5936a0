//! A partition's part of the transactions that are open.
//!
//! Their records are stored like any others, and get their offsets at once. Consumers read only up to
//! the first that is undecided, and skip those that were aborted. An end takes no offset.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{Append, Changes, KafkaCommit, Partition};
use crate::{
    DedupEntry, GroupId, Offset, OffsetSet, Refusal, RowKey, SubscriptionId, Timestamp, limits,
    queue::{Slot, Verdict},
    transaction::{Decision, ProducerEpoch, TransactionRef},
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TransactionStep {
    Begin {
        id: TransactionRef,
        name: Arc<str>,
        deadline: Timestamp,
    },
    /// With the transaction's number.
    Commit((ProducerEpoch, u64), GroupId, PendingCommit),
    Settle(ProducerEpoch, PendingSettlement),
    End(TransactionRef, Decision),
}

/// Where a group's cursor goes if the transaction commits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PendingCommit {
    pub next_offset: Offset,
    pub note: String,
    pub kafka: KafkaCommit,
}

/// Deliveries that are settled if the transaction commits. Until then their leases can't end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PendingSettlement {
    pub subscription: SubscriptionId,
    pub verdict: Verdict,
    pub deliveries: Vec<(Slot, u64)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpenTransaction {
    pub id: TransactionRef,
    pub name: Arc<str>,
    pub deadline: Timestamp,
    pub records: OffsetSet,
    first_time: Option<Timestamp>,
    /// They enter the dedup window only with the commit, or an aborted record would stand for its retry.
    pub(super) message_ids: BTreeMap<[u64; 2], DedupEntry>,
    pub(crate) commits: BTreeMap<GroupId, PendingCommit>,
    pub(crate) settlements: Vec<PendingSettlement>,
}

impl OpenTransaction {
    pub(crate) fn new(id: TransactionRef, name: Arc<str>, deadline: Timestamp) -> Self {
        let (records, first_time, message_ids, commits, settlements) = Default::default();
        Self { id, name, deadline, records, first_time, message_ids, commits, settlements }
    }
}

impl Partition {
    /// No record before this is in an open transaction. Consumers read no further.
    pub fn stable_end(&self) -> Offset {
        let first_open = self.marks.open.first();
        first_open.map_or(self.head.end_offset, |it| it.max(self.head.first_offset))
    }

    /// As [`Self::last_time`], for the records from [`Self::stable_end`] on.
    pub fn stable_time(&self) -> Timestamp {
        self.transactions().filter_map(|it| it.first_time).fold(self.head.last_time, Ord::min)
    }

    pub fn transactions(&self) -> impl Iterator<Item = &OpenTransaction> {
        self.transactions.values()
    }

    /// The one that has the record, or else the first that holds it up.
    pub fn transaction_before(&self, offset: Offset) -> Option<&OpenTransaction> {
        let earlier =
            self.transactions().filter(|it| it.records.first().is_some_and(|it| it <= offset));
        earlier.min_by_key(|it| (!it.records.contains(offset), it.records.first()))
    }

    pub fn has_aborted(&self) -> bool {
        !self.marks.aborted.is_empty()
    }

    pub fn has_pending_commit(&self, group: GroupId) -> bool {
        self.transactions().any(|it| it.commits.contains_key(&group))
    }

    pub fn transaction_of(&self, producer: u64) -> Option<&OpenTransaction> {
        self.transactions.get(&producer)
    }

    pub(crate) fn check_transaction(&self, producer: ProducerEpoch) -> Result<(), Refusal> {
        match self.transaction_of(producer.id).map(|it| it.id.producer.epoch) {
            Some(epoch) if epoch == producer.epoch => Ok(()),
            Some(epoch) if epoch > producer.epoch => Err(Refusal::StaleEpoch),
            _ => Err(Refusal::NoTransaction),
        }
    }

    pub(crate) fn transaction_mut(
        &mut self,
        producer: ProducerEpoch,
        changes: &mut Changes<'_>,
    ) -> Result<&mut OpenTransaction, Refusal> {
        self.check_transaction(producer)?;
        changes.dirty.insert(RowKey::OpenTransaction(self.key, producer.id));
        self.transactions.get_mut(&producer.id).ok_or(Refusal::NoTransaction)
    }

    pub(crate) fn set_transaction(&mut self, transaction: OpenTransaction) {
        if !transaction.records.is_empty() {
            Arc::make_mut(&mut self.marks.open).extend(transaction.records.ranges());
        }
        self.transactions.insert(transaction.id.producer.id, transaction);
    }

    /// Whether a message id is a repeat depends on how its first use ends.
    pub(super) fn check_ids_are_decided(&self, append: &Append) -> Result<(), Refusal> {
        let is_pending = |it: &OpenTransaction| {
            !it.message_ids.is_empty()
                && append.message_ids.iter().any(|(_, key)| it.message_ids.contains_key(&key.id()))
        };
        match !append.message_ids.is_empty() && self.transactions().any(is_pending) {
            true => Err(Refusal::IdInTransaction),
            false => Ok(()),
        }
    }

    /// To be called just before so many records are stored.
    pub(super) fn add_to_transaction(
        &mut self,
        (producer, time): (ProducerEpoch, Timestamp),
        records: u32,
        changes: &mut Changes<'_>,
    ) {
        let offsets = self.head.end_offset..self.head.end_offset.plus(records.into());
        let Ok(transaction) = self.transaction_mut(producer, changes) else { return };
        transaction.records.insert(offsets.clone());
        transaction.first_time.get_or_insert(time);
        Arc::make_mut(&mut self.marks.open).insert(offsets);
    }

    /// A seek, or the end of a group's cursor, is not undone by a commit that was sent before it.
    pub(super) fn drop_pending_commits(&mut self, group: GroupId, changes: &mut Changes<'_>) {
        for (producer, transaction) in &mut self.transactions {
            if transaction.commits.remove(&group).is_some() {
                changes.dirty.insert(RowKey::OpenTransaction(self.key, *producer));
            }
        }
    }

    /// Decides its records, and gives it for the rest to be carried out.
    pub(crate) fn end_transaction(
        &mut self,
        now: Timestamp,
        (producer, decision): (u64, Decision),
        changes: &mut Changes<'_>,
    ) -> Option<OpenTransaction> {
        let mut transaction = self.transactions.remove(&producer)?;
        changes.dirty.insert(RowKey::OpenTransaction(self.key, producer));
        for range in transaction.records.ranges() {
            Arc::make_mut(&mut self.marks.open).remove(range);
        }
        match decision {
            Decision::Commit => {
                let time = now.max(self.head.last_time);
                for entry in std::mem::take(&mut transaction.message_ids).into_values() {
                    self.message_ids.insert(DedupEntry { time, ..entry });
                }
            }
            Decision::Abort(_) => self.abort(&transaction.records, changes),
        }
        Some(transaction)
    }

    fn abort(&mut self, records: &OffsetSet, changes: &mut Changes<'_>) {
        let stored = self.segments.front().map(|it| it.base_offset..self.head.end_offset);
        for range in records.within(stored.unwrap_or_default()) {
            Arc::make_mut(&mut self.marks.aborted).insert(range.clone());
            changes.dirty.insert(RowKey::Aborted(self.key));
            self.forget_skips(range.clone(), changes);
            self.end_quarantines(range, changes);
        }
        // A delayed lane's cursor passes only records that are taken, so these would hold it for good.
        let delayed = self.lanes().flat_map(|(_, spans)| spans).filter(|it| it.lane.is_delayed);
        let among_delayed = OffsetSet::from_iter(
            delayed.flat_map(|it| records.within(it.first_offset..it.end_offset)),
        );
        if !among_delayed.is_empty() {
            self.erase(&among_delayed, changes);
        }
        // Rewriting their segments is what lets the partition forget them.
        if self.marks.aborted.range_count() > limits::MARKS {
            let all = std::mem::take(&mut self.marks.aborted);
            self.erase(&all, changes);
        }
    }

    pub(crate) fn restore_aborted(&mut self, aborted: OffsetSet) {
        self.marks.aborted = aborted.into();
    }
}
