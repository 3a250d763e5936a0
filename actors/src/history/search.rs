//! Finds records across streams, and puts them in the order in which they were stored.

use std::{ops::ControlFlow, sync::Arc};

use mq_model::{Offset, PartitionKey, Pattern, StreamDef, Target, Term, Timestamp, Visibility};
use mq_store::{Seen, Shard, StoreError, StoredRecord};
use serde::{Deserialize, Serialize};

use super::{Places, by_shard, copy::unless_deleted};
use crate::{BrokerError, core::Core, query::Query};

/// A place in the results: a time, and how many results of that time come before.
pub type Position = (Timestamp, usize);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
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
    /// Those of open transactions too. It is for a trace, which shows no content.
    pub include_open: bool,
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
            && (self.include_open || seen.visibility != Visibility::Open)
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
        shard: &Shard,
        places: &Places,
        wanted: usize,
    ) -> Result<Vec<Match>, StoreError> {
        let (mut found, mut end) = (Vec::new(), self.to.unwrap_or(Timestamp(i64::MAX)));
        let as_uuid = self.message_id.as_deref().and_then(|id| id.parse().ok());
        for &(index, key) in places {
            let Ok(seed) = shard.applied().state.partition(key).map(|it| it.spec().id_seed) else {
                continue;
            };
            let place = as_uuid.and_then(|id| seed.place_of(id));
            let (mut count, mut last) = (0, (Timestamp(i64::MIN), 0));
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
                        seen.sender().received_us.max(if seen.time == last.0 { last.1 } else { 0 }),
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
        found.sort_unstable();
        Ok(found)
    }

    /// The last `wanted` matches, newest first.
    fn find_newest(
        &self,
        shard: &Shard,
        places: &Places,
        wanted: usize,
    ) -> Result<Vec<Match>, StoreError> {
        if self.message_id.is_some() {
            return Ok(self
                .find(shard, places, usize::MAX)?
                .into_iter()
                .rev()
                .take(wanted)
                .collect());
        }
        let (mut found, mut from) = (Vec::new(), self.from);
        for &(index, key) in places {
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
        Ok(found)
    }

    pub(super) async fn run(
        self,
        core: &Arc<Core>,
        streams: &[Arc<StreamDef>],
    ) -> Result<(Vec<Hit>, Option<Position>), BrokerError> {
        let (skipped, wanted) = (self.skipped, self.skipped.saturating_add(self.max_records + 1));
        let find = FindMatches { search: self.clone(), wanted };
        let mut found = core.ask_all(by_shard(streams, self.partition), find).await?.concat();
        found.sort_unstable();
        if self.is_newest_first {
            found.reverse();
        }

        let (mut hits, mut bytes, mut next) = (Vec::new(), 0, skipped.min(found.len()));
        let last = found.len().min(next + self.max_records);
        while next < last && bytes < self.max_bytes {
            let (_, _, index, partition, _) = found[next];
            let run = found[next..last].iter().take_while(|it| (it.2, it.3) == (index, partition));
            let fetch = FetchHits {
                offsets: run.map(|it| it.4).collect(),
                max_bytes: self.max_bytes - bytes,
            };
            for hit in core.ask(streams[index].locate(partition)?, fetch).await? {
                next += 1;
                bytes += hit.as_ref().map_or(0, |(record, _)| record.stored_bytes());
                let stream = Arc::clone(&streams[index]);
                hits.extend(hit.map(|(record, is_held)| Hit {
                    stream,
                    partition,
                    record,
                    is_held,
                }));
            }
        }
        let alike = |time| found[..next].iter().rev().take_while(|it| it.0 == time).count();
        Ok((hits, found.get(next).map(|(time, ..)| (*time, alike(*time)))))
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FindMatches {
    search: Search,
    wanted: usize,
}

impl Query for FindMatches {
    type Key = Places;
    type Answer = Vec<Match>;
    const BLOCKS: bool = true;

    fn run(&self, _: &Core, shard: &Shard, places: Self::Key) -> Result<Self::Answer, StoreError> {
        match self.search.is_newest_first {
            true => self.search.find_newest(shard, &places, self.wanted),
            false => self.search.find(shard, &places, self.wanted),
        }
    }
}

/// As [`Shard::fetch`], each with whether an operator holds it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FetchHits {
    offsets: Vec<Offset>,
    max_bytes: u64,
}

impl Query for FetchHits {
    type Key = PartitionKey;
    type Answer = Vec<Option<(StoredRecord, bool)>>;
    const BLOCKS: bool = true;

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        let holds = shard.applied().state.partition(key)?.holds().clone();
        let mark = |record: StoredRecord| {
            let is_held = holds.has(record.offset);
            (record, is_held)
        };
        Ok(shard
            .fetch(key, &self.offsets, self.max_bytes)?
            .into_iter()
            .map(|it| it.map(mark))
            .collect())
    }
}
