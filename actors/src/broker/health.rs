//! How the broker is doing.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use mq_model::ShardId;
use mq_store::{DiskUsage, Finding, Shard, ShardStats};

use super::Broker;
use crate::Component;

/// A write to a log that takes this long is stuck.
const LONGEST_WRITE: Duration = Duration::from_secs(3);
const TREND_STEP: Duration = Duration::from_secs(2);
const TREND_SPAN: Duration = Duration::from_secs(10 * 60);

/// The free bytes of the last few minutes.
#[derive(Debug, Default)]
pub(super) struct DiskTrend(VecDeque<(Instant, u64)>);

impl DiskTrend {
    pub fn add(&mut self, now: Instant, free_bytes: u64) {
        if self.0.back().is_none_or(|(at, _)| now - *at >= TREND_STEP) {
            self.0.pop_front_if(|(at, _)| now - *at > TREND_SPAN);
            self.0.push_back((now, free_bytes));
        }
    }

    /// How long until publishes are refused, if the disk goes on filling as it has.
    fn seconds_left(&self, disk: DiskUsage) -> f64 {
        let room = disk.free_bytes.saturating_sub(disk.min_free_bytes) as f64;
        match (self.0.front(), self.0.back()) {
            _ if disk.is_full => 0.0,
            (Some((start, before)), Some((end, after))) if before > after => {
                room * (*end - *start).as_secs_f64() / (before - after) as f64
            }
            _ => f64::INFINITY,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Health {
    pub disk: DiskUsage,
    /// Infinite while the disk is not filling.
    pub seconds_until_full: f64,
    pub findings: Vec<Finding>,

    /// Why the last request to the archive failed, if it did.
    pub archive_failure: Option<String>,
    /// Why each shard that has stopped did so.
    pub failures: Vec<String>,
    /// For how long a write to some shard's log has been stuck.
    pub stuck_for: Option<Duration>,
    /// The actors that kept crashing.
    pub parked: Vec<String>,
    pub restarts: u64,
}

#[derive(Clone, Debug)]
pub struct ShardFigures {
    pub shard: ShardId,
    pub commands: u64,
    pub stats: Arc<ShardStats>,
    pub checkpoints: u64,
    pub compacted_records: u64,
    pub scrubbed_bytes: u64,
    pub dedup_entries: u64,
    pub dedup_evicted: u64,
    pub dedup_disk_bytes: u64,
}

/// Health, warnings and figures of this node.
#[derive(Clone, Copy)]
pub struct Monitor<'a> {
    pub(crate) broker: &'a Broker,
}

impl Monitor<'_> {
    pub fn health(self) -> Health {
        let (store, disk) = (&self.broker.core().store, self.broker.core().store.disk_usage());
        Health {
            disk,
            seconds_until_full: self.broker.0.disk_trend.lock().seconds_left(disk),
            findings: store.findings(),

            archive_failure: store.archive_failure(),
            failures: store.shards().iter().filter_map(|it| it.failure()).collect(),
            stuck_for: store
                .shards()
                .iter()
                .filter_map(|it| it.stats().writing_since.lock().map(|since| since.elapsed()))
                .max()
                .filter(|it| *it >= LONGEST_WRITE),
            parked: self.broker.0.root.parked(),
            restarts: self.broker.0.root.restarts(),
        }
    }

    /// The actors that exist now.
    pub fn disk_usage(self) -> mq_store::DiskUsage {
        self.broker.core().store.disk_usage()
    }

    pub fn components(self) -> Vec<Component> {
        let inner = &self.broker.0;
        let mut all = vec![
            inner.control.describe(),
            inner.indexer.describe(),
            inner.catalog.describe(),
            inner.ledger.describe(),
            inner.audit.describe(),
            inner.janitor.describe(),
            inner.transactions.describe(),
            inner.compactor.describe(),
            inner.eraser.describe(),
            inner.archiver.describe(),
            inner.scrubber.describe(),
        ];
        all.extend(
            [
                inner.partitions.describe(),
                inner.groups.describe(),
                inner.coordinators.describe(),
                inner.subscriptions.describe(),
                inner.flows.describe(),
            ]
            .concat(),
        );
        all
    }

    /// Of the shards that this node has.
    pub fn shard_figures(self) -> Vec<ShardFigures> {
        let figures = |shard: &Arc<Shard>| {
            let dedup_disk_bytes = shard.spilled_bytes();
            let (stats, state) = (shard.stats(), &shard.applied().state);
            ShardFigures {
                shard: shard.id(),
                commands: stats.commands.load(Relaxed),
                stats: Arc::clone(stats),
                checkpoints: stats.checkpoints.load(Relaxed),
                compacted_records: stats.compacted_records.load(Relaxed),
                scrubbed_bytes: stats.scrubbed_bytes.load(Relaxed),
                dedup_entries: state.dedup_entries() as u64,
                dedup_evicted: state.dedup_evicted(),
                dedup_disk_bytes,
            }
        };
        self.broker.core().store.shards().iter().map(figures).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_left_follows_the_last_ten_minutes_alone() {
        let (mut trend, start) = (DiskTrend::default(), Instant::now());
        let disk = DiskUsage { free_bytes: 5000, min_free_bytes: 1000, ..DiskUsage::default() };
        (0..600).for_each(|second| {
            trend.add(start + Duration::from_secs(second), 11_000 - 10 * second)
        });
        assert_eq!(trend.seconds_left(disk), 400.0);
        (600..1300).for_each(|second| trend.add(start + Duration::from_secs(second), 5000));
        assert_eq!(trend.seconds_left(disk), f64::INFINITY);
    }
}
