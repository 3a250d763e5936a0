//! Searching for messages, and their histories.

use std::sync::Arc;

use axum::{Json, http::StatusCode};
use mq_actors::{Location, Outcome, Search, clock};
use mq_api::{
    Fate, GroupProgress, History, HistoryQuery, HistoryStep, MessageList, MessageQuery, NewStep,
    Step, Trace, TraceQuery, Waiting, build,
};
use mq_gateway::Caller;
use mq_model::{Name, Offset, Pattern, Refusal, StreamDef, StreamName, Timestamp, limits};

use super::{Answer, NOT_A_PAGE, json_response, read::read_options};
use crate::{
    error::ApiError,
    extract::{JsonBody, MessagePath, NoQuery, Query},
    json::{JsonWriter, to_time},
};

/// The most messages of one conversation that a trace counts and shows.
const TRACED_MESSAGES: usize = 10_000;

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

/// Find records across streams, in the order in which they were stored or newest first.
///
/// The newest records, which are not indexed yet, are read instead, so none is missed.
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
    let mut search = Search {
        record_type: query.record_type.map(|text| Pattern::new("type", text)).transpose()?,
        partition: query.partition,
        before_offset: query.before_offset.map(Offset),
        from,
        is_newest_first: query.newest_first.unwrap_or(false),
        skipped: 0,
        message_id: query.message_id,
        correlation_id: query.correlation_id,
        key: query.key,
        to,
        include_test: room.include_hidden,
        include_open: false,
        max_records: room.max_records,
        max_bytes: room.max_bytes,
    };
    page.transpose()?
        .into_iter()
        .for_each(|(time, skipped)| search.resume((time, skipped as usize)));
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
        if hit.is_held && hit.record.content().is_visible(false) {
            json.also("quarantined", &true);
        }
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

fn show_fate(mq_actors::Fate { component, location, outcome }: mq_actors::Fate) -> Fate {
    let Outcome { fate, at, reason, waiting_for, until } = outcome;
    build!(Fate {
        component,
        stream: location.stream.to_string(),
        partition: location.partition,
        offset: location.offset.0,
        fate: fate.into_owned(),
        at: at.map(to_time),
        reason,
        waiting_for: waiting_for.map(Into::into),
        until: until.map(to_time),
    })
}

fn show_history(message_id: String, found: mq_actors::History) -> History {
    let fates = Vec::from_iter(found.fates.into_iter().map(show_fate));
    let waiting = fates.iter().cloned().filter_map(|it| {
        let Fate { component, stream, partition, offset, until, .. } = it;
        Some(build!(Waiting {
            component,
            stream,
            partition,
            offset,
            reason: it.waiting_for?,
            until
        }))
    });
    let groups = fates.iter().filter_map(|it| {
        let (stream, group) = it.component.strip_prefix("group:")?.split_once('/')?;
        Some(build!(GroupProgress {
            group: group.to_owned(),
            stream: stream.to_owned(),
            partition: it.partition,
            offset: it.offset,
            passed: it.fate == "passed",
        }))
    });
    let (waiting, groups) = (waiting.collect(), groups.collect());
    build!(History {
        message_id,
        steps: found.steps.into_iter().map(show_step).collect(),
        records: found.records.into_iter().map(show_fate).collect(),
        fates,
        waiting,
        groups,
    })
}

/// Trace the message that has an id, and all that have it as their correlation id.
///
/// It shows no payload, so `observe` is enough.
///
/// A partition's history lasts 7 days, or as long as the stream's longest `journal_retention`. It is no larger than
/// the stream's `retention.max_bytes`, within 1 and 256 MiB, and counts against no quota. It has each record's ids
/// and a 32-bit hash of its key. Deliveries are listed while the subscription's journal has them.
#[utoipa::path(get, path = "/v1/trace", tag = "messages", params(TraceQuery),
    responses((status = 200, description = "One page, which is empty if nothing has the id", body = Trace)))]
pub async fn trace(caller: Caller, Query(query): Query<TraceQuery>) -> Answer<Json<Trace>> {
    Refusal::check_label("id", query.id.as_bytes())?;
    let size = query.max_records.unwrap_or(20);
    Refusal::check_range("max_records", size.into(), 1..=100)?;
    let start = super::page_index(query.page.as_deref())?;
    let (streams, messages) =
        (streams(&caller, query.stream.as_deref())?, caller.gateway.broker.messages());
    let history = async |id: &String| match messages
        .history(caller.tenant(), streams.clone(), id.clone())
        .await
    {
        Err(error) if error == Refusal::MessageNotFound.into() => Ok(None),
        found => found.map(|it| Some(show_history(id.clone(), it))),
    };
    let mut ids = messages.conversation(streams.clone(), query.id.clone(), TRACED_MESSAGES).await?;
    ids.retain(|it| *it != query.id);
    let mut own = history(&query.id).await?;
    ids.splice(..0, own.is_some().then(|| query.id.clone()));
    let (mut shown, end) = (Vec::new(), start.saturating_add(size as usize));
    for id in ids.iter().take(end).skip(start) {
        shown.extend(if *id == query.id { own.take() } else { history(id).await? });
    }
    let next_page = (end < ids.len()).then(|| end.to_string());
    Ok(Json(build!(Trace { messages: shown, total: ids.len() as u64, next_page })))
}

/// Tell what has happened to a message and its copies, and its fate with each consumer.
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
    Ok(Json(show_history(id, found)))
}

/// Add a step of the application's own to a message's history.
///
/// Such steps are kept for 7 days, and 1 GiB in all.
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
    let location =
        known.steps.pop().map(|it| it.location).or(known.records.pop().map(|it| it.location));
    let location = location.ok_or(Refusal::MessageNotFound)?;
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
