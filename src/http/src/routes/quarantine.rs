//! Damaged ranges, and the records that operators and detours have set aside.

use axum::{Json, http::StatusCode};
use mq_actors::Cause;
use mq_api::{
    ListQuery, QuarantineKind, QuarantineList, QuarantineRequest, Quarantined, ReleaseQuery,
    Released, build,
};
use mq_gateway::Caller;
use mq_model::{Offset, Refusal};

use super::{Answer, State, page_size, page_start, parse_place};
use crate::{
    error::ApiError,
    extract::{JsonBody, NoQuery, Query, RecordPath, StreamPath},
    json::to_time,
};

fn describe(it: mq_actors::Quarantined) -> Quarantined {
    let (kind, component, reason) = match it.cause {
        Cause::Operator(hold) => {
            (QuarantineKind::Operator, format!("principal:{}", hold.by), hold.reason)
        }
        Cause::Detour(Some((name, reason))) => {
            (QuarantineKind::Detour, format!("detour:{name}"), reason)
        }
        Cause::Detour(None) => {
            (QuarantineKind::Detour, "detour".to_owned(), "the record can't be read".to_owned())
        }
        Cause::Damage => (
            QuarantineKind::Damaged,
            "storage".to_owned(),
            "the stored bytes are missing, or don't match their checksum".to_owned(),
        ),
    };
    build!(Quarantined {
        id: format!("{}:{}", it.partition, it.offsets.start),
        kind,
        partition: it.partition,
        offset: it.offsets.start.0,
        end_offset: it.offsets.end.0,
        at: to_time(it.at),
        component,
        reason,
        message_id: it.message_id
    })
}

async fn end(caller: &Caller, place: Option<(u32, u64)>, discards: bool) -> Answer<Json<Released>> {
    let (open, place) = (caller.open_stream()?, place.ok_or(Refusal::NotQuarantined)?);
    let offset = open.end_quarantine(place, discards).await?;
    Ok(Json(build!(Released { partition: place.0, offset: offset.0 })))
}

/// List what is in quarantine, by partition and offset.
#[utoipa::path(get, path = "/v1/streams/{stream}/quarantine", tag = "storage", params(ListQuery),
    responses((status = 200, description = "One page", body = QuarantineList)))]
pub async fn list_quarantine(
    app: State,
    StreamPath(name): StreamPath,
    Query(query): Query<ListQuery>,
) -> Answer<Json<QuarantineList>> {
    super::refuse_search(&query)?;
    let (stream, (partition, offset)) =
        (app.broker.stream(&name)?, page_start(query.page.as_deref())?);
    let (found, next) = app
        .broker
        .quarantine()
        .list(&stream, (partition, Offset(offset)), page_size(query.max_records)?)
        .await?;
    let next_page = next.map(|(partition, offset)| format!("{partition}:{offset}"));
    Ok(Json(build!(QuarantineList {
        quarantined: found.into_iter().map(describe).collect(),
        next_page
    })))
}

/// Set records aside, so that consumers skip them until they are released.
///
/// Their leases end, their keys are freed, and their dead letters are hidden. Retention keeps them if any consumer
/// of the stream holds records.
#[utoipa::path(post, path = "/v1/streams/{stream}/quarantine", tag = "storage", request_body = QuarantineRequest,
    responses((status = 201, description = "They are in quarantine", body = Quarantined)))]
pub async fn add_to_quarantine(
    caller: Caller,

    _: NoQuery,
    JsonBody(request): JsonBody<QuarantineRequest>,
) -> Answer<(StatusCode, Json<Quarantined>)> {
    let held = caller.open_stream()?.quarantine(&request).await?;
    Ok((StatusCode::CREATED, Json(describe(held))))
}

/// Release what starts at a place that the query gives.
#[utoipa::path(delete, path = "/v1/streams/{stream}/quarantine", tag = "storage", params(ReleaseQuery),
    responses((status = 200, description = "Released", body = Released)))]
pub async fn release_by_query(
    caller: Caller,
    Query(query): Query<ReleaseQuery>,
) -> Answer<Json<Released>> {
    let place = match (query.id, query.partition, query.offset) {
        (Some(id), None, None) => parse_place(&id),
        (None, partition, Some(offset)) => Some((partition.unwrap_or(0), offset)),
        _ => {
            return Err(ApiError::invalid(
                "say what to release: ?id=0:17, or ?partition=0&offset=17",
            ));
        }
    };
    end(&caller, place, false).await
}

/// Release something.
///
/// What a detour set aside is copied to the end of its partition, past all detours. What an operator
/// held is readable where it is. A damaged range must be whole again, or it is 409 `still_damaged`.
///
/// In a compacted stream, flows and groups don't get a record whose key has a later value.
#[utoipa::path(delete, path = "/v1/streams/{stream}/quarantine/{record}", tag = "storage",
    params(("record" = String, Path, description = "Its id, as in `0:17`")),
    responses((status = 200, description = "Released", body = Released)))]
pub async fn release_quarantined(
    caller: Caller,
    RecordPath(id): RecordPath,
    _: NoQuery,
) -> Answer<Json<Released>> {
    end(&caller, parse_place(&id), false).await
}

/// End a quarantine by erasing its records and their dead letters.
#[utoipa::path(post, path = "/v1/streams/{stream}/quarantine/{record}/discard", tag = "storage",
    params(("record" = String, Path, description = "Its id, as in `0:17`")),
    responses((status = 204, description = "Discarded")))]
pub async fn discard_quarantined(
    caller: Caller,
    RecordPath(id): RecordPath,
    _: NoQuery,
) -> Answer<StatusCode> {
    end(&caller, parse_place(&id), true).await.map(|_| StatusCode::NO_CONTENT)
}
