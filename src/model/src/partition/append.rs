//! Appending a batch: dedup, conditions, the size limit, offsets and segments.

use std::collections::{HashMap, hash_map::Entry};

use serde::{Deserialize, Serialize};

use super::{Changes, Partition, Sequence};
use crate::{
    DedupEntry, DedupKey, Fate, KeyPlacement, Offset, Origin, Recalled, Refusal, RowKey, Timestamp,
    WhenFull, Window,
    format::{BatchBody, Placed},
    transaction::ProducerEpoch,
};

/// A tag is needed only for the moment between two commands. If one is lost, a batch is sent again.
const OPEN_TAGS: usize = 64;

/// A batch for one partition. Records are named by their index in it, in rising order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Append {
    pub body: BatchBody,
    pub message_ids: Vec<(u32, DedupKey)>,
    pub expected_offsets: Vec<(u32, Offset)>,
    pub producer: Option<DedupKey>,
    /// For copies, the plan that they are part of.
    pub origin: Option<Origin>,
    /// The records that a detour has set aside.
    pub quarantined: Vec<u32>,
    /// For a copy that takes a record out of quarantine: that record.
    pub releases: Option<Offset>,
    pub sequence: Option<Sequence>,
    #[serde(default)]
    pub recalled: Option<Box<Recalled>>,
    /// The number of partitions by which the broker chose this one, or 0 if that does not matter.
    #[serde(default)]
    pub partitions: u32,
    /// The `tag` of a batch that was proposed before it, and without which it must not be stored.
    #[serde(default)]
    pub follows: Option<u64>,
    /// A random number, if another batch follows it.
    #[serde(default)]
    pub tag: Option<u64>,
    /// Whose open transaction it is part of.
    #[serde(default)]
    pub transaction: Option<ProducerEpoch>,
    /// Who chose the partition of its keys. The catalog notes that before the batch is proposed.
    #[serde(skip)]
    pub keys: KeyPlacement,
}

/// Where the records of a batch are.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Appended {
    /// The offset of the first record that was not stored before the batch.
    base_offset: Offset,
    /// The records that were stored before the batch, by index.
    duplicates: Vec<(u32, Offset)>,
    /// Whether the whole batch had been applied before.
    is_retry: bool,
    /// When it was stored, unless it is a retry.
    #[serde(default)]
    pub time: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    pub offset: Offset,
    pub duplicate: bool,
}

impl Appended {
    pub fn placement(&self, index: u32) -> Placement {
        match self.duplicates.binary_search_by_key(&index, |duplicate| duplicate.0) {
            Ok(found) => Placement { offset: self.duplicates[found].1, duplicate: true },
            Err(duplicates_before) => Placement {
                offset: self.base_offset.plus(u64::from(index) - duplicates_before as u64),
                duplicate: self.is_retry,
            },
        }
    }
}

impl Partition {
    /// A publisher does not wait for one batch before it proposes the next, which must not overtake it.
    pub(super) fn append(
        &mut self,
        now: Timestamp,
        append: Append,
        held_bytes: u64,
        changes: &mut Changes<'_>,
    ) -> Result<Appended, Refusal> {
        let Append { follows, tag, .. } = append;
        if follows.or(tag).is_some() {
            changes.dirty.insert(RowKey::Partition(self.key));
        }
        let tags = &mut self.head.open_tags;
        if let Some(follows) = follows {
            tags.remove(
                tags.iter().position(|it| *it == follows).ok_or(Refusal::EarlierBatchFailed)?,
            );
        }
        let appended = self.append_in_turn(now, append, held_bytes, changes)?;
        let tags = &mut self.head.open_tags;
        tags.extend(tag);
        tags.drain(..tags.len().saturating_sub(OPEN_TAGS));
        Ok(appended)
    }

