//! Tenants and their quotas.

use std::{collections::BTreeMap, sync::Arc};

use axum::{Json, http::StatusCode};
use mq_actors::Usage;
use mq_api::{ListQuery, TenantInfo, TenantList, TenantSettings, build};
use mq_gateway::Caller;
use mq_model::{Name, Quota, Quotas, TenantDef};

use super::{Answer, State, list_page, page_of, put_status};
use crate::{
    app::App,
    etag::{self, Tagged, tagged},
    extract::{JsonBody, NoQuery, Query, TenantPath},
};

pub fn to_quotas(given: &mq_api::Quotas) -> Quotas {
    let limit = |quota| match quota {
        Quota::PublishRecords => given.publish_records_per_second,
        Quota::PublishBytes => given.publish_bytes_per_second,
        Quota::ReadBytes => given.read_bytes_per_second,
        Quota::Requests => given.requests_per_second,
        Quota::StoredBytes => given.stored_bytes,
        Quota::Streams => given.streams,
        Quota::ConsumerGroups => given.consumer_groups,
        Quota::Connections => given.connections,
    };
    Quota::ALL.into_iter().filter_map(|quota| Some((quota, limit(quota)?))).collect()
}

pub fn show_quotas(quotas: &Quotas) -> BTreeMap<String, u64> {
    quotas.iter().map(|(quota, limit)| (quota.as_str().to_owned(), *limit)).collect()
}

pub fn show_usage(usage: Usage) -> BTreeMap<String, u64> {
    show_quotas(&Quota::ALL.into_iter().zip(usage.map(|figures| figures.used)).collect())
}

async fn describe_all(app: &App, defs: &[Arc<TenantDef>]) -> Vec<TenantInfo> {
    let usage = app.broker.access().usage(defs.iter().map(|def| (&**def, None)).collect()).await;
    let describe = |(def, usage): (&Arc<TenantDef>, _)| {
        build!(TenantInfo {
            etag: etag::of(def.version),
            name: def.name.to_string(),
            quotas: show_quotas(&def.quotas),
            usage: show_usage(usage)
        })
    };
    defs.iter().zip(usage).map(describe).collect()
}

async fn describe(app: &App, name: &Name) -> Answer<Tagged<TenantInfo>> {
    let def = app.broker.with_catalog(|catalog| catalog.tenant(name).cloned())?;
    Ok(tagged(def.version, describe_all(app, &[def]).await.remove(0)))
}

/// List the tenants by name. A tenant's administrator sees only that one.
#[utoipa::path(get, path = "/v1/tenants", tag = "access", params(ListQuery),
    responses((status = 200, description = "One page", body = TenantList)))]
pub async fn list_tenants(
    app: State,
    caller: Caller,
    Query(query): Query<ListQuery>,
) -> Answer<Json<TenantList>> {
    let is_shown = |def: &&Arc<TenantDef>| caller.sees_tenant(&def.name);
    let list = |after, count| {
        app.broker.with_catalog(|catalog| {
            page_of(catalog.tenants().filter(is_shown), |it| &it.name, after, count)
        })
    };
    let (defs, next_page) = list_page(&query, list, |it| &it.name)?;
    Ok(Json(build!(TenantList { tenants: describe_all(&app, &defs).await, next_page })))
}

/// Describe a tenant: its quotas, and what it uses of each.
#[utoipa::path(get, path = "/v1/tenants/{tenant}", tag = "access",
    responses((status = 200, description = "The tenant", body = TenantInfo)))]
pub async fn get_tenant(
    app: State,
    caller: Caller,
    TenantPath(name): TenantPath,
    _: NoQuery,
) -> Answer<Tagged<TenantInfo>> {
    caller.require_tenant(&name)?;
    describe(&app, &name).await
}

/// Create a tenant, or replace its quotas. They are in force by the time that this answers.
///
/// A page is cut to what `read_bytes_per_second` has left, but has at least one record. At `stored_bytes`, which
/// includes dead letters and journals, routers are held too. A principal that is refused twice in a second gets
/// each 429 after 100 ms, so that it can't take the processor from others. No quota stops an administrator of the
/// broker from managing tenants and principals. In a cluster, `connections` and `stored_bytes` can be under a
/// second behind, and the latter counts one replica.
#[utoipa::path(put, path = "/v1/tenants/{tenant}", tag = "access", request_body = Option<TenantSettings>,
    responses((status = 201, description = "Created", body = TenantInfo), (status = 200, description = "Updated", body = TenantInfo)))]
pub async fn put_tenant(
    app: State,
    caller: Caller,
    TenantPath(name): TenantPath,
    _: NoQuery,
    JsonBody(settings): JsonBody<TenantSettings>,
) -> Answer<(StatusCode, Tagged<TenantInfo>)> {
    let created =
        caller.put_tenant(&name, settings.quotas.as_ref().map(to_quotas), &settings).await?;
    Ok((put_status(created), describe(&app, &name).await?))
}

/// Delete a tenant that has no streams, routers or principals.
#[utoipa::path(delete, path = "/v1/tenants/{tenant}", tag = "access",
    responses((status = 204, description = "Deleted")))]
pub async fn delete_tenant(
    caller: Caller,
    TenantPath(name): TenantPath,
    _: NoQuery,
) -> Answer<StatusCode> {
    caller.delete_tenant(&name).await?;
    Ok(StatusCode::NO_CONTENT)
}
