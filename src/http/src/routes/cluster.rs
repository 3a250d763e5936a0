//! The cluster's nodes and shards.

use axum::Json;
use mq_actors::{Broker, NodeStatus, ReplicaStatus, ShardStatus};
use mq_api::{
    ClusterHealth, ClusterStatus, NewNode, NodeInfo, NodeState, RemoveNodeQuery, ReplicaState,
    ShardCount, ShardInfo, ShardReplica, ShardState, build,
};
use mq_gateway::Caller;
use mq_model::{ClusterCommand, NodeId, Standing};

use super::{Answer, State};
use crate::{
    app::App,
    error::ApiError,
    extract::{JsonBody, NoQuery, NodePath, Query},
};

fn name_of(id: NodeId, nodes: &[NodeStatus]) -> Option<String> {
    nodes.iter().find(|it| it.def.id == id).map(|it| it.def.name.to_string())
}

fn problem_of(node: &NodeStatus, status: &mq_actors::ClusterStatus) -> Option<String> {
    let relayed = |name| format!("the link to it is cut, so it is reached through {name}");
    let mut replicas = status.shards.iter().flat_map(|it| &it.replicas);
    match &node.failure {
        Some(cause) if node.is_lost => {
            Some(match replicas.any(|it| it.node == node.def.id && it.is_wanted) {
                true => format!("{cause}; there are too few other nodes to take all its replicas"),
                false => format!("{cause}; its replicas go to other nodes"),
            })
        }
        Some(cause) => Some(cause.clone()),
        None if node.is_full => Some("its disk is full".to_owned()),
        None => node.relay.and_then(|id| name_of(id, &status.nodes)).map(relayed),
    }
}

fn describe_node(
    node @ NodeStatus { def, is_up, .. }: &NodeStatus,
    status: &mq_actors::ClusterStatus,
) -> NodeInfo {
    let shards = &status.shards;
    build!(NodeInfo {
        node_id: def.name.to_string(),
        state: match def.standing {
            Standing::Leaving => NodeState::Leaving,
            _ if !is_up => NodeState::Down,
            Standing::Draining => NodeState::Draining,
            Standing::Active => NodeState::Up,
        },
        url: def.url.clone(),
        address: def.address.clone(),
        rack: def.rack.as_ref().map(ToString::to_string),
        replicas: shards.iter().flat_map(|it| &it.replicas).filter(|it| it.node == def.id).count()
            as u32,
        leads: shards.iter().filter(|it| it.leader == Some(def.id)).count() as u32,
        problem: problem_of(node, status),
    })
}

fn describe_shard(shard: &ShardStatus, nodes: &[NodeStatus]) -> ShardInfo {
    let name = |id| name_of(id, nodes);
    let replica = |it: &ReplicaStatus| {
        let state = match it.progress {
            _ if !it.is_wanted => ReplicaState::Leaving,
            None => ReplicaState::Down,
            Some((true, _)) if it.is_voter => ReplicaState::Whole,
            Some(_) => ReplicaState::CatchingUp,
        };
        build!(ShardReplica {
            node_id: name(it.node).unwrap_or_default(),
            state,
            applied_index: it.progress.map(|(_, index)| index)
        })
    };
    build!(ShardInfo {
        shard: shard.id.0,
        state: match shard.leader {
            _ if shard.is_starting => ShardState::Starting,
            None => ShardState::Leaderless,
            Some(_) if shard.is_stalled => ShardState::Stalled,
            Some(_) if shard.is_under_replicated() => ShardState::UnderReplicated,
            Some(_) => ShardState::Ok,
        },
        leader: shard.leader.and_then(name),
        preferred_leader: shard.preferred_leader.and_then(name),
        term: shard.term,
        elections: shard.elections,
        partitions: shard.partitions,
        replicas: shard.replicas.iter().map(replica).collect(),
    })
}

/// `None` on one node.
pub fn describe_cluster(broker: &Broker) -> Option<ClusterStatus> {
    let status = broker.cluster().status()?;
    let nodes: Vec<_> = status.nodes.iter().map(|it| describe_node(it, &status)).collect();
    let shards: Vec<_> = status.shards.iter().map(|it| describe_shard(it, &status.nodes)).collect();
    let partitions =
        |state| shards.iter().filter(|it| it.state == state).map(|it| it.partitions).sum();
    let is_in_place = |it: &ShardInfo| {
        // After a forced removal, it stays under-replicated with nothing left to move.
        matches!(it.state, ShardState::Ok | ShardState::UnderReplicated)
            && it.replicas.iter().all(|replica| replica.state == ReplicaState::Whole)
    };
    let is_going = |it: &NodeInfo| {
        it.state == NodeState::Leaving || it.state == NodeState::Draining && it.leads > 0
    };
    Some(build!(ClusterStatus {
        cluster_id: Some(format!("{:016x}", status.cluster)),
        settled: shards.iter().all(is_in_place) && !nodes.iter().any(is_going),
        under_replicated_partitions: partitions(ShardState::UnderReplicated),
        leaderless_partitions: partitions(ShardState::Leaderless),
        nodes,
        shards,
    }))
}

pub fn health(broker: &Broker) -> Option<ClusterHealth> {
    let ClusterStatus { nodes, shards, .. } = describe_cluster(broker)?;
    let (members, count) = (nodes.iter().filter(|it| it.state != NodeState::Leaving), |state| {
        shards.iter().filter(|it| it.state == state).count() as u32
    });
    Some(build!(ClusterHealth {
        nodes: members.clone().count() as u32,
        nodes_up: members.filter(|it| it.state != NodeState::Down).count() as u32,
        under_replicated_shards: count(ShardState::UnderReplicated),
        leaderless_shards: count(ShardState::Leaderless),
        stalled_shards: count(ShardState::Stalled),
    }))
}

