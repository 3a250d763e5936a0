//! Which nodes should keep each shard, and which should lead it.

use std::collections::{BTreeMap, BTreeSet};

use super::cluster::{ClusterMap, NodeDef, Standing};
use crate::NodeId;

/// A node's [`ClusterMap::rank`], how many of a shard's other replicas are in its rack, and how many
/// data shards it has. The lowest suits the shard best.
type Cost = ((bool, Standing), usize, usize);

/// A node that could lead `shard`, if its leader so far took the shard of the step `before`.
struct Step {
    node: NodeId,
    shard: usize,
    before: Option<usize>,
}

impl ClusterMap {
    /// The lowest is preferred, for a replica and as a leader.
    fn rank(&self, node: &NodeDef) -> (bool, Standing) {
        (self.lost.contains(&node.id), node.standing)
    }

    /// The keepers that may lead, by name.
    fn candidates(&self, keepers: &BTreeSet<NodeId>) -> Vec<NodeId> {
        let mut nodes = Vec::from_iter(keepers.iter().filter_map(|id| self.nodes.get(id)));
        nodes.sort_by_key(|it| (self.rank(it), &it.name));
        let best = nodes.iter().take_while(|it| self.rank(it) == self.rank(nodes[0]));
        best.map(|it| it.id).collect()
    }

    /// The node that should lead each shard, so that the data shards are spread as evenly as their
    /// replicas allow. Each goes to the least busy node that a chain of hand-overs can reach.
    pub fn leaders(&self) -> Vec<Option<NodeId>> {
        let candidates = Vec::from_iter(self.keepers.iter().map(|it| self.candidates(it)));
        let mut leaders = vec![None; candidates.len()];
        let mut led = BTreeMap::<NodeId, Vec<usize>>::new();
        for shard in 1..candidates.len() {
            let (mut steps, mut seen, mut next) = (Vec::new(), BTreeSet::new(), 0);
            let mut offer = |steps: &mut Vec<Step>, shard: usize, before| {
                let new = candidates[shard].iter().filter(|it| seen.insert(**it));
                steps.extend(new.map(|&node| Step { node, shard, before }));
            };
            offer(&mut steps, shard, None);
            while let Some(&Step { node, .. }) = steps.get(next) {
                led.get(&node)
                    .into_iter()
                    .flatten()
                    .for_each(|it| offer(&mut steps, *it, Some(next)));
                next += 1;
            }
            let mut at = (0..steps.len()).min_by_key(|it| led.get(&steps[*it].node).map(Vec::len));
            while let Some(&Step { node, shard, before }) = at.map(|it| &steps[it]) {
                if let Some(old) = leaders[shard].replace(node) {
                    led.entry(old).or_default().retain(|it| *it != shard);
                }
                led.entry(node).or_default().push(shard);
                at = before;
            }
        }
        // The catalog's work comes on top of that.
        leaders[0] = candidates[0].iter().copied().min_by_key(|it| led.get(it).map(Vec::len));
        leaders
    }

    /// Gives each shard its replicas. One is moved to even out the load only if it `may_move`.
    pub(super) fn place(&mut self, wanted: &[u32], may_move: &[bool]) {
        let members: BTreeSet<_> = self.members().map(|it| it.id).collect();
        self.keepers.iter_mut().for_each(|keepers| keepers.retain(|id| members.contains(id)));
        let mut loads = BTreeMap::new();
        self.keepers[1..].iter().flatten().for_each(|id| *loads.entry(*id).or_default() += 1);

        let mut placer = Placer { map: self, loads };
        (0..).zip(wanted).for_each(|(shard, wanted)| placer.resize(shard, *wanted as usize));
        while (0..wanted.len()).filter(|it| placer.improve(*it, may_move[*it])).count() > 0 {}
    }
}

struct Placer<'a> {
    map: &'a mut ClusterMap,
    /// How many data shards each node keeps.
    loads: BTreeMap<NodeId, usize>,
}

