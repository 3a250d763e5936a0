//! A shard's state machine: the one place where durable state changes.

mod audit;
mod history;
mod holders;
mod invariants;
mod jobs;
mod memberships;
mod queues;
mod retention;
mod rows;
mod salvage;
mod storage;
mod transactions;
mod upgrade;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    sync::Arc,
};

use serde::{Deserialize, Serialize};

pub use self::{
    holders::{Consumer, Floor, Needs},
    memberships::SavedGroup,
    retention::Retention,
    transactions::TransactionTotals,
    upgrade::Format,
};
use crate::{
    AuditEntry, AuditHead, Catalog, Command, Effect, ObjectId, Partition, PartitionCommand,
    PartitionKey, PartitionSpec, Refusal, Reply, RowKey, TenantId, Timestamp, Window,
    history::Cause,
    limits,
    partition::Changes,
    queue::{JobMarks, Queue, QueueKey},
    transaction::{CoordinatorKey, Identity, Transaction},
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShardSettings {
    dedup_limit: u64,
    /// How many dedup entries have left memory because of the limit.
    dedup_evicted: u64,
    #[serde(default)]
    format: Format,
    /// The number of the last event that went into the outbox.
    #[serde(default)]
    last_event: u64,
    #[serde(default)]
    identity: Option<Identity>,
    #[serde(default)]
    last_job_revision: u64,
}

impl Default for ShardSettings {
    fn default() -> Self {
        Self {
            dedup_limit: limits::DEFAULT_DEDUP_ENTRIES,
            dedup_evicted: 0,
            format: Format::V1,
            last_event: 0,
            identity: None,
            last_job_revision: 0,
        }
    }
}

/// Only the catalog's shard uses `catalog` and `audit`, and its only partitions are the audit logs.
#[derive(Clone, Debug, Default)]
pub struct ShardState {
    settings: ShardSettings,
    catalog: Catalog,
    audit: AuditHead,
    partitions: BTreeMap<PartitionKey, Partition>,
    queues: BTreeMap<QueueKey, Queue>,
    job_marks: BTreeMap<PartitionKey, Arc<JobMarks>>,
    garbage: BTreeSet<ObjectId>,
    /// Audit events on their way to the catalog's shard.
    outbox: BTreeMap<u64, AuditEntry>,
    transactions: BTreeMap<CoordinatorKey, Transaction>,
    transaction_totals: BTreeMap<TenantId, TransactionTotals>,
    saved_groups: BTreeMap<CoordinatorKey, SavedGroup>,
    dedup_entries: usize,
    /// In a cluster, what Raft has to save together with the rest.
    consensus: Option<bytes::Bytes>,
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

    pub fn partitions_from(&self, first: Option<PartitionKey>) -> impl Iterator<Item = &Partition> {
        self.partitions
            .range((first.map_or(Bound::Unbounded, Bound::Included), Bound::Unbounded))
            .map(|(_, partition)| partition)
    }

    /// Only the catalog's shard has one.
    pub fn identity(&self) -> Option<Identity> {
        self.settings.identity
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
        let earlier = effects.len();
        let before = cfg!(debug_assertions).then(|| self.before(&command)).flatten();
        let reply = self.dispatch(now, command, effects);
        before.into_iter().for_each(|it| self.check_invariants(it, reply.is_err()));
        self.note_garbage(&effects[earlier..]);
        reply
    }

    fn dispatch(
        &mut self,
        now: Timestamp,
        command: Command,
        effects: &mut Vec<Effect>,
    ) -> Result<Reply, Refusal> {
        match command {
            Command::Storage(key, command) => {
                return self.apply_to_storage(now, key, command, effects);
            }
            Command::ForgetObject(object) => {
                self.garbage.remove(&object);
                self.dirty.insert(RowKey::Garbage(object));
            }
            Command::Catalog(command, by) => return self.change_catalog(now, command, by, effects),
            Command::Audit(log, entries) => self.audit(now, log, &entries, effects),
            Command::Partition(key, command) => {
                return self.apply_to_partition(now, key, command, effects);
            }
            Command::Queue(key, command) => return self.apply_to_queue(now, key, command, effects),
            Command::Job(key, change) => return self.change_job(now, key, &change, effects),
            Command::PutQueue { key, config, from_end } => {
                let is_new = self.queue(key).is_err();
                self.define_queue(now, key, *config, from_end)?;
                if is_new {
                    self.bring_jobs_forward(now, key, effects);
                }
                self.update_history(key.source);
            }
            Command::DropQueue(key) => {
                self.drop_queue(key, effects);
                self.update_history(key.source);
            }
            Command::PutPartition(key, spec) => {
                let was_replica = self.partition(key).is_ok_and(|it| it.spec().is_replica);
                self.put_partition(key, *spec);
                for queue in
                    Vec::from_iter(self.queues_of(key).filter(|_| was_replica).map(Queue::key))
                {
                    self.bring_jobs_forward(now, queue, effects);
                }
                self.update_history(key);
            }
            Command::DropPartition(key) => self.drop_partition(key, effects),
            Command::Ping => {}
            Command::Upgrade => self.upgrade(),
            Command::WipeLog => effects.push(Effect::WipeLog),
            Command::Audited(command, event) => {
                return self.apply_audited(now, *command, event, effects);
            }
            Command::AuditOnce { log, writer, events } => {
                self.audit_once(now, log, writer, events, effects)
            }
            Command::ForgetEvents { through } => self.forget_events(through),
            Command::Identify(identity) => {
                self.settings.identity.get_or_insert(identity);
                self.dirty.insert(RowKey::Settings);
            }
            Command::Transaction(key, command) => return self.coordinate(now, key, command),
            Command::InTransaction(key, step) => {
                return self.step_transaction(now, key, step, effects);
            }
            Command::SaveGroup { key, replaces, group } => {
                return Ok(self.save_group(key, replaces, group));
            }
            Command::SetDedupLimit { entries } => {
                self.dirty.insert(RowKey::Settings);
                self.settings.dedup_limit = entries;
                self.bound_dedup(effects);
            }
        }
        Ok(Reply::Done)
    }

    fn put_partition(&mut self, key: PartitionKey, spec: PartitionSpec) {
        self.dirty.insert(RowKey::Partition(key));
        match self.partitions.get_mut(&key) {
            Some(partition) => partition.set_spec(spec),
            None => {
                drop(self.partitions.insert(key, Partition::new(key, spec, self.settings.format)))
            }
        }
    }

    fn drop_partition(&mut self, key: PartitionKey, effects: &mut Vec<Effect>) {
        for queue in self.queues_of(key).map(Queue::key).collect::<Vec<_>>() {
            self.drop_queue(queue, effects);
        }
        let marks = self.job_marks.remove(&key).unwrap_or_default();
        self.dirty.extend(marks.indexes().map(|it| RowKey::JobMarks(key, it)));
        for partition in [key, key.history()].map(|it| self.partitions.remove(&it)) {
            let Some(partition) = partition else { continue };
            self.dedup_entries -= partition.dedup_entries();
            partition.remove(&mut Changes::new(effects, &mut self.dirty, self.settings.format));
        }
    }

    fn apply_to_partition(
        &mut self,
        now: Timestamp,
        key: PartitionKey,
        command: PartitionCommand,
        effects: &mut Vec<Effect>,
    ) -> Result<Reply, Refusal> {
        let moved = self.before_move(key, &command);
        let held_bytes = match command.body() {
            Some(body) => self.undroppable_bytes(self.partition(key)?, body.stored_bytes()),
            None => 0,
        };
        let partition = self.partitions.get_mut(&key).ok_or(Refusal::StreamDeleted)?;
        let mut changes = Changes::new(effects, &mut self.dirty, self.settings.format);
        let (end, first_effect) = (partition.end_offset(), changes.effects.len());
        let may_have_ids = match &command {
            PartitionCommand::Append(append) => append.body.has_terms,
            other => matches!(other, PartitionCommand::Replicate(_)),
        };
        let cause = match command {
            PartitionCommand::Trim(_) => Cause::Purge,
            _ => Cause::Retention,
        };
        self.dedup_entries -= partition.dedup_entries();
        let reply = partition.apply(now, command, held_bytes, &mut changes);
        self.dedup_entries += partition.dedup_entries();
        let (removed, is_over) =
            (changes.removed, partition.end_offset() > end && partition.has_excess_segment());
        if let Some(moved) = moved.filter(|_| reply.is_ok()) {
            self.note_move(now, key, moved, effects);
        }
        if may_have_ids && self.format() >= Format::V2 {
            self.add_stubs(now, key, first_effect, effects);
        }
        self.after_removal(now, key, removed, cause, effects);
        if is_over {
            self.remove_excess(now, key, effects);
        }
        self.bound_dedup(effects);
        reply
    }

    /// Takes from the largest window, so that one busy stream can't send the quiet ones to disk.
    fn bound_dedup(&mut self, effects: &mut Vec<Effect>) {
        while self.dedup_entries as u64 > self.settings.dedup_limit {
            let windows = self.partitions.values().flat_map(|it| {
                Window::ALL
                    .map(|window| (it.dedup_windows()[window as usize].len(), it.key(), window))
            });
            let Some((entries, key, window)) = windows.max_by_key(|(entries, ..)| *entries) else {
                return;
            };
            // A share at a time, because finding the largest takes a look at every partition.
            let count = entries.div_ceil(16);
            let changes = &mut Changes::new(effects, &mut self.dirty, self.settings.format);
            self.partitions.entry(key).and_modify(|it| it.spill(window, count, changes));
            self.dedup_entries -= count;
            self.settings.dedup_evicted += count as u64;
            self.dirty.insert(RowKey::Settings);
        }
    }
}

#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod tests;
