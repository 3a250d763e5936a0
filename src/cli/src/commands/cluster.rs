//! `mq cli cluster`.

use std::time::Duration;

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use mq_client::{Client, ClusterStatus, NodeInfo, NodeState, ReplicaState, ShardInfo, ShardState};
use tokio::time::Instant;

use super::confirm;
use crate::{
    output::{self, Output},
    values,
};

#[derive(Debug, Subcommand)]
pub enum ClusterCommand {
    /// Show the nodes, and each shard's leader and replicas
    Status(Wait),
    /// Add a node that runs with --cluster-listen, or end a node's drain
    Add {
        /// Its --cluster-listen address
        address: String,
        #[command(flatten)]
        wait: Wait,
    },
    /// Move a node's replicas to the others, and forget it
    Remove {
        /// Its --node-id
        node: String,
        /// Don't ask first
        #[arg(long, short)]
        yes: bool,
        /// Even if fewer nodes are then up than the records need replicas
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        wait: Wait,
    },
    /// Keep a node that is still being removed
    CancelRemoval {
        /// Its --node-id
        node: String,
        #[command(flatten)]
        wait: Wait,
    },
    /// Move a node's leaders away, and the replicas that other nodes can take
    Drain {
        /// Its --node-id
        node: String,
        #[command(flatten)]
        wait: Wait,
    },
    /// Spread the replicas evenly over the nodes
    Rebalance(Wait),
    /// Add data shards, which then get the new partitions
    Shards {
        /// How many there should be in all
        count: u32,
        #[command(flatten)]
        wait: Wait,
    },
}

#[derive(Debug, Args)]
pub struct Wait {
    /// Wait until every replica is whole and in its place, for at most this long
    #[arg(long, value_name = "DURATION", num_args = 0..=1, require_equals = true, default_missing_value = "1h", value_parser = values::duration)]
    wait: Option<Duration>,
}

impl ClusterCommand {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let (mut status, Wait { wait }) = match self {
            Self::Status(wait) => (client.cluster().await?, wait),
            Self::Add { address, wait } => (client.add_node(&address).await?, wait),
            Self::Drain { node, wait } => (client.drain_node(&node).await?, wait),
            Self::Shards { count, wait } => (client.set_data_shards(count).await?, wait),
            Self::Rebalance(wait) => (client.rebalance().await?, wait),
            Self::CancelRemoval { node, wait } => (client.cancel_node_removal(&node).await?, wait),
            Self::Remove { node, yes, force, wait } => {
                if !yes {
                    confirm(&format!("Remove node {} for good?", output::printable(&node)))?;
                }
                match force {
                    true => (client.force_remove_node(&node).await?, wait),
                    false => (client.remove_node(&node).await?, wait),
                }
            }
        };
        let started = Instant::now();
        while let Some(wait) = wait.filter(|_| !status.settled) {
            if started.elapsed() >= wait {
                output.show(&status, describe)?;
                bail!(
                    "the cluster has not settled yet; it goes on by itself while the nodes that it needs are up"
                );
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
            status = client.cluster().await?;
        }
        output.show(&status, describe)
    }
}

fn describe(status: &ClusterStatus) -> String {
    let Some(id) = &status.cluster_id else {
        return format!(
            "{} is one node. To make it a cluster, start it with --cluster-listen and --peers.",
            status.node_id
        );
    };
    let node = |it: &NodeInfo| {
        [
            it.node_id.clone(),
            it.state.to_string(),
            it.url.clone(),
            it.address.clone(),
            output::or_dash(it.rack.as_ref()),
            it.replicas.to_string(),
            it.leads.to_string(),
            it.problem.clone().unwrap_or_default(),
        ]
    };
    let shard = |it: &ShardInfo| {
        let replicas = it.replicas.iter().map(|replica| match replica.state {
            ReplicaState::Whole => replica.node_id.clone(),
            state => format!("{} ({state})", replica.node_id),
        });
        [
            it.shard.to_string(),
            it.state.to_string(),
            output::or_dash(it.leader.as_ref()),
            it.term.to_string(),
            it.partitions.to_string(),
            replicas.collect::<Vec<_>>().join(", "),
        ]
    };
    let count = |state| status.shards.iter().filter(|it| it.state == state).count() as u64;
    let stalled = count(ShardState::Stalled);
    let summary = match (count(ShardState::Leaderless), count(ShardState::UnderReplicated)) {
        (0, _) if stalled > 0 => format!("{} stalled", output::count(stalled, "shard")),
        (0, 0) if status.settled => "settled".to_owned(),
        (0, 0) => "moving replicas".to_owned(),
        (0, short) => format!("{} under-replicated", output::count(short, "shard")),
        (leaderless, _) => format!("{} without a leader", output::count(leaderless, "shard")),
    };
    format!(
        "Cluster {id}, as {} sees it: {} of {} up, {summary}.\n\n{}\n\n{}",
        status.node_id,
        status.nodes.iter().filter(|it| it.state != NodeState::Down).count(),
        output::count(status.nodes.len() as u64, "node"),
        output::table(
            ["NODE", "STATE", "URL", "ADDRESS", "RACK", "REPLICAS", "LEADS", "PROBLEM"],
            status.nodes.iter().map(node)
        ),
        output::table(
            ["SHARD", "STATE", "LEADER", "TERM", "PARTITIONS", "REPLICAS"],
            status.shards.iter().map(shard)
        ),
    )
}
