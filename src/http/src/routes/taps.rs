//! Wire taps.

use mq_actors::clock;
use mq_api::{StartAt, TapInfo, TapList, TapSettings};
use mq_gateway::Caller;
use mq_model::{Tap, Timestamp};

use super::flows::prelude::*;
use crate::json::to_time;

pub fn to_draft(settings: &TapSettings) -> Result<Draft, Refusal> {
    let (sample, now, invalid) = (settings.sample.unwrap_or(1.0), clock::now(), |text: &str| {
        Err(Refusal::Invalid(text.into()))
    });
    let expires_at = settings
        .expires_at
        .map(|at| Timestamp(at.timestamp_millis()))
        .or(settings.expires_in_ms.map(|ms| now.plus_ms(ms)));
    if !(0.0..=1.0).contains(&sample) {
        return invalid(
            "sample is the share of records to copy; give 0 to 1, as in 0.1 for a tenth",
        );
    }
    if settings.expires_at.is_some() && settings.expires_in_ms.is_some()
        || expires_at.is_some_and(|at| at <= now)
    {
        return invalid("give either expires_in_ms or expires_at, for a time in the future");
    }
    let tap = Tap {
        sample: (sample * f64::from(Tap::ALL)).round() as u32,
        include_payload: settings.include_payload.unwrap_or(true),
    };
    let draft = Draft::new(
        ("stream", &settings.stream),
        settings.filter.as_ref(),
        Some(("to_stream", &settings.to_stream)),
        Role::Tap(tap),
    )?;
    Ok(Draft { starts_at_latest: settings.start != Some(StartAt::Earliest), expires_at, ..draft })
}

fn describe(def: &FlowDef, status: &FlowStatus) -> TapInfo {
    let Role::Tap(tap) = def.role else { return TapInfo::default() };
    build!(TapInfo {
        etag: etag::of(def.version),
        name: def.name.to_string(),
        stream: def.routes.source.to_string(),
        to_stream: flows::destination_of(def),
        filter: flows::filter_of(def),
        sample: f64::from(tap.sample) / f64::from(Tap::ALL),
        include_payload: tap.include_payload,
        expires_at: def.expires_at.map(to_time),
        state: flows::state_of(def, status),
        obstacle: status.report.obstacle.clone(),
        lag: status.lag,
        copied_records: status.totals.copied,
        missed: status.totals.lost,
    })
}

flow_routes!(
    Tap,
    "taps",
    "/v1/taps",
    "/v1/taps/{tap}",
    TapInfo,
    TapList { taps },
    describe,
    [list_taps, get_tap, delete_tap]
);

/// Create a tap, or replace its settings.
///
/// It never holds up publishers. The caller needs `manage` and `consume` on
/// `stream`, and `publish` on `to_stream`.
#[utoipa::path(put, path = "/v1/taps/{tap}", tag = "taps", request_body = TapSettings,
    responses((status = 201, description = "Created", body = TapInfo), (status = 200, description = "Updated", body = TapInfo)))]
pub async fn put_tap(
    caller: Caller,
    FlowPath(name): FlowPath,
    _: NoQuery,
    JsonBody(settings): JsonBody<TapSettings>,
) -> Answer<(StatusCode, Tagged<TapInfo>)> {
    let draft = to_draft(&settings)?;
    let (created, def, status) = draft.store(&caller, name, &settings).await?;
    Ok((super::put_status(created), tagged(def.version, describe(&def, &status))))
}
