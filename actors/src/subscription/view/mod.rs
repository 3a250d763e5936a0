//! A search within one partition.

mod delayed;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    ops::ControlFlow::{self, Break, Continue},
};

use bytes::BytesMut;
use mq_model::{
    Holds, Lane, LaneKey, Offset, Schedule, Timestamp,
    format::Record,
    limits,
    queue::{Found, NO_KEY, Progress, QueueConfig, QueueKey, Slot, Take},
};
use mq_store::{Shard, StoreError, StoredRecord};

use super::{
    ahead::Cursors,
    delays::Stretch,
    search::{BusyKeys, Tally},
    turns::Turn,
};

/// To make a dead letter of an expired record, upkeep takes on at most this many before it.
const TAKEN_FOR_EXPIRY: usize = 1000;

/// One partition's queue, as it was when the search began.
pub(super) struct View<'a> {
    shard: &'a Shard,
    key: QueueKey,
    /// The queue's own, since this node's catalog may be older than the records.
    config: QueueConfig,
    progress: Progress,
    holds: Holds,
    /// By lane: those with records that have not been taken.
    pub spans: BTreeMap<Lane, Vec<Stretch>>,
    ready: BTreeMap<u8, Vec<Slot>>,
    /// A fair queue has these in the place of `ready`.
    pub turns: BTreeMap<u8, Vec<(Turn, Slot)>>,
    /// Settled entries, each with its key and the last record behind it.
    settled: Vec<(Slot, u64, Offset)>,
    /// Only delays that end by this time are sure to be complete.
    last_time: Timestamp,
    /// From here on, records wait for an open transaction. Its end wakes the subscription.
    open_from: Option<Offset>,
    room_entries: usize,
    /// That room, with the entries that it had.
    most_entries: usize,
    /// The keys of the entries that this search adds.
    new_keys: HashSet<u64>,
    /// Upkeep takes on the records before this, although nobody has asked for them.
    expired_end: Offset,
    pub take: Take,
    /// The cursors that it has from leases that are still being committed.
    assumed: Vec<(Lane, LaneKey)>,
}

impl<'a> View<'a> {
    /// `None` while the partition is being added.
    pub fn new(
        shard: &'a Shard,
        key: QueueKey,
        wanted: usize,
        (ahead, keys): (&Cursors, &BusyKeys),
    ) -> Option<Self> {
        let state = &shard.applied().state;
        let (queue, source) = (state.queue(key).ok()?, state.partition(key.source).ok()?);
        let (mut progress, entries) = (queue.progress(), queue.entries());
        let assumed = ahead.iter().filter(|((partition, _), _)| *partition == key.source.partition);
        let assumed: Vec<_> = assumed.map(|((_, lane), key)| (*lane, *key)).collect();
        assumed.iter().for_each(|(lane, key)| progress.assume(*lane, *key));
        let mut spans = BTreeMap::<_, Vec<_>>::new();
        for (segment, all) in source.lanes() {
            for span in all.iter().filter(|span| progress.untaken(span).is_some()) {
                let lane = progress.lane_of(span.lane);
                spans.entry(lane).or_default().push(Stretch::new(segment, *span));
            }
        }
        // A dead letter that was redriven waits while its record is held.
        let is_free = |slot: &Slot| {
            entries.get(*slot).is_some_and(|it| {
                keys.allows(it.key, key.source.partition) && !source.holds().has(it.origin)
            })
        };
        let (is_fair, limits) =
            (queue.config().fair_by_key, (wanted, queue.config().max_in_flight_per_key));
        let ready = entries.ready_priorities().filter(|_| !is_fair).map(|priority| {
            (priority, entries.ready(priority).filter(is_free).take(wanted).collect())
        });
        let turns = entries
            .ready_priorities()
            .filter(|_| is_fair)
            .map(|it| (it, keys.turns.next((entries, it), limits, is_free)));
        let room = if is_fair {
            limits::FAIR_LOOK_AHEAD.saturating_sub(entries.len())
        } else {
            queue.room()
        };
        let held =
            |slot| entries.get(slot).and_then(|entry| Some((slot, entry.key?, entry.behind?.last)));
        Some(Self {
            ready: ready.collect(),
            turns: turns.collect(),
            settled: entries.settled().take(wanted).filter_map(held).collect(),
            config: queue.config().clone(),
            last_time: source.stable_time(),
            open_from: Some(source.stable_end()).filter(|it| *it < source.end_offset()),
            holds: source.holds().clone(),
            room_entries: room,
            most_entries: room + entries.len(),
            new_keys: HashSet::new(),
            expired_end: Offset(0),
            take: Take::default(),
            assumed,
            shard,
            key,
            progress,
            spans,
        })
    }

