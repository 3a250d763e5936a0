//! Publishing.

use std::sync::Arc;

use axum::http::StatusCode;
use mq_actors::{BrokerError, memory::Reservation};
use mq_api::{
    BatchReceipt, BatchRequest, DurabilityMode, ErrorCode, PublishReceipt, PublishRequest,
};
use mq_gateway::{Caller, Publisher, Receipt, Received, Records};
use mq_model::{Durability, NewRecord, Placement, Producer, Refusal, StreamDef};

use super::{
    Answer, State, json_response,
    streams::{to_durability, to_mode},
};
use crate::{
    error::ApiError,
    extract::{Body, NoQuery, StreamPath},
    json::{BatchIn, JsonWriter, RecordIn, Scratch, parse_body},
};

/// In a cluster every mode commits by quorum.
pub fn required_durability(
    caller: &Caller,
    stream: &StreamDef,
    asked: Option<DurabilityMode>,
) -> Durability {
    let least = if caller.gateway.broker.is_clustered() {
        Durability::Quorum
    } else {
        stream.config.durability_floor
    };
    to_durability(asked.unwrap_or_default()).max(least)
}

fn start_receipt(stream: &StreamDef, durability: Durability, records: usize) -> JsonWriter {
    let mut json = JsonWriter::with_capacity(200 + 96 * records);
    json.raw("{\"stream\":\"").raw(stream.name.name.as_str()).raw("\",\"durability_mode\":\"");
    json.raw(to_mode(durability).as_str()).raw("\"");
    json
}

/// Gives the record's partition, its place there, and whether it is quarantined.
pub async fn store_one(
    caller: &Caller,
    stream: &Arc<StreamDef>,
    new: &NewRecord<'_>,
    durability: Durability,
    memory: &Reservation,
) -> Answer<(u32, Placement, bool)> {
    let publisher = Publisher {
        caller,
        records: new,
        producer: None,
        memory,
        durability,
        bytes: new.record.content_bytes() + 32,
    };
    let Receipt { partition, outcome, .. } = publisher.store(stream).await?.swap_remove(0);
    Ok(outcome.map(|(placement, quarantined)| (partition, placement, quarantined))?)
}

/// Publish one record.
///
/// It is readable by the time that this answers.
#[utoipa::path(post, path = "/v1/streams/{stream}/records", tag = "records", request_body = PublishRequest,
    responses((status = 201, description = "Stored, now or before", body = PublishReceipt)))]
pub async fn publish(
    app: State,
    caller: Caller,
    StreamPath(name): StreamPath,
    _: NoQuery,
    Body(Received { bytes, memory }): Body,
) -> Answer {
    let stream = app.broker.stream(&name)?;
    app.broker.await_partitions(&stream).await;
    let (record, mut scratch) = (parse_body::<RecordIn<'_>>(&bytes)?, Scratch::default());
    caller.check_reply_to(&stream, record.reply_to())?;
    let (new, durability) = (
        record.decode(&mut scratch)?,
        required_durability(&caller, &stream, record.durability_mode),
    );
    let (partition, Placement { offset, duplicate }, quarantined) =
        store_one(&caller, &stream, &new, durability, &memory).await?;
    let payload_bytes = new.record.payload.as_bytes().len();
    let mut json = start_receipt(&stream, durability, 1);
    json.raw(",\"partition\":").number(partition.into()).raw(",\"offset\":").number(offset.0);
    json.raw(",\"next_offset\":").number(offset.0 + 1).message_id(
        record.message_id(),
        stream.id_seed,
        partition,
        offset,
    );
    json.raw(",\"payload_bytes\":")
        .number(payload_bytes as u64)
        .raw(",\"duplicate\":")
        .value(&duplicate)
        .raw(if quarantined { ",\"quarantined\":true}" } else { "}" });
    Ok(json_response(StatusCode::CREATED, json.bytes))
}

struct Batch<'a> {
    records: &'a [RecordIn<'a>],
    scratch: Scratch,
}

