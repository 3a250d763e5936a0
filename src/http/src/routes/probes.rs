//! Test messages, once or on a schedule.

use std::sync::atomic::Ordering::Relaxed;

use mq_actors::Broker;
use mq_api::{self as api, ProbeHealth, ProbeInfo, ProbeList, ProbeSettings};
use mq_gateway::Caller;
use mq_model::{Action, Probe, StreamName, Test, TestResult, TestStatus, limits};
use serde_json::{Value, json};

use super::flows::prelude::*;
use crate::{error::ApiError, json::to_time};

fn to_test(settings: &ProbeSettings) -> Result<Test, Refusal> {
    let deadline_ms = settings.deadline_ms.unwrap_or(5000);
    Refusal::check_range("deadline_ms", deadline_ms, 1..=120_000)?;
    Refusal::check_size(
        "a test message's definition",
        json!(settings).to_string().len(),
        64 * limits::KIB,
    )?;
    Ok(Test {
        expect_stream: flows::stream_name((
            "expect_stream",
            settings.expect_stream.as_ref().unwrap_or(&settings.stream),
        ))?,
        deadline_ms,
        payload: settings.payload.as_ref().map(Value::to_string),
        expect_payload: settings.expect_payload.as_ref().map(Value::to_string),
        record_type: settings.record_type.clone(),
        key: settings.key.clone(),
        headers: settings.headers.clone().into_iter().flatten().collect(),
        webhook: settings.webhook.as_ref().map(flows::to_webhook).transpose()?,
    })
}

pub fn to_draft(settings: &ProbeSettings) -> Result<Draft, Refusal> {
    let interval_ms = settings.interval_ms.unwrap_or(60_000);
    Refusal::check_range("interval_ms", interval_ms, 100..=limits::LEASE_MS)?;
    let probe = Probe { test: to_test(settings)?, interval_ms, turning_point: None };
    Draft::new(("stream", &settings.stream), None, None, Role::Probe(Box::new(probe)))
}

fn to_status(status: TestStatus) -> api::TestStatus {
    status.as_str().parse().unwrap_or_default()
}

fn show_result(it: &TestResult) -> api::TestResult {
    build!(api::TestResult {
        status: to_status(it.status),
        at: to_time(it.at),
        message_id: it.message_id.clone(),
        latency_ms: it.latency_us.map(|us| us as f64 / 1e3),
        last_step: it.last_step.clone(),
    })
}

fn describe(def: &FlowDef, status: &FlowStatus) -> ProbeInfo {
    let Role::Probe(probe) = &def.role else { return ProbeInfo::default() };
    let (Probe { test, interval_ms, turning_point }, recent) = (&**probe, &status.report.results);
    let results: Vec<_> = recent
        .iter()
        .chain(turning_point.iter().filter(|_| recent.is_empty()))
        .map(show_result)
        .collect();
    let parse = |json: &Option<String>| serde_json::from_str(json.as_ref()?).ok();
    build!(ProbeInfo {
        etag: etag::of(def.version),
        name: def.name.to_string(),
        stream: def.routes.source.to_string(),
        expect_stream: test.expect_stream.to_string(),
        deadline_ms: test.deadline_ms,
        interval_ms: *interval_ms,
        payload: parse(&test.payload),
        expect_payload: parse(&test.expect_payload),
        record_type: test.record_type.clone(),
        key: test.key.clone(),
        headers: test.headers.iter().cloned().collect(),
        webhook: test.webhook.as_ref().map(|it| json!(it)),
        state: flows::state_of(def, status),
        status: results.last().map(|it| it.status).unwrap_or_default(),
        results,
    })
}

