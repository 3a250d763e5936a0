//! Publishing.

use axum::http::StatusCode;
use mq_actors::clock;
use mq_api::{
    BatchReceipt, BatchRequest, DurabilityMode, ErrorCode, PublishReceipt, PublishRequest,
};
use mq_model::{
    Appended, Durability, PartitionBatch, Placement, Producer, PublishBuilder, Refusal, StreamDef,
    format::BatchHeader,
};

use super::{
    Answer, State, json_response,
    streams::{to_durability, to_mode},
};
use crate::{
    access::{Admission, Caller},
    error::ApiError,
    http::{Body, NoQuery, StreamPath},
    json::{BatchIn, JsonWriter, RecordIn, Scratch, parse_body},
};

fn required_durability(stream: &StreamDef, asked: Option<DurabilityMode>) -> Durability {
    to_durability(asked.unwrap_or_default()).max(stream.config.durability_floor)
}

fn start_receipt(stream: &StreamDef, durability: Durability, records: usize) -> JsonWriter {
    let mut json = JsonWriter::with_capacity(200 + 96 * records);
    json.raw("{\"stream\":\"").raw(stream.name.name.as_str()).raw("\",\"durability_mode\":\"");
    json.raw(to_mode(durability).as_str()).raw("\"");
    json
}

/// `bytes` is the size of the records as their producer gave them.
fn admit(caller: &Caller, batches: &[PartitionBatch], bytes: usize) -> Result<Admission, Refusal> {
    let bodies = || batches.iter().map(|batch| &batch.append.body);
    caller.admit(
        bodies().map(|it| it.records as usize).sum(),
        bytes,
        bodies().map(|it| BatchHeader::BYTES + it.bytes.len()).sum(),
    )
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
    Body { bytes, charge: _charge }: Body,
) -> Answer {
    let stream = app.broker.stream(&name)?;
    let (record, mut scratch) = (parse_body::<RecordIn<'_>>(&bytes)?, Scratch::default());
    let new = record.decode(&mut scratch)?;
    let mut builder = PublishBuilder::new(
        &stream.config,
        clock::now(),
        None,
        app.broker.next_turn(),
        bytes.len(),
    )?
    .traced(caller.traceparent.as_deref());
    let partition = builder.push(&new)?;
    let durability = required_durability(&stream, record.durability_mode);
    let (batches, mut appended) = (builder.finish(), Appended::default());
    let mut admission = admit(&caller, &batches, new.record.content_bytes())?;
    for batch in batches {
        appended = app
            .broker
            .publish(&stream, batch, durability)
            .await
            .inspect_err(|_| admission.give_back_all())?;
    }

    let (Placement { offset, duplicate }, payload_bytes) =
        (appended.placement(0), new.record.payload.as_bytes().len());
    if duplicate {
        admission.give_back_all();
    }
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
        .raw("}");
    Ok(json_response(StatusCode::CREATED, json.bytes))
}

/// What became of the part of a batch that went to one partition.
struct Part {
    partition: u32,
    outcome: Answer<Appended>,
    /// How many of its records have had their receipt written.
    written: u32,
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
    Body { bytes, charge: _charge }: Body,
) -> Answer {
    let stream = app.broker.stream(&name)?;
    let batch: BatchIn<'_> = parse_body(&bytes)?;
    let producer = batch.producer.as_ref().map(|it| Producer { id: &it.id, sequence: it.sequence });
    let mut builder = PublishBuilder::new(
        &stream.config,
        clock::now(),
        producer,
        app.broker.next_turn(),
        bytes.len(),
    )?
    .traced(caller.traceparent.as_deref());
    let routed = route_records(&batch.records, &mut builder)?;

    let durability = required_durability(&stream, batch.durability_mode);
    let batches = builder.finish();
    let mut admission = admit(&caller, &batches, routed.iter().map(|(_, bytes)| bytes).sum())?;
    let under_way: Vec<_> = batches
        .into_iter()
        .map(|it| (it.partition, app.broker.publish(&stream, it, durability)))
        .collect();
    let mut parts = Vec::with_capacity(under_way.len());
    for (partition, outcome) in under_way {
        parts.push(Part { partition, outcome: outcome.await.map_err(Into::into), written: 0 });
    }
    let status = status_of(&parts).inspect_err(|_| admission.give_back_all())?;

    let mut json = start_receipt(&stream, durability, routed.len());
    json.raw(",\"records\":[");

    for (record, (partition, bytes)) in batch.records.iter().zip(routed) {
        let place = parts.partition_point(|part| part.partition < partition);
        let part = &mut parts[place];
        json.separate().raw("{\"partition\":").number(partition.into());
        match part.outcome.as_ref().map(|appended| appended.placement(part.written)) {
            Ok(Placement { offset, duplicate }) => {
                json.raw(",\"offset\":").number(offset.0).message_id(
                    record.message_id(),
                    stream.id_seed,
                    partition,
                    offset,
                );
                json.raw(if duplicate { ",\"duplicate\":true}" } else { "}" });
                if duplicate {
                    admission.give_back(bytes);
                }
            }
            Err(error) => {
                json.raw(",\"error\":").value(&error.0).raw("}");
                admission.give_back(bytes);
            }
        }
        part.written += 1;
    }

    json.raw("]}");
    Ok(json_response(status, json.bytes))
}

/// Checks and encodes the records, and gives the partition and size of each.
fn route_records(
    records: &[RecordIn<'_>],
    builder: &mut PublishBuilder<'_>,
) -> Result<Vec<(u32, usize)>, Refusal> {
    if records.is_empty() {
        return Err(Refusal::Invalid("records is empty; give at least one".into()));
    }
    let (mut scratch, mut routed) = (Scratch::default(), Vec::with_capacity(records.len()));
    for (index, record) in records.iter().enumerate() {
        let mut route = || {
            if record.durability_mode.is_some() {
                return Err(Refusal::Invalid(
                    "durability_mode belongs beside \"records\", not in a record".into(),
                ));
            }
            let new = record.decode(&mut scratch)?;
            Ok((builder.push(&new)?, new.record.content_bytes()))
        };
        routed.push(route().map_err(|refusal| refusal.within(format_args!("records[{index}]")))?);
    }
    Ok(routed)
}

/// A batch that no partition took is a plain error. That must not claim more than is known.
fn status_of(parts: &[Part]) -> Answer<StatusCode> {
    let errors: Vec<&ApiError> =
        parts.iter().filter_map(|part| part.outcome.as_ref().err()).collect();
    match errors.iter().find(|error| error.0.code == ErrorCode::OutcomeUnknown).or(errors.first()) {
        None => Ok(StatusCode::CREATED),
        Some(_) if errors.len() < parts.len() => Ok(StatusCode::MULTI_STATUS),
        Some(error) => Err(ApiError::clone(error)),
    }
}
