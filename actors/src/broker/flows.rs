//! Defining flows, and asking how they are doing.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use mq_model::{
    Author, Bridge, CatalogCommand, FlowCursor, FlowDef, FlowId, FlowKind, FlowTotals, Name,
    NewFlow, Offset, PartitionKey, Refusal, Reply, Role, StreamDef, Timestamp,
};
use mq_store::{Shard, StoreError, StoredRecord};
use serde::{Deserialize, Serialize};

use super::{Broker, rpc::Rpc};
use crate::{
    BrokerError, DetourCounts, Report, Subscription, WorkerStatus,
    attention::consumers::StoredAt,
    control::ControlMessage,
    core::Core,
    flow::{BindingMessage, FlowMailbox, correlation_id, test_message::FindRecord},
    query::{Query, is_missing},
    subscription::census,
};

/// How long a status waits for the flow's actor. After that it leaves out the actor's report.
const REPORT_DEADLINE: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Default)]
pub struct FlowStatus {
    /// The last time that a schedule has fired.
    pub last_fired: Option<Timestamp>,
    /// Source records that the flow has not processed yet.
    pub lag: u64,
    pub totals: FlowTotals,
    /// A proxy's requests that wait for a reply.
    pub conversations: u64,
    pub report: Report,
}

/// Defines flows, and reports on them.
#[derive(Clone, Copy)]
pub struct Flows<'a> {
    pub(crate) broker: &'a Broker,
}

