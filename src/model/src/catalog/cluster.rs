//! The nodes of a cluster, and the commands that change them.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Catalog;
use crate::{Name, NodeId, Refusal, Reply, RowKey, ShardId, limits};

/// Every shard has this many replicas, if there are the nodes. A stream can ask for more.
const LEAST_REPLICAS: u32 = 3;
const MOST_NODES: usize = 250;
const MOST_NODES_IN_FORMAT_1: usize = 15;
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
    /// They have been down for so long that their replicas go to the others.
    #[serde(default)]
    pub lost: BTreeSet<NodeId>,
    /// The shards that have been added and take no partitions yet, each with its first voters.
    #[serde(default)]
    pub starting: BTreeMap<ShardId, BTreeSet<NodeId>>,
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
        /// Whether replicas move to it. It is unset only in logs of format 1.
        #[serde(default)]
        takes_share: bool,
        /// The member that had its name before it was asked who it is. It takes no other's place.
        #[serde(default)]
        replaces: Option<NodeId>,
    },
    Drain(Name),
    /// However few nodes that leaves.
    Remove(Name),
    Forget(NodeId),
    Rebalance,
    /// Unless too few nodes would be left, not counting those that are `down`.
    RemoveIfSpare {
        name: Name,
        down: BTreeSet<NodeId>,
    },
    CancelRemoval(Name),
    MarkLost(NodeId),
    MarkBack(NodeId),
    /// Adds data shards until there are so many.
    SetDataShards(u32),
    /// A shard that was added has committed its first commands.
    Started(ShardId),
}

impl ClusterMap {
    /// Those that are not leaving.
    pub fn members(&self) -> impl Iterator<Item = &NodeDef> {
        self.nodes.values().filter(|it| it.standing != Standing::Leaving)
    }

    /// The catalog's too.
    pub fn shards(&self) -> impl Iterator<Item = ShardId> + use<> {
        (0..self.keepers.len() as u32).map(ShardId)
    }

    pub fn data_shards(&self) -> u32 {
        self.keepers.len() as u32 - 1
    }

    pub fn is_keeper(&self, shard: ShardId, node: NodeId) -> bool {
        self.keepers.get(shard.0 as usize).is_some_and(|it| it.contains(&node))
    }

    fn add_shards(&mut self, total: u32) -> Result<(), Refusal> {
        Refusal::check_range("data_shards", total.into(), 1..=limits::DATA_SHARDS.into())?;
        if total < self.data_shards() {
            return Err(Refusal::Invalid(format!(
                "the cluster has {} data shards, and none can be taken away",
                self.data_shards()
            )));
        }
        self.keepers.resize(total as usize + 1, BTreeSet::new());
        Ok(())
    }

    pub fn member(&self, name: &Name) -> Result<&NodeDef, Refusal> {
        self.members()
            .find(|it| it.name == *name)
            .ok_or_else(|| Refusal::NodeNotFound(name.clone()))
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
        Ok(())
    }

    /// A request to admit a node may be committed after that node has lost its data again.
    fn check_is_latest(&self, node: &NodeDef, replaces: Option<NodeId>) -> Result<(), Refusal> {
        match self.member(&node.name) {
            Ok(it) if it.id != node.id && Some(it.id) != replaces => Err(Refusal::NodeConflict(
                format!("another node '{}' has joined meanwhile; retry", node.name),
            )),
            _ => Ok(()),
        }
    }

    fn check_size(&self, most: usize) -> Result<(), Refusal> {
        match self.members().count() <= most {
            true => Ok(()),
            false => Err(Refusal::NodeConflict(format!(
                "a cluster has at most {most} nodes; remove one first"
            ))),
        }
    }

    fn cancel_removal(&mut self, name: &Name) -> Result<(), Refusal> {
        match Vec::from_iter(self.nodes.values().filter(|it| it.name == *name).cloned()).as_slice()
        {
            // It is kept already, or has been replaced by a node of its name.
            _ if self.member(name).is_ok() => Ok(()),
            [] => Err(Refusal::NodeNotFound(name.clone())),
            [node] => {
                self.nodes.entry(node.id).and_modify(|it| it.standing = Standing::Active);
                self.admit(node.clone(), true).and_then(|()| self.check_size(MOST_NODES))
            }
            _ => Err(Refusal::NodeConflict(format!(
                "the node that '{name}' has replaced is still leaving too; retry when that is gone"
            ))),
        }
    }

