//! Saving a shard's state as rows, and restoring it from them.

use super::ShardState;
use crate::{
    DedupChange, Fate, Partition, PartitionKey, Row, RowChange, RowKey,
    format::Malformed,
    queue::{Queue, QueueKey},
};

impl ShardState {
    pub fn consensus(&self) -> Option<&bytes::Bytes> {
        self.consensus.as_ref()
    }

    pub fn set_consensus(&mut self, bytes: bytes::Bytes) {
        self.consensus = Some(bytes);
        self.dirty.insert(RowKey::Consensus);
    }

    /// Becomes a snapshot. The rows of both count as changed.
    pub fn replace_with(&mut self, snapshot: Self) {
        let old = std::mem::replace(self, snapshot);
        self.dirty = old
            .rows()
            .chain(self.rows())
            .map(|(key, _)| key)
            .chain(old.dirty.iter().copied())
            .collect();
    }

    /// The rows that changed since the last call.
    pub fn take_row_changes(&mut self) -> Vec<RowChange> {
        std::mem::take(&mut self.dirty)
            .into_iter()
            .map(|key| (key, self.row(key).map(Box::new)))
            .collect()
    }

    /// What the dedup windows gained and lost since the last call, or with `whole` all of them.
    pub fn take_dedup_changes(&mut self, whole: bool) -> Vec<DedupChange> {
        let mut changes = Vec::new();
        for (key, partition) in &mut self.partitions {
            for (number, window) in (0..).zip(partition.dedup_windows_mut()) {
                window.describe(*key, number, whole, &mut changes);
                window.mark_saved();
            }
        }
        changes
    }

    /// All that the dedup windows hold, for a backup.
    pub fn dedup(&self) -> Vec<DedupChange> {
        let mut changes = Vec::new();
        for (key, partition) in &self.partitions {
            (0..)
                .zip(partition.dedup_windows())
                .for_each(|(number, window)| window.describe(*key, number, true, &mut changes));
        }
        changes
    }

    fn row(&self, key: RowKey) -> Option<Row> {
        match key {
            RowKey::Settings => Some(Row::Settings(self.settings.clone())),
            RowKey::Garbage(object) => {
                self.garbage.contains(&object).then_some(Row::Garbage(object))
            }
            RowKey::Outbox(number) => Some(Row::Outbox(number, self.outbox.get(&number)?.clone())),
            RowKey::Transaction(key) => {
                Some(Row::Transaction(self.transaction(key)?.clone().into()))
            }
            RowKey::TransactionTotals(tenant) => {
                Some(Row::TransactionTotals(tenant, *self.transaction_totals.get(&tenant)?))
            }
            RowKey::SavedGroup(key) => Some(Row::SavedGroup(key, self.saved_group(key)?.clone())),
            RowKey::Audit => Some(Row::Audit(self.audit.clone())),
            RowKey::Consensus => self.consensus.clone().map(Row::Consensus),
            RowKey::CatalogCounter
            | RowKey::Amqp(_)
            | RowKey::Cluster
            | RowKey::Erasure(..)
            | RowKey::Tenant(_)
            | RowKey::Principal(_)
            | RowKey::Stream(_)
            | RowKey::Group(..)
            | RowKey::Subscription(..)
            | RowKey::FlowDef(_) => self.catalog.row(key),
            RowKey::Partition(of)
            | RowKey::Segment(of, _)
            | RowKey::Cursor(of, _)
            | RowKey::Flow(of, _)
            | RowKey::Producer(of, _)
            | RowKey::Hold(of, _)
            | RowKey::Erased(of)
            | RowKey::Aborted(of)
            | RowKey::OpenTransaction(of, _)
            | RowKey::Redeliveries(of)
            | RowKey::Damage(of, _)
            | RowKey::Quarantine(of, _)
            | RowKey::Conversation(of, _)
            | RowKey::Origin(of, ..) => self.partitions.get(&of)?.row(key),
            RowKey::JobMarks(of, index) => {
                Some(Row::JobMarks(of, self.job_marks.get(&of)?.block(index)?.clone()))
            }
            RowKey::Queue(of)
            | RowKey::Entries(of, _)
            | RowKey::Cleared(of, _)
            | RowKey::TakenEarly(of, _) => self.queues.get(&of)?.row(key),
        }
    }

    /// The whole state apart from dedup, for a backup or for comparing two shards.
    pub fn rows(&self) -> impl Iterator<Item = (RowKey, Row)> {
        [RowKey::Settings, RowKey::Audit, RowKey::Consensus]
            .into_iter()
            .chain(self.catalog.row_keys())
            .chain(self.partitions.values().flat_map(Partition::row_keys))
            .chain(self.queues.values().flat_map(Queue::row_keys))
            .chain(
                self.job_marks
                    .iter()
                    .flat_map(|(key, all)| all.indexes().map(|it| RowKey::JobMarks(*key, it))),
            )
            .chain(self.garbage().map(RowKey::Garbage))
            .chain(self.outbox.keys().copied().map(RowKey::Outbox))
            .chain(self.transactions.keys().copied().map(RowKey::Transaction))
            .chain(self.transaction_totals.keys().copied().map(RowKey::TransactionTotals))
            .chain(self.saved_groups.keys().copied().map(RowKey::SavedGroup))
            .filter_map(|key| Some((key, self.row(key)?)))
    }

