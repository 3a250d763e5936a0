//! Produce, and the ids of idempotent producers.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use kafka_protocol::{
    ResponseError as Code,
    messages::{
        InitProducerIdRequest, InitProducerIdResponse, ProduceRequest, ProduceResponse, TopicName,
        produce_request::PartitionProduceData,
        produce_response::{PartitionProduceResponse, TopicProduceResponse},
    },
};
use mq_actors::{BrokerError, clock};
use mq_api::build;
use mq_model::{
    NewRecord, Offset, PartitionBatch, Placement, Quota, Sequence, check_labels, limits,
};
use tokio::time::{Instant, sleep};

use crate::{
    apis::policy,
    batch::Batch,
    connection::End,
    failure::{Failure, Outcome, RETRY_LATER},
    metadata::Nodes,
    request::{Request, Topic, message, partition_of, to_duration, to_ms},
    unstored::Noted,
};

policy!(PUBLISH: PUBLISH_BATCH, "Produce");
const RATES: [Quota; 2] = [Quota::PublishRecords, Quota::PublishBytes];
/// A request waits at most this long for a quota or a throttle, which is well within clients' timeouts.
const LONGEST_HOLD: Duration = Duration::from_secs(4);
/// A producer id is its time in milliseconds, above a counter and the node's number.
const ID_TIME_SHIFT: u32 = 20;

/// Gives the batch's first offset, and the partition's.
type Storing = BoxFuture<'static, Outcome<(Offset, Offset)>>;

/// By its partition's index.
type PartitionProduce = (i32, Outcome<Storing>);

/// A request whose batches have been handed to their partitions.
pub struct Produced {
    request: Request,
    is_answered: bool,
    throttle: Duration,
    topics: Vec<(TopicName, Vec<PartitionProduce>)>,
}

pub async fn start(request: Request, asked: ProduceRequest) -> Produced {
    let deadline = Instant::now() + to_duration(asked.timeout_ms).min(LONGEST_HOLD);
    let allowed = match (asked.acks, asked.transactional_id) {
        (_, Some(_)) => Err(Failure::no_transactions()),
        (-1..=1, None) => await_quota(&request, deadline, asked.acks != 0).await,
        _ => Err(Failure::new(Code::InvalidRequiredAcks, "acks must be 0, 1 or all")),
    };
    let (mut room, mut topics) = (limits::REQUEST_BYTES as usize, Vec::new());
    for data in asked.topic_data {
        let (topic, mut partitions) =
            (allowed.clone().and_then(|()| request.topic(&PUBLISH, &data.name)), Vec::new());
        for part in &data.partition_data {
            let producer = Batch::producer_of(part.records.as_deref().unwrap_or_default());
            let noted = producer.and_then(|it| request.unstored.note((&data.name, part.index), it));
            partitions.push((
                part.index,
                match &topic {
                    Ok(topic) => store(&request, topic, (part, noted), &mut room, deadline).await,
                    Err(failure) => Err(failure.clone()),
                },
            ));
        }
        topics.push((data.name, partitions));
    }
    Produced {
        throttle: request.caller.throttle(&RATES),
        is_answered: asked.acks != 0,
        request,
        topics,
    }
}

/// Delays a client that has ignored its throttle time. With acks=0 it gets no answers, so a delay
/// is the only way to slow it.
async fn await_quota(request: &Request, deadline: Instant, may_refuse: bool) -> Outcome<()> {
    while let Some((debt, quota)) =
        request.caller.debt(&RATES).map_err(|it| request.caller.refused(it))?
    {
        if may_refuse && Instant::now() >= deadline
            || request.session.connection.stopping.is_cancelled()
        {
            return Err(Failure::new(
                RETRY_LATER,
                format!("the quota {} is used up; slow down", quota.as_str()),
            ));
        }
        sleep(debt.min(Duration::from_millis(100))).await;
    }
    Ok(())
}

