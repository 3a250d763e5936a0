//! What the routes of all kinds of flow share.

use std::sync::Arc;

use mq_actors::FlowStatus;
use mq_api::{ErrorCode, Filter, FlowState, ListQuery};
use mq_gateway::Caller;
use mq_model::{
    FlowDef, FlowKind, Name, NewFlow, Refusal, Role, Routes, Rule, Webhook, grants_for,
};
use serde::Serialize;

use super::{Answer, list_page, page_of};
use crate::{
    error::ApiError,
    json::{from_filter, to_filter},
};

/// The routes that list, describe and delete the flows of a kind. `$describe` makes an `$info`.
macro_rules! flow_routes {
    ($kind:ident, $tag:literal, $all:literal, $one:literal, $info:ident, $list:ident { $field:ident }, $describe:ident, [$list_route:ident, $get_route:ident, $delete_route:ident]) => {
        /// List those whose stream the caller may observe or manage, by name.
        #[utoipa::path(get, path = $all, tag = $tag, params(ListQuery), responses((status = 200, description = "One page", body = $list)))]
        pub async fn $list_route(caller: Caller, Query(query): Query<ListQuery>) -> Answer<Json<$list>> {
            let (found, next_page) = flows::list(&caller, FlowKind::$kind, &query).await?;
            Ok(Json(build!($list { $field: found.iter().map(|(def, status)| $describe(def, status)).collect(), next_page })))
        }

        /// Describe it: its settings, its state and its counts.
        #[utoipa::path(get, path = $one, tag = $tag, responses((status = 200, description = "It", body = $info)))]
        pub async fn $get_route(caller: Caller, FlowPath(name): FlowPath, _: NoQuery) -> Answer<Json<$info>> {
            let def = flows::find(&caller, FlowKind::$kind, &name)?;
            Ok(Json($describe(&def, &caller.gateway.broker.flow_status(&def).await)))
        }

        /// Delete it. The records that it stored stay.
        #[utoipa::path(delete, path = $one, tag = $tag, responses((status = 204, description = "Deleted")))]
        pub async fn $delete_route(caller: Caller, FlowPath(name): FlowPath, _: NoQuery) -> Answer<StatusCode> {
            caller.gateway.broker.delete_flow(&*flows::find(&caller, FlowKind::$kind, &name)?, caller.author(&())).await?;
            Ok(StatusCode::NO_CONTENT)
        }
    };
}

pub(super) use flow_routes;

/// What the modules that use [`flow_routes`] all need.
pub mod prelude {
    pub use axum::{Json, http::StatusCode};
    pub use mq_actors::FlowStatus;
    pub use mq_api::{ListQuery, build};
    pub use mq_model::{FlowDef, FlowKind, Name, Refusal, Role};

    pub use super::Draft;
    pub(in crate::routes) use super::flow_routes;
    pub use crate::extract::{FlowPath, JsonBody, NoQuery, Query};
    pub(in crate::routes) use crate::routes::{Answer, flows};
}

/// A flow's settings, checked as far as they can be without a broker.
pub struct Draft {
    pub routes: Routes,
    pub role: Role,
    pub starts_at_latest: bool,
    pub expires_at: Option<mq_model::Timestamp>,
    pub per_second: Option<u32>,
}

impl Draft {
    /// For a flow with one rule. `source` and `to` are each a field's name and its value.
    pub fn new(
        source: (&str, &str),
        filter: Option<&Filter>,
        to: Option<(&str, &str)>,
        role: Role,
    ) -> Result<Self, Refusal> {
        let rule = Rule {
            filter: to_filter(filter.cloned().unwrap_or_default())?,
            to: to.map(stream_name).into_iter().collect::<Result<_, _>>()?,
        };
        Ok(Self::of(
            Routes { source: stream_name(source)?, rules: vec![rule], unmatched: None },
            role,
        ))
    }

    pub fn of(routes: Routes, role: Role) -> Self {
        Self { routes, role, starts_at_latest: false, expires_at: None, per_second: None }
    }

