//! A subscription's dead letters.

use std::sync::Arc;

use axum::{Json, http::StatusCode};
use mq_actors::Selection;
use mq_api::{
    DeadLetterList, DeadLetterQuery, DiscardRequest, DiscardResponse, Filter, RedriveRequest,
    RedriveResponse, build,
};
use mq_gateway::Caller;
use mq_model::{Offset, Step};

use super::{
    Answer, State, json_response, page_start, parse_place, read::read_options, subscriptions::find,
};
use crate::{
    error::ApiError,
    extract::{JsonBody, NoQuery, Query, SubscriptionPath},
    json::{JsonWriter, parse_filter, to_filter},
};

fn select(
    filter: Option<Filter>,
    ids: Option<Vec<String>>,
    message_ids: Option<Vec<String>>,
    end_offsets: Option<Vec<u64>>,
) -> Answer<Selection> {
    let parse = |id: String| {
        let place = parse_place(&id).map(|(partition, offset)| (partition, Offset(offset)));
        place.ok_or_else(|| ApiError::invalid(format!("ids has {id:?}, which is not a dead letter's id, such as 0:17; message ids go in message_ids")))
    };
    Ok(Selection {
        filter: to_filter(filter.unwrap_or_default())?,
        ids: ids.map(|ids| ids.into_iter().map(parse).collect()).transpose()?,
        message_ids: message_ids.map(|ids| ids.into_iter().collect()),
        end_offsets: end_offsets.map(|ends| ends.into_iter().map(Offset).collect()),
    })
}

/// List the dead letters, by partition and then oldest first.
#[utoipa::path(get, path = "/v1/streams/{stream}/subscriptions/{subscription}/dead-letters", tag = "dead letters", params(DeadLetterQuery),
    responses((status = 200, description = "One page", body = DeadLetterList)))]
pub async fn list_dead_letters(
    app: State,
    caller: Caller,
    path: SubscriptionPath,
    Query(query): Query<DeadLetterQuery>,
) -> Answer {
    let subscription = find(&app, &path)?;
    let ((partition, offset), room) =
        (page_start(query.page.as_deref())?, read_options(&caller, query.max_records, None, None)?);
    let filter =
        parse_filter(query.filter.as_deref())?.map(Arc::unwrap_or_clone).unwrap_or_default();
    let (selection, from) =
        (Selection { filter, ..Selection::default() }, (partition, Offset(offset)));
    let (letters, next) = caller.dead_letters(&subscription, selection, from, &room).await?;

    let (total, ends) = app.broker.subscriptions().count_dead_letters(&subscription).await?;
    let mut json = JsonWriter::with_capacity(256);
    json.raw("{\"total\":")
        .number(total)
        .raw(",\"end_offsets\":")
        .value(&ends)
        .raw(",\"dead_letters\":[");
    for (partition, letter) in &letters {
        json.separate().raw("{\"id\":").value(&format!("{partition}:{}", letter.offset));
        json.raw(",\"dead_lettered_at\":").time(letter.time).raw(",\"record\":");
        let (attempts, reason) = match json
            .dead_record(subscription.stream.id_seed, *partition, letter)
            .map(|hop| hop.step)
        {
            Some(Step::DeadLettered { attempts, reason }) => (attempts, reason),
            _ => Default::default(),
        };
        json.raw(",\"attempts\":").value(&attempts).raw(",\"reason\":").value(&reason).raw("}");
    }
    json.raw("],\"next_page\":")
        .value(&next.map(|(partition, offset)| format!("{partition}:{offset}")))
        .raw("}");
    Ok(json_response(StatusCode::OK, room.memory.hold(json.bytes)))
}

/// Deliver dead letters again, to this subscription only, with their attempts reset.
///
/// It moves none in a partition where the subscription has 200,000 records started. A redriven record is outside
/// its key's order, but is never in flight beside another of that key.
#[utoipa::path(post, path = "/v1/streams/{stream}/subscriptions/{subscription}/dead-letters/redrive", tag = "dead letters", request_body = Option<RedriveRequest>,
    responses((status = 200, description = "The outcome, synced", body = RedriveResponse)))]
pub async fn redrive(
    app: State,
    caller: Caller,
    path: SubscriptionPath,
    _: NoQuery,
    JsonBody(request): JsonBody<RedriveRequest>,
) -> Answer<Json<RedriveResponse>> {
    let (subscription, selection) = (
        find(&app, &path)?,
        select(request.filter, request.ids, request.message_ids, request.end_offsets)?,
    );
    let (redriven, remaining) =
        caller.redrive(&subscription, selection, request.records_per_second).await?;
    Ok(Json(build!(RedriveResponse { redriven, remaining })))
}

/// Remove dead letters for good.
#[utoipa::path(post, path = "/v1/streams/{stream}/subscriptions/{subscription}/dead-letters/discard", tag = "dead letters", request_body = Option<DiscardRequest>,
    responses((status = 200, description = "The outcome, synced", body = DiscardResponse)))]
pub async fn discard(
    app: State,
    caller: Caller,
    path: SubscriptionPath,
    _: NoQuery,
    JsonBody(request): JsonBody<DiscardRequest>,
) -> Answer<Json<DiscardResponse>> {
    let (subscription, selection) = (
        find(&app, &path)?,
        select(request.filter, request.ids, request.message_ids, request.end_offsets)?,
    );
    let discarded = caller.discard_dead_letters(&subscription, selection).await?;
    Ok(Json(build!(DiscardResponse { discarded })))
}
