//! Who is in a consumer group, and which member reads which partition of one stream.
//!
//! This is not durable: members come back by polling. What must last, the fence on each
//! partition, is in its [`crate::Cursor`]. Times are milliseconds on any clock that never steps.

use std::collections::BTreeMap;

use crate::{Refusal, limits};

#[derive(Clone, Debug, Default)]
pub struct Membership {
    /// When each member's lease ends.
    leases: BTreeMap<String, u64>,
    owners: Vec<Option<String>>,
    is_balanced: bool,
}

impl Membership {
    /// Admits a consumer, or renews its lease.
    pub fn renew(&mut self, consumer: &str, until_ms: u64) -> Result<(), Refusal> {
        if let Some(lease) = self.leases.get_mut(consumer) {
            *lease = until_ms;
            return Ok(());
        }
        if self.leases.len() >= limits::GROUP_MEMBERS {
            return Err(Refusal::Invalid(format!(
                "the group has the most members allowed, {}; reuse a consumer_id",
                limits::GROUP_MEMBERS
            )));
        }
        self.leases.insert(consumer.to_owned(), until_ms);
        self.is_balanced = false;
        Ok(())
    }

    pub fn leave(&mut self, consumer: &str) {
        self.is_balanced &= self.leases.remove(consumer).is_none();
    }

    /// Drops the members whose lease has ended and deals out the partitions. Gives the partitions
    /// whose owner changed, which are as few as an even share allows.
    pub fn settle(&mut self, now_ms: u64, partitions: usize) -> Vec<u32> {
        let members = self.leases.len();
        self.leases.retain(|_, until_ms| *until_ms > now_ms);
        if self.is_balanced && self.leases.len() == members && self.owners.len() >= partitions {
            return Vec::new();
        }
        self.is_balanced = true;
        self.owners.resize(partitions.max(self.owners.len()), None);
        let owners = self.balanced_owners();
        let moved = (0..).zip(owners.iter().zip(&self.owners)).filter(|(_, (new, old))| new != old);
        let moved = moved.map(|(partition, _)| partition).collect();
        self.owners = owners;
        moved
    }

    fn balanced_owners(&self) -> Vec<Option<String>> {
        let mut held: BTreeMap<&String, Vec<usize>> =
            self.leases.keys().map(|id| (id, Vec::new())).collect();
        let mut free = Vec::new();
        for (partition, owner) in self.owners.iter().enumerate() {
            owner
                .as_ref()
                .and_then(|owner| held.get_mut(owner))
                .unwrap_or(&mut free)
                .push(partition);
        }
        // The larger shares go to those who already hold the most.
        let mut members: Vec<_> = held.into_iter().collect();
        members.sort_by_key(|(_, held)| std::cmp::Reverse(held.len()));
        let (partitions, count) = (self.owners.len(), members.len());
        let share = |rank: usize| partitions / count + usize::from(rank < partitions % count);
        for (rank, (_, held)) in members.iter_mut().enumerate() {
            free.extend(held.drain(share(rank).min(held.len())..));
        }
        let mut owners = vec![None; partitions];
        for (rank, (member, held)) in members.into_iter().enumerate() {
            let given = free.split_off(free.len() - (share(rank) - held.len()));
            for partition in held.into_iter().chain(given) {
                owners[partition] = Some(member.clone());
            }
        }
        owners
    }

    pub fn size(&self) -> usize {
        self.leases.len()
    }

    pub fn has_member(&self, consumer: &str) -> bool {
        self.leases.contains_key(consumer)
    }

    pub fn owner(&self, partition: u32) -> Option<&str> {
        self.owners.get(partition as usize)?.as_deref()
    }

    pub fn partitions_of(&self, consumer: &str) -> impl Iterator<Item = u32> {
        let owners = (0..).zip(&self.owners);
        owners
            .filter(move |(_, owner)| owner.as_deref() == Some(consumer))
            .map(|(partition, _)| partition)
    }

    /// Each member, and when its lease ends.
    pub fn members(&self) -> impl Iterator<Item = (&str, u64)> {
        self.leases.iter().map(|(consumer, until_ms)| (consumer.as_str(), *until_ms))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(group: &Membership) -> Vec<usize> {
        group.members().map(|(consumer, _)| group.partitions_of(consumer).count()).collect()
    }

    #[test]
    fn shares_stay_even_and_only_the_partitions_that_must_move_do() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let partitions = rng.usize(1..20);
            let mut group = Membership::default();
            group.settle(0, partitions);
            for _ in 0..50 {
                let consumer = format!("c{}", rng.u8(..8));
                let held: Vec<_> = group.partitions_of(&consumer).collect();
                if group.has_member(&consumer) {
                    group.leave(&consumer);
                    assert_eq!(group.settle(0, partitions), held, "seed {seed}");
                } else {
                    group.renew(&consumer, 1).unwrap();
                    let moved = group.settle(0, partitions);
                    assert_eq!(
                        moved,
                        group.partitions_of(&consumer).collect::<Vec<_>>(),
                        "seed {seed}"
                    );
                    assert_eq!(moved.len(), partitions / shares(&group).len(), "seed {seed}");
                }
                let shares = shares(&group);
                if let (Some(least), Some(most)) = (shares.iter().min(), shares.iter().max()) {
                    assert!(
                        most - least <= 1 && shares.iter().sum::<usize>() == partitions,
                        "seed {seed}"
                    );
                }
            }
        }
    }

    #[test]
    fn a_member_whose_lease_ends_loses_its_partitions() {
        let mut group = Membership::default();
        group.renew("slow", 100).unwrap();
        group.settle(0, 1);
        group.renew("live", 500).unwrap();
        assert_eq!(group.settle(99, 1), [0_u32; 0]);
        assert_eq!(group.settle(100, 1), [0]);
        assert_eq!(group.owner(0), Some("live"));
    }
}
