//! Taking turns between keys, for `fair_by_key`.
//!
//! A search of a fair queue gives entries to the records that are due, however few are wanted, and offers
//! only those that had one already. The keys then come round in the order of their hashes, across all partitions.

use std::collections::HashMap;

use mq_model::queue::{Entries, NO_KEY, Slot};
use mq_store::StoreError;
use serde::{Deserialize, Serialize};

use super::{search::Tally, view::View};

/// A record's place in a search: how many of its key come before it, and how far that key is after the last one served.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Turn {
    round: u32,
    distance: u64,
    key: u64,
    priority: u8,
}

/// The key that was served last, for each priority.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct LastKeys(HashMap<u8, u64>);

impl LastKeys {
    pub fn note(&mut self, served: impl Iterator<Item = Turn>) {
        self.0.extend(served.map(|it| (it.priority, it.key)));
    }
}

/// What the searches of all partitions have to know.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Turns {
    pub last_keys: LastKeys,
    /// It is kept only if there is a limit for each key.
    in_flight: HashMap<u64, u32>,
}

impl Turns {
    pub fn add_in_flight(&mut self, keys: &[(u64, u32)]) {
        keys.iter().for_each(|(key, count)| *self.in_flight.entry(*key).or_default() += count);
    }

    /// How many more of `key` may go out. A `limit` of 0 is none.
    pub fn room(&self, key: u64, limit: u32) -> u32 {
        match limit == 0 || key == NO_KEY {
            true => u32::MAX,
            false => limit.saturating_sub(self.in_flight.get(&key).copied().unwrap_or(0)),
        }
    }

    /// The next `wanted` of one priority in one queue, in their order.
    pub fn next(
        &self,
        (entries, priority): (&Entries, u8),
        (wanted, limit): (usize, u32),
        is_free: impl Fn(&Slot) -> bool + Copy,
    ) -> Vec<(Turn, Slot)> {
        let last_key = self.last_keys.0.get(&priority).copied().unwrap_or(0);
        let of_key = |key: u64| {
            let distance = key.wrapping_sub(last_key).wrapping_sub(1);
            let turns = (0..self.room(key, limit)).map(move |round| Turn {
                round,
                distance,
                key,
                priority,
            });
            turns.zip(entries.ready_of_key(priority, key).filter(is_free))
        };
        let (mut found, mut open) = (Vec::new(), Vec::new());
        for mut rest in entries.ready_keys(priority, last_key).map(of_key) {
            if found.len() == wanted {
                break;
            }
            if let Some(first) = rest.next() {
                found.push(first);
                open.push(rest);
            }
        }
        while found.len() < wanted && !open.is_empty() {
            open.retain_mut(|rest| rest.next().map(|it| found.push(it)).is_some());
        }
        found.truncate(wanted);
        found
    }
}

/// Offers what is ready at one priority in fair queues, turn by turn.
pub(super) fn offer(
    views: &mut [View<'_>],
    priority: u8,
    tally: &mut Tally,
) -> Result<(), StoreError> {
    let mut all = Vec::new();
    for (index, view) in views.iter_mut().enumerate() {
        all.extend(
            view.turns
                .remove(&priority)
                .into_iter()
                .flatten()
                .map(|(turn, slot)| (turn, index, slot)),
        );
    }
    all.sort_unstable();
    let (mut chosen, mut slots) = (HashMap::new(), vec![Vec::new(); views.len()]);
    for (turn, index, slot) in all {
        let (turns, limit) = (&mut tally.keys.turns, views[index].limit_per_key());
        // A key may lie in several partitions, and have records of several priorities.
        if chosen.len() < tally.room_records && turns.room(turn.key, limit) > 0 {
            turns.add_in_flight((limit > 0).then_some((turn.key, 1)).as_slice());
            chosen.insert((views[index].partition(), slot), turn);
            slots[index].push(slot);
        }
    }
    let first = tally.findings.candidates.len();
    views.iter_mut().zip(slots).try_for_each(|(view, slots)| view.offer(&slots, tally))?;
    let offered = &mut tally.findings.candidates[first..];
    offered.iter_mut().for_each(|it| it.turn = chosen.get(&(it.partition, it.slot)).copied());
    offered.sort_by_key(|it| it.turn);
    Ok(())
}
