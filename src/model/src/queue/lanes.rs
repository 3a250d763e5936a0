//! Taking records from the lanes, holding keys, and losing records to retention.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    sync::Arc,
};

use super::{
    Behind, Entry, EventKind, Events, Found, JobMarks, Queue, QueueReply, Slot, State, Take,
};
use crate::{
    Lane, LaneKey, LaneSpan, Offset, Partition, Schedule, Timestamp, amqp::Reason, format::Record,
};

/// How far a queue has got in each lane. It is a copy, so that it can be used without a lock.
#[derive(Clone, Debug)]
pub struct Progress {
    is_ordered: bool,
    goes_by_key: bool,
    start: Offset,
    cursors: BTreeMap<Lane, LaneKey>,
    job_marks: Arc<JobMarks>,
    taken_early: Arc<BTreeMap<Offset, Schedule>>,
}

impl Progress {
    /// A queue that is ordered by key has all records in one lane, by offset.
    pub fn lane_of(&self, lane: Lane) -> Lane {
        if self.is_ordered { Lane::default() } else { lane }
    }

    pub fn place(&self, schedule: &Schedule) -> (Lane, LaneKey) {
        let key = if self.is_ordered { LaneKey::plain(schedule.key.offset) } else { schedule.key };
        (self.lane_of(schedule.lane), key)
    }

    /// Takes it that a lane has reached `key`.
    pub fn assume(&mut self, lane: Lane, key: LaneKey) {
        self.cursors.insert(lane, key.max(self.cursor(lane)));
    }

    /// Records before this are none of its business.
    pub fn start(&self) -> Offset {
        self.start
    }

    pub fn cursor(&self, lane: Lane) -> LaneKey {
        self.cursors.get(&lane).copied().unwrap_or_default()
    }

    pub fn is_untaken(&self, schedule: &Schedule) -> bool {
        self.is_ahead(schedule) && !self.passes_over(schedule.key.offset)
    }

    /// Whether a lane passes over a record, because that is cancelled or was taken early.
    pub fn passes_over(&self, offset: Offset) -> bool {
        self.job_marks.is_cancelled(offset) || self.taken_early.contains_key(&offset)
    }

    /// When a record is due, which is not what it says itself if it has been rescheduled.
    pub fn due_at(&self, schedule: &Schedule) -> Timestamp {
        self.job_marks.new_time(schedule.key.offset).unwrap_or(schedule.key.due)
    }

    pub fn is_deliverable(&self, schedule: &Schedule, now: Timestamp) -> bool {
        self.due_at(schedule) <= now && !schedule.has_expired(now)
    }

    /// Whether its lane has still to come to a record.
    pub fn is_ahead(&self, schedule: &Schedule) -> bool {
        let (lane, key) = self.place(schedule);
        key.offset >= self.start && key >= self.cursor(lane)
    }

    /// The offsets among which the untaken records of `span` are, if it has any.
    pub fn untaken(&self, span: &LaneSpan) -> Option<Range<Offset>> {
        let lane = self.lane_of(span.lane);
        let cursor = self.cursor(lane);
        let from = match lane.is_delayed {
            true => (span.greatest >= cursor).then_some(span.first_offset)?,
            false => span.first_offset.max(cursor.offset),
        };
        Some(from.max(self.start)..span.end_offset).filter(|range| !range.is_empty())
    }

    /// How many untaken records of `span` are in `within`, and whether that is exact. It is not if
    /// only reading them could tell.
    pub fn count(&self, span: &LaneSpan, within: Range<Offset>) -> (u64, bool) {
        let Some(untaken) = self.untaken(span) else { return (0, true) };
        let range = untaken.start.max(within.start).min(within.end)..untaken.end.min(within.end);
        let offsets = range.end.since(range.start);
        let width = span.end_offset.since(span.first_offset);
        let share = |count: u64, part: u64, whole: u64| {
            (u128::from(count) * u128::from(part)).div_ceil(whole.max(1).into()) as u64
        };
        let early = self.taken_early.range(range.start..range.start.plus(offsets));
        let passed = early.filter(|(_, it)| it.lane == span.lane).count() as u64
            + self.job_marks.count_cancelled(span.lane, &range);
        let records = share(span.records, offsets, width).saturating_sub(passed);
        let cursor = self.cursor(span.lane);
        if self.lane_of(span.lane).is_delayed && cursor > span.least {
            let (left, all) = (
                span.greatest.due.ms_since(cursor.due),
                span.greatest.due.ms_since(span.least.due),
            );
            return (share(records, left + 1, all + 1), offsets == 0);
        }
        (records, span.is_dense() || offsets == width || offsets == 0)
    }

    pub fn key_of(&self, record: &Record<'_>) -> Option<u64> {
        record.key.filter(|_| self.goes_by_key).map(hash_key)
    }
}

