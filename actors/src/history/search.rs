//! Finds records across streams, and puts them in the order in which they were stored.

use std::{ops::ControlFlow, sync::Arc};

use mq_model::{
    Offset, PartitionKey, Pattern, ShardId, StreamDef, Target, Term, Timestamp, Visibility,
};
use mq_store::{Seen, StoreError, StoredRecord};

use super::copy::unless_deleted;
use crate::core::Core;

/// A place in the results: a time, and how many results of that time come before.
pub type Position = (Timestamp, usize);

#[derive(Clone, Debug, Default)]
pub struct Search {
    pub message_id: Option<String>,
    pub correlation_id: Option<String>,
    pub key: Option<String>,
    pub record_type: Option<Pattern>,
    pub partition: Option<u32>,
    /// The first offset that is left out.
    pub before_offset: Option<Offset>,
    pub from: Option<Timestamp>,
    /// The first time that is left out.
    pub to: Option<Timestamp>,
    pub is_newest_first: bool,
    /// How many of the first results to leave out.
    pub skipped: usize,
    pub include_test: bool,
    pub max_records: usize,
    pub max_bytes: u64,
}

#[derive(Clone, Debug)]
pub struct Hit {
    pub stream: Arc<StreamDef>,
    pub partition: u32,
    pub record: StoredRecord,
    /// An operator has it in quarantine.
    pub is_held: bool,
}

/// The sort key of a result: time, arrival in microseconds, the stream's index, partition, offset.
pub(super) type Match = (Timestamp, u64, usize, u32, Offset);

impl Search {
    /// Goes on from where a page ended.
    pub fn resume(&mut self, (time, skipped): Position) {
        self.skipped = skipped;
        match self.is_newest_first {
            true => self.to = Some(time.plus_ms(1)),
            false => self.from = Some(time),
        }
    }

    fn partitions(&self, stream: &StreamDef) -> impl Iterator<Item = (ShardId, PartitionKey)> {
        stream.partitions().filter(|(_, key)| self.partition.is_none_or(|it| it == key.partition))
    }

    fn end_offset(&self) -> Offset {
        self.before_offset.unwrap_or(Offset(u64::MAX))
    }

    /// The index term of the query that is likely to match the fewest records.
    fn term(&self) -> Option<Term> {
        let exact_type = self
            .record_type
            .as_ref()
            .filter(|it| !it.has_wildcard())
            .map(|it| Term::record_type(it.as_str()));
        let ids = self
            .message_id
            .as_deref()
            .map(Term::message_id)
            .or(self.correlation_id.as_deref().map(Term::correlation_id));
        ids.or(self.key.as_deref().map(str::as_bytes).map(Term::key)).or(exact_type)
    }

    fn matches(&self, seen: &Seen<'_>, is_named_by_place: bool) -> bool {
        let record = &seen.record;
        (self.include_test || !record.hidden)
            && seen.visibility != Visibility::Redelivery
            && self
                .message_id
                .as_deref()
                .is_none_or(|id| record.message_id.map_or(is_named_by_place, |it| it == id))
            && self.correlation_id.as_deref().is_none_or(|id| record.correlation_id == Some(id))
            && self.key.as_deref().is_none_or(|key| record.key == Some(key.as_bytes()))
            && self
                .record_type
                .as_ref()
                .is_none_or(|pattern| record.record_type.is_some_and(|it| pattern.matches(it)))
    }

