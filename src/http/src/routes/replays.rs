//! Replays: jobs that copy a range of a stream.

use mq_actors::{BrokerError, Start, clock};
use mq_api::{ReplayInfo, ReplayList, ReplayRequest, Time};
use mq_gateway::Caller;
use mq_model::{Action, Offset, Replay, Steering, StreamDef, StreamName, Subject};

use super::{flows::prelude::*, put_status, read::requested_start};
use crate::{error::ApiError, json::to_time};

/// A replay is deleted this long after it was started.
const KEPT_MS: u64 = 30 * 24 * 60 * 60 * 1000;

fn describe(def: &FlowDef, status: &FlowStatus) -> ReplayInfo {
    let Role::Replay(replay) = &def.role else { return ReplayInfo::default() };
    build!(ReplayInfo {
        id: def.name.to_string(),
        stream: def.routes.source.to_string(),
        to_stream: flows::destination_of(def),
        filter: flows::filter_of(def),
        records_per_second: def.control.throttle().and_then(|it| it.per_second()),
        created_at: to_time(def.created_at),
        state: flows::state_of(def, status),
        obstacle: status.report.obstacle.clone(),
        total_records: replay.ranges.iter().map(|(start, end)| end.since(*start)).sum(),
        remaining_records: status.lag,
        copied_records: status.totals.copied,
        lost: status.totals.lost,
    })
}

flow_routes!(
    Replay,
    "replays",
    "/v1/replays",
    "/v1/replays/{replay}",
    ReplayInfo,
    ReplayList { replays },
    describe,
    [list_replays, get_replay, delete_replay]
);

async fn ranges(
    caller: &Caller,
    stream: &StreamDef,
    request: &ReplayRequest,
) -> Answer<Vec<(Offset, Offset)>> {
    let bound = |offset, time: Option<Time>, which| {
        requested_start(offset, time).map_err(|_| {
            ApiError::invalid(format!("give {which}_offset or {which}_time, not both"))
        })
    };
    let (start, end) = (
        bound(request.start_offset, request.start_time, "start")?,
        bound(request.end_offset, request.end_time, "end")?,
    );
    if request.start_offset.zip(request.end_offset).is_some_and(|(start, end)| start > end)
        || request.start_time.zip(request.end_time).is_some_and(|(start, end)| start > end)
    {
        return Err(ApiError::invalid("the range ends before it starts; swap them"));
    }
    request.partition.map(|partition| stream.locate(partition)).transpose()?;
    let (broker, mut ranges) = (&caller.gateway.broker, Vec::new());
    for partition in 0..stream.config.partitions {
        let (first, last) = (
            broker.records().resolve(stream, partition, Start::First).await?,
            broker.records().resolve(stream, partition, Start::End).await?,
        );
        let mut range = [first, last];
        for (bound, offset) in [start, end].into_iter().zip(&mut range) {
            *offset = match bound {
                _ if request.partition.is_some_and(|only| only != partition) => last,
                Some(Start::Offset(given)) => given.clamp(first, last),
                Some(time) => broker.records().resolve(stream, partition, time).await?.min(last),
                None => *offset,
            };
        }
        ranges.push((range[0], range[1].max(range[0])));
    }
    Ok(ranges)
}

/// Start a job that copies a range of a stream, exactly once and past dedup.
///
/// The caller needs `manage` and `consume` on `stream`, and `publish` on `to_stream`.
///
/// A replay is forgotten after 30 days.
#[utoipa::path(post, path = "/v1/replays", tag = "replays", request_body = ReplayRequest,
    responses((status = 201, description = "Started", body = ReplayInfo), (status = 200, description = "One with that id exists", body = ReplayInfo)))]
pub async fn start_replay(
    caller: Caller,
    _: NoQuery,
    JsonBody(request): JsonBody<ReplayRequest>,
) -> Answer<(StatusCode, Json<ReplayInfo>)> {
    let (broker, name) = (
        &caller.gateway.broker,
        Name::new(
            "replay",
            &request.id.clone().unwrap_or_else(|| format!("{:012x}", fastrand::u64(..1 << 48))),
        )?,
    );
    let [source, to] = [("stream", &*request.stream), ("to_stream", &request.to_stream)];
    let in_tenant = |field| {
        flows::stream_name(field).map(|name| StreamName { tenant: caller.tenant().clone(), name })
    };
    let (source_name, to_name) = (in_tenant(source)?, in_tenant(to)?);
    caller
        .require(Action::Consume, &source_name.name)
        .and(caller.require(Action::Publish, &to_name.name))?;
    Refusal::check_range(
        "records_per_second",
        request.records_per_second.unwrap_or(1).into(),
        1..=u64::MAX,
    )?;
    if broker.flows().get(caller.tenant(), FlowKind::Replay, &name).is_ok() {
        let def = caller.flow(FlowKind::Replay, &name)?;
        if def.routes.source != source_name.name || flows::destination_of(&def) != request.to_stream
        {
            return Err(ApiError::invalid(format!(
                "replay '{name}' exists between other streams; choose another id"
            )));
        }
        return Ok((StatusCode::OK, Json(describe(&def, &broker.flows().status(&def).await?))));
    }
    let stream = broker.stream(&to_name).and(broker.stream(&source_name))?;
    let replay = Replay {
        stream: stream.id,
        ranges: ranges(&caller, &stream, &request).await?,
        is_cancelled: false,
    };
    let draft = Draft::new(source, request.filter.as_ref(), Some(to), Role::Replay(replay))?;
    let draft = Draft {
        per_second: request.records_per_second,
        expires_at: Some(clock::now().plus_ms(KEPT_MS)),
        ..draft
    };
    let (created, def, status) = draft.store(&caller, name, &request).await?;
    Ok((put_status(created), Json(describe(&def, &status))))
}

/// Stop a replay for good. The copies that it has made stay.
#[utoipa::path(post, path = "/v1/replays/{replay}/cancel", tag = "replays",
    responses((status = 200, description = "It has stopped", body = ReplayInfo)))]
pub async fn cancel_replay(
    caller: Caller,
    FlowPath(name): FlowPath,
    _: NoQuery,
) -> Answer<Json<ReplayInfo>> {
    let (broker, find) = (&caller.gateway.broker, || caller.flow(FlowKind::Replay, &name));
    if !broker.flows().status(&*find()?).await.is_ok_and(|it| it.lag == 0) {
        broker
            .control()
            .steer(
                Subject::Flow(caller.tenant().clone(), FlowKind::Replay, name.clone()),
                Steering::CancelReplay,
                caller.author(&()),
            )
            .await?;
    }
    let def = find()?;
    let status = broker.flows().status(&def).await.map_err(BrokerError::not_in_force)?;
    Ok(Json(describe(&def, &status)))
}
