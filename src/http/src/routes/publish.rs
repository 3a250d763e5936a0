//! Publishing.

use std::sync::Arc;

use axum::http::StatusCode;
use mq_actors::memory::Reservation;
use mq_api::{BatchReceipt, BatchRequest, DurabilityMode, PublishReceipt, PublishRequest};
use mq_gateway::{Batch, Caller, Error, Receipt, Received, Records, Stored};
use mq_model::{Durability, NewRecord, Placement, Producer, Refusal, StreamDef, StreamName};

use super::{
    Answer, json_response,
    streams::{to_durability, to_mode},
};
use crate::{
    extract::{Body, NoQuery, StreamPath},
    json::{BatchIn, JsonWriter, RecordIn, Scratch, parse_body},
};

fn start_receipt(stream: &StreamDef, durability: Durability, records: usize) -> JsonWriter {
    let mut json = JsonWriter::with_capacity(200 + 96 * records);
    json.raw("{\"stream\":\"").raw(stream.name.name.as_str()).raw("\",\"durability_mode\":\"");
    json.raw(to_mode(durability).as_str()).raw("\"");
    json
}

pub struct StoredOne {
    pub partition: u32,
    pub placement: Placement,
    pub is_quarantined: bool,
    pub durability: Durability,
}

pub async fn store_one(
    caller: &Caller,
    stream: &Arc<StreamDef>,
    new: &NewRecord<'_>,
    mode: Option<DurabilityMode>,
    memory: &Reservation,
) -> Answer<StoredOne> {
    let (durability, bytes) =
        (to_durability(mode.unwrap_or_default()), new.record.content_bytes() + 32);
    let batch = Batch { records: new, producer: None, durability, memory, bytes };
    let Stored { mut receipts, durability, .. } = caller.append(stream, batch).await?;
    let Receipt { partition, outcome, .. } = receipts.swap_remove(0);
    let (placement, is_quarantined) = outcome?;
    Ok(StoredOne { partition, placement, is_quarantined, durability })
}

/// Publish one record.
///
/// It is readable by the time that this answers.
#[utoipa::path(post, path = "/v1/streams/{stream}/records", tag = "records", request_body = PublishRequest,
    responses((status = 201, description = "Stored, now or before", body = PublishReceipt)))]
pub async fn publish(
    caller: Caller,
    StreamPath(name): StreamPath,
    _: NoQuery,
    Body(received): Body,
) -> Answer {
    one(&caller, &name, received).await
}

pub async fn one(
    caller: &Caller,
    name: &StreamName,
    Received { bytes, memory }: Received,
) -> Answer {
    let stream = caller.gateway.broker.stream(name)?;
    let (record, mut scratch) = (parse_body::<RecordIn<'_>>(&bytes)?, Scratch::default());
    let new = record.decode(&mut scratch)?;
    let StoredOne {
        partition,
        placement: Placement { offset, duplicate },
        is_quarantined,
        durability,
    } = store_one(caller, &stream, &new, record.durability_mode, &memory).await?;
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
        .raw(if is_quarantined { ",\"quarantined\":true}" } else { "}" });
    Ok(json_response(StatusCode::CREATED, json.bytes))
}

pub struct JsonRecords<'a> {
    records: &'a [RecordIn<'a>],
    scratch: Scratch,
}

impl Records for JsonRecords<'_> {
    fn count(&self) -> usize {
        self.records.len()
    }

    fn reply_to(&self, index: usize) -> Option<&str> {
        self.records[index].reply_to()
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

/// `batch` has been parsed from `received`.
pub fn to_batch<'a>(batch: &'a BatchIn<'a>, received: &'a Received) -> Batch<'a, JsonRecords<'a>> {
    // A tiny record takes many times its size once it is parsed and has a receipt.
    received.memory.add(batch.records.len() * (size_of::<RecordIn<'_>>() + size_of::<Receipt>()));
    Batch {
        records: JsonRecords { records: &batch.records, scratch: Scratch::default() },
        producer: batch.producer.as_ref().map(|it| Producer {
            id: &it.id,
            sequence: it.sequence,
            partition: it.partition,
        }),
        durability: to_durability(batch.durability_mode.unwrap_or_default()),
        memory: &received.memory,
        bytes: received.bytes.len(),
    }
}

/// A `BatchReceipt`.
pub fn write_receipts(
    batch: &BatchIn<'_>,
    Stored { stream, durability, receipts }: Stored,
) -> Vec<u8> {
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
            Err(error) => _ = json.raw(",\"error\":").value(&Error::from(error).0).raw("}"),
        }
    }
    json.raw("]}");
    json.bytes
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
    caller: Caller,
    StreamPath(name): StreamPath,
    _: NoQuery,
    Body(received): Body,
) -> Answer {
    batch(&caller, &name, received).await
}

pub async fn batch(caller: &Caller, name: &StreamName, received: Received) -> Answer {
    let stream = caller.gateway.broker.stream(name)?;
    let batch: BatchIn<'_> = parse_body(&received.bytes)?;
    let stored = caller.append(&stream, to_batch(&batch, &received)).await?;
    let status = if stored.is_whole() { StatusCode::CREATED } else { StatusCode::MULTI_STATUS };
    Ok(json_response(status, caller.connection.hold(write_receipts(&batch, stored))))
}