/// What a queue knows a key by.
pub fn hash_key(key: &[u8]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(key)
}

impl Queue {
    pub fn progress(&self) -> Progress {
        Progress {
            is_ordered: self.head.config.ordered_by_key,
            goes_by_key: self.head.config.goes_by_key(),
            start: self.head.start,
            cursors: self.head.cursors.clone(),
            job_marks: Arc::clone(&self.job_marks),
            taken_early: Arc::clone(&self.taken_early),
        }
    }

    /// The first offset of `source` that the queue still needs.
    pub fn floor(&self, source: &Partition) -> Offset {
        let progress = self.progress();
        let in_segment = |spans: &[LaneSpan]| {
            spans.iter().filter_map(|span| Some(progress.untaken(span)?.start)).min()
        };
        let untaken = source.lanes().find_map(|(_, spans)| in_segment(spans));
        let unsettled = self.entries.from(Slot(0)).next().filter(|(slot, _)| !slot.is_redriven());
        untaken
            .into_iter()
            .chain(unsettled.map(|(slot, _)| slot.offset()))
            .chain(self.head.set_aside.keys().next().copied())
            .fold(source.end_offset(), Ord::min)
    }

    /// About how many records of `spans` it has not taken, filtered out or not.
    pub(crate) fn untaken_in(&self, spans: &[LaneSpan], within: &Range<Offset>) -> u64 {
        let progress = self.progress();
        spans.iter().map(|span| progress.count(span, within.clone()).0).sum()
    }

    /// The records in `range` that it has taken and not settled.
    pub(crate) fn taken_in(&self, range: Range<Offset>) -> impl Iterator<Item = Offset> {
        let (end, entries) =
            (Slot::in_stream(range.end), self.entries.from(Slot::in_stream(range.start)));
        let entries = entries.take_while(move |(slot, _)| *slot < end);
        let unsettled =
            entries.filter(|(_, it)| it.state != State::Settled).map(|(_, it)| it.origin);
        unsettled.chain(self.head.set_aside.range(range).map(|(offset, _)| *offset))
    }

    pub(crate) fn count_lost(&mut self, now: Timestamp, records: u64) {
        self.head.totals.lost += records;
        if records > 0 {
            self.head.activity.lost_at = now;
        }
    }

    /// `first_offset` is the source's: the actor may have read records that have been removed since.
    pub(crate) fn take(
        &mut self,
        now: Timestamp,
        take: Take,
        first_offset: Offset,
        events: &mut Events,
    ) -> QueueReply {
        let progress = self.progress();
        if self.head.start < take.start
            || take.after.iter().any(|(lane, key)| progress.cursor(*lane) < *key)
        {
            return QueueReply::Done;
        }
        self.lose(take.unreadable, events);
        for slot in take.filtered_out {
            if self.entries.get(slot).is_some_and(|it| it.is_untried()) {
                self.entries.remove(slot).into_iter().for_each(|entry| self.retire(slot, entry));
            }
        }
        self.head.totals.lost += take.damaged;
        for (slot, successor) in take.successors {
            self.pass_key_on(now, slot, successor, first_offset, events);
        }
        let mut fresh = VecDeque::with_capacity(take.found.len());
        for found in take.found.into_iter().filter(|it| {
            progress.is_untaken(&it.schedule) && it.schedule.key.offset >= first_offset
        }) {
            match found.key.and_then(|key| self.entries.holder_of(key)) {
                Some(holder) => self.queue_behind(holder, found.schedule.key.offset),
                None if found.key.is_none() && progress.is_deliverable(&found.schedule, now) => {
                    fresh.push_back(self.new_entry(now, found))
                }
                None => self.admit(now, found, None, events),
            }
        }
        for (lane, key) in take.cursors {
            self.head.cursors.insert(lane, key.max(progress.cursor(lane)));
        }
        let reply = self.lease(now, take.leases, fresh, events);
        take.overflow.into_iter().for_each(|slot| self.overflow(now, slot, events));
        reply
    }

    fn overflow(&mut self, now: Timestamp, slot: Slot, events: &mut Events) {
        let is_ready = self.entries.get(slot).is_some_and(|it| it.state == State::Ready);
        if let Some(entry) = is_ready.then(|| self.entries.remove(slot)).flatten() {
            events.add(EventKind::Overflowed, &entry, None);
            self.give_up(now, slot, entry, Reason::MaxLength);
        }
    }

    /// For a record that nobody has failed at, and that the queue has no time or no room for.
    pub(super) fn give_up(&mut self, now: Timestamp, slot: Slot, entry: Entry, reason: Reason) {
        let reason = Some(reason.as_str().into());
        match self.head.config.dead_letter_expired {
            true => {
                self.entries.insert(slot, Entry { state: State::Dead, since: now, reason, ..entry })
            }
            false => self.retire(slot, entry),
        }
    }

