//! What the routes of all kinds of flow share.

use std::sync::Arc;

use futures_util::future::try_join_all;
use mq_actors::{BrokerError, FlowStatus};
use mq_api::{Filter, FlowState, ListQuery};
use mq_gateway::Caller;
use mq_model::{FlowDef, FlowKind, Name, NewFlow, Refusal, Role, Routes, Rule, Webhook};
use serde::Serialize;

use super::{Answer, list_page};
use crate::json::{from_filter, to_filter};

/// The routes that list, describe and delete the flows of a kind. `$describe` makes an `$info`, and
/// `$conceal` takes out of that what the caller may not see.
macro_rules! flow_routes {
    ($kind:ident, $tag:literal, $all:literal, $one:literal, $info:ident, $list:ident { $field:ident }, $describe:ident, [$list_route:ident, $get_route:ident, $delete_route:ident] $(, $conceal:ident)?) => {
        fn shown_to(_caller: &Caller, def: &FlowDef, status: &FlowStatus) -> $info {
            let info = $describe(def, status);
            $(let info = $conceal(_caller, info);)?
            info
        }

        /// List those whose stream the caller may observe or manage, by name.
        #[utoipa::path(get, path = $all, tag = $tag, params(ListQuery), responses((status = 200, description = "One page", body = $list)))]
        pub async fn $list_route(caller: Caller, Query(query): Query<ListQuery>) -> Answer<Json<$list>> {
            let (found, next_page) = flows::list(&caller, FlowKind::$kind, &query).await?;
            Ok(Json(build!($list { $field: found.iter().map(|(def, status)| shown_to(&caller, def, status)).collect(), next_page })))
        }

        /// Describe it: its settings, its state and its counts.
        #[utoipa::path(get, path = $one, tag = $tag, responses((status = 200, description = "It", body = $info)))]
        pub async fn $get_route(caller: Caller, FlowPath(name): FlowPath, _: NoQuery) -> Answer<Tagged<$info>> {
            let def = caller.flow(FlowKind::$kind, &name)?;
            let status = caller.gateway.broker.flows().status(&def).await?;
            Ok(tagged(def.version, shown_to(&caller, &def, &status)))
        }

        /// Delete it. The records that it stored stay.
        #[utoipa::path(delete, path = $one, tag = $tag, responses((status = 204, description = "Deleted")))]
        pub async fn $delete_route(caller: Caller, FlowPath(name): FlowPath, _: NoQuery) -> Answer<StatusCode> {
            caller.delete_flow(FlowKind::$kind, &name).await?;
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
    pub(crate) use crate::etag::{self, Tagged, tagged};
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

    /// Gives whether it was created, and what it is now.
    pub async fn store(
        self,
        caller: &Caller,
        name: Name,
        settings: &impl Serialize,
    ) -> Answer<(bool, Arc<FlowDef>, FlowStatus)> {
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
        let (created, def) = caller.put_flow(new, settings).await?;
        let status = caller.gateway.broker.flows().status(&def).await;
        Ok((created, def, status.map_err(BrokerError::not_in_force)?))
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

pub async fn list(
    caller: &Caller,
    kind: FlowKind,
    query: &ListQuery,
) -> Answer<(Vec<(Arc<FlowDef>, FlowStatus)>, Option<String>)> {
    let broker = &caller.gateway.broker;
    let list = |after: Option<Name>, count| caller.flows(kind, after.as_ref(), count);
    let (defs, next_page) = list_page(query, list, |it| &it.name)?;
    let statuses = try_join_all(defs.iter().map(|def| broker.flows().status(def))).await?;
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

/// The filter of a flow that has one rule.
pub fn filter_of(def: &FlowDef) -> Filter {
    def.routes.rules.first().map(|rule| from_filter(&rule.filter)).unwrap_or_default()
}

pub fn destination_of(def: &FlowDef) -> String {
    def.routes.destinations().next().map(Name::to_string).unwrap_or_default()
}
