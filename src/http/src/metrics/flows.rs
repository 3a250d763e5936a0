//! The metrics of routers, taps, detours, proxies, probes, schedules, bridges, replays and bindings.

use std::sync::atomic::Ordering::Relaxed;

use mq_actors::{Broker, FlowStatus, Report};
use mq_model::{FlowDef, Role, TestStatus};

use super::page::Page;

fn labels_of(def: &FlowDef) -> [(&'static str, &str); 2] {
    let kind = if def.binding().is_some() { "binding" } else { def.kind().as_str() };
    [("tenant", def.tenant.as_str()), (kind, def.name.as_str())]
}

pub async fn add(page: &mut Page, broker: &Broker, def: &FlowDef) {
    match broker.flows().status(def).await {
        Ok(status) => {
            add_condition(page, def, &status.report);
            add_counts(page, broker, def, &status).await;
        }
        // A series is left out rather than be too low.
        Err(error) => {
            let report = broker.flows().condition(def).await;
            add_condition(page, def, &Report { obstacle: Some(error.to_string()), ..report });
        }
    }
}

fn add_condition(page: &mut Page, def: &FlowDef, report: &Report) {
    let (labels, is_held) = (labels_of(def), report.obstacle.is_some().into());
    let mut add = |name, help, value: u64| page.add(name, help, &labels, value);
    match &def.role {
        Role::Router => add("mq_router_held", "1 while the router is held back.", is_held),
        Role::Replication(_) => {
            add("mq_replication_failing", "1 while the binding's last run has failed.", is_held)
        }
        Role::Schedule(_) => add("mq_schedule_held", "1 while the schedule can't fire.", is_held),
        Role::Bridge(_) => {
            add("mq_bridge_held", "1 while the bridge is held back.", is_held);
            add(
                "mq_bridge_connected",
                "1 while the bridge is connected.",
                report.bridge.is_connected.into(),
            );
            add(
                "mq_bridged_messages_total",
                "Messages that have crossed the bridge.",
                report.bridge.messages,
            );
        }
        Role::Tap(_) | Role::Replay(_) | Role::Proxy(_) => {}
        Role::Detour(_) => {
            add(
                "mq_detour_enabled",
                "1 while the detour is enabled.",
                (!def.control.is_paused).into(),
            );
            let it = &report.detoured;
            for (outcome, count) in [
                ("passed", &it.passed),
                ("failed", &it.failed),
                ("rejected", &it.rejected),
                ("quarantined", &it.quarantined),
            ] {
                page.add(
                    "mq_detoured_records_total",
                    "Records that took the detour.",
                    &[labels[0], labels[1], ("outcome", outcome)],
                    count.load(Relaxed),
                );
            }
        }
        Role::Probe(probe) => {
            let Some(last) = report
                .results
                .back()
                .or(probe.turning_point.as_ref())
                .filter(|_| !def.control.is_paused)
            else {
                return;
            };
            add(
                "mq_probe_ok",
                "1 if the probe's last test message came whole and in time.",
                (last.status == TestStatus::Ok).into(),
            );
            if let Some(latency_us) = last.latency_us {
                page.add(
                    "mq_probe_latency_seconds",
                    "How long the probe's last test message took.",
                    &labels,
                    latency_us as f64 / 1e6,
                );
            }
        }
    }
}

async fn add_counts(page: &mut Page, broker: &Broker, def: &FlowDef, status: &FlowStatus) {
    let (&FlowStatus { lag, totals, conversations, .. }, labels) = (status, labels_of(def));
    let mut add = |name, help, value: u64| page.add(name, help, &labels, value);
    match &def.role {
        Role::Router => {
            add("mq_router_lag", "Records still to be routed.", lag);
            add("mq_routed_records_total", "Copies that the router has made.", totals.copied);
        }
        Role::Replication(_) => {
            let info = crate::replication::describe(broker, def, status).await;
            let mut add = |name, help, value: f64| page.add(name, help, &labels, value);
            add("mq_replicated_records_total", "Records shipped.", totals.copied as f64);
            add(
                "mq_replication_lost_records_total",
                "Records removed before they were shipped.",
                totals.lost as f64,
            );
            if let Some((records, seconds)) = info.lag_records.zip(info.lag_seconds) {
                add(
                    "mq_replication_lag_records",
                    "Records that the target does not have.",
                    records as f64,
                );
                add(
                    "mq_replication_lag_seconds",
                    "Age of the oldest record that the target does not have.",
                    seconds,
                );
            }
        }
        Role::Tap(_) => {
            add("mq_tap_lag", "Records that the tap has not looked at.", lag);
            add("mq_tapped_records_total", "Copies that the tap has made.", totals.copied);
            add(
                "mq_tap_missed_records_total",
                "Records removed before the tap got to them.",
                totals.lost,
            );
        }
        Role::Replay(replay) => add(
            "mq_replay_remaining_records",
            "Records still to be replayed.",
            if replay.is_cancelled { 0 } else { lag },
        ),
        Role::Proxy(_) => {
            add("mq_proxy_pending", "Requests that wait for their replies.", conversations);
            let outcomes = [
                ("forwarded", totals.copied),
                ("refused", totals.refused),
                ("replied", totals.replied),
                ("timed_out", totals.timed_out),
                ("late", totals.late),
                ("unknown", totals.unknown),
                ("undeliverable", totals.undeliverable),
            ];
            for (outcome, count) in outcomes {
                page.add(
                    "mq_proxy_messages_total",
                    "Requests and replies.",
                    &[labels[0], labels[1], ("outcome", outcome)],
                    count,
                );
            }
            page.add(
                "mq_proxy_wait_seconds_total",
                "Time from requests to their replies.",
                &labels,
                totals.latency_sum_ms as f64 / 1e3,
            );
        }
        Role::Schedule(_) => {
            if let Some(time) = status.last_fired {
                add(
                    "mq_schedule_last_timestamp_seconds",
                    "The last time that has fired.",
                    time.0.cast_unsigned() / 1000,
                );
            }
        }
        Role::Detour(_) | Role::Probe(_) | Role::Bridge(_) => {}
    }
}
