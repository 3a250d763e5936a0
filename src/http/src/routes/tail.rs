//! The live tail, as server-sent events.
//!
//! An event's id is its record's offset when one partition is tailed. With several it is where
//! each goes on, as in `0:17,1:4`. With many it is packed: `~`, and then the offsets from
//! partition 0 on, as varints in base64.

use std::{collections::BTreeMap, sync::Arc};

use axum::{
    http::{HeaderMap, HeaderName},
    response::{AppendHeaders, IntoResponse},
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use futures_util::{StreamExt, stream};
use mq_actors::{BrokerError, Page, ReadOptions, Start, StoredRecord, Watch, memory::Direction};
use mq_api::{Gap, TAIL_POSITION_HEADER, TailQuery, build};
use mq_gateway::Caller;
use mq_model::{Offset, StreamDef, format::varint, limits::KIB};
use tokio::time::{Instant, timeout_at};

use super::{
    Answer, State,
    events::{self, IDLE, KEEP_ALIVE},
    parse_place,
    read::{RECORD_OVERHEAD_BYTES, read_options, requested_start},
};
use crate::{
    error::ApiError,
    extract::{Query, StreamPath},
    json::{JsonWriter, parse_filter},
};

const CHUNK_BYTES: u64 = 128 * KIB;
/// The id of more partitions is packed. nginx takes 8 KiB for a request's header, which then holds
/// 1,024 offsets below 2^35.
const LISTED_PARTITIONS: usize = 64;
const PACKED: char = '~';
/// A longer position is left out of the response's headers, for all of which nginx has 4 KiB.
const POSITION_HEADER_BYTES: usize = 3 * 1024;

struct Tail {
    caller: Caller,
    stream: Arc<StreamDef>,
    follows_all_partitions: bool,
    positions: BTreeMap<u32, Offset>,
    options: ReadOptions,
    watch: Watch,
}

/// Follow a stream live.
///
/// Each unnamed event is a `Record`. The event `gap` is a `Gap`, and the event `error` is an
/// `ErrorBody` that ends the tail. To resume, send the last id as `Last-Event-ID`. The first id comes
/// at once, before any record.
///
/// An id is an offset, a list such as `0:17,1:4`, or for over 64 partitions a packed form that fits nginx's default
/// buffers. Line breaks between the tokens of a JSON payload become spaces.
#[utoipa::path(get, path = "/v1/streams/{stream}/tail", tag = "records",
    params(TailQuery, ("Last-Event-ID" = Option<String>, Header, description = "Resume after this event")),
    responses((status = 200, description = "Server-sent events", body = String, content_type = "text/event-stream")))]
pub async fn tail(
    app: State,
    caller: Caller,
    StreamPath(name): StreamPath,
    Query(query): Query<TailQuery>,
    headers: HeaderMap,
) -> Answer {
    let stream = app.broker.stream(&name)?;
    app.broker.await_partitions(&stream).await;
    let filter = parse_filter(query.filter.as_deref())?;
    let options = ReadOptions { filter, ..read_options(&caller, None, None, query.include_test)? };
    let start = requested_start(query.start_offset, query.start_time)?.unwrap_or(Start::End);
    let resumed = headers.get("last-event-id").filter(|id| !id.is_empty()).map(|id| {
        let positions = id.to_str().ok().and_then(|id| parse_id(id, query.partition.unwrap_or(0)));
        positions.ok_or_else(|| {
            ApiError::invalid("Last-Event-ID must be the id of an event of this tail")
        })
    });
    let resumed = resumed.transpose()?;

    let mut positions = BTreeMap::new();
    for partition in query.partition.map_or(0..=stream.config.partitions - 1, |only| only..=only) {
        let resume = |known: &BTreeMap<u32, Offset>| {
            known.get(&partition).map_or(Start::First, |it| Start::Offset(*it))
        };
        positions.insert(
            partition,
            app.broker
                .records()
                .resolve(&stream, partition, resumed.as_ref().map_or(start, resume))
                .await?,
        );
    }
    let watch = app.broker.records().watch(&stream);
    let tail = Tail {
        caller: caller.clone(),
        stream,
        follows_all_partitions: query.partition.is_none(),
        positions,
        options,
        watch,
    };
    let position = format_id(&tail.positions);
    // An id without data fires no event, but an EventSource remembers it for a reconnect.
    let first = stream::iter([format!("id: {position}\n\n").into()]);
    let header = (position.len() <= POSITION_HEADER_BYTES)
        .then(|| (HeaderName::from_static(TAIL_POSITION_HEADER), position));
    // A chunk is read only when the client has taken the one before, so a slow client costs no memory.
    let chunks = stream::unfold(Some(tail), |tail| async {
        let mut tail = tail.filter(|tail| !tail.watch.is_stopping())?;
        let mut json = JsonWriter::with_capacity(0);
        let outcome = tail.next_chunk(&mut json).await;
        if let Err(error) = &outcome {
            json.bytes.extend(events::error(error.clone()));
        }
        let chunk = std::mem::take(&mut tail.options.memory).hold(json.bytes);
        Some((chunk, outcome.is_ok().then_some(tail)))
    });
    Ok((AppendHeaders(header), events::respond(caller, first.chain(chunks))).into_response())
}

