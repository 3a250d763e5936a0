//! The routes, and the OpenAPI document that is generated from them.

mod attention;
mod audit;
mod backup;
mod bridges;
mod cluster;
mod components;
mod control;
mod detours;
mod erasures;
mod exchanges;
mod flows;
mod jobs;
mod messages;
mod probes;
mod proxies;
pub mod push;
mod quarantine;
mod queues;
mod replays;
pub mod replication;
mod schedules;
mod storage;
mod taps;

mod dead_letters;
pub mod definitions;
pub mod deliveries;
mod events;
mod groups;
mod openapi;
mod overview;
mod principals;
mod process;
pub mod publish;
mod read;
mod routers;
mod sessions;
mod signals;
pub mod streams;
pub mod subscriptions;
mod tail;
pub mod tenants;
mod transactions;

use axum::{
    Router,
    body::Bytes,
    http::{HeaderValue, Method, StatusCode, Uri, header},
    response::{IntoResponse, Response},
};
use mq_api::{ErrorCode, ListQuery};
use mq_model::{Name, Refusal, limits};
use utoipa_axum::{router::OpenApiRouter, routes};

pub use self::{
    cluster::{describe_cluster, parse_peer},
    process::{describe_health, starting_health},
    storage::versioned,
};
use crate::{app::App, error::ApiError, guard};

type State = axum::extract::State<App>;
type Answer<T = Response> = Result<T, ApiError>;

const NOT_A_PAGE: &str = "page must be the next_page of the page before";