impl Flows<'_> {
    pub fn get(self, tenant: &Name, kind: FlowKind, name: &Name) -> Result<Arc<FlowDef>, Refusal> {
        self.broker.with_catalog(|catalog| catalog.flow(tenant, kind, name).cloned())
    }

    /// Creates or updates a flow, and says whether it was created. Records published after this
    /// returns follow the new definition.
    pub async fn put(self, new: NewFlow, by: Author) -> Result<(bool, Arc<FlowDef>), BrokerError> {
        let (tenant, kind, name) = (new.tenant.clone(), new.role.kind(), new.name.clone());
        if let Role::Bridge(bridge) = &new.role {
            self.broker.core().check_mqtt_host(&bridge.server)?;
        }
        let reply = self.define(CatalogCommand::PutFlow(Box::new(new)), by).await?;
        let def = self.get(&tenant, kind, &name)?;
        self.sync(&def).await?;
        Ok((reply == Reply::Created, def))
    }

    pub async fn delete(self, def: &FlowDef, by: Author) -> Result<(), BrokerError> {
        self.define(
            CatalogCommand::DeleteFlow {
                tenant: def.tenant.clone(),
                kind: def.kind(),
                name: def.name.clone(),
            },
            by,
        )
        .await?;
        BrokerError::check_in_force(self.report(def).await)
    }

    async fn define(self, command: CatalogCommand, by: Author) -> Result<Reply, BrokerError> {
        self.broker
            .0
            .control
            .ask(0, |answer| {
                ControlMessage::Define(self.broker.clone(), Box::new(command), by, answer)
            })
            .await
    }

    /// Waits until the flow has finished what it began under an older definition, and wakes it.
    pub(crate) async fn sync(self, def: &FlowDef) -> Result<(), BrokerError> {
        let reached = self.report(def).await;
        self.broker.wake_flow(def);
        BrokerError::check_in_force(reached)
    }

    pub(super) async fn own_report(self, def: &FlowDef) -> Result<Report, BrokerError> {
        self.broker.flow_mailbox(def).report().await
    }

    pub(crate) async fn report(self, def: &FlowDef) -> Result<Report, BrokerError> {
        let rpc = || Rpc::Report(Box::new(def.clone()));
        // A detour runs on every node, for the records that come in there.
        if def.kind() == FlowKind::Detour {
            let (own, others) =
                (self.own_report(def).await?, self.broker.broadcast::<Report>(rpc).await);
            let detoured =
                Arc::new(DetourCounts::sum(others.iter().chain([&own]).map(|it| &*it.detoured)));
            return Ok(Report { detoured, ..own });
        }
        let ask = async |shard| match self.broker.delegate(shard, &[shard], rpc).await? {
            Some(report) => Ok(report),
            None => self.own_report(def).await,
        };
        // On one node, one actor does the work of all shards.
        let runners = match self.broker.is_clustered() {
            true => self.broker.core().runners_of(def),
            false => [self.broker.core().home_of(def)].into(),
        };
        combine(join_all(runners.into_iter().map(ask)).await)
    }

    /// What the flow's actor says, and what stands in its way. It needs none of the flow's shards.
    pub async fn condition(self, def: &FlowDef) -> Report {
        let report = tokio::time::timeout(REPORT_DEADLINE, self.report(def)).await;
        let report = report.unwrap_or_else(|_| Ok(Report::default()));
        let mut report = report.unwrap_or_else(|error| Report {
            obstacle: Some(error.to_string()),
            ..Report::default()
        });
        if let WorkerStatus { failures: 1.., last_error: Some((_, error)), .. } = &report.worker {
            report.obstacle = Some(error.message.clone());
        }
        if let Some(cause) = self.broker.with_catalog(|catalog| catalog.lack_of_grant(def)) {
            report.obstacle = Some(cause);
        }
        report
    }

    /// It fails unless every partition that the flow reads can be counted.
    pub async fn status(self, def: &FlowDef) -> Result<FlowStatus, BrokerError> {
        let mut status = FlowStatus::default();
        let sources: Vec<_> =
            def.reads().filter_map(|name| self.broker.stream(&def.stream(name)).ok()).collect();
        let range_in = |key: PartitionKey| match &def.role {
            Role::Replay(replay) => {
                Some(replay.ranges.get(key.partition as usize).copied().unwrap_or_default())
            }
            _ => None,
        };
        let places = sources.iter().flat_map(|it| it.partitions());
        let places = Vec::from_iter(places.map(|(shard, key)| (shard, (key, range_in(key)))));
        let query = FlowProgress { flow: def.id, skips: def.skips };
        for (lag, totals, conversations) in self.broker.core().ask_existing(places, query).await? {
            (status.lag, status.totals) = (status.lag + lag, status.totals + totals);
            status.conversations += conversations;
        }
        if let (Role::Schedule(_), Ok(stream)) =
            (&def.role, self.broker.stream(&def.stream(&def.routes.source)))
        {
            status.last_fired =
                crate::flow::schedule::last_fired(self.broker.core(), def.id, &stream).await?;
        }
        if let Some(subscription) = self.subscription_of(def) {
            let census = census(self.broker.core(), &subscription).await?;
            status.lag = census.ready + census.in_flight + census.retrying;
        }
        Ok(FlowStatus { report: self.condition(def).await, ..status })
    }

    /// The one through which a bridge sends.
    fn subscription_of(self, def: &FlowDef) -> Option<Subscription> {
        def.bridge().filter(|it| it.sends())?;
        let stream = self.broker.stream(&def.stream(&def.routes.source)).ok()?;
        self.broker.subscription(stream, &Bridge::subscription(&def.name).ok()?).ok()
    }

    /// Runs a binding's worker once, unless it is paused.
    pub async fn poll_worker(self, def: &FlowDef) -> Result<(), BrokerError> {
        match self
            .broker
            .delegate(self.broker.core().home_of(def), &self.broker.cluster().shard_ids(), || {
                Rpc::PollWorker(Box::new(def.clone()))
            })
            .await?
        {
            Some(()) => Ok(()),
            None => {
                let poll = |answer| BindingMessage::Poll(self.broker.clone(), def.id, answer);
                self.broker.0.flows.binding(def).ask(0, poll).await
            }
        }
    }

    /// Each partition of the flow's source, with the flow's cursor there and the partition's end.
    pub async fn cursors(
        self,
        def: &FlowDef,
        source: &StreamDef,
    ) -> Result<Vec<(u32, Offset, Offset)>, BrokerError> {
        let all = self.broker.core().ask_each(source.partitions(), GetFlowCursor(def.id)).await;
        let describe = |(partition, it): (u32, Result<(Option<FlowCursor>, _, _), _>)| match it {
            Ok((cursor, _, end)) => Some(Ok((partition, cursor?.next_offset, end))),
            Err(error) => (!is_missing(&error)).then_some(Err(error)),
        };
        (0..).zip(all).filter_map(describe).collect()
    }

    /// When the oldest record that the flow has not processed was stored.
    pub async fn oldest_unpassed(self, def: &FlowDef, source: &StreamDef) -> Option<Timestamp> {
        let behind =
            self.cursors(def, source).await.ok()?.into_iter().filter(|(_, next, end)| next < end);
        let places = behind.filter_map(|(partition, next, _)| {
            source.locate(partition).ok().map(|(shard, key)| (shard, (key, next)))
        });
        let times = self.broker.core().ask_available(Vec::from_iter(places), StoredAt).await;
        times.into_iter().flatten().filter(|time| time.0 > 0).min()
    }

    pub fn check_webhook(self, url: &str) -> Result<(), Refusal> {
        self.broker.core().webhooks.check(url).map(drop)
    }

    /// Waits for the reply to a proxy's request, from `from` in the replies. The caller sets a deadline.
    pub async fn await_reply(
        self,
        proxy: &FlowDef,
        (partition, offset): (u32, Offset),
        replies: &StreamDef,
        from: Offset,
    ) -> Result<StoredRecord, BrokerError> {
        let sought =
            FindRecord { id: correlation_id(proxy, partition, offset), may_be_own_id: false };
        self.broker.await_record(replies, vec![(0, from)], sought).await
    }
}