/// Gives the size of the records as their producer gave them, too.
fn convert(
    request: &Request,
    topic: &Topic,
    (part, follows_another): (&PartitionProduceData, bool),
    room: &mut usize,
) -> Outcome<(Vec<PartitionBatch>, usize)> {
    let (Topic { caller, stream }, partition) = (topic, Some(partition_of(topic, part.index)?));
    let batch = Batch::parse(part.records.as_deref().unwrap_or_default(), request.version, room)?;
    // The builder expects its bytes to be spread over all partitions. A time takes a few more here.
    let capacity = (batch.bytes() + batch.bytes() / 16) * stream.config.partitions as usize;
    let mut builder = caller.builder(stream, None, capacity)?;
    let mut bytes = 0;
    batch.for_each(|record| {
        caller.check_reply_to(stream, record.reply_to).map_err(|error| caller.refused(error))?;
        bytes += record.content_bytes();
        // Not `MessageTooLarge`: the client would split the batch and resend it forever.
        check_labels(&record).map_err(|it| Failure::new(Code::InvalidRecord, it.to_string()))?;
        let pushed = builder.push(&NewRecord { record, partition, expected_offset: None });
        pushed.map(drop).map_err(|refusal| {
            Failure::from(refusal).recode(Code::InvalidRequest, Code::InvalidRecord)
        })
    })?;
    let mut batches = builder.finish();
    for PartitionBatch { append, .. } in &mut batches {
        // The answer has one offset for the batch, so no record of it can be left out as a repeat.
        append.message_ids.clear();
        append.sequence = batch.producer.map(|(producer, epoch, first)| Sequence {
            producer,
            epoch,
            first,
            predates_stream: (producer >> ID_TIME_SHIFT).cast_signed() < stream.created_at.0,
            follows_another,
        });
    }
    Ok((batches, bytes))
}

async fn store(
    request: &Request,
    topic: &Topic,
    (part, noted): (&PartitionProduceData, Option<Noted>),
    room: &mut usize,
    deadline: Instant,
) -> Outcome<Storing> {
    let (broker, Topic { caller, stream }) = (request.broker().clone(), topic.clone());
    broker.streams().await_throttle(&stream, deadline).await;
    let (batches, bytes) =
        convert(request, topic, (part, noted.as_ref().is_some_and(|it| it.follows_another)), room)?;
    let partition = partition_of(topic, part.index)?;
    let sizes = (bytes, part.records.as_ref().map_or(0, |it| it.len()));
    let appended = caller.append_encoded(&stream, batches, sizes, &request.memory).await;
    let appended =
        appended.map_err(|it| unsplit(it).recode(Code::InvalidRequest, Code::InvalidRecord))?;
    let finish = move |placement: Result<Placement, _>| {
        noted.filter(|_| placement.is_ok()).inspect(Noted::is_stored);
        async move {
            let offset = placement.map_err(unsplit)?.offset;
            let bounds = broker.records().bounds(&stream, partition).await;
            Ok((offset, bounds.map(|it| it.first_offset).unwrap_or_default()))
        }
    };
    Ok(appended.then(finish).boxed())
}

/// For a batch that is too large whatever its client's own limit says, so that splitting by that would not help.
fn unsplit(error: BrokerError) -> Failure {
    Failure::from(error).recode(Code::MessageTooLarge, Code::RecordListTooLarge)
}

impl Produced {
    pub async fn finish(self) -> Result<Option<ProduceResponse>, End> {
        let mut responses = Vec::new();
        for (name, partitions) in self.topics {
            let mut partition_responses = Vec::new();
            for (index, storing) in partitions {
                let outcome = async { storing?.await }.await;
                let (base_offset, log_start_offset) = outcome
                    .as_ref()
                    .map_or((-1, -1), |(base, first)| (base.0 as i64, first.0 as i64));
                let error_code = self.request.code(&outcome);
                if let (Err(failure), false) = (&outcome, self.is_answered) {
                    // With acks=0, a closed connection is the only way to tell the client.
                    return Err(End::Refused(failure.message.clone()));
                }
                partition_responses.push(build!(PartitionProduceResponse {
                    index,
                    error_code,
                    base_offset,
                    log_start_offset,
                    error_message: message(&outcome)
                }));
            }
            responses.push(build!(TopicProduceResponse { name, partition_responses }));
        }
        Ok(self
            .is_answered
            .then(|| build!(ProduceResponse { responses, throttle_time_ms: to_ms(self.throttle) })))
    }
}

/// Each call gives a new id, as Kafka does without transactions.
pub fn init_producer(request: &Request, asked: &InitProducerIdRequest) -> InitProducerIdResponse {
    static LAST: AtomicU64 = AtomicU64::new(0);
    if asked.transactional_id.is_some() {
        return build!(InitProducerIdResponse {
            error_code: request.code::<()>(&Err(Failure::no_transactions())),
            producer_epoch: -1
        });
    }
    LAST.fetch_max(clock::now().0.cast_unsigned() << ID_TIME_SHIFT, Relaxed);
    let id = LAST.fetch_add(256, Relaxed) | u64::from(Nodes::of(request).own.0 as u8);
    build!(InitProducerIdResponse { producer_id: id.cast_signed().into() })
}
