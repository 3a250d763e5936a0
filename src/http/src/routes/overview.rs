//! A tenant at a glance.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use axum::Json;
use futures_util::{StreamExt, stream};
use mq_actors::{Broker, BrokerError, Subscription, clock};
use mq_api::{Link, Overview, OverviewQuery, StreamFigures, build};
use mq_gateway::Caller;
use mq_model::{Action, Catalog, FlowDef, FlowKind, GroupDef, Name, Role, StreamDef, StreamName};

use super::{Answer, State, attention, components::state_of, exchanges, flows, has_part};
use crate::{extract::Query, json::to_time};

const LISTED_LINKS: usize = 1000;
const LISTED_CONCERNS: usize = 20;
const OTHER_STREAMS: usize = 8;
const PAUSED_STREAMS: usize = 100;

enum Reader {
    Flow(Arc<FlowDef>),
    Group(Arc<StreamDef>, GroupDef),
    Subscription(Subscription),
}

impl Reader {
    fn target(&self) -> String {
        match self {
            Self::Flow(def) => def.target(),
            Self::Group(stream, def) => format!("group:{}/{}", stream.name, def.name),
            Self::Subscription(it) => format!("subscription:{}/{}", it.stream.name, it.def.name),
        }
    }

    fn name(&self) -> &Name {
        match self {
            Self::Flow(def) => &def.name,
            Self::Group(_, def) => &def.name,
            Self::Subscription(it) => &it.def.name,
        }
    }

    /// Its own stream, and then those that it writes to.
    fn streams(&self) -> Vec<&Name> {
        match self {
            Self::Flow(def) => [&def.routes.source]
                .into_iter()
                .chain(def.routes.destinations())
                .chain(def.reads().skip(1))
                .collect(),
            Self::Group(stream, _) | Self::Subscription(Subscription { stream, .. }) => {
                vec![&stream.name.name]
            }
        }
    }
}

/// Flows come first, since they give the map its shape.
fn readers(catalog: &Catalog, caller: &Caller, streams: &[Arc<StreamDef>]) -> Vec<Reader> {
    let is_shown = |def: &&Arc<FlowDef>| {
        def.tenant == *caller.tenant()
            && !matches!(def.kind(), FlowKind::Probe | FlowKind::Schedule | FlowKind::Bridge)
            && caller
                .principal()
                .may(&[Action::Observe, Action::Manage], def.routes.source.as_str())
    };
    let mut all: Vec<_> = catalog.flows().filter(is_shown).cloned().map(Reader::Flow).collect();
    for stream in streams {
        all.extend(
            catalog.groups(stream.id).map(|def| Reader::Group(Arc::clone(stream), def.clone())),
        );
        all.extend(catalog.subscriptions(stream.id).map(|def| {
            Reader::Subscription(Subscription { stream: Arc::clone(stream), def: Arc::clone(def) })
        }));
    }
    all
}

/// The stream named `part`, or else those that have it in their name or in that of a reader.
fn sought(part: &str, streams: &[Arc<StreamDef>], readers: &[Reader]) -> BTreeSet<Name> {
    let names = || streams.iter().map(|it| &it.name.name);
    if let Some(name) = names().find(|it| it.as_str() == part) {
        return [name.clone()].into();
    }
    let read =
        readers.iter().filter(|it| has_part(it.name().as_str(), part)).map(|it| it.streams()[0]);
    names().filter(|it| has_part(it.as_str(), part)).chain(read).cloned().collect()
}

/// The nearest first.
fn around(centres: &BTreeSet<Name>, readers: Vec<Reader>) -> Vec<Reader> {
    let mut touching = HashMap::<_, Vec<_>>::new();
    (0..).zip(&readers).for_each(|(index, it)| {
        it.streams().into_iter().for_each(|name| touching.entry(name).or_default().push(index))
    });
    let nearest = centres.iter().filter_map(|name| touching.remove(name)).flatten();
    let (mut order, mut next): (Vec<usize>, _) = (nearest.collect(), 0);
    while let Some(&index) = order.get(next) {
        order.extend(
            readers[index].streams().into_iter().filter_map(|name| touching.remove(name)).flatten(),
        );
        next += 1;
    }
    let mut readers: Vec<_> = readers.into_iter().map(Some).collect();
    order.into_iter().filter_map(|index| readers[index].take()).collect()
}

async fn describe(broker: &Broker, reader: Reader) -> Link {
    let streams = reader.streams();
    let to: BTreeSet<_> = streams[1..].iter().map(|name| format!("stream:{name}")).collect();
    let mut link = build!(Link {
        target: reader.target(),
        stream: streams[0].to_string(),
        to: to.into_iter().collect()
    });
    if let Err(error) = measure(broker, reader, &mut link).await {
        (link.state, link.obstacle) = ("unavailable".to_owned(), Some(error.to_string()));
    }
    link
}

