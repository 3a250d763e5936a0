//! Detours.

use std::sync::atomic::Ordering::Relaxed;

use mq_actors::compile_schema;
use mq_api::{self as api, DetourInfo, DetourList, DetourSettings, DetourStep};
use mq_gateway::Caller;
use mq_model::{Check, Detour, OnFailure};
use serde_json::{Value, json};

use super::flows::prelude::*;

const ON_FAILURE: [(api::OnFailure, OnFailure); 3] = [
    (api::OnFailure::Reject, OnFailure::Reject),
    (api::OnFailure::Quarantine, OnFailure::Quarantine),
    (api::OnFailure::Pass, OnFailure::Pass),
];

fn to_check(step: &DetourStep) -> Result<Check, Refusal> {
    match (&step.validate, &step.log, &step.webhook) {
        (Some(validate), None | Some(Value::Null), None) => {
            let schema = validate.schema.to_string();
            compile_schema(&schema).map(|_| Check::Validate(schema))
        }
        (None, None | Some(Value::Null), Some(webhook)) => flows::to_webhook(webhook).map(Check::Webhook),
        (None, Some(log), None) if [Value::Null, json!(true), json!({})].contains(log) => Ok(Check::Log),
        _ => Err(Refusal::Invalid(r#"a step is one of {"validate": {"schema": …}}, {"log": {}} and {"webhook": {"url": …}}"#.into())),
    }
}

pub fn show_check(check: &Check) -> Value {
    match check {
        Check::Validate(schema) => {
            json!({"validate": {"schema": serde_json::from_str::<Value>(schema).unwrap_or_default()}})
        }
        Check::Log => json!({"log": {}}),
        Check::Webhook(webhook) => json!({"webhook": webhook}),
    }
}

pub fn to_draft(settings: &DetourSettings) -> Result<Draft, Refusal> {
    Refusal::check_range("the number of steps", settings.steps.len() as u64, 1..=16)?;
    let checks = settings.steps.iter().enumerate().map(|(index, step)| {
        to_check(step).map_err(|it| it.within(format_args!("steps[{index}]")))
    });
    let on_failure = ON_FAILURE
        .into_iter()
        .find(|(wire, _)| Some(*wire) == settings.on_failure)
        .map_or(OnFailure::Reject, |(_, it)| it);
    Draft::new(
        ("stream", &settings.stream),
        settings.filter.as_ref(),
        None,
        Role::Detour(Detour { checks: checks.collect::<Result<_, _>>()?, on_failure }),
    )
}

fn describe(def: &FlowDef, status: &FlowStatus) -> DetourInfo {
    let (Role::Detour(detour), counts) = (&def.role, &status.report.detoured) else {
        return DetourInfo::default();
    };
    build!(DetourInfo {
        etag: etag::of(def.version),
        name: def.name.to_string(),
        stream: def.routes.source.to_string(),
        filter: flows::filter_of(def),
        steps: detour.checks.iter().map(show_check).collect(),
        on_failure: ON_FAILURE[detour.on_failure as usize].0,
        enabled: !def.control.is_paused,
        passed: counts.passed.load(Relaxed),
        rewritten: counts.rewritten.load(Relaxed),
        failed: counts.failed.load(Relaxed),
        rejected: counts.rejected.load(Relaxed),
        quarantined: counts.quarantined.load(Relaxed),
    })
}

flow_routes!(
    Detour,
    "detours",
    "/v1/detours",
    "/v1/detours/{detour}",
    DetourInfo,
    DetourList { detours },
    describe,
    [list_detours, get_detour, delete_detour]
);

/// Create a detour, which is off until it is enabled, or replace its settings.
///
/// The caller needs `manage`, `consume` and `publish` on the stream.
///
/// It does not apply to what site replication brings. A failed validation names the field and quotes no value. A
/// webhook may take 2 seconds by default, and an empty 2xx accepts. Dedup compares the payload as it was sent, and
/// quotas count it as it is stored. Its counts start again when the broker does.
#[utoipa::path(put, path = "/v1/detours/{detour}", tag = "detours", request_body = DetourSettings,
    responses((status = 201, description = "Created", body = DetourInfo), (status = 200, description = "Updated", body = DetourInfo)))]
pub async fn put_detour(
    caller: Caller,
    FlowPath(name): FlowPath,
    _: NoQuery,
    JsonBody(settings): JsonBody<DetourSettings>,
) -> Answer<(StatusCode, Tagged<DetourInfo>)> {
    let draft = to_draft(&settings)?;
    settings
        .steps
        .iter()
        .filter_map(|step| step.webhook.as_ref())
        .try_for_each(|it| caller.gateway.broker.flows().check_webhook(&it.url))?;
    let (created, def, status) = draft.store(&caller, name, &settings).await?;
    Ok((super::put_status(created), tagged(def.version, describe(&def, &status))))
}
