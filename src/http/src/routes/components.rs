//! The list of what the control bus can steer.

use axum::Json;
use mq_actors::{Broker, Component};
use mq_api::{ComponentInfo, ComponentList, FlowState, ListQuery, build};
use mq_gateway::Caller;
use mq_model::{Catalog, Control, FlowKind, Subject};

use super::{Answer, flows, page_size};
use crate::extract::Query;

fn target_of(subject: &Subject) -> String {
    match subject {
        Subject::Stream(stream) => format!("stream:{stream}"),
        Subject::Group(stream, name) => format!("group:{stream}/{name}"),
        Subject::Subscription(stream, name) => format!("subscription:{stream}/{name}"),
        Subject::Flow(_, kind, name) => format!("{}:{name}", kind.as_str()),
    }
}

fn subjects(catalog: &Catalog, caller: &Caller) -> Vec<Subject> {
    let mut all = Vec::new();
    for stream in catalog.streams(caller.tenant(), None).filter(|it| caller.covers(&it.name.name)) {
        all.push(Subject::Stream(stream.name.clone()));
        all.extend(
            catalog
                .groups(stream.id)
                .map(|it| Subject::Group(stream.name.clone(), it.name.clone())),
        );
        all.extend(
            catalog
                .subscriptions(stream.id)
                .map(|it| Subject::Subscription(stream.name.clone(), it.name.clone())),
        );
    }
    let flows = catalog
        .flows()
        .filter(|it| it.tenant == *caller.tenant() && caller.covers(&it.routes.source));
    all.extend(flows.map(|it| Subject::Flow(it.tenant.clone(), it.kind(), it.name.clone())));
    all
}

pub fn state_of(control: Control) -> &'static str {
    match control {
        Control { is_paused: true, .. } => "paused",
        _ if control.throttle().is_some() => "throttled",
        _ => "running",
    }
}

fn of_actors(target: String, actors: &[Component], state: &str) -> ComponentInfo {
    build!(ComponentInfo {
        target,
        state: actors
            .iter()
            .map(|it| &*it.state)
            .find(|it| *it != "running")
            .unwrap_or(state)
            .to_owned(),
        restarts: actors.iter().map(|it| it.restarts).max().unwrap_or(0),
        mailbox_depth: actors.iter().map(|it| it.mailbox_depth).sum(),
    })
}

pub async fn describe(broker: &Broker, subject: &Subject) -> Answer<ComponentInfo> {
    let (actors, mut own_state) = (broker.control().actors_of(subject).await, None);
    // Its depth, and its consumers.
    let (control, counts) = match subject {
        Subject::Stream(name) => {
            let stream = broker.stream(name)?;
            let readers = broker.with_catalog(|catalog| {
                let flows = catalog.flows().filter(|it| {
                    it.tenant == name.tenant && it.reads().any(|read| *read == name.name)
                });
                catalog.groups(stream.id).count()
                    + catalog.subscriptions(stream.id).count()
                    + flows.count()
            });
            let partitions = broker.streams().partitions(&stream).await;
            (stream.control, partitions.map(|all| (all.iter().map(|it| it.records).sum(), readers)))
        }
        Subject::Group(stream, name) => {
            let stream = broker.stream(stream)?;
            let def = broker.groups().get(&stream, name)?;
            let progress = broker.groups().progress(&stream, &def).await;
            let members = broker.groups().all_members(&stream, &def).await;
            (def.control, progress.map(|it| (it.lag, members.map_or(0, |it| it.len()))))
        }
        Subject::Subscription(stream, name) => {
            let subscription = broker.subscription(broker.stream(stream)?, name)?;
            let census = broker.subscriptions().census(&subscription).await;
            let counts =
                census.map(|it| (it.ready + it.delayed + it.in_flight, it.consumers.len()));
            (subscription.def.control, counts)
        }
        Subject::Flow(tenant, kind, name) => {
            let def = broker.flows().get(tenant, *kind, name)?;
            let status = broker.flows().status(&def).await;
            own_state =
                status.as_ref().ok().and_then(|it| match (kind, flows::state_of(&def, it)) {
                    (FlowKind::Detour, FlowState::Paused) => Some("disabled"),
                    (FlowKind::Detour, _) => Some("enabled"),
                    (_, state) => (state != FlowState::Running).then(|| state.as_str()),
                });
            (def.control, status.map(|it| (it.lag, 0)))
        }
    };
    let state = counts.as_ref().map_or("unavailable", |_| own_state.unwrap_or(state_of(control)));
    let (mut info, (depth, consumers)) =
        (of_actors(target_of(subject), &actors, state), counts.unwrap_or_default());
    (info.records_per_second, info.depth, info.consumers) =
        (control.throttle().and_then(|it| it.per_second()), depth, consumers as u64);
    info.rate = control.throttle().map(|it| mq_api::Throttle::new(it.records, it.period_ms));
    Ok(info)
}

pub fn describe_system(broker: &Broker, name: &str) -> ComponentInfo {
    of_actors(
        name.to_owned(),
        &Vec::from_iter(broker.monitor().components().into_iter().filter(|it| *it.target == *name)),
        "running",
    )
}

/// List the streams, consumers and flows that the caller may observe or manage, by target.
///
/// An administrator of the broker also sees the broker's own actors.
#[utoipa::path(get, path = "/v1/control/components", tag = "control", params(ListQuery),
    responses((status = 200, description = "One page", body = ComponentList)))]
pub async fn list_components(
    caller: Caller,
    Query(query): Query<ListQuery>,
) -> Answer<Json<ComponentList>> {
    let (broker, size) = (&caller.gateway.broker, page_size(query.max_records)?);
    let defined = broker
        .with_catalog(|catalog| subjects(catalog, &caller))
        .into_iter()
        .map(|it| (target_of(&it), Some(it)));
    let system = Broker::SYSTEM_ACTORS
        .into_iter()
        .filter(|_| caller.principal().is_broker_admin())
        .map(|name| (name.to_owned(), None));
    let mut all: Vec<_> = defined
        .chain(system)
        .filter(|(target, _)| {
            Some(target) > query.page.as_ref() && super::is_sought(&query, target)
        })
        .collect();
    all.sort_by(|first, second| first.0.cmp(&second.0));
    let (next_page, mut components) =
        ((all.len() > size).then(|| all[size - 1].0.clone()), Vec::new());
    for (target, subject) in all.iter().take(size) {
        match subject {
            // One that has been deleted meanwhile is left out.
            Some(subject) => components.extend(describe(broker, subject).await.ok()),
            None => components.push(describe_system(broker, target)),
        }
    }
    Ok(Json(build!(ComponentList { components, next_page })))
}