    /// Whoever defines a flow could do by hand all that it does.
    pub fn authorize(&self, caller: &Caller, name: &Name) -> Answer<()> {
        match caller.gateway.broker.flow(caller.tenant(), self.role.kind(), name) {
            Ok(existing) if !caller.covers(&existing.routes.source) => {
                return Err(not_its_own(&existing));
            }
            _ => {}
        }
        Ok(grants_for(&self.routes, &self.role)
            .into_iter()
            .try_for_each(|(action, stream)| caller.require(action, stream))?)
    }

    /// Gives whether it was created, and what it is now.
    pub async fn store(
        self,
        caller: &Caller,
        name: Name,
        settings: &impl Serialize,
    ) -> Answer<(bool, Arc<FlowDef>, FlowStatus)> {
        self.authorize(caller, &name)?;
        let by = caller.author_as(
            (caller.policy.action, &format!("{}:{name}", self.role.kind().as_str())),
            None,
            settings,
        );
        let Self { routes, role, starts_at_latest, expires_at, per_second } = self;
        let new = NewFlow {
            tenant: caller.tenant().clone(),
            name,
            routes,
            role,
            starts_at_latest,
            expires_at,
            per_second,
            maker: caller.principal().id,
        };
        let (created, def) = caller.gateway.broker.put_flow(new, by).await?;
        let status = caller.gateway.broker.flow_status(&def).await;
        Ok((created, def, status))
    }
}

pub fn stream_name((field, text): (&str, &str)) -> Result<Name, Refusal> {
    Name::new("stream", text).map_err(|it| it.within(field))
}

pub fn to_webhook(given: &mq_api::Webhook) -> Result<Webhook, Refusal> {
    let timeout_ms = given.timeout_ms.unwrap_or(2000);
    Refusal::check_range("a webhook's timeout_ms", timeout_ms, 1..=30_000)?;
    Refusal::check_label("a webhook's url", given.url.as_bytes())?;
    Ok(Webhook { url: given.url.clone(), timeout_ms })
}

/// It does not name the stream, which the caller has no grant on.
fn not_its_own(def: &FlowDef) -> ApiError {
    ApiError::new(
        ErrorCode::Forbidden,
        format!(
            "{} is on a stream that this principal may not manage; ask an administrator",
            def.target()
        ),
    )
}

pub fn find(caller: &Caller, kind: FlowKind, name: &Name) -> Answer<Arc<FlowDef>> {
    let def = caller.gateway.broker.flow(caller.tenant(), kind, name)?;
    if caller.covers(&def.routes.source) { Ok(def) } else { Err(not_its_own(&def)) }
}

pub async fn list(
    caller: &Caller,
    kind: FlowKind,
    query: &ListQuery,
) -> Answer<(Vec<(Arc<FlowDef>, FlowStatus)>, Option<String>)> {
    let broker = &caller.gateway.broker;
    let list = |after, count| {
        broker.with_catalog(|catalog| {
            page_of(
                catalog
                    .flows_of(caller.tenant(), kind)
                    .filter(|it| caller.covers(&it.routes.source)),
                |it| &it.name,
                after,
                count,
            )
        })
    };
    let (defs, next_page) = list_page(query, list, |it| &it.name)?;
    let statuses =
        futures_util::future::join_all(defs.iter().map(|def| broker.flow_status(def))).await;
    Ok((defs.into_iter().zip(statuses).collect(), next_page))
}

pub fn state_of(def: &FlowDef, status: &FlowStatus) -> FlowState {
    match &def.role {
        Role::Replay(replay) if replay.is_cancelled => FlowState::Cancelled,
        Role::Replay(_) if status.lag == 0 && status.report.obstacle.is_none() => FlowState::Done,
        _ if def.control.is_paused => FlowState::Paused,
        _ if status.report.obstacle.is_some() => FlowState::Held,
        _ => FlowState::Running,
    }
}

/// Of a flow with one rule.
pub fn filter_of(def: &FlowDef) -> Filter {
    def.routes.rules.first().map(|rule| from_filter(&rule.filter)).unwrap_or_default()
}

pub fn destination_of(def: &FlowDef) -> String {
    def.routes.destinations().next().map(Name::to_string).unwrap_or_default()
}