    /// Restores one row of a checkpoint. Rows must come in the order of their encoded keys.
    pub fn restore_row(&mut self, row: Row) -> Result<(), Malformed> {
        match row {
            Row::Settings(settings) => {
                self.catalog.set_format(settings.format);
                self.settings = settings;
            }
            Row::Outbox(number, event) => drop(self.outbox.insert(number, event)),
            Row::Transaction(it) => drop(self.transactions.insert(it.id.key, *it)),
            Row::TransactionTotals(tenant, it) => drop(self.transaction_totals.insert(tenant, it)),
            Row::SavedGroup(key, group) => drop(self.saved_groups.insert(key, group)),
            Row::OpenTransaction(key, it) => self.restored(key)?.set_transaction(*it),
            Row::Aborted(key, offsets) => self.restored(key)?.restore_aborted(offsets),
            Row::Erasure(erasure) => self.catalog.set_erasure(*erasure),
            Row::Erased(key, offsets) => self.restored(key)?.restore_erased(offsets),
            Row::Redeliveries(key, copies) => self.restored(key)?.restore_redeliveries(copies),
            Row::CatalogCounter(last_id) => self.catalog.set_last_id(last_id),
            Row::Stream(def) => self.catalog.set_stream(def),
            Row::Group(stream, group) => self.catalog.set_group(stream, group),
            Row::Subscription(stream, def) => self.catalog.set_subscription(stream, def),
            Row::Tenant(def) => self.catalog.set_tenant(def),
            Row::Principal(def) => self.catalog.set_principal(def),
            Row::Amqp(row) => self.catalog.restore_amqp(row),
            Row::Cluster(map) => self.catalog.set_cluster(map),
            Row::Consensus(bytes) => self.consensus = Some(bytes),
            Row::Producer(key, id, state) => self.restored(key)?.set_producer(id, state),
            Row::Audit(head) => self.audit = head,
            Row::Garbage(object) => drop(self.garbage.insert(object)),
            Row::Hold(key, start, hold) => self.restored(key)?.set_hold(start, hold),
            Row::Damage(key, start, damage) => self.restored(key)?.set_damage(start, damage),
            Row::FlowDef(def) => self.catalog.set_flow(*def),
            Row::Quarantine(key, word, bits) => self.restored(key)?.restore_quarantine(word, bits),
            Row::Conversation(key, request, it) => {
                self.restored(key)?.restore_conversation(request, it)
            }
            Row::Partition(key, head) => {
                drop(self.partitions.insert(key, Partition::from_head(key, head)))
            }
            Row::Segment(key, segment, lanes) => self.restored(key)?.push_segment(segment, lanes),
            Row::Cursor(key, group, cursor) => self.restored(key)?.set_cursor(group, cursor),
            Row::Flow(key, flow, cursor) => self.restored(key)?.set_flow(flow, cursor),
            Row::Origin(key, origin) => self.restored(key)?.set_origin(origin, Fate::Arrived),
            Row::Withdrawal(key, origin) => self.restored(key)?.set_origin(origin, Fate::Withdrawn),
            Row::Queue(key, head) => drop(self.queues.insert(key, Queue::from_head(key, *head))),
            Row::Entries(key, entries) => self.restored_queue(key)?.restore_entries(entries),
            Row::TakenEarly(key, all) => self.restored_queue(key)?.restore_taken_early(all),
            Row::JobMarks(key, block) => self.restore_job_blocks(key, vec![block]),
            Row::Cleared(key, word, bits) => self.restored_queue(key)?.restore_cleared(word, bits),
        }
        Ok(())
    }

    fn restored(&mut self, key: PartitionKey) -> Result<&mut Partition, Malformed> {
        self.partitions.get_mut(&key).ok_or(Malformed)
    }

    fn restored_queue(&mut self, key: QueueKey) -> Result<&mut Queue, Malformed> {
        self.queues.get_mut(&key).ok_or(Malformed)
    }

    /// Restores saved dedup changes, oldest first and after all rows.
    pub fn restore_dedup(&mut self, change: DedupChange) {
        let Some(partition) = self.partitions.get_mut(&change.key) else { return };
        self.dedup_entries -= partition.dedup_entries();
        if let Some(window) = partition.dedup_windows_mut().into_iter().nth(change.window.into()) {
            window.restore(change);
        }
        self.dedup_entries += partition.dedup_entries();
    }
}