impl Records for Batch<'_> {
    fn count(&self) -> usize {
        self.records.len()
    }

    fn with<T>(
        &mut self,
        index: usize,
        look: impl FnOnce(&NewRecord<'_>) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let outcome = match &self.records[index] {
            RecordIn { durability_mode: Some(_), .. } => Err(Refusal::Invalid(
                "durability_mode belongs beside \"records\", not in a record".into(),
            )),
            record => record.decode(&mut self.scratch).and_then(|new| look(&new)),
        };
        outcome.map_err(|refusal| refusal.within(format_args!("records[{index}]")))
    }
}

/// Publish a batch.
///
/// One invalid record refuses the whole batch. It is atomic within a partition.
#[utoipa::path(post, path = "/v1/streams/{stream}/records/batch", tag = "records", request_body = BatchRequest,
    responses(
        (status = 201, description = "All stored, now or before", body = BatchReceipt),
        (status = 207, description = "Only some partitions took their records; the others have `error`", body = BatchReceipt),
    ))]
pub async fn publish_batch(
    app: State,
    caller: Caller,
    StreamPath(name): StreamPath,
    _: NoQuery,
    Body(Received { bytes, memory }): Body,
) -> Answer {
    let stream = app.broker.stream(&name)?;
    app.broker.await_partitions(&stream).await;
    let batch: BatchIn<'_> = parse_body(&bytes)?;
    caller.check_reply_to(&stream, batch.records.iter().filter_map(RecordIn::reply_to))?;
    let producer = batch.producer.as_ref().map(|it| Producer { id: &it.id, sequence: it.sequence });
    if batch.records.is_empty() {
        return Err(ApiError::invalid("records is empty; give at least one"));
    }
    let durability = required_durability(&caller, &stream, batch.durability_mode);
    let records = Batch { records: &batch.records, scratch: Scratch::default() };
    let receipts = Publisher {
        caller: &caller,
        records,
        producer,
        durability,
        memory: &memory,
        bytes: bytes.len(),
    }
    .store(&stream)
    .await?;
    let status = status_of(&receipts)?;

    let mut json = start_receipt(&stream, durability, receipts.len());
    json.raw(",\"records\":[");
    for (record, Receipt { partition, outcome, .. }) in batch.records.iter().zip(receipts) {
        json.separate().raw("{\"partition\":").number(partition.into());
        match outcome {
            Ok((Placement { offset, duplicate }, quarantined)) => {
                json.raw(",\"offset\":").number(offset.0).message_id(
                    record.message_id(),
                    stream.id_seed,
                    partition,
                    offset,
                );
                if quarantined {
                    json.raw(",\"quarantined\":true");
                }
                json.raw(if duplicate { ",\"duplicate\":true}" } else { "}" });
            }
            Err(error) => _ = json.raw(",\"error\":").value(&ApiError::from(error).0).raw("}"),
        }
    }
    json.raw("]}");
    Ok(json_response(status, caller.connection.hold(json.bytes)))
}

/// A batch that no partition took is a plain error. That must not claim more than is known.
fn status_of(receipts: &[Receipt]) -> Answer<StatusCode> {
    let mut errors: Vec<&BrokerError> =
        receipts.iter().filter_map(|it| it.outcome.as_ref().err()).collect();
    let is_partial = errors.len() < receipts.len();
    errors.dedup();
    // A conflict would say that no earlier try is stored, which only its own partition has checked.
    let certainty = |error: &ApiError| match error.0.code {
        ErrorCode::OutcomeUnknown => 0,
        ErrorCode::OffsetConflict | ErrorCode::DuplicateConflict => 2,
        _ => 1,
    };
    match errors.into_iter().cloned().map(ApiError::from).min_by_key(certainty) {
        None => Ok(StatusCode::CREATED),
        Some(_) if is_partial => Ok(StatusCode::MULTI_STATUS),
        Some(error) => Err(error),
    }
}
