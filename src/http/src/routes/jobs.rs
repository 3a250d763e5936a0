//! Jobs, by their message ids.

use axum::Json;
use mq_actors::{JobStage, Subscription, clock};
use mq_api::{
    self as api, JobChanged, JobInfo, JobList, JobQuery, ListedJob, RescheduleRequest, build,
};
use mq_gateway::Caller;
use mq_model::{Name, Offset, Refusal, StreamName, Timestamp, limits};

use super::{Answer, page_size, page_start};
use crate::{
    error::ApiError,
    extract::{JobPath, JsonBody, NoQuery, Query, StreamPath},
    json::to_time,
};

const STAGES: [(JobStage, api::JobStage); 4] = [
    (JobStage::Waiting, api::JobStage::Waiting),
    (JobStage::Delayed, api::JobStage::Delayed),
    (JobStage::Retrying, api::JobStage::Retrying),
    (JobStage::InFlight, api::JobStage::InFlight),
];

fn subscription(caller: &Caller, stream: &StreamName, name: Option<&str>) -> Answer<Subscription> {
    let (broker, stream) = (&caller.gateway.broker, caller.gateway.broker.stream(stream)?);
    if let Some(name) = name {
        return Ok(broker.subscription(stream, &Name::new("subscription", name)?)?);
    }
    match &broker.subscriptions().list(&stream, None, 2)[..] {
        [only] => Ok(only.clone()),
        [] => Err(ApiError::invalid("the stream has no subscription, and so no jobs; create one")),
        _ => Err(ApiError::invalid(
            "the stream has several subscriptions; name one with `subscription`",
        )),
    }
}

fn describe(it: mq_actors::ListedJob) -> ListedJob {
    build!(ListedJob {
        message_id: it.message_id,
        state: STAGES.iter().find(|stage| stage.0 == it.stage).map(|it| it.1).unwrap_or_default(),
        partition: it.partition,
        offset: it.offset.0,
        timestamp: to_time(it.stored_at),
        deliver_at: it.due_at.map(to_time),
        attempts: it.attempts,
        key: it.key,
        record_type: it.record_type,
    })
}

/// List the jobs that a subscription has not finished, without their payloads.
///
/// Redriven dead letters are not listed.
#[utoipa::path(get, path = "/v1/streams/{stream}/jobs", tag = "jobs", params(JobQuery),
    responses((status = 200, description = "One page", body = JobList)))]
pub async fn list_jobs(
    caller: Caller,
    StreamPath(stream): StreamPath,
    Query(query): Query<JobQuery>,
) -> Answer<Json<JobList>> {
    let subscription = subscription(&caller, &stream, query.subscription.as_deref())?;
    let ((partition, offset), size) =
        (page_start(query.page.as_deref())?, page_size(query.max_records)?);
    let stage = STAGES.iter().find(|it| Some(it.1) == query.state).map(|it| it.0);
    let (jobs, next) = caller
        .gateway
        .broker
        .jobs()
        .list(&subscription, stage, (partition, Offset(offset)), size)
        .await?;
    Ok(Json(build!(JobList {
        subscription: subscription.def.name.to_string(),
        jobs: jobs.into_iter().map(describe).collect(),
        next_page: next.map(|(partition, offset)| format!("{partition}:{offset}")),
    })))
}

/// Tell how far each subscription is with a job.
#[utoipa::path(get, path = "/v1/streams/{stream}/jobs/{message}", tag = "jobs",
    params(("message" = String, Path, description = "A message id")),
    responses((status = 200, description = "The job", body = JobInfo)))]
pub async fn get_job(caller: Caller, JobPath(id): JobPath, _: NoQuery) -> Answer<Json<JobInfo>> {
    Ok(Json(caller.open_stream()?.job(&id).await?))
}

/// Cancel a job, so that no subscription delivers it any more. Its record stays in the log.
///
/// It is refused with `too_late` while a worker has the job, and once every subscription has finished with it.
/// With `publish` alone, a caller may cancel only what it has published.
///
/// A replica at another site gets the change, and refuses changes of its own until it is promoted.
#[utoipa::path(post, path = "/v1/streams/{stream}/jobs/{message}/cancel", tag = "jobs",
    params(("message" = String, Path, description = "A message id")),
    responses((status = 200, description = "It is cancelled, and that is synced", body = JobChanged)))]
pub async fn cancel_job(
    caller: Caller,
    JobPath(id): JobPath,
    _: NoQuery,
) -> Answer<Json<JobChanged>> {
    Ok(Json(caller.open_stream()?.change_job(&id, None).await?))
}

/// Give a job a new time, earlier or later. It is refused as a cancel is.
#[utoipa::path(post, path = "/v1/streams/{stream}/jobs/{message}/reschedule", tag = "jobs", request_body = RescheduleRequest,
    params(("message" = String, Path, description = "A message id")),
    responses((status = 200, description = "It has its new time, and that is synced", body = JobChanged)))]
pub async fn reschedule_job(
    caller: Caller,
    JobPath(id): JobPath,
    _: NoQuery,
    JsonBody(request): JsonBody<RescheduleRequest>,
) -> Answer<Json<JobChanged>> {
    let delay_ms = match (request.delay_ms, request.deliver_at) {
        (Some(ms), None) => ms,
        (None, Some(time)) => Timestamp(time.timestamp_millis()).ms_since(clock::now()),
        _ => return Err(ApiError::invalid("give exactly one of delay_ms and deliver_at")),
    };
    Refusal::check_range("the delay in ms", delay_ms, 0..=limits::CENTURY_MS)?;
    let exact =
        request.deliver_at.filter(|_| delay_ms > 0).map(|it| Timestamp(it.timestamp_millis()));
    let due = exact.unwrap_or(clock::now().plus_ms(delay_ms));
    Ok(Json(caller.open_stream()?.change_job(&id, Some(due)).await?))
}
