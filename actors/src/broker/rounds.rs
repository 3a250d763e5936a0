//! The broker's only recurring timer. It is outside the actors, so that it outlasts their restarts.

use std::{
    collections::{HashMap, HashSet},
    sync::Weak,
    time::{Duration, Instant},
};

use mq_model::{
    Author, CatalogCommand, KeyDef, Offset, Partition, Timestamp,
    queue::{Queue, QueueKey},
};
use mq_store::clock;

use super::{Broker, Inner};
use crate::{Activity, ScrubOptions, janitor::Round};

const ROUND_INTERVAL: Duration = Duration::from_millis(500);

/// For each queue with a filter or a limit, its floor, its source's end and the revision of its jobs when its lanes were last looked at.
type Looked = HashMap<QueueKey, (Offset, Offset, u64)>;

pub(super) async fn run(broker: Weak<Inner>, scrub: ScrubOptions) {
    let (mut looked, mut last_time) = (Looked::new(), clock::now());
    while let Some(broker) = broker.upgrade().map(Broker) {
        let inner = &broker.0;
        let _ = broker.finish_changes().await;
        looked = broker.start_upkeep(&looked);
        broker.expire_flows().await;
        broker.amqp().start_round();
        broker.wake_flows();
        broker.wake_pushers();
        inner.indexer.nudge(());
        inner.transactions.nudge(());
        broker.kafka_groups().wake_coordinators();
        inner.compactor.nudge(());
        inner.eraser.nudge(broker.clone());
        inner.archiver.nudge(());
        inner.scrubber.nudge(scrub);
        inner.core.throttles.forget_idle();
        inner.core.refusals.recent();
        let _ = inner.janitor.ask(0, Round).await;
        broker.balance().await;
        broker.audit().flush(false).await;
        last_time = broker.announce_expired_keys(last_time);
        inner.disk_trend.lock().add(Instant::now(), inner.core.store.disk_usage().free_bytes);

        inner
            .partitions
            .sweep(|key| inner.core.with_catalog(|catalog| catalog.has_deleted(key.stream)));
        inner.groups.sweep(|_| false);
        inner.coordinators.sweep(|_| false);
        inner.subscriptions.sweep(|ids| inner.core.subscription(*ids).is_err());
        inner
            .pushers
            .sweep(|ids| !inner.core.subscription(*ids).is_ok_and(|it| it.def.push.is_some()));
        inner
            .flows
            .sweep(|id| inner.core.with_catalog(|catalog| catalog.flow_by_id(*id).is_none()));
        inner.core.tend_watches();
        inner.core.windows.forget_idle();
        inner.core.lengths.forget(|id| inner.core.stream(id).is_err());
        inner.created.lock().retain(|id, _| inner.core.stream(*id).is_ok());
        inner.signals.forget_departed();
        drop(broker);
        tokio::time::sleep(ROUND_INTERVAL).await;
    }
}

impl Broker {
    pub(super) fn wake_flows(&self) {
        let core = &self.0.core;
        for def in self.with_catalog(|catalog| Vec::from_iter(catalog.flows().cloned())) {
            // A router or a tap runs only on its leaders. Other kinds are woken on every node, since
            // they may have work here to stop.
            if self.is_clustered()
                && def.role.only_follows()
                && core.runners_of(&def).into_iter().all(|it| core.leader_term(it).is_none())
            {
                continue;
            }
            let mailbox = self.flow_mailbox(&def);
            if mailbox.is_empty() && !mailbox.is_resting() {
                self.wake_flow(&def);
            }
        }
    }

    async fn expire_flows(&self) {
        let (flows, now): (Vec<_>, _) =
            (self.with_catalog(|catalog| catalog.flows().cloned().collect()), clock::now());
        for def in flows {
            if def.expires_at.is_some_and(|at| at <= now)
                && self.0.core.leader_term(mq_model::ShardId::CATALOG).is_some()
            {
                let event = Activity::of_broker("flow.expire", Some(&def.tenant), def.target())
                    .to_entry(now, &serde_json::json!({}));
                let delete =
                    CatalogCommand::ExpireFlow(def.tenant.clone(), def.kind(), def.name.clone());
                let _ = self.change(delete, Author { event, ..Author::default() }).await;
            }
        }
    }

    /// Makes open requests check their access again if a key has expired since `since`. Gives the
    /// time to pass to the next call.
    fn announce_expired_keys(&self, since: Timestamp) -> Timestamp {
        let now = clock::now();
        let has_expired = |key: &KeyDef| key.expires_at.is_some_and(|at| since < at && at <= now);
        if self
            .with_catalog(|catalog| catalog.principals().flat_map(|it| &it.keys).any(has_expired))
        {
            self.access().announce_change();
        }
        now
    }

    /// Wakes the subscriptions that have something to do in a shard that this node leads, although no
    /// worker is asking.
    fn start_upkeep(&self, before: &Looked) -> Looked {
        let (core, now) = (&self.0.core, clock::now());
        let (mut looked, mut due) = (Looked::new(), Vec::new());
        // Any protocol, and any flow, can make these too long.
        let limited = self.with_catalog(|catalog| {
            let streams = catalog
                .all_streams()
                .filter(|it| it.queue_settings().is_some_and(|it| it.has_limit()));
            HashSet::<_>::from_iter(streams.map(|it| it.id))
        });
        for shard in core.led_shards() {
            let state = &shard.applied().state;
            for queue in state.queues() {
                let (key, Ok(source)) = (queue.key(), state.partition(queue.key().source)) else {
                    continue;
                };
                // A queue has to move past filtered, hidden, aborted and cancelled records, or it would keep
                // them from being removed.
                let has_hidden = source.segments().back().is_some_and(|it| it.hidden > 0)
                    || source.has_aborted();
                looked.extend(
                    (!queue.config().selects_all()
                        || !queue.job_marks().is_empty()
                        || limited.contains(&key.source.stream)
                        || has_hidden && queue.entries().is_empty())
                    .then(|| {
                        (
                            key,
                            (
                                queue.floor(source),
                                source.stable_end(),
                                queue.job_marks().revision(),
                            ),
                        )
                    }),
                );
                if looked.get(&key) != before.get(&key) || has_overdue_work(queue, source, now) {
                    due.push((key.source.stream, key.subscription));
                }
            }
        }
        due.sort();
        due.dedup();
        for subscription in due.into_iter().filter_map(|ids| core.subscription(ids).ok()) {
            if core.leader_term(subscription.stream.home()).is_some() && !subscription.forwards() {
                drop(self.ask_upkeep(&subscription));
            } else {
                let broker = self.clone();
                tokio::spawn(async move { broker.upkeep(&subscription).await });
            }
        }
        looked
    }
}

fn has_overdue_work(queue: &Queue, source: &Partition, now: Timestamp) -> bool {
    let progress = queue.progress();
    let untaken = source
        .lanes()
        .flat_map(|(_, spans)| spans)
        .filter(|span| span.first_expiry.is_some_and(|at| at <= now));
    queue.needs_tick(now)
        || queue.entries().dead().next().is_some()
        || untaken.into_iter().any(|span| progress.untaken(span).is_some())
}
