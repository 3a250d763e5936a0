//! Erasing records with all their copies.

use std::{cmp::Reverse, collections::BTreeMap};

use axum::{Json, http::StatusCode};
use base64::{Engine, prelude::BASE64_STANDARD};
use mq_actors::Selected;
use mq_api::{
    EraseRequest, ErasedIn, ErasureInfo, ErasureList, ErasureState, ErasureTarget, ListQuery, build,
};
use mq_gateway::Caller;
use mq_model::{Erasure, Refusal, Timestamp, limits};

use super::{Answer, NOT_A_PAGE, State, page_size, refuse_search};
use crate::{
    error::ApiError,
    extract::{ErasurePath, JsonBody, NoQuery, Query, StreamPath},
    json::to_time,
    replication::kind_of,
};

fn describe(Erasure { request, stream, started_at, progress, .. }: &Erasure) -> ErasureInfo {
    let targets = |all: &BTreeMap<String, String>| {
        all.iter()
            .map(|(target, reason)| {
                build!(ErasureTarget { target: target.clone(), reason: reason.clone() })
            })
            .collect()
    };
    let streams = progress.erased.iter().filter(|(_, it)| it.records + it.dead_letters > 0);
    let streams = streams.map(|(name, it)| {
        build!(ErasedIn {
            stream: name.to_string(),
            records: it.records,
            dead_letters: it.dead_letters
        })
    });
    build!(ErasureInfo {
        id: Some(request.id),
        stream: stream.to_string(),
        kind: kind_of(&request.selector),
        state: match (progress.is_hidden, progress.finished_at) {
            (_, Some(_)) => ErasureState::Finished,
            (true, None) => ErasureState::Removing,
            (false, None) => ErasureState::Hiding,
        },
        started_at: to_time(*started_at),
        finished_at: progress.finished_at.map(to_time),
        records: progress.erased.values().map(|it| it.records).sum(),
        dead_letters: progress.erased.values().map(|it| it.dead_letters).sum(),
        streams: streams.collect(),
        pending: targets(&progress.pending),
        unreached: targets(&progress.unreached),
    })
}

fn select(request: &EraseRequest) -> Answer<Selected> {
    let key = match (&request.key, &request.key_base64, &request.message_id) {
        (Some(key), None, None) => key.clone().into_bytes(),
        (None, Some(key), None) => BASE64_STANDARD
            .decode(key)
            .map_err(|_| ApiError::invalid("key_base64 is not base64"))?,
        (None, None, Some(id)) => {
            Refusal::check_label("message_id", id.as_bytes())?;
            return Ok(Selected::MessageId(id.clone()));
        }
        _ => return Err(ApiError::invalid("give exactly one of key, key_base64 and message_id")),
    };
    Refusal::check_size("key", key.len(), limits::RECORD_BYTES)?;
    Ok(Selected::Key(key))
}

/// Erase the records that have a key or a message id, with their copies and dead letters.
///
/// It answers once nobody at this site can read them. Their bytes then leave every node, the
/// archive and the bound sites. Copies in another stream go only if the caller has `purge` on that.
///
/// A retry of an erased record is still a duplicate, and a lease on one becomes stale. Only a hash of each message
/// id stays, so that a trace can answer `erased`. Bytes stay longer on a node that is down or is writing a backup,
/// and for up to an hour in a file that a failed leader was writing.
#[utoipa::path(post, path = "/v1/streams/{stream}/erasures", tag = "storage", request_body = EraseRequest,
    responses((status = 202, description = "It has begun", body = ErasureInfo), (status = 200, description = "A dry run", body = ErasureInfo)))]
pub async fn erase(
    caller: Caller,

    _: NoQuery,
    JsonBody(request): JsonBody<EraseRequest>,
) -> Answer<(StatusCode, Json<ErasureInfo>)> {
    let mut info = describe(&caller.open_stream()?.erase(select(&request)?, &request).await?);
    if request.dry_run == Some(true) {
        (info.id, info.state) = (None, ErasureState::DryRun);
        return Ok((StatusCode::OK, Json(info)));
    }
    Ok((StatusCode::ACCEPTED, Json(info)))
}

/// List a stream's erasures of the last 30 days, the newest first.
#[utoipa::path(get, path = "/v1/streams/{stream}/erasures", tag = "storage", params(ListQuery),
    responses((status = 200, description = "One page", body = ErasureList)))]
pub async fn list_erasures(
    app: State,
    StreamPath(name): StreamPath,
    Query(query): Query<ListQuery>,
) -> Answer<Json<ErasureList>> {
    refuse_search(&query)?;
    let parse = |page: &str| {
        let (at, id) = page.split_once(':')?;
        Some((Timestamp(at.parse().ok()?), id.parse().ok()?))
    };
    let from = query
        .page
        .as_deref()
        .filter(|it| !it.is_empty())
        .map(|it| parse(it).ok_or_else(|| ApiError::invalid(NOT_A_PAGE)));
    let (from, size, stream) =
        (from.transpose()?, page_size(query.max_records)?, app.broker.stream(&name)?);
    let place = |it: &Erasure| (it.started_at, it.request.id);
    let mut all = app.broker.with_catalog(|catalog| {
        let own = catalog.erasures().filter(|it| it.stream_id == stream.id);
        Vec::from_iter(own.filter(|it| from.is_none_or(|from| place(it) <= from)).cloned())
    });
    all.sort_by_key(|it| Reverse(place(it)));
    Ok(Json(build!(ErasureList {
        erasures: all.iter().take(size).map(|it| describe(it)).collect(),
        next_page: all.get(size).map(|it| format!("{}:{}", it.started_at, it.request.id)),
    })))
}

/// Say how far an erasure has got.
#[utoipa::path(get, path = "/v1/streams/{stream}/erasures/{erasure}", tag = "storage",
    params(("erasure" = u64, Path, description = "Its id")),
    responses((status = 200, description = "The erasure", body = ErasureInfo)))]
pub async fn get_erasure(
    app: State,
    ErasurePath(name, id): ErasurePath,
    _: NoQuery,
) -> Answer<Json<ErasureInfo>> {
    let key = (app.broker.stream(&name)?.id, id.parse().map_err(|_| Refusal::ErasureNotFound)?);
    Ok(Json(app.broker.with_catalog(|catalog| catalog.erasure(key).map(|it| describe(it)))?))
}
