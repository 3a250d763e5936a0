//! A shard's state machine: the one place where durable state changes.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{
    Catalog, Command, DedupChange, Effect, Partition, PartitionKey, Refusal, Reply, Row, RowChange,
    RowKey, StreamDef, Target, Timestamp, format::Malformed, limits, partition::Changes,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShardSettings {
    dedup_limit: u64,
    /// How many dedup entries were forgotten early because of the limit.
    dedup_evicted: u64,
}

impl Default for ShardSettings {
    fn default() -> Self {
        Self { dedup_limit: limits::DEFAULT_DEDUP_ENTRIES, dedup_evicted: 0 }
    }
}

/// The catalog shard uses only `catalog`, and a data shard only `partitions`.
#[derive(Clone, Debug, Default)]
pub struct ShardState {
    settings: ShardSettings,
    catalog: Catalog,
    partitions: BTreeMap<PartitionKey, Partition>,
    dedup_entries: usize,
    /// The rows that changed since the last checkpoint.
    dirty: BTreeSet<RowKey>,
}

impl ShardState {
    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    pub fn partition(&self, key: PartitionKey) -> Result<&Partition, Refusal> {
        self.partitions.get(&key).ok_or(Refusal::StreamDeleted)
    }

    pub fn partitions(&self) -> impl Iterator<Item = &Partition> {
        self.partitions.values()
    }

    pub fn dedup_entries(&self) -> usize {
        self.dedup_entries
    }

    pub fn dedup_limit(&self) -> u64 {
        self.settings.dedup_limit
    }

    pub fn dedup_evicted(&self) -> u64 {
        self.settings.dedup_evicted
    }

    /// Applies a committed command. `now` is the time that was logged with it.
    pub fn apply(
        &mut self,
        now: Timestamp,
        command: Command,
        effects: &mut Vec<Effect>,
    ) -> Result<Reply, Refusal> {
        let mut changes = Changes { effects, dirty: &mut self.dirty };
        let reply = match command {
            Command::Catalog(command) => self.catalog.apply(now, command, changes.dirty),
            Command::PutPartition(key, spec) => {
                changes.dirty.insert(RowKey::Partition(key));
                match self.partitions.get_mut(&key) {
                    Some(partition) => partition.set_spec(*spec),
                    None => drop(self.partitions.insert(key, Partition::new(key, *spec))),
                }
                Ok(Reply::Done)
            }
            Command::DropPartition(key) => {
                let partition = self.partitions.remove(&key).ok_or(Refusal::StreamDeleted)?;
                self.dedup_entries -= partition.dedup_entries();
                partition.remove(&mut changes);
                Ok(Reply::Done)
            }
            Command::Partition(key, command) => {
                let partition = self.partitions.get_mut(&key).ok_or(Refusal::StreamDeleted)?;
                self.dedup_entries -= partition.dedup_entries();
                let reply = partition.apply(now, command, &mut changes);
                self.dedup_entries += partition.dedup_entries();
                reply
            }
            Command::SetDedupLimit { entries } => {
                changes.dirty.insert(RowKey::Settings);
                self.settings.dedup_limit = entries;
                Ok(Reply::Done)
            }
        };
        self.bound_dedup();
        reply
    }

    /// Takes from the largest window, so that one busy stream can't crowd out the quiet ones.
    fn bound_dedup(&mut self) {
        while self.dedup_entries as u64 > self.settings.dedup_limit {
            let windows = self.partitions.values_mut().flat_map(Partition::dedup_windows_mut);
            let Some(largest) = windows.max_by_key(|window| window.len()) else { return };
            // A share at a time, because finding the largest takes a look at every partition.
            let count = largest.len().div_ceil(16);
            largest.forget_oldest(count);
            self.dedup_entries -= count;
            self.settings.dedup_evicted += count as u64;
            self.dirty.insert(RowKey::Settings);
        }
    }

    /// The rows that changed since the last call.
    pub fn take_row_changes(&mut self) -> Vec<RowChange> {
        std::mem::take(&mut self.dirty).into_iter().map(|key| (key, self.row(key))).collect()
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

    fn row(&self, key: RowKey) -> Option<Row> {
        match key {
            RowKey::Settings => Some(Row::Settings(self.settings.clone())),
            RowKey::CatalogCounter => self.catalog.counter_row(),
            RowKey::Stream(id) => {
                self.catalog.stream_by_id(id).map(|def| Row::Stream(StreamDef::clone(def)))
            }
            RowKey::Group(stream, group) => self.catalog.group_row(stream, group),
            RowKey::Partition(key) => self.partitions.get(&key).map(Partition::head_row),
            RowKey::Segment(key, base) => {
                let segment = self.partitions.get(&key)?.segment_for(&Target::offset(base))?;
                (segment.base_offset == base).then_some(Row::Segment(key, *segment))
            }
            RowKey::Cursor(key, group) => {
                Some(Row::Cursor(key, group, self.partitions.get(&key)?.cursor(group)?.clone()))
            }
        }
    }

    /// The whole state apart from dedup, for comparing two shards.
    pub fn rows(&self) -> impl Iterator<Item = Row> {
        let partitions = self.partitions.values().flat_map(Partition::rows);
        [Row::Settings(self.settings.clone())]
            .into_iter()
            .chain(self.catalog.rows())
            .chain(partitions)
    }

    /// Restores one row of a checkpoint. Rows must come in the order of their encoded keys.
    pub fn restore_row(&mut self, row: Row) -> Result<(), Malformed> {
        match row {
            Row::Settings(settings) => self.settings = settings,
            Row::CatalogCounter(last_id) => self.catalog.set_last_id(last_id),
            Row::Stream(def) => self.catalog.set_stream(def),
            Row::Group(stream, group) => self.catalog.set_group(stream, group),
            Row::Partition(key, head) => {
                drop(self.partitions.insert(key, Partition::from_head(key, head)))
            }
            Row::Segment(key, segment) => {
                self.partitions.get_mut(&key).ok_or(Malformed)?.push_segment(segment)
            }
            Row::Cursor(key, group, cursor) => {
                self.partitions.get_mut(&key).ok_or(Malformed)?.set_cursor(group, cursor);
            }
        }
        Ok(())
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

#[cfg(test)]
mod tests;
