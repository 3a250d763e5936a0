//! Principals, their grants and their keys.

use std::sync::Arc;

use axum::{
    Json,
    http::{HeaderName, StatusCode, header},
};
use mq_api::{
    self as api, GrantInfo, Identity, KeyInfo, KeyList, KeyRequest, ListQuery, PrincipalInfo,
    PrincipalList, PrincipalSettings, build,
};
use mq_gateway::{Caller, format_key_id};
use mq_model::{Action, Grant, KeyDef, Name, PrincipalDef, PrincipalPatch, Refusal, Scope};
use serde_json::json;

use super::{
    Answer, State, list_page, page_of, put_status,
    tenants::{show_quotas, show_usage, to_quotas},
};
use crate::{
    app::App,
    etag::{self, Tagged, tagged},
    extract::{JsonBody, KeyPath, NoQuery, PrincipalPath, Query},
    json::to_time,
};

const ACTIONS: [(api::Action, Action); 6] = [
    (api::Action::Publish, Action::Publish),
    (api::Action::Consume, Action::Consume),
    (api::Action::Manage, Action::Manage),
    (api::Action::Observe, Action::Observe),
    (api::Action::Purge, Action::Purge),
    (api::Action::Admin, Action::Admin),
];

fn to_grant(given: &api::Grant) -> Result<Grant, Refusal> {
    let known = ACTIONS.into_iter().find(|(wire, _)| *wire == given.action);
    let (_, action) = known.ok_or_else(|| {
        Refusal::Invalid(
            "action must be one of publish, consume, manage, observe, purge, admin".into(),
        )
    })?;
    let scope = match (&given.streams, action) {
        (Some(streams), _) => Scope::parse(streams)?,
        (None, Action::Admin | Action::Observe) => Scope::All,
        (None, _) => {
            return Err(Refusal::Invalid(
                "give streams: a name, a prefix and *, or * for all".into(),
            ));
        }
    };
    Ok(Grant { action, scope, all_tenants: given.all_tenants.unwrap_or(false) })
}

pub fn to_patch(settings: &PrincipalSettings) -> Result<PrincipalPatch, Refusal> {
    let checked =
        |(index, grant)| to_grant(grant).map_err(|it| it.within(format_args!("grants[{index}]")));
    Ok(PrincipalPatch {
        is_operator: settings.operator,
        grants: settings
            .grants
            .as_ref()
            .map(|grants| grants.iter().enumerate().map(checked).collect())
            .transpose()?,
        quotas: settings.quotas.as_ref().map(to_quotas),
    })
}

fn show_grants(def: &PrincipalDef) -> Vec<GrantInfo> {
    let show = |grant: &Grant| {
        let action = ACTIONS
            .into_iter()
            .find(|(_, action)| *action == grant.action)
            .map(|(wire, _)| wire)
            .unwrap_or_default();
        build!(GrantInfo {
            action,
            streams: grant.scope.to_string(),
            all_tenants: grant.all_tenants
        })
    };
    def.grants.iter().map(show).collect()
}

fn show_key(key: &KeyDef) -> KeyInfo {
    build!(KeyInfo {
        key_id: format_key_id(key.id),
        created_at: to_time(key.created_at),
        expires_at: key.expires_at.map(to_time)
    })
}

async fn describe_all(app: &App, defs: &[Arc<PrincipalDef>]) -> Vec<PrincipalInfo> {
    let found: Vec<_> = app.broker.with_catalog(|catalog| {
        defs.iter()
            .filter_map(|def| Some((catalog.tenant(&def.tenant).ok()?.clone(), &**def)))
            .collect()
    });
    let usage = app
        .broker
        .access()
        .usage(found.iter().map(|(tenant, def)| (&**tenant, Some(*def))).collect())
        .await;
    let describe = |((_, def), usage): (&(_, &PrincipalDef), _)| {
        build!(PrincipalInfo {
            etag: etag::of(def.version),
            name: def.name.to_string(),
            tenant: def.tenant.to_string(),
            operator: def.is_operator,
            grants: show_grants(def),
            quotas: show_quotas(&def.quotas),
            usage: show_usage(usage),
            keys: def.keys.iter().map(show_key).collect(),
        })
    };
    found.iter().zip(usage).map(describe).collect()
}

async fn describe(app: &App, def: Arc<PrincipalDef>) -> Answer<Tagged<PrincipalInfo>> {
    let gone = Refusal::PrincipalNotFound(def.name.clone());
    Ok(tagged(def.version, describe_all(app, &[def]).await.pop().ok_or(gone)?))
}

/// Say whom the broker takes the caller for.
#[utoipa::path(get, path = "/v1/whoami", tag = "access",
    responses((status = 200, description = "The caller", body = Identity)))]
pub async fn whoami(caller: Caller, _: NoQuery) -> Json<Identity> {
    let def = caller.principal();
    Json(build!(Identity {
        principal: def.name.to_string(),
        tenant: caller.tenant().to_string(),
        grants: show_grants(def),
        broker_admin: def.is_broker_admin(),
    }))
}