async fn measure(broker: &Broker, reader: Reader, link: &mut Link) -> Result<(), BrokerError> {
    match reader {
        Reader::Group(stream, def) => {
            let progress = broker.groups().progress(&stream, &def).await?;
            (link.passed, link.lag) = (progress.consumed, Some(progress.lag));
            link.state = state_of(def.control).to_owned();
        }
        Reader::Subscription(it) => {
            let census = broker.subscriptions().census(&it).await?;
            (link.passed, link.lag, link.dead_letters) = (
                census.totals.acked + census.totals.dead_lettered,
                Some(census.ready + census.in_flight),
                census.dead_letters,
            );
            link.state = state_of(it.def.control).to_owned();
        }
        Reader::Flow(def) => {
            if let Some(binding) = def.binding() {
                link.to = vec![format!("site:{}", binding.target_site)];
            }
            let status = broker.flows().status(&def).await?;
            (link.passed, link.lag, link.obstacle) = (
                status.totals.copied + status.totals.unmatched,
                Some(status.lag),
                status.report.obstacle.clone(),
            );
            link.state = flows::state_of(&def, &status).to_string();
            match &def.role {
                Role::Detour(_) => {
                    let it = &status.report.detoured;
                    link.passed = [&it.passed, &it.failed, &it.rejected, &it.quarantined]
                        .iter()
                        .map(|count| count.load(Relaxed))
                        .sum();
                    link.state =
                        if def.control.is_paused { "disabled" } else { "enabled" }.to_owned();
                }
                Role::Replication(_) => {
                    let worker = crate::replication::describe(broker, &def, &status).await;
                    (link.state, link.lag) = (worker.state.to_string(), worker.lag_records);
                }
                _ => {}
            }
        }
    }
    Ok(())
}

/// Give the totals of the caller's streams, and their consumers and flows with counts and states.
///
/// It works with metrics exposure off.
#[utoipa::path(get, path = "/v1/overview", tag = "control", params(OverviewQuery),
    responses((status = 200, description = "The figures as of `at`", body = Overview)))]
pub async fn overview(
    app: State,
    caller: Caller,
    Query(query): Query<OverviewQuery>,
) -> Answer<Json<Overview>> {
    let (broker, centre) = (
        &caller.gateway.broker,
        query.stream.map(|name| Name::new("stream", name.trim())).transpose()?,
    );
    if let Some(name) = centre.clone() {
        if !caller.covers(&name) {
            caller.require(Action::Observe, &name)?;
        }
        broker.stream(&StreamName { tenant: caller.tenant().clone(), name })?;
    }
    let (streams, all) = broker.with_catalog(|catalog| {
        let streams: Vec<_> = catalog
            .streams(caller.tenant(), None)
            .filter(|it| caller.covers(&it.name.name))
            .cloned()
            .collect();
        let all = readers(catalog, &caller, &streams);
        (streams, all)
    });
    let part =
        query.search.as_deref().map(str::trim).filter(|it| centre.is_none() && !it.is_empty());
    let centres =
        centre.map(|name| BTreeSet::from([name])).or(part.map(|it| sought(it, &streams, &all)));
    let mut listed = match &centres {
        Some(names) => around(names, all),
        None => all,
    };
    let concerns = attention::find(&app, &caller, None).await?;
    // Of a target's concerns, the gravest comes last here, and so stays.
    let ranks = HashMap::<_, _>::from_iter(
        concerns.iter().enumerate().rev().map(|(rank, it)| (&*it.target, rank)),
    );
    listed.sort_by_cached_key(|it| {
        let is_sought = part.is_some_and(|part| has_part(it.name().as_str(), part));
        (!is_sought, ranks.get(&*it.target()).copied().unwrap_or(usize::MAX))
    });
    let unlisted_links = listed.drain(LISTED_LINKS.min(listed.len())..).count() as u64;
    let focus = centres.iter().flatten().take(PAUSED_STREAMS);
    let mut named: BTreeSet<_> =
        listed.iter().flat_map(Reader::streams).chain(focus).cloned().collect();
    let exchange_routes =
        broker.with_catalog(|it| exchanges::routes(it, &caller, centres.as_ref().map(|_| &named)));
    let ends = exchange_routes.iter().flat_map(|it| [&it.from, &it.to]);
    named.extend(ends.filter_map(|it| Name::new("stream", it.strip_prefix("stream:")?).ok()));
    let mut links: Vec<Link> =
        stream::iter(listed).map(|reader| describe(broker, reader)).buffered(8).collect().await;
    let states = concerns.iter().filter(|it| attention::is_state(&it.kind));
    let states = HashMap::<_, _>::from_iter(states.map(|it| (&it.target, &it.kind)));
    for link in &mut links {
        states.get(&link.target).into_iter().for_each(|state| link.state.clone_from(state));
    }

    let seconds_until_full =
        Some(broker.monitor().health().seconds_until_full).filter(|it| it.is_finite());
    let mut overview = build!(Overview {
        at: to_time(clock::now()),
        stream_count: streams.len() as u64,
        seconds_until_full,
        attention: attention::page(&concerns, 0, LISTED_CONCERNS),
        links,
        unlisted_links,
        exchange_routes
    });
    let mut others = Vec::new();
    for (stream, partitions) in
        streams.iter().zip(broker.streams().partitions_of_each(&streams).await)
    {
        let mut it = build!(StreamFigures {
            name: stream.name.to_string(),
            unavailable: partitions.is_err(),
            paused: stream.control.is_paused,
            replica_of: stream.upstream().last().map(Name::to_string)
        });
        overview.unavailable_streams += u64::from(it.unavailable);
        for partition in partitions.into_iter().flatten() {
            (it.published, it.records) =
                (it.published + partition.end_offset.0, it.records + partition.records);
            overview.stored_bytes += partition.bytes;
        }
        overview.published += it.published;
        if named.contains(&stream.name.name) {
            overview.streams.push(it)
        } else if centres.is_none() {
            others.push(it)
        }
    }
    others.sort_by_key(|it| std::cmp::Reverse((it.paused, it.records.checked_ilog2())));
    others.truncate(others.partition_point(|it| it.paused).min(PAUSED_STREAMS) + OTHER_STREAMS);
    overview.streams.extend(others);
    Ok(Json(overview))
}