impl Placer<'_> {
    fn add(&mut self, shard: usize, node: NodeId) {
        self.map.keepers[shard].insert(node);
        *self.loads.entry(node).or_default() += usize::from(shard > 0);
    }

    fn remove(&mut self, shard: usize, node: NodeId) {
        self.map.keepers[shard].remove(&node);
        *self.loads.entry(node).or_default() -= usize::from(shard > 0);
    }

    fn cost(&self, shard: usize, id: NodeId) -> Cost {
        let (map, node) = (&*self.map, &self.map.nodes[&id]);
        let others = map.keepers[shard].iter().filter(|_| node.rack.is_some());
        let neighbours = others.filter(|it| map.nodes[it].rack == node.rack).count();
        (map.rank(node), neighbours, self.loads.get(&id).copied().unwrap_or(0))
    }

    fn best_for(&self, shard: usize) -> Option<NodeId> {
        let others = self.map.members().filter(|it| !self.map.keepers[shard].contains(&it.id));
        others.min_by_key(|it| (self.cost(shard, it.id), &it.name)).map(|it| it.id)
    }

    fn resize(&mut self, shard: usize, wanted: usize) {
        while self.map.keepers[shard].len() > wanted
            && let Some(&worst) =
                self.map.keepers[shard].iter().max_by_key(|it| self.cost(shard, **it))
        {
            self.remove(shard, worst);
        }
        while self.map.keepers[shard].len() < wanted
            && let Some(best) = self.best_for(shard)
        {
            self.add(shard, best);
        }
    }

    /// Swaps one of a shard's keepers for a better node, and says whether there was one.
    fn improve(&mut self, shard: usize, may_move: bool) -> bool {
        let mut keepers = Vec::from_iter(self.map.keepers[shard].iter().copied());
        keepers.sort_by_key(|id| std::cmp::Reverse(self.cost(shard, *id)));
        keepers.into_iter().any(|old| {
            self.remove(shard, old);
            let cost = |node| {
                let (rank, neighbours, load) = self.cost(shard, node);
                (rank, neighbours, if may_move { load } else { 0 })
            };
            let new = self.best_for(shard).filter(|best| cost(*best) < cost(old));
            self.add(shard, new.unwrap_or(old));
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
                        replaces: None,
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
                replaces: None,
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

    #[test]
    fn a_late_request_to_admit_a_node_does_not_push_out_its_successor() {
        let mut catalog = Catalog::default();
        let mut change = |command| catalog.change_cluster(command, &mut BTreeSet::new());
        let admit = |id| ClusterCommand::Admit {
            node: NodeDef { id: NodeId(id), ..node(0, 0) },
            by_operator: false,
            takes_share: true,
            replaces: Some(NodeId(0)),
        };
        change(ClusterCommand::Found { node: node(0, 0), shards: 2, awaited: 0 }).unwrap();
        change(admit(2)).unwrap();
        change(admit(1)).unwrap_err();
        let members = catalog.cluster().expect("a cluster").members().map(|it| it.id);
        assert_eq!(Vec::from_iter(members), [NodeId(2)]);
    }

    #[test]
    fn each_node_of_a_new_cluster_keeps_and_leads_its_share_of_the_shards() {
        for (nodes, racks) in [(3, 0), (4, 0), (6, 3), (7, 0), (12, 0), (12, 3), (50, 0), (50, 5)] {
            let mut catalog = Catalog::default();
            let mut change =
                |command| catalog.change_cluster(command, &mut BTreeSet::new()).unwrap();
            change(ClusterCommand::Found { node: node(0, racks), shards: 2, awaited: nodes });
            for number in 1..nodes.into() {
                let node = node(number, racks);
                change(ClusterCommand::Admit {
                    node,
                    by_operator: false,
                    takes_share: true,
                    replaces: None,
                });
            }
            change(ClusterCommand::SetDataShards(2 * nodes));
            let map = catalog.cluster.expect("a cluster");
            let leaders = map.leaders();
            for id in map.nodes.keys() {
                let kept = map.keepers[1..].iter().filter(|it| it.contains(id)).count();
                let led = leaders[1..].iter().filter(|it| **it == Some(*id)).count();
                assert_eq!((kept, led), (6, 2), "{nodes} nodes in {racks} racks");
            }
        }
    }
}
