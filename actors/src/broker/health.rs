//! How the broker is doing.

use std::sync::atomic::Ordering::Relaxed;

use mq_model::{ShardId, queue::Totals};
use mq_store::{DiskUsage, Finding, Shard};

use super::Broker;

#[derive(Clone, Debug)]
pub struct Health {
    pub disk: DiskUsage,
    pub findings: Vec<Finding>,
    /// Why each shard that has stopped did so.
    pub failures: Vec<String>,
    /// The actors that kept crashing.
    pub parked: Vec<String>,
    pub restarts: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct ShardFigures {
    pub shard: ShardId,
    pub commands: u64,
    pub syncs: u64,
    pub checkpoints: u64,
    pub dedup_entries: u64,
    pub dedup_evicted: u64,
    pub stored_bytes: u64,
    /// Of the subscriptions that exist.
    pub queues: Totals,
    pub in_flight: u64,
    /// By the routers that exist.
    pub routed: u64,
}

impl Broker {
    pub fn health(&self) -> Health {
        let store = &self.0.core.store;
        Health {
            disk: store.disk_usage(),
            findings: store.findings(),
            failures: store.shards().iter().filter_map(Shard::failure).collect(),
            parked: self.0.root.parked(),
            restarts: self.0.root.restarts(),
        }
    }

    pub fn shard_figures(&self) -> Vec<ShardFigures> {
        let figures = |shard: &Shard| {
            let (stats, state) = (shard.stats(), &shard.applied().state);
            ShardFigures {
                shard: shard.id(),
                commands: stats.commands.load(Relaxed),
                syncs: stats.syncs.load(Relaxed),
                checkpoints: stats.checkpoints.load(Relaxed),
                dedup_entries: state.dedup_entries() as u64,
                dedup_evicted: state.dedup_evicted(),
                stored_bytes: state.partitions().map(|partition| partition.bytes()).sum(),
                queues: state.queues().fold(Totals::default(), |sum, queue| sum + queue.totals()),
                in_flight: state.queues().map(|queue| u64::from(queue.entries().in_flight())).sum(),
                routed: state
                    .partitions()
                    .flat_map(|it| it.flow_cursors())
                    .map(|cursor| cursor.totals.copied)
                    .sum(),
            }
        };
        self.0.core.store.shards().iter().map(figures).collect()
    }
}