    /// With what it relies on, since a seek may come first.
    pub fn into_take(self) -> Take {
        let moved = self.take.cursors.iter().map(|(lane, _)| (*lane, self.progress.cursor(*lane)));
        Take {
            after: moved.chain(self.assumed).collect(),
            start: self.progress.start(),
            ..self.take
        }
    }

    pub fn partition(&self) -> u32 {
        self.key.source.partition
    }

    /// Those at which it may have something.
    pub fn priorities(&self) -> impl Iterator<Item = u8> {
        self.spans
            .keys()
            .map(|it| it.priority)
            .chain(self.ready.keys().chain(self.turns.keys()).copied())
    }

    pub fn limit_per_key(&self) -> u32 {
        self.config.max_in_flight_per_key
    }

    pub fn offer_ready(&mut self, priority: u8, tally: &mut Tally) -> Result<(), StoreError> {
        let slots = self.ready.remove(&priority).unwrap_or_default();
        self.offer(&slots, tally)
    }

    /// For entries that are ready.
    pub fn offer(&mut self, slots: &[Slot], tally: &mut Tally) -> Result<(), StoreError> {
        for slots in slots.chunk_by(|first, second| first.is_redriven() == second.is_redriven()) {
            let offsets: Vec<_> = slots
                .iter()
                .take(if tally.has_room() { tally.room_records } else { 0 })
                .map(|it| it.offset())
                .collect();
            for (slot, record) in slots.iter().zip(self.shard.fetch(
                self.key.home_of(slots[0]),
                &offsets,
                tally.room_bytes,
            )?) {
                match record {
                    Some(record)
                        if !self.config.selects(&record.content()) && self.is_untried(*slot) =>
                    {
                        self.take.filtered_out.push(*slot);
                        tally.findings.has_more = true;
                    }
                    Some(record) => {
                        _ = tally.offer(
                            (self.partition(), *slot, false),
                            (self.progress.key_of(&record.content()), record.stored_bytes()),
                            |_| record,
                        )
                    }
                    None => {
                        self.take.unreadable.push(*slot);
                        tally.findings.has_more = true;
                    }
                }
            }
        }
        Ok(())
    }

    fn is_untried(&self, slot: Slot) -> bool {
        let state = &self.shard.applied().state;
        let entry = state.queue(self.key).ok().and_then(|it| it.entries().get(slot));
        !slot.is_redriven() && entry.is_some_and(|it| it.is_untried())
    }

    /// Finds the next record of each key that has been let go, in one pass over the log.
    pub fn find_successors(&mut self, tally: &mut Tally) -> Result<(), StoreError> {
        if tally.is_over() {
            return Ok(());
        }
        let mut unstarted = std::mem::take(&mut self.settled).into_iter().peekable();
        let mut sought = HashMap::new();
        while let Some(start) = unstarted.peek().map(|(slot, ..)| slot.offset()) {
            let mut last_sought = start;
            // A pass ends when it seeks nothing more, and the next starts where the next key was let go.
            self.shard.visit(self.key.source, start..Offset(u64::MAX), |seen| {
                while let Some((slot, key, last)) =
                    unstarted.next_if(|(slot, ..)| slot.offset() <= seen.offset)
                {
                    sought.insert(key, (slot, last));
                    last_sought = last_sought.max(last);
                }
                let key = self.progress.key_of(&seen.record).filter(|_| {
                    self.config.selects(&seen.record)
                        && seen.offset >= self.progress.start()
                        && !self.progress.passes_over(seen.offset)
                });
                let is_behind = |key: &u64| {
                    sought.get(key).is_some_and(|(slot, last)| {
                        slot.offset() < seen.offset && seen.offset <= *last
                    })
                };
                if let Some((slot, _)) = key.filter(is_behind).and_then(|key| sought.remove(&key)) {
                    let schedule = seen.schedule();
                    self.take.successors.push((slot, Some(Found { schedule, key })));
                    if self.progress.is_deliverable(&schedule, tally.now) {
                        _ = tally.offer(
                            (self.key.source.partition, Slot::in_stream(seen.offset), true),
                            (key, seen.stored_bytes()),
                            |arena| seen.keep_in(arena),
                        );
                    } else {
                        tally.findings.has_more = true;
                    }
                }
                if sought.is_empty() || seen.offset >= last_sought {
                    Break(())
                } else {
                    Continue(())
                }
            })?;
            // Whatever was behind these is gone.
            let passed =
                unstarted.next_if(|(slot, ..)| slot.offset() <= start).map(|(slot, ..)| slot);
            // A newer record of such a key may be taken in this same search, and is then free.
            tally.findings.has_more |= passed.is_some() || !sought.is_empty();
            self.take.successors.extend(
                sought.drain().map(|(_, (slot, _))| slot).chain(passed).map(|slot| (slot, None)),
            );
        }
        Ok(())
    }

