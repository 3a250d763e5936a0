//! Records that are published at set times.

use mq_actors::{Timetable, clock, job_at};
use mq_api::{self as api, ScheduleInfo, ScheduleList, ScheduleSettings};
use mq_gateway::Caller;
use mq_model::{Action, Job, Missed, Recurrence, StreamName, Times, limits};
use serde_json::json;

use super::flows::prelude::*;
use crate::json::to_time;

const SHOWN_TIMES: usize = 5;

fn to_times(settings: &ScheduleSettings) -> Result<Times, Refusal> {
    match (&settings.cron, settings.every_ms, &settings.timezone) {
        (Some(expression), None, timezone) => {
            Refusal::check_label("cron", expression.as_bytes())?;
            let timezone = timezone.clone().unwrap_or_else(|| "UTC".into());
            Ok(Times::Cron { expression: expression.clone(), timezone })
        }
        (None, Some(ms), None) => Refusal::check_range("every_ms", ms, 1000..=limits::CENTURY_MS)
            .map(|()| Times::Every { ms }),
        (None, Some(_), Some(_)) => {
            Err(Refusal::Invalid("timezone is only for cron; leave it out".into()))
        }
        _ => Err(Refusal::Invalid("give exactly one of cron and every_ms".into())),
    }
}

pub fn to_draft(settings: &ScheduleSettings) -> Result<Draft, Refusal> {
    Refusal::check_size(
        "a schedule's definition",
        json!(settings).to_string().len(),
        64 * limits::KIB,
    )?;
    let recurrence = Recurrence {
        times: to_times(settings)?,
        missed: match settings.missed.unwrap_or_default() {
            api::Missed::CatchUp => Missed::CatchUp,
            api::Missed::Skip => Missed::Skip,
            _ => Missed::Once,
        },
        since: clock::now(),
        job: Job {
            payload: settings.payload.as_ref().map_or_else(|| "{}".into(), ToString::to_string),
            record_type: settings.record_type.clone(),
            key: settings.key.clone(),
            correlation_id: settings.correlation_id.clone(),
            headers: settings.headers.clone().into_iter().flatten().collect(),
            priority: settings.priority,
            ttl_ms: settings.ttl_ms,
            reply_to: settings.reply_to.clone(),
            delay_ms: settings.delay_ms,
        },
    };
    let never = || Refusal::Invalid("cron names a date that never comes".into());
    Timetable::new(&recurrence)?.after(recurrence.since).ok_or_else(never)?;
    Draft::new(("stream", &settings.stream), None, None, Role::Schedule(recurrence.into()))
}

fn describe(def: &FlowDef, status: &FlowStatus) -> ScheduleInfo {
    let Role::Schedule(recurrence) = &def.role else { return ScheduleInfo::default() };
    let (Recurrence { times, missed, since, job }, now) = (&**recurrence, clock::now());
    let table = Timetable::new(recurrence).ok();
    let next = |last: &_| table.as_ref()?.next(*last, now);
    let next_times = std::iter::successors(next(&status.last_fired.unwrap_or(*since)), next);
    let (cron, timezone, every_ms) = match times.clone() {
        Times::Cron { expression, timezone } => (Some(expression), Some(timezone), None),
        Times::Every { ms } => (None, None, Some(ms)),
    };
    build!(ScheduleInfo {
        name: def.name.to_string(),
        etag: etag::of(def.version),
        stream: def.routes.source.to_string(),
        cron,
        timezone,
        every_ms,
        missed: match missed {
            Missed::Once => api::Missed::Once,
            Missed::CatchUp => api::Missed::CatchUp,
            Missed::Skip => api::Missed::Skip,
        },
        payload: serde_json::from_str(&job.payload).ok(),
        record_type: job.record_type.clone(),
        key: job.key.clone(),
        correlation_id: job.correlation_id.clone(),
        headers: job.headers.iter().cloned().collect(),
        priority: job.priority,
        ttl_ms: job.ttl_ms,
        reply_to: job.reply_to.clone(),
        delay_ms: job.delay_ms,
        state: flows::state_of(def, status),
        obstacle: status.report.obstacle.clone(),
        last_time: status.last_fired.map(to_time),
        next_times: next_times.take(SHOWN_TIMES).map(to_time).collect(),
    })
}

fn conceal(caller: &Caller, mut info: ScheduleInfo) -> ScheduleInfo {
    if !caller.principal().may(&[Action::Consume, Action::Manage], &info.stream) {
        (info.payload, info.headers) = Default::default();
    }
    info
}

flow_routes!(
    Schedule,
    "schedules",
    "/v1/schedules",
    "/v1/schedules/{schedule}",
    ScheduleInfo,
    ScheduleList { schedules },
    describe,
    [list_schedules, get_schedule, delete_schedule],
    conceal
);

/// Create a schedule, which publishes a record at each of its times, or replace its settings.
///
/// The caller needs `manage` and `publish` on `stream`.
///
/// Without a key, its records go to partition 0. Time zone rules are those of the broker's release.
#[utoipa::path(put, path = "/v1/schedules/{schedule}", tag = "schedules", request_body = ScheduleSettings,
    responses((status = 201, description = "Created", body = ScheduleInfo), (status = 200, description = "Updated", body = ScheduleInfo)))]
pub async fn put_schedule(
    caller: Caller,
    FlowPath(name): FlowPath,
    _: NoQuery,
    JsonBody(settings): JsonBody<ScheduleSettings>,
) -> Answer<(StatusCode, Tagged<ScheduleInfo>)> {
    let draft = to_draft(&settings)?;
    caller.require(Action::Manage, &draft.routes.source)?;
    let stream = StreamName { tenant: caller.tenant().clone(), name: draft.routes.source.clone() };
    if let Role::Schedule(it) = &draft.role {
        job_at(&it.job, &name, &*caller.gateway.broker.stream(&stream)?, it.since)?;
    }
    let (created, def, status) = draft.store(&caller, name, &settings).await?;
    Ok((super::put_status(created), tagged(def.version, describe(&def, &status))))
}