fn describe(app: &App) -> Json<ClusterStatus> {
    let mut status =
        describe_cluster(&app.broker).unwrap_or_else(|| build!(ClusterStatus { settled: true }));
    status.node_id = app.settings.node_id.clone();
    Json(status)
}

/// Describe the nodes, and each shard's leader and replicas.
///
/// It answers even without a majority. One node has no `cluster_id`, and lists nothing.
#[utoipa::path(get, path = "/v1/cluster", tag = "cluster", responses((status = 200, description = "As this node sees it", body = ClusterStatus)))]
pub async fn get_cluster(app: State, _: NoQuery) -> Json<ClusterStatus> {
    describe(&app)
}

/// Add a node that is running, or end its drain.
#[utoipa::path(post, path = "/v1/cluster/nodes", tag = "cluster", request_body = NewNode, responses((status = 200, description = "It is recorded; replicas move until `settled`", body = ClusterStatus)))]
pub async fn add_node(
    app: State,
    caller: Caller,
    _: NoQuery,
    JsonBody(node): JsonBody<NewNode>,
) -> Answer<Json<ClusterStatus>> {
    let address =
        parse_peer(&node.address).map_err(|flaw| ApiError::invalid(format!("address: {flaw}")))?;
    app.broker.cluster().add_node(&address, caller.author(&node)).await?;
    Ok(describe(&app))
}

async fn change(
    app: &App,
    caller: &Caller,
    command: ClusterCommand,
) -> Answer<Json<ClusterStatus>> {
    caller.gateway.broker.cluster().change(command, caller.author(&())).await?;
    Ok(describe(app))
}

/// Move a node's replicas to the others, and forget it. If it is running, it then stops.
///
/// Without `force`, it is refused if fewer nodes would be up than the records need replicas.
#[utoipa::path(delete, path = "/v1/cluster/nodes/{node}", tag = "cluster", params(RemoveNodeQuery), responses((status = 200, description = "It is recorded; replicas move until `settled`", body = ClusterStatus)))]
pub async fn remove_node(
    app: State,
    caller: Caller,
    NodePath(name): NodePath,
    Query(query): Query<RemoveNodeQuery>,
) -> Answer<Json<ClusterStatus>> {
    app.broker
        .cluster()
        .remove_node(name, query.force == Some(true), caller.author(&query))
        .await?;
    Ok(describe(&app))
}

/// Call off the removal of a node that is still leaving.
#[utoipa::path(post, path = "/v1/cluster/nodes/{node}/cancel-removal", tag = "cluster", responses((status = 200, description = "It is recorded; replicas move until `settled`", body = ClusterStatus)))]
pub async fn cancel_removal(
    app: State,
    caller: Caller,
    NodePath(name): NodePath,
    _: NoQuery,
) -> Answer<Json<ClusterStatus>> {
    change(&app, &caller, ClusterCommand::CancelRemoval(name)).await
}

/// Move a node's leaders away, and those of its replicas that other nodes can take.
#[utoipa::path(post, path = "/v1/cluster/nodes/{node}/drain", tag = "cluster", responses((status = 200, description = "It is recorded; replicas move until `settled`", body = ClusterStatus)))]
pub async fn drain_node(
    app: State,
    caller: Caller,
    NodePath(name): NodePath,
    _: NoQuery,
) -> Answer<Json<ClusterStatus>> {
    change(&app, &caller, ClusterCommand::Drain(name)).await
}

/// Spread the replicas evenly over the nodes.
#[utoipa::path(post, path = "/v1/cluster/rebalance", tag = "cluster", responses((status = 200, description = "It is recorded; replicas move until `settled`", body = ClusterStatus)))]
pub async fn rebalance(app: State, caller: Caller, _: NoQuery) -> Answer<Json<ClusterStatus>> {
    change(&app, &caller, ClusterCommand::Rebalance).await
}

/// Raise the number of data shards. New partitions go to the new ones first, and no partition moves.
///
/// It is refused while two nodes are down whose replicas have not been rebuilt. No shard is ever removed.
#[utoipa::path(put, path = "/v1/cluster/shards", tag = "cluster", request_body = ShardCount,
    responses((status = 200, description = "It is recorded; the new shards start until `settled`", body = ClusterStatus)))]
pub async fn set_shards(
    app: State,
    caller: Caller,
    _: NoQuery,
    JsonBody(count): JsonBody<ShardCount>,
) -> Answer<Json<ClusterStatus>> {
    let command = ClusterCommand::SetDataShards(count.data_shards);
    app.broker.cluster().change(command, caller.author(&count)).await?;
    Ok(describe(&app))
}

/// A host and a port. It is not looked up yet, since the node may not exist.
pub fn parse_peer(text: &str) -> Result<String, String> {
    let url = reqwest::Url::parse(&format!("mq://{}", text.trim())).ok().filter(|url| {
        text.len() <= 260
            && url.path().is_empty()
            && url.username().is_empty()
            && url.query().or(url.fragment()).is_none()
    });
    let address = url.and_then(|url| {
        Some(format!(
            "{}:{}",
            url.host_str()?.to_ascii_lowercase(),
            url.port().filter(|port| *port > 0)?
        ))
    });
    address.ok_or_else(|| {
        "give the host and the port of a node's --cluster-listen, as in mq-1.example:9111"
            .to_owned()
    })
}