/// One report from those of all the nodes that run a flow.
fn combine(mut reports: Vec<Result<Report, BrokerError>>) -> Result<Report, BrokerError> {
    // The error of one that may still be at work must not be hidden by that of one that has stopped.
    reports
        .sort_by_key(|it| BrokerError::check_in_force(it.as_ref().map_err(Clone::clone)).is_ok());
    let reports = Result::<Vec<Report>, _>::from_iter(reports)?;
    // They differ only in their obstacles.
    Ok(reports.into_iter().max_by_key(|it| it.obstacle.is_some()).unwrap_or_default())
}

impl Broker {
    pub(crate) fn wake_flow(&self, def: &FlowDef) {
        self.flow_mailbox(def).wake(self.clone(), def.id);
    }

    pub(crate) fn flow_mailbox(&self, def: &FlowDef) -> Arc<dyn FlowMailbox> {
        self.0.flows.get(def)
    }
}

/// A flow's lag, its totals and its open requests. The key has a replay's range in the partition.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FlowProgress {
    flow: FlowId,
    /// As [`FlowDef::skips`].
    skips: Option<(mq_model::StreamId, u32)>,
}

impl Query for FlowProgress {
    type Key = (PartitionKey, Option<(Offset, Offset)>);
    type Answer = (u64, FlowTotals, u64);

    fn run(
        &self,
        _: &Core,
        shard: &Shard,
        (key, range): Self::Key,
    ) -> Result<Self::Answer, StoreError> {
        let applied = shard.applied();
        let source = applied.state.partition(key);
        let Some((source, cursor)) =
            source.as_ref().ok().and_then(|it| Some((*it, it.flow(self.flow)?)))
        else {
            // Until its cursor is opened, it has all still to do that it will not skip.
            let skips = self
                .skips
                .is_some_and(|(id, partitions)| id == key.stream && key.partition < partitions);
            let lag = match range {
                Some((start, end)) => end.since(start),
                None if skips => 0,
                None => source.map(|it| it.end_offset().since(it.first_offset()))?,
            };
            return Ok((lag, FlowTotals::default(), 0));
        };
        let end = range.map_or(source.stable_end(), |(_, end)| end);
        let removed = source.first_offset().min(end).since(cursor.next_offset);
        let released = source.released(&cursor.skipped).count_within(Offset(0)..end);
        let totals = cursor.totals + FlowTotals { lost: removed, ..FlowTotals::default() };
        Ok((
            end.since(cursor.next_offset) - removed + released,
            totals,
            source.conversations(self.flow).count() as u64,
        ))
    }
}

/// A flow's cursor, and the partition's first and end offsets.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct GetFlowCursor(pub FlowId);

impl Query for GetFlowCursor {
    type Key = PartitionKey;
    type Answer = (Option<FlowCursor>, Offset, Offset);

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        let applied = shard.applied();
        let it = applied.state.partition(key)?;
        Ok((it.flow(self.0).cloned(), it.first_offset(), it.stable_end()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_is_not_in_force_while_any_node_that_runs_the_flow_is_out_of_reach() {
        let parked = Err(BrokerError::Parked("router:r".into()));
        let out_of_reach = Err(StoreError::Cluster("no leader".into()).into());
        let reports = vec![Ok(Report::default()), parked, out_of_reach];
        assert!(BrokerError::check_in_force(combine(reports)).is_err());
    }
}
