//! Finds the records that a subscription should deliver next. It reads, and changes nothing.
//!
//! Priorities go from 9 to 0 across all partitions. Within one, retries come first, then delayed
//! records that are due, and then the rest in the order of their offsets.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::ControlFlow::{self, Break, Continue},
};

use bytes::BytesMut;
use mq_model::{
    Lane, Timestamp, limits,
    queue::{Slot, State, Take},
};
use mq_store::{StoreError, StoredRecord, clock};

use super::{Subscription, ahead::Cursors, delays::Windows, view::View};
use crate::core::Core;

/// A search that finds little to deliver ends after this many records, and the next goes on.
const EXAMINED_RECORDS: usize = 100_000;

pub(super) struct Search {
    pub subscription: Subscription,
    pub max_records: usize,
    pub max_bytes: u64,
}

pub(super) struct Candidate {
    pub partition: u32,
    pub slot: Slot,
    pub record: StoredRecord,
    /// Whether it has no entry yet.
    pub is_new: bool,
}

#[derive(Default)]
pub(super) struct Findings {
    /// In the order in which they should go out.
    pub candidates: Vec<Candidate>,
    /// What to commit in each partition where anything was found.
    pub takes: BTreeMap<u32, Take>,
    /// Whether the search ended at a limit of its own, so that another may find more.
    pub has_more: bool,
    pub next_due: Option<Timestamp>,
    /// Partitions that have a record due which their own time has not reached. They need a tick.
    pub behind_the_clock: BTreeSet<u32>,
}

impl Findings {
    /// Whether there is nothing to deliver, and nothing to commit.
    pub fn is_empty(&self) -> bool {
        self.candidates.is_empty() && self.takes.is_empty() && !self.has_more
    }

    /// Where the lanes are once the takes are committed.
    pub fn cursors(&self) -> Cursors {
        let takes = self.takes.iter();
        let moved = takes
            .flat_map(|(at, take)| take.cursors.iter().map(|(lane, key)| ((*at, *lane), *key)));
        moved.collect()
    }
}

/// What all partitions of a search share.
pub(super) struct Tally {
    pub now: Timestamp,
    /// It was asked for no record, so it looks at the head of every lane.
    pub is_upkeep: bool,
    pub room_records: usize,
    pub room_bytes: u64,
    pub examined: usize,
    pub findings: Findings,
    pub keys: BusyKeys,
    arena: BytesMut,
}

/// Where a key may lie in several partitions: the one in which it is being worked on.
#[derive(Default)]
pub(super) struct BusyKeys(Option<HashMap<u64, u32>>);

impl BusyKeys {
    fn of(core: &Core, subscription: &Subscription) -> Self {
        let Subscription { stream, def } = subscription;
        let may_be_spread =
            stream.config.partitions > 1 && (stream.keys.by_client || !stream.growth.is_empty());
        if !def.config.ordered_by_key || !may_be_spread {
            return Self(None);
        }
        let mut busy = HashMap::new();
        for place in subscription.queues() {
            let _ = core.with_queue(place, |queue, _| {
                for (_, entry) in queue.entries().from(Slot(0)) {
                    let (Some(key), partition) = (entry.key, place.1.source.partition) else {
                        continue;
                    };
                    match entry.state {
                        State::Leased { .. } => drop(busy.insert(key, partition)),
                        State::Ready | State::Waiting { .. } if entry.attempts > 0 => {
                            _ = busy.entry(key).or_insert(partition)
                        }
                        _ => {}
                    }
                }
            });
        }
        Self(Some(busy))
    }

    pub fn allows(&self, key: Option<u64>, partition: u32) -> bool {
        let busy = self.0.as_ref().zip(key).and_then(|(busy, key)| busy.get(&key));
        busy.is_none_or(|it| *it == partition)
    }
}

impl Tally {
    fn has_room(&self) -> bool {
        self.room_records > 0 && self.room_bytes > 0
    }

    pub fn is_over(&self) -> bool {
        self.examined >= EXAMINED_RECORDS || !self.has_room() && !self.is_upkeep
    }

    /// The first candidate is taken whatever its size. One whose key is busy elsewhere is left ready.
    pub fn offer(
        &mut self,
        (partition, slot, is_new): (u32, Slot, bool),
        (key, bytes): (Option<u64>, u64),
        keep: impl FnOnce(&mut BytesMut) -> StoredRecord,
    ) -> ControlFlow<()> {
        if !self.keys.allows(key, partition) {
            return Continue(());
        }
        if !self.has_room() || bytes > self.room_bytes && !self.findings.candidates.is_empty() {
            self.room_bytes = 0;
            return Break(());
        }
        (self.room_records, self.room_bytes) =
            (self.room_records - 1, self.room_bytes.saturating_sub(bytes));
        self.keys.0.iter_mut().for_each(|busy| busy.extend(key.map(|key| (key, partition))));
        self.findings.candidates.push(Candidate {
            partition,
            slot,
            record: keep(&mut self.arena),
            is_new,
        });
        Continue(())
    }
}

impl Search {
    pub fn run(
        &self,
        core: &Core,
        ahead: &Cursors,
        windows: &mut Windows,
    ) -> Result<Findings, StoreError> {
        let (mut views, keys) = (Vec::new(), BusyKeys::of(core, &self.subscription));
        for (shard, key) in self.subscription.queues() {
            views.extend(View::new(
                core.store.shard(shard)?,
                key,
                self.max_records,
                (ahead, &keys),
            ));
        }
        // Starting anywhere keeps one busy partition from starving the others.
        fastrand::shuffle(&mut views);
        windows.retain(|(partition, lane), _| {
            views.iter().any(|it| it.partition() == *partition && it.spans.contains_key(lane))
        });
        let mut tally = Tally {
            now: clock::now(),
            is_upkeep: self.max_records == 0,
            room_records: self.max_records,
            room_bytes: self.max_bytes,
            examined: 0,
            findings: Findings::default(),
            keys,
            arena: BytesMut::new(),
        };
        for priority in (0..=limits::HIGHEST_PRIORITY).rev() {
            views.iter_mut().try_for_each(|view| view.offer_ready(priority, &mut tally))?;
            views
                .iter_mut()
                .filter(|_| priority == 0)
                .try_for_each(|view| view.find_successors(&mut tally))?;
            views.iter_mut().try_for_each(|view| {
                view.take_due(Lane { priority, is_delayed: true }, windows, &mut tally)
            })?;
            views.iter_mut().try_for_each(|view| {
                view.take_plain(Lane { priority, is_delayed: false }, &mut tally)
            })?;
        }
        tally.findings.has_more |= !tally.is_upkeep && tally.is_over();
        let takes = views
            .into_iter()
            .filter(|view| view.take != Take::default())
            .map(|view| (view.partition(), view.into_take()));
        Ok(Findings { takes: takes.collect(), ..tally.findings })
    }
}
