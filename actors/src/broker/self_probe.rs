//! The built-in probe: a record is written, synced and read back, and each of this node's shards
//! commits once.

use std::{
    sync::Weak,
    time::{Duration, Instant},
};

use futures_util::future::try_join_all;
use mq_model::{
    Append, Command, Durability, Internal, Offset, Reply, ShardId, TestResult, TestStatus,
    format::{BodyBuilder, Payload, Record},
};
use mq_store::clock;
use serde_json::json;

use super::{Broker, Inner, Monitor};
use crate::{Activity, BrokerError, partition::Publish};

const DEADLINE: Duration = Duration::from_secs(5);
/// The probe runs at least this often while it fails, so that a recovery shows soon.
const WHILE_FAILING: Duration = Duration::from_secs(1);
const TARGET: &str = "probe:mq.self";

pub(super) async fn run(broker: Weak<Inner>, interval: Duration) {
    while let Some(broker) = broker.upgrade().map(Broker).filter(|broker| !broker.is_stopping()) {
        let (message_id, at, started) =
            (format!("mq-test-{}", uuid::Uuid::new_v4()), clock::now(), Instant::now());
        let (status, last_step) =
            match tokio::time::timeout(2 * DEADLINE, broker.test_itself(&message_id)).await {
                Ok(Ok(true)) if started.elapsed() <= DEADLINE => (TestStatus::Ok, None),
                Ok(Ok(true)) => (TestStatus::Late, Some("read back".to_owned())),
                Ok(Ok(false)) => (TestStatus::Corrupt, Some("read back".to_owned())),
                Ok(Err(error)) => (TestStatus::Missing, Some(error.to_string())),
                Err(_) => (TestStatus::Missing, Some("a shard did not commit".to_owned())),
            };
        let latency_us =
            (status != TestStatus::Missing).then(|| started.elapsed().as_micros() as u64);
        let before = broker.0.self_test.lock().replace(TestResult {
            status,
            at,
            message_id,
            latency_us,
            last_step: last_step.clone(),
        });
        if before.map_or(TestStatus::Ok, |it| it.status) != status && !broker.is_stopping() {
            let (action, outcome) = if status == TestStatus::Ok {
                ("probe.recover", "ok")
            } else {
                ("probe.fail", "failed")
            };
            let activity = Activity {
                outcome,
                code: Some(status.as_str()),
                ..Activity::of_broker(action, None, TARGET.to_owned())
            };
            let _ = tokio::time::timeout(
                DEADLINE,
                broker
                    .audit()
                    .record(activity.to_entry(at, &json!({"detail": {"last_step": last_step}}))),
            )
            .await;
        }
        drop(broker);
        tokio::time::sleep(if status == TestStatus::Ok {
            interval
        } else {
            interval.min(WHILE_FAILING)
        })
        .await;
    }
}

impl Monitor<'_> {
    /// The last result of the built-in probe, unless that is off.
    pub fn self_test(self) -> Option<TestResult> {
        self.broker.0.self_test.lock().clone()
    }
}

impl Broker {
    async fn test_itself(&self, id: &str) -> Result<bool, BrokerError> {
        let (core, key) = (&self.0.core, Internal::SelfProbe.key());
        let offset = self
            .append_internal(
                Internal::SelfProbe,
                &Record { payload: Payload::Text(id.as_bytes()), ..Record::default() },
            )
            .await?;
        try_join_all(
            core.store.data_shards().iter().map(|shard| core.propose(shard.id(), Command::Ping)),
        )
        .await?;
        let read = core
            .on_disk(ShardId::CATALOG, move |shard| shard.fetch(key, &[offset], u64::MAX))
            .await?;
        Ok(read.iter().flatten().any(|record| record.content().payload.as_bytes() == id.as_bytes()))
    }

    pub(crate) async fn append_internal(
        &self,
        log: Internal,
        record: &Record<'_>,
    ) -> Result<Offset, BrokerError> {
        let (shard, key, mut body) = (ShardId::CATALOG, log.key(), BodyBuilder::new(None, 0));
        if self.0.core.with_partition((shard, key), |_| ()).is_err() {
            self.0.core.propose(shard, Command::PutPartition(key, Box::new(log.spec()))).await?;
        }
        body.push(record);
        let (append, durability) =
            (Append { body: body.finish(), ..Append::default() }, Durability::Quorum);
        let mailbox = self.0.partitions.get(key, || format!("internal:{}", log.spec().stream));
        match mailbox
            .ask(append.body.bytes.len(), |answer| Publish {
                memory: Default::default(),
                shard,
                key,
                append,
                durability,
                answer,
            })
            .await?
        {
            Reply::Appended(appended) => Ok(appended.placement(0).offset),
            _ => Err(BrokerError::unanswered()),
        }
    }
}