fn documented_routes() -> OpenApiRouter<App> {
    OpenApiRouter::default()
        .routes(routes!(process::health))
        .routes(routes!(process::ready))
        .routes(routes!(process::metrics))
        .routes(routes!(openapi::openapi))
        .routes(routes!(streams::list_streams))
        .routes(routes!(
            streams::get_stream,
            streams::put_stream,
            streams::patch_stream,
            streams::delete_stream
        ))
        .routes(routes!(publish::publish, read::read))
        .routes(routes!(publish::publish_batch))
        .routes(routes!(sessions::publish_session))
        .routes(routes!(sessions::consume_session))
        .routes(routes!(tail::tail))
        .routes(routes!(groups::list_groups))
        .routes(routes!(groups::get_group, groups::put_group, groups::delete_group))
        .routes(routes!(groups::poll))
        .routes(routes!(groups::heartbeat))
        .routes(routes!(groups::leave))
        .routes(routes!(groups::commit))
        .routes(routes!(groups::seek))
        .routes(routes!(subscriptions::list_subscriptions))
        .routes(routes!(
            subscriptions::get_subscription,
            subscriptions::put_subscription,
            subscriptions::delete_subscription
        ))
        .routes(routes!(subscriptions::seek_subscription))
        .routes(routes!(subscriptions::journal))
        .routes(routes!(deliveries::receive))
        .routes(routes!(deliveries::ack))
        .routes(routes!(deliveries::nack))
        .routes(routes!(deliveries::extend))
        .routes(routes!(deliveries::release))
        .routes(routes!(deliveries::reject))
        .routes(routes!(deliveries::list_deliveries))
        .routes(routes!(dead_letters::list_dead_letters))
        .routes(routes!(dead_letters::redrive))
        .routes(routes!(dead_letters::discard))
        .routes(routes!(routers::list_routers))
        .routes(routes!(routers::get_router, routers::put_router, routers::delete_router))
        .routes(routes!(signals::send_signal, signals::listen))
        .routes(routes!(exchanges::list_exchanges))
        .routes(routes!(
            exchanges::get_exchange,
            exchanges::put_exchange,
            exchanges::delete_exchange
        ))
        .routes(routes!(exchanges::list_exchange_bindings))
        .routes(routes!(exchanges::bind))
        .routes(routes!(exchanges::unbind))
        .routes(routes!(queues::list_queues))
        .routes(routes!(queues::get_queue, queues::put_queue, queues::delete_queue))
        .routes(routes!(taps::list_taps))
        .routes(routes!(taps::get_tap, taps::put_tap, taps::delete_tap))
        .routes(routes!(detours::list_detours))
        .routes(routes!(detours::get_detour, detours::put_detour, detours::delete_detour))
        .routes(routes!(proxies::list_proxies))
        .routes(routes!(proxies::get_proxy, proxies::put_proxy, proxies::delete_proxy))
        .routes(routes!(schedules::list_schedules))
        .routes(routes!(
            schedules::get_schedule,
            schedules::put_schedule,
            schedules::delete_schedule
        ))
        .routes(routes!(bridges::list_bridges))
        .routes(routes!(bridges::get_bridge, bridges::put_bridge, bridges::delete_bridge))
        .routes(routes!(jobs::list_jobs))
        .routes(routes!(jobs::get_job))
        .routes(routes!(jobs::cancel_job))
        .routes(routes!(jobs::reschedule_job))
        .routes(routes!(probes::list_probes))
        .routes(routes!(probes::get_probe, probes::put_probe, probes::delete_probe))
        .routes(routes!(proxies::request))
        .routes(routes!(probes::send_test))
        .routes(routes!(replays::list_replays, replays::start_replay))
        .routes(routes!(replays::get_replay, replays::delete_replay))
        .routes(routes!(replays::cancel_replay))
        .routes(routes!(components::list_components))
        .routes(routes!(overview::overview))
        .routes(routes!(attention::attention))
        .routes(routes!(messages::trace))
        .routes(routes!(control::send_command))
        .routes(routes!(messages::search))
        .routes(routes!(messages::history, messages::add_step))
        .routes(routes!(storage::retention_dry_run))
        .routes(routes!(storage::tiering_readiness))
        .routes(routes!(storage::list_segments))
        .routes(routes!(storage::compact))
        .routes(routes!(backup::backup))
        .routes(routes!(cluster::get_cluster))
        .routes(routes!(cluster::add_node))
        .routes(routes!(cluster::remove_node))
        .routes(routes!(cluster::cancel_removal))
        .routes(routes!(cluster::drain_node))
        .routes(routes!(cluster::rebalance))
        .routes(routes!(cluster::set_shards))
        .routes(routes!(replication::list_bindings))
        .routes(routes!(
            replication::get_binding,
            replication::put_binding,
            replication::delete_binding
        ))
        .routes(routes!(replication::replication_status))
        .routes(routes!(replication::poll_workers))
        .routes(routes!(replication::pause_workers))
        .routes(routes!(replication::resume_workers))
        .routes(routes!(replication::promote))
        .routes(routes!(replication::apply))
        .routes(routes!(sessions::shipment_session))
        .routes(routes!(
            quarantine::list_quarantine,
            quarantine::add_to_quarantine,
            quarantine::release_by_query
        ))
        .routes(routes!(quarantine::release_quarantined))
        .routes(routes!(quarantine::discard_quarantined))
        .routes(routes!(erasures::list_erasures, erasures::erase))
        .routes(routes!(erasures::get_erasure))
        .routes(routes!(transactions::list_transactions, transactions::transact))
        .routes(routes!(transactions::get_transaction))
        .routes(routes!(transactions::abort_transaction))
        .routes(routes!(tenants::list_tenants))
        .routes(routes!(tenants::get_tenant, tenants::put_tenant, tenants::delete_tenant))
        .routes(routes!(principals::whoami))
        .routes(routes!(principals::list_principals))
        .routes(routes!(
            principals::get_principal,
            principals::put_principal,
            principals::delete_principal
        ))
        .routes(routes!(principals::list_keys, principals::create_key))
        .routes(routes!(principals::revoke_key))
        .routes(routes!(audit::audit_events))
        .routes(routes!(audit::audit_export))
        .routes(routes!(process::diagnostics))
}

pub fn router(app: App) -> Router {
    let refusal = |code, what: &'static str| {
        move |method: Method, uri: Uri| async move {
            ApiError::new(
                code,
                format!("{method} {} {what}; /v1/openapi.json lists the routes", uri.path()),
            )
        }
    };
    Router::from(documented_routes())
        .route_layer(axum::middleware::from_fn_with_state(app.clone(), guard::guard))
        .fallback(refusal(ErrorCode::RouteNotFound, "is not a route"))
        .method_not_allowed_fallback(refusal(
            ErrorCode::MethodNotAllowed,
            "uses a method that the route does not have",
        ))
        .with_state(app)
}