    /// Returns at least the first `wanted` matches, sorted, with every match that has the same time
    /// as the last.
    pub(super) fn find(
        &self,
        core: &Core,
        streams: &[Arc<StreamDef>],
        wanted: usize,
    ) -> Result<Vec<Match>, StoreError> {
        let (mut found, mut end) = (Vec::new(), self.to.unwrap_or(Timestamp(i64::MAX)));
        let as_uuid = self.message_id.as_deref().and_then(|id| id.parse().ok());
        for (index, stream) in streams.iter().enumerate() {
            let place = as_uuid.and_then(|id| stream.id_seed.place_of(id));
            for (shard, key) in self.partitions(stream) {
                let (shard, mut count, mut last) =
                    (core.store.shard(shard)?, 0, (Timestamp(i64::MIN), 0));
                let by_place = place
                    .filter(|(partition, _)| *partition == key.partition)
                    .map(|(_, offset)| offset);
                let mut visit = |seen: &Seen<'_>, is_named_by_place| {
                    if seen.time >= end || count >= wanted && seen.time > last.0 {
                        return ControlFlow::Break(());
                    }
                    if self.matches(seen, is_named_by_place)
                        && is_named_by_place
                            == (seen.record.message_id.is_none() && by_place == Some(seen.offset))
                    {
                        // Results of one partition must stay in offset order, so their arrival time
                        // is never allowed to fall.
                        last = (
                            seen.time,
                            seen.sender().received_us.max(if seen.time == last.0 {
                                last.1
                            } else {
                                0
                            }),
                        );
                        found.push((last.0, last.1, index, key.partition, seen.offset));
                        count += 1;
                    }
                    ControlFlow::Continue(())
                };
                let mut look = || {
                    let start = self.from.map_or(Ok(Offset(0)), |time| {
                        shard.locate(key, Target::time(time)).map(|it| it.first_offset)
                    })?;
                    let range = start..self.end_offset();
                    if let Some(offset) = by_place.filter(|offset| range.contains(offset)) {
                        shard.visit(key, offset..offset.plus(1), |seen| visit(seen, true))?;
                    }
                    shard.find(key, self.term(), range, |seen| visit(seen, false))
                };
                unless_deleted(look())?;
                if count > 0 && found.len() >= wanted {
                    found.sort_unstable();
                    end = found[wanted - 1].0.plus_ms(1);
                    found.retain(|(time, ..)| *time < end);
                }
            }
        }
        found.sort_unstable();
        Ok(found)
    }

    /// The last `wanted` matches, newest first.
    fn find_newest(
        &self,
        core: &Core,
        streams: &[Arc<StreamDef>],
        wanted: usize,
    ) -> Result<Vec<Match>, StoreError> {
        if self.message_id.is_some() {
            return Ok(self.find(core, streams, usize::MAX)?.into_iter().rev().collect());
        }
        let (mut found, mut from) = (Vec::new(), self.from);
        for (index, stream) in streams.iter().enumerate() {
            for (shard, key) in self.partitions(stream) {
                let shard = core.store.shard(shard)?;
                let locate = |time| shard.locate(key, Target::time(time)).map(|it| it.first_offset);
                let mut look = || {
                    let start = from.map_or(Ok(Offset(0)), locate)?;
                    let end = self.to.map_or(Ok(Offset(u64::MAX)), locate)?.min(self.end_offset());
                    let (last, _) = shard.find_last(
                        (key, self.term()),
                        start..end,
                        (wanted, usize::MAX),
                        |seen| {
                            let place = (seen.time, 0, index, key.partition, seen.offset);
                            self.matches(seen, false).then_some(place)
                        },
                    )?;
                    found.extend(last);
                    Ok(())
                };
                unless_deleted(look())?;
                found.sort_by(|first: &Match, second| second.cmp(first));
                found.truncate(wanted);
                from = from.max(found.get(wanted - 1).map(|it| it.0));
            }
        }
        Ok(found)
    }

    pub(super) fn run(
        &self,
        core: &Core,
        streams: &[Arc<StreamDef>],
    ) -> Result<(Vec<Hit>, Option<Position>), StoreError> {
        let (skipped, wanted) = (self.skipped, self.skipped.saturating_add(self.max_records + 1));
        let found = match self.is_newest_first {
            true => self.find_newest(core, streams, wanted)?,
            false => self.find(core, streams, wanted)?,
        };
        let (mut hits, mut bytes, mut next) = (Vec::new(), 0, skipped.min(found.len()));
        let last = found.len().min(next + self.max_records);
        while next < last && bytes < self.max_bytes {
            let (_, _, index, partition, _) = found[next];
            let run = found[next..last].iter().take_while(|it| (it.2, it.3) == (index, partition));
            let (offsets, (shard, key)): (Vec<_>, _) =
                (run.map(|it| it.4).collect(), streams[index].locate(partition)?);
            let shard = core.store.shard(shard)?;
            let holds = shard.applied().state.partition(key).map(|it| it.holds().clone())?;
            for record in shard.fetch(key, &offsets, self.max_bytes - bytes)? {
                next += 1;
                bytes += record.as_ref().map_or(0, StoredRecord::stored_bytes);
                hits.extend(record.map(|record| Hit {
                    stream: Arc::clone(&streams[index]),
                    partition,
                    is_held: holds.has(record.offset),
                    record,
                }));
            }
        }
        let alike = |time| found[..next].iter().rev().take_while(|it| it.0 == time).count();
        Ok((hits, found.get(next).map(|(time, ..)| (*time, alike(*time)))))
    }
}
