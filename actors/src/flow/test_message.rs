//! Test messages. A marked record takes the real path, and is looked for where it should arrive.

use std::{ops::ControlFlow, time::Duration};

use mq_model::{
    Author, CatalogCommand, Durability, FlowDef, NewRecord, Offset, PartitionKey, Probe,
    PublishBuilder, Steering, StreamDef, StreamName, Subject, Test, TestResult, TestStatus,
    format::{Headers, Record, Sender},
};
use mq_store::{Shard, StoreError, StoredRecord, clock};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{Arrival, screen::to_payload};
use crate::{Activity, Broker, BrokerError, Start, core::Core, query::Query};

fn is_same(sent: &[u8], arrived: &[u8]) -> bool {
    let parse = |bytes| serde_json::from_slice::<Value>(bytes).ok();
    sent == arrived || parse(sent).is_some_and(|it| Some(it) == parse(arrived))
}

impl Broker {
    /// Sends a test message and waits for it. It is late after its deadline, and missing after twice that.
    pub async fn run_test(&self, stream: &StreamName, test: &Test, principal: &str) -> TestResult {
        let (message_id, at, started) =
            (format!("mq-test-{}", uuid::Uuid::new_v4()), clock::now(), Instant::now());
        let (deadline, payload) = (
            Duration::from_millis(test.deadline_ms),
            test.payload.clone().unwrap_or_else(|| json!({"test": message_id}).to_string()),
        );
        let outcome = tokio::time::timeout(
            2 * deadline,
            self.send_and_expect(stream, test, (&message_id, &payload), principal),
        )
        .await;
        let latency = started.elapsed();
        let status = match &outcome {
            Ok(Ok(arrived)) => {
                // A service's answer has other content, which only `expect_payload` can check.
                let (record, own) = (arrived.content(), Some(&payload));
                let expected = test
                    .expect_payload
                    .as_ref()
                    .or(own.filter(|_| record.message_id == Some(&message_id)));
                match expected
                    .is_none_or(|json| is_same(&to_payload(json).0, record.payload.as_bytes()))
                {
                    false => TestStatus::Corrupt,
                    true if latency > deadline => TestStatus::Late,
                    true => TestStatus::Ok,
                }
            }
            _ => TestStatus::Missing,
        };
        let last_step = match outcome {
            _ if status == TestStatus::Ok => None,
            Ok(Err(error)) => Some(format!("not published: {error}")),
            _ => Some(self.last_step(stream, &message_id).await),
        };
        TestResult {
            status,
            at,
            message_id,
            latency_us: (status != TestStatus::Missing).then_some(latency.as_micros() as u64),
            last_step,
        }
    }

    async fn send_and_expect(
        &self,
        stream: &StreamName,
        test: &Test,
        (id, payload): (&str, &str),
        principal: &str,
    ) -> Result<StoredRecord, BrokerError> {
        let expected =
            self.stream(&StreamName { name: test.expect_stream.clone(), ..stream.clone() })?;
        let (stream, ends) =
            (self.stream(stream)?, self.records().resolve_each(&expected, None, Start::End).await?);
        let ((bytes, kind), mut buffer) = (to_payload(payload), Vec::new());
        let record = Record {
            payload: kind(&bytes),
            message_id: Some(id),
            correlation_id: Some(id),
            key: test.key.as_deref().map(str::as_bytes),
            record_type: test.record_type.as_deref(),
            headers: Headers::encode(
                test.headers.iter().map(|(name, value)| (name.as_str(), Some(value.as_bytes()))),
                &mut buffer,
            ),
            hidden: true,
            ..Record::default()
        };
        let mut builder = PublishBuilder::new(&stream.config, clock::now(), None, 0, 0)?
            .sent_by(Sender { principal, received_us: clock::now_us() }, None);
        builder.push(&NewRecord { record, ..NewRecord::default() })?;
        for batch in self.screen(&stream, builder.finish(), Arrival::Publish).await? {
            self.publish(&stream, batch, Durability::Quorum, Default::default()).await?;
        }
        self.await_record(&expected, ends, FindRecord { id: id.to_owned(), may_be_own_id: true })
            .await
    }

