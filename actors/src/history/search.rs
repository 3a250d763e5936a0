//! Finds records across streams, and puts them in the order in which they were stored.

use std::{ops::ControlFlow, sync::Arc};

use mq_model::{Offset, Pattern, Refusal, StreamDef, Target, Term, Timestamp, Visibility};
use mq_store::{Seen, StoreError, StoredRecord};

use crate::core::Core;

/// A place in the results: a time, and how many results of that time come before.
pub type Position = (Timestamp, usize);

#[derive(Clone, Debug, Default)]
pub struct Search {
    pub message_id: Option<String>,
    pub correlation_id: Option<String>,
    pub key: Option<String>,
    pub record_type: Option<Pattern>,
    pub from: Option<Position>,
    /// The first time that is left out.
    pub to: Option<Timestamp>,
    pub include_test: bool,
    pub max_records: usize,
    pub max_bytes: u64,
}

#[derive(Clone, Debug)]
pub struct Hit {
    pub stream: Arc<StreamDef>,
    pub partition: u32,
    pub record: StoredRecord,
}

/// The sort key of a result: time, arrival in microseconds, the stream's index, partition, offset.
pub(super) type Match = (Timestamp, u64, usize, u32, Offset);

impl Search {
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
            for (shard, key) in stream.partitions() {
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
                    let start = self.from.map_or(Ok(Offset(0)), |(time, _)| {
                        shard.locate(key, Target::time(time)).map(|it| it.first_offset)
                    })?;
                    if let Some(offset) = by_place.filter(|offset| *offset >= start) {
                        shard.visit(key, offset..offset.plus(1), |seen| visit(seen, true))?;
                    }
                    shard.find(key, self.term(), start..Offset(u64::MAX), |seen| visit(seen, false))
                };
                match look() {
                    Ok(()) | Err(StoreError::Refused(Refusal::StreamDeleted)) => {}
                    Err(error) => return Err(error),
                }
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

    pub(super) fn run(
        &self,
        core: &Core,
        streams: &[Arc<StreamDef>],
    ) -> Result<(Vec<Hit>, Option<Position>), StoreError> {
        let skipped = self.from.map_or(0, |(_, skipped)| skipped);
        let found = self.find(core, streams, skipped.saturating_add(self.max_records + 1))?;
        let (mut hits, mut bytes, mut next) = (Vec::new(), 0, skipped.min(found.len()));
        let last = found.len().min(next + self.max_records);
        while next < last && bytes < self.max_bytes {
            let (_, _, index, partition, _) = found[next];
            let run = found[next..last].iter().take_while(|it| (it.2, it.3) == (index, partition));
            let (offsets, (shard, key)): (Vec<_>, _) =
                (run.map(|it| it.4).collect(), streams[index].locate(partition)?);
            for record in core.store.shard(shard)?.fetch(key, &offsets, self.max_bytes - bytes)? {
                next += 1;
                bytes += record.as_ref().map_or(0, StoredRecord::stored_bytes);
                hits.extend(record.map(|record| Hit {
                    stream: Arc::clone(&streams[index]),
                    partition,
                    record,
                }));
            }
        }
        let position = found
            .get(next)
            .map(|(time, ..)| (*time, next - found.partition_point(|it| it.0 < *time)));
        Ok((hits, position))
    }
}
