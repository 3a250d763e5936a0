//! What the clients were told, and the check of that against what the nodes hold.

use std::collections::{BTreeMap, BTreeSet};

/// A partition and an offset.
pub type Place = (u64, u64);
/// A writer, and a number that rises with each of its records.
pub type Id = (u64, u64);

#[derive(Clone, Debug, Default)]
pub struct History {
    pub acknowledged: Vec<(Place, Id)>,
    pub refused: BTreeSet<Id>,
    /// Those whose writer went on without knowing the outcome. They may turn up later, or never.
    pub abandoned: BTreeSet<Id>,
    /// By any reader, group member or worker.
    pub seen: Vec<(Place, Id)>,
    /// Records that a node did not have, after another had acknowledged them.
    pub missed: Vec<Place>,
    /// Errors that no fault explains.
    pub odd_answers: Vec<String>,
    /// Each with its attempt.
    pub delivered: Vec<(Place, u64)>,
    pub settled: Vec<(Place, u64)>,
    /// What the group's member got.
    pub polled: BTreeSet<Place>,
    /// By partition.
    pub committed: BTreeMap<u64, u64>,
    /// The last acknowledged value of each key in the compacted stream.
    pub table: BTreeMap<u64, u64>,
    /// How many records compaction said it had removed.
    pub compacted: u64,
}

/// What each node gives at the end.
#[derive(Clone, Debug, Default)]
pub struct Contents {
    pub replicas: Vec<BTreeMap<Place, Id>>,
    pub cursors: Vec<Vec<u64>>,
    /// What the router has made.
    pub copies: Vec<Vec<Id>>,
    pub tables: Vec<BTreeMap<u64, u64>>,
}

impl History {
    /// For each kind of violation, the first instance.
    pub fn check(&self, contents: &Contents) -> BTreeMap<&'static str, String> {
        let mut found = BTreeMap::new();
        let mut note = |kind, is_so: bool, what: &dyn std::fmt::Debug| {
            _ = is_so.then(|| found.entry(kind).or_insert_with(|| format!("{what:?}")).len())
        };
        note("odd answer", !self.odd_answers.is_empty(), &self.odd_answers.first());
        let mut values = BTreeMap::new();
        for (place, id) in self
            .acknowledged
            .iter()
            .chain(&self.seen)
            .copied()
            .chain(contents.replicas.iter().flat_map(|it| it.clone()))
        {
            note("two values", *values.entry(place).or_insert(id) != id, &place);
        }
        let delivered: BTreeSet<_> = self.delivered.iter().map(|(place, _)| place).collect();
        for (node, records) in contents.replicas.iter().enumerate() {
            let (mut ids, mut last) = (BTreeSet::new(), BTreeMap::new());
            for (place, id) in records {
                let is_new = ids.insert(id);
                note("doubled", !is_new, &(node, id));
                note("refused but stored", self.refused.contains(id), &(node, id));
                note("never delivered", !delivered.contains(place), &(node, place));
                if is_new && !self.abandoned.contains(id) {
                    note("reordered", last.insert((place.0, id.0), id.1) > Some(id.1), &(node, id));
                }
            }
            values.iter().for_each(|(place, id)| {
                note("lost", !ids.contains(id) || !records.contains_key(place), &(node, place, id))
            });
        }
        for (node, (copies, records)) in contents.copies.iter().zip(&contents.replicas).enumerate()
        {
            let mut ids = BTreeSet::new();
            copies.iter().for_each(|id| note("routed twice", !ids.insert(id), &(node, id)));
            records.values().for_each(|id| note("never routed", !ids.contains(id), &(node, id)));
        }
        for (node, table) in contents.tables.iter().enumerate() {
            for (key, value) in &self.table {
                note("compacted away", table.get(key) < Some(value), &(node, key, value));
            }
        }
        for (cursors, records) in contents.cursors.iter().zip(&contents.replicas) {
            for place in records.keys().filter(|it| it.1 < cursors[it.0 as usize]) {
                note("never polled", !self.polled.contains(place), place);
            }
        }
        let mut settled = BTreeMap::new();
        self.settled.iter().for_each(|(place, attempt)| {
            note("returned after its ack", settled.insert(place, attempt).is_some(), place)
        });
        let mut attempts = BTreeSet::new();
        for delivery @ (place, attempt) in &self.delivered {
            note(
                "returned after its ack",
                settled.get(place).is_some_and(|acked| attempt > acked),
                delivery,
            );
            note("two leases", !attempts.insert(delivery), delivery);
        }
        self.missed.iter().for_each(|place| note("stale read", true, place));
        for (cursors, (partition, committed)) in contents
            .cursors
            .iter()
            .flat_map(|it| self.committed.iter().map(move |commit| (it, commit)))
        {
            note("commit undone", cursors[*partition as usize] < *committed, partition);
        }
        found
    }
}
