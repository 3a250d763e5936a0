//! What needs an operator's attention, judged by what happens to records.
//!
//! It is worked out from the shards' state when someone asks, so every node gives the same answer,
//! also after a restart. Only refused publishes are counted in memory, since they change no state.

pub(crate) mod consumers;
mod refusals;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use futures_util::{StreamExt, stream};
use mq_model::{FlowDef, FlowKind, Pause, Role, StreamDef, StreamId, Timestamp};
use mq_store::clock;

pub(crate) use self::refusals::{Refusals, Refused};
use crate::{BrokerError, Monitor, PartitionInfo, broker::Rpc, query::existing};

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

    fn unavailable(target: &str, error: &BrokerError) -> Self {
        let message = format!("Its records can't all be counted or read: {error}.");
        Self::warning("unavailable", target, 0, message).critical(true, None)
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
    ) -> Vec<(mq_model::StreamName, Concern)> {
        let mut refused = HashMap::<StreamId, Refused>::new();
        let others = self.broker.broadcast::<Vec<_>>(|| Rpc::Refusals).await.concat();
        for (id, more) in others.into_iter().chain(self.broker.core().refusals.recent()) {
            refused.entry(id).and_modify(|it| it.add(&more)).or_insert(more);
        }
        let near_limits = HashSet::<_>::from_iter(self.near_limits().await.iter().map(|it| it.id));
        let partitions = self.broker.streams().partitions_of_each(&streams).await;
        let (refused, near_limits) = (&refused, &near_limits);
        let of_stream = |(stream, partitions): (Arc<StreamDef>, Result<Vec<_>, _>)| async move {
            tokio::task::consume_budget().await;
            let warnings = match near_limits.contains(&stream.id) {
                true => self.warnings_of(&stream).await,
                false => Vec::new(),
            };
            let mut own = Vec::from_iter(
                warnings.into_iter().map(|it| Concern::warning(it.kind, &it.target, 0, it.message)),
            );
            let counted = partitions.as_deref().unwrap_or_default();
            own.extend(self.stream_concerns(&stream, counted, refused.get(&stream.id)));
            let of_consumers = match partitions {
                Ok(_) => self.consumer_concerns(&stream).await,
                Err(error) => Err(error),
            };
            own.extend(of_consumers.unwrap_or_else(|error| {
                vec![Concern::unavailable(&format!("stream:{}", stream.name), &error)]
            }));
            Vec::from_iter(own.into_iter().map(|it| (stream.name.clone(), it)))
        };
        let mut found = stream::iter(streams.into_iter().zip(partitions))
            .map(of_stream)
            .buffered(16)
            .concat()
            .await;
        let flows = stream::iter(flows).map(|def| async move {
            Some((def.stream(&def.routes.source), self.flow_concern(&def).await?))
        });
        found.extend(flows.buffered(16).collect::<Vec<_>>().await.into_iter().flatten());
        found.sort_by(|(_, first), (_, second)| {
            let gravity = |it: &Concern| (it.is_critical, it.kind == "records_lost", it.records);
            gravity(second).cmp(&gravity(first)).then_with(|| first.target.cmp(&second.target))
        });
        found
    }

    async fn consumer_concerns(self, stream: &Arc<StreamDef>) -> Result<Vec<Concern>, BrokerError> {
        let mut all = Vec::new();
        for subscription in self.broker.subscriptions().list(stream, None, usize::MAX) {
            all.push(self.subscription_concerns(&subscription).await);
        }
        for group in self.broker.groups().list(stream, None, usize::MAX) {
            all.push(self.group_concerns(stream, &group).await);
        }
        Ok(existing(all)?.concat())
    }

    fn stream_concerns(
        self,
        stream: &StreamDef,
        partitions: &[PartitionInfo],
        refused: Option<&Refused>,
    ) -> Vec<Concern> {
        let (target, mut found) = (format!("stream:{}", stream.name), Vec::new());
        let stored_at = partitions.iter().filter_map(|it| it.stored_at).max();
        let quarantined: u64 = partitions.iter().map(|it| it.quarantined).sum();
        let in_a_row = partitions.iter().map(|it| it.quarantined_in_a_row).max().unwrap_or(0);
        if let Some(Refused { since, last, publishes, cause, is_rate }) = refused {
            let is_shut = !is_rate && stored_at <= Some(*last);
            let message = format!(
                "{} refused, the last {} s ago: {cause}.",
                match publishes {
                    1 => "1 publish was".to_owned(),
                    _ => format!("{publishes} attempts to publish were"),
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
        let target = def.target();
        let status = match self.broker.flows().status(def).await {
            Ok(status) => status,
            Err(error) => return Some(Concern::unavailable(&target, &error)),
        };
        let behind = match def.kind() {
            FlowKind::Schedule => "It does not fire.".to_owned(),
            FlowKind::Bridge if status.lag == 0 => "No message crosses it.".to_owned(),
            _ => waiting(status.lag),
        };
        match status.report.obstacle {
            _ if def.kind() == FlowKind::Replay && status.lag == 0 => None,
            _ if def.control.is_paused => {
                Some(Concern::paused(&target, def.pause.as_ref(), status.lag, &behind))
            }
            obstacle => {
                let message = format!("{behind} It can't go on: {}", obstacle?);
                let is_critical = def.kind() != FlowKind::Tap;
                Some(
                    Concern::warning("held", &target, status.lag, message)
                        .critical(is_critical, None),
                )
            }
        }
    }
}
