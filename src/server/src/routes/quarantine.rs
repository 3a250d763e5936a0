//! The records that detours have set aside.

use axum::{Json, http::StatusCode};
use mq_api::{ListQuery, QuarantineList, Released, build};
use mq_model::{Hop, Offset, Refusal, Step};

use super::{Answer, State, json_response, page_start, parse_place, read::read_options};
use crate::{
    access::Caller,
    http::{NoQuery, Query, RecordPath, StreamPath},
    json::JsonWriter,
};

fn place(id: &str) -> Result<(u32, Offset), Refusal> {
    parse_place(id)
        .map(|(partition, offset)| (partition, Offset(offset)))
        .ok_or(Refusal::NotQuarantined)
}

/// List the records in quarantine, by partition and offset.
#[utoipa::path(get, path = "/v1/streams/{stream}/quarantine", tag = "detours", params(ListQuery),
    responses((status = 200, description = "One page", body = QuarantineList)))]
pub async fn list_quarantine(
    app: State,
    caller: Caller,
    StreamPath(name): StreamPath,
    Query(query): Query<ListQuery>,
) -> Answer {
    let (stream, (partition, offset)) =
        (app.broker.stream(&name)?, page_start(query.page.as_deref())?);
    let count = read_options(&caller, query.max_records, None, None)?.max_records;
    let ((found, next), mut json) = (
        app.broker.quarantined(&stream, (partition, Offset(offset)), count).await?,
        JsonWriter::with_capacity(256),
    );
    caller.has_read(found.iter().map(|(_, record)| record));
    json.raw("{\"quarantined\":[");
    for (partition, record) in &found {
        let (component, reason) = match Hop::all_of(&record.content()).pop() {
            Some(Hop { step: Step::Quarantined { reason }, component, .. }) => {
                (format!("detour:{component}"), reason)
            }
            _ => Default::default(),
        };
        json.separate().raw("{\"record\":").record(stream.id_seed, *partition, record).raw("}");
        json.also("id", &format!("{partition}:{}", record.offset))
            .also("component", &component)
            .also("reason", &reason);
    }
    json.raw("],\"next_page\":")
        .value(&next.map(|(partition, offset)| format!("{partition}:{offset}")))
        .raw("}");
    Ok(json_response(StatusCode::OK, app.responses.hold(json.bytes)))
}

/// Release a record: a copy goes to the end of its partition, past all detours.
#[utoipa::path(delete, path = "/v1/streams/{stream}/quarantine/{record}", tag = "detours",
    params(("record" = String, Path, description = "Its id, as in `0:17`")),
    responses((status = 200, description = "Released", body = Released)))]
pub async fn release_quarantined(
    app: State,
    caller: Caller,
    RecordPath(name, id): RecordPath,
    _: NoQuery,
) -> Answer<Json<Released>> {
    let (stream, place) = (app.broker.stream(&name)?, place(&id)?);
    let offset = app.broker.release(&stream, place, caller.principal().name.clone()).await?;
    let released = build!(Released { partition: place.0, offset: offset.0 });
    caller.record(&released).await.map(|()| Json(released))
}

/// End a record's quarantine without releasing it. Retention removes it as usual.
#[utoipa::path(post, path = "/v1/streams/{stream}/quarantine/{record}/discard", tag = "detours",
    params(("record" = String, Path, description = "Its id, as in `0:17`")),
    responses((status = 204, description = "Discarded")))]
pub async fn discard_quarantined(
    app: State,
    caller: Caller,
    RecordPath(name, id): RecordPath,
    _: NoQuery,
) -> Answer<StatusCode> {
    app.broker.discard_quarantined(&*app.broker.stream(&name)?, place(&id)?).await?;
    caller.record(&()).await.map(|()| StatusCode::NO_CONTENT)
}