    fn check_is_spare(
        &self,
        name: &Name,
        down: &BTreeSet<NodeId>,
        needed: u32,
    ) -> Result<(), Refusal> {
        let id = self.member(name)?.id;
        match self.members().filter(|it| it.id != id && !down.contains(&it.id)).count() {
            left if left >= needed as usize => Ok(()),
            left => Err(Refusal::NodeConflict(format!(
                "without '{name}', {left} of the nodes would be up, and the records need {needed} replicas; add a node first, or force the removal"
            ))),
        }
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
        if self
            .cluster()
            .is_some_and(|map| map.members().filter(|it| !map.lost.contains(&it.id)).count() >= 5)
        {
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
            let new =
                Vec::from_iter(map.shards().filter(|it| map.keepers[it.0 as usize].is_empty()));
            map.place(&wanted, &may_move);
            map.starting.extend(new.into_iter().map(|it| (it, map.keepers[it.0 as usize].clone())));
            dirty.insert(RowKey::Cluster);
        }
    }

    pub(super) fn change_cluster(
        &mut self,
        command: ClusterCommand,
        dirty: &mut BTreeSet<RowKey>,
    ) -> Result<Reply, Refusal> {
        let mut map = self.cluster.clone();
        let moves_all = matches!(
            command,
            ClusterCommand::Rebalance
                | ClusterCommand::Admit { takes_share: true, .. }
                | ClusterCommand::CancelRemoval(_)
                | ClusterCommand::MarkBack(_)
        );
        match (command, &mut map) {
            (ClusterCommand::Found { node, shards, awaited }, _) => {
                let keepers = vec![[node.id].into(); shards as usize];
                map = Some(ClusterMap {
                    nodes: [(node.id, node)].into(),
                    keepers,
                    removed: Vec::new(),
                    awaited,
                    lost: BTreeSet::new(),
                    starting: BTreeMap::new(),
                });
            }
            (_, None) => return Err(Refusal::NotClustered),
            (ClusterCommand::Formed, Some(map)) => map.awaited = 0,
            (ClusterCommand::Admit { node, by_operator, takes_share, replaces }, Some(map)) => {
                if takes_share {
                    map.check_is_latest(&node, replaces)?;
                }
                map.admit(node, by_operator)?;
                map.check_size(if takes_share { MOST_NODES } else { MOST_NODES_IN_FORMAT_1 })?
            }
            (ClusterCommand::Drain(name), Some(map)) => map.retire(&name, Standing::Draining)?,
            (ClusterCommand::Remove(name), Some(map)) => map.retire(&name, Standing::Leaving)?,
            (ClusterCommand::RemoveIfSpare { name, down }, Some(map)) => {
                let needed =
                    self.wanted_replicas().into_iter().skip(1).fold(LEAST_REPLICAS, u32::max);
                map.retire(&name, Standing::Leaving)?;
                self.cluster().map_or(Ok(()), |it| it.check_is_spare(&name, &down, needed))?
            }
            (ClusterCommand::CancelRemoval(name), Some(map)) => map.cancel_removal(&name)?,
            (ClusterCommand::MarkLost(id), Some(map)) => {
                map.lost.extend(map.nodes.contains_key(&id).then_some(id))
            }
            (ClusterCommand::MarkBack(id), Some(map)) => _ = map.lost.remove(&id),
            // Its removal has been called off meanwhile.
            (ClusterCommand::Forget(id), Some(map)) if map.members().any(|it| it.id == id) => {}
            (ClusterCommand::Forget(id), Some(map)) => {
                map.lost.remove(&id);
                map.removed.extend(map.nodes.remove(&id).map(|it| it.id));
                map.removed.drain(..map.removed.len().saturating_sub(REMEMBERED_REMOVALS));
            }
            (ClusterCommand::SetDataShards(total), Some(map)) => map.add_shards(total)?,
            (ClusterCommand::Started(shard), Some(map)) => _ = map.starting.remove(&shard),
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
