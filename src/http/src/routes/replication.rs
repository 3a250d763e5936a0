//! Site replication: bindings, their workers, and the receiving side.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};
use mq_actors::{BrokerError, HEARTBEAT, SHIPMENT_BYTES, memory::Reservation};
use mq_api::{
    ApplyRequest, ApplyResponse, BindingInfo, BindingList, BindingSettings, ErrorCode,
    PromoteRequest, ReplicaInfo, ReplicationCheckpoint, ReplicationControl, ReplicationStatus,
    SchedulerStatus, TransportStatus, WorkerList, WorkerRequest,
};
use mq_gateway::Caller;
use mq_model::{Action, Steering, StreamDef, StreamName, Subject, limits};

use super::flows::prelude::*;
use crate::{
    DEFAULT_SITE,
    error::ApiError,
    extract::{Body, ValueLimit},
    json::{parse_body, to_time},
    replication::{answer_to_wire, describe, from_wire, to_binding},
};

/// Higher than for other bodies, since a worker can't send less: each of many small batches takes
/// seven values, and each consumer some in every partition. Most are numbers, which take little memory.
const SHIPMENT_VALUES: ValueLimit =
    ValueLimit { what: "the shipment", max_values: 2_000_000, value_bytes: 64 };

/// The tenant's bindings whose stream the caller has the route's grant on.
fn bindings(caller: &Caller) -> Vec<Arc<FlowDef>> {
    caller.gateway.broker.with_catalog(|catalog| {
        catalog
            .flows_of(caller.tenant(), FlowKind::Replication)
            .filter(|it| caller.covers(&it.routes.source))
            .cloned()
            .collect()
    })
}

async fn describe_all(
    caller: &Caller,
    defs: &[Arc<FlowDef>],
) -> Result<Vec<BindingInfo>, BrokerError> {
    let broker = &caller.gateway.broker;
    try_join_all(
        defs.iter().map(|def| async {
            Ok(describe(broker, def, &broker.flows().status(def).await?).await)
        }),
    )
    .await
}

async fn describe_replica(caller: &Caller, stream: &StreamDef) -> Answer<Option<ReplicaInfo>> {
    let Some(replica) = &stream.replica else { return Ok(None) };
    let partitions = caller.gateway.broker.streams().partitions(stream).await?;
    Ok(replica.via.last().map(|site| {
        build!(ReplicaInfo {
            stream: stream.name.to_string(),
            source_site: site.to_string(),
            promoted_at: replica.promoted_at.map(to_time),
            end_offsets: partitions.iter().map(|it| it.end_offset.0).collect(),
        })
    }))
}

/// List the bindings whose stream the caller may observe or manage, by name.
#[utoipa::path(get, path = "/v1/replication/bindings", tag = "replication", params(ListQuery),
    responses((status = 200, description = "One page", body = BindingList)))]
pub async fn list_bindings(
    caller: Caller,
    Query(query): Query<ListQuery>,
) -> Answer<Json<BindingList>> {
    let (found, next_page) = flows::list(&caller, FlowKind::Replication, &query).await?;
    let bindings =
        join_all(found.iter().map(|(def, status)| describe(&caller.gateway.broker, def, status)))
            .await;
    Ok(Json(build!(BindingList { bindings, next_page })))
}

/// Describe a binding and its worker.
#[utoipa::path(get, path = "/v1/replication/bindings/{binding}", tag = "replication",
    responses((status = 200, description = "The binding", body = BindingInfo)))]
pub async fn get_binding(
    caller: Caller,
    FlowPath(name): FlowPath,
    _: NoQuery,
) -> Answer<Tagged<BindingInfo>> {
    let (broker, def) = (&caller.gateway.broker, caller.flow(FlowKind::Replication, &name)?);
    let status = broker.flows().status(&def).await?;
    Ok(tagged(def.version, describe(broker, &def, &status).await))
}

/// Replicate a stream to another site, or replace a binding's settings and keep its checkpoints.
///
/// A binding that would make a loop is refused. It ships only what is synced, up to 4 MiB at a time, and retries
/// 250 ms to 10 s apart. The replica starts with the source's settings, and then follows only its number of
/// partitions. Times never go back in a partition: once a delay or a lease has ended on the replica, records that
/// arrive with an earlier time get that time.
#[utoipa::path(put, path = "/v1/replication/bindings/{binding}", tag = "replication", request_body = BindingSettings,
    responses((status = 201, description = "Created", body = BindingInfo), (status = 200, description = "Updated", body = BindingInfo)))]
pub async fn put_binding(
    app: super::State,
    caller: Caller,
    FlowPath(name): FlowPath,
    _: NoQuery,
    JsonBody(settings): JsonBody<BindingSettings>,
) -> Answer<(StatusCode, Tagged<BindingInfo>)> {
    let (stream, binding) = to_binding(&settings, &app.settings.site)?;
    let draft =
        Draft::new(("stream", stream.as_str()), None, None, Role::Replication(Box::new(binding)))?;
    let (created, def, status) = draft.store(&caller, name, &settings).await?;
    Ok((
        super::put_status(created),
        tagged(def.version, describe(&caller.gateway.broker, &def, &status).await),
    ))
}

