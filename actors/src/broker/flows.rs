//! Defining flows, and asking how they are doing.

use std::{sync::Arc, time::Duration};

use mq_model::{
    Author, CatalogCommand, FlowDef, FlowKind, FlowTotals, Name, NewFlow, Offset, Partition,
    Refusal, Reply, Role, StreamDef, Target, Timestamp,
};
use mq_store::StoredRecord;

use super::{Broker, rpc::Rpc};
use crate::{
    BrokerError, DetourCounts, Report, WorkerStatus,
    control::ControlMessage,
    flow::{BindingMessage, FlowMailbox, correlation_id},
};

/// How long a status waits for the flow's actor. After that it leaves out the actor's report.
const REPORT_DEADLINE: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Default)]
pub struct FlowStatus {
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
        let home = self.broker.core().home_of(def);
        match self.broker.delegate(home, &[home], rpc).await? {
            Some(report) => Ok(report),
            None => self.own_report(def).await,
        }
    }

    pub async fn status(self, def: &FlowDef) -> FlowStatus {
        let report = tokio::time::timeout(REPORT_DEADLINE, self.report(def)).await;
        let report = report.unwrap_or_else(|_| Ok(Report::default()));
        let report = report.unwrap_or_else(|error| Report {
            obstacle: Some(error.to_string()),
            ..Report::default()
        });
        let mut status = FlowStatus { report, ..FlowStatus::default() };
        if let WorkerStatus { failures: 1.., last_error: Some((_, error)), .. } =
            &status.report.worker
        {
            status.report.obstacle = Some(error.message.clone());
        }
        if let Some(cause) = self.broker.with_catalog(|catalog| catalog.lack_of_grant(def)) {
            status.report.obstacle = Some(cause);
        }
        let sources: Vec<_> =
            def.reads().filter_map(|name| self.broker.stream(&def.stream(name)).ok()).collect();
        for place in sources.iter().flat_map(|source| source.partitions()) {
            let range = match &def.role {
                Role::Replay(replay) => {
                    Some(replay.ranges.get(place.1.partition as usize).copied().unwrap_or_default())
                }
                _ => None,
            };
            let counted = self.broker.core().with_partition(place, |source| {
                let cursor = source.flow(def.id)?;
                let end = range.map_or(source.end_offset(), |(_, end)| end);
                let removed = source.first_offset().min(end).since(cursor.next_offset);
                let released = source.released(&cursor.skipped).count_within(Offset(0)..end);
                status.lag += end.since(cursor.next_offset) - removed + released;
                status.totals = status.totals
                    + cursor.totals
                    + FlowTotals { lost: removed, ..FlowTotals::default() };
                status.conversations += source.conversations(def.id).count() as u64;
                Some(())
            });
            // A replay whose cursor has not been opened yet has all still to do.
            if let (Some((start, end)), None) = (range, counted.ok().flatten()) {
                status.lag += end.since(start);
            }
        }
        status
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
    pub fn cursors(self, def: &FlowDef, source: &StreamDef) -> Vec<(u32, Offset, Offset)> {
        let look = |it: &Partition| {
            Some((it.key().partition, it.flow(def.id)?.next_offset, it.end_offset()))
        };
        source
            .partitions()
            .filter_map(|place| self.broker.core().with_partition(place, look).ok()?)
            .collect()
    }

    /// When the oldest record that the flow has not processed was stored.
    pub async fn oldest_unpassed(self, def: &FlowDef, source: &StreamDef) -> Option<Timestamp> {
        let mut times = Vec::new();
        for (partition, next, _) in
            self.cursors(def, source).into_iter().filter(|(_, next, end)| next < end)
        {
            let (place, target) = (source.locate(partition).ok()?, Target::offset(next));
            match self
                .broker
                .core()
                .with_partition(place, |it| it.segment_for(&target).copied())
                .ok()?
            {
                Some(segment) if segment.is_archived() => times.push(segment.first_time),
                _ => times.extend(
                    self.broker
                        .core()
                        .on_disk(place.0, move |shard| shard.locate(place.1, target))
                        .await
                        .map(|it| it.time),
                ),
            }
        }
        times.into_iter().filter(|time| time.0 > 0).min()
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
        let id = correlation_id(proxy, partition, offset);
        self.broker
            .await_record(replies, vec![(0, from)], move |record| {
                record.correlation_id == Some(&id)
            })
            .await
            .map(|(_, reply)| reply)
    }
}

impl Broker {
    pub(crate) fn wake_flow(&self, def: &FlowDef) {
        self.flow_mailbox(def).wake(self.clone(), def.id);
    }

    pub(crate) fn flow_mailbox(&self, def: &FlowDef) -> Arc<dyn FlowMailbox> {
        self.0.flows.get(def)
    }
}
