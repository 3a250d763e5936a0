//! Which nodes should keep each shard, and which should lead it.

use std::collections::{BTreeMap, BTreeSet};

use super::cluster::{ClusterMap, NodeDef, Standing};
use crate::NodeId;

impl ClusterMap {
    /// The lowest is preferred, for a replica and as a leader.
    fn rank(&self, node: &NodeDef) -> (bool, Standing) {
        (self.lost.contains(&node.id), node.standing)
    }

    /// The node that should lead each shard, so that all lead about as many.
    pub fn leaders(&self) -> Vec<Option<NodeId>> {
        let mut led = BTreeMap::<NodeId, u32>::new();
        let choose = |keepers: &BTreeSet<NodeId>| {
            let nodes = keepers.iter().filter_map(|id| self.nodes.get(id));
            let chosen =
                nodes.min_by_key(|it| (self.rank(it), led.get(&it.id).copied(), &it.name))?.id;
            *led.entry(chosen).or_default() += 1;
            Some(chosen)
        };
        self.keepers.iter().map(choose).collect()
    }

    /// How badly `node` suits a shard that does not have it: its [`Self::rank`], how many of the
    /// shard's other replicas are in its rack, and how many shards it has.
    fn cost(&self, shard: usize, node: &NodeDef) -> ((bool, Standing), usize, usize) {
        let others = self.keepers[shard].iter().filter_map(|id| self.nodes.get(id));
        let neighbours = others.filter(|it| it.rack.is_some() && it.rack == node.rack).count();
        (
            self.rank(node),
            neighbours,
            self.keepers[1..].iter().filter(|it| it.contains(&node.id)).count(),
        )
    }

    fn best_for(&self, shard: usize) -> Option<&NodeDef> {
        self.members()
            .filter(|it| !self.keepers[shard].contains(&it.id))
            .min_by_key(|it| (self.cost(shard, it), &it.name))
    }

    /// Gives each shard its replicas. One is moved to even out the load only if it `may_move`.
    pub(super) fn place(&mut self, wanted: &[u32], may_move: &[bool]) {
        let members: BTreeSet<_> = self.members().map(|it| it.id).collect();
        self.keepers.iter_mut().for_each(|keepers| keepers.retain(|id| members.contains(id)));
        for (shard, wanted) in wanted.iter().map(|it| *it as usize).enumerate() {
            while self.keepers[shard].len() > wanted {
                let worst = self.keepers[shard]
                    .iter()
                    .copied()
                    .max_by_key(|id| self.cost(shard, &self.nodes[id]));
                self.keepers[shard].retain(|id| Some(*id) != worst);
            }
            while let Some(id) =
                self.best_for(shard).map(|it| it.id).filter(|_| self.keepers[shard].len() < wanted)
            {
                self.keepers[shard].insert(id);
            }
        }
        while (0..wanted.len()).filter(|shard| self.improve(*shard, may_move[*shard])).count() > 0 {
        }
    }

    /// Swaps one of a shard's keepers for a better node, and says whether there was one.
    fn improve(&mut self, shard: usize, may_move: bool) -> bool {
        let mut keepers = Vec::from_iter(self.keepers[shard].iter().copied());
        keepers.sort_by_key(|id| std::cmp::Reverse(self.cost(shard, &self.nodes[id])));
        keepers.into_iter().any(|old| {
            self.keepers[shard].remove(&old);
            let cost = |node| {
                let (rank, neighbours, load) = self.cost(shard, node);
                (rank, neighbours, if may_move { load } else { 0 })
            };
            let new = self
                .best_for(shard)
                .filter(|best| cost(best) < cost(&self.nodes[&old]))
                .map(|it| it.id);
            self.keepers[shard].insert(new.unwrap_or(old));
            new.is_some()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Catalog, ClusterCommand, Name};

    fn node(number: u64, racks: u64) -> NodeDef {
        let name = |prefix, number| Name::new("node", &format!("{prefix}{number}")).ok();
        NodeDef {
            number: 1,
            kafka_address: None,
            id: NodeId(number),
            name: name("n", number).expect("a name"),
            address: number.to_string(),
            url: String::new(),
            rack: number.checked_rem(racks).and_then(|rack| name("r", rack)),
            standing: Standing::Active,
        }
    }

    #[test]
    fn replicas_are_on_live_members_in_different_racks_and_even_once_a_node_has_joined() {
        for seed in 0..200 {
            let (mut rng, mut catalog, racks) =
                (fastrand::Rng::with_seed(seed), Catalog::default(), seed % 4);
            let mut change = |command| {
                let _ = catalog.change_cluster(command, &mut BTreeSet::new());
                catalog.cluster.clone().expect("a cluster")
            };
            change(ClusterCommand::Found { node: node(0, racks), shards: 7, awaited: 0 });
            for _ in 0..30 {
                let subject = node(rng.u64(..9), racks);
                let map = change(match rng.u8(..9) {
                    6 => ClusterCommand::MarkLost(subject.id),
                    7 => ClusterCommand::MarkBack(subject.id),
                    8 => ClusterCommand::CancelRemoval(subject.name),
                    0 => ClusterCommand::Remove(subject.name),
                    1 => ClusterCommand::Drain(subject.name),
                    _ => ClusterCommand::Admit {
                        node: subject,
                        by_operator: true,
                        takes_share: true,
                    },
                });
                let active: Vec<_> =
                    map.members().filter(|it| map.rank(it) == (false, Standing::Active)).collect();
                for keepers in &map.keepers[1..] {
                    assert_eq!(keepers.len(), map.members().count().min(3), "seed {seed}");
                    let used: Vec<_> =
                        active.iter().copied().filter(|it| keepers.contains(&it.id)).collect();
                    assert_eq!(used.len(), active.len().min(3), "seed {seed}");
                    let racks_of = |nodes: &[&NodeDef]| {
                        BTreeSet::from_iter(nodes.iter().map(|it| &it.rack)).len()
                    };
                    assert_eq!(racks_of(&used), racks_of(&active).min(3), "seed {seed}");
                }
            }
            let map = change(ClusterCommand::Admit {
                node: node(9, racks),
                by_operator: false,
                takes_share: true,
            });
            let active = map.members().filter(|it| map.rank(it) == (false, Standing::Active));
            let loads: BTreeSet<_> = active
                .map(|it| map.keepers[1..].iter().filter(|all| all.contains(&it.id)).count())
                .collect();
            assert!(
                racks > 1
                    || loads
                        .last()
                        .zip(loads.first())
                        .is_some_and(|(most, least)| most - least <= 1),
                "seed {seed}: {loads:?}"
            );
        }
    }
}
