//! Prometheus metrics. No label holds a user's text.

use mq_actors::{Broker, ShardFigures};
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{
        MetricType,
        counter::{ConstCounter, Counter},
        gauge::ConstGauge,
    },
    registry::Registry,
};

pub struct Metrics {
    registry: Registry,
    pub published_records: Counter,
    pub published_bytes: Counter,
    pub read_records: Counter,
    pub signals: Counter,
    pub slow_listeners: Counter,
}

impl Metrics {
    pub fn new(broker: Broker) -> Self {
        let mut registry = Registry::with_prefix("mq");
        let mut counter = |name: &str, help: &str| {
            let counter = Counter::default();
            registry.register(name, help, counter.clone());
            counter
        };
        let published_records = counter("published_records", "Records stored");
        let published_bytes = counter("published_bytes", "Payload bytes stored");
        let read_records = counter("read_records", "Records given to readers");
        let signals = counter("signals", "Signals sent");
        let slow_listeners =
            counter("slow_listeners", "Signal listeners told that they were dropped");
        registry.register_collector(Box::new(BrokerCollector(broker)));
        Self { registry, published_records, published_bytes, read_records, signals, slow_listeners }
    }

    pub fn render(&self) -> String {
        let mut text = String::new();
        // Writing to a string can't fail.
        let _ = prometheus_client::encoding::text::encode(&mut text, &self.registry);
        text
    }
}

/// Reads the figures that the broker keeps anyway, when it is scraped.
struct BrokerCollector(Broker);

impl std::fmt::Debug for BrokerCollector {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("BrokerCollector")
    }
}

type ShardMetric = (&'static str, &'static str, MetricType, fn(&ShardFigures) -> u64);

const SHARD_METRICS: [ShardMetric; 13] = [
    ("deliveries", "Deliveries leased.", MetricType::Counter, |it| it.queues.delivered),
    ("acked_records", "Deliveries acknowledged.", MetricType::Counter, |it| it.queues.acked),
    ("expired_records", "Records whose TTL ended in a queue.", MetricType::Counter, |it| {
        it.queues.expired
    }),
    ("dead_lettered_records", "Records given up on.", MetricType::Counter, |it| {
        it.queues.dead_lettered
    }),
    (
        "lost_records",
        "Records removed before a subscription settled them.",
        MetricType::Counter,
        |it| it.queues.lost,
    ),
    ("in_flight", "Deliveries that are leased.", MetricType::Gauge, |it| it.in_flight),
    ("routed_records", "Copies made by routers.", MetricType::Counter, |it| it.routed),
    ("commands", "Commands committed.", MetricType::Counter, |it| it.commands),
    ("log_syncs", "Syncs of the command log.", MetricType::Counter, |it| it.syncs),
    ("checkpoints", "Checkpoints saved.", MetricType::Counter, |it| it.checkpoints),
    (
        "dedup_evicted",
        "Dedup entries forgotten before their window ended.",
        MetricType::Counter,
        |it| it.dedup_evicted,
    ),
    ("dedup_entries", "Dedup entries in memory.", MetricType::Gauge, |it| it.dedup_entries),
    ("stored_bytes", "Size of the records that exist.", MetricType::Gauge, |it| it.stored_bytes),
];

impl Collector for BrokerCollector {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> std::fmt::Result {
        let (health, shards) = (self.0.health(), self.0.shard_figures());
        let restarts = encoder.encode_descriptor(
            "actor_restarts",
            "Actors restarted after a crash.",
            None,
            MetricType::Counter,
        )?;
        ConstCounter::new(health.restarts).encode(restarts)?;
        let free = encoder.encode_descriptor(
            "disk_free_bytes",
            "Free space on the data volume.",
            None,
            MetricType::Gauge,
        )?;
        ConstGauge::new(health.disk.free_bytes).encode(free)?;
        for (name, help, kind, figure) in SHARD_METRICS {
            let mut family = encoder.encode_descriptor(name, help, None, kind)?;
            for shard in &shards {
                let labels = [("shard", shard.shard.0)];
                match (kind, family.encode_family(&labels)?) {
                    (MetricType::Counter, metric) => {
                        ConstCounter::new(figure(shard)).encode(metric)?
                    }
                    (_, metric) => ConstGauge::new(figure(shard)).encode(metric)?,
                }
            }
        }
        Ok(())
    }
}
