//! What needs attention: the node's own trouble, and what the broker finds in the caller's streams.

use axum::Json;
use mq_actors::Concern as Found;
use mq_api::{Attention, AttentionQuery, Concern, Health, Severity, build};
use mq_gateway::Caller;
use mq_model::{Action, Control};

use super::{Answer, State, components, page_index, page_size, process};
use crate::{app::App, extract::Query, json::to_time};

/// A disk that will be full within this time needs attention.
const FILLING_SECONDS: f64 = 4.0 * 3600.0;

fn concern(is_critical: bool, kind: &str, target: &str, message: String) -> Concern {
    let severity = if is_critical { Severity::Critical } else { Severity::Warning };
    build!(Concern { severity, kind: kind.to_owned(), target: target.to_owned(), message })
}

fn of_node(health: Health, seconds_until_full: f64) -> Vec<Concern> {
    let mut all = Vec::new();
    let mut add = |is_critical, kind: &str, target: &str, message| {
        all.push(concern(is_critical, kind, target, message))
    };
    for it in health.storage.problems {
        match &*it.kind {
            // The streams that these are about have their own.
            "records_held" | "stream_filling" | "dead_letters_near_limit" => {}
            "repaired" | "unknown_file" => {}
            kind => add(kind != "archive_unavailable", kind, "node", it.message),
        }
    }
    if let Some(it) = health.cluster {
        if it.leaderless_shards > 0 {
            add(
                true,
                "leaderless",
                "cluster",
                format!("Shards without a leader: {}.", it.leaderless_shards),
            );
        }
        if it.stalled_shards > 0 {
            let message =
                format!("Shards that have work and commit nothing: {}.", it.stalled_shards);
            add(true, "shard_stalled", "cluster", message);
        }
        if it.nodes_up < it.nodes {
            add(
                false,
                "down",
                "cluster",
                format!("{} of {} nodes can't be reached.", it.nodes - it.nodes_up, it.nodes),
            );
        }
        if it.under_replicated_shards > 0 {
            add(
                false,
                "under_replicated",
                "cluster",
                format!("Shards short of a replica: {}.", it.under_replicated_shards),
            );
        }
    }
    for actor in health.actors.parked {
        add(
            true,
            "parked",
            "node",
            format!("The actor {actor} kept crashing, and has been stopped."),
        );
    }
    health.probes.failing.into_iter().for_each(|it| add(true, "probe_failing", "probes", it));
    if health.security.reload_failed {
        add(
            false,
            "reload_failed",
            "node",
            "A changed certificate, trust or key file can't be used.".into(),
        );
    }
    if seconds_until_full > 0.0 && seconds_until_full < FILLING_SECONDS {
        let message =
            format!("At this pace the disk is full in {:.0} minutes.", seconds_until_full / 60.0);
        add(false, "disk_filling", "node", message);
    }
    all
}

/// The stream whose concerns have all those of `target` among them, if there is one.
fn stream_of(target: &str) -> Option<&str> {
    match target.split_once(':')? {
        ("stream" | "group" | "subscription", name) => name.split('/').next(),
        _ => None,
    }
}

/// All that the caller may see, the gravest first. With `only`, other streams and flows are left out.
pub async fn find(app: &App, caller: &Caller, only: Option<&str>) -> Answer<Vec<Concern>> {
    let mut health = process::describe_health(&app.broker, Some(app)).await;
    if !caller.principal().is_broker_admin() {
        process::hide_details(&mut health);
    }
    let mut all = of_node(health, app.broker.monitor().health().seconds_until_full);
    let (streams, flows) = app.broker.with_catalog(|catalog| {
        let streams = catalog.streams(caller.tenant(), None).filter(|it| {
            caller.covers(&it.name.name) && only.is_none_or(|name| it.name.name.as_str() == name)
        });
        let flows = catalog.flows().filter(|it| {
            only.is_none()
                && it.tenant == *caller.tenant()
                && caller
                    .principal()
                    .may(&[Action::Observe, Action::Manage], it.routes.source.as_str())
        });
        (streams.cloned().collect(), flows.cloned().collect())
    });
    for (_, it) in app.broker.monitor().concerns(streams, flows).await {
        let mut shown = concern(it.is_critical, it.kind, &it.target, it.message);
        shown.since = it.since.map(to_time);
        all.push(shown);
    }
    all.sort_by_key(|it| it.severity != Severity::Critical);
    Ok(all)
}

pub fn page(all: &[Concern], start: usize, size: usize) -> Attention {
    let end = start.saturating_add(size);
    build!(Attention {
        concerns: all.iter().skip(start).take(size).cloned().collect(),
        total: all.len() as u64,
        next_page: (end < all.len()).then(|| end.to_string()),
    })
}

pub fn is_state(kind: &str) -> bool {
    matches!(kind, "failing" | "stalled" | "held")
}

/// A group's or a subscription's.
pub fn state_of(control: Control, concerns: &[Found]) -> String {
    let trouble = concerns.iter().map(|it| it.kind).find(|kind| is_state(kind));
    trouble.unwrap_or(components::state_of(control)).to_owned()
}

/// List what needs attention, over all of the caller's streams, consumers and flows, the gravest first.
///
/// A group's member has 5 minutes, or its lease, to commit before the group is `stalled`. A job within its lease
/// counts as work, and a seek or a release does not.
#[utoipa::path(get, path = "/v1/attention", tag = "control", params(AttentionQuery),
    responses((status = 200, description = "One page", body = Attention)))]
pub async fn attention(
    app: State,
    caller: Caller,
    Query(query): Query<AttentionQuery>,
) -> Answer<Json<Attention>> {
    let (start, size) = (page_index(query.page.as_deref())?, page_size(query.max_records)?);
    let mut all = find(&app, &caller, query.target.as_deref().and_then(stream_of)).await?;
    let part = query.search.unwrap_or_default();
    all.retain(|it| {
        super::has_part(&it.target, &part)
            && query.target.as_ref().is_none_or(|only| *only == it.target)
    });
    Ok(Json(page(&all, start, size)))
}