/// A response whose JSON has been written already.
fn json_response(status: StatusCode, json: impl Into<Bytes>) -> Response {
    let mut response = axum::body::Body::from(json.into()).into_response();
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

fn put_status(created: bool) -> StatusCode {
    if created { StatusCode::CREATED } else { StatusCode::OK }
}

fn page_size(max_records: Option<u32>) -> Result<usize, Refusal> {
    let size = max_records.unwrap_or(limits::DEFAULT_PAGE_RECORDS);
    Refusal::check_range("max_records", size.into(), 1..=limits::PAGE_RECORDS.into())?;
    Ok(size as usize)
}

/// One page of a list that is sorted by name, and its `next_page`.
fn list_page<T>(
    query: &ListQuery,
    list: impl FnOnce(Option<Name>, usize) -> Vec<T>,
    name: impl Fn(&T) -> &Name,
) -> Answer<(Vec<T>, Option<String>)> {
    let after = query
        .page
        .as_deref()
        .filter(|page| !page.is_empty())
        // A group's name can be anything that another can.
        .map(Name::of_group)
        .transpose();
    let after = after.map_err(|_| ApiError::invalid(NOT_A_PAGE))?;
    let size = page_size(query.max_records)?;
    let mut items = list(after, if query.search.is_some() { usize::MAX } else { size + 1 });
    items.retain(|it| is_sought(query, name(it).as_str()));
    // Those that share a name stay on one page.
    let last = items.get(size - 1).map(&name);
    let size = size + items.iter().skip(size).take_while(|it| Some(name(it)) == last).count();
    let has_more = items.len() > size;
    items.truncate(size);
    let next_page = items.last().filter(|_| has_more).map(|last| name(last).to_string());
    Ok((items, next_page))
}

/// Where a page starts, in a list that is paged by position.
fn page_index(page: Option<&str>) -> Answer<usize> {
    let start = page.filter(|it| !it.is_empty()).map_or(Ok(0), str::parse);
    start.map_err(|_| ApiError::invalid(NOT_A_PAGE))
}

/// One page of a list that is paged by position, and its `next_page`.
fn page_by_position<T>(query: &ListQuery, all: Vec<T>) -> Answer<(Vec<T>, Option<String>)> {
    let (start, size) = (page_index(query.page.as_deref())?, page_size(query.max_records)?);
    let next_page = Some(start.saturating_add(size)).filter(|end| *end < all.len());
    Ok((all.into_iter().skip(start).take(size).collect(), next_page.map(|it| it.to_string())))
}

fn is_sought(query: &ListQuery, name: &str) -> bool {
    query.search.as_ref().is_none_or(|part| has_part(name, part))
}

fn has_part(name: &str, part: &str) -> bool {
    name.to_ascii_lowercase().contains(&part.trim().to_ascii_lowercase())
}

fn refuse_search(query: &ListQuery) -> Answer<()> {
    query
        .search
        .as_ref()
        .map_or(Ok(()), |_| Err(ApiError::invalid("this list has no names; leave search out")))
}

/// Up to `count` of `all`, which is sorted by name, from just after `after`.
fn page_of<'a, T: Clone + 'a>(
    all: impl Iterator<Item = &'a T>,
    name: impl Fn(&T) -> &Name,
    after: Option<Name>,
    count: usize,
) -> Vec<T> {
    all.filter(|it| Some(name(it)) > after.as_ref()).take(count).cloned().collect()
}

/// A partition and a number within it, as in `2:17`.
fn parse_place(text: &str) -> Option<(u32, u64)> {
    let (partition, number) = text.split_once(':')?;
    partition.parse().ok().zip(number.parse().ok())
}

/// Where a page starts, in a list that is sorted by such places.
fn page_start(page: Option<&str>) -> Answer<(u32, u64)> {
    page.filter(|page| !page.is_empty())
        .map_or(Some((0, 0)), parse_place)
        .ok_or_else(|| ApiError::invalid(NOT_A_PAGE))
}