    fn append_in_turn(
        &mut self,
        now: Timestamp,
        append: Append,
        held_bytes: u64,
        changes: &mut Changes<'_>,
    ) -> Result<Appended, Refusal> {
        self.expire_dedup(now);
        if append.origin.is_some_and(|origin| self.fate_of(origin).is_some()) {
            return Ok(Appended { is_retry: true, ..Appended::default() });
        }
        append.transaction.map_or(Ok(()), |it| self.check_transaction(it))?;
        self.check_ids_are_decided(&append)?;
        self.check_recalled(&append)?;
        if let Some(first_try) = self.find_first_try(now, &append)? {
            return Ok(first_try);
        }
        if let Some(sequence) = append.sequence
            && let Some(base_offset) = self.check_sequence(sequence, append.body.records)?
        {
            return Ok(Appended { base_offset, is_retry: true, ..Appended::default() });
        }
        let appended = self.find_duplicates(now, &append)?;
        let Some(body) = without_duplicates(&append.body, &appended) else { return Ok(appended) };
        if (1..self.head.spec.config.partitions).contains(&append.partitions) {
            return Err(Refusal::Repartitioned);
        }
        self.check_expected_offsets(&append, &appended)?;
        self.check_room(body.stored_bytes(), held_bytes)?;
        if append.releases.is_some_and(|it| self.marks.open.contains(it)) {
            return Err(Refusal::NotQuarantined);
        }
        append.releases.map_or(Ok(()), |offset| self.end_quarantine(offset, changes))?;
        for Placement { offset, .. } in
            append.quarantined.iter().map(|it| appended.placement(*it)).filter(|it| !it.duplicate)
        {
            self.quarantine(offset, changes);
        }

        let time = now.max(self.head.last_time);
        self.remember(&append, &appended, time);
        if let Some(producer) = append.transaction {
            self.add_to_transaction((producer, time), body.records, changes);
        }
        if let Some(sequence) = append.sequence {
            self.note_sequence(now, sequence, body.records, changes);
        }
        if let Some(origin) = append.origin {
            self.end_plan(origin, Fate::Arrived, changes);
        }
        self.store(now, body, changes);
        Ok(Appended { time: Some(time), ..appended })
    }

    /// Appends without any check.
    pub(crate) fn store(&mut self, now: Timestamp, body: BatchBody, changes: &mut Changes<'_>) {
        let time = now.max(self.head.last_time);
        self.write(
            Placed { base_offset: self.head.end_offset, span: body.records, time, body },
            changes,
        );
    }

    /// The answer that this producer sequence got the first time, if it is a retry.
    fn find_first_try(&self, now: Timestamp, append: &Append) -> Result<Option<Appended>, Refusal> {
        let recall =
            |key: &DedupKey| self.recall(now, append.recalled.as_deref(), (Window::Producers, key));
        let key = self.dedup_keys(append).next().filter(|(window, _)| *window == Window::Producers);
        let Some((key, first)) = key.and_then(|(_, key)| Some((key, recall(&key)?))) else {
            return Ok(None);
        };
        if first.key.content != key.content {
            return Err(Refusal::DuplicateConflict {
                what: "this producer sequence".into(),
                offset: first.offset,
            });
        }
        let duplicates = append
            .message_ids
            .iter()
            .filter_map(|(index, _)| Some((*index, recall(&key.for_record(*index))?.offset)));
        Ok(Some(Appended {
            base_offset: first.offset,
            duplicates: duplicates.collect(),
            is_retry: true,
            time: None,
        }))
    }

    fn find_duplicates(&self, now: Timestamp, append: &Append) -> Result<Appended, Refusal> {
        let mut appended = Appended { base_offset: self.head.end_offset, ..Appended::default() };
        if self.head.spec.config.dedup_window_ms == 0 {
            return Ok(appended);
        }
        let mut in_this_batch = HashMap::new();
        for (index, key) in &append.message_ids {
            let stored = self.recall(now, append.recalled.as_deref(), (Window::MessageIds, key));
            let (content, offset) = match (stored, in_this_batch.entry(key.id())) {
                (Some(stored), _) => (stored.key.content, stored.offset),
                (None, Entry::Occupied(earlier)) => *earlier.get(),
                (None, Entry::Vacant(new)) => {
                    new.insert((key.content, appended.placement(*index).offset));
                    continue;
                }
            };
            if content != key.content {
                return Err(Refusal::DuplicateConflict { what: "this message_id".into(), offset });
            }
            appended.duplicates.push((*index, offset));
        }
        Ok(appended)
    }