/// List the principals by name: of all tenants, or of the one in `X-Tenant` or the caller's own.
#[utoipa::path(get, path = "/v1/principals", tag = "access", params(ListQuery),
    responses((status = 200, description = "One page", body = PrincipalList)))]
pub async fn list_principals(
    app: State,
    caller: Caller,
    Query(query): Query<ListQuery>,
) -> Answer<Json<PrincipalList>> {
    let list = |after, count: usize| {
        app.broker.with_catalog(|catalog| {
            page_of(
                catalog.principals().filter(|it| caller.sees_tenant(&it.tenant)),
                |it| &it.name,
                after,
                count.saturating_add(catalog.tenants().count()),
            )
        })
    };
    let (defs, next_page) = list_page(&query, list, |it| &it.name)?;
    Ok(Json(build!(PrincipalList { principals: describe_all(&app, &defs).await, next_page })))
}

/// Describe a principal: its grants, quotas and keys.
#[utoipa::path(get, path = "/v1/principals/{principal}", tag = "access",
    responses((status = 200, description = "The principal", body = PrincipalInfo)))]
pub async fn get_principal(
    app: State,
    caller: Caller,
    PrincipalPath(name): PrincipalPath,
    _: NoQuery,
) -> Answer<Tagged<PrincipalInfo>> {
    describe(&app, caller.find_principal(&name)?).await
}

/// Create a principal, or change it and keep its keys.
///
/// Its tails and long polls end if they are no longer allowed.
///
/// Names are unique within a tenant. When an administrator of the broker gives no tenant, a name means the one in
/// `default`, or else the only one of that name. In a trust file or a trusted header, a name without `TENANT/`
/// means the oldest that an administrator of the broker has made, so that no tenant can take it over.
#[utoipa::path(put, path = "/v1/principals/{principal}", tag = "access", request_body = Option<PrincipalSettings>,
    responses((status = 201, description = "Created", body = PrincipalInfo), (status = 200, description = "Updated", body = PrincipalInfo)))]
pub async fn put_principal(
    app: State,
    caller: Caller,
    PrincipalPath(name): PrincipalPath,
    _: NoQuery,
    JsonBody(settings): JsonBody<PrincipalSettings>,
) -> Answer<(StatusCode, Tagged<PrincipalInfo>)> {
    let tenant = settings.tenant.as_deref().map(|it| Name::new("tenant", it)).transpose()?;
    let (created, def) =
        caller.put_principal(tenant, &name, || to_patch(&settings), &settings).await?;
    Ok((put_status(created), describe(&app, def).await?))
}

/// Delete a principal with its keys.
#[utoipa::path(delete, path = "/v1/principals/{principal}", tag = "access",
    responses((status = 204, description = "Deleted")))]
pub async fn delete_principal(
    caller: Caller,
    PrincipalPath(name): PrincipalPath,
    _: NoQuery,
) -> Answer<StatusCode> {
    caller.delete_principal(name).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// List a principal's keys, without the keys themselves.
#[utoipa::path(get, path = "/v1/principals/{principal}/keys", tag = "access",
    responses((status = 200, description = "All of them", body = KeyList)))]
pub async fn list_keys(
    caller: Caller,
    PrincipalPath(name): PrincipalPath,
    _: NoQuery,
) -> Answer<Json<KeyList>> {
    Ok(Json(build!(KeyList {
        keys: caller.find_principal(&name)?.keys.iter().map(show_key).collect()
    })))
}

type Uncached<T> = (StatusCode, [(HeaderName, &'static str); 1], Json<T>);

/// Make a key. It is shown only in this answer, and the principal's other keys go on working.
#[utoipa::path(post, path = "/v1/principals/{principal}/keys", tag = "access", request_body = Option<KeyRequest>,
    responses((status = 201, description = "Created", body = KeyInfo)))]
pub async fn create_key(
    caller: Caller,
    PrincipalPath(principal): PrincipalPath,
    _: NoQuery,
    JsonBody(request): JsonBody<KeyRequest>,
) -> Answer<Uncached<KeyInfo>> {
    let detail = |key: &KeyDef| {
        let KeyInfo { key_id, expires_at, .. } = show_key(key);
        json!({"key_id": key_id, "expires_at": expires_at})
    };
    let (key, secret) = caller.create_key(principal, &request, detail).await?;
    let mut info = show_key(&key);
    info.key = Some(secret);
    Ok((StatusCode::CREATED, [(header::CACHE_CONTROL, "no-store")], Json(info)))
}

/// Revoke a key by its id. The tails and long polls that use it end.
#[utoipa::path(delete, path = "/v1/principals/{principal}/keys/{key}", tag = "access",
    responses((status = 204, description = "Revoked")))]
pub async fn revoke_key(
    caller: Caller,
    KeyPath(principal, id): KeyPath,
    _: NoQuery,
) -> Answer<StatusCode> {
    caller.revoke_key(principal, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}