fn format_id(positions: &BTreeMap<u32, Offset>) -> String {
    if positions.len() <= LISTED_PARTITIONS {
        let places = positions.iter().map(|(partition, next)| format!("{partition}:{next}"));
        return Vec::from_iter(places).join(",");
    }
    // Partition numbers are left out, since a tail of more than one partition has them all.
    let mut bytes = Vec::new();
    positions.values().for_each(|next| varint::put(&mut bytes, next.0));
    format!("{PACKED}{}", BASE64_URL_SAFE_NO_PAD.encode(bytes))
}

fn parse_id(id: &str, only_partition: u32) -> Option<BTreeMap<u32, Offset>> {
    if let Some(packed) = id.trim().strip_prefix(PACKED) {
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(packed).ok().filter(|it| !it.is_empty())?;
        let mut rest = bytes.as_slice();
        let offsets = std::iter::from_fn(|| (!rest.is_empty()).then(|| varint::take(&mut rest)));
        return (0..)
            .zip(offsets)
            .map(|(partition, next)| Some((partition, Offset(next.ok()?))))
            .collect();
    }
    if let Ok(last) = id.trim().parse() {
        return Some([(only_partition, Offset(last).plus(1))].into());
    }
    id.trim()
        .split(',')
        .map(|place| parse_place(place).map(|(partition, next)| (partition, Offset(next))))
        .collect()
}

impl Tail {
    async fn next_chunk(&mut self, json: &mut JsonWriter) -> Answer<()> {
        let deadline = Instant::now() + KEEP_ALIVE;
        self.options.memory = self.caller.connection.reserve(Direction::Out);
        loop {
            let Ok(allowance) = timeout_at(deadline, self.caller.wait_to_read()).await else {
                json.raw(IDLE);
                return Ok(());
            };
            self.options.max_bytes = allowance.min(CHUNK_BYTES);
            self.stream = self.caller.gateway.broker.refreshed(&self.stream)?;
            self.caller.gateway.broker.await_partitions(&self.stream).await;
            if self.follows_all_partitions {
                self.positions.extend(
                    (self.positions.len() as u32..self.stream.config.partitions)
                        .map(|new| (new, Offset(0))),
                );
            }
            // Each record has an id that grows with the partitions.
            let added_bytes = RECORD_OVERHEAD_BYTES + 8 * self.positions.len();
            self.options.max_records = CHUNK_BYTES as usize / added_bytes;
            let mut positions: Vec<_> =
                self.positions.iter().map(|(partition, from)| (*partition, *from)).collect();
            let first = self.caller.gateway.broker.next_turn() as usize % positions.len();
            positions.rotate_left(first);
            for (partition, from) in positions {
                if json.bytes.len() as u64 >= self.options.max_bytes {
                    break;
                }
                let read = self.caller.read_page(&self.stream, partition, from, &self.options);
                let page = match read.await {
                    // A tail is slowed rather than ended.
                    Err(BrokerError::NoMemory) => {
                        json.raw(IDLE);
                        break;
                    }
                    page => page?,
                };
                self.write_page(partition, &page, json);
            }
            if !json.bytes.is_empty() {
                return Ok(());
            }
            if self.watch.is_stopping() || Instant::now() >= deadline {
                json.raw(IDLE);
                return Ok(());
            }
            self.watch.changed(deadline).await;
        }
    }

    fn write_page(&mut self, partition: u32, page: &Page, json: &mut JsonWriter) {
        if page.skipped_records > 0 {
            let gap = build!(Gap { partition, skipped_records: page.skipped_records });
            json.raw("event: gap\ndata: ").value(&gap).raw("\n\n");
        }
        let size = |it: &StoredRecord| it.stored_bytes() as usize + RECORD_OVERHEAD_BYTES;
        json.bytes.reserve(page.records.iter().map(size).sum());
        for record in &page.records {
            self.positions.insert(partition, record.offset.plus(1));
            match self.positions.len() {
                1 => json.raw("id: ").number(record.offset.0),
                _ => json.raw("id: ").raw(&format_id(&self.positions)),
            };
            json.raw("\n").event_data(|json| json.record(self.stream.id_seed, partition, record));
        }
        self.positions.insert(partition, page.next_offset);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_id_of_the_most_partitions_with_billions_of_records_each_fits_a_header_line() {
        let positions = BTreeMap::from_iter(
            (0..mq_model::limits::PARTITIONS).map(|it| (it, Offset((1 << 35) - 1 - u64::from(it)))),
        );
        let id = format_id(&positions);
        assert!(format!("Last-Event-ID: {id}\r\n").len() <= 8192);
        assert_eq!(parse_id(&id, 0), Some(positions));
    }
}