    fn check_expected_offsets(&self, append: &Append, appended: &Appended) -> Result<(), Refusal> {
        // A writer can't see hidden records at the end, so it may be behind by as many.
        let unseen = self.head.end_offset.since(self.head.visible_end);
        for (index, expected) in append.expected_offsets.iter().copied() {
            let Placement { offset: actual, duplicate } = appended.placement(index);
            if !duplicate && (expected > actual || actual.since(expected) > unseen) {
                return Err(Refusal::OffsetConflict { expected, actual });
            }
        }
        Ok(())
    }

    pub(crate) fn check_room(&self, batch_bytes: u64, held_bytes: u64) -> Result<(), Refusal> {
        if self.head.spec.is_replica {
            return Err(Refusal::Replica(self.head.spec.stream.name.clone()));
        }
        self.check_space(batch_bytes, held_bytes)
    }

    pub(super) fn check_space(&self, batch_bytes: u64, held_bytes: u64) -> Result<(), Refusal> {
        if self.head.spec.is_paused {
            return Err(Refusal::Paused(self.head.spec.stream.name.clone()));
        }
        let config = &self.head.spec.config;
        let (bytes, max_bytes) = (self.bytes(), config.max_bytes);
        match config.when_full {
            WhenFull::Reject if batch_bytes > max_bytes => Err(Refusal::TooLarge(format!(
                "this takes {batch_bytes} bytes and the stream's retention.max_bytes is {max_bytes}, \
                 so it would never fit; send less at a time, or raise that"
            ))),
            WhenFull::Reject if bytes + batch_bytes > max_bytes => {
                Err(Refusal::StreamFull { bytes, max_bytes, holders: Vec::new() })
            }
            WhenFull::DropOldest if held_bytes > 0 && held_bytes + batch_bytes > max_bytes => {
                Err(Refusal::StreamFull { bytes, max_bytes, holders: Vec::new() })
            }
            _ => Ok(()),
        }
    }

    fn remember(&mut self, append: &Append, appended: &Appended, time: Timestamp) {
        if self.head.spec.config.dedup_window_ms > 0 {
            for (index, key) in append.message_ids.iter().copied() {
                if let Placement { offset, duplicate: false } = appended.placement(index) {
                    let entry = DedupEntry { key, offset, time };
                    match append.transaction.and_then(|it| self.transactions.get_mut(&it.id)) {
                        Some(transaction) => drop(transaction.message_ids.insert(key.id(), entry)),
                        None => self.message_ids.insert(entry),
                    }
                }
            }
        }
        if let Some(key) = append.producer {
            self.producer_batches.insert(DedupEntry { key, offset: appended.base_offset, time });
            // A retry must get the same offsets even after the message ids are forgotten.
            for (index, offset) in appended.duplicates.iter().copied() {
                self.producer_batches.insert(DedupEntry {
                    key: key.for_record(index),
                    offset,
                    time,
                });
            }
        }
    }
}

/// The body to store, or `None` if every record is a duplicate.
fn without_duplicates(body: &BatchBody, appended: &Appended) -> Option<BatchBody> {
    let records = body.records.saturating_sub(appended.duplicates.len() as u32);
    if records == 0 {
        return None;
    }
    if appended.duplicates.is_empty() {
        return Some(body.clone());
    }
    let kept = body.retain(|index| !appended.placement(index as u32).duplicate);
    // A body that was damaged in the log still takes its offsets, so that later ones don't move.
    Some(kept.unwrap_or_else(|_| BatchBody {
        records,
        hidden: 0,
        visible_span: records,
        ..body.clone()
    }))
}