    /// Waits for the `sought` record, from the given offsets on. The caller must set a timeout.
    pub(crate) async fn await_record(
        &self,
        stream: &StreamDef,
        mut positions: Vec<(u32, Offset)>,
        sought: FindRecord,
    ) -> Result<StoredRecord, BrokerError> {
        let mut watch = self.records().watch(stream);
        while !watch.is_stopping() {
            let mut places = Vec::new();
            for (partition, from) in &positions {
                places.push(stream.locate(*partition).map(|(shard, key)| (shard, (key, *from)))?);
            }
            let answers = self.core().ask_all(places, sought.clone()).await?;
            for ((_, position), (found, next)) in positions.iter_mut().zip(answers) {
                if let Some(record) = found {
                    return Ok(record);
                }
                *position = next;
            }
            watch.changed(Instant::now() + Duration::from_secs(1)).await;
        }
        Err(StoreError::OutcomeUnknown("the broker is shutting down".into()).into())
    }

    async fn last_step(&self, stream: &StreamName, message_id: &str) -> String {
        let streams =
            self.with_catalog(|catalog| catalog.streams(&stream.tenant, None).cloned().collect());
        let history = self
            .messages()
            .history(&stream.tenant, streams, message_id.to_owned())
            .await
            .unwrap_or_default();
        let reached = history
            .steps
            .last()
            .map_or("not published".to_owned(), |it| format!("{} at {}", it.step, it.component));
        let waiting = history
            .fates
            .iter()
            .filter_map(|it| Some((&it.component, it.outcome.waiting_for.as_ref()?)));
        waiting.fold(reached, |text, (component, cause)| {
            format!("{text}; {component} is waiting: {cause}")
        })
    }

    /// Tells the test's webhook, if it has one.
    pub async fn report_test(
        &self,
        stream: &StreamName,
        probe: Option<&FlowDef>,
        test: &Test,
        result: &TestResult,
    ) {
        let Some(webhook) = &test.webhook else { return };
        let TestResult { status, message_id, last_step, .. } = result;
        let report = json!({
            "tenant": stream.tenant, "probe": probe.map(|it| &it.name), "stream": stream.name, "expect_stream": test.expect_stream,
            "status": status.as_str(), "message_id": message_id, "last_step": last_step,
        });
        let outcome = self.core().webhooks.post(webhook, report.to_string()).await;
        if let Err(cause) = outcome
            .and_then(|(status, _)| status.is_success().then_some(()).ok_or(status.to_string()))
        {
            tracing::warn!(%stream, cause, "a test's webhook was not told");
        }
    }

    /// A change of status is stored with its audit event, so it is reported once, across restarts too.
    pub(super) async fn run_probe(&self, def: &FlowDef, probe: &Probe) -> TestResult {
        let stream = def.stream(&def.routes.source);
        let result = self.run_test(&stream, &probe.test, "mq.probe").await;
        if result.status != probe.turning_point.as_ref().map_or(TestStatus::Ok, |it| it.status)
            && !self.is_stopping()
        {
            let (action, outcome) = if result.status == TestStatus::Ok {
                ("probe.recover", "ok")
            } else {
                ("probe.fail", "failed")
            };
            let activity = Activity {
                outcome,
                code: Some(result.status.as_str()),
                ..Activity::of_broker(action, Some(&def.tenant), def.target())
            };
            let event = activity
                .to_entry(clock::now(), &json!({"detail": {"last_step": result.last_step}}));
            let turn = CatalogCommand::Steer(
                Subject::Flow(def.tenant.clone(), def.kind(), def.name.clone()),
                Steering::TurnProbe(result.clone()),
            );
            if self.change(turn, Author { event, ..Author::default() }).await.is_ok() {
                self.report_test(&stream, Some(def), &probe.test, &result).await;
            }
        }
        result
    }
}

/// The first record from an offset on that has a correlation id, and how far it has looked.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FindRecord {
    pub id: String,
    /// Whether it may be the message id too.
    pub may_be_own_id: bool,
}

impl Query for FindRecord {
    type Key = (PartitionKey, Offset);
    type Answer = (Option<StoredRecord>, Offset);
    const BLOCKS: bool = true;

    fn run(
        &self,
        _: &Core,
        shard: &Shard,
        (key, from): Self::Key,
    ) -> Result<Self::Answer, StoreError> {
        let (id, mut found) = (Some(self.id.as_str()), None);
        let visited = shard.visit(key, from..Offset(u64::MAX), |seen| {
            let is_it = seen.record.correlation_id == id
                || self.may_be_own_id && seen.record.message_id == id;
            found = (seen.visibility.is_shown(true) && is_it).then(|| seen.keep());
            if found.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        Ok((found, visited.next_offset))
    }
}
