//! The nodes of a cluster, and which of them should keep each shard's records.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Catalog;
use crate::{Name, NodeId, Refusal, Reply, RowKey, ShardId};

/// Every shard has this many replicas, if there are the nodes. A stream can ask for more.
const LEAST_REPLICAS: u32 = 3;
const MOST_NODES: usize = 15;
const REMEMBERED_REMOVALS: usize = 100;

/// The first is preferred for a replica.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Standing {
    #[default]
    Active,
    /// It leads nothing, and keeps only the replicas that no other node can take.
    Draining,
    /// It is forgotten once no shard counts its vote.
    Leaving,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeDef {
    pub id: NodeId,
    pub name: Name,
    /// Where the other nodes reach it.
    pub address: String,
    /// Where clients do.
    pub url: String,
    pub rack: Option<Name>,
    pub standing: Standing,
    /// Its broker id for Kafka clients, which the cluster gives it, and where they reach it.
    pub number: u32,
    pub kafka_address: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterMap {
    pub nodes: BTreeMap<NodeId, NodeDef>,
    /// By shard. Each shard's leader moves its Raft voters towards these.
    pub keepers: Vec<BTreeSet<NodeId>>,
    pub removed: Vec<NodeId>,
    /// A new cluster serves nothing until this many nodes have joined. After that it is 0.
    pub awaited: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ClusterCommand {
    Found {
        node: NodeDef,
        shards: u32,
        awaited: u32,
    },
    Formed,
    /// Adds a node, or updates one. Only an operator's command ends a drain.
    Admit {
        node: NodeDef,
        by_operator: bool,
    },
    Drain(Name),
    Remove(Name),
    Forget(NodeId),
    Rebalance,
}

impl ClusterMap {
    /// Those that are not leaving.
    pub fn members(&self) -> impl Iterator<Item = &NodeDef> {
        self.nodes.values().filter(|it| it.standing != Standing::Leaving)
    }

    pub fn member(&self, name: &Name) -> Result<&NodeDef, Refusal> {
        self.members()
            .find(|it| it.name == *name)
            .ok_or_else(|| Refusal::NodeNotFound(name.clone()))
    }

    /// The node that should lead each shard, so that all lead about as many.
    pub fn leaders(&self) -> Vec<Option<NodeId>> {
        let mut led = BTreeMap::<NodeId, u32>::new();
        let choose = |keepers: &BTreeSet<NodeId>| {
            let nodes = keepers.iter().filter_map(|id| self.nodes.get(id));
            let chosen =
                nodes.min_by_key(|it| (it.standing, led.get(&it.id).copied(), &it.name))?.id;
            *led.entry(chosen).or_default() += 1;
            Some(chosen)
        };
        self.keepers.iter().map(choose).collect()
    }

    fn admit(&mut self, mut node: NodeDef, by_operator: bool) -> Result<(), Refusal> {
        let conflict = |message| Err(Refusal::NodeConflict(message));
        let known = self.nodes.get(&node.id).map(|it| it.standing);
        if self.removed.contains(&node.id) || known == Some(Standing::Leaving) {
            return conflict(format!(
                "node '{}' has been removed; empty its data directory to add it again",
                node.name
            ));
        }
        node.standing = known.filter(|_| !by_operator).unwrap_or_default();
        let highest = self.nodes.values().map(|it| it.number).max().unwrap_or(0);
        node.number = self.member(&node.name).map_or(highest + 1, |it| it.number);
        for other in self
            .nodes
            .values_mut()
            .filter(|it| it.id != node.id && it.standing != Standing::Leaving)
        {
            match (other.name == node.name, other.address == node.address) {
                // It has lost its data, and comes back as another voter.
                (true, true) => other.standing = Standing::Leaving,
                (false, false) => {}
                _ => {
                    return conflict(format!(
                        "the cluster has node '{}' at {}; remove that first, or give this one another --node-id and address",
                        other.name, other.address
                    ));
                }
            }
        }
        self.nodes.insert(node.id, node);
        if self.members().count() > MOST_NODES {
            return conflict(format!("a cluster has at most {MOST_NODES} nodes; remove one first"));
        }
        Ok(())
    }

    fn retire(&mut self, name: &Name, standing: Standing) -> Result<(), Refusal> {
        let id = self.member(name)?.id;
        self.nodes.entry(id).and_modify(|it| it.standing = standing);
        match self.members().any(|it| it.standing == Standing::Active) {
            true => Ok(()),
            false => Err(Refusal::NodeConflict(format!(
                "'{name}' is the last active node; add another first"
            ))),
        }
    }

    /// How badly `node` suits a shard that does not have it: its standing, how many of the
    /// shard's other replicas are in its rack, and how many shards it has.
    fn cost(&self, shard: usize, node: &NodeDef) -> (Standing, usize, usize) {
        let others = self.keepers[shard].iter().filter_map(|id| self.nodes.get(id));
        let neighbours = others.filter(|it| it.rack.is_some() && it.rack == node.rack).count();
        (
            node.standing,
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
    fn place(&mut self, wanted: &[u32], may_move: &[bool]) {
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
                let (standing, neighbours, load) = self.cost(shard, node);
                (standing, neighbours, if may_move { load } else { 0 })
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

impl Catalog {
    /// `None` on one node.
    pub fn cluster(&self) -> Option<&ClusterMap> {
        self.cluster.as_ref()
    }

    /// How many replicas each shard should have.
    pub fn wanted_replicas(&self) -> Vec<u32> {
        let mut wanted = vec![LEAST_REPLICAS; self.cluster().map_or(0, |it| it.keepers.len())];
        for def in self.all_streams().filter(|it| it.config.replicas > LEAST_REPLICAS) {
            for shard in &def.shards {
                wanted
                    .get_mut(shard.0 as usize)
                    .into_iter()
                    .for_each(|it| *it = def.config.replicas.max(*it));
            }
        }
        // Every request needs the catalog, so it outlasts as many failures as the cluster can.
        if self.node_count() >= 5 {
            wanted[ShardId::CATALOG.0 as usize] = 5;
        }
        wanted
    }

    pub fn node_count(&self) -> u32 {
        self.cluster().map_or(1, |it| it.members().count() as u32)
    }

    /// Checks the replicas that a stream asks for, or gives the default.
    pub fn replicas(&self, asked: Option<u32>) -> Result<u32, Refusal> {
        match (asked, self.node_count()) {
            (Some(asked), nodes) if asked > nodes => Err(Refusal::Invalid(format!(
                "replicas is {asked}, but this broker has {nodes} node{}; use at most {nodes}",
                if nodes == 1 { "" } else { "s" }
            ))),
            (asked, nodes) => Ok(asked.unwrap_or(nodes.min(LEAST_REPLICAS))),
        }
    }

    /// To be called when a stream that has or had `replicas` has changed.
    pub(super) fn follow_replicas(&mut self, replicas: u32, dirty: &mut BTreeSet<RowKey>) {
        if replicas > LEAST_REPLICAS {
            self.place_replicas(false, dirty);
        }
    }

    /// A shard that has no partition yet costs nothing to move.
    fn place_replicas(&mut self, moves_all: bool, dirty: &mut BTreeSet<RowKey>) {
        let (wanted, used): (_, BTreeSet<_>) = (
            self.wanted_replicas(),
            self.all_streams().flat_map(|def| def.shards.clone()).collect(),
        );
        let may_move: Vec<_> = (0..wanted.len() as u32)
            .map(|id| id > 0 && (moves_all || !used.contains(&ShardId(id))))
            .collect();
        if let Some(map) = &mut self.cluster {
            map.place(&wanted, &may_move);
            dirty.insert(RowKey::Cluster);
        }
    }

    pub(super) fn change_cluster(
        &mut self,
        command: ClusterCommand,
        dirty: &mut BTreeSet<RowKey>,
    ) -> Result<Reply, Refusal> {
        let (mut map, moves_all) = (self.cluster.clone(), command == ClusterCommand::Rebalance);
        match (command, &mut map) {
            (ClusterCommand::Found { node, shards, awaited }, _) => {
                let keepers = vec![[node.id].into(); shards as usize];
                map = Some(ClusterMap {
                    nodes: [(node.id, node)].into(),
                    keepers,
                    removed: Vec::new(),
                    awaited,
                });
            }
            (_, None) => return Err(Refusal::NotClustered),
            (ClusterCommand::Formed, Some(map)) => map.awaited = 0,
            (ClusterCommand::Admit { node, by_operator }, Some(map)) => {
                map.admit(node, by_operator)?
            }
            (ClusterCommand::Drain(name), Some(map)) => map.retire(&name, Standing::Draining)?,
            (ClusterCommand::Remove(name), Some(map)) => map.retire(&name, Standing::Leaving)?,
            (ClusterCommand::Forget(id), Some(map)) => {
                map.removed.extend(map.nodes.remove(&id).map(|it| it.id));
                map.removed.drain(..map.removed.len().saturating_sub(REMEMBERED_REMOVALS));
            }
            (ClusterCommand::Rebalance, _) => {}
        }
        if map != self.cluster || moves_all {
            self.cluster = map;
            self.place_replicas(moves_all, dirty);
        }
        Ok(Reply::Done)
    }

    pub(crate) fn set_cluster(&mut self, map: ClusterMap) {
        self.cluster = Some(map);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
    fn replicas_are_on_members_in_different_racks_and_even_after_a_rebalance() {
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
                let map = change(match rng.u8(..6) {
                    0 => ClusterCommand::Remove(subject.name),
                    1 => ClusterCommand::Drain(subject.name),
                    _ => ClusterCommand::Admit { node: subject, by_operator: true },
                });
                let active: Vec<_> =
                    map.members().filter(|it| it.standing == Standing::Active).collect();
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
            let map = change(ClusterCommand::Rebalance);
            let active = map.members().filter(|it| it.standing == Standing::Active);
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
