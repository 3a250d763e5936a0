//! Searching for messages, and their histories.

use std::sync::Arc;

use axum::{Json, http::StatusCode};
use mq_actors::{Location, Search, clock};
use mq_api::{
    GroupProgress, History, HistoryQuery, HistoryStep, MessageList, MessageQuery, NewStep, Step,
    Waiting, build,
};
use mq_gateway::Caller;
use mq_model::{Name, Pattern, Refusal, StreamDef, StreamName, Timestamp, limits};

use super::{Answer, NOT_A_PAGE, json_response, read::read_options};
use crate::{
    error::ApiError,
    extract::{JsonBody, MessagePath, NoQuery, Query},
    json::{JsonWriter, to_time},
};

/// The named stream, or all that the caller has the route's grant on.
fn streams(caller: &Caller, only: Option<&str>) -> Answer<Vec<Arc<StreamDef>>> {
    let Some(name) = only.map(|name| Name::new("stream", name)).transpose()? else {
        return Ok(caller.streams(caller.policy.need.actions(), None, usize::MAX));
    };
    if !caller.covers(&name) {
        caller
            .policy
            .need
            .actions()
            .iter()
            .try_for_each(|action| caller.require(*action, &name))?;
    }
    Ok(vec![caller.gateway.broker.stream(&StreamName { tenant: caller.tenant().clone(), name })?])
}

/// Find records across streams, in the order in which they were stored.
#[utoipa::path(get, path = "/v1/messages", tag = "messages", params(MessageQuery),
    responses((status = 200, description = "One page", body = MessageList)))]
pub async fn search(caller: Caller, Query(query): Query<MessageQuery>) -> Answer {
    let (streams, room) = (
        streams(&caller, query.stream.as_deref())?,
        read_options(&caller, query.max_records, None, query.include_test)?,
    );
    let parse = |page: &str| {
        page.split_once(':').and_then(|(time, skipped)| {
            time.parse().ok().map(Timestamp).zip(skipped.parse::<u32>().ok())
        })
    };
    let page = query
        .page
        .as_deref()
        .filter(|page| !page.is_empty())
        .map(|page| parse(page).ok_or_else(|| ApiError::invalid(NOT_A_PAGE)));
    room.memory.grow(room.max_bytes as usize).await?;
    let [from, to] =
        [query.from, query.to].map(|time| time.map(|it| Timestamp(it.timestamp_millis())));
    let search = Search {
        record_type: query.record_type.map(|text| Pattern::new("type", text)).transpose()?,
        from: page
            .transpose()?
            .map(|(time, skipped)| (time, skipped as usize))
            .or(from.map(|time| (time, 0))),
        message_id: query.message_id,
        correlation_id: query.correlation_id,
        key: query.key,
        to,
        include_test: room.include_hidden,
        max_records: room.max_records,
        max_bytes: room.max_bytes,
    };
    let ((hits, next), mut json) = (
        caller.gateway.broker.messages().search(streams, search).await?,
        JsonWriter::with_capacity(256),
    );
    caller.has_read(hits.iter().map(|hit| &hit.record));
    json.raw("{\"records\":[");
    for hit in &hits {
        json.separate()
            .record(hit.stream.id_seed, hit.partition, &hit.record)
            .also("stream", &hit.stream.name.name);
    }
    json.raw("],\"next_page\":")
        .value(&next.map(|(time, skipped)| format!("{time}:{skipped}")))
        .raw("}");
    Ok(json_response(StatusCode::OK, room.memory.hold(json.bytes)))
}

fn show_step(it: mq_actors::HistoryStep) -> HistoryStep {
    let Location { stream, partition, offset } = it.location;
    build!(HistoryStep {
        step: it.step,
        at: to_time(it.at),
        component: it.component,
        stream: stream.to_string(),
        partition,
        offset: offset.0,
        principal: it.principal.map(|name| name.to_string()),
        consumer_id: it.consumer,
        attempt: it.attempt,
        reason: it.reason,
    })
}

/// Tell what has happened to a message and its copies, and who has not got it yet.
#[utoipa::path(get, path = "/v1/messages/{message}/history", tag = "messages",
    params(("message" = String, Path, description = "A message id"), HistoryQuery),
    responses((status = 200, description = "Its history, as far as retention has kept it", body = History)))]
pub async fn history(
    caller: Caller,
    MessagePath(tenant, id): MessagePath,
    Query(query): Query<HistoryQuery>,
) -> Answer<Json<History>> {
    let found = caller
        .gateway
        .broker
        .messages()
        .history(&tenant, streams(&caller, query.stream.as_deref())?, id.clone())
        .await?;
    let waiting = found.waiting.into_iter().map(|it| {
        let Location { stream, partition, offset } = it.location;
        build!(Waiting {
            component: it.component,
            stream: stream.to_string(),
            partition,
            offset: offset.0,
            reason: it.reason.to_owned(),
            until: it.until.map(to_time)
        })
    });
    let groups =
        found.groups.into_iter().map(|(group, Location { stream, partition, offset }, passed)| {
            build!(GroupProgress {
                group: group.to_string(),
                stream: stream.to_string(),
                partition,
                offset: offset.0,
                passed
            })
        });
    Ok(Json(build!(History {
        message_id: id,
        steps: found.steps.into_iter().map(show_step).collect(),
        waiting: waiting.collect(),
        groups: groups.collect()
    })))
}

/// Add a step of the application's own to a message's history.
#[utoipa::path(post, path = "/v1/messages/{message}/history", tag = "messages", request_body = NewStep,
    params(("message" = String, Path, description = "A message id")),
    responses((status = 201, description = "Stored", body = HistoryStep)))]
pub async fn add_step(
    caller: Caller,
    MessagePath(tenant, id): MessagePath,
    _: NoQuery,
    JsonBody(new): JsonBody<NewStep>,
) -> Answer<(StatusCode, Json<HistoryStep>)> {
    Name::check("step", &new.step)?;
    Refusal::check_size("reason", new.reason.as_ref().map_or(0, String::len), limits::LABEL_BYTES)?;
    if new.step.parse() != Ok(Step::Unknown) {
        return Err(ApiError::invalid(format!(
            "{:?} is one of the broker's own steps; choose another name",
            new.step
        )));
    }
    let (broker, principal) = (&caller.gateway.broker, caller.principal().name.clone());
    let mut known = broker
        .messages()
        .history(&tenant, streams(&caller, new.stream.as_deref())?, id.clone())
        .await?;
    let location = known.steps.pop().ok_or(Refusal::MessageNotFound)?.location;
    let mut admission =
        caller.admit(1, new.step.len() + new.reason.as_ref().map_or(0, String::len), 0)?;
    let component = format!("principal:{principal}");
    let step = mq_actors::HistoryStep {
        step: new.step,
        at: clock::now(),
        component,
        location,
        principal: Some(principal),
        consumer: None,
        attempt: None,
        reason: new.reason,
    };
    broker
        .messages()
        .add_step(&tenant, &id, &step)
        .await
        .inspect_err(|_| admission.give_back_all())?;
    Ok((StatusCode::CREATED, Json(show_step(step))))
}
