//! A schedule's actor. It publishes a record at each of its times.
//!
//! The record's time is the number of its [`Origin`]. So the commit that stores it also notes that the time has
//! fired, and its partition drops a repeat, from this node or from one that led before.

use std::{sync::Arc, time::Duration};

use chrono::{DateTime, SecondsFormat};
use mq_model::{
    Durability, FlowDef, FlowId, Job, Name, NewRecord, Origin, PartitionBatch, PartitionKey,
    PublishBuilder, Recurrence, Refusal, Role, StreamDef, Timestamp,
    format::{Delay, Headers, Record, Sender},
};
use mq_store::{Shard, StoreError, clock};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{
    Arrival, FlowMessage, Timetable,
    leadership::{Decision, Leadership, has_grants},
    screen::to_payload,
};
use crate::{
    Broker, BrokerError,
    core::Core,
    query::Query,
    supervision::{Address, Alarm, Behavior, Permit},
};

const TIME_HEADER: &str = "mq-scheduled-for";

pub(crate) struct ScheduleActor {
    myself: Address<Self>,
    leadership: Leadership,
    alarm: Option<Alarm>,
    /// Nothing is due before this time, in this revision of the schedule.
    idle_until: Option<(u64, Timestamp)>,
}

impl Behavior for ScheduleActor {
    type Message = FlowMessage;

    fn start(_: Arc<Core>, myself: Address<Self>) -> Self {
        Self { myself, leadership: Leadership::default(), alarm: None, idle_until: None }
    }

    async fn handle(&mut self, message: FlowMessage, _permit: Permit) {
        match message {
            FlowMessage::Wake(broker, id) => self.wake(broker, id).await,
            FlowMessage::Report(answer) => drop(answer.send(Ok(self.leadership.report()))),
        }
    }
}

impl ScheduleActor {
    /// It fires one time at most, so that a pause or a report gets its turn while it catches up.
    async fn wake(&mut self, broker: Broker, id: FlowId) {
        self.alarm = None;
        let Decision::Run(def) = self.leadership.decide(&broker, id).await else { return };
        let (Role::Schedule(recurrence), true) = (&def.role, has_grants(&broker, &def)) else {
            return;
        };
        self.idle_until
            .take_if(|(revision, time)| *revision != def.revision || *time <= clock::now());
        if self.idle_until.is_none() {
            let outcome = fire_if_due(&broker, &def, recurrence).await;
            self.leadership.note_obstacle(
                &broker,
                id,
                outcome.as_ref().err().map(ToString::to_string),
            );
            self.idle_until = outcome.ok().map(|time| (def.revision, time));
        }
        // The rounds wake it twice a second in any case.
        if let Some(ms @ ..1000) = self.idle_until.map(|(_, time)| time.ms_since(clock::now())) {
            let due = Instant::now() + Duration::from_millis(ms);
            self.alarm = Some(self.myself.alarm(Vec::new(), due, FlowMessage::Wake(broker, id)));
        }
    }
}

/// Gives the time before which there is nothing more to do.
async fn fire_if_due(
    broker: &Broker,
    def: &FlowDef,
    recurrence: &Recurrence,
) -> Result<Timestamp, BrokerError> {
    let (table, stream) =
        (Timetable::new(recurrence)?, broker.stream(&def.stream(&def.routes.source))?);
    broker.cluster().catch_up(&stream.shards).await?;
    // A stream that was made again has forgotten what has fired.
    let last = last_fired(broker.core(), def.id, &stream).await?.unwrap_or(stream.created_at);
    let (now, never) = (clock::now(), Timestamp(i64::MAX));
    let time = table.next(last, now).unwrap_or(never);
    if time > now {
        return Ok(time);
    }
    let mut batches = job_at(&recurrence.job, &def.name, &stream, time)?;
    let tenant = broker.with_catalog(|catalog| catalog.tenant(&def.tenant).cloned())?;
    for PartitionBatch { partition, append } in &mut batches {
        let place = stream.locate(*partition)?;
        append.origin =
            Some(Origin { flow: def.id, source: place.1, sequence: time.0.cast_unsigned() });
        append.message_ids.clear();
        // Or a full stream would have a refused batch in its log at every round.
        broker.find_room(place, append).await?;
        broker.core().ledger.check_room(&tenant, append.body.bytes.len() as u64)?;
    }
    for batch in broker.screen(&stream, batches, Arrival::Copy).await? {
        broker.publish(&stream, batch, Durability::Quorum, Default::default()).await?;
    }
    Ok(table.next(time, now).unwrap_or(never))
}

/// The record that the schedule `name` publishes for `time`. It is refused if the stream can't take it.
pub fn job_at(
    job: &Job,
    name: &Name,
    stream: &StreamDef,
    time: Timestamp,
) -> Result<Vec<PartitionBatch>, Refusal> {
    let time = DateTime::from_timestamp_millis(time.0).unwrap_or_default();
    let (time, mut buffer) = (time.to_rfc3339_opts(SecondsFormat::AutoSi, true), Vec::new());
    let headers = job.headers.iter().map(|(name, it)| (name.as_str(), it.as_str()));
    let headers = headers.filter(|it| it.0 != TIME_HEADER).chain([(TIME_HEADER, &*time)]);
    let (id, (bytes, kind)) = (format!("{name}@{time}"), to_payload(&job.payload));
    let record = Record {
        payload: kind(&bytes),
        key: job.key.as_deref().map(str::as_bytes),
        message_id: Some(&id),
        record_type: job.record_type.as_deref(),
        correlation_id: job.correlation_id.as_deref(),
        headers: Headers::encode(
            headers.map(|(name, it)| (name, Some(it.as_bytes()))),
            &mut buffer,
        ),
        priority: job.priority,
        ttl_ms: job.ttl_ms,
        reply_to: job.reply_to.as_deref(),
        delay: job.delay_ms.map(Delay::ForMs),
        ..Record::default()
    };
    let mut builder = PublishBuilder::new(&stream.config, clock::now(), None, 0, 0)?
        .sent_by(Sender { principal: "", received_us: clock::now_us() }, None)
        .with_queue_ttl(stream.queue_settings().and_then(|it| it.message_ttl_ms));
    // A repeat has to go where the first try went, also if the stream has grown. With a key,
    // the first try is either seen by now or refused, since a growth first fences the old partitions.
    let partition = job.key.is_none().then_some(0);
    builder.push(&NewRecord { record, partition, expected_offset: None })?;
    Ok(builder.finish())
}

pub(crate) async fn last_fired(
    core: &Arc<Core>,
    flow: FlowId,
    stream: &StreamDef,
) -> Result<Option<Timestamp>, BrokerError> {
    let times = core.ask_existing(stream.partitions(), LastFired(flow)).await?;
    Ok(times.into_iter().flatten().max().map(|it| Timestamp(it.cast_signed())))
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct LastFired(FlowId);

impl Query for LastFired {
    type Key = PartitionKey;
    type Answer = Option<u64>;

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        Ok(shard.applied().state.partition(key)?.last_from(self.0, key))
    }
}