/// Delete a binding. Its replica stays.
#[utoipa::path(delete, path = "/v1/replication/bindings/{binding}", tag = "replication",
    responses((status = 204, description = "Deleted")))]
pub async fn delete_binding(
    caller: Caller,
    FlowPath(name): FlowPath,
    _: NoQuery,
) -> Answer<StatusCode> {
    caller.delete_flow(FlowKind::Replication, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Say how replication from and to this broker is doing, even if there is none.
#[utoipa::path(get, path = "/v1/replication/status", tag = "replication",
    responses((status = 200, description = "The status", body = ReplicationStatus)))]
pub async fn replication_status(
    app: super::State,
    caller: Caller,
    _: NoQuery,
) -> Answer<Json<ReplicationStatus>> {
    let (broker, defs, mut checkpoints) = (&caller.gateway.broker, bindings(&caller), Vec::new());
    let workers = describe_all(&caller, &defs).await?;
    for def in &defs {
        let Ok(source) = broker.stream(&def.stream(&def.routes.source)) else { continue };
        let cursors = broker.flows().cursors(def, &source).await?;
        checkpoints.extend(cursors.into_iter().map(|(partition, next, end)| {
            build!(ReplicationCheckpoint {
                binding: def.name.to_string(),
                stream: def.routes.source.to_string(),
                partition,
                next_offset: next.0,
                end_offset: end.0
            })
        }));
    }
    let replicas: Vec<_> = broker.with_catalog(|catalog| {
        catalog
            .streams(caller.tenant(), None)
            .filter(|it| it.replica.is_some() && caller.covers(&it.name.name))
            .cloned()
            .collect()
    });
    let names = |is_listed: fn(&FlowDef) -> bool| {
        defs.iter().filter(|it| is_listed(it)).map(|it| it.name.to_string()).collect()
    };
    let state = if defs.is_empty() { "not_configured" } else { "running" }.to_owned();
    let unencrypted = names(|def| {
        def.binding().is_some_and(|it| !it.target_url.to_ascii_lowercase().starts_with("https:"))
    });
    let targets = try_join_all(replicas.iter().map(|it| describe_replica(&caller, it))).await?;
    Ok(Json(build!(ReplicationStatus {
        site: app.settings.site.clone(),
        scheduler: build!(SchedulerStatus { state, heartbeat_ms: HEARTBEAT.as_millis() as u64 }),
        transport: build!(TransportStatus {
            protocol: "http".to_owned(),
            max_shipment_bytes: SHIPMENT_BYTES,
            unencrypted
        }),
        workers,
        checkpoints,
        targets: targets.into_iter().flatten().collect(),
        control: build!(ReplicationControl { paused: names(|def| def.control.is_paused) }),
    })))
}

/// Run each worker that is not paused once, whatever its backoff, and report.
#[utoipa::path(post, path = "/v1/replication/workers/poll", tag = "replication",
    responses((status = 200, description = "The workers afterwards", body = WorkerList)))]
pub async fn poll_workers(caller: Caller, _: NoQuery) -> Answer<Json<WorkerList>> {
    let defs = bindings(&caller);
    if defs.is_empty() {
        return Err(ApiError::new(
            ErrorCode::ReplicationNotConfigured,
            "there is no binding; create one with `mq cli replication bind`",
        ));
    }
    join_all(defs.iter().map(|def| caller.gateway.broker.flows().poll_worker(def)))
        .await
        .into_iter()
        .collect::<Result<(), _>>()?;
    caller.record(&()).await?;
    Ok(Json(build!(WorkerList { workers: describe_all(&caller, &defs).await? })))
}

async fn steer(caller: &Caller, request: &WorkerRequest, pauses: bool) -> Answer<Json<WorkerList>> {
    if request.stream.is_none() && request.binding.is_none() {
        return Err(ApiError::invalid(
            "say which worker: give stream, and perhaps source_site and target_site, or give binding",
        ));
    }
    check_reason(request.reason.as_deref())?;
    let fits = |given: &Option<String>, name: &Name| {
        given.as_ref().is_none_or(|given| given == name.as_str())
    };
    let is_meant = |def: &Arc<FlowDef>| {
        def.binding().is_some_and(|it| {
            fits(&request.stream, &def.routes.source)
                && fits(&request.binding, &def.name)
                && fits(&request.source_site, &it.source_site)
                && fits(&request.target_site, &it.target_site)
        })
    };
    let selected = || bindings(caller).into_iter().filter(is_meant).collect::<Vec<_>>();
    if selected().is_empty() {
        return Err(ApiError::new(
            ErrorCode::ReplicationWorkerNotFound,
            "no binding has that stream and those sites; /v1/replication/status lists the workers",
        ));
    }
    for def in selected() {
        let by =
            caller.author_as((caller.policy.action, &def.target()), request.reason.as_deref(), &());
        caller
            .gateway
            .broker
            .control()
            .steer(
                Subject::Flow(def.tenant.clone(), def.kind(), def.name.clone()),
                Steering::Pause(pauses),
                by,
            )
            .await?;
    }
    let workers = describe_all(caller, &selected()).await.map_err(BrokerError::not_in_force)?;
    Ok(Json(build!(WorkerList { workers })))
}

