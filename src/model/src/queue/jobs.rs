//! Cancelling and rescheduling one record in a queue.
//!
//! A lane has a fixed order, so a record that gets a new time is taken **early**: it gets its entry at once, and
//! the lane passes over it later.

use std::{borrow::Cow, ops::Range, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{
    Entry, EventKind, Events, Found, JobMarks, Queue, Slot, State, job_marks::BLOCK_OFFSETS,
};
use crate::{Offset, Schedule, SubscriptionId, Timestamp};

/// The records that were taken early are sifted each time that so many more have come.
const SIFTED_EVERY: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobChange {
    /// It has the hash of the record's key whatever the queues are like.
    pub job: Found,
    /// Those whose filters take the record.
    pub subscriptions: Vec<SubscriptionId>,
    /// Without one, the job is cancelled.
    pub new_time: Option<Timestamp>,
    /// The principal's name.
    pub by: Arc<str>,
}

/// Where a queue has a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    Untaken,
    /// It waits for the key that the entry in this slot holds.
    Behind(Slot),
    /// It is ready, delayed or to be retried.
    Entry(Slot),
    SetAside,
    InFlight,
    Finished,
}

impl Queue {
    pub fn job_marks(&self) -> &JobMarks {
        &self.job_marks
    }

    pub(crate) fn share_job_marks(&mut self, marks: Arc<JobMarks>) {
        self.job_marks = marks;
    }

    /// One for the record, and one for each time that it is being redriven.
    pub(crate) fn standings(&self, Found { schedule, key }: &Found) -> Vec<Standing> {
        let (offset, entries) = (schedule.key.offset, &self.entries);
        let of_entry = |(slot, entry): (Slot, Cow<'_, Entry>)| match entry.state {
            State::Leased { .. } => Standing::InFlight,
            State::Ready | State::Waiting { .. } => Standing::Entry(slot),
            State::Dead | State::Settled => Standing::Finished,
        };
        let holder = key.and_then(|key| entries.holder_of(key)).filter(|slot| {
            let last = entries.get(*slot).and_then(|it| it.behind).map(|it| it.last);
            slot.offset() < offset && last >= Some(offset) && offset >= self.head.start
        });
        let own = match entries.get(Slot::in_stream(offset)) {
            Some(entry) => of_entry((Slot::in_stream(offset), entry)),
            None if self.has_set_aside(offset) => Standing::SetAside,
            None if self.progress().is_untaken(schedule) => Standing::Untaken,
            None => holder.map_or(Standing::Finished, Standing::Behind),
        };
        let redriven = entries.from(Slot::redriven(Offset(0))).filter(|it| it.1.origin == offset);
        redriven.map(of_entry).chain([own]).collect()
    }

    /// Whether it may have given up on a record that it has still to deliver.
    pub(crate) fn has_sought(&self) -> bool {
        self.head.has_sought
    }

    /// Gives a job its entry now, by the time in the partition's marks, unless its key's order is to decide.
    pub(crate) fn take_early(&mut self, now: Timestamp, job: Found) {
        let key = job.key.filter(|_| self.head.config.goes_by_key());
        if key.is_none() || !self.head.config.ordered_by_key {
            self.note_taken_early(job.schedule);
            self.entries.insert(
                Slot::in_stream(job.schedule.key.offset),
                self.new_entry(now, Found { key, ..job }),
            );
        }
    }

    /// For a job that still waits here. The partition's marks see to one that has no entry.
    pub(crate) fn change_job(
        &mut self,
        now: Timestamp,
        (change, standing): (&JobChange, Standing),
        events: &mut Events,
    ) {
        let (offset, new) = (change.job.schedule.key.offset, self.new_entry(now, change.job));
        let kind = change.new_time.map_or(EventKind::Cancelled, |_| EventKind::Rescheduled);
        events.add(kind, &new, Some(&change.by));
        let Some(until) = change.new_time else { return self.cancel(offset, standing) };
        let state = if until > now { State::Waiting { until } } else { State::Ready };
        match standing {
            Standing::Entry(slot) => {
                if let Some(entry) = self.entries.remove(slot) {
                    self.entries.insert(slot, Entry { state, since: now, ..entry });
                }
            }
            Standing::SetAside => {
                self.head.set_aside.entry(offset).and_modify(|it| it.state = state);
            }
            // If it is due by both of its times, its lane will do.
            Standing::Untaken if until.max(change.job.schedule.key.due) > now => {
                self.take_early(now, change.job)
            }
            _ => {}
        }
    }

    fn cancel(&mut self, offset: Offset, standing: Standing) {
        self.head.totals.cancelled += 1;
        self.forget_taken_early(offset..offset.plus(1));
        match standing {
            Standing::Entry(slot) => {
                self.entries.remove(slot).into_iter().for_each(|entry| self.retire(slot, entry))
            }
            Standing::Behind(holder) => self.count_one_less_behind(holder, offset),
            _ => drop(self.head.set_aside.remove(&offset)),
        }
    }

    fn note_taken_early(&mut self, schedule: Schedule) {
        if self.taken_early.len() % SIFTED_EVERY == SIFTED_EVERY - 1 {
            let progress = self.progress();
            let passed = self.taken_early.iter().filter(|(_, it)| !progress.is_ahead(it));
            let passed = Vec::from_iter(passed.map(|(offset, _)| *offset));
            drop(progress);
            passed.into_iter().for_each(|it| self.forget_taken_early(it..it.plus(1)));
        }
        self.restore_taken_early([schedule]);
        self.changed_early.push(schedule.key.offset.0 / BLOCK_OFFSETS);
    }

    pub(crate) fn restore_taken_early(&mut self, all: impl IntoIterator<Item = Schedule>) {
        Arc::make_mut(&mut self.taken_early).extend(all.into_iter().map(|it| (it.key.offset, it)));
    }

    pub(crate) fn has_none_taken_early(&self) -> bool {
        self.taken_early.is_empty()
    }

    pub(crate) fn taken_early_in(&self, range: Range<Offset>) -> impl Iterator<Item = &Schedule> {
        self.taken_early.range(range).map(|(_, it)| it)
    }

    pub(crate) fn forget_taken_early(&mut self, range: Range<Offset>) {
        if self.taken_early_in(range.clone()).next().is_some() {
            let gone = Arc::make_mut(&mut self.taken_early).extract_if(range, |_, _| true);
            self.changed_early.extend(gone.map(|(offset, _)| offset.0 / BLOCK_OFFSETS));
        }
    }
}
