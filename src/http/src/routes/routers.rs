//! Routers.

use mq_api::{RouterInfo, RouterList, RouterSettings, RuleInfo, StartAt};
use mq_gateway::Caller;
use mq_model::{Routes, Rule};

use super::flows::prelude::*;
use crate::json::{from_filter, to_filter};

fn to_rule(rule: mq_api::Rule) -> Result<Rule, Refusal> {
    let to =
        rule.to.ok_or_else(|| Refusal::Invalid("a rule needs to, a list of streams".into()))?;
    Ok(Rule {
        filter: to_filter(rule.filter.unwrap_or_default())?,
        to: to.iter().map(|name| Name::new("stream", name)).collect::<Result<_, _>>()?,
    })
}

fn to_routes(settings: RouterSettings) -> Result<Routes, Refusal> {
    let rules = settings.rules.into_iter().flatten().enumerate();
    let routes = Routes {
        source: Name::new("stream", &settings.source).map_err(|it| it.within("source"))?,
        rules: rules
            .map(|(index, rule)| {
                to_rule(rule).map_err(|it| it.within(format_args!("rules[{index}]")))
            })
            .collect::<Result<_, _>>()?,
        unmatched: settings
            .unmatched
            .map(|name| Name::new("stream", &name).map_err(|it| it.within("unmatched")))
            .transpose()?,
    };
    if routes.rules.is_empty() && routes.unmatched.is_none() {
        return Err(Refusal::Invalid(
            "this router would pass over every record; give it rules or unmatched".into(),
        ));
    }
    Ok(routes)
}

pub fn to_draft(settings: &RouterSettings) -> Result<Draft, Refusal> {
    Ok(Draft {
        starts_at_latest: settings.start == Some(StartAt::Latest),
        ..Draft::of(to_routes(settings.clone())?, Role::Router)
    })
}

fn describe(def: &FlowDef, status: &FlowStatus) -> RouterInfo {
    let rule = |it: &Rule| {
        build!(RuleInfo {
            filter: from_filter(&it.filter),
            to: it.to.iter().map(Name::to_string).collect()
        })
    };
    build!(RouterInfo {
        etag: etag::of(def.version),
        name: def.name.to_string(),
        source: def.routes.source.to_string(),
        rules: def.routes.rules.iter().map(rule).collect(),
        unmatched: def.routes.unmatched.as_ref().map(Name::to_string),
        state: flows::state_of(def, status),
        obstacle: status.report.obstacle.clone(),
        lag: status.lag,
        routed_records: status.totals.copied,
        unmatched_records: status.totals.unmatched,
        lost: status.totals.lost,
    })
}

flow_routes!(
    Router,
    "routers",
    "/v1/routers",
    "/v1/routers/{router}",
    RouterInfo,
    RouterList { routers },
    describe,
    [list_routers, get_router, delete_router]
);

/// Create a router, or replace its rules.
///
/// Each source record reaches each of its destinations exactly once. A cycle is refused. The caller
/// needs `manage` and `consume` on the source, and `publish` on every destination.
#[utoipa::path(put, path = "/v1/routers/{router}", tag = "routers", request_body = RouterSettings,
    responses((status = 201, description = "Created", body = RouterInfo), (status = 200, description = "Updated", body = RouterInfo)))]
pub async fn put_router(
    caller: Caller,
    FlowPath(name): FlowPath,
    _: NoQuery,
    JsonBody(settings): JsonBody<RouterSettings>,
) -> Answer<(StatusCode, Tagged<RouterInfo>)> {
    let draft = to_draft(&settings)?;
    let (created, def, status) = draft.store(&caller, name, &settings).await?;
    Ok((super::put_status(created), tagged(def.version, describe(&def, &status))))
}