    fn admit(&mut self, now: Timestamp, found: Found, behind: Option<Behind>, events: &mut Events) {
        let entry = Entry { behind, ..self.new_entry(now, found) };
        self.keep_or_expire(now, Slot::in_stream(entry.origin), entry, events);
    }

    pub(super) fn new_entry(&self, now: Timestamp, Found { schedule, key }: Found) -> Entry {
        let origin = schedule.key.offset;
        let due = self.job_marks.new_time(origin).unwrap_or(schedule.key.due);
        Entry {
            state: if due > now { State::Waiting { until: due } } else { State::Ready },
            since: now,
            origin,
            attempts: 0,
            priority: if self.head.config.ordered_by_key { 0 } else { schedule.lane.priority },
            expires_at: schedule.expires_at,
            key,
            behind: None,
            reason: None,
            is_overtaken: false,
        }
    }

    fn queue_behind(&mut self, holder: Slot, offset: Offset) {
        if let Some(mut entry) = self.entries.remove(holder) {
            entry.behind =
                Some(Behind { records: 1 + entry.behind.map_or(0, |it| it.records), last: offset });
            self.entries.insert(holder, entry);
        }
    }

    /// For a record that is given up while it may wait behind `holder`.
    pub(super) fn count_one_less_behind(&mut self, holder: Slot, offset: Offset) {
        if let Some(mut entry) = self.entries.remove(holder) {
            if let Some(behind) = entry.behind.as_mut().filter(|it| offset <= it.last) {
                behind.records = behind.records.saturating_sub(1);
            }
            self.entries.insert(holder, entry);
        }
    }

    fn pass_key_on(
        &mut self,
        now: Timestamp,
        slot: Slot,
        successor: Option<Found>,
        first_offset: Offset,
        events: &mut Events,
    ) {
        let is_settled = self.entries.get(slot).is_some_and(|entry| entry.state == State::Settled);
        let is_gone = |offset| offset < first_offset || self.job_marks.is_cancelled(offset);
        if !is_settled || successor.is_some_and(|found| is_gone(found.schedule.key.offset)) {
            return;
        }
        let Some(behind) = self.entries.remove(slot).and_then(|entry| entry.behind) else { return };
        let rest =
            Behind { records: behind.records.saturating_sub(successor.is_some().into()), ..behind };
        let has_more = successor.is_some_and(|found| found.schedule.key.offset < behind.last);
        // What was behind an entry before the start may have been purged, which is no loss.
        if !has_more && slot.offset() >= self.head.start {
            self.head.totals.lost += rest.records;
        }
        if let Some(found) = successor {
            self.admit(now, found, has_more.then_some(rest), events);
        }
    }

    /// Takes an entry out for good, unless it has to stay to hold its key.
    pub(super) fn retire(&mut self, slot: Slot, entry: Entry) {
        if entry.behind.is_some() {
            self.entries.insert(slot, Entry { state: State::Settled, ..entry });
        }
    }

    pub(super) fn lose(&mut self, slots: impl IntoIterator<Item = Slot>, events: &mut Events) {
        for slot in slots {
            let Some(entry) = self.entries.remove(slot) else { continue };
            if entry.state != State::Settled {
                self.head.totals.lost += 1;
                events.add(EventKind::Lost, &entry, None);
            }
            self.retire(slot, entry);
        }
    }

    /// Retention has removed `offsets` of the source, from a segment that has `spans`.
    pub(crate) fn source_removed(
        &mut self,
        offsets: Range<Offset>,
        spans: &[LaneSpan],
        events: &mut Events,
    ) {
        self.head.totals.lost += self.untaken_in(spans, &offsets);
        let gone = self.entries.from(Slot::in_stream(offsets.start)).map(|(slot, _)| slot);
        let gone: Vec<_> = gone.take_while(|slot| *slot < Slot::in_stream(offsets.end)).collect();
        self.lose(gone, events);
        self.head.totals.lost += self.drop_set_aside_before(offsets.end, EventKind::Lost, events);
    }

    /// Starts again at `offset`. Every lease on a record of the stream becomes stale.
    pub(crate) fn seek(&mut self, offset: Offset) {
        let slots: Vec<_> = self
            .entries
            .from(Slot(0))
            .map(|(slot, _)| slot)
            .filter(|slot| !slot.is_redriven())
            .collect();
        slots.into_iter().for_each(|slot| drop(self.entries.remove(slot)));
        self.head.cursors.clear();
        self.head.set_aside.clear();
        self.forget_taken_early(Offset(0)..Offset(u64::MAX));
        (self.head.start, self.head.has_sought) = (offset, true);
    }
}