    /// Decides on the next record of a lane. After a `Break` it has not been taken.
    fn consider(
        &mut self,
        record: &Record<'_>,
        schedule: Schedule,
        bytes: u64,
        keep: impl FnOnce(&mut BytesMut) -> StoredRecord,
        tally: &mut Tally,
    ) -> ControlFlow<()> {
        if !self.config.selects(record) || self.progress.passes_over(schedule.key.offset) {
            return Continue(());
        }
        let key = self.progress.key_of(record);
        let is_held = |key: u64| {
            self.new_keys.contains(&key)
                || self
                    .shard
                    .applied()
                    .state
                    .queue(self.key)
                    .is_ok_and(|it| it.entries().holder_of(key).is_some())
        };
        let is_expired = schedule.has_expired(tally.now);
        // The queue sets such a record aside once it has taken it.
        let is_quarantined = !is_expired && self.holds.has(schedule.key.offset);
        if tally.is_upkeep
            && !is_expired
            && !is_quarantined
            && schedule.key.offset >= self.expired_end
        {
            return Break(());
        }
        let gets_entry = !is_expired || self.config.dead_letter_expired;

        if gets_entry && self.config.fair_by_key {
            self.room_entries = self.room_entries.checked_sub(1).map_or(Break(()), Continue)?;
            if !tally.is_upkeep {
                let has_turn =
                    tally.keys.turns.room(key.unwrap_or(NO_KEY), self.limit_per_key()) > 0;
                tally.look_at(
                    bytes,
                    has_turn && self.progress.is_deliverable(&schedule, tally.now),
                )?;
            }
        } else if gets_entry && !key.is_some_and(is_held) {
            self.room_entries = self.room_entries.checked_sub(1).map_or(Break(()), Continue)?;
            if self.progress.is_deliverable(&schedule, tally.now)
                && !is_quarantined
                && !tally.is_upkeep
            {
                tally.offer(
                    (self.partition(), Slot::in_stream(schedule.key.offset), true),
                    (key, bytes),
                    keep,
                )?;
            }
            self.new_keys.extend(key);
        }
        // Either lets go of its key as soon as this is committed.
        tally.findings.has_more |= is_quarantined || is_expired && gets_entry && key.is_some();
        self.take.found.push(Found { schedule, key });
        Continue(())
    }

    pub fn take_plain(&mut self, lane: Lane, tally: &mut Tally) -> Result<(), StoreError> {
        let spans = self.spans.remove(&lane).unwrap_or_default();
        let mut untaken: Vec<_> =
            spans.iter().filter_map(|it| self.progress.untaken(&it.span)).collect();
        untaken
            .iter_mut()
            .for_each(|it| it.end = self.open_from.map_or(it.end, |end| end.min(it.end)));
        untaken.retain(|it| !it.is_empty());
        untaken.sort_by_key(|range| range.start);
        let has_expired =
            spans.iter().any(|it| it.span.first_expiry.is_some_and(|at| at <= tally.now));
        if let Some(first) = untaken.first().filter(|_| tally.is_upkeep && has_expired) {
            self.expired_end = self.find_expired(lane, first.start, tally.now)?;
        }
        let mut cursor = None;
        for range in untaken {
            if tally.is_over() {
                break;
            }
            let (shard, from) = (self.shard, range.start.max(cursor.unwrap_or_default()));
            let visited = shard.visit(self.key.source, from..range.end, |seen| {
                let schedule = seen.schedule();
                if tally.is_over() {
                    return Break(());
                }
                tally.examined += 1;
                match self.progress.lane_of(schedule.lane) == lane {
                    true => self.consider(
                        &seen.record,
                        schedule,
                        seen.stored_bytes(),
                        |arena| seen.keep_in(arena),
                        tally,
                    ),
                    false => Continue(()),
                }
            })?;
            self.take.damaged += visited.damaged;
            cursor = Some(visited.next_offset).filter(|next| *next > from).or(cursor);
            if visited.next_offset < range.end {
                break;
            }
        }
        self.take.cursors.extend(cursor.map(|next| (lane, LaneKey::plain(next))));
        self.expired_end = Offset(0);
        Ok(())
    }

    /// The end of the last expired record among the next few of a lane.
    fn find_expired(&self, lane: Lane, from: Offset, now: Timestamp) -> Result<Offset, StoreError> {
        let entries = self.most_entries - self.room_entries;
        let reach = TAKEN_FOR_EXPIRY.saturating_sub(entries) as u64
            * u64::from(self.config.dead_letter_expired);
        let mut end = Offset(0);
        self.shard.visit(self.key.source, from..from.plus(reach), |seen| {
            let schedule = seen.schedule();
            if self.progress.lane_of(schedule.lane) == lane
                && schedule.has_expired(now)
                && self.config.selects(&seen.record)
            {
                end = seen.offset.plus(1);
            }
            Continue(())
        })?;
        Ok(end)
    }
}
