//! Produce.

use std::time::Duration;

use futures_util::{FutureExt, future::BoxFuture};
use kafka_protocol::{
    ResponseError as Code,
    messages::{
        ProduceRequest, ProduceResponse, TopicName,
        produce_request::PartitionProduceData,
        produce_response::{
            BatchIndexAndErrorMessage, PartitionProduceResponse, TopicProduceResponse,
        },
    },
};
use mq_actors::BrokerError;
use mq_api::build;
use mq_model::{
    Appended, NewRecord, Offset, PartitionBatch, Quota, Refusal, Sequence, Timestamp, limits,
    transaction::ProducerEpoch,
};
use tokio::time::{Instant, sleep};

use crate::{
    apis::policy,
    batch::Batch,
    connection::End,
    failure::{Failure, Outcome, RETRY_LATER},
    request::{Request, Topic, message, partition_of, to_duration, to_ms},
    unstored::Noted,
};

policy!(PUBLISH: PUBLISH_BATCH, "Produce");
const RATES: [Quota; 2] = [Quota::PublishRecords, Quota::PublishBytes];
/// A request waits at most this long for a quota or a throttle, which is well within clients' timeouts.
const LONGEST_HOLD: Duration = Duration::from_secs(4);
/// An answer names at most so many of a batch's bad records.
const RECORD_ERRORS: usize = 100;

/// Gives the batch's first offset, the partition's, and the time that the broker gave its records.
type Storing = BoxFuture<'static, Outcome<(Offset, Offset, Option<Timestamp>)>>;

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
    let id = asked.transactional_id.as_ref().map(|it| it.as_str());
    let allowed = match asked.acks {
        -1..=1 => await_quota(&request, deadline, asked.acks != 0).await,
        _ => Err(Failure::new(Code::InvalidRequiredAcks, "acks must be 0, 1 or all")),
    };
    let (mut room, mut topics) = (limits::REQUEST_BYTES as usize, Vec::new());
    for data in asked.topic_data {
        let (topic, mut partitions) =
            (allowed.clone().and_then(|()| request.topic(&PUBLISH, &data.name)), Vec::new());
        for part in &data.partition_data {
            let producer = Batch::producer_of(part.records.as_deref().unwrap_or_default());
            let noted =
                producer.and_then(|it| request.state.unstored.note((&data.name, part.index), it));
            partitions.push((
                part.index,
                match &topic {
                    Ok(topic) => {
                        store(&request, (topic, id), (part, noted), &mut room, deadline).await
                    }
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
    let (mut bytes, mut index, mut refused) = (0, -1, Vec::new());
    batch.for_each(|record| {
        caller.check_reply_to(stream, record.reply_to).map_err(|error| caller.refused(error))?;
        (bytes, index) = (bytes + record.content_bytes(), index + 1);
        let cause = match builder.push(&NewRecord { record, partition, expected_offset: None }) {
            Ok(_) => return Ok(()),
            Err(it @ Refusal::TimeOutOfRange(_)) => (Code::InvalidTimestamp, it),
            // After `MessageTooLarge` a client splits the batch, which would not help with a key or headers.
            Err(it @ Refusal::TooLarge(_)) if stream.config.check_labels(&record).is_ok() => {
                return Err(it.into());
            }
            Err(other) => (Code::InvalidRecord, other),
        };
        refused.extend((refused.len() < RECORD_ERRORS).then_some((index, cause)));
        Ok(())
    })?;
    if let Some((_, (code, first))) = refused.first() {
        let records = refused.iter().map(|(index, (_, it))| (*index, it.to_string())).collect();
        return Err(Failure { records, ..Failure::new(*code, first.to_string()) });
    }
    let mut batches = builder.finish();
    for PartitionBatch { append, .. } in &mut batches {
        // The answer has one offset for the batch, so no record of it can be left out as a repeat.
        append.message_ids.clear();
        append.sequence = batch.producer.map(|(producer, epoch, first)| Sequence {
            producer,
            epoch,
            first,
            predates_stream: request.broker().transactions().birth_of(producer) < stream.created_at,
            follows_another,
        });
        let producer = batch.producer.filter(|_| batch.is_transactional);
        append.transaction = producer.map(|(id, epoch, _)| ProducerEpoch { id, epoch });
    }
    Ok((batches, bytes))
}

async fn store(
    request: &Request,
    (topic, transactional_id): (&Topic, Option<&str>),
    (part, noted): (&PartitionProduceData, Option<Noted>),
    room: &mut usize,
    deadline: Instant,
) -> Outcome<Storing> {
    let (broker, Topic { caller, stream }) = (request.broker().clone(), topic.clone());
    broker.streams().await_throttle(&stream, deadline).await;
    let (batches, bytes) =
        convert(request, topic, (part, noted.as_ref().is_some_and(|it| it.follows_another)), room)?;
    let partition = partition_of(topic, part.index)?;
    let transaction = batches.first().and_then(|it| it.append.transaction);
    let transaction = match (transaction, transactional_id) {
        (Some(producer), Some(id)) => Some(caller.as_producer(id, producer, None).await?),
        (Some(_), None) => {
            return Err(Failure::new(
                Code::InvalidRecord,
                "a transaction's batch needs a transactional id",
            ));
        }
        (None, _) => None,
    };
    let sizes = (bytes, part.records.as_ref().map_or(0, |it| it.len()));
    let appended = caller.append_encoded(&stream, batches, sizes, &request.memory).await;
    let appended =
        appended.map_err(|it| unsplit(it).recode(Code::InvalidRequest, Code::InvalidRecord))?;
    let finish = move |appended: Result<Appended, _>| {
        noted.filter(|_| appended.is_ok()).inspect(Noted::is_stored);
        async move {
            let mut appended = appended.map_err(unsplit);
            // The partition knows only that nothing is open. Clients recover from a fence, and not from that.
            if let (Err(failure), Some(producer)) = (&mut appended, transaction)
                && failure.code == Code::InvalidTxnState
                && Box::pin(producer.is_fenced()).await?
            {
                *failure = Refusal::StaleEpoch.into();
            }
            let (appended, bounds) = (appended?, broker.records().bounds(&stream, partition).await);
            let time = appended.time.filter(|_| stream.config.topic.has_append_time());
            Ok((
                appended.placement(0).offset,
                bounds.map(|it| it.first_offset).unwrap_or_default(),
                time,
            ))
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
                let (base_offset, log_start_offset, log_append_time_ms) =
                    outcome.as_ref().map_or((-1, -1, -1), |(base, first, time)| {
                        (base.0 as i64, first.0 as i64, time.map_or(-1, |it| it.0))
                    });
                let record_errors =
                    outcome.as_ref().err().into_iter().flat_map(|it| &it.records).map(
                        |(index, cause)| {
                            build!(BatchIndexAndErrorMessage {
                                batch_index: *index,
                                batch_index_error_message: Some(cause.clone().into())
                            })
                        },
                    );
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
                    log_append_time_ms,
                    record_errors: record_errors.collect(),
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