pub fn health(broker: &Broker) -> ProbeHealth {
    let failure = |name: String, it: &TestResult| {
        (it.status != TestStatus::Ok).then(|| {
            format!(
                "{name}: {}, {}",
                it.status.as_str(),
                it.last_step.as_deref().unwrap_or_default()
            )
        })
    };
    let of_probe = |def: &FlowDef| match &def.role {
        Role::Probe(probe) if !def.control.is_paused => {
            failure(format!("{}/{}", def.tenant, def.name), probe.turning_point.as_ref()?)
        }
        _ => None,
    };
    let (mut failing, own): (Vec<_>, _) = (
        broker.with_catalog(|catalog| catalog.flows().filter_map(|def| of_probe(def)).collect()),
        broker.monitor().self_test(),
    );
    failing.extend(own.as_ref().and_then(|it| failure("mq.self".to_owned(), it)));
    build!(ProbeHealth {
        built_in: own.map(|it| to_status(it.status)).unwrap_or_default(),
        failing
    })
}

flow_routes!(
    Probe,
    "probes",
    "/v1/probes",
    "/v1/probes/{probe}",
    ProbeInfo,
    ProbeList { probes },
    describe,
    [list_probes, get_probe, delete_probe]
);

/// Create a probe, which runs at once and then on its schedule, or replace its settings.
///
/// The caller needs `manage` and `publish` on `stream`, and `consume` on `expect_stream`.
#[utoipa::path(put, path = "/v1/probes/{probe}", tag = "probes", request_body = ProbeSettings,
    responses((status = 201, description = "Created", body = ProbeInfo), (status = 200, description = "Updated", body = ProbeInfo)))]
pub async fn put_probe(
    caller: Caller,
    FlowPath(name): FlowPath,
    _: NoQuery,
    JsonBody(settings): JsonBody<ProbeSettings>,
) -> Answer<(StatusCode, Tagged<ProbeInfo>)> {
    let draft = to_draft(&settings)?;
    settings
        .webhook
        .iter()
        .try_for_each(|it| caller.gateway.broker.flows().check_webhook(&it.url))?;
    let (created, def, status) = draft.store(&caller, name, &settings).await?;
    Ok((super::put_status(created), tagged(def.version, describe(&def, &status))))
}

/// Send one test message, and wait for it where it should arrive.
///
/// The caller needs `publish` on `stream`, and `consume` on `expect_stream`.
#[utoipa::path(post, path = "/v1/test-messages", tag = "probes", request_body = ProbeSettings,
    responses((status = 200, description = "How it went, even if it failed", body = api::TestResult)))]
pub async fn send_test(
    app: super::State,
    caller: Caller,
    _: NoQuery,
    JsonBody(settings): JsonBody<ProbeSettings>,
) -> Answer<Json<api::TestResult>> {
    if settings.interval_ms.is_some() {
        return Err(ApiError::invalid("this route runs once; for interval_ms, create a probe"));
    }
    let (name, test, broker) = (
        flows::stream_name(("stream", &settings.stream))?,
        to_test(&settings)?,
        &caller.gateway.broker,
    );
    caller.require(Action::Publish, &name)?;
    caller.require(Action::Consume, &test.expect_stream)?;
    if let Some(webhook) = &test.webhook {
        caller.require(Action::Manage, &name)?;
        broker.flows().check_webhook(&webhook.url)?;
    }
    let [stream, expected] = [name, test.expect_stream.clone()]
        .map(|name| StreamName { tenant: caller.tenant().clone(), name });
    broker.stream(&stream).and(broker.stream(&expected))?;
    let bytes = test.payload.as_ref().map_or(0, String::len);
    drop(caller.admit(1, bytes, bytes)?);
    let result = broker.run_test(&stream, &test, caller.principal().name.as_str()).await;
    if result.status != TestStatus::Ok {
        app.metrics.failed_tests.fetch_add(1, Relaxed);
        broker.report_test(&stream, None, &test, &result).await;
        let detail = json!({"status": result.status.as_str(), "last_step": result.last_step});
        caller
            .record_as(caller.author_as(("test.fail", &format!("stream:{stream}")), None, &detail))
            .await?;
    }
    Ok(Json(show_result(&result)))
}
