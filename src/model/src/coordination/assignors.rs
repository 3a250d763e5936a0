//! How the coordinator divides a group's partitions among its members.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{TopicId, TopicPartitions};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Assignor {
    /// As evenly as the subscriptions allow, and moving few partitions.
    #[default]
    Uniform,
    /// Each topic by itself, so that a member gets the same numbers of topics that are alike.
    Range,
}

/// For each topic, how many partitions it has, and the indexes of the members that read it.
pub(super) type Readers = BTreeMap<TopicId, (u32, Vec<usize>)>;

impl Assignor {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Uniform => "uniform",
            Self::Range => "range",
        }
    }

    /// Gives each member's partitions. `before` are those that each was last given.
    pub(super) fn assign(
        self,
        topics: &Readers,
        before: &[&TopicPartitions],
    ) -> Vec<TopicPartitions> {
        let owners = match self {
            Self::Uniform => uniform(topics, before),
            Self::Range => range(topics),
        };
        let mut all = vec![TopicPartitions::new(); before.len()];
        owners.into_iter().for_each(|(partition, member)| _ = all[member].insert(partition));
        all
    }
}

type Owners = BTreeMap<(TopicId, u32), usize>;

fn range(topics: &Readers) -> Owners {
    let of_topic = |(topic, (count, readers)): (&TopicId, &(u32, Vec<usize>))| {
        let owner = |it: u32| readers[it as usize * readers.len() / *count as usize];
        Vec::from_iter((0..*count).map(|it| ((*topic, it), owner(it))))
    };
    topics.iter().flat_map(of_topic).collect()
}

fn uniform(topics: &Readers, before: &[&TopicPartitions]) -> Owners {
    let (mut owners, mut loads) = (Owners::new(), vec![0_usize; before.len()]);
    for (member, partitions) in before.iter().enumerate() {
        let may_keep = |(topic, number): &&(TopicId, u32)| {
            topics.get(topic).is_some_and(|(count, readers)| {
                number < count && readers.binary_search(&member).is_ok()
            })
        };
        for partition in partitions.iter().filter(may_keep) {
            loads[member] += usize::from(*owners.entry(*partition).or_insert(member) == member);
        }
    }
    // Free partitions are dealt first, since that may be enough. Each later move evens the loads, so they end.
    let mut may_move = false;
    loop {
        let mut has_moved = false;
        for (topic, (count, readers)) in topics {
            let mut by_load = BTreeSet::from_iter(readers.iter().map(|it| (loads[*it], *it)));
            for partition in (0..*count).map(|it| (*topic, it)) {
                let Some(&(least, lightest)) = by_load.first() else { break };
                let old = owners.get(&partition).copied();
                if old.is_some_and(|it| !may_move || loads[it] <= least + 1) {
                    continue;
                }
                owners.insert(partition, lightest);
                for (member, step) in old.map(|it| (it, -1)).into_iter().chain([(lightest, 1)]) {
                    by_load.remove(&(loads[member], member));
                    loads[member] = loads[member].saturating_add_signed(step);
                    by_load.insert((loads[member], member));
                }
                has_moved = true;
            }
        }
        if std::mem::replace(&mut may_move, true) && !has_moved {
            return owners;
        }
    }
}
