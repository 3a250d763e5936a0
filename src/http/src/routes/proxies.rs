//! Smart proxies.

use std::time::{Duration, Instant};

use mq_actors::Start;
use mq_api::{ErrorCode, NewRecord, ProxyInfo, ProxyList, ProxyReply, ProxySettings, StartAt};
use mq_gateway::Caller;
use mq_model::{Action, Hop, Proxy, StreamName, StreamPatch, format::Record, limits};

use super::{
    flows::prelude::*,
    json_response,
    publish::{StoredOne, store_one},
};
use crate::{
    error::ApiError,
    extract::Body,
    json::{JsonWriter, RecordIn, Scratch, parse_body},
};

pub fn to_draft(name: &str, settings: &ProxySettings) -> Result<Draft, Refusal> {
    let reply_stream = flows::stream_name((
        "reply_stream",
        settings.reply_stream.as_ref().unwrap_or(&format!("{name}.replies")),
    ))?;
    let timeout_ms = settings.timeout_ms.unwrap_or(30_000);
    Refusal::check_range("timeout_ms", timeout_ms, 1..=limits::LEASE_MS)?;
    if [&settings.request_stream, &settings.service_stream]
        .iter()
        .any(|it| *it == reply_stream.as_str())
    {
        return Err(Refusal::Invalid("reply_stream must be a stream of its own".into()));
    }
    let (source, service) = (
        ("request_stream", &*settings.request_stream),
        ("service_stream", &*settings.service_stream),
    );
    let draft =
        Draft::new(source, None, Some(service), Role::Proxy(Proxy { reply_stream, timeout_ms }))?;
    Ok(Draft { starts_at_latest: settings.start != Some(StartAt::Earliest), ..draft })
}

async fn prepare_replies(caller: &Caller, name: &Name, draft: &Draft) -> Answer<()> {
    let (Role::Proxy(proxy), broker) = (&draft.role, &caller.gateway.broker) else { return Ok(()) };
    let in_tenant =
        |name: &Name| StreamName { tenant: caller.tenant().clone(), name: name.clone() };
    caller.authorize_flow(name, &draft.routes, &draft.role)?;
    broker.stream(&in_tenant(&draft.routes.source))?;
    let mut by =
        caller.author_as(("stream.create", &format!("stream:{}", proxy.reply_stream)), None, &());
    // They are about the proxy, and one that is refused must leave no stream behind.
    let preconditions = std::mem::take(&mut by.preconditions);
    if broker.stream(&in_tenant(&proxy.reply_stream)).is_err() {
        let subject =
            mq_model::Subject::Flow(caller.tenant().clone(), FlowKind::Proxy, name.clone());
        broker.with_catalog(|it| it.check_preconditions_of(subject, &preconditions))?;
    }
    broker
        .streams()
        .put(
            in_tenant(&proxy.reply_stream),
            StreamPatch { partitions: Some(1), ..StreamPatch::default() },
            by,
        )
        .await?;
    Ok(())
}

fn describe(def: &FlowDef, status: &FlowStatus) -> ProxyInfo {
    let (Role::Proxy(proxy), totals) = (&def.role, status.totals) else {
        return ProxyInfo::default();
    };
    build!(ProxyInfo {
        etag: etag::of(def.version),
        name: def.name.to_string(),
        request_stream: def.routes.source.to_string(),
        service_stream: flows::destination_of(def),
        reply_stream: proxy.reply_stream.to_string(),
        timeout_ms: proxy.timeout_ms,
        state: flows::state_of(def, status),
        obstacle: status.report.obstacle.clone(),
        lag: status.lag,
        pending: status.conversations,
        forwarded: totals.copied,
        refused: totals.refused,
        replied: totals.replied,
        timed_out: totals.timed_out,
        late_replies: totals.late,
        unknown_replies: totals.unknown,
        undeliverable_replies: totals.undeliverable,
        mean_latency_ms: (totals.replied > 0)
            .then(|| totals.latency_sum_ms as f64 / totals.replied as f64),
        max_latency_ms: totals.latency_max_ms,
    })
}

flow_routes!(
    Proxy,
    "proxies",
    "/v1/proxies",
    "/v1/proxies/{proxy}",
    ProxyInfo,
    ProxyList { proxies },
    describe,
    [list_proxies, get_proxy, delete_proxy]
);

