//! Routers.

use axum::{Json, http::StatusCode};
use futures_util::future::join_all;
use mq_api::{
    ErrorCode, FlowState, ListQuery, RouterInfo, RouterList, RouterSettings, RuleInfo, StartAt,
    build,
};
use mq_model::{Action, Name, Refusal, RouterDef, Routes, Rule};

use super::{Answer, State, list_page, page_of, put_status};
use crate::{
    access::Caller,
    app::App,
    error::ApiError,
    http::{JsonBody, NoQuery, Query, RouterPath, Tenant},
    json::{from_filter, to_filter},
};

fn to_rule(rule: mq_api::Rule) -> Result<Rule, Refusal> {
    let to =
        rule.to.ok_or_else(|| Refusal::Invalid("a rule needs to, a list of streams".into()))?;
    Ok(Rule {
        filter: to_filter(rule.filter.unwrap_or_default())?,
        to: to.iter().map(|name| Name::new("stream", name)).collect::<Result<_, _>>()?,
    })
}

pub fn to_routes(settings: RouterSettings) -> Result<Routes, Refusal> {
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

/// It does not name the source, which the caller has no grant on.
fn not_its_router(name: &Name) -> ApiError {
    ApiError::new(
        ErrorCode::Forbidden,
        format!(
            "router '{name}' reads a stream that this principal may not manage; ask an administrator"
        ),
    )
}

fn check_may_change(caller: &Caller, name: &Name) -> Answer<()> {
    let existing = caller.app.broker.router(caller.tenant(), name);
    if existing.is_ok_and(|def| !caller.covers(&def.routes.source)) {
        Err(not_its_router(name))
    } else {
        Ok(())
    }
}

async fn describe(app: &App, def: &RouterDef) -> RouterInfo {
    let status = app.broker.router_status(def).await;
    let rule = |it: &Rule| {
        build!(RuleInfo {
            filter: from_filter(&it.filter),
            to: it.to.iter().map(Name::to_string).collect()
        })
    };
    build!(RouterInfo {
        name: def.name.to_string(),
        source: def.routes.source.to_string(),
        rules: def.routes.rules.iter().map(rule).collect(),
        unmatched: def.routes.unmatched.as_ref().map(Name::to_string),
        state: if status.obstacle.is_some() { FlowState::Held } else { FlowState::Running },
        obstacle: status.obstacle,
        lag: status.lag,
        routed_records: status.totals.copied,
        unmatched_records: status.totals.unmatched,
        lost: status.totals.lost,
    })
}

/// List the routers whose source the caller may observe or manage, by name.
#[utoipa::path(get, path = "/v1/routers", tag = "routers", params(ListQuery),
    responses((status = 200, description = "One page", body = RouterList)))]
pub async fn list_routers(
    app: State,
    caller: Caller,
    Tenant(tenant): Tenant,
    Query(query): Query<ListQuery>,
) -> Answer<Json<RouterList>> {
    let (defs, next_page) = list_page(
        &query,
        |after, count| {
            app.broker.with_catalog(|catalog| {
                let shown = catalog
                    .routers()
                    .filter(|it| it.tenant == tenant && caller.covers(&it.routes.source));
                page_of(shown, |it| &it.name, after, count)
            })
        },
        |it| &it.name,
    )?;
    Ok(Json(build!(RouterList {
        routers: join_all(defs.iter().map(|def| describe(&app, def))).await,
        next_page
    })))
}

/// Describe a router: its rules, its lag, and what holds it back.
#[utoipa::path(get, path = "/v1/routers/{router}", tag = "routers",
    responses((status = 200, description = "The router", body = RouterInfo)))]
pub async fn get_router(
    app: State,
    caller: Caller,
    RouterPath(tenant, name): RouterPath,
    _: NoQuery,
) -> Answer<Json<RouterInfo>> {
    let def = app.broker.router(&tenant, &name)?;
    if !caller.covers(&def.routes.source) {
        return Err(not_its_router(&name));
    }
    Ok(Json(describe(&app, &def).await))
}

/// Create a router, or replace its rules.
///
/// Each source record reaches each of its destinations exactly once. A cycle is refused. The caller
/// needs `manage` and `consume` on the source, and `publish` on every destination.
#[utoipa::path(put, path = "/v1/routers/{router}", tag = "routers", request_body = RouterSettings,
    responses((status = 201, description = "Created", body = RouterInfo), (status = 200, description = "Updated", body = RouterInfo)))]
pub async fn put_router(
    app: State,
    caller: Caller,
    RouterPath(tenant, name): RouterPath,
    _: NoQuery,
    JsonBody(settings): JsonBody<RouterSettings>,
) -> Answer<(StatusCode, Json<RouterInfo>)> {
    let starts_at_latest = settings.start == Some(StartAt::Latest);
    let (by, routes) = (caller.author(&settings), to_routes(settings)?);
    check_may_change(&caller, &name)?;
    [Action::Manage, Action::Consume]
        .into_iter()
        .try_for_each(|action| caller.require(action, &routes.source))?;
    routes.destinations().try_for_each(|to| caller.require(Action::Publish, to))?;
    let (created, def) =
        app.broker.put_router(&tenant, &name, routes, starts_at_latest, by).await?;
    Ok((put_status(created), Json(describe(&app, &def).await)))
}

/// Delete a router. The copies that it made stay.
#[utoipa::path(delete, path = "/v1/routers/{router}", tag = "routers", responses((status = 204, description = "Deleted")))]
pub async fn delete_router(
    app: State,
    caller: Caller,
    RouterPath(tenant, name): RouterPath,
    _: NoQuery,
) -> Answer<StatusCode> {
    check_may_change(&caller, &name)?;
    app.broker.delete_router(tenant, name, caller.author(&())).await?;
    Ok(StatusCode::NO_CONTENT)
}
