//! What needs an operator's attention, judged by what happens to records.
//!
//! It is worked out from the shards' state when someone asks, so every node gives the same answer,
//! also after a restart. Only refused publishes are counted in memory, since they change no state.

mod consumers;
mod refusals;

use std::{collections::HashMap, sync::Arc};

use futures_util::{StreamExt, stream};
use mq_model::{FlowDef, FlowKind, Pause, Role, StreamDef, StreamId, Timestamp};
use mq_store::clock;

pub(crate) use self::refusals::{Refusals, Refused};
use crate::{BrokerError, Monitor, broker::Rpc};

/// So many of a stream's newest records in quarantine mean that nothing gets through.
const QUARANTINED_IN_A_ROW: u64 = 3;

#[derive(Clone, Debug)]
pub struct Concern {
    /// Records are being lost, or don't get through.
    pub is_critical: bool,
    /// As the API spells it.
    pub kind: &'static str,
    pub target: String,
    pub message: String,
    pub since: Option<Timestamp>,
    /// How many records it is about.
    pub records: u64,
}

impl Concern {
    fn warning(kind: &'static str, target: &str, records: u64, message: String) -> Self {
        Self { is_critical: false, kind, target: target.to_owned(), message, since: None, records }
    }

    fn critical(self, is_critical: bool, since: impl Into<Option<Timestamp>>) -> Self {
        Self { is_critical, since: since.into(), ..self }
    }

    fn paused(target: &str, pause: Option<&Pause>, records: u64, effect: &str) -> Self {
        let by = pause.map(|it| format!(" by {}", it.by)).unwrap_or_default();
        let reason = pause.and_then(|it| it.reason.as_ref()).map(|it| format!(" ({it})"));
        let message = format!("Paused{by}{}. {effect}", reason.unwrap_or_default());
        Self::warning("paused", target, records, message).critical(false, pause.map(|it| it.at))
    }
}

fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

fn waiting(records: u64) -> String {
    format!("{} waiting.", count(records, "record"))
}

impl Monitor<'_> {
    /// What needs attention in `streams`, their consumers and `flows`, the gravest first. Each comes
    /// with its stream or its flow's source.
    pub async fn concerns(
        self,
        streams: Vec<Arc<StreamDef>>,
        flows: Vec<Arc<FlowDef>>,
    ) -> Result<Vec<(mq_model::StreamName, Concern)>, BrokerError> {
        let (broker, mut refused) = (self.broker.clone(), HashMap::<StreamId, Refused>::new());
        let others = self.broker.broadcast::<Vec<_>>(|| Rpc::Refusals).await.concat();
        for (id, more) in others.into_iter().chain(self.broker.core().refusals.recent()) {
            refused.entry(id).and_modify(|it| it.add(&more)).or_insert(more);
        }
        let look = move |_: &_| {
            let (monitor, mut found, mut idle) = (broker.monitor(), Vec::new(), Vec::new());
            for stream in streams {
                let mut own = monitor.stream_concerns(&stream, refused.get(&stream.id));
                for subscription in broker.subscriptions().list(&stream, None, usize::MAX) {
                    own.extend(monitor.concerns_of_queues(&subscription));
                }
                for group in broker.groups().list(&stream, None, usize::MAX) {
                    let (concerns, stall) = monitor.concerns_of_cursors(&stream, &group);
                    own.extend(concerns);
                    idle.extend(stall.map(|it| (Arc::clone(&stream), group, it)));
                }
                found.extend(own.into_iter().map(|it| (stream.name.clone(), it)));
            }
            Ok((found, idle))
        };
        let (mut found, idle) = self.broker.core().blocking(look).await?;
        let stalls = stream::iter(idle).map(|(stream, group, stall)| async move {
            Some((stream.name.clone(), self.unless_busy(&stream, &group, stall).await?))
        });
        found.extend(stalls.buffered(16).collect::<Vec<_>>().await.into_iter().flatten());
        let flows = stream::iter(flows).map(|def| async move {
            Some((def.stream(&def.routes.source), self.flow_concern(&def).await?))
        });
        found.extend(flows.buffered(16).collect::<Vec<_>>().await.into_iter().flatten());
        found.sort_by(|(_, first), (_, second)| {
            let gravity = |it: &Concern| (it.is_critical, it.kind == "records_lost", it.records);
            gravity(second).cmp(&gravity(first)).then_with(|| first.target.cmp(&second.target))
        });
        Ok(found)
    }

    fn stream_concerns(self, stream: &Arc<StreamDef>, refused: Option<&Refused>) -> Vec<Concern> {
        let target = format!("stream:{}", stream.name);
        let (mut stored_at, mut quarantined, mut in_a_row) = (None, 0, 0);
        for place in stream.partitions() {
            let _ = self.broker.core().with_partition(place, |it| {
                stored_at = stored_at.max(it.segments().back().map(|it| it.last_time));
                let set_aside = it.count_set_aside(it.first_offset());
                let held = it.holds().open().map(|(range, _)| range.end.since(range.start));
                quarantined += set_aside + held.sum::<u64>();
                in_a_row = in_a_row.max(it.count_set_aside(it.visible_end()));
            });
        }
        let mut found = Vec::from_iter(
            self.warnings_of(stream)
                .into_iter()
                .map(|it| Concern::warning(it.kind, &it.target, 0, it.message)),
        );
        if let Some(Refused { since, last, publishes, cause, is_rate }) = refused {
            let is_shut = !is_rate && stored_at <= Some(*last);
            let message = format!(
                "{} refused, the last {} s ago: {cause}.",
                match publishes {
                    1 => "1 publish was".to_owned(),
                    _ => format!("{publishes} publishes were"),
                },
                clock::now().ms_since(*last) / 1000
            );
            found.push(
                Concern::warning("publishes_refused", &target, *publishes, message)
                    .critical(is_shut, *since),
            );
        }
        if stream.control.is_paused {
            found.push(Concern::paused(
                &target,
                stream.pause.as_ref(),
                0,
                "Publishes are refused.",
            ));
        }
        if quarantined > 0 {
            let is_all = in_a_row >= QUARANTINED_IN_A_ROW
                && self.broker.with_catalog(|it| !it.detours_of(&stream.name).is_empty());
            let all = format!(" A detour has let none of the last {in_a_row} through.");
            let message = format!(
                "{} in quarantine.{}",
                count(quarantined, "record"),
                if is_all { &all } else { "" }
            );
            let target = format!("quarantine:{}", stream.name);
            found.push(
                Concern::warning("quarantined", &target, quarantined, message)
                    .critical(is_all, None),
            );
        }
        found
    }

    async fn flow_concern(self, def: &FlowDef) -> Option<Concern> {
        // A detour shows in its stream's concerns, and a probe in the health.
        let is_over = matches!(&def.role, Role::Replay(it) if it.is_cancelled);
        if is_over || matches!(def.kind(), FlowKind::Detour | FlowKind::Probe) {
            return None;
        }
        let (status, target) = (self.broker.flows().status(def).await, def.target());
        match status.report.obstacle {
            _ if def.kind() == FlowKind::Replay && status.lag == 0 => None,
            _ if def.control.is_paused => {
                Some(Concern::paused(&target, def.pause.as_ref(), status.lag, &waiting(status.lag)))
            }
            obstacle => {
                let message = format!("{} It can't go on: {}", waiting(status.lag), obstacle?);
                let is_critical = def.kind() != FlowKind::Tap;
                Some(
                    Concern::warning("held", &target, status.lag, message)
                        .critical(is_critical, None),
                )
            }
        }
    }
}