fn check_reason(reason: Option<&str>) -> Result<(), Refusal> {
    Refusal::check_size("reason", reason.map_or(0, str::len), limits::LABEL_BYTES)
}

/// Pause workers. Nothing that is published afterwards is shipped until they are resumed.
#[utoipa::path(post, path = "/v1/replication/workers/pause", tag = "replication", request_body = WorkerRequest,
    responses((status = 200, description = "Those workers", body = WorkerList)))]
pub async fn pause_workers(
    caller: Caller,
    _: NoQuery,
    JsonBody(request): JsonBody<WorkerRequest>,
) -> Answer<Json<WorkerList>> {
    steer(&caller, &request, true).await
}

/// Resume workers.
#[utoipa::path(post, path = "/v1/replication/workers/resume", tag = "replication", request_body = WorkerRequest,
    responses((status = 200, description = "Those workers", body = WorkerList)))]
pub async fn resume_workers(
    caller: Caller,
    _: NoQuery,
    JsonBody(request): JsonBody<WorkerRequest>,
) -> Answer<Json<WorkerList>> {
    steer(&caller, &request, false).await
}

/// At the target: make a replica writable. From then on it refuses its old source.
#[utoipa::path(post, path = "/v1/replication/promote", tag = "replication", request_body = PromoteRequest,
    responses((status = 200, description = "It is writable", body = ReplicaInfo)))]
pub async fn promote(
    caller: Caller,
    _: NoQuery,
    JsonBody(request): JsonBody<PromoteRequest>,
) -> Answer<Json<ReplicaInfo>> {
    let name =
        StreamName { tenant: caller.tenant().clone(), name: Name::new("stream", &request.stream)? };
    caller.require(Action::Manage, &name.name)?;
    check_reason(request.reason.as_deref())?;
    let by = caller.author_as(
        (caller.policy.action, &format!("stream:{name}")),
        request.reason.as_deref(),
        &(),
    );
    Ok(Json(
        describe_replica(&caller, &*caller.gateway.broker.promote(&name, by).await?)
            .await?
            .unwrap_or_default(),
    ))
}

/// Take what a worker of another site sends. The first call creates the replica.
///
/// The caller needs `manage` and `publish` on the stream. It is refused with `stream_mismatch`,
/// `policy_mismatch`, `gap`, `duplicate_conflict` or `payload_too_large`; other partitions may have been applied.
#[utoipa::path(post, path = "/v1/replication/target/apply", tag = "replication", request_body = ApplyRequest,
    responses((status = 200, description = "Applied, now or before, and synced", body = ApplyResponse)))]
pub async fn apply(
    app: super::State,
    caller: Caller,
    _: NoQuery,
    Body(body): Body,
) -> Answer<Json<ApplyResponse>> {
    apply_at(&app.settings.site, &caller, &body.bytes, Bytes::new(), &body.memory).await.map(Json)
}

/// `bodies` are those that followed the JSON in a session.
pub async fn apply_at(
    site: &str,
    caller: &Caller,
    json: &[u8],
    bodies: Bytes,
    memory: &Reservation,
) -> Answer<ApplyResponse> {
    SHIPMENT_VALUES.reserve(json, memory).await?;
    let request = parse_body::<ApplyRequest>(json)?;
    let meant = Name::new("target_site", &request.target_site)?;
    let shipment = tokio::task::block_in_place(|| from_wire(request, bodies))?;
    [Action::Manage, Action::Publish]
        .into_iter()
        .try_for_each(|action| caller.require(action, &shipment.stream))?;
    if shipment.via.contains(&meant) {
        return Err(Refusal::PolicyMismatch(format!("these records have been at site {meant} already, so this would replicate in a loop; delete the binding")).into());
    }
    if site != DEFAULT_SITE && site != meant.as_str() {
        return Err(Refusal::PolicyMismatch(format!("the binding is for site {meant}, and this is {site}; correct its target_site or its target_url")).into());
    }
    let bodies = shipment.parts.iter().flat_map(|part| &part.batches).map(|it| &it.body);
    let (records, bytes) = bodies.fold((0, 0), |(records, bytes), it| {
        (records + u64::from(it.records), bytes + it.bytes.len())
    });
    // The source site has applied the publish rates, so only the storage quota applies here.
    let _admission = caller.admit(0, 0, bytes)?;
    let by =
        |action, target: String| caller.author_as((action, &target), Some("site replication"), &());
    let scopes = caller.principal().scopes(Action::Purge);
    let applied =
        caller.gateway.broker.apply_shipment(caller.tenant(), shipment, (&scopes, &by)).await?;
    caller.count_as("replication.apply", records, bytes as u64);
    Ok(answer_to_wire(applied))
}