/// Create a proxy with its reply stream, or replace its settings.
///
/// The caller needs `manage` and `consume` on the request and reply streams, and `publish` on the
/// service's.
#[utoipa::path(put, path = "/v1/proxies/{proxy}", tag = "proxies", request_body = ProxySettings,
    responses((status = 201, description = "Created", body = ProxyInfo), (status = 200, description = "Updated", body = ProxyInfo)))]
pub async fn put_proxy(
    caller: Caller,
    FlowPath(name): FlowPath,
    _: NoQuery,
    JsonBody(settings): JsonBody<ProxySettings>,
) -> Answer<(StatusCode, Tagged<ProxyInfo>)> {
    let draft = to_draft(name.as_str(), &settings)?;
    prepare_replies(&caller, &name, &draft).await?;
    let (created, def, status) = draft.store(&caller, name, &settings).await?;
    Ok((super::put_status(created), tagged(def.version, describe(&def, &status))))
}

/// Publish a request, and wait for its reply.
///
/// After the proxy's timeout it is 504 `proxy_timeout`. A retry with the same `message_id` waits
/// for the same reply.
#[utoipa::path(post, path = "/v1/proxies/{proxy}/request", tag = "proxies", request_body = NewRecord,
    responses((status = 200, description = "The reply", body = ProxyReply), (status = 504, description = "No reply came in time", body = mq_api::ErrorBody)))]
pub async fn request(
    caller: Caller,
    FlowPath(name): FlowPath,
    _: NoQuery,
    Body(body): Body,
) -> Answer {
    let (def, broker, started) = (
        caller.gateway.broker.flows().get(caller.tenant(), FlowKind::Proxy, &name)?,
        &caller.gateway.broker,
        Instant::now(),
    );
    let Role::Proxy(proxy) = &def.role else {
        return Err(Refusal::FlowNotFound(FlowKind::Proxy, name).into());
    };
    caller.require(Action::Publish, &def.routes.source)?;
    let (requests, replies) = (
        broker.stream(&def.stream(&def.routes.source))?,
        broker.stream(&def.stream(&proxy.reply_stream))?,
    );
    let (record, mut scratch) = (parse_body::<RecordIn<'_>>(&body.bytes)?, Scratch::default());
    if record.reply_to().is_some() {
        return Err(ApiError::invalid(
            "the reply comes as the answer to this request; leave reply_to out",
        ));
    }
    let (new, end) =
        (record.decode(&mut scratch)?, broker.records().resolve(&replies, 0, Start::End).await?);
    let StoredOne { partition, placement, is_quarantined, .. } =
        store_one(&caller, &requests, &new, record.durability_mode, &body.memory).await?;
    if is_quarantined {
        return Err(ApiError::new(
            ErrorCode::ProxyTimeout,
            "a detour has quarantined the request, so no reply will come",
        ));
    }
    let reply = broker.flows().await_reply(
        &def,
        (partition, placement.offset),
        &replies,
        if placement.duplicate { Default::default() } else { end },
    );
    let Ok(reply) = tokio::time::timeout(Duration::from_millis(proxy.timeout_ms), reply).await
    else {
        let id = record.message_id().map_or_else(
            || requests.id_seed.message_id(partition, placement.offset).to_string(),
            str::to_owned,
        );
        return Err(ApiError::new(
            ErrorCode::ProxyTimeout,
            format!(
                "no reply came within {} ms; the request is stored, and `mq cli trace {id}` shows where it is",
                proxy.timeout_ms
            ),
        ));
    };
    let (reply, mut json) = (reply?, JsonWriter::with_capacity(0));
    caller.has_read([&reply].into_iter());
    let restored =
        Record { correlation_id: new.record.correlation_id, reply_to: None, ..reply.content() };
    json.raw("{\"reply\":").record_at(
        replies.id_seed,
        (0, reply.offset, reply.time),
        &restored,
        &Hop::all_of(&restored),
    );
    json.raw(",\"latency_ms\":").value(&(started.elapsed().as_micros() as f64 / 1e3)).raw("}");
    Ok(json_response(StatusCode::OK, caller.connection.hold(json.bytes)))
}
