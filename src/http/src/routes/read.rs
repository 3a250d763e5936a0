//! Reading a page of records.

use std::time::Duration;

use axum::http::StatusCode;
use mq_actors::{Page, ReadOptions, Start};
use mq_api::{
    OffsetRange, ReadDiagnostics, ReadQuery, ReadResponse, SeekRequest, SeekTo, Time, build,
};
use mq_gateway::{Caller, ReadRequest};
use mq_model::{Offset, Refusal, StreamDef, Timestamp, limits};

use super::{Answer, json_response, page_size};
use crate::{
    error::ApiError,
    extract::Query,
    json::{JsonWriter, parse_filter},
};

/// About what a record's field names, offset, time and id take in JSON.
pub const RECORD_OVERHEAD_BYTES: usize = 140;

pub fn read_options(
    caller: &Caller,
    max_records: Option<u32>,
    wait_ms: Option<u64>,
    include_test: Option<bool>,
) -> Answer<ReadOptions> {
    let wait_ms = wait_ms.unwrap_or(0);
    Refusal::check_range("wait_ms", wait_ms, 0..=limits::WAIT_MS)?;
    let options = caller.read_options(page_size(max_records)?, Duration::from_millis(wait_ms))?;
    Ok(ReadOptions { include_hidden: include_test.unwrap_or(false), ..options })
}

pub fn seek_target(request: &SeekRequest) -> Answer<Start> {
    match (request.offset, request.time, request.to) {
        (Some(offset), None, None) => Ok(Start::Offset(Offset(offset))),
        (None, Some(time), None) => Ok(start_at(time)),
        (None, None, Some(SeekTo::End)) => Ok(Start::End),
        (None, None, Some(_)) => Ok(Start::First),
        _ => {
            Err(ApiError::invalid("give exactly one of offset, time and to (\"start\" or \"end\")"))
        }
    }
}

fn start_at(time: Time) -> Start {
    Start::Time(Timestamp(time.timestamp_millis()))
}

pub fn requested_start(offset: Option<u64>, time: Option<Time>) -> Answer<Option<Start>> {
    match (offset, time) {
        (Some(_), Some(_)) => Err(ApiError::invalid("give start_offset or start_time, not both")),
        _ => Ok(offset.map(|offset| Start::Offset(Offset(offset))).or(time.map(start_at))),
    }
}

pub fn end_of_page(is_paused: bool) -> &'static str {
    if is_paused { ",\"paused\":true}" } else { "}" }
}

/// Starts a response with its `records`.
pub fn write_records(stream: &StreamDef, pages: &[(u32, Page)]) -> JsonWriter {
    let records: usize = pages.iter().map(|(_, page)| page.records.len()).sum();
    let bytes: u64 = pages.iter().map(|(_, page)| page.bytes).sum();
    let mut json =
        JsonWriter::with_capacity(256 + bytes as usize + RECORD_OVERHEAD_BYTES * records);
    json.raw("{\"records\":[");
    for (partition, page) in pages {
        for record in &page.records {
            json.separate().record(stream.id_seed, *partition, record);
        }
    }
    json.raw("]");
    json
}

/// Read records of one partition.
///
/// A read below `first_offset` starts there, and counts the gap in `skipped_records`.
#[utoipa::path(get, path = "/v1/streams/{stream}/records", tag = "records", params(ReadQuery),
    responses((status = 200, description = "One page", body = ReadResponse)))]
pub async fn read(caller: Caller, Query(query): Query<ReadQuery>) -> Answer {
    let open = caller.open_stream()?;
    let filter = parse_filter(query.filter.as_deref())?;
    let options = ReadOptions {
        filter,
        ..read_options(&caller, query.max_records, query.wait_ms, query.include_test)?
    };
    let partition = query.partition.unwrap_or(0);
    let request = ReadRequest {
        partition,
        start: requested_start(query.start_offset, query.start_time)?,
        group: query.consumer_group.as_deref(),
        consumer: query.consumer_id.as_deref(),
    };
    let (page, is_paused) = open.read(request, &options).await?;
    let pages = [(partition, page)];
    let (mut json, [(_, page)]) = (write_records(&open.stream, &pages), pages);
    let show = |ranges: &[std::ops::Range<Offset>]| {
        ranges
            .iter()
            .map(|it| build!(OffsetRange { start_offset: it.start.0, end_offset: it.end.0 }))
            .collect()
    };
    let diagnostics = build!(ReadDiagnostics {
        first_offset: page.first_offset.0,
        end_offset: page.end_offset.0,
        skipped_records: page.skipped_records,
        damaged: show(&page.damaged),
        quarantined: show(&page.held),
    });
    json.raw(",\"next_offset\":").number(page.next_offset.0);
    json.raw(",\"end_of_stream\":").value(&(page.next_offset >= page.end_offset));
    json.raw(",\"diagnostics\":").value(&diagnostics).raw(end_of_page(is_paused));
    Ok(json_response(StatusCode::OK, options.memory.hold(json.bytes)))
}
